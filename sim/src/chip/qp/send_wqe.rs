//! Reading one send WQE.

use std::ops::Range;

use mthca_abi::card::cq::Syndrome;
use mthca_abi::card::qp::Service;
use mthca_abi::card::wqe::{
    AtomicSegment, BindSegment, Control, DataSegment, DatagramSegment, INLINE, INLINE_HEADER_SIZE,
    Link, RemoteSegment, UNIT, WqeOpcode,
};
use zerocopy::FromBytes;

use super::QueuePair;
use crate::chip::Core;
use crate::chip::wqe::{Piece, ScatterList, completion_address};
use crate::violation::Checked;

/// The segment that only some requests have.
pub(super) enum Operand {
    None,
    Atomic(AtomicSegment),
    /// On Tavor this is really a `TavorDatagramSegment`.
    Datagram(DatagramSegment),
    Bind(BindSegment),
}

pub(super) struct SendWork {
    /// As its completion names it.
    pub wqe: u32,
    pub opcode: WqeOpcode,
    pub fence: bool,
    /// The link to it is marked DBD.
    pub starts_batch: bool,
    /// On QP0 and QP1 this is really an `MlxControl`.
    pub control: Control,
    pub remote: RemoteSegment,
    pub operand: Operand,
    pub data: ScatterList,
    /// Known to fail, once the sends before it have completed.
    pub fault: Option<Syndrome>,
    /// Its packets' sequence numbers, before they are cut to 24 bits.
    pub psns: Range<u64>,
}

impl SendWork {
    /// Whether its response carries data.
    pub fn fetches(&self) -> bool {
        matches!(self.opcode, WqeOpcode::Read | WqeOpcode::CompareSwap | WqeOpcode::FetchAdd)
    }
}

impl QueuePair {
    /// Queues the WQE that `link` describes. If it or `verdict` is bad, it fails in its turn.
    pub(super) fn fetch(&mut self, core: &mut Core, link: Link, verdict: Checked) {
        let (address, size) = (link.next.address(), usize::from(link.size.units()) * UNIT);
        let mut work = SendWork {
            wqe: completion_address(&core.memory, address, size),
            opcode: link.next.opcode(),
            fence: link.size.fence(),
            starts_batch: link.size.doorbell(),
            control: Control::default(),
            remote: RemoteSegment::default(),
            operand: Operand::None,
            data: ScatterList::default(),
            fault: None,
            psns: 0..0,
        };
        if let Err(breach) = verdict.and_then(|()| self.decode(core, address, size, &mut work)) {
            self.report(core, breach.during(format_args!("the send at {address:#x}")));
            work.fault = Some(Syndrome::LocalQpOperation);
        }
        work.psns = self.requester.allot(match work.opcode {
            WqeOpcode::Nop | WqeOpcode::Bind => 0,
            _ => (work.data.len().saturating_sub(1) >> self.mtu().ilog2()) + 1,
        });
        self.sends.push(work);
    }

    fn decode(&self, core: &Core, address: u32, size: usize, work: &mut SendWork) -> Checked {
        let fits = (UNIT..=core.memory.spec.limits().max_wqe_size).contains(&size);
        require!(fits, WqeLink, "it is said to have {size} bytes");
        self.wqes().read(&core.memory, address, size, |bytes| self.parse(bytes, work))
    }

    fn parse(&self, bytes: &[u8], work: &mut SendWork) -> Checked {
        use WqeOpcode as Op;
        let rest = &mut &bytes[size_of::<Link>()..];
        work.control = take(rest)?;
        let marked = work.control.flags.always_one() || self.is_special();
        require!(marked, WqeFormat, "bit 0 of its flags is clear");

        match (work.opcode, self.service()) {
            (Op::Send | Op::SendWithImmediate, Service::Ud) => {
                work.operand = Operand::Datagram(take(rest)?)
            }
            (Op::Send | Op::SendWithImmediate, _) => {}
            (other, Service::Mlx) => return Err(breach!(MlxFormat, "opcode {other:?}")),
            (Op::Nop, _) => return Ok(()),
            (Op::Write | Op::WriteWithImmediate, Service::Rc | Service::Uc)
            | (Op::Read, Service::Rc) => work.remote = take(rest)?,
            (Op::CompareSwap | Op::FetchAdd, Service::Rc) => {
                work.remote = take(rest)?;
                work.operand = Operand::Atomic(take(rest)?);
            }
            (Op::Bind, Service::Rc | Service::Uc) => work.operand = Operand::Bind(take(rest)?),
            (other, service) => return Err(breach!(WqeFormat, "{other:?} on {service:?}")),
        }
        while !rest.is_empty() {
            work.data.push(take_piece(rest)?);
        }
        Ok(())
    }
}

fn take<T: FromBytes>(rest: &mut &[u8]) -> Checked<T> {
    let (segment, tail) =
        T::read_from_prefix(rest).map_err(|_| breach!(WqeFormat, "it ends within a segment"))?;
    *rest = tail;
    Ok(segment)
}

fn take_piece(rest: &mut &[u8]) -> Checked<Piece> {
    let whole = *rest;
    let segment: DataSegment = take(rest)?;
    if segment.length.get() & INLINE == 0 {
        return Ok(Piece::of(segment));
    }
    let end = INLINE_HEADER_SIZE + (segment.length.get() - INLINE) as usize;
    require!(end <= whole.len(), WqeFormat, "its inline data runs past its end");
    *rest = &whole[end.next_multiple_of(UNIT)..];
    Ok(Piece::Inline(whole[INLINE_HEADER_SIZE..end].to_vec()))
}

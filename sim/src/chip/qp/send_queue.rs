//! Fetching send WQEs: doorbells, the record, links and segments.
//!
//! The newest WQE still holds the link of the ring's last lap, so only a doorbell's count or the
//! record says how far the chain is valid. WQEs are copied as soon as either does.

use std::collections::VecDeque;

use mthca_abi::card::cq::Syndrome;
use mthca_abi::card::doorbell::SendDoorbell;
use mthca_abi::card::qp::QpContext;
use mthca_abi::card::wqe::{
    Control, DataSegment, INLINE, INLINE_HEADER_SIZE, Link, RemoteSegment, UNIT, WqeOpcode,
};
use zerocopy::{FromBytes, IntoBytes};

use super::QueuePair;
use super::scatter::{Piece, ScatterList};
use crate::chip::Core;
use crate::chip::limits::MAX_WQE_SIZE;
use crate::chip::memory::{Access, Fault, Memory};
use crate::chip::records::RecordSlot;
use crate::violation::Checked;

/// Where a send or receive ring lies.
pub(super) struct WorkRing {
    base: u32,
    pub stride: usize,
    pub depth: u32,
}

impl WorkRing {
    pub fn new(base: u32, stride_code: u8, log_depth: u8) -> Self {
        Self { base, stride: UNIT << stride_code, depth: 1 << log_depth }
    }

    /// The address of the WQE that is posted after `count` others.
    pub fn address(&self, count: u32) -> u32 {
        self.base.wrapping_add(count % self.depth * self.stride as u32)
    }
}

pub(super) fn read_wqe(memory: &Memory, qp: &QpContext, address: u32, out: &mut [u8]) -> Checked {
    let address = u64::from(qp.wqe_base_high.get()) << 32 | u64::from(address);
    let access = Access::LocalRead(qp.pd.value());
    memory.read(access, qp.wqe_key.get(), address, out).map_err(Fault::on_ring)
}

pub(super) struct SendWork {
    pub address: u32,
    pub opcode: WqeOpcode,
    pub fence: bool,
    pub signaled: bool,
    /// On QP0 and QP1 this is really an `MlxControl`.
    pub control: Control,
    pub remote: RemoteSegment,
    pub data: ScatterList,
    /// Known to fail, once the sends before it have completed.
    pub fault: Option<Syndrome>,
    /// Its packets' sequence numbers, before they are cut to 24 bits.
    pub psns: std::ops::Range<u64>,
}

pub(super) struct SendQueue {
    ring: WorkRing,
    pub record: RecordSlot,
    /// Free-running counts of WQEs. Either may be ahead of the other.
    announced: u32,
    fetched: u32,
    /// Fetched and not yet complete, oldest first.
    pub works: VecDeque<SendWork>,
}

impl SendQueue {
    pub fn new(ring: WorkRing, record: RecordSlot) -> Self {
        Self { ring, record, announced: 0, fetched: 0, works: VecDeque::new() }
    }

    pub fn retired(&self) -> u32 {
        self.fetched.wrapping_sub(self.works.len() as u32)
    }

    /// How many WQEs the record counts beyond those fetched.
    fn recorded(&self, memory: &Memory) -> Checked<u32> {
        let counter = self.record.read(memory)?.counter.get();
        let ahead = (counter as u16).wrapping_sub(self.fetched as u16);
        require!(ahead.cast_signed() >= 0, RecordBehindDoorbell, "it went back to {counter}");
        let (held, depth) = (self.works.len() as u32 + u32::from(ahead), self.ring.depth);
        require!(held <= depth, WorkQueueOverflow, "{held} sends in a ring of {depth}");
        Ok(ahead.into())
    }
}

impl QueuePair {
    pub(super) fn fetch_announced(&mut self, core: &mut Core, doorbell: SendDoorbell) -> Checked {
        let (batch, sends) = (doorbell.batch, &mut self.sends);
        let (first, count) = (sends.announced, u32::from(batch.count()));
        let in_step = count > 0 && batch.first() == first as u16;
        require!(in_step, DoorbellSequence, "{batch:?} after {} WQEs", first as u16);
        sends.announced = first.wrapping_add(count);
        let Ok(missing) = u32::try_from(sends.announced.wrapping_sub(sends.fetched).cast_signed())
        else {
            return Ok(());
        };
        let recorded = sends.recorded(&core.memory)?;
        require!(recorded >= missing, RecordBehindDoorbell, "by {} WQEs", missing - recorded);

        if sends.fetched == first {
            let link = self.next_link(core)?;
            let linked = (link.next.opcode(), link.size.units(), link.size.fence());
            let rung = (batch.opcode(), doorbell.queue.units(), batch.fence());
            require!(linked == rung, DoorbellMismatch, "{doorbell:?} against {link:?}");
        }
        (0..missing).for_each(|_| self.fetch(core));
        Ok(())
    }

    /// A card that is working on a queue may go by the record without waiting for the doorbell.
    pub(super) fn fetch_ahead(&mut self, core: &mut Core) {
        if core.rng.bool() {
            match self.sends.recorded(&core.memory) {
                Ok(count) => (0..count).for_each(|_| self.fetch(core)),
                Err(breach) => self.report(core, breach),
            }
        }
    }

    /// The link to the next WQE to fetch, which lies in the WQE before it.
    fn next_link(&self, core: &Core) -> Checked<Link> {
        let previous = self.sends.ring.address(self.sends.fetched.wrapping_sub(1));
        let mut link = Link::default();
        read_wqe(&core.memory, &self.context, previous, link.as_mut_bytes())?;
        Ok(link)
    }

    fn fetch(&mut self, core: &mut Core) {
        let mut work = SendWork {
            address: self.sends.ring.address(self.sends.fetched),
            opcode: WqeOpcode::Nop,
            fence: false,
            signaled: false,
            control: Control::default(),
            remote: RemoteSegment::default(),
            data: ScatterList::default(),
            fault: None,
            psns: 0..0,
        };
        if let Err(breach) = self.decode(core, &mut work) {
            self.report(core, breach.during(format_args!("the send at {:#x}", work.address)));
            work.fault = Some(Syndrome::LocalQpOperation);
        }
        work.psns = self.requester.allot(work.data.len().div_ceil(self.mtu()).max(1));
        self.sends.fetched = self.sends.fetched.wrapping_add(1);
        self.sends.works.push_back(work);
    }

    fn decode(&self, core: &Core, work: &mut SendWork) -> Checked {
        use WqeOpcode as Op;
        let link = self.next_link(core)?;
        let size = usize::from(link.size.units()) * UNIT;
        let fits = (UNIT..=self.sends.ring.stride.min(MAX_WQE_SIZE)).contains(&size);
        let leads_here = link.next.address() == work.address && link.size.doorbell();
        require!(fits && leads_here, WqeLink, "{link:?}");
        work.opcode = link.next.opcode();
        work.fence = link.size.fence();

        let mut bytes = [0; MAX_WQE_SIZE];
        read_wqe(&core.memory, &self.context, work.address, &mut bytes[..size])?;
        let rest = &mut &bytes[size_of::<Link>()..size];
        work.control = take(rest)?;
        work.signaled = work.control.flags.signaled();
        let marked = work.control.flags.always_one() || self.is_special();
        require!(marked, WqeFormat, "bit 0 of its flags is clear");
        match work.opcode {
            Op::Send | Op::SendWithImmediate => {}
            other if self.is_special() => return Err(breach!(MlxFormat, "opcode {other:?}")),
            Op::Write | Op::WriteWithImmediate | Op::Read => work.remote = take(rest)?,
            other @ (Op::Nop | Op::CompareSwap | Op::FetchAdd | Op::Bind) => {
                return Err(breach!(NotModelled, "{other:?}"));
            }
            other => return Err(breach!(WqeFormat, "opcode {other:?}")),
        }
        while !rest.is_empty() {
            work.data.0.push(take_piece(rest)?);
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

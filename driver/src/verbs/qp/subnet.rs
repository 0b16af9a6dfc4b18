//! QP0, which carries a port's subnet management packets. Software builds their headers.

use mthca_abi::card::cq::Source;
use mthca_abi::card::doorbell::ArmCommand;
use mthca_abi::card::qp::{Optional, QpState, Service};
use mthca_abi::card::wqe::{DataSegment, MlxControl, MlxFlags, WqeOpcode};
use mthca_abi::wire::header::{
    Bth, BthOpcode, BthOperation, BthSequence, DEFAULT_PKEY, Deth, Grh, INVARIANT_CRC_SIZE, Lrh,
    LrhRoute, LrhSource, MANAGEMENT_LANE, NextHeader, PERMISSIVE_LID,
};
use mthca_abi::wire::mad::{MAD_SIZE, Smp};
use mthca_firmware_cmds::commands::{ClosePort, Transition};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{QueuePair, QueuePairBuilder};
use crate::error::{Result, WorkError};
use crate::hca::QpNumber;
use crate::verbs::completion::Posted;
use crate::verbs::{BufferPool, CompletionKind, CompletionQueue, Port, ProtectionDomain};

const DEPTH: u32 = 64;
/// A receive starts with room for a GRH, though an SMP has none.
const RECEIVE_LEN: usize = size_of::<Grh>() + MAD_SIZE;
const HEADERS_LEN: u32 = (size_of::<Packet>() - MAD_SIZE) as u32;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Packet {
    lrh: Lrh,
    bth: Bth,
    deth: Deth,
    smp: Smp,
}

/// A port's QP0. The port's link is up for as long as this lives.
pub struct SubnetQp {
    qp: QueuePair<()>,
    cq: CompletionQueue,
    pool: BufferPool,
}

pub struct Arrival {
    pub smp: Smp,
    pub source: Source,
}

impl SubnetQp {
    pub fn start(domain: &ProtectionDomain, port: &Port) -> Result<Self> {
        let cq = CompletionQueue::new(&port.context, 2 * DEPTH)?;
        let mut pool = domain.buffer_pool(2 * DEPTH as usize, RECEIVE_LEN)?;
        let mut qp = QueuePairBuilder::new(domain, port, &cq)
            .send_depth(DEPTH)
            .receive_depth(DEPTH)
            .starting_psn(0)
            .create(Service::Mlx, QpNumber::qp0(domain.hca(), port.number()), Optional::QKEY)?;
        (0..DEPTH).try_for_each(|_| -> Result<()> { Ok(qp.receive.post(pool.take()?, 0)?) })?;

        qp.modify(Transition::StartReceiving)?;
        domain.hca().start_link(port.number())?;
        let started = Self { qp, cq, pool };
        started.qp.modify(Transition::StartSending)?;
        Ok(started)
    }

    /// The next packet that has come. If there is none, the next one will interrupt.
    pub fn receive(&mut self) -> Result<Option<Arrival>> {
        let mut armed = false;
        loop {
            let Some(mut done) = self.cq.poll()? else {
                if std::mem::replace(&mut armed, true) {
                    return Ok(None);
                }
                self.cq.arm(ArmCommand::Any);
                continue;
            };
            match (done.kind, done.result, done.buffers.next()) {
                (CompletionKind::Receive, Ok(()), Some(buffer)) => {
                    let smp = buffer.get(size_of::<Grh>()..).map(Smp::read_from_bytes);
                    let smp = smp.and_then(Result::ok);
                    self.qp.receive.post(buffer, 0)?;
                    match smp {
                        Some(smp) => return Ok(Some(Arrival { smp, source: done.source })),
                        None => tracing::debug!(done.len, "dropping a short management packet"),
                    }
                }
                (_, Ok(()) | Err(WorkError::Flushed), _) => {}
                (kind, Err(error), _) => {
                    tracing::warn!(?kind, %error, "a request on QP0 has failed");
                    self.recover()?;
                }
            }
        }
    }

    /// Sends `smp`, or drops it if the queue is full. Whoever waits for it will ask again.
    pub fn send(&mut self, smp: &Smp, destination_lid: u16, service_level: u8) -> Result<()> {
        let (Ok(mut buffer), Some(vacancy)) = (self.pool.take(), self.qp.send.ring.vacancy())
        else {
            tracing::warn!("dropping a management packet, as QP0 is full");
            return Ok(());
        };
        let psn = self.qp.psn;
        self.qp.psn = (psn + 1) % (1 << 24);
        buffer.set_contents(Packet::new(smp, destination_lid, service_level, psn).as_bytes())?;

        let flags = MlxFlags::new()
            .with_signaled(true)
            .with_vl15(true)
            .with_service_level(service_level)
            .with_keep_source_lid(destination_lid == PERMISSIVE_LID);
        let written = vacancy.write(WqeOpcode::Send, false, |wqe| {
            let (address, key) = (buffer.address(), buffer.local_key());
            wqe.push(MlxControl {
                flags,
                destination_lid: destination_lid.into(),
                variant_crc: 0.into(),
            });
            wqe.push(DataSegment::new(address, HEADERS_LEN, key));
            wqe.push(DataSegment::new(address + u64::from(HEADERS_LEN), MAD_SIZE as u32, key));
            wqe.push_inline(&[0; INVARIANT_CRC_SIZE]);
            Posted { tag: 0, buffers: buffer.into(), len: 0, kind: CompletionKind::Send }
        });
        self.qp.send.ring.ring(written, 1);
        Ok(())
    }

    /// A failed send stops the send queue until it is told to go on.
    fn recover(&self) -> Result<()> {
        if self.qp.receive.shared().hardware.state()? == QpState::SendQueueError {
            self.qp.modify(Transition::ResumeAfterError)?;
        }
        Ok(())
    }
}

impl QueuePair<()> {
    fn modify(&self, transition: Transition) -> Result<()> {
        self.receive.shared().hardware.modify(transition, &self.context, Optional::empty())
    }
}

impl Drop for SubnetQp {
    fn drop(&mut self) {
        let port = &self.qp.port;
        port.context.hca.firmware.reclaim(&ClosePort { port: port.number() });
    }
}

impl Packet {
    fn new(smp: &Smp, destination_lid: u16, service_level: u8, psn: u32) -> Self {
        let lrh = Lrh {
            route: LrhRoute::new()
                .with_lane(MANAGEMENT_LANE)
                .with_service_level(service_level)
                .with_next_header(NextHeader::Bth)
                .with_destination_lid(destination_lid),
            source: LrhSource::new()
                .with_dwords(((size_of::<Self>() + INVARIANT_CRC_SIZE) / 4) as u16)
                // Otherwise the card fills in the port's LID.
                .with_lid(if destination_lid == PERMISSIVE_LID { PERMISSIVE_LID } else { 0 }),
        };
        let bth = Bth {
            // Nobody checks the P_Key of a packet for QP0.
            operation: BthOperation::new()
                .with_opcode(BthOpcode::UdSendOnly)
                .with_pkey(DEFAULT_PKEY),
            sequence: BthSequence::new().with_psn(psn),
            ..Bth::default()
        };
        Self { lrh, bth, deth: Deth::default(), smp: *smp }
    }
}

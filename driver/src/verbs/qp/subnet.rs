//! QP0, which carries a port's subnet management packets. Software builds their headers.

use mthca_abi::card::cq::Source;
use mthca_abi::card::wqe::{DataSegment, MlxControl, MlxFlags, WqeOpcode};
use mthca_abi::wire::header::{
    Bth, BthOpcode, BthOperation, BthSequence, DEFAULT_PKEY, Deth, Grh, INVARIANT_CRC_SIZE, Lrh,
    LrhRoute, LrhSource, MANAGEMENT_LANE, NextHeader, PERMISSIVE_LID,
};
use mthca_abi::wire::mad::{MAD_SIZE, Smp};
use mthca_firmware_cmds::commands::{ClosePort, Transition};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{QueuePair, QueuePairBuilder, QueuePairState};
use crate::error::{Error, Result, WorkError};
use crate::hca::QpNumber;
use crate::ring::send::Announcement;
use crate::verbs::posted::{Posted, Transfer};
use crate::verbs::transport::Mlx;
use crate::verbs::{
    BufferPool, Completion, CompletionKind, CompletionQueue, Port, ProtectionDomain, Wake,
};

const DEPTH: u32 = 64;
/// So that a flood on one port starves neither the other nor the health check.
const COMPLETIONS_PER_CALL: usize = 64;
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
    qp: QueuePair<Mlx>,
    // Goes down once the queue pair is reset.
    _link: Link,
    cq: CompletionQueue,
    pool: BufferPool,
}

struct Link(Port);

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
            .build_as(QpNumber::qp0(domain.hca(), port.number()))?;
        (0..DEPTH).try_for_each(|_| -> Result<()> { Ok(qp.receive.post(pool.take()?, 0)?) })?;

        qp.send.shared.modify(Transition::StartReceiving)?;
        domain.hca().start_link(port.number())?;
        let started = Self { qp, _link: Link(port.clone()), cq, pool };
        started.qp.send.shared.modify(Transition::StartSending)?;
        Ok(started)
    }

    /// Passes a bounded number of arrivals to `handle`. Returns whether more may be waiting; if
    /// not, the next one will interrupt.
    ///
    /// After [`Error::Work`] or [`Error::Poll`] this queue pair is of no more use.
    pub fn receive(
        &mut self,
        mut handle: impl FnMut(&mut Self, Arrival) -> Result<()>,
    ) -> Result<bool> {
        let mut armed = false;
        for _ in 0..COMPLETIONS_PER_CALL {
            match self.cq.poll()? {
                Some(done) => self.finish(done)?.map_or(Ok(()), |arrival| handle(self, arrival))?,
                None if armed => return Ok(false),
                None => {
                    self.cq.arm(Wake::Any);
                    armed = true;
                }
            }
        }
        Ok(true)
    }

    fn finish(&mut self, mut done: Completion) -> Result<Option<Arrival>> {
        if let Err(error) = done.result {
            self.recover(error)?;
        }
        let (CompletionKind::Receive, Some(buffer)) = (done.kind, done.buffers.next()) else {
            return Ok(None);
        };
        // A packet of any other length is dropped.
        let smp = buffer.get(size_of::<Grh>()..).and_then(|bytes| Smp::read_from_bytes(bytes).ok());
        self.qp.receive.post(buffer, 0)?;
        Ok(smp.map(|smp| Arrival { smp, source: done.source() }))
    }

    /// Sends `smp` to the LID in `to`, by its service level and from its path bits. If the queue is
    /// full the packet is dropped, and whoever waits for it will ask again.
    pub fn send(&mut self, smp: &Smp, to: Source) -> Result<()> {
        let (Ok(mut buffer), Some(vacancy)) = (self.pool.take(), self.qp.send.ring.vacancy())
        else {
            tracing::warn!("dropping a management packet, as QP0 is full");
            return Ok(());
        };
        let psn = self.qp.psn;
        self.qp.psn = (psn + 1) % (1 << 24);
        buffer.set_contents(Packet::new(smp, to, psn).as_bytes())?;

        let flags = MlxFlags::new()
            .with_signaled(true)
            .with_vl15(true)
            .with_service_level(to.service_level())
            .with_keep_source_lid(to.lid() == PERMISSIVE_LID);
        let written = vacancy.write(
            Announcement { opcode: WqeOpcode::Send, fence: false, starts_batch: true },
            |wqe| {
                let (address, key) = (buffer.address(), buffer.local_key());
                wqe.push(MlxControl {
                    flags,
                    destination_lid: to.lid().into(),
                    variant_crc: 0.into(),
                });
                wqe.push(DataSegment::new(address, HEADERS_LEN, key));
                wqe.push(DataSegment::new(address + u64::from(HEADERS_LEN), MAD_SIZE as u32, key));
                wqe.push_inline(&[0; INVARIANT_CRC_SIZE]);
                Posted::Transfer(Transfer::new(CompletionKind::Send, 0, buffer.into(), 0))
            },
        );
        self.qp.send.ring.ring(written, 1);
        Ok(())
    }

    fn recover(&self, error: WorkError) -> Result<()> {
        tracing::warn!(%error, "a request on QP0 has failed");
        match self.qp.send.state()? {
            QueuePairState::Ready => Ok(()),
            QueuePairState::SendError => self.qp.send.shared.modify(Transition::ResumeAfterError),
            _ => Err(Error::Work(error)),
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.0.context.hca.firmware.reclaim(&ClosePort { port: self.0.number() });
    }
}

impl Packet {
    fn new(smp: &Smp, to: Source, psn: u32) -> Self {
        let lrh = Lrh {
            route: LrhRoute::new()
                .with_lane(MANAGEMENT_LANE)
                .with_service_level(to.service_level())
                .with_next_header(NextHeader::Bth)
                .with_destination_lid(to.lid()),
            source: LrhSource::new()
                .with_dwords(((size_of::<Self>() + INVARIANT_CRC_SIZE) / 4) as u16)
                // Otherwise the card fills in the rest of the port's LID.
                .with_lid(if to.lid() == PERMISSIVE_LID {
                    PERMISSIVE_LID
                } else {
                    to.path_bits().into()
                }),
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

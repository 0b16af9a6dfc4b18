//! QP0 and QP1, which carry a port's management datagrams (MADs). Software builds their headers.

use mthca_abi::card::Number;
use mthca_abi::card::cq::Source;
use mthca_abi::card::wqe::{DataSegment, MlxControl, MlxFlags, WqeOpcode};
use mthca_abi::wire::header::{
    Bth, BthOpcode, BthOperation, BthSequence, Deth, Grh, INVARIANT_CRC_SIZE, Lrh, LrhRoute,
    LrhSource, MANAGEMENT_LANE, NextHeader, PERMISSIVE_LID,
};
use mthca_abi::wire::mad::{MAD_SIZE, Mad, QP1_QKEY};
use mthca_firmware_cmds::commands::{SpecialQp, Transition};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::{QueuePair, QueuePairBuilder, QueuePairState};
use crate::error::{Error, Result, WorkError};
use crate::hca::QpNumber;
use crate::ring::completion::{Outcome, Polled};
use crate::ring::send::Announcement;
use crate::verbs::posted::{Posted, Transfer};
use crate::verbs::transport::Mlx;
use crate::verbs::{
    BufferPool, Completion, CompletionKind, CompletionQueue, Mtu, Port, ProtectionDomain, Wake,
};

const SEND_DEPTH: u32 = 64;
/// So that a flood on one port starves neither the other nor the health check.
const COMPLETIONS_PER_CALL: usize = 64;
const GRH_SIZE: usize = size_of::<Grh>();

pub struct ManagementQp {
    qp: QueuePair<Mlx>,
    which: SpecialQp,
    cq: CompletionQueue,
    pool: BufferPool,
}

/// Where a MAD came from, which is also where its answer goes.
#[derive(Clone, Copy, Debug, Default)]
pub struct MadAddress {
    /// The other port's LID, the service level, and the path bits of our own LID.
    pub route: Source,
    pub queue_pair: u32,
    pub pkey_index: u16,
    /// As the other port would send it.
    pub grh: Option<Grh>,
}

/// `None` if the datagram was not as long as a MAD.
pub type Received = Option<(Mad, MadAddress)>;

impl ManagementQp {
    /// Makes it ready to receive.
    pub(super) fn new(domain: &ProtectionDomain, port: &Port, which: SpecialQp) -> Result<Self> {
        let (receive_depth, qkey) = match which {
            SpecialQp::Subnet => (64, 0),
            SpecialQp::General => (256, QP1_QKEY),
        };
        let requests = SEND_DEPTH + receive_depth;
        let cq = CompletionQueue::new(&port.context, requests)?;
        // A datagram that did not fit would stop the queue pair.
        let largest = GRH_SIZE + Mtu::Bytes2048.bytes() as usize;
        let mut pool = domain.buffer_pool(requests as usize, largest)?;
        let mut builder = QueuePairBuilder::new(domain, port, &cq)
            .send_depth(SEND_DEPTH)
            .receive_depth(receive_depth)
            .starting_psn(0);
        builder.qkey = qkey;
        let mut qp = builder.build_as(QpNumber::special(domain.hca(), which, port.number()))?;
        for _ in 0..receive_depth {
            qp.receive.post(pool.take()?, 0)?;
        }
        qp.send.shared.modify(Transition::StartReceiving)?;
        Ok(Self { qp, which, cq, pool })
    }

    pub(super) fn start_sending(&self) -> Result<()> {
        self.qp.send.shared.modify(Transition::StartSending)
    }

    /// Starts the port's QP1.
    pub fn general(domain: &ProtectionDomain, port: &Port) -> Result<Self> {
        let started = Self::new(domain, port, SpecialQp::General)?;
        started.start_sending().map(|()| started)
    }

    /// Adds a bounded number of arrivals to `received`. Returns whether more may be waiting; if
    /// not, the next one will interrupt.
    ///
    /// After [`Error::Work`] or [`Error::Poll`] this queue pair is of no more use.
    pub fn receive(&mut self, received: &mut Vec<Received>) -> Result<bool> {
        let mut armed = false;
        for _ in 0..COMPLETIONS_PER_CALL {
            match self.cq.poll_raw()? {
                Some(polled) => received.extend(self.finish(polled)?),
                None if armed => return Ok(false),
                None => {
                    self.cq.arm(Wake::Any);
                    armed = true;
                }
            }
        }
        Ok(true)
    }

    fn finish(&mut self, polled: Polled<Posted>) -> Result<Option<Received>> {
        let arrival = match polled.outcome {
            Outcome::Received(arrival) => Some(arrival),
            _ => None,
        };
        let mut done = Completion::new(polled);
        if let Err(error) = done.result {
            self.recover(error)?;
        }
        let is_receive = done.kind != CompletionKind::Send;
        let Some(buffer) = done.buffers.pop_front().filter(|_| is_receive) else { return Ok(None) };
        // A receive starts with room for a GRH.
        let received = arrival.zip(Grh::read_from_prefix(&buffer).ok());
        let received = received.and_then(|(arrival, (grh, mad))| {
            let from = MadAddress {
                route: transmute!(arrival.source),
                queue_pair: arrival.remote_qp,
                pkey_index: (arrival.immediate >> 16) as u16,
                grh: arrival.has_grh().then_some(grh),
            };
            // Immediate data would stand where the P_Key index does.
            let is_plain = arrival.opcode == BthOpcode::UdSendOnly.0;
            Some((Mad::read_from_bytes(mad).ok().filter(|_| is_plain)?, from))
        });
        self.qp.receive.post(buffer, 0)?;
        Ok(Some(received))
    }

    /// Whether every send has completed, as far as [`receive`](Self::receive) has seen.
    pub fn is_idle(&self) -> bool {
        self.qp.send.ring.outstanding() == 0
    }

    /// Returns `false`, and sends nothing, if the queue is full.
    pub fn send(&mut self, mad: &Mad, to: &MadAddress, pkey: u16) -> Result<bool> {
        let (Ok(mut buffer), Some(vacancy)) = (self.pool.take(), self.qp.send.ring.vacancy())
        else {
            return Ok(false);
        };
        let psn = self.qp.psn;
        self.qp.psn = (psn + 1) & Number::MASK;
        let headers = headers(self.which, to, pkey, psn);
        buffer.set_contents(&[&headers, mad.as_bytes()].concat())?;

        let flags = MlxFlags::new()
            .with_signaled(true)
            .with_vl15(self.which == SpecialQp::Subnet)
            .with_service_level(to.route.service_level())
            .with_keep_source_lid(to.route.lid() == PERMISSIVE_LID);
        let written = vacancy.write(
            Announcement { opcode: WqeOpcode::Send, fence: false, starts_batch: true },
            |wqe| {
                let (address, key) = (buffer.address(), buffer.local_key());
                let destination_lid = to.route.lid().into();
                wqe.push(MlxControl { flags, destination_lid, variant_crc: 0.into() });
                wqe.push(DataSegment::new(address, headers.len() as u32, key));
                wqe.push(DataSegment::new(address + headers.len() as u64, MAD_SIZE as u32, key));
                wqe.push_inline(&[0; INVARIANT_CRC_SIZE]);
                Posted::Transfer(Transfer::new(CompletionKind::Send, 0, buffer.into(), 0))
            },
        );
        self.qp.send.ring.ring(written, 1);
        Ok(true)
    }

    fn recover(&self, error: WorkError) -> Result<()> {
        tracing::warn!(%error, ?self.which, "a request of a management queue pair has failed");
        match self.qp.send.state()? {
            QueuePairState::Ready => Ok(()),
            QueuePairState::SendError => self.qp.send.shared.modify(Transition::ResumeAfterError),
            _ => Err(Error::Work(error)),
        }
    }
}

fn headers(which: SpecialQp, to: &MadAddress, pkey: u16, psn: u32) -> Vec<u8> {
    // The card puts QP1's packets on the lane of their service level.
    let (lane, own_number, qkey) = match which {
        SpecialQp::Subnet => (MANAGEMENT_LANE, 0, 0),
        SpecialQp::General => (0, 1, QP1_QKEY),
    };
    let transport_len = size_of::<Bth>() + size_of::<Deth>() + MAD_SIZE + INVARIANT_CRC_SIZE;
    let grh = to.grh.map(|theirs| Grh {
        payload_length: (transport_len as u16).into(),
        hop_limit: u8::MAX,
        source_gid: theirs.destination_gid,
        destination_gid: theirs.source_gid,
        ..theirs
    });
    let grh = grh.as_slice().as_bytes();
    let lrh = Lrh {
        route: LrhRoute::new()
            .with_lane(lane)
            .with_service_level(to.route.service_level())
            .with_next_header(if grh.is_empty() { NextHeader::Bth } else { NextHeader::Grh })
            .with_destination_lid(to.route.lid()),
        source: LrhSource::new()
            .with_dwords(((size_of::<Lrh>() + grh.len() + transport_len) / 4) as u16)
            .with_lid(match to.route.lid() {
                PERMISSIVE_LID => PERMISSIVE_LID,
                // The card fills in the rest of the port's LID.
                _ => to.route.path_bits().into(),
            }),
    };
    let bth = Bth {
        operation: BthOperation::new().with_opcode(BthOpcode::UdSendOnly).with_pkey(pkey),
        destination_qp: Number::of(to.queue_pair),
        sequence: BthSequence::new().with_psn(psn),
    };
    let deth = Deth { qkey: qkey.into(), source_qp: Number::of(own_number) };
    [lrh.as_bytes(), grh, bth.as_bytes(), deth.as_bytes()].concat()
}

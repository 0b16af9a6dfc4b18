//! Sending and receiving management datagrams (MADs) on QP0 or QP1.
//!
//! These QPs use the card's MLX transport, for which software builds the LRH, GRH, BTH and DETH of
//! each packet. The WQE's control segment is `wqe_segment_ctrl_mlx` in the PRMs. Linux builds the
//! same in `build_mlx_header`.

use mthca_abi::card::Number;
use mthca_abi::card::cq::CqeSource;
use mthca_abi::card::wqe::{DataSegment, MlxFlags, MlxSegment, WqeOpcode};
use mthca_abi::wire::header::{DEFAULT_PKEY, Grh, ICRC_SIZE, PERMISSIVE_LID, VL15};
use mthca_abi::wire::mad::{MAD_SIZE, Mad, QP1_QKEY};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::UdHeaders;
use crate::error::{Error, Result, WorkError};
use crate::hca::{QpChanges, QpNumber, SpecialQpType, Transition};
use crate::ring::completion::{PolledRequest, RequestOutcome};
use crate::ring::send::NextSegmentFields;
use crate::verbs::posted::{Posted, Summary};
use crate::verbs::qp::{QueuePair, QueuePairBuilder, QueuePairState};
use crate::verbs::transport::Mlx;
use crate::verbs::{
    BufferPool, Completion, CompletionKind, CompletionQueue, Mtu, Port, ProtectionDomain, Wake,
};

const SEND_DEPTH: u32 = 64;
/// Bounds the work of one `receive`, so that a flood on one port starves neither the other port nor
/// the health check.
const COMPLETIONS_PER_CALL: usize = 64;
const GRH_SIZE: usize = size_of::<Grh>();

/// A port's QP0 or QP1, with its CQ and its buffers.
pub struct MadQp {
    qp: QueuePair<Mlx>,
    which: SpecialQpType,
    cq: CompletionQueue,
    pool: BufferPool,
    port: Port,
}

/// Where a MAD came from, which is also where its answer goes.
#[derive(Clone, Copy, Debug, Default)]
pub struct MadAddress {
    /// The remote port's LID, the SL, and the path bits of our own LID.
    pub route: CqeSource,
    /// The remote QPN.
    pub qpn: u32,
    /// The entry of our port's P_Key table.
    pub pkey_index: u16,
    /// The GRH as the remote port would send it, so its source GID is the remote port's. Sending
    /// swaps the two GIDs.
    pub grh: Option<Grh>,
}

/// A received MAD and its sender. It is `None` if the receive failed, or if the datagram did not
/// have the length of a MAD.
pub type Received = Option<(Mad, MadAddress)>;

impl MadQp {
    /// Creates the QP, fills its receive queue, and takes the QP to RTR.
    pub(super) fn new(
        domain: &ProtectionDomain,
        port: &Port,
        which: SpecialQpType,
    ) -> Result<Self> {
        let (receive_depth, qkey) = match which {
            SpecialQpType::Smi => (64, 0),
            SpecialQpType::Gsi => (256, QP1_QKEY),
        };
        let requests = SEND_DEPTH + receive_depth;
        let cq = CompletionQueue::new(&port.context, requests)?;
        // Buffers have room for the largest datagram, because one that did not fit would put the QP
        // in the error state.
        let largest = GRH_SIZE + Mtu::Bytes2048.bytes() as usize;
        let mut pool = domain.buffer_pool(requests as usize, largest)?;
        let mut builder = QueuePairBuilder::new(domain, port, &cq)
            .send_depth(SEND_DEPTH)
            .receive_depth(receive_depth)
            .starting_psn(0);
        builder.qkey = qkey;
        let mut qp =
            builder.build_with_qpn(QpNumber::special(domain.hca(), which, port.number()))?;
        for _ in 0..receive_depth {
            qp.receive.post(pool.take()?, 0)?;
        }
        qp.send.shared.state_machine().run(Transition::Init2Rtr)?;
        Ok(Self { qp, which, cq, pool, port: port.clone() })
    }

    /// Takes the QP from RTR to RTS, with a starting PSN of 0.
    pub(super) fn modify_to_rts(&self) -> Result<()> {
        let changes = QpChanges { sq_psn: Some(0), ..QpChanges::default() };
        self.qp.send.shared.state_machine().modify(Transition::Rtr2Rts, &changes)
    }

    /// Creates the port's QP1, the general services interface (GSI), and takes it to RTS.
    pub fn start_qp1(domain: &ProtectionDomain, port: &Port) -> Result<Self> {
        let started = Self::new(domain, port, SpecialQpType::Gsi)?;
        started.modify_to_rts().map(|()| started)
    }

    /// Polls a bounded number of completions, and adds the MADs among them to `received`. Returns
    /// `true` if more may be waiting. After `false` the CQ is armed, so the next completion
    /// interrupts.
    ///
    /// After [`Error::Work`] or [`Error::Poll`] this queue pair is of no more use.
    pub fn receive(&mut self, received: &mut Vec<Received>) -> Result<bool> {
        let mut armed = false;
        for _ in 0..COMPLETIONS_PER_CALL {
            let cqe = self.cq.peek_raw_cqe();
            match self.cq.poll_raw()? {
                Some(polled) => {
                    if let (SpecialQpType::Gsi, RequestOutcome::Received(_)) =
                        (self.which, &polled.outcome)
                    {
                        self.qp.send.shared.domain.hca().note_qp1_receive(cqe);
                    }
                    received.extend(self.handle_completion(polled)?);
                }
                None if armed => return Ok(false),
                None => {
                    self.cq.arm(Wake::Any);
                    armed = true;
                }
            }
        }
        Ok(true)
    }

    /// Handles one completion. For a receive it posts the buffer again, and returns what had
    /// arrived. For a send it returns `None`.
    fn handle_completion(&mut self, polled: PolledRequest<Posted>) -> Result<Option<Received>> {
        let arrival = match polled.outcome {
            RequestOutcome::Received(arrival) => Some(arrival),
            _ => None,
        };
        let mut done = Completion::new(polled);
        if let Err(error) = done.result {
            self.recover(error)?;
        }
        let is_receive = done.kind != CompletionKind::Send;
        let Some(buffer) = done.buffers.pop_front().filter(|_| is_receive) else { return Ok(None) };
        // A receive's buffer starts with room for a GRH, whether the packet had one or not.
        let received = arrival.zip(Grh::read_from_prefix(&buffer).ok());
        let received = received.and_then(|(arrival, (grh, mad))| {
            // The CQE's opcode is ignored. QP1 reports every MAD as a send with immediate data, and
            // puts the P_Key index where that data would be (the PRMs' `completion_queue_entry`).
            let source: CqeSource = transmute!(arrival.source);
            let from = MadAddress {
                route: source.without_reserved_bits(),
                qpn: arrival.remote_qpn,
                // Only QP1's CQEs have a P_Key index (`completion_queue_entry`).
                pkey_index: match self.which {
                    SpecialQpType::Smi => 0,
                    SpecialQpType::Gsi => (arrival.immediate >> 16) as u16,
                },
                grh: arrival.has_grh().then_some(grh),
            };
            self.capture_received(&from, mad);
            // A datagram that is not exactly one MAD is dropped, as in iPXE's
            // `ib_mi_complete_recv`. Linux's receives have room for just a GRH and a MAD, so the
            // card's byte count cannot include anything more, such as the CRC.
            Some((Mad::read_from_bytes(mad).ok()?, from))
        });
        self.qp.receive.post(buffer, 0)?;
        Ok(Some(received))
    }

    /// Whether every send has completed, as far as [`receive`](Self::receive) has seen.
    pub fn is_idle(&self) -> bool {
        self.qp.send.ring.outstanding() == 0
    }

    /// Sends `mad` with `pkey` in its BTH. Returns `false`, and sends nothing, if the send queue is
    /// full.
    pub fn send(&mut self, mad: &Mad, to: &MadAddress, pkey: u16) -> Result<bool> {
        let (Ok(mut buffer), Some(vacancy)) = (self.pool.take(), self.qp.send.ring.vacancy())
        else {
            return Ok(false);
        };
        let psn = self.qp.psn;
        self.qp.psn = (psn + 1) & Number::MASK;
        let fields = headers_to(self.which, to, pkey, psn);
        let headers = fields.encode(MAD_SIZE);
        buffer.set_contents(&[&headers, mad.as_bytes()].concat())?;

        let flags = MlxFlags::new()
            .with_signaled(true)
            .with_vl15(self.which == SpecialQpType::Smi)
            .with_sl(to.route.sl())
            .with_slr(to.route.rlid() == PERMISSIVE_LID);
        vacancy.post(NextSegmentFields { opcode: WqeOpcode::Send, fence: false }, |wqe| {
            let (address, lkey) = (buffer.address(), buffer.local_key());
            let destination_lid = to.route.rlid().into();
            // The DLID here must equal that in the LRH. A VCRC of 0, and an inline ICRC of 0 at
            // the end, make the card compute both CRCs (`wqe_segment_ctrl_mlx`).
            wqe.push(MlxSegment { flags, rlid: destination_lid, vcrc: 0.into() });
            wqe.push(DataSegment::new(address, headers.len() as u32, lkey));
            wqe.push(DataSegment::new(address + headers.len() as u64, MAD_SIZE as u32, lkey));
            wqe.push_inline(&[0; ICRC_SIZE]);
            Posted::Owned(Summary::new(CompletionKind::Send, 0, 0), buffer.into())
        });
        if let Some(tap) = self.port.tap() {
            tap.sent(fields, mad.as_bytes());
        }
        Ok(true)
    }

    /// Records a received datagram, if the card has a capture. A completion has no PSN.
    fn capture_received(&self, from: &MadAddress, payload: &[u8]) {
        let Some(tap) = self.port.tap() else { return };
        let pkey = match self.which {
            SpecialQpType::Smi => DEFAULT_PKEY,
            SpecialQpType::Gsi => tap.pkey(from.pkey_index),
        };
        // The packet had the headers of an answer to it, with the two ends exchanged.
        let answer = headers_to(self.which, from, pkey, 0);
        let headers = UdHeaders {
            slid: answer.dlid,
            dlid: answer.slid,
            src_qpn: answer.dest_qpn,
            dest_qpn: answer.src_qpn,
            grh: from.grh,
            ..answer
        };
        tap.received(headers, payload);
    }

    /// Resumes the send queue if the failed request has stopped it. Fails if the QP is in any other
    /// state than RTS or SQE.
    fn recover(&self, error: WorkError) -> Result<()> {
        log!(WARN, %error, ?self.which, "a request of a management queue pair has failed");
        match self.qp.send.state()? {
            QueuePairState::Ready => Ok(()),
            QueuePairState::SendError => {
                self.qp.send.shared.state_machine().run(Transition::SqErr2Rts)
            }
            _ => Err(Error::Work(error)),
        }
    }
}

/// The headers of a MAD's packet.
fn headers_to(which: SpecialQpType, to: &MadAddress, pkey: u16, psn: u32) -> UdHeaders {
    // The card replaces the VL of a QP1 packet with the one that its SL maps to. Only a packet that
    // the card loops back keeps the VL given here (illumos's `tavor_wqe_mlx_build`).
    let (vl, src_qpn, qkey) = match which {
        SpecialQpType::Smi => (VL15, 0, 0),
        SpecialQpType::Gsi => (0, 1, QP1_QKEY),
    };
    let grh = to.grh.map(|theirs| Grh {
        hop_limit: u8::MAX,
        sgid: theirs.dgid,
        dgid: theirs.sgid,
        ..theirs
    });
    let (sl, dlid) = (to.route.sl(), to.route.rlid());
    let slid = match dlid {
        PERMISSIVE_LID => PERMISSIVE_LID,
        // The card fills in the rest of the port's LID (`wqe_segment_ctrl_mlx.slr`).
        _ => to.route.ml_path().into(),
    };
    UdHeaders { vl, sl, slid, dlid, grh, pkey, dest_qpn: to.qpn, psn, qkey, src_qpn }
}

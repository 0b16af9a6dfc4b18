//! Decodes the entries of a completion queue (CQEs), and reports the consumer index to the card.
//!
//! Sources: `mthca_poll_one`, `update_cons_index` and `mthca_cq_resize_copy_cqes` in Linux's
//! `mthca_cq.c`, and the PRM's `completion_queue_entry`, `completion_with_error` and
//! `cq_cmd_doorbell`.

use std::mem::offset_of;

use mthca_abi::card::cq::{Cqe, CqeSource, IS_SEND, OPCODE_RECEIVE_ERROR, OPCODE_SEND_ERROR};
use mthca_abi::card::tavor::{CqCommand, CqDoorbell, CqRequest};
use mthca_abi::card::{Number, doorbell};
use mthca_abi::wire::header::BthOpcode;

use super::Doorbell;
use super::ownership::{OldestEntry, OwnershipRing, SwOwnedEntry};
use super::wq_table::{WqId, WqKind};

/// How many consumed CQEs Tavor may be left unaware of. Reporting the consumer index to Tavor costs
/// an MMIO doorbell, so it is done only when more than this many have gathered. Until then the card
/// counts them as occupied, so the CQ needs as many spare entries.
pub const TAVOR_LAG: u32 = 15;

/// The CQEs of one completion queue, and its consumer index.
pub struct CqBuffer {
    ring: OwnershipRing,
    reporter: CiReporter,
}

/// Reports a CQ's consumer index to the card: by doorbell record on a mem-free card, and by
/// doorbell on Tavor.
struct CiReporter {
    doorbell: Doorbell,
    /// Tavor only: the consumer index that the card was last told.
    reported: u32,
    /// Tavor only: how far `reported` may fall behind the true consumer index.
    lag: u32,
}

/// The CQE at the consumer index, with the means to release it.
pub struct OldestCqe<'a> {
    oldest: OldestEntry<'a>,
    reporter: &'a mut CiReporter,
}

/// The fields that every CQE has, which name the WQE that has completed.
#[derive(Clone, Copy)]
pub struct CompletedWqe {
    pub wq: WqId,
    /// The WQE's address, as the card sees it.
    pub address: u32,
    pub is_error: bool,
}

/// The fields that only the CQE of a successful receive has.
#[derive(Clone, Copy)]
pub struct ReceiveCqe {
    /// The BTH opcode of the message's last packet.
    pub opcode: u8,
    /// The bytes received. On a UD queue they include 40 for the GRH, whether or not there was one.
    pub byte_count: u32,
    /// The immediate data in host byte order, if the opcode says that there is some.
    pub immediate: u32,
    /// The QPN of a datagram's sender.
    pub remote_qpn: u32,
    /// The bits of a [`CqeSource`], which has the sender's LID, in the card's byte order.
    pub source: u32,
}

impl ReceiveCqe {
    /// Whether the datagram came with a GRH.
    #[inline(always)]
    pub fn has_grh(self) -> bool {
        const HAS_GRH: u32 = zerocopy::transmute!(CqeSource::new().with_has_grh(true));
        self.source & HAS_GRH != 0
    }
}

impl SwOwnedEntry<'_> {
    /// The dword at `offset`, in host byte order.
    #[inline(always)]
    fn field(self, offset: usize) -> u32 {
        u32::from_be(self.dword(offset))
    }

    /// The WQE that this CQE names, for a caller that knows from
    /// [`succeeded_on`](Self::succeeded_on) that it succeeded on a queue of this `kind`.
    #[inline(always)]
    pub fn successful_wqe(self, kind: WqKind) -> CompletedWqe {
        let qpn = self.field(offset_of!(Cqe, my_qpn)) & Number::MASK;
        CompletedWqe { wq: WqId::new(qpn, kind), address: self.wqe_address(), is_error: false }
    }

    /// The kind of work queue on which the request succeeded, or `None` for an error CQE.
    #[inline(always)]
    pub fn succeeded_on(self) -> Option<WqKind> {
        let [opcode, flags, ..] = self.dword(offset_of!(Cqe, opcode)).to_ne_bytes();
        let kind = if flags & IS_SEND != 0 { WqKind::Send } else { WqKind::Receive };
        (opcode < OPCODE_RECEIVE_ERROR).then_some(kind)
    }

    /// The WQE that this CQE names, whether or not it succeeded. In an error CQE only the opcode
    /// tells a send from a receive (the PRM's `completion_with_error`).
    pub fn completed_wqe(self) -> CompletedWqe {
        let [opcode, ..] = self.dword(offset_of!(Cqe, opcode)).to_ne_bytes();
        let failed_on = if opcode == OPCODE_SEND_ERROR { WqKind::Send } else { WqKind::Receive };
        match self.succeeded_on() {
            Some(kind) => self.successful_wqe(kind),
            None => CompletedWqe { is_error: true, ..self.successful_wqe(failed_on) },
        }
    }

    /// Whether this is the CQE of a received send, on the QP whose [`Number`] is `qpn`.
    #[inline(always)]
    pub fn is_message_for(self, qpn: Number) -> bool {
        let [opcode, flags, ..] = self.dword(offset_of!(Cqe, opcode)).to_ne_bytes();
        let qpn: u32 = zerocopy::transmute!(qpn);
        // An error CQE's opcode is not that of a send, whatever its transport bits.
        flags & IS_SEND == 0
            && BthOpcode(opcode).operation().is_send()
            && self.dword(offset_of!(Cqe, my_qpn)) & Number::MASK.to_be() == qpn
    }

    /// The address of the WQE that this CQE names, as the card sees it.
    #[inline(always)]
    pub fn wqe_address(self) -> u32 {
        self.field(offset_of!(Cqe, wqe_addr))
    }

    /// The fields of a successful receive. They mean nothing in any other CQE.
    #[inline(always)]
    pub fn receive_fields(self) -> ReceiveCqe {
        ReceiveCqe {
            opcode: self.dword(offset_of!(Cqe, opcode)).to_ne_bytes()[0],
            byte_count: self.field(offset_of!(Cqe, byte_cnt)),
            immediate: self.field(offset_of!(Cqe, imm_etype_pkey)),
            // The byte above the QPN may hold a checksum (the PRM's
            // `completion_queue_entry.checksum_7_0`).
            remote_qpn: self.field(offset_of!(Cqe, rqpn)) & Number::MASK,
            source: self.dword(offset_of!(Cqe, source)),
        }
    }
}

impl CqBuffer {
    pub fn new(ring: OwnershipRing, doorbell: Doorbell, lag: u32) -> Self {
        Self { ring, reporter: CiReporter { doorbell, reported: 0, lag } }
    }

    pub fn is_tavor(&self) -> bool {
        self.reporter.doorbell.is_tavor()
    }

    #[inline(always)]
    pub fn ring(&self) -> &OwnershipRing {
        &self.ring
    }

    #[inline(always)]
    pub fn oldest(&mut self) -> Option<OldestCqe<'_>> {
        Some(OldestCqe { oldest: self.ring.oldest()?, reporter: &mut self.reporter })
    }

    /// Like [`OldestCqe::release`], for the `count` oldest CQEs, which have been handed back.
    #[inline(always)]
    pub fn release_run(&mut self, count: u32) {
        self.reporter.report(self.ring.advance(count));
    }

    /// Tells Tavor of the consumed CQEs that it has not been told of. A mem-free card's record is
    /// always up to date.
    pub fn report_consumer_index(&mut self) {
        if self.is_tavor() && self.ring.consumer_index() != self.reporter.reported {
            self.reporter.ring_tavor(self.ring.consumer_index());
        }
    }

    /// Switches to the `ring` that RESIZE_CQ has given the card, and copies the unread CQEs into
    /// it. Call [`report_consumer_index`](Self::report_consumer_index) before that command. Returns
    /// how far the switch has moved the consumer index.
    pub fn move_to(&mut self, mut ring: OwnershipRing, lag: u32) -> u32 {
        let (before, pending) = (self.ring.consumer_index(), self.ring.pending());
        // Tavor keeps its producer index modulo the old ring's size, and goes on from that value in
        // the new ring. The copied CQEs must end just before it.
        let wrapped = before.wrapping_add(pending) % self.ring.count();
        let after = if self.is_tavor() { wrapped.wrapping_sub(pending) } else { before };
        ring.copy_pending(&self.ring, after);
        (self.ring, self.reporter.reported, self.reporter.lag) = (ring, after, lag);
        after.wrapping_sub(before)
    }
}

impl<'a> OldestCqe<'a> {
    #[inline(always)]
    pub fn entry(&self) -> SwOwnedEntry<'a> {
        self.oldest.entry
    }

    /// Hands the CQE back to the card, and then reports the new consumer index. On Tavor the report
    /// may be put off, as [`TAVOR_LAG`] describes.
    #[inline(always)]
    pub fn release(&mut self) {
        self.reporter.report(self.oldest.release());
    }
}

impl CiReporter {
    #[inline(always)]
    fn report(&mut self, index: u32) {
        match &self.doorbell.record {
            Some(record) => record.publish(index),
            None if index.wrapping_sub(self.reported) > self.lag => self.ring_tavor(index),
            None => {}
        }
    }

    /// Rings the doorbell that advances Tavor's consumer index to `index`, which must be beyond
    /// `reported`.
    #[inline(always)]
    fn ring_tavor(&mut self, index: u32) {
        let unreported = index.wrapping_sub(std::mem::replace(&mut self.reported, index));
        self.doorbell.uar.ring::<{ doorbell::CQ_DOORBELL }>(CqDoorbell {
            request: CqRequest::pack(self.doorbell.number, CqCommand::IncrementCi),
            // The card advances the index by one more than the parameter (the PRM's
            // `cq_cmd_doorbell`, and illumos's `tavor_cq_poll`).
            parameter: (unreported - 1).into(),
        });
    }
}

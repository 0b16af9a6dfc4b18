//! The requester of an RC or UC QP. It cuts each send WQE into packets, and retransmits by going
//! back to the oldest unacknowledged PSN.
//!
//! Linux's `rxe_req.c` does the same in `rxe_requester`, `next_opcode_rc` and `req_retry`. The
//! limits come from the PRMs' `queue_pair_ee_context_entry`.

use std::ops::Range;
use std::time::Duration;

use mthca_abi::card::cq::Syndrome;
use mthca_abi::card::qp::{PmState, QpState, ServiceType};
use mthca_abi::card::wqe::WqeOpcode;
use mthca_abi::wire::header::{AtomicEth, PacketOperation, Reth};

use super::HwQp;
use super::send_wqe::{ExtraSegment, FetchedSend};
use crate::chip::ChipCore;
use crate::chip::memory::TptAccess;
use crate::packet::Outbox;

/// The most packets that may be unacknowledged. This bounds how much one loss makes the requester
/// send again.
///
/// End-to-end credits are not modelled. The responder never gives a credit count and the requester
/// ignores any, so a sender that outruns the receives always gets an RNR NAK, where a real card may
/// just wait.
const WINDOW: u64 = 256;
/// The window if the peer is in another process. It keeps the sender, the switch and the receiver
/// at work at the same time.
const DISTANT_WINDOW: u64 = 512;
/// The value of the PRMs' `queue_pair_ee_context_entry.flight_lim` that sets no limit on messages
/// in flight. Other values are logarithms.
const UNLIMITED_FLIGHT: u8 = 0xf;
/// The requester asks for an ACK at least every 2^6 packets, which is well within [`WINDOW`].
const LOG_MAX_ACK_INTERVAL: u8 = 6;
/// The least local ACK timeout: 4.096 µs × 2^7, or about half a millisecond. The standard allows
/// such a floor.
const MIN_TIMEOUT_CODE: u8 = 7;
/// The least timeout if the peer is in another process: 17 ms. That peer answers only when the host
/// gives it a processor.
const MIN_DISTANT_TIMEOUT_CODE: u8 = 12;
/// The least timeout of the last try to reach a peer in another process: 1.07 s. Earlier tries keep
/// their pace, so a lost packet is soon sent again, but a busy host does not fail a connection.
const MIN_LAST_DISTANT_TIMEOUT_CODE: u8 = 18;

/// The requester's state. Its PSNs are not cut to 24 bits, so they compare as plain numbers.
#[derive(Default)]
pub(super) struct Requester {
    /// The oldest PSN that is not acknowledged.
    pub unacked_psn: u64,
    /// The next PSN to send. It goes back to `unacked_psn` for a retransmission.
    pub next_psn: u64,
    /// The first PSN that has never been sent.
    pub unsent_psn: u64,
    /// The first PSN that is not assigned to a fetched WQE.
    unassigned_psn: u64,
    /// The position, among the fetched WQEs, of the WQE that holds `next_psn`.
    pub cursor: usize,
    /// The number of RDMA reads and atomics among the WQEs before `cursor`.
    pub outstanding_rd_atomic: u32,
    pub retries_used: u8,
    pub rnr_retries_used: u8,
    /// The requester has gone back to retransmit, and responses to the earlier attempt may still
    /// arrive.
    pub is_retransmitting: bool,
    /// The requester is waiting out the delay of an RNR NAK.
    pub in_rnr_wait: bool,
}

impl Requester {
    pub fn starting_at(psn: u32) -> Self {
        let psn = psn.into();
        Self {
            unacked_psn: psn,
            next_psn: psn,
            unsent_psn: psn,
            unassigned_psn: psn,
            ..Self::default()
        }
    }

    pub fn assign_psns(&mut self, packets: u64) -> Range<u64> {
        let start = self.unassigned_psn;
        self.unassigned_psn += packets;
        start..self.unassigned_psn
    }

    /// Whether every request that was started has completed, given the oldest fetched WQE.
    pub fn is_drained(&self, oldest: Option<&FetchedSend>) -> bool {
        oldest.is_none_or(|wqe| wqe.psns.start >= self.unsent_psn)
    }

    /// Gives up on every fetched WQE.
    pub fn skip_all(&mut self) {
        let psn = self.unassigned_psn;
        *self = Self {
            unacked_psn: psn,
            next_psn: psn,
            unsent_psn: psn,
            unassigned_psn: psn,
            ..Self::default()
        };
    }

    /// Starts to retransmit from the oldest unacknowledged PSN.
    pub fn go_back(&mut self) {
        (self.next_psn, self.cursor, self.outstanding_rd_atomic) = (self.unacked_psn, 0, 0);
        self.is_retransmitting = true;
    }
}

/// The BTH operation of a packet, given whether it is the first and the last of its message.
fn packet_operation(opcode: WqeOpcode, first: bool, last: bool) -> PacketOperation {
    use PacketOperation as Op;
    let [start, middle, end, only] = match opcode {
        WqeOpcode::RdmaRead => return Op::RdmaReadRequest,
        WqeOpcode::AtomicCs => return Op::CompareSwap,
        WqeOpcode::AtomicFa => return Op::FetchAdd,
        WqeOpcode::RdmaWrite => {
            [Op::RdmaWriteFirst, Op::RdmaWriteMiddle, Op::RdmaWriteLast, Op::RdmaWriteOnly]
        }
        WqeOpcode::RdmaWriteImm => [
            Op::RdmaWriteFirst,
            Op::RdmaWriteMiddle,
            Op::RdmaWriteLastWithImmediate,
            Op::RdmaWriteOnlyWithImmediate,
        ],
        WqeOpcode::SendImm => {
            [Op::SendFirst, Op::SendMiddle, Op::SendLastWithImmediate, Op::SendOnlyWithImmediate]
        }
        _ => [Op::SendFirst, Op::SendMiddle, Op::SendLast, Op::SendOnly],
    };
    match (first, last) {
        (true, true) => only,
        (true, false) => start,
        (false, false) => middle,
        (false, true) => end,
    }
}

impl HwQp {
    /// Sends the next request packet. Returns false if there is none, or if it must wait.
    pub(super) fn send_request(&mut self, core: &mut ChipCore, out: &mut Outbox) -> bool {
        let Requester { next_psn, unacked_psn, cursor, outstanding_rd_atomic, in_rnr_wait, .. } =
            self.requester;
        let Some(wqe) = self.sq.wqes.get(cursor) else { return false };
        let (is_read_or_atomic, end) = (wqe.is_read_or_atomic(), wqe.psns.end);
        let held_by_reads = wqe.fence && outstanding_rd_atomic > 0
            || is_read_or_atomic && outstanding_rd_atomic >= 1 << self.context.requester.sra_max();
        let held_by_drain =
            self.state() == QpState::Draining && self.requester.is_drained(Some(wqe));
        let log_flight = self.context.requester.flight_lim();
        let window = if core.has_distant_peers { DISTANT_WINDOW } else { WINDOW };
        let held_by_acks = next_psn - unacked_psn >= window
            || cursor >= 1 << log_flight && log_flight != UNLIMITED_FLIGHT;
        if in_rnr_wait || held_by_reads || held_by_drain || held_by_acks {
            return false;
        }
        if wqe.psns.is_empty() {
            return cursor == 0 && self.execute_local(core);
        }

        if let Err(syndrome) = self.send_packet(core, wqe, out) {
            self.sq.wqes[cursor].error = Some(syndrome);
            if cursor == 0 {
                self.fail_send(core, syndrome);
            }
            return false;
        }

        let requester = &mut self.requester;
        requester.next_psn = if is_read_or_atomic { end } else { next_psn + 1 };
        requester.unsent_psn = requester.unsent_psn.max(requester.next_psn);
        requester.cursor += usize::from(requester.next_psn == end);
        requester.outstanding_rd_atomic += u32::from(is_read_or_atomic);
        if self.service() == ServiceType::Uc {
            self.acknowledge_to(core, next_psn + 1);
        } else if self.deadline.is_none() {
            self.restart_timer(core);
        }
        true
    }

    /// Runs the oldest WQE, which is a NOP or a bind and sends no packet. Returns whether it
    /// succeeded.
    fn execute_local(&mut self, core: &mut ChipCore) -> bool {
        let Some(wqe) = self.sq.wqes.front() else { return false };
        let mut failure = wqe.error;
        if let (ExtraSegment::Bind(request), None) = (&wqe.extra, failure)
            && let Err(error) = core.memory.bind(self.pd(), request)
        {
            self.report_tpt_error(core, error);
            failure = Some(Syndrome::MwBind);
        }
        match failure {
            Some(syndrome) => self.fail_send(core, syndrome),
            None => self.acknowledge_to(core, self.requester.unacked_psn),
        }
        failure.is_none()
    }

    /// Makes the checks of a request that are possible before any of it is sent.
    fn check_request(&self, core: &mut ChipCore, wqe: &FetchedSend) -> Result<(), Syndrome> {
        let (enables, len) = (self.context.requester, wqe.sg_list.len());
        let (enabled, fits) = match wqe.extra {
            ExtraSegment::Atomic(_) => (enables.sae(), len == 8),
            _ => (enables.sre() || !wqe.is_read_or_atomic(), len <= self.max_message()),
        };
        if !enabled || wqe.is_read_or_atomic() && self.service() == ServiceType::Uc {
            return Err(Syndrome::LocalQpOperation);
        }
        if !fits {
            return Err(Syndrome::LocalLength);
        }
        let access =
            if wqe.is_read_or_atomic() { TptAccess::LocalWrite } else { TptAccess::LocalRead };
        wqe.sg_list.check(&core.memory, access(self.pd())).map_err(|_| Syndrome::LocalProtection)
    }

    fn send_packet(
        &self,
        core: &mut ChipCore,
        wqe: &FetchedSend,
        out: &mut Outbox,
    ) -> Result<(), Syndrome> {
        wqe.error.map_or(Ok(()), Err)?;
        let psn = self.requester.next_psn;
        let (first, last) = (psn == wqe.psns.start, psn + 1 == wqe.psns.end);
        if first {
            self.check_request(core, wqe)?;
        }
        let offset = (psn - wqe.psns.start) * self.mtu();
        let remaining = wqe.sg_list.len() - offset;
        let operation = packet_operation(wqe.opcode, first, last);
        let is_read = operation == PacketOperation::RdmaReadRequest;

        core.payload.resize(
            if wqe.is_read_or_atomic() { 0 } else { remaining.min(self.mtu()) as usize },
            0,
        );
        wqe.sg_list.read(&core.memory, self.pd(), offset, &mut core.payload).map_err(|error| {
            self.report_tpt_error(core, error);
            Syndrome::LocalProtection
        })?;

        let mut headers = self.headers(core, operation, psn as u32);
        let interval = 1 << self.context.requester.ack_req_freq().min(LOG_MAX_ACK_INTERVAL);
        let position = psn - wqe.psns.start + 1;
        let wants_ack = last || is_read || position & (interval - 1) == 0;
        headers.bth.sequence.set_ack_req(wants_ack && self.service() == ServiceType::Rc);
        let completes_receive = last && (operation.is_send() || operation.has_immediate());
        headers.bth.operation.set_solicited(completes_receive && wqe.control.flags.solicited());
        headers.immediate = operation.has_immediate().then_some(wqe.control.immediate);
        // A retransmitted RDMA read asks only for the data that is missing.
        headers.reth = (is_read || first && operation.is_write()).then(|| Reth {
            va: wqe.raddr.raddr.get().wrapping_add(offset).into(),
            rkey: wqe.raddr.rkey,
            dma_length: (remaining as u32).into(),
        });
        if let ExtraSegment::Atomic(operands) = wqe.extra {
            let (address, key) = (wqe.raddr.raddr, wqe.raddr.rkey);
            headers.atomic_eth = Some(AtomicEth {
                va: address,
                rkey: key,
                swap_add: operands.swap_add,
                compare: operands.compare,
            });
        }
        self.transmit(core, out, headers);
        Ok(())
    }

    /// Restarts the ACK timeout if a packet is unacknowledged, and otherwise stops it. An RNR wait
    /// is left running.
    pub(super) fn restart_timer(&mut self, core: &ChipCore) {
        if self.requester.in_rnr_wait {
            return;
        }
        let code = self.context.pri_path.timing.ack_timeout();
        let running = code != 0 && self.requester.unacked_psn < self.requester.next_psn;
        let is_last_try = self.requester.retries_used >= self.context.requester.retry_count();
        let least = match (core.has_distant_peers, is_last_try) {
            (false, _) => MIN_TIMEOUT_CODE,
            (true, false) => MIN_DISTANT_TIMEOUT_CODE,
            (true, true) => MIN_LAST_DISTANT_TIMEOUT_CODE,
        };
        let timeout = Duration::from_nanos(4096 << code.max(least));
        self.deadline = running.then(|| core.now + timeout);
    }

    /// Ends an RNR wait, or else handles an ACK timeout.
    pub(super) fn time_out(&mut self, core: &mut ChipCore) {
        if !std::mem::take(&mut self.requester.in_rnr_wait) {
            self.retry(core);
        }
    }

    /// Retransmits. When the retries are used up, the QP migrates if it is armed, and otherwise the
    /// oldest send fails.
    pub(super) fn retry(&mut self, core: &mut ChipCore) {
        if self.requester.retries_used < self.context.requester.retry_count() {
            self.requester.retries_used += 1;
        } else if self.context.flags.pm_state() == PmState::Armed {
            self.migrate(core);
        } else {
            return self.fail_send(core, Syndrome::RetryExceeded);
        }
        self.requester.go_back();
        self.restart_timer(core);
    }
}

//! The reliable connection's requester: segmentation, acknowledgements and retransmission.

use std::ops::Range;
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::cq::Syndrome;
use mthca_abi::card::qp::QpState;
use mthca_abi::card::wqe::WqeOpcode;
use mthca_abi::wire::header::{AckKind, Aeth, NakCode, Operation, Reth};

use super::QueuePair;
use super::send_queue::SendWork;
use crate::chip::Core;
use crate::chip::memory::Access;
use crate::packet::{Outbox, Packet};

/// The most packets that go unacknowledged. It bounds what one loss costs.
const WINDOW: u64 = 256;
const LOG_MAX_ACK_INTERVAL: u8 = 6;
/// Timeouts have a floor of about half a millisecond, as the standard allows.
const MIN_TIMEOUT_CODE: u8 = 7;
const ENDLESS_RNR_RETRIES: u8 = 7;

/// Sequence numbers here are not cut to 24 bits, so they compare plainly.
#[derive(Default)]
pub(super) struct Requester {
    /// The oldest that is not acknowledged.
    pub unacked: u64,
    /// The next to send. It goes back to `unacked` for a retransmission.
    pub next: u64,
    /// The first that was never sent.
    unsent: u64,
    /// The first that no fetched WQE has.
    unallotted: u64,
    /// The position, among the fetched WQEs, of the one that holds `next`.
    pub cursor: usize,
    /// Reads before the cursor.
    reads: u32,
    retries: u8,
    rnr_retries: u8,
    /// It has gone back, and responses to the earlier attempt may still arrive.
    recovering: bool,
    awaiting_receiver: bool,
}

impl Requester {
    pub fn starting_at(psn: u32) -> Self {
        let psn = psn.into();
        Self { unacked: psn, next: psn, unsent: psn, unallotted: psn, ..Self::default() }
    }

    pub fn allot(&mut self, packets: u64) -> Range<u64> {
        let start = self.unallotted;
        self.unallotted += packets;
        start..self.unallotted
    }

    fn go_back(&mut self) {
        (self.next, self.cursor, self.reads) = (self.unacked, 0, 0);
        self.recovering = true;
    }
}

/// How long a receiver-not-ready NAK with this timer code asks the requester to wait.
fn rnr_delay(code: u8) -> Duration {
    let ten_micros: u64 = match code {
        0 => 1 << 16,
        1 => 1,
        _ => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * ten_micros)
}

fn operation(opcode: WqeOpcode, first: bool, last: bool) -> Operation {
    use Operation as Op;
    let [start, middle, end, only] = match opcode {
        WqeOpcode::Read => return Op::ReadRequest,
        WqeOpcode::Write => [Op::WriteFirst, Op::WriteMiddle, Op::WriteLast, Op::WriteOnly],
        WqeOpcode::WriteWithImmediate => [
            Op::WriteFirst,
            Op::WriteMiddle,
            Op::WriteLastWithImmediate,
            Op::WriteOnlyWithImmediate,
        ],
        WqeOpcode::SendWithImmediate => {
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

impl QueuePair {
    /// Sends the next request packet. Returns false if there is none, or it must wait.
    pub(super) fn request(&mut self, core: &mut Core, out: &mut Outbox) -> bool {
        let Requester { next, unacked, cursor, reads, awaiting_receiver, .. } = self.requester;
        let Some(work) = self.sends.works.get(cursor) else { return false };
        let is_read = work.opcode == WqeOpcode::Read;
        let held_by_reads = work.fence && reads > 0
            || is_read && reads >= 1 << self.context.requester.log_read_depth();
        if awaiting_receiver || held_by_reads || next - unacked >= WINDOW {
            return false;
        }

        let end = work.psns.end;
        if let Err(syndrome) = self.send_packet(core, work, out) {
            self.sends.works[cursor].fault = Some(syndrome);
            if cursor == 0 {
                self.fail_send(core, syndrome);
            }
            return false;
        }

        let requester = &mut self.requester;
        requester.next = if is_read { end } else { next + 1 };
        requester.unsent = requester.unsent.max(requester.next);
        requester.cursor += usize::from(requester.next == end);
        requester.reads += u32::from(is_read);
        if self.deadline.is_none() {
            self.restart_timer(core);
        }
        true
    }

    /// What can be known to be wrong with a request before any of it is sent.
    fn check_request(&self, core: &mut Core, work: &SendWork) -> Result<(), Syndrome> {
        let is_read = work.opcode == WqeOpcode::Read;
        if is_read && !self.context.requester.reads() {
            return Err(Syndrome::LocalQpOperation);
        }
        if work.data.len() > self.max_message() {
            return Err(Syndrome::LocalLength);
        }
        let access = if is_read { Access::LocalWrite } else { Access::LocalRead };
        work.data.check(&core.memory, access(self.pd())).map_err(|_| Syndrome::LocalProtection)
    }

    fn send_packet(
        &self,
        core: &mut Core,
        work: &SendWork,
        out: &mut Outbox,
    ) -> Result<(), Syndrome> {
        work.fault.map_or(Ok(()), Err)?;
        let psn = self.requester.next;
        let (first, last) = (psn == work.psns.start, psn + 1 == work.psns.end);
        if first {
            self.check_request(core, work)?;
        }
        let offset = (psn - work.psns.start) * self.mtu();
        let remaining = work.data.len() - offset;
        let operation = operation(work.opcode, first, last);
        let is_read = operation == Operation::ReadRequest;

        core.payload.resize(if is_read { 0 } else { remaining.min(self.mtu()) as usize }, 0);
        work.data.read(&core.memory, self.pd(), offset, &mut core.payload).map_err(|fault| {
            self.report_fault(core, fault);
            Syndrome::LocalProtection
        })?;

        let mut headers = self.headers(core, operation, psn as u32);
        let interval = 1 << self.context.requester.log_ack_interval().min(LOG_MAX_ACK_INTERVAL);
        let position = psn - work.psns.start + 1;
        headers.bth.sequence.set_ack_request(last || is_read || position.is_multiple_of(interval));
        let completes_receive = last && (operation.is_send() || operation.has_immediate());
        headers.bth.operation.set_solicited(completes_receive && work.control.flags.solicited());
        headers.immediate = operation.has_immediate().then_some(work.control.immediate);
        // A read that is sent again asks only for what is missing.
        headers.reth = (is_read || first && operation.is_write()).then(|| Reth {
            address: work.remote.address.get().wrapping_add(offset).into(),
            key: work.remote.key,
            length: (remaining as u32).into(),
        });
        self.transmit(core, out, headers);
        Ok(())
    }

    fn restart_timer(&mut self, core: &Core) {
        if self.requester.awaiting_receiver {
            return;
        }
        let code = self.context.path.timing.ack_timeout();
        let running = code != 0 && self.requester.unacked < self.requester.next;
        let timeout = Duration::from_nanos(4096 << code.max(MIN_TIMEOUT_CODE));
        self.deadline = running.then(|| core.now + timeout);
    }

    pub(super) fn time_out(&mut self, core: &mut Core) {
        if !std::mem::take(&mut self.requester.awaiting_receiver) {
            self.retry(core);
        }
    }

    fn retry(&mut self, core: &mut Core) {
        if self.requester.retries >= self.context.requester.retries() {
            return self.fail_send(core, Syndrome::RetryExceeded);
        }
        self.requester.retries += 1;
        self.requester.go_back();
        self.restart_timer(core);
    }

    pub(super) fn receive_response(&mut self, core: &mut Core, packet: &Packet) {
        let Requester { unacked, unsent, .. } = self.requester;
        let ahead = packet.headers.bth.sequence.psn().wrapping_sub(unacked as u32) & Number::MASK;
        let psn = unacked + u64::from(ahead);
        if self.state() != QpState::ReadyToSend || psn >= unsent {
            return;
        }

        let aeth =
            packet.headers.aeth.filter(|_| packet.headers.operation() == Operation::Acknowledge);
        let covered = psn + u64::from(aeth.is_some_and(|aeth| aeth.kind() == AckKind::Ack));
        if !self.acknowledge_before(core, covered) {
            // It answers something beyond a read, so part of that read's response was lost.
            if !self.requester.recovering {
                self.retry(core);
            }
            return;
        }
        match aeth {
            Some(aeth) => self.obey(core, aeth),
            None => self.receive_read_data(core, packet),
        }
        if self.state() == QpState::ReadyToSend {
            self.fetch_ahead(core);
        }
    }

    /// Acknowledges everything before `psn`. Returns false if a read, which needs its data, is left.
    fn acknowledge_before(&mut self, core: &mut Core, psn: u64) -> bool {
        while self.requester.unacked < psn {
            match self.sends.works.front() {
                Some(work) if work.opcode != WqeOpcode::Read => {
                    self.advance(core, psn.min(work.psns.end));
                }
                _ => return false,
            }
        }
        true
    }

    /// Moves `unacked` forward within the oldest WQE, and completes it if that is its end.
    fn advance(&mut self, core: &mut Core, psn: u64) {
        let requester = &mut self.requester;
        (requester.unacked, requester.next) = (psn, requester.next.max(psn));
        (requester.retries, requester.rnr_retries, requester.recovering) = (0, 0, false);
        if let Some(work) = self.sends.works.pop_front_if(|work| work.psns.end == psn) {
            if requester.cursor > 0 {
                requester.cursor -= 1;
                requester.reads -= u32::from(work.opcode == WqeOpcode::Read);
            }
            self.complete_send(core, &work);
        }
        self.restart_timer(core);
    }

    fn obey(&mut self, core: &mut Core, aeth: Aeth) {
        match (aeth.kind(), NakCode(aeth.value())) {
            (AckKind::Ack, _) => {}
            (AckKind::ReceiverNotReady, _) => self.await_receiver(core, aeth.value()),
            (AckKind::Nak, NakCode::Sequence) => self.retry(core),
            (AckKind::Nak, NakCode::InvalidRequest) => {
                self.fail_send(core, Syndrome::RemoteInvalidRequest);
            }
            (AckKind::Nak, NakCode::RemoteAccess) => self.fail_send(core, Syndrome::RemoteAccess),
            (AckKind::Nak, NakCode::RemoteOperation) => {
                self.fail_send(core, Syndrome::RemoteOperation);
            }
            _ => self.fail_send(core, Syndrome::BadResponse),
        }
    }

    fn await_receiver(&mut self, core: &mut Core, timer_code: u8) {
        let (requester, allowed) =
            (&mut self.requester, self.context.path.destination.rnr_retries());
        if allowed != ENDLESS_RNR_RETRIES {
            if requester.rnr_retries >= allowed {
                return self.fail_send(core, Syndrome::RnrRetryExceeded);
            }
            requester.rnr_retries += 1;
        }
        requester.retries = 0;
        requester.go_back();
        requester.awaiting_receiver = true;
        self.deadline = Some(core.now + rnr_delay(timer_code));
    }

    fn receive_read_data(&mut self, core: &mut Core, packet: &Packet) {
        let Some(work) = self.sends.works.front() else { return };
        let psn = self.requester.unacked;
        let offset = (psn - work.psns.start) * self.mtu();
        let expected = work.opcode == WqeOpcode::Read
            && packet.headers.operation() != Operation::AtomicAcknowledge
            && packet.payload.len() as u64 == (work.data.len() - offset).min(self.mtu());
        if !expected {
            return self.fail_send(core, Syndrome::BadResponse);
        }
        match work.data.write(&core.memory, self.pd(), offset, packet.payload) {
            Ok(()) => self.advance(core, psn + 1),
            Err(fault) => {
                self.report_fault(core, fault);
                self.fail_send(core, Syndrome::LocalProtection);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_timer_codes_are_the_standards() {
        let micros = [0, 1, 2, 3, 4, 12, 13, 31].map(|code| rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 640, 960, 491_520]);
    }
}

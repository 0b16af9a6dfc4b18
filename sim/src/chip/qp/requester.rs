//! A connection's requester: cutting requests into packets, and sending them again.

use std::ops::Range;
use std::time::Duration;

use mthca_abi::card::cq::Syndrome;
use mthca_abi::card::qp::{Migration, QpState, Service};
use mthca_abi::card::wqe::WqeOpcode;
use mthca_abi::wire::header::{AtomicEth, Operation, Reth};

use super::QueuePair;
use super::send_wqe::{Operand, SendWork};
use crate::chip::Core;
use crate::chip::memory::Access;
use crate::packet::Outbox;

/// The most packets that go unacknowledged. It bounds what one loss costs.
const WINDOW: u64 = 256;
const LOG_MAX_ACK_INTERVAL: u8 = 6;
/// Timeouts have a floor of about half a millisecond, as the standard allows.
const MIN_TIMEOUT_CODE: u8 = 7;

/// Sequence numbers here are not cut to 24 bits, so they compare plainly.
#[derive(Default)]
pub(super) struct Requester {
    /// The oldest that is not acknowledged.
    pub unacked: u64,
    /// The next to send. It goes back to `unacked` for a retransmission.
    pub next: u64,
    /// The first that was never sent.
    pub unsent: u64,
    /// The first that no fetched WQE has.
    unallotted: u64,
    /// The position, among the fetched WQEs, of the one that holds `next`.
    pub cursor: usize,
    /// Reads and atomics before the cursor.
    pub reads: u32,
    pub retries: u8,
    pub rnr_retries: u8,
    /// It has gone back, and responses to the earlier attempt may still arrive.
    pub recovering: bool,
    pub awaiting_receiver: bool,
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

    /// Whether no request has been started and not finished.
    pub fn is_drained(&self, oldest: Option<&SendWork>) -> bool {
        oldest.is_none_or(|work| work.psns.start >= self.unsent)
    }

    /// Gives up on every fetched WQE.
    pub fn skip_all(&mut self) {
        let psn = self.unallotted;
        *self = Self { unacked: psn, next: psn, unsent: psn, unallotted: psn, ..Self::default() };
    }

    pub fn go_back(&mut self) {
        (self.next, self.cursor, self.reads) = (self.unacked, 0, 0);
        self.recovering = true;
    }
}

fn operation(opcode: WqeOpcode, first: bool, last: bool) -> Operation {
    use Operation as Op;
    let [start, middle, end, only] = match opcode {
        WqeOpcode::Read => return Op::ReadRequest,
        WqeOpcode::CompareSwap => return Op::CompareSwap,
        WqeOpcode::FetchAdd => return Op::FetchAdd,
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
        let (fetches, end) = (work.fetches(), work.psns.end);
        let held_by_reads = work.fence && reads > 0
            || fetches && reads >= 1 << self.context.requester.log_read_depth();
        let held_by_drain =
            self.state() == QpState::Draining && self.requester.is_drained(Some(work));
        if awaiting_receiver || held_by_reads || held_by_drain || next - unacked >= WINDOW {
            return false;
        }
        if work.psns.is_empty() {
            return cursor == 0 && self.execute_local(core);
        }

        if let Err(syndrome) = self.send_packet(core, work, out) {
            self.sends.works[cursor].fault = Some(syndrome);
            if cursor == 0 {
                self.fail_send(core, syndrome);
            }
            return false;
        }

        let requester = &mut self.requester;
        requester.next = if fetches { end } else { next + 1 };
        requester.unsent = requester.unsent.max(requester.next);
        requester.cursor += usize::from(requester.next == end);
        requester.reads += u32::from(fetches);
        if self.service() == Service::Uc {
            self.advance(core, next + 1);
        } else if self.deadline.is_none() {
            self.restart_timer(core);
        }
        true
    }

    /// Runs the oldest WQE, which sends no packet. Returns whether it succeeded.
    fn execute_local(&mut self, core: &mut Core) -> bool {
        let Some(work) = self.sends.works.front() else { return false };
        let mut failure = work.fault;
        if let (Operand::Bind(request), None) = (&work.operand, failure)
            && let Err(fault) = core.memory.bind(self.pd(), request)
        {
            self.report_fault(core, fault);
            failure = Some(Syndrome::WindowBind);
        }
        match failure {
            Some(syndrome) => self.fail_send(core, syndrome),
            None => self.advance(core, self.requester.unacked),
        }
        failure.is_none()
    }

    /// What can be known to be wrong with a request before any of it is sent.
    fn check_request(&self, core: &mut Core, work: &SendWork) -> Result<(), Syndrome> {
        let (enables, len) = (self.context.requester, work.data.len());
        let (enabled, fits) = match work.operand {
            Operand::Atomic(_) => (enables.atomics(), len == 8),
            _ => (enables.reads() || !work.fetches(), len <= self.max_message()),
        };
        if !enabled || work.fetches() && self.service() == Service::Uc {
            return Err(Syndrome::LocalQpOperation);
        }
        if !fits {
            return Err(Syndrome::LocalLength);
        }
        let access = if work.fetches() { Access::LocalWrite } else { Access::LocalRead };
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

        core.payload.resize(if work.fetches() { 0 } else { remaining.min(self.mtu()) as usize }, 0);
        work.data.read(&core.memory, self.pd(), offset, &mut core.payload).map_err(|fault| {
            self.report_fault(core, fault);
            Syndrome::LocalProtection
        })?;

        let mut headers = self.headers(core, operation, psn as u32);
        let interval = 1 << self.context.requester.log_ack_interval().min(LOG_MAX_ACK_INTERVAL);
        let position = psn - work.psns.start + 1;
        let wants_ack = last || is_read || position & (interval - 1) == 0;
        headers.bth.sequence.set_ack_request(wants_ack && self.service() == Service::Rc);
        let completes_receive = last && (operation.is_send() || operation.has_immediate());
        headers.bth.operation.set_solicited(completes_receive && work.control.flags.solicited());
        headers.immediate = operation.has_immediate().then_some(work.control.immediate);
        // A read that is sent again asks only for what is missing.
        headers.reth = (is_read || first && operation.is_write()).then(|| Reth {
            address: work.remote.address.get().wrapping_add(offset).into(),
            key: work.remote.key,
            length: (remaining as u32).into(),
        });
        if let Operand::Atomic(operands) = work.operand {
            let (address, key) = (work.remote.address, work.remote.key);
            headers.atomic = Some(AtomicEth {
                address,
                key,
                swap_or_add: operands.swap_or_add,
                compare: operands.compare,
            });
        }
        self.transmit(core, out, headers);
        Ok(())
    }

    pub(super) fn restart_timer(&mut self, core: &Core) {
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

    pub(super) fn retry(&mut self, core: &mut Core) {
        if self.requester.retries < self.context.requester.retries() {
            self.requester.retries += 1;
        } else if self.context.flags.migration() == Migration::Armed {
            self.migrate(core);
        } else {
            return self.fail_send(core, Syndrome::RetryExceeded);
        }
        self.requester.go_back();
        self.restart_timer(core);
    }
}

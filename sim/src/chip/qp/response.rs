//! What the requester does with acknowledgements, NAKs and the data that it asked for.

use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::cq::Syndrome;
use mthca_abi::card::qp::QpState;
use mthca_abi::card::wqe::WqeOpcode;
use mthca_abi::wire::header::{AckKind, Aeth, NakCode, Operation};

use super::QueuePair;
use super::atomic::word_bytes;
use super::requester::Requester;
use crate::chip::Core;
use crate::packet::Packet;

const ENDLESS_RNR_RETRIES: u8 = 7;

/// How long a receiver-not-ready NAK with this timer code asks the requester to wait.
fn rnr_delay(code: u8) -> Duration {
    let ten_micros: u64 = match code {
        0 => 1 << 16,
        1 => 1,
        _ => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * ten_micros)
}

impl QueuePair {
    pub(super) fn receive_response(&mut self, core: &mut Core, packet: &Packet) {
        let Requester { unacked, unsent, .. } = self.requester;
        let ahead = packet.headers.bth.sequence.psn().wrapping_sub(unacked as u32) & Number::MASK;
        let psn = unacked + u64::from(ahead);
        if !self.is_sending() || psn >= unsent {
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
                Some(work) if !work.fetches() => {
                    self.advance(core, psn.min(work.psns.end));
                }
                _ => return false,
            }
        }
        true
    }

    /// Moves `unacked` forward within the oldest WQE, and completes it if that is its end.
    pub(super) fn advance(&mut self, core: &mut Core, psn: u64) {
        let requester = &mut self.requester;
        (requester.unacked, requester.next) = (psn, requester.next.max(psn));
        (requester.retries, requester.rnr_retries, requester.recovering) = (0, 0, false);
        if let Some(work) = self.sends.works.pop_front_if(|work| work.psns.end == psn) {
            if requester.cursor > 0 {
                requester.cursor -= 1;
                requester.reads -= u32::from(work.fetches());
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
        let original = packet.headers.atomic_ack.map(|ack| word_bytes(core, ack.original.get()));
        let data = original.as_ref().map_or(packet.payload, |bytes| bytes);
        let expected = work.fetches()
            && original.is_none() == (work.opcode == WqeOpcode::Read)
            && data.len() as u64 == (work.data.len() - offset).min(self.mtu());
        if !expected {
            return self.fail_send(core, Syndrome::BadResponse);
        }
        match work.data.write(&core.memory, self.pd(), offset, data) {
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

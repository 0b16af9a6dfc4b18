//! The error states, and flushing.
//!
//! Mem-free cards write an error completion for each WQE. Tavor writes one for a whole chain, with
//! the number of links marked DBD that software must follow beyond it.

use std::time::Duration;

use mthca_abi::card::cq::{Cqe, ErrorDetail, OPCODE_RECEIVE_ERROR, OPCODE_SEND_ERROR, Syndrome};
use mthca_abi::card::eq::EventType;
use mthca_abi::card::qp::{QpState, Service};
use zerocopy::transmute;

use super::QueuePair;
use super::receive_queue::ReceiveQueue;
use crate::chip::Core;

/// A mem-free receive rings no doorbell, so a failed queue pair looks this often for ones to flush.
const FLUSH_INTERVAL: Duration = Duration::from_millis(5);

impl QueuePair {
    /// Enters the error state, and flushes both queues.
    pub(super) fn fail(&mut self, core: &mut Core) {
        let was_working = self.state() != QpState::Error;
        self.set_state(core, QpState::Error);
        self.flush_sends(core, Syndrome::Flushed);
        self.flush_receives(core, Syndrome::Flushed);
        if was_working && matches!(self.receives, ReceiveQueue::Shared(_)) {
            self.post_event(core, EventType::SrqLastWqe);
        }
    }

    /// Fails the oldest send, and with it a reliable queue pair or another's send queue.
    pub(super) fn fail_send(&mut self, core: &mut Core, syndrome: Syndrome) {
        self.flush_sends(core, syndrome);
        if self.service() == Service::Rc {
            self.fail(core);
        } else {
            self.set_state(core, QpState::SendQueueError);
        }
    }

    /// Fails the current receive, and with it the queue pair.
    pub(super) fn fail_receive(&mut self, core: &mut Core, syndrome: Syndrome) {
        self.flush_receives(core, syndrome);
        self.fail(core);
    }

    /// The oldest send gets `syndrome`.
    pub(super) fn flush_sends(&mut self, core: &mut Core, syndrome: Syndrome) {
        self.requester.skip_all();
        let chain = self.sends.works.drain(..).map(|work| (work.wqe, work.starts_batch)).collect();
        self.complete_chain(core, OPCODE_SEND_ERROR, syndrome, chain);
    }

    /// The oldest receive gets `syndrome`. A shared queue keeps those that were not taken from it.
    pub(super) fn flush_receives(&mut self, core: &mut Core, syndrome: Syndrome) {
        let mut chain = Vec::new();
        loop {
            if !matches!(self.receives, ReceiveQueue::Shared(_)) {
                self.claim_receive(core);
            }
            let Some(work) = self.current_receive.take() else { break };
            chain.push((self.receives.name_in_error(core, work.wqe), true));
        }
        self.complete_chain(core, OPCODE_RECEIVE_ERROR, syndrome, chain);
        let polls = matches!(self.receives, ReceiveQueue::Ring { .. }) && !self.doomed;
        self.deadline = polls.then_some(core.now + FLUSH_INTERVAL);
    }

    /// `chain` has each WQE's name, and whether the link to it is marked DBD.
    fn complete_chain(
        &mut self,
        core: &mut Core,
        opcode: u8,
        first: Syndrome,
        chain: Vec<(u32, bool)>,
    ) {
        let tavor = core.memory.spec.is_tavor();
        let doorbells = chain.iter().skip(1).filter(|(_, marked)| *marked).count() as u16;
        let reported = if tavor { 1 } else { chain.len() };
        for (position, (wqe, _)) in chain.into_iter().take(reported).enumerate() {
            let syndrome = if position == 0 { first } else { Syndrome::Flushed };
            // The fields that mean nothing get junk.
            let doorbell_count = if tavor { doorbells } else { core.rng.u16(..) }.into();
            let cqe = Cqe {
                immediate: transmute!(ErrorDetail { syndrome, vendor_code: 0, doorbell_count }),
                byte_count: core.rng.u32(..).into(),
                wqe: wqe.into(),
                opcode,
                flags: core.rng.u8(..),
                ..Cqe::default()
            };
            self.complete(core, cqe, false);
        }
    }
}

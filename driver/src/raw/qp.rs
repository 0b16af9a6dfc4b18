//! A queue pair that the application moves from state to state itself.

use std::net::Ipv6Addr;

use mthca_abi::card::qp::{QpState, ServiceType};

use super::{CompletionQueue, ReceiveQueue, SendQueue, SharedReceiveQueue};
use crate::error::{Error, Result};
use crate::hca::{QpChanges, QpNumber, QueriedQp, RemoteAccess, Transition};
use crate::verbs::{Capacity, Port, ProtectionDomain, QueuePairBuilder, Rc, SharedQp};

/// The attributes of a new queue pair. It borrows each queue only for one call, so the caller never
/// needs two locks at once.
pub struct QpSpec(QueuePairBuilder<Rc>);

/// A queue pair, without the two queues that are posted to. [`modify`](Self::modify) fills in and
/// empties the caller's places for those.
pub struct QueuePair {
    shared: SharedQp,
    /// The send queue, from Init until requests may be posted to it.
    idle_send_queue: Option<SendQueue>,
    // The context cannot give these back as they were set, and later transitions need them.
    remote_access: RemoteAccess,
    max_dest_rd_atomic: u8,
    rnr_retry: u8,
}

impl QpSpec {
    /// Starts with the domain and the CQ of the send queue. `any_port` only names the card.
    pub fn new(domain: &ProtectionDomain, any_port: &Port, send_cq: &CompletionQueue) -> Self {
        Self(domain.rc_queue_pair(any_port, &send_cq.cq).overcommit(true))
    }

    /// Sets the CQ of the receive queue.
    pub fn receive_cq(self, cq: &CompletionQueue) -> Self {
        Self(self.0.receive_cq(&cq.cq))
    }

    /// Makes the queue pair take its receives from `srq`.
    pub fn shared_receive_queue(self, srq: &SharedReceiveQueue) -> Self {
        Self(self.0.shared_receive_queue(&srq.0))
    }

    /// Asks for the least sizes of the send queue.
    pub fn send_sizes(self, depth: u32, segments: u32, inline_len: u32) -> Self {
        Self(self.0.send_depth(depth).send_segments(segments).inline_len(inline_len))
    }

    /// Asks for the least sizes of the receive queue.
    pub fn receive_sizes(self, depth: u32, segments: u32) -> Self {
        Self(self.0.receive_depth(depth).receive_segments(segments))
    }

    /// Creates the queue pair, in the reset state.
    pub fn create(self, service: ServiceType) -> Result<QueuePair> {
        let qpn = QpNumber::allocate(self.0.domain.hca())?;
        Ok(QueuePair {
            shared: self.0.create(qpn, service, false)?,
            idle_send_queue: None,
            remote_access: RemoteAccess::default(),
            max_dest_rd_atomic: 0,
            rnr_retry: 0,
        })
    }
}

impl QueuePair {
    /// The QPN.
    pub fn number(&self) -> u32 {
        self.shared.number()
    }

    /// The sizes that the queues were granted.
    pub fn capacity(&self) -> Capacity {
        self.shared.capacity
    }

    /// Asks the card for the context. In the reset state the card has none.
    pub fn query(&self) -> Result<Option<QueriedQp>> {
        let is_known = !self.shared.hardware.is_reset();
        is_known.then(|| self.shared.state_machine().query()).transpose()
    }

    /// Moves from the state `from`, which a query has given, to any state `to` but the reset state.
    /// `wants_drained_event` counts only from RTS to SQD.
    pub fn modify(
        &mut self,
        (from, to): (QpState, QpState),
        mut changes: QpChanges,
        wants_drained_event: bool,
        (send, receive): (&mut Option<SendQueue>, &mut Option<ReceiveQueue>),
    ) -> Result<()> {
        // Leaving the reset state rewrites the rings, which the card may be reading in any other.
        if (from == QpState::Reset) != self.shared.hardware.is_reset() {
            return Err(Error::Invalid("a transition from a state that the queue pair is not in"));
        }
        let transition = transition(from, to, wants_drained_event)?;
        let access = changes.remote_access.unwrap_or(self.remote_access);
        let depth = changes.max_dest_rd_atomic.unwrap_or(self.max_dest_rd_atomic);
        let rnr_retry = changes.rnr_retry.unwrap_or(self.rnr_retry);
        if changes.remote_access.is_some() || changes.max_dest_rd_atomic.is_some() {
            changes.remote_access = Some(access.at_depth(depth));
        }
        changes.alt_path.iter_mut().for_each(|alt| alt.rnr_retry = rnr_retry);

        if transition == Transition::Rst2Init {
            let ((send_ring, ring), capacity) = (self.shared.start(&changes)?, self.capacity());
            self.idle_send_queue = Some(SendQueue { ring: send_ring, capacity });
            *receive = Some(ReceiveQueue { ring, capacity });
        } else {
            self.shared.state_machine().modify(transition, &changes)?;
        }
        if matches!(to, QpState::Rts | QpState::Error) && self.idle_send_queue.is_some() {
            *send = self.idle_send_queue.take();
        }
        (self.remote_access, self.max_dest_rd_atomic, self.rnr_retry) = (access, depth, rnr_retry);
        Ok(())
    }

    /// Moves to the reset state, and forgets every request. Before the next transition, both CQs
    /// must [discard](CompletionQueue::discard) the queue pair's completions.
    pub fn reset(
        &mut self,
        (send, receive): (&mut Option<SendQueue>, &mut Option<ReceiveQueue>),
    ) -> Result<()> {
        (*send, *receive, self.idle_send_queue) = (None, None, None);
        (self.max_dest_rd_atomic, self.rnr_retry) = (0, 0);
        self.shared.reset_and_cancel()
    }

    /// Attaches the queue pair to a multicast group. Doing that twice is the same as doing it once.
    pub fn attach(&self, mgid: Ipv6Addr) -> Result<()> {
        self.shared.groups.attach(mgid).map(drop)
    }

    /// Detaches the queue pair from a multicast group.
    pub fn detach(&self, mgid: Ipv6Addr) -> Result<()> {
        self.shared.groups.detach(mgid)
    }

    /// Whether the queue pair is attached to any multicast group.
    pub fn is_attached(&self) -> bool {
        !self.shared.groups.is_empty()
    }
}

fn transition(from: QpState, to: QpState, wants_drained_event: bool) -> Result<Transition> {
    use QpState as State;
    Ok(match (from, to) {
        (State::Reset, State::Init) => Transition::Rst2Init,
        (State::Init, State::Init) => Transition::Init2Init,
        (State::Init, State::Rtr) => Transition::Init2Rtr,
        (State::Rtr, State::Rts) => Transition::Rtr2Rts,
        (State::Rts, State::Rts) => Transition::Rts2Rts,
        (State::Rts, State::Sqd) if wants_drained_event => Transition::Rts2Sqd,
        (State::Rts, State::Sqd) => Transition::Rts2SqdWithoutEvent,
        (State::Sqd | State::Draining, State::Sqd) => Transition::Sqd2Sqd,
        (State::Sqd | State::Draining, State::Rts) => Transition::Sqd2Rts,
        (State::Sqe, State::Rts) => Transition::SqErr2Rts,
        (_, State::Error) if from != State::Reset => Transition::Any2Err,
        _ => return Err(Error::Invalid("a transition between these states")),
    })
}

//! The ways in which a connection, or an attempt at one, ends: DREQ, DREP, REJ and stale
//! connections.
//!
//! Linux's counterparts in `core/cm.c` are `cm_destroy_id`, `cm_dreq_handler` and `cm_rej_handler`.

use std::time::Duration;

use mthca_abi::wire::cm::{DreqMsg, NumberAndByte, RejMsg, attribute, reason};
use zerocopy::transmute;

use super::cm_id::{CloseReason, CmDisposition, CmId, CmState, PeerClose};
use super::messages;
use crate::error::{Error, RejectReason};
use crate::fabric::qp1::mad_agent::MadAgent;
use crate::fabric::qp1::port_cache::PortCache;
use crate::fabric::qp1::timers::Timers;
use crate::hca::{Event, Hca, QueuePairEvent};
use crate::platform::sync::lock;

/// The error for a handshake that the peer has given up.
pub fn peer_gave_up_error() -> Error {
    Error::Rejected { reason: RejectReason::TimedOut, private_data: Vec::new() }
}

impl CmId {
    /// Moves the QP to the error state and sends a DREQ, if the connection is established.
    pub fn disconnect(&mut self, port: &PortCache, timers: &mut Timers, mads: &mut MadAgent) {
        if !matches!(self.state, CmState::Established) {
            return;
        }
        self.move_qp_to_error();
        let mut dreq = DreqMsg {
            comm_ids: self.comm_ids(),
            remote_qpn: NumberAndByte::new().with_number(self.remote.qpn),
            ..DreqMsg::default()
        };
        let data = *lock(&self.events.dreq_data);
        dreq.private_data[..data.len()].copy_from_slice(&data);
        let mad = messages::new_transaction(attribute::DREQ, transmute!(dreq), mads);
        (self.started, self.deadline) = (timers.now(), Duration::MAX);
        self.send_with_retries(mad, CmState::DreqSent, port, timers, mads);
    }

    /// Lets go of the QP, which the application is dropping or resetting, and tells the peer.
    pub fn release_qp(&mut self, port: &PortCache, timers: &mut Timers, mads: &mut MadAgent) {
        self.qp = None;
        match self.state {
            CmState::ResolvingRoute { .. } => self.state = CmState::TimeWait,
            // We do not know the peer's ID yet, so the REJ's reason must be a timeout: only then
            // does Linux look the connection up by our own ID (`cm_acquire_rejected_id`).
            CmState::ReqSent(_) => self.send_rej(reason::TIMEOUT, &[], port, mads),
            CmState::AwaitLowerMtu(_) | CmState::RepSent { .. } | CmState::RepRcvd(_) => {
                self.send_rej(reason::CONSUMER_DEFINED, &[], port, mads);
            }
            _ => self.disconnect(port, timers, mads),
        }
    }

    /// Handles a DREQ. The caller has sent the DREP.
    pub fn handle_dreq(
        &mut self,
        dreq: &DreqMsg,
        port: &PortCache,
        mads: &mut MadAgent,
    ) -> CmDisposition {
        // In `RepSent` the DREQ also stands in for a lost RTU. The QP may have received messages,
        // so the application is given the connection before it is closed.
        self.establish(port, mads);
        match self.state {
            CmState::Established => {
                let data = std::array::from_fn(|index| dreq.private_data[index]);
                self.close_by_peer(PeerClose::Dreq(data), port.hca());
            }
            CmState::DreqSent => self.close(CloseReason::Disconnected),
            CmState::TimeWait => {}
            _ => return CmDisposition::Unsolicited,
        }
        CmDisposition::Handled
    }

    pub fn handle_drep(&mut self) -> CmDisposition {
        match self.state {
            CmState::DreqSent => self.close(CloseReason::Disconnected),
            CmState::TimeWait => {}
            _ => return CmDisposition::Unsolicited,
        }
        CmDisposition::Handled
    }

    pub fn handle_rej(
        &mut self,
        rej: &RejMsg,
        port: &PortCache,
        now: Duration,
        mads: &mut MadAgent,
    ) -> CmDisposition {
        if self.try_recover_from_rej(rej, port, now, mads) {
            return CmDisposition::Handled;
        }
        let reason = rej.cause.reason();
        match &self.state {
            CmState::ReqSent(sent) if reason == reason::INVALID_SERVICE_ID => {
                self.fail(Error::NobodyListening(sent.address));
            }
            CmState::ReqSent(_)
            | CmState::RepSent { .. }
            | CmState::ReqRcvd(_)
            | CmState::RepRcvd(_)
            | CmState::AwaitLowerMtu(_) => {
                self.events.rej_reason.get_or_init(|| reason);
                let private_data = rej.private_data.to_vec();
                self.fail(Error::Rejected { reason: RejectReason::of(reason), private_data });
            }
            // This is a late duplicate of the REJ that made us lower the MTU.
            CmState::Established | CmState::DreqSent if reason == reason::INVALID_MTU => {
                return CmDisposition::Unsolicited;
            }
            // The peer gave up just before our last message of the handshake reached it.
            CmState::Established | CmState::DreqSent => {
                self.close_by_peer(PeerClose::WithoutDreq, port.hca())
            }
            CmState::ResolvingRoute { .. } | CmState::TimeWait => {
                return CmDisposition::Unsolicited;
            }
        }
        CmDisposition::Handled
    }

    /// Ends the connection without a message, because the peer's QP has moved on to another one.
    pub fn close_stale(&mut self, hca: &Hca) {
        match self.state {
            CmState::Established | CmState::DreqSent => {
                self.close_by_peer(PeerClose::WithoutDreq, hca)
            }
            _ => self.fail(peer_gave_up_error()),
        }
    }

    /// Ends a connection that the peer no longer has. If we still hold the QP, it is moved to the
    /// error state and the application gets a `Disconnected` event.
    fn close_by_peer(&mut self, close: PeerClose, hca: &Hca) {
        if self.qp.is_some() {
            self.events.peer_close.get_or_init(|| close);
            self.move_qp_to_error();
            let event = QueuePairEvent::Disconnected;
            hca.subscribers.publish(Event::QueuePair { number: self.local_qpn, event });
        }
        self.close(CloseReason::Disconnected);
    }
}

//! The ways in which a connection, or an attempt at one, comes to an end.

use std::time::Duration;

use mthca_abi::wire::cm::{self, Disconnect, NumberAndByte, Reject, attribute, reason};
use mthca_abi::wire::mad::{Class, Method};
use zerocopy::transmute;

use super::messages::RejectReason;
use super::session::{Ending, Session, State};
use crate::error::Error;
use crate::fabric::local::LocalPort;
use crate::hca::{Event, QueuePairEvent};

/// For a request whose sender has given up.
pub fn withdrawn() -> Error {
    Error::Rejected { reason: RejectReason::TimedOut, private_data: Vec::new() }
}

impl Session {
    pub fn disconnect(&mut self, local: &mut LocalPort) {
        if !matches!(self.state, State::Open) {
            return;
        }
        self.stop_queue_pair();
        let request = Disconnect {
            ids: self.ids(),
            remote_queue_pair: NumberAndByte::new().with_number(self.peer.queue_pair),
            ..Disconnect::default()
        };
        let (class, version) = (Class::Communication, cm::CLASS_VERSION);
        let header = local.begin(class, version, Method::Send, attribute::DISCONNECT);
        (self.started, self.deadline) = (local.now, Duration::MAX);
        self.ask(header, transmute!(request), State::Closing, local);
    }

    /// The application has dropped or reset the queue pair.
    pub fn release(&mut self, local: &mut LocalPort) {
        self.wiring = None;
        match self.state {
            State::Resolving(_) => self.state = State::Over,
            // The one reason by which a peer finds a request that it has not answered.
            State::Requesting(_) => self.reject(reason::TIMEOUT, &[], local),
            State::Replying(..) => self.reject(reason::CONSUMER, &[], local),
            _ => self.disconnect(local),
        }
    }

    /// Takes a DREQ, which has been answered.
    pub fn disconnected(&mut self, request: &Disconnect, local: &mut LocalPort) -> bool {
        if request.remote_queue_pair.number() != self.number {
            return false;
        }
        // If the RTU was lost, messages may still have come, so the application gets its connection.
        self.confirmed(local);
        match self.state {
            State::Open => self.lost_by_peer(local),
            State::Closing => self.end(Ending::Agreed, local),
            State::Over => {}
            _ => return false,
        }
        true
    }

    /// Takes a DREP.
    pub fn closed(&mut self, local: &mut LocalPort) -> bool {
        if matches!(self.state, State::Closing) {
            self.end(Ending::Agreed, local);
        }
        matches!(self.state, State::Over)
    }

    /// Takes a REJ.
    pub fn rejected(&mut self, reject: &Reject, local: &mut LocalPort) -> bool {
        let reason = reject.cause.reason();
        let private_data = reject.private_data.to_vec();
        match &self.state {
            State::Requesting(proposal) if reason == reason::INVALID_SERVICE_ID => {
                self.fail(Error::NobodyListening(proposal.address), local);
            }
            State::Requesting(_) | State::Replying(..) | State::Offered(_) => {
                self.fail(
                    Error::Rejected { reason: RejectReason::of(reason), private_data },
                    local,
                );
            }
            // The peer gave up just before our answer came.
            State::Open | State::Closing => self.lost_by_peer(local),
            State::Resolving(_) | State::Over => return false,
        }
        true
    }

    /// The peer's queue pair has gone on to another connection. Returns whether this one was open.
    pub fn superseded(&mut self, local: &mut LocalPort) -> bool {
        let was_open = matches!(self.state, State::Open);
        match self.state {
            State::Open | State::Closing => self.lost_by_peer(local),
            _ => self.fail(withdrawn(), local),
        }
        was_open
    }

    /// The peer no longer has the connection.
    fn lost_by_peer(&mut self, local: &mut LocalPort) {
        if self.wiring.is_some() {
            self.stop_queue_pair();
            let (number, event) = (self.number, QueuePairEvent::Disconnected);
            local.hca.subscribers.publish(Event::QueuePair { number, event });
        }
        self.end(Ending::Agreed, local);
    }
}

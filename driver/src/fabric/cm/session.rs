//! One connection, from either end: what it keeps, and its deadlines.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::Duration;

use mthca_abi::wire::cm::{self, Ids, Subject, attribute, reason};
use mthca_abi::wire::mad::{Mad, MadHeader};

use super::active::Dial;
use super::messages;
use super::passive::Offer;
use crate::error::{Error, Result};
use crate::fabric::address::Address;
use crate::fabric::arp::Arp;
use crate::fabric::local::LocalPort;
use crate::fabric::promise::Promise;
use crate::fabric::query::{Retry, Turn};
use crate::fabric::route::{Route, Search};
use crate::verbs::{MadAddress, Terms, Wiring};

/// A peer whose last receipt is older than this is taken for dead rather than slow.
const RECEIPT_LIFE: Duration = Duration::from_secs(4);

pub struct Session {
    pub id: u32,
    pub service_id: u64,
    pub state: State,
    pub peer: Peer,
    /// Our queue pair's number, and for as long as it lives the means to change its state.
    pub number: u32,
    pub wiring: Option<Wiring>,
    pub outcomes: Arc<Outcomes>,
    /// Our last message, and when to repeat it.
    pub last: Mad,
    pub retry: Retry,
    pub started: Duration,
    pub deadline: Duration,
    pub last_receipt: Option<Duration>,
}

pub enum State {
    Resolving(Box<(Search, Dial)>),
    Requesting(Box<Proposal>),
    Offered(Box<Offer>),
    /// With the sequence number that our first packet will have.
    Replying(Box<Agreement>, u32),
    Open,
    Closing,
    Over,
}

/// What our request has asked for.
pub struct Proposal {
    pub address: Address,
    pub route: Route,
    pub terms: Terms,
}

/// All but `agent` is zero until the peer has spoken.
#[derive(Clone, Copy, Default)]
pub struct Peer {
    pub agent: MadAddress,
    pub id: u32,
    pub node_guid: u64,
    pub queue_pair: u32,
}

/// What the application brings to a connection.
pub struct Own {
    pub wiring: Wiring,
    pub terms: Terms,
    pub timeout: Duration,
    pub outcomes: Arc<Outcomes>,
}

#[derive(Default)]
pub struct Outcomes {
    pub opened: Promise<Result<Agreement>>,
    pub ended: Promise<Ending>,
}

/// What the two ends have settled on.
#[derive(Clone)]
pub struct Agreement {
    pub terms: Terms,
    pub peer_gid: Ipv6Addr,
    pub peer_ip: Option<std::net::SocketAddrV4>,
    pub private_data: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum Ending {
    Agreed,
    Unanswered(Duration),
    CardFailed,
}

impl Peer {
    pub fn request_key(&self) -> (u16, u32) {
        (self.agent.route.lid(), self.id)
    }
}

impl Session {
    pub fn new(id: u32, service_id: u64, state: State, local: &LocalPort) -> Self {
        Self {
            id,
            service_id,
            state,
            peer: Peer::default(),
            number: 0,
            wiring: None,
            outcomes: Arc::default(),
            last: Mad::default(),
            retry: Retry::default(),
            started: local.now,
            deadline: Duration::MAX,
            last_receipt: None,
        }
    }

    pub fn adopt(&mut self, own: Own, local: &LocalPort) {
        (self.started, self.deadline) = (local.now, local.now.saturating_add(own.timeout));
        (self.number, self.wiring) = (own.wiring.number, Some(own.wiring));
        self.outcomes = own.outcomes;
    }

    pub fn ids(&self) -> Ids {
        Ids { local: self.id.into(), remote: self.peer.id.into() }
    }

    /// Whether a message with this as its sender's ID can be the peer's.
    pub fn may_be(&self, peer_id: u32) -> bool {
        self.peer.id == 0 || self.peer.id == peer_id
    }

    /// Sends the next message of the transaction.
    pub fn say(&mut self, attribute: u16, data: [u8; 232], local: &mut LocalPort) {
        self.last = messages::answer(&self.last, attribute, data);
        self.say_again(local);
    }

    pub fn say_again(&self, local: &mut LocalPort) {
        local.send(self.last, self.peer.agent);
    }

    /// Sends a message until it is answered, which `state` waits for.
    pub fn ask(&mut self, header: MadHeader, data: [u8; 232], state: State, local: &mut LocalPort) {
        (self.last, self.retry, self.state) = (Mad { header, data }, Retry::default(), state);
        self.repeat(local);
    }

    /// Does what is due.
    pub fn advance(&mut self, arp: &mut Option<Arp>, local: &mut LocalPort) {
        match &mut self.state {
            State::Resolving(resolving) => match resolving.0.poll(arp, local) {
                Some(Ok(route)) => self.request(route, local),
                Some(Err(error)) => self.fail(error, local),
                None if local.has_reached(self.deadline) => {
                    let error = resolving.0.failure(local);
                    self.fail(error, local);
                }
                None => {}
            },
            State::Offered(_) if local.has_reached(self.deadline) => {
                self.reject(reason::TIMEOUT, &[], local);
            }
            State::Requesting(_) | State::Replying(..) | State::Closing => self.repeat(local),
            _ => {}
        }
    }

    fn repeat(&mut self, local: &mut LocalPort) {
        let is_late = local.has_reached(self.deadline);
        match if is_late { Turn::GiveUp } else { self.retry.turn(local) } {
            Turn::Wait => {}
            Turn::Ask => self.say_again(local),
            Turn::GiveUp => self.give_up(local),
        }
    }

    fn give_up(&mut self, local: &mut LocalPort) {
        let waited = local.now - self.started;
        if matches!(self.state, State::Closing) {
            return self.end(Ending::Unanswered(waited), local);
        }
        let error = if self.last_receipt.is_some_and(|then| local.now - then < RECEIPT_LIFE) {
            Error::Unanswered { waited }
        } else if local.is_active() {
            Error::PeerLost { waited }
        } else {
            local.no_administrator(waited)
        };
        self.reject(reason::TIMEOUT, &[], local);
        self.fail(error, local);
    }

    /// Takes an MRA.
    pub fn asked_to_wait(&mut self, local: &LocalPort) -> bool {
        let is_waiting = matches!(self.state, State::Requesting(_) | State::Replying(..));
        if is_waiting {
            // Asking on, and not for the time that it names, shows at once if it dies meanwhile.
            self.retry.start_again(local);
            self.last_receipt = Some(local.now);
        }
        is_waiting
    }

    /// Sends a REJ. Whoever waits for the connection is told by [`fail`](Self::fail).
    pub fn reject(&mut self, reason: u16, private_data: &[u8], local: &mut LocalPort) {
        let subject = match self.state {
            State::Offered(_) => Subject::Request,
            State::Requesting(_) if self.peer.id != 0 => Subject::Reply,
            _ => Subject::Other,
        };
        let reject = messages::reject(self.ids(), subject, reason, private_data, local);
        self.say(attribute::REJECT, reject, local);
        self.state = State::Over;
    }

    pub fn has_rejected(&self) -> bool {
        self.last.header.attribute_id == cm::attribute::REJECT
    }

    pub fn fail(&mut self, error: Error, local: &mut LocalPort) {
        self.stop_queue_pair();
        self.outcomes.opened.keep(Err(error), local);
        self.state = State::Over;
    }

    pub fn end(&mut self, ending: Ending, local: &mut LocalPort) {
        self.outcomes.ended.keep(ending, local);
        self.state = State::Over;
    }

    pub fn stop_queue_pair(&mut self) {
        self.wiring.take().inspect(Wiring::fail);
    }

    pub fn abandon(&mut self, local: &mut LocalPort) {
        if let Err(error) = local.hca.firmware.check_health() {
            self.outcomes.opened.keep(Err(error), local);
            self.outcomes.ended.keep(Ending::CardFailed, local);
        }
    }
}

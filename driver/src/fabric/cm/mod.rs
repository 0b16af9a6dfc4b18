//! The connection manager (CM).
//!
//! ```text
//! connecting end                       accepting end
//! Resolving   ARP, path record
//! Requesting  -------- REQ ------->    Offered      in the backlog, or with the application
//!             <------- REP --------    Replying     its queue pair receives
//! Open        -------- RTU ------->    Open         or at the first packet
//! Closing     -------- DREQ ------>    Over
//! Over        <------- DREP -------
//! ```
//!
//! Whoever waits for a message repeats its own last one, and a repeated message gets the same answer
//! again. For that a session lingers for a while once it is over.

mod active;
mod closing;
mod messages;
mod passive;
mod services;
mod session;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::Ipv4Addr;
use std::time::Duration;

use mthca_abi::wire::cm::{self, Ids, attribute};
use mthca_abi::wire::mad::Mad;
use zerocopy::{FromBytes, transmute};

pub use self::active::Dial;
pub use self::messages::{RejectReason, padded, request_data};
pub use self::passive::Offer;
pub use self::services::{Advertised, Listening, Services};
pub use self::session::{Agreement, Ending, Outcomes, Own};
use self::session::{Session, State};
use super::arp::Arp;
use super::local::LocalPort;
use super::query;
use crate::verbs::MadAddress;

/// Longer than the peer goes on repeating itself, if it is one of ours.
const LINGERING: Duration = Duration::from_secs(10);
const MOST_LINGERING: usize = 4096;

pub struct ConnectionManager {
    pub services: Services,
    /// By our communication ID.
    sessions: BTreeMap<u32, Session>,
    /// Those that we were asked for, by the peer's LID and ID.
    by_request: BTreeMap<(u16, u32), u32>,
    /// Those that are not over, by the peer's node GUID and queue pair.
    by_peer_qp: BTreeMap<(u64, u32), u32>,
    /// Those that wait for something, and so have a deadline.
    waiting: BTreeSet<u32>,
    /// Those that are over, and until when they stay.
    lingering: VecDeque<(Duration, u32)>,
    last_id: u32,
}

impl ConnectionManager {
    pub fn new(local: &LocalPort) -> Self {
        Self {
            services: Services::default(),
            sessions: BTreeMap::new(),
            by_request: BTreeMap::new(),
            by_peer_qp: BTreeMap::new(),
            waiting: BTreeSet::new(),
            lingering: VecDeque::new(),
            // A peer may remember the IDs of the card's last owner.
            last_id: local.hca.random(),
        }
    }

    pub fn connections(&self) -> usize {
        self.sessions.len()
    }

    pub fn step(&mut self, arp: &mut Option<Arp>, local: &mut LocalPort) {
        for id in self.waiting.clone() {
            self.update(id, local, |session, local| session.advance(arp, local));
        }
        while let Some(&(until, id)) = self.lingering.front()
            && (self.lingering.len() > MOST_LINGERING || local.has_reached(until))
        {
            self.lingering.pop_front();
            if let Some(session) = self.sessions.remove(&id) {
                forget(&mut self.by_request, session.peer.request_key(), id);
            }
        }
    }

    pub fn receive(
        &mut self,
        mad: &Mad,
        from: &MadAddress,
        own_ip: Option<Ipv4Addr>,
        local: &mut LocalPort,
    ) {
        let Ok((ids, _)) = Ids::read_from_prefix(&mad.data) else { return };
        let id = self.addressee(ids, from);
        let expected = match mad.header.attribute_id.get() {
            _ if mad.header.class_version != cm::CLASS_VERSION => {
                return local.counts.malformed += 1;
            }
            attribute::REQUEST => return self.requested(mad, from, own_ip, local),
            attribute::LOOKUP => return self.services.look_up(mad, from, own_ip, local),
            attribute::LOOKUP_REPLY => return query::deliver(mad, from, local),
            attribute::REPLY => self.update(id, local, |it, local| it.replied(mad, local)),
            attribute::READY => self.update(id, local, Session::confirmed),
            attribute::RECEIPT => self.update(id, local, |it, local| it.asked_to_wait(local)),
            attribute::REJECT => {
                self.update(id, local, |it, local| it.rejected(&transmute!(mad.data), local))
            }
            attribute::DISCONNECT => {
                // Also for a connection that we do not know, or the peer would go on asking.
                let reply = messages::confirmation(messages::mirror(ids));
                local.send(messages::answer(mad, attribute::DISCONNECT_REPLY, reply), *from);
                self.update(id, local, |it, local| it.disconnected(&transmute!(mad.data), local))
            }
            attribute::DISCONNECT_REPLY => self.update(id, local, Session::closed),
            attribute::LOAD_PATH => self.sessions.contains_key(&id).then(|| {
                let refusal = messages::no_alternate_path(messages::mirror(ids));
                local.send(messages::answer(mad, attribute::LOAD_PATH_REPLY, refusal), *from);
                local.counts.unsupported += 1;
                true
            }),
            attribute::LOAD_PATH_REPLY => None,
            _ => return local.counts.malformed += 1,
        };
        local.counts.unsolicited += u64::from(expected != Some(true));
    }

    /// The peer's first packet stands in for its RTU.
    pub fn first_packet(&mut self, queue_pair: u32, local: &mut LocalPort) {
        let is_it = |id: &u32| self.sessions.get(id).is_some_and(|it| it.number == queue_pair);
        for id in self.waiting.iter().copied().filter(is_it).collect::<Vec<u32>>() {
            self.update(id, local, Session::confirmed);
        }
    }

    pub fn disconnect(&mut self, id: u32, local: &mut LocalPort) {
        self.update(id, local, Session::disconnect);
    }

    /// The session's queue pair is about to be reset.
    pub fn release(&mut self, id: u32, local: &mut LocalPort) {
        self.update(id, local, Session::release);
    }

    pub fn abandon(&mut self, local: &mut LocalPort) {
        self.sessions.values_mut().for_each(|session| session.abandon(local));
        self.services.wake_all(local);
    }

    /// The session that a message is for, or 0. Only its peer may speak to one.
    fn addressee(&self, ids: Ids, from: &MadAddress) -> u32 {
        let (theirs, lid) = (ids.local.get(), from.route.lid());
        let id = match ids.remote.get() {
            // A peer that withdraws its request has not learnt our ID.
            0 => self.by_request.get(&(lid, theirs)).copied().unwrap_or(0),
            id => id,
        };
        let is_peer = |it: &Session| it.peer.agent.route.lid() == lid && it.may_be(theirs);
        if self.sessions.get(&id).is_some_and(is_peer) { id } else { 0 }
    }

    fn new_id(&mut self) -> u32 {
        loop {
            self.last_id = self.last_id.wrapping_add(1);
            if self.last_id != 0 && !self.sessions.contains_key(&self.last_id) {
                return self.last_id;
            }
        }
    }

    /// Changes a session, and files it under its new state.
    fn update<R>(
        &mut self,
        id: u32,
        local: &mut LocalPort,
        change: impl FnOnce(&mut Session, &mut LocalPort) -> R,
    ) -> Option<R> {
        let session = self.sessions.get_mut(&id)?;
        let was_over = matches!(session.state, State::Over);
        let result = change(session, local);
        let peer_qp = (session.peer.node_guid, session.peer.queue_pair);
        match session.state {
            State::Over if was_over => {}
            State::Over => {
                self.waiting.remove(&id);
                forget(&mut self.by_peer_qp, peer_qp, id);
                self.services.withdraw(session.service_id, id);
                self.lingering.push_back((local.now + LINGERING, id));
                local.has_reached(local.now + LINGERING);
            }
            State::Open => {
                self.waiting.remove(&id);
                // A reply is never stale, as it names our request. So the other connection is.
                if let Some(old) = self.by_peer_qp.insert(peer_qp, id).filter(|&old| old != id) {
                    self.update(old, local, Session::superseded);
                }
            }
            _ => _ = self.waiting.insert(id),
        }
        Some(result)
    }
}

/// A later session may have taken the key.
fn forget<K: Ord>(index: &mut BTreeMap<K, u32>, key: K, id: u32) {
    if index.get(&key) == Some(&id) {
        index.remove(&key);
    }
}

//! The connection manager (CM), which connects RC and UC queue pairs and answers SIDR_REQs.
//!
//! The protocol and the names of the states are those of Linux's `core/cm.c` and `enum ib_cm_state`
//! (`include/rdma/ib_cm.h`). `ResolvingRoute` and `AwaitLowerMtu` are our own.
//!
//! ```text
//! active side                             passive side
//! ResolvingRoute  ARP, path query
//! ReqSent         -------- REQ ------->   ReqRcvd      in the backlog, or with the application
//!                 <------- REP --------   RepSent      its QP is in RTR
//! Established     -------- RTU ------->   Established  also on the QP's first packet
//! DreqSent        -------- DREQ ------>   TimeWait
//! TimeWait        <------- DREP -------
//! ```
//!
//! For a foreign QP, which the application moves itself, the active side waits in `RepRcvd` before it
//! sends the RTU.
//!
//! A REP cannot lower the MTU. A passive side that wants a lower one sends a REJ that names it, and
//! waits in `AwaitLowerMtu` for the same REQ with that MTU.
//!
//! The side that waits for a message sends its own last message again, and a duplicate gets the
//! same answer as the original. A connection stays in `TimeWait` so that late duplicates are
//! answered too.
//!
//! This file keeps the table of connections and finds the one that a message is for. The handshake
//! is in [`active`] and [`passive`], and its end in [`teardown`].

mod active;
mod cm_id;
mod messages;
mod passive;
pub mod rdma_cm;
mod services;
#[cfg(feature = "raw")]
mod sidr_listener;
mod teardown;

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::time::Duration;

use mthca_abi::wire::cm::{self, CommIds, attribute};
use mthca_abi::wire::mad::Mad;
use zerocopy::{FromBytes, transmute};

#[cfg(feature = "raw")]
pub use self::active::ReceivedRep;
pub use self::active::ReqParams;
pub use self::cm_id::{CloseReason, CmEvents, ConnParams, DreqData, LocalQp, PeerClose};
use self::cm_id::{CmDisposition, CmId, CmState, RemoteIdKey, RemoteQpKey};
pub use self::messages::{pad_private_data, req_private_data};
pub use self::passive::ReceivedReq;
pub use self::services::{Backlog, ListenEntry, ServiceTable, SidrEntry};
#[cfg(feature = "raw")]
pub use self::sidr_listener::{ReceivedSidrReq, SidrListener};
use super::arp::Arp;
use super::mad_agent::MadAgent;
use super::port_cache::PortCache;
use super::status::ConnectionStatus;
use super::timers::{Task, Timers};
use super::two_way_map::TwoWayMap;
use crate::hca::Hca;
use crate::verbs::MadAddress;

/// How long a connection stays in `TimeWait`. A peer that runs this driver stops retrying sooner.
const TIME_WAIT: Duration = Duration::from_secs(10);
/// With more connections than this in `TimeWait`, the oldest are removed early.
const MAX_IN_TIME_WAIT: usize = 4096;

/// One port's connections and services. A connection is named by its local communication ID.
pub struct ConnectionManager {
    pub services: ServiceTable,
    /// Every connection, by its local ID.
    cm_ids: BTreeMap<u32, CmId>,
    /// The passive side's connections, for messages whose sender does not know our ID.
    by_remote_id: BTreeMap<RemoteIdKey, u32>,
    /// The connections that hold a remote QP, for detecting stale connections. Connections in
    /// `TimeWait` are left out.
    by_remote_qp: BTreeMap<RemoteQpKey, u32>,
    /// The QP of each connection that has had one. A QP that is reset can have several connections.
    local_qps: TwoWayMap<u32, LocalQpKey>,
    /// The connections in `TimeWait`, oldest first.
    time_wait: VecDeque<TimeWaitEntry>,
    /// How many connections are in `DreqSent`.
    unanswered_dreqs: usize,
    last_local_id: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LocalQpKey {
    qpn: u32,
    /// Whether the connection is in `RepSent`, where the QP's first packet establishes it.
    awaits_rtu: bool,
}

#[derive(Clone, Copy)]
struct TimeWaitEntry {
    local_id: u32,
    expires: Duration,
}

impl ConnectionManager {
    pub fn new(hca: &Hca) -> Self {
        Self {
            services: ServiceTable::default(),
            cm_ids: BTreeMap::new(),
            by_remote_id: BTreeMap::new(),
            by_remote_qp: BTreeMap::new(),
            local_qps: TwoWayMap::default(),
            time_wait: VecDeque::new(),
            unanswered_dreqs: 0,
            // IDs start at random, because a peer may remember those of the card's last owner.
            last_local_id: hca.random(),
        }
    }

    pub fn connection_count(&self) -> usize {
        self.cm_ids.len()
    }

    /// Each connection from `first_id` on, with its status unless it has ended.
    pub fn connections_from(
        &self,
        first_id: u32,
    ) -> impl Iterator<Item = (u32, Option<ConnectionStatus>)> {
        self.cm_ids.range(first_id..).map(|(&id, cm_id)| (id, cm_id.status()))
    }

    pub fn unanswered_dreqs(&self) -> usize {
        self.unanswered_dreqs
    }

    /// Advances the connections that are due, and removes those whose `TimeWait` is over.
    pub fn step(
        &mut self,
        arp: &mut Option<Arp>,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        for task in timers.due_tasks() {
            if let Task::Connection(id) = task {
                self.advance(id, arp, port, timers, mads);
            }
        }
        while let Some(&TimeWaitEntry { local_id, expires }) = self.time_wait.front()
            && (self.time_wait.len() > MAX_IN_TIME_WAIT || timers.poll_deadline(expires).is_ready())
        {
            self.time_wait.pop_front();
            self.local_qps.remove(local_id);
            if let Some(cm_id) = self.cm_ids.remove(&local_id) {
                remove_from_index(&mut self.by_remote_id, cm_id.remote.id_key(), local_id);
            }
        }
    }

    /// Handles a MAD of the CM class. `own_ip` is the port's IP address, if it has one.
    pub fn receive(
        &mut self,
        mad: &Mad,
        from: &MadAddress,
        own_ip: Option<Ipv4Addr>,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        // Linux's `cm_add_one` registers for this class version alone.
        if mad.header.class_version != cm::CLASS_VERSION {
            return mads.counters_mut().malformed += 1;
        }
        let disposition = match mad.header.attr_id.get() {
            attribute::SIDR_REQ => {
                return self.services.handle_sidr_req(mad, from, own_ip, port, mads);
            }
            attribute::SIDR_REP => return mads.handle_response(mad, from, port, timers),
            attribute::REQ => self.handle_req(mad, from, own_ip, port, timers, mads),
            attribute::DREQ => self.handle_dreq(mad, from, port, timers, mads),
            attribute::LAP => self.handle_lap(mad, from, mads),
            // We never send a LAP, so no APR is expected.
            attribute::APR => CmDisposition::Unsolicited,
            attribute::REP => {
                self.deliver(mad, from, port, timers, |cm_id, _| cm_id.handle_rep(mad, port, mads))
            }
            attribute::RTU => {
                self.deliver(mad, from, port, timers, |cm_id, _| cm_id.handle_rtu(port, mads))
            }
            attribute::MRA => {
                self.deliver(mad, from, port, timers, |cm_id, now| cm_id.handle_mra(now))
            }
            attribute::REJ => {
                let rej: cm::RejMsg = transmute!(mad.data);
                if rej.cause.reason() == cm::reason::STALE_CONN
                    && let Some(id) = self.find_recipient(mad, from)
                {
                    self.forbid_stale_retry_if_qp_was_reset(id);
                }
                self.deliver(mad, from, port, timers, |cm_id, now| {
                    cm_id.handle_rej(&rej, port, now, mads)
                })
            }
            attribute::DREP => {
                self.deliver(mad, from, port, timers, |cm_id, _| cm_id.handle_drep())
            }
            _ => CmDisposition::Malformed,
        };
        match disposition {
            CmDisposition::Handled => {}
            CmDisposition::Unsolicited => mads.counters_mut().unsolicited += 1,
            CmDisposition::Malformed => mads.counters_mut().malformed += 1,
        }
    }

    /// Handles the card's "communication established" event. The first packet for a QP in RTR shows
    /// that the peer has our REP, so it counts as the RTU, as in Linux's `cm_establish`.
    pub fn handle_comm_est(
        &mut self,
        qpn: u32,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        let key = LocalQpKey { qpn, awaits_rtu: true };
        for id in self.local_qps.keys_with(key..=key).collect::<Vec<u32>>() {
            self.update(id, port, timers, |cm_id, _| cm_id.handle_rtu(port, mads));
        }
    }

    /// Ends the handshake of a foreign QP that the application has moved to RTS.
    #[cfg(feature = "raw")]
    pub fn establish(
        &mut self,
        id: u32,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        self.update(id, port, timers, |cm_id, _| cm_id.establish(port, mads));
    }

    /// Sends a DREQ, if the connection is established.
    pub fn disconnect(
        &mut self,
        id: u32,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        self.update(id, port, timers, |cm_id, timers| cm_id.disconnect(port, timers, mads));
    }

    /// Has the connection wake its [`CmEvents::alarm`] at `time`, in place of any earlier request.
    pub fn set_alarm(&mut self, id: u32, time: Duration, port: &PortCache, timers: &mut Timers) {
        self.update(id, port, timers, |cm_id, _| cm_id.alarm = Some(time));
        timers.schedule_step_now();
    }

    /// Ends the connection in whatever state it is, because its QP is about to be reset.
    pub fn release_qp(
        &mut self,
        id: u32,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        self.update(id, port, timers, |cm_id, timers| cm_id.release_qp(port, timers, mads));
    }

    /// Wakes whoever waits on a connection or a listener, because the card has failed.
    pub fn handle_device_failure(&mut self, hca: &Hca) {
        self.cm_ids.values().for_each(|cm_id| cm_id.handle_device_failure(hca));
        self.services.wake_all();
    }

    /// Handles a DREQ, as Linux's `cm_dreq_handler` does.
    fn handle_dreq(
        &mut self,
        mad: &Mad,
        from: &MadAddress,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) -> CmDisposition {
        let dreq: cm::DreqMsg = transmute!(mad.data);
        let recipient = self.find_recipient(mad, from).and_then(|id| self.cm_ids.get(&id));
        if recipient.is_some_and(|cm_id| cm_id.local_qpn != dreq.remote_qpn.number()) {
            // The DREQ names another QP. The connection stays open, so a DREP would be untrue.
            return CmDisposition::Unsolicited;
        }
        // A DREQ for an unknown connection gets a DREP too, or the peer would go on retrying.
        let drep = messages::rtu_or_drep(messages::swap_ids(dreq.comm_ids));
        mads.send(messages::in_transaction(mad, attribute::DREP, drep), *from);
        self.deliver(mad, from, port, timers, |cm_id, _| cm_id.handle_dreq(&dreq, port, mads))
    }

    /// Refuses a LAP, as alternate paths are not supported.
    fn handle_lap(&self, mad: &Mad, from: &MadAddress, mads: &mut MadAgent) -> CmDisposition {
        let Some(ids) = comm_ids(mad).filter(|_| self.find_recipient(mad, from).is_some()) else {
            return CmDisposition::Unsolicited;
        };
        let apr = messages::apr_unsupported(messages::swap_ids(ids));
        mads.send(messages::in_transaction(mad, attribute::APR, apr), *from);
        mads.counters_mut().unsupported += 1;
        CmDisposition::Handled
    }

    /// Runs `handler`, with the time, on the connection that `mad` is for.
    fn deliver(
        &mut self,
        mad: &Mad,
        from: &MadAddress,
        port: &PortCache,
        timers: &mut Timers,
        handler: impl FnOnce(&mut CmId, Duration) -> CmDisposition,
    ) -> CmDisposition {
        let Some(id) = self.find_recipient(mad, from) else { return CmDisposition::Unsolicited };
        self.update(id, port, timers, |cm_id, timers| handler(cm_id, timers.now()))
            .unwrap_or(CmDisposition::Unsolicited)
    }

    /// The local ID of the connection that `mad` is for.
    ///
    /// Linux's `cm_acquire_id` matches only the two IDs, and so do we for most messages, as a
    /// subnet manager may give the peer another LID while a connection lasts. A REP, MRA or REJ
    /// must also come from the peer's LID, because a third port could forge one with little more
    /// than a guess at our ID.
    fn find_recipient(&self, mad: &Mad, from: &MadAddress) -> Option<u32> {
        // In a message, "local" is the sender and "remote" is this port.
        let ids = comm_ids(mad)?;
        let (remote_id, slid) = (ids.local.get(), from.route.rlid());
        let local_id = match ids.remote.get() {
            // A peer that withdraws its REQ has not learnt our ID.
            0 => *self.by_remote_id.get(&RemoteIdKey { lid: slid, comm_id: remote_id })?,
            id => id,
        };
        let remote = &self.cm_ids.get(&local_id)?.remote;
        let is_from_peer = match mad.header.attr_id.get() {
            attribute::REP | attribute::MRA | attribute::REJ => {
                // The active side learns the peer's ID only from the REP.
                remote.gsi.route.rlid() == slid && [0, remote_id].contains(&remote.comm_id)
            }
            _ => remote.comm_id == remote_id,
        };
        is_from_peer.then_some(local_id)
    }

    /// Returns a communication ID that is not in use. It is never 0, which stands for "unknown".
    fn alloc_local_id(&mut self) -> u32 {
        loop {
            self.last_local_id = self.last_local_id.wrapping_add(1);
            if self.last_local_id != 0 && !self.cm_ids.contains_key(&self.last_local_id) {
                return self.last_local_id;
            }
        }
    }

    /// Runs the task of the connection `id`.
    fn advance(
        &mut self,
        id: u32,
        arp: &mut Option<Arp>,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        timers.run_task(Task::Connection(id), |timers| {
            self.update(id, port, timers, |cm_id, timers| cm_id.advance(arp, port, timers, mads));
        });
    }

    /// Runs `change` on the connection `id`, and then brings the indices into line with its new
    /// state. Returns `None` if there is no such connection.
    fn update<R>(
        &mut self,
        id: u32,
        port: &PortCache,
        timers: &mut Timers,
        change: impl FnOnce(&mut CmId, &mut Timers) -> R,
    ) -> Option<R> {
        let cm_id = self.cm_ids.get_mut(&id)?;
        let was_in_time_wait = matches!(cm_id.state, CmState::TimeWait);
        self.unanswered_dreqs -= usize::from(matches!(cm_id.state, CmState::DreqSent));
        let result = change(cm_id, timers);
        self.unanswered_dreqs += usize::from(matches!(cm_id.state, CmState::DreqSent));
        let remote_qp = cm_id.remote.qp_key();
        if cm_id.local_qpn != 0 {
            let awaits_rtu = matches!(cm_id.state, CmState::RepSent { .. });
            self.local_qps.insert(id, LocalQpKey { qpn: cm_id.local_qpn, awaits_rtu });
        }
        match cm_id.state {
            CmState::TimeWait if was_in_time_wait => timers.remove_task(Task::Connection(id)),
            CmState::TimeWait => {
                timers.remove_task(Task::Connection(id));
                remove_from_index(&mut self.by_remote_qp, remote_qp, id);
                self.services.remove_req(cm_id.service_id, id);
                let expires = timers.now() + TIME_WAIT;
                self.time_wait.push_back(TimeWaitEntry { local_id: id, expires });
                timers.schedule_step(expires);
            }
            CmState::Established => {
                match cm_id.alarm {
                    Some(_) => timers.add_task(Task::Connection(id)),
                    None => timers.remove_task(Task::Connection(id)),
                }
                // A REP cannot be stale, as it names our REQ. So if an older connection has the
                // same remote QP, the older one is stale.
                if let Some(old) = self.by_remote_qp.insert(remote_qp, id).filter(|&old| old != id)
                {
                    self.close_stale(old, port, timers);
                }
            }
            // The change may have moved a deadline, which the task finds when it runs.
            _ => timers.add_task(Task::Connection(id)),
        }
        Some(result)
    }

    /// Ends a connection whose remote QP has turned up in a newer connection.
    fn close_stale(&mut self, id: u32, port: &PortCache, timers: &mut Timers) {
        self.update(id, port, timers, |cm_id, _| cm_id.close_stale(port.hca()));
    }
}

/// The two IDs at the start of every message about a connection, other than its REQ.
fn comm_ids(mad: &Mad) -> Option<CommIds> {
    CommIds::read_from_prefix(&mad.data).ok().map(|(ids, _)| ids)
}

/// Removes `key` only if it still maps to `id`, as a newer connection may have taken the key over.
fn remove_from_index<K: Ord>(index: &mut BTreeMap<K, u32>, key: K, id: u32) {
    if index.get(&key) == Some(&id) {
        index.remove(&key);
    }
}

//! The port's memberships of multicast groups. The subnet administrator (SA) may forget them at any
//! time, so each is renewed after a change of the port and at an interval.
//!
//! Linux's counterpart is `core/multicast.c`, where `mcast_event_handler` follows the port's
//! events. OpenSM's side is `osm_sa_mcmember_record.c`.

mod requests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use mthca_abi::wire::header::{FIRST_MULTICAST_LID, PERMISSIVE_LID};
use mthca_abi::wire::mad::{Mad, status};
use mthca_abi::wire::sa::{self, McMemberRec};

pub use self::requests::CreateParams;
use self::requests::{JoinFailure, group_query, join_query, leave_query, record_in};
use super::mad_agent::MadAgent;
use super::port_cache::PortCache;
use super::query::{MadQuery, TimedOut};
use super::status::GroupStatus;
use super::timers::{Task, Timers};
use crate::error::Result;
use crate::verbs::{GlobalRoute, Path, StaticRate};

/// How long to wait before joining again after a join has failed or timed out.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// How often a join is repeated, in case the subnet manager has restarted without telling the port.
const REJOIN_INTERVAL: Duration = Duration::from_secs(60);
/// How many groups a port rejoins at a time. A new subnet manager makes every port rejoin at once,
/// and MADs beyond its receive queue are lost. The 256 receives of our own QP1 hold this many from
/// each port of a 24-port switch.
const MAX_REJOINS: usize = 8;

/// The groups that the port has joined, or is joining or leaving.
#[derive(Default)]
pub struct Memberships {
    by_mgid: BTreeMap<Ipv6Addr, Membership>,
    /// The groups that have entered `Queued`, oldest first. Some may have left that state since.
    queued: VecDeque<Ipv6Addr>,
    /// The groups that have been taken from `queued`, and whose rejoin has not ended.
    rejoining: BTreeSet<Ipv6Addr>,
}

/// The port's membership of one group, which all its queue pairs in that group share.
struct Membership {
    /// How many calls of `join` have had no `leave` yet.
    users: usize,
    /// `None` if our join must not create the group.
    create_params: Option<CreateParams>,
    /// The attributes that our join creates the group with. `None` until the SA has been asked for
    /// the broadcast group's, on which they are based.
    create_attrs: Option<McMemberRec>,
    state: MembershipState,
    /// The record from the last join that the SA granted.
    record: Option<McMemberRec>,
    /// Why the SA refused the last join, if it did.
    failure: Option<JoinFailure>,
    /// The status with which the SA refused a join that could create the group. It is kept while a
    /// join without attributes finds out whether the group exists.
    create_status: Option<u16>,
    /// Incremented when `record` or the port's own addresses change, so that users know to replace
    /// their address handles.
    generation: Arc<AtomicU32>,
}

enum MembershipState {
    /// No request is outstanding.
    Idle { next_join: Duration },
    /// A rejoin is due, and waits for its turn. A first join never waits, as a caller is blocked on
    /// each and so paces them.
    Queued,
    /// The record of the partition's broadcast group is being fetched, to derive `create_attrs`.
    QueryingBroadcastGroup(MadQuery, CreateParams),
    /// A join is outstanding. It can create the group if it carries the group's attributes.
    Joining { query: MadQuery, may_create: bool },
    /// The SA has refused a join with `status`. The group's record is being fetched, as it may show
    /// why.
    Diagnosing { query: MadQuery, status: u16 },
    /// A leave is outstanding.
    Leaving(MadQuery),
    /// The leave is over and no user remains, so the membership can be removed.
    Left,
}

impl Memberships {
    /// Adds a user of the group, and starts to join if the port has not. With `create_params` the
    /// join creates a group that does not exist. Returns the membership's generation counter.
    pub fn join(
        &mut self,
        mgid: Ipv6Addr,
        create_params: Option<CreateParams>,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) -> Arc<AtomicU32> {
        let membership = self.by_mgid.entry(mgid).or_insert_with(|| Membership {
            users: 0,
            create_params,
            create_attrs: None,
            state: MembershipState::JOIN_NOW,
            record: None,
            failure: None,
            create_status: None,
            generation: Arc::default(),
        });
        membership.users += 1;
        if membership.users == 1 || membership.create_params.is_none() {
            (membership.create_params, membership.create_attrs) = (create_params, None);
        }
        let generation = Arc::clone(&membership.generation);
        self.advance(mgid, port, timers, mads);
        generation
    }

    /// Removes a user of the group. After the last user, the port leaves the group.
    pub fn leave(
        &mut self,
        mgid: Ipv6Addr,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        let Some(membership) = self.by_mgid.get_mut(&mgid) else { return };
        membership.users -= 1;
        if membership.users > 0 || matches!(membership.state, MembershipState::Leaving(_)) {
            return;
        }
        // The leave is sent even if no join was granted, as the SA may have granted one and its
        // response been lost.
        membership.state = MembershipState::Leaving(leave_query(mgid, port, mads));
        (membership.record, membership.failure) = (None, None);
        self.advance(mgid, port, timers, mads);
    }

    /// The record from the last join that the SA granted or, if it has granted none, why it
    /// refused. `Pending` until it has done either.
    pub fn join_result(&self, mgid: Ipv6Addr) -> Poll<Result<McMemberRec>> {
        match self.by_mgid.get(&mgid) {
            Some(Membership { record: Some(record), .. }) => Poll::Ready(Ok(*record)),
            Some(Membership { failure: Some(failure), .. }) => Poll::Ready(Err(failure.error())),
            _ => Poll::Pending,
        }
    }

    /// Marks every group to be joined again when its task next runs, because the port or its subnet
    /// manager has changed.
    pub fn rejoin_all(&mut self) {
        self.queued.clear();
        self.rejoining.clear();
        for membership in self.by_mgid.values_mut().filter(|membership| membership.users > 0) {
            membership.state = MembershipState::JOIN_NOW;
            // A new subnet manager may have given the broadcast group other attributes.
            membership.create_attrs = None;
            membership.generation.fetch_add(1, Relaxed);
        }
    }

    pub fn step(&mut self, port: &PortCache, timers: &mut Timers, mads: &mut MadAgent) {
        for task in timers.due_tasks() {
            if let Task::Membership(mgid) = task {
                self.advance(mgid, port, timers, mads);
            }
        }
        while self.rejoining.len() < MAX_REJOINS
            && let Some(mgid) = self.queued.pop_front()
        {
            if let Some(membership) = self.by_mgid.get_mut(&mgid).filter(|it| it.is_queued()) {
                membership.enter(membership.first_request(mgid, port, mads), port);
                self.rejoining.insert(mgid);
                self.advance(mgid, port, timers, mads);
            }
        }
    }

    /// Runs a membership's task, and removes the membership once the port has left the group.
    fn advance(
        &mut self,
        mgid: Ipv6Addr,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        let Some(membership) = self.by_mgid.get_mut(&mgid) else { return };
        let task = Task::Membership(mgid);
        let was_queued = membership.is_queued();
        timers.run_task(task, |timers| membership.advance(mgid, port, timers, mads));
        if membership.is_queued() && !was_queued {
            self.queued.push_back(mgid);
        }
        if membership.state.query_of_join().is_none() {
            self.rejoining.remove(&mgid);
        }
        if matches!(membership.state, MembershipState::Left) {
            self.by_mgid.remove(&mgid);
            timers.remove_task(task);
        }
    }

    pub fn status(&self) -> Vec<GroupStatus> {
        let status = |(&mgid, Membership { record, users, .. }): (_, &Membership)| GroupStatus {
            mgid,
            mlid: record.map(|record| record.mlid.get()),
            joins: *users,
        };
        self.by_mgid.iter().map(status).collect()
    }

    pub fn count(&self) -> usize {
        self.by_mgid.len()
    }
}

impl Membership {
    fn is_queued(&self) -> bool {
        matches!(self.state, MembershipState::Queued)
    }

    /// Enters `state`. If that is part of a rejoin, which other ports make at the same moment, its
    /// retries are spread.
    fn enter(&mut self, state: MembershipState, port: &PortCache) {
        self.state = state;
        if let Some(query) = self.state.query_of_join().filter(|_| self.record.is_some()) {
            query.spread_retries(port);
        }
    }

    /// The state in which a join begins.
    fn first_request(
        &self,
        mgid: Ipv6Addr,
        port: &PortCache,
        mads: &mut MadAgent,
    ) -> MembershipState {
        match self.create_params.filter(|_| self.create_attrs.is_none()) {
            Some(params) => {
                let query = group_query(params.broadcast_mgid(port), mads);
                MembershipState::QueryingBroadcastGroup(query, params)
            }
            None => MembershipState::joining(mgid, self.create_attrs, port, mads),
        }
    }

    /// Runs the state machine until it has to wait for a response or a deadline.
    fn advance(
        &mut self,
        mgid: Ipv6Addr,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        loop {
            let next = match &mut self.state {
                MembershipState::Idle { next_join } => {
                    let Poll::Ready(()) = timers.poll_deadline(*next_join) else { return };
                    match self.record {
                        Some(_) => MembershipState::Queued,
                        None => self.first_request(mgid, port, mads),
                    }
                }
                MembershipState::QueryingBroadcastGroup(query, params) => {
                    let Poll::Ready(response) = query.poll(port, timers, mads) else { return };
                    match response {
                        Ok(mad) => {
                            self.create_attrs = Some(params.group_attrs(record_in(&mad), port));
                            MembershipState::joining(mgid, self.create_attrs, port, mads)
                        }
                        Err(TimedOut) => MembershipState::retry_later(timers.now()),
                    }
                }
                MembershipState::Joining { query, may_create } => {
                    let Poll::Ready(response) = query.poll(port, timers, mads) else { return };
                    match response {
                        // The group may exist with other attributes than ours, so join without any.
                        Ok(mad) if mad.header.status != status::OK && *may_create => {
                            self.create_status = Some(mad.header.status.get());
                            MembershipState::joining(mgid, None, port, mads)
                        }
                        Ok(mad) => self.handle_join_response(mgid, &mad, timers.now(), mads),
                        Err(TimedOut) => MembershipState::retry_later(timers.now()),
                    }
                }
                MembershipState::Diagnosing { query, status } => {
                    let Poll::Ready(response) = query.poll(port, timers, mads) else { return };
                    let group = response.ok().as_ref().and_then(record_in);
                    let failure = JoinFailure::diagnose(mgid, *status, group, port);
                    if self.failure.replace(failure).is_none() && self.record.is_some() {
                        let error = failure.error();
                        log!(WARN, gid = %mgid, %error, "cannot rejoin a multicast group yet");
                    }
                    timers.notify_pollers();
                    MembershipState::retry_later(timers.now())
                }
                MembershipState::Leaving(query) => {
                    // A port whose link has gone need not leave, as the subnet manager forgets it.
                    if port.is_active() && query.poll(port, timers, mads).is_pending() {
                        return;
                    }
                    if self.users == 0 { MembershipState::Left } else { MembershipState::JOIN_NOW }
                }
                MembershipState::Queued | MembershipState::Left => return,
            };
            self.enter(next, port);
        }
    }

    /// Records the SA's response to a join, and returns the next state.
    fn handle_join_response(
        &mut self,
        mgid: Ipv6Addr,
        response: &Mad,
        now: Duration,
        mads: &mut MadAgent,
    ) -> MembershipState {
        // OpenSM's `mcmr_rcv_join_mgrp` responds with the group's own MGID, and Linux's
        // `is_valid_mcast_lid` allows the same range of MLIDs.
        let is_valid = |record: &McMemberRec| {
            record.mgid == mgid.octets()
                && (FIRST_MULTICAST_LID..PERMISSIVE_LID).contains(&record.mlid.get())
        };
        let status = match (response.header.status.get(), self.create_status.take()) {
            // A join without attributes gets this status if the group does not exist. The real
            // cause is then the status with which the SA refused to create it.
            (sa::status::INSUFFICIENT_COMPONENTS, Some(create_status)) => create_status,
            (status, _) => status,
        };
        match (status, record_in(response).filter(is_valid)) {
            (status::OK, Some(record)) => {
                self.failure = None;
                if self.record.replace(record) != Some(record) {
                    log!(INFO, gid = %mgid, lid = record.mlid.get(), "joined a multicast group");
                    self.generation.fetch_add(1, Relaxed);
                }
                MembershipState::Idle { next_join: now + REJOIN_INTERVAL }
            }
            (status::OK, None) => {
                mads.counters_mut().malformed += 1;
                MembershipState::retry_later(now)
            }
            (status, _) => MembershipState::Diagnosing { query: group_query(mgid, mads), status },
        }
    }
}

impl MembershipState {
    const JOIN_NOW: Self = Self::Idle { next_join: Duration::ZERO };

    /// The outstanding request, if it is one of those that make up a join.
    fn query_of_join(&mut self) -> Option<&mut MadQuery> {
        match self {
            Self::QueryingBroadcastGroup(query, _)
            | Self::Joining { query, .. }
            | Self::Diagnosing { query, .. } => Some(query),
            Self::Idle { .. } | Self::Queued | Self::Leaving(_) | Self::Left => None,
        }
    }

    fn retry_later(now: Duration) -> Self {
        Self::Idle { next_join: now + RETRY_DELAY }
    }

    fn joining(
        mgid: Ipv6Addr,
        create_attrs: Option<McMemberRec>,
        port: &PortCache,
        mads: &mut MadAgent,
    ) -> Self {
        let query = join_query(mgid, create_attrs, port, mads);
        Self::Joining { query, may_create: create_attrs.is_some() }
    }
}

/// The address vector for sending to the group of `record`.
pub fn path_of(record: &McMemberRec) -> Path {
    let route = GlobalRoute {
        gid_index: 0,
        traffic_class: record.tclass,
        flow_label: record.sl_flow_hop.flow_label(),
        hop_limit: record.sl_flow_hop.hop_limit(),
    };
    Path::to(record.mlid.get())
        .service_level(record.sl_flow_hop.sl())
        .static_rate(StaticRate::from_sa_rate(record.rate.value()))
        .global_route(record.mgid.into(), route)
}

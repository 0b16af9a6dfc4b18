//! When to sweep, and what follows from a sweep. It is given packets and the time, and does no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use mthca_abi::wire::mad::{
    Attribute, Mad, Method, NodeInfo, SmInfo, SmStanding, SmState, Smp, status,
};
use zerocopy::transmute;

use super::exchange::{Exchange, Place, Request, Subject};
use super::plan::{Plan, Planner};
use super::status::{SubnetManagerInfo, SubnetManagerState};
use super::subnet::Subnet;
use super::survey::{CutShort, SIGNATURE, is_ours};
use super::{administrator, tables};

/// The pause between sweeps starts here after any change, and doubles. No event says that our own
/// link has come up, so it stays here while that is down.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE_WHILE_INACTIVE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// So that a burst of traps makes one sweep.
const PAUSE_AFTER_NEWS: Duration = Duration::from_millis(10);
/// More than a sweep needs for one attribute, for a node that agrees to changes and makes none.
const MAX_CHANGES: u8 = 8;

pub struct Sweeper {
    state: SubnetManagerState,
    subnet: Subnet,
    planner: Planner,
    exchange: Exchange,
    /// How often this sweep has set each attribute.
    changes: BTreeMap<Subject, u8>,
    sweeping: bool,
    /// The numbers of the last sweep to start, and of the last to hold its election or give up.
    started: u64,
    judged: u64,
    /// During a sweep this is `Duration::MAX`, unless another has been asked for.
    next_sweep: Duration,
    pause: Duration,
    last_status: SubnetManagerInfo,
    /// Whether anything has been learnt since the last decision.
    has_news: bool,
    /// Of a node that keeps its settings, since the subnet last changed.
    has_warned: bool,
}

impl Sweeper {
    pub fn new(own: NodeInfo) -> Self {
        Self {
            state: SubnetManagerState::Discovering,
            subnet: Subnet::new(own),
            planner: Planner::default(),
            exchange: Exchange::new(own.origin.local_port()),
            changes: BTreeMap::new(),
            sweeping: false,
            started: 0,
            judged: 0,
            next_sweep: Duration::ZERO,
            pause: SHORTEST_PAUSE,
            last_status: SubnetManagerInfo::default(),
            has_news: false,
            has_warned: false,
        }
    }

    /// The next packet to send. One of no hops is for our own port.
    pub fn next_request(&mut self, now: Duration) -> Option<Smp> {
        while let Some(request) = self.exchange.take_lost(now) {
            tracing::debug!(subject = ?request.subject, "a node does not answer");
            let next = self.subnet.lost(&request);
            self.follow(next, now);
        }
        if self.exchange.next_deadline().is_some_and(|deadline| deadline <= now) {
            // The cause may be our own link.
            self.exchange.push(self.subnet.own_port_request());
        }
        if self.exchange.has_sent_all() && std::mem::take(&mut self.has_news) {
            self.decide(now);
        }
        if !self.sweeping && now >= self.next_sweep {
            (self.sweeping, self.next_sweep) = (true, Duration::MAX);
            self.started += 1;
            self.changes.clear();
            self.exchange.push(self.subnet.begin_survey());
        }
        let mut request = self.exchange.next_packet(now)?;
        if request.header.attribute() == Attribute::SmInfo {
            request.data = self.sm_info();
        }
        Some(request)
    }

    /// When `next_request` may have another, if no packet comes first.
    pub fn due(&self) -> Duration {
        let sweep = if self.sweeping { Duration::MAX } else { self.next_sweep };
        self.exchange.next_deadline().map_or(sweep, |deadline| deadline.min(sweep))
    }

    /// Returns whether we had asked for it.
    pub fn response(&mut self, response: &Smp, now: Duration) -> bool {
        let Some(request) = self.exchange.take_answered(response) else {
            return self.exchange.was_abandoned(response);
        };
        let was_hopeless = self.subnet.is_hopeless(&request);
        let next = match response.header.status_code() {
            status::OK => self.subnet.answered(&request, response.data),
            status => {
                tracing::debug!(subject = ?request.subject, status, "a node refuses a request");
                self.subnet.refused(&request)
            }
        };
        if was_hopeless && !self.subnet.is_hopeless(&request) {
            self.sweep_soon(now);
        }
        self.follow(next, now);
        true
    }

    pub fn sweep_soon(&mut self, now: Duration) {
        self.next_sweep = self.next_sweep.min(now + PAUSE_AFTER_NEWS);
    }

    /// Takes the SMInfo of a query. Returns the sweep that the answer has to wait for, if any.
    pub fn queried(&mut self, asker: &SmInfo, now: Duration) -> Option<u64> {
        if is_ours(asker) {
            // It is about to take over, and two masters would undo each other's work.
            if self.state == SubnetManagerState::Master && asker.guid < self.subnet.own.port_guid {
                self.enter(SubnetManagerState::Standby);
                self.follow(Err(CutShort), now);
            }
            return None;
        }
        if matches!(self.state, SubnetManagerState::GivenWay | SubnetManagerState::NeedsOpenSm) {
            return None;
        }
        // A manager that has just started would stand by if it heard that we are the master, so
        // look for it before answering.
        self.sweep_soon(now);
        Some(self.started + 1)
    }

    pub fn has_judged(&self, sweep: u64) -> bool {
        self.judged >= sweep
    }

    pub fn administer(&mut self, request: &Mad, from_lid: u16) -> Option<Mad> {
        if self.state != SubnetManagerState::Master {
            return None;
        }
        if request.header.method != Method::Get {
            self.changes.retain(|set, _| set.attribute() != Attribute::MulticastForwardingTable);
            self.has_news = true;
        }
        let (clients, subnet) = (self.subnet.clients(), &mut self.subnet);
        let table = subnet.switch.as_ref().map(|switch| switch.info.multicast_cap.get());
        subnet.groups.limit_to(table.unwrap_or(u16::MAX));
        administrator::answer(request, from_lid, &clients, &mut subnet.groups)
    }

    pub fn status(&self) -> SubnetManagerInfo {
        SubnetManagerInfo {
            state: self.state,
            ports: self.subnet.adapters().count(),
            active_ports: self.subnet.adapters().filter(|(_, end)| end.is_active()).count(),
            switches: self.subnet.switches(),
            groups: if self.state == SubnetManagerState::Master {
                self.subnet.groups.count()
            } else {
                0
            },
        }
    }

    pub fn sm_info(&self) -> [u8; 64] {
        let state = match self.state {
            SubnetManagerState::Discovering => SmState::Discovering,
            SubnetManagerState::Master => SmState::Master,
            SubnetManagerState::Standby => SmState::Standby,
            // Not on standby, or a foreign master might hand the subnet over to us.
            SubnetManagerState::GivenWay | SubnetManagerState::NeedsOpenSm => SmState::NotActive,
        };
        let mut info = SmInfo {
            guid: self.subnet.own.port_guid,
            activity_count: (self.started as u32).into(),
            standing: SmStanding::new().with_state(state),
            ..SmInfo::default()
        };
        info.reserved[..SIGNATURE.len()].copy_from_slice(SIGNATURE);
        transmute!(info)
    }

    fn follow(&mut self, next: Result<Vec<Request>, CutShort>, now: Duration) {
        self.has_news = next.is_ok();
        let Ok(requests) = next else {
            self.exchange.abandon();
            if !self.subnet.nodes.contains_key(&Place::Neighbour) {
                self.enter(SubnetManagerState::Discovering);
            }
            return self.end_sweep(now);
        };
        requests.into_iter().for_each(|request| _ = self.exchange.push(request));
    }

    fn decide(&mut self, now: Duration) {
        let surveyed = self.sweeping && !self.awaited().any(|request| request.change.is_none());
        if surveyed {
            self.enter(self.subnet.election());
            self.judged = self.started;
            self.note_changes();
        }
        if self.state == SubnetManagerState::Master {
            self.change(tables::multicast(&self.subnet));
        }
        if surveyed && self.state == SubnetManagerState::Master {
            let Plan { changes, own_activation, reregistrations } = self.planner.plan(&self.subnet);
            self.change(changes);
            for later in [own_activation, reregistrations] {
                if self.awaited().next().is_none() {
                    self.change(later);
                }
            }
        } else if surveyed {
            self.planner.observe(&self.subnet);
        }
        if surveyed && self.awaited().next().is_none() {
            self.end_sweep(now);
        }
    }

    fn awaited(&self) -> impl Iterator<Item = &Request> {
        self.exchange.under_way().filter(|request| !self.subnet.is_hopeless(request))
    }

    fn change(&mut self, requests: Vec<Request>) {
        for request in requests {
            let made = self.changes.entry(request.subject).or_default();
            if *made < MAX_CHANGES && self.exchange.push(request) {
                *made += 1;
                if *made == MAX_CHANGES && !std::mem::replace(&mut self.has_warned, true) {
                    tracing::warn!(subject = ?request.subject, "a node does not take its settings");
                }
            }
        }
    }

    fn note_changes(&mut self) {
        let status = SubnetManagerInfo { groups: 0, ..self.status() };
        if std::mem::replace(&mut self.last_status, status) != status {
            (self.pause, self.has_warned) = (Duration::ZERO, false);
        }
    }

    fn end_sweep(&mut self, now: Duration) {
        self.note_changes();
        let longest = match self.subnet.ends.get(&Place::Own) {
            None => SHORTEST_PAUSE,
            Some(own) if own.is_active() => LONGEST_PAUSE,
            Some(_) => LONGEST_PAUSE_WHILE_INACTIVE,
        };
        self.pause = (2 * self.pause).clamp(SHORTEST_PAUSE, longest);
        (self.sweeping, self.judged) = (false, self.started);
        self.next_sweep = self.next_sweep.min(now + self.pause);
    }

    fn enter(&mut self, state: SubnetManagerState) {
        if std::mem::replace(&mut self.state, state) == state {
            return;
        }
        self.subnet.forget_mastership();
        let port = self.subnet.own.origin.local_port();
        match state {
            SubnetManagerState::NeedsOpenSm => {
                tracing::warn!(port, "the built-in subnet manager is {state}")
            }
            _ => tracing::info!(port, "the built-in subnet manager is {state}"),
        }
    }
}

//! The port's memberships of multicast groups, which the subnet administrator may forget at any time.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mthca_abi::wire::header::{FIRST_MULTICAST_LID, PERMISSIVE_LID};
use mthca_abi::wire::mad::{Method, status};
use mthca_abi::wire::sa::{self, MemberComponents, MemberRecord, MemberRoute, SaMad};
use zerocopy::{FromBytes, transmute};

use super::local::LocalPort;
use super::query::{Query, Silence};
use crate::error::{Error, Result};
use crate::verbs::{GlobalRoute, Path, StaticRate};

const AFTER_FAILURE: Duration = Duration::from_secs(1);
/// For a manager that restarts and does not say so.
const RENEWAL: Duration = Duration::from_secs(60);
const WHO: MemberComponents = MemberComponents::GROUP_GID
    .union(MemberComponents::PORT_GID)
    .union(MemberComponents::JOIN_STATE);
/// What it takes, beyond that, to create a group.
const WHAT: MemberComponents = MemberComponents::QKEY
    .union(MemberComponents::PKEY)
    .union(MemberComponents::SERVICE_LEVEL)
    .union(MemberComponents::FLOW_LABEL)
    .union(MemberComponents::TRAFFIC_CLASS);

#[derive(Default)]
pub struct Groups(BTreeMap<Ipv6Addr, Group>);

/// What a group gets if our join creates it.
#[derive(Clone, Copy)]
pub struct Founding {
    pub qkey: u32,
    pub pkey_index: u16,
}

struct Group {
    users: usize,
    founding: Option<Founding>,
    state: State,
    /// The last that was granted, and the status of the last refusal.
    record: Option<MemberRecord>,
    refusal: Option<u16>,
    /// Why it could not be created, while we ask whether it exists.
    founding_refusal: Option<u16>,
    /// Counts the changes of the record, and of the port's own addresses.
    revision: Arc<AtomicU32>,
}

enum State {
    /// Until this moment.
    Resting(Duration),
    Joining {
        query: Query,
        may_create: bool,
    },
    Leaving(Query),
}

impl Groups {
    /// Adds a user, until [`leave`](Self::leave). Returns the group's revision counter.
    pub fn join(
        &mut self,
        gid: Ipv6Addr,
        founding: Option<Founding>,
        local: &mut LocalPort,
    ) -> Arc<AtomicU32> {
        let group = self.0.entry(gid).or_insert_with(|| Group {
            users: 0,
            founding,
            state: State::Resting(Duration::ZERO),
            record: None,
            refusal: None,
            founding_refusal: None,
            revision: Arc::default(),
        });
        group.users += 1;
        group.founding = group.founding.filter(|_| group.users > 1).or(founding);
        group.advance(gid, local);
        Arc::clone(&group.revision)
    }

    pub fn leave(&mut self, gid: Ipv6Addr, local: &mut LocalPort) {
        let Some(group) = self.0.get_mut(&gid) else { return };
        group.users -= 1;
        if group.users > 0 || matches!(group.state, State::Leaving(_)) {
            return;
        }
        // Also if no join was granted, as it may be only the answer that was lost.
        let query = ask(gid, Method::Delete, None, local);
        (group.state, group.record, group.refusal) = (State::Leaving(query), None, None);
        if !group.advance(gid, local) {
            self.0.remove(&gid);
        }
    }

    /// `None` until the first join has been granted or refused.
    pub fn record(&self, gid: Ipv6Addr) -> Option<Result<MemberRecord>> {
        let group = self.0.get(&gid)?;
        let refused = |status| Err(Error::Administrator { request: "a multicast join", status });
        group.record.map(Ok).or(group.refusal.map(refused))
    }

    pub fn rejoin_all(&mut self) {
        for group in self.0.values_mut().filter(|group| group.users > 0) {
            group.state = State::Resting(Duration::ZERO);
            group.revision.fetch_add(1, Relaxed);
        }
    }

    pub fn step(&mut self, local: &mut LocalPort) {
        self.0.retain(|&gid, group| group.advance(gid, local));
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

impl Group {
    /// Returns whether it is still of any concern.
    fn advance(&mut self, gid: Ipv6Addr, local: &mut LocalPort) -> bool {
        loop {
            self.state = match &mut self.state {
                State::Resting(until) if !local.has_reached(*until) => return true,
                State::Resting(_) => joining(gid, self.founding, local),
                State::Joining { query, may_create } => match query.poll(local) {
                    None => return true,
                    // A group that exists refuses attributes that are not its own.
                    Some(Ok(answer)) if answer.header.status != status::OK && *may_create => {
                        self.founding_refusal = Some(answer.header.status.get());
                        joining(gid, None, local)
                    }
                    Some(Ok(answer)) => self.take_answer(gid, transmute!(answer), local),
                    Some(Err(Silence)) => State::Resting(local.now + AFTER_FAILURE),
                },
                State::Leaving(query) => {
                    // The manager forgets a port whose link has gone.
                    if local.is_active() && query.poll(local).is_none() {
                        return true;
                    } else if self.users == 0 {
                        return false;
                    }
                    State::Resting(Duration::ZERO)
                }
            };
        }
    }

    fn take_answer(&mut self, gid: Ipv6Addr, answer: SaMad, local: &mut LocalPort) -> State {
        let record = MemberRecord::read_from_prefix(&answer.data).ok().map(|(record, _)| record);
        let is_possible = |record: &MemberRecord| {
            record.group_gid == gid.octets()
                && (FIRST_MULTICAST_LID..PERMISSIVE_LID).contains(&record.lid.get())
        };
        let status = match (answer.header.status.get(), self.founding_refusal.take()) {
            // The group does not exist, so the first refusal has the cause.
            (sa::status::INSUFFICIENT_COMPONENTS, Some(first)) => first,
            (status, _) => status,
        };
        match (status, record.filter(is_possible)) {
            (status::OK, Some(record)) => {
                self.refusal = None;
                if self.record.replace(record) != Some(record) {
                    tracing::info!(%gid, lid = record.lid.get(), "joined a multicast group");
                    self.revision.fetch_add(1, Relaxed);
                }
                return State::Resting(local.now + RENEWAL);
            }
            (status::OK, None) => local.counts.malformed += 1,
            (status, _) => {
                if self.refusal.replace(status).is_none() && self.record.is_some() {
                    tracing::warn!(%gid, status, "cannot rejoin a multicast group yet");
                }
            }
        }
        State::Resting(local.now + AFTER_FAILURE)
    }
}

fn joining(gid: Ipv6Addr, founding: Option<Founding>, local: &mut LocalPort) -> State {
    State::Joining { query: ask(gid, Method::Set, founding, local), may_create: founding.is_some() }
}

fn ask(gid: Ipv6Addr, method: Method, founding: Option<Founding>, local: &mut LocalPort) -> Query {
    let record = MemberRecord {
        group_gid: gid.octets(),
        port_gid: local.info.gid.octets(),
        qkey: founding.map_or(0, |founding| founding.qkey).into(),
        pkey: founding.map_or(0, |founding| local.pkey(founding.pkey_index)).into(),
        route: MemberRoute::new().with_join_state(sa::join::FULL),
        ..MemberRecord::default()
    };
    let components = if founding.is_some() { WHO | WHAT } else { WHO };
    Query::about(&record, (method, sa::MEMBER_RECORD), components.bits(), local)
}

pub fn path_of(record: &MemberRecord) -> Path {
    let route = GlobalRoute {
        gid_index: 0,
        traffic_class: record.traffic_class,
        flow_label: record.class.flow_label(),
        hop_limit: record.class.hop_limit(),
    };
    Path::to(record.lid.get())
        .service_level(record.class.service_level())
        .static_rate(StaticRate::from_record(record.rate.value()))
        .global_route(record.group_gid.into(), route)
}

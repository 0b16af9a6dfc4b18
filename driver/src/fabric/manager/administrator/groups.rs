//! Multicast groups and their members.

use std::collections::BTreeMap;

use mthca_abi::wire::header::{DEFAULT_GID_PREFIX, DEFAULT_PKEY, FIRST_MULTICAST_LID};
use mthca_abi::wire::sa::{
    MemberComponents as C, MemberRecord, MemberRoute, Selected, join, rate_mbps, status,
};

use super::member_query::Query;
use super::selector::Wanted;
use super::{Answer, Client, LIFETIME, is_default_partition};

const MAX_GROUPS: u16 = 1024;
const LINK_LOCAL: u8 = 2;
/// IPoIB's, on the default partition.
const BROADCAST_GID: [u8; 16] = 0xff12_401b_ffff_0000_0000_0000_ffff_ffff_u128.to_be_bytes();
const BROADCAST_QKEY: u32 = 0x0b1b;
/// Unless its creator asks otherwise, a group suits any InfiniHost that comes later.
const USUAL_MTU: u8 = 4;
const USUAL_MBPS: u32 = 10_000;
/// Bytes 2 and 3 of a GID that the administrator has chosen.
const ASSIGNED: u16 = 0xa01b;

pub struct Groups {
    by_lid: BTreeMap<u16, Group>,
    capacity: u16,
}

struct Group {
    /// With no port or join state.
    record: MemberRecord,
    /// Join states by port GUID.
    members: BTreeMap<u64, u8>,
    /// The port and transaction that had us choose the GID, so that a repeat gets the same one.
    assigned_for: Option<(u64, u64)>,
}

impl Groups {
    pub fn new() -> Self {
        let record = MemberRecord {
            group_gid: BROADCAST_GID,
            qkey: BROADCAST_QKEY.into(),
            lid: FIRST_MULTICAST_LID.into(),
            pkey: DEFAULT_PKEY.into(),
            packet_life: Selected::exactly(LIFETIME),
            route: MemberRoute::new().with_scope(LINK_LOCAL),
            ..MemberRecord::default()
        };
        let broadcast = Group { record, members: BTreeMap::new(), assigned_for: None };
        Self { by_lid: [(FIRST_MULTICAST_LID, broadcast)].into(), capacity: MAX_GROUPS }
    }

    pub fn count(&self) -> usize {
        self.by_lid.len()
    }

    /// Gives out no more LIDs than a switch's table has.
    pub fn limit_to(&mut self, entries: u16) {
        self.capacity = entries.min(MAX_GROUPS);
    }

    /// Each group's LID with each GUID that receives its packets.
    pub fn receivers(&self) -> impl Iterator<Item = (u16, u64)> {
        self.by_lid.iter().flat_map(|(&lid, group)| {
            let receives = |state: u8| state & (join::FULL | join::NON_MEMBER) != 0;
            let members = group.members.iter().filter(move |member| receives(*member.1));
            members.map(move |(&guid, _)| (lid, guid))
        })
    }

    /// Ends the memberships of a port that has left the subnet.
    pub fn remove_port(&mut self, guid: u64) {
        self.by_lid.values_mut().for_each(|group| _ = group.members.remove(&guid));
        self.remove_empty();
    }

    pub(super) fn join(
        &mut self,
        query: &Query,
        port: &Client,
        transaction: u64,
        ports: &[Client],
    ) -> Answer<MemberRecord> {
        self.fit_broadcast(ports);
        let state = query.join_state()?;
        let assigned_for = query.group_gid().is_none().then_some((port.guid, transaction));
        let is_meant = |group: &&mut Group| match query.group_gid() {
            Some(gid) => group.record.group_gid == gid,
            None => group.assigned_for == assigned_for,
        };
        let group = match self.by_lid.values_mut().find(is_meant) {
            Some(group) if query.fits(&group.record) && carries(port, &group.record) => group,
            Some(_) => return Err(status::INVALID_REQUEST),
            None => {
                let record = self.create(query, port, ports)?;
                let group = Group { record, members: BTreeMap::new(), assigned_for };
                self.by_lid.entry(record.lid.get()).or_insert(group)
            }
        };
        let held = group.members.entry(port.guid).or_default();
        *held |= state;
        Ok(membership(&group.record, query.asked.port_gid, *held))
    }

    /// The answer has the join states that were given up.
    pub(super) fn leave(&mut self, query: &Query, port: &Client) -> Answer<MemberRecord> {
        let state = query.join_state()?;
        let gid = query.group_gid().ok_or(status::INSUFFICIENT_COMPONENTS)?;
        let group = self.by_lid.values_mut().find(|group| group.record.group_gid == gid);
        let group = group.ok_or(status::INVALID_REQUEST)?;
        let held = group.members.get_mut(&port.guid).filter(|held| **held & state == state);
        let held = held.ok_or(status::INVALID_REQUEST)?;
        *held &= !state;
        group.members.retain(|_, held| *held != 0);
        let record = membership(&group.record, query.asked.port_gid, state);
        self.remove_empty();
        Ok(record)
    }

    /// The one group that fits `query`, or if it names a port, that port's one membership.
    pub(super) fn find(&mut self, query: &Query, ports: &[Client]) -> Answer<MemberRecord> {
        self.fit_broadcast(ports);
        let port = ports.iter().find(|port| port.has_gid(query.asked.port_gid));
        let record = |group: &Group| {
            if !query.has(C::PORT_GID) {
                return Some(group.record);
            }
            let held = *group.members.get(&port?.guid)?;
            let wanted = query.join_state().unwrap_or(0);
            (held & wanted == wanted).then(|| membership(&group.record, query.asked.port_gid, held))
        };
        let mut found = (self.by_lid.values().filter_map(record))
            .filter(|record| query.group_gid().is_none_or(|gid| gid == record.group_gid))
            .filter(|record| query.fits(record));
        match (found.next(), found.next()) {
            (Some(record), None) => Ok(record),
            (None, _) => Err(status::NO_RECORDS),
            _ => Err(status::TOO_MANY_RECORDS),
        }
    }

    fn create(&self, query: &Query, port: &Client, ports: &[Client]) -> Answer<MemberRecord> {
        let asked = &query.asked;
        if query.join_state()? & (join::FULL | join::SEND_ONLY_FULL) == 0 {
            return Err(status::INVALID_REQUEST);
        }
        if !query.has(C::QKEY | C::PKEY | C::SERVICE_LEVEL | C::FLOW_LABEL | C::TRAFFIC_CLASS) {
            return Err(status::INSUFFICIENT_COMPONENTS);
        }
        if !is_default_partition(asked.pkey.get()) || !query.group_gid().is_none_or(is_valid) {
            return Err(status::INVALID_REQUEST);
        }
        let lid = self.free_lid(asked.group_gid).ok_or(status::NO_RESOURCES)?;
        let scope = if query.has(C::SCOPE) { asked.route.scope() } else { LINK_LOCAL };
        let group_gid = query.group_gid().unwrap_or_else(|| self.unused_gid(scope, lid));
        let (mtu, mbps) = common_link(ports);
        let possible = |choice: Option<Selected>| choice.ok_or(status::INVALID_REQUEST);
        let hop_limit = if query.has(C::HOP_LIMIT) { asked.class.hop_limit() } else { 0 };
        Ok(MemberRecord {
            group_gid,
            qkey: asked.qkey,
            lid: lid.into(),
            mtu: possible(query.mtu().mtu(mtu).or(query.mtu().mtu(port.mtu)))?,
            traffic_class: asked.traffic_class,
            pkey: DEFAULT_PKEY.into(),
            rate: possible(query.rate().rate(mbps).or(query.rate().rate(port.mbps)))?,
            packet_life: possible(query.lifetime().lifetime(LIFETIME))?,
            class: asked.class.with_hop_limit(hop_limit),
            route: MemberRoute::new().with_scope(group_gid[1] & 0xf),
            ..MemberRecord::default()
        })
    }

    /// The search starts from a hash, so that a group mostly keeps its LID under a new master.
    fn free_lid(&self, gid: [u8; 16]) -> Option<u16> {
        let hash = gid.iter().fold(0_u16, |hash, &byte| hash.wrapping_mul(31) ^ u16::from(byte));
        let start = hash.checked_rem(self.capacity)?;
        let mut lids = (start..self.capacity).chain(0..start).map(|n| FIRST_MULTICAST_LID + n);
        lids.find(|lid| !self.by_lid.contains_key(lid))
    }

    fn unused_gid(&self, scope: u8, lid: u16) -> [u8; 16] {
        let mut gid = u128::from(0xff10 | u16::from(scope)) << 112
            | u128::from(ASSIGNED) << 96
            | u128::from(DEFAULT_GID_PREFIX) << 32
            | u128::from(lid) << 16;
        while self.by_lid.values().any(|group| group.record.group_gid == gid.to_be_bytes()) {
            gid += 1;
        }
        gid.to_be_bytes()
    }

    /// Until it has members, the broadcast group follows the subnet's slowest link.
    fn fit_broadcast(&mut self, ports: &[Client]) {
        let broadcast = self.by_lid.get_mut(&FIRST_MULTICAST_LID);
        if let Some(group) = broadcast.filter(|group| group.members.is_empty()) {
            let (mtu, mbps) = common_link(ports);
            group.record.mtu = Selected::exactly(mtu);
            group.record.rate = Wanted::ANY.rate(mbps).unwrap_or_default();
        }
    }

    fn remove_empty(&mut self) {
        self.by_lid.retain(|&lid, group| lid == FIRST_MULTICAST_LID || !group.members.is_empty());
    }
}

fn membership(group: &MemberRecord, port_gid: [u8; 16], state: u8) -> MemberRecord {
    MemberRecord { port_gid, route: group.route.with_join_state(state), ..*group }
}

/// Whether the port's link can take the group's packets.
fn carries(port: &Client, group: &MemberRecord) -> bool {
    group.mtu.value() <= port.mtu && rate_mbps(group.rate.value()) <= Some(port.mbps)
}

/// The MTU's code and the Mb/s that every port can do.
fn common_link(ports: &[Client]) -> (u8, u32) {
    let least = |(mtu, mbps): (u8, u32), port: &Client| (mtu.min(port.mtu), mbps.min(port.mbps));
    ports.iter().fold((USUAL_MTU, USUAL_MBPS), least)
}

/// Whether a client may create a group with this GID. It may be one that we chose, as its members
/// join again under a new master.
fn is_valid(gid: [u8; 16]) -> bool {
    let reserved_flags = gid[1] & 0xe0;
    gid[0] == 0xff && reserved_flags == 0
}

//! The order in which a master brings a subnet up. Each link goes at its own pace.

use std::collections::BTreeMap;

use mthca_abi::wire::mad::{Attribute, PortState};

use super::exchange::{Place, Request, Subject};
use super::lids::{Claim, Lids};
use super::settings::{Address, LinkSettings, Side};
use super::subnet::Subnet;
use super::tables;

/// What has to outlast a sweep, and our own link.
#[derive(Default)]
pub struct Planner {
    lids: Lids,
    /// By the place of the link's adapter.
    restarts: BTreeMap<Place, Restart>,
}

/// The changes that can be made now. Each list waits until those before it are done or have failed.
#[derive(Default)]
pub struct Plan {
    pub changes: Vec<Request>,
    /// Ours is the last port to be active, so that whoever waits for that can use the subnet at once.
    pub own_activation: Vec<Request>,
    /// For ports that were active before, once the administrator can be reached.
    pub reregistrations: Vec<Request>,
}

/// A link takes up a new MTU or set of lanes only when it starts, so OpenSM restarts it after
/// changing them. We do that once, in case firmware should forget them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Restart {
    Due,
    Done,
}

struct Link {
    adapter: Side,
    /// A port of the switch, or on a cable the neighbour.
    other: Side,
}

impl Planner {
    /// Notes the LIDs that another master has given, to keep them if we take over.
    pub fn observe(&mut self, subnet: &Subnet) {
        let active: Vec<Claim> = claims(subnet).filter(|claim| claim.active).collect();
        self.lids.assign(&active, subnet.lid_limit());
    }

    pub fn plan(&mut self, subnet: &Subnet) -> Plan {
        let assigned = self.lids.assign(&Vec::from_iter(claims(subnet)), subnet.lid_limit());
        let lids: BTreeMap<Place, u16> = subnet.ends.keys().copied().zip(assigned).collect();
        let side = |place: Place| {
            let end = subnet.ends.get(&place).filter(|end| end.fresh)?;
            let address = Some(Address { lid: lids[&place], sm_lid: *lids.get(&Place::Own)? });
            Some(Side { place, number: end.number, info: end.info, address })
        };
        let link = |adapter: Place| {
            let Some(switch) = &subnet.switch else {
                let other = side(Place::Neighbour).filter(|_| adapter == Place::Own)?;
                return Some(Link { adapter: side(adapter)?, other });
            };
            let number = switch.port_towards(adapter);
            let info = *switch.links.get(&number)?;
            let other = Side { place: Place::Neighbour, number, info, address: None };
            Some(Link { adapter: side(adapter)?, other })
        };

        // A restart of our own link would cut off all other requests, so it comes first.
        let Some(own) = link(Place::Own) else { return Plan::default() };
        let mut plan = Plan { changes: self.prepare(&own), ..Plan::default() };
        if !plan.changes.is_empty() {
            return plan;
        }
        let mut routed = true;
        if let Some(switch) = &subnet.switch {
            let top = lids.values().copied().max().unwrap_or(0);
            // As with OpenSM, the table grows before it is filled.
            routed = switch.info.linear_top.get() >= top;
            if routed {
                plan.changes = tables::unicast(switch, &lids, top);
                routed = plan.changes.is_empty();
            }
            plan.changes.extend(tables::limits(switch.info, top));
            plan.changes.extend(side(Place::Neighbour).and_then(|port_0| {
                let has_states = switch.info.features.enhanced_port0();
                port_0.configure(None).or(port_0.advance().filter(|_| has_states))
            }));
        }
        for link in subnet.adapters().filter_map(|(place, _)| link(place)) {
            let mut changes = self.prepare(&link);
            if changes.is_empty() {
                changes = link.arm(subnet);
            }
            if changes.is_empty() && routed {
                changes.extend(link.activate());
            }
            let last = |request: &Request| request.subject.place == Place::Own && link.is_armed();
            plan.own_activation.extend(changes.extract_if(.., |request| last(request)));
            plan.changes.extend(changes);
        }
        if routed && own.adapter.state() == PortState::Active {
            let due = subnet.adapters().filter(|(_, end)| end.is_active() && !end.reregistered);
            plan.reregistrations
                .extend(due.filter_map(|(place, _)| Some(side(place)?.reregister())));
        }
        plan
    }

    /// Addresses, the MTU and the lanes.
    fn prepare(&mut self, link: &Link) -> Vec<Request> {
        let (place, sides) = (link.adapter.place, [link.adapter, link.other]);
        let settings = LinkSettings::between(&link.adapter.info, &link.other.info);
        if sides.iter().any(|side| side.must_change_to(settings)) {
            self.restarts.entry(place).or_insert(Restart::Due);
        } else if link.is_armed() {
            self.restarts.remove(&place);
        }
        let changes =
            Vec::from_iter(sides.iter().filter_map(|side| side.configure(Some(settings))));
        if !changes.is_empty() || self.restarts.get(&place) != Some(&Restart::Due) {
            return changes;
        }
        self.restarts.insert(place, Restart::Done);
        // The nearer port can still answer afterwards.
        let nearer = if place == Place::Own { link.adapter } else { link.other };
        vec![nearer.enter(PortState::Down)]
    }
}

impl Link {
    fn is_armed(&self) -> bool {
        self.adapter.state() != PortState::Init && self.other.state() != PortState::Init
    }

    /// First every service level goes on lane 0, which every link has.
    fn arm(&self, subnet: &Subnet) -> Vec<Request> {
        let waiting =
            [self.adapter, self.other].into_iter().filter(|s| s.state() == PortState::Init);
        let unmapped: Vec<Request> = (waiting.clone().flat_map(|side| lane_tables(&side, subnet)))
            .filter(|table| !subnet.mapped.contains(table))
            .map(|table| table.set([0; 64]))
            .collect();
        if unmapped.is_empty() {
            return waiting.map(|side| side.enter(PortState::Armed)).collect();
        }
        unmapped
    }

    /// The adapter is second, so that it has a working link once it is active.
    fn activate(&self) -> Option<Request> {
        let armed = [self.other, self.adapter].into_iter().find(|s| s.state() == PortState::Armed);
        armed.map(|side| side.enter(PortState::Active))
    }
}

/// An adapter's port has one SL-to-VL table. A switch has one for each way through it.
fn lane_tables(side: &Side, subnet: &Subnet) -> Vec<Subject> {
    let table = |from: u8, to: u8| {
        side.place.subject(Attribute::SlToVlTable, u16::from_be_bytes([from, to]))
    };
    let Some(switch) = subnet.switch.as_ref().filter(|_| side.address.is_none()) else {
        return vec![table(0, 0)];
    };
    let others = switch.links.keys().filter(|&&other| other != side.number);
    let both_ways =
        others.flat_map(|&other| [table(other, side.number), table(side.number, other)]);
    both_ways.chain([table(0, side.number)]).collect()
}

fn claims(subnet: &Subnet) -> impl Iterator<Item = Claim> {
    let ends = subnet.ends.values();
    ends.map(|end| Claim { guid: end.guid, held: end.info.lid.get(), active: end.is_active() })
}

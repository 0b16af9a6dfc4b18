//! What the manager knows of the subnet. It outlasts a sweep, so a lost packet removes no port.

use std::collections::{BTreeMap, BTreeSet};

use mthca_abi::wire::header::FIRST_MULTICAST_LID;
use mthca_abi::wire::mad::{NODE_CHANNEL_ADAPTER, NODE_SWITCH, NodeInfo, PortInfo, PortState};
use mthca_abi::wire::switch::SwitchInfo;

use super::administrator::{Client, Groups};
use super::exchange::{Place, Request, Subject};
use super::status::SubnetManagerState;

pub struct Subnet {
    pub own: NodeInfo,
    pub nodes: BTreeMap<Place, NodeInfo>,
    pub ends: BTreeMap<Place, End>,
    pub switch: Option<Switch>,
    /// How many Gets in a row each node has left unanswered.
    pub silences: BTreeMap<Place, u8>,
    /// The nodes that have left their last Set unanswered, as one with an M_Key does.
    pub deaf: BTreeSet<Place>,
    /// The SL-to-VL tables that this sweep has set.
    pub mapped: BTreeSet<Subject>,
    pub groups: Groups,
}

/// A port that takes a LID: a channel adapter's, or the switch's port 0.
pub struct End {
    pub guid: u64,
    /// Its number on its node.
    pub number: u8,
    pub info: PortInfo,
    /// Whether `info` is from this sweep.
    pub fresh: bool,
    pub manager: Option<Make>,
    /// Whether its clients have been told that we are their master.
    pub reregistered: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Make {
    Ours,
    Foreign,
}

pub struct Switch {
    pub info: SwitchInfo,
    pub ports: u8,
    /// The port that our cable is in.
    pub entry: u8,
    /// The ports that have a link.
    pub links: BTreeMap<u8, PortInfo>,
    /// The blocks of its forwarding tables that we have set, as it last showed them.
    pub blocks: BTreeMap<Subject, [u8; 64]>,
}

impl Subnet {
    pub fn new(own: NodeInfo) -> Self {
        let (ends, silences, deaf, mapped) = Default::default();
        let nodes = [(Place::Own, own)].into();
        Self { own, nodes, ends, switch: None, silences, deaf, mapped, groups: Groups::new() }
    }

    /// Forgets a node, and if it is the neighbour, all that lies beyond it.
    pub fn remove(&mut self, gone: Place) {
        let goes = |place: &Place| *place == gone || gone == Place::Neighbour && *place > gone;
        for (_, end) in self.ends.extract_if(.., |place, _| goes(place)) {
            self.groups.remove_port(end.guid);
        }
        self.nodes.retain(|place, _| !goes(place));
        self.silences.retain(|place, _| !goes(place));
        self.deaf.retain(|place| !goes(place));
        self.switch.take_if(|_| gone == Place::Neighbour);
    }

    /// Whether its like went unanswered the last time. A sweep does not wait for such a request.
    pub fn is_hopeless(&self, request: &Request) -> bool {
        let place = &request.subject.place;
        self.silences.contains_key(place) || request.change.is_some() && self.deaf.contains(place)
    }

    /// Forgets what holds only for as long as we are the master.
    pub fn forget_mastership(&mut self) {
        self.groups = Groups::new();
        self.ends.values_mut().for_each(|end| end.reregistered = false);
        self.switch.iter_mut().for_each(|switch| switch.blocks.clear());
    }

    /// Any foreign manager wins. Among ours, the lowest port GUID does.
    pub fn election(&self) -> SubnetManagerState {
        let managers = |make| self.ends.values().filter(move |end| end.manager == Some(make));
        if managers(Make::Foreign).next().is_some() {
            SubnetManagerState::GivenWay
        } else if !self.is_manageable() {
            SubnetManagerState::NeedsOpenSm
        } else if managers(Make::Ours).any(|end| end.guid < self.own.port_guid.get()) {
            SubnetManagerState::Standby
        } else {
            SubnetManagerState::Master
        }
    }

    fn is_manageable(&self) -> bool {
        let is_expected = |(&place, node): (&Place, &NodeInfo)| match node.node_type {
            NODE_SWITCH => place == Place::Neighbour,
            other => other == NODE_CHANNEL_ADAPTER,
        };
        self.nodes.iter().all(is_expected) && usize::from(self.lid_limit()) > self.ends.len()
    }

    /// The first LID that cannot be routed.
    pub fn lid_limit(&self) -> u16 {
        let table = self.switch.as_ref().map_or(u16::MAX, |switch| switch.info.linear_cap.get());
        table.min(FIRST_MULTICAST_LID)
    }

    pub fn switches(&self) -> usize {
        self.nodes.values().filter(|node| node.node_type == NODE_SWITCH).count()
    }

    /// The ends but for the switch's own.
    pub fn adapters(&self) -> impl Iterator<Item = (Place, &End)> {
        let ends = self.ends.iter().map(|(&place, end)| (place, end));
        ends.filter(|&(place, _)| place != Place::Neighbour || self.switch.is_none())
    }

    /// A port that we last saw armed may be active by now.
    pub fn clients(&self) -> Vec<Client> {
        let usable = self.adapters().filter(|(_, end)| is_past_init(&end.info));
        usable.map(|(_, end)| Client::new(end.guid, &end.info)).collect()
    }
}

impl End {
    pub fn is_active(&self) -> bool {
        self.info.link.state() == PortState::Active
    }
}

impl Switch {
    pub fn port_towards(&self, place: Place) -> u8 {
        match place {
            Place::Own => self.entry,
            Place::Neighbour => 0,
            Place::Beyond(port) => port,
        }
    }
}

pub fn is_past_init(port: &PortInfo) -> bool {
    port.link.state().0 > PortState::Init.0
}

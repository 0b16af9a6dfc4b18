//! A switch of 36 ports and the nodes on it, for what the simulator cannot build.

use std::collections::BTreeMap;
use std::time::Duration;

use mthca_abi::wire::mad::{
    Attribute, Method, NODE_CHANNEL_ADAPTER, NODE_SWITCH, NodeInfo, NodeOrigin, PortCapabilities,
    PortInfo, PortState, Smp, status,
};
use mthca_abi::wire::switch::SwitchInfo;
use zerocopy::transmute;

use crate::fabric::manager::sweeper::Sweeper;

pub const SWITCH_GUID: u64 = 1000;
/// The manager's port on the switch.
pub const OWN: u8 = 3;
const PORTS: u8 = 36;

pub struct Scripted {
    pub sweeper: Sweeper,
    pub now: Duration,
    /// By their port on the switch.
    pub nodes: BTreeMap<u8, Node>,
    pub switch: SwitchInfo,
    pub switch_ports: Vec<PortInfo>,
    /// What the switch has been given for its tables, by attribute and modifier.
    pub tables: BTreeMap<(u16, u32), [u8; 64]>,
    pub sets: usize,
}

pub struct Node {
    pub identity: NodeInfo,
    pub port: PortInfo,
    pub manner: Manner,
    pub reregistrations: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    Honest,
    Silent,
    /// As with an M_Key.
    DropsSets,
    ChangesNothing,
}

impl Scripted {
    /// The manager's card, and others at these ports. Each GUID is the port's number.
    pub fn new(cards: &[u8]) -> Self {
        let mut fabric = Self {
            sweeper: Sweeper::new(identity(NODE_CHANNEL_ADAPTER, OWN.into(), 1)),
            now: Duration::ZERO,
            nodes: BTreeMap::new(),
            switch: SwitchInfo {
                linear_cap: 0xc000.into(),
                multicast_cap: 1024.into(),
                ..SwitchInfo::default()
            },
            switch_ports: vec![port(PortState::Down); usize::from(PORTS) + 1],
            tables: BTreeMap::new(),
            sets: 0,
        };
        fabric.switch_ports[0] = port(PortState::Active);
        for &at in [OWN].iter().chain(cards) {
            fabric.plug(at, NODE_CHANNEL_ADAPTER, at.into());
        }
        fabric
    }

    pub fn plug(&mut self, at: u8, node_type: u8, guid: u64) {
        let (identity, port) = (identity(node_type, guid, 1), port(PortState::Init));
        self.nodes.insert(at, Node { identity, port, manner: Manner::Honest, reregistrations: 0 });
        self.switch_ports[usize::from(at)] = port;
    }

    pub fn unplug(&mut self, at: u8) {
        self.nodes.remove(&at);
        self.switch_ports[usize::from(at)] = port(PortState::Down);
    }

    pub fn node(&mut self, at: u8) -> &mut Node {
        self.nodes.get_mut(&at).unwrap()
    }

    pub fn start_foreign_manager(&mut self) {
        self.switch_ports[0].capability_mask = PortCapabilities::IS_SM.bits().into();
    }

    /// The ports of the switch that have an active node.
    pub fn active(&self) -> Vec<u8> {
        let active = self.nodes.iter().filter(|node| node.1.port.link.state() == PortState::Active);
        active.map(|node| *node.0).collect()
    }

    pub fn run(&mut self, milliseconds: u64) {
        let end = self.now + Duration::from_millis(milliseconds);
        while self.now < end {
            while let Some(request) = self.sweeper.next_request(self.now) {
                let Some(answer) = self.answer(&request) else { continue };
                let mut response = Smp { data: answer.unwrap_or([0; 64]), ..request };
                response.header.status = answer.err().unwrap_or(status::OK).into();
                assert!(self.sweeper.response(&response, self.now));
            }
            assert!(self.sweeper.due() > self.now);
            self.now = self.sweeper.due().min(end);
        }
    }

    fn answer(&mut self, request: &Smp) -> Option<Result<[u8; 64], u16>> {
        let mut change = (request.header.method == Method::Set).then_some(request.data);
        self.sets += usize::from(change.is_some());
        let node = match request.header.hop_count {
            0 => self.node(OWN),
            1 => return Some(self.answer_as_switch(request, change)),
            _ => self.nodes.get_mut(&request.initial_path[2])?,
        };
        match node.manner {
            Manner::Silent => return None,
            Manner::DropsSets if change.is_some() => return None,
            Manner::ChangesNothing => change = None,
            _ => {}
        }
        Some(match request.header.attribute() {
            Attribute::NodeInfo => Ok(transmute!(node.identity)),
            Attribute::PortInfo => {
                let asked: PortInfo = transmute!(change.unwrap_or([0; 64]));
                node.reregistrations += usize::from(asked.subnet.client_reregister());
                Ok(set_port(&mut node.port, change))
            }
            _ => Err(status::UNSUPPORTED_ATTRIBUTE),
        })
    }

    fn answer_as_switch(
        &mut self,
        request: &Smp,
        change: Option<[u8; 64]>,
    ) -> Result<[u8; 64], u16> {
        let modifier = request.header.modifier.get();
        Ok(match request.header.attribute() {
            Attribute::NodeInfo => transmute!(identity(NODE_SWITCH, SWITCH_GUID, OWN)),
            Attribute::SwitchInfo => {
                self.switch = change.map_or(self.switch, |data| transmute!(data));
                transmute!(self.switch)
            }
            Attribute::PortInfo => set_port(&mut self.switch_ports[modifier as usize], change),
            other => {
                let stored = self.tables.entry((other.0, modifier)).or_insert([0; 64]);
                *stored = change.unwrap_or(*stored);
                // The least that a switch may do: it keeps no route above the top.
                if other == Attribute::LinearForwardingTable {
                    let routes = usize::from(self.switch.linear_top.get()) + 1;
                    let kept = routes.saturating_sub(modifier as usize * stored.len());
                    stored.iter_mut().skip(kept).for_each(|port| *port = 0);
                }
                *stored
            }
        })
    }
}

fn identity(node_type: u8, guid: u64, local_port: u8) -> NodeInfo {
    let origin = NodeOrigin::new().with_local_port(local_port);
    NodeInfo { node_type, ports: PORTS, port_guid: guid.into(), origin, ..NodeInfo::default() }
}

/// 4X at 2.5 Gb/s, which can do an MTU of 2048 and four lanes.
fn port(state: PortState) -> PortInfo {
    let mut info = PortInfo { width_active: 2, ..PortInfo::default() };
    info.link = info.link.with_state(state).with_speed_active(1);
    info.lanes = info.lanes.with_vl_cap(3).with_neighbor_mtu(2);
    info.operation = info.operation.with_mtu_cap(4).with_operational_vls(1);
    info
}

/// A link that is restarted is back at once.
fn set_port(port: &mut PortInfo, change: Option<[u8; 64]>) -> [u8; 64] {
    if let Some(change) = change {
        let before = port.link.state();
        *port = transmute!(change);
        port.link.set_state(match port.link.state() {
            PortState::NoChange => before,
            PortState::Down => PortState::Init,
            state => state,
        });
    }
    transmute!(*port)
}

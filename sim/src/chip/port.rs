//! A card's port: its addresses, its events, and which packets it lets through.

use std::ops::{Deref, DerefMut};

use mthca_abi::card::eq::{Eqe, EventPort, EventType, PORT_ACTIVE, PORT_DOWN, PortEvent};
use mthca_abi::card::init::{InitPort, SetPort};
use mthca_abi::wire::header::{
    DEFAULT_GID_PREFIX, FIRST_MULTICAST_LID, MANAGEMENT_LANE, PERMISSIVE_LID,
};
use mthca_abi::wire::mad::{NODE_CHANNEL_ADAPTER, PortCapabilities, PortState};
use mthca_abi::wire::notice::{LocalChange, Trap};
use zerocopy::big_endian::U64;
use zerocopy::transmute;

use super::limits::{GIDS, PKEYS};
use crate::Model;
use crate::management::{self, MTU_CAP, ManagedPort, WIDTH_CAP};
use crate::packet::{Headers, Packet, Route, mtu_bytes};
use crate::violation::Checked;

const CAPABILITIES: PortCapabilities = PortCapabilities::TRAPS
    .union(PortCapabilities::AUTOMATIC_MIGRATION)
    .union(PortCapabilities::SL_MAPPING)
    .union(PortCapabilities::LED_INFO)
    .union(PortCapabilities::SYSTEM_GUID)
    .union(PortCapabilities::VENDOR_CLASS)
    .union(PortCapabilities::CAPABILITY_MASK_NOTICE)
    .union(PortCapabilities::CLIENT_REREGISTRATION);

pub(super) struct Port {
    pub number: u8,
    pub guids: [U64; GIDS],
    /// A nibble for each service level.
    pub lanes: [u8; 8],
    pub led: [u8; 4],
    managed: ManagedPort,
    /// The state that software last heard of, to raise events on a change.
    reported: PortState,
}

impl Deref for Port {
    type Target = ManagedPort;

    fn deref(&self) -> &ManagedPort {
        &self.managed
    }
}

impl DerefMut for Port {
    fn deref_mut(&mut self) -> &mut ManagedPort {
        &mut self.managed
    }
}

pub(super) fn is_multicast(lid: u16) -> bool {
    (FIRST_MULTICAST_LID..PERMISSIVE_LID).contains(&lid)
}

impl Port {
    pub fn new(model: Model, number: u8, node_guid: u64) -> Self {
        let mut managed = ManagedPort::new(NODE_CHANNEL_ADAPTER, model.figures().data_lanes, PKEYS);
        managed.info.gid_prefix.set(DEFAULT_GID_PREFIX);
        managed.info.capability_mask.set(CAPABILITIES.bits());
        managed.info.subnet.set_guid_cap(GIDS as u8);
        let mut guids = [U64::ZERO; GIDS];
        guids[0].set(node_guid + u64::from(number));
        Self { number, guids, lanes: [0; 8], led: [0; 4], managed, reported: PortState::Down }
    }

    /// INIT_IB.
    pub fn open(&mut self, model: Model, request: &InitPort) -> Checked {
        require!(!self.open, CommandOrder, "port {} is open already", self.number);
        let flags = request.flags;
        let within_limits = (1..=model.figures().data_lanes).contains(&flags.vl_cap())
            && (1..=MTU_CAP).contains(&flags.mtu_cap())
            && (1..=WIDTH_CAP).contains(&flags.width_cap())
            && (1..=GIDS).contains(&request.gids.get().into())
            && (1..=PKEYS).contains(&request.pkeys.get().into());
        require!(within_limits, BadParameter, "{request:?}");
        let new_guids = flags.set_port_guid() || flags.set_node_guid() || flags.set_system_guid();
        require!(!new_guids, NotModelled, "setting GUIDs");
        self.set_caps(flags.vl_cap(), flags.mtu_cap());
        self.start();
        Ok(())
    }

    /// CLOSE_IB. Linux closes each port twice.
    pub fn close(&mut self) {
        self.stop();
        self.reported = PortState::Down;
    }

    /// SET_IB.
    pub fn configure(&mut self, request: &SetPort) {
        let capability_mask = request.capability_mask;
        if std::mem::replace(&mut self.info.capability_mask, capability_mask) != capability_mask {
            let details = LocalChange { lid: self.info.lid, capability_mask, ..Default::default() };
            self.raise(Trap::LocalChange, transmute!(details));
        }
        if request.flags.reset_qkey_violations() {
            self.info.subnet.set_qkey_violations(0);
        }
    }

    /// The event that the last change of state calls for. Only ACTIVE and DOWN have one.
    pub fn take_event(&mut self) -> Option<Eqe> {
        let state = self.state();
        let subtype = match state {
            _ if std::mem::replace(&mut self.reported, state) == state => return None,
            PortState::Active => PORT_ACTIVE,
            PortState::Down => PORT_DOWN,
            _ => return None,
        };
        let port = EventPort::new().with_number(self.number);
        let data = transmute!(PortEvent { port, ..PortEvent::default() });
        Some(Eqe { kind: EventType::PortChange, subtype, data, ..Eqe::default() })
    }

    pub fn path_bits(&self, lid: u16) -> u8 {
        (lid % (1 << self.info.link.lmc())) as u8
    }

    pub fn source_lid(&self, path_bits: u8) -> u16 {
        let base = self.info.lid.get() - u16::from(self.path_bits(self.info.lid.get()));
        base + u16::from(self.path_bits(path_bits.into()))
    }

    fn has_lid(&self, lid: u16) -> bool {
        self.source_lid(self.path_bits(lid)) == lid
    }

    pub fn gid(&self, index: usize) -> [u8; 16] {
        transmute!([self.info.gid_prefix, self.guids[index % GIDS]])
    }

    fn has_gid(&self, gid: [u8; 16]) -> bool {
        let [prefix, guid]: [U64; 2] = transmute!(gid);
        let known_prefix = prefix == self.info.gid_prefix || prefix == DEFAULT_GID_PREFIX;
        known_prefix && guid != 0 && self.guids.contains(&guid)
    }

    pub fn lane(&self, service_level: u8) -> u8 {
        management::lane(&self.lanes, service_level)
    }

    /// The ways by which a packet leaves: none if the port's state discards it, two for multicast.
    pub fn routes(&self, headers: &Headers) -> impl Iterator<Item = Route> + use<> {
        let lid = headers.lrh.route.destination_lid();
        let own = self.has_lid(lid);
        let passes = self.sends_on(headers.lrh.route.lane());
        let route = |loopback| Route { port: self.number, loopback };
        let inward = (own || is_multicast(lid)).then(|| route(true));
        [inward, (passes && !own).then(|| route(false))].into_iter().flatten()
    }

    /// Checks a packet that came over the cable.
    pub fn accept(&self, packet: &Packet) -> Result<(), &'static str> {
        let route = packet.headers.lrh.route;
        let management = route.lane() == MANAGEMENT_LANE;
        let permissive = management && route.destination_lid() == PERMISSIVE_LID;
        let multicast = is_multicast(route.destination_lid());
        if !self.receives_on(route.lane()) {
            Err("the port is not ready")
        } else if !permissive && !multicast && !self.has_lid(route.destination_lid()) {
            Err("it is for another LID")
        } else if !multicast
            && packet.headers.grh.is_some_and(|grh| !self.has_gid(grh.destination_gid))
        {
            Err("it is for another GID")
        } else if packet.payload.len() > mtu_bytes(self.info.lanes.neighbor_mtu()) {
            Err("it is longer than the port's active MTU")
        } else {
            Ok(())
        }
    }
}

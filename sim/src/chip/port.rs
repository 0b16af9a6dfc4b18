//! A port: its link state, its addresses, and which packets it lets through.

use mthca_abi::card::eq::{Eqe, EventPort, EventType, PORT_ACTIVE, PORT_DOWN, PortEvent};
use mthca_abi::card::init::{InitPort, SetPort};
use mthca_abi::wire::header::{
    DEFAULT_GID_PREFIX, DEFAULT_PKEY, FIRST_MULTICAST_LID, MANAGEMENT_LANE, PERMISSIVE_LID,
    PKEY_FULL_MEMBER,
};
use mthca_abi::wire::mad::{PhysicalState, PortCapabilities, PortInfo, PortState};
use mthca_abi::wire::performance::PortCounters;
use zerocopy::big_endian::{U16, U64};
use zerocopy::transmute;

use super::limits::{GIDS, MTU_CAP, PKEYS, WIDTH_CAP};
use crate::Model;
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
    pub info: PortInfo,
    pub guids: [U64; GIDS],
    pub pkeys: [U16; PKEYS],
    /// A nibble for each service level.
    pub lanes: [u8; 8],
    pub arbitration: [[u8; 64]; 4],
    pub led: [u8; 4],
    pub counters: PortCounters,
    /// Between INIT_IB and CLOSE_IB.
    pub open: bool,
    /// The manager has asked for the link to go down and train again.
    pub retrain: bool,
    /// The state that software last heard of, to raise events on a change.
    reported: PortState,
}

pub(super) fn is_multicast(lid: u16) -> bool {
    (FIRST_MULTICAST_LID..PERMISSIVE_LID).contains(&lid)
}

/// PortInfo's code for a number of data lanes.
fn lanes_code(lanes: u8) -> u8 {
    lanes.ilog2() as u8 + 1
}

impl Port {
    pub fn new(model: Model, number: u8, node_guid: u64) -> Self {
        let mut info = PortInfo {
            gid_prefix: DEFAULT_GID_PREFIX.into(),
            capability_mask: CAPABILITIES.bits().into(),
            width_enabled: WIDTH_CAP,
            width_supported: WIDTH_CAP,
            width_active: 2,
            ..PortInfo::default()
        };
        info.link.set_speed_supported(1);
        info.link.set_speed_enabled(1);
        info.link.set_speed_active(1);
        info.link.set_state(PortState::Down);
        info.link.set_physical_state(PhysicalState::Disabled);
        info.link.set_down_default(PhysicalState::Polling);
        info.lanes.set_neighbor_mtu(2);
        info.lanes.set_vl_cap(lanes_code(model.figures().data_lanes));
        info.lanes.set_arbitration_high_cap(8);
        info.operation.set_arbitration_low_cap(8);
        info.operation.set_mtu_cap(MTU_CAP);
        info.operation.set_operational_vls(1);
        info.subnet.set_guid_cap(GIDS as u8);
        info.thresholds.set_response_time(16);

        let mut port = Self {
            number,
            info,
            guids: [U64::ZERO; GIDS],
            pkeys: [U16::ZERO; PKEYS],
            lanes: [0; 8],
            arbitration: [[0; 64]; 4],
            led: [0; 4],
            counters: PortCounters::default(),
            open: false,
            retrain: false,
            reported: PortState::Down,
        };
        port.guids[0].set(node_guid + u64::from(number));
        port.pkeys[0].set(DEFAULT_PKEY);
        port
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
        self.info.lanes.set_vl_cap(lanes_code(flags.vl_cap()));
        self.info.operation.set_mtu_cap(flags.mtu_cap());
        self.info.link.set_physical_state(PhysicalState::Polling);
        self.open = true;
        Ok(())
    }

    /// CLOSE_IB. Linux closes each port twice.
    pub fn close(&mut self) {
        self.open = false;
        self.reported = PortState::Down;
        self.info.link.set_state(PortState::Down);
        self.info.link.set_physical_state(PhysicalState::Disabled);
    }

    /// SET_IB.
    pub fn configure(&mut self, request: &SetPort) {
        self.info.capability_mask = request.capability_mask;
        if request.flags.reset_qkey_violations() {
            self.info.subnet.set_qkey_violations(0);
        }
    }

    pub fn state(&self) -> PortState {
        self.info.link.state()
    }

    /// Whether the port would bring up a link if something answered.
    pub fn is_training(&self) -> bool {
        let physical = self.info.link.physical_state();
        self.open && !self.retrain && physical != PhysicalState::Disabled
    }

    pub fn set_link(&mut self, up: bool) {
        let link = &mut self.info.link;
        if up && link.state() == PortState::Down {
            link.set_state(PortState::Init);
            link.set_physical_state(PhysicalState::LinkUp);
        } else if !up && link.physical_state() == PhysicalState::LinkUp {
            link.set_state(PortState::Down);
            link.set_physical_state(PhysicalState::Polling);
            self.counters.link_downs = self.counters.link_downs.saturating_add(1);
        }
        self.retrain = false;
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
        let pair = self.lanes[usize::from(service_level / 2)];
        if service_level.is_multiple_of(2) { pair >> 4 } else { pair & 0xf }
    }

    pub fn pkey(&self, index: u8) -> u16 {
        self.pkeys[usize::from(index) % PKEYS].get()
    }

    /// Whether a datagram has the Q_Key that its QP wants. A miss is counted.
    pub fn admit_qkey(&mut self, given: u32, wanted: u32) -> bool {
        let subnet = &mut self.info.subnet;
        subnet
            .set_qkey_violations(subnet.qkey_violations().saturating_add((given != wanted).into()));
        given == wanted
    }

    /// The first of `indices` whose P_Key admits a packet with `pkey`. A miss is counted.
    pub fn admit(&mut self, pkey: u16, mut indices: impl Iterator<Item = u8>) -> Option<u8> {
        let found = indices.find(|&index| {
            let own = self.pkey(index);
            let same_partition = (own ^ pkey) & !PKEY_FULL_MEMBER == 0;
            same_partition && own & !PKEY_FULL_MEMBER != 0 && (own | pkey) & PKEY_FULL_MEMBER != 0
        });
        if found.is_none() {
            self.info.pkey_violations = self.info.pkey_violations.get().saturating_add(1).into();
        }
        found
    }

    /// The ways by which a packet leaves: none if the port's state discards it, two for multicast.
    pub fn routes(&self, headers: &Headers) -> impl Iterator<Item = Route> + use<> {
        let lid = headers.lrh.route.destination_lid();
        let own = self.has_lid(lid);
        let passes = match headers.lrh.route.lane() {
            MANAGEMENT_LANE => self.state() != PortState::Down,
            _ => self.state() == PortState::Active,
        };
        let route = |loopback| Route { port: self.number, loopback };
        let inward = (own || is_multicast(lid)).then(|| route(true));
        inward.into_iter().chain((passes && !own).then(|| route(false)))
    }

    /// Checks a packet that came over the cable.
    pub fn accept(&self, packet: &Packet) -> Result<(), &'static str> {
        let route = packet.headers.lrh.route;
        let management = route.lane() == MANAGEMENT_LANE;
        let permissive = management && route.destination_lid() == PERMISSIVE_LID;
        let multicast = is_multicast(route.destination_lid());
        let needed = if management { PortState::Init } else { PortState::Armed };
        if self.state().0 < needed.0 {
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

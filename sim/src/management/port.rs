//! What a subnet manager sees of any port: PortInfo with its link states, keys and counters.

use mthca_abi::wire::header::{
    DEFAULT_PKEY, FIRST_MULTICAST_LID, MANAGEMENT_LANE, PKEY_FULL_MEMBER,
};
use mthca_abi::wire::mad::{Method, PhysicalState, PortInfo, PortState, Smp, status};
use mthca_abi::wire::notice::Trap;
use mthca_abi::wire::performance::PortCounters;
use zerocopy::big_endian::U16;
use zerocopy::transmute;

use super::traps::Traps;
use super::{Answer, DATA_SIZE};
use crate::packet::Headers;

/// 1X and 4X.
pub(crate) const WIDTH_CAP: u8 = 3;
/// 2048 bytes.
pub(crate) const MTU_CAP: u8 = 4;

pub(crate) struct ManagedPort {
    pub info: PortInfo,
    pub pkeys: Vec<U16>,
    pub arbitration: [u8; 4 * DATA_SIZE],
    pub counters: PortCounters,
    /// Its owner wants a link. For a card, that is between INIT_IB and CLOSE_IB.
    pub open: bool,
    /// The manager has asked for the link to go down and train again.
    retrain: bool,
    pub(super) node_type: u8,
    pub(super) traps: Traps,
}

/// The new value of a set of enabled widths or speeds.
fn enabled(requested: u8, all: u8, current: u8, supported: u8) -> Result<u8, u16> {
    match requested {
        0 => Ok(current),
        _ if requested == all => Ok(supported),
        _ if requested & !supported == 0 => Ok(requested),
        _ => Err(status::INVALID_VALUE),
    }
}

impl ManagedPort {
    /// A closed port, with a P_Key table of that length.
    pub fn new(node_type: u8, data_lanes: u8, pkeys: usize) -> Self {
        let mut info = PortInfo {
            width_enabled: WIDTH_CAP,
            width_supported: WIDTH_CAP,
            width_active: 2,
            ..PortInfo::default()
        };
        info.link.set_speed_supported(1);
        info.link.set_speed_enabled(1);
        info.link.set_speed_active(1);
        info.link.set_down_default(PhysicalState::Polling);
        info.lanes.set_neighbor_mtu(2);
        info.lanes.set_arbitration_high_cap(8);
        info.operation.set_arbitration_low_cap(8);
        info.operation.set_operational_vls(1);
        info.thresholds.set_response_time(16);

        let mut port = Self {
            info,
            pkeys: vec![U16::ZERO; pkeys],
            arbitration: [0; _],
            counters: PortCounters::default(),
            open: false,
            retrain: false,
            node_type,
            traps: Traps::default(),
        };
        port.pkeys[0].set(DEFAULT_PKEY);
        port.set_caps(data_lanes, MTU_CAP);
        port.stop();
        port
    }

    pub fn set_caps(&mut self, data_lanes: u8, mtu: u8) {
        self.info.lanes.set_vl_cap(data_lanes.ilog2() as u8 + 1);
        self.info.operation.set_mtu_cap(mtu);
    }

    /// Starts to look for a link.
    pub fn start(&mut self) {
        self.open = true;
        self.go_down(PhysicalState::Polling);
    }

    pub fn stop(&mut self) {
        self.open = false;
        self.go_down(PhysicalState::Disabled);
    }

    fn go_down(&mut self, physical: PhysicalState) {
        self.info.link.set_state(PortState::Down);
        self.info.link.set_physical_state(physical);
        self.traps.clear();
    }

    pub fn state(&self) -> PortState {
        self.info.link.state()
    }

    pub fn sends_on(&self, lane: u8) -> bool {
        match lane {
            MANAGEMENT_LANE => self.state() != PortState::Down,
            _ => self.state() == PortState::Active,
        }
    }

    pub fn receives_on(&self, lane: u8) -> bool {
        let needed = if lane == MANAGEMENT_LANE { PortState::Init } else { PortState::Armed };
        self.state().0 >= needed.0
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
            self.go_down(PhysicalState::Polling);
            self.counters.link_downs = self.counters.link_downs.saturating_add(1);
        }
        self.retrain = false;
    }

    /// Whether an SMP has the right M_Key, or `None` if it is to be discarded for the lack of it.
    pub fn check_m_key(&mut self, smp: &Smp, source_lid: u16) -> Option<bool> {
        let info = &mut self.info;
        let trusted = info.m_key == 0 || info.m_key == smp.m_key;
        if trusted || (smp.header.method == Method::Get && info.link.m_key_protection() <= 1) {
            return Some(trusted);
        }
        info.m_key_violations = info.m_key_violations.get().saturating_add(1).into();
        self.raise_bad_m_key(smp, source_lid);
        None
    }

    /// The first of `indices` whose P_Key admits a packet. A miss is counted and trapped.
    pub fn admit(
        &mut self,
        headers: &Headers,
        mut indices: impl Iterator<Item = u8>,
    ) -> Option<u8> {
        let pkey = headers.bth.operation.pkey();
        let found = indices.find(|&index| {
            let own = self.pkey(index);
            let same_partition = (own ^ pkey) & !PKEY_FULL_MEMBER == 0;
            same_partition && own & !PKEY_FULL_MEMBER != 0 && (own | pkey) & PKEY_FULL_MEMBER != 0
        });
        if found.is_none() {
            self.info.pkey_violations = self.info.pkey_violations.get().saturating_add(1).into();
            self.raise_bad_key(Trap::BadPkey, pkey.into(), headers);
        }
        found
    }

    pub fn pkey(&self, index: u8) -> u16 {
        self.pkeys[usize::from(index) % self.pkeys.len()].get()
    }

    /// Whether a datagram has the Q_Key that its QP wants. A miss is counted and trapped.
    pub fn admit_qkey(&mut self, headers: &Headers, wanted: u32) -> bool {
        let given = headers.deth.unwrap_or_default().qkey.get();
        if given != wanted {
            let subnet = &mut self.info.subnet;
            subnet.set_qkey_violations(subnet.qkey_violations().saturating_add(1));
            self.raise_bad_key(Trap::BadQkey, given, headers);
        }
        given == wanted
    }

    /// PortInfo, for a request that came in by `local_port`.
    pub fn show_info(&self, local_port: u8, trusted: bool) -> Answer {
        let mut info = PortInfo { local_port, ..self.info };
        if !trusted && info.link.m_key_protection() == 1 {
            info.m_key.set(0);
        }
        Ok(transmute!(info))
    }

    /// Applies a Set of PortInfo to a port with both addresses and a link, wholly or not at all.
    pub fn set_info(&mut self, new: &PortInfo) -> Result<(), u16> {
        let old = self.info;
        self.set_addresses(new)?;
        self.info.link.set_lmc(new.link.lmc());
        self.set_link_info(new).inspect_err(|_| self.info = old)
    }

    /// The part of a Set of PortInfo that a switch has only at port 0.
    pub fn set_addresses(&mut self, new: &PortInfo) -> Result<(), u16> {
        if new.lid.get().max(new.sm_lid.get()) >= FIRST_MULTICAST_LID {
            return Err(status::INVALID_VALUE);
        }
        self.info = PortInfo {
            m_key: new.m_key,
            gid_prefix: new.gid_prefix,
            lid: new.lid,
            sm_lid: new.sm_lid,
            m_key_lease: new.m_key_lease,
            m_key_violations: new.m_key_violations,
            pkey_violations: new.pkey_violations,
            // Like real firmware, this goes on reporting the client-reregister bit.
            subnet: new.subnet.with_guid_cap(self.info.subnet.guid_cap()),
            ..self.info
        };
        self.info.link.set_m_key_protection(new.link.m_key_protection());
        self.info.lanes.set_sm_service_level(new.lanes.sm_service_level());
        Ok(())
    }

    /// The part that a switch has at its other ports.
    pub fn set_link_info(&mut self, new: &PortInfo) -> Result<(), u16> {
        let old = self.info;
        let (state, physical) = (new.link.state(), new.link.physical_state());
        let state_allowed = match state {
            PortState::NoChange | PortState::Down => true,
            PortState::Armed => self.state() == PortState::Init,
            PortState::Active => self.state() == PortState::Armed,
            _ => false,
        };
        let valid = state_allowed
            && physical.0 <= PhysicalState::Disabled.0
            && new.link.down_default().0 <= PhysicalState::Polling.0
            && (1..=old.operation.mtu_cap()).contains(&new.lanes.neighbor_mtu())
            && new.operation.operational_vls() <= old.lanes.vl_cap();
        if !valid {
            return Err(status::INVALID_VALUE);
        }
        let width = enabled(new.width_enabled, 0xff, old.width_enabled, old.width_supported)?;
        let speeds = (old.link.speed_enabled(), old.link.speed_supported());
        let speed = enabled(new.link.speed_enabled(), 0xf, speeds.0, speeds.1)?;

        let info = &mut self.info;
        info.width_enabled = width;
        info.link.set_speed_enabled(speed);
        info.lanes.set_neighbor_mtu(new.lanes.neighbor_mtu());
        info.lanes.set_high_limit(new.lanes.high_limit());
        info.thresholds.set_overrun_errors(new.thresholds.overrun_errors());
        info.thresholds.set_physical_errors(new.thresholds.physical_errors());
        if new.operation.operational_vls() != 0 {
            info.operation.set_operational_vls(new.operation.operational_vls());
        }
        if new.link.down_default() != PhysicalState::NoChange {
            info.link.set_down_default(new.link.down_default());
        }

        if state == PortState::Down || physical != PhysicalState::NoChange {
            let disabled = !self.open || physical == PhysicalState::Disabled;
            self.go_down(if disabled { PhysicalState::Disabled } else { PhysicalState::Polling });
            self.retrain = true;
        } else if state != PortState::NoChange {
            info.link.set_state(state);
        }
        Ok(())
    }
}

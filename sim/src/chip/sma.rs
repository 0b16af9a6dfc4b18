//! Firmware's subnet management agent, behind MAD_IFC.
//!
//! It does no directed-route work: hop fields, paths and the direction bit come back as they went.

use mthca_abi::wire::header::FIRST_MULTICAST_LID;
use mthca_abi::wire::mad::{
    Attribute, BASE_VERSION, Class, Method, NODE_CHANNEL_ADAPTER, NodeInfo, NodeOrigin,
    PhysicalState, PortInfo, PortState, SMP_CLASS_VERSION, Smp, status,
};
use zerocopy::{IntoBytes, transmute};

use super::Chip;
use super::limits::PKEYS;
use super::port::Port;

const VENDOR_ID: u32 = 0x02c9;
const DATA_SIZE: usize = 64;

/// An attribute's bytes, or a MAD status.
type Answer = Result<[u8; DATA_SIZE], u16>;

impl Chip {
    /// Answers a MAD that arrived at the port of that index, or declines it.
    pub(super) fn answer_mad(&mut self, arrival: usize, mad: Smp, check_key: bool) -> Option<Smp> {
        let header = mad.header;
        if header.method == Method::TrapRepress {
            return Some(mad);
        }
        if !matches!(header.method, Method::Get | Method::Set) {
            return None;
        }

        let mut reply = mad;
        reply.header.method = Method::GetResponse;
        let answer = match header.class {
            Class::Performance => {
                return Some(transmute!(self.answer_performance(transmute!(mad))));
            }
            Class::Vendor9 | Class::Vendor10 => Err(status::UNSUPPORTED_ATTRIBUTE),
            class if !class.is_subnet_management() => return None,
            _ if (header.base_version, header.class_version)
                != (BASE_VERSION, SMP_CLASS_VERSION) =>
            {
                Err(status::BAD_VERSION)
            }
            _ => {
                let info = &mut self.core.ports[arrival].info;
                let trusted = !check_key || info.m_key == 0 || info.m_key == mad.m_key;
                if !trusted && (header.method == Method::Set || info.link.m_key_protection() > 1) {
                    info.m_key_violations = info.m_key_violations.get().saturating_add(1).into();
                    return None;
                }
                self.attribute(arrival, &mad, trusted)
            }
        };
        match answer {
            Ok(data) => reply.data = data,
            Err(code) => reply.header.status |= code,
        }
        Some(reply)
    }

    fn attribute(&mut self, arrival: usize, smp: &Smp, trusted: bool) -> Answer {
        let new = (smp.header.method == Method::Set).then_some(&smp.data);
        let modifier = smp.header.modifier.get() as usize;
        let port = &mut self.core.ports[arrival];
        match smp.header.attribute() {
            Attribute::NodeDescription if new.is_none() => {
                Ok(padded(self.spec().figures().description.as_bytes()))
            }
            Attribute::NodeInfo if new.is_none() => Ok(transmute!(self.node_info(arrival))),
            Attribute::PortInfo => {
                let local_port = port.number;
                let index = modifier.checked_sub(1).unwrap_or(arrival);
                let port = self.core.ports.get_mut(index).ok_or(status::INVALID_VALUE)?;
                if let Some(new) = new {
                    port.set_info(&transmute!(*new))?;
                }
                let mut info = PortInfo { local_port, ..port.info };
                if !trusted && info.link.m_key_protection() == 1 {
                    info.m_key.set(0);
                }
                Ok(transmute!(info))
            }
            Attribute::GuidInfo => {
                // The port's own GUID is read-only.
                let own = port.guids[0];
                let stored = block(port.guids.as_mut_bytes(), modifier, new);
                port.guids[0] = own;
                stored.and_then(|_| block(port.guids.as_mut_bytes(), modifier, None))
            }
            Attribute::PkeyTable => block(port.pkeys.as_mut_bytes(), modifier & 0xffff, new),
            Attribute::SlToVlTable => block(&mut port.lanes, 0, new),
            Attribute::VlArbitration => {
                block(port.arbitration.as_mut_bytes(), (modifier >> 16).wrapping_sub(1), new)
            }
            Attribute::LedInfo => block(&mut port.led, 0, new),
            _ => Err(status::UNSUPPORTED_ATTRIBUTE),
        }
    }

    fn node_info(&self, arrival: usize) -> NodeInfo {
        let (figures, port) = (self.spec().figures(), &self.core.ports[arrival]);
        NodeInfo {
            base_version: BASE_VERSION,
            class_version: SMP_CLASS_VERSION,
            node_type: NODE_CHANNEL_ADAPTER,
            ports: figures.ports,
            system_guid: (self.node_guid + 3).into(),
            node_guid: self.node_guid.into(),
            port_guid: port.guids[0],
            pkeys: (PKEYS as u16).into(),
            device_id: figures.device_id.into(),
            revision: u32::from(figures.revision).into(),
            origin: NodeOrigin::new().with_vendor_id(VENDOR_ID).with_local_port(port.number),
            ..NodeInfo::default()
        }
    }
}

fn padded(bytes: &[u8]) -> [u8; DATA_SIZE] {
    let mut data = [0; DATA_SIZE];
    data[..bytes.len()].copy_from_slice(bytes);
    data
}

/// Gets or sets one block of a table.
fn block(table: &mut [u8], number: usize, new: Option<&[u8; DATA_SIZE]>) -> Answer {
    let block = table.chunks_mut(DATA_SIZE).nth(number).ok_or(status::INVALID_VALUE)?;
    if let Some(new) = new {
        block.copy_from_slice(&new[..block.len()]);
    }
    Ok(padded(block))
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

impl Port {
    /// Applies a Set of PortInfo wholly or not at all.
    fn set_info(&mut self, new: &PortInfo) -> Result<(), u16> {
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
            && new.lid.get().max(new.sm_lid.get()) < FIRST_MULTICAST_LID
            && (1..=old.operation.mtu_cap()).contains(&new.lanes.neighbor_mtu())
            && new.operation.operational_vls() <= old.lanes.vl_cap();
        if !valid {
            return Err(status::INVALID_VALUE);
        }
        let width = enabled(new.width_enabled, 0xff, old.width_enabled, old.width_supported)?;
        let speeds = (old.link.speed_enabled(), old.link.speed_supported());
        let speed = enabled(new.link.speed_enabled(), 0xf, speeds.0, speeds.1)?;

        let info = &mut self.info;
        *info = PortInfo {
            m_key: new.m_key,
            gid_prefix: new.gid_prefix,
            lid: new.lid,
            sm_lid: new.sm_lid,
            m_key_lease: new.m_key_lease,
            width_enabled: width,
            m_key_violations: new.m_key_violations,
            pkey_violations: new.pkey_violations,
            // Like real firmware, this goes on reporting the client-reregister bit.
            subnet: new.subnet.with_guid_cap(old.subnet.guid_cap()),
            ..old
        };
        info.link.set_speed_enabled(speed);
        info.link.set_lmc(new.link.lmc());
        info.link.set_m_key_protection(new.link.m_key_protection());
        info.lanes.set_neighbor_mtu(new.lanes.neighbor_mtu());
        info.lanes.set_sm_service_level(new.lanes.sm_service_level());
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
            let physical = if disabled { PhysicalState::Disabled } else { PhysicalState::Polling };
            info.link.set_state(PortState::Down);
            info.link.set_physical_state(physical);
            self.retrain = true;
        } else if state != PortState::NoChange {
            info.link.set_state(state);
        }
        Ok(())
    }
}

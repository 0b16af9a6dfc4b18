//! The attributes that a subnet manager gets and sets.

use mthca_abi::wire::mad::{
    Attribute, BASE_VERSION, Method, NODE_SWITCH, NodeInfo, NodeOrigin, PortInfo,
    SMP_CLASS_VERSION, Smp, status,
};
use zerocopy::{IntoBytes, transmute};

use super::{OWN_PKEYS, PORTS, Switch};
use crate::management::{Answer, ManagedPort, VENDOR_ID, block, padded};

const DEVICE_ID: u16 = 47396;
const REVISION: u32 = 0xa1;
const DESCRIPTION: &str = "MT47396 InfiniScale III (simulated)";

impl Switch {
    /// Answers a Get or a Set that came in by `entry`.
    pub(super) fn attribute(&mut self, entry: u8, smp: &Smp, trusted: bool) -> Answer {
        let new = (smp.header.method == Method::Set).then_some(&smp.data);
        let modifier = smp.header.modifier.get() as usize;
        let (high, low) = (modifier >> 16, modifier & 0xffff);
        match smp.header.attribute() {
            Attribute::NodeDescription if new.is_none() => Ok(padded(DESCRIPTION.as_bytes())),
            Attribute::NodeInfo if new.is_none() => Ok(transmute!(self.node_info(entry))),
            Attribute::GuidInfo => block(&mut self.guid.to_be_bytes(), modifier, None),
            Attribute::SwitchInfo => {
                new.map_or(Ok(()), |new| self.tables.set_info(&transmute!(*new)))?;
                Ok(transmute!(self.tables.info))
            }
            Attribute::PortInfo => {
                let port = self.port(modifier)?;
                match new {
                    Some(new) if modifier == 0 => port.set_addresses(&transmute!(*new))?,
                    Some(new) => set_external_port(port, &transmute!(*new))?,
                    None => {}
                }
                port.show_info(entry, trusted)
            }
            Attribute::PkeyTable => block(self.port(high)?.pkeys.as_mut_bytes(), low, new),
            Attribute::VlArbitration => {
                block(&mut self.port(low)?.arbitration, high.wrapping_sub(1), new)
            }
            Attribute::SlToVlTable => {
                let from_entry = self.tables.lanes.get_mut(modifier >> 8);
                let lanes = from_entry.and_then(|exits| exits.get_mut(modifier & 0xff));
                block(lanes.ok_or(status::INVALID_VALUE)?, 0, new)
            }
            Attribute::LinearForwardingTable => block(&mut self.tables.linear, modifier, new),
            Attribute::MulticastForwardingTable => {
                self.tables.multicast_block(transmute!(smp.header.modifier), new)
            }
            _ => Err(status::UNSUPPORTED_ATTRIBUTE),
        }
    }

    fn port(&mut self, number: usize) -> Result<&mut ManagedPort, u16> {
        self.ports.get_mut(number).ok_or(status::INVALID_VALUE)
    }

    fn node_info(&self, entry: u8) -> NodeInfo {
        NodeInfo {
            base_version: BASE_VERSION,
            class_version: SMP_CLASS_VERSION,
            node_type: NODE_SWITCH,
            ports: PORTS,
            system_guid: (self.guid + 3).into(),
            node_guid: self.guid.into(),
            port_guid: self.guid.into(),
            pkeys: u16::from(OWN_PKEYS).into(),
            device_id: DEVICE_ID.into(),
            revision: REVISION.into(),
            origin: NodeOrigin::new().with_vendor_id(VENDOR_ID).with_local_port(entry),
            ..NodeInfo::default()
        }
    }
}

fn set_external_port(port: &mut ManagedPort, new: &PortInfo) -> Result<(), u16> {
    port.set_link_info(new)?;
    let (operation, new) = (&mut port.info.operation, new.operation);
    operation.set_enforce_partitions_inbound(new.enforce_partitions_inbound());
    operation.set_enforce_partitions_outbound(new.enforce_partitions_outbound());
    operation.set_head_of_queue_life(new.head_of_queue_life());
    operation.set_vl_stall_count(new.vl_stall_count());
    Ok(())
}

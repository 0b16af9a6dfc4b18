//! Firmware's management agents, behind MAD_IFC.
//!
//! They do no directed-route work: hop fields, paths and the direction bit come back as they went.

use mthca_abi::wire::mad::{
    Attribute, BASE_VERSION, Class, Method, NODE_CHANNEL_ADAPTER, NodeInfo, NodeOrigin,
    SMP_CLASS_VERSION, Smp, status,
};
use zerocopy::{IntoBytes, transmute};

use super::Chip;
use super::limits::PKEYS;
use crate::management::{Answer, VENDOR_ID, block, padded, performance, respond, smp_headers};
use crate::packet::{Outbox, Packet, Route};

impl Chip {
    /// Answers a MAD that arrived at the port of that index, or declines it. Its M_Key is checked
    /// if it has a `sender`, which is a LID.
    pub(super) fn answer_mad(
        &mut self,
        arrival: usize,
        mad: Smp,
        sender: Option<u16>,
    ) -> Option<Smp> {
        let ports = &mut self.core.ports;
        match (mad.header.method, mad.header.class) {
            (Method::Get | Method::Set | Method::TrapRepress, class)
                if class.is_subnet_management() =>
            {
                let port = &mut ports[arrival];
                let trusted = sender.map_or(Some(true), |lid| port.check_m_key(&mad, lid))?;
                if mad.header.method == Method::TrapRepress {
                    port.repress(&mad);
                    return Some(mad);
                }
                Some(respond(&mad, || self.attribute(arrival, &mad, trusted)))
            }
            (Method::Get | Method::Set, Class::Performance) => {
                let numbered = ports.iter_mut().map(|port| (port.number, &mut **port));
                Some(transmute!(performance::respond(transmute!(mad), numbered)))
            }
            (Method::Get | Method::Set, Class::Vendor9 | Class::Vendor10) => {
                let mut response = mad;
                response.header.method = Method::GetResponse;
                response.header.status |= status::UNSUPPORTED_ATTRIBUTE;
                Some(response)
            }
            _ => None,
        }
    }

    /// Firmware cannot send. It gives its traps to QP0 from LID 0, for software to pass on.
    pub(super) fn hand_over_traps(&mut self, out: &mut Outbox) {
        for port in &mut self.core.ports {
            if let Some(trap) = port.take_due_trap(self.core.now) {
                let headers = smp_headers(0, port.info.lid.get(), 0);
                let route = Route { port: port.number, loopback: true };
                out.push(route, &Packet { headers, payload: trap.as_bytes() });
            }
        }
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
                port.show_info(local_port, trusted)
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
                block(&mut port.arbitration, (modifier >> 16).wrapping_sub(1), new)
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

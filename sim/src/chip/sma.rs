//! Firmware's management agents (SMA and PMA), behind the MAD_IFC command.
//!
//! They answer the MADs that `mthca_process_mad` in Linux's `mthca_mad.c` passes to firmware. They
//! do no directed-route work: hop fields, paths and the direction bit come back as they went
//! (illumos's `tavor_agent_mad_resp_handling`).

use mthca_abi::wire::mad::{
    BASE_VERSION, Method, MgmtClass, NODE_CHANNEL_ADAPTER, NodeInfo, NodeOrigin, SMP_CLASS_VERSION,
    Smp, SmpAttr, status,
};
use mthca_abi::wire::performance::COUNTERS;
use zerocopy::{IntoBytes, transmute};

use super::Chip;
use super::limits::PKEYS;
use crate::Reading;
use crate::management::{
    AttributeResult, MKeyCheck, VENDOR_ID, padded, pma, smp_headers, smp_response, table_block,
};
use crate::packet::{Outbox, Packet, PortRoute};

impl Chip {
    /// MAD_IFC: answers a MAD that arrived at the port with index `arrival`, or declines it with
    /// `None`. `sender` is the MAD's SLID, or `None` to skip the M_Key check.
    pub(super) fn mad_ifc(&mut self, arrival: usize, mad: Smp, sender: Option<u16>) -> Option<Smp> {
        let behaviour = pma::Behaviour {
            selects_all_ports: self.core.takes(Reading::AllPortSelect),
            refuses_clears: self.core.faults.refuses_counter_clears,
        };
        let ports = &mut self.core.ports;
        match (mad.header.method, mad.header.mgmt_class) {
            (Method::Get | Method::Set | Method::TrapRepress, class)
                if class.is_subnet_management() =>
            {
                let port = &mut ports[arrival];
                let m_key = sender.map_or(MKeyCheck::Passed, |lid| port.enforce_m_key(&mad, lid));
                if m_key == MKeyCheck::Violation {
                    return None;
                }
                if mad.header.method == Method::TrapRepress {
                    port.repress(&mad);
                    return Some(mad);
                }
                Some(smp_response(&mad, || self.attribute(arrival, &mad, m_key)))
            }
            (Method::Get | Method::Set, MgmtClass::PerfMgmt) => {
                let numbered = ports.iter_mut().map(|port| (port.number, &mut **port));
                Some(transmute!(pma::respond(transmute!(mad), behaviour, numbered)))
            }
            (Method::Get | Method::Set, MgmtClass::Vendor9 | MgmtClass::Vendor10) => {
                let mut response = mad;
                response.header.method = Method::GetResp;
                response.header.status |= status::UNSUPPORTED_ATTRIBUTE;
                Some(response)
            }
            _ => None,
        }
    }

    /// Advances the counters of the port with the number `port`, and returns whether it exists.
    pub(crate) fn add_to_counters(&mut self, port: u8, amounts: [u64; COUNTERS]) -> bool {
        let port = self.core.ports.iter_mut().find(|it| it.number == port);
        port.map(|port| pma::add(&mut port.counters, amounts)).is_some()
    }

    /// Delivers each trap that is due. It goes to QP0 with an SLID of 0, for software to forward,
    /// as firmware cannot send packets itself (Linux's `forward_trap`).
    pub(super) fn hand_over_traps(&mut self, out: &mut Outbox) {
        let repeats = !self.core.takes(Reading::UnrepeatedTraps);
        for port in &mut self.core.ports {
            if let Some(trap) = port.take_due_trap(self.core.now) {
                if !repeats {
                    port.repress(&trap);
                }
                let headers = smp_headers(0, port.info.lid.get(), 0);
                let route = PortRoute { port: port.number, loopback: true };
                out.push(route, &Packet { headers, payload: trap.as_bytes() });
            }
        }
    }

    fn attribute(&mut self, arrival: usize, smp: &Smp, m_key: MKeyCheck) -> AttributeResult {
        let new = (smp.header.method == Method::Set).then_some(&smp.data);
        let modifier = smp.header.attr_mod.get() as usize;
        let port = &mut self.core.ports[arrival];
        match smp.header.attribute() {
            SmpAttr::NodeDescription if new.is_none() => {
                Ok(padded(self.spec().model_info().description.as_bytes()))
            }
            SmpAttr::NodeInfo if new.is_none() => Ok(transmute!(self.node_info(arrival))),
            SmpAttr::PortInfo => {
                let local_port = port.number;
                let index = modifier.checked_sub(1).unwrap_or(arrival);
                let port = self.core.ports.get_mut(index).ok_or(status::INVALID_VALUE)?;
                if let Some(new) = new {
                    port.set_port_info(&transmute!(*new))?;
                }
                port.get_port_info(local_port, m_key)
            }
            SmpAttr::GuidInfo => {
                // The first entry of GUIDInfo, the port's own GUID, is read-only.
                let own = port.guids[0];
                let stored = table_block(port.guids.as_mut_bytes(), modifier, new);
                port.guids[0] = own;
                stored.and_then(|_| table_block(port.guids.as_mut_bytes(), modifier, None))
            }
            SmpAttr::PkeyTable => table_block(port.pkeys.as_mut_bytes(), modifier & 0xffff, new),
            SmpAttr::SlToVlTable => table_block(&mut port.sl_to_vl, 0, new),
            SmpAttr::VlArbitration => {
                table_block(&mut port.vl_arbitration, (modifier >> 16).wrapping_sub(1), new)
            }
            SmpAttr::LedInfo => table_block(&mut port.led, 0, new),
            _ => Err(status::UNSUPPORTED_ATTRIBUTE),
        }
    }

    fn node_info(&self, arrival: usize) -> NodeInfo {
        let (figures, port) = (self.spec().model_info(), &self.core.ports[arrival]);
        NodeInfo {
            base_version: BASE_VERSION,
            class_version: SMP_CLASS_VERSION,
            node_type: NODE_CHANNEL_ADAPTER,
            num_ports: figures.ports,
            sys_image_guid: (self.node_guid + 3).into(),
            node_guid: self.node_guid.into(),
            port_guid: port.guids[0],
            partition_cap: (PKEYS as u16).into(),
            device_id: figures.device_id.into(),
            revision: u32::from(figures.revision).into(),
            origin: NodeOrigin::new().with_vendor_id(VENDOR_ID).with_local_port_num(port.number),
            ..NodeInfo::default()
        }
    }
}

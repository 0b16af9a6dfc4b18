//! The ports: their links, the special QPs, and firmware's management agents, which MAD_IFC
//! reaches.
//!
//! Linux's counterparts are `mthca_process_mad` and `smp_snoop` in `mthca_mad.c`.

use mthca_abi::card::command::{MadIfcIn, Status};
use mthca_abi::card::init::{self, InitIbFlags};
use mthca_abi::wire::mad::{
    MadHeader, Method, MgmtClass, NodeInfo, PortCapMask, Smp, SmpAttr, SmpPortInfo, status,
};
use mthca_firmware_cmds::Failure;
use mthca_firmware_cmds::commands::{
    CloseIb, ConfSpecialQp, InitIb, MadIfc, MadIfcExtended, SetIb, SpecialQpType,
};
use zerocopy::transmute;

use super::{Event, Hca};
use crate::error::{Error, Result};

impl Hca {
    /// Takes QP0 and QP1 over from firmware with CONF_SPECIAL_QP. From then on software must answer
    /// every MAD.
    pub fn claim_special_qps(&self) -> Result<()> {
        let first = self.profile.first_special_qp();
        self.firmware.run(&ConfSpecialQp { qp_type: SpecialQpType::Smi, base_qpn: first })?;
        self.firmware.run(&ConfSpecialQp { qp_type: SpecialQpType::Gsi, base_qpn: first + 2 })
    }

    /// Gives QP0 and QP1 back to firmware.
    pub fn release_special_qps(&self) {
        for which in [SpecialQpType::Smi, SpecialQpType::Gsi] {
            self.firmware.reclaim(&ConfSpecialQp { qp_type: which, base_qpn: 0 });
        }
    }

    /// Brings the port's link up with INIT_IB, allowing all the VLs, widths and MTUs that the card
    /// has.
    pub fn init_ib(&self, port: u8) -> Result<()> {
        let caps = self.limits.port_abilities;
        let settings = init::InitIbIn {
            flags: InitIbFlags::new()
                .with_vl_cap(caps.max_vl())
                .with_port_width_cap(caps.max_port_width())
                .with_mtu_cap(caps.max_mtu()),
            max_gid: self.limits.gids.into(),
            max_pkey: self.limits.pkeys.into(),
            ..Default::default()
        };
        self.firmware.run(&InitIb { port, settings: &settings })
    }

    /// Takes the port's link down with CLOSE_IB. If firmware refuses, the card is stopped.
    pub fn close_ib(&self, port: u8) {
        self.firmware.reclaim(&CloseIb { port });
    }

    /// Adds `capability` to the CapabilityMask of the port's PortInfo, with SET_IB.
    pub fn add_port_capability(&self, port: u8, capability: PortCapMask) -> Result<()> {
        let mask = self.port_info(port)?.capability_mask.get() | capability.bits();
        let settings = init::SetIbIn { capability_mask: mask.into(), ..Default::default() };
        self.firmware.run(&SetIb { port, settings: &settings })
    }

    pub fn port_info(&self, port: u8) -> Result<SmpPortInfo> {
        self.get_smp_attribute(port, SmpAttr::PortInfo, port.into()).map(|data| transmute!(data))
    }

    pub fn node_info(&self, port: u8) -> Result<NodeInfo> {
        self.get_smp_attribute(port, SmpAttr::NodeInfo, 0).map(|data| transmute!(data))
    }

    /// Gets a subnet management attribute from the port's own agent (SMA) in firmware.
    pub fn get_smp_attribute(
        &self,
        port: u8,
        attribute: SmpAttr,
        modifier: u32,
    ) -> Result<[u8; 64]> {
        self.mad_ifc(port, Smp::request(MgmtClass::SubnLidRouted, Method::Get, attribute, modifier))
    }

    /// Passes an SMP of our own to firmware's SMA with MAD_IFC, and returns the data of the reply.
    /// The M_Key is not checked.
    pub fn mad_ifc(&self, port: u8, request: Smp) -> Result<[u8; 64]> {
        let run = || self.firmware.run(&MadIfc { port, mad: &transmute!(request) });
        let reply = self.run_and_snoop(port, &request, run)?;
        check_status(&reply.header).map(|()| reply.data)
    }

    /// Passes a MAD from the fabric to firmware with MAD_IFC, and returns the reply. Firmware
    /// checks the M_Key. Returns `None` if firmware discards the MAD, as it does for a wrong M_Key.
    pub fn process_mad(&self, port: u8, input: &MadIfcIn) -> Result<Option<Smp>> {
        let run = || self.firmware.run(&MadIfcExtended { port, input });
        match self.run_and_snoop(port, &transmute!(input.mad), run) {
            Err(Error::Command(e)) if e.failure == Failure::Status(Status::BadPacket.0) => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// Calls `run`, which passes `request` to firmware. Firmware raises no event when a subnet
    /// manager sets PortInfo or the P_Key table. So for such a Set this compares the attribute
    /// before and after, and publishes an event for each change.
    fn run_and_snoop(
        &self,
        port: u8,
        request: &Smp,
        run: impl Fn() -> Result<[u8; 256]>,
    ) -> Result<Smp> {
        let (attribute, modifier) = (request.header.attribute(), request.header.attr_mod.get());
        let is_snooped = request.header.mgmt_class.is_subnet_management()
            && [SmpAttr::PortInfo, SmpAttr::PkeyTable].contains(&attribute);
        if request.header.method != Method::Set || !is_snooped {
            return run().map(|reply| transmute!(reply));
        }
        // A subnet manager may set one port's PortInfo through the other port. The attribute
        // modifier names the port that is meant.
        let target = match attribute {
            SmpAttr::PortInfo if (1..=self.limits.ports.into()).contains(&modifier) => {
                modifier as u8
            }
            _ => port,
        };
        let before = match self.get_smp_attribute(port, attribute, modifier) {
            // Firmware has refused the Get, so it will refuse the Set too.
            Err(Error::Management { .. }) => None,
            // Without the old value the Set's event would be lost. So the Set is not run, and the
            // subnet manager must send it again.
            before => Some(before?),
        };
        let reply: Smp = transmute!(run()?);
        if let (Some(before), status::OK) = (before, reply.header.status_code()) {
            let events = events_of_set(target, request, before, reply.data);
            events.into_iter().for_each(|event| self.subscribers.publish(event));
        }
        Ok(reply)
    }
}

/// Refuses a reply whose status is not OK, as its data is not valid. Linux's own queries do not
/// check the status, but checking is safe: firmware gives a subnet manager the same replies, and
/// OpenSM drops those with a bad status (`osm_ni_rcv_process`, `osm_pkey_rcv_process`).
pub(super) fn check_status(reply: &MadHeader) -> Result<()> {
    match reply.status_code() {
        status::OK => Ok(()),
        status => Err(Error::Management { attribute: reply.attr_id.get(), status }),
    }
}

/// The events of a successful Set of PortInfo or of a block of P_Keys.
fn events_of_set(port: u8, set: &Smp, before: [u8; 64], after: [u8; 64]) -> Vec<Event> {
    if set.header.attribute() == SmpAttr::PkeyTable {
        return (before != after).then_some(Event::PkeysChanged { port }).into_iter().collect();
    }
    let [asked, before, after]: [SmpPortInfo; 3] = transmute!([set.data, before, after]);
    let sm_address = |info: SmpPortInfo| (info.sm_lid, info.vls.master_sm_sl());
    let all = [
        (before.lid != after.lid, Event::LidChanged { port }),
        (sm_address(before) != sm_address(after), Event::SubnetManagerChanged { port }),
        (asked.subnet.client_reregister(), Event::ClientReregister { port }),
    ];
    all.into_iter().filter_map(|(happened, event)| happened.then_some(event)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_set_that_changes_something_is_an_event() {
        let set = |attribute| Smp::request(MgmtClass::SubnLidRouted, Method::Set, attribute, 0);
        let (zero, mut other) = ([0; 64], [0; 64]);
        other[0x11] = 5;
        assert_eq!(events_of_set(2, &set(SmpAttr::PkeyTable), zero, zero), []);
        assert_eq!(
            events_of_set(2, &set(SmpAttr::PkeyTable), zero, other),
            [Event::PkeysChanged { port: 2 }]
        );

        let mut port_info = set(SmpAttr::PortInfo);
        assert_eq!(events_of_set(1, &port_info, zero, zero), []);
        assert_eq!(events_of_set(1, &port_info, zero, other), [Event::LidChanged { port: 1 }]);
        port_info.data[0x33] = 0x80;
        assert_eq!(events_of_set(1, &port_info, zero, zero), [Event::ClientReregister { port: 1 }]);
    }
}

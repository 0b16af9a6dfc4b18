//! The ports, as firmware shows them.

use mthca_abi::card::command::{MadInput, Status};
use mthca_abi::card::init::{self, InitPortFlags};
use mthca_abi::wire::mad::{
    Attribute, BASE_VERSION, Class, MadHeader, Method, NodeInfo, PortCapabilities, PortInfo, Smp,
    status,
};
use mthca_abi::wire::performance::{self, PerformanceMad, PortCounters};
use mthca_firmware_cmds::Failure;
use mthca_firmware_cmds::commands::{
    ClaimSpecialQp, InitPort, LocalMad, ReceivedMad, SetPort, SpecialQp,
};
use zerocopy::transmute;

use super::{Event, Hca};
use crate::error::{Error, Result};

impl Hca {
    /// From now on software must answer every management packet.
    pub fn claim_special_qps(&self) -> Result<()> {
        let first = self.profile.first_special_qp();
        self.firmware.run(&ClaimSpecialQp { which: SpecialQp::Subnet, first_number: first })?;
        self.firmware.run(&ClaimSpecialQp { which: SpecialQp::General, first_number: first + 2 })
    }

    pub fn release_special_qps(&self) {
        for which in [SpecialQp::Subnet, SpecialQp::General] {
            self.firmware.reclaim(&ClaimSpecialQp { which, first_number: 0 });
        }
    }

    pub fn start_link(&self, port: u8) -> Result<()> {
        let able = self.limits.port_abilities;
        let settings = init::InitPort {
            flags: InitPortFlags::new()
                .with_vl_cap(able.vl_cap())
                .with_width_cap(able.width_cap())
                .with_mtu_cap(able.mtu_cap()),
            gids: self.limits.gids.into(),
            pkeys: self.limits.pkeys.into(),
            ..Default::default()
        };
        self.firmware.run(&InitPort { port, settings: &settings })
    }

    pub fn advertise(&self, port: u8, capability: PortCapabilities) -> Result<()> {
        let mask = self.port_info(port)?.capability_mask.get() | capability.bits();
        let settings = init::SetPort { capability_mask: mask.into(), ..Default::default() };
        self.firmware.run(&SetPort { port, settings: &settings })
    }

    pub fn port_info(&self, port: u8) -> Result<PortInfo> {
        self.attribute(port, Attribute::PortInfo, port.into()).map(|data| transmute!(data))
    }

    pub fn node_info(&self, port: u8) -> Result<NodeInfo> {
        self.attribute(port, Attribute::NodeInfo, 0).map(|data| transmute!(data))
    }

    pub fn attribute(&self, port: u8, attribute: Attribute, modifier: u32) -> Result<[u8; 64]> {
        self.ask(port, Smp::request(Class::LidRouted, Method::Get, attribute, modifier))
    }

    /// Has the port's own agent answer `request`.
    pub fn ask(&self, port: u8, request: Smp) -> Result<[u8; 64]> {
        let run = || self.firmware.run(&LocalMad { port, mad: &transmute!(request) });
        let reply = self.watching(port, &request, run)?;
        check(&reply.header).map(|()| reply.data)
    }

    /// Has it answer a request from the fabric, whose key it checks. `None` if it discards the
    /// request, as it does for a wrong M_Key.
    pub fn answer(&self, port: u8, input: &MadInput) -> Result<Option<Smp>> {
        let run = || self.firmware.run(&ReceivedMad { port, input });
        match self.watching(port, &transmute!(input.mad), run) {
            Err(Error::Command(e)) if e.failure == Failure::Status(Status::BadPacket.0) => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// Firmware raises no event for what a manager sets, so they come from comparing.
    fn watching(
        &self,
        port: u8,
        request: &Smp,
        run: impl Fn() -> Result<[u8; 256]>,
    ) -> Result<Smp> {
        let (attribute, modifier) = (request.header.attribute(), request.header.modifier.get());
        let watched = request.header.class.is_subnet_management()
            && [Attribute::PortInfo, Attribute::PkeyTable].contains(&attribute);
        if request.header.method != Method::Set || !watched {
            return run().map(|reply| transmute!(reply));
        }
        // A manager may set one port through the other.
        let target = match attribute {
            Attribute::PortInfo if (1..=self.limits.ports.into()).contains(&modifier) => {
                modifier as u8
            }
            _ => port,
        };
        let before = match self.attribute(port, attribute, modifier) {
            // The Set will be refused likewise.
            Err(Error::Management { .. }) => None,
            // Its event would be lost, so the manager must ask again.
            before => Some(before?),
        };
        let reply: Smp = transmute!(run()?);
        if let (Some(before), status::OK) = (before, reply.header.status_code()) {
            let changes = changes(target, request, before, reply.data);
            changes.into_iter().for_each(|event| self.subscribers.publish(event));
        }
        Ok(reply)
    }

    pub fn port_counters(&self, port: u8) -> Result<PortCounters> {
        let header = MadHeader {
            base_version: BASE_VERSION,
            class: Class::Performance,
            class_version: performance::CLASS_VERSION,
            method: Method::Get,
            attribute_id: performance::PORT_COUNTERS.into(),
            ..MadHeader::default()
        };
        let counters = PortCounters { port, ..PortCounters::default() };
        let request = PerformanceMad { header, data: transmute!(counters), ..Default::default() };
        let reply: PerformanceMad =
            transmute!(self.firmware.run(&LocalMad { port, mad: &transmute!(request) })?);
        check(&reply.header).map(|()| transmute!(reply.data))
    }
}

fn check(reply: &MadHeader) -> Result<()> {
    match reply.status_code() {
        status::OK => Ok(()),
        status => Err(Error::Management { attribute: reply.attribute_id.get(), status }),
    }
}

/// The events of a successful Set of PortInfo or of a block of P_Keys.
fn changes(port: u8, set: &Smp, before: [u8; 64], after: [u8; 64]) -> Vec<Event> {
    if set.header.attribute() == Attribute::PkeyTable {
        return (before != after).then_some(Event::PkeysChanged { port }).into_iter().collect();
    }
    let [asked, before, after]: [PortInfo; 3] = transmute!([set.data, before, after]);
    let manager = |info: PortInfo| (info.sm_lid, info.lanes.sm_service_level());
    let all = [
        (before.lid != after.lid, Event::LidChanged { port }),
        (manager(before) != manager(after), Event::SubnetManagerChanged { port }),
        (asked.subnet.client_reregister(), Event::ClientReregister { port }),
    ];
    all.into_iter().filter_map(|(happened, event)| happened.then_some(event)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_set_that_changes_something_is_an_event() {
        let set = |attribute| Smp::request(Class::LidRouted, Method::Set, attribute, 0);
        let (zero, mut other) = ([0; 64], [0; 64]);
        other[0x11] = 5;
        assert_eq!(changes(2, &set(Attribute::PkeyTable), zero, zero), []);
        assert_eq!(
            changes(2, &set(Attribute::PkeyTable), zero, other),
            [Event::PkeysChanged { port: 2 }]
        );

        let mut port_info = set(Attribute::PortInfo);
        assert_eq!(changes(1, &port_info, zero, zero), []);
        assert_eq!(changes(1, &port_info, zero, other), [Event::LidChanged { port: 1 }]);
        port_info.data[0x33] = 0x80;
        assert_eq!(changes(1, &port_info, zero, zero), [Event::ClientReregister { port: 1 }]);
    }
}

//! The ports, as firmware shows them.

use mthca_abi::card::init::{self, InitPortFlags};
use mthca_abi::wire::mad::{
    Attribute, Class, Method, NodeInfo, PortCapabilities, PortInfo, Smp, status,
};
use mthca_firmware_cmds::commands::{ClaimSpecialQp, InitPort, LocalMad, SetPort, SpecialQp};
use zerocopy::transmute;

use super::Hca;
use crate::error::{Error, Result};

impl Hca {
    /// From now on software must answer every subnet management packet. QP1 goes with QP0, as no
    /// driver is known to have left it with firmware.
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
        let reply = self.firmware.run(&LocalMad { port, mad: &transmute!(request) })?;
        let reply: Smp = transmute!(reply);
        match reply.header.status_code() {
            status::OK => Ok(reply.data),
            status => Err(Error::Management { attribute: request.header.attribute().0, status }),
        }
    }
}

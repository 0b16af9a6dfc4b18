//! QP0, and the link that is up for as long as it lives.

use mthca_abi::card::cq::Source;
use mthca_abi::wire::header::DEFAULT_PKEY;
use mthca_abi::wire::mad::Smp;
use mthca_firmware_cmds::commands::{ClosePort, SpecialQp};
use zerocopy::transmute;

use super::management::{MadAddress, ManagementQp};
use crate::error::Result;
use crate::verbs::{Port, ProtectionDomain};

pub struct SubnetQp {
    qp: ManagementQp,
    // Goes down once the queue pair is reset.
    _link: Link,
}

struct Link(Port);

pub struct Arrival {
    pub smp: Smp,
    pub source: Source,
}

impl SubnetQp {
    pub fn start(domain: &ProtectionDomain, port: &Port) -> Result<Self> {
        let qp = ManagementQp::new(domain, port, SpecialQp::Subnet)?;
        domain.hca().start_link(port.number())?;
        let started = Self { qp, _link: Link(port.clone()) };
        started.qp.start_sending().map(|()| started)
    }

    /// As [`ManagementQp::receive`], but passes each arrival to `handle`.
    pub fn receive(
        &mut self,
        mut handle: impl FnMut(&mut Self, Option<Arrival>) -> Result<()>,
    ) -> Result<bool> {
        let mut received = Vec::new();
        let more_waiting = self.qp.receive(&mut received)?;
        for mad in received {
            let arrival =
                mad.map(|(mad, from)| Arrival { smp: transmute!(mad), source: from.route });
            handle(self, arrival)?;
        }
        Ok(more_waiting)
    }

    /// Sends `smp` to the LID in `to`, by its service level and from its path bits. If the queue is
    /// full the packet is dropped, and whoever waits for it will ask again.
    pub fn send(&mut self, smp: &Smp, to: Source) -> Result<()> {
        let to = MadAddress { route: to, ..MadAddress::default() };
        // Nobody checks the P_Key of a packet for QP0.
        if !self.qp.send(&transmute!(*smp), &to, DEFAULT_PKEY)? {
            tracing::warn!("dropping a management packet, as QP0 is full");
        }
        Ok(())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.0.context.hca.firmware.reclaim(&ClosePort { port: self.0.number() });
    }
}

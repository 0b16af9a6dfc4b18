//! A switch, modelled on the InfiniScale III. It forwards at once, and only as it was programmed to.
//!
//! Port 0 is the switch's own agent. It is a base port 0, with addresses but no link.

mod agent;
mod attributes;
mod directed;
mod relay;
mod tables;
#[cfg(test)]
mod tests;

use std::time::Duration;

use mthca_abi::wire::header::DEFAULT_GID_PREFIX;
use mthca_abi::wire::mad::{NODE_SWITCH, PortCapabilities, PortState};
use mthca_abi::wire::notice::{LinkChange, Trap};
use zerocopy::transmute;

use self::tables::Tables;
use crate::management::ManagedPort;
use crate::packet::Outbox;

/// Without port 0.
pub(crate) const PORTS: u8 = 24;
const DATA_LANES: u8 = 8;
/// The lengths of the P_Key tables of port 0 and of the others.
const OWN_PKEYS: u8 = 8;
const ENFORCED_PKEYS: u8 = 32;
const CAPABILITIES: PortCapabilities = PortCapabilities::TRAPS
    .union(PortCapabilities::SL_MAPPING)
    .union(PortCapabilities::SYSTEM_GUID);

pub(crate) struct Switch {
    guid: u64,
    /// By number.
    ports: Vec<ManagedPort>,
    tables: Tables,
    /// What its agent has made, until its next turn.
    outbox: Outbox,
}

impl Switch {
    pub fn new(guid: u64) -> Self {
        let port = |number| {
            let pkeys = if number == 0 { OWN_PKEYS } else { ENFORCED_PKEYS };
            let mut port = ManagedPort::new(NODE_SWITCH, DATA_LANES, pkeys.into());
            port.start();
            port
        };
        let mut ports: Vec<_> = (0..=PORTS).map(port).collect();
        ports[0].set_link(true);
        let own = &mut ports[0].info;
        own.link.set_state(PortState::Active);
        own.lanes.set_neighbor_mtu(own.operation.mtu_cap());
        own.gid_prefix.set(DEFAULT_GID_PREFIX);
        own.capability_mask.set(CAPABILITIES.bits());
        own.subnet.set_guid_cap(1);
        Self { guid, ports, tables: Tables::new(), outbox: Outbox::default() }
    }

    fn lid(&self) -> u16 {
        self.ports[0].info.lid.get()
    }

    pub fn is_training(&self, number: u8) -> bool {
        self.ports[usize::from(number)].is_training()
    }

    pub fn set_link(&mut self, number: u8, up: bool) {
        let port = &mut self.ports[usize::from(number)];
        let before = port.state();
        port.set_link(up);
        if port.state() != before {
            self.tables.info.forwarding.set_port_state_change(true);
            let details = LinkChange { switch_lid: self.lid().into(), ..LinkChange::default() };
            self.ports[0].raise(Trap::LinkChange, transmute!(details));
        }
    }

    /// Whether its agent is waiting for a turn.
    pub fn is_busy(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// In the network's time.
    pub fn next_timer(&self) -> Option<Duration> {
        self.ports[0].next_trap()
    }

    /// Fills `out`, which is empty, with what its agent sends.
    pub fn take_turn(&mut self, now: Duration, out: &mut Outbox) {
        self.send_due_trap(now);
        std::mem::swap(&mut self.outbox, out);
    }
}

//! A switch, modelled on the InfiniScale III. It forwards at once, and only as a subnet manager has
//! programmed it to.
//!
//! Port 0 is the switch's management port. It is a base port 0, with addresses but no link.
//!
//! We have no manual of that chip. Its device ID is `IS3_DEVICE_ID` in rdma-core's
//! `infiniband-diags/vendstat.c`. The numbers of ports, VLs and P_Keys and the capability mask have
//! no source that we have opened.

mod agent;
mod attributes;
mod directed;
mod relay;
mod tables;
#[cfg(test)]
mod tests;

use std::time::Duration;

use mthca_abi::wire::header::DEFAULT_GID_PREFIX;
use mthca_abi::wire::mad::{NODE_SWITCH, PortCapMask, PortState};
use mthca_abi::wire::notice::{Trap128Details, TrapNumber};
use zerocopy::transmute;

use self::tables::SwitchTables;
use crate::management::ManagedPort;
use crate::packet::Outbox;

/// The number of external ports, which leaves out port 0.
pub(crate) const PORTS: u8 = 24;
const DATA_VLS: u8 = 8;
/// The length of port 0's P_Key table.
const PORT0_PKEYS: u8 = 8;
/// The length of an external port's P_Key table, which serves partition enforcement.
const EXTERNAL_PORT_PKEYS: u8 = 32;
const CAPABILITIES: PortCapMask =
    PortCapMask::TRAP_SUP.union(PortCapMask::SL_MAP_SUP).union(PortCapMask::SYS_IMAGE_GUID_SUP);

pub(crate) struct SimSwitch {
    guid: u64,
    /// Indexed by port number, with port 0 first.
    ports: Vec<ManagedPort>,
    tables: SwitchTables,
    /// The packets that port 0 has originated, which wait for the switch's next turn.
    outbox: Outbox,
    /// Whether the cards are in other processes, and come and go with them.
    pub joins_processes: bool,
}

impl SimSwitch {
    pub fn new(guid: u64) -> Self {
        let port = |number| {
            let pkeys = if number == 0 { PORT0_PKEYS } else { EXTERNAL_PORT_PKEYS };
            let mut port = ManagedPort::new(NODE_SWITCH, DATA_VLS, pkeys.into());
            port.start();
            port
        };
        let mut ports: Vec<_> = (0..=PORTS).map(port).collect();
        ports[0].set_link_up(true);
        let own = &mut ports[0].info;
        own.link.set_state(PortState::Active);
        own.vls.set_neighbor_mtu(own.operation.mtu_cap());
        own.gid_prefix.set(DEFAULT_GID_PREFIX);
        own.capability_mask.set(CAPABILITIES.bits());
        own.subnet.set_guid_cap(1);
        Self {
            guid,
            ports,
            tables: SwitchTables::new(),
            outbox: Outbox::default(),
            joins_processes: false,
        }
    }

    fn lid(&self) -> u16 {
        self.ports[0].info.lid.get()
    }

    pub fn is_training(&self, number: u8) -> bool {
        self.ports[usize::from(number)].is_training()
    }

    pub fn set_link_up(&mut self, number: u8, up: bool) {
        let port = &mut self.ports[usize::from(number)];
        let before = port.state();
        port.set_link_up(up);
        if port.state() != before {
            self.tables.info.forwarding.set_port_state_change(true);
            let details =
                Trap128Details { switch_lid: self.lid().into(), ..Trap128Details::default() };
            self.ports[0].raise_trap(TrapNumber::LinkStateChange, transmute!(details));
            // A trap would otherwise wait for the subnet's timeout after the last one, and a new
            // process up to a second for its port.
            if self.joins_processes {
                self.ports[0].end_trap_pause();
            }
        }
    }

    /// Whether port 0 has packets that wait for a turn.
    pub fn is_busy(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// The network time at which the next trap is due.
    pub fn next_timer(&self) -> Option<Duration> {
        self.ports[0].next_trap_due()
    }

    /// Fills `out`, which must be empty, with the packets that port 0 originates.
    pub fn take_turn(&mut self, now: Duration, out: &mut Outbox) {
        self.send_due_trap(now);
        std::mem::swap(&mut self.outbox, out);
    }
}

//! A packet's way in, through the tables and out.

use mthca_abi::wire::header::{MANAGEMENT_LANE, PERMISSIVE_LID, PKEY_FULL_MEMBER};
use zerocopy::big_endian::U16;

use super::{PORTS, Switch};
use crate::management::{self, ManagedPort};
use crate::packet::{Outbox, Packet, Route, mtu_bytes};

fn count(counter: &mut U16) {
    counter.set(counter.get().saturating_add(1));
}

/// Whether the port's table has the packet's partition, with a membership that `allows` accepts.
fn has_partition(port: &ManagedPort, packet: &Packet, allows: fn(bool, bool) -> bool) -> bool {
    let split = |pkey: u16| (pkey & !PKEY_FULL_MEMBER, pkey & PKEY_FULL_MEMBER != 0);
    let (partition, sender_is_full) = split(packet.headers.bth.operation.pkey());
    let mut entries = port.pkeys.iter().map(|entry| split(entry.get()));
    partition != 0 && entries.any(|(own, full)| own == partition && allows(full, sender_is_full))
}

impl Switch {
    /// Takes a packet from a cable, and adds to `out` the copies that it passes on.
    pub fn receive(&mut self, entry: u8, bytes: &[u8], out: &mut Outbox) {
        let port = &mut self.ports[usize::from(entry)];
        port.count_received(bytes);
        let mtu = mtu_bytes(port.info.lanes.neighbor_mtu());
        let Some(packet) = Packet::parse(bytes).ok().filter(|it| it.payload.len() <= mtu) else {
            return count(&mut port.counters.receive_errors);
        };
        let route = packet.headers.lrh.route;
        if !port.receives_on(route.lane()) {
            return tracing::debug!(entry, "the switch discarded a packet: its port is not ready");
        }
        // A limited member may not pose as a full one.
        if route.lane() != MANAGEMENT_LANE
            && port.info.operation.enforce_partitions_inbound()
            && !has_partition(port, &packet, |full, sender_is_full| full || !sender_is_full)
        {
            let errors = &mut port.counters.receive_constraint_errors;
            *errors = errors.saturating_add(1);
        } else if route.destination_lid() == PERMISSIVE_LID {
            self.receive_at_agent(entry, &packet, out);
        } else {
            self.forward(entry, &packet, out);
        }
    }

    /// Sends a packet where the tables say.
    pub(super) fn forward(&mut self, entry: u8, packet: &Packet, out: &mut Outbox) {
        let lid = packet.headers.lrh.route.destination_lid();
        let exits = self.tables.exits(entry, lid);
        if exits == 0 {
            tracing::debug!(entry, lid, "the switch has no way on for a packet");
            count(&mut self.ports[usize::from(entry)].counters.switch_relay_errors);
        }
        if exits & 1 != 0 && lid == self.lid() {
            self.receive_at_agent(entry, packet, out);
        }
        for exit in (1..=PORTS).filter(|exit| exits >> exit & 1 != 0) {
            self.transmit(entry, exit, *packet, out);
        }
    }

    /// Puts a packet on the cable at `exit`, if that port lets it out.
    pub(super) fn transmit(&mut self, entry: u8, exit: u8, mut packet: Packet, out: &mut Outbox) {
        let port = &mut self.ports[usize::from(exit)];
        let route = &mut packet.headers.lrh.route;
        let is_data = route.lane() != MANAGEMENT_LANE;
        if is_data {
            let lanes = &self.tables.lanes[usize::from(entry)][usize::from(exit)];
            route.set_lane(management::lane(lanes, route.service_level()));
        }
        let data_lanes = 1 << (port.info.operation.operational_vls() - 1);
        let passes = port.sends_on(route.lane())
            && (!is_data || route.lane() < data_lanes)
            && packet.payload.len() <= mtu_bytes(port.info.lanes.neighbor_mtu());
        if !passes {
            tracing::debug!(
                exit,
                "the switch discarded a packet for its port's state, lane or MTU"
            );
            count(&mut port.counters.send_discards);
        } else if is_data
            && port.info.operation.enforce_partitions_outbound()
            && !has_partition(port, &packet, |full, sender_is_full| full || sender_is_full)
        {
            let errors = &mut port.counters.send_constraint_errors;
            *errors = errors.saturating_add(1);
        } else {
            port.count_sent(out.push(Route { port: exit, loopback: false }, &packet));
        }
    }
}

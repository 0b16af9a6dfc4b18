//! A packet's way through the switch: checks at the input port, the forwarding tables, and checks
//! at the output port.
//!
//! The order of the checks, and which counter each discard advances, have no source: we have opened
//! neither the InfiniBand specification nor the code of a switch that forwards data. The nearest
//! source for the P_Key rules is Linux's Omni-Path driver, `hfi1`, which applies them at the
//! adapter's end of a link. Our inbound rule is its `egress_pkey_matches_entry`, and our outbound
//! rule is its `ingress_pkey_matches_entry`.

use mthca_abi::wire::header::{PERMISSIVE_LID, PKEY_FULL_MEMBER, VL15};
use zerocopy::big_endian::U16;

use super::{PORTS, SimSwitch};
use crate::management::{self, ManagedPort};
use crate::packet::{Outbox, Packet, PortRoute, mtu_bytes};

fn count(counter: &mut U16) {
    counter.set(counter.get().saturating_add(1));
}

/// Whether the port's P_Key table has the packet's partition. `allows` judges the memberships: it
/// is told whether the table's entry is a full member, and whether the packet's P_Key is.
fn has_partition(port: &ManagedPort, packet: &Packet, allows: fn(bool, bool) -> bool) -> bool {
    let split = |pkey: u16| (pkey & !PKEY_FULL_MEMBER, pkey & PKEY_FULL_MEMBER != 0);
    let (partition, sender_is_full) = split(packet.headers.bth.operation.pkey());
    let mut entries = port.pkeys.iter().map(|entry| split(entry.get()));
    partition != 0 && entries.any(|(own, full)| own == partition && allows(full, sender_is_full))
}

impl SimSwitch {
    /// Handles a packet from a cable, and adds to `out` the copies that the switch forwards.
    pub fn receive(&mut self, in_port: u8, bytes: &[u8], out: &mut Outbox) {
        let port = &mut self.ports[usize::from(in_port)];
        port.count_received(bytes);
        let mtu = mtu_bytes(port.info.vls.neighbor_mtu());
        // Packets from a socket have no VCRC, and the card that gets them checks their ICRC.
        let parsed = if self.joins_processes {
            Packet::parse_unchecked(bytes)
        } else {
            Packet::parse(bytes)
        };
        let Some(packet) = parsed.ok().filter(|it| it.payload.len() <= mtu) else {
            return count(&mut port.counters.port_rcv_errors);
        };
        let route = packet.headers.lrh.route;
        if !port.can_receive_on(route.vl()) {
            return log!(
                DEBUG,
                entry = in_port,
                "the switch discarded a packet: its port is not ready"
            );
        }
        // Inbound enforcement also keeps a limited member from posing as a full member.
        if route.vl() != VL15
            && port.info.operation.enforce_partitions_inbound()
            && !has_partition(port, &packet, |full, sender_is_full| full || !sender_is_full)
        {
            let errors = &mut port.counters.port_rcv_constraint_errors;
            *errors = errors.saturating_add(1);
        } else if route.dlid() == PERMISSIVE_LID {
            self.receive_at_agent(in_port, &packet, out);
        } else {
            self.forward(in_port, &packet, Some(bytes), out);
        }
    }

    /// Sends a packet to the ports that the forwarding tables give for its DLID. `original` is
    /// as for [`transmit`](Self::transmit).
    pub(super) fn forward(
        &mut self,
        in_port: u8,
        packet: &Packet,
        original: Option<&[u8]>,
        out: &mut Outbox,
    ) {
        let lid = packet.headers.lrh.route.dlid();
        let out_ports = self.tables.out_ports(in_port, lid);
        if out_ports == 0 {
            log!(DEBUG, entry = in_port, lid, "the switch has no way on for a packet");
            count(&mut self.ports[usize::from(in_port)].counters.port_rcv_switch_relay_errors);
        }
        if out_ports & 1 != 0 && lid == self.lid() {
            self.receive_at_agent(in_port, packet, out);
        }
        for out_port in (1..=PORTS).filter(|out_port| out_ports >> out_port & 1 != 0) {
            self.transmit(in_port, out_port, *packet, original, out);
        }
    }

    /// Maps a packet's SL to a VL, and puts the packet on the cable at `out_port` if that port lets
    /// it out. If the VL stays the same, the bytes in `original` leave as they came.
    pub(super) fn transmit(
        &mut self,
        in_port: u8,
        out_port: u8,
        mut packet: Packet,
        original: Option<&[u8]>,
        out: &mut Outbox,
    ) {
        let port = &mut self.ports[usize::from(out_port)];
        let route = &mut packet.headers.lrh.route;
        let (in_vl, is_data) = (route.vl(), route.vl() != VL15);
        if is_data {
            let sl_to_vl = &self.tables.sl_to_vl[usize::from(in_port)][usize::from(out_port)];
            route.set_vl(management::map_sl_to_vl(sl_to_vl, route.sl()));
        }
        let original = original.filter(|_| route.vl() == in_vl);
        let data_vls = 1 << (port.info.operation.operational_vls() - 1);
        let passes = port.can_send_on(route.vl())
            && (!is_data || route.vl() < data_vls)
            && packet.payload.len() <= mtu_bytes(port.info.vls.neighbor_mtu());
        if !passes {
            log!(
                DEBUG,
                exit = out_port,
                "the switch discarded a packet for its port's state, lane or MTU"
            );
            count(&mut port.counters.port_xmit_discards);
        } else if is_data
            && port.info.operation.enforce_partitions_outbound()
            && !has_partition(port, &packet, |full, sender_is_full| full || sender_is_full)
        {
            let errors = &mut port.counters.port_xmit_constraint_errors;
            *errors = errors.saturating_add(1);
        } else {
            let route = PortRoute { port: out_port, loopback: false };
            port.count_sent(match original {
                Some(bytes) => out.push_bytes(route, bytes),
                None => out.push(route, &packet),
            });
        }
    }
}

//! Port counters, and the performance management agent that shows them.

use mthca_abi::wire::mad::{BASE_VERSION, Method, status};
use mthca_abi::wire::performance::{
    CLASS_PORT_INFO, CLASS_VERSION, PORT_COUNTERS, PerformanceMad, PortCounters,
};
use zerocopy::big_endian::U32;
use zerocopy::{IntoBytes, transmute};

use super::ManagedPort;

/// Adds a packet, from its LRH through its invariant CRC.
fn count(packets: &mut U32, dwords: &mut U32, packet: &[u8]) {
    packets.set(packets.get().saturating_add(1));
    dwords.set(dwords.get().saturating_add(packet.len() as u32 / 4));
}

impl ManagedPort {
    pub fn count_sent(&mut self, packet: &[u8]) {
        count(&mut self.counters.sent_packets, &mut self.counters.sent_dwords, packet);
    }

    pub fn count_received(&mut self, packet: &[u8]) {
        count(&mut self.counters.received_packets, &mut self.counters.received_dwords, packet);
    }
}

/// Clears those of the selected counters that the simulator ever advances.
fn clear(counters: &mut PortCounters, select: u16) {
    let by_bit = [
        (2, counters.link_downs.as_mut_bytes()),
        (3, counters.receive_errors.as_mut_bytes()),
        (5, counters.switch_relay_errors.as_mut_bytes()),
        (6, counters.send_discards.as_mut_bytes()),
        (7, counters.send_constraint_errors.as_mut_bytes()),
        (8, counters.receive_constraint_errors.as_mut_bytes()),
        (12, counters.sent_dwords.as_mut_bytes()),
        (13, counters.received_dwords.as_mut_bytes()),
        (14, counters.sent_packets.as_mut_bytes()),
        (15, counters.received_packets.as_mut_bytes()),
    ];
    let selected = by_bit.into_iter().filter(|(bit, _)| select >> bit & 1 != 0);
    selected.for_each(|(_, counter)| counter.fill(0));
}

/// Answers a Get or a Set. `ports` are the node's, with their numbers.
pub(crate) fn respond<'a>(
    mut mad: PerformanceMad,
    ports: impl Iterator<Item = (u8, &'a mut ManagedPort)>,
) -> PerformanceMad {
    match attribute(&mad, ports) {
        Ok(data) => mad.data = data,
        Err(code) => mad.header.status |= code,
    }
    mad.header.method = Method::GetResponse;
    mad
}

fn attribute<'a>(
    mad: &PerformanceMad,
    mut ports: impl Iterator<Item = (u8, &'a mut ManagedPort)>,
) -> Result<[u8; 192], u16> {
    let header = mad.header;
    if (header.base_version, header.class_version) != (BASE_VERSION, CLASS_VERSION) {
        return Err(status::BAD_VERSION);
    }
    match header.attribute_id.get() {
        CLASS_PORT_INFO => {
            // The two versions, no optional capability, and an answer within 2^18 × 4.096 µs.
            let mut info = [0; 192];
            info[..8].copy_from_slice(&[BASE_VERSION, CLASS_VERSION, 0, 0, 0, 0, 0, 18]);
            Ok(info)
        }
        PORT_COUNTERS => {
            let PortCounters { port, select, .. } = transmute!(mad.data);
            let selected = ports.find(|(number, _)| *number == port);
            let counters = &mut selected.ok_or(status::INVALID_VALUE)?.1.counters;
            if header.method == Method::Set {
                clear(counters, select.get());
            }
            Ok(transmute!(PortCounters { port, select, ..*counters }))
        }
        _ => Err(status::UNSUPPORTED_ATTRIBUTE),
    }
}

//! Port counters, and firmware's performance management agent behind MAD_IFC.

use mthca_abi::wire::mad::{BASE_VERSION, Method, status};
use mthca_abi::wire::performance::{
    CLASS_PORT_INFO, CLASS_VERSION, PORT_COUNTERS, PerformanceMad, PortCounters,
};
use zerocopy::big_endian::U32;
use zerocopy::transmute;

use super::Chip;

/// Adds a packet, from its LRH through its invariant CRC.
fn count(packets: &mut U32, dwords: &mut U32, packet: &[u8]) {
    packets.set(packets.get().saturating_add(1));
    dwords.set(dwords.get().saturating_add(packet.len() as u32 / 4));
}

/// Clears those of the selected counters that the simulator ever advances.
fn clear(counters: &mut PortCounters, select: u16) {
    let selected = |bit: u32| select >> bit & 1 != 0;
    if selected(2) {
        counters.link_downs = 0;
    }
    let PortCounters { sent_dwords, received_dwords, sent_packets, received_packets, .. } =
        counters;
    let traffic = [sent_dwords, received_dwords, sent_packets, received_packets];
    (12..).zip(traffic).filter(|(bit, _)| selected(*bit)).for_each(|(_, counter)| counter.set(0));
}

impl Chip {
    pub fn count_sent(&mut self, port: u8, packet: &[u8]) {
        let counters = &mut self.core.ports[usize::from(port) - 1].counters;
        count(&mut counters.sent_packets, &mut counters.sent_dwords, packet);
    }

    pub(super) fn count_received(&mut self, port: u8, packet: &[u8]) {
        let counters = &mut self.core.ports[usize::from(port) - 1].counters;
        count(&mut counters.received_packets, &mut counters.received_dwords, packet);
    }

    /// Answers a Get or a Set.
    pub(super) fn answer_performance(&mut self, mut mad: PerformanceMad) -> PerformanceMad {
        match self.performance_attribute(&mad) {
            Ok(data) => mad.data = data,
            Err(code) => mad.header.status |= code,
        }
        mad.header.method = Method::GetResponse;
        mad
    }

    fn performance_attribute(&mut self, mad: &PerformanceMad) -> Result<[u8; 192], u16> {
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
                let selected = self.core.ports.get_mut(usize::from(port).wrapping_sub(1));
                let counters = &mut selected.ok_or(status::INVALID_VALUE)?.counters;
                if header.method == Method::Set {
                    clear(counters, select.get());
                }
                Ok(transmute!(PortCounters { port, select, ..*counters }))
            }
            _ => Err(status::UNSUPPORTED_ATTRIBUTE),
        }
    }
}

//! Port counters, and the performance management agent (PMA) that reports them.
//!
//! The attribute is `struct ib_pma_portcounters` in Linux's `ib_pma.h`, and the CounterSelect bits
//! are the `IB_PMA_SEL_*` constants there. Linux names no bit 5, 7 or 8, so we infer those from the
//! order of the counters.

use std::array;

use mthca_abi::wire::mad::{BASE_VERSION, Method, status};
use mthca_abi::wire::performance::{
    ALL_PORTS, CLASS_PORT_INFO, CLASS_VERSION, COUNTERS, PORT_COUNTERS, PmaMad, PmaPortCounters,
};
use zerocopy::big_endian::U32;
use zerocopy::transmute;

use super::ManagedPort;

/// Counts a packet, and its dwords from the LRH through the ICRC. The division drops the VCRC.
fn count(packets: &mut U32, dwords: &mut U32, packet: &[u8]) {
    packets.set(packets.get().saturating_add(1));
    dwords.set(dwords.get().saturating_add(packet.len() as u32 / 4));
}

impl ManagedPort {
    pub fn count_sent(&mut self, packet: &[u8]) {
        count(&mut self.counters.port_xmit_packets, &mut self.counters.port_xmit_data, packet);
    }

    pub fn count_received(&mut self, packet: &[u8]) {
        count(&mut self.counters.port_rcv_packets, &mut self.counters.port_rcv_data, packet);
    }
}

/// How an agent differs from the plainest one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Behaviour {
    /// Whether a PortSelect of 0xff sums and clears every port.
    pub selects_all_ports: bool,
    pub refuses_clears: bool,
}

/// Adds `amounts`, in the order of CounterSelect's bits. Each counter stops at its maximum.
pub(crate) fn add(counters: &mut PmaPortCounters, amounts: [u64; COUNTERS]) {
    let values = counters.values();
    counters.set_values(array::from_fn(|bit| amounts[bit].saturating_add(values[bit].into())));
}

/// Clears the counters that `select`, a CounterSelect mask, names.
fn clear(counters: &mut PmaPortCounters, select: u16) {
    let values = counters.values();
    let kept = |bit: usize| if select >> bit & 1 == 0 { values[bit].into() } else { 0 };
    counters.set_values(array::from_fn(kept));
}

/// Answers a Get or a Set of the performance class. `ports` gives each port of the node with its
/// number.
pub(crate) fn respond<'a>(
    mut mad: PmaMad,
    behaviour: Behaviour,
    ports: impl Iterator<Item = (u8, &'a mut ManagedPort)>,
) -> PmaMad {
    match attribute(&mad, behaviour, ports) {
        Ok(data) => mad.data = data,
        Err(code) => mad.header.status |= code,
    }
    mad.header.method = Method::GetResp;
    mad
}

fn attribute<'a>(
    mad: &PmaMad,
    behaviour: Behaviour,
    ports: impl Iterator<Item = (u8, &'a mut ManagedPort)>,
) -> Result<[u8; 192], u16> {
    let header = mad.header;
    if (header.base_version, header.class_version) != (BASE_VERSION, CLASS_VERSION) {
        return Err(status::BAD_VERSION);
    }
    match header.attr_id.get() {
        CLASS_PORT_INFO => {
            // ClassPortInfo: the base and class versions, the capabilities, of which bit 8 is
            // AllPortSelect, and a response time of 2^18 × 4.096 µs.
            let (mut info, all_ports) = ([0; 192], behaviour.selects_all_ports.into());
            info[..8].copy_from_slice(&[BASE_VERSION, CLASS_VERSION, all_ports, 0, 0, 0, 0, 18]);
            Ok(info)
        }
        PORT_COUNTERS if header.method == Method::Set && behaviour.refuses_clears => {
            Err(status::UNSUPPORTED_ATTRIBUTE)
        }
        PORT_COUNTERS => {
            let PmaPortCounters { port_select, counter_select, .. } = transmute!(mad.data);
            let is_all = behaviour.selects_all_ports && port_select == ALL_PORTS;
            let mut sum = None;
            for (_, port) in ports.filter(|(number, _)| is_all || *number == port_select) {
                if header.method == Method::Set {
                    clear(&mut port.counters, counter_select.get());
                }
                add(sum.get_or_insert_default(), port.counters.values().map(u64::from));
            }
            let sum = sum.ok_or(status::INVALID_VALUE)?;
            Ok(transmute!(PmaPortCounters { port_select, counter_select, ..sum }))
        }
        _ => Err(status::UNSUPPORTED_ATTRIBUTE),
    }
}

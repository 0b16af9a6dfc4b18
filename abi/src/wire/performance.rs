//! The performance management class, in which a port's agent (PMA) reports its counters.
//!
//! Source: `struct ib_pma_mad` and `ib_pma_portcounters` in Linux's `include/rdma/ib_pma.h`.

use zerocopy::big_endian::{U16, U32};

use super::mad::MadHeader;

pub const CLASS_VERSION: u8 = 1;
/// The attribute ID of ClassPortInfo.
pub const CLASS_PORT_INFO: u16 = 0x01;
/// The attribute ID of [`PmaPortCounters`].
pub const PORT_COUNTERS: u16 = 0x12;
/// The PortSelect that means every port of the node, if its agent supports that.
pub const ALL_PORTS: u8 = 0xff;
/// The number of counters in [`PmaPortCounters`], which is that of the bits in its CounterSelect.
pub const COUNTERS: usize = 16;
/// The value at which each counter stops, in the order of CounterSelect's bits.
pub const COUNTER_MAXIMA: [u32; COUNTERS] = {
    let (nibble, byte, word, dword) = (0xf, 0xff, 0xffff, u32::MAX);
    [
        word, byte, byte, word, word, word, word, byte, byte, nibble, nibble, word, dword, dword,
        dword, dword,
    ]
};

layout! {
    /// A request to a PMA, or its response.
    pub struct PmaMad: 256 {
        0x00 => pub header: MadHeader,
        0x18 => pub reserved: [u8; 40],
        0x40 => pub data: [u8; 192],
    }

    /// The PortCounters attribute. Each counter stops at its maximum instead of wrapping.
    pub struct PmaPortCounters: 192 {
        0x00 => pub reserved0: u8,
        0x01 => pub port_select: u8,
        /// The counters that a Set clears: bit 0 is `symbol_error_counter`, and so on to bit 15,
        /// `port_rcv_packets`.
        0x02 => pub counter_select: U16,
        0x04 => pub symbol_error_counter: U16,
        0x06 => pub link_error_recovery_counter: u8,
        0x07 => pub link_downed_counter: u8,
        0x08 => pub port_rcv_errors: U16,
        0x0a => pub port_rcv_remphys_errors: U16,
        0x0c => pub port_rcv_switch_relay_errors: U16,
        0x0e => pub port_xmit_discards: U16,
        0x10 => pub port_xmit_constraint_errors: u8,
        0x11 => pub port_rcv_constraint_errors: u8,
        /// Bit 0 selects PortXmitWait, a later addition that follows `port_rcv_packets`.
        0x12 => pub counter_select2: u8,
        /// Two counters: link integrity errors in the high nibble, buffer overruns in the low.
        0x13 => pub link_overrun_errors: u8,
        0x14 => pub reserved2: U16,
        0x16 => pub vl15_dropped: U16,
        /// The data sent, in dwords.
        0x18 => pub port_xmit_data: U32,
        /// The data received, in dwords.
        0x1c => pub port_rcv_data: U32,
        0x20 => pub port_xmit_packets: U32,
        0x24 => pub port_rcv_packets: U32,
        0x28 => pub reserved3: [u8; 0x98],
    }
}

impl PmaPortCounters {
    /// The counters, in the order of CounterSelect's bits.
    pub fn values(&self) -> [u32; COUNTERS] {
        [
            self.symbol_error_counter.into(),
            self.link_error_recovery_counter.into(),
            self.link_downed_counter.into(),
            self.port_rcv_errors.into(),
            self.port_rcv_remphys_errors.into(),
            self.port_rcv_switch_relay_errors.into(),
            self.port_xmit_discards.into(),
            self.port_xmit_constraint_errors.into(),
            self.port_rcv_constraint_errors.into(),
            (self.link_overrun_errors >> 4).into(),
            (self.link_overrun_errors & 0xf).into(),
            self.vl15_dropped.into(),
            self.port_xmit_data.get(),
            self.port_rcv_data.get(),
            self.port_xmit_packets.get(),
            self.port_rcv_packets.get(),
        ]
    }

    /// Sets the counters, in the order of CounterSelect's bits. Each stops at its maximum.
    pub fn set_values(&mut self, values: [u64; COUNTERS]) {
        let value = |bit: usize| values[bit].min(COUNTER_MAXIMA[bit].into());
        self.symbol_error_counter.set(value(0) as u16);
        self.link_error_recovery_counter = value(1) as u8;
        self.link_downed_counter = value(2) as u8;
        self.port_rcv_errors.set(value(3) as u16);
        self.port_rcv_remphys_errors.set(value(4) as u16);
        self.port_rcv_switch_relay_errors.set(value(5) as u16);
        self.port_xmit_discards.set(value(6) as u16);
        self.port_xmit_constraint_errors = value(7) as u8;
        self.port_rcv_constraint_errors = value(8) as u8;
        self.link_overrun_errors = (value(9) << 4 | value(10)) as u8;
        self.vl15_dropped.set(value(11) as u16);
        self.port_xmit_data.set(value(12) as u32);
        self.port_rcv_data.set(value(13) as u32);
        self.port_xmit_packets.set(value(14) as u32);
        self.port_rcv_packets.set(value(15) as u32);
    }
}

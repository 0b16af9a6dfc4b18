//! The performance management class.

use zerocopy::big_endian::{U16, U32};

use super::mad::MadHeader;

pub const CLASS_VERSION: u8 = 1;
/// Attribute IDs.
pub const CLASS_PORT_INFO: u16 = 0x01;
pub const PORT_COUNTERS: u16 = 0x12;

layout! {
    pub struct PerformanceMad: 256 {
        0x00 => pub header: MadHeader,
        0x18 => pub reserved: [u8; 40],
        0x40 => pub data: [u8; 192],
    }

    /// Counters stop at their maximum.
    pub struct PortCounters: 192 {
        0x00 => pub reserved0: u8,
        0x01 => pub port: u8,
        /// What a Set clears: bit 0 is `symbol_errors`, and so on to bit 15, `received_packets`.
        0x02 => pub select: U16,
        0x04 => pub symbol_errors: U16,
        0x06 => pub link_recoveries: u8,
        0x07 => pub link_downs: u8,
        0x08 => pub receive_errors: U16,
        0x0a => pub remote_physical_errors: U16,
        0x0c => pub switch_relay_errors: U16,
        0x0e => pub send_discards: U16,
        0x10 => pub send_constraint_errors: u8,
        0x11 => pub receive_constraint_errors: u8,
        0x12 => pub reserved1: u8,
        /// Two counters: link integrity errors in the high nibble, buffer overruns in the low.
        0x13 => pub integrity_and_overruns: u8,
        0x14 => pub reserved2: U16,
        0x16 => pub management_drops: U16,
        0x18 => pub sent_dwords: U32,
        0x1c => pub received_dwords: U32,
        0x20 => pub sent_packets: U32,
        0x24 => pub received_packets: U32,
        0x28 => pub reserved3: [u8; 0x98],
    }
}

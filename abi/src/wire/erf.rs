//! The Extensible Record Format (ERF), in which Wireshark reads InfiniBand packets from a pcap
//! file.

use core::time::Duration;

use zerocopy::big_endian::U16;
use zerocopy::little_endian;

const TYPE_INFINIBAND: u8 = 21;
const VARYING_LENGTH: u8 = 1 << 2;

layout! {
    /// What comes before each packet.
    pub struct ErfHeader: 16 {
        /// Seconds, with 32 bits after the binary point.
        0x0 => pub timestamp: little_endian::U64,
        0x8 => pub record_type: u8,
        /// The low two bits are the capture interface.
        0x9 => pub flags: u8,
        /// The length of this header and the packet.
        0xa => pub record_length: U16,
        /// How many packets were lost between the previous record and this one.
        0xc => pub loss_counter: U16,
        0xe => pub wire_length: U16,
    }
}

impl ErfHeader {
    /// The header of a packet that has `len` bytes from its LRH through its VCRC. `interface` is
    /// taken modulo 4.
    pub fn infiniband(time: Duration, interface: usize, len: usize) -> Self {
        Self {
            timestamp: (((time.as_nanos() << 32) / 1_000_000_000) as u64).into(),
            record_type: TYPE_INFINIBAND,
            flags: VARYING_LENGTH | (interface % 4) as u8,
            record_length: ((size_of::<Self>() + len) as u16).into(),
            loss_counter: U16::ZERO,
            wire_length: (len as u16).into(),
        }
    }
}

//! What the two ends of a transfer channel tell each other. These formats are our own.

use zerocopy::big_endian::{U16, U32, U64};

pub const DESCRIPTOR_VERSION: u8 = 1;
/// Bits of [`Descriptor::access`].
pub const ACCESS_READ: u8 = 1;
pub const ACCESS_WRITE: u8 = 2;

pub const GREETING_MAGIC: [u8; 5] = *b"mthca";
pub const GREETING_VERSION: u8 = 1;
/// Each end posts this many receives beyond its credits, for messages that only return credits.
/// One of those returns at least half of them, so no more can be waiting.
pub const SPARE_RECEIVES: u16 = 2;

layout! {
    /// Memory that a peer has exposed.
    pub struct Descriptor: 24 {
        0 => pub version: u8,
        1 => pub access: u8,
        2 => pub reserved: U16,
        4 => pub key: U32,
        8 => pub address: U64,
        16 => pub len: U64,
    }

    /// The private data of the connection's request and reply: what its sender can receive.
    pub struct Greeting: 16 {
        0 => pub magic: [u8; 5],
        5 => pub version: u8,
        6 => pub credits: U16,
        8 => pub part_len: U32,
        12 => pub message_len: U32,
    }
}

dword! {
    /// The immediate data of every send.
    pub struct PartHeader {
        /// Receives that have been posted again since the last such count.
        pub credits: u16,
        #[bits(14)]
        pub reserved: u16,
        /// The message ends with this part.
        pub is_last: bool,
        /// It is part of a message, and so takes a credit.
        pub is_part: bool,
    }
}

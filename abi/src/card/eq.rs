//! Event queues.

use zerocopy::big_endian::{U16, U32, U64};

use super::Number;
use super::command::Status;
use super::cq::RingSize;

/// The interrupt value of MSI-X vector 0.
pub const FIRST_MSIX_INTERRUPT: u8 = 128;
/// Entries that an event queue has beyond its needs. The card must be given the consumer index at
/// least this often.
pub const SPARE_ENTRIES: u32 = 128;

pub const STATE_ARMED_TAVOR: u8 = 1;
pub const STATE_ARMED_MEM_FREE: u8 = 9;

/// Subtypes of [`EventType::PortChange`]. Reaching INIT raises no event.
pub const PORT_DOWN: u8 = 1;
pub const PORT_ACTIVE: u8 = 4;

/// The syndrome of [`EventType::CqError`] that means overrun. Any other is an access violation.
pub const CQ_OVERRUN: u8 = 1;

layout! {
    pub struct EqContext: 64 {
        0x00 => pub flags: EqFlags,
        0x04 => pub start: U64,
        /// The UAR is Tavor's alone.
        0x0c => pub size: RingSize,
        0x10 => pub tavor_pd: Number,
        0x14 => pub reserved0: [u8; 3],
        0x17 => pub interrupt: u8,
        0x18 => pub mem_free_pd: Number,
        0x1c => pub key: U32,
        0x20 => pub reserved1: U64,
        0x28 => pub consumer_index: U32,
        0x2c => pub producer_index: U32,
        0x30 => pub reserved2: [u8; 16],
    }

    /// An event. `data` starts with the layout that `kind` calls for.
    pub struct Eqe: 32 {
        0x00 => pub reserved0: u8,
        0x01 => pub kind: EventType,
        0x02 => pub reserved1: u8,
        0x03 => pub subtype: u8,
        0x04 => pub data: [u8; 24],
        0x1c => pub reserved2: [u8; 3],
        0x1f => pub owner: u8,
    }

    /// The data of an event about one QP, CQ or SRQ.
    pub struct QueueEvent: 24 {
        0x00 => pub number: Number,
        0x04 => pub reserved0: [u8; 7],
        /// Of [`EventType::CqError`].
        0x0b => pub syndrome: u8,
        0x0c => pub reserved1: [u8; 12],
    }

    /// The data of [`EventType::Command`].
    pub struct CommandEvent: 24 {
        0x00 => pub reserved0: U16,
        0x02 => pub token: U16,
        0x04 => pub reserved1: [u8; 7],
        0x0b => pub status: Status,
        0x0c => pub out_param: U64,
        0x14 => pub reserved2: U32,
    }

    /// The data of [`EventType::PortChange`].
    pub struct PortEvent: 24 {
        0x00 => pub reserved0: U64,
        0x08 => pub port: EventPort,
        0x0c => pub reserved1: [u8; 12],
    }
}

dword! {
    pub struct EqFlags {
        __: u8,
        #[bits(4)] pub state: u8,
        #[bits(5)] __: u8,
        pub ignore_overrun: bool,
        /// The ring's address is translated through `key`.
        pub translate: bool,
        #[bits(5)] __: u8,
        /// 1 for the card.
        #[bits(4)] pub owner: u8,
        #[bits(4)] pub status: u8,
    }

    pub struct EventPort {
        #[bits(28)] __: u32,
        #[bits(2)] pub number: u8,
        #[bits(2)] __: u8,
    }
}

code! {
    /// The kind of an event, and its bit in the mask of MAP_EQ.
    pub enum EventType {
        Completion = 0x00,
        PathMigrated = 0x01,
        CommunicationEstablished = 0x02,
        SendQueueDrained = 0x03,
        CqError = 0x04,
        QpFatal = 0x05,
        EeFatal = 0x06,
        PathMigrationFailed = 0x07,
        CardFatal = 0x08,
        PortChange = 0x09,
        Command = 0x0a,
        EccDetected = 0x0e,
        EqOverflow = 0x0f,
        QpInvalidRequest = 0x10,
        QpAccessError = 0x11,
        SrqFatal = 0x12,
        SrqLastWqe = 0x13,
        SrqLimit = 0x14,
    }
}

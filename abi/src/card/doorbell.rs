//! Doorbells, each one 64-bit store to a UAR page, and the mem-free cards' doorbell records.

use zerocopy::big_endian::U32;

use super::PAGE_SIZE;
use super::wqe::WqeOpcode;

/// Offsets in a UAR page.
pub const SEND: usize = 0x10;
pub const TAVOR_RECEIVE: usize = 0x18;
pub const CQ: usize = 0x20;
pub const TAVOR_EQ: usize = 0x28;

/// The most WQEs that one mem-free send doorbell can count.
pub const MAX_SENDS: u32 = 255;

pub const RECORDS_PER_PAGE: usize = PAGE_SIZE / size_of::<Record>();

layout! {
    /// Mem-free: starts a batch of sends. Write the WQEs and then the record first.
    pub struct SendDoorbell: 8 {
        0 => pub batch: SendBatch,
        4 => pub queue: SendQueue,
    }

    /// Mem-free: asks for an event at the next completion. Write the arm record first.
    pub struct ArmDoorbell: 8 {
        0 => pub request: ArmRequest,
        4 => pub consumer_index: U32,
    }

    /// A counter that the card reads from the UAR's context in ICM. A free record is zero.
    pub struct Record: 8 {
        /// WQEs posted, modulo 2^16, or a CQ's free-running consumer index.
        0 => pub counter: U32,
        4 => pub owner: RecordOwner,
    }
}

dword! {
    pub struct SendBatch {
        /// Of the first WQE, as is the fence.
        #[bits(5)] pub opcode: WqeOpcode,
        pub fence: bool,
        #[bits(2)] __: u8,
        /// WQEs posted before this batch.
        pub first: u16,
        pub count: u8,
    }

    pub struct SendQueue {
        /// The first WQE's size.
        #[bits(6)] pub units: u8,
        #[bits(2)] __: u8,
        #[bits(24)] pub qp: u32,
    }

    pub struct ArmRequest {
        #[bits(24)] pub cq: u32,
        #[bits(3)] pub command: ArmCommand,
        __: bool,
        /// Starts at 1 and advances with each completion event.
        #[bits(2)] pub sequence: u8,
        #[bits(2)] __: u8,
    }

    pub struct RecordOwner {
        /// Of an arm record, as is the sequence.
        #[bits(3)] pub command: ArmCommand,
        #[bits(2)] pub sequence: u8,
        #[bits(3)] pub kind: RecordKind,
        #[bits(24)] pub number: u32,
    }
}

code! {
    /// The mem-free codes.
    pub enum ArmCommand {
        Solicited = 1,
        Any = 2,
    }

    pub enum RecordKind {
        Free = 0,
        CqConsumer = 1,
        CqArm = 2,
        Send = 3,
        Receive = 4,
        SharedReceive = 5,
    }
}

impl RecordKind {
    /// Whether such records fill the UAR's context from its start. The rest fill it from its end.
    pub fn grows_upward(self) -> bool {
        matches!(self, Self::CqArm | Self::Send)
    }
}

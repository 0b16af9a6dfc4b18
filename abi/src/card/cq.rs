//! Completion queues.

use zerocopy::big_endian::{U16, U32, U64};

use super::Number;

/// The opcode of a failed receive. `flags` means nothing in a failed entry.
pub const OPCODE_RECEIVE_ERROR: u8 = 0xfe;
/// The opcode of a failed send.
pub const OPCODE_SEND_ERROR: u8 = 0xff;
/// The bit of [`Cqe::flags`] that marks the send queue.
pub const IS_SEND: u8 = 0x80;

layout! {
    pub struct CqContext: 64 {
        0x00 => pub flags: CqFlags,
        0x04 => pub start: U64,
        0x0c => pub size: RingSize,
        0x10 => pub error_eq: U32,
        0x14 => pub completion_eq: U32,
        0x18 => pub pd: Number,
        0x1c => pub key: U32,
        0x20 => pub last_notified_index: U32,
        0x24 => pub solicited_index: U32,
        0x28 => pub consumer_index: U32,
        0x2c => pub producer_index: U32,
        0x30 => pub number: Number,
        /// Mem-free: indices of doorbell records in the UAR's context.
        0x34 => pub consumer_record: U32,
        0x38 => pub arm_record: U32,
        0x3c => pub reserved: U32,
    }

    /// The input of RESIZE_CQ. The UAR in `size` is left zero.
    pub struct ResizeCq: 64 {
        0x00 => pub reserved0: U32,
        0x04 => pub start: U64,
        0x0c => pub size: RingSize,
        0x10 => pub reserved1: [u8; 12],
        0x1c => pub key: U32,
        0x20 => pub reserved2: [u8; 32],
    }

    /// A completion.
    pub struct Cqe: 32 {
        0x00 => pub qp: Number,
        0x04 => pub ee: U32,
        0x08 => pub remote_qp: Number,
        0x0c => pub source: Source,
        /// Immediate data, or the P_Key index in the top half. Of an error: an [`ErrorDetail`].
        0x10 => pub immediate: U32,
        0x14 => pub byte_count: U32,
        /// The WQE's address. Tavor puts its size in the low six bits.
        0x18 => pub wqe: U32,
        /// A send's WQE opcode, the BTH opcode of a receive's last packet, or an error opcode.
        0x1c => pub opcode: u8,
        0x1d => pub flags: u8,
        0x1e => pub reserved: u8,
        0x1f => pub owner: u8,
    }
}

dword! {
    pub struct CqFlags {
        __: u8,
        #[bits(4)] pub state: u8,
        #[bits(5)] __: u8,
        pub ignore_overrun: bool,
        /// The ring's address is translated through `key`.
        pub translate: bool,
        #[bits(9)] __: u16,
        #[bits(4)] pub status: u8,
    }

    /// The size of a completion or event ring, and the UAR that rings for it.
    pub struct RingSize {
        #[bits(24)] pub uar: u32,
        #[bits(5)] pub log_entries: u8,
        #[bits(3)] __: u8,
    }

    /// Where a received packet came from.
    pub struct Source {
        pub lid: u16,
        /// The low bits of the LID that the packet was sent to.
        #[bits(7)] pub path_bits: u8,
        pub has_grh: bool,
        #[bits(4)] __: u8,
        #[bits(4)] pub service_level: u8,
    }
}

layout! {
    /// What a failed completion holds in place of immediate data.
    pub struct ErrorDetail: 4 {
        0 => pub syndrome: Syndrome,
        1 => pub vendor_code: u8,
        /// Tavor: doorbells left in the failed chain. Junk on mem-free cards.
        2 => pub doorbell_count: U16,
    }
}

code! {
    /// Why a request failed.
    pub enum Syndrome {
        LocalLength = 0x01,
        LocalQpOperation = 0x02,
        LocalProtection = 0x04,
        Flushed = 0x05,
        WindowBind = 0x06,
        BadResponse = 0x10,
        LocalAccess = 0x11,
        RemoteInvalidRequest = 0x12,
        RemoteAccess = 0x13,
        RemoteOperation = 0x14,
        RetryExceeded = 0x15,
        RnrRetryExceeded = 0x16,
    }
}

impl Cqe {
    #[inline]
    pub const fn failed(&self) -> bool {
        self.opcode >= OPCODE_RECEIVE_ERROR
    }

    #[inline]
    pub const fn is_send(&self) -> bool {
        if self.failed() { self.opcode == OPCODE_SEND_ERROR } else { self.flags & IS_SEND != 0 }
    }

    /// Meaningful only if the request [`failed`](Self::failed).
    #[inline]
    pub fn error(&self) -> ErrorDetail {
        zerocopy::transmute!(self.immediate)
    }
}

//! Work queue entries: a [`Link`], a control segment, then the segments of the operation.
//!
//! A WQE's opcode, size and fence are not in the WQE. They are in its predecessor's link, and in
//! the doorbell if it is the first of a batch.

use zerocopy::big_endian::{U16, U32, U64};

use super::Number;
use super::qp::TrafficClass;

/// Sizes in links and doorbells count these.
pub const UNIT: usize = 16;
/// Strides are powers of two from this up.
pub const MIN_STRIDE: usize = 64;
/// The most that a link's size field can express.
pub const MAX_SIZE: usize = 63 * UNIT;
/// With length 0, ends a scatter list that is shorter than its WQE.
pub const END_OF_LIST_KEY: u32 = 0x100;
/// Marks an inline segment: a dword with this bit and the length, then the data, padded to a unit.
pub const INLINE: u32 = 1 << 31;
pub const INLINE_HEADER_SIZE: usize = 4;

layout! {
    /// Describes the next WQE. Write `next`, a barrier, then `size`.
    pub struct Link: 8 {
        0 => pub next: LinkNext,
        4 => pub size: LinkSize,
    }

    /// Follows the link, except on QP0 and QP1.
    pub struct Control: 8 {
        0 => pub flags: ControlFlags,
        4 => pub immediate: U32,
    }

    /// Follows the link on QP0 and QP1. The first data segment holds the packet's headers, and a
    /// last, inline one holds four zero bytes for the invariant CRC.
    pub struct MlxControl: 8 {
        0 => pub flags: MlxFlags,
        4 => pub destination_lid: U16,
        6 => pub variant_crc: U16,
    }

    /// The peer's memory in an RDMA or atomic request.
    pub struct RemoteSegment: 16 {
        0x0 => pub address: U64,
        0x8 => pub key: U32,
        0xc => pub reserved: U32,
    }

    pub struct AtomicSegment: 16 {
        0 => pub swap_or_add: U64,
        8 => pub compare: U64,
    }

    /// Local memory. In a send a length of 0 means 2 GiB, so leave empty segments out.
    pub struct DataSegment: 16 {
        0 => pub length: U32,
        4 => pub key: U32,
        8 => pub address: U64,
    }

    /// The way to a datagram's destination.
    pub struct AddressVector: 32 {
        0x00 => pub owner: AddressOwner,
        0x04 => pub destination: AddressDestination,
        0x08 => pub route: AddressRoute,
        0x0c => pub class: TrafficClass,
        /// Without a GRH, the last dword must be 2.
        0x10 => pub remote_gid: [u8; 16],
    }

    /// A datagram's destination on mem-free cards.
    pub struct DatagramSegment: 48 {
        0x00 => pub address: AddressVector,
        0x20 => pub remote_qp: Number,
        0x24 => pub qkey: U32,
        0x28 => pub reserved: U64,
    }

    /// A datagram's destination on Tavor, which reads the vector when the send runs.
    pub struct TavorDatagramSegment: 48 {
        0x00 => pub reserved0: U32,
        0x04 => pub address_key: U32,
        /// Of an [`AddressVector`], aligned to its size.
        0x08 => pub address: U64,
        0x10 => pub reserved1: [u8; 16],
        0x20 => pub remote_qp: Number,
        0x24 => pub qkey: U32,
        0x28 => pub reserved2: U64,
    }

    /// Binds a window to part of a region. Both keys are as in any WQE.
    pub struct BindSegment: 32 {
        0x00 => pub access: BindAccess,
        0x04 => pub reserved: U32,
        /// Its index names the window.
        0x08 => pub new_key: U32,
        0x0c => pub region_key: U32,
        0x10 => pub address: U64,
        /// 0 unbinds.
        0x18 => pub length: U64,
    }
}

dword! {
    pub struct LinkNext {
        #[bits(5)] pub opcode: WqeOpcode,
        __: bool,
        /// The next WQE's address, divided by 64.
        #[bits(26)] pub block: u32,
    }

    pub struct LinkSize {
        /// In units. 0 ends the chain.
        #[bits(6)] pub units: u8,
        pub fence: bool,
        /// Mem-free: set in every send link. Tavor: the next WQE is the first of a doorbell.
        pub doorbell: bool,
        #[bits(24)] __: u32,
    }

    pub struct ControlFlags {
        /// Set in every send.
        pub always_one: bool,
        pub solicited: bool,
        pub event: bool,
        pub signaled: bool,
        #[bits(28)] __: u32,
    }

    pub struct MlxFlags {
        #[bits(2)] pub must_be_zero: u8,
        pub event: bool,
        pub signaled: bool,
        #[bits(4)] __: u8,
        #[bits(4)] pub service_level: u8,
        #[bits(3)] pub static_rate: u8,
        __: bool,
        /// Send the LRH's source LID as it is. Otherwise it only gives the path bits.
        pub keep_source_lid: bool,
        pub vl15: bool,
        #[bits(14)] __: u16,
    }

    pub struct BindAccess {
        #[bits(29)] __: u32,
        pub remote_read: bool,
        pub remote_write: bool,
        pub atomic: bool,
    }

    pub struct AddressOwner {
        #[bits(24)] pub pd: u32,
        #[bits(2)] pub port: u8,
        #[bits(6)] __: u8,
    }

    pub struct AddressDestination {
        pub lid: u16,
        #[bits(7)] pub source_path_bits: u8,
        pub has_grh: bool,
        __: u8,
    }

    pub struct AddressRoute {
        pub hop_limit: u8,
        #[bits(3)] pub static_rate: u8,
        __: bool,
        /// 3 for messages of up to 2048 bytes.
        #[bits(2)] pub message_size: u8,
        #[bits(2)] __: u8,
        /// Counts through the GID tables of all ports.
        pub gid_index: u8,
        __: u8,
    }
}

code! {
    pub enum WqeOpcode {
        Nop = 0x00,
        Write = 0x08,
        WriteWithImmediate = 0x09,
        Send = 0x0a,
        SendWithImmediate = 0x0b,
        Read = 0x10,
        CompareSwap = 0x11,
        FetchAdd = 0x12,
        Bind = 0x18,
    }
}

impl LinkNext {
    /// A link to the WQE at `address`, which is a multiple of 64.
    #[inline]
    pub const fn to(address: u32, opcode: WqeOpcode) -> Self {
        Self::from_bits(U32::new(address | opcode.0 as u32))
    }

    #[inline]
    pub const fn address(&self) -> u32 {
        self.block() * MIN_STRIDE as u32
    }
}

impl DataSegment {
    pub const END_OF_LIST: Self = Self::new(0, 0, END_OF_LIST_KEY);

    #[inline]
    pub const fn new(address: u64, length: u32, key: u32) -> Self {
        Self { length: U32::new(length), key: U32::new(key), address: U64::new(address) }
    }
}

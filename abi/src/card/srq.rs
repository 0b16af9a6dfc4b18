//! Shared receive queues.
//!
//! On every card the WQEs form a list through word 0 of their links, and one always stays unposted.
//! ARM_SRQ takes the limit as its in-param.

use zerocopy::big_endian::{U16, U32, U64};

use super::Number;

layout! {
    /// On mem-free cards.
    pub struct SrqContext: 48 {
        0x00 => pub identity: SrqIdentity,
        /// The key through which WQEs are read.
        0x04 => pub key: U32,
        /// The index of the doorbell record.
        0x08 => pub record: U32,
        0x0c => pub shape: SrqShape,
        /// The address of the first WQE.
        0x10 => pub start: U64,
        0x18 => pub pd: Number,
        /// An event comes when fewer WQEs than this are left. The card then sets it to 0.
        0x1c => pub limit: U16,
        0x1e => pub posted: U16,
        0x20 => pub reserved0: U16,
        0x22 => pub counter: U16,
        0x24 => pub reserved1: [u8; 12],
    }

    pub struct TavorSrqContext: 32 {
        /// The top half of every WQE address.
        0x00 => pub wqe_base_high: U32,
        /// The size of every WQE, in units of 16 bytes.
        0x04 => pub units: U32,
        0x08 => pub pd: Number,
        0x0c => pub key: U32,
        0x10 => pub uar: Number,
        0x14 => pub limit: U16,
        0x16 => pub posted: U16,
        0x18 => pub reserved: U64,
    }
}

dword! {
    pub struct SrqIdentity {
        #[bits(24)] pub number: u32,
        #[bits(4)] pub log_depth: u8,
        #[bits(4)] pub state: u8,
    }

    pub struct SrqShape {
        #[bits(24)] pub uar: u32,
        #[bits(5)] __: u8,
        /// 16 bytes shifted left by this.
        #[bits(3)] pub stride: u8,
    }
}

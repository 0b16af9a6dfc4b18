//! What the driver and the card exchange.
//!
//! "Mem-free" is the MT25204 and the MT25208 in native mode, which keep their context tables in
//! host memory (ICM). "Tavor" is the MT23108 and the MT25208 in compatibility mode.

pub mod command;
pub mod cq;
pub mod doorbell;
pub mod eq;
pub mod init;
pub mod memory;
pub mod multicast;
mod packed;
pub mod pci;
pub mod qp;
pub mod query;
pub mod registers;
pub mod srq;
pub mod tavor;
pub mod wqe;

/// The unit of context memory, firmware memory, mailboxes and doorbell pages.
pub const PAGE_SIZE: usize = 4096;

/// The top bit of a CQE's or EQE's last byte: set while the card may fill the entry.
///
/// It is not a phase bit. Software sets it at creation and again after reading each entry.
pub const OWNED_BY_CARD: u8 = 0x80;

dword! {
    /// A 24-bit number (of a QP, CQ or PD, or a PSN) in a dword of its own.
    pub struct Number {
        #[bits(24)]
        pub value: u32,
        __: u8,
    }
}

impl Number {
    pub const MASK: u32 = 0xff_ffff;

    /// Keeps the low 24 bits of `value`.
    #[inline]
    pub const fn of(value: u32) -> Self {
        Self::new().with_value(value & Self::MASK)
    }
}

//! Memory protection (MPT) and translation (MTT) entries, and keys.

use zerocopy::big_endian::{U32, U64};

use super::Number;

/// Set in every valid MTT entry, which is otherwise a page's big-endian bus address.
pub const MTT_PRESENT: u64 = 1;
pub const MTT_ENTRY_SIZE: usize = 8;
/// MTT entries are allotted in segments of this many bytes.
pub const MTT_SEGMENT_SIZE: usize = 64;
pub const MTTS_PER_COMMAND: usize = 510;

/// The MPT status in which software owns the entry, and which SW2HW_MPT is given.
pub const MPT_OWNED_BY_SOFTWARE: u8 = 0xf;

layout! {
    /// A memory region or window.
    pub struct MptEntry: 64 {
        0x00 => pub flags: MptFlags,
        /// Pages are 4 KiB shifted left by this, which is under 20.
        0x04 => pub page_shift: U32,
        /// The table key, whose low bits index the MPT. See [`wire_key`].
        0x08 => pub key: U32,
        0x0c => pub pd: Number,
        0x10 => pub start: U64,
        0x18 => pub length: U64,
        /// Of a bound window: its region's key.
        0x20 => pub region_key: U32,
        0x24 => pub window_count: U32,
        0x28 => pub window_limit: U32,
        /// Absolute, as Linux gives it; the manufacturer's header calls it relative to the table.
        0x2c => pub mtt_address: U64,
        0x34 => pub reserved: [u8; 12],
    }

    /// The input of WRITE_MTT. The in-modifier counts the entries, and is even: an odd number is
    /// padded with a zero entry, which is written too.
    pub struct WriteMtt: 0x1000 {
        /// Of the first entry, the table's base included.
        0x00 => pub address: U64,
        0x08 => pub reserved: U64,
        0x10 => pub entries: [U64; MTTS_PER_COMMAND],
    }
}

dword! {
    pub struct MptFlags {
        __: u8,
        /// Clear for a window.
        pub region: bool,
        /// Addresses are bus addresses, and there are no MTT entries.
        pub physical: bool,
        pub local_read: bool,
        pub local_write: bool,
        pub remote_read: bool,
        pub remote_write: bool,
        pub atomic: bool,
        pub bindable: bool,
        __: bool,
        /// Mandatory for regions on Tavor. Linux sets it on every card.
        pub memory_space: bool,
        #[bits(10)] __: u16,
        #[bits(4)] pub status: u8,
    }
}

/// Mem-free: the key in WQEs, contexts and packets, given the key in the MPT. On Tavor the two
/// are the same.
#[inline]
pub const fn wire_key(table_key: u32) -> u32 {
    table_key.rotate_left(8)
}

/// The inverse of [`wire_key`].
#[inline]
pub const fn table_key(wire_key: u32) -> u32 {
    wire_key.rotate_right(8)
}

/// Makes a table key obey the MT25204's rule: bit 23 repeats bit 3, and no higher bit is set.
pub const fn sinai_key(table_key: u32) -> u32 {
    let low = table_key % (1 << 23);
    if low & (1 << 3) == 0 { low } else { low + (1 << 23) }
}

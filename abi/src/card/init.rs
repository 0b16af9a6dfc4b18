//! The mailboxes that start the card and its ports.

use zerocopy::big_endian::{U16, U32, U64};

use super::PAGE_SIZE;

/// Bytes in an entry of the responder's read table (RDB).
pub const READ_ENTRY_SIZE: u64 = 32;

layout! {
    /// One block in the mailbox of MAP_FA, MAP_ICM_AUX and MAP_ICM.
    ///
    /// A block is zeroed, and aligned to its own size on the bus and in ICM.
    pub struct PageMapping: 16 {
        /// Used by MAP_ICM alone.
        0 => pub icm_address: U64,
        /// The low 12 bits hold log2 of the number of pages.
        8 => pub bus_address_and_size: U64,
    }

    /// The address of a context table, with log2 of its entries in the low five bits.
    pub struct TableBase: 8 {
        0 => raw: U64,
    }

    /// The input of INIT_HCA: where each context table lies, in ICM or in card memory.
    pub struct InitHca: 0x200 {
        0x000 => pub reserved0: [u8; 12],
        /// 1 on the MT25204 promises that keys follow [`sinai_key`](super::memory::sinai_key).
        0x00c => pub sinai_keys: U32,
        0x010 => pub reserved1: U32,
        0x014 => pub flags: InitHcaFlags,
        0x018 => pub reserved2: [u8; 0x18],
        0x030 => pub qps: TableBase,
        0x038 => pub reserved3: U64,
        0x040 => pub ees: TableBase,
        0x048 => pub srqs: TableBase,
        0x050 => pub cqs: TableBase,
        0x058 => pub reserved4: U64,
        0x060 => pub extended_qps: U64,
        0x068 => pub reserved5: U64,
        0x070 => pub extended_ees: U64,
        0x078 => pub reserved6: U64,
        0x080 => pub eqs: TableBase,
        0x088 => pub reserved7: U64,
        0x090 => pub reads: U64,
        0x098 => pub reserved8: [u8; 0x28],
        0x0c0 => pub multicast: U64,
        0x0c8 => pub reserved9: [u8; 10],
        0x0d2 => pub log_multicast_entry_size: U16,
        0x0d4 => pub reserved10: U16,
        0x0d6 => pub multicast_hash_size: U16,
        0x0d8 => pub reserved11: [u8; 3],
        0x0db => pub log_multicast_entries: u8,
        0x0dc => pub reserved12: [u8; 0x14],
        0x0f0 => pub mpts: U64,
        0x0f8 => pub reserved13: u8,
        /// Tavor: an MTT segment is 64 bytes shifted left by this.
        0x0f9 => pub mtt_segment_shift: u8,
        0x0fa => pub reserved14: u8,
        0x0fb => pub log_mpts: u8,
        0x0fc => pub reserved15: U32,
        0x100 => pub mtts: U64,
        0x108 => pub reserved16: [u8; 0x21],
        /// Mem-free: log2 of the pages of doorbell records for each UAR.
        0x129 => pub log_uar_context_pages: u8,
        /// Mem-free.
        0x12a => pub log_uars: u8,
        /// A UAR is 4 KiB shifted left by this.
        0x12b => pub uar_page_shift: u8,
        0x12c => pub reserved17: U32,
        0x130 => pub uar_scratch: U64,
        /// Mem-free.
        0x138 => pub uar_contexts: U64,
        0x140 => pub reserved18: [u8; 0xc0],
    }

    /// The input of INIT_IB, which starts a port's link.
    pub struct InitPort: 0x38 {
        0x00 => pub flags: InitPortFlags,
        0x04 => pub reserved0: U16,
        0x06 => pub gids: U16,
        0x08 => pub reserved1: U16,
        0x0a => pub pkeys: U16,
        0x0c => pub reserved2: U32,
        0x10 => pub port_guid: U64,
        0x18 => pub node_guid: U64,
        0x20 => pub system_guid: U64,
        0x28 => pub reserved3: [u8; 16],
    }

    /// The input of SET_IB.
    pub struct SetPort: 0x40 {
        0x00 => pub flags: SetPortFlags,
        /// Replaces PortInfo's capability mask.
        0x04 => pub capability_mask: U32,
        0x08 => pub system_guid: U64,
        0x10 => pub reserved: [u8; 0x30],
    }
}

dword! {
    pub struct InitHcaFlags {
        /// Refuse a datagram whose address vector names another port than its QP.
        pub check_ud_port: bool,
        /// The byte order of the words that atomics act on.
        pub big_endian_host: bool,
        #[bits(30)] __: u32,
    }

    pub struct InitPortFlags {
        #[bits(4)] __: u8,
        #[bits(4)] pub vl_cap: u8,
        #[bits(4)] pub width_cap: u8,
        #[bits(4)] pub mtu_cap: u8,
        pub set_port_guid: bool,
        pub set_node_guid: bool,
        pub set_system_guid: bool,
        #[bits(13)] __: u16,
    }

    pub struct SetPortFlags {
        pub reset_qkey_violations: bool,
        #[bits(17)] __: u32,
        pub set_system_guid: bool,
        #[bits(13)] __: u16,
    }
}

impl PageMapping {
    /// As many as fit in a mailbox.
    pub const PER_COMMAND: usize = PAGE_SIZE / size_of::<Self>();

    pub const fn new(icm_address: u64, bus_address: u64, log_pages: u32) -> Self {
        Self {
            icm_address: U64::new(icm_address),
            bus_address_and_size: U64::new(bus_address | log_pages as u64),
        }
    }

    pub const fn bus_address(&self) -> u64 {
        self.bus_address_and_size.get() & !(PAGE_SIZE as u64 - 1)
    }

    pub const fn log_pages(&self) -> u32 {
        (self.bus_address_and_size.get() % PAGE_SIZE as u64) as u32
    }
}

impl TableBase {
    const LOG_MASK: u64 = 0x1f;

    pub const fn new(address: u64, log_entries: u8) -> Self {
        Self { raw: U64::new(address | log_entries as u64) }
    }

    pub const fn address(&self) -> u64 {
        self.raw.get() & !Self::LOG_MASK
    }

    pub const fn log_entries(&self) -> u8 {
        (self.raw.get() & Self::LOG_MASK) as u8
    }
}

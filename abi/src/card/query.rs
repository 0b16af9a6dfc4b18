//! What firmware reports about itself and the card.

use zerocopy::big_endian::{U16, U32, U64};

layout! {
    /// The reply to QUERY_FW.
    pub struct FirmwareInfo: 0x100 {
        /// Mem-free: pages of host memory that firmware needs.
        0x00 => pub pages: U16,
        0x02 => pub major: U16,
        0x04 => pub subminor: U16,
        0x06 => pub minor: U16,
        0x08 => pub reserved0: [u8; 7],
        0x0f => pub log_max_commands: u8,
        /// Bit 0: commands may be posted by doorbell.
        0x10 => pub command_doorbell_flags: U32,
        0x14 => pub reserved1: [u8; 12],
        /// Mem-free: the interrupt-clear register. Tavor: where firmware starts in card memory.
        0x20 => pub interrupt_clear_or_start: U64,
        /// Tavor: where firmware ends in card memory.
        0x28 => pub end: U64,
        0x30 => pub error_buffer: U64,
        0x38 => pub error_buffer_dwords: U32,
        0x3c => pub reserved2: U32,
        0x40 => pub eq_arm: U64,
        0x48 => pub eq_consumer: U64,
        0x50 => pub command_doorbell_offsets: [U16; 8],
        0x60 => pub command_doorbell_base: U64,
        0x68 => pub reserved3: [u8; 0x98],
    }

    /// The reply to QUERY_DDR and to ENABLE_LAM: the card's own memory.
    pub struct CardMemory: 0x100 {
        0x00 => pub start: U64,
        /// The last byte.
        0x08 => pub end: U64,
        0x10 => pub reserved0: [u8; 3],
        /// Bit 4: hidden from the host.
        0x13 => pub info: u8,
        0x14 => pub reserved1: [u8; 0xec],
    }

    /// The reply to QUERY_ADAPTER.
    pub struct AdapterInfo: 0x100 {
        /// Tavor only, as are the next two.
        0x00 => pub vendor_id: U32,
        0x04 => pub device_id: U32,
        0x08 => pub revision: U32,
        0x0c => pub reserved0: U32,
        0x10 => pub intx_pin: u8,
        0x11 => pub reserved1: [u8; 15],
        0x20 => pub vendor_data: [u8; 0xd0],
        /// Text, with the bytes of each dword reversed.
        0xf0 => pub board_id: [U32; 4],
    }

    /// The reply to QUERY_DEV_LIM. Fields named `log_` are powers of two.
    pub struct DeviceLimits: 0x100 {
        0x00 => pub reserved0: [u8; 0x10],
        0x10 => pub qps: QpLimits,
        0x14 => pub srqs: SrqLimits,
        0x18 => pub cqs: CqLimits,
        0x1c => pub eqs: EqLimits,
        0x20 => pub translation: TranslationLimits,
        0x24 => pub reserved1: [u8; 3],
        0x27 => pub log_max_address_vectors: u8,
        0x28 => pub reads: ReadLimits,
        0x2c => pub reserved2: [u8; 3],
        0x2f => pub log_max_reads_in_all: u8,
        0x30 => pub reserved3: U32,
        0x34 => pub ports: PortLimits,
        0x38 => pub gids: GidLimits,
        0x3c => pub pkeys: PkeyLimits,
        0x40 => pub reserved4: U32,
        /// See [`Capabilities`].
        0x44 => pub flags: U32,
        0x48 => pub uars: UarLimits,
        0x4c => pub reserved5: U32,
        0x50 => pub send_wqe: WqeLimits,
        /// Mem-free only.
        0x54 => pub receive_wqe: WqeLimits,
        0x58 => pub reserved6: [u8; 8],
        0x60 => pub multicast: MulticastLimits,
        0x64 => pub pds: PdLimits,
        0x68 => pub reserved7: [u8; 0x18],
        0x80 => pub ee_entry_size: U16,
        0x82 => pub qp_entry_size: U16,
        0x84 => pub extended_ee_entry_size: U16,
        0x86 => pub extended_qp_entry_size: U16,
        0x88 => pub eq_entry_size: U16,
        0x8a => pub cq_entry_size: U16,
        0x8c => pub srq_entry_size: U16,
        0x8e => pub uar_scratch_entry_size: U16,
        /// Mem-free only, as is all that follows.
        0x90 => pub mtt_entry_size: U16,
        0x92 => pub mpt_entry_size: U16,
        0x94 => pub reserved8: [u8; 12],
        0xa0 => pub max_icm_size: U64,
        0xa8 => pub reserved9: [u8; 0x58],
    }
}

dword! {
    pub struct QpLimits {
        #[bits(5)] pub log_max: u8,
        #[bits(3)] __: u8,
        #[bits(4)] pub log_reserved: u8,
        #[bits(4)] __: u8,
        pub log_max_depth: u8,
        pub log_max_srq_depth: u8,
    }

    pub struct SrqLimits {
        #[bits(5)] pub log_max_ees: u8,
        #[bits(3)] __: u8,
        #[bits(4)] pub log_reserved_ees: u8,
        #[bits(4)] __: u8,
        #[bits(5)] pub log_max: u8,
        #[bits(7)] __: u8,
        #[bits(4)] pub log_reserved: u8,
    }

    pub struct CqLimits {
        #[bits(5)] pub log_max: u8,
        #[bits(3)] __: u8,
        #[bits(4)] pub log_reserved: u8,
        #[bits(4)] __: u8,
        pub log_max_entries: u8,
        __: u8,
    }

    pub struct EqLimits {
        #[bits(3)] pub log_max: u8,
        #[bits(5)] __: u8,
        /// A logarithm to Linux, a plain count to the manufacturer's headers. The former is larger.
        #[bits(4)] pub log_reserved: u8,
        #[bits(4)] __: u8,
        #[bits(6)] pub log_max_mpts: u8,
        #[bits(10)] __: u16,
    }

    pub struct TranslationLimits {
        #[bits(6)] pub log_max_mtt_segments: u8,
        #[bits(2)] __: u8,
        #[bits(4)] pub log_reserved_mpts: u8,
        #[bits(4)] __: u8,
        pub log_max_region_size: u8,
        #[bits(4)] __: u8,
        /// Entries on mem-free cards, segments on Tavor.
        #[bits(4)] pub log_reserved_mtts: u8,
    }

    /// RDMA reads and atomics that one QP may have under way.
    pub struct ReadLimits {
        #[bits(6)] pub log_max_as_responder: u8,
        #[bits(10)] __: u16,
        #[bits(6)] pub log_max_as_requester: u8,
        #[bits(10)] __: u16,
    }

    pub struct PortLimits {
        #[bits(4)] pub count: u8,
        #[bits(4)] pub vl_cap: u8,
        #[bits(4)] pub width_cap: u8,
        #[bits(4)] pub mtu_cap: u8,
        #[bits(5)] pub ack_delay: u8,
        #[bits(11)] __: u16,
    }

    pub struct GidLimits {
        #[bits(4)] pub log_max: u8,
        #[bits(28)] __: u32,
    }

    pub struct PkeyLimits {
        #[bits(4)] pub log_max: u8,
        #[bits(12)] __: u16,
        /// Bit `n` is set if static-rate code `n` works. Old firmware leaves all clear.
        pub static_rates: u16,
    }

    pub struct UarLimits {
        pub log_min_page_size: u8,
        __: u8,
        #[bits(6)] pub log_total_mib: u8,
        #[bits(6)] __: u8,
        #[bits(4)] pub reserved: u8,
    }

    pub struct WqeLimits {
        pub max_size: u16,
        pub max_segments: u8,
        __: u8,
    }

    pub struct MulticastLimits {
        pub log_max_groups: u8,
        #[bits(4)] pub reserved_groups: u8,
        #[bits(4)] __: u8,
        pub log_max_members: u8,
        __: u8,
    }

    pub struct PdLimits {
        __: u16,
        #[bits(6)] pub log_max: u8,
        #[bits(6)] __: u8,
        #[bits(4)] pub reserved: u8,
    }
}

bitflags::bitflags! {
    /// The flags of [`DeviceLimits`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Capabilities: u32 {
        const RC = 1 << 0;
        const UC = 1 << 1;
        const UD = 1 << 2;
        const SRQ = 1 << 6;
        const BAD_PKEY_COUNTER = 1 << 8;
        const BAD_QKEY_COUNTER = 1 << 9;
        const MEMORY_WINDOWS = 1 << 16;
        const PATH_MIGRATION = 1 << 17;
        const ATOMICS = 1 << 18;
        const UD_PORT_CHECK = 1 << 20;
        const UD_MULTICAST = 1 << 21;
    }
}

impl CardMemory {
    /// The bit of `info` that says that there is no BAR 4.
    pub const HIDDEN: u8 = 1 << 4;
}

impl AdapterInfo {
    /// The board ID as NUL-padded text. Topspin's cards keep theirs in the vendor data.
    pub fn board_id_text(&self) -> [u8; 16] {
        const TOPSPIN: u16 = 0x05ad;
        let mut text = [0; 16];
        let signed_first = self.vendor_data[..2] == TOPSPIN.to_be_bytes();
        if signed_first && self.board_id[3].get() as u16 == TOPSPIN {
            text.copy_from_slice(&self.vendor_data[0x20..0x30]);
        } else {
            for (chunk, dword) in text.chunks_exact_mut(4).zip(self.board_id) {
                chunk.copy_from_slice(&dword.get().to_le_bytes());
            }
        }
        text
    }
}

//! The Notice attribute, which a trap carries.

use open_enum::open_enum;
use zerocopy::big_endian::{U16, U32, U64};

use super::mad::Method;
use crate::card::Number;

layout! {
    /// As in an SMP. Other classes follow it with the issuer's GID.
    pub struct Notice: 64 {
        0x00 => pub origin: NoticeOrigin,
        /// A [`Trap`], or in a vendor's notice a device ID.
        0x04 => pub trap_number: U16,
        0x06 => pub issuer_lid: U16,
        0x08 => pub toggle_and_count: U16,
        /// Laid out as the [`Trap`] says.
        0x0a => pub details: [u8; 54],
    }

    pub struct LinkChange: 54 {
        0x00 => pub switch_lid: U16,
        0x02 => pub reserved: [u8; 52],
    }

    pub struct LocalChange: 54 {
        0x00 => pub reserved0: U16,
        0x02 => pub lid: U16,
        0x04 => pub reserved1: u8,
        /// 1 if `change_flags` names changes besides the mask's.
        0x05 => pub other_changes: u8,
        0x06 => pub capability_mask: U32,
        /// Bit 0 is the node description, 1 the enabled widths and 2 the enabled speeds.
        0x0a => pub change_flags: U16,
        0x0c => pub reserved2: [u8; 42],
    }

    /// The SMP that had the wrong M_Key.
    pub struct MKeyViolation: 54 {
        0x00 => pub reserved0: U16,
        0x02 => pub source_lid: U16,
        0x04 => pub directed_source_lid: U16,
        0x06 => pub method: Method,
        0x07 => pub reserved1: u8,
        0x08 => pub attribute_id: U16,
        0x0a => pub modifier: U32,
        0x0e => pub m_key: U64,
        0x16 => pub reserved2: u8,
        /// Bit 7: the SMP was directed. Bit 6: its path is cut short here. Below them, its hops.
        0x17 => pub route: u8,
        0x18 => pub return_path: [u8; 30],
    }

    /// The packet that had the wrong P_Key or Q_Key. The GIDs are zero if it had no GRH.
    pub struct KeyViolation: 54 {
        0x00 => pub reserved0: U16,
        0x02 => pub source_lid: U16,
        0x04 => pub destination_lid: U16,
        /// A P_Key is in the low half.
        0x06 => pub key: U32,
        0x0a => pub source: ViolationSource,
        0x0e => pub destination_qp: Number,
        0x12 => pub source_gid: [u8; 16],
        0x22 => pub destination_gid: [u8; 16],
        0x32 => pub reserved1: U32,
    }
}

dword! {
    pub struct NoticeOrigin {
        /// The issuer's node type, or in a vendor's notice a vendor ID.
        #[bits(24)] pub producer: u32,
        #[bits(7)] pub kind: NoticeKind,
        /// The standard defines it, and not a vendor.
        pub generic: bool,
    }

    pub struct ViolationSource {
        #[bits(24)] pub qp: u32,
        #[bits(4)] __: u8,
        #[bits(4)] pub service_level: u8,
    }
}

code! {
    pub enum NoticeKind {
        Fatal = 0,
        Urgent = 1,
        Security = 2,
        SubnetManagement = 3,
        Informational = 4,
        Empty = 0x7f,
    }
}

/// What a generic notice is about.
#[open_enum]
#[derive(Clone, Copy, Debug, Hash)]
#[repr(u16)]
pub enum Trap {
    /// With a [`LinkChange`].
    LinkChange = 128,
    /// With a [`LocalChange`].
    LocalChange = 144,
    /// With an [`MKeyViolation`].
    BadMKey = 256,
    /// With a [`KeyViolation`], as is the next.
    BadPkey = 257,
    BadQkey = 258,
}

impl Notice {
    pub const fn trap(&self) -> Trap {
        Trap(self.trap_number.get())
    }
}

//! The subnet administration class: path records and multicast membership.

use zerocopy::big_endian::{U16, U32, U64};

use super::mad::MadHeader;

pub const CLASS_VERSION: u8 = 2;
/// Attribute IDs.
pub const CLASS_PORT_INFO: u16 = 0x01;
pub const PATH_RECORD: u16 = 0x35;
pub const MEMBER_RECORD: u16 = 0x38;
/// A bit of [`ClassSummary::capabilities`].
pub const SUPPORTS_MULTICAST: u16 = 1 << 9;

/// This class's own values of [`MadHeader::status`].
pub mod status {
    pub const NO_RESOURCES: u16 = 1 << 8;
    pub const INVALID_REQUEST: u16 = 2 << 8;
    pub const NO_RECORDS: u16 = 3 << 8;
    pub const TOO_MANY_RECORDS: u16 = 4 << 8;
    pub const INVALID_GID: u16 = 5 << 8;
    pub const INSUFFICIENT_COMPONENTS: u16 = 6 << 8;
    pub const DENIED: u16 = 7 << 8;
}

/// Bits of [`MemberRoute::join_state`].
pub mod join {
    pub const FULL: u8 = 1;
    pub const NON_MEMBER: u8 = 2;
    pub const SEND_ONLY: u8 = 4;
    pub const SEND_ONLY_FULL: u8 = 8;
}

layout! {
    pub struct SaMad: 256 {
        0x00 => pub header: MadHeader,
        /// For replies of several packets. It is zero in any other.
        0x18 => pub multi_packet: [u8; 12],
        0x24 => pub sm_key: U64,
        /// The size of a record in a reply, in units of 8 bytes.
        0x2c => pub record_stride: U16,
        0x2e => pub reserved: U16,
        /// Which of the record's fields count: [`PathComponents`] or [`MemberComponents`].
        0x30 => pub components: U64,
        0x38 => pub data: [u8; 200],
    }

    /// What an administrator can do (ClassPortInfo).
    pub struct ClassSummary: 72 {
        0x00 => pub base_version: u8,
        0x01 => pub class_version: u8,
        0x02 => pub capabilities: U16,
        0x04 => pub more: ClassCapabilities,
        /// Where to send requests instead, and where traps go.
        0x08 => pub redirection: [u8; 64],
    }

    pub struct PathRecord: 64 {
        0x00 => pub service_id: U64,
        0x08 => pub destination_gid: [u8; 16],
        0x18 => pub source_gid: [u8; 16],
        0x28 => pub destination_lid: U16,
        0x2a => pub source_lid: U16,
        0x2c => pub route: PathRoute,
        0x30 => pub class: PathClass,
        /// A class of service above the four bits of the service level.
        0x34 => pub quality: U16,
        0x36 => pub mtu: Selected,
        /// See [`rate_mbps`].
        0x37 => pub rate: Selected,
        /// 4.096 µs shifted left by this.
        0x38 => pub packet_life: Selected,
        0x39 => pub preference: u8,
        0x3a => pub reserved: [u8; 6],
    }

    /// A port's membership of a multicast group (MCMemberRecord).
    pub struct MemberRecord: 56 {
        0x00 => pub group_gid: [u8; 16],
        0x10 => pub port_gid: [u8; 16],
        0x20 => pub qkey: U32,
        0x24 => pub lid: U16,
        0x26 => pub mtu: Selected,
        0x27 => pub traffic_class: u8,
        0x28 => pub pkey: U16,
        0x2a => pub rate: Selected,
        0x2b => pub packet_life: Selected,
        0x2c => pub class: MemberClass,
        0x30 => pub route: MemberRoute,
        0x34 => pub reserved: U32,
    }

    /// A value of six bits, under a [`Selector`] that says how a query means it.
    pub struct Selected: 1 {
        0 => pub bits: u8,
    }
}

dword! {
    pub struct ClassCapabilities {
        /// 4.096 µs shifted left by this.
        #[bits(5)] pub response_time: u8,
        #[bits(12)] __: u16,
        pub send_only_full_members: bool,
        #[bits(14)] __: u16,
    }

    pub struct PathRoute {
        pub hop_limit: u8,
        #[bits(20)] pub flow_label: u32,
        #[bits(3)] __: u8,
        pub raw_traffic: bool,
    }

    pub struct PathClass {
        pub pkey: u16,
        #[bits(7)] pub paths: u8,
        pub reversible: bool,
        pub traffic_class: u8,
    }

    pub struct MemberClass {
        pub hop_limit: u8,
        #[bits(20)] pub flow_label: u32,
        #[bits(4)] pub service_level: u8,
    }

    pub struct MemberRoute {
        #[bits(23)] __: u32,
        pub proxy: bool,
        /// See [`join`].
        #[bits(4)] pub join_state: u8,
        #[bits(4)] pub scope: u8,
    }
}

code! {
    pub enum Selector {
        GreaterThan = 0,
        LessThan = 1,
        Exactly = 2,
        Best = 3,
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct PathComponents: u64 {
        const SERVICE_ID = 0b11;
        const DESTINATION_GID = 1 << 2;
        const SOURCE_GID = 1 << 3;
        const DESTINATION_LID = 1 << 4;
        const SOURCE_LID = 1 << 5;
        const RAW_TRAFFIC = 1 << 6;
        const FLOW_LABEL = 1 << 8;
        const HOP_LIMIT = 1 << 9;
        const TRAFFIC_CLASS = 1 << 10;
        const REVERSIBLE = 1 << 11;
        const PATHS = 1 << 12;
        const PKEY = 1 << 13;
        const QOS_CLASS = 1 << 14;
        const SERVICE_LEVEL = 1 << 15;
        const MTU_SELECTOR = 1 << 16;
        const MTU = 1 << 17;
        const RATE_SELECTOR = 1 << 18;
        const RATE = 1 << 19;
        const PACKET_LIFE_SELECTOR = 1 << 20;
        const PACKET_LIFE = 1 << 21;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct MemberComponents: u64 {
        const GROUP_GID = 1 << 0;
        const PORT_GID = 1 << 1;
        const QKEY = 1 << 2;
        const LID = 1 << 3;
        const MTU_SELECTOR = 1 << 4;
        const MTU = 1 << 5;
        const TRAFFIC_CLASS = 1 << 6;
        const PKEY = 1 << 7;
        const RATE_SELECTOR = 1 << 8;
        const RATE = 1 << 9;
        const PACKET_LIFE_SELECTOR = 1 << 10;
        const PACKET_LIFE = 1 << 11;
        const SERVICE_LEVEL = 1 << 12;
        const FLOW_LABEL = 1 << 13;
        const HOP_LIMIT = 1 << 14;
        const SCOPE = 1 << 15;
        const JOIN_STATE = 1 << 16;
        const PROXY = 1 << 17;
    }
}

/// Each rate's code and its Mb/s, slowest first.
pub const RATES: [(u8, u32); 9] = [
    (2, 2500),
    (5, 5000),
    (3, 10_000),
    (6, 20_000),
    (4, 30_000),
    (7, 40_000),
    (8, 60_000),
    (9, 80_000),
    (10, 120_000),
];

/// `None` for the codes of links that are newer, and faster, than these cards.
pub fn rate_mbps(code: u8) -> Option<u32> {
    RATES.into_iter().find(|&(known, _)| known == code).map(|(_, mbps)| mbps)
}

impl Selected {
    pub const fn exactly(value: u8) -> Self {
        Self { bits: Selector::Exactly.0 << 6 | value & 0x3f }
    }

    pub const fn selector(self) -> Selector {
        Selector(self.bits >> 6)
    }

    pub const fn value(self) -> u8 {
        self.bits & 0x3f
    }
}

impl PathRecord {
    pub const fn service_level(&self) -> u8 {
        self.quality.get() as u8 & 0xf
    }
}

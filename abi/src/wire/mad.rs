//! Management datagrams (MADs), and the subnet management attributes of a channel adapter.

use open_enum::open_enum;
use zerocopy::big_endian::{U16, U32, U64};

use crate::card::Number;

pub const MAD_SIZE: usize = 256;
pub const BASE_VERSION: u8 = 1;
pub const SMP_CLASS_VERSION: u8 = 1;
/// The Q_Key of QP1. QP0's is 0.
pub const QP1_QKEY: u32 = 0x8001_0000;
/// [`NodeInfo::node_type`] of a channel adapter, a switch and a router.
pub const NODE_CHANNEL_ADAPTER: u8 = 1;
pub const NODE_SWITCH: u8 = 2;
pub const NODE_ROUTER: u8 = 3;

/// Values and bits of [`MadHeader::status`].
pub mod status {
    pub const OK: u16 = 0;
    pub const BUSY: u16 = 1;
    pub const BAD_VERSION: u16 = 1 << 2;
    pub const UNSUPPORTED_METHOD: u16 = 2 << 2;
    pub const UNSUPPORTED_ATTRIBUTE: u16 = 3 << 2;
    pub const INVALID_VALUE: u16 = 7 << 2;
    /// The direction bit of a directed-route SMP: set on the way back.
    pub const RETURNING: u16 = 1 << 15;
}

layout! {
    /// The start of every MAD.
    pub struct MadHeader: 24 {
        0x00 => pub base_version: u8,
        0x01 => pub class: Class,
        0x02 => pub class_version: u8,
        0x03 => pub method: Method,
        /// See [`status`].
        0x04 => pub status: U16,
        /// Of a directed-route SMP, as is the count.
        0x06 => pub hop_pointer: u8,
        0x07 => pub hop_count: u8,
        0x08 => pub transaction: U64,
        /// An [`Attribute`].
        0x10 => pub attribute_id: U16,
        0x12 => pub reserved: U16,
        0x14 => pub modifier: U32,
    }

    /// A MAD of any class.
    pub struct Mad: 256 {
        0x00 => pub header: MadHeader,
        0x18 => pub data: [u8; 232],
    }

    /// A subnet management packet. A LID-routed one leaves the LIDs and paths zero.
    pub struct Smp: 256 {
        0x00 => pub header: MadHeader,
        0x18 => pub m_key: U64,
        0x20 => pub directed_source_lid: U16,
        0x22 => pub directed_destination_lid: U16,
        0x24 => pub reserved: [u8; 28],
        0x40 => pub data: [u8; 64],
        /// The port by which to leave at each hop, from index 1.
        0x80 => pub initial_path: [u8; 64],
        /// The port by which it arrived at each hop, from index 1.
        0xc0 => pub return_path: [u8; 64],
    }

    pub struct NodeInfo: 64 {
        0x00 => pub base_version: u8,
        0x01 => pub class_version: u8,
        0x02 => pub node_type: u8,
        0x03 => pub ports: u8,
        0x04 => pub system_guid: U64,
        0x0c => pub node_guid: U64,
        0x14 => pub port_guid: U64,
        0x1c => pub pkeys: U16,
        0x1e => pub device_id: U16,
        0x20 => pub revision: U32,
        0x24 => pub origin: NodeOrigin,
        0x28 => pub reserved: [u8; 24],
    }

    /// In a Set, 0 leaves a state, an enabled width or speed, or the operational VLs as they are.
    pub struct PortInfo: 64 {
        0x00 => pub m_key: U64,
        0x08 => pub gid_prefix: U64,
        0x10 => pub lid: U16,
        0x12 => pub sm_lid: U16,
        /// See [`PortCapabilities`].
        0x14 => pub capability_mask: U32,
        0x18 => pub diagnostic_code: U16,
        0x1a => pub m_key_lease: U16,
        0x1c => pub local_port: u8,
        /// Widths are bits: 1 is 1X, 2 is 4X, 4 is 8X and 8 is 12X.
        0x1d => pub width_enabled: u8,
        0x1e => pub width_supported: u8,
        0x1f => pub width_active: u8,
        0x20 => pub link: PortLink,
        0x24 => pub lanes: PortLanes,
        0x28 => pub operation: PortOperation,
        0x2c => pub m_key_violations: U16,
        0x2e => pub pkey_violations: U16,
        0x30 => pub subnet: PortSubnet,
        0x34 => pub thresholds: PortThresholds,
        0x38 => pub round_trip_latency: Number,
        0x3c => pub reserved: U32,
    }

    pub struct SmInfo: 64 {
        0x00 => pub guid: U64,
        0x08 => pub sm_key: U64,
        0x10 => pub activity_count: U32,
        0x14 => pub standing: SmStanding,
        0x18 => pub reserved: [u8; 40],
    }
}

dword! {
    pub struct NodeOrigin {
        #[bits(24)] pub vendor_id: u32,
        /// The port by which the request came in.
        pub local_port: u8,
    }

    /// Speeds are bits: 1 is 2.5, 2 is 5 and 4 is 10 Gb/s a lane.
    pub struct PortLink {
        #[bits(4)] pub speed_enabled: u8,
        #[bits(4)] pub speed_active: u8,
        /// The port answers to 2^`lmc` LIDs.
        #[bits(3)] pub lmc: u8,
        #[bits(3)] __: u8,
        #[bits(2)] pub m_key_protection: u8,
        #[bits(4)] pub down_default: PhysicalState,
        #[bits(4)] pub physical_state: PhysicalState,
        #[bits(4)] pub state: PortState,
        #[bits(4)] pub speed_supported: u8,
    }

    pub struct PortLanes {
        pub arbitration_high_cap: u8,
        pub high_limit: u8,
        #[bits(4)] pub init_type: u8,
        /// 1 is one data VL, 2 is two, 3 is four and 4 is eight.
        #[bits(4)] pub vl_cap: u8,
        #[bits(4)] pub sm_service_level: u8,
        /// The active MTU: 1 is 256 bytes, 4 is 2048.
        #[bits(4)] pub neighbor_mtu: u8,
    }

    pub struct PortOperation {
        pub filter_raw_outbound: bool,
        pub filter_raw_inbound: bool,
        pub enforce_partitions_outbound: bool,
        pub enforce_partitions_inbound: bool,
        #[bits(4)] pub operational_vls: u8,
        #[bits(5)] pub head_of_queue_life: u8,
        #[bits(3)] pub vl_stall_count: u8,
        #[bits(4)] pub mtu_cap: u8,
        #[bits(4)] pub init_type_reply: u8,
        pub arbitration_low_cap: u8,
    }

    pub struct PortSubnet {
        /// 4.096 µs shifted left by this.
        #[bits(5)] pub timeout: u8,
        #[bits(2)] __: u8,
        pub client_reregister: bool,
        pub guid_cap: u8,
        pub qkey_violations: u16,
    }

    pub struct PortThresholds {
        pub max_credit_hint: u16,
        #[bits(4)] pub overrun_errors: u8,
        #[bits(4)] pub physical_errors: u8,
        /// 4.096 µs shifted left by this.
        #[bits(5)] pub response_time: u8,
        #[bits(3)] __: u8,
    }

    pub struct SmStanding {
        #[bits(24)] __: u32,
        #[bits(4)] pub state: SmState,
        #[bits(4)] pub priority: u8,
    }
}

code! {
    pub enum Class {
        LidRouted = 0x01,
        SubnetAdministration = 0x03,
        Performance = 0x04,
        Baseboard = 0x05,
        Communication = 0x07,
        Vendor9 = 0x09,
        Vendor10 = 0x0a,
        DirectedRoute = 0x81,
    }

    pub enum Method {
        Get = 0x01,
        Set = 0x02,
        Send = 0x03,
        Trap = 0x05,
        Report = 0x06,
        TrapRepress = 0x07,
        GetTable = 0x12,
        Delete = 0x15,
        GetResponse = 0x81,
        ReportResponse = 0x86,
        GetTableResponse = 0x92,
        DeleteResponse = 0x95,
    }

    pub enum PortState {
        NoChange = 0,
        Down = 1,
        Init = 2,
        Armed = 3,
        Active = 4,
    }

    pub enum PhysicalState {
        NoChange = 0,
        Sleep = 1,
        Polling = 2,
        Disabled = 3,
        Training = 4,
        LinkUp = 5,
        ErrorRecovery = 6,
    }

    pub enum SmState {
        NotActive = 0,
        Discovering = 1,
        Standby = 2,
        Master = 3,
    }
}

/// An attribute of the subnet management classes.
#[open_enum]
#[derive(Clone, Copy, Debug, Hash)]
#[repr(u16)]
pub enum Attribute {
    Notice = 0x02,
    NodeDescription = 0x10,
    NodeInfo = 0x11,
    SwitchInfo = 0x12,
    GuidInfo = 0x14,
    PortInfo = 0x15,
    PkeyTable = 0x16,
    SlToVlTable = 0x17,
    VlArbitration = 0x18,
    LinearForwardingTable = 0x19,
    MulticastForwardingTable = 0x1b,
    SmInfo = 0x20,
    VendorDiagnostic = 0x30,
    LedInfo = 0x31,
}

bitflags::bitflags! {
    /// The bits of [`PortInfo::capability_mask`].
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct PortCapabilities: u32 {
        const IS_SM = 1 << 1;
        const NOTICES = 1 << 2;
        const TRAPS = 1 << 3;
        const AUTOMATIC_MIGRATION = 1 << 5;
        const SL_MAPPING = 1 << 6;
        const LED_INFO = 1 << 9;
        const SM_DISABLED = 1 << 10;
        const SYSTEM_GUID = 1 << 11;
        const COMMUNICATION_MANAGEMENT = 1 << 16;
        const DEVICE_MANAGEMENT = 1 << 19;
        const VENDOR_CLASS = 1 << 20;
        const CAPABILITY_MASK_NOTICE = 1 << 22;
        const LINK_ROUND_TRIP_LATENCY = 1 << 24;
        const CLIENT_REREGISTRATION = 1 << 25;
    }
}

impl Class {
    /// Whether MADs of this class are SMPs, which travel on QP0.
    pub const fn is_subnet_management(self) -> bool {
        matches!(self, Self::LidRouted | Self::DirectedRoute)
    }
}

impl Method {
    pub const fn is_response(self) -> bool {
        self.0 & 0x80 != 0 || self.0 == Self::TrapRepress.0
    }

    /// The method that answers this one.
    pub const fn response(self) -> Self {
        if self.0 == Self::Set.0 { Self::GetResponse } else { Self(self.0 | 0x80) }
    }
}

impl Attribute {
    pub const fn is_vendor_specific(self) -> bool {
        self.0 >= 0xff00
    }
}

impl MadHeader {
    pub const fn attribute(&self) -> Attribute {
        Attribute(self.attribute_id.get())
    }

    /// The status without a directed-route SMP's direction bit.
    pub const fn status_code(&self) -> u16 {
        self.status.get() & !status::RETURNING
    }

    /// Whether a directed-route SMP is on its way back.
    pub const fn is_returning(&self) -> bool {
        self.status.get() & status::RETURNING != 0
    }
}

impl Smp {
    /// A request with no route, key or data.
    pub fn request(class: Class, method: Method, attribute: Attribute, modifier: u32) -> Self {
        let header = MadHeader {
            base_version: BASE_VERSION,
            class,
            class_version: SMP_CLASS_VERSION,
            method,
            attribute_id: attribute.0.into(),
            modifier: modifier.into(),
            ..MadHeader::default()
        };
        Self { header, ..Self::default() }
    }
}

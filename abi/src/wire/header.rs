//! Packet headers.
//!
//! A packet is an [`Lrh`], perhaps a [`Grh`], a [`Bth`], the headers that its opcode calls for, a
//! payload padded to a dword, the invariant CRC and the variant CRC.

use zerocopy::big_endian::{U16, U32, U64};

use crate::card::Number;

/// The LID that every port answers to. Directed-route packets use it.
pub const PERMISSIVE_LID: u16 = 0xffff;
pub const FIRST_MULTICAST_LID: u16 = 0xc000;
/// The virtual lane of QP0's packets.
pub const MANAGEMENT_LANE: u8 = 15;
/// Full membership of the default partition.
pub const DEFAULT_PKEY: u16 = 0xffff;
/// Set in the P_Key of a full member. Two limited members cannot talk to each other.
pub const PKEY_FULL_MEMBER: u16 = 0x8000;
/// The top half of a GID until a subnet manager says otherwise.
pub const DEFAULT_GID_PREFIX: u64 = 0xfe80 << 48;
pub const GRH_VERSION: u8 = 6;
/// [`Grh::next_header`] when a BTH follows.
pub const GRH_NEXT_IS_BTH: u8 = 0x1b;
pub const INVARIANT_CRC_SIZE: usize = 4;
pub const VARIANT_CRC_SIZE: usize = 2;
/// The [`Aeth`] value of an ACK that gives no credit count.
pub const NO_CREDIT_COUNT: u8 = 0x1f;

layout! {
    /// Local route header.
    pub struct Lrh: 8 {
        0 => pub route: LrhRoute,
        4 => pub source: LrhSource,
    }

    /// Global route header.
    pub struct Grh: 40 {
        0x00 => pub class: GrhClass,
        /// Bytes from the BTH through the invariant CRC.
        0x04 => pub payload_length: U16,
        0x06 => pub next_header: u8,
        0x07 => pub hop_limit: u8,
        0x08 => pub source_gid: [u8; 16],
        0x18 => pub destination_gid: [u8; 16],
    }

    /// Base transport header.
    pub struct Bth: 12 {
        0 => pub operation: BthOperation,
        4 => pub destination_qp: Number,
        8 => pub sequence: BthSequence,
    }

    /// Datagram header.
    pub struct Deth: 8 {
        0 => pub qkey: U32,
        4 => pub source_qp: Number,
    }

    /// RDMA header.
    pub struct Reth: 16 {
        0x0 => pub address: U64,
        0x8 => pub key: U32,
        0xc => pub length: U32,
    }

    pub struct AtomicEth: 28 {
        0x00 => pub address: U64,
        0x08 => pub key: U32,
        0x0c => pub swap_or_add: U64,
        0x14 => pub compare: U64,
    }

    pub struct AtomicAckEth: 8 {
        0 => pub original: U64,
    }
}

dword! {
    pub struct LrhRoute {
        pub destination_lid: u16,
        #[bits(2)] pub next_header: NextHeader,
        #[bits(2)] __: u8,
        #[bits(4)] pub service_level: u8,
        #[bits(4)] pub version: u8,
        #[bits(4)] pub lane: u8,
    }

    pub struct LrhSource {
        pub lid: u16,
        /// The packet's length, from the LRH through the invariant CRC.
        #[bits(11)] pub dwords: u16,
        #[bits(5)] __: u8,
    }

    pub struct GrhClass {
        #[bits(20)] pub flow_label: u32,
        pub traffic_class: u8,
        #[bits(4)] pub version: u8,
    }

    pub struct BthOperation {
        pub pkey: u16,
        #[bits(4)] pub version: u8,
        /// Bytes added to the payload to fill its last dword.
        #[bits(2)] pub pad: u8,
        pub migrated: bool,
        pub solicited: bool,
        #[bits(8)] pub opcode: BthOpcode,
    }

    pub struct BthSequence {
        #[bits(24)] pub psn: u32,
        #[bits(7)] __: u8,
        pub ack_request: bool,
    }

    /// Acknowledgement header.
    pub struct Aeth {
        /// Messages that the responder has finished.
        #[bits(24)] pub msn: u32,
        /// A credit count, an RNR timer code or a [`NakCode`].
        #[bits(5)] pub value: u8,
        #[bits(2)] pub kind: AckKind,
        __: bool,
    }
}

code! {
    /// What follows the LRH.
    pub enum NextHeader {
        Raw = 0,
        Ipv6 = 1,
        Bth = 2,
        Grh = 3,
    }

    pub enum AckKind {
        Ack = 0,
        ReceiverNotReady = 1,
        Nak = 3,
    }

    pub enum NakCode {
        Sequence = 0,
        InvalidRequest = 1,
        RemoteAccess = 2,
        RemoteOperation = 3,
    }

    /// A [`Transport`] in the top three bits and an [`Operation`] in the rest.
    pub enum BthOpcode {
        UdSendOnly = 0x64,
        UdSendOnlyWithImmediate = 0x65,
    }

    pub enum Transport {
        Rc = 0,
        Uc = 1,
        Rd = 2,
        Ud = 3,
    }

    pub enum Operation {
        SendFirst = 0x00,
        SendMiddle = 0x01,
        SendLast = 0x02,
        SendLastWithImmediate = 0x03,
        SendOnly = 0x04,
        SendOnlyWithImmediate = 0x05,
        WriteFirst = 0x06,
        WriteMiddle = 0x07,
        WriteLast = 0x08,
        WriteLastWithImmediate = 0x09,
        WriteOnly = 0x0a,
        WriteOnlyWithImmediate = 0x0b,
        ReadRequest = 0x0c,
        ReadResponseFirst = 0x0d,
        ReadResponseMiddle = 0x0e,
        ReadResponseLast = 0x0f,
        ReadResponseOnly = 0x10,
        Acknowledge = 0x11,
        AtomicAcknowledge = 0x12,
        CompareSwap = 0x13,
        FetchAdd = 0x14,
    }
}

impl BthOpcode {
    #[inline]
    pub const fn of(transport: Transport, operation: Operation) -> Self {
        Self(transport.0 << 5 | operation.0)
    }

    #[inline]
    pub const fn transport(self) -> Transport {
        Transport(self.0 >> 5)
    }

    #[inline]
    pub const fn operation(self) -> Operation {
        Operation(self.0 & 0x1f)
    }
}

impl Operation {
    #[inline]
    pub const fn has_immediate(self) -> bool {
        matches!(
            self,
            Self::SendLastWithImmediate
                | Self::SendOnlyWithImmediate
                | Self::WriteLastWithImmediate
                | Self::WriteOnlyWithImmediate
        )
    }

    #[inline]
    pub const fn is_send(self) -> bool {
        self.0 <= Self::SendOnlyWithImmediate.0
    }

    #[inline]
    pub const fn is_write(self) -> bool {
        Self::WriteFirst.0 <= self.0 && self.0 <= Self::WriteOnlyWithImmediate.0
    }

    /// Whether a responder sends it.
    #[inline]
    pub const fn is_response(self) -> bool {
        Self::ReadResponseFirst.0 <= self.0 && self.0 <= Self::AtomicAcknowledge.0
    }
}

//! The communication management class. Each message is the data of a MAD whose method is Send.
//!
//! "Local" and "remote" are as the message's sender sees them.

use zerocopy::big_endian::{U16, U32, U64};

pub const CLASS_VERSION: u8 = 2;

/// Attribute IDs.
pub mod attribute {
    pub const REQUEST: u16 = 0x10;
    pub const RECEIPT: u16 = 0x11;
    pub const REJECT: u16 = 0x12;
    pub const REPLY: u16 = 0x13;
    pub const READY: u16 = 0x14;
    pub const DISCONNECT: u16 = 0x15;
    pub const DISCONNECT_REPLY: u16 = 0x16;
    pub const LOOKUP: u16 = 0x17;
    pub const LOOKUP_REPLY: u16 = 0x18;
    pub const LOAD_PATH: u16 = 0x19;
    pub const LOAD_PATH_REPLY: u16 = 0x1a;
}

/// Values of [`RejectCause::reason`].
pub mod reason {
    pub const NO_QP: u16 = 1;
    pub const NO_RESOURCES: u16 = 3;
    pub const TIMEOUT: u16 = 4;
    pub const UNSUPPORTED: u16 = 5;
    pub const INVALID_ID: u16 = 6;
    pub const INVALID_SERVICE_ID: u16 = 8;
    pub const INVALID_TRANSPORT: u16 = 9;
    pub const STALE: u16 = 10;
    pub const INVALID_GID: u16 = 12;
    pub const INVALID_LID: u16 = 13;
    pub const INVALID_MTU: u16 = 26;
    pub const READ_DEPTH: u16 = 27;
    pub const CONSUMER: u16 = 28;
}

/// Linux's rdma_cm puts one of these in bits 16 to 31 of a service ID, and a port below it.
pub mod port_space {
    pub const TCP: u16 = 0x0106;
    pub const UDP: u16 = 0x0111;
    pub const IB: u16 = 0x013f;
}

/// [`ReplyTerms::failover`] of one that takes no alternate path from the request.
pub const FAILOVER_UNSUPPORTED: u8 = 1;
/// [`LoadPathReply::status`] likewise.
pub const LOAD_PATH_UNSUPPORTED: u8 = 2;
/// [`IpHeader::ip_version`].
pub const IP_VERSION_4: u8 = 4 << 4;

layout! {
    /// How every message about a connection starts, apart from its request.
    pub struct Ids: 8 {
        0 => pub local: U32,
        4 => pub remote: U32,
    }

    /// REQ.
    pub struct Request: 232 {
        0 => pub local_id: U32,
        4 => pub reserved0: U32,
        8 => pub service_id: U64,
        16 => pub node_guid: U64,
        24 => pub reserved1: [u8; 8],
        /// With the reads that its sender serves at once.
        32 => pub queue_pair: NumberAndByte,
        36 => pub reserved2: [u8; 3],
        39 => pub read_depth: u8,
        40 => pub transport: RequestTransport,
        44 => pub sequence: RequestSequence,
        48 => pub terms: RequestTerms,
        52 => pub path: RequestPath,
        96 => pub alternate_path: RequestPath,
        140 => pub private_data: [u8; 92],
    }

    pub struct RequestPath: 44 {
        0 => pub local_lid: U16,
        2 => pub remote_lid: U16,
        4 => pub local_gid: [u8; 16],
        20 => pub remote_gid: [u8; 16],
        36 => pub flow: PathFlow,
        40 => pub class: PathClass,
    }

    /// REP.
    pub struct Reply: 232 {
        0 => pub ids: Ids,
        8 => pub qkey: U32,
        12 => pub queue_pair: NumberAndByte,
        16 => pub reserved: U32,
        20 => pub psn: NumberAndByte,
        24 => pub terms: ReplyTerms,
        28 => pub node_guid: U64,
        36 => pub private_data: [u8; 196],
    }

    /// MRA: the message has come, and its answer will take a while.
    pub struct Receipt: 232 {
        0 => pub ids: Ids,
        8 => pub delay: ReceiptDelay,
        12 => pub private_data: [u8; 220],
    }

    /// REJ.
    pub struct Reject: 232 {
        0 => pub ids: Ids,
        8 => pub cause: RejectCause,
        /// After a timeout, its sender's node GUID.
        12 => pub detail: [u8; 72],
        84 => pub private_data: [u8; 148],
    }

    /// RTU and DREP.
    pub struct Confirmation: 232 {
        0 => pub ids: Ids,
        8 => pub private_data: [u8; 224],
    }

    /// DREQ.
    pub struct Disconnect: 232 {
        0 => pub ids: Ids,
        8 => pub remote_queue_pair: NumberAndByte,
        12 => pub private_data: [u8; 220],
    }

    /// APR.
    pub struct LoadPathReply: 232 {
        0 => pub ids: Ids,
        8 => pub detail_len: u8,
        9 => pub status: u8,
        10 => pub rest: [u8; 222],
    }

    /// SIDR_REQ: which UD queue pair has this service?
    pub struct Lookup: 232 {
        0 => pub id: U32,
        4 => pub pkey: U16,
        6 => pub reserved: U16,
        8 => pub service_id: U64,
        16 => pub private_data: [u8; 216],
    }

    /// SIDR_REP.
    pub struct LookupReply: 232 {
        0 => pub id: U32,
        4 => pub status: LookupStatus,
        5 => pub reserved: [u8; 3],
        8 => pub queue_pair: NumberAndByte,
        12 => pub service_id: U64,
        20 => pub qkey: U32,
        24 => pub detail: [u8; 72],
        96 => pub private_data: [u8; 136],
    }

    /// How the private data of a request or a lookup starts, if it is for an IP address. An IPv4
    /// address is the last four of its sixteen bytes.
    pub struct IpHeader: 36 {
        0 => pub version: u8,
        1 => pub ip_version: u8,
        2 => pub source_port: U16,
        4 => pub source: [u8; 16],
        20 => pub destination: [u8; 16],
    }
}

dword! {
    pub struct NumberAndByte {
        pub byte: u8,
        #[bits(24)] pub number: u32,
    }

    /// Every timeout here and below is 4.096 µs shifted left by its value.
    pub struct RequestTransport {
        pub flow_control: bool,
        #[bits(2)] pub kind: super::header::Transport,
        /// How long its sender waits for an answer.
        #[bits(5)] pub remote_response_timeout: u8,
        #[bits(24)] __: u32,
    }

    pub struct RequestSequence {
        /// For both ends.
        #[bits(3)] pub retries: u8,
        /// How long its receiver is to wait for an answer.
        #[bits(5)] pub local_response_timeout: u8,
        /// Of the first packet that its sender will *receive*, as is a reply's.
        #[bits(24)] pub psn: u32,
    }

    pub struct RequestTerms {
        #[bits(3)] pub extended_transport: u8,
        pub shared_receives: bool,
        /// How often either end repeats a message.
        #[bits(4)] pub message_retries: u8,
        /// For its receiver's queue pair, as is a reply's.
        #[bits(3)] pub rnr_retries: u8,
        __: bool,
        #[bits(4)] pub mtu: u8,
        pub pkey: u16,
    }

    pub struct PathFlow {
        #[bits(6)] pub rate: u8,
        #[bits(6)] __: u8,
        #[bits(20)] pub flow_label: u32,
    }

    pub struct PathClass {
        #[bits(3)] __: u8,
        #[bits(5)] pub ack_timeout: u8,
        #[bits(3)] __: u8,
        pub subnet_local: bool,
        #[bits(4)] pub service_level: u8,
        pub hop_limit: u8,
        pub traffic_class: u8,
    }

    pub struct ReplyTerms {
        #[bits(4)] __: u8,
        pub shared_receives: bool,
        #[bits(3)] pub rnr_retries: u8,
        pub flow_control: bool,
        #[bits(2)] pub failover: u8,
        #[bits(5)] pub ack_delay: u8,
        pub read_depth: u8,
        pub responder_depth: u8,
    }

    pub struct ReceiptDelay {
        #[bits(19)] __: u32,
        #[bits(5)] pub timeout: u8,
        #[bits(6)] __: u8,
        #[bits(2)] pub subject: Subject,
    }

    pub struct RejectCause {
        /// See [`reason`].
        pub reason: u16,
        __: bool,
        #[bits(7)] pub detail_len: u8,
        #[bits(6)] __: u8,
        #[bits(2)] pub subject: Subject,
    }
}

code! {
    /// The message that a receipt or a rejection answers.
    pub enum Subject {
        Request = 0,
        Reply = 1,
        Other = 2,
    }

    pub enum LookupStatus {
        Found = 0,
        NoSuchService = 1,
        Rejected = 2,
        NoQueuePair = 3,
    }
}

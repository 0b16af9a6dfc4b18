//! Queue pair contexts.

use zerocopy::big_endian::{U16, U32, U64};

use super::Number;

layout! {
    /// The mailbox of every QP transition and of QUERY_QP.
    pub struct QpParameters: 0x200 {
        /// See [`Optional`].
        0x000 => pub optional: U32,
        0x004 => pub reserved0: U32,
        0x008 => pub context: QpContext,
        0x108 => pub reserved1: [u8; 0xf8],
    }

    pub struct QpContext: 0x100 {
        0x00 => pub flags: QpFlags,
        0x04 => pub tavor_schedule_queue: U32,
        0x08 => pub sizes: QpSizes,
        0x0c => pub uar: Number,
        0x10 => pub number: Number,
        0x14 => pub remote_qp: Number,
        0x18 => pub reserved0: U64,
        0x20 => pub path: Path,
        0x40 => pub alternate_path: Path,
        0x60 => pub reserved1: U32,
        0x64 => pub pd: Number,
        /// The top half of every WQE address.
        0x68 => pub wqe_base_high: U32,
        /// The key through which WQEs are read.
        0x6c => pub wqe_key: U32,
        0x70 => pub requester: Requester,
        0x74 => pub reserved2: U32,
        0x78 => pub send_psn: Number,
        0x7c => pub send_cq: Number,
        /// Mem-free, as is the next.
        0x80 => pub send_base: U32,
        0x84 => pub send_record: U32,
        0x88 => pub last_acked_psn: Number,
        0x8c => pub send_sequence: Number,
        0x90 => pub responder: Responder,
        0x94 => pub receive: ReceiveState,
        /// The address of this QP's entries in the read table, the table's base included.
        0x98 => pub read_entries: U32,
        0x9c => pub receive_cq: Number,
        /// Mem-free, as is the next.
        0xa0 => pub receive_base: U32,
        0xa4 => pub receive_record: U32,
        0xa8 => pub qkey: U32,
        0xac => pub srq: SrqLink,
        0xb0 => pub message_sequence: Number,
        0xb4 => pub receive_counter: U16,
        0xb6 => pub send_counter: U16,
        0xb8 => pub reserved3: [u8; 0x48],
    }

    /// The way to a connected QP's peer.
    pub struct Path: 32 {
        0x00 => pub port: PathPort,
        0x04 => pub destination: PathDestination,
        0x08 => pub timing: PathTiming,
        0x0c => pub class: TrafficClass,
        0x10 => pub remote_gid: [u8; 16],
    }
}

dword! {
    pub struct QpFlags {
        __: u8,
        pub wqe_events: bool,
        #[bits(2)] __: u8,
        #[bits(2)] pub migration: Migration,
        #[bits(3)] __: u8,
        #[bits(3)] pub service: Service,
        #[bits(9)] __: u16,
        #[bits(4)] pub state: QpState,
    }

    /// The low three bytes are for mem-free cards. A stride is 16 bytes shifted left by its field.
    pub struct QpSizes {
        #[bits(4)] pub schedule_queue: u8,
        #[bits(4)] __: u8,
        #[bits(3)] pub send_stride: u8,
        #[bits(4)] pub log_send_depth: u8,
        __: bool,
        #[bits(3)] pub receive_stride: u8,
        #[bits(4)] pub log_receive_depth: u8,
        __: bool,
        #[bits(5)] pub log_max_message: u8,
        /// 1 is 256 bytes, 4 is 2048.
        #[bits(3)] pub mtu: u8,
    }

    pub struct Requester {
        #[bits(3)] __: u8,
        pub signal_all: bool,
        #[bits(9)] __: u16,
        pub atomics: bool,
        pub writes: bool,
        pub reads: bool,
        #[bits(3)] pub retries: u8,
        #[bits(2)] __: u8,
        #[bits(3)] pub log_read_depth: u8,
        #[bits(4)] pub log_messages_in_flight: u8,
        /// An acknowledgement is asked for at least once in this many packets.
        #[bits(4)] pub log_ack_interval: u8,
    }

    pub struct Responder {
        #[bits(3)] __: u8,
        pub signal_all: bool,
        /// Required with a shared receive queue.
        pub invalid_credits: bool,
        __: u8,
        pub atomics: bool,
        pub writes: bool,
        pub reads: bool,
        #[bits(5)] __: u8,
        #[bits(3)] pub log_read_depth: u8,
        __: u8,
    }

    pub struct ReceiveState {
        #[bits(24)] pub psn: u32,
        #[bits(5)] pub rnr_timer: u8,
        #[bits(3)] __: u8,
    }

    pub struct SrqLink {
        #[bits(24)] pub number: u32,
        pub attached: bool,
        #[bits(7)] __: u8,
    }

    pub struct PathPort {
        #[bits(7)] pub pkey_index: u8,
        #[bits(17)] __: u32,
        #[bits(2)] pub number: u8,
        #[bits(6)] __: u8,
    }

    pub struct PathDestination {
        pub lid: u16,
        #[bits(7)] pub source_path_bits: u8,
        pub has_grh: bool,
        #[bits(5)] __: u8,
        /// 7 is without end.
        #[bits(3)] pub rnr_retries: u8,
    }

    pub struct PathTiming {
        pub hop_limit: u8,
        #[bits(3)] pub static_rate: u8,
        #[bits(5)] __: u8,
        pub gid_index: u8,
        #[bits(3)] __: u8,
        /// 4.096 µs shifted left by this. 0 is without end.
        #[bits(5)] pub ack_timeout: u8,
    }

    pub struct TrafficClass {
        #[bits(20)] pub flow_label: u32,
        pub traffic_class: u8,
        #[bits(4)] pub service_level: u8,
    }
}

code! {
    pub enum QpState {
        Reset = 0,
        Init = 1,
        ReadyToReceive = 2,
        ReadyToSend = 3,
        SendQueueError = 4,
        Drained = 5,
        Error = 6,
        Draining = 7,
    }

    pub enum Service {
        Rc = 0,
        Uc = 1,
        Ud = 3,
        /// QP0 and QP1, for which software builds the packet headers.
        Mlx = 7,
    }

    pub enum Migration {
        Armed = 0,
        Rearm = 1,
        Migrated = 3,
    }
}

bitflags::bitflags! {
    /// The fields that a transition changes beyond those it always takes.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Optional: u32 {
        const ALTERNATE_PATH = 1 << 0;
        const REMOTE_READS = 1 << 1;
        const REMOTE_ATOMICS = 1 << 2;
        const REMOTE_WRITES = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const QKEY = 1 << 5;
        const RNR_TIMER = 1 << 6;
        const PATH = 1 << 7;
        const REQUESTER_READ_DEPTH = 1 << 8;
        const RESPONDER_READ_DEPTH = 1 << 9;
        const MIGRATION = 1 << 10;
        const PORT = 1 << 11;
        const RETRIES = 1 << 12;
        const ALTERNATE_RNR_RETRIES = 1 << 13;
        const ACK_TIMEOUT = 1 << 14;
        const RNR_RETRIES = 1 << 15;
        const SCHEDULE_QUEUE = 1 << 16;
    }
}

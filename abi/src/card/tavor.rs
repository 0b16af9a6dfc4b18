//! Tavor's doorbells. Each is one 64-bit store, at an offset from [`doorbell`](super::doorbell).

use zerocopy::big_endian::U32;

use super::doorbell::SendQueue;
use super::wqe::{MIN_STRIDE, WqeOpcode};

/// The most WQEs that one receive doorbell can count. It writes that many as 0.
pub const MAX_RECEIVES: u32 = 256;
/// The parameter of an arm doorbell that fires for any completion since the last event, read or not.
pub const ARM_WITHOUT_INDEX: u32 = 0xffff_ffff;
/// Set in word 0 of every receive WQE, and of a shared receive queue's on any card.
pub const RECEIVE_LINK_BIT: u32 = 1;

layout! {
    /// Starts a batch of sends, which runs along the links to one that is empty or has DBD set.
    pub struct SendDoorbell: 8 {
        0 => pub first: FirstSend,
        4 => pub queue: SendQueue,
    }

    pub struct ReceiveDoorbell: 8 {
        0 => pub first: FirstReceive,
        4 => pub queue: ReceiveQueue,
    }

    pub struct CqDoorbell: 8 {
        0 => pub request: CqRequest,
        4 => pub parameter: U32,
    }

    pub struct EqDoorbell: 8 {
        0 => pub request: EqRequest,
        4 => pub parameter: U32,
    }
}

dword! {
    pub struct FirstSend {
        #[bits(5)] pub opcode: WqeOpcode,
        pub fence: bool,
        /// The WQE's address, divided by 64.
        #[bits(26)] pub block: u32,
    }

    pub struct FirstReceive {
        /// The WQE's size. 0 says that the doorbell is for a shared receive queue.
        #[bits(6)] pub units: u8,
        /// The WQE's address, divided by 64.
        #[bits(26)] pub block: u32,
    }

    pub struct ReceiveQueue {
        pub count: u8,
        /// Of the QP or the shared receive queue.
        #[bits(24)] pub number: u32,
    }

    pub struct CqRequest {
        #[bits(24)] pub cq: u32,
        #[bits(8)] pub command: CqCommand,
    }

    pub struct EqRequest {
        #[bits(6)] pub eq: u8,
        #[bits(18)] __: u32,
        #[bits(8)] pub command: EqCommand,
    }
}

code! {
    pub enum CqCommand {
        /// The parameter is the number of entries read, less one.
        Consume = 1,
        ArmAny = 2,
        ArmSolicited = 3,
    }

    pub enum EqCommand {
        Arm = 2,
        /// Needed after each completion event. The parameter is the CQ's number.
        DisarmCq = 3,
        /// The parameter is the consumer index, modulo the queue's size.
        SetConsumer = 4,
    }
}

impl FirstSend {
    /// `address` is a multiple of 64.
    #[inline]
    pub const fn at(address: u32, opcode: WqeOpcode, fence: bool) -> Self {
        Self::from_bits(U32::new(address | (fence as u32) << 5 | opcode.0 as u32))
    }

    #[inline]
    pub const fn address(&self) -> u32 {
        self.block() * MIN_STRIDE as u32
    }
}

impl FirstReceive {
    /// `address` is a multiple of 64.
    #[inline]
    pub const fn at(address: u32, units: u8) -> Self {
        Self::from_bits(U32::new(address | units as u32))
    }

    #[inline]
    pub const fn address(&self) -> u32 {
        self.block() * MIN_STRIDE as u32
    }
}

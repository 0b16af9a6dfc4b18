//! Queue pairs.

mod builder;
mod connect;
mod options;
mod receive;
mod send;
mod shared;
mod subnet;

use std::fmt;

use mthca_abi::card::qp::QpContext;

pub use self::builder::{Capacity, QueuePairBuilder};
pub use self::connect::Endpoint;
pub use self::options::{ConnectOptions, GlobalRoute, StaticRate};
pub use self::receive::{ReceiveBatch, ReceiveQueue};
pub use self::send::{SendBatch, SendQueue};
pub use self::shared::QueuePairState;
pub use self::subnet::{Arrival, SubnetQp};
use super::Port;

/// The reliable connected transport: messages arrive once and in order, or an error says why not.
#[derive(Debug)]
pub enum Rc {}

/// A queue pair of transport `T` that is not connected yet. It takes receives, but only connecting
/// yields its send queue.
pub struct QueuePair<T> {
    send: SendQueue<T>,
    receive: ReceiveQueue,
    port: Port,
    /// The fields that every transition carries.
    context: QpContext,
    psn: u32,
}

impl<T> QueuePair<T> {
    /// The number by which peers and completions name it.
    pub fn number(&self) -> u32 {
        self.receive.queue_pair()
    }

    /// What it really got, which may be more than was asked for.
    pub fn capacity(&self) -> Capacity {
        self.receive.capacity()
    }

    /// Its receive queue, for posting the receives that the peer's first messages will need.
    pub fn receive_queue(&mut self) -> &mut ReceiveQueue {
        &mut self.receive
    }
}

impl<T> fmt::Debug for QueuePair<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair").field("number", &self.number()).finish_non_exhaustive()
    }
}

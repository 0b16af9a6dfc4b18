//! Queue pairs.

mod attachments;
mod builder;
mod capacity;
mod connect;
mod control;
mod datagram;
mod management;
mod options;
mod receive;
mod send;
mod shared;
mod subnet;
mod wiring;

use std::fmt;

pub use self::builder::QueuePairBuilder;
pub use self::capacity::Capacity;
pub(super) use self::capacity::receive_shape;
pub use self::connect::Endpoint;
pub use self::control::{MigrationState, QueuePairInfo, QueuePairState};
pub use self::datagram::Listing;
pub use self::management::{MadAddress, ManagementQp};
pub use self::options::{ConnectOptions, Terms};
pub use self::receive::ReceiveQueue;
pub use self::send::{SendBatch, SendQueue};
pub use self::subnet::{Arrival, SubnetQp};
pub use self::wiring::{Remote, Wiring};
use super::{PortInfo, Transport};
use crate::error::Result;

/// A queue pair of transport `T` that cannot send yet. It takes receives, but only
/// [connecting](Self::connect) or [activating](Self::activate) it yields its send queue.
pub struct QueuePair<T> {
    send: SendQueue<T>,
    receive: ReceiveQueue<T>,
    psn: u32,
}

impl<T: Transport> QueuePair<T> {
    /// The number by which peers and completions name it.
    pub fn number(&self) -> u32 {
        self.receive.queue_pair()
    }

    /// What it really got, which may be more than was asked for.
    pub fn capacity(&self) -> Capacity {
        self.receive.capacity()
    }

    /// Its receive queue, for posting the receives that the peer's first messages will need.
    pub fn receive_queue(&mut self) -> &mut ReceiveQueue<T> {
        &mut self.receive
    }

    /// What to tell the peer. The port has its LID once it is active.
    ///
    /// # Errors
    /// Only the [common ones](crate::Error#common-errors).
    pub fn endpoint(&self) -> Result<Endpoint> {
        let PortInfo { lid, gid, .. } = self.send.shared.port.info()?;
        Ok(Endpoint { lid, gid, queue_pair: self.number(), psn: self.psn })
    }
}

impl<T: Transport> fmt::Debug for QueuePair<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair").field("number", &self.number()).finish_non_exhaustive()
    }
}

//! A queue pair in the Init state, before it is split into its send and receive queues.

use std::fmt;
use std::sync::Arc;

use mthca_abi::card::Number;

use super::shared::SharedQp;
use super::{Capacity, ReceiveQueue, SendQueue};
use crate::error::Result;
use crate::hca::QpNumber;
use crate::verbs::Transport;

/// A queue pair (QP) of transport `T` that cannot send yet. Receives can be posted to it already.
/// [Connecting](Self::connect) or [activating](Self::activate) it yields its send queue.
#[doc(alias = "ibv_qp")]
pub struct QueuePair<T> {
    pub(in crate::verbs) send: SendQueue<T>,
    pub(in crate::verbs) receive: ReceiveQueue<T>,
    /// The starting PSN. QP0 and QP1, whose headers software builds, count their PSNs on from here.
    pub(in crate::verbs) psn: u32,
}

impl<T: Transport> QueuePair<T> {
    /// Takes the QP from the reset state to Init, with empty work queues. Without a `psn`, the
    /// starting PSN is random.
    pub(super) fn start(mut shared: SharedQp, psn: Option<u32>) -> Result<Self> {
        let (send_ring, receive_ring) = shared.start(&shared.initial_attributes())?;
        let psn = psn.unwrap_or_else(|| shared.domain.hca().random() & Number::MASK);
        let shared = Arc::new(shared);
        Ok(Self {
            send: SendQueue::new(send_ring, &shared),
            receive: ReceiveQueue::new(receive_ring, &shared),
            psn,
        })
    }

    /// Resets the QP, and takes it to Init again. Every request must have been polled.
    pub(super) fn restart(mut shared: SharedQp) -> Result<Self> {
        shared.reset()?;
        Self::start(shared, None)
    }

    /// The queue pair number (QPN), by which peers and completions name this queue pair.
    #[doc(alias = "qp_num")]
    pub fn number(&self) -> u32 {
        self.receive.queue_pair()
    }

    /// Keeps the QPN from being reused while the result lives.
    pub(crate) fn hold_number(&self) -> Arc<QpNumber> {
        Arc::clone(&self.send.shared.hardware.qpn)
    }

    /// The real sizes of its queues, which may be larger than was asked for.
    pub fn capacity(&self) -> Capacity {
        self.receive.capacity()
    }

    /// The receive queue, for posting the receives that the peer's first messages will need.
    pub fn receive_queue(&mut self) -> &mut ReceiveQueue<T> {
        &mut self.receive
    }
}

impl<T: Transport> fmt::Debug for QueuePair<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair").field("number", &self.number()).finish_non_exhaustive()
    }
}

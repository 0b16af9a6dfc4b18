//! The receiving half of a queue pair.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::shared::SharedQp;
use super::{Capacity, QueuePairState};
use crate::error::{Refused, Result};
use crate::ring::receive::ReceiveRing;
use crate::verbs::memory::queue_buffers::QueueBuffers;
use crate::verbs::payload::Bounds;
use crate::verbs::posted::Posted;
use crate::verbs::receiving::{self, AnyReceiveQueue, PostReceive, ReceiveBatch};
use crate::verbs::{Destination, Transport};

/// The half of a queue pair that receives. Each incoming message fills the oldest posted receive.
///
/// If the queue pair has a [`SharedReceiveQueue`](crate::SharedReceiveQueue), this queue has a
/// depth of 0.
pub struct ReceiveQueue<T> {
    pub(super) ring: ReceiveRing<Posted>,
    pub(super) bounds: Bounds,
    pub(super) buffers: QueueBuffers,
    qpn: u32,
    pub(super) shared: Arc<SharedQp>,
    transport: PhantomData<T>,
}

impl<T: Transport> ReceiveQueue<T> {
    /// `ring` must be empty. If the queue has buffers of its own, this posts them.
    pub(super) fn new(ring: ReceiveRing<Posted>, shared: &Arc<SharedQp>) -> Self {
        let Capacity { receive_depth, receive_segments, .. } = shared.capacity;
        let mut queue = Self {
            ring,
            bounds: Bounds::new(&shared.domain, receive_depth, receive_segments),
            buffers: shared.receive.buffers.clone(),
            qpn: shared.number(),
            shared: Arc::clone(shared),
            transport: PhantomData,
        };
        if queue.buffers.len() > 0 {
            queue.post_own_buffers();
        }
        queue
    }

    /// The number (QPN) of the queue pair that this half belongs to.
    #[doc(alias = "qp_num")]
    #[inline]
    pub fn queue_pair(&self) -> u32 {
        self.qpn
    }

    /// The sizes of the queue pair's two queues.
    pub fn capacity(&self) -> Capacity {
        self.shared.capacity
    }

    /// How many receives have been posted and not yet polled.
    pub fn outstanding(&self) -> u32 {
        self.shared.receive.outstanding().unwrap_or(0)
    }

    /// Asks the card for the queue pair's state.
    ///
    /// # Errors
    /// Only the [common ones](crate::Error#common-errors).
    pub fn state(&self) -> Result<QueuePairState> {
        Ok(self.shared.query()?.state)
    }

    /// Posts a receive, which offers the whole capacity of `destination` for one message. `tag` is
    /// the work request ID, and comes back in the receive's [`Completion`](crate::Completion). A
    /// datagram needs room only for its payload, and none for a global route header (GRH).
    ///
    /// # Errors
    /// A [`PostError`](crate::PostError), with `destination`: `QueueFull`, `TooManySegments`, `TooLong`,
    /// `WrongDomain` or `HasOwnBuffers`.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub fn post<P: Destination>(&mut self, destination: P, tag: u64) -> Result<(), Refused<P>> {
        receiving::post(self, destination, tag)
    }

    /// Runs `post`, and tells the card once of all the receives that it has posted, or once for
    /// every 256 if there are more.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub fn batch<R>(&mut self, post: impl FnOnce(&mut ReceiveBatch<'_, Self>) -> R) -> R {
        receiving::batch(self, post)
    }
}

impl<T: Transport> AnyReceiveQueue for ReceiveQueue<T> {}

impl<T: Transport> PostReceive for ReceiveQueue<T> {
    type Ring = ReceiveRing<Posted>;
    const DATAGRAM: bool = T::DATAGRAM;

    #[inline(always)]
    fn parts(&mut self) -> (&mut Self::Ring, &Bounds) {
        (&mut self.ring, &self.bounds)
    }
}

impl<T> fmt::Debug for ReceiveQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveQueue")
            .field("queue_pair", &self.shared.number())
            .finish_non_exhaustive()
    }
}

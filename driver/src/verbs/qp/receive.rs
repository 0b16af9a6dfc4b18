//! The receiving half of a queue pair.

use std::fmt;
use std::sync::Arc;

use super::shared::SharedQp;
use super::{Capacity, QueuePairState};
use crate::error::{PostError, Refused, Result};
use crate::ring::receive::ReceiveRing;
use crate::verbs::completion::Posted;
use crate::verbs::payload::Bounds;
use crate::verbs::{CompletionKind, Destination};

/// The half of a queue pair that receives. Each incoming message fills the oldest posted receive.
pub struct ReceiveQueue {
    ring: ReceiveRing<Posted>,
    bounds: Bounds,
    shared: Arc<SharedQp>,
}

/// Receives that reach the card together. See [`ReceiveQueue::batch`].
pub struct ReceiveBatch<'a>(&'a mut ReceiveQueue);

impl ReceiveQueue {
    pub(super) fn new(ring: ReceiveRing<Posted>, shared: &Arc<SharedQp>) -> Self {
        let (domain, segments) = (shared.domain.identity(), shared.capacity.receive_segments);
        Self {
            ring,
            bounds: Bounds { domain, segments, inline_len: 0 },
            shared: Arc::clone(shared),
        }
    }

    pub(super) fn shared(&self) -> &SharedQp {
        &self.shared
    }

    /// The number of its queue pair.
    pub fn queue_pair(&self) -> u32 {
        self.shared.hardware.number.value()
    }

    /// The sizes of its queue pair.
    pub fn capacity(&self) -> Capacity {
        self.shared.capacity
    }

    /// Asks the card for the queue pair's state.
    ///
    /// # Errors
    /// If firmware fails to answer.
    pub fn state(&self) -> Result<QueuePairState> {
        self.shared.state()
    }

    /// Offers the whole capacity of `destination` for a message. `tag` comes back in its
    /// [`Completion`](crate::Completion).
    ///
    /// # Errors
    /// A [`PostError`], with `destination`.
    #[inline(always)]
    pub fn post<P: Destination>(&mut self, destination: P, tag: u64) -> Result<(), Refused<P>> {
        self.write(destination, tag)?;
        self.ring.publish();
        Ok(())
    }

    /// Tells the card once of all that `post` posts.
    #[inline(always)]
    pub fn batch<R>(&mut self, post: impl FnOnce(&mut ReceiveBatch<'_>) -> R) -> R {
        post(&mut ReceiveBatch(self))
    }

    #[inline(always)]
    fn write<P: Destination>(&mut self, destination: P, tag: u64) -> Result<(), Refused<P>> {
        let len = match destination.measure(&self.bounds, true) {
            Ok(len) => len,
            Err(error) => return Err(Refused::new(error, destination)),
        };
        let Some(vacancy) = self.ring.vacancy() else {
            return Err(Refused::new(
                PostError::QueueFull { depth: self.ring.depth() },
                destination,
            ));
        };
        vacancy.write(
            #[inline(always)]
            |wqe| {
                let buffers = destination.write(wqe, true);
                Posted { tag, buffers, len, kind: CompletionKind::Receive, signaled: true }
            },
        );
        Ok(())
    }
}

impl ReceiveBatch<'_> {
    /// Adds a receive. If it is refused, those before it still count.
    ///
    /// # Errors
    /// As for [`ReceiveQueue::post`].
    #[inline(always)]
    pub fn post<P: Destination>(&mut self, destination: P, tag: u64) -> Result<(), Refused<P>> {
        self.0.write(destination, tag)
    }
}

impl Drop for ReceiveBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.ring.publish();
    }
}

impl fmt::Debug for ReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveQueue")
            .field("queue_pair", &self.queue_pair())
            .finish_non_exhaustive()
    }
}

//! Posting receives, to a queue pair's own queue or to a shared one.

use mthca_abi::card::tavor::{FirstReceive, MAX_RECEIVES};

use super::completion::Posted;
use super::payload::Bounds;
use super::{CompletionKind, Destination};
use crate::error::Refused;
use crate::ring::receive::Receiving;

/// A [`ReceiveQueue`](crate::ReceiveQueue) or a [`SharedReceiveQueue`](crate::SharedReceiveQueue).
pub trait Receiver: Post {}

/// Receives that reach the card together. See [`ReceiveQueue::batch`](crate::ReceiveQueue::batch).
pub struct ReceiveBatch<'a, Q: Receiver> {
    queue: &'a mut Q,
    first: Option<FirstReceive>,
    count: u32,
}

/// Unnameable outside the crate, which seals [`Receiver`].
pub trait Post {
    type Ring: Receiving<Posted>;
    const DATAGRAM: bool;

    fn parts(&mut self) -> (&mut Self::Ring, &Bounds);
}

#[inline(always)]
pub(super) fn post<Q: Post, P: Destination>(
    queue: &mut Q,
    destination: P,
    tag: u64,
) -> Result<(), Refused<P>> {
    let first = write(queue, destination, tag)?;
    queue.parts().0.publish(first, 1);
    Ok(())
}

#[inline(always)]
fn write<Q: Post, P: Destination>(
    queue: &mut Q,
    destination: P,
    tag: u64,
) -> Result<FirstReceive, Refused<P>> {
    let (ring, bounds) = queue.parts();
    let len = match destination.measure(bounds, true) {
        Ok(len) => len,
        Err(error) => return Err(Refused::new(error, destination)),
    };
    if !ring.has_room() {
        return Err(Refused::new(bounds.full(), destination));
    }
    Ok(ring.write(
        Q::DATAGRAM,
        #[inline(always)]
        |wqe| {
            let posted =
                Posted::new(CompletionKind::Receive, tag, destination.write(wqe, true), len);
            Posted { datagram: Q::DATAGRAM, ..posted }
        },
    ))
}

impl<'a, Q: Receiver> ReceiveBatch<'a, Q> {
    #[inline(always)]
    pub(super) fn new(queue: &'a mut Q) -> Self {
        Self { queue, first: None, count: 0 }
    }

    /// Adds a receive. If it is refused, those before it still count.
    ///
    /// # Errors
    /// As for [`ReceiveQueue::post`](crate::ReceiveQueue::post).
    #[inline(always)]
    pub fn post<P: Destination>(&mut self, destination: P, tag: u64) -> Result<(), Refused<P>> {
        let written = write(self.queue, destination, tag)?;
        self.first.get_or_insert(written);
        self.count += 1;
        if self.count == MAX_RECEIVES {
            self.publish();
        }
        Ok(())
    }

    #[inline(always)]
    fn publish(&mut self) {
        if let Some(first) = self.first.take() {
            self.queue.parts().0.publish(first, std::mem::take(&mut self.count));
        }
    }
}

impl<Q: Receiver> Drop for ReceiveBatch<'_, Q> {
    #[inline(always)]
    fn drop(&mut self) {
        self.publish();
    }
}

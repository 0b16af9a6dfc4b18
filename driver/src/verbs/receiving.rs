//! Posting receives, to a queue pair's own queue or to a shared one.

use super::payload::Bounds;
use super::posted::{Posted, Transfer};
use super::{CompletionKind, Destination};
use crate::error::Refused;
use crate::ring::receive::Receiving;

/// A [`ReceiveQueue`](crate::ReceiveQueue) or a [`SharedReceiveQueue`](crate::SharedReceiveQueue).
pub trait Receiver: Post {}

/// Receives that reach the card together. See [`ReceiveQueue::batch`](crate::ReceiveQueue::batch).
pub struct ReceiveBatch<'a, Q: Receiver>(pub(super) &'a mut Q);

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
    write(queue, destination, tag)?;
    queue.parts().0.publish();
    Ok(())
}

#[inline(always)]
fn write<Q: Post, P: Destination>(
    queue: &mut Q,
    destination: P,
    tag: u64,
) -> Result<(), Refused<P>> {
    let (ring, bounds) = queue.parts();
    let len = match destination.measure(bounds, true) {
        Ok(len) => len,
        Err(error) => return Err(Refused::new(error, destination)),
    };
    let written = ring.write(
        Q::DATAGRAM,
        destination,
        #[inline(always)]
        |destination, wqe| {
            let posted =
                Transfer::new(CompletionKind::Receive, tag, destination.write(wqe, true), len);
            Posted::Transfer(Transfer { datagram: Q::DATAGRAM, ..posted })
        },
    );
    written.map_err(|destination| Refused::new(bounds.full(), destination))
}

impl<Q: Receiver> ReceiveBatch<'_, Q> {
    /// Adds a receive. If it is refused, those before it still count.
    ///
    /// # Errors
    /// As for [`ReceiveQueue::post`](crate::ReceiveQueue::post).
    #[inline(always)]
    pub fn post<P: Destination>(&mut self, destination: P, tag: u64) -> Result<(), Refused<P>> {
        write(self.0, destination, tag)
    }
}

impl<Q: Receiver> Drop for ReceiveBatch<'_, Q> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.parts().0.publish();
    }
}

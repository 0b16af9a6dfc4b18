//! Posting receives, to a queue pair's own queue or to a shared one.

use std::fmt;

use super::finally::finally;
use super::payload::Bounds;
use super::posted::{Posted, Transfer};
use super::{CompletionKind, Destination};
use crate::error::Refused;
use crate::ring::receive::{Batch, Receiving};
use crate::ring::wqe::Wqe;

/// A [`ReceiveQueue`](crate::ReceiveQueue) or a [`SharedReceiveQueue`](crate::SharedReceiveQueue).
#[expect(private_bounds, reason = "it seals the trait")]
pub trait AnyReceiveQueue: Post {}

/// Receives that reach the card together. See [`ReceiveQueue::batch`](crate::ReceiveQueue::batch).
pub struct ReceiveBatch<'a, Q: AnyReceiveQueue> {
    batch: <Q::Ring as Receiving<Posted>>::Batch<'a>,
    bounds: &'a Bounds,
}

pub(crate) trait Post {
    type Ring: Receiving<Posted> + 'static;
    const DATAGRAM: bool;

    fn parts(&mut self) -> (&mut Self::Ring, &Bounds);
}

#[inline(always)]
pub(super) fn post<Q: Post, P: Destination>(
    queue: &mut Q,
    destination: P,
    tag: u64,
) -> Result<(), Refused<P>> {
    let (ring, bounds) = queue.parts();
    offer(
        bounds,
        destination,
        #[inline(always)]
        |destination, len, is_plain| {
            ring.post(Q::DATAGRAM, destination, build::<Q, P>(tag, len, is_plain))
        },
    )
}

/// Has `write` put `destination` on its ring, if the queue can take it.
#[inline(always)]
fn offer<P: Destination>(
    bounds: &Bounds,
    destination: P,
    write: impl FnOnce(P, u32, bool) -> Result<(), P>,
) -> Result<(), Refused<P>> {
    by_plainness(
        destination.is_plain(bounds, true),
        #[inline(always)]
        |is_plain| match destination.measure(bounds, true, is_plain) {
            Ok(len) => write(destination, len, is_plain)
                .map_err(|destination| Refused::new(bounds.full(), destination)),
            Err(error) => Err(Refused::new(error, destination)),
        },
    )
}

/// Runs one of two copies of `post`. In the usual one, a WQE of one buffer has a constant size.
#[inline(always)]
fn by_plainness<R>(is_plain: bool, post: impl FnOnce(bool) -> R) -> R {
    if is_plain {
        post(true)
    } else {
        std::hint::cold_path();
        post(false)
    }
}

#[inline(always)]
fn build<Q: Post, P: Destination>(
    tag: u64,
    len: u32,
    is_plain: bool,
) -> impl FnOnce(P, &mut Wqe<'_>) -> Posted {
    // Only an argument can have an attribute.
    std::convert::identity(
        #[inline(always)]
        move |destination: P, wqe: &mut Wqe<'_>| {
            let buffers = destination.write(wqe, true, is_plain);
            let posted = Transfer::new(CompletionKind::Receive, tag, buffers, len);
            Posted::Transfer(Transfer { datagram: Q::DATAGRAM, ..posted })
        },
    )
}

#[inline(always)]
pub(super) fn batch<Q: AnyReceiveQueue, R>(
    queue: &mut Q,
    post: impl FnOnce(&mut ReceiveBatch<'_, Q>) -> R,
) -> R {
    let (ring, bounds) = queue.parts();
    finally(
        ReceiveBatch { batch: ring.batch(), bounds },
        post,
        #[inline(always)]
        |mut all| all.batch.publish(),
    )
}

impl<Q: AnyReceiveQueue> ReceiveBatch<'_, Q> {
    /// Adds a receive. If it is refused, those before it still count.
    ///
    /// # Errors
    /// As for [`ReceiveQueue::post`](crate::ReceiveQueue::post).
    #[inline(always)]
    pub fn post<P: Destination>(&mut self, destination: P, tag: u64) -> Result<(), Refused<P>> {
        offer(
            self.bounds,
            destination,
            #[inline(always)]
            |destination, len, is_plain| {
                self.batch.write(Q::DATAGRAM, destination, build::<Q, P>(tag, len, is_plain))
            },
        )
    }
}

impl<Q: AnyReceiveQueue> fmt::Debug for ReceiveBatch<'_, Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveBatch").finish_non_exhaustive()
    }
}

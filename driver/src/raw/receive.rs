//! Posting to a receive queue or an SRQ. A datagram's GRH goes into the first 40 bytes of the
//! receive, so one kind of SRQ serves every transport.

#![allow(unsafe_code)]

use super::segments::Segments;
use crate::error::{PostError, Result};
use crate::ring::receive::{AnyReceiveRing, ReceiveRing, WqeBatch};
use crate::ring::wqe::WqeWriter;
use crate::verbs::posted::{Posted, Summary};
use crate::verbs::{self, BufferList, Capacity, ProtectionDomain, Rc};

/// The receive queue of a queue pair that has left the reset state.
pub struct ReceiveQueue {
    pub(super) ring: ReceiveRing<Posted>,
    pub(super) capacity: Capacity,
}

/// A shared receive queue.
pub struct SharedReceiveQueue(pub(super) verbs::SharedReceiveQueue<Rc>);

/// Receives of which the card is told together.
pub trait ReceiveBatch {
    /// Adds a receive.
    ///
    /// # Safety
    /// The queue's queue pair must still exist, and not have been reset since it gave the queue.
    /// The card may write the memory of `segments` until the receive has ended.
    unsafe fn post(&mut self, id: u64, segments: impl Segments) -> Result<(), PostError>;

    /// Tells the card of the receives. Nothing else may be posted to the queue before this.
    fn publish(self);
}

struct Batch<B> {
    wqes: B,
    depth: u32,
    segments: u32,
}

#[inline(always)]
fn write(wqe: &mut WqeWriter<'_>, id: u64, segments: impl Segments, len: u32) -> Posted {
    segments.push_data(wqe);
    Posted::Owned(Summary::receive(id, len, false), BufferList::new())
}

impl<B: WqeBatch<Posted>> ReceiveBatch for Batch<B> {
    #[inline(always)]
    unsafe fn post(&mut self, id: u64, segments: impl Segments) -> Result<(), PostError> {
        let len = segments.measure(self.segments)?;
        let written = self.wqes.write(
            false,
            (),
            #[inline(always)]
            move |(), wqe| write(wqe, id, segments, len),
        );
        written.map_err(|()| PostError::QueueFull { depth: self.depth })
    }

    #[inline(always)]
    fn publish(mut self) {
        self.wqes.publish();
    }
}

impl ReceiveQueue {
    /// Posts one receive.
    ///
    /// # Safety
    /// As for [`ReceiveBatch::post`].
    #[inline(always)]
    pub unsafe fn post(&mut self, id: u64, segments: impl Segments) -> Result<(), PostError> {
        let len = segments.measure(self.capacity.receive_segments)?;
        let posted = self.ring.post(
            false,
            (),
            #[inline(always)]
            move |(), wqe| write(wqe, id, segments, len),
        );
        posted.map_err(|()| PostError::QueueFull { depth: self.capacity.receive_depth })
    }

    /// Starts a batch.
    #[inline(always)]
    pub fn batch(&mut self) -> impl ReceiveBatch {
        let Capacity { receive_depth: depth, receive_segments: segments, .. } = self.capacity;
        Batch { wqes: self.ring.batch(), depth, segments }
    }
}

impl SharedReceiveQueue {
    /// Creates a queue for at least `depth` receives of up to `segments` segments each.
    pub fn new(domain: &ProtectionDomain, depth: u32, segments: u32) -> Result<Self> {
        domain.rc_shared_receive_queue(depth, segments).map(Self)
    }

    /// The SRQN, by which events name the queue.
    pub fn number(&self) -> u32 {
        self.0.number()
    }

    /// The depth and the number of segments that the queue was granted.
    pub fn sizes(&self) -> (u32, u32) {
        (self.0.depth(), self.0.segments())
    }

    /// Asks for one event when fewer than `limit` receives are left.
    pub fn arm(&self, limit: u32) -> Result<()> {
        self.0.arm(limit)
    }

    /// Asks the card for the limit, which is 0 once its event has been raised.
    pub fn limit(&self) -> Result<u16> {
        self.0.limit()
    }

    /// Starts a batch.
    #[inline(always)]
    pub fn batch(&mut self) -> impl ReceiveBatch {
        let (depth, segments) = self.sizes();
        Batch { wqes: self.0.ring.batch(), depth, segments }
    }
}

//! The sending half of a queue pair.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use mthca_abi::card::doorbell::MAX_SENDS;
use mthca_abi::card::wqe::{Control, ControlFlags};

use super::shared::SharedQp;
use super::{Capacity, QueuePairState, Rc};
use crate::error::{PostError, Refused, Result};
use crate::ring::send::{SendRing, Written};
use crate::verbs::completion::Posted;
use crate::verbs::payload::Bounds;
use crate::verbs::{
    CompletionKind, Destination, Inline, Operation, Payload, RemoteAddress, Request,
};

/// The half of a connected queue pair that sends, writes and reads.
///
/// Posting makes no system call, takes no lock and allocates nothing. A request that is refused
/// comes back in the error, untouched; any other ends in one [`Completion`](crate::Completion).
pub struct SendQueue<T> {
    pub(super) ring: SendRing<Posted>,
    bounds: Bounds,
    reads_allowed: bool,
    shared: Arc<SharedQp>,
    transport: PhantomData<T>,
}

/// Requests that share a doorbell. See [`SendQueue::batch`].
pub struct SendBatch<'a, T> {
    queue: &'a mut SendQueue<T>,
    first: Option<Written>,
    count: u8,
}

impl<T> SendQueue<T> {
    pub(super) fn new(ring: SendRing<Posted>, shared: &Arc<SharedQp>) -> Self {
        let Capacity { send_segments: segments, inline_len, .. } = shared.capacity;
        let bounds = Bounds { domain: shared.domain.identity(), segments, inline_len };
        Self {
            ring,
            bounds,
            reads_allowed: false,
            shared: Arc::clone(shared),
            transport: PhantomData,
        }
    }

    pub(super) fn allow_reads(&mut self, allowed: bool) {
        self.reads_allowed = allowed;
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

    /// Posts a request and rings the doorbell.
    ///
    /// # Errors
    /// A [`PostError`], with the request's payload.
    #[inline(always)]
    pub fn post<O, P>(&mut self, request: Request<O, P>) -> Result<(), Refused<P>>
    where
        O: Operation<T>,
        P: Payload,
    {
        let written = self.write_request(request)?;
        self.ring.ring(written, 1);
        Ok(())
    }

    /// Rings one doorbell for all that `post` posts, or one for every 255 requests.
    ///
    /// ```
    /// # fn demo(tx: &mut mthca::SendQueue<mthca::Rc>) -> mthca::Result<()> {
    /// use mthca::{Inline, Request};
    ///
    /// tx.batch(|batch| {
    ///     batch.post(Request::send(Inline(b"one"), 1).unsignaled())?;
    ///     batch.post(Request::send(Inline(b"two"), 2))
    /// })?;
    /// # Ok(()) }
    /// ```
    #[inline(always)]
    pub fn batch<R>(&mut self, post: impl FnOnce(&mut SendBatch<'_, T>) -> R) -> R {
        post(&mut SendBatch { queue: self, first: None, count: 0 })
    }

    #[inline(always)]
    fn write_request<O, P>(&mut self, request: Request<O, P>) -> Result<Written, Refused<P>>
    where
        O: Operation<T>,
        P: Payload,
    {
        let Request { operation, payload, tag, immediate, signaled, solicited, fence } = request;
        if O::KIND == CompletionKind::Read && !self.reads_allowed {
            return Err(Refused::new(PostError::ReadsDisabled, payload));
        }
        let len = match payload.measure(&self.bounds, false) {
            Ok(len) => len,
            Err(error) => return Err(Refused::new(error, payload)),
        };
        let Some(vacancy) = self.ring.vacancy() else {
            return Err(Refused::new(PostError::QueueFull { depth: self.ring.depth() }, payload));
        };
        let signaled = signaled || vacancy.must_signal();
        let flags = ControlFlags::new()
            .with_always_one(true)
            .with_signaled(signaled)
            .with_solicited(solicited);
        Ok(vacancy.write(
            O::opcode(immediate.is_some()),
            fence,
            #[inline(always)]
            |wqe| {
                wqe.push(Control { flags, immediate: immediate.unwrap_or(0).into() });
                operation.write(wqe);
                Posted { tag, buffers: payload.write(wqe, false), len, kind: O::KIND, signaled }
            },
        ))
    }
}

impl SendQueue<Rc> {
    /// Posts a plain [`Request::send`].
    ///
    /// # Errors
    /// As for [`post`](Self::post), as do the three below.
    #[inline(always)]
    pub fn send<P: Payload>(&mut self, payload: P, tag: u64) -> Result<(), Refused<P>> {
        self.post(Request::send(payload, tag))
    }

    /// Sends a copy of `data`, as [`Inline`].
    #[inline(always)]
    pub fn send_inline(&mut self, data: &[u8], tag: u64) -> Result<(), PostError> {
        self.send(Inline(data), tag).map_err(|refused| refused.error)
    }

    /// Posts a plain [`Request::write`].
    #[inline(always)]
    pub fn write<P: Payload>(
        &mut self,
        payload: P,
        to: RemoteAddress,
        tag: u64,
    ) -> Result<(), Refused<P>> {
        self.post(Request::write(payload, to, tag))
    }

    /// Posts a plain [`Request::read`].
    #[inline(always)]
    pub fn read<P: Destination>(
        &mut self,
        destination: P,
        from: RemoteAddress,
        tag: u64,
    ) -> Result<(), Refused<P>> {
        self.post(Request::read(destination, from, tag))
    }
}

impl<T> SendBatch<'_, T> {
    /// Adds a request. If it is refused, those before it still go.
    ///
    /// # Errors
    /// As for [`SendQueue::post`].
    #[inline(always)]
    pub fn post<O, P>(&mut self, request: Request<O, P>) -> Result<(), Refused<P>>
    where
        O: Operation<T>,
        P: Payload,
    {
        let written = self.queue.write_request(request)?;
        self.first.get_or_insert(written);
        self.count += 1;
        if u32::from(self.count) == MAX_SENDS {
            self.ring();
        }
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self) {
        if let Some(first) = self.first.take() {
            self.queue.ring.ring(first, std::mem::take(&mut self.count));
        }
    }
}

/// Also when its closure panics: the card must hear of every WQE, or it would misread the next.
impl<T> Drop for SendBatch<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.ring();
    }
}

impl<T> fmt::Debug for SendQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendQueue").field("queue_pair", &self.queue_pair()).finish_non_exhaustive()
    }
}

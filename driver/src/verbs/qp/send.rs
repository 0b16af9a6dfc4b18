//! The sending half of a queue pair.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use mthca_abi::card::doorbell::MAX_SENDS;
use mthca_abi::card::wqe::{Control, ControlFlags};

use super::Capacity;
use super::shared::SharedQp;
use crate::error::{PostError, Refused, Result};
use crate::ring::send::{Announcement, SendRing, Written};
use crate::verbs::finally::finally;
use crate::verbs::payload::Bounds;
use crate::verbs::posted::{Posted, Transfer};
use crate::verbs::{
    Buffer, Connected, Destination, Inline, Operation, Payload, Rc, RemoteAddress, Request,
    Transport,
};

/// The half of a queue pair that sends, writes and reads, and through which its state is changed.
///
/// Posting makes no system call, takes no lock and allocates nothing. A request that is refused
/// comes back in the error, untouched; any other ends in one [`Completion`](crate::Completion).
pub struct SendQueue<T> {
    pub(in crate::verbs) ring: SendRing<Posted>,
    pub(in crate::verbs) bounds: Bounds,
    pub(super) shared: Arc<SharedQp>,
    transport: PhantomData<T>,
}

/// Requests that share a doorbell. See [`SendQueue::batch`].
pub struct SendBatch<'a, T> {
    queue: &'a mut SendQueue<T>,
    /// Of the `count` that have had no doorbell, if there are any.
    first: Written,
    count: u32,
}

impl<T: Transport> SendQueue<T> {
    pub(super) fn new(ring: SendRing<Posted>, shared: &Arc<SharedQp>) -> Self {
        let Capacity { send_depth, send_segments, inline_len, .. } = shared.capacity;
        let bounds =
            Bounds { inline_len, ..Bounds::new(&shared.domain, send_depth, send_segments) };
        Self { ring, bounds, shared: Arc::clone(shared), transport: PhantomData }
    }

    /// The number of its queue pair.
    pub fn queue_pair(&self) -> u32 {
        self.shared.number()
    }

    /// The sizes of its queue pair.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// let qp = pd.ud_queue_pair(&port, &cq).send_depth(100).receive_depth(0).build()?;
    /// let (tx, _rx) = qp.activate()?;
    /// assert!(tx.capacity().send_depth >= 100);
    /// assert_eq!(tx.capacity().receive_depth, 0);
    /// # Ok(()) }
    /// ```
    pub fn capacity(&self) -> Capacity {
        self.shared.capacity
    }

    /// Posts a request and rings the doorbell.
    ///
    /// # Errors
    /// A [`PostError`], with the request's payload. Polling mends [`QueueFull`](PostError::QueueFull).
    /// The others say what is wrong with the payload or the operation.
    #[inline(always)]
    pub fn post<O, P>(&mut self, request: Request<O, P>) -> Result<(), Refused<P>>
    where
        O: Operation<T>,
        P: Payload,
    {
        if !request.payload.is_plain(&self.bounds, false) {
            return self.post_with_care(request);
        }
        let written = self.write_request(request, true, true)?;
        self.ring.ring(written, 1);
        Ok(())
    }

    /// Apart, so that otherwise a WQE of one buffer has a constant size.
    #[cold]
    #[inline(never)]
    fn post_with_care<O, P>(&mut self, request: Request<O, P>) -> Result<(), Refused<P>>
    where
        O: Operation<T>,
        P: Payload,
    {
        self.write_request(request, true, false).map(|written| self.ring.ring(written, 1))
    }

    /// Rings one doorbell for all that `post` posts, or one for every 255 requests.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(_pd, tx, _rx, _cq);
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
        // The card must hear of every WQE, or it would misread the next.
        finally(
            SendBatch { queue: self, first: Written::NONE, count: 0 },
            post,
            #[inline(always)]
            |mut batch| batch.ring(),
        )
    }

    #[inline(always)]
    fn write_request<O, P>(
        &mut self,
        request: Request<O, P>,
        starts_batch: bool,
        is_plain: bool,
    ) -> Result<Written, Refused<P>>
    where
        O: Operation<T>,
        P: Payload,
    {
        let Request { operation, payload, tag, immediate, signaled, solicited, fence } = request;
        let measured = payload.measure(&self.bounds, false, is_plain);
        let len = match measured.and_then(|len| operation.check(&self.bounds, len).map(|()| len)) {
            Ok(len) => len,
            Err(error) => return Err(Refused::new(error, payload)),
        };
        let Some(vacancy) = self.ring.vacancy() else {
            return Err(Refused::new(self.bounds.full(), payload));
        };
        let signaled = signaled || vacancy.must_signal();
        let flags = ControlFlags::pack(signaled, solicited);
        Ok(vacancy.write(
            Announcement { opcode: O::opcode(immediate.is_some()), fence, starts_batch },
            #[inline(always)]
            |wqe| {
                wqe.push(Control { flags, immediate: immediate.unwrap_or(0).into() });
                operation.write(wqe);
                let posted = Transfer::new(O::KIND, tag, payload.write(wqe, false, is_plain), len);
                Posted::Transfer(Transfer { signaled, starts_batch, ..posted })
            },
        ))
    }
}

impl<T: Connected> SendQueue<T> {
    /// Posts a plain [`Request::send`].
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub fn send<P: Payload>(&mut self, payload: P, tag: u64) -> Result<(), Refused<P>> {
        self.post(Request::send(payload, tag))
    }

    /// Sends a copy of `data`, as [`Inline`].
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub fn send_inline(&mut self, data: &[u8], tag: u64) -> Result<(), PostError> {
        self.send(Inline(data), tag).map_err(|refused| refused.error)
    }

    /// Posts a plain [`Request::write`].
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub fn write<P: Payload>(
        &mut self,
        payload: P,
        to: RemoteAddress,
        tag: u64,
    ) -> Result<(), Refused<P>> {
        self.post(Request::write(payload, to, tag))
    }
}

impl SendQueue<Rc> {
    /// Posts a plain [`Request::read`].
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub fn read<P: Destination>(
        &mut self,
        destination: P,
        from: RemoteAddress,
        tag: u64,
    ) -> Result<(), Refused<P>> {
        self.post(Request::read(destination, from, tag))
    }

    /// Posts a plain [`Request::compare_swap`].
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub fn compare_swap(
        &mut self,
        result: Buffer,
        at: RemoteAddress,
        expected: u64,
        new: u64,
        tag: u64,
    ) -> Result<(), Refused<Buffer>> {
        self.post(Request::compare_swap(result, at, expected, new, tag))
    }

    /// Posts a plain [`Request::fetch_add`].
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub fn fetch_add(
        &mut self,
        result: Buffer,
        at: RemoteAddress,
        addend: u64,
        tag: u64,
    ) -> Result<(), Refused<Buffer>> {
        self.post(Request::fetch_add(result, at, addend, tag))
    }
}

impl<T: Transport> SendBatch<'_, T> {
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
        // Two copies of the code. In the usual one, both flags are constants.
        let (is_first, is_plain) =
            (self.count == 0, request.payload.is_plain(&self.queue.bounds, false));
        if is_first || !is_plain {
            let written = self.queue.write_request(request, is_first, is_plain)?;
            self.first = if is_first { written } else { self.first };
        } else {
            let _ = self.queue.write_request(request, false, true)?;
        }
        self.count += 1;
        if self.count == MAX_SENDS {
            std::hint::cold_path();
            self.ring();
        }
        Ok(())
    }
}

impl<T> SendBatch<'_, T> {
    #[inline(always)]
    fn ring(&mut self) {
        if self.count > 0 {
            self.queue.ring.ring(self.first, std::mem::take(&mut self.count) as u8);
        }
    }
}

impl<T> fmt::Debug for SendQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendQueue")
            .field("queue_pair", &self.shared.number())
            .finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for SendBatch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendBatch").finish_non_exhaustive()
    }
}

//! The sending half of a queue pair.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::Capacity;
use super::send_request::{check, refuse_as_full};
use super::shared::SharedQp;
use crate::error::{PostError, Refused, Result};
use crate::ring::send::{SendRing, SendVacancy};
use crate::ring::send_batch::WqeDuties;
use crate::verbs::memory::queue_buffers::QueueBuffers;
use crate::verbs::op::EncodeOperation;
use crate::verbs::payload::Bounds;
use crate::verbs::posted::Posted;
use crate::verbs::{
    Buffer, Connected, Destination, Inline, Operation, Payload, Rc, RemoteAddress, Request,
    Transport,
};

/// The half of a queue pair that posts sends, RDMA writes, RDMA reads and atomics. The queue pair's
/// state is also changed through this half.
///
/// Posting makes no system call, takes no lock and allocates nothing. A request that is refused
/// comes back in the error, untouched; any other ends in one [`Completion`](crate::Completion),
/// unless it is [silent](Request::silent) and succeeds.
pub struct SendQueue<T> {
    pub(in crate::verbs) ring: SendRing<Posted>,
    pub(in crate::verbs) bounds: Bounds,
    pub(super) buffers: QueueBuffers,
    pub(in crate::verbs) shared: Arc<SharedQp>,
    transport: PhantomData<T>,
}

impl<T: Transport> SendQueue<T> {
    pub(super) fn new(ring: SendRing<Posted>, shared: &Arc<SharedQp>) -> Self {
        let Capacity { send_depth, send_segments, inline_len, .. } = shared.capacity;
        let buffers = shared.send.buffers.clone();
        let bounds = Bounds::new(&shared.domain, send_depth, send_segments);
        let bounds = Bounds { inline_len, own_buffer_len: buffers.len(), ..bounds };
        Self { ring, bounds, buffers, shared: Arc::clone(shared), transport: PhantomData }
    }

    /// The number (QPN) of the queue pair that this half belongs to.
    #[doc(alias = "qp_num")]
    pub fn queue_pair(&self) -> u32 {
        self.shared.number()
    }

    /// The sizes of the queue pair's two queues.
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

    /// How many requests have been posted and not yet polled. An
    /// [unsignalled](crate::Request::unsignaled) one counts until a later one has been polled.
    pub fn outstanding(&self) -> u32 {
        self.ring.outstanding()
    }

    /// Posts a work request, and rings the doorbell that tells the card of it.
    ///
    /// # Errors
    /// A [`PostError`], with the request's payload. After [`QueueFull`](PostError::QueueFull), poll
    /// the completion queue and try again. The other errors say what is wrong with the payload or
    /// the operation.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub fn post<O, P>(&mut self, mut request: Request<O, P>) -> Result<(), Refused<P>>
    where
        O: Operation<T>,
        P: Payload,
    {
        let next = match request.signaled {
            true => self.ring.vacancy().map(|vacancy| (vacancy, false)),
            false => self.ring.vacancy_and_must_signal(),
        };
        let Some((vacancy, must_signal)) = next else {
            return Err(refuse_as_full(request, &self.bounds));
        };
        // SAFETY: the queue is borrowed mutably, and a vacancy's slot is free.
        #[allow(unsafe_code)]
        let is_plain =
            unsafe { request.payload.prepare(self.buffers.at(vacancy.position()), &self.bounds) };
        if must_signal {
            return self.post_slow_path(request, true);
        }
        if !is_plain {
            return self.post_slow_path(request, false);
        }
        post_to(vacancy, request, &self.bounds, true, false)
    }

    /// Posts a request whose payload cannot take the fast path, or that must be signalled after
    /// all. Keeping this code apart lets the fast path treat a WQE's size and flags as constants.
    #[cold]
    #[inline(never)]
    fn post_slow_path<O, P>(
        &mut self,
        request: Request<O, P>,
        must_signal: bool,
    ) -> Result<(), Refused<P>>
    where
        O: Operation<T>,
        P: Payload,
    {
        let vacancy = self.ring.vacancy().expect("`post` has found the slot free");
        post_to(vacancy, request, &self.bounds, false, must_signal)
    }
}

#[inline(always)]
fn post_to<O: EncodeOperation, P: Payload>(
    vacancy: SendVacancy<'_, Posted>,
    request: Request<O, P>,
    bounds: &Bounds,
    is_plain: bool,
    must_signal: bool,
) -> Result<(), Refused<P>> {
    let checked = check(request, bounds, is_plain)?;
    let duties = WqeDuties { starts_batch: true, must_signal };
    vacancy.post(
        checked.link_fields(),
        #[inline(always)]
        |wqe| checked.write(wqe, duties),
    );
    Ok(())
}

impl<T: Connected> SendQueue<T> {
    /// Posts a [`Request::send`] with no options.
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    #[inline(always)]
    #[doc(alias = "IBV_WR_SEND")]
    pub fn send<P: Payload>(&mut self, payload: P, tag: u64) -> Result<(), Refused<P>> {
        self.post(Request::send(payload, tag))
    }

    /// Sends a copy of `data`, as an [`Inline`] payload.
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    #[inline(always)]
    #[doc(alias = "IBV_SEND_INLINE")]
    pub fn send_inline(&mut self, data: &[u8], tag: u64) -> Result<(), PostError> {
        self.send(Inline(data), tag).map_err(|refused| refused.error)
    }

    /// Posts an RDMA write: a [`Request::write`] with no options.
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    #[inline(always)]
    #[doc(alias = "IBV_WR_RDMA_WRITE")]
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
    /// Posts an RDMA read: a [`Request::read`] with no options.
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    #[inline(always)]
    #[doc(alias = "IBV_WR_RDMA_READ")]
    pub fn read<P: Destination>(
        &mut self,
        destination: P,
        from: RemoteAddress,
        tag: u64,
    ) -> Result<(), Refused<P>> {
        self.post(Request::read(destination, from, tag))
    }

    /// Posts an atomic compare and swap: a [`Request::compare_swap`] with no options.
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    #[inline(always)]
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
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

    /// Posts an atomic fetch and add: a [`Request::fetch_add`] with no options.
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    #[inline(always)]
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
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

impl<T> fmt::Debug for SendQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendQueue")
            .field("queue_pair", &self.shared.number())
            .finish_non_exhaustive()
    }
}

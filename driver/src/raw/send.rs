//! Posting to a send queue, with memory that is named by address and key.

#![allow(unsafe_code)]

use mthca_abi::card::wqe::{AddressVector, AtomicSegment, BindSegment, CtrlFlags, CtrlSegment};

use super::segments::Segments;
use crate::error::PostError;
use crate::ring::send::{NextSegmentFields, SendRing};
use crate::ring::send_batch::SqBatch;
use crate::ring::wqe::WqeWriter;
use crate::verbs::posted::{Posted, Summary};
use crate::verbs::{BufferList, Capacity, CompletionKind, RemoteAddress};

/// What a request on the send queue does. The caller has checked that the transport has it.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "these are InfiniBand's operations, with their operands")]
pub enum Operation<'a> {
    Send,
    SendTo { address: &'a AddressVector, qpn: u32, qkey: u32 },
    Write(RemoteAddress),
    Read(RemoteAddress),
    CompareSwap { at: RemoteAddress, expected: u64, new: u64 },
    FetchAdd { at: RemoteAddress, addend: u64 },
    Bind(&'a BindSegment),
}

/// A request for the send queue, like `struct ibv_send_wr`.
#[derive(Clone, Copy)]
pub struct SendRequest<'a, S> {
    /// Comes back in the completion.
    pub id: u64,
    /// What the request does.
    pub operation: Operation<'a>,
    /// The request's local memory.
    pub segments: S,
    /// For a send or a write, the immediate data in host byte order.
    pub immediate: Option<u32>,
    /// For a send or a write, whether the data is copied into the WQE.
    pub is_inline: bool,
    /// Whether the request gives a completion even if it succeeds.
    pub signaled: bool,
    /// Whether the message wakes a receiver that waits for solicited ones.
    pub solicited: bool,
    /// Whether the request waits for earlier reads and atomics.
    pub fence: bool,
}

/// The send queue of a queue pair that has reached RTS or the error state.
pub struct SendQueue {
    pub(super) ring: SendRing<Posted>,
    pub(super) capacity: Capacity,
}

/// Requests that share a doorbell.
pub struct SendBatch<'a> {
    wqes: SqBatch<'a, Posted>,
    capacity: &'a Capacity,
}

impl SendQueue {
    /// Posts one request.
    ///
    /// # Safety
    /// The queue pair must still exist, and not have been reset since it gave this queue. Inline
    /// data must be readable, and the card may use any other memory that the request names until
    /// the request has ended.
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        request: SendRequest<'_, impl Segments>,
    ) -> Result<(), PostError> {
        let len = request.check(&self.capacity)?;
        let full = PostError::QueueFull { depth: self.capacity.send_depth };
        self.ring.vacancy().ok_or(full)?.post(
            request.link_fields(),
            // SAFETY: the request has been checked, and the caller vouches for its inline data.
            #[inline(always)]
            move |wqe| unsafe { request.write(wqe, len, true) },
        );
        Ok(())
    }

    /// Runs `post`, and then tells the card of all the requests that it has added.
    #[inline(always)]
    pub fn batch<R>(&mut self, post: impl FnOnce(&mut SendBatch<'_>) -> R) -> R {
        let mut batch = SendBatch { wqes: self.ring.batch(), capacity: &self.capacity };
        let result = post(&mut batch);
        batch.wqes.publish();
        result
    }
}

impl SendBatch<'_> {
    /// Whether the next request takes the short way into the ring. A loop that posts only while
    /// this holds is compiled without the long way.
    #[inline(always)]
    pub fn is_in_run(&self) -> bool {
        self.wqes.is_in_run()
    }

    /// Adds a request to the batch.
    ///
    /// # Safety
    /// As for [`SendQueue::post`].
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        request: SendRequest<'_, impl Segments>,
    ) -> Result<(), PostError> {
        let (len, fields) = (request.check(self.capacity)?, request.link_fields());
        if self.wqes.is_in_run() {
            self.wqes.continue_run(
                fields,
                // SAFETY: the request has been checked, and the caller vouches for its inline data.
                #[inline(always)]
                move |wqe| unsafe { request.write(wqe, len, false) },
            );
        } else if self.wqes.has_room() {
            // The ring's duty to signal is ignored. That CQE could overrun a CQ which the
            // application has sized for its own signalled requests.
            self.wqes.start_run(
                fields,
                // SAFETY: as above.
                #[inline(always)]
                move |wqe, duties| unsafe { request.write(wqe, len, duties.starts_batch) },
            );
        } else {
            return Err(PostError::QueueFull { depth: self.capacity.send_depth });
        }
        Ok(())
    }
}

impl<S: Segments> SendRequest<'_, S> {
    /// Checks that the request fits in a WQE, and returns the length of its message.
    #[inline(always)]
    fn check(&self, capacity: &Capacity) -> Result<u32, PostError> {
        // An atomic's operands take the room of one data segment.
        let is_atomic =
            matches!(self.operation, Operation::CompareSwap { .. } | Operation::FetchAdd { .. });
        let len = self.segments.measure(capacity.send_segments - u32::from(is_atomic))?;
        if self.is_inline && len > capacity.inline_len {
            std::hint::cold_path();
            return Err(PostError::InlineTooLong { len: len as usize, limit: capacity.inline_len });
        }
        Ok(len)
    }

    #[inline(always)]
    fn kind(&self) -> CompletionKind {
        match self.operation {
            Operation::Send | Operation::SendTo { .. } => CompletionKind::Send,
            Operation::Write(_) => CompletionKind::Write,
            Operation::Read(_) => CompletionKind::Read,
            Operation::CompareSwap { .. } => CompletionKind::CompareSwap,
            Operation::FetchAdd { .. } => CompletionKind::FetchAdd,
            Operation::Bind(_) => CompletionKind::Bind,
        }
    }

    #[inline(always)]
    fn link_fields(&self) -> NextSegmentFields {
        let opcode = self.kind().wqe_opcode(self.immediate.is_some());
        NextSegmentFields { opcode, fence: self.fence }
    }

    /// Writes the WQE from its control segment on, and returns what its slot keeps.
    ///
    /// # Safety
    /// Inline data must be readable.
    #[inline(always)]
    unsafe fn write(&self, wqe: &mut WqeWriter<'_>, len: u32, starts_batch: bool) -> Posted {
        let flags = CtrlFlags::pack(self.signaled, self.solicited);
        wqe.push(CtrlSegment { flags, immediate: self.immediate.unwrap_or(0).into() });
        match self.operation {
            Operation::Send => {}
            Operation::SendTo { address, qpn, qkey } => wqe.push_ud_segment(address, qpn, qkey),
            Operation::Write(at) | Operation::Read(at) => wqe.push(at.segment()),
            Operation::CompareSwap { at, expected, new } => {
                wqe.push(at.segment());
                wqe.push(AtomicSegment { swap_add: new.into(), compare: expected.into() });
            }
            Operation::FetchAdd { at, addend } => {
                wqe.push(at.segment());
                wqe.push(AtomicSegment { swap_add: addend.into(), compare: 0.into() });
            }
            Operation::Bind(segment) => wqe.push_ref(segment),
        }
        if self.is_inline {
            // SAFETY: the caller's promise.
            unsafe { self.segments.push_inline(wqe, len) };
        } else {
            self.segments.push_data(wqe);
        }
        let flags = if self.signaled { Summary::SIGNALED } else { Summary::SILENT };
        let summary = Summary { flags, kind: self.kind(), starts_batch, len, tag: self.id };
        Posted::Owned(summary, BufferList::new())
    }
}

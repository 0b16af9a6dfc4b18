//! The end of a request.

use mthca_abi::card::cq::{Cqe, Source};
use mthca_abi::wire::header::BthOpcode;

use super::{Buffer, BufferList};
use crate::error::WorkError;
use crate::ring::completion::{Held, Outcome, Polled};

/// A request that has ended, with its buffers. Every posted request gives exactly one, and those
/// of one queue come in the order of posting.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The value that the request was posted with.
    pub tag: u64,
    /// The request's buffers. A receive's are as long as what arrived in them.
    pub buffers: BufferList,
    /// Whether it succeeded.
    pub result: Result<(), WorkError>,
    /// What it was.
    pub kind: CompletionKind,
    /// The bytes that it moved, or 0 if it failed.
    pub len: u32,
    /// Of a receive: the sender's immediate data.
    pub immediate: Option<u32>,
    /// The number of its queue pair.
    pub queue_pair: u32,
    pub(crate) source: Source,
}

/// What a completed request was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CompletionKind {
    /// A send.
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// A receive.
    Receive,
    /// A receive that a peer's write with immediate data used up. The bytes went to the region that
    /// the peer named, and the receive's buffers are empty.
    WriteReceived,
}

/// What a slot keeps while the card has the request.
pub(super) struct Posted {
    pub tag: u64,
    pub buffers: BufferList,
    /// Of a receive, the most that fits.
    pub len: u32,
    pub kind: CompletionKind,
    pub signaled: bool,
}

impl Held for Posted {
    #[inline(always)]
    fn is_signaled(&self) -> bool {
        self.signaled
    }
}

impl Completion {
    /// The first of its buffers, which for most requests is the only one.
    #[inline]
    pub fn into_buffer(mut self) -> Option<Buffer> {
        self.buffers.next()
    }

    #[inline(always)]
    pub(super) fn new(Polled { held, qp, outcome }: Polled<Posted>) -> Self {
        let Posted { tag, buffers, len, kind, .. } = held;
        let (result, immediate, source) = (Ok(()), None, Source::new());
        let done = Self { tag, buffers, result, kind, len, immediate, queue_pair: qp, source };
        match outcome {
            Outcome::Sent => done,
            Outcome::Received(cqe) => done.received(&cqe),
            Outcome::Failed(syndrome) => done.failed(WorkError::from_syndrome(syndrome)),
            Outcome::Cancelled => done.failed(WorkError::Cancelled),
        }
    }

    #[inline(always)]
    fn received(mut self, cqe: &Cqe) -> Self {
        let (operation, len) = (BthOpcode(cqe.opcode).operation(), cqe.byte_count.get());
        if operation.is_send() && len <= self.len {
            self.buffers.spread(len);
        } else if operation.is_write() && operation.has_immediate() {
            self.buffers.spread(0);
            self.kind = CompletionKind::WriteReceived;
        } else {
            return self.failed(WorkError::BadCompletion);
        }
        self.len = len;
        self.immediate = operation.has_immediate().then_some(cqe.immediate.get());
        self.source = cqe.source;
        self
    }

    #[inline(always)]
    fn failed(mut self, error: WorkError) -> Self {
        std::hint::cold_path();
        if self.kind == CompletionKind::Receive {
            self.buffers.spread(0);
        }
        self.result = Err(error);
        self.len = 0;
        self
    }
}

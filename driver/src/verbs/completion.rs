//! The end of a request.

use mthca_abi::wire::header::{BthOpcode, Grh};
use zerocopy::transmute;

use super::posted::{Posted, Transfer};
use super::{Buffer, BufferList, MemoryWindow, Sender};
use crate::error::{RequestError, WorkError};
use crate::ring::completion::{Outcome, Polled};
use crate::ring::cqes::Arrival;

/// A request that has ended, with its buffers. Every request that is posted to a queue pair gives
/// exactly one, and those of its send or its receive queue come in the order of posting.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The value that the request was posted with.
    pub tag: u64,
    /// The request's buffers. A receive's are as long as what arrived in them.
    pub buffers: BufferList,
    /// Whether it succeeded. [`check`](Self::check) gives a fuller error.
    pub result: Result<(), WorkError>,
    /// What it was.
    pub kind: CompletionKind,
    /// The bytes that it moved, or 0 if it failed.
    pub len: u32,
    /// Of a receive: the sender's immediate data, in host order.
    pub immediate: Option<u32>,
    /// The number of its queue pair.
    pub queue_pair: u32,
    origin: Origin,
    window: Option<MemoryWindow>,
}

/// The other queue pair, with a datagram's raw `Source` or the LID that a failed request was for,
/// and otherwise zero. It is one word, as each field is a store on every poll.
#[derive(Clone, Copy, Debug)]
struct Origin(u64);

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
    /// An atomic compare-and-swap.
    CompareSwap,
    /// An atomic fetch-and-add.
    FetchAdd,
    /// A window's bind or unbind.
    Bind,
    /// A receive.
    Receive,
    /// A receive that a peer's write with immediate data used up. The bytes went to the region that
    /// the peer named, and the receive's buffers are empty.
    WriteReceived,
}

impl Completion {
    /// Its [`result`](Self::result), with an error that says which request failed and who the peer was.
    ///
    /// # Errors
    /// If the request failed.
    #[inline]
    pub fn check(&self) -> Result<(), RequestError> {
        let &Self { tag, queue_pair, origin, .. } = self;
        self.result.map_err(|cause| {
            let (peer_lid, peer_queue_pair) =
                origin.parts().map(|(lid, qp)| (lid as u16, qp)).unzip();
            RequestError { cause, tag, queue_pair, peer_lid, peer_queue_pair }
        })
    }

    /// The first of its buffers, which for most requests is the only one.
    #[inline]
    pub fn into_buffer(mut self) -> Option<Buffer> {
        self.buffers.pop_front()
    }

    /// The window of a bind or unbind, whether or not that succeeded.
    pub fn into_window(self) -> Option<MemoryWindow> {
        let mut window = self.window?;
        self.result.is_ok().then(|| window.settle());
        Some(window)
    }

    /// Where a received datagram came from. Its [global route header](Sender::global) is kept with
    /// the buffers, so ask before taking the last of them out.
    pub fn sender(&self) -> Option<Sender> {
        let (source, remote_qp) = self.origin.parts().filter(|_| self.result.is_ok())?;
        Some(Sender::new(
            transmute!(source),
            remote_qp,
            self.buffers.iter().next().map(Buffer::grh),
        ))
    }

    /// What the peer's memory held before a successful atomic operation. It is also in the buffer.
    pub fn previous_value(&self) -> Option<u64> {
        let atomic = matches!(self.kind, CompletionKind::CompareSwap | CompletionKind::FetchAdd);
        let buffer = self.buffers.iter().next().filter(|_| atomic && self.result.is_ok())?;
        buffer.first_chunk().copied().map(u64::from_ne_bytes)
    }

    #[inline(always)]
    pub(super) fn new(Polled { held, qp, outcome }: Polled<Posted>) -> Self {
        let (Transfer { tag, buffers, len, kind, datagram, .. }, window) = match held {
            Posted::Transfer(transfer) => (transfer, None),
            Posted::Bind { tag, window } => {
                std::hint::cold_path();
                (Transfer::new(CompletionKind::Bind, tag, BufferList::new(), 0), Some(window))
            }
        };
        let (result, immediate, origin) = (Ok(()), None, Origin(0));
        let done =
            Self { tag, buffers, result, kind, len, immediate, queue_pair: qp, origin, window };
        match outcome {
            Outcome::Sent => done,
            Outcome::Received(arrival) => done.received(arrival, datagram),
            Outcome::Failed(syndrome, peer) => {
                let failed = done.failed(WorkError::from_syndrome(syndrome));
                Self { origin: Origin::of_peer(peer), ..failed }
            }
            Outcome::Cancelled => done.failed(WorkError::Cancelled),
        }
    }

    #[inline(always)]
    fn received(mut self, arrival: Arrival, datagram: bool) -> Self {
        let operation = BthOpcode(arrival.opcode).operation();
        // A count too small for the GRH becomes one too large for any buffer.
        let len = arrival.len.wrapping_sub(if datagram { size_of::<Grh>() as u32 } else { 0 });
        if operation.is_send() {
            if len > self.len || !self.buffers.spread(len) {
                return self.failed(WorkError::BadCompletion);
            }
        } else if operation.is_write() && operation.has_immediate() && !datagram {
            self.buffers.spread(0);
            self.kind = CompletionKind::WriteReceived;
        } else {
            return self.failed(WorkError::BadCompletion);
        }
        self.len = len;
        self.immediate = operation.has_immediate().then_some(arrival.immediate);
        if datagram {
            self.origin = Origin::new(arrival.source, arrival.remote_qp);
        }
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

impl Origin {
    const IS_SET: u64 = 1 << 63;

    #[inline(always)]
    fn new(port: u32, qp: u32) -> Self {
        Self(Self::IS_SET | u64::from(qp) << 32 | u64::from(port))
    }

    /// Inlined, it would cost every poll its registers.
    #[cold]
    #[inline(never)]
    fn of_peer(peer: Option<(u16, u32)>) -> Self {
        peer.map_or(Self(0), |(lid, qp)| Self::new(lid.into(), qp))
    }

    fn parts(self) -> Option<(u32, u32)> {
        (self.0 != 0).then_some((self.0 as u32, ((self.0 & !Self::IS_SET) >> 32) as u32))
    }
}

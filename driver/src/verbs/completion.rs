//! Work completions, built from a posted request and what the card's CQE says about it.
//!
//! The CQE of a receive is interpreted as in Linux's `mthca_poll_one` (`mthca_cq.c`).

use mthca_abi::wire::header::{BthOpcode, Grh};
use zerocopy::transmute;

use super::posted::{Posted, Summary};
use super::{Buffer, BufferList, CompletionKind, MemoryWindow, Sender};
use crate::error::{RequestError, WorkError};
use crate::ring::completion::{PolledRequest, RequestOutcome};
use crate::ring::cqes::ReceiveCqe;
use crate::ring::wq_table::PeerQp;

/// A work completion: a request that has ended, with its buffers. Every request that is posted to a
/// queue pair gives exactly one completion, except a [silent](crate::Request::silent) one that
/// succeeds. The completions of a send queue, and those of a queue
/// pair's own receive queue, come in the order of posting.
#[doc(alias("ibv_wc", "WC"))]
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The value that the request was posted with (the work request ID).
    #[doc(alias = "wr_id")]
    pub tag: u64,
    /// The request's [`Buffer`]s. After a receive, the length of each is what arrived in it. The
    /// list is empty if the request had any other kind of memory.
    pub buffers: BufferList,
    /// Whether the request succeeded (the completion status). [`check`](Self::check) gives a fuller
    /// error.
    #[doc(alias("status", "ibv_wc_status"))]
    pub result: Result<(), WorkError>,
    /// The request's operation.
    #[doc(alias = "opcode")]
    pub kind: CompletionKind,
    /// The number of bytes that the request moved, or 0 if it failed.
    #[doc(alias = "byte_len")]
    pub len: u32,
    /// For a receive, the sender's immediate data in host byte order, if it sent any.
    #[doc(alias("imm_data", "IBV_WC_WITH_IMM"))]
    pub immediate: Option<u32>,
    /// The number of the local queue pair (QPN).
    #[doc(alias = "qp_num")]
    pub queue_pair: u32,
    origin: Origin,
    /// The memory window of a bind or unbind.
    window: Option<MemoryWindow>,
}

/// The remote end of a received datagram or of a failed request, and zero for any other completion.
///
/// It is an [`UnpackedOrigin`] packed into one word, because each field of a [`Completion`] costs a
/// store on every poll. The low half is the port, the high half the QPN, and the top bit is
/// [`IS_SET`](Self::IS_SET).
#[derive(Clone, Copy, Debug)]
struct Origin(u64);

struct UnpackedOrigin {
    /// For a datagram, the CQE's raw dword with the source LID, SL and path bits. For a failed
    /// request, the peer's LID.
    port: u32,
    /// The number of the remote queue pair.
    qpn: u32,
}

impl Completion {
    /// The [`result`](Self::result), with an error that also says which request failed and who the
    /// peer was.
    ///
    /// # Errors
    /// If the request failed.
    #[doc(alias = "ibv_wc_status_str")]
    #[inline]
    pub fn check(&self) -> Result<(), RequestError> {
        let &Self { tag, queue_pair, origin, .. } = self;
        self.result.map_err(|cause| {
            let (peer_lid, peer_queue_pair) =
                origin.unpack().map(|peer| (peer.port as u16, peer.qpn)).unzip();
            RequestError { cause, tag, queue_pair, peer_lid, peer_queue_pair }
        })
    }

    /// The first of the request's buffers, which for most requests is the only one.
    #[inline]
    pub fn into_buffer(mut self) -> Option<Buffer> {
        self.buffers.pop_front()
    }

    /// The memory window of a bind or unbind, whether or not the request succeeded.
    pub fn into_window(self) -> Option<MemoryWindow> {
        self.window.map(MemoryWindow::release_old_regions)
    }

    /// Where a received datagram came from. The datagram's [global route header](Sender::global) is
    /// stored with the buffers, so call this before taking the last buffer out. For a receive into
    /// the queue's own buffers, use [`Message::sender`](crate::Message::sender).
    #[doc(alias("src_qp", "slid"))]
    pub fn sender(&self) -> Option<Sender> {
        let (source, qpn) = self.source()?;
        Some(Sender::new(transmute!(source), qpn, self.buffers.iter().next().map(Buffer::grh)))
    }

    /// For a received datagram, the CQE's raw dword with the source LID, and the sender's QPN.
    #[inline]
    pub(super) fn source(&self) -> Option<(u32, u32)> {
        self.origin.unpack().filter(|_| self.result.is_ok()).map(|origin| (origin.port, origin.qpn))
    }

    /// The value that the peer's memory held before a successful atomic operation. The request's
    /// buffer holds it too. If the result went to a [`RegionSlice`](crate::RegionSlice), this gives
    /// `None`, and the value is in the region.
    pub fn previous_value(&self) -> Option<u64> {
        let atomic = matches!(self.kind, CompletionKind::CompareSwap | CompletionKind::FetchAdd);
        let buffer = self.buffers.iter().next().filter(|_| atomic && self.result.is_ok())?;
        buffer.first_chunk().copied().map(u64::from_ne_bytes)
    }

    #[inline(always)]
    pub(super) fn new(
        PolledRequest { request: held, qpn: qp, outcome }: PolledRequest<Posted>,
    ) -> Self {
        let (summary, buffers, window) = match held {
            Posted::Owned(summary, buffers) => (summary, buffers, None),
            Posted::Shared(summary, share) => {
                std::hint::cold_path();
                drop(share);
                (summary, BufferList::new(), None)
            }
            Posted::Region(summary, registration) => {
                std::hint::cold_path();
                drop(registration);
                (summary, BufferList::new(), None)
            }
            Posted::Bind(summary, mut window) => {
                std::hint::cold_path();
                // The window records the outcome itself. It decides by that when to free regions,
                // so it cannot trust `result`, which the application can overwrite.
                window.set_succeeded(matches!(outcome, RequestOutcome::Sent));
                (summary, BufferList::new(), Some(window))
            }
        };
        let (Summary { tag, len, kind, .. }, datagram) = (summary, summary.has(Summary::DATAGRAM));
        let (result, immediate, origin) = (Ok(()), None, Origin(0));
        let done =
            Self { tag, buffers, result, kind, len, immediate, queue_pair: qp, origin, window };
        match outcome {
            RequestOutcome::Sent => done,
            RequestOutcome::Received(arrival) => done.received(arrival, datagram),
            RequestOutcome::Failed(syndrome, peer) => {
                let failed = done.failed(WorkError::from_syndrome(syndrome));
                Self { origin: Origin::of_peer(peer), ..failed }
            }
            RequestOutcome::Cancelled => done.failed(WorkError::Cancelled),
        }
    }

    /// Fills in what the CQE of a successful receive says. For a `datagram`, the CQE's byte count
    /// includes 40 bytes for the GRH, which are not in the buffers.
    #[inline(always)]
    fn received(mut self, arrival: ReceiveCqe, datagram: bool) -> Self {
        let operation = BthOpcode(arrival.opcode).operation();
        let mut len = arrival.byte_count;
        if datagram {
            // Without the hint, the compiler works the sender out for connected queue pairs too.
            std::hint::cold_path();
            // A byte count that is less than a GRH wraps around, and is refused below as too long.
            len = len.wrapping_sub(size_of::<Grh>() as u32);
            self.origin = Origin::new(arrival.source, arrival.remote_qpn);
        }
        if operation.has_immediate() {
            self.immediate = Some(arrival.immediate);
            // Only an RDMA write with immediate data leaves the buffers empty. As in Linux's
            // `mthca_poll_one`, every other opcode counts as a received send.
            if !operation.is_send() {
                std::hint::cold_path();
                self.buffers.scatter_len(0);
                return Self { kind: CompletionKind::WriteReceived, len, ..self };
            }
        }
        // A receive into `RawSegments` has no buffers, so the length that it was posted with decides.
        if self.buffers.scatter_len(len).unwrap_or(len <= self.len) {
            Self { len, ..self }
        } else {
            Self { immediate: None, origin: Origin(0), ..self }.failed(WorkError::BadCompletion)
        }
    }

    /// Marks the request as failed. A failed receive's buffers are emptied, as their contents are
    /// undefined.
    #[inline(always)]
    fn failed(mut self, error: WorkError) -> Self {
        std::hint::cold_path();
        if self.kind == CompletionKind::Receive {
            self.buffers.scatter_len(0);
        }
        self.result = Err(error);
        self.len = 0;
        self
    }
}

impl Origin {
    const IS_SET: u64 = 1 << 63;

    #[inline(always)]
    fn new(port: u32, qpn: u32) -> Self {
        Self(Self::IS_SET | u64::from(qpn) << 32 | u64::from(port))
    }

    /// Packs the LID and QPN of a failed request's peer. If this were inlined, it would take
    /// registers from the fast path of every poll.
    #[cold]
    #[inline(never)]
    fn of_peer(peer: Option<PeerQp>) -> Self {
        peer.map_or(Self(0), |PeerQp { lid, qpn }| Self::new(lid.into(), qpn))
    }

    #[inline]
    fn unpack(self) -> Option<UnpackedOrigin> {
        let qpn = ((self.0 & !Self::IS_SET) >> 32) as u32;
        (self.0 != 0).then_some(UnpackedOrigin { port: self.0 as u32, qpn })
    }
}

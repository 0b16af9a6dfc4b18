//! The errors of the data path: of posting a work request, and of its completion.

use std::fmt;

use mthca_abi::card::cq::Syndrome;

/// An error, together with the buffers or object that the failed call was given, so that nothing is
/// lost.
pub struct Refused<T, E = PostError> {
    /// Why the call failed.
    pub error: E,
    /// The buffers or object that the call would have taken over.
    pub returned: T,
}

/// Why a request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "a variant's words explain its fields")]
pub enum PostError {
    /// The queue is full. Poll for completions, and post again.
    #[error("the queue already holds its limit of {depth} requests; poll for completions")]
    QueueFull { depth: u32 },
    /// The request has more buffers than the queue's [`Capacity`](crate::Capacity) allows.
    #[error("{segments} segments are more than the queue's limit of {limit}")]
    TooManySegments { segments: usize, limit: u32 },
    /// The inline data is longer than [`Capacity::inline_len`](crate::Capacity::inline_len).
    #[error("{len} bytes are more than the queue's inline limit of {limit}")]
    InlineTooLong { len: usize, limit: u32 },
    /// The message, or one raw segment, is too long for the card or for the queue's own buffer.
    #[error("{len} bytes are more than the limit of {limit}")]
    TooLong { len: u64, limit: u32 },
    /// A buffer, window, region or address handle belongs to another protection domain.
    #[error("the request names something of another protection domain than its queue")]
    WrongDomain,
    /// The connection has a read depth of 0, so it allows no RDMA reads or atomics.
    #[error("the connection was made with a read depth of 0")]
    ReadsDisabled,
    /// An atomic operation's buffer is not 8 bytes long.
    #[error("an atomic operation needs a buffer of 8 bytes, not {len}")]
    AtomicLength { len: u32 },
    /// An atomic operation's address is not a multiple of 8.
    #[error("an atomic operation needs an address that is a multiple of 8, not {address:#x}")]
    Misaligned { address: u64 },
    /// The destination QP number has more than 24 bits.
    #[error("queue pair number {number:#x} is beyond the limit of 0xffffff")]
    BadQueuePair { number: u32 },
    /// The window's range is empty, or not inside the region.
    #[error("the window's range is empty, or not inside the region")]
    BadRange,
    /// The window is not bound.
    #[error("the window is not bound")]
    NotBound,
    /// The call needs the queue's own buffers, and the queue pair was built without
    /// [`send_buffer_len`](crate::QueuePairBuilder::send_buffer_len) or
    /// [`receive_buffer_len`](crate::QueuePairBuilder::receive_buffer_len).
    #[error(
        "the queue has no buffers of its own; build it with send_buffer_len or receive_buffer_len"
    )]
    NoOwnBuffers,
    /// The receive queue has [buffers of its own](crate::QueuePairBuilder::receive_buffer_len), and
    /// takes no others.
    #[error("the receive queue has buffers of its own, and takes no others; repost those")]
    HasOwnBuffers,
}

/// Why a posted request failed: the status of its work completion. The first failure stops the
/// queue, and the requests behind it are [`Flushed`](Self::Flushed).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[doc(alias = "ibv_wc_status")]
pub enum WorkError {
    /// The message is longer than the buffers that were to hold it, or a datagram is longer than
    /// the MTU.
    #[doc(alias = "IBV_WC_LOC_LEN_ERR")]
    #[error("the message is longer than the buffers that were to hold it")]
    LocalLength,
    /// The card found the request inconsistent.
    #[doc(alias = "IBV_WC_LOC_QP_OP_ERR")]
    #[error("the card found the request inconsistent")]
    LocalOperation,
    /// An lkey does not cover the memory that the request names.
    #[doc(alias = "IBV_WC_LOC_PROT_ERR")]
    #[error("a local key does not cover the memory that the request names")]
    LocalProtection,
    /// The peer's write named memory that it may not write.
    #[doc(alias = "IBV_WC_LOC_ACCESS_ERR")]
    #[error("the peer's write named memory that it may not write")]
    LocalAccess,
    /// The request was flushed, as its queue pair is in the error state.
    #[doc(alias = "IBV_WC_WR_FLUSH_ERR")]
    #[error("the request was flushed because its queue pair is in the error state")]
    Flushed,
    /// The card refused to bind the window.
    #[doc(alias = "IBV_WC_MW_BIND_ERR")]
    #[error("the card refused to bind the window")]
    WindowBind,
    /// The peer's response was not the one expected.
    #[doc(alias = "IBV_WC_BAD_RESP_ERR")]
    #[error("the peer's response was not the one expected")]
    BadResponse,
    /// The peer found the request invalid, or the receive that it had posted was too short.
    #[doc(alias = "IBV_WC_REM_INV_REQ_ERR")]
    #[error("the peer found the request invalid, or its receive too short")]
    RemoteInvalidRequest,
    /// The peer refused the rkey, the range or the kind of access.
    #[doc(alias = "IBV_WC_REM_ACCESS_ERR")]
    #[error("the peer refused the key, the range or the kind of access")]
    RemoteAccess,
    /// The peer could not carry the request out.
    #[doc(alias = "IBV_WC_REM_OP_ERR")]
    #[error("the peer could not carry the request out")]
    RemoteOperation,
    /// The peer did not answer. The link is down, or the peer's queue pair is not connected.
    #[doc(alias = "IBV_WC_RETRY_EXC_ERR")]
    #[error("the peer did not answer; check the link and that its queue pair is connected")]
    RetryExceeded,
    /// The peer had no receive posted, and the RNR retries ran out.
    #[doc(alias = "IBV_WC_RNR_RETRY_EXC_ERR")]
    #[error("the peer had no receive posted, and the retries for that ran out")]
    ReceiverNotReady,
    /// The request's queue was dropped or closed, or the card failed, before the request completed.
    #[error("its queue was dropped or closed, or the card failed, before the request completed")]
    Cancelled,
    /// The card's CQE for the request is impossible, such as one with more bytes than the receive
    /// had room for.
    #[error("the card's report of the request cannot be true")]
    BadCompletion,
    /// A CQE syndrome that has no variant here. A later release may give it one.
    #[error("the card reported unknown syndrome {0:#04x}")]
    Unknown(u8),
}

/// A request that has failed, from [`Completion::check`](crate::Completion::check).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("request {tag} of queue pair {queue_pair:#x}{} failed: {cause}", self.describe_peer())]
#[non_exhaustive]
pub struct RequestError {
    /// Why the request failed.
    #[source]
    pub cause: WorkError,
    /// The tag (`wr_id`) that the request was posted with.
    #[doc(alias = "wr_id")]
    pub tag: u64,
    /// The number of the request's queue pair.
    pub queue_pair: u32,
    /// The peer's LID, if the request was on the send queue of a connected queue pair and the card
    /// failed it.
    pub peer_lid: Option<u16>,
    /// The peer's QP number. It is present whenever `peer_lid` is.
    pub peer_queue_pair: Option<u32>,
}

/// Every buffer of a pool is in use, or an arena has no room for another of that size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("every buffer of the pool is in use")]
#[non_exhaustive]
pub struct PoolEmpty;

impl WorkError {
    /// The name by which snapshots know the error.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::LocalLength => "local_length",
            Self::LocalOperation => "local_operation",
            Self::LocalProtection => "local_protection",
            Self::LocalAccess => "local_access",
            Self::Flushed => "flushed",
            Self::WindowBind => "window_bind",
            Self::BadResponse => "bad_response",
            Self::RemoteInvalidRequest => "remote_invalid_request",
            Self::RemoteAccess => "remote_access",
            Self::RemoteOperation => "remote_operation",
            Self::RetryExceeded => "retry_exceeded",
            Self::ReceiverNotReady => "receiver_not_ready",
            Self::Cancelled => "cancelled",
            Self::BadCompletion => "bad_completion",
            Self::Unknown(_) => "unknown",
        }
    }

    #[cold]
    pub(crate) fn from_syndrome(syndrome: Syndrome) -> Self {
        match syndrome {
            Syndrome::LocalLength => Self::LocalLength,
            Syndrome::LocalQpOperation => Self::LocalOperation,
            Syndrome::LocalProtection => Self::LocalProtection,
            Syndrome::LocalAccess => Self::LocalAccess,
            Syndrome::WrFlush => Self::Flushed,
            Syndrome::MwBind => Self::WindowBind,
            Syndrome::BadResponse => Self::BadResponse,
            Syndrome::RemoteInvalidRequest => Self::RemoteInvalidRequest,
            Syndrome::RemoteAccess => Self::RemoteAccess,
            Syndrome::RemoteOperation => Self::RemoteOperation,
            Syndrome::RetryExceeded => Self::RetryExceeded,
            Syndrome::RnrRetryExceeded => Self::ReceiverNotReady,
            Syndrome(code) => Self::Unknown(code),
        }
    }
}

impl RequestError {
    fn describe_peer(&self) -> String {
        let peer = self.peer_queue_pair.zip(self.peer_lid);
        peer.map_or_else(String::new, |(qp, lid)| format!(", to queue pair {qp:#x} at LID {lid},"))
    }
}

impl<T, E> Refused<T, E> {
    #[inline(always)]
    pub(crate) fn new(error: E, returned: T) -> Self {
        std::hint::cold_path();
        Self { error, returned }
    }
}

impl<T, E: fmt::Debug> fmt::Debug for Refused<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T, E: fmt::Display> fmt::Display for Refused<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T, E: std::error::Error> std::error::Error for Refused<T, E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

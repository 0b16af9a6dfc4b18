//! The errors of posts and of the requests posted.

use std::fmt;

use mthca_abi::card::cq::Syndrome;

/// An error, together with what the failed call was given, so that nothing is lost.
pub struct Refused<T, E = PostError> {
    /// Why the call failed.
    pub error: E,
    /// What the call would have kept.
    pub returned: T,
}

/// Why a request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum PostError {
    #[error("the queue already holds its limit of {depth} requests; poll for completions")]
    QueueFull { depth: u32 },
    #[error("{segments} segments are more than the queue's limit of {limit}")]
    TooManySegments { segments: usize, limit: u32 },
    #[error("{len} bytes are more than the queue's inline limit of {limit}")]
    InlineTooLong { len: usize, limit: u32 },
    #[error("{len} bytes are more than the limit of {limit}")]
    TooLong { len: u64, limit: u32 },
    #[error("the request names something of another protection domain than its queue")]
    WrongDomain,
    #[error("the connection was made with a read depth of 0")]
    ReadsDisabled,
    #[error("an atomic operation needs a buffer of 8 bytes, not {len}")]
    AtomicLength { len: u32 },
    #[error("an atomic operation needs an address that is a multiple of 8, not {address:#x}")]
    Misaligned { address: u64 },
    #[error("queue pair number {number:#x} is beyond the limit of 0xffffff")]
    BadQueuePair { number: u32 },
    #[error("the window's range is empty, or not inside the region")]
    BadRange,
    #[error("the window is not bound")]
    NotBound,
}

/// Why a posted request failed. The first failure stops its queue, and the requests behind it are
/// [`Flushed`](Self::Flushed).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the variants")]
pub enum WorkError {
    #[error("the message is longer than the buffers that were to hold it")]
    LocalLength,
    #[error("the card found the request inconsistent")]
    LocalOperation,
    #[error("a local key does not cover the memory that the request names")]
    LocalProtection,
    #[error("the peer's write named memory that it may not write")]
    LocalAccess,
    #[error("the request was flushed because its queue pair is in the error state")]
    Flushed,
    #[error("the card refused to bind the window")]
    WindowBind,
    #[error("the peer's response was not the one expected")]
    BadResponse,
    #[error("the peer found the request invalid, or its receive too short")]
    RemoteInvalidRequest,
    #[error("the peer refused the key, the range or the kind of access")]
    RemoteAccess,
    #[error("the peer could not carry the request out")]
    RemoteOperation,
    #[error("the peer did not answer; check the link and that its queue pair is connected")]
    RetryExceeded,
    #[error("the peer had no receive posted, and the retries for that ran out")]
    ReceiverNotReady,
    #[error("its queue was dropped or closed, or the card failed, before the request completed")]
    Cancelled,
    #[error("the card's report of the request cannot be true")]
    BadCompletion,
    #[error("the card reported unknown syndrome {0:#04x}")]
    Unknown(u8),
}

/// A request that has failed, from [`Completion::check`](crate::Completion::check).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("request {tag} of queue pair {queue_pair:#x}{} failed: {cause}", self.describe_peer())]
#[non_exhaustive]
pub struct RequestError {
    /// Why it failed.
    pub cause: WorkError,
    /// The value that it was posted with.
    pub tag: u64,
    /// The number of its queue pair.
    pub queue_pair: u32,
    /// If the card failed a request of a connected send queue: the LID that it was connected to.
    pub peer_lid: Option<u16>,
    /// Likewise, the number of the peer's queue pair.
    pub peer_queue_pair: Option<u32>,
}

/// Every buffer of a pool is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("every buffer of the pool is in use")]
#[non_exhaustive]
pub struct PoolEmpty;

impl WorkError {
    #[cold]
    pub(crate) fn from_syndrome(syndrome: Syndrome) -> Self {
        match syndrome {
            Syndrome::LocalLength => Self::LocalLength,
            Syndrome::LocalQpOperation => Self::LocalOperation,
            Syndrome::LocalProtection => Self::LocalProtection,
            Syndrome::LocalAccess => Self::LocalAccess,
            Syndrome::Flushed => Self::Flushed,
            Syndrome::WindowBind => Self::WindowBind,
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

impl<T, E: std::error::Error> std::error::Error for Refused<T, E> {}

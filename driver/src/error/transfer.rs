//! The errors of the transfer layer.

use super::{PollError, PostError, WorkError};

/// Why a transfer was refused or failed, or a wait on a channel ended without its result.
///
/// Those up to [`TimedOut`](Self::TimedOut) leave the channel as it was. After any other it carries
/// nothing more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum TransferError {
    #[error("offset {offset} plus {len} bytes overflows")]
    OffsetOverflow { offset: u64, len: u64 },
    #[error("{len} bytes at offset {offset} do not fit in the peer's {size} bytes")]
    OutOfBounds { offset: u64, len: u64, size: u64 },
    #[error("the peer has not exposed that memory for reading")]
    NotReadable,
    #[error("the peer has not exposed that memory for writing")]
    NotWritable,
    #[error("a message of {len} bytes is beyond the peer's limit of {limit}")]
    MessageTooLong { len: u64, limit: u32 },
    #[error("the channel already has its limit of {limit} detached transfers; collect the oldest")]
    Backlogged { limit: usize },
    #[error(transparent)]
    Post(PostError),
    #[error("the transfer has already given its result")]
    Finished,
    #[error("the process can have no more descriptors, and sleeping takes one")]
    CannotSleep,
    #[error("the wait has timed out")]
    TimedOut,

    #[error("the peer has revoked that memory, or never exposed it")]
    Revoked,
    #[error("the transfer failed: {0}")]
    Failed(WorkError),
    #[error("an earlier request on the channel failed: {0}")]
    Aborted(WorkError),
    #[error("the connection has been closed")]
    Closed,
    #[error("the card has stopped the connection, as it does when the peer uses revoked memory")]
    Stopped,
    #[error("the peer sent {0}")]
    BadPeer(&'static str),
    #[error(transparent)]
    Card(PollError),
}

/// Why some bytes are not a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum DescriptorError {
    #[error("{len} bytes are too few for a descriptor, which has 24")]
    Truncated { len: usize },
    #[error("{len} bytes are too many for a descriptor, which has 24")]
    Oversized { len: usize },
    #[error("the descriptor has version {0}, and only 1 is known")]
    UnknownVersion(u8),
    #[error("the descriptor has {0}")]
    Malformed(&'static str),
}

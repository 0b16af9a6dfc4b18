//! Requests for a send queue.

use super::op::{self, Notifying};
use super::{Buffer, Destination, Payload, Recipient, RemoteAddress};

/// An operation `O` on the local memory `P`, for [`SendQueue::post`](crate::SendQueue::post).
///
/// The `tag` that each starts with comes back in its [`Completion`](crate::Completion).
#[derive(Debug)]
#[must_use]
pub struct Request<O, P> {
    pub(super) operation: O,
    pub(super) payload: P,
    pub(super) tag: u64,
    pub(super) immediate: Option<u32>,
    pub(super) signaled: bool,
    pub(super) solicited: bool,
    pub(super) fence: bool,
}

impl<P: Payload> Request<op::Send, P> {
    /// Sends a message into the peer's next receive.
    #[inline]
    pub fn send(payload: P, tag: u64) -> Self {
        Self::new(op::Send(()), payload, tag)
    }
}

impl<P: Payload> Request<op::Write, P> {
    /// Writes into the peer's memory.
    #[inline]
    pub fn write(payload: P, to: RemoteAddress, tag: u64) -> Self {
        Self::new(op::Write(to), payload, tag)
    }
}

impl<P: Destination> Request<op::Read, P> {
    /// Reads as many bytes of the peer's memory as `destination` is long.
    #[inline]
    pub fn read(destination: P, from: RemoteAddress, tag: u64) -> Self {
        Self::new(op::Read(from), destination, tag)
    }
}

impl<'a, P: Payload> Request<op::SendTo<'a>, P> {
    /// Sends a datagram. One that is longer than a packet fails with
    /// [`WorkError::LocalLength`](crate::WorkError::LocalLength).
    #[inline]
    pub fn send_to(payload: P, to: Recipient<'a>, tag: u64) -> Self {
        Self::new(op::SendTo(to), payload, tag)
    }
}

impl Request<op::CompareSwap, Buffer> {
    /// Replaces the peer's 64-bit value with `new` if it is `expected`. `at` must be a multiple of
    /// 8, and `result` 8 bytes long: it gets the [previous value](crate::Completion::previous_value).
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, tx, _rx, cq);
    /// let lock = pd.region(8, mthca::access::Atomic)?;
    /// tx.compare_swap(pd.buffer(8)?, lock.remote(), 0, 1, 1)?;
    /// assert_eq!(cq.wait(TIMEOUT)?.unwrap().previous_value(), Some(0));
    /// tx.fetch_add(pd.buffer(8)?, lock.remote(), 41, 2)?;
    /// assert_eq!(cq.wait(TIMEOUT)?.unwrap().previous_value(), Some(1));
    /// assert_eq!(lock.load_u64(0)?, 42);
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn compare_swap(
        result: Buffer,
        at: RemoteAddress,
        expected: u64,
        new: u64,
        tag: u64,
    ) -> Self {
        Self::new(op::CompareSwap { at, expected, new }, result, tag)
    }
}

impl Request<op::FetchAdd, Buffer> {
    /// Adds to the peer's 64-bit value, which wraps. The rest is as for [`Request::compare_swap`].
    #[inline]
    pub fn fetch_add(result: Buffer, at: RemoteAddress, addend: u64, tag: u64) -> Self {
        Self::new(op::FetchAdd { at, addend }, result, tag)
    }
}

impl<O, P> Request<O, P> {
    #[inline]
    fn new(operation: O, payload: P, tag: u64) -> Self {
        Self {
            operation,
            payload,
            tag,
            immediate: None,
            signaled: true,
            solicited: false,
            fence: false,
        }
    }

    /// Spares the card from reporting this request's success. It still completes, once a later
    /// request's report shows that it must have. One request in each half of the queue is always
    /// reported, so the queue cannot fill up for want of one.
    #[inline]
    pub fn unsignaled(self) -> Self {
        Self { signaled: false, ..self }
    }

    /// Holds this request back until all earlier reads and atomics on its queue have finished.
    #[inline]
    pub fn fence(self) -> Self {
        Self { fence: true, ..self }
    }
}

impl<O: Notifying, P> Request<O, P> {
    /// Adds a value to the peer's completion. A write then uses up one of the peer's receives too.
    /// The value is in host order here, and big-endian on the wire.
    #[inline]
    pub fn immediate(self, value: u32) -> Self {
        Self { immediate: Some(value), ..self }
    }

    /// Wakes a peer that waits for solicited completions only.
    #[inline]
    pub fn solicited(self) -> Self {
        Self { solicited: true, ..self }
    }
}

//! Requests for a send queue.

use mthca_abi::card::wqe::{RemoteSegment, WqeOpcode};

use self::sealed::Encode;
use super::{CompletionKind, Destination, Payload, Rc, RemoteAddress};
use crate::ring::wqe::Wqe;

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

/// An operation that the transport `T` has.
pub trait Operation<T>: Encode {}

/// The operations of a [`Request`].
pub mod op {
    use crate::RemoteAddress;

    /// See [`Request::send`](crate::Request::send).
    #[derive(Debug)]
    pub struct Send(pub(super) ());

    /// See [`Request::write`](crate::Request::write).
    #[derive(Debug)]
    pub struct Write(pub(super) RemoteAddress);

    /// See [`Request::read`](crate::Request::read).
    #[derive(Debug)]
    pub struct Read(pub(super) RemoteAddress);

    /// An operation that can complete one of the peer's receives.
    pub trait Notifying: super::Encode {}

    impl Notifying for Send {}
    impl Notifying for Write {}
}

pub(super) mod sealed {
    use super::{CompletionKind, Wqe, WqeOpcode};

    pub trait Encode {
        const KIND: CompletionKind;

        fn opcode(has_immediate: bool) -> WqeOpcode;
        /// Writes the segments between the control segment and the data.
        fn write(&self, wqe: &mut Wqe<'_>);
    }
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

    /// Holds this request back until all earlier reads on its queue have finished.
    #[inline]
    pub fn fence(self) -> Self {
        Self { fence: true, ..self }
    }
}

impl<O: op::Notifying, P> Request<O, P> {
    /// Adds a value to the peer's completion. A write then uses up one of the peer's receives too.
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

impl Operation<Rc> for op::Send {}
impl Operation<Rc> for op::Write {}
impl Operation<Rc> for op::Read {}

impl Encode for op::Send {
    const KIND: CompletionKind = CompletionKind::Send;

    #[inline(always)]
    fn opcode(has_immediate: bool) -> WqeOpcode {
        if has_immediate { WqeOpcode::SendWithImmediate } else { WqeOpcode::Send }
    }

    #[inline(always)]
    fn write(&self, _: &mut Wqe<'_>) {}
}

impl Encode for op::Write {
    const KIND: CompletionKind = CompletionKind::Write;

    #[inline(always)]
    fn opcode(has_immediate: bool) -> WqeOpcode {
        if has_immediate { WqeOpcode::WriteWithImmediate } else { WqeOpcode::Write }
    }

    #[inline(always)]
    fn write(&self, wqe: &mut Wqe<'_>) {
        push_remote(wqe, self.0);
    }
}

impl Encode for op::Read {
    const KIND: CompletionKind = CompletionKind::Read;

    #[inline(always)]
    fn opcode(_: bool) -> WqeOpcode {
        WqeOpcode::Read
    }

    #[inline(always)]
    fn write(&self, wqe: &mut Wqe<'_>) {
        push_remote(wqe, self.0);
    }
}

#[inline(always)]
fn push_remote(wqe: &mut Wqe<'_>, RemoteAddress { address, key }: RemoteAddress) {
    wqe.push(RemoteSegment { address: address.into(), key: key.into(), reserved: 0.into() });
}

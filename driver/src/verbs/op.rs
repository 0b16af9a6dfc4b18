//! The operations of a [`Request`](crate::Request).

use mthca_abi::card::Number;
use mthca_abi::card::wqe::{AtomicSegment, RemoteSegment, WqeOpcode};

use super::payload::Bounds;
use super::{CompletionKind, Connected, Rc, Recipient, RemoteAddress, Ud};
use crate::error::PostError;
use crate::ring::wqe::Wqe;

/// An operation that the transport `T` has.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Operation<T>: Encode {}

/// An operation that can complete one of the peer's receives.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Notifying: Encode {}

/// See [`Request::send`](crate::Request::send).
#[derive(Debug)]
pub struct Send(pub(super) ());

/// See [`Request::send_to`](crate::Request::send_to).
#[derive(Debug)]
pub struct SendTo<'a>(pub(super) Recipient<'a>);

/// See [`Request::write`](crate::Request::write).
#[derive(Debug)]
pub struct Write(pub(super) RemoteAddress);

/// See [`Request::read`](crate::Request::read).
#[derive(Debug)]
pub struct Read(pub(super) RemoteAddress);

/// See [`Request::compare_swap`](crate::Request::compare_swap).
#[derive(Debug)]
pub struct CompareSwap {
    pub(super) at: RemoteAddress,
    pub(super) expected: u64,
    pub(super) new: u64,
}

/// See [`Request::fetch_add`](crate::Request::fetch_add).
#[derive(Debug)]
pub struct FetchAdd {
    pub(super) at: RemoteAddress,
    pub(super) addend: u64,
}

impl<T: Connected> Operation<T> for Send {}
impl<T: Connected> Operation<T> for Write {}
impl Operation<Ud> for SendTo<'_> {}
impl Operation<Rc> for Read {}
impl Operation<Rc> for CompareSwap {}
impl Operation<Rc> for FetchAdd {}

impl Notifying for Send {}
impl Notifying for SendTo<'_> {}
impl Notifying for Write {}

pub(crate) trait Encode {
    const KIND: CompletionKind;

    #[inline(always)]
    fn opcode(has_immediate: bool) -> WqeOpcode {
        match (Self::KIND, has_immediate) {
            (CompletionKind::Write, false) => WqeOpcode::Write,
            (CompletionKind::Write, true) => WqeOpcode::WriteWithImmediate,
            (CompletionKind::Read, _) => WqeOpcode::Read,
            (CompletionKind::CompareSwap, _) => WqeOpcode::CompareSwap,
            (CompletionKind::FetchAdd, _) => WqeOpcode::FetchAdd,
            (_, false) => WqeOpcode::Send,
            (_, true) => WqeOpcode::SendWithImmediate,
        }
    }

    /// Whether the queue can take it with a payload of `len` bytes.
    #[inline(always)]
    fn check(&self, _bounds: &Bounds, _len: u32) -> Result<(), PostError> {
        Ok(())
    }

    /// Writes the segments between the control segment and the data.
    fn write(&self, wqe: &mut Wqe<'_>);
}

impl Encode for Send {
    const KIND: CompletionKind = CompletionKind::Send;

    #[inline(always)]
    fn write(&self, _: &mut Wqe<'_>) {}
}

impl Encode for SendTo<'_> {
    const KIND: CompletionKind = CompletionKind::Send;

    #[inline(always)]
    fn check(&self, bounds: &Bounds, _: u32) -> Result<(), PostError> {
        match self.0.queue_pair {
            ..=Number::MASK => bounds.check_domain(self.0.handle.domain),
            number => Err(PostError::BadQueuePair { number }),
        }
    }

    #[inline(always)]
    fn write(&self, wqe: &mut Wqe<'_>) {
        wqe.push_destination(&self.0.handle.vector, self.0.queue_pair, self.0.qkey);
    }
}

impl Encode for Write {
    const KIND: CompletionKind = CompletionKind::Write;

    #[inline(always)]
    fn write(&self, wqe: &mut Wqe<'_>) {
        push_remote(wqe, self.0);
    }
}

impl Encode for Read {
    const KIND: CompletionKind = CompletionKind::Read;

    #[inline(always)]
    fn check(&self, bounds: &Bounds, _: u32) -> Result<(), PostError> {
        check_reads(bounds)
    }

    #[inline(always)]
    fn write(&self, wqe: &mut Wqe<'_>) {
        push_remote(wqe, self.0);
    }
}

impl Encode for CompareSwap {
    const KIND: CompletionKind = CompletionKind::CompareSwap;

    #[inline(always)]
    fn check(&self, bounds: &Bounds, len: u32) -> Result<(), PostError> {
        check_atomic(bounds, len, self.at)
    }

    #[inline(always)]
    fn write(&self, wqe: &mut Wqe<'_>) {
        push_remote(wqe, self.at);
        wqe.push(AtomicSegment { swap_or_add: self.new.into(), compare: self.expected.into() });
    }
}

impl Encode for FetchAdd {
    const KIND: CompletionKind = CompletionKind::FetchAdd;

    #[inline(always)]
    fn check(&self, bounds: &Bounds, len: u32) -> Result<(), PostError> {
        check_atomic(bounds, len, self.at)
    }

    #[inline(always)]
    fn write(&self, wqe: &mut Wqe<'_>) {
        push_remote(wqe, self.at);
        wqe.push(AtomicSegment { swap_or_add: self.addend.into(), compare: 0.into() });
    }
}

#[inline(always)]
fn check_reads(bounds: &Bounds) -> Result<(), PostError> {
    if bounds.reads { Ok(()) } else { Err(PostError::ReadsDisabled) }
}

#[inline(always)]
fn check_atomic(bounds: &Bounds, len: u32, at: RemoteAddress) -> Result<(), PostError> {
    match (len, at.address % 8) {
        (8, 0) => check_reads(bounds),
        (8, _) => Err(PostError::Misaligned { address: at.address }),
        _ => Err(PostError::AtomicLength { len }),
    }
}

#[inline(always)]
fn push_remote(wqe: &mut Wqe<'_>, RemoteAddress { address, key }: RemoteAddress) {
    wqe.push(RemoteSegment { address: address.into(), key: key.into(), reserved: 0.into() });
}

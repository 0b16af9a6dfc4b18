//! The operations of a [`Request`](crate::Request): one type for each kind of send work request, so
//! that the compiler refuses an operation that a transport does not have.
//!
//! In the card's work queue entry (WQE), an operation's arguments become `wqe_segment_ud`,
//! `wqe_segment_remote_address` and `wqe_segment_atomic` of Mellanox's MT25218 manual (PRM).

use mthca_abi::card::Number;
use mthca_abi::card::wqe::{AtomicSegment, RaddrSegment, WqeOpcode};

use super::payload::Bounds;
use super::{CompletionKind, Connected, Rc, Recipient, RemoteAddress, Ud};
use crate::error::PostError;
use crate::ring::wqe::WqeWriter;

/// An operation that the transport `T` supports.
#[doc(alias = "ibv_wr_opcode")]
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Operation<T>: EncodeOperation {}

/// An operation that can consume one of the peer's receives, and so can carry immediate data and be
/// solicited.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Notifying: EncodeOperation {}

/// A send on a connected queue pair. See [`Request::send`](crate::Request::send).
#[derive(Debug)]
pub struct Send(pub(super) ());

/// A send of a datagram. See [`Request::send_to`](crate::Request::send_to).
#[derive(Debug)]
pub struct SendTo<'a>(pub(super) Recipient<'a>);

/// An RDMA write. See [`Request::write`](crate::Request::write).
#[derive(Debug)]
pub struct Write(pub(super) RemoteAddress);

/// An RDMA read. See [`Request::read`](crate::Request::read).
#[derive(Debug)]
pub struct Read(pub(super) RemoteAddress);

/// An atomic compare-and-swap. See [`Request::compare_swap`](crate::Request::compare_swap).
#[derive(Debug)]
pub struct CompareSwap {
    pub(super) at: RemoteAddress,
    pub(super) expected: u64,
    pub(super) new: u64,
}

/// An atomic fetch-and-add. See [`Request::fetch_add`](crate::Request::fetch_add).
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

/// How an operation is checked and written into a send WQE.
pub(crate) trait EncodeOperation {
    const KIND: CompletionKind;

    /// Checks that the send queue can take this operation with a payload of `len` bytes.
    #[inline(always)]
    fn check(&self, _bounds: &Bounds, _len: u32) -> Result<(), PostError> {
        Ok(())
    }

    /// Writes the WQE's segments that lie between the control segment and the data segments.
    fn write(&self, wqe: &mut WqeWriter<'_>);
}

impl EncodeOperation for Send {
    const KIND: CompletionKind = CompletionKind::Send;

    #[inline(always)]
    fn write(&self, _: &mut WqeWriter<'_>) {}
}

impl EncodeOperation for SendTo<'_> {
    const KIND: CompletionKind = CompletionKind::Send;

    #[inline(always)]
    fn check(&self, bounds: &Bounds, _: u32) -> Result<(), PostError> {
        match self.0.queue_pair {
            ..=Number::MASK => bounds.check_domain(self.0.handle.domain),
            number => Err(PostError::BadQueuePair { number }),
        }
    }

    #[inline(always)]
    fn write(&self, wqe: &mut WqeWriter<'_>) {
        wqe.push_ud_segment(&self.0.handle.vector, self.0.queue_pair, self.0.qkey);
    }
}

impl EncodeOperation for Write {
    const KIND: CompletionKind = CompletionKind::Write;

    #[inline(always)]
    fn write(&self, wqe: &mut WqeWriter<'_>) {
        wqe.push(self.0.segment());
    }
}

impl EncodeOperation for Read {
    const KIND: CompletionKind = CompletionKind::Read;

    #[inline(always)]
    fn check(&self, bounds: &Bounds, _: u32) -> Result<(), PostError> {
        check_reads_enabled(bounds)
    }

    #[inline(always)]
    fn write(&self, wqe: &mut WqeWriter<'_>) {
        wqe.push(self.0.segment());
    }
}

impl EncodeOperation for CompareSwap {
    const KIND: CompletionKind = CompletionKind::CompareSwap;

    #[inline(always)]
    fn check(&self, bounds: &Bounds, len: u32) -> Result<(), PostError> {
        check_atomic(bounds, len, self.at)
    }

    #[inline(always)]
    fn write(&self, wqe: &mut WqeWriter<'_>) {
        wqe.push(self.at.segment());
        wqe.push(AtomicSegment { swap_add: self.new.into(), compare: self.expected.into() });
    }
}

impl EncodeOperation for FetchAdd {
    const KIND: CompletionKind = CompletionKind::FetchAdd;

    #[inline(always)]
    fn check(&self, bounds: &Bounds, len: u32) -> Result<(), PostError> {
        check_atomic(bounds, len, self.at)
    }

    #[inline(always)]
    fn write(&self, wqe: &mut WqeWriter<'_>) {
        wqe.push(self.at.segment());
        wqe.push(AtomicSegment { swap_add: self.addend.into(), compare: 0.into() });
    }
}

#[inline(always)]
fn check_reads_enabled(bounds: &Bounds) -> Result<(), PostError> {
    if bounds.reads_enabled { Ok(()) } else { Err(PostError::ReadsDisabled) }
}

/// An atomic operation works on 8 aligned bytes, and counts against the same limit of outstanding
/// requests as an RDMA read.
#[inline(always)]
fn check_atomic(bounds: &Bounds, len: u32, at: RemoteAddress) -> Result<(), PostError> {
    match (len, at.address % 8) {
        (8, 0) => check_reads_enabled(bounds),
        (8, _) => Err(PostError::Misaligned { address: at.address }),
        _ => Err(PostError::AtomicLength { len }),
    }
}

impl CompletionKind {
    /// The opcode of a send queue's request of this kind.
    #[inline(always)]
    pub(crate) fn wqe_opcode(self, has_immediate: bool) -> WqeOpcode {
        match (self, has_immediate) {
            (Self::Write, false) => WqeOpcode::RdmaWrite,
            (Self::Write, true) => WqeOpcode::RdmaWriteImm,
            (Self::Read, _) => WqeOpcode::RdmaRead,
            (Self::CompareSwap, _) => WqeOpcode::AtomicCs,
            (Self::FetchAdd, _) => WqeOpcode::AtomicFa,
            (Self::Bind, _) => WqeOpcode::BindMw,
            (_, false) => WqeOpcode::Send,
            (_, true) => WqeOpcode::SendImm,
        }
    }
}

impl RemoteAddress {
    /// The segment of a WQE that names this address.
    #[inline(always)]
    pub(crate) fn segment(self) -> RaddrSegment {
        RaddrSegment { raddr: self.address.into(), rkey: self.key.into(), reserved: 0.into() }
    }
}

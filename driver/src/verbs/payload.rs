//! The local memory of a request.

use mthca_abi::card::wqe::DataSegment;

use super::buffer::MAX_LEN;
use super::{Buffer, BufferList, ProtectionDomain};
use crate::error::PostError;
use crate::hca::Limits;
use crate::ring::wqe::Wqe;

/// What can be sent or written: a [`Buffer`], a [`BufferList`], [`Inline`] bytes or
/// [`RawSegments`].
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Payload: Segments {}

/// What can be received or read into: any [`Payload`] but [`Inline`].
pub trait Destination: Payload {}

/// Bytes that are copied into the request itself. They need no registration, and spare the card a
/// fetch.
#[derive(Clone, Copy, Debug)]
pub struct Inline<'a>(pub &'a [u8]);

/// Registered memory, by address and key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawSegment {
    /// The first byte's address under the key.
    pub address: u64,
    /// Under 2 GiB.
    pub len: u32,
    /// [`Buffer::local_key`], or a region's remote key, of the queue pair's protection domain.
    pub key: u32,
}

/// Memory that the application keeps, and answers for, while the card uses it.
#[derive(Debug)]
pub struct RawSegments<'a>(&'a [RawSegment]);

/// What a queue allows a request.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub(super) domain: usize,
    pub(super) segments: u32,
    pub(super) inline_len: u32,
    pub(super) depth: u32,
    /// Whether it can read, and so also do atomics.
    pub(super) reads: bool,
}

/// With `whole`, buffers count by their capacity instead of their length.
pub(crate) trait Segments {
    /// Whether it needs none of the care that `is_plain` spares the next two.
    #[inline(always)]
    fn is_plain(&self, _bounds: &Bounds, _whole: bool) -> bool {
        true
    }
    /// The message's length, or with `whole` a bound on it, if the queue can take it.
    fn measure(&self, bounds: &Bounds, whole: bool, is_plain: bool) -> Result<u32, PostError>;
    /// Writes the data segments, and returns what must be kept until the request completes.
    fn write(self, wqe: &mut Wqe<'_>, whole: bool, is_plain: bool) -> BufferList;
}

impl<'a> RawSegments<'a> {
    /// Makes a payload that can be posted once.
    ///
    /// # Safety
    /// From the post until the request completes, or its queue pair is dropped, the memory must
    /// stay registered. Nothing may write it meanwhile, nor, in a receive or a read, read it. That
    /// includes holding a slice of it.
    #[inline]
    #[allow(unsafe_code)]
    pub unsafe fn new(segments: &'a [RawSegment]) -> Self {
        Self(segments)
    }
}

impl Bounds {
    pub(super) fn new(domain: &ProtectionDomain, depth: u32, segments: u32) -> Self {
        Self { domain: domain.identity(), segments, inline_len: 0, depth, reads: false }
    }

    #[inline(always)]
    pub(super) fn full(&self) -> PostError {
        PostError::QueueFull { depth: self.depth }
    }

    #[inline(always)]
    pub(super) fn check_domain(&self, domain: usize) -> Result<(), PostError> {
        // Under another device the same key would name other memory.
        if domain == self.domain { Ok(()) } else { Err(PostError::WrongDomain) }
    }

    #[inline(always)]
    fn check_list(&self, lengths: impl Iterator<Item = u32>) -> Result<u32, PostError> {
        let (segments, len) = lengths.fold((0, 0), |(n, sum), len| (n + 1, sum + u64::from(len)));
        if segments > self.segments as usize {
            return Err(PostError::TooManySegments { segments, limit: self.segments });
        }
        check_len(len, Limits::MESSAGE_LEN)
    }
}

#[inline(always)]
fn check_len(len: u64, limit: u32) -> Result<u32, PostError> {
    if len <= limit.into() { Ok(len as u32) } else { Err(PostError::TooLong { len, limit }) }
}

impl Payload for Buffer {}
impl Destination for Buffer {}

impl Segments for Buffer {
    /// If it is of the queue's domain and not empty.
    #[inline(always)]
    fn is_plain(&self, bounds: &Bounds, whole: bool) -> bool {
        self.has_room_in(bounds.domain) && (whole || self.segment(false).length != 0)
    }

    #[inline(always)]
    fn measure(&self, bounds: &Bounds, whole: bool, is_plain: bool) -> Result<u32, PostError> {
        // What arrives is checked against its capacity anyway.
        let len = if whole { MAX_LEN } else { self.segment(false).length.get() };
        if is_plain { Ok(len) } else { bounds.check_domain(self.domain()).map(|()| len) }
    }

    #[inline(always)]
    fn write(self, wqe: &mut Wqe<'_>, whole: bool, is_plain: bool) -> BufferList {
        if is_plain {
            wqe.push_ready(self.segment(whole))
        } else {
            wqe.push_data(self.segment(whole))
        }
        self.into()
    }
}

impl Payload for BufferList {}
impl Destination for BufferList {}

impl Segments for BufferList {
    #[inline]
    fn measure(&self, bounds: &Bounds, whole: bool, _: bool) -> Result<u32, PostError> {
        self.iter().try_for_each(|buffer| bounds.check_domain(buffer.domain()))?;
        bounds.check_list(self.iter().map(|buffer| buffer.segment(whole).length.get()))
    }

    #[inline]
    fn write(self, wqe: &mut Wqe<'_>, whole: bool, _: bool) -> BufferList {
        self.iter().for_each(|buffer| wqe.push_data(buffer.segment(whole)));
        self
    }
}

impl Payload for Inline<'_> {}

impl Segments for Inline<'_> {
    #[inline(always)]
    fn measure(&self, bounds: &Bounds, _: bool, _: bool) -> Result<u32, PostError> {
        let (len, limit) = (self.0.len(), bounds.inline_len);
        if len <= limit as usize {
            Ok(len as u32)
        } else {
            Err(PostError::InlineTooLong { len, limit })
        }
    }

    #[inline(always)]
    fn write(self, wqe: &mut Wqe<'_>, _: bool, _: bool) -> BufferList {
        if !self.0.is_empty() {
            wqe.push_inline(self.0);
        }
        BufferList::new()
    }
}

impl Payload for RawSegments<'_> {}
impl Destination for RawSegments<'_> {}

impl Segments for RawSegments<'_> {
    #[inline(always)]
    fn measure(&self, bounds: &Bounds, _: bool, _: bool) -> Result<u32, PostError> {
        self.0.iter().try_for_each(|segment| check_len(segment.len.into(), MAX_LEN).map(drop))?;
        bounds.check_list(self.0.iter().map(|segment| segment.len))
    }

    #[inline(always)]
    fn write(self, wqe: &mut Wqe<'_>, _: bool, _: bool) -> BufferList {
        for &RawSegment { address, len, key } in self.0 {
            wqe.push_data(&DataSegment::new(address, len, key));
        }
        BufferList::new()
    }
}

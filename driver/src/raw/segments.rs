//! A request's local memory, which is named by address and key, and how it goes into a WQE.

#![allow(unsafe_code)]

use std::slice;

use mthca_abi::card::wqe::DataSegment;

use crate::error::PostError;
use crate::hca::Limits;
use crate::ring::wqe::WqeWriter;

/// Part of a request's memory, laid out as `struct ibv_sge`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Segment {
    /// An address in the region, or for inline data a virtual address.
    pub address: u64,
    /// The number of bytes.
    pub len: u32,
    /// The region's lkey.
    pub lkey: u32,
}

/// A request's only segment, which is neither empty nor of 2 GiB or more. Most requests have such a
/// segment, and it needs none of the checks and loops that a list does.
#[derive(Clone, Copy)]
pub struct LoneSegment(Segment);

/// The local memory of one request: a slice of [`Segment`]s, or a [`LoneSegment`].
pub trait Segments: Copy {
    /// Checks that there are at most `limit` segments, and returns their total length.
    fn measure(self, limit: u32) -> Result<u32, PostError>;

    /// Writes the data segments. They must have been [measured](Self::measure).
    fn push_data(self, wqe: &mut WqeWriter<'_>);

    /// Copies the data into the WQE. `len` is what [`measure`](Self::measure) has returned.
    ///
    /// # Safety
    /// The data must be readable.
    unsafe fn push_inline(self, wqe: &mut WqeWriter<'_>, len: u32);
}

impl Segment {
    /// # Safety
    /// The segment must not be empty, and its address must be that of readable memory.
    #[inline(always)]
    unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(self.address as *const u8, self.len as usize) }
    }
}

impl LoneSegment {
    /// Returns `None` if the segment is empty, or has 2 GiB or more.
    #[inline(always)]
    pub fn new(&Segment { address, len, lkey }: &Segment) -> Option<Self> {
        // The fields are read one by one. The program has often just stored one of them, and a
        // wider load would have to wait until that store has reached the cache.
        (1..Limits::MESSAGE_LEN).contains(&len).then_some(Self(Segment { address, len, lkey }))
    }
}

impl Segments for LoneSegment {
    /// Every queue has room for one segment.
    #[inline(always)]
    fn measure(self, _: u32) -> Result<u32, PostError> {
        Ok(self.0.len)
    }

    #[inline(always)]
    fn push_data(self, wqe: &mut WqeWriter<'_>) {
        wqe.push(DataSegment::new(self.0.address, self.0.len, self.0.lkey));
    }

    #[inline(always)]
    unsafe fn push_inline(self, wqe: &mut WqeWriter<'_>, _: u32) {
        // SAFETY: the segment is not empty, and the caller vouches for its data.
        wqe.push_inline(unsafe { self.0.bytes() });
    }
}

impl Segments for &[Segment] {
    #[inline(always)]
    fn measure(self, limit: u32) -> Result<u32, PostError> {
        let len = match self {
            // Every queue has room for one segment.
            [only] => only.len.into(),
            _ if self.len() > limit as usize => {
                return Err(PostError::TooManySegments { segments: self.len(), limit });
            }
            _ => self.iter().map(|segment| u64::from(segment.len)).sum(),
        };
        if len > Limits::MESSAGE_LEN.into() {
            std::hint::cold_path();
            return Err(PostError::TooLong { len, limit: Limits::MESSAGE_LEN });
        }
        Ok(len as u32)
    }

    /// The card takes a length of 0 for 2 GiB, so an empty segment is left out, and one of 2 GiB is
    /// written as 0.
    #[inline(always)]
    fn push_data(self, wqe: &mut WqeWriter<'_>) {
        for &Segment { address, len, lkey } in self {
            if len > 0 {
                wqe.push(DataSegment::new(address, len % Limits::MESSAGE_LEN, lkey));
            }
        }
    }

    #[inline(always)]
    unsafe fn push_inline(self, wqe: &mut WqeWriter<'_>, len: u32) {
        // SAFETY: only segments that are not empty come here, and the caller vouches for those.
        let bytes = |segment: &Segment| unsafe { segment.bytes() };
        match self {
            _ if len == 0 => {}
            [only] => wqe.push_inline(bytes(only)),
            several => wqe.push_inline_parts(several.iter().filter(|one| one.len > 0).map(bytes)),
        }
    }
}

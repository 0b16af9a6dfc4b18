//! Buffers: registered memory that is the application's or the card's, and never both.
//!
//! Lending a slice of memory that is mapped for DMA is sound because a buffer's key allows no
//! remote access, so the card touches it only for a WQE that names it. Such a WQE exists only
//! while the buffer sits in a ring's slot, from which it returns once the card has reported the
//! request, its queue pair is reset, or the IOMMU has cut the card off. A transfer
//! holds a buffer in the same way, and an exposure for as long as its own key lasts.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use mthca_abi::card::wqe::DataSegment;
use mthca_abi::wire::header::Grh;

use super::domain::{ProtectionDomain, Registration};
use crate::error::{Error, PoolEmpty, Refused, Result, within};
use crate::hca::KeyAccess;
use crate::platform::DmaMemory;
use crate::ring::pool::{Lent, Pool};

/// A segment's length has 31 bits.
pub(super) const MAX_LEN: u32 = (1 << 31) - 1;
/// No two of a pool's buffers share a cache line.
const ALIGNMENT: usize = 64;
/// An identity is an aligned address, so it never has this bit.
const NO_CAPACITY: usize = 1;
const MAX_POOL_BUFFERS: usize = 1 << 24;

/// Registered bytes to send from or receive into. It dereferences to a slice.
///
/// Posting takes a buffer by value and its completion gives it back, so it cannot be touched while
/// the card has it. Sends, writes and reads use its [length](slice::len). A receive may fill its
/// whole [capacity](Self::capacity), and sets the length to what arrived.
///
/// Dropping one returns it to its pool, if it has one.
pub struct Buffer(Lent<Descriptor>);

/// Buffers of one size that share one registration. Taking one needs no system call or allocation.
pub struct BufferPool {
    buffers: Pool<Descriptor>,
    buffer_capacity: usize,
}

/// What the data path reads comes first, to share a cache line.
#[repr(C)]
struct Descriptor {
    /// Ready for a WQE. The one covers its length, and the other its capacity.
    filled: DataSegment,
    /// Its domain's identity, plus [`NO_CAPACITY`], so that a post can test both at once.
    domain: usize,
    segment: DataSegment,
    /// Set only inside a `BufferList`.
    next: Option<Buffer>,
    start: NonNull<u8>,
    /// Taken only by `into_vec`.
    registration: Option<Arc<Registration>>,
    /// That of the last datagram to arrive in it with one.
    grh: Grh,
}

// SAFETY: a descriptor owns its bytes as a `Box<[u8]>` would.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

impl ProtectionDomain {
    /// A new, zeroed buffer of `len` bytes.
    ///
    /// # Errors
    /// [`Error::OverLimit`] from 2 GiB up, [`Error::Pin`] if the memory cannot be pinned, and
    /// [`Error::Exhausted`] if the card has no key left.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        check_len(len)?;
        Registration::allocate(self, len, KeyAccess::LOCAL_WRITE).map(Buffer::whole)
    }

    /// Makes a buffer of `memory` where it lies. [`Buffer::into_vec`] gives it back.
    ///
    /// A process that forks needs Linux 5.12 or later for this. Before that, the next write to such
    /// memory would part it from the pages that the card has.
    ///
    /// # Errors
    /// As for [`buffer`](Self::buffer), together with the memory. A card behind a socket always
    /// gives [`Error::PrivateMemory`].
    pub fn register(&self, memory: Vec<u8>) -> Result<Buffer, Refused<Vec<u8>, Error>> {
        match check_len(memory.len()) {
            Ok(_) => Registration::pin(self, memory, KeyAccess::LOCAL_WRITE).map(Buffer::whole),
            Err(error) => Err(Refused { error, returned: memory }),
        }
    }

    /// A pool of `count` zeroed buffers of `len` bytes each.
    ///
    /// # Errors
    /// As for [`buffer`](Self::buffer), and [`Error::OverLimit`] for more than 2²⁴ buffers.
    pub fn buffer_pool(&self, count: usize, len: usize) -> Result<BufferPool> {
        let stride = check_len(len)?.next_multiple_of(ALIGNMENT);
        let total = within("a buffer count", count, MAX_POOL_BUFFERS)? * stride;
        let registration = Arc::new(Registration::allocate(self, total, KeyAccess::LOCAL_WRITE)?);
        // SAFETY: each buffer lies in its own stride of the new memory.
        let descriptor =
            |n: usize| unsafe { Descriptor::new(registration.clone(), n * stride, len) };
        Ok(BufferPool {
            buffers: Pool::new((0..count).rev().map(descriptor)),
            buffer_capacity: len,
        })
    }
}

pub(super) fn check_len(len: usize) -> Result<usize> {
    within("a buffer length", len, MAX_LEN as usize)
}

impl Descriptor {
    /// # Safety
    /// The range must be inside the memory and no longer than [`MAX_LEN`], and no other descriptor
    /// may cover any of it.
    unsafe fn new(registration: Arc<Registration>, offset: usize, len: usize) -> Self {
        // SAFETY: the caller keeps the offset inside the memory.
        let start = unsafe { registration.memory.as_ptr().add(offset) };
        Self::at(registration, offset, NonNull::slice_from_raw_parts(start, len))
    }

    fn at(registration: Arc<Registration>, offset: usize, memory: NonNull<[u8]>) -> Self {
        let len = memory.len();
        let address = registration.memory.iova() + offset as u64;
        let segment = DataSegment::new(address, len as u32, registration.key());
        Self {
            filled: segment,
            domain: registration.domain.identity() | if len == 0 { NO_CAPACITY } else { 0 },
            segment,
            next: None,
            start: memory.cast(),
            registration: Some(registration),
            grh: Grh::default(),
        }
    }
}

impl Buffer {
    fn whole(registration: Registration) -> Self {
        let len = registration.memory.len();
        // SAFETY: it is the memory's only descriptor, and each caller has checked the length.
        Self(Lent::alone(unsafe { Descriptor::new(Arc::new(registration), 0, len) }))
    }

    /// # Safety
    /// `memory` must be inside the registration, no longer than [`MAX_LEN`], and the buffer's to use
    /// for as long as it lives.
    pub(super) unsafe fn over(registration: Arc<Registration>, memory: NonNull<[u8]>) -> Self {
        let offset = memory.addr().get() - registration.memory.as_ptr().addr().get();
        Self(Lent::alone(Descriptor::at(registration, offset, memory)))
    }

    /// Its bytes, up to its length, to register again.
    ///
    /// # Safety
    /// The buffer must outlive the result, and not be used meanwhile.
    pub(super) unsafe fn as_dma_memory(&self) -> DmaMemory {
        let memory = NonNull::slice_from_raw_parts(self.0.start, self.data_len());
        // SAFETY: the bytes are initialised and pinned, and the caller lends them.
        unsafe { DmaMemory::borrowed(memory, self.address()) }
    }

    /// The most that its length can be.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.segment.length.get() as usize
    }

    /// Shortens or lengthens it. The bytes stay as they are.
    ///
    /// # Errors
    /// [`Error::OverLimit`] beyond its capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        self.0.filled.length = (within("a buffer length", len, self.capacity())? as u32).into();
        Ok(())
    }

    /// Makes it a copy of `data`.
    ///
    /// # Errors
    /// [`Error::OverLimit`] if that is longer than its capacity.
    #[inline]
    pub fn set_contents(&mut self, data: &[u8]) -> Result<()> {
        self.set_len(data.len())?;
        self.copy_from_slice(data);
        Ok(())
    }

    /// Its bytes, up to its length. A buffer from [`ProtectionDomain::register`] gives back the
    /// very vector, and any other a copy.
    pub fn into_vec(mut self) -> Vec<u8> {
        if !self.0.registration.as_ref().is_some_and(|shared| shared.memory.is_vec()) {
            return self.to_vec();
        }
        let registration = self.0.registration.take().and_then(Arc::into_inner);
        let mut vec = registration.expect("a vector has one buffer").into_vec();
        vec.truncate(self.data_len());
        vec
    }

    /// The key by which a [`RawSegment`](crate::RawSegment) can name this memory.
    pub fn local_key(&self) -> u32 {
        self.0.segment.key.get()
    }

    /// The address of its first byte under that key.
    pub fn address(&self) -> u64 {
        self.0.segment.address.get()
    }

    /// Its length, without making a slice of bytes that the card may be writing.
    #[inline(always)]
    pub(crate) fn data_len(&self) -> usize {
        self.0.filled.length.get() as usize
    }

    #[inline(always)]
    pub(super) fn domain(&self) -> usize {
        self.0.domain & !NO_CAPACITY
    }

    /// Whether it is of that domain, and has any capacity.
    #[inline(always)]
    pub(super) fn has_room_in(&self, domain: usize) -> bool {
        self.0.domain == domain
    }

    pub(super) fn grh(&self) -> &Grh {
        &self.0.grh
    }

    #[inline(always)]
    pub(super) fn set_grh(&mut self, grh: Grh) {
        self.0.grh = grh;
    }

    /// Covers its length, or with `whole` its capacity.
    #[inline(always)]
    pub(super) fn segment(&self, whole: bool) -> &DataSegment {
        if whole { &self.0.segment } else { &self.0.filled }
    }

    /// Takes as much of `len` as fits for its length, and returns the rest.
    #[inline(always)]
    pub(super) fn take_len(&mut self, len: u32) -> u32 {
        let taken = len.min(self.0.segment.length.get());
        self.0.filled.length.set(taken);
        len - taken
    }

    #[inline(always)]
    pub(super) fn next(&self) -> Option<&Self> {
        self.0.next.as_ref()
    }

    #[inline(always)]
    pub(super) fn next_mut(&mut self) -> &mut Option<Self> {
        &mut self.0.next
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and ours alone, and the card is not using them, for the
        // reason at the top of this file.
        unsafe { NonNull::slice_from_raw_parts(self.0.start, self.data_len()).as_ref() }
    }
}

impl AsRef<[u8]> for Buffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { NonNull::slice_from_raw_parts(self.0.start, self.data_len()).as_mut() }
    }
}

impl BufferPool {
    /// A buffer at its full length, with whatever bytes it last held.
    ///
    /// # Errors
    /// If all are in use.
    #[inline]
    pub fn take(&mut self) -> Result<Buffer, PoolEmpty> {
        let mut buffer = Buffer(self.buffers.take().ok_or(PoolEmpty)?);
        buffer.take_len(u32::MAX);
        Ok(buffer)
    }

    /// The capacity of each buffer.
    pub fn buffer_capacity(&self) -> usize {
        self.buffer_capacity
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len())
            .field("capacity", &self.capacity())
            .finish()
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferPool").field("buffer_capacity", &self.buffer_capacity).finish()
    }
}

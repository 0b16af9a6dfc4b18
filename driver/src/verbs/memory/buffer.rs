//! Buffers: registered memory that belongs to either the application or the card, and never to
//! both.
//!
//! A buffer lends slices of memory that is mapped for DMA. That is sound because a buffer's key
//! allows no remote access, so the card touches the memory only for a WQE that names it. Such a WQE
//! exists only while the buffer sits in a work queue's slot. The buffer leaves that slot once the
//! card has reported the request, the queue pair has been reset, or the IOMMU has cut the card off.
//! A channel's transfer holds its buffers in the same way, and an exposure holds its buffer for as
//! long as the exposure's own key is valid. The card only ever reads a shared buffer, so that one
//! lends its bytes at all times.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use mthca_abi::card::wqe::DataSegment;
use mthca_abi::wire::header::Grh;

use super::registration::{Registration, SharedRegistration};
use crate::error::{Error, PoolEmpty, Refused, Result, within};
use crate::hca::MptAccess;
use crate::platform::{DmaMemory, Protection};
use crate::ring::pool::{Lent, Pool, Share};
use crate::verbs::ProtectionDomain;

/// The longest buffer. A data segment's length has 31 bits (`wqe_segment_data_ptr.byte_count` in
/// the MT25218 PRM).
pub(in crate::verbs) const MAX_LEN: u32 = (1 << 31) - 1;
/// The alignment of a pool's buffers, so that no two share a cache line.
pub(super) const ALIGNMENT: usize = 64;
/// Set in [`BufferState::domain`] for a buffer whose capacity is 0. A domain's identity is an
/// aligned address, so it never has this bit itself.
const NO_CAPACITY: usize = 1;
pub(super) const MAX_POOL_BUFFERS: usize = 1 << 24;

/// Registered bytes to send from or receive into: a memory region for local access only. It
/// dereferences to a slice.
///
/// Posting takes a buffer by value and the completion gives it back, so the application cannot
/// touch it while the card has it. Sends, writes and reads use the buffer's [length](slice::len). A
/// receive may fill its whole [capacity](Self::capacity), and sets the length to what arrived.
///
/// Dropping a buffer returns it to its pool or arena, if it came from one. Every buffer that the
/// driver allocates starts on a 64-byte boundary.
#[doc(alias("ibv_mr", "IBV_ACCESS_LOCAL_WRITE"))]
pub struct Buffer(pub(super) Lent<BufferState>);

/// One of several owners of a buffer, none of which can change it.
#[derive(Clone)]
pub(crate) struct BufferShare(Share<BufferState>);

/// Buffers of one size that share one registration. Taking a buffer needs no system call or
/// allocation.
pub struct BufferPool {
    buffers: Pool<BufferState>,
    buffer_capacity: usize,
}

/// How much of a buffer a work request covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    /// The buffer's length, for every request of a send queue.
    Length,
    /// The buffer's whole capacity, for a receive.
    Capacity,
}

/// What a [`Buffer`] points to. The fields that posting and polling read come first, so that they
/// share a cache line.
#[repr(C)]
pub(super) struct BufferState {
    /// The data segment that covers the buffer's length, ready to be copied into a WQE.
    length_segment: DataSegment,
    /// The `ProtectionDomain::identity` of the buffer's domain, with [`NO_CAPACITY`] set if the
    /// buffer has no capacity. A post tests both with one comparison.
    domain: usize,
    /// The data segment that covers the buffer's capacity, ready to be copied into a receive WQE.
    capacity_segment: DataSegment,
    /// The next buffer of the `BufferList` that this buffer is in. It is `None` outside a list.
    next: Option<Buffer>,
    start: NonNull<u8>,
    /// Keeps the memory registered. It is `None` only once the buffer has been dropped or turned into
    /// a vector.
    registration: Option<SharedRegistration>,
    /// The GRH of the last datagram that arrived in this buffer with a GRH.
    grh: Grh,
}

// SAFETY: only the pointer `start` keeps `BufferState` from being `Send`, and the state has the
// sole use of the bytes behind it, as a `Box<[u8]>` has.
unsafe impl Send for BufferState {}
// SAFETY: a shared `BufferState` gives only shared access to the bytes behind `start`, as a
// `Box<[u8]>` does.
unsafe impl Sync for BufferState {}

impl ProtectionDomain {
    /// Whether `buffer` is registered in this domain.
    pub(crate) fn owns(&self, buffer: &Buffer) -> bool {
        buffer.domain() == self.identity()
    }

    /// Allocates and registers a zeroed buffer of `len` bytes.
    ///
    /// # Errors
    /// [`Error::OverLimit`] from 2 GiB up, [`Error::Pin`] if the memory cannot be pinned, and
    /// [`Error::Exhausted`] if the card has no key left.
    #[doc(alias = "ibv_reg_mr")]
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        check_len(len)?;
        Registration::allocate(self, len, MptAccess::LOCAL_WRITE).map(Buffer::covering)
    }

    /// Registers `memory` in place as a buffer, without copying it. [`Buffer::into_vec`] gives the
    /// vector back.
    ///
    /// A process that forks needs Linux 5.12 or later for this. On older kernels, the first write
    /// to the memory after a `fork` would move it to new pages, while the card went on using the
    /// old ones.
    ///
    /// # Errors
    /// As for [`buffer`](Self::buffer), together with the memory. A card that is served over
    /// vfio-user always gives [`Error::PrivateMemory`].
    #[doc(alias = "ibv_reg_mr")]
    pub fn register(&self, memory: Vec<u8>) -> Result<Buffer, Refused<Vec<u8>, Error>> {
        match check_len(memory.len()) {
            Ok(_) => Registration::pin(self, memory, MptAccess::LOCAL_WRITE).map(Buffer::covering),
            Err(error) => Err(Refused { error, returned: memory }),
        }
    }

    /// Allocates and registers a pool of `count` zeroed buffers of `len` bytes each.
    ///
    /// # Errors
    /// As for [`buffer`](Self::buffer), and [`Error::OverLimit`] for more than 2²⁴ buffers.
    #[doc(alias = "ibv_reg_mr")]
    pub fn buffer_pool(&self, count: usize, len: usize) -> Result<BufferPool> {
        let stride = check_len(len)?.next_multiple_of(ALIGNMENT);
        let total = within("a buffer count", count, MAX_POOL_BUFFERS)? * stride;
        let registration =
            SharedRegistration::new(Registration::allocate(self, total, MptAccess::LOCAL_WRITE)?);
        // SAFETY: the new memory has `count` strides, and buffer `n` is the only one in stride `n`.
        // `len` is at most a stride, and has been checked against `MAX_LEN`.
        let state = |n: usize| unsafe { BufferState::new(registration.clone(), n * stride, len) };
        Ok(BufferPool { buffers: Pool::new((0..count).rev().map(state)), buffer_capacity: len })
    }
}

pub(in crate::verbs) fn check_len(len: usize) -> Result<usize> {
    within("a buffer length", len, MAX_LEN as usize)
}

impl BufferState {
    /// # Safety
    /// The `len` bytes at `offset` must lie inside the registration's memory, `len` must not exceed
    /// [`MAX_LEN`], and no other buffer may cover any of those bytes.
    pub unsafe fn new(registration: SharedRegistration, offset: usize, len: usize) -> Self {
        // SAFETY: the caller guarantees that `offset` lies inside the registration's memory.
        let start = unsafe { registration.memory.as_ptr().add(offset) };
        let address = registration.memory.iova() + offset as u64;
        let segment = DataSegment::new(address, len as u32, registration.lkey());
        let domain = registration.domain.identity();
        // SAFETY: the segment names those bytes, and the caller guarantees the rest.
        unsafe { Self::from_parts(registration, domain, start, segment) }
    }

    /// Makes the buffer cover the `len` bytes at `offset` of its registration.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    #[inline]
    pub unsafe fn relocate(&mut self, offset: usize, len: usize) {
        let registration = self.registration();
        let (memory, lkey) = (&registration.memory, registration.lkey());
        let address = memory.iova() + offset as u64;
        // SAFETY: the caller guarantees that `offset` lies inside the registration's memory.
        self.start = unsafe { memory.as_ptr().add(offset) };
        self.capacity_segment = DataSegment::new(address, len as u32, lkey);
        self.length_segment = self.capacity_segment;
        self.domain = self.domain & !NO_CAPACITY | if len == 0 { NO_CAPACITY } else { 0 };
    }

    /// The state of a buffer over the bytes of `segment`, made without reading `registration`.
    ///
    /// # Safety
    /// `domain` must be the identity of the registration's domain. `segment` must name at most
    /// [`MAX_LEN`] of the registration's bytes, which the process has at `start`. They must stay
    /// valid, and free of uses that conflict with the buffer's, for as long as the buffer lives.
    pub unsafe fn from_parts(
        registration: SharedRegistration,
        domain: usize,
        start: NonNull<u8>,
        segment: DataSegment,
    ) -> Self {
        Self {
            length_segment: segment,
            domain: domain | if segment.byte_count.get() == 0 { NO_CAPACITY } else { 0 },
            capacity_segment: segment,
            next: None,
            start,
            registration: Some(registration),
            grh: Grh::default(),
        }
    }

    /// Lets go of the registration of a buffer that has been dropped.
    pub fn release_registration(&mut self) {
        self.registration = None;
    }

    #[inline]
    fn registration(&self) -> &Registration {
        self.registration.as_ref().expect("a live buffer has its registration")
    }
}

impl Buffer {
    /// A buffer over all of `registration`, which must be no longer than [`MAX_LEN`].
    fn covering(registration: Registration) -> Self {
        let (len, registration) =
            (registration.memory.len(), SharedRegistration::new(registration));
        // SAFETY: the range is the whole memory, and the registration is owned here, so no other
        // buffer covers it. Every caller has checked the length against `MAX_LEN`.
        Self(Lent::without_pool(unsafe { BufferState::new(registration, 0, len) }))
    }

    /// A buffer of no capacity. It needs no key, so it can be made even after the card has failed.
    pub(in crate::verbs) fn empty(domain: &ProtectionDomain) -> Self {
        let nothing = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
        // SAFETY: the slice is empty, so no memory is borrowed.
        let memory = unsafe { DmaMemory::borrowed(nothing, 0, Protection::ReadWrite) };
        let registration = Registration::new(domain, memory, MptAccess::LOCAL_WRITE);
        Self::covering(registration.expect("empty memory needs no key"))
    }

    /// The buffer's bytes, up to its length, for registering under a second key.
    ///
    /// # Safety
    /// The buffer must outlive the result, and must not be used while the result lives.
    pub(in crate::verbs) unsafe fn as_dma_memory(&self) -> DmaMemory {
        let memory = NonNull::slice_from_raw_parts(self.0.start, self.data_len());
        let registration = self.0.registration();
        // SAFETY: a buffer's bytes are initialised, and its registration keeps them pinned at this
        // bus address. The caller keeps the buffer alive and unused while the result lives.
        unsafe { DmaMemory::borrowed(memory, self.address(), registration.memory.protection()) }
    }

    /// The greatest length that the buffer can have.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity_segment.byte_count.get() as usize
    }

    /// Shortens or lengthens the buffer. Its bytes stay as they are.
    ///
    /// # Errors
    /// [`Error::OverLimit`] if `len` exceeds the buffer's capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        self.0.length_segment.byte_count =
            (within("a buffer length", len, self.capacity())? as u32).into();
        Ok(())
    }

    /// Copies `data` into the buffer, and sets the buffer's length to match.
    ///
    /// # Errors
    /// [`Error::OverLimit`] if `data` is longer than the buffer's capacity.
    #[inline]
    pub fn set_contents(&mut self, data: &[u8]) -> Result<()> {
        self.set_len(data.len())?;
        self.copy_from_slice(data);
        Ok(())
    }

    /// The buffer's bytes, up to its length. A buffer from [`ProtectionDomain::register`] is
    /// deregistered and gives back the original vector. Any other buffer gives a copy.
    pub fn into_vec(mut self) -> Vec<u8> {
        if !self.0.registration().memory.is_vec() {
            return self.to_vec();
        }
        let registration = self.0.registration.take().and_then(|mut shared| shared.place().take());
        let mut vec = registration.expect("a live buffer has its registration").into_vec();
        vec.truncate(self.data_len());
        vec
    }

    /// The local key (lkey) by which a [`RawSegment`](crate::RawSegment) can name this memory.
    #[doc(alias = "lkey")]
    pub fn local_key(&self) -> u32 {
        self.0.capacity_segment.lkey.get()
    }

    /// The address by which a [`RawSegment`](crate::RawSegment) can name the buffer's first byte.
    /// This is not a virtual address.
    pub fn address(&self) -> u64 {
        self.0.capacity_segment.address.get()
    }

    /// The buffer's length. Unlike `len`, this makes no slice, so it may be called while the card
    /// is writing the bytes.
    #[inline(always)]
    pub(crate) fn data_len(&self) -> usize {
        self.0.length_segment.byte_count.get() as usize
    }

    /// The `ProtectionDomain::identity` of the buffer's domain.
    #[inline(always)]
    pub(in crate::verbs) fn domain(&self) -> usize {
        self.0.domain & !NO_CAPACITY
    }

    /// Whether the buffer belongs to the domain whose `ProtectionDomain::identity` is `domain`, and
    /// has a capacity above 0.
    #[inline(always)]
    pub(in crate::verbs) fn has_capacity_in(&self, domain: usize) -> bool {
        self.0.domain == domain
    }

    pub(in crate::verbs) fn grh(&self) -> &Grh {
        &self.0.grh
    }

    #[inline(always)]
    pub(in crate::verbs) fn set_grh(&mut self, grh: Grh) {
        self.0.grh = grh;
    }

    /// The data segment that covers `extent` of the buffer.
    #[inline(always)]
    pub(in crate::verbs) fn segment(&self, extent: Extent) -> &DataSegment {
        match extent {
            Extent::Length => &self.0.length_segment,
            Extent::Capacity => &self.0.capacity_segment,
        }
    }

    /// Sets the buffer's length to as much of `len` as fits, and returns how much of `len` is left
    /// over.
    #[inline(always)]
    pub(in crate::verbs) fn fill_up_to(&mut self, len: u32) -> u32 {
        let taken = len.min(self.0.capacity_segment.byte_count.get());
        self.0.length_segment.byte_count.set(taken);
        len - taken
    }

    #[inline(always)]
    pub(in crate::verbs) fn next(&self) -> Option<&Self> {
        self.0.next.as_ref()
    }

    #[inline(always)]
    pub(in crate::verbs) fn next_mut(&mut self) -> &mut Option<Self> {
        &mut self.0.next
    }
}

impl BufferShare {
    #[inline]
    pub(super) fn new(buffer: Buffer) -> Self {
        Self(buffer.0.share())
    }

    /// The buffer, if this is its last share.
    #[inline]
    pub(super) fn into_buffer(self) -> Result<Buffer, Self> {
        self.0.into_lent().map(Buffer).map_err(Self)
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        let len = self.segment().byte_count.get() as usize;
        // SAFETY: the bytes are initialised. Nothing writes them while the buffer is shared: a
        // share gives no mutable access, and is no destination for the card.
        unsafe { NonNull::slice_from_raw_parts(self.0.start, len).as_ref() }
    }

    #[inline(always)]
    pub(super) fn segment(&self) -> &DataSegment {
        &self.0.length_segment
    }

    /// The `ProtectionDomain::identity` of the buffer's domain.
    #[inline(always)]
    pub(super) fn domain(&self) -> usize {
        self.0.domain & !NO_CAPACITY
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and only this buffer can write them. The card is not
        // using them: its key allows no remote access, and whatever hands a buffer to the card owns
        // it, and makes no slice of it, until the card has let go.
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
        // SAFETY: the bytes are initialised, and `&mut self` excludes every other slice of them.
        // The card is not using them: its key allows no remote access, and whatever hands a buffer
        // to the card owns it, and makes no slice of it, until the card has let go.
        unsafe { NonNull::slice_from_raw_parts(self.0.start, self.data_len()).as_mut() }
    }
}

impl BufferPool {
    /// Takes a buffer from the pool. It has its full length, and whatever bytes it last held.
    ///
    /// # Errors
    /// [`PoolEmpty`] if all of the pool's buffers are in use.
    #[inline]
    pub fn take(&mut self) -> Result<Buffer, PoolEmpty> {
        let mut buffer = Buffer(self.buffers.take().ok_or(PoolEmpty)?);
        buffer.fill_up_to(u32::MAX);
        Ok(buffer)
    }

    /// Counts the buffers that are not in use, one by one, so that taking and dropping need not.
    pub fn available(&self) -> usize {
        self.buffers.available().count()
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

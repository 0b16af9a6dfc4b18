//! The words that the driver and the card share: ring entries and doorbell records.
//!
//! Those that the card may read or write at any moment are touched as atomics, which on x86-64 are
//! ordinary moves. Values are raw: layouts from `mthca-abi` bring their own byte order.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::DmaMemory;
use super::sync::{AtomicU32, AtomicU64, copy};

/// A ring of entries of at least `MIN` bytes each. Their number and size are powers of two.
#[derive(Clone)]
pub struct Entries<const MIN: usize> {
    base: NonNull<u8>,
    /// One less than the size of all entries together.
    mask: usize,
    size: usize,
    _memory: Arc<DmaMemory>,
}

/// One entry of a ring. An offset outside it is the driver's own bug, and panics.
#[derive(Clone, Copy)]
pub struct Entry<'a, const MIN: usize> {
    start: NonNull<u8>,
    size: usize,
    ring: PhantomData<&'a Entries<MIN>>,
}

/// An entry's place in its ring, from which its neighbours' are cheaper to find than by position.
#[derive(Clone, Copy)]
pub struct Place<'a, const MIN: usize> {
    /// A multiple of the size, within the mask.
    offset: usize,
    ring: &'a Entries<MIN>,
}

/// A doorbell record.
#[derive(Clone)]
pub struct Record(Entries<8>);

// SAFETY: the memory is kept alive. It is accessed atomically, but for what a ring's one poster writes.
unsafe impl<const MIN: usize> Send for Entries<MIN> {}
// SAFETY: as above.
unsafe impl<const MIN: usize> Sync for Entries<MIN> {}

impl<const MIN: usize> Entries<MIN> {
    pub fn new(memory: &Arc<DmaMemory>, offset: usize, count: u32, size: u32) -> Self {
        assert!(count.is_power_of_two() && size.is_power_of_two());
        assert!(size as usize >= MIN && MIN >= 8 && MIN.is_power_of_two());
        assert!(offset <= memory.len() && count as usize * size as usize <= memory.len() - offset);
        // SAFETY: just checked to be inside the memory.
        let base = unsafe { memory.as_ptr().add(offset) };
        assert!(base.cast::<u64>().is_aligned());
        Self {
            base,
            mask: count.checked_mul(size).expect("a ring is under 4 GiB") as usize - 1,
            size: size as usize,
            _memory: Arc::clone(memory),
        }
    }

    #[inline(always)]
    pub fn count(&self) -> u32 {
        ((self.mask + 1) / self.size) as u32
    }

    #[inline(always)]
    pub fn size(&self) -> u32 {
        self.size as u32
    }

    /// How far from the first entry the one at a free-running position lies.
    #[inline(always)]
    pub fn offset_of(&self, position: u32) -> usize {
        (position as usize * self.size) & self.mask
    }

    #[inline(always)]
    pub fn place(&self, position: u32) -> Place<'_, MIN> {
        Place { offset: self.offset_of(position), ring: self }
    }

    /// The entry at a free-running position.
    #[inline(always)]
    pub fn entry(&self, position: u32) -> Entry<'_, MIN> {
        self.place(position).entry()
    }

    /// The same, and quicker, where entries are `MIN` bytes.
    #[inline(always)]
    pub fn smallest_entry(&self, position: u32) -> Entry<'_, MIN> {
        let offset = (position as usize * MIN) & self.mask;
        // SAFETY: it is a multiple of `MIN` below the size of all entries, which is another.
        Entry { start: unsafe { self.base.add(offset) }, size: MIN, ring: PhantomData }
    }
}

impl<'a, const MIN: usize> Place<'a, MIN> {
    #[inline(always)]
    pub fn offset(self) -> u32 {
        self.offset as u32
    }

    #[inline(always)]
    pub fn next(self) -> Self {
        Self { offset: self.offset.wrapping_add(self.ring.size) & self.ring.mask, ..self }
    }

    #[inline(always)]
    pub fn previous(self) -> Self {
        Self { offset: self.offset.wrapping_sub(self.ring.size) & self.ring.mask, ..self }
    }

    #[inline(always)]
    pub fn entry(self) -> Entry<'a, MIN> {
        // SAFETY: the offset is that of one of the entries that `Entries::new` checked.
        let start = unsafe { self.ring.base.add(self.offset) };
        Entry { start, size: self.ring.size, ring: PhantomData }
    }
}

impl<const MIN: usize> Entry<'_, MIN> {
    #[inline(always)]
    fn word<A>(&self, offset: usize) -> &A {
        assert!(offset.is_multiple_of(size_of::<A>()));
        // For a constant offset the first test settles it at compile time.
        assert!(offset < MIN || offset < self.size);
        // SAFETY: `A` is an atomic of at most eight bytes, aligned and inside the entry.
        unsafe { self.start.add(offset).cast().as_ref() }
    }

    #[inline(always)]
    pub fn store32(&self, offset: usize, value: u32) {
        self.word::<AtomicU32>(offset).store(value, Relaxed);
    }

    /// Copies bytes into a part that is the caller's alone, as the card has yet to be told of it.
    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let to = self.range(offset, bytes.len());
        // SAFETY: the range is inside the entry. Only a ring's one poster writes its entries.
        unsafe { copy(bytes.as_ptr(), to, bytes.len()) }
    }

    /// The same, for a length that is not a constant and is mostly too short to be worth a call.
    #[inline(always)]
    pub fn write_short(&self, offset: usize, bytes: &[u8]) {
        let (to, from, len) = (self.range(offset, bytes.len()), bytes.as_ptr(), bytes.len());
        // SAFETY: as for `write`. Each arm has at least `size` bytes, and the two copies cover them.
        let both_ends = |size: usize| unsafe {
            copy(from, to, size);
            copy(from.add(len - size), to.add(len - size), size);
        };
        match len {
            16..=32 => both_ends(16),
            8..16 => both_ends(8),
            4..8 => both_ends(4),
            33..=64 => both_ends(32),
            _ => {
                std::hint::cold_path();
                self.write(offset, bytes);
            }
        }
    }

    #[inline(always)]
    fn range(&self, offset: usize, len: usize) -> *mut u8 {
        let end = offset + len;
        assert!(offset <= end && (end <= MIN || end <= self.size));
        // SAFETY: just checked to be inside the entry.
        unsafe { self.start.add(offset).as_ptr() }
    }

    #[inline(always)]
    pub fn store_pair(&self, offset: usize, values: [u32; 2]) {
        self.word::<AtomicU64>(offset).store(zerocopy::transmute!(values), Relaxed);
    }

    /// Like [`publish`](Self::publish). The card sees both words at once.
    #[inline(always)]
    pub fn publish_pair(&self, offset: usize, values: [u32; 2]) {
        self.word::<AtomicU64>(offset).store(zerocopy::transmute!(values), Release);
    }

    /// Stores a word that the card must not see before everything written so far.
    #[inline(always)]
    pub fn publish(&self, offset: usize, value: u32) {
        self.word::<AtomicU32>(offset).store(value, Release);
    }

    #[inline(always)]
    pub fn load32(&self, offset: usize) -> u32 {
        self.word::<AtomicU32>(offset).load(Relaxed)
    }

    /// Loads a word that vouches for what the card wrote before it.
    #[inline(always)]
    pub fn observe(&self, offset: usize) -> u32 {
        self.word::<AtomicU32>(offset).load(Acquire)
    }
}

impl Record {
    pub fn new(page: &Arc<DmaMemory>, offset: usize) -> Self {
        Self(Entries::new(page, offset, 1, 8))
    }

    /// Sets the counter, after everything written so far.
    #[inline(always)]
    pub fn publish(&self, counter: u32) {
        self.0.entry(0).publish(0, counter.to_be());
    }

    /// Sets the whole record at once, after everything written so far.
    pub fn replace(&self, record: mthca_abi::card::doorbell::Record) {
        self.0.entry(0).word::<AtomicU64>(0).store(zerocopy::transmute!(record), Release);
    }
}

//! The words that the driver and the card share: ring entries and doorbell records.
//!
//! They are only ever touched as atomics, which on x86-64 are ordinary moves. Values are raw:
//! layouts from `mthca-abi` bring their own byte order.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::DmaMemory;
use super::sync::{AtomicU32, AtomicU64};

/// A ring of entries of at least `MIN` bytes each. Their number and size are powers of two.
#[derive(Clone)]
pub struct Entries<const MIN: usize> {
    base: NonNull<u8>,
    /// One less than the size of all entries together.
    mask: u32,
    size: u32,
    _memory: Arc<DmaMemory>,
}

/// One entry of a ring. An offset outside it is the driver's own bug, and panics.
#[derive(Clone, Copy)]
pub struct Entry<'a, const MIN: usize> {
    start: NonNull<u8>,
    ring: &'a Entries<MIN>,
}

/// A doorbell record.
#[derive(Clone)]
pub struct Record(Entries<8>);

// SAFETY: the memory is kept alive, and only accessed atomically.
unsafe impl<const MIN: usize> Send for Entries<MIN> {}
// SAFETY: as above.
unsafe impl<const MIN: usize> Sync for Entries<MIN> {}

impl<const MIN: usize> Entries<MIN> {
    pub fn new(memory: &Arc<DmaMemory>, offset: usize, count: u32, size: u32) -> Self {
        assert!(count.is_power_of_two() && size.is_power_of_two());
        assert!(size as usize >= MIN && MIN >= 8);
        assert!(offset <= memory.len() && count as usize * size as usize <= memory.len() - offset);
        // SAFETY: just checked to be inside the memory.
        let base = unsafe { memory.as_ptr().add(offset) };
        assert!(base.cast::<u64>().is_aligned());
        Self {
            base,
            mask: count.checked_mul(size).expect("a ring is under 4 GiB") - 1,
            size,
            _memory: Arc::clone(memory),
        }
    }

    #[inline(always)]
    pub fn count(&self) -> u32 {
        (self.mask + 1) / self.size
    }

    #[inline(always)]
    pub fn size(&self) -> u32 {
        self.size
    }

    /// How far from the first entry the one at a free-running position lies.
    #[inline(always)]
    pub fn offset_of(&self, position: u32) -> usize {
        (position.wrapping_mul(self.size) & self.mask) as usize
    }

    /// The entry at a free-running position.
    #[inline(always)]
    pub fn entry(&self, position: u32) -> Entry<'_, MIN> {
        // SAFETY: the masked offset is that of one of the entries that `new` checked.
        Entry { start: unsafe { self.base.add(self.offset_of(position)) }, ring: self }
    }
}

impl<const MIN: usize> Entry<'_, MIN> {
    #[inline(always)]
    fn word<A>(&self, offset: usize) -> &A {
        assert!(offset.is_multiple_of(size_of::<A>()));
        // For a constant offset the first test settles it at compile time.
        assert!(offset < MIN || offset < self.ring.size as usize);
        // SAFETY: `A` is an atomic of at most eight bytes, aligned and inside the entry.
        unsafe { self.start.add(offset).cast().as_ref() }
    }

    #[inline(always)]
    pub fn store32(&self, offset: usize, value: u32) {
        self.word::<AtomicU32>(offset).store(value, Relaxed);
    }

    #[inline(always)]
    pub fn store64(&self, offset: usize, value: u64) {
        self.word::<AtomicU64>(offset).store(value, Relaxed);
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

//! What the rings take from the driver's `platform`, made of atomics that loom can see. Each method
//! has the ordering of the real one.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::sync::atomic::{AtomicU32, AtomicU64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicPtr, AtomicU32};
    pub use loom::sync::{Arc, Mutex};

    pub fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
        mutex.lock().expect("no model panics with a lock held")
    }
}

/// A clone is the card's view of the same memory.
#[derive(Clone)]
pub struct Entries<const MIN: usize> {
    dwords: Arc<[AtomicU32]>,
    count: u32,
}

#[derive(Clone, Copy)]
pub struct Entry<'a, const MIN: usize>(&'a [AtomicU32]);

#[derive(Clone, Default)]
pub struct Record(Arc<AtomicU32>);

/// Holds the last doorbell rung.
#[derive(Clone, Default)]
pub struct Doorbells(Arc<AtomicU64>);

impl<const MIN: usize> Entries<MIN> {
    pub fn new(count: u32) -> Self {
        Self { dwords: (0..count as usize * MIN / 4).map(|_| AtomicU32::new(0)).collect(), count }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn size(&self) -> u32 {
        MIN as u32
    }

    pub fn offset_of(&self, position: u32) -> usize {
        (position % self.count) as usize * MIN
    }

    pub fn entry(&self, position: u32) -> Entry<'_, MIN> {
        Entry(&self.dwords[self.offset_of(position) / 4..][..MIN / 4])
    }
}

impl<const MIN: usize> Entry<'_, MIN> {
    pub fn store32(&self, offset: usize, value: u32) {
        self.0[offset / 4].store(value, Relaxed);
    }

    pub fn store64(&self, offset: usize, value: u64) {
        let [first, second]: [u32; 2] = zerocopy::transmute!(value);
        self.store32(offset, first);
        self.store32(offset + 4, second);
    }

    pub fn publish(&self, offset: usize, value: u32) {
        self.0[offset / 4].store(value, Release);
    }

    pub fn load32(&self, offset: usize) -> u32 {
        self.0[offset / 4].load(Relaxed)
    }

    pub fn observe(&self, offset: usize) -> u32 {
        self.0[offset / 4].load(Acquire)
    }

    /// For the card: the layout at `offset`, read with no ordering of its own.
    pub fn read<T: FromBytes>(&self, offset: usize) -> T {
        let offsets = (offset..offset + size_of::<T>()).step_by(4);
        let dwords: Vec<u32> = offsets.map(|offset| self.load32(offset)).collect();
        T::read_from_bytes(dwords.as_bytes()).expect("layouts are whole dwords")
    }
}

impl Record {
    pub fn publish(&self, counter: u32) {
        self.0.store(counter, Release);
    }

    /// For the card.
    pub fn observe(&self) -> u32 {
        self.0.load(Acquire)
    }
}

impl Doorbells {
    pub fn ring<const OFFSET: usize>(&self, doorbell: impl IntoBytes + Immutable) {
        self.0.store(u64::read_from_bytes(doorbell.as_bytes()).expect("eight bytes"), Release);
    }

    /// For the card: zero until the first is rung.
    pub fn observe(&self) -> u64 {
        self.0.load(Acquire)
    }
}

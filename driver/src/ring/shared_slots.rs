//! What each receive of a shared receive queue holds. There is one poster and any number of
//! pollers, and requests complete in any order.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::platform::sync::{Arc, AtomicU32, UnsafeCell};

const EMPTY: u32 = 0;
const FULL: u32 = 1;

/// What is still in them is dropped with them, so whoever stops the card keeps them until then.
pub struct SharedSlots<T> {
    slots: Box<[Slot<T>]>,
    /// A bit for each slot that a poller has emptied and the poster has not yet taken back.
    returned: Box<[AtomicU32]>,
}

struct Slot<T> {
    state: AtomicU32,
    cell: UnsafeCell<MaybeUninit<T>>,
}

pub struct SharedProducer<T> {
    slots: Arc<SharedSlots<T>>,
    /// The empty slots that are ours, in the order in which they will be filled.
    free: VecDeque<u32>,
    /// The word of `returned` to look at first.
    cursor: usize,
}

// SAFETY: a cell is reached by the producer while its index is in `free`, and after that by the one
// poller that changes its state from `FULL`.
unsafe impl<T: Send> Sync for SharedSlots<T> {}

impl<T> SharedSlots<T> {
    /// Takes the value at `index`, if there is one. `amend` runs before the slot can be reused.
    #[inline(always)]
    pub fn take(&self, index: u32, amend: impl FnOnce(&mut T)) -> Option<T> {
        let slot = self.slots.get(index as usize)?;
        // An exchange, because a lying card could name one slot to two pollers.
        slot.state.compare_exchange(FULL, EMPTY, Acquire, Relaxed).ok()?;
        // SAFETY: the producer's release of `FULL` filled the cell, and only we have seen it.
        let mut value = slot.cell.with_mut(|cell| unsafe { cell.read().assume_init() });
        amend(&mut value);
        self.returned[index as usize / 32].fetch_or(1 << (index % 32), Release);
        Some(value)
    }

    /// Takes any value that is left, once the card has stopped.
    pub fn take_any(&self) -> Option<T> {
        let full = (0..).zip(&self.slots).filter(|(_, slot)| slot.state.load(Relaxed) == FULL);
        full.into_iter().find_map(|(index, _)| self.take(index, |_| ()))
    }
}

impl<T> Drop for SharedSlots<T> {
    fn drop(&mut self) {
        (0..self.slots.len() as u32).for_each(|index| drop(self.take(index, |_| ())));
    }
}

impl<T> SharedProducer<T> {
    pub fn new(count: u32) -> Self {
        let slot =
            |_| Slot { state: AtomicU32::new(EMPTY), cell: UnsafeCell::new(MaybeUninit::uninit()) };
        let returned = (0..count.div_ceil(32)).map(|_| AtomicU32::new(0)).collect();
        let slots = Arc::new(SharedSlots { slots: (0..count).map(slot).collect(), returned });
        Self { slots, free: (0..count).collect(), cursor: 0 }
    }

    pub fn slots(&self) -> Arc<SharedSlots<T>> {
        Arc::clone(&self.slots)
    }

    /// The slot to be filled next. One always stays free, as the end of the card's list.
    #[inline(always)]
    pub fn next(&self) -> Option<u32> {
        self.free.front().copied().filter(|_| self.free.len() > 1)
    }

    /// Takes some returned slots back, and has `link` put each behind the one that was last.
    pub fn reclaim(&mut self, mut link: impl FnMut(u32, u32)) {
        let returned = &self.slots.returned;
        let mut words = (self.cursor..returned.len()).chain(0..self.cursor);
        let Some(word) = words.find(|&word| returned[word].load(Relaxed) != 0) else { return };
        self.cursor = (word + 1) % returned.len();
        let mut bits = returned[word].swap(0, Acquire);
        while bits != 0 {
            let index = 32 * word as u32 + bits.trailing_zeros();
            self.free.back().inspect(|&&last| link(last, index));
            self.free.push_back(index);
            bits &= bits - 1;
        }
    }

    /// Fills the slot that [`next`](Self::next) gave.
    #[inline(always)]
    pub fn fill(&mut self, value: T) {
        let index = self.free.pop_front().expect("the caller found a slot");
        let slot = &self.slots.slots[index as usize];
        // SAFETY: its index was in `free`, so the cell is empty and no poller has it.
        slot.cell.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
        slot.state.store(FULL, Release);
    }
}

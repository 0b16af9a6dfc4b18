//! What each receive of a shared receive queue holds. There is one poster and any number of
//! pollers, and requests complete in any order.

#![allow(unsafe_code)]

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
    /// The producer's alone: the next in its list.
    successor: AtomicU32,
    cell: UnsafeCell<MaybeUninit<T>>,
}

pub struct SharedProducer<T> {
    slots: Arc<SharedSlots<T>>,
    /// The empty slots that are ours form a list from `first` to `last`, in the order of filling.
    first: u32,
    last: u32,
    /// The word of `returned` to look at first.
    cursor: usize,
}

/// The first slot of the producer's list.
pub struct SharedVacancy<'a, T> {
    slot: &'a Slot<T>,
    first: &'a mut u32,
    successor: u32,
}

// SAFETY: a cell is reached by the producer while it is in its list, and after that by the one
// poller that changes its state from `FULL`.
unsafe impl<T: Send> Sync for SharedSlots<T> {}

impl<T> SharedSlots<T> {
    /// Takes the value at `index`, if there is one. `amend` runs before the slot can be reused.
    #[inline(always)]
    pub fn take(&self, index: u32, amend: impl FnOnce(&mut T)) -> Option<T> {
        let (slot, returned) =
            (self.slots.get(index as usize)?, self.returned.get(index as usize / 32)?);
        // An exchange, because a lying card could name one slot to two pollers.
        slot.state.compare_exchange(FULL, EMPTY, Acquire, Relaxed).ok()?;
        // SAFETY: the producer's release of `FULL` filled the cell, and only we have seen it.
        let value = slot.cell.with_mut(
            #[inline(always)]
            |cell| unsafe {
                amend((*cell).assume_init_mut());
                cell.read().assume_init()
            },
        );
        returned.fetch_or(1 << (index % 32), Release);
        Some(value)
    }

    /// For when the card is done with the queue.
    pub fn take_all(&self) -> impl Iterator<Item = T> {
        (0..self.slots.len() as u32).filter_map(|index| self.take(index, |_| ()))
    }
}

impl<T> Drop for SharedSlots<T> {
    fn drop(&mut self) {
        self.take_all().for_each(drop);
    }
}

impl<T> SharedProducer<T> {
    pub fn new(count: u32) -> Self {
        let slot = |index: u32| Slot {
            state: AtomicU32::new(EMPTY),
            successor: AtomicU32::new(index + 1),
            cell: UnsafeCell::new(MaybeUninit::uninit()),
        };
        let returned = (0..count.div_ceil(32)).map(|_| AtomicU32::new(0)).collect();
        let slots = Arc::new(SharedSlots { slots: (0..count).map(slot).collect(), returned });
        Self { slots, first: 0, last: count - 1, cursor: 0 }
    }

    pub fn slots(&self) -> Arc<SharedSlots<T>> {
        Arc::clone(&self.slots)
    }

    /// One slot always stays empty, as the end of the card's list.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.first != self.last
    }

    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<SharedVacancy<'_, T>> {
        let index = self.has_room().then_some(self.first as usize)?;
        let slot = self.slots.slots.get(index)?;
        Some(SharedVacancy {
            slot,
            first: &mut self.first,
            successor: slot.successor.load(Relaxed),
        })
    }

    /// Takes some returned slots back, and has `link` put each behind the one that was last, unless
    /// it is there. At the start each is behind the one before.
    #[inline]
    pub fn reclaim(&mut self, mut link: impl FnMut(u32, u32)) {
        let returned = &self.slots.returned;
        let mut words = (self.cursor..returned.len()).chain(0..self.cursor);
        let Some(word) = words.find(|&word| returned[word].load(Relaxed) != 0) else { return };
        self.cursor = (word + 1) % returned.len();
        let mut bits = returned[word].swap(0, Acquire);
        let (slots, mut last) = (&self.slots.slots[..], self.last);
        while bits != 0 {
            let index = 32 * word as u32 + bits.trailing_zeros();
            let successor = &slots[last as usize].successor;
            // Slots that come back in order are linked already.
            if successor.load(Relaxed) != index {
                std::hint::cold_path();
                successor.store(index, Relaxed);
                link(last, index);
            }
            last = index;
            bits &= bits - 1;
        }
        self.last = last;
    }
}

impl<T> SharedVacancy<'_, T> {
    #[inline(always)]
    pub fn index(&self) -> u32 {
        *self.first
    }

    #[inline(always)]
    pub fn fill(self, value: T) {
        // SAFETY: the slot is in the producer's list, so it is empty and no poller has it.
        self.slot.cell.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
        self.slot.state.store(FULL, Release);
        *self.first = self.successor;
    }
}

//! The slots of a shared receive queue (SRQ), which own each receive's buffers from its post until
//! its completion is polled.
//!
//! There is one poster, but the receives complete in any order and on any number of CQs, each with
//! its own poller. So each slot has its own state. The poster writes a slot before it stores
//! `FULL`, and a poller changes `FULL` to `EMPTY` before it reads the slot. The poller then sets
//! the slot's bit in `returned`, and the poster takes that bit before it writes the slot again.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::platform::sync::{Arc, AtomicU32, UnsafeCell};

const EMPTY: u32 = 0;
const FULL: u32 = 1;

/// The slots that an SRQ's poster and pollers share. Dropping them drops the requests that are
/// left, so the owner of the SRQ keeps a reference until the card has let go of their buffers.
pub struct SrqSlots<T> {
    slots: Box<[SrqSlot<T>]>,
    /// A bit for each slot that a poller has emptied and the poster has not yet taken back.
    returned: Box<[AtomicU32]>,
}

struct SrqSlot<T> {
    state: AtomicU32,
    /// The index of the next slot in the free list. Only the producer touches it.
    successor: AtomicU32,
    cell: UnsafeCell<MaybeUninit<T>>,
}

/// The poster's end of an SRQ's slots.
pub struct SrqProducer<T> {
    slots: Arc<SrqSlots<T>>,
    /// The free list runs from `first` to `last`, in the order in which its slots will be filled.
    first: u32,
    last: u32,
    /// The word of `returned` at which the next search for returned slots starts.
    cursor: usize,
}

/// The first slot of the free list.
pub struct SrqVacancy<'a, T> {
    slot: &'a SrqSlot<T>,
    first: &'a mut u32,
    successor: u32,
}

// SAFETY: one thread at a time reaches a slot's cell: the producer while the slot is in its free
// list, and after that the one poller that changes the slot's state from `FULL`. Values move
// between threads but are never shared, so `T: Send` is enough.
unsafe impl<T: Send> Sync for SrqSlots<T> {}

impl<T> SrqSlots<T> {
    /// Takes the value out of slot `index`, if that slot exists and is full. `before_reuse` runs on
    /// the value before the producer can reuse the slot.
    #[inline(always)]
    pub fn take(&self, index: u32, before_reuse: impl FnOnce(&mut T)) -> Option<T> {
        let (slot, returned) =
            (self.slots.get(index as usize)?, self.returned.get(index as usize / 32)?);
        // A load and a store would not do, because a faulty card could name one slot on two CQs.
        slot.state.compare_exchange(FULL, EMPTY, Acquire, Relaxed).ok()?;
        // SAFETY: the cell is initialised, because the producer wrote it before the release store
        // of `FULL` that the exchange above acquired. Only this thread won that exchange, and the
        // producer will not write the cell until it has seen the bit that is set below.
        let value = slot.cell.with_mut(
            #[inline(always)]
            |cell| unsafe {
                before_reuse((*cell).assume_init_mut());
                cell.read().assume_init()
            },
        );
        returned.fetch_or(1 << (index % 32), Release);
        Some(value)
    }

    /// Counts the full slots. Any thread may ask.
    pub fn outstanding(&self) -> u32 {
        self.slots.iter().filter(|slot| slot.state.load(Relaxed) == FULL).count() as u32
    }

    /// Takes the values of all full slots. Call it only after the card has let go of the SRQ.
    pub fn take_all(&self) -> impl Iterator<Item = T> {
        (0..self.slots.len() as u32).filter_map(|index| self.take(index, |_| ()))
    }
}

impl<T> Drop for SrqSlots<T> {
    fn drop(&mut self) {
        self.take_all().for_each(drop);
    }
}

impl<T> SrqProducer<T> {
    /// Makes `count` slots, all in the free list, in the order of their indices.
    pub fn new(count: u32) -> Self {
        let slot = |index: u32| SrqSlot {
            state: AtomicU32::new(EMPTY),
            successor: AtomicU32::new(index + 1),
            cell: UnsafeCell::new(MaybeUninit::uninit()),
        };
        let returned = (0..count.div_ceil(32)).map(|_| AtomicU32::new(0)).collect();
        let slots = Arc::new(SrqSlots { slots: (0..count).map(slot).collect(), returned });
        Self { slots, first: 0, last: count - 1, cursor: 0 }
    }

    pub fn slots(&self) -> Arc<SrqSlots<T>> {
        Arc::clone(&self.slots)
    }

    /// Whether the free list has a slot to fill. Its last slot always stays empty, because that
    /// slot's WQE is the end of the card's list.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.first != self.last
    }

    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<SrqVacancy<'_, T>> {
        let index = self.has_room().then_some(self.first as usize)?;
        let slot = self.slots.slots.get(index)?;
        Some(SrqVacancy { slot, first: &mut self.first, successor: slot.successor.load(Relaxed) })
    }

    /// Appends up to 32 slots that pollers have returned to the free list. For each it calls `link`
    /// with the index of the list's last slot and the new one, unless the two are linked already.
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
            // Slots that come back in the order of posting still have the right links.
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

impl<T> SrqVacancy<'_, T> {
    #[inline(always)]
    pub fn index(&self) -> u32 {
        *self.first
    }

    #[inline(always)]
    pub fn fill(self, value: T) {
        // SAFETY: the slot is in the free list, so no poller has it. A poller's last read of the
        // cell came before the bit in `returned` that `reclaim` acquired, and the next read comes
        // after the release store of `FULL` below.
        self.slot.cell.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
        self.slot.state.store(FULL, Release);
        *self.first = self.successor;
    }
}

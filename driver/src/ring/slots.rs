//! What each posted request holds, on its way from the poster to the poller.
//!
//! A single-producer, single-consumer ring in ordinary memory. Position `n` here is position `n` of
//! the work queue, so it also tells the poster which WQEs are free.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::platform::sync::{Arc, AtomicU32, UnsafeCell};

type Cell<T> = UnsafeCell<MaybeUninit<T>>;

/// The ring itself. What is still in it is dropped with it, so whoever stops the card keeps one of
/// these until then.
pub struct Slots<T> {
    /// The cells from `tail` up to `head` are full.
    head: OwnCacheLine,
    tail: OwnCacheLine,
    cells: Box<[Cell<T>]>,
}

/// Two lines, as the processor fetches them in pairs.
#[repr(align(128))]
struct OwnCacheLine(AtomicU32);

/// One end's way to the cells, which spares it a load through the `Arc`.
struct End<T> {
    slots: Arc<Slots<T>>,
    cells: NonNull<Cell<T>>,
    mask: u32,
}

pub struct Producer<T> {
    end: End<T>,
    capacity: u32,
    /// The first position not known to be free.
    limit: u32,
}

pub struct Consumer<T> {
    end: End<T>,
    tail: u32,
    /// The first position not known to be full.
    limit: u32,
}

// SAFETY: a cell is only reached by the one end that `head` and `tail` give it to.
unsafe impl<T: Send> Sync for Slots<T> {}
// SAFETY: `cells` points into `slots`, which is `Send`.
unsafe impl<T: Send> Send for End<T> {}
// SAFETY: cells are only reached through `&mut` to a producer or consumer.
unsafe impl<T: Send> Sync for End<T> {}

/// A ring of `depth` slots, a power of two, of which up to `capacity` can be full at once.
pub fn channel<T>(depth: u32, capacity: u32) -> (Producer<T>, Consumer<T>) {
    assert!(depth.is_power_of_two() && capacity <= depth);
    let slots = Arc::new(Slots {
        head: OwnCacheLine(AtomicU32::new(0)),
        tail: OwnCacheLine(AtomicU32::new(0)),
        cells: (0..depth).map(|_| UnsafeCell::new(MaybeUninit::uninit())).collect(),
    });
    let cells = NonNull::from(&*slots.cells).cast();
    let end = || End { slots: Arc::clone(&slots), cells, mask: depth - 1 };
    (Producer { end: end(), capacity, limit: capacity }, Consumer { end: end(), tail: 0, limit: 0 })
}

impl<T> Slots<T> {
    /// How many values are in it. Meaningful once the producer has stopped.
    pub fn outstanding(&self) -> u32 {
        self.head.0.load(Acquire).wrapping_sub(self.tail.0.load(Acquire))
    }
}

impl<T> End<T> {
    #[inline(always)]
    fn cell(&self, position: u32) -> &Cell<T> {
        // SAFETY: the mask is the number of cells less one, and `slots` keeps them alive.
        unsafe { self.cells.add((position & self.mask) as usize).as_ref() }
    }
}

impl<T> Producer<T> {
    pub fn slots(&self) -> Arc<Slots<T>> {
        Arc::clone(&self.end.slots)
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// The next slot, if it is free.
    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<Vacancy<'_, T>> {
        let head = &self.end.slots.head.0;
        let position = head.load(Relaxed);
        if position == self.limit {
            std::hint::cold_path();
            self.limit = self.end.slots.tail.0.load(Acquire).wrapping_add(self.capacity);
            if position == self.limit {
                return None;
            }
        }
        Some(Vacancy { cell: self.end.cell(position), head, position })
    }

    /// For filling up to `most` slots in a row, and more after [`Filler::extend`].
    #[inline(always)]
    pub fn filler(&mut self, most: u32) -> Filler<'_, T> {
        let Self { end, capacity, limit } = self;
        let until = end.slots.head.0.load(Relaxed);
        let mut filler = Filler { end, capacity, limit, free: &[], until };
        filler.extend(most);
        filler
    }
}

/// A free slot.
pub struct Vacancy<'a, T> {
    cell: &'a Cell<T>,
    head: &'a AtomicU32,
    position: u32,
}

/// Fills slots that the consumer sees only once they are published. Any that never are, leak.
pub struct Filler<'a, T> {
    end: &'a End<T>,
    capacity: &'a u32,
    limit: &'a mut u32,
    /// The next slots, and the position after them.
    free: &'a [Cell<T>],
    until: u32,
}

impl<T> Vacancy<'_, T> {
    #[inline(always)]
    pub fn position(&self) -> u32 {
        self.position
    }

    #[inline(always)]
    pub fn fill(self, value: T) {
        // SAFETY: the consumer's release of `tail` gave this cell back, and it will not look at it
        // before the store below.
        self.cell.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
        self.head.store(self.position.wrapping_add(1), Release);
    }
}

impl<T> Filler<'_, T> {
    /// The number of slots filled so far, modulo 2^32.
    #[inline(always)]
    pub fn position(&self) -> u32 {
        self.until.wrapping_sub(self.free.len() as u32)
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        !self.free.is_empty()
    }

    /// Takes up to `most` of the next slots, if they are free, as far as the end of the ring.
    #[inline(always)]
    pub fn extend(&mut self, most: u32) {
        let (end, position) = (self.end, self.position());
        if position == *self.limit {
            *self.limit = end.slots.tail.0.load(Acquire).wrapping_add(*self.capacity);
        }
        let to_the_end = (end.mask & !position) + 1;
        let count = self.limit.wrapping_sub(position).min(to_the_end).min(most);
        // SAFETY: they are cells of the ring, up to its end at most.
        let first = unsafe { end.cells.add((position & end.mask) as usize) };
        // SAFETY: as above.
        self.free = unsafe { slice::from_raw_parts(first.as_ptr(), count as usize) };
        self.until = position.wrapping_add(count);
    }

    /// Only if it [has room](Self::has_room).
    #[inline(always)]
    pub fn fill(&mut self, value: T) {
        let cell = self.free.split_off_first().expect("the caller has seen that there is room");
        // SAFETY: the consumer's release of `tail` gave this cell back, and it will not look at it
        // before `head` has passed it.
        cell.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
    }

    #[inline(always)]
    pub fn publish(&self) {
        self.end.slots.head.0.store(self.position(), Release);
    }
}

impl<T> Consumer<T> {
    /// Whether `index` is that of the slot to be taken next.
    #[inline(always)]
    pub fn is_oldest(&self, index: u32) -> bool {
        index == self.tail & self.end.mask
    }

    /// Whether the slot `index` is full.
    #[inline(always)]
    pub fn holds(&mut self, index: u32) -> bool {
        index <= self.end.mask
            && self.holds_more_than(index.wrapping_sub(self.tail) & self.end.mask)
    }

    pub fn last_index(&self) -> u32 {
        self.end.mask
    }

    /// Takes the oldest value and frees its slot.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        self.pop_if(|_| true)
    }

    /// Like [`pop`](Self::pop), if `agree` says so. It runs before the producer can reuse the slot.
    #[inline(always)]
    pub fn pop_if(&mut self, agree: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let (tail, cell, slots) = (self.tail, self.end.cell(self.tail), &*self.end.slots);
        if tail == self.limit {
            self.limit = slots.head.0.load(Acquire);
            (tail != self.limit).then_some(())?;
        }
        // SAFETY: the producer's release of `head` gave us this cell full, and if it is read,
        // advancing `tail` keeps it from being read again.
        let value = cell.with_mut(
            #[inline(always)]
            |cell| unsafe { agree((*cell).assume_init_mut()).then(|| cell.read().assume_init()) },
        )?;
        self.tail = tail.wrapping_add(1);
        slots.tail.0.store(tail.wrapping_add(1), Release);
        Some(value)
    }

    #[inline(always)]
    pub fn holds_more_than(&mut self, count: u32) -> bool {
        if self.limit.wrapping_sub(self.tail) > count {
            return true;
        }
        self.limit = self.end.slots.head.0.load(Acquire);
        self.limit.wrapping_sub(self.tail) > count
    }
}

impl<T> Drop for Slots<T> {
    fn drop(&mut self) {
        let tail = self.tail.0.load(Relaxed);
        for distance in 0..self.head.0.load(Relaxed).wrapping_sub(tail) {
            let cell = &self.cells[tail.wrapping_add(distance) as usize % self.cells.len()];
            // SAFETY: these cells are full, and both ends are gone.
            cell.with_mut(|cell| unsafe { (*cell).assume_init_drop() });
        }
    }
}

//! The slots of a send or receive queue, which own each request's buffers from its post until its
//! completion is polled. They do the job of the `wrid` array in Linux's `mthca_qp.c`.
//!
//! The slots are a single-producer, single-consumer ring in ordinary memory: the poster produces
//! and the poller consumes. Slot `n` belongs to WQE `n` of the work queue, so a free slot also
//! tells the poster that its WQE may be rewritten.
//!
//! Two pairs of release store and acquire load pass a slot between the threads. The producer writes
//! a slot before it advances `head`, and the consumer loads `head` before it reads that slot. The
//! consumer empties a slot before it advances `tail`, and the producer loads `tail` before it
//! writes that slot again.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::platform::sync::{Arc, AtomicU32, UnsafeCell};

type Cell<T> = UnsafeCell<MaybeUninit<T>>;

/// The ring that a [`Producer`] and a [`Consumer`] share. Dropping it drops the requests that are
/// left in it, so the owner of the QP keeps a reference until the card has let go of their buffers.
pub struct WqSlots<T> {
    /// The cells from `tail` up to, but not including, `head` are full.
    head: Head,
    tail: OwnCacheLine,
    cells: Box<[Cell<T>]>,
}

/// A counter that shares no cache line with other data. It takes two 64-byte lines, because the
/// processor fetches lines in pairs.
#[repr(align(128))]
struct OwnCacheLine(AtomicU32);

/// The words that the producer reads on every post, in cache lines of their own.
#[repr(align(128))]
struct Head {
    position: AtomicU32,
    /// 1 once `WqSlots::start_software_flush` has been called, and 0 before.
    is_software_flushed: AtomicU32,
}

/// The producer's or the consumer's reference to the ring. It has its own pointer to the cells,
/// which saves a load through the `Arc`.
struct SlotsRef<T> {
    slots: Arc<WqSlots<T>>,
    cells: NonNull<Cell<T>>,
    /// The number of cells, less one.
    mask: u32,
}

/// The poster's end of the slots.
pub struct Producer<T> {
    ring: SlotsRef<T>,
    capacity: u32,
    /// The first position not known to be free. Caching it saves loading `tail` on most posts.
    limit: u32,
    /// The position from which `vacancy_and_is_special` must take its slow path. It is never beyond
    /// `limit`. Whatever moves `limit` moves this too, so it never falls so far behind the head
    /// that it would seem to be ahead.
    stop: u32,
}

/// The poller's end of the slots.
pub struct Consumer<T> {
    ring: SlotsRef<T>,
    tail: u32,
    /// The first position not known to be full. Caching it saves loading `head` on most polls.
    limit: u32,
}

// SAFETY: `head` and `tail` give each cell to either the producer or the consumer, never to both.
// Values move between threads but are never shared, so `T: Send` is enough.
unsafe impl<T: Send> Sync for WqSlots<T> {}
// SAFETY: the pointer `cells` leads into the ring that `slots` keeps alive, and that `Arc` may be
// sent when `T: Send`.
unsafe impl<T: Send> Send for SlotsRef<T> {}
// SAFETY: a cell is reached only through `&mut Producer` or `&mut Consumer`, so threads that share
// a reference to either cannot touch one.
unsafe impl<T: Send> Sync for SlotsRef<T> {}

// SAFETY: a filler stands for the mutable borrow of its producer, which may be sent when `T: Send`.
unsafe impl<T: Send> Send for Filler<'_, T> {}
// SAFETY: a cell is reached only through `&mut Filler`.
unsafe impl<T: Send> Sync for Filler<'_, T> {}

/// Makes a ring of `depth` slots, a power of two, of which up to `capacity` can be full at once.
pub fn channel<T>(depth: u32, capacity: u32) -> (Producer<T>, Consumer<T>) {
    assert!(depth.is_power_of_two() && capacity <= depth);
    let slots = Arc::new(WqSlots {
        head: Head { position: AtomicU32::new(0), is_software_flushed: AtomicU32::new(0) },
        tail: OwnCacheLine(AtomicU32::new(0)),
        cells: (0..depth).map(|_| UnsafeCell::new(MaybeUninit::uninit())).collect(),
    });
    let cells = NonNull::from(&*slots.cells).cast();
    let ring = || SlotsRef { slots: Arc::clone(&slots), cells, mask: depth - 1 };
    (
        Producer { ring: ring(), capacity, limit: capacity, stop: 0 },
        Consumer { ring: ring(), tail: 0, limit: 0 },
    )
}

impl<T> WqSlots<T> {
    /// How many slots are full. The count can be stale unless the producer has stopped.
    pub fn outstanding(&self) -> u32 {
        self.head.position.load(Acquire).wrapping_sub(self.tail.0.load(Acquire))
    }

    /// How many slots have been emptied, modulo 2^32, and how many are full. Any thread may ask. If
    /// both ends move meanwhile, the second count can be too high, but it is never negative.
    pub fn progress(&self) -> (u32, u32) {
        let tail = self.tail.0.load(Acquire);
        (tail, self.head().wrapping_sub(tail))
    }

    /// How many requests have been posted in all, modulo 2^32.
    pub fn head(&self) -> u32 {
        self.head.position.load(Relaxed)
    }

    /// Marks the queue as one whose requests the driver flushes itself, without waiting for CQEs.
    ///
    /// The card has not consumed the WQEs of those requests, so it would overrun if it were told of
    /// the requests that reuse their slots. Call this before the poller is asked to flush. The flag
    /// is then stored before `tail` passes the first flushed slot, so a producer that finds the
    /// slot free also sees the flag, and rings no doorbell.
    pub fn start_software_flush(&self) {
        self.head.is_software_flushed.store(1, Relaxed);
    }

    #[inline(always)]
    pub fn is_software_flushed(&self) -> bool {
        self.head.is_software_flushed.load(Relaxed) != 0
    }
}

impl<T> SlotsRef<T> {
    #[inline(always)]
    fn cell(&self, position: u32) -> &Cell<T> {
        // SAFETY: `mask` is the number of cells less one, so the index is in bounds, and
        // `self.slots` keeps the cells alive.
        unsafe { self.cells.add((position & self.mask) as usize).as_ref() }
    }

    /// Up to `most` cells from `position` on. They stop at the end of the ring.
    #[inline(always)]
    fn cells(&self, position: u32, most: u32) -> &[Cell<T>] {
        let count = most.min((self.mask & !position) + 1);
        // SAFETY: `mask` is the number of cells less one, so the index is in bounds.
        let first = unsafe { self.cells.add((position & self.mask) as usize) };
        // SAFETY: `count` is at most the number of cells from `first` to the end of the ring, and
        // `self.slots` keeps the cells alive.
        unsafe { slice::from_raw_parts(first.as_ptr(), count as usize) }
    }
}

impl<T> Producer<T> {
    pub fn slots(&self) -> Arc<WqSlots<T>> {
        Arc::clone(&self.ring.slots)
    }

    /// The number of slots in the ring.
    pub fn depth(&self) -> u32 {
        self.ring.mask + 1
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// The next slot, if it is free.
    ///
    /// A slot that was freed after `WqSlots::start_software_flush` is not offered here, but only
    /// through a [`filler`](Self::filler). The caller can therefore ring its doorbell without
    /// testing for a software flush on every post.
    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<Vacancy<'_, T>> {
        let position = self.ring.slots.head.position.load(Relaxed);
        if position == self.limit {
            std::hint::cold_path();
            self.find_free(position)?;
        }
        Some(self.vacancy_at(position))
    }

    /// Like [`vacancy`](Self::vacancy), and also says whether the slot's position is special.
    ///
    /// `until_special` says how many positions, from a given one on, come before a special one. It
    /// runs only at the end of such a stretch, so most calls make no test that `vacancy` does not.
    #[inline(always)]
    pub fn vacancy_and_is_special(
        &mut self,
        until_special: impl FnOnce(u32) -> u32,
    ) -> Option<(Vacancy<'_, T>, bool)> {
        let (position, mut is_special) = (self.ring.slots.head.position.load(Relaxed), false);
        if position.wrapping_sub(self.stop).cast_signed() >= 0 {
            std::hint::cold_path();
            if position == self.limit {
                self.find_free(position)?;
            }
            let stretch = until_special(position).min(self.limit.wrapping_sub(position));
            (self.stop, is_special) = (position.wrapping_add(stretch), stretch == 0);
        }
        Some((self.vacancy_at(position), is_special))
    }

    /// Moves `limit` on from `position`, the head. Returns `None` if no slot can be offered.
    #[inline(always)]
    fn find_free(&mut self, position: u32) -> Option<()> {
        let limit = self.ring.slots.tail.0.load(Acquire).wrapping_add(self.capacity);
        (position != limit && !self.ring.slots.is_software_flushed()).then_some(())?;
        (self.limit, self.stop) = (limit, position);
        Some(())
    }

    #[inline(always)]
    fn vacancy_at(&self, position: u32) -> Vacancy<'_, T> {
        Vacancy { cell: self.ring.cell(position), head: &self.ring.slots.head.position, position }
    }

    /// Whether the request at `position` has been polled, and fewer than `capacity` requests have
    /// been posted since. Its slot is then free, and stays so until the producer goes on.
    #[inline(always)]
    pub fn is_polled(&self, position: u32) -> bool {
        let oldest = self.ring.slots.head.position.load(Relaxed).wrapping_sub(self.capacity);
        position.wrapping_sub(oldest) < self.ring.slots.tail.0.load(Acquire).wrapping_sub(oldest)
    }

    /// Fills the next `count` slots, or else all that are free, with what `value` makes of their
    /// positions, and hands them to the consumer. Returns the first position and the count, or
    /// `None` if too few slots are free.
    #[inline(always)]
    pub fn fill_run(&mut self, count: Option<u32>, value: impl Fn(u32) -> T) -> Option<(u32, u32)> {
        let Self { ring, capacity, limit, stop } = self;
        let first = ring.slots.head.position.load(Relaxed);
        let free = ring.slots.tail.0.load(Acquire).wrapping_add(*capacity).wrapping_sub(first);
        let count = count.unwrap_or(free);
        if count > free {
            return None;
        }
        let (cells, mask) = (ring.cells, ring.mask);
        for position in (0..count).map(|distance| first.wrapping_add(distance)) {
            // SAFETY: `mask` is the number of cells less one, so the index is in bounds.
            let cell = unsafe { cells.add((position & mask) as usize).as_ref() };
            let value = MaybeUninit::new(value(position));
            // SAFETY: the producer has this cell to itself. The consumer's last read of it came
            // before the release store of `tail` that was acquired above, and the consumer's next
            // read comes after the release store of `head` below.
            cell.with_mut(|cell| unsafe { cell.write(value) });
        }
        let end = first.wrapping_add(count);
        (*limit, *stop) = (end, end);
        ring.slots.head.position.store(end, Release);
        Some((first, count))
    }

    #[inline(always)]
    pub fn is_software_flushed(&self) -> bool {
        self.ring.slots.is_software_flushed()
    }

    /// Starts a batch with no free slots at hand. [`Filler::extend`] finds them.
    #[inline(always)]
    pub fn filler(&mut self) -> Filler<'_, T> {
        let Self { ring, capacity, limit, stop } = self;
        let until = ring.slots.head.position.load(Relaxed);
        Filler { ring, capacity, limit, stop, free: &[], until }
    }
}

/// A free slot.
pub struct Vacancy<'a, T> {
    cell: &'a Cell<T>,
    head: &'a AtomicU32,
    position: u32,
}

/// Fills a batch of slots, which the consumer sees only after [`publish`](Self::publish). Values
/// that are never published are leaked.
pub struct Filler<'a, T> {
    ring: &'a SlotsRef<T>,
    capacity: &'a u32,
    limit: &'a mut u32,
    stop: &'a mut u32,
    /// The free cells that are to be filled next.
    free: &'a [Cell<T>],
    /// The position just after the last cell of `free`.
    until: u32,
}

impl<T> Vacancy<'_, T> {
    #[inline(always)]
    pub fn position(&self) -> u32 {
        self.position
    }

    /// Puts `value` in the slot and hands the slot to the consumer.
    #[inline(always)]
    pub fn fill(self, value: T) {
        // SAFETY: the producer has this cell to itself. The consumer's last read of it came before
        // the release store of `tail` that the producer has acquired, and the consumer's next read
        // comes after the release store of `head` below.
        self.cell.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
        self.head.store(self.position.wrapping_add(1), Release);
    }
}

impl<T> Filler<'_, T> {
    /// The position of the next slot to be filled.
    #[inline(always)]
    pub fn position(&self) -> u32 {
        self.until.wrapping_sub(self.free.len() as u32)
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        !self.free.is_empty()
    }

    /// Whether the next slot is free, even if it is not at hand.
    #[inline(always)]
    pub fn is_next_free(&mut self) -> bool {
        let position = self.position();
        if position == *self.limit {
            *self.limit = self.ring.slots.tail.0.load(Acquire).wrapping_add(*self.capacity);
            *self.stop = position;
        }
        position != *self.limit
    }

    /// Replaces the free cells at hand with up to `most` free cells from the current position on.
    /// It stops at the end of the ring, so that the cells are one slice.
    #[inline(always)]
    pub fn extend(&mut self, most: u32) {
        let (ring, position) = (self.ring, self.position());
        self.is_next_free();
        self.free = ring.cells(position, self.limit.wrapping_sub(position).min(most));
        self.until = position.wrapping_add(self.free.len() as u32);
    }

    /// Puts `value` in the next slot. Panics unless [`has_room`](Self::has_room) is true.
    #[inline(always)]
    pub fn fill(&mut self, value: T) {
        // A value that a panic here had to drop would be built on the stack, and then copied.
        let value = MaybeUninit::new(value);
        let cell = self.free.split_off_first().expect("the caller has seen that there is room");
        // SAFETY: the producer has this cell to itself. The consumer's last read of it came before
        // the release store of `tail` that the producer has acquired, and the consumer's next read
        // comes after the release store of `head` in `publish`.
        cell.with_mut(|cell| unsafe { cell.write(value) });
    }

    /// Hands the filled slots to the consumer. Returns whether the card may be told of their WQEs,
    /// which it may not once a software flush has started.
    #[inline(always)]
    #[must_use]
    pub fn publish(&mut self) -> bool {
        let position = self.position();
        self.ring.slots.head.position.store(position, Release);
        if !self.ring.slots.is_software_flushed() {
            return true;
        }
        std::hint::cold_path();
        // Forget the free slots that `extend` has found. Otherwise `Producer::vacancy` would offer
        // them, and its caller would ring a doorbell.
        (*self.limit, *self.stop, self.free, self.until) = (position, position, &[], position);
        false
    }
}

impl<T> Consumer<T> {
    /// Whether `index` is the index of the next slot to be emptied.
    #[inline(always)]
    pub fn is_oldest(&self, index: u32) -> bool {
        index == self.tail & self.ring.mask
    }

    /// Whether `index` is inside the ring and its slot is full.
    #[inline(always)]
    pub fn holds(&mut self, index: u32) -> bool {
        index <= self.ring.mask
            && self.holds_more_than(index.wrapping_sub(self.tail) & self.ring.mask)
    }

    pub fn is_software_flushed(&self) -> bool {
        self.ring.slots.is_software_flushed()
    }

    /// Takes the oldest value and frees its slot, if that slot comes before `position`.
    pub fn pop_before(&mut self, position: u32) -> Option<T> {
        let is_before = self.tail.wrapping_sub(position).cast_signed() < 0;
        self.pop_if(|_| is_before)
    }

    #[inline(always)]
    pub fn last_index(&self) -> u32 {
        self.ring.mask
    }

    /// Takes the oldest value and frees its slot.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        self.pop_if(|_| true)
    }

    /// Takes the oldest value and frees its slot, if `agree` returns true. `agree` runs before the
    /// producer can reuse the slot.
    #[inline(always)]
    pub fn pop_if(&mut self, agree: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let (tail, cell, slots) = (self.tail, self.ring.cell(self.tail), &*self.ring.slots);
        if tail == self.limit {
            self.limit = slots.head.position.load(Acquire);
            (tail != self.limit).then_some(())?;
        }
        // SAFETY: the cell is initialised and the consumer has it to itself, because the producer
        // wrote it before the release store of `head` that `limit` was acquired from. If the value
        // is moved out, `tail` advances below, so it is never read twice.
        let value = cell.with_mut(
            #[inline(always)]
            |cell| unsafe { agree((*cell).assume_init_mut()).then(|| cell.read().assume_init()) },
        )?;
        self.tail = tail.wrapping_add(1);
        slots.tail.0.store(tail.wrapping_add(1), Release);
        Some(value)
    }

    /// Whether the oldest slot is known to be full, and `test` holds for its value.
    #[inline(always)]
    pub fn is_oldest_such(&mut self, test: impl FnOnce(&T) -> bool) -> bool {
        // SAFETY: a cell before `limit` is initialised, and the consumer has it to itself.
        let test = |cell: *mut MaybeUninit<T>| test(unsafe { (*cell).assume_init_ref() });
        self.tail != self.limit && self.ring.cell(self.tail).with_mut(test)
    }

    /// Frees the oldest slots, up to but not including the full slot at `index`, for as long as
    /// `is_forgettable` agrees. Their values are not dropped. It also stops at the end of the ring,
    /// and frees nothing if there is no full slot at `index`.
    #[inline(always)]
    pub fn forget_before(&mut self, index: u32, is_forgettable: impl Fn(&T) -> bool) {
        if !self.holds(index) {
            return;
        }
        let cells = self.ring.cells(self.tail, index.wrapping_sub(self.tail) & self.ring.mask);
        let agrees = |cell: &Cell<T>| {
            // SAFETY: `holds` has shown that these cells are full, so each is initialised and the
            // consumer has it to itself.
            cell.with_mut(|cell| is_forgettable(unsafe { (*cell).assume_init_ref() }))
        };
        // Four cells to a step keep the loop's own cost below that of the tests.
        let fours = cells.as_chunks::<4>().0.iter().take_while(|four| four.iter().all(agrees));
        let count = 4 * fours.count();
        let count = count + cells[count..].iter().take_while(|cell| agrees(cell)).count();
        self.advance(count as u32);
    }

    /// The positions of the full slots: the oldest, and the one after the newest.
    #[inline(always)]
    pub fn full(&mut self) -> (u32, u32) {
        self.limit = self.ring.slots.head.position.load(Acquire);
        (self.tail, self.limit)
    }

    /// Frees the `count` oldest slots, which must be full, without dropping their values.
    #[inline(always)]
    pub fn forget(&mut self, count: u32) {
        assert!(count <= self.limit.wrapping_sub(self.tail));
        self.advance(count);
    }

    #[inline(always)]
    fn advance(&mut self, count: u32) {
        self.tail = self.tail.wrapping_add(count);
        self.ring.slots.tail.0.store(self.tail, Release);
    }

    /// Whether `producer` is the other end of these slots.
    #[inline(always)]
    pub fn is_fed_by(&self, producer: &Producer<T>) -> bool {
        self.ring.cells == producer.ring.cells
    }

    /// Whether more than `count` slots are full. `&mut` is only for refreshing the cached `head`.
    #[inline(always)]
    pub fn holds_more_than(&mut self, count: u32) -> bool {
        if self.limit.wrapping_sub(self.tail) > count {
            return true;
        }
        self.limit = self.ring.slots.head.position.load(Acquire);
        self.limit.wrapping_sub(self.tail) > count
    }
}

impl<T> Drop for WqSlots<T> {
    fn drop(&mut self) {
        let tail = self.tail.0.load(Relaxed);
        for distance in 0..self.head.position.load(Relaxed).wrapping_sub(tail) {
            let cell = &self.cells[tail.wrapping_add(distance) as usize % self.cells.len()];
            // SAFETY: the cells from `tail` to `head` are initialised, and `&mut self` shows that
            // the producer and the consumer are both gone.
            cell.with_mut(|cell| unsafe { (*cell).assume_init_drop() });
        }
    }
}

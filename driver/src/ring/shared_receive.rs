//! A shared receive queue. Its WQEs complete in any order, so on every card they form a list, and
//! the poster alone relinks it.

use std::mem;

use mthca_abi::card::tavor::{MAX_RECEIVES, RECEIVE_LINK_BIT};
use mthca_abi::card::wqe::MIN_STRIDE;

use super::receive::{Batch, ReceiveWqes, Receiving, tavor_link};
use super::send::{LINK_NEXT, LINK_SIZE};
use super::shared_slots::SharedProducer;
use super::wqe::{Wqe, WqeEntries};
use crate::platform::{Place, Record};

/// Where other drivers keep the next WQE's index. We never read it, but no card is known to have
/// seen anything else there.
const NEXT_INDEX: usize = 12;

pub struct SharedReceiveRing<T> {
    slots: SharedProducer<T>,
    wqes: ReceiveWqes,
    /// For a mem-free card the number of WQEs that have been posted, and for Tavor the last's index.
    posted: u32,
}

pub struct SharedBatch<'a, T> {
    slots: &'a mut SharedProducer<T>,
    wqes: &'a ReceiveWqes,
    record: Option<&'a Record>,
    posted: &'a mut u32,
    /// The first WQE that the card has not been told of, and how many there are.
    first: Place<'a, MIN_STRIDE>,
    count: u32,
}

impl<T> SharedReceiveRing<T> {
    /// `slots` must be new, and no more than `wqes`.
    pub fn new(slots: SharedProducer<T>, count: u32, wqes: ReceiveWqes) -> Self {
        (0..count).for_each(|index| wqes.prepare(index, true));
        (1..count).for_each(|index| link(&wqes.entries, index - 1, index));
        let posted = if wqes.bell.is_tavor() { count - 1 } else { 0 };
        Self { slots, wqes, posted }
    }
}

#[cold]
#[inline(never)]
fn reclaim<T>(slots: &mut SharedProducer<T>, entries: &WqeEntries) {
    slots.reclaim(|last, index| link(entries, last, index));
}

/// The card gets to `last` only once that is posted, which comes after this.
#[inline(always)]
fn link(entries: &WqeEntries, last: u32, index: u32) {
    let next = entries.offset_of(index) as u32 | RECEIVE_LINK_BIT;
    let entry = entries.entry(last);
    entry.store32(LINK_NEXT, next.to_be());
    entry.store32(NEXT_INDEX, index);
}

impl<T> Receiving<T> for SharedReceiveRing<T> {
    type Batch<'a>
        = SharedBatch<'a, T>
    where
        T: 'a;

    #[inline(always)]
    fn batch(&mut self) -> SharedBatch<'_, T> {
        let Self { slots, wqes, posted } = self;
        let (record, first) = (wqes.bell.record.as_ref(), wqes.entries.place(0));
        SharedBatch { slots, wqes, record, posted, first, count: 0 }
    }
}

impl<T> Batch<T> for SharedBatch<'_, T> {
    #[inline(always)]
    fn write<I>(
        &mut self,
        datagram: bool,
        input: I,
        build: impl FnOnce(I, &mut Wqe<'_>) -> T,
    ) -> Result<(), I> {
        let wqes = self.wqes;
        if !self.slots.has_room() {
            reclaim(self.slots, &wqes.entries);
        }
        let Some(slot) = self.slots.vacancy() else { return Err(input) };
        let (index, place) = (slot.index(), wqes.entries.place(slot.index()));
        let entry = place.entry();
        if self.record.is_some() {
            slot.fill(wqes.write(entry, datagram, true, input, build).0);
        } else {
            let previous = wqes.entries.entry(mem::replace(self.posted, index));
            slot.fill(wqes.write(entry, datagram, true, input, build).0);
            entry.store32(LINK_SIZE, 0);
            previous.publish(LINK_SIZE, tavor_link(0));
        }
        self.first = if self.count == 0 { place } else { self.first };
        self.count += 1;
        // One of Tavor's doorbells counts no further.
        if self.count == MAX_RECEIVES {
            self.publish();
        }
        Ok(())
    }

    #[inline(always)]
    fn publish(&mut self) {
        let count = mem::take(&mut self.count);
        match self.record {
            Some(record) => {
                *self.posted = self.posted.wrapping_add(count);
                record.publish(u32::from(*self.posted as u16));
            }
            None if count > 0 => self.wqes.ring_tavor(self.first, 0, count),
            None => {}
        }
    }
}

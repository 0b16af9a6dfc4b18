//! A queue pair's own receive queue, and what it has in common with a shared one.

use std::mem;

use mthca_abi::card::doorbell;
use mthca_abi::card::tavor::{
    FirstReceive, MAX_RECEIVES, RECEIVE_LINK_BIT, ReceiveDoorbell, ReceiveQueue,
};
use mthca_abi::card::wqe::{DataSegment, Link, LinkSize, MIN_STRIDE, UNIT};
use zerocopy::transmute;

use super::Bell;
use super::send::{LINK_NEXT, LINK_SIZE};
use super::slots::{Filler, Producer};
use super::wqe::{Annex, Wqe, WqeEntries};
use crate::platform::{Entry, Place};

/// libmthca sets this in Tavor's receives. The context has every receive signalled anyway.
const TAVOR_SIGNALED: u32 = (1u32 << 3).to_be();

/// A ring that receives are posted to.
///
/// Each post has `build` write the data segments of `input`, and keeps what it returns until the
/// request completes. `datagram` must say whether the ring has an annex. A full ring gives `input`
/// back.
pub trait Receiving<T> {
    type Batch<'a>: Batch<T>
    where
        Self: 'a;

    fn batch(&mut self) -> Self::Batch<'_>;

    /// A batch of one.
    #[inline(always)]
    fn post<I>(
        &mut self,
        datagram: bool,
        input: I,
        build: impl FnOnce(I, &mut Wqe<'_>) -> T,
    ) -> Result<(), I> {
        let mut batch = self.batch();
        batch.write(datagram, input, build)?;
        batch.publish();
        Ok(())
    }
}

/// Receives that reach the card together. It must be published before the next is begun.
pub trait Batch<T> {
    fn write<I>(
        &mut self,
        datagram: bool,
        input: I,
        build: impl FnOnce(I, &mut Wqe<'_>) -> T,
    ) -> Result<(), I>;

    /// Gives the card all that has been written.
    fn publish(&mut self);
}

/// Neither the poller nor the card can find its receives until it is published, so they need no
/// order among themselves.
pub struct OwnBatch<'a, T> {
    slots: Filler<'a, T>,
    next: Place<'a, MIN_STRIDE>,
    wqes: &'a ReceiveWqes,
    is_tavor: bool,
    /// The position of the first WQE that the card has not been told of.
    first: u32,
    /// Tavor: the sizes of that WQE and of the last, or 0 while there is none.
    first_units: u8,
    last_units: u8,
}

pub struct ReceiveRing<T> {
    slots: Producer<T>,
    wqes: ReceiveWqes,
}

/// Receive WQEs, of which the first is at the card's address 0.
pub struct ReceiveWqes {
    pub(super) entries: WqeEntries,
    /// The size of one with a full list.
    size: usize,
    annex: Option<Annex>,
    pub(super) bell: Bell,
}

impl ReceiveWqes {
    /// `entries` must be zero. `max_segments` does not count the one for the annex.
    pub fn new(entries: WqeEntries, max_segments: u32, annex: Option<Annex>, bell: Bell) -> Self {
        let size = Self::data_offset(annex.is_some()) + max_segments as usize * UNIT;
        Self { entries, size, annex, bell }
    }

    #[inline(always)]
    fn data_offset(datagram: bool) -> usize {
        if datagram { 2 * UNIT } else { UNIT }
    }

    /// Writes what stays in a WQE for good, and with `terminate` makes its list empty.
    pub(super) fn prepare(&self, position: u32, terminate: bool) {
        let mut wqe = Wqe::new(self.entries.entry(position), position, UNIT, &self.annex);
        wqe.push_grh_segment();
        while terminate && wqe.len() < self.entries.size() as usize {
            wqe.push(DataSegment::END_OF_LIST);
        }
    }

    /// Writes a WQE's list. Returns what `build` does, and the WQE's size in units.
    #[inline(always)]
    pub(super) fn write<I, T>(
        &self,
        entry: Entry<'_, MIN_STRIDE>,
        datagram: bool,
        terminate: bool,
        input: I,
        build: impl FnOnce(I, &mut Wqe<'_>) -> T,
    ) -> (T, u8) {
        // Its segment for the annex is there for good.
        let mut wqe = Wqe::new(entry, 0, Self::data_offset(datagram), &None);
        let held = build(input, &mut wqe);
        let units = (wqe.len() / UNIT) as u8;
        if terminate && wqe.len() < self.size {
            wqe.push(DataSegment::END_OF_LIST);
        }
        (held, units)
    }

    /// Tells Tavor of `count` WQEs, at most [`MAX_RECEIVES`], from the one at `place` on.
    #[inline(always)]
    pub(super) fn ring_tavor(&self, place: Place<'_, MIN_STRIDE>, units: u8, count: u32) {
        let first = FirstReceive::at(place.offset(), units);
        // The most that it can count is written as 0.
        let queue = ReceiveQueue::pack(self.bell.number, count as u8);
        self.bell.doorbells.ring::<{ doorbell::TAVOR_RECEIVE }>(ReceiveDoorbell { first, queue });
    }
}

/// The second word of a Tavor link, to a receive of that size or with 0 to none.
#[inline(always)]
pub(super) fn tavor_link(units: u8) -> u32 {
    transmute!(LinkSize::pack(units, false, true))
}

impl<T> ReceiveRing<T> {
    /// `slots` must be new, and as deep as `wqes`.
    pub fn new(slots: Producer<T>, wqes: ReceiveWqes) -> Self {
        let is_tavor = wqes.bell.is_tavor();
        for position in 0..wqes.entries.count() {
            let (entry, next) =
                (wqes.entries.entry(position), wqes.entries.offset_of(position + 1) as u32);
            if is_tavor {
                // Tavor mistakes a first word of zero, which the link back to the start would be.
                entry.store32(LINK_NEXT, (next | RECEIVE_LINK_BIT).to_be());
                entry.store32(size_of::<Link>(), TAVOR_SIGNALED);
            } else {
                entry.store32(LINK_NEXT, next.to_be());
                entry.store32(
                    LINK_SIZE,
                    transmute!(LinkSize::pack((wqes.size / UNIT) as u8, false, false)),
                );
            }
            wqes.prepare(position, !is_tavor);
        }
        Self { slots, wqes }
    }
}

impl<T> Receiving<T> for ReceiveRing<T> {
    type Batch<'a>
        = OwnBatch<'a, T>
    where
        T: 'a;

    #[inline(always)]
    fn batch(&mut self) -> OwnBatch<'_, T> {
        let Self { slots, wqes } = self;
        let (slots, is_tavor) = (slots.filler(MAX_RECEIVES), wqes.bell.is_tavor());
        let (first, next) = (slots.position(), wqes.entries.place(slots.position()));
        OwnBatch { slots, next, wqes, is_tavor, first, first_units: 0, last_units: 0 }
    }

    #[inline(always)]
    fn post<I>(
        &mut self,
        datagram: bool,
        input: I,
        build: impl FnOnce(I, &mut Wqe<'_>) -> T,
    ) -> Result<(), I> {
        let Some(slot) = self.slots.vacancy() else { return Err(input) };
        let (position, wqes) = (slot.position(), &self.wqes);
        let place = wqes.entries.place(position);
        let (entry, previous) = (place.entry(), place.previous().entry());
        if let Some(record) = &wqes.bell.record {
            slot.fill(wqes.write(entry, datagram, true, input, build).0);
            record.publish(u32::from(position.wrapping_add(1) as u16));
        } else {
            let (held, units) = wqes.write(entry, datagram, false, input, build);
            entry.store32(LINK_SIZE, tavor_link(0));
            slot.fill(held);
            previous.publish(LINK_SIZE, tavor_link(units));
            wqes.ring_tavor(place, units, 1);
        }
        Ok(())
    }
}

impl<T> Batch<T> for OwnBatch<'_, T> {
    #[inline(always)]
    fn write<I>(
        &mut self,
        datagram: bool,
        input: I,
        build: impl FnOnce(I, &mut Wqe<'_>) -> T,
    ) -> Result<(), I> {
        if !self.slots.has_room() {
            std::hint::cold_path();
            // One of Tavor's doorbells counts no further.
            if self.unpublished() == MAX_RECEIVES {
                self.publish();
            }
            self.slots.extend(MAX_RECEIVES - self.unpublished());
            if !self.slots.has_room() {
                return Err(input);
            }
        }
        let entry = self.next.entry();
        if self.is_tavor {
            let (held, units) = self.wqes.write(entry, datagram, false, input, build);
            self.slots.fill(held);
            // Its link is right already if the next WQE is of the same size, as most are.
            entry.store32(LINK_SIZE, tavor_link(units));
            if units != self.last_units {
                std::hint::cold_path();
                match mem::replace(&mut self.last_units, units) {
                    0 => self.first_units = units,
                    _ => self.next.previous().entry().store32(LINK_SIZE, tavor_link(units)),
                }
            }
        } else {
            self.slots.fill(self.wqes.write(entry, datagram, true, input, build).0);
        }
        self.next = self.next.next();
        Ok(())
    }

    #[inline(always)]
    fn publish(&mut self) {
        let (count, position) = (self.unpublished(), self.slots.position());
        let first = self.wqes.entries.place(mem::replace(&mut self.first, position));
        self.slots.publish();
        if let Some(record) = &self.wqes.bell.record {
            record.publish(u32::from(position as u16));
        } else if mem::take(&mut self.last_units) != 0 {
            self.next.previous().entry().store32(LINK_SIZE, tavor_link(0));
            // A batch that fills the ring ends in the WQE before its first.
            if self.next.offset() != first.offset() {
                first.previous().entry().publish(LINK_SIZE, tavor_link(self.first_units));
            }
            self.wqes.ring_tavor(first, self.first_units, count);
        }
    }
}

impl<T> OwnBatch<'_, T> {
    #[inline(always)]
    fn unpublished(&self) -> u32 {
        self.slots.position().wrapping_sub(self.first)
    }
}

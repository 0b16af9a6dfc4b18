//! A queue pair's own receive queue, and what it has in common with a shared one.

use mthca_abi::card::doorbell;
use mthca_abi::card::tavor::{
    FirstReceive, MAX_RECEIVES, RECEIVE_LINK_BIT, ReceiveDoorbell, ReceiveQueue,
};
use mthca_abi::card::wqe::{DataSegment, Link, LinkSize, UNIT};
use zerocopy::transmute;

use super::Bell;
use super::send::{LINK_NEXT, LINK_SIZE};
use super::slots::Producer;
use super::wqe::{Annex, Wqe, WqeEntries};

/// libmthca sets this in Tavor's receives. The context has every receive signalled anyway.
const TAVOR_SIGNALED: u64 = (1u64 << (3 + 32)).to_be();

/// A ring that receives are posted to.
pub trait Receiving<T> {
    /// Has `build` write the data segments of `input`, and keeps what it returns until the request
    /// completes. `datagram` must say whether the ring has an annex. A full ring gives `input` back.
    fn write<I>(
        &mut self,
        datagram: bool,
        input: I,
        build: impl FnOnce(I, &mut Wqe<'_>) -> T,
    ) -> Result<(), I>;

    /// Gives the card all that has been written.
    fn publish(&mut self);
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
    /// Tavor: how many it has been told of, and the first of the rest.
    announced: u32,
    first: FirstReceive,
}

impl ReceiveWqes {
    /// `entries` must be zero. `max_segments` does not count the one for the annex.
    pub fn new(entries: WqeEntries, max_segments: u32, annex: Option<Annex>, bell: Bell) -> Self {
        let size = Self::data_offset(annex.is_some()) + max_segments as usize * UNIT;
        Self { entries, size, annex, bell, announced: 0, first: FirstReceive::at(0, 0) }
    }

    #[inline(always)]
    fn data_offset(datagram: bool) -> usize {
        if datagram { 2 * UNIT } else { UNIT }
    }

    /// Writes what stays in a WQE for good, and with `terminate` makes its list empty.
    pub(super) fn prepare(&self, position: u32, terminate: bool) {
        let mut wqe = Wqe::new(&self.entries, position, UNIT, &self.annex);
        wqe.push_grh_segment();
        while terminate && wqe.len() < self.entries.size() as usize {
            wqe.push(DataSegment::END_OF_LIST);
        }
    }

    /// Writes a WQE's list. Returns what `build` does, and the WQE's size in units.
    #[inline(always)]
    pub(super) fn write<I, T>(
        &self,
        position: u32,
        datagram: bool,
        terminate: bool,
        input: I,
        build: impl FnOnce(I, &mut Wqe<'_>) -> T,
    ) -> (T, u8) {
        let mut wqe = Wqe::new(&self.entries, position, Self::data_offset(datagram), &self.annex);
        let held = build(input, &mut wqe);
        let units = (wqe.len() / UNIT) as u8;
        if terminate && wqe.len() < self.size {
            wqe.push(DataSegment::END_OF_LIST);
        }
        (held, units)
    }

    /// Tavor: notes a WQE that has just been written, after `posted` others.
    #[inline(always)]
    pub(super) fn count(&mut self, posted: u32, wqe: FirstReceive) {
        // One doorbell counts no further.
        if posted.wrapping_sub(self.announced).is_multiple_of(MAX_RECEIVES) {
            self.ring_tavor(posted);
            self.first = wqe;
        }
    }

    /// A mem-free card is given the number `posted` so far, and Tavor a doorbell.
    #[inline(always)]
    pub(super) fn publish(&mut self, posted: u32) {
        match &self.bell.record {
            Some(record) => record.publish(u32::from(posted as u16)),
            None => self.ring_tavor(posted),
        }
    }

    #[inline(always)]
    fn ring_tavor(&mut self, posted: u32) {
        if posted != self.announced {
            // The most that it can count is written as 0.
            let queue =
                ReceiveQueue::pack(self.bell.number, posted.wrapping_sub(self.announced) as u8);
            self.announced = posted;
            self.bell
                .doorbells
                .ring::<{ doorbell::TAVOR_RECEIVE }>(ReceiveDoorbell { first: self.first, queue });
        }
    }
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
                entry.store64(size_of::<Link>(), TAVOR_SIGNALED);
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
    #[inline(always)]
    fn write<I>(
        &mut self,
        datagram: bool,
        input: I,
        build: impl FnOnce(I, &mut Wqe<'_>) -> T,
    ) -> Result<(), I> {
        let Some(slot) = self.slots.vacancy() else { return Err(input) };
        let (position, wqes) = (slot.position(), &self.wqes);
        if !wqes.bell.is_tavor() {
            slot.fill(wqes.write(position, datagram, true, input, build).0);
            return Ok(());
        }
        let address = wqes.entries.offset_of(position) as u32;
        let (entry, previous) =
            (wqes.entries.entry(position), wqes.entries.entry(position.wrapping_sub(1)));
        let (held, units) = wqes.write(position, datagram, false, input, build);
        slot.fill(held);
        entry.store32(LINK_SIZE, transmute!(LinkSize::pack(0, false, true)));
        previous.publish(LINK_SIZE, transmute!(LinkSize::pack(units, false, true)));
        self.wqes.count(position, FirstReceive::at(address, units));
        Ok(())
    }

    #[inline(always)]
    fn publish(&mut self) {
        self.wqes.publish(self.slots.position());
    }
}

//! A queue pair's own receive queue, and what it has in common with a shared one.

use mthca_abi::card::doorbell;
use mthca_abi::card::tavor::{FirstReceive, RECEIVE_LINK_BIT, ReceiveDoorbell, ReceiveQueue};
use mthca_abi::card::wqe::{DataSegment, LinkSize, UNIT};
use zerocopy::transmute;

use super::Bell;
use super::send::{LINK_NEXT, LINK_SIZE};
use super::slots::Producer;
use super::wqe::{Annex, Wqe, WqeEntries};

/// libmthca sets this in Tavor's receives. The context has every receive signalled anyway.
const TAVOR_SIGNALED: u64 = (1u64 << (3 + 32)).to_be();

/// A ring that receives are posted to.
pub trait Receiving<T> {
    fn has_room(&mut self) -> bool;

    /// Has `build` write the data segments, and keeps what it returns until the request completes.
    /// There must be room, and `datagram` must say whether the ring has an annex.
    fn write(&mut self, datagram: bool, build: impl FnOnce(&mut Wqe<'_>) -> T) -> FirstReceive;

    /// Gives the card `count` WQEs from `first` on: all that it has not been given, and at most
    /// [`MAX_RECEIVES`](mthca_abi::card::tavor::MAX_RECEIVES).
    fn publish(&mut self, first: FirstReceive, count: u32);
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
        let mut wqe = Wqe::new(&self.entries, position, UNIT, &self.annex);
        wqe.push_grh_segment();
        while terminate && wqe.len() < self.entries.size() as usize {
            wqe.push(DataSegment::END_OF_LIST);
        }
    }

    /// Writes a WQE's list. Returns what `build` does, and the WQE's size in units.
    #[inline(always)]
    pub(super) fn write<T>(
        &self,
        position: u32,
        datagram: bool,
        terminate: bool,
        build: impl FnOnce(&mut Wqe<'_>) -> T,
    ) -> (T, u8) {
        let mut wqe = Wqe::new(&self.entries, position, Self::data_offset(datagram), &self.annex);
        let held = build(&mut wqe);
        let units = (wqe.len() / UNIT) as u8;
        if terminate && wqe.len() < self.size {
            wqe.push(DataSegment::END_OF_LIST);
        }
        (held, units)
    }

    /// A mem-free card is given the number `posted` so far, and Tavor a doorbell.
    #[inline(always)]
    pub(super) fn publish(&self, posted: u32, first: FirstReceive, count: u32) {
        let Bell { record, doorbells, number } = &self.bell;
        if let Some(record) = record {
            record.publish(u32::from(posted as u16));
        } else {
            // The most that it can count is written as 0.
            let queue = ReceiveQueue::pack(*number, count as u8);
            doorbells.ring::<{ doorbell::TAVOR_RECEIVE }>(ReceiveDoorbell { first, queue });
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
    fn has_room(&mut self) -> bool {
        self.slots.vacancy().is_some()
    }

    #[inline(always)]
    fn write(&mut self, datagram: bool, build: impl FnOnce(&mut Wqe<'_>) -> T) -> FirstReceive {
        let slot = self.slots.vacancy().expect("the caller found room");
        let (position, wqes) = (slot.position(), &self.wqes);
        let address = wqes.entries.offset_of(position) as u32;
        let is_tavor = wqes.bell.is_tavor();
        let (entry, previous) =
            (wqes.entries.entry(position), wqes.entries.entry(position.wrapping_sub(1)));
        let (held, units) = wqes.write(position, datagram, !is_tavor, build);
        slot.fill(held);
        if is_tavor {
            entry.store32(LINK_SIZE, transmute!(LinkSize::pack(0, false, true)));
            entry.store64(8, TAVOR_SIGNALED);
            previous.publish(LINK_SIZE, transmute!(LinkSize::pack(units, false, true)));
        }
        FirstReceive::at(address, units)
    }

    #[inline(always)]
    fn publish(&mut self, first: FirstReceive, count: u32) {
        self.wqes.publish(self.slots.position(), first, count);
    }
}

//! A shared receive queue. Its WQEs complete in any order, so on every card they form a list, and
//! the poster alone relinks it.

use mthca_abi::card::tavor::{FirstReceive, RECEIVE_LINK_BIT};
use mthca_abi::card::wqe::LinkSize;
use zerocopy::transmute;

use super::receive::{ReceiveWqes, Receiving};
use super::send::{LINK_NEXT, LINK_SIZE};
use super::shared_slots::SharedProducer;
use super::wqe::{Wqe, WqeEntries};

/// Where other drivers keep the next WQE's index. We never read it, but no card is known to have
/// seen anything else there.
const NEXT_INDEX: usize = 12;

pub struct SharedReceiveRing<T> {
    slots: SharedProducer<T>,
    wqes: ReceiveWqes,
    posted: u32,
    last_posted: u32,
}

impl<T> SharedReceiveRing<T> {
    /// `slots` must be new, and no more than `wqes`.
    pub fn new(slots: SharedProducer<T>, count: u32, wqes: ReceiveWqes) -> Self {
        (0..count).for_each(|index| wqes.prepare(index, true));
        (1..count).for_each(|index| link(&wqes.entries, index - 1, index));
        Self { slots, wqes, posted: 0, last_posted: count - 1 }
    }

    #[cold]
    #[inline(never)]
    fn reclaim(&mut self) {
        self.slots.reclaim(|last, index| link(&self.wqes.entries, last, index));
    }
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
    #[inline(always)]
    fn write<I>(
        &mut self,
        datagram: bool,
        input: I,
        build: impl FnOnce(I, &mut Wqe<'_>) -> T,
    ) -> Result<(), I> {
        if !self.slots.has_room() {
            self.reclaim();
        }
        let Some(slot) = self.slots.vacancy() else { return Err(input) };
        let (index, entries) = (slot.index(), &self.wqes.entries);
        let address = entries.offset_of(index) as u32;
        let (held, _) = self.wqes.write(index, datagram, true, input, build);
        slot.fill(held);
        if self.wqes.bell.is_tavor() {
            entries.entry(index).store32(LINK_SIZE, 0);
            let previous = entries.entry(std::mem::replace(&mut self.last_posted, index));
            previous.publish(LINK_SIZE, transmute!(LinkSize::pack(0, false, true)));
            self.wqes.count(self.posted, FirstReceive::at(address, 0));
        }
        self.posted = self.posted.wrapping_add(1);
        Ok(())
    }

    #[inline(always)]
    fn publish(&mut self) {
        self.wqes.publish(self.posted);
    }
}

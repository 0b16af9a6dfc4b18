//! The send queue.

use std::mem::offset_of;

use mthca_abi::card::doorbell::{self, SendBatch, SendDoorbell, SendQueue};
use mthca_abi::card::tavor;
use mthca_abi::card::wqe::{Link, LinkNext, LinkSize, UNIT, WqeOpcode};
use zerocopy::transmute;

use super::Bell;
use super::slots::{Producer, Vacancy};
use super::wqe::{Annex, Wqe, WqeEntries};

pub(super) const LINK_NEXT: usize = offset_of!(Link, next);
pub(super) const LINK_SIZE: usize = offset_of!(Link, size);

pub struct SendRing<T> {
    slots: Producer<T>,
    queue: Queue,
}

struct Queue {
    entries: WqeEntries,
    /// The card's address of the first entry.
    base: u32,
    /// One less than half the ring's capacity, rounded up to a power of two.
    half_mask: u32,
    annex: Option<Annex>,
    bell: Bell,
    /// The doorbell's second word, without a size.
    name: SendQueue,
}

/// Room for one WQE.
pub struct SendVacancy<'a, T> {
    slot: Vacancy<'a, T>,
    queue: &'a Queue,
}

/// What a WQE's predecessor, or its doorbell, says about it.
#[derive(Clone, Copy)]
pub struct Announcement {
    pub opcode: WqeOpcode,
    pub fence: bool,
    /// Whether every WQE before it has had its doorbell.
    pub starts_batch: bool,
}

/// A WQE that is written and linked, but that no doorbell has announced.
#[derive(Clone, Copy)]
#[must_use]
pub struct Written {
    position: u32,
    address: u32,
    opcode: WqeOpcode,
    fence: bool,
    units: u8,
}

impl Written {
    /// For a batch that has none yet.
    pub const NONE: Self =
        Self { position: 0, address: 0, opcode: WqeOpcode::Nop, fence: false, units: 0 };
}

impl<T> SendRing<T> {
    /// `entries` must be zero, and `slots` new and as deep.
    pub fn new(
        slots: Producer<T>,
        entries: WqeEntries,
        base: u32,
        annex: Option<Annex>,
        bell: Bell,
    ) -> Self {
        let half_mask = (slots.capacity().next_power_of_two() - 1) / 2;
        let name = SendQueue::pack(bell.number, 0);
        let queue = Queue { entries, base, half_mask, annex, bell, name };
        // A mem-free card may fetch ahead, so every link leads somewhere from the start.
        for position in (0..queue.entries.count()).filter(|_| !queue.bell.is_tavor()) {
            let next = LinkNext::to(queue.address(position + 1), WqeOpcode::Nop);
            queue.entries.entry(position).store32(LINK_NEXT, transmute!(next));
        }
        Self { slots, queue }
    }

    /// How many requests the poller has not yet ended.
    pub fn outstanding(&self) -> u32 {
        self.slots.slots().outstanding()
    }

    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<SendVacancy<'_, T>> {
        Some(SendVacancy { slot: self.slots.vacancy()?, queue: &self.queue })
    }

    /// Announces `count` WQEs from `first` on: all that are unannounced, and at most
    /// [`doorbell::MAX_SENDS`].
    #[inline(always)]
    pub fn ring(&self, first: Written, count: u8) {
        let Written { position, address, opcode, fence, units } = first;
        let Bell { record, doorbells, .. } = &self.queue.bell;
        let queue = self.queue.name.sized(units);
        if let Some(record) = record {
            record.publish(u32::from(position.wrapping_add(count.into()) as u16));
            let batch = SendBatch::pack(opcode, fence, position as u16, count);
            doorbells.ring::<{ doorbell::SEND }>(SendDoorbell { batch, queue });
        } else {
            let first = tavor::FirstSend::at(address, opcode, fence);
            doorbells.ring::<{ doorbell::SEND }>(tavor::SendDoorbell { first, queue });
        }
    }
}

impl Queue {
    #[inline(always)]
    fn address(&self, position: u32) -> u32 {
        self.base + self.entries.offset_of(position) as u32
    }
}

impl<T> SendVacancy<'_, T> {
    /// Whether this WQE must ask for a completion. One in each half of the ring does, so that a
    /// full ring always has a completion to come.
    #[inline(always)]
    pub fn must_signal(&self) -> bool {
        let half_mask = self.queue.half_mask;
        self.slot.position() & half_mask == half_mask
    }

    /// Has `build` write the control segment and all after it, and keeps what it returns until the
    /// request completes.
    #[inline(always)]
    pub fn write(
        self,
        announcement: Announcement,
        build: impl FnOnce(&mut Wqe<'_>) -> T,
    ) -> Written {
        let (Announcement { opcode, fence, starts_batch }, queue) = (announcement, self.queue);
        let (position, is_tavor) = (self.slot.position(), queue.bell.is_tavor());
        let place = queue.entries.place(position);
        let (entry, previous) = (place.entry(), place.previous().entry());
        let address = queue.base + place.offset();
        let next = LinkNext::to(address, opcode);
        let mut wqe = Wqe::new(entry, position, size_of::<Link>(), &queue.annex);
        if is_tavor {
            // Tavor has no counter, and runs until a link is empty.
            entry.store_pair(LINK_NEXT, [0, 0]);
        }
        let held = build(&mut wqe);
        let units = (wqe.len() / UNIT) as u8;
        // The slot comes first: a card that follows the link at once may complete the request
        // before any doorbell.
        self.slot.fill(held);

        // One store, so the card never sees a size without its address.
        let size = LinkSize::pack(units, fence, starts_batch || !is_tavor);
        previous.publish_pair(LINK_NEXT, transmute!(Link { next, size }));
        Written { position, address, opcode, fence, units }
    }
}

//! The send queue of a mem-free card.

use std::mem::offset_of;

use mthca_abi::card::Number;
use mthca_abi::card::doorbell::{self, SendBatch, SendDoorbell, SendQueue};
use mthca_abi::card::wqe::{Link, LinkNext, LinkSize, UNIT, WqeOpcode};
use zerocopy::transmute;

use super::slots::{Producer, Vacancy};
use super::wqe::{Wqe, WqeEntries};
use crate::platform::{Doorbells, Record};

const LINK_NEXT: usize = offset_of!(Link, next);
const LINK_SIZE: usize = offset_of!(Link, size);

pub struct SendRing<T> {
    slots: Producer<T>,
    queue: Queue,
    record: Record,
    doorbells: Doorbells,
    qp: u32,
}

struct Queue {
    entries: WqeEntries,
    /// The card's address of the first entry.
    base: u32,
}

/// Room for one WQE.
pub struct SendVacancy<'a, T> {
    slot: Vacancy<'a, T>,
    queue: &'a Queue,
}

/// A WQE that is written and linked, but that no doorbell has announced.
#[derive(Clone, Copy)]
#[must_use]
pub struct Written {
    position: u32,
    opcode: WqeOpcode,
    fence: bool,
    units: u8,
}

impl<T> SendRing<T> {
    /// `slots` must be new, and as deep as `entries`.
    pub fn new(
        slots: Producer<T>,
        entries: WqeEntries,
        base: u32,
        record: Record,
        doorbells: Doorbells,
        qp: u32,
    ) -> Self {
        let queue = Queue { entries, base };
        // The card may fetch ahead, so every link leads somewhere from the start.
        for position in 0..queue.entries.count() {
            let next = LinkNext::to(queue.address(position + 1), WqeOpcode::Nop);
            queue.entries.entry(position).store32(LINK_NEXT, transmute!(next));
        }
        Self { slots, queue, record, doorbells, qp }
    }

    #[inline(always)]
    pub fn depth(&self) -> u32 {
        self.queue.entries.count()
    }

    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<SendVacancy<'_, T>> {
        Some(SendVacancy { slot: self.slots.vacancy()?, queue: &self.queue })
    }

    /// Announces `count` WQEs from `first` on: all that are unannounced, and at most
    /// [`doorbell::MAX_SENDS`].
    #[inline(always)]
    pub fn ring(&self, first: Written, count: u8) {
        self.record.publish(u32::from(first.position.wrapping_add(count.into()) as u16));
        self.doorbells.ring::<{ doorbell::SEND }>(SendDoorbell {
            batch: SendBatch::new()
                .with_opcode(first.opcode)
                .with_fence(first.fence)
                .with_first(first.position as u16)
                .with_count(count),
            queue: SendQueue::new().with_units(first.units).with_qp(self.qp & Number::MASK),
        });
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
        let half_mask = (self.queue.entries.count() - 1) / 2;
        self.slot.position() & half_mask == half_mask
    }

    /// Has `build` write the control segment and all after it, and keeps what it returns until the
    /// request completes.
    #[inline(always)]
    pub fn write(
        self,
        opcode: WqeOpcode,
        fence: bool,
        build: impl FnOnce(&mut Wqe<'_>) -> T,
    ) -> Written {
        let position = self.slot.position();
        let previous = self.queue.entries.entry(position.wrapping_sub(1));
        let next = LinkNext::to(self.queue.address(position), opcode);
        let mut wqe = Wqe::new(self.queue.entries.entry(position), size_of::<Link>());
        let held = build(&mut wqe);
        let units = (wqe.len() / UNIT) as u8;
        // The slot comes first: a card that follows the link at once may complete the request
        // before any doorbell.
        self.slot.fill(held);

        let size = LinkSize::new().with_units(units).with_fence(fence).with_doorbell(true);
        previous.store32(LINK_NEXT, transmute!(next));
        previous.publish(LINK_SIZE, transmute!(size));
        Written { position, opcode, fence, units }
    }
}

//! The receive queue of a mem-free card. Posting to it takes no doorbell, only a record.

use mthca_abi::card::wqe::{DataSegment, Link, LinkNext, LinkSize, UNIT, WqeOpcode};

use super::slots::{Producer, Vacancy};
use super::wqe::{Wqe, WqeEntries};
use crate::platform::Record;

pub struct ReceiveRing<T> {
    slots: Producer<T>,
    queue: Queue,
    record: Record,
}

struct Queue {
    entries: WqeEntries,
    /// The size that every link states.
    wqe_size: usize,
}

/// Room for one WQE.
pub struct ReceiveVacancy<'a, T> {
    slot: Vacancy<'a, T>,
    queue: &'a Queue,
}

impl<T> ReceiveRing<T> {
    /// `slots` must be new, and as deep as `entries`, whose first is at the card's address 0.
    pub fn new(slots: Producer<T>, entries: WqeEntries, max_segments: u32, record: Record) -> Self {
        let units = 1 + max_segments as usize;
        for position in 0..entries.count() {
            let mut wqe = Wqe::new(entries.entry(position), 0);
            wqe.push(Link {
                next: LinkNext::to(entries.offset_of(position + 1) as u32, WqeOpcode::Nop),
                size: LinkSize::new().with_units(units as u8),
            });
            wqe.push(0u64);
            while wqe.len() < entries.size() as usize {
                wqe.push(DataSegment::END_OF_LIST);
            }
        }
        Self { slots, queue: Queue { entries, wqe_size: units * UNIT }, record }
    }

    #[inline(always)]
    pub fn depth(&self) -> u32 {
        self.queue.entries.count()
    }

    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<ReceiveVacancy<'_, T>> {
        Some(ReceiveVacancy { slot: self.slots.vacancy()?, queue: &self.queue })
    }

    /// Gives the card every WQE written so far.
    #[inline(always)]
    pub fn publish(&self) {
        self.record.publish(u32::from(self.slots.position() as u16));
    }
}

impl<T> ReceiveVacancy<'_, T> {
    /// Has `build` write the data segments, and keeps what it returns until the request completes.
    #[inline(always)]
    pub fn write(self, build: impl FnOnce(&mut Wqe<'_>) -> T) {
        let mut wqe = Wqe::new(self.queue.entries.entry(self.slot.position()), UNIT);
        let held = build(&mut wqe);
        if wqe.len() < self.queue.wqe_size {
            wqe.push(DataSegment::END_OF_LIST);
        }
        self.slot.fill(held);
    }
}

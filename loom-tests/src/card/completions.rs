//! The card's side of a completion queue.

use std::sync::Arc;

use mthca_abi::card::OWNED_BY_CARD;
use mthca_abi::card::cq::Cqe;
use mthca_abi::card::doorbell::{ArmDoorbell, Record};
use mthca_abi::card::tavor::{CqCommand, CqDoorbell};
use zerocopy::big_endian::U32;
use zerocopy::transmute;

use crate::platform::{DmaMemory, DoorbellPage};
use crate::rig::Generation;
use crate::ring::owned::ENTRY_SIZE;

pub struct CardCq {
    generation: Generation,
    ring: Arc<DmaMemory>,
    /// What the driver has reserved, which is all that the queue can be counted on to hold.
    room: u32,
    pub consumer_record: Arc<DmaMemory>,
    pub arm_record: Arc<DmaMemory>,
    doorbells: DoorbellPage,
    pub(crate) produced: u32,
    /// Tavor: the consumer index, as doorbells have advanced it.
    consumed: u32,
    is_armed: bool,
    /// Tavor: it has fired, and gives no other event until it is disarmed.
    has_fired: bool,
    pub events: u32,
}

fn offset_of(ring: &DmaMemory, position: u32) -> usize {
    position as usize * ENTRY_SIZE % ring.len()
}

/// Writes an entry of a completion or event ring, which the consumer index has said is free.
pub fn fill_entry(ring: &DmaMemory, position: u32, dwords: [u32; 8]) {
    // The first lap needs no check, and its read would hide the write's race from loom's search.
    if position as usize * ENTRY_SIZE >= ring.len() {
        assert_released(ring, position);
    }
    ring.fill(offset_of(ring, position), dwords);
}

fn assert_released(ring: &DmaMemory, position: u32) {
    let [.., owner]: [u8; 4] = ring.read(offset_of(ring, position) + ENTRY_SIZE - 4);
    assert_eq!(owner, OWNED_BY_CARD, "the consumer index overtook the entry's release");
}

impl CardCq {
    pub fn new(
        generation: Generation,
        ring: Arc<DmaMemory>,
        room: u32,
        doorbells: DoorbellPage,
    ) -> Self {
        let [consumer_record, arm_record] = [size_of::<Record>(); 2].map(DmaMemory::new);
        let (produced, consumed, is_armed, has_fired, events) = Default::default();
        Self {
            generation,
            ring,
            room,
            consumer_record,
            arm_record,
            doorbells,
            produced,
            consumed,
            is_armed,
            has_fired,
            events,
        }
    }

    pub fn push(&mut self, cqe: Cqe) {
        assert!(self.unread() < self.room, "the completion queue overran");
        fill_entry(&self.ring, self.produced, transmute!(cqe));
        self.produced = self.produced.wrapping_add(1);
        self.fire_if_armed();
    }

    pub(super) fn push_unchecked(&mut self, cqe: Cqe) {
        self.ring.fill(offset_of(&self.ring, self.produced), transmute!(cqe));
        self.produced += 1;
    }

    /// Whether the consumer index says that all is read. The newest entry must then be the card's.
    pub fn is_all_read(&mut self) -> bool {
        (self.unread() == 0).then(|| assert_released(&self.ring, self.produced - 1)).is_some()
    }

    /// RESIZE_CQ.
    pub fn move_to(&mut self, ring: Arc<DmaMemory>) {
        if self.generation == Generation::Tavor {
            let unread = self.unread();
            self.produced %= (self.ring.len() / ENTRY_SIZE) as u32;
            self.consumed = self.produced.wrapping_sub(unread);
        }
        self.ring = ring;
    }

    /// Acts on the doorbells that have arrived.
    pub fn obey(&mut self) {
        while let Some(doorbell) = self.doorbells.take() {
            match self.generation {
                Generation::MemFree => self.obey_mem_free(transmute!(doorbell)),
                Generation::Tavor => self.obey_tavor(transmute!(doorbell)),
            }
        }
    }

    fn obey_mem_free(&mut self, ArmDoorbell { request, consumer_index }: ArmDoorbell) {
        let record: Record = self.arm_record.read(0);
        let is_written = record.owner.sequence() >= request.sequence()
            && record.counter.get() >= consumer_index.get();
        assert!(is_written, "the doorbell overtook the arm record");
        if u32::from(request.sequence()) == (self.events + 1) % 4 {
            self.is_armed = true;
            if self.produced > consumer_index.get() {
                self.fire_if_armed();
            }
        }
    }

    /// Its arming counts only later completions, which is the least that a card may do.
    fn obey_tavor(&mut self, CqDoorbell { request, parameter }: CqDoorbell) {
        match request.command() {
            CqCommand::Consume => self.consumed = self.consumed.wrapping_add(parameter.get() + 1),
            _ => self.is_armed = true,
        }
    }

    fn fire_if_armed(&mut self) {
        if !self.has_fired && std::mem::take(&mut self.is_armed) {
            self.events += 1;
            self.has_fired = self.generation == Generation::Tavor;
        }
    }

    /// Tavor's doorbell for that, which also undoes a request.
    pub fn disarm(&mut self) {
        (self.has_fired, self.is_armed) = (false, false);
    }

    fn unread(&mut self) -> u32 {
        match self.generation {
            Generation::MemFree => {
                self.produced.wrapping_sub(self.consumer_record.read_first::<U32>(0).get())
            }
            Generation::Tavor => {
                self.obey();
                self.produced.wrapping_sub(self.consumed)
            }
        }
    }
}

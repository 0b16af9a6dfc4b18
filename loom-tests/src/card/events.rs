//! The card's side of the event queue.

use std::sync::Arc;

use mthca_abi::card::eq::Eqe;
use mthca_abi::card::tavor::{EqCommand, EqDoorbell};
use zerocopy::transmute;

use super::fill_entry;
use crate::platform::{DmaMemory, DoorbellPage, Register};
use crate::rig::{Generation, QP, owned_ring};
use crate::ring::events::{EventControls, EventRing};

const ENTRIES: u32 = 2;

pub struct CardEq {
    generation: Generation,
    ring: Arc<DmaMemory>,
    doorbells: DoorbellPage,
    registers: Registers,
    produced: u32,
    consumed: u32,
    /// Requests for an interrupt, of which the first comes with the queue.
    requests: u32,
    pub interrupts: u32,
    /// The completion queues that Tavor has been told to disarm.
    pub disarmed: Vec<u32>,
}

/// The service thread's side.
pub struct EventReader {
    ring: EventRing,
    registers: Registers,
    requests: std::cell::Cell<u32>,
}

/// Mem-free. The arm register counts its writes.
#[derive(Clone, Default)]
struct Registers {
    arm: Register,
    consumer: Register,
}

const ARM: usize = 0;
const CONSUMER: usize = 4;

impl CardEq {
    /// One entry always stays empty, so it holds one event.
    pub fn new(generation: Generation, spare: u32) -> (Self, EventReader) {
        let ((ring, memory), (page, doorbells)) = (owned_ring(ENTRIES), DoorbellPage::new());
        let controls = match generation {
            Generation::MemFree => EventControls::MemFree { arm: ARM, consumer: CONSUMER },
            Generation::Tavor => EventControls::Tavor { doorbells, cqs: QP..QP + 1 },
        };
        let registers = Registers::default();
        let reader = EventReader {
            ring: EventRing { ring, number: 1, spare, controls },
            registers: registers.clone(),
            requests: 1.into(),
        };
        let (produced, consumed, interrupts, disarmed) = Default::default();
        let card = Self {
            generation,
            ring: memory,
            doorbells: page,
            registers,
            produced,
            consumed,
            requests: 1,
            interrupts,
            disarmed,
        };
        (card, reader)
    }

    /// Writes the event that `make` gives for its number, if there is room.
    pub fn push(&mut self, make: impl FnOnce(u32) -> Eqe) -> bool {
        self.obey();
        let has_room = self.is_empty();
        if has_room {
            fill_entry(&self.ring, self.produced, transmute!(make(self.produced)));
            self.produced += 1;
            self.interrupt_if_asked();
        }
        has_room
    }

    /// Acts on the doorbells and register writes that have arrived.
    pub fn obey(&mut self) {
        if self.generation == Generation::MemFree {
            self.requests = self.registers.arm.read_by_card().max(1);
            self.consumed = self.registers.consumer.read_by_card();
        }
        while self.generation == Generation::Tavor
            && let Some(doorbell) = self.doorbells.take()
        {
            let EqDoorbell { request, parameter } = transmute!(doorbell);
            match request.command() {
                EqCommand::SetConsumer => self.consumed = parameter.get(),
                EqCommand::DisarmCq => self.disarmed.push(parameter.get()),
                _ => self.requests += 1,
            }
        }
        self.interrupt_if_asked();
    }

    fn is_empty(&self) -> bool {
        self.produced % ENTRIES == self.consumed % ENTRIES
    }

    fn interrupt_if_asked(&mut self) {
        if self.interrupts < self.requests && !self.is_empty() {
            self.interrupts = self.requests;
        }
    }
}

impl EventReader {
    pub fn drain(&mut self, handle: impl FnMut(&Eqe)) {
        let Self { ring, registers, requests } = self;
        let write = |offset, value| match offset {
            CONSUMER => registers.consumer.write(value),
            _ => {
                requests.update(|count| count + 1);
                registers.arm.write(requests.get());
            }
        };
        ring.drain(write, handle);
    }
}

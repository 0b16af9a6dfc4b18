//! The event queue: reading its entries, and asking for the next interrupt.

use std::ops::Range;

use mthca_abi::card::doorbell;
use mthca_abi::card::eq::{Eqe, EventType, QueueEvent};
use mthca_abi::card::tavor::{EqCommand, EqDoorbell, EqRequest};
use zerocopy::transmute;

use super::owned::OwnedRing;
use crate::platform::Doorbells;

pub struct EventRing {
    pub ring: OwnedRing,
    pub number: u32,
    /// The card must be given the consumer index at least this often.
    pub spare: u32,
    pub controls: EventControls,
}

pub enum EventControls {
    /// The offsets of two registers.
    MemFree { arm: usize, consumer: usize },
    /// With the numbers that a completion queue can have.
    Tavor { doorbells: Doorbells, cqs: Range<u32> },
}

impl EventRing {
    /// Handles what the card has written, but a lap at most. If more is waiting then, the card
    /// interrupts again at once.
    pub fn drain(&mut self, write_register: impl Fn(usize, u32), mut handle: impl FnMut(&Eqe)) {
        let (number, controls, count) = (self.number, &self.controls, self.ring.count());
        let ring = |doorbells: &Doorbells, command, parameter: u32| {
            let request = EqRequest::new().with_eq(number as u8).with_command(command);
            let doorbell = EqDoorbell { request, parameter: parameter.into() };
            doorbells.ring::<{ doorbell::TAVOR_EQ }>(doorbell);
        };
        let report = |position| match controls {
            EventControls::MemFree { consumer, .. } => write_register(*consumer, position),
            EventControls::Tavor { doorbells, .. } => {
                ring(doorbells, EqCommand::SetConsumer, position % count)
            }
        };
        self.ring.drain(self.spare, report, |dwords| {
            let event: Eqe = transmute!(dwords);
            let queue: QueueEvent = transmute!(event.data);
            // Or that queue would never fire again. It also undoes a request for an event, so it
            // comes before the sleeper is woken.
            if let EventControls::Tavor { doorbells, cqs } = controls
                && event.kind == EventType::Completion
                && cqs.contains(&queue.number.value())
            {
                ring(doorbells, EqCommand::DisarmCq, queue.number.value());
            }
            handle(&event);
        });
        match controls {
            EventControls::MemFree { arm, .. } => write_register(*arm, 1 << number),
            EventControls::Tavor { doorbells, .. } => ring(doorbells, EqCommand::Arm, 0),
        }
    }
}

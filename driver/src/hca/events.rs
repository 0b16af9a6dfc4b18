//! The card's one event queue.

use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::cq::RingSize;
use mthca_abi::card::eq::{
    self, EqContext, EqFlags, Eqe, EventType, PortEvent, QueueEvent, SPARE_ENTRIES,
};
use mthca_abi::card::registers::{self, EQ_ARM_LOW, EQ_CONSUMER_STRIDE, REGISTERS_SIZE};
use mthca_firmware_cmds::commands::{DisableEq, EnableEq, Nop, RouteEvents, UnrouteEvents};
use zerocopy::transmute;

use super::Hca;
use super::cq::{CqWatch, KeyedRing};
use crate::error::{Error, Fault, Result};
use crate::platform::Deadline;
use crate::platform::sync::lock;
use crate::ring::alerts::Alert;
use crate::ring::owned::OwnedRing;

const INTERRUPT_DEADLINE: Duration = Duration::from_secs(5);

/// Completion events need no routing: each completion queue names its event queue.
const ROUTED: [EventType; 12] = [
    EventType::PathMigrated,
    EventType::CommunicationEstablished,
    EventType::SendQueueDrained,
    EventType::CqError,
    EventType::QpFatal,
    EventType::PathMigrationFailed,
    EventType::QpInvalidRequest,
    EventType::QpAccessError,
    EventType::CardFatal,
    EventType::PortChange,
    EventType::EccDetected,
    EventType::Command,
];

/// The event queue exists for as long as this does.
pub struct EventQueue {
    routed: u64,
    _keyed: KeyedRing,
    hca: Arc<Hca>,
}

/// The reading end of the event queue, which any thread may drain.
pub(super) struct EventReader {
    ring: OwnedRing,
    entries: u32,
    arm_register: usize,
    consumer_register: usize,
}

impl Hca {
    pub(super) fn eq_number(&self) -> u32 {
        self.profile.eqs.reserved
    }

    /// Passes on the events that have come, and asks for the next interrupt.
    pub fn dispatch_events(&self) {
        self.drain_events(|event| dispatch(self, event));
    }

    fn drain_events(&self, mut handle: impl FnMut(&Eqe)) {
        let mut reader = lock(&self.events);
        let Some(reader) = reader.as_mut().filter(|_| self.firmware.stopped().is_none()) else {
            return;
        };
        let write = |register: usize, value: u32| self.platform().write_register(register, value);
        // A lap at most. If more is waiting, arming interrupts again at once.
        for _ in 0..reader.entries {
            let Some(entry) = reader.ring.peek() else { break };
            if reader.ring.release().is_multiple_of(SPARE_ENTRIES) {
                write(reader.consumer_register, reader.ring.position());
            }
            handle(&transmute!(entry));
        }
        write(reader.consumer_register, reader.ring.position());
        write(reader.arm_register, 1 << self.eq_number());
    }
}

impl EventQueue {
    /// Creates the queue and proves that its interrupt arrives.
    pub fn start(hca: &Arc<Hca>) -> Result<Self> {
        let number = hca.eq_number();
        let register = |base: u64, offset: usize| {
            Some(registers::offset_of_bus_address(base) + offset)
                .filter(|&offset| offset < REGISTERS_SIZE && offset.is_multiple_of(4))
                .ok_or(Error::BadFirmwareReply("register address"))
        };
        let info = &hca.firmware_info;
        let arm_register = register(info.eq_arm.get(), EQ_ARM_LOW)?;
        let consumer_register =
            register(info.eq_consumer.get(), EQ_CONSUMER_STRIDE * number as usize)?;

        // Room for an event from every queue at once.
        let queues = hca.limits.completion_queues + hca.limits.queue_pairs;
        let entries = (queues + 2 * SPARE_ENTRIES).next_power_of_two();
        let entries = entries.min(hca.limits.completion_depth + 1);
        let (keyed, ring) = KeyedRing::new(hca, entries)?;
        let context = EqContext {
            flags: EqFlags::new()
                .with_owner(1)
                .with_state(eq::STATE_ARMED_MEM_FREE)
                .with_translate(true),
            size: RingSize::new().with_log_entries(entries.ilog2() as u8),
            interrupt: eq::FIRST_MSIX_INTERRUPT,
            mem_free_pd: Number::of(hca.own_pd.number()),
            key: keyed.key.value().into(),
            ..EqContext::default()
        };
        hca.platform().enable_interrupt(&hca.firmware.interrupt)?;
        hca.firmware.run(&EnableEq { number, context: &context })?;
        let mut queue = Self { routed: 0, _keyed: keyed, hca: Arc::clone(hca) };
        *lock(&hca.events) = Some(EventReader { ring, entries, arm_register, consumer_register });

        let kinds = ROUTED.iter().map(|kind| 1 << kind.0).sum();
        hca.firmware.run(&RouteEvents { eq: number, kinds })?;
        queue.routed = kinds;
        hca.dispatch_events();
        prove_interrupt(hca)?;
        Ok(queue)
    }
}

impl Drop for EventQueue {
    fn drop(&mut self) {
        let number = self.hca.eq_number();
        *lock(&self.hca.events) = None;
        if self.routed != 0 {
            self.hca.firmware.reclaim(&UnrouteEvents { eq: number, kinds: self.routed });
        }
        self.hca.firmware.reclaim(&DisableEq { number });
    }
}

fn prove_interrupt(hca: &Hca) -> Result<()> {
    let token = hca.firmware.start(&Nop)?;
    let deadline = Deadline::after(hca.platform(), INTERRUPT_DEADLINE);
    let mut result = None;
    while let Some(left) = deadline.remaining() {
        hca.platform().wait(&[&hca.firmware.interrupt], left);
        if hca.firmware.interrupt.clear() {
            hca.drain_events(|event| match event.kind {
                EventType::Command => result = result.or(token.result(&transmute!(event.data))),
                _ => dispatch(hca, event),
            });
        }
        if let Some(result) = result {
            return Ok(result?);
        }
    }
    Err(Error::NoInterrupt(INTERRUPT_DEADLINE))
}

fn dispatch(hca: &Hca, event: &Eqe) {
    let queue: QueueEvent = transmute!(event.data);
    let number = queue.number.value();
    match event.kind {
        EventType::Completion => hca.watches.with(number, CqWatch::completion_event),
        EventType::CqError => {
            tracing::error!(cq = number, queue.syndrome, "a completion queue has failed");
            hca.watches.with(number, |watch| watch.alert(Alert::Overrun));
        }
        EventType::PortChange => {
            let data: PortEvent = transmute!(event.data);
            let active = event.subtype == eq::PORT_ACTIVE;
            tracing::info!(port = data.port.number(), active, "a port has changed state");
        }
        EventType::CardFatal | EventType::EqOverflow => {
            hca.firmware.stop(Fault::Event(event.kind.0));
        }
        EventType::QpFatal | EventType::QpInvalidRequest | EventType::QpAccessError => {
            tracing::warn!(qp = number, kind = ?event.kind, "a queue pair has failed");
        }
        kind => tracing::debug!(?kind, number, "event"),
    }
}

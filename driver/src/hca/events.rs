//! The card's one event queue, and the watch on its health.

use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::cq::RingSize;
use mthca_abi::card::eq::{
    self, CommandEvent, EqContext, EqFlags, Eqe, EventType, PortEvent, QueueEvent, SPARE_ENTRIES,
};
use mthca_abi::card::registers::{self, EQ_ARM_LOW, EQ_CONSUMER_STRIDE, REGISTERS_SIZE};
use mthca_firmware_cmds::commands::{DisableEq, EnableEq, Nop, RouteEvents, UnrouteEvents};
use zerocopy::transmute;

use super::Hca;
use super::cq::{CqWatch, KeyedRing};
use crate::error::{Error, Fault, Result};
use crate::platform::Deadline;
use crate::ring::alerts::Alert;
use crate::ring::owned::OwnedRing;

const INTERRUPT_DEADLINE: Duration = Duration::from_secs(5);
/// Real cards have 16.
const MAX_ERROR_DWORDS: usize = 64;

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

pub struct EventQueue {
    ring: OwnedRing,
    entries: u32,
    routed: u64,
    arm_register: usize,
    consumer_register: usize,
    _keyed: KeyedRing,
    hca: Arc<Hca>,
}

impl Hca {
    pub(super) fn eq_number(&self) -> u32 {
        self.profile.eqs.reserved
    }

    /// Stops the card if firmware has reported a fatal error or the card is gone.
    pub fn check_error_buffer(&self) {
        let start = registers::offset_of_bus_address(self.firmware_info.error_buffer.get()) & !3;
        let dwords = (self.firmware_info.error_buffer_dwords.get() as usize).min(MAX_ERROR_DWORDS);
        let offsets = (start..REGISTERS_SIZE).step_by(4).take(dwords);
        match offsets.map(|offset| self.platform().read_register(offset)).find(|&word| word != 0) {
            Some(u32::MAX) => drop(self.firmware.stop(Fault::Gone)),
            Some(word) => drop(self.firmware.stop(Fault::Catastrophic(word))),
            None => {}
        }
    }

    /// If the card has failed, tells every completion queue and returns `true`.
    pub fn announce_failure(&self) -> bool {
        let Some(stopped) = self.firmware.stopped() else { return false };
        self.watches.alert_all(if stopped.cut_off { Alert::CutOff } else { Alert::Failed });
        true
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
        let hca = Arc::clone(hca);
        let mut queue =
            Self { ring, entries, routed: 0, arm_register, consumer_register, _keyed: keyed, hca };

        let kinds = ROUTED.iter().map(|kind| 1 << kind.0).sum();
        queue.hca.firmware.run(&RouteEvents { eq: number, kinds })?;
        queue.routed = kinds;
        queue.arm();
        queue.prove_interrupt()?;
        Ok(queue)
    }

    /// Passes on the events that have come, and asks for the next interrupt.
    pub fn dispatch(&mut self) {
        self.drain(dispatch);
    }

    fn prove_interrupt(&mut self) -> Result<()> {
        let hca = Arc::clone(&self.hca);
        let token = hca.firmware.start(&Nop)?;
        let deadline = Deadline::after(hca.platform(), INTERRUPT_DEADLINE);
        let mut result = None;
        while result.is_none() {
            let left = deadline.remaining().ok_or(Error::NoInterrupt(INTERRUPT_DEADLINE))?;
            hca.platform().wait(&[&hca.firmware.interrupt], left);
            if hca.firmware.interrupt.clear() {
                self.drain(|hca, event| match event.kind {
                    EventType::Command => {
                        let data: CommandEvent = transmute!(event.data);
                        result = result.or(token.result(&data));
                    }
                    _ => dispatch(hca, event),
                });
            }
        }
        Ok(result.unwrap_or(Ok(()))?)
    }

    fn drain(&mut self, mut handle: impl FnMut(&Hca, &Eqe)) {
        // A lap at most. If more is waiting, arming interrupts again at once.
        for _ in 0..self.entries {
            let Some(entry) = self.ring.peek() else { break };
            if self.ring.release().is_multiple_of(SPARE_ENTRIES) {
                self.report_position();
            }
            handle(&self.hca, &transmute!(entry));
        }
        self.report_position();
        self.arm();
    }

    fn report_position(&self) {
        self.hca.platform().write_register(self.consumer_register, self.ring.position());
    }

    fn arm(&self) {
        self.hca.platform().write_register(self.arm_register, 1 << self.hca.eq_number());
    }
}

impl Drop for EventQueue {
    fn drop(&mut self) {
        let number = self.hca.eq_number();
        if self.routed != 0 {
            self.hca.firmware.reclaim(&UnrouteEvents { eq: number, kinds: self.routed });
        }
        self.hca.firmware.reclaim(&DisableEq { number });
    }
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

//! The card's one event queue, and the interrupt behind it.

use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::cq::RingSize;
use mthca_abi::card::eq::{self, EqContext, EqFlags, Eqe, EventType, SPARE_ENTRIES};
use mthca_abi::card::registers::{
    self, EQ_ARM_LOW, EQ_CONSUMER_STRIDE, EVENT_CAUSE_LOW, REGISTERS_SIZE, TAVOR_EVENT_CAUSE,
    TAVOR_EVENT_CAUSE_CLEAR, TAVOR_INTERRUPT_CLEAR,
};
use mthca_firmware_cmds::commands::{DisableEq, EnableEq, Nop, RouteEvents, UnrouteEvents};
use zerocopy::transmute;

use super::cq::owned_ring;
use super::queue_memory::QueueMemory;
use super::{Hca, dispatch};
use crate::error::{Error, Result};
use crate::platform::sync::lock;
use crate::platform::{Deadline, Interrupt};
use crate::ring::events::{EventControls, EventRing};
use crate::ring::owned::OwnedRing;

const INTERRUPT_DEADLINE: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_millis(1);

/// The event queue exists for as long as this does.
pub struct EventQueue {
    routed: u64,
    _memory: QueueMemory,
    hca: Arc<Hca>,
}

/// The reading end of the event queue, which any thread may drain.
pub(super) struct EventReader {
    ring: EventRing,
    /// With INTx: the register and the value that lower the line.
    line: Option<(usize, u32)>,
}

impl Hca {
    pub(super) fn eq_number(&self) -> u32 {
        self.profile.eqs.reserved
    }

    /// Passes on the events that have come, and asks for the next interrupt.
    pub fn dispatch_events(&self) {
        self.drain_events(|event| dispatch::dispatch(self, event));
    }

    /// Does that on another thread than the service loop's, which may then have work to do.
    pub(super) fn flush_events(&self) {
        self.dispatch_events();
        self.firmware.interrupt.raise();
    }

    fn drain_events(&self, handle: impl FnMut(&Eqe)) {
        let mut reader = lock(&self.events);
        let Some(reader) = reader.as_mut().filter(|_| self.firmware.stopped().is_none()) else {
            return;
        };
        reader.acknowledge(self);
        reader.ring.drain(|offset, value| self.platform().write_register(offset, value), handle);
        if reader.line.is_some() {
            self.platform().unmask_intx();
        }
    }
}

impl EventReader {
    fn new(hca: &Hca, ring: OwnedRing, interrupt: Interrupt) -> Result<Self> {
        let register = |base: u64, offset: usize| {
            Some(registers::offset_of_bus_address(base) + offset)
                .filter(|&offset| offset < REGISTERS_SIZE && offset.is_multiple_of(4))
                .ok_or(Error::BadFirmwareReply("register address"))
        };
        let (info, consumer_offset) =
            (&hca.firmware.info, EQ_CONSUMER_STRIDE * hca.eq_number() as usize);
        let (controls, clear_base) = if hca.model.is_tavor() {
            let (doorbells, cqs) = (hca.doorbells.clone(), hca.profile.cqs.usable());
            (EventControls::Tavor { doorbells, cqs }, TAVOR_INTERRUPT_CLEAR as u64)
        } else {
            let arm = register(info.eq_arm.get(), EQ_ARM_LOW)?;
            let consumer = register(info.eq_consumer.get(), consumer_offset)?;
            (EventControls::MemFree { arm, consumer }, info.interrupt_clear_or_start.get())
        };
        let (offset, value) = registers::interrupt_clear(hca.intx_pin);
        let line = match interrupt {
            Interrupt::MsiX => None,
            Interrupt::Intx => Some((register(clear_base, offset)?, value)),
        };
        let ring = EventRing { ring, number: hca.eq_number(), spare: SPARE_ENTRIES, controls };
        Ok(Self { ring, line })
    }

    fn acknowledge(&self, hca: &Hca) {
        let (Some((register, value)), platform) = (self.line, hca.platform()) else { return };
        platform.write_register(register, value);
        if hca.model.is_tavor() {
            let causes = platform.read_register(TAVOR_EVENT_CAUSE + EVENT_CAUSE_LOW);
            platform.write_register(TAVOR_EVENT_CAUSE_CLEAR + EVENT_CAUSE_LOW, causes);
        }
    }
}

impl EventQueue {
    /// Creates the queue on the first of MSI-X and INTx whose interrupt is seen to arrive.
    pub fn start(hca: &Arc<Hca>, try_msix: bool) -> Result<(Self, Interrupt)> {
        if try_msix {
            match Self::start_on(hca, Interrupt::MsiX) {
                Err(error @ (Error::NoInterrupt { .. } | Error::System { .. })) => {
                    tracing::warn!(%error, "MSI-X does not work; trying INTx");
                    hca.platform().disable_msix();
                }
                other => return other.map(|queue| (queue, Interrupt::MsiX)),
            }
        }
        Self::start_on(hca, Interrupt::Intx).map(|queue| (queue, Interrupt::Intx))
    }

    fn start_on(hca: &Arc<Hca>, interrupt: Interrupt) -> Result<Self> {
        hca.platform().enable_interrupt(interrupt, &hca.firmware.interrupt)?;
        // Room for an event from every queue at once.
        let queues = hca.limits.completion_queues + hca.limits.queue_pairs;
        let entries = (queues + 2 * SPARE_ENTRIES).next_power_of_two();
        let entries = entries.min(hca.limits.completion_depth + 1);
        let (memory, ring) = owned_ring(hca, entries)?;
        let reader = EventReader::new(hca, ring, interrupt)?;

        let (number, pd) = (hca.eq_number(), Number::of(hca.own_pd.number()));
        let mut context = EqContext {
            flags: EqFlags::new().with_owner(1).with_translate(true),
            size: RingSize::new().with_log_entries(entries.ilog2() as u8),
            interrupt: match interrupt {
                Interrupt::MsiX => eq::FIRST_MSIX_INTERRUPT,
                Interrupt::Intx => hca.intx_pin,
            },
            key: memory.key.value().into(),
            ..EqContext::default()
        };
        if hca.model.is_tavor() {
            context.flags.set_state(eq::STATE_ARMED_TAVOR);
            context.size.set_uar(hca.profile.uar);
            context.tavor_pd = pd;
        } else {
            context.flags.set_state(eq::STATE_ARMED_MEM_FREE);
            context.mem_free_pd = pd;
        }
        hca.firmware.run(&EnableEq { number, context: &context })?;
        let mut queue = Self { routed: 0, _memory: memory, hca: Arc::clone(hca) };
        *lock(&hca.events) = Some(reader);

        let kinds = dispatch::routed_kinds(hca);
        hca.firmware.run(&RouteEvents { eq: number, kinds })?;
        queue.routed = kinds;
        hca.dispatch_events();
        prove_interrupt(hca)?;
        prove_silence(hca)?;
        Ok(queue)
    }
}

impl Drop for EventQueue {
    fn drop(&mut self) {
        let number = self.hca.eq_number();
        // The line must not stay raised with nobody left to lower it.
        if let Some(reader) = lock(&self.hca.events).take() {
            reader.acknowledge(&self.hca);
        }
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
                _ => dispatch::dispatch(hca, event),
            });
        }
        if let Some(result) = result {
            return Ok(result?);
        }
    }
    Err(Error::NoInterrupt { waited: INTERRUPT_DEADLINE })
}

/// A card that does not learn that its events were read would keep the service thread spinning.
fn prove_silence(hca: &Hca) -> Result<()> {
    let deadline = Deadline::after(hca.platform(), INTERRUPT_DEADLINE);
    while deadline.remaining().is_some() {
        hca.platform().pause(SILENCE);
        if !hca.firmware.interrupt.clear() {
            return Ok(());
        }
        hca.dispatch_events();
    }
    Err(Error::EndlessInterrupt { waited: INTERRUPT_DEADLINE })
}

//! Event queues, and the interrupts that they raise.

use mthca_abi::card::Number;
use mthca_abi::card::eq::{
    EqContext, Eqe, EventType, FIRST_MSIX_INTERRUPT, QueueEvent, STATE_ARMED_MEM_FREE,
    STATE_ARMED_TAVOR,
};
use mthca_abi::card::tavor::{EqCommand, EqDoorbell};
use std::collections::VecDeque;
use zerocopy::transmute;

use super::Core;
use super::faults::CardFault;
use super::limits::MSIX_VECTORS;
use super::ring::{Ring, contents};
use crate::violation::Checked;

pub(super) struct EventQueue {
    context: EqContext,
    ring: Ring,
    consumer: u32,
    armed: bool,
    /// Tavor: the index and the CQ of each completion event that software has yet to disarm.
    fired_cqs: VecDeque<(u32, u32)>,
}

/// What the card is asking of the host.
#[derive(Default)]
pub(super) struct Interrupts {
    /// MSI-X vectors raised and not yet sent, as bits.
    pub vectors: u32,
    /// INTx stays up until software clears it.
    pub pin: bool,
    /// Tavor's event cause register: a bit for each EQ that has fired.
    pub causes: u32,
}

impl EventQueue {
    fn fire(&mut self, number: u32, interrupts: &mut Interrupts) {
        if !self.armed || self.ring.producer == self.consumer {
            return;
        }
        self.armed = false;
        interrupts.causes |= 1u32.checked_shl(number).unwrap_or(0);
        match self.context.interrupt.checked_sub(FIRST_MSIX_INTERRUPT) {
            Some(vector) => interrupts.vectors |= 1 << vector,
            None => interrupts.pin = true,
        }
    }
}

pub(super) fn queue_event(kind: EventType, number: u32, syndrome: u8) -> Eqe {
    let data = QueueEvent { number: Number::of(number), syndrome, ..QueueEvent::default() };
    Eqe { kind, data: transmute!(data), ..Eqe::default() }
}

impl Core {
    /// SW2HW_EQ.
    pub(super) fn add_eq(&mut self, number: u32, context: EqContext) -> Checked {
        self.memory.tables.eqs.require_usable(number)?;
        require!(self.eqs.get(number).is_none(), ResourceState, "EQ {number} is in use");
        let flags = context.flags;
        let spec = self.memory.spec;
        let (state, pd) = if spec.is_tavor() {
            self.memory.tables.uars.require_usable(context.size.uar())?;
            (STATE_ARMED_TAVOR, context.tavor_pd)
        } else {
            (STATE_ARMED_MEM_FREE, context.mem_free_pd)
        };
        let usual = flags.state() == state && flags.owner() == 1;
        require!(usual && flags.status() == 0, BadParameter, "{flags:?}");
        require!(flags.translate(), NotModelled, "a ring at a bus address");
        let exists = match context.interrupt.checked_sub(FIRST_MSIX_INTERRUPT) {
            Some(vector) => usize::from(vector) < MSIX_VECTORS,
            None => context.interrupt == spec.limits().intx_pin,
        };
        require!(exists, BadParameter, "interrupt {}", context.interrupt);

        let (start, key) = (context.start.get(), context.key.get());
        let ring = Ring::new(&self.memory, start, context.size, key, pd.value())?;
        self.memory.store(self.memory.tables.eqs.entry(number).start, &context)?;
        self.eqs.insert(
            number,
            EventQueue { context, ring, consumer: 0, armed: true, fired_cqs: VecDeque::new() },
        );
        Ok(())
    }

    /// HW2SW_EQ.
    pub(super) fn remove_eq(&mut self, number: u32) -> Checked<EqContext> {
        let used = self.event_routes.values().any(|&route| route == number)
            || self.cqs.iter().any(|cq| cq.reports_to(number));
        require!(!used, ResourceInUse, "events still go to EQ {number}");
        let Some(EventQueue { mut context, ring, consumer, .. }) = self.eqs.remove(number) else {
            return Err(breach!(ResourceState, "EQ {number} does not exist"));
        };
        self.memory.verify(self.memory.tables.eqs.entry(number).start, &context)?;
        context.consumer_index = consumer.into();
        context.producer_index = ring.producer.into();
        Ok(context)
    }

    pub(super) fn require_eq(&self, number: u32) -> Checked {
        require!(self.eqs.get(number).is_some(), ResourceState, "EQ {number} does not exist");
        Ok(())
    }

    /// MAP_EQ.
    pub(super) fn route_events(&mut self, number: u32, mask: u64, unmap: bool) -> Checked {
        self.require_eq(number)?;
        for kind in (0..64).filter(|bit| mask >> bit & 1 != 0) {
            if unmap {
                self.event_routes.remove(&kind);
            } else {
                self.event_routes.insert(kind, number);
            }
        }
        Ok(())
    }

    /// A mask may name queues that do not exist.
    pub(super) fn arm_eqs(&mut self, mask: u32) {
        for number in (0..u32::BITS).filter(|bit| mask >> bit & 1 != 0) {
            if let Some(eq) = self.eqs.get_mut(number) {
                eq.armed = true;
                eq.fire(number, &mut self.interrupts);
            }
        }
    }

    pub(super) fn ring_tavor_eq(&mut self, uar: u32, doorbell: EqDoorbell) -> Checked {
        let (number, parameter) = (doorbell.request.eq().into(), doorbell.parameter.get());
        let Some(eq) = self.eqs.get_mut(number).filter(|eq| eq.context.size.uar() == uar) else {
            return Err(breach!(DoorbellTarget, "UAR {uar} has no EQ {number}"));
        };
        match doorbell.request.command() {
            EqCommand::SetConsumer => {
                let Ring { producer, entries, .. } = eq.ring;
                let unread = producer.wrapping_sub(parameter) % entries;
                let valid = parameter < entries && unread <= producer.wrapping_sub(eq.consumer);
                require!(valid, ConsumerIndex, "{parameter} for EQ {number}, of {entries} entries");
                eq.consumer = producer.wrapping_sub(unread);
            }
            EqCommand::DisarmCq => {
                let table = self.memory.tables.cqs;
                let named = |&(_, cq): &(u32, u32)| table.index(cq) == table.index(parameter);
                eq.fired_cqs.iter().position(named).and_then(|at| eq.fired_cqs.remove(at));
                self.disarm_cq(parameter);
            }
            EqCommand::Arm => {
                eq.armed = true;
                eq.fire(number, &mut self.interrupts);
                let consumer = eq.consumer;
                let read =
                    |(index, _): &mut (u32, u32)| consumer.wrapping_sub(*index).cast_signed() > 0;
                if let Some((_, cq)) = eq.fired_cqs.pop_front_if(read) {
                    return Err(breach!(CqNotDisarmed, "CQ {cq:#x} will stay silent"));
                }
            }
            other => return Err(breach!(NotModelled, "EQ doorbell {other:?}")),
        }
        Ok(())
    }

    pub(super) fn set_eq_consumer(&mut self, number: u32, consumer: u32) -> Checked {
        let Some(eq) = self.eqs.get_mut(number) else {
            return Err(breach!(DoorbellTarget, "consumer index of EQ {number}"));
        };
        eq.ring.unread(consumer).map_err(|breach| breach.during(format_args!("EQ {number}")))?;
        eq.consumer = consumer;
        Ok(())
    }

    /// Posts an event where MAP_EQ said. One that is not mapped is lost.
    pub(super) fn post_event(&mut self, event: Eqe) {
        if let Some(&number) = self.event_routes.get(&event.kind.0) {
            self.post_event_to(number, event);
        }
    }

    pub(super) fn post_event_to(&mut self, number: u32, event: Eqe) {
        if let Err(breach) = self.push_event(number, event) {
            self.breaches.push(breach.during(format_args!("EQ {number}")));
        }
    }

    fn push_event(&mut self, number: u32, event: Eqe) -> Checked {
        let Some(eq) = self.eqs.get_mut(number) else { return Ok(()) };
        require!(!eq.ring.is_full(eq.consumer)?, EventQueueOverflow, "lost {:?}", event.kind);
        if event.kind == EventType::Completion && self.memory.spec.is_tavor() {
            let about: QueueEvent = transmute!(event.data);
            eq.fired_cqs.push_back((eq.ring.producer, about.number.value()));
        }
        let mut entry = transmute!(event);
        self.faults.garble(CardFault::GarbledEvent, contents(&mut entry), &mut self.rng);
        eq.ring.push(&self.memory, &entry)?;
        eq.fire(number, &mut self.interrupts);
        Ok(())
    }
}

//! Event queues, and the interrupts that they raise.

use mthca_abi::card::Number;
use mthca_abi::card::eq::{
    EqContext, Eqe, EventType, FIRST_MSIX_INTERRUPT, QueueEvent, STATE_ARMED_MEM_FREE,
};
use zerocopy::transmute;

use super::Core;
use super::limits::MSIX_VECTORS;
use super::ring::Ring;
use crate::violation::Checked;

pub(super) struct EventQueue {
    context: EqContext,
    ring: Ring,
    consumer: u32,
    armed: bool,
}

impl EventQueue {
    /// The bit of the MSI-X vector to raise now, or 0.
    fn fire(&mut self) -> u32 {
        if !self.armed || self.ring.producer == self.consumer {
            return 0;
        }
        self.armed = false;
        1 << (self.context.interrupt - FIRST_MSIX_INTERRUPT)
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
        let usual = flags.state() == STATE_ARMED_MEM_FREE && flags.owner() == 1;
        require!(usual && flags.status() == 0, BadParameter, "{flags:?}");
        require!(flags.translate(), NotModelled, "a ring at a bus address");
        let Some(vector) = context.interrupt.checked_sub(FIRST_MSIX_INTERRUPT) else {
            return Err(breach!(NotModelled, "INTx"));
        };
        require!(usize::from(vector) < MSIX_VECTORS, BadParameter, "MSI-X vector {vector}");

        let (start, key, pd) = (context.start.get(), context.key.get(), context.mem_free_pd);
        let ring = Ring::new(&self.memory, start, context.size, key, pd.value())?;
        self.memory.store(self.memory.tables.eqs.entry(number).start, &context)?;
        self.eqs.insert(number, EventQueue { context, ring, consumer: 0, armed: true });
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
                self.raised_vectors |= eq.fire();
            }
        }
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
        eq.ring.push(&self.memory, &transmute!(event))?;
        self.raised_vectors |= eq.fire();
        Ok(())
    }
}

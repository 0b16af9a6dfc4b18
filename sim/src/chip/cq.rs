//! Completion queues: filling, overrun and arming.

use mthca_abi::card::command::Status;
use mthca_abi::card::cq::{CqContext, Cqe, ResizeCq};
use mthca_abi::card::doorbell::{ArmCommand, ArmDoorbell, RecordKind};
use mthca_abi::card::eq::{CQ_OVERRUN, EventType};
use mthca_abi::card::tavor::{ARM_WITHOUT_INDEX, CqCommand, CqDoorbell};
use zerocopy::transmute;

use super::Core;
use super::eq::queue_event;
use super::faults::CardFault;
use super::firmware::Refusal;
use super::memory::Memory;
use super::records::RecordSlot;
use super::ring::{ENTRY_SIZE, Ring, contents};
use crate::violation::Checked;

const CQ_ACCESS_ERROR: u8 = 2;

pub(super) struct CompletionQueue {
    context: CqContext,
    ring: Ring,
    /// Mem-free: the arm record and the consumer's.
    records: Option<[RecordSlot; 2]>,
    /// Tavor: the consumer index, as doorbells have advanced it.
    consumed: u32,
    /// Tavor: it has raised an event, and ignores arming until it is disarmed.
    fired: bool,
    /// Completions since the last event.
    unannounced: u32,
    armed: Option<ArmCommand>,
    /// Completion events so far. They advance the arm sequence.
    events: u64,
    /// The producer index just after the last solicited or failed completion.
    last_solicited: Option<u32>,
    failed: bool,
    /// Send and receive queues that complete here.
    pub users: u32,
}

impl CompletionQueue {
    pub fn number(&self) -> u32 {
        self.context.number.value()
    }

    pub fn reports_to(&self, eq: u32) -> bool {
        self.context.completion_eq == eq || self.context.error_eq == eq
    }

    pub fn snapshot(&self) -> CqContext {
        let (producer_index, consumer_index) = (self.ring.producer.into(), self.consumed.into());
        CqContext { producer_index, consumer_index, ..self.context }
    }

    fn consumer(&self, memory: &Memory) -> Checked<u32> {
        match &self.records {
            Some([_, record]) => Ok(record.read(memory)?.counter.get()),
            None => Ok(self.consumed),
        }
    }

    /// Returns false if the queue is full.
    fn push(&mut self, memory: &Memory, entry: &[u8; ENTRY_SIZE]) -> Checked<bool> {
        if self.ring.is_full(self.consumer(memory)?)? {
            return Ok(false);
        }
        self.ring.push(memory, entry).map(|()| true)
    }

    /// Returns whether the event is due at once.
    fn arm(&mut self, memory: &Memory, doorbell: ArmDoorbell) -> Checked<bool> {
        let (command, sequence) = (doorbell.request.command(), doorbell.request.sequence());
        let known = matches!(command, ArmCommand::Any | ArmCommand::Solicited);
        require!(known, ArmSequence, "command {command:?}");
        if self.events > 0 && u64::from(sequence) == self.events % 4 {
            // Software has not seen the last event yet, and will arm again when it does.
            return Ok(false);
        }
        let expected = (self.events + 1) % 4;
        require!(u64::from(sequence) == expected, ArmSequence, "{sequence}, not {expected}");

        let consumer = doorbell.consumer_index.get();
        let Some([record, _]) = &self.records else { return Ok(false) };
        let record = record.read(memory)?;
        let written = record.owner.sequence() == sequence
            && record.owner.command().0 != 0
            && record.counter.get().wrapping_sub(consumer).cast_signed() >= 0;
        require!(written, RecordBehindDoorbell, "{record:?} against {doorbell:?}");

        // The doorbell may be laps old by now, so only its running ahead is wrong.
        let unread = self.ring.producer.wrapping_sub(consumer);
        require!(unread.cast_signed() >= 0, ConsumerIndex, "armed at {consumer}");
        Ok(self.request_event(command, unread))
    }

    /// Returns whether the event is due at once.
    fn obey_tavor(&mut self, doorbell: CqDoorbell) -> Checked<bool> {
        let parameter = doorbell.parameter.get();
        let command = match doorbell.request.command() {
            CqCommand::Consume => {
                let unread = self.ring.unread(self.consumed)?;
                require!(parameter < unread, ConsumerIndex, "{parameter} + 1 read of {unread}");
                self.consumed = self.consumed.wrapping_add(parameter + 1);
                return Ok(false);
            }
            CqCommand::ArmAny => ArmCommand::Any,
            CqCommand::ArmSolicited => ArmCommand::Solicited,
            other => return Err(breach!(NotModelled, "CQ doorbell {other:?}")),
        };
        let unread = match parameter {
            // The doorbell is a posted write. Without this, a completion that beat it would be lost.
            ARM_WITHOUT_INDEX => self.unannounced,
            consumer => self.ring.producer.wrapping_sub(consumer) % self.ring.entries,
        };
        Ok(!self.fired && self.request_event(command, unread))
    }

    /// Arms the queue. Returns whether one of the last `unread` completions satisfies that.
    fn request_event(&mut self, command: ArmCommand, unread: u32) -> bool {
        if self.armed != Some(ArmCommand::Any) {
            self.armed = Some(command);
        }
        let is_unread = |index: u32| self.ring.producer.wrapping_sub(index) < unread;
        match command {
            ArmCommand::Any => unread > 0,
            _ => self.last_solicited.is_some_and(is_unread),
        }
    }
}

impl Core {
    /// SW2HW_CQ.
    pub(super) fn add_cq(&mut self, number: u32, context: CqContext) -> Checked {
        let memory = &self.memory;
        let index = memory.tables.cqs.index(number);
        memory.tables.cqs.require_usable(index)?;
        require!(self.cqs.get(index).is_none(), ResourceState, "CQ {number:#x} is in use");
        let home = memory.tables.cqs.entry(index);
        memory.icm.require_mapped("the CQ's context", &home)?;
        let (flags, own_number) = (context.flags, context.number.value());
        let same = memory.tables.cqs.index(own_number) == index;
        require!(same, BadParameter, "the context of CQ {number:#x} says {own_number:#x}");
        require!(flags.state() == 0 && flags.status() == 0, BadParameter, "{flags:?}");
        let usual = flags.translate() && !flags.ignore_overrun();
        require!(usual, NotModelled, "a ring at a bus address, or one that may overrun");
        self.require_eq(context.completion_eq.get())?;
        self.require_eq(context.error_eq.get())?;

        let (start, key, pd) = (context.start.get(), context.key.get(), context.pd.value());
        let ring = Ring::new(memory, start, context.size, key, pd)?;
        let record = |at, kind| RecordSlot::new(memory, context.size.uar(), at, kind, own_number);
        memory.tables.uars.require_usable(context.size.uar())?;
        let records = if memory.spec.is_tavor() {
            None
        } else {
            Some([
                record(context.arm_record.get(), RecordKind::CqArm)?,
                record(context.consumer_record.get(), RecordKind::CqConsumer)?,
            ])
        };
        memory.store(home.start, &context)?;
        self.records.claim(&mut self.memory, records.as_slice().as_flattened())?;
        self.memory.icm.pin(&home);
        let cq = CompletionQueue {
            context,
            ring,
            records,
            consumed: 0,
            fired: false,
            unannounced: 0,
            armed: None,
            events: 0,
            last_solicited: None,
            failed: false,
            users: 0,
        };
        self.cqs.insert(index, cq);
        Ok(())
    }

    /// HW2SW_CQ.
    pub(super) fn remove_cq(&mut self, number: u32) -> Checked<CqContext> {
        let index = self.memory.tables.cqs.index(number);
        let used = self.cqs.get(index).is_some_and(|cq| cq.users > 0);
        require!(!used, ResourceInUse, "a QP still completes on CQ {number:#x}");
        let Some(cq) = self.cqs.remove(index) else {
            return Err(breach!(ResourceState, "CQ {number:#x} does not exist"));
        };
        let home = self.memory.tables.cqs.entry(index);
        self.records.release(&mut self.memory, cq.records.as_slice().as_flattened());
        self.memory.icm.unpin(&home);
        self.memory.verify(home.start, &cq.context)?;
        Ok(cq.snapshot())
    }

    pub(super) fn cq_mut(&mut self, number: u32) -> Option<&mut CompletionQueue> {
        self.cqs.get_mut(self.memory.tables.cqs.index(number))
    }

    /// Writes a completion. Returns false if the queue has failed and the completion is lost.
    pub(super) fn complete(&mut self, number: u32, cqe: Cqe, solicited: bool) -> bool {
        let index = self.memory.tables.cqs.index(number);
        let Some(cq) = self.cqs.get_mut(index).filter(|cq| !cq.failed) else { return false };
        let mut entry: [u8; ENTRY_SIZE] = transmute!(cqe);
        self.faults.garble(CardFault::GarbledCompletion, contents(&mut entry), &mut self.rng);
        let syndrome = match cq.push(&self.memory, &entry) {
            Ok(true) => {
                cq.unannounced = cq.unannounced.saturating_add(1);
                let solicited = solicited || cqe.failed();
                if solicited {
                    cq.last_solicited = Some(cq.ring.producer);
                }
                if cq.armed.is_some_and(|command| solicited || command == ArmCommand::Any) {
                    self.notify(index);
                }
                return true;
            }
            Ok(false) => CQ_OVERRUN,
            Err(breach) => {
                self.breaches.push(breach.during(format_args!("CQ {number:#x}")));
                CQ_ACCESS_ERROR
            }
        };
        cq.failed = true;
        let (eq, number) = (cq.context.error_eq.get(), cq.number());
        self.post_event_to(eq, queue_event(EventType::CqError, number, syndrome));
        false
    }

    /// RESIZE_CQ. Completions go to the new ring from now on, and software moves the unread ones.
    pub(super) fn resize_cq(&mut self, number: u32, request: &ResizeCq) -> Result<(), Refusal> {
        let (memory, index) = (&self.memory, self.memory.tables.cqs.index(number));
        let Some(cq) = self.cqs.get_mut(index) else {
            return Err(breach!(ResourceState, "CQ {number:#x} does not exist").into());
        };
        let (start, key, pd) = (request.start.get(), request.key.get(), cq.context.pd.value());
        let mut ring = Ring::new(memory, start, request.size, key, pd)?;
        let unread = cq.ring.unread(cq.consumer(memory)?)?;
        if unread >= ring.entries {
            return Err(Refusal::Status(Status::CqTooSmall));
        }
        ring.producer = cq.ring.producer;
        if memory.spec.is_tavor() {
            // Its indices have been wrapping at the old size.
            ring.producer %= cq.ring.entries;
            cq.consumed = ring.producer.wrapping_sub(unread);
            let laps = cq.ring.producer - ring.producer;
            cq.last_solicited = cq.last_solicited.map(|index| index.wrapping_sub(laps));
        }
        cq.ring = ring;
        (cq.context.start, cq.context.key) = (request.start, request.key);
        cq.context.size.set_log_entries(request.size.log_entries());
        Ok(memory.store(memory.tables.cqs.entry(index).start, &cq.context)?)
    }

    pub(super) fn ring_cq(&mut self, uar: u32, bytes: [u8; 8]) -> Checked {
        let doorbell: ArmDoorbell = transmute!(bytes);
        let number = doorbell.request.cq();
        let index = self.memory.tables.cqs.index(number);
        let Some(cq) = self.cqs.get_mut(index).filter(|cq| cq.context.size.uar() == uar) else {
            return Err(breach!(DoorbellTarget, "UAR {uar} has no CQ {number:#x}"));
        };
        let due = if self.memory.spec.is_tavor() {
            cq.obey_tavor(transmute!(bytes))
        } else {
            cq.arm(&self.memory, doorbell)
        };
        if due.map_err(|breach| breach.during(format_args!("CQ {number:#x}")))? {
            self.notify(index);
        }
        Ok(())
    }

    /// The queue may have been destroyed since its event.
    pub(super) fn disarm_cq(&mut self, number: u32) {
        if let Some(cq) = self.cq_mut(number) {
            (cq.fired, cq.armed) = (false, None);
        }
    }

    fn notify(&mut self, index: u32) {
        let Some(cq) = self.cqs.get_mut(index) else { return };
        cq.armed = None;
        cq.events += 1;
        cq.unannounced = 0;
        cq.fired = self.memory.spec.is_tavor();
        let (eq, number) = (cq.context.completion_eq.get(), cq.number());
        self.post_event_to(eq, queue_event(EventType::Completion, number, 0));
    }
}

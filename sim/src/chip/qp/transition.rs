//! The commands that create, change and reset a queue pair.

use std::collections::VecDeque;

use mthca_abi::card::command::{Opcode, Status};
use mthca_abi::card::doorbell::RecordKind;
use mthca_abi::card::qp::{Migration, Optional, QpContext, QpParameters, QpState, Service};

use super::QueuePair;
use super::context::{check_context, read_entries, take_fields, work_ring};
use super::receive_queue::ReceiveQueue;
use super::requester::Requester;
use super::responder::Responder;
use super::send_queue::SendQueue;
use crate::Model;
use crate::chip::firmware::Refusal;
use crate::chip::memory::Memory;
use crate::chip::records::RecordSlot;
use crate::chip::{Chip, Core};
use crate::violation::Checked;

/// A new queue pair's two queues, and their doorbell records.
fn queues(
    memory: &Memory,
    context: &QpContext,
) -> Checked<(SendQueue, ReceiveQueue, Vec<RecordSlot>)> {
    let shared = context.srq.attached().then(|| ReceiveQueue::Shared(context.srq.number()));
    if memory.spec.is_tavor() {
        let receives = shared.unwrap_or(ReceiveQueue::Rung(VecDeque::new()));
        return Ok((SendQueue::new(None), receives, Vec::new()));
    }

    let mut records = Vec::new();
    let mut record = |index, kind| {
        let slot =
            RecordSlot::new(memory, context.uar.value(), index, kind, context.number.value())?;
        slot.read(memory)?;
        records.push(slot.clone());
        Checked::Ok(slot)
    };
    let sizes = context.sizes;
    let sends = (
        work_ring(memory, context.send_base.get(), sizes.send_stride(), sizes.log_send_depth())?,
        record(context.send_record.get(), RecordKind::Send)?,
    );
    let (base, stride) = (context.receive_base.get(), sizes.receive_stride());
    let receives = match shared {
        Some(shared) => shared,
        None => ReceiveQueue::Ring {
            ring: work_ring(memory, base, stride, sizes.log_receive_depth())?,
            record: record(context.receive_record.get(), RecordKind::Receive)?,
            taken: 0,
        },
    };
    Ok((SendQueue::new(Some(sends)), receives, records))
}

impl Chip {
    /// The table index of a QP whose context is mapped, and intact if the QP is live.
    fn locate_qp(&self, number: u32) -> Checked<u32> {
        require!(number >> 24 == 0, NotModelled, "modifier {number:#x}");
        let memory = &self.core.memory;
        let index = memory.tables.qps.index(number);
        memory.tables.qps.require_usable(index)?;
        let home = memory.tables.qps.entry(index);
        memory.icm.require_mapped("the QP's context", &home)?;
        if let Some(qp) = self.qps.get(index) {
            memory.verify(home.start, &qp.context)?;
        }
        Ok(index)
    }

    /// RST2INIT_QP.
    pub(in crate::chip) fn create_qp(&mut self, number: u32, parameters: &QpParameters) -> Checked {
        let index = self.locate_qp(number)?;
        require!(self.qps.get(index).is_none(), QpTransition, "QP {number:#x} is not reset");
        let mut context = parameters.context;
        context.flags.set_state(QpState::Init);
        let wire_number = self.check_service(number, &context)?;
        check_context(&self.core, &context)?;
        self.check_attachments(&context)?;

        let memory = &self.core.memory;
        let pinned = vec![memory.tables.qps.entry(index), memory.tables.extended_qps.entry(index)];
        memory.icm.require_mapped("the QP's extended context", &pinned[1])?;
        let (sends, receives, records) = queues(memory, &context)?;

        let core = &mut self.core;
        core.records.claim(&mut core.memory, &records)?;
        pinned.iter().for_each(|range| core.memory.icm.pin(range));
        core.count_users(&context, 1);
        let mut qp = QueuePair {
            index,
            context,
            wire_number,
            pinned,
            records,
            sends,
            receives,
            current_receive: None,
            announce_drained: false,
            requester: Requester::default(),
            responder: Responder::default(),
            deadline: None,
            timer: None,
            in_line: false,
            doomed: false,
        };
        qp.set_state(core, QpState::Init);
        self.qps.insert(index, qp);
        Ok(())
    }

    fn check_attachments(&mut self, context: &QpContext) -> Checked {
        let (core, pd) = (&mut self.core, context.pd.value());
        core.memory.spec.require_usable_pd(pd)?;
        core.memory.tables.uars.require_usable(context.uar.value())?;
        for cq in [context.send_cq.value(), context.receive_cq.value()] {
            require!(core.cq_mut(cq).is_some(), ResourceState, "CQ {cq:#x} does not exist");
        }
        if context.srq.attached() {
            let one_domain = core.memory.spec.model == Model::Tavor;
            let srq = core.srq_mut(context.srq.number())?;
            require!(srq.pd() == pd || !one_domain, QpContext, "its SRQ is in another PD");
            require!(context.responder.invalid_credits(), QpContext, "an SRQ gives no credits");
        }
        Ok(())
    }

    /// Returns 0 for a QP0 and 1 for a QP1.
    fn check_service(&self, number: u32, context: &QpContext) -> Checked<Option<u32>> {
        let own_number = context.number.value();
        require!(own_number == number, QpContext, "QP {number:#x} calls itself {own_number:#x}");

        let special = self.special_qps.iter().position(|&first| first == Some(number & !1));
        match (context.flags.service(), special) {
            (Service::Rc | Service::Uc | Service::Ud, None) => Ok(None),
            (Service::Mlx, Some(kind))
                if u32::from(context.path.port.number()) == number % 2 + 1 =>
            {
                Ok(Some(kind as u32))
            }

            (service, _) => Err(breach!(
                QpContext,
                "QP {number:#x} is {service:?} on port {}, but the special QPs are at {:x?}",
                context.path.port.number(),
                self.special_qps
            )),
        }
    }

    pub(in crate::chip) fn modify_qp(
        &mut self,
        number: u32,
        opcode: Opcode,
        parameters: &QpParameters,
    ) -> Result<(), Refusal> {
        use QpState as State;
        let index = self.locate_qp(number)?;
        let Some(qp) = self.qps.get_mut(index) else {
            return Err(breach!(QpTransition, "QP {number:#x} is in the reset state").into());
        };
        let (from, to) = match opcode {
            Opcode::INIT2INIT_QP => (State::Init, State::Init),
            Opcode::INIT2RTR_QP => (State::Init, State::ReadyToReceive),
            Opcode::RTR2RTS_QP => (State::ReadyToReceive, State::ReadyToSend),
            Opcode::SQD2SQD_QP => (State::Drained, State::Drained),
            Opcode::SQD2RTS_QP => (State::Drained, State::ReadyToSend),
            Opcode::SQERR2RTS_QP => (State::SendQueueError, State::ReadyToSend),
            _ => (State::ReadyToSend, State::ReadyToSend),
        };
        if qp.state() != State::Draining || opcode != Opcode::SQD2RTS_QP {
            qp.require_state(from)?;
        }

        let (mut context, new) = (qp.context, &parameters.context);
        let mut fields = Optional::from_bits_truncate(parameters.optional.get());
        if to == State::ReadyToReceive {
            context.sizes.set_mtu(new.sizes.mtu());
            context.sizes.set_log_max_message(new.sizes.log_max_message());
            (context.remote_qp, context.receive) = (new.remote_qp, new.receive);
            context.read_entries = new.read_entries;
            fields |= Optional::PATH | Optional::RESPONDER_READ_DEPTH;
        } else if from == State::ReadyToReceive {
            (context.requester, context.send_psn) = (new.requester, new.send_psn);
            fields |= Optional::ACK_TIMEOUT | Optional::RNR_RETRIES;
        }
        take_fields(&mut context, new, fields);
        context.flags.set_state(to);
        let core = &mut self.core;
        check_context(core, &context)?;

        if to == State::ReadyToReceive {
            if qp.service() == Service::Rc {
                let entries = read_entries(&core.memory, &context)?;
                core.memory.icm.pin(&entries);
                qp.pinned.push(entries);
            }
            qp.responder.expected = context.receive.psn();
        } else if from == State::ReadyToReceive {
            qp.requester = Requester::starting_at(context.send_psn.value());
        }
        let was_armed = qp.context.flags.migration() == Migration::Armed;
        qp.context = context;
        qp.set_state(core, to);
        if was_armed && context.flags.migration() == Migration::Migrated {
            qp.migrate(core);
        }
        qp.reschedule(core);
        Ok(())
    }

    /// RTS2SQD_QP.
    pub(in crate::chip) fn drain_qp(&mut self, number: u32, event: bool) -> Result<(), Refusal> {
        let index = self.locate_qp(number)?;
        let Some(qp) = self.qps.get_mut(index) else {
            return Err(breach!(QpTransition, "QP {number:#x} is in the reset state").into());
        };
        qp.require_state(QpState::ReadyToSend)?;
        qp.announce_drained = event;
        qp.set_state(&mut self.core, QpState::Draining);
        qp.reschedule(&mut self.core);
        Ok(())
    }

    /// 2ERR_QP. Linux allows it in the reset state, where there is nothing to flush.
    pub(in crate::chip) fn fail_qp(&mut self, number: u32) -> Checked {
        let index = self.locate_qp(number)?;
        if let Some(qp) = self.qps.get_mut(index) {
            qp.responder.stop();
            qp.fail(&mut self.core);
            qp.reschedule(&mut self.core);
        }
        Ok(())
    }

    /// ERR2RST_QP. Outstanding work vanishes without completions.
    pub(in crate::chip) fn reset_qp(&mut self, number: u32, any_state: bool) -> Checked<QpContext> {
        let last = self.query_qp(number)?;
        let state = last.flags.state();
        require!(any_state || state == QpState::Error, QpTransition, "QP {number:#x} is {state:?}");
        let core = &mut self.core;
        if let Some(mut qp) = self.qps.remove(core.memory.tables.qps.index(number)) {
            qp.set_state(core, QpState::Reset);
            core.records.release(&mut core.memory, &qp.records);
            qp.pinned.iter().for_each(|range| core.memory.icm.unpin(range));
            core.count_users(&last, -1);
        }
        Ok(last)
    }

    pub(in crate::chip) fn query_qp(&self, number: u32) -> Checked<QpContext> {
        Ok(self.qps.get(self.locate_qp(number)?).map(QueuePair::snapshot).unwrap_or_default())
    }
}

impl QueuePair {
    fn require_state(&self, wanted: QpState) -> Result<(), Refusal> {
        match self.state() {
            state if state == wanted => Ok(()),
            // The card enters and leaves these by itself, so the driver need not know.
            QpState::Error | QpState::SendQueueError | QpState::Draining => {
                Err(Refusal::Status(Status::BadQpState))
            }
            state => Err(breach!(QpTransition, "QP {:#x} is {state:?}", self.number()).into()),
        }
    }
}

impl Core {
    /// Counts a queue pair in or out of the users of its CQs and its SRQ.
    fn count_users(&mut self, context: &QpContext, change: i32) {
        for number in [context.send_cq, context.receive_cq] {
            if let Some(cq) = self.cq_mut(number.value()) {
                cq.users = cq.users.saturating_add_signed(change);
            }
        }
        if context.srq.attached()
            && let Ok(srq) = self.srq_mut(context.srq.number())
        {
            srq.users = srq.users.saturating_add_signed(change);
        }
    }
}

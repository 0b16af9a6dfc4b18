//! The commands that create, change and reset a queue pair.
//!
//! Each transition takes only its own fields from the mailbox, and those that the optional mask
//! names. Linux leaves the rest zero.

use std::ops::Range;

use mthca_abi::card::command::{Opcode, Status};
use mthca_abi::card::doorbell::RecordKind;
use mthca_abi::card::qp::{Migration, Optional, Path, QpContext, QpParameters, QpState, Service};
use mthca_abi::card::wqe::MIN_STRIDE;

use super::QueuePair;
use super::receive_queue::ReceiveQueue;
use super::requester::Requester;
use super::responder::Responder;
use super::send_queue::{SendQueue, WorkRing};
use crate::chip::firmware::Refusal;
use crate::chip::limits::{GIDS, LOG_MAX_QUEUE_DEPTH, MTU_CAP, PKEYS};
use crate::chip::memory::Memory;
use crate::chip::records::RecordSlot;
use crate::chip::tables::require_usable_pd;
use crate::chip::{Chip, Core};
use crate::violation::Checked;

const LOG_DATAGRAM_SIZE: u8 = 11;

fn work_ring(name: &str, base: u32, stride_code: u8, log_depth: u8) -> Checked<WorkRing> {
    let ring = WorkRing::new(base, stride_code, log_depth);
    let WorkRing { stride, depth, .. } = ring;
    require!(
        stride >= MIN_STRIDE
            && (base as usize).is_multiple_of(stride)
            && log_depth <= LOG_MAX_QUEUE_DEPTH,
        QpContext,
        "a {name} ring of {depth} WQEs of {stride} bytes at {base:#x}"
    );
    Ok(ring)
}

/// The part of a path that says where packets go.
fn take_address(path: &mut Path, new: &Path) {
    let (port, rnr_retries, timeout) =
        (path.port, path.destination.rnr_retries(), path.timing.ack_timeout());
    *path = Path { port, ..*new };
    path.destination.set_rnr_retries(rnr_retries);
    path.timing.set_ack_timeout(timeout);
}

fn take_fields(context: &mut QpContext, new: &QpContext, fields: Optional) {
    let (requester, responder) = (&mut context.requester, &mut context.responder);
    let path = &mut context.path;
    for field in fields {
        match field {
            Optional::ALTERNATE_PATH => context.alternate_path = new.alternate_path,
            Optional::REMOTE_READS => responder.set_reads(new.responder.reads()),
            Optional::REMOTE_ATOMICS => responder.set_atomics(new.responder.atomics()),
            Optional::REMOTE_WRITES => responder.set_writes(new.responder.writes()),
            Optional::PKEY_INDEX => path.port.set_pkey_index(new.path.port.pkey_index()),
            Optional::QKEY => context.qkey = new.qkey,
            Optional::RNR_TIMER => context.receive.set_rnr_timer(new.receive.rnr_timer()),
            Optional::PATH => take_address(path, &new.path),
            Optional::REQUESTER_READ_DEPTH => {
                requester.set_log_read_depth(new.requester.log_read_depth());
            }
            Optional::RESPONDER_READ_DEPTH => {
                responder.set_log_read_depth(new.responder.log_read_depth());
            }
            Optional::MIGRATION => context.flags.set_migration(new.flags.migration()),
            Optional::PORT => path.port.set_number(new.path.port.number()),
            Optional::RETRIES => requester.set_retries(new.requester.retries()),
            Optional::ACK_TIMEOUT => path.timing.set_ack_timeout(new.path.timing.ack_timeout()),
            Optional::RNR_RETRIES => {
                path.destination.set_rnr_retries(new.path.destination.rnr_retries());
            }
            Optional::SCHEDULE_QUEUE => {
                context.sizes.set_schedule_queue(new.sizes.schedule_queue())
            }
            _ => {}
        }
    }
}

/// Checks the fields that the context's state has brought into use.
fn check_context(core: &Core, context: &QpContext) -> Checked {
    let (path, sizes, state) = (&context.path, context.sizes, context.flags.state());
    let port_exists = (1..=core.ports.len()).contains(&path.port.number().into());
    let pkey_exists = usize::from(path.port.pkey_index()) < PKEYS;
    require!(port_exists && pkey_exists, QpContext, "{:?}", path.port);
    let migrated = context.flags.migration() == Migration::Migrated;
    require!(migrated || context.alternate_path != Path::default(), QpContext, "not migrated");
    require!(context.responder.signal_all(), QpContext, "receives must all be signalled");
    if state == QpState::Init {
        return Ok(());
    }
    if context.flags.service() == Service::Mlx {
        let usual = (sizes.mtu(), sizes.log_max_message()) == (MTU_CAP, LOG_DATAGRAM_SIZE);
        require!(usual, QpContext, "datagrams need MTU 2048 and size 2^11: {sizes:?}");
        return Ok(());
    }
    require!((1..=MTU_CAP).contains(&sizes.mtu()), QpContext, "MTU code {}", sizes.mtu());
    let gid_exists = usize::from(path.timing.gid_index()) < GIDS;
    require!(gid_exists && path.timing.static_rate() <= 3, QpContext, "{:?}", path.timing);
    let enabled = state != QpState::ReadyToSend || context.requester.writes();
    require!(enabled, QpContext, "the requester's write enable is clear");
    Ok(())
}

fn read_entries(memory: &Memory, context: &QpContext) -> Checked<Range<u64>> {
    let count = 1 << context.responder.log_read_depth();
    let entries = memory.tables.reads.require_range(context.read_entries.get().into(), count)?;
    memory.icm.require_mapped("the QP's read entries", &entries)?;
    Ok(entries)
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
        require_usable_pd(context.pd.value())?;
        let cqs = [context.send_cq.value(), context.receive_cq.value()];
        for cq in cqs {
            require!(self.core.cq_mut(cq).is_some(), ResourceState, "CQ {cq:#x} does not exist");
        }

        let (memory, sizes) = (&self.core.memory, context.sizes);
        let pinned = vec![memory.tables.qps.entry(index), memory.tables.extended_qps.entry(index)];
        memory.icm.require_mapped("the QP's extended context", &pinned[1])?;
        let record = |at, kind| RecordSlot::new(memory, context.uar.value(), at, kind, number);
        let sends = SendQueue::new(
            work_ring(
                "send",
                context.send_base.get(),
                sizes.send_stride(),
                sizes.log_send_depth(),
            )?,
            record(context.send_record.get(), RecordKind::Send)?,
        );
        let (base, stride) = (context.receive_base.get(), sizes.receive_stride());
        let receives = ReceiveQueue {
            ring: work_ring("receive", base, stride, sizes.log_receive_depth())?,
            record: record(context.receive_record.get(), RecordKind::Receive)?,
            taken: 0,
        };
        sends.record.read(memory)?;
        receives.record.read(memory)?;

        let core = &mut self.core;
        core.records.claim(&mut core.memory, &sends.record, &receives.record)?;
        pinned.iter().for_each(|range| core.memory.icm.pin(range));
        core.count_cq_users(cqs, 1);
        let mut qp = QueuePair {
            index,
            context,
            wire_number,
            pinned,
            sends,
            receives,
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

    /// Returns 0 for a QP0 and 1 for a QP1.
    fn check_service(&self, number: u32, context: &QpContext) -> Checked<Option<u32>> {
        let own_number = context.number.value();
        require!(own_number == number, QpContext, "QP {number:#x} calls itself {own_number:#x}");
        require!(!context.srq.attached(), NotModelled, "shared receive queues");
        let special = self.special_qps.iter().position(|&first| first == Some(number & !1));
        match (context.flags.service(), special) {
            (Service::Rc, None) => Ok(None),
            (Service::Mlx, Some(kind))
                if u32::from(context.path.port.number()) == number % 2 + 1 =>
            {
                Ok(Some(kind as u32))
            }
            (service @ (Service::Uc | Service::Ud), None) => {
                Err(breach!(NotModelled, "{service:?}"))
            }
            (service, _) => Err(breach!(
                QpContext,
                "QP {number:#x} is {service:?} on port {}, but the special QPs are at {:#x?}",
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
            Opcode::SQERR2RTS_QP => (State::SendQueueError, State::ReadyToSend),
            _ => (State::ReadyToSend, State::ReadyToSend),
        };
        match qp.state() {
            state if state == from => {}
            // The card enters these by itself, so the driver need not know.
            State::Error | State::SendQueueError => {
                return Err(Refusal::Status(Status::BadQpState));
            }
            state => return Err(breach!(QpTransition, "QP {number:#x} is {state:?}").into()),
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
            if !qp.is_special() {
                let entries = read_entries(&core.memory, &context)?;
                core.memory.icm.pin(&entries);
                qp.pinned.push(entries);
            }
            qp.responder.expected = context.receive.psn();
        } else if from == State::ReadyToReceive {
            qp.requester = Requester::starting_at(context.send_psn.value());
        }
        qp.context = context;
        qp.set_state(core, to);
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
            core.records.release(&mut core.memory, &qp.sends.record, &qp.receives.record);
            qp.pinned.iter().for_each(|range| core.memory.icm.unpin(range));
            core.count_cq_users([last.send_cq.value(), last.receive_cq.value()], -1);
        }
        Ok(last)
    }

    pub(in crate::chip) fn query_qp(&self, number: u32) -> Checked<QpContext> {
        Ok(self.qps.get(self.locate_qp(number)?).map(QueuePair::snapshot).unwrap_or_default())
    }
}

impl Core {
    fn count_cq_users(&mut self, cqs: [u32; 2], change: i32) {
        for number in cqs {
            if let Some(cq) = self.cq_mut(number) {
                cq.users = cq.users.saturating_add_signed(change);
            }
        }
    }
}

//! Queue pairs: their turns, their completions and the error state.

mod management;
mod receive_queue;
mod requester;
mod responder;
mod scatter;
mod send_queue;
mod transition;

use std::cmp::Reverse;
use std::ops::Range;
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::cq::{
    Cqe, ErrorDetail, IS_SEND, OPCODE_RECEIVE_ERROR, OPCODE_SEND_ERROR, Syndrome,
};
use mthca_abi::card::doorbell::SendDoorbell;
use mthca_abi::card::eq::EventType;
use mthca_abi::card::qp::{QpContext, QpState};
use mthca_abi::wire::header::{
    BthOpcode, GRH_NEXT_IS_BTH, GRH_VERSION, Grh, GrhClass, Operation, Transport,
};
use zerocopy::transmute;

use self::receive_queue::ReceiveQueue;
use self::requester::Requester;
use self::responder::Responder;
use self::send_queue::{SendQueue, SendWork};
use super::Core;
use super::eq::queue_event;
use super::memory::Fault;
use crate::packet::{Headers, Outbox, Packet, mtu_bytes};
use crate::violation::{Breach, Checked};

/// The most packets that a queue pair sends in one turn.
const BURST: usize = 16;
/// Posting a receive rings no doorbell, so a failed queue pair looks this often for ones to flush.
const FLUSH_INTERVAL: Duration = Duration::from_millis(5);

pub(super) struct QueuePair {
    index: u32,
    /// As it lies in ICM. What changes with every packet is in the other fields.
    context: QpContext,
    /// Of QP0 and QP1: 0 or 1, which is their number in packets.
    wire_number: Option<u32>,
    /// The context, the extended context and the read entries.
    pinned: Vec<Range<u64>>,
    sends: SendQueue,
    receives: ReceiveQueue,
    requester: Requester,
    responder: Responder,
    /// When to retransmit, to end a wait for the receiver, or to flush.
    deadline: Option<Duration>,
    /// The time of its entry among the schedule's timers, which may be before `deadline`.
    timer: Option<Duration>,
    in_line: bool,
    /// A completion was lost or a ring is unreadable, and the error state is to follow.
    doomed: bool,
}

impl QueuePair {
    pub fn number(&self) -> u32 {
        self.context.number.value()
    }

    pub fn uar(&self) -> u32 {
        self.context.uar.value()
    }

    pub fn is_special(&self) -> bool {
        self.wire_number.is_some()
    }

    /// The index of its port.
    pub fn port(&self) -> usize {
        usize::from(self.context.path.port.number()) - 1
    }

    fn state(&self) -> QpState {
        self.context.flags.state()
    }

    fn pd(&self) -> u32 {
        self.context.pd.value()
    }

    fn mtu(&self) -> u64 {
        mtu_bytes(self.context.sizes.mtu()) as u64
    }

    fn max_message(&self) -> u64 {
        1 << self.context.sizes.log_max_message()
    }

    /// The context as QUERY_QP gives it.
    pub fn snapshot(&self) -> QpContext {
        let mut context = self.context;
        context.send_psn = Number::of(self.requester.next as u32);
        context.last_acked_psn = Number::of((self.requester.unacked as u32).wrapping_sub(1));
        context.receive.set_psn(self.responder.expected);
        context.message_sequence = Number::of(self.responder.messages);
        context.send_counter = (self.sends.retired() as u16).into();
        context.receive_counter = self.receives.taken.into();
        context
    }

    fn set_state(&mut self, core: &mut Core, state: QpState) {
        self.context.flags.set_state(state);
        core.note(core.memory.store(core.memory.tables.qps.entry(self.index).start, &self.context));
    }

    fn report(&self, core: &mut Core, breach: Breach) {
        core.breaches.push(breach.during(format_args!("QP {:#x}", self.number())));
    }

    /// Reports a failed memory access if the driver, not the application, is to blame.
    fn report_fault(&self, core: &mut Core, fault: Fault) {
        match fault {
            Fault::Denied(reason) => tracing::debug!(qp = self.number(), reason, "access denied"),
            Fault::Broken(breach) => self.report(core, breach),
        }
    }

    fn post_event(&self, core: &mut Core, kind: EventType) {
        core.post_event(queue_event(kind, self.number(), 0));
    }

    pub fn ring(&mut self, core: &mut Core, doorbell: SendDoorbell) -> Checked {
        let state = self.state();
        let early = matches!(state, QpState::Init | QpState::ReadyToReceive);
        require!(!early, SendBeforeReady, "it is in the {state:?} state");
        self.fetch_announced(core, doorbell)?;
        if state != QpState::ReadyToSend {
            self.flush_sends(core);
        }
        Ok(())
    }

    pub fn receive(&mut self, core: &mut Core, packet: &Packet) -> Result<(), &'static str> {
        if matches!(self.state(), QpState::Init | QpState::Error) {
            return Err("the QP is not ready to receive");
        }
        if self.is_special() {
            return self.receive_management(core, packet);
        }
        let (headers, path) = (&packet.headers, &self.context.path);
        if headers.bth.operation.opcode().transport() != Transport::Rc {
            return Err("it is for another transport");
        }
        if headers.lrh.source.lid() != path.destination.lid() {
            return Err("it is not from the QP's peer");
        }
        let own_pkey = [path.port.pkey_index()].into_iter();
        core.ports[self.port()].admit(headers.bth.operation.pkey(), own_pkey).ok_or("bad P_Key")?;
        if headers.operation().is_response() {
            self.receive_response(core, packet);
        } else {
            self.receive_request(core, packet);
        }
        Ok(())
    }

    pub fn take_turn(&mut self, core: &mut Core, out: &mut Outbox) {
        self.in_line = false;
        let more = (0..BURST).all(|_| {
            let responded = self.respond(core, out);
            let requested = match self.state() {
                QpState::ReadyToSend if self.is_special() => self.send_management(core, out),
                QpState::ReadyToSend => self.request(core, out),
                _ => false,
            };
            responded || requested
        });
        if more { self.reschedule(core) } else { self.settle(core) }
    }

    /// A timer that was set for `due` has run out.
    pub fn wake(&mut self, core: &mut Core, due: Duration) {
        if self.timer != Some(due) {
            return;
        }
        self.timer = None;
        if self.deadline.take_if(|deadline| *deadline <= core.now).is_some() {
            match self.state() {
                QpState::Error => self.flush_receives(core),
                _ => self.time_out(core),
            }
        }
        self.reschedule(core);
    }

    /// Ends anything that was done to the queue pair, and gets it a turn if it may need one.
    pub fn reschedule(&mut self, core: &mut Core) {
        self.settle(core);
        let unsent = self.requester.cursor < self.sends.works.len();
        if !self.in_line && (unsent || self.responder.has_responses()) {
            self.in_line = true;
            core.schedule.ready.push_back(self.index);
        }
    }

    fn settle(&mut self, core: &mut Core) {
        if self.doomed && self.state() != QpState::Error {
            self.post_event(core, EventType::QpFatal);
            self.fail(core);
        }
        if let Some(deadline) = self.deadline
            && self.timer.is_none_or(|timer| deadline < timer)
        {
            self.timer = Some(deadline);
            core.schedule.timers.push(Reverse((deadline, self.index)));
        }
    }

    /// Enters the error state, and flushes both queues.
    fn fail(&mut self, core: &mut Core) {
        self.set_state(core, QpState::Error);
        self.flush_sends(core);
        self.abandon_message(core);
        self.flush_receives(core);
    }

    fn flush_sends(&mut self, core: &mut Core) {
        self.requester.cursor = 0;
        while let Some(work) = self.sends.works.pop_front() {
            self.complete_in_error(core, OPCODE_SEND_ERROR, work.address, Syndrome::Flushed);
        }
    }

    fn flush_receives(&mut self, core: &mut Core) {
        while let Some(work) = self.take_receive(core) {
            self.complete_in_error(core, OPCODE_RECEIVE_ERROR, work.address, Syndrome::Flushed);
        }
        self.deadline = (!self.doomed).then_some(core.now + FLUSH_INTERVAL);
    }

    /// Fails the oldest send, and with it the queue pair or, for datagrams, its send queue.
    fn fail_send(&mut self, core: &mut Core, syndrome: Syndrome) {
        if let Some(work) = self.sends.works.pop_front() {
            self.complete_in_error(core, OPCODE_SEND_ERROR, work.address, syndrome);
        }
        if self.is_special() {
            self.set_state(core, QpState::SendQueueError);
            self.flush_sends(core);
        } else {
            self.fail(core);
        }
    }

    fn complete(&mut self, core: &mut Core, cqe: Cqe, solicited: bool) {
        let cq = if cqe.is_send() { self.context.send_cq } else { self.context.receive_cq };
        let cqe = Cqe { qp: self.context.number, ..cqe };
        self.doomed |= !core.complete(cq.value(), cqe, solicited);
    }

    fn complete_send(&mut self, core: &mut Core, work: &SendWork) {
        if work.signaled || self.context.requester.signal_all() {
            let cqe = Cqe {
                byte_count: (work.data.len() as u32).into(),
                wqe: work.address.into(),
                opcode: work.opcode.0,
                flags: IS_SEND,
                ..Cqe::default()
            };
            self.complete(core, cqe, false);
        }
    }

    /// The fields that mean nothing in a failed completion get junk.
    fn complete_in_error(&mut self, core: &mut Core, opcode: u8, wqe: u32, syndrome: Syndrome) {
        let doorbell_count = core.rng.u16(..).into();
        let cqe = Cqe {
            immediate: transmute!(ErrorDetail { syndrome, vendor_code: 0, doorbell_count }),
            byte_count: core.rng.u32(..).into(),
            wqe: wqe.into(),
            opcode,
            flags: core.rng.u8(..),
            ..Cqe::default()
        };
        self.complete(core, cqe, false);
    }

    /// The headers that every packet to the connected peer starts with.
    fn headers(&self, core: &Core, operation: Operation, psn: u32) -> Headers {
        let (path, port) = (&self.context.path, &core.ports[self.port()]);
        let mut headers = Headers::default();
        headers.lrh.route.set_destination_lid(path.destination.lid());
        headers.lrh.route.set_service_level(path.class.service_level());
        headers.lrh.route.set_lane(port.lane(path.class.service_level()));
        headers.lrh.source.set_lid(port.source_lid(path.destination.source_path_bits()));
        headers.grh = path.destination.has_grh().then(|| Grh {
            class: GrhClass::new()
                .with_version(GRH_VERSION)
                .with_traffic_class(path.class.traffic_class())
                .with_flow_label(path.class.flow_label()),
            next_header: GRH_NEXT_IS_BTH,
            hop_limit: path.timing.hop_limit(),
            source_gid: port.gid(path.timing.gid_index().into()),
            destination_gid: path.remote_gid,
            ..Grh::default()
        });
        headers.bth.operation.set_opcode(BthOpcode::of(Transport::Rc, operation));
        headers.bth.operation.set_migrated(true);
        headers.bth.operation.set_pkey(port.pkey(path.port.pkey_index()));
        headers.bth.destination_qp = Number::of(self.context.remote_qp.value());
        headers.bth.sequence.set_psn(psn & Number::MASK);
        headers
    }

    /// Sends a packet whose payload is the core's.
    fn transmit(&self, core: &Core, out: &mut Outbox, headers: Headers) {
        if let Some(route) = core.ports[self.port()].route(&headers) {
            out.push(route, &Packet { headers, payload: &core.payload });
        }
    }
}

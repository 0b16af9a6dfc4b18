//! Queue pairs: their turns, their completions and the error state.

mod atomic;
mod context;
mod datagram;
mod failure;
mod migration;
mod receive_queue;
mod requester;
mod responder;
mod response;
mod send_queue;
mod send_wqe;
mod transition;

use std::cmp::Reverse;
use std::ops::Range;
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::cq::{Cqe, IS_SEND, Syndrome};
use mthca_abi::card::eq::EventType;
use mthca_abi::card::qp::{Migration, Path, QpContext, QpState, Service};
use mthca_abi::wire::header::{
    BthOpcode, GRH_NEXT_IS_BTH, GRH_VERSION, Grh, GrhClass, Operation, Transport,
};
use zerocopy::transmute;

use self::receive_queue::ReceiveQueue;
use self::requester::Requester;
use self::responder::Responder;
use self::send_queue::SendQueue;
use self::send_wqe::SendWork;
use super::Core;
use super::eq::queue_event;
use super::memory::Fault;
use super::records::RecordSlot;
use super::wqe::{ReceiveWork, WqeSource};
use crate::packet::{Headers, Outbox, Packet, mtu_bytes};
use crate::violation::{Breach, Checked};

/// The most packets that a queue pair sends in one turn.
const BURST: usize = 16;

pub(super) struct QueuePair {
    index: u32,
    /// As it lies in ICM. What changes with every packet is in the other fields.
    context: QpContext,
    /// Of QP0 and QP1: 0 or 1, which is their number in packets.
    wire_number: Option<u32>,
    /// The context, the extended context and the read entries.
    pinned: Vec<Range<u64>>,
    records: Vec<RecordSlot>,
    sends: SendQueue,
    receives: ReceiveQueue,
    /// Taken from the queue, and not yet complete.
    current_receive: Option<ReceiveWork>,
    /// RTS2SQD asked for an event.
    announce_drained: bool,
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
    fn port(&self) -> usize {
        usize::from(self.context.path.port.number()) - 1
    }

    fn state(&self) -> QpState {
        self.context.flags.state()
    }

    fn service(&self) -> Service {
        self.context.flags.service()
    }

    fn is_datagram(&self) -> bool {
        matches!(self.service(), Service::Ud | Service::Mlx)
    }

    fn transport(&self) -> Transport {
        match self.service() {
            Service::Rc => Transport::Rc,
            Service::Uc => Transport::Uc,
            _ => Transport::Ud,
        }
    }

    /// Whether requests may be under way.
    fn is_sending(&self) -> bool {
        matches!(self.state(), QpState::ReadyToSend | QpState::Draining)
    }

    fn wqes(&self) -> WqeSource {
        WqeSource {
            high: self.context.wqe_base_high.get(),
            key: self.context.wqe_key.get(),
            pd: self.pd(),
        }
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
        if let ReceiveQueue::Ring { taken, .. } = self.receives {
            context.receive_counter = taken.into();
        }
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

    pub fn ring_send(&mut self, core: &mut Core, doorbell: [u8; 8]) -> Checked {
        let state = self.state();
        let early = matches!(state, QpState::Init | QpState::ReadyToReceive);
        require!(!early, SendBeforeReady, "it is in the {state:?} state");
        if core.memory.spec.is_tavor() {
            self.fetch_chain(core, transmute!(doorbell))?;
        } else {
            self.fetch_announced(core, transmute!(doorbell))?;
        }
        if matches!(state, QpState::Error | QpState::SendQueueError) {
            self.flush_sends(core, Syndrome::Flushed);
        }
        Ok(())
    }

    /// Takes a packet that arrived at the port of that index.
    pub fn receive(
        &mut self,
        core: &mut Core,
        port: usize,
        packet: &Packet,
    ) -> Result<(), &'static str> {
        let headers = &packet.headers;
        if matches!(self.state(), QpState::Init | QpState::Error) {
            return Err("the QP is not ready to receive");
        }
        if headers.bth.operation.opcode().transport() != self.transport() {
            return Err("it is for another transport");
        }
        if self.is_datagram() {
            return self.receive_datagram(core, port, packet);
        }
        self.follow_migration(core, port, headers)?;
        let path = &self.context.path;
        if !came_by(path, port, headers) {
            return Err("it did not come by the QP's path");
        }
        let own_pkey = [path.port.pkey_index()].into_iter();
        core.ports[port].admit(headers, own_pkey).ok_or("bad P_Key")?;
        match self.service() {
            Service::Uc => return self.receive_unreliable(core, packet),
            _ if headers.operation().is_response() => self.receive_response(core, packet),
            _ => self.receive_request(core, packet),
        }
        Ok(())
    }

    pub fn take_turn(&mut self, core: &mut Core, out: &mut Outbox) {
        self.in_line = false;
        let more = (0..BURST).all(|_| {
            let responded = self.respond(core, out);
            let requested = match self.state() {
                QpState::ReadyToSend if self.is_datagram() => self.send_datagram(core, out),
                _ => self.is_sending() && self.request(core, out),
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
                QpState::Error => self.flush_receives(core, Syndrome::Flushed),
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
        if self.state() == QpState::Draining && self.requester.is_drained(self.sends.works.front())
        {
            self.set_state(core, QpState::Drained);
            if self.announce_drained {
                self.post_event(core, EventType::SendQueueDrained);
            }
        }
        if let Some(deadline) = self.deadline
            && self.timer.is_none_or(|timer| deadline < timer)
        {
            self.timer = Some(deadline);
            core.schedule.timers.push(Reverse((deadline, self.index)));
        }
    }

    fn complete(&mut self, core: &mut Core, cqe: Cqe, solicited: bool) {
        let cq = if cqe.is_send() { self.context.send_cq } else { self.context.receive_cq };
        let cqe = Cqe { qp: self.context.number, ..cqe };
        self.doomed |= !core.complete(cq.value(), cqe, solicited);
    }

    fn complete_send(&mut self, core: &mut Core, work: &SendWork) {
        if work.control.flags.signaled() || self.context.requester.signal_all() {
            let cqe = Cqe {
                byte_count: (work.data.len() as u32).into(),
                wqe: work.wqe.into(),
                opcode: work.opcode.0,
                flags: IS_SEND,
                ..Cqe::default()
            };
            self.complete(core, cqe, false);
        }
    }

    /// The headers of a packet to the connected peer.
    fn headers(&self, core: &Core, operation: Operation, psn: u32) -> Headers {
        self.headers_for(core, &self.context.path, self.context.remote_qp, operation, psn)
    }

    fn headers_for(
        &self,
        core: &Core,
        path: &Path,
        remote_qp: Number,
        operation: Operation,
        psn: u32,
    ) -> Headers {
        let port = &core.ports[self.port()];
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
        headers.bth.operation.set_opcode(BthOpcode::of(self.transport(), operation));
        headers.bth.operation.set_migrated(self.context.flags.migration() == Migration::Migrated);
        headers.bth.operation.set_pkey(port.pkey(path.port.pkey_index()));
        headers.bth.destination_qp = Number::of(remote_qp.value());
        headers.bth.sequence.set_psn(psn & Number::MASK);
        headers
    }

    /// Sends a packet whose payload is the core's.
    #[inline(always)]
    fn transmit(&self, core: &Core, out: &mut Outbox, headers: Headers) {
        let packet = Packet { headers, payload: &core.payload };
        for route in core.ports[self.port()].routes(&packet.headers) {
            out.push(route, &packet);
        }
    }
}

fn came_by(path: &Path, port: usize, headers: &Headers) -> bool {
    usize::from(path.port.number()) == port + 1
        && path.destination.lid() == headers.lrh.source.lid()
}

//! A connection's responder: executing requests in order, and answering them.

use std::collections::VecDeque;

use mthca_abi::card::Number;
use mthca_abi::card::cq::Syndrome;
use mthca_abi::card::eq::EventType;
use mthca_abi::card::qp::QpState;
use mthca_abi::wire::header::{
    AckKind, Aeth, AtomicAckEth, NO_CREDIT_COUNT, NakCode, Operation, Reth,
};

use super::QueuePair;

use crate::chip::Core;
use crate::chip::memory::Access;
use crate::packet::{Outbox, Packet};

/// Half of the sequence numbers lie ahead of the expected one, and half are duplicates.
const HALF_OF_PSNS: u32 = 1 << 23;

/// A message of which some packets have come.
enum Message {
    Send { received: u64 },
    Write { target: Reth, received: u64 },
}

/// Responses leave in order. A read's data is fetched as it leaves, so later writes can pass it.
enum Response {
    Acknowledge { psn: u32, aeth: Aeth },
    Atomic { psn: u32, aeth: Aeth, original: u64 },
    Read { psn: u32, aeth: Aeth, source: Reth, sent: u64 },
}

/// Why a request was not executed.
pub(super) enum Rejection {
    NotReady,
    /// With no receive to blame, the error is reported by an event.
    Fatal(NakCode),
    FailedReceive(NakCode, Syndrome),
}

pub(super) const INVALID: Rejection = Rejection::Fatal(NakCode::InvalidRequest);

#[derive(Default)]
pub(super) struct Responder {
    pub expected: u32,
    pub messages: u32,
    message: Option<Message>,
    responses: VecDeque<Response>,
    /// The PSN and the result of the latest atomics, which must not be executed twice.
    pub atomics: VecDeque<(u32, u64)>,
    /// A NAK is out, so packets beyond the expected one are dropped in silence.
    awaiting_retry: bool,
    established: bool,
}

impl Responder {
    pub fn has_responses(&self) -> bool {
        !self.responses.is_empty()
    }

    pub fn stop(&mut self) {
        self.responses.clear();
    }

    pub fn answer_atomic(&mut self, psn: u32, original: u64) {
        let aeth = self.aeth(AckKind::Ack, NO_CREDIT_COUNT);
        self.responses.push_back(Response::Atomic { psn, aeth, original });
    }

    fn aeth(&self, kind: AckKind, value: u8) -> Aeth {
        Aeth::new().with_kind(kind).with_value(value).with_msn(self.messages & Number::MASK)
    }

    fn answer(&mut self, psn: u32, kind: AckKind, value: u8) {
        self.awaiting_retry |= kind != AckKind::Ack;
        // One acknowledgement stands for those before it that have not left yet.
        self.responses.pop_back_if(|last| {
            let plain =
                matches!(last, Response::Acknowledge { aeth, .. } if aeth.kind() == AckKind::Ack);
            kind == AckKind::Ack && plain && last.precedes(psn)
        });
        self.responses.push_back(Response::Acknowledge { psn, aeth: self.aeth(kind, value) });
    }
}

fn starts_message(operation: Operation) -> bool {
    use Operation as Op;
    !matches!(
        operation,
        Op::SendMiddle
            | Op::SendLast
            | Op::SendLastWithImmediate
            | Op::WriteMiddle
            | Op::WriteLast
            | Op::WriteLastWithImmediate
    )
}

impl QueuePair {
    pub(super) fn receive_request(&mut self, core: &mut Core, packet: &Packet) {
        let headers = &packet.headers;
        let (psn, expected) = (headers.bth.sequence.psn(), self.responder.expected);
        let read = headers.reth.filter(|_| headers.operation() == Operation::ReadRequest);
        let fetches = read.is_some() || headers.atomic.is_some();
        let result = match psn.wrapping_sub(expected) & Number::MASK {
            0 => self.execute(core, packet, read),
            1..HALF_OF_PSNS => {
                if !self.responder.awaiting_retry {
                    self.responder.answer(expected, AckKind::Nak, NakCode::Sequence.0);
                }
                return;
            }
            _ if fetches => {
                // The requester has gone back, and will ask again for whatever follows.
                self.responder.responses.retain(|response| response.precedes(psn));
                match read {
                    Some(source) => self.accept_read(core, psn, source),
                    None => self.repeat_atomic(psn),
                }
            }
            _ => Ok(()),
        };
        match result {
            Ok(()) if headers.bth.sequence.ack_request() && !fetches => {
                self.responder.answer(psn, AckKind::Ack, NO_CREDIT_COUNT);
            }
            Ok(()) => {}
            Err(rejection) => self.reject(core, psn, rejection),
        }
    }

    /// Nothing is answered. A message with a gap or a fault is lost, and its receive is used again.
    pub(super) fn receive_unreliable(
        &mut self,
        core: &mut Core,
        packet: &Packet,
    ) -> Result<(), &'static str> {
        let (operation, psn) = (packet.headers.operation(), packet.headers.bth.sequence.psn());
        if !operation.is_send() && !operation.is_write() {
            return Err("UC has only sends and writes");
        }
        if psn != self.responder.expected || starts_message(operation) {
            (self.responder.expected, self.responder.message) = (psn, None);
        }
        let Err(rejection) = self.execute(core, packet, None) else { return Ok(()) };
        self.responder.message = None;
        if let Rejection::FailedReceive(_, syndrome) = rejection {
            self.fail_receive(core, syndrome);
        }
        Err("its message is lost")
    }

    fn reject(&mut self, core: &mut Core, psn: u32, rejection: Rejection) {
        let code = match rejection {
            Rejection::NotReady => {
                let timer = self.context.receive.rnr_timer();
                return self.responder.answer(psn, AckKind::ReceiverNotReady, timer);
            }
            Rejection::FailedReceive(code, syndrome) => {
                self.fail_receive(core, syndrome);
                code
            }
            Rejection::Fatal(code) => {
                let event = match code {
                    NakCode::RemoteAccess => EventType::QpAccessError,
                    _ => EventType::QpInvalidRequest,
                };
                self.post_event(core, event);
                code
            }
        };
        self.responder.answer(psn, AckKind::Nak, code.0);
        self.fail(core);
    }

    /// Executes the packet that is next in sequence.
    fn execute(
        &mut self,
        core: &mut Core,
        packet: &Packet,
        read: Option<Reth>,
    ) -> Result<(), Rejection> {
        use Operation as Op;
        if !std::mem::replace(&mut self.responder.established, true)
            && self.state() == QpState::ReadyToReceive
        {
            self.post_event(core, EventType::CommunicationEstablished);
        }

        let operation = packet.headers.operation();
        let continues = match self.responder.message {
            None => starts_message(operation),
            Some(_) if starts_message(operation) => false,
            Some(Message::Send { .. }) => operation.is_send(),
            Some(Message::Write { .. }) => operation.is_write(),
        };
        let last =
            !matches!(operation, Op::SendFirst | Op::SendMiddle | Op::WriteFirst | Op::WriteMiddle);
        let len = packet.payload.len() as u64;
        if !continues || len > self.mtu() || !last && len < self.mtu() {
            return Err(INVALID);
        }

        let mut packets = 1;
        if let Some(source) = read {
            self.responder.messages = self.responder.messages.wrapping_add(1);
            self.accept_read(core, self.responder.expected, source)?;
            packets = source.length.get().div_ceil(self.mtu() as u32).max(1);
        } else if let Some(request) = packet.headers.atomic {
            self.responder.messages = self.responder.messages.wrapping_add(1);
            self.execute_atomic(core, operation, request)?;
        } else {
            match operation {
                _ if operation.is_send() => self.execute_send(core, packet, last)?,
                _ if operation.is_write() => self.execute_write(core, packet, last)?,
                _ => return Err(INVALID),
            }
            self.responder.messages = self.responder.messages.wrapping_add(last.into());
        }
        self.responder.expected = (self.responder.expected + packets) & Number::MASK;
        self.responder.awaiting_retry = false;
        Ok(())
    }

    fn execute_send(
        &mut self,
        core: &mut Core,
        packet: &Packet,
        last: bool,
    ) -> Result<(), Rejection> {
        let offset = match self.responder.message {
            Some(Message::Send { received }) => received,
            _ => 0,
        };
        let (received, max_message) = (offset + packet.payload.len() as u64, self.max_message());
        let work = self.claim_receive(core).ok_or(Rejection::NotReady)?;
        if received > work.data.len().min(max_message) {
            return Err(Rejection::FailedReceive(NakCode::InvalidRequest, Syndrome::LocalLength));
        }
        if let Err(fault) = work.data.write(&core.memory, work.pd, offset, packet.payload) {
            self.report_fault(core, fault);
            return Err(Rejection::FailedReceive(
                NakCode::RemoteOperation,
                Syndrome::LocalProtection,
            ));
        }
        self.responder.message = (!last).then_some(Message::Send { received });
        if last {
            self.complete_receive(core, &packet.headers, received, 0);
        }
        Ok(())
    }

    /// Checks the whole of a request's range before any of it is touched. An empty one needs no key.
    fn check_range(&self, core: &mut Core, access: Access, range: Reth) -> Result<(), Rejection> {
        let len = u64::from(range.length.get());
        if len > self.max_message() {
            return Err(INVALID);
        }
        if len > 0
            && let Err(fault) = core.memory.check(access, range.key.get(), range.address.get(), len)
        {
            self.report_fault(core, fault);
            return Err(Rejection::Fatal(NakCode::RemoteAccess));
        }
        Ok(())
    }

    fn execute_write(
        &mut self,
        core: &mut Core,
        packet: &Packet,
        last: bool,
    ) -> Result<(), Rejection> {
        let access = Access::RemoteWrite(self.pd());
        let (target, offset) = match (packet.headers.reth, &self.responder.message) {
            (Some(target), _) if self.context.responder.writes() => {
                self.check_range(core, access, target)?;
                (target, 0)
            }
            (None, Some(Message::Write { target, received })) => (*target, *received),
            _ => return Err(INVALID),
        };
        let (received, len) = (offset + packet.payload.len() as u64, target.length.get().into());
        if received > len || last != (received == len) {
            return Err(INVALID);
        }
        let notifies = packet.headers.immediate.is_some();
        if notifies {
            self.claim_receive(core).ok_or(Rejection::NotReady)?;
        }

        let address = target.address.get().wrapping_add(offset);
        if len > 0
            && let Err(fault) = core.memory.write(access, target.key.get(), address, packet.payload)
        {
            self.report_fault(core, fault);
            return Err(Rejection::Fatal(NakCode::RemoteAccess));
        }
        self.responder.message = (!last).then_some(Message::Write { target, received });
        if notifies {
            self.complete_receive(core, &packet.headers, len, 0);
        }
        Ok(())
    }

    /// Whether one more read or atomic may be under way.
    pub(super) fn has_read_entry(&self) -> bool {
        let responses = self.responder.responses.iter();
        let held = responses.filter(|response| !matches!(response, Response::Acknowledge { .. }));
        held.count() < 1 << self.context.responder.log_read_depth()
    }

    fn accept_read(&mut self, core: &mut Core, psn: u32, source: Reth) -> Result<(), Rejection> {
        if !self.context.responder.reads() || !self.has_read_entry() {
            return Err(INVALID);
        }
        self.check_range(core, Access::RemoteRead(self.pd()), source)?;
        let aeth = self.responder.aeth(AckKind::Ack, NO_CREDIT_COUNT);
        self.responder.responses.push_back(Response::Read { psn, aeth, source, sent: 0 });
        Ok(())
    }

    /// Sends the next response packet. Returns false if there is none.
    pub(super) fn respond(&mut self, core: &mut Core, out: &mut Outbox) -> bool {
        match self.responder.responses.pop_front() {
            None => return false,
            Some(Response::Acknowledge { psn, aeth }) => {
                let mut headers = self.headers(core, Operation::Acknowledge, psn);
                headers.aeth = Some(aeth);
                core.payload.clear();
                self.transmit(core, out, headers);
            }
            Some(Response::Atomic { psn, aeth, original }) => {
                let mut headers = self.headers(core, Operation::AtomicAcknowledge, psn);
                headers.aeth = Some(aeth);
                headers.atomic_ack = Some(AtomicAckEth { original: original.into() });
                core.payload.clear();
                self.transmit(core, out, headers);
            }
            Some(Response::Read { psn, aeth, source, sent }) => {
                self.send_read_data(core, out, psn, aeth, source, sent);
            }
        }
        true
    }

    fn send_read_data(
        &mut self,
        core: &mut Core,
        out: &mut Outbox,
        psn: u32,
        aeth: Aeth,
        source: Reth,
        offset: u64,
    ) {
        let len = u64::from(source.length.get());
        let sent = len.min(offset + self.mtu());
        core.payload.resize((sent - offset) as usize, 0);
        let (access, address) = (Access::RemoteRead(self.pd()), source.address.get());
        if len > 0
            && let Err(fault) =
                core.memory.read(access, source.key.get(), address + offset, &mut core.payload)
        {
            // The region has gone since the request was checked.
            self.report_fault(core, fault);
            self.responder.stop();
            return self.reject(core, psn, Rejection::Fatal(NakCode::RemoteAccess));
        }

        let operation = match (offset == 0, sent == len) {
            (true, true) => Operation::ReadResponseOnly,
            (true, false) => Operation::ReadResponseFirst,
            (false, false) => Operation::ReadResponseMiddle,
            (false, true) => Operation::ReadResponseLast,
        };
        let mut headers = self.headers(core, operation, psn);
        headers.aeth = (operation != Operation::ReadResponseMiddle).then_some(aeth);
        self.transmit(core, out, headers);
        if sent < len {
            let psn = (psn + 1) & Number::MASK;
            self.responder.responses.push_front(Response::Read { psn, aeth, source, sent });
        }
    }
}

impl Response {
    /// Whether its next packet comes before `psn`.
    fn precedes(&self, psn: u32) -> bool {
        let (Self::Acknowledge { psn: own, .. }
        | Self::Atomic { psn: own, .. }
        | Self::Read { psn: own, .. }) = *self;
        (1..HALF_OF_PSNS).contains(&(psn.wrapping_sub(own) & Number::MASK))
    }
}

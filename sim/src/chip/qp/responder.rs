//! The reliable connection's responder: executing requests in order, and answering them.

use std::collections::VecDeque;

use mthca_abi::card::Number;
use mthca_abi::card::cq::{OPCODE_RECEIVE_ERROR, Syndrome};
use mthca_abi::card::eq::EventType;
use mthca_abi::card::qp::QpState;
use mthca_abi::wire::header::{AckKind, Aeth, NO_CREDIT_COUNT, NakCode, Operation, Reth};

use super::QueuePair;
use super::receive_queue::ReceiveWork;
use crate::chip::Core;
use crate::chip::memory::Access;
use crate::packet::{Outbox, Packet};

/// Half of the sequence numbers lie ahead of the expected one, and half are duplicates.
const HALF_OF_PSNS: u32 = 1 << 23;

/// A message of which some packets have come.
enum Message {
    Send { work: ReceiveWork, received: u64 },
    Write { target: Reth, received: u64 },
}

/// Responses leave in order. A read's data is fetched as it leaves, so later writes can pass it.
enum Response {
    Acknowledge { psn: u32, aeth: Aeth },
    Read { psn: u32, aeth: Aeth, source: Reth, sent: u64 },
}

/// Why a request was not executed.
enum Rejection {
    NotReady,
    /// With no receive to blame, the error is reported by an event.
    Fatal(NakCode),
    FailedReceive(NakCode, u32, Syndrome),
}

const INVALID: Rejection = Rejection::Fatal(NakCode::InvalidRequest);

#[derive(Default)]
pub(super) struct Responder {
    pub expected: u32,
    pub messages: u32,
    message: Option<Message>,
    responses: VecDeque<Response>,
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

    fn aeth(&self, kind: AckKind, value: u8) -> Aeth {
        Aeth::new().with_kind(kind).with_value(value).with_msn(self.messages & Number::MASK)
    }

    fn answer(&mut self, psn: u32, kind: AckKind, value: u8) {
        self.awaiting_retry |= kind != AckKind::Ack;
        self.responses.push_back(Response::Acknowledge { psn, aeth: self.aeth(kind, value) });
    }
}

impl QueuePair {
    pub(super) fn receive_request(&mut self, core: &mut Core, packet: &Packet) {
        let sequence = packet.headers.bth.sequence;
        let (psn, expected) = (sequence.psn(), self.responder.expected);
        let read =
            packet.headers.reth.filter(|_| packet.headers.operation() == Operation::ReadRequest);
        let result = match psn.wrapping_sub(expected) & Number::MASK {
            0 => self.execute(core, packet, read),
            1..HALF_OF_PSNS => {
                if !self.responder.awaiting_retry {
                    self.responder.answer(expected, AckKind::Nak, NakCode::Sequence.0);
                }
                return;
            }
            _ => read.map_or(Ok(()), |source| {
                // The requester has gone back, and will ask again for whatever follows.
                self.responder.responses.retain(|response| response.precedes(psn));
                self.accept_read(core, psn, source)
            }),
        };
        match result {
            Ok(()) if sequence.ack_request() && read.is_none() => {
                self.responder.answer(psn, AckKind::Ack, NO_CREDIT_COUNT);
            }
            Ok(()) => {}
            Err(rejection) => self.reject(core, psn, rejection),
        }
    }

    fn reject(&mut self, core: &mut Core, psn: u32, rejection: Rejection) {
        let code = match rejection {
            Rejection::NotReady => {
                let timer = self.context.receive.rnr_timer();
                return self.responder.answer(psn, AckKind::ReceiverNotReady, timer);
            }
            Rejection::FailedReceive(code, wqe, syndrome) => {
                self.complete_in_error(core, OPCODE_RECEIVE_ERROR, wqe, syndrome);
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

    /// Flushes the receive of a message that will never end.
    pub(super) fn abandon_message(&mut self, core: &mut Core) {
        if let Some(Message::Send { work, .. }) = self.responder.message.take() {
            self.complete_in_error(core, OPCODE_RECEIVE_ERROR, work.address, Syndrome::Flushed);
        }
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
        let continues = match operation {
            Op::SendMiddle | Op::SendLast | Op::SendLastWithImmediate => {
                matches!(self.responder.message, Some(Message::Send { .. }))
            }
            Op::WriteMiddle | Op::WriteLast | Op::WriteLastWithImmediate => {
                matches!(self.responder.message, Some(Message::Write { .. }))
            }
            _ => self.responder.message.is_none(),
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
        let (work, offset) = match self.responder.message.take() {
            Some(Message::Send { work, received }) => (work, received),
            _ => (self.take_receive(core).ok_or(Rejection::NotReady)?, 0),
        };
        let received = offset + packet.payload.len() as u64;
        let failed = |code, syndrome| Rejection::FailedReceive(code, work.address, syndrome);
        if received > work.data.len().min(self.max_message()) {
            return Err(failed(NakCode::InvalidRequest, Syndrome::LocalLength));
        }
        if let Err(fault) = work.data.write(&core.memory, self.pd(), offset, packet.payload) {
            self.report_fault(core, fault);
            return Err(failed(NakCode::RemoteOperation, Syndrome::LocalProtection));
        }
        if last {
            self.complete_receive(core, packet, &work, received);
        } else {
            self.responder.message = Some(Message::Send { work, received });
        }
        Ok(())
    }

    fn complete_receive(&mut self, core: &mut Core, last: &Packet, work: &ReceiveWork, len: u64) {
        let cqe = self.receive_cqe(core, &last.headers, work.address, len);
        self.complete(core, cqe, last.headers.bth.operation.solicited());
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
        let work = match packet.headers.immediate {
            Some(_) => Some(self.take_receive(core).ok_or(Rejection::NotReady)?),
            None => None,
        };

        let address = target.address.get().wrapping_add(offset);
        if len > 0
            && let Err(fault) = core.memory.write(access, target.key.get(), address, packet.payload)
        {
            self.report_fault(core, fault);
            return Err(work.map_or(Rejection::Fatal(NakCode::RemoteAccess), |work| {
                Rejection::FailedReceive(NakCode::RemoteAccess, work.address, Syndrome::LocalAccess)
            }));
        }
        self.responder.message = (!last).then_some(Message::Write { target, received });
        if let Some(work) = work {
            self.complete_receive(core, packet, &work, len);
        }
        Ok(())
    }

    fn accept_read(&mut self, core: &mut Core, psn: u32, source: Reth) -> Result<(), Rejection> {
        let responses = self.responder.responses.iter();
        let reads = responses.filter(|response| matches!(response, Response::Read { .. })).count();
        let allowed = self.context.responder;
        if !allowed.reads() || reads >= 1 << allowed.log_read_depth() {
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
        let (Self::Acknowledge { psn: own, .. } | Self::Read { psn: own, .. }) = *self;
        (1..HALF_OF_PSNS).contains(&(psn.wrapping_sub(own) & Number::MASK))
    }
}

//! The responder of an RC or UC QP: executes requests in order, and on RC answers them.
//!
//! The counterparts in Linux's `rxe_resp.c` are `check_psn`, `check_op_seq`, `check_rkey`,
//! `read_reply` and `duplicate_request`. The Tavor PRM's `transport_and_ci_error_counters` says
//! which error each bad request is.
//!
//! Linux treats duplicates differently. It acknowledges every duplicate send or write, with the
//! latest PSN that it has executed, and repeats only a read that it remembers. Here a duplicate is
//! acknowledged only if it asks for that, with its own PSN, and a duplicate read is checked like a
//! new one.

use std::collections::VecDeque;

use mthca_abi::card::Number;
use mthca_abi::card::cq::Syndrome;
use mthca_abi::card::eq::EventType;
use mthca_abi::card::qp::QpState;
use mthca_abi::wire::header::{
    Aeth, AethKind, AtomicAckEth, NO_CREDIT_COUNT, NakCode, PacketOperation, Reth,
};

use super::HwQp;

use crate::chip::ChipCore;
use crate::chip::memory::TptAccess;
use crate::chip::wqe::FetchedReceive;
use crate::packet::{Outbox, Packet};

/// Half of all PSNs lie ahead of the expected PSN, and the other half are duplicates.
const HALF_OF_PSNS: u32 = 1 << 23;

/// A message of which some packets have arrived, with the bytes received so far.
enum InboundMessage {
    Send { received: u64 },
    Write { target: Reth, received: u64 },
}

/// A response that waits to be sent. Responses leave in order. An RDMA read's data is fetched only
/// as it leaves, so a later write can change that data.
enum QueuedResponse {
    Acknowledge { psn: u32, aeth: Aeth },
    Atomic { psn: u32, aeth: Aeth, original: u64 },
    Read { psn: u32, aeth: Aeth, source: Reth, sent: u64 },
}

/// Why a request was not executed.
pub(super) enum ResponderError {
    /// No receive is posted, so the requester gets an RNR NAK.
    Rnr,
    /// The QP fails. No receive is involved, so an asynchronous event reports the error.
    Fatal(NakCode),
    /// The QP fails, and the error CQE of the current receive reports the error.
    FailedReceive(NakCode, Syndrome),
}

pub(super) const INVALID_REQUEST: ResponderError = ResponderError::Fatal(NakCode::InvalidRequest);

/// The result of an atomic request, kept to answer a duplicate of the request.
#[derive(Clone, Copy)]
pub(super) struct SavedAtomic {
    pub psn: u32,
    /// The word in memory before the operation.
    pub original: u64,
}

#[derive(Default)]
pub(super) struct Responder {
    pub expected_psn: u32,
    /// The message sequence number, which each AETH carries.
    pub msn: u32,
    message: Option<InboundMessage>,
    responses: VecDeque<QueuedResponse>,
    /// The latest atomics, which must not be executed twice.
    pub saved_atomics: VecDeque<SavedAtomic>,
    /// A NAK has been sent, so packets beyond the expected PSN are dropped in silence.
    nak_sent: bool,
    /// Whether a request has arrived. The first raises the communication established event if the
    /// QP is still in RTR.
    established: bool,
}

impl Responder {
    pub fn has_responses(&self) -> bool {
        !self.responses.is_empty()
    }

    pub fn stop(&mut self) {
        self.responses.clear();
    }

    pub fn queue_atomic_ack(&mut self, psn: u32, original: u64) {
        let aeth = self.aeth(AethKind::Ack, NO_CREDIT_COUNT);
        self.responses.push_back(QueuedResponse::Atomic { psn, aeth, original });
    }

    fn aeth(&self, kind: AethKind, value: u8) -> Aeth {
        Aeth::new().with_kind(kind).with_value(value).with_msn(self.msn & Number::MASK)
    }

    fn queue_ack(&mut self, psn: u32, kind: AethKind, value: u8) {
        self.nak_sent |= kind != AethKind::Ack;
        // ACKs are coalesced: this ACK replaces an earlier ACK that is last in the queue.
        self.responses.pop_back_if(|last| {
            let QueuedResponse::Acknowledge { aeth, .. } = *last else { return false };
            kind == AethKind::Ack && aeth.kind() == AethKind::Ack && last.precedes(psn)
        });
        self.responses.push_back(QueuedResponse::Acknowledge { psn, aeth: self.aeth(kind, value) });
    }
}

fn starts_message(operation: PacketOperation) -> bool {
    use PacketOperation as Op;
    !matches!(
        operation,
        Op::SendMiddle
            | Op::SendLast
            | Op::SendLastWithImmediate
            | Op::RdmaWriteMiddle
            | Op::RdmaWriteLast
            | Op::RdmaWriteLastWithImmediate
    )
}

impl HwQp {
    /// Handles an RC request packet, which is in sequence, ahead of the expected PSN, or a
    /// duplicate.
    pub(super) fn receive_request(&mut self, core: &mut ChipCore, packet: &Packet) {
        let headers = &packet.headers;
        let (psn, expected) = (headers.bth.sequence.psn(), self.responder.expected_psn);
        let read = headers.reth.filter(|_| headers.operation() == PacketOperation::RdmaReadRequest);
        let is_read_or_atomic = read.is_some() || headers.atomic_eth.is_some();
        let result = match psn.wrapping_sub(expected) & Number::MASK {
            0 => self.execute(core, packet, read),
            1..HALF_OF_PSNS => {
                if !self.responder.nak_sent {
                    self.responder.queue_ack(expected, AethKind::Nak, NakCode::PsnSequenceError.0);
                }
                return;
            }
            _ if is_read_or_atomic => {
                // This is a duplicate, so the requester has gone back and will ask again for
                // whatever follows.
                self.responder.responses.retain(|response| response.precedes(psn));
                match read {
                    Some(source) => self.accept_read(core, psn, source),
                    None => self.replay_atomic(psn),
                }
            }
            _ => Ok(()),
        };
        match result {
            Ok(()) if headers.bth.sequence.ack_req() && !is_read_or_atomic => {
                self.responder.queue_ack(psn, AethKind::Ack, NO_CREDIT_COUNT);
            }
            Ok(()) => {}
            Err(rejection) => self.reject(core, psn, rejection),
        }
    }

    /// Handles a UC packet, which gets no response. A message with a gap or an error is lost. Its
    /// receive is used again, unless the error was that receive's.
    pub(super) fn receive_uc(
        &mut self,
        core: &mut ChipCore,
        packet: &Packet,
    ) -> Result<(), &'static str> {
        let (operation, psn) = (packet.headers.operation(), packet.headers.bth.sequence.psn());
        if !operation.is_send() && !operation.is_write() {
            return Err("UC has only sends and writes");
        }
        if psn != self.responder.expected_psn || starts_message(operation) {
            (self.responder.expected_psn, self.responder.message) = (psn, None);
        }
        let Err(rejection) = self.execute(core, packet, None) else { return Ok(()) };
        self.responder.message = None;
        if let ResponderError::FailedReceive(_, syndrome) = rejection {
            self.fail_receive(core, syndrome);
        }
        Err("its message is lost")
    }

    /// Sends the NAK for a request that was not executed. Any error but RNR puts the QP in the
    /// error state.
    fn reject(&mut self, core: &mut ChipCore, psn: u32, rejection: ResponderError) {
        let code = match rejection {
            ResponderError::Rnr => {
                let timer = self.context.rnr_next_rcv_psn.min_rnr_nak();
                return self.responder.queue_ack(psn, AethKind::RnrNak, timer);
            }
            ResponderError::FailedReceive(code, syndrome) => {
                self.fail_receive(core, syndrome);
                code
            }
            ResponderError::Fatal(code) => {
                let event = match code {
                    NakCode::RemoteAccess => EventType::WqAccessError,
                    _ => EventType::WqInvalidRequestError,
                };
                self.post_event(core, event);
                code
            }
        };
        self.responder.queue_ack(psn, AethKind::Nak, code.0);
        self.enter_error_state(core);
    }

    /// Executes the packet that is next in sequence.
    fn execute(
        &mut self,
        core: &mut ChipCore,
        packet: &Packet,
        read: Option<Reth>,
    ) -> Result<(), ResponderError> {
        use PacketOperation as Op;
        if !std::mem::replace(&mut self.responder.established, true) && self.state() == QpState::Rtr
        {
            self.post_event(core, EventType::CommEstablished);
        }

        let operation = packet.headers.operation();
        let continues = match self.responder.message {
            None => starts_message(operation),
            Some(_) if starts_message(operation) => false,
            Some(InboundMessage::Send { .. }) => operation.is_send(),
            Some(InboundMessage::Write { .. }) => operation.is_write(),
        };
        let last = !matches!(
            operation,
            Op::SendFirst | Op::SendMiddle | Op::RdmaWriteFirst | Op::RdmaWriteMiddle
        );
        let len = packet.payload.len() as u64;
        // The Tavor PRM's `transport_and_ci_error_counters.rq_num_rire` lists the invalid requests.
        let least = if last { u64::from(!starts_message(operation)) } else { self.mtu() };
        if !continues || !(least..=self.mtu()).contains(&len) {
            return Err(INVALID_REQUEST);
        }

        let mut packets = 1;
        if let Some(source) = read {
            self.responder.msn = self.responder.msn.wrapping_add(1);
            self.accept_read(core, self.responder.expected_psn, source)?;
            packets = source.dma_length.get().div_ceil(self.mtu() as u32).max(1);
        } else if let Some(request) = packet.headers.atomic_eth {
            self.responder.msn = self.responder.msn.wrapping_add(1);
            self.execute_atomic(core, operation, request)?;
        } else {
            match operation {
                _ if operation.is_send() => self.execute_send(core, packet, last)?,
                _ if operation.is_write() => self.execute_write(core, packet, last)?,
                _ => return Err(INVALID_REQUEST),
            }
            self.responder.msn = self.responder.msn.wrapping_add(last.into());
        }
        self.responder.expected_psn = (self.responder.expected_psn + packets) & Number::MASK;
        self.responder.nak_sent = false;
        Ok(())
    }

    /// Takes the receive for a message. A malformed receive is an error at both ends (the PRM's
    /// `transport_and_ci_error_counters.rq_num_roe` and `.rq_num_lqpoe`).
    fn claim_valid_receive(
        &mut self,
        core: &mut ChipCore,
    ) -> Result<&FetchedReceive, ResponderError> {
        let wqe = self.claim_receive(core).ok_or(ResponderError::Rnr)?;
        match wqe.malformed {
            None => Ok(wqe),
            Some(_) => Err(ResponderError::FailedReceive(
                NakCode::RemoteOperation,
                Syndrome::LocalQpOperation,
            )),
        }
    }

    fn execute_send(
        &mut self,
        core: &mut ChipCore,
        packet: &Packet,
        last: bool,
    ) -> Result<(), ResponderError> {
        let offset = match self.responder.message {
            Some(InboundMessage::Send { received }) => received,
            _ => 0,
        };
        let (received, max_message) = (offset + packet.payload.len() as u64, self.max_message());
        let wqe = self.claim_valid_receive(core)?;
        if received > wqe.sg_list.len().min(max_message) {
            return Err(ResponderError::FailedReceive(
                NakCode::InvalidRequest,
                Syndrome::LocalLength,
            ));
        }
        if let Err(error) = wqe.sg_list.write(&core.memory, wqe.pd, offset, packet.payload) {
            self.report_tpt_error(core, error);
            return Err(ResponderError::FailedReceive(
                NakCode::RemoteOperation,
                Syndrome::LocalProtection,
            ));
        }
        self.responder.message = (!last).then_some(InboundMessage::Send { received });
        if last {
            self.complete_receive(core, &packet.headers, received, 0);
        }
        Ok(())
    }

    /// Checks the whole range in a RETH before any of it is touched. An empty range needs no valid
    /// rkey.
    fn check_range(
        &self,
        core: &mut ChipCore,
        access: TptAccess,
        range: Reth,
    ) -> Result<(), ResponderError> {
        let len = u64::from(range.dma_length.get());
        if len > self.max_message() {
            return Err(INVALID_REQUEST);
        }
        if len > 0
            && let Err(error) = core.memory.check(access, range.rkey.get(), range.va.get(), len)
        {
            self.report_tpt_error(core, error);
            return Err(ResponderError::Fatal(NakCode::RemoteAccess));
        }
        Ok(())
    }

    fn execute_write(
        &mut self,
        core: &mut ChipCore,
        packet: &Packet,
        last: bool,
    ) -> Result<(), ResponderError> {
        let access = TptAccess::RemoteWrite(self.pd());
        let (target, offset) = match (packet.headers.reth, &self.responder.message) {
            (Some(target), _) if self.context.responder.rwe() => {
                self.check_range(core, access, target)?;
                (target, 0)
            }
            (None, Some(InboundMessage::Write { target, received })) => (*target, *received),
            _ => return Err(INVALID_REQUEST),
        };
        let (received, len) =
            (offset + packet.payload.len() as u64, target.dma_length.get().into());
        if received > len || last != (received == len) {
            return Err(INVALID_REQUEST);
        }
        let notifies = packet.headers.immediate.is_some();
        if notifies {
            self.claim_valid_receive(core)?;
        }

        let address = target.va.get().wrapping_add(offset);
        if len > 0
            && let Err(error) =
                core.memory.write(access, target.rkey.get(), address, packet.payload)
        {
            self.report_tpt_error(core, error);
            return Err(ResponderError::Fatal(NakCode::RemoteAccess));
        }
        self.responder.message = (!last).then_some(InboundMessage::Write { target, received });
        if notifies {
            self.complete_receive(core, &packet.headers, len, 0);
        }
        Ok(())
    }

    /// Whether the responder has the resources (RDB entries) for one more RDMA read or atomic.
    pub(super) fn has_free_resource(&self) -> bool {
        let responses = self.responder.responses.iter();
        let held =
            responses.filter(|response| !matches!(response, QueuedResponse::Acknowledge { .. }));
        held.count() < 1 << self.context.responder.rra_max()
    }

    /// Queues the response to an RDMA read. A read that the QP does not allow, or has no resources
    /// for, is an invalid request (the PRM's `transport_and_ci_error_counters.rq_num_rire`).
    fn accept_read(
        &mut self,
        core: &mut ChipCore,
        psn: u32,
        source: Reth,
    ) -> Result<(), ResponderError> {
        if !self.context.responder.rre() || !self.has_free_resource() {
            return Err(INVALID_REQUEST);
        }
        self.check_range(core, TptAccess::RemoteRead(self.pd()), source)?;
        let aeth = self.responder.aeth(AethKind::Ack, NO_CREDIT_COUNT);
        self.responder.responses.push_back(QueuedResponse::Read { psn, aeth, source, sent: 0 });
        Ok(())
    }

    /// Sends the next response packet. Returns false if there is none.
    pub(super) fn send_response(&mut self, core: &mut ChipCore, out: &mut Outbox) -> bool {
        match self.responder.responses.pop_front() {
            None => return false,
            Some(QueuedResponse::Acknowledge { psn, aeth }) => {
                let mut headers = self.headers(core, PacketOperation::Acknowledge, psn);
                headers.aeth = Some(aeth);
                core.payload.clear();
                self.transmit(core, out, headers);
            }
            Some(QueuedResponse::Atomic { psn, aeth, original }) => {
                let mut headers = self.headers(core, PacketOperation::AtomicAcknowledge, psn);
                headers.aeth = Some(aeth);
                headers.atomic_ack_eth = Some(AtomicAckEth { original: original.into() });
                core.payload.clear();
                self.transmit(core, out, headers);
            }
            Some(QueuedResponse::Read { psn, aeth, source, sent }) => {
                self.send_read_data(core, out, psn, aeth, source, sent);
            }
        }
        true
    }

    fn send_read_data(
        &mut self,
        core: &mut ChipCore,
        out: &mut Outbox,
        psn: u32,
        aeth: Aeth,
        source: Reth,
        offset: u64,
    ) {
        let len = u64::from(source.dma_length.get());
        let sent = len.min(offset + self.mtu());
        core.payload.resize((sent - offset) as usize, 0);
        let (access, key) = (TptAccess::RemoteRead(self.pd()), source.rkey.get());
        let (at, following) = (source.va.get().wrapping_add(offset), (len - sent) as usize);
        if len > 0
            && let Err(error) = core.memory.read_part(access, key, at, &mut core.payload, following)
        {
            // The region has gone since the request was checked.
            self.report_tpt_error(core, error);
            self.responder.stop();
            return self.reject(core, psn, ResponderError::Fatal(NakCode::RemoteAccess));
        }

        let operation = match (offset == 0, sent == len) {
            (true, true) => PacketOperation::RdmaReadResponseOnly,
            (true, false) => PacketOperation::RdmaReadResponseFirst,
            (false, false) => PacketOperation::RdmaReadResponseMiddle,
            (false, true) => PacketOperation::RdmaReadResponseLast,
        };
        let mut headers = self.headers(core, operation, psn);
        headers.aeth = (operation != PacketOperation::RdmaReadResponseMiddle).then_some(aeth);
        self.transmit(core, out, headers);
        if sent < len {
            let psn = (psn + 1) & Number::MASK;
            self.responder.responses.push_front(QueuedResponse::Read { psn, aeth, source, sent });
        }
    }
}

impl QueuedResponse {
    /// Whether this response's next packet comes before `psn`.
    fn precedes(&self, psn: u32) -> bool {
        let (Self::Acknowledge { psn: own, .. }
        | Self::Atomic { psn: own, .. }
        | Self::Read { psn: own, .. }) = *self;
        (1..HALF_OF_PSNS).contains(&(psn.wrapping_sub(own) & Number::MASK))
    }
}

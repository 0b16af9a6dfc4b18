//! A queue pair on the card: its number, context, work queues and records.

use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::doorbell::RecordKind;
use mthca_abi::card::qp::{
    Migration, Optional, QpContext, QpFlags, QpParameters, QpSizes, Requester, Responder, Service,
};
use mthca_firmware_cmds::commands::{ModifyQp, QueryQp, ResetQp, SpecialQp, Transition};

use super::doorbell_records::RecordLease;
use super::ids::IdTable;
use super::profile::Profile;
use super::queue_memory::QueueMemory;
use super::{Hca, Id, KeyAccess, QueueShape};
use crate::error::Result;
use crate::platform::Deadline;
use crate::platform::sync::lock;
use crate::ring::inbox::{Peer, Queue, QueueId, Requests};
use crate::ring::receive::{ReceiveRing, ReceiveWqes};
use crate::ring::send::SendRing;
use crate::ring::slots::{self, Slots};

/// As with Linux's driver: an acknowledgement at least every 1024 packets, and 512 messages in
/// flight.
const LOG_ACK_INTERVAL: u8 = 10;
const LOG_MESSAGES_IN_FLIGHT: u8 = 9;
const LAST_RECEIVE_DEADLINE: Duration = Duration::from_secs(1);
const LAST_RECEIVE_INTERVAL: Duration = Duration::from_micros(50);

pub enum QpNumber {
    Allocated(Id),
    /// QP0 or QP1, whose numbers are fixed.
    Special(u32),
}

/// Its owner calls [`reset`](Self::reset) before dropping it, unless it never left that state.
pub struct HardwareQp {
    service: Service,
    pd: u32,
    send: QueueShape,
    receive: QueueShape,
    send_record: RecordLease,
    receive_record: RecordLease,
    /// The receive queue, the send queue and, for UD on Tavor, the latter's annex.
    wqes: QueueMemory,
    grhs: Option<QueueMemory>,
    pub number: Arc<QpNumber>,
    hca: Arc<Hca>,
}

/// A new work queue, in the parts that the poster, the poller and the queue pair keep.
pub struct WorkQueue<R, T> {
    pub ring: R,
    pub polled: Queue<T>,
    pub slots: Arc<Slots<T>>,
}

/// The tag starts at random, as a peer rejects a number that it still holds a connection for.
pub(super) fn number_table(profile: &Profile, random: fastrand::Rng) -> Arc<IdTable> {
    let log_entries = profile.qps.log_entries();
    // Not the last tag, with which one number would be multicast's.
    let tags = Number::MASK >> log_entries;
    IdTable::new("queue pairs", profile.ordinary_qps(), log_entries, tags, random)
}

impl QpNumber {
    pub fn allocate(hca: &Hca) -> Result<Self> {
        hca.qps.allocate().map(Self::Allocated)
    }

    pub fn special(hca: &Hca, which: SpecialQp, port: u8) -> Self {
        let earlier = if which == SpecialQp::Subnet { 0 } else { 2 };
        Self::Special(hca.profile.first_special_qp() + earlier + u32::from(port) - 1)
    }

    pub fn value(&self) -> u32 {
        match self {
            Self::Allocated(id) => id.number(),
            Self::Special(number) => *number,
        }
    }
}

impl Hca {
    pub fn modify_qp(
        &self,
        number: u32,
        transition: Transition,
        context: &QpContext,
        optional: Optional,
    ) -> Result<()> {
        let mut parameters = QpParameters {
            optional: optional.bits().into(),
            context: *context,
            ..Default::default()
        };
        parameters.context.flags.set_state(transition.target());
        self.firmware.run(&ModifyQp { number, transition, parameters: &parameters })
    }
}

impl HardwareQp {
    pub fn new(
        hca: &Arc<Hca>,
        number: QpNumber,
        service: Service,
        pd: u32,
        [send, receive]: [QueueShape; 2],
    ) -> Result<Self> {
        let profile = &hca.profile;
        let index = number.value() % profile.qps.entries;
        for table in [&profile.qps, &profile.extended_qps, &profile.reads] {
            hca.back(table, index..index + 1)?;
        }
        let datagram = service == Service::Ud;
        let annex_len = if datagram && hca.model.is_tavor() { send.annex().len() } else { 0 };
        let len = receive.len().next_multiple_of(send.stride) + send.len() + annex_len;
        let has_grhs = datagram && receive.capacity > 0;
        Ok(Self {
            service,
            pd,
            send,
            receive,
            send_record: RecordLease::new(hca, RecordKind::Send, number.value())?,
            receive_record: RecordLease::new(hca, RecordKind::Receive, number.value())?,
            wqes: QueueMemory::new(hca, pd, len, KeyAccess::default())?,
            grhs: has_grhs.then(|| QueueMemory::for_grhs(hca, pd, receive)).transpose()?,
            number: Arc::new(number),
            hca: Arc::clone(hca),
        })
    }

    fn send_base(&self) -> u32 {
        self.receive.len().next_multiple_of(self.send.stride)
    }

    fn index(&self) -> u32 {
        self.number.value() % self.hca.profile.qps.entries
    }

    /// Makes both work queues anew. The queue pair must be in the reset state, with any earlier
    /// ones gone.
    pub fn work_queues<T>(&self) -> (WorkQueue<SendRing<T>, T>, WorkQueue<ReceiveRing<T>, T>) {
        lock(&self.hca.done_with_srq).remove(&self.index());
        let base = self.send_base();
        let has_vectors = self.service == Service::Ud && self.hca.model.is_tavor();
        let vectors = has_vectors.then(|| self.wqes.annex(base + self.send.len(), self.send));
        let send = self.work_queue(true, base, self.send, |slots| {
            SendRing::new(
                slots,
                self.wqes.wqes(base, self.send),
                base,
                vectors,
                self.send_record.bell(),
            )
        });

        let grhs = self.grhs.as_ref().map(|grhs| grhs.annex(0, self.receive));
        let (entries, bell) = (self.wqes.wqes(0, self.receive), self.receive_record.bell());
        let wqes = ReceiveWqes::new(entries, self.receive.segments, grhs.clone(), bell);
        let mut receive =
            self.work_queue(false, 0, self.receive, |slots| ReceiveRing::new(slots, wqes));
        receive.polled.annex = grhs;
        (send, receive)
    }

    fn work_queue<R, T>(
        &self,
        is_send: bool,
        base: u32,
        shape: QueueShape,
        ring: impl FnOnce(slots::Producer<T>) -> R,
    ) -> WorkQueue<R, T> {
        let (producer, consumer) = slots::channel(shape.wqes(), shape.capacity);
        let (id, log_stride) = (QueueId::new(self.number.value(), is_send), shape.stride.ilog2());
        let polled = Queue {
            id,
            base,
            log_stride,
            requests: Requests::Own(consumer),
            annex: None,
            peer: Peer::default(),
        };
        WorkQueue { slots: producer.slots(), ring: ring(producer), polled }
    }

    /// Puts the work queues and records of a reset queue pair back as they were at first.
    pub fn clear(&self) -> Result<()> {
        self.send_record.restart();
        self.receive_record.restart();
        self.wqes.clear()
    }

    /// The fields that every transition carries, apart from those of a shared receive queue.
    pub fn context(&self, send_cq: u32, receive_cq: u32) -> QpContext {
        let profile = &self.hca.profile;
        let mut context = QpContext {
            flags: QpFlags::new()
                .with_service(self.service)
                .with_migration(Migration::Migrated)
                .with_wqe_events(true),
            uar: Number::of(profile.uar),
            number: Number::of(self.number.value()),
            pd: Number::of(self.pd),
            wqe_key: self.wqes.key.value().into(),
            requester: Requester::new()
                .with_log_ack_interval(LOG_ACK_INTERVAL)
                .with_log_messages_in_flight(LOG_MESSAGES_IN_FLIGHT)
                .with_writes(true),
            send_cq: Number::of(send_cq),
            responder: Responder::new().with_signal_all(true),
            read_entries: (profile.reads.address(self.index()) as u32).into(),
            receive_cq: Number::of(receive_cq),
            ..QpContext::default()
        };
        if !self.hca.model.is_tavor() {
            context.sizes = QpSizes::new()
                .with_log_send_depth(self.send.wqes().ilog2() as u8)
                .with_send_stride(self.send.stride_code())
                .with_log_receive_depth(self.receive.wqes().ilog2() as u8)
                .with_receive_stride(self.receive.stride_code());
            context.send_base = self.send_base().into();
            context.send_record = self.send_record.index().into();
            context.receive_record = self.receive_record.index().into();
        }
        if matches!(self.service, Service::Ud | Service::Mlx) {
            // One packet of up to 2048 bytes.
            context.sizes = context.sizes.with_mtu(4).with_log_max_message(11);
        }
        context
    }

    pub fn modify(
        &self,
        transition: Transition,
        context: &QpContext,
        optional: Optional,
    ) -> Result<()> {
        self.hca.modify_qp(self.number.value(), transition, context, optional)
    }

    pub fn query(&self) -> Result<QpContext> {
        Ok(self.hca.firmware.run(&QueryQp { number: self.number.value() })?.context)
    }

    /// Has the queue pair complete the receives that it has taken from its shared queue, which a
    /// reset would lose.
    pub fn leave_srq(&self, context: &QpContext) -> Result<()> {
        let done = || {
            self.hca.flush_events();
            lock(&self.hca.done_with_srq).contains(&self.index())
        };
        if !done() {
            self.modify(Transition::Fail, context, Optional::empty())?;
        }
        let deadline = Deadline::after(self.hca.platform(), LAST_RECEIVE_DEADLINE);
        while !done() {
            if deadline.remaining().is_none() {
                tracing::warn!("a queue pair has not reported its last receive, which may be lost");
                break;
            }
            self.hca.platform().pause(LAST_RECEIVE_INTERVAL);
        }
        Ok(())
    }

    /// Returns whether the card has provably let go of the queue pair's requests.
    pub fn reset(&self) -> bool {
        self.hca.firmware.reclaim(&ResetQp { number: self.number.value() })
    }
}

//! A queue pair on the card: its number, context, work queues and records.

use std::sync::Arc;

use mthca_abi::card::Number;
use mthca_abi::card::doorbell::RecordKind;
use mthca_abi::card::qp::{
    Migration, Optional, QpContext, QpFlags, QpParameters, QpSizes, QpState, Requester, Responder,
    Service,
};
use mthca_abi::card::wqe::UNIT;
use mthca_firmware_cmds::commands::{ModifyQp, QueryQp, ResetQp, Transition};

use super::doorbell_records::RecordLease;
use super::ids::IdTable;
use super::profile::Profile;
use super::{Hca, Id, KeyAccess, MemoryKey};
use crate::error::Result;
use crate::platform::{DmaMemory, Entries};
use crate::ring::inbox::{Queue, QueueId};
use crate::ring::receive::ReceiveRing;
use crate::ring::send::SendRing;
use crate::ring::slots::{self, Slots};

/// As with Linux's driver: an acknowledgement at least every 1024 packets, and 512 messages in
/// flight.
const LOG_ACK_INTERVAL: u8 = 10;
const LOG_MESSAGES_IN_FLIGHT: u8 = 9;

pub enum QpNumber {
    Allocated(Id),
    /// QP0 or QP1, whose numbers are fixed.
    Special(u32),
}

/// Both are powers of two.
#[derive(Clone, Copy)]
pub struct QueueShape {
    pub depth: u32,
    pub stride: u32,
}

/// Its owner calls [`reset`](Self::reset) before dropping it, unless it never left that state.
pub struct HardwareQp {
    send: QueueShape,
    receive: QueueShape,
    send_record: RecordLease,
    receive_record: RecordLease,
    key: MemoryKey,
    /// The receive queue, then the send queue.
    memory: Arc<DmaMemory>,
    pub number: Arc<QpNumber>,
    hca: Arc<Hca>,
}

/// A new work queue, in the parts that the poster, the poller and the queue pair keep.
pub struct WorkQueue<R, T> {
    pub ring: R,
    pub polled: Queue<T>,
    pub slots: crate::platform::sync::Arc<Slots<T>>,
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

    pub fn qp0(hca: &Hca, port: u8) -> Self {
        Self::Special(hca.profile.first_special_qp() + u32::from(port) - 1)
    }

    pub fn value(&self) -> u32 {
        match self {
            Self::Allocated(id) => id.number(),
            Self::Special(number) => *number,
        }
    }
}

impl QueueShape {
    fn len(self) -> u32 {
        self.depth * self.stride
    }

    fn stride_code(self) -> u8 {
        (self.stride / UNIT as u32).ilog2() as u8
    }
}

impl HardwareQp {
    pub fn new(
        hca: &Arc<Hca>,
        number: QpNumber,
        pd: u32,
        send: QueueShape,
        receive: QueueShape,
    ) -> Result<Self> {
        let profile = &hca.profile;
        let index = number.value() % profile.qps.entries;
        for table in [&profile.qps, &profile.extended_qps, &profile.reads] {
            hca.icm.back(table, index..index + 1)?;
        }
        let len = receive.len().next_multiple_of(send.stride) + send.len();
        let memory = Arc::new(hca.firmware.allocate(len as usize)?);
        Ok(Self {
            send,
            receive,
            send_record: RecordLease::new(hca, RecordKind::Send, number.value())?,
            receive_record: RecordLease::new(hca, RecordKind::Receive, number.value())?,
            key: MemoryKey::for_ring(hca, pd, &memory, KeyAccess::default())?,
            memory,
            number: Arc::new(number),
            hca: Arc::clone(hca),
        })
    }

    fn send_base(&self) -> u32 {
        self.receive.len().next_multiple_of(self.send.stride)
    }

    /// Call this once, before the first transition.
    pub fn send_queue<T>(&self) -> WorkQueue<SendRing<T>, T> {
        let (qp, base) = (self.number.value(), self.send_base());
        self.work_queue(true, base, self.send, |slots, entries| {
            let record = self.send_record.record().clone();
            SendRing::new(slots, entries, base, record, self.hca.doorbells.clone(), qp)
        })
    }

    /// Call this once, before the first transition.
    pub fn receive_queue<T>(&self, max_segments: u32) -> WorkQueue<ReceiveRing<T>, T> {
        self.work_queue(false, 0, self.receive, |slots, entries| {
            ReceiveRing::new(slots, entries, max_segments, self.receive_record.record().clone())
        })
    }

    fn work_queue<R, T>(
        &self,
        is_send: bool,
        base: u32,
        shape: QueueShape,
        ring: impl FnOnce(slots::Producer<T>, crate::ring::wqe::WqeEntries) -> R,
    ) -> WorkQueue<R, T> {
        let (producer, consumer) = slots::channel(shape.depth);
        let id = QueueId::new(self.number.value(), is_send);
        WorkQueue {
            slots: producer.slots(),
            ring: ring(
                producer,
                Entries::new(&self.memory, base as usize, shape.depth, shape.stride),
            ),
            polled: Queue { id, base, log_stride: shape.stride.ilog2(), slots: consumer },
        }
    }

    /// The fields that every transition carries.
    pub fn context(&self, service: Service, pd: u32, send_cq: u32, receive_cq: u32) -> QpContext {
        let (profile, number) = (&self.hca.profile, self.number.value());
        QpContext {
            flags: QpFlags::new()
                .with_service(service)
                .with_migration(Migration::Migrated)
                .with_wqe_events(true),
            sizes: QpSizes::new()
                .with_log_send_depth(self.send.depth.ilog2() as u8)
                .with_send_stride(self.send.stride_code())
                .with_log_receive_depth(self.receive.depth.ilog2() as u8)
                .with_receive_stride(self.receive.stride_code()),
            uar: Number::of(profile.uar),
            number: Number::of(number),
            pd: Number::of(pd),
            wqe_key: self.key.value().into(),
            requester: Requester::new()
                .with_log_ack_interval(LOG_ACK_INTERVAL)
                .with_log_messages_in_flight(LOG_MESSAGES_IN_FLIGHT)
                .with_writes(true),
            send_cq: Number::of(send_cq),
            send_base: self.send_base().into(),
            send_record: self.send_record.index().into(),
            responder: Responder::new().with_signal_all(true),
            read_entries: (profile.reads.address(number % profile.qps.entries) as u32).into(),
            receive_cq: Number::of(receive_cq),
            receive_record: self.receive_record.index().into(),
            ..QpContext::default()
        }
    }

    pub fn modify(
        &self,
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
        let number = self.number.value();
        self.hca.firmware.run(&ModifyQp { number, transition, parameters: &parameters })
    }

    pub fn state(&self) -> Result<QpState> {
        let reply = self.hca.firmware.run(&QueryQp { number: self.number.value() })?;
        Ok(reply.context.flags.state())
    }

    /// Returns whether the card has provably let go of the queue pair's requests.
    pub fn reset(&self) -> bool {
        self.hca.firmware.reclaim(&ResetQp { number: self.number.value() })
    }
}

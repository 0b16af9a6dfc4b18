//! The list of the application's queues, from which a snapshot reads their state.
//!
//! Posting and polling know nothing of it. How full a queue is, is read from the counters and the
//! owner bits that they keep anyway.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::{fmt, thread};

use mthca_abi::card::qp::{QpState, ServiceType};

use super::cq_capacity::CqCapacity;
use super::posted::Posted;
use super::{Capacity, QueuePairState};
use crate::error::WorkError;
use crate::hca::{Entry, History, Journal, QpStateMachine};
use crate::platform::sync::lock;
use crate::ring::ownership::OwnershipView;
use crate::ring::shared_slots::SrqSlots;
use crate::ring::slots::WqSlots;
use crate::ring::wq_table::{PeerQp, WqId};

/// A queue pair, in a [`Snapshot`](crate::status::Snapshot).
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct QueuePairStatus {
    /// The queue pair's number (QPN).
    pub number: u32,
    /// `rc`, `uc` or `ud`.
    pub transport: String,
    /// The state, which is unknown if the card does not answer.
    pub state: Option<QueuePairState>,
    /// The port that it sends from, once it has left the reset state.
    pub port: Option<u8>,
    /// The LID of a connection's other end.
    pub peer_lid: Option<u16>,
    /// The QPN of a connection's other end.
    pub peer_queue_pair: Option<u32>,
    /// The send queue.
    pub send: WorkQueueStatus,
    /// The receive queue, whose depth is 0 if the queue pair has a shared one.
    pub receive: WorkQueueStatus,
    /// The number of the shared receive queue that it takes its receives from.
    pub shared_receive_queue: Option<u32>,
}

/// A queue pair's send queue or receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct WorkQueueStatus {
    /// How many requests it holds.
    pub depth: u32,
    /// How many requests have been posted and not yet polled.
    pub outstanding: u32,
    /// How many requests have been polled since the last reset, modulo 2³².
    pub polled: u32,
    /// The number of the completion queue on which they complete.
    pub completion_queue: u32,
}

/// A completion queue, in a [`Snapshot`](crate::status::Snapshot).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct CompletionQueueStatus {
    /// The queue's number (CQN).
    pub number: u32,
    /// How many completions it holds.
    pub capacity: u32,
    /// How many of those its queue pairs have reserved.
    pub reserved: u64,
    /// How many entries the card has written that have not been polled.
    pub waiting: u32,
}

/// A shared receive queue, in a [`Snapshot`](crate::status::Snapshot).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct SharedReceiveQueueStatus {
    /// The queue's number (SRQN).
    pub number: u32,
    /// How many receives it holds.
    pub depth: u32,
    /// How many receives have been posted and not yet polled.
    pub outstanding: u32,
}

#[derive(Default)]
pub(crate) struct Inventory {
    pub(super) queue_pairs: Arc<Register<QpRecord>>,
    pub(super) completion_queues: Arc<Register<CqRecord>>,
    pub(super) shared_receive_queues: Arc<Register<SrqRecord>>,
    pub(super) failures: Arc<Mutex<Journal<FailedRequest>>>,
}

/// The queues of one kind, by their numbers.
pub(super) struct Register<T>(Mutex<HashMap<u32, Record<T>>>);

/// It is `None` once the queue has gone. Only the queue's owner empties it, so a reader never drops
/// anything of the queue's.
type Record<T> = Arc<Mutex<Option<T>>>;

/// Keeps a queue in its register. Drop it before the queue's number is freed.
pub(super) struct Listing<T> {
    number: u32,
    record: Record<T>,
    register: Arc<Register<T>>,
}

pub(super) struct QpRecord {
    pub state_machine: QpStateMachine,
    pub capacity: Capacity,
    pub send_cqn: u32,
    pub receive_cqn: u32,
    pub srqn: Option<u32>,
    /// `None` in the reset state, in which the card must not be asked.
    pub send: Option<Arc<WqSlots<Posted>>>,
    pub receive: Option<Arc<WqSlots<Posted>>>,
}

pub(super) struct CqRecord {
    pub capacity: Arc<Mutex<CqCapacity>>,
    pub entries: OwnershipView,
}

pub(super) struct SrqRecord {
    pub depth: u32,
    pub slots: Arc<SrqSlots<Posted>>,
}

#[derive(Clone, Copy)]
pub(super) struct FailedRequest {
    pub queue: WqId,
    pub cause: WorkError,
    pub peer: Option<PeerQp>,
}

impl Inventory {
    /// Takes a firmware command for each queue pair that is not in the reset state.
    pub fn queue_pairs(&self) -> Vec<QueuePairStatus> {
        let mut all = Vec::new();
        for (number, record) in self.queue_pairs.records() {
            all.extend(lock(&record).as_ref().map(|record| record.status(number)));
            // The lock on firmware is not fair, and others' commands must not wait for all of these.
            thread::yield_now();
        }
        all
    }

    pub fn completion_queues(&self) -> Vec<CompletionQueueStatus> {
        self.completion_queues.describe(|number, CqRecord { capacity, entries }| {
            let CqCapacity { capacity, reserved } = *lock(capacity);
            CompletionQueueStatus { number, capacity, reserved, waiting: entries.written() }
        })
    }

    pub fn shared_receive_queues(&self) -> Vec<SharedReceiveQueueStatus> {
        self.shared_receive_queues.describe(|number, &SrqRecord { depth, ref slots }| {
            SharedReceiveQueueStatus { number, depth, outstanding: slots.outstanding().min(depth) }
        })
    }

    pub fn failed_completions(&self) -> History {
        let journal = lock(&self.failures).clone();
        journal.into_history()
    }
}

impl<T> Default for Register<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Register<T> {
    pub fn add(self: &Arc<Self>, number: u32, record: T) -> Listing<T> {
        let record = Arc::new(Mutex::new(Some(record)));
        lock(&self.0).insert(number, Arc::clone(&record));
        Listing { number, record, register: Arc::clone(self) }
    }

    fn records(&self) -> Vec<(u32, Record<T>)> {
        let mut records: Vec<_> = lock(&self.0).iter().map(|(&n, one)| (n, one.clone())).collect();
        records.sort_unstable_by_key(|&(number, _)| number);
        records
    }

    fn describe<R>(&self, describe: impl Fn(u32, &T) -> R) -> Vec<R> {
        let one =
            |(number, record): (u32, Record<T>)| Some(describe(number, lock(&record).as_ref()?));
        self.records().into_iter().filter_map(one).collect()
    }
}

impl<T> Listing<T> {
    /// Waits for a reader that is looking at the record, and changes it.
    pub fn update(&self, change: impl FnOnce(&mut T)) {
        lock(&self.record).as_mut().map(change);
    }
}

impl<T> Drop for Listing<T> {
    fn drop(&mut self) {
        lock(&self.register.0).remove(&self.number);
        let record = lock(&self.record).take();
        drop(record);
    }
}

impl QpRecord {
    fn status(&self, number: u32) -> QueuePairStatus {
        let service = self.state_machine.service();
        let queried = self.send.as_ref().and_then(|_| self.state_machine.query().ok());
        let state = match &queried {
            Some(queried) if queried.state == QpState::Rtr => Some(QueuePairState::ReadyToReceive),
            Some(queried) => queried.public_state().ok(),
            None => self.send.is_none().then_some(QueuePairState::Reset),
        };
        let connected = queried.as_ref().filter(|queried| {
            service != ServiceType::Ud && queried.state != QpState::Init && queried.dest_qpn != 0
        });
        let work_queue = |depth, slots: &Option<Arc<WqSlots<Posted>>>, completion_queue| {
            let (polled, outstanding) = slots.as_ref().map_or((0, 0), |slots| slots.progress());
            WorkQueueStatus { depth, outstanding: outstanding.min(depth), polled, completion_queue }
        };
        let transport = match service {
            ServiceType::Rc => "rc",
            ServiceType::Uc => "uc",
            _ => "ud",
        };
        QueuePairStatus {
            number,
            transport: transport.into(),
            state,
            port: queried.as_ref().map(|queried| queried.primary_path.port),
            peer_lid: connected.map(|queried| queried.primary_path.dlid),
            peer_queue_pair: connected.map(|queried| queried.dest_qpn),
            send: work_queue(self.capacity.send_depth, &self.send, self.send_cqn),
            receive: work_queue(self.capacity.receive_depth, &self.receive, self.receive_cqn),
            shared_receive_queue: self.srqn,
        }
    }
}

impl Entry for FailedRequest {
    fn kind(&self) -> &'static str {
        self.cause.name()
    }

    fn queue_pair(&self) -> Option<u32> {
        Some(self.queue.qpn())
    }
}

impl fmt::Display for FailedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queue = if self.queue.is_send() { "send" } else { "receive" };
        write!(f, "the {queue} queue of queue pair {:#x}", self.queue.qpn())?;
        if let Some(PeerQp { lid, qpn }) = self.peer {
            write!(f, ", to queue pair {qpn:#x} at LID {lid}")?;
        }
        write!(f, ": {}", self.cause)
    }
}

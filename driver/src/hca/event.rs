//! Asynchronous events as the application sees them, and the queue that each event stream reads.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use mthca_abi::card::eq::EventType;

use super::{Entry, History, Journal};
use crate::error::{Fault, Result};
use crate::platform::Signal;
use crate::platform::sync::lock;
use crate::wake::Waiter;

/// The most events that a stream keeps for a slow reader.
const BACKLOG: usize = 1024;

/// An asynchronous event: something that happened apart from any request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields name the port or the queue concerned")]
#[doc(alias("ibv_async_event", "ibv_event_type"))]
pub enum Event {
    /// The port has become active, and carries data.
    #[doc(alias = "IBV_EVENT_PORT_ACTIVE")]
    PortActive { port: u8 },
    /// The port's link is gone.
    #[doc(alias = "IBV_EVENT_PORT_ERR")]
    PortDown { port: u8 },
    /// A subnet manager has given the port another local identifier (LID).
    #[doc(alias = "IBV_EVENT_LID_CHANGE")]
    LidChanged { port: u8 },
    /// A subnet manager has changed the port's P_Key table.
    #[doc(alias = "IBV_EVENT_PKEY_CHANGE")]
    PkeysChanged { port: u8 },
    /// The port's subnet manager is at another address.
    #[doc(alias = "IBV_EVENT_SM_CHANGE")]
    SubnetManagerChanged { port: u8 },
    /// The subnet manager has forgotten what was registered with it, such as multicast joins, and
    /// asks its clients to register again.
    #[doc(alias = "IBV_EVENT_CLIENT_REREGISTER")]
    ClientReregister { port: u8 },
    /// Something has happened to a queue pair.
    QueuePair { number: u32, event: QueuePairEvent },
    /// A completion queue has overrun, or the card could not write to that queue.
    #[doc(alias = "IBV_EVENT_CQ_ERR")]
    CompletionQueueError { number: u32 },
    /// The number of receives in a shared receive queue has fallen below [its
    /// limit](crate::SharedReceiveQueue::arm).
    #[doc(alias = "IBV_EVENT_SRQ_LIMIT_REACHED")]
    SharedReceiveQueueLow { number: u32 },
    /// A shared receive queue has failed.
    #[doc(alias = "IBV_EVENT_SRQ_ERR")]
    SharedReceiveQueueError { number: u32 },
    /// An event may have been lost. Either the card wrote an event that cannot be true, and `kind`
    /// is that event's type code, or the card's event queue has overflowed, and `kind` is 0x0f.
    ///
    /// The device goes on working. A thread or task that waits on a completion queue misses no
    /// completion, because it is woken every 10 ms until that queue's next event.
    EventQueueError { kind: u8 },
    /// The card has failed. This is a stream's last event.
    #[doc(alias = "IBV_EVENT_DEVICE_FATAL")]
    DeviceFailed(Fault),
    /// The stream was not read in time, so `count` events were dropped at this point in it.
    Lost { count: u64 },
    /// The kernel wants the card back, because somebody is unbinding it from vfio-pci or removing
    /// it. The unbinding or removal blocks until the device and everything made from it have been
    /// dropped. Until then the card goes on working, and the kernel repeats its request every 10 s.
    RemovalRequested,
}

/// What has happened to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QueuePairEvent {
    /// The first packet of an accepted connection came before the peer's message that the
    /// connection is ready to use (RTU).
    #[doc(alias = "IBV_EVENT_COMM_EST")]
    CommunicationEstablished,
    /// The peer has closed the [connection](crate::Connection). The queue pair is in the error
    /// state.
    Disconnected,
    /// The queue pair's send queue has [drained](crate::SendQueue::drain).
    #[doc(alias = "IBV_EVENT_SQ_DRAINED")]
    Drained,
    /// The connection has moved to its alternate path.
    #[doc(alias = "IBV_EVENT_PATH_MIG")]
    PathMigrated,
    /// The peer tried to move to a path that is not this queue pair's alternate path.
    #[doc(alias = "IBV_EVENT_PATH_MIG_ERR")]
    PathMigrationFailed,
    /// The queue pair is in the error state, and will take no more receives from its shared receive
    /// queue. InfiniBand calls this "last WQE reached".
    #[doc(alias = "IBV_EVENT_QP_LAST_WQE_REACHED")]
    LastReceive,
    /// The peer sent an invalid request. The queue pair is in the error state.
    #[doc(alias = "IBV_EVENT_QP_REQ_ERR")]
    InvalidRequest,
    /// The peer asked for a remote access that is not allowed. The queue pair is in the error
    /// state.
    #[doc(alias = "IBV_EVENT_QP_ACCESS_ERR")]
    AccessViolation,
    /// The queue pair is in the error state, for a cause that no completion could report.
    #[doc(alias = "IBV_EVENT_QP_FATAL")]
    Fatal,
}

/// The events that one stream has not read yet.
pub struct Subscription {
    events: Mutex<VecDeque<Event>>,
    /// Stays raised for as long as an event is waiting.
    pub signal: Signal,
    pub waiter: Waiter,
}

/// All the event streams of a card. Each gets a copy of every event.
#[derive(Default)]
pub struct Subscribers(Mutex<Streams>);

#[derive(Default)]
struct Streams {
    open: Vec<Weak<Subscription>>,
    /// The `DeviceFailed` event, once there is one. No event follows it, and a stream that is
    /// opened later still gets it.
    fatal: Option<Event>,
    journal: Journal<Event>,
}

impl Subscribers {
    pub fn subscribe(&self) -> Result<Arc<Subscription>> {
        let subscription = Arc::new(Subscription {
            events: Mutex::default(),
            signal: Signal::new()?,
            waiter: Waiter::default(),
        });
        let mut streams = lock(&self.0);
        streams.fatal.inspect(|&fatal| subscription.push(fatal));
        // Closed streams are swept out only when the list is full, and room is then made for as
        // many again, so that each call pays a constant share of the sweeps.
        let open = &mut streams.open;
        if open.len() == open.capacity() {
            open.retain(|stream| stream.strong_count() > 0);
            open.reserve(open.len());
        }
        open.push(Arc::downgrade(&subscription));
        Ok(subscription)
    }

    pub fn publish(&self, event: Event) {
        let mut streams = lock(&self.0);
        if streams.fatal.is_some() {
            return;
        }
        streams.fatal = Some(event).filter(|event| matches!(event, Event::DeviceFailed(_)));
        streams.journal.record(event);
        streams.open.retain(|stream| stream.upgrade().inspect(|open| open.push(event)).is_some());
        drop(streams);
        log!(INFO, "{event}");
    }

    pub fn history(&self) -> History {
        let journal = lock(&self.0).journal.clone();
        journal.into_history()
    }
}

impl Subscription {
    fn push(&self, event: Event) {
        let mut events = lock(&self.events);
        let has_room = events.len() < BACKLOG || matches!(event, Event::DeviceFailed(_));
        match events.back_mut() {
            _ if has_room => events.push_back(event),
            Some(Event::Lost { count }) => *count += 1,
            _ => events.push_back(Event::Lost { count: 1 }),
        }
        self.signal.raise();
        self.waiter.wake();
    }

    pub fn pop(&self) -> Option<Event> {
        let mut events = lock(&self.events);
        let event = events.pop_front();
        if events.is_empty() {
            self.signal.clear();
        }
        event
    }
}

impl Event {
    /// The name by which [snapshots](crate::status::Incident::kind) and the `mthca` command's JSON
    /// know this kind of event, such as `port_down`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::PortActive { .. } => "port_active",
            Self::PortDown { .. } => "port_down",
            Self::LidChanged { .. } => "lid_changed",
            Self::PkeysChanged { .. } => "pkeys_changed",
            Self::SubnetManagerChanged { .. } => "subnet_manager_changed",
            Self::ClientReregister { .. } => "client_reregister",
            Self::QueuePair { event, .. } => match event {
                QueuePairEvent::CommunicationEstablished => "communication_established",
                QueuePairEvent::Disconnected => "disconnected",
                QueuePairEvent::Drained => "drained",
                QueuePairEvent::PathMigrated => "path_migrated",
                QueuePairEvent::PathMigrationFailed => "path_migration_failed",
                QueuePairEvent::LastReceive => "last_receive",
                QueuePairEvent::InvalidRequest => "invalid_request",
                QueuePairEvent::AccessViolation => "access_violation",
                QueuePairEvent::Fatal => "queue_pair_fatal",
            },
            Self::CompletionQueueError { .. } => "completion_queue_error",
            Self::SharedReceiveQueueLow { .. } => "shared_receive_queue_low",
            Self::SharedReceiveQueueError { .. } => "shared_receive_queue_error",
            Self::EventQueueError { .. } => "event_queue_error",
            Self::DeviceFailed(_) => "device_failed",
            Self::Lost { .. } => "lost",
            Self::RemovalRequested => "removal_requested",
        }
    }
}

impl Entry for Event {
    fn kind(&self) -> &'static str {
        self.kind()
    }

    fn port(&self) -> Option<u8> {
        match *self {
            Self::PortActive { port }
            | Self::PortDown { port }
            | Self::LidChanged { port }
            | Self::PkeysChanged { port }
            | Self::SubnetManagerChanged { port }
            | Self::ClientReregister { port } => Some(port),
            _ => None,
        }
    }

    fn queue_pair(&self) -> Option<u32> {
        if let Self::QueuePair { number, .. } = *self { Some(number) } else { None }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PortActive { port } => write!(f, "port {port} is active"),
            Self::PortDown { port } => write!(f, "port {port} is down"),
            Self::LidChanged { port } => write!(f, "port {port} has a new LID"),
            Self::PkeysChanged { port } => write!(f, "port {port} has new P_Keys"),
            Self::SubnetManagerChanged { port } => {
                write!(f, "port {port} has a new subnet manager")
            }
            Self::ClientReregister { port } => {
                write!(f, "port {port}'s clients must register again")
            }
            Self::QueuePair { number, event } => write!(f, "queue pair {number:#x}: {event:?}"),
            Self::CompletionQueueError { number } => {
                write!(f, "completion queue {number:#x} has failed")
            }
            Self::SharedReceiveQueueLow { number } => {
                write!(f, "shared receive queue {number:#x} is low")
            }
            Self::SharedReceiveQueueError { number } => {
                write!(f, "shared receive queue {number:#x} has failed")
            }
            Self::EventQueueError { kind } if EventType(*kind) == EventType::EqOverflow => {
                f.write_str("the card's event queue has overflowed")
            }
            Self::EventQueueError { kind } => {
                write!(f, "the card wrote an impossible event of kind {kind:#04x}")
            }
            Self::DeviceFailed(fault) => write!(f, "the card has failed: {fault}"),
            Self::Lost { count } => write!(f, "{count} events were lost"),
            Self::RemovalRequested => f.write_str("the kernel asks for the card to be released"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_reader_learns_what_it_lost_and_still_gets_one_fatal_event() {
        let subscribers = Subscribers::default();
        let stream = subscribers.subscribe().unwrap();
        (0..BACKLOG + 5).for_each(|_| subscribers.publish(Event::PortDown { port: 1 }));
        (0..2).for_each(|_| subscribers.publish(Event::DeviceFailed(Fault::Gone)));

        let rest: Vec<Event> = std::iter::from_fn(|| stream.pop()).skip(BACKLOG).collect();
        assert_eq!(rest, [Event::Lost { count: 5 }, Event::DeviceFailed(Fault::Gone)]);
        assert!(!stream.signal.clear());
        assert_eq!(subscribers.subscribe().unwrap().pop(), Some(Event::DeviceFailed(Fault::Gone)));
    }
}

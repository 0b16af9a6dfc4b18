//! Asynchronous events, and their way to the application.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use super::tasks::Waiter;
use crate::error::{Fault, Result};
use crate::platform::Signal;
use crate::platform::sync::lock;

/// Events that a stream keeps for a slow reader.
const BACKLOG: usize = 1024;

/// Something that happened apart from any request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields name the port or the queue concerned")]
pub enum Event {
    /// The port now carries data.
    PortActive { port: u8 },
    /// The port's link is gone.
    PortDown { port: u8 },
    /// A subnet manager has given the port another LID.
    LidChanged { port: u8 },
    /// A subnet manager has changed the port's P_Key table.
    PkeysChanged { port: u8 },
    /// The port's subnet manager is at another address.
    SubnetManagerChanged { port: u8 },
    /// The subnet manager has forgotten what was registered with it, such as multicast joins.
    ClientReregister { port: u8 },
    /// Something has happened to a queue pair.
    QueuePair { number: u32, event: QueuePairEvent },
    /// A completion queue has overrun, or the card could not write to it.
    CompletionQueueError { number: u32 },
    /// A shared receive queue has fallen below [its limit](crate::SharedReceiveQueue::arm).
    SharedReceiveQueueLow { number: u32 },
    /// A shared receive queue has failed.
    SharedReceiveQueueError { number: u32 },
    /// The card wrote an event that cannot be true, with this code for its kind, so a true one may be
    /// lost. The device goes on working. Until a completion queue has had its next event, whoever
    /// sleeps on it is woken every 10 ms, and so misses no completion.
    EventQueueError { kind: u8 },
    /// The card has failed. This is a stream's last event.
    DeviceFailed(Fault),
    /// This many events were dropped here, as the stream was not read.
    Lost { count: u64 },
}

/// What has happened to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QueuePairEvent {
    /// The peer's first packet came before its word that an accepted connection is ready.
    CommunicationEstablished,
    /// The peer has closed its [connection](crate::Connection). It is in the error state.
    Disconnected,
    /// Its send queue has [drained](crate::SendQueue::drain).
    Drained,
    /// Its alternate path is now its path.
    PathMigrated,
    /// The peer tried to move to a path that is not its alternate one.
    PathMigrationFailed,
    /// It is in the error state, and will take no more receives from its shared receive queue.
    LastReceive,
    /// The peer's request was invalid. It is in the error state.
    InvalidRequest,
    /// The peer's request broke the rules of access. It is in the error state.
    AccessViolation,
    /// It is in the error state, for a cause that no completion could report.
    Fatal,
}

/// One stream's events.
pub struct Subscription {
    events: Mutex<VecDeque<Event>>,
    /// Raised for as long as there are any.
    pub signal: Signal,
    pub waiter: Waiter,
}

#[derive(Default)]
pub struct Subscribers(Mutex<Streams>);

#[derive(Default)]
struct Streams {
    open: Vec<Weak<Subscription>>,
    fatal: Option<Event>,
}

impl Subscribers {
    pub fn subscribe(&self) -> Result<Arc<Subscription>> {
        let (events, waiter) = Default::default();
        let subscription = Arc::new(Subscription { events, signal: Signal::new()?, waiter });
        let mut streams = lock(&self.0);
        streams.fatal.inspect(|&fatal| subscription.push(fatal));
        streams.open.retain(|stream| stream.strong_count() > 0);
        streams.open.push(Arc::downgrade(&subscription));
        Ok(subscription)
    }

    pub fn publish(&self, event: Event) {
        let mut streams = lock(&self.0);
        if streams.fatal.is_some() {
            return;
        }
        streams.fatal = Some(event).filter(|event| matches!(event, Event::DeviceFailed(_)));
        streams.open.iter().filter_map(Weak::upgrade).for_each(|stream| stream.push(event));
        drop(streams);
        tracing::info!("{event}");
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
            Self::EventQueueError { kind } => {
                write!(f, "the card wrote an impossible event of kind {kind:#04x}")
            }
            Self::DeviceFailed(fault) => write!(f, "the card has failed: {fault}"),
            Self::Lost { count } => write!(f, "{count} events were lost"),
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

//! Asynchronous events: which context gets each of the card's events, and as what.

use std::collections::HashMap;
use std::ffi::c_int;
use std::pin::pin;
use std::ptr;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Wake, Waker};

use mthca::{Event, EventStream, QueuePairEvent};

use crate::abi::*;
use crate::card::{Card, lock};
use crate::context::Context;
use crate::cq::Cq;
use crate::errors::{remark, require};
use crate::event_queue::{EventQueue, EventSource, Look, take_event};
use crate::export::{export, version};
use crate::objects::Object;
use crate::qp::Qp;
use crate::srq::Srq;

/// An `ibv_async_event`, whose element is an object's address or a port's number.
#[derive(Clone, Copy)]
pub(crate) struct AsyncEvent {
    element: usize,
    event_type: u32,
}

/// Whose events a [`Subscription`] gets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    /// The card and its ports, for the context that has this file descriptor.
    Device(c_int),
    Qp(u32),
    Cq(u32),
    Srq(u32),
}

/// Passes on the card's events. It is the waker of its own stream, so it runs on the service thread.
pub(crate) struct Router {
    stream: Mutex<EventStream>,
    routes: Mutex<HashMap<Element, Route>>,
}

struct Route {
    /// The address that C knows the object by.
    object: usize,
    queue: Arc<EventQueue<AsyncEvent>>,
    source: Arc<EventSource>,
}

/// An object's place in the [`Router`].
pub(crate) struct Subscription {
    element: Element,
    card: &'static Card,
    pub queue: Arc<EventQueue<AsyncEvent>>,
    pub source: Arc<EventSource>,
}

impl Router {
    pub fn start(stream: EventStream) -> Arc<Self> {
        let router = Arc::new(Self { stream: Mutex::new(stream), routes: Mutex::default() });
        router.wake_by_ref();
        router
    }

    fn route(&self, event: Event) {
        let routes = lock(&self.routes);
        let to_one = |element, event_type| {
            if let Some(route) = routes.get(&element) {
                route.queue.push(AsyncEvent { element: route.object, event_type }, &route.source);
            }
        };
        let to_all = |port: u8, event_type| {
            for (_, route) in routes.iter().filter(|(of, _)| matches!(of, Element::Device(_))) {
                route.queue.push(AsyncEvent { element: port.into(), event_type }, &route.source);
            }
        };
        match event {
            Event::PortActive { port } => to_all(port, IBV_EVENT_PORT_ACTIVE),
            Event::PortDown { port } => to_all(port, IBV_EVENT_PORT_ERR),
            Event::LidChanged { port } => to_all(port, IBV_EVENT_LID_CHANGE),
            Event::PkeysChanged { port } => to_all(port, IBV_EVENT_PKEY_CHANGE),
            Event::SubnetManagerChanged { port } => to_all(port, IBV_EVENT_SM_CHANGE),
            Event::ClientReregister { port } => to_all(port, IBV_EVENT_CLIENT_REREGISTER),
            // Linux also tells a program of a removal by this event (`ib_uverbs_free_hw_resources`).
            Event::DeviceFailed(_) | Event::RemovalRequested => {
                remark(event);
                to_all(0, IBV_EVENT_DEVICE_FATAL);
            }
            Event::QueuePair { number, event } => {
                type_of(event).into_iter().for_each(|known| to_one(Element::Qp(number), known));
            }
            Event::CompletionQueueError { number } => to_one(Element::Cq(number), IBV_EVENT_CQ_ERR),
            Event::SharedReceiveQueueLow { number } => {
                to_one(Element::Srq(number), IBV_EVENT_SRQ_LIMIT_REACHED);
            }
            Event::SharedReceiveQueueError { number } => {
                to_one(Element::Srq(number), IBV_EVENT_SRQ_ERR);
            }
            // libibverbs has no event for the loss of events. Linux would log it.
            _ => remark(event),
        }
    }
}

impl Wake for Router {
    fn wake(self: Arc<Self>) {
        let (mut stream, waker) = (lock(&self.stream), Waker::from(Arc::clone(&self)));
        let mut task = task::Context::from_waker(&waker);
        while let Poll::Ready(Some(event)) = pin!(stream.next_event()).poll(&mut task) {
            self.route(event);
        }
    }
}

fn type_of(event: QueuePairEvent) -> Option<u32> {
    Some(match event {
        QueuePairEvent::CommunicationEstablished => IBV_EVENT_COMM_EST,
        QueuePairEvent::Drained => IBV_EVENT_SQ_DRAINED,
        QueuePairEvent::PathMigrated => IBV_EVENT_PATH_MIG,
        QueuePairEvent::PathMigrationFailed => IBV_EVENT_PATH_MIG_ERR,
        QueuePairEvent::LastReceive => IBV_EVENT_QP_LAST_WQE_REACHED,
        QueuePairEvent::InvalidRequest => IBV_EVENT_QP_REQ_ERR,
        QueuePairEvent::AccessViolation => IBV_EVENT_QP_ACCESS_ERR,
        QueuePairEvent::Fatal => IBV_EVENT_QP_FATAL,
        _ => return None,
    })
}

impl Subscription {
    /// A subscription that gets nothing until it is [started](Self::start).
    pub fn new(card: &'static Card, queue: &Arc<EventQueue<AsyncEvent>>, element: Element) -> Self {
        Self { element, card, queue: Arc::clone(queue), source: Arc::default() }
    }

    /// Like [`new`](Self::new), for an object of `context`.
    pub fn of(context: &Context, element: Element) -> Self {
        Self::new(context.card, &context.events.queue, element)
    }

    /// Starts to queue the element's events, each of which points to `object`.
    pub fn start<C>(&self, object: *mut C) {
        // The card reuses numbers, so the events of an earlier object must be out of the way.
        self.card.router.wake_by_ref();
        let (queue, source) = (Arc::clone(&self.queue), Arc::clone(&self.source));
        let route = Route { object: object.expose_provenance(), queue, source };
        lock(&self.card.router.routes).insert(self.element, route);
    }

    /// Drops the events that the program has not taken, and any later ones.
    pub fn stop(&self) {
        self.queue.withdraw(&self.source);
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.stop();
        // A new object may have the number already.
        let mut routes = lock(&self.card.router.routes);
        if routes.get(&self.element).is_some_and(|route| Arc::ptr_eq(&route.source, &self.source)) {
            routes.remove(&self.element);
        }
    }
}

/// Takes a context's next event, and waits for one unless `async_fd` is non-blocking.
///
/// # Safety
/// `event` must be null or valid for writing.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ibv_get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    take_event(move || {
        require(!event.is_null())?;
        let queue = &Context::find(context)?.events.queue;
        let Some(AsyncEvent { element, event_type }) = queue.pop() else {
            return Ok(Look::Empty(queue.descriptor()));
        };
        // A port's number is the low half of the union, as the machine is little-endian.
        let element = ibv_async_event_element { qp: ptr::with_exposed_provenance_mut(element) };
        // SAFETY: the caller's promise.
        unsafe { event.write(ibv_async_event { element, event_type }) };
        Ok(Look::Taken)
    })
}
version!("IBVERBS_1.1", ibv_get_async_event);

export! {
    /// Acknowledges an event, so that its object can be destroyed.
    "IBVERBS_1.1" unsafe fn ibv_ack_async_event(event: *mut ibv_async_event) {
        // SAFETY: the event came from `ibv_get_async_event`, so its type says what its element is.
        // That object's destruction waits for this call.
        let events = unsafe {
            let Some(&ibv_async_event { element, event_type }) = event.as_ref() else { return };
            match event_type {
                IBV_EVENT_CQ_ERR => &Object::<Cq>::trusted(element.cq).events,
                IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
                    &Object::<Srq>::trusted(element.srq).events
                }
                IBV_EVENT_QP_FATAL..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_QP_LAST_WQE_REACHED => {
                    &Object::<Qp>::trusted(element.qp).events
                }
                _ => return,
            }
        };
        // The object may be freed as soon as the count falls, so the count is kept alive apart.
        Arc::clone(&events.source).acknowledge(1);
    }
}

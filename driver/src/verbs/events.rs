//! The stream of a device's asynchronous events.

use std::fmt;
use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::Context;
use crate::hca::{Counted, Event, HandleKind, Subscription};
use crate::platform::Deadline;

/// A device's asynchronous events, from the moment that [`Device::events`](crate::Device::events)
/// made the stream, or [since the device was opened](crate::OpenOptions::early_events). Every
/// stream gets every event.
///
/// The stream's file descriptor is readable for as long as there is an event to take.
#[doc(alias("ibv_get_async_event", "async_fd"))]
pub struct EventStream {
    subscription: Arc<Subscription>,
    /// Whether [`Event::DeviceFailed`] has been taken, after which `next_event` does not wait.
    has_ended: bool,
    context: Arc<Context>,
    _counted: Option<Counted>,
}

impl EventStream {
    pub(crate) fn new(context: &Arc<Context>, subscription: Arc<Subscription>) -> Self {
        let _counted = context.count(HandleKind::EventStream);
        Self { subscription, has_ended: false, context: Arc::clone(context), _counted }
    }

    /// Takes the next event, if there is one.
    pub fn poll(&mut self) -> Option<Event> {
        let event = self.subscription.pop();
        self.has_ended |= matches!(event, Some(Event::DeviceFailed(_)));
        event
    }

    /// Sleeps until there is an event and returns it, or returns `None` after `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Option<Event> {
        let hca = Arc::clone(&self.context.hca);
        let platform = hca.platform();
        let deadline = Deadline::after(platform, timeout);
        loop {
            match (self.poll(), deadline.remaining()) {
                (None, Some(left)) => platform.wait(&[&self.subscription.signal], left),
                (event, _) => return event,
            }
        }
    }

    /// Waits for the next event, or gives `None` once [`Event::DeviceFailed`] has been taken.
    /// Dropping the future loses no event.
    pub async fn next_event(&mut self) -> Option<Event> {
        poll_fn(|context| {
            self.subscription.waiter.register(context.waker(), &self.context.hca.wake_queue);
            match self.poll() {
                None if !self.has_ended => Poll::Pending,
                event => Poll::Ready(event),
            }
        })
        .await
    }
}

/// Drops the registered waker on this thread. Otherwise the service loop could be the last owner of
/// the subscription, and would run the waker's destructor, which is the application's code, under a
/// lock.
impl Drop for EventStream {
    fn drop(&mut self) {
        self.subscription.waiter.forget();
    }
}

impl AsRawFd for EventStream {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl AsFd for EventStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.subscription.signal.as_fd()
    }
}

impl fmt::Debug for EventStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventStream").finish_non_exhaustive()
    }
}

//! The stream of a device's asynchronous events.

use std::fmt;
use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::Context;
use crate::hca::{Event, Subscription};
use crate::platform::Deadline;

/// A device's events, from the moment that [`Device::events`](crate::Device::events) made it, or
/// [from the open](crate::OpenOptions::early_events). Every stream gets all of them.
///
/// Its file descriptor is readable for as long as there is an event to take.
pub struct EventStream {
    subscription: Arc<Subscription>,
    has_ended: bool,
    context: Arc<Context>,
}

impl EventStream {
    pub(crate) fn new(context: &Arc<Context>, subscription: Arc<Subscription>) -> Self {
        Self { subscription, has_ended: false, context: Arc::clone(context) }
    }

    /// The next event, if there is one.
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

    /// Finishes with the next event, or with `None` once [`Event::DeviceFailed`] has been taken.
    /// Dropping the future loses none.
    pub async fn next_event(&mut self) -> Option<Event> {
        poll_fn(|context| {
            self.subscription.waiter.register(context.waker(), &self.context.hca.tasks);
            match self.poll() {
                None if !self.has_ended => Poll::Pending,
                event => Poll::Ready(event),
            }
        })
        .await
    }
}

/// Or the service loop could be the one to drop the waker, under a lock.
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

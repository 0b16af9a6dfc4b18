//! The stream of a device's asynchronous events.

use std::fmt;
use std::future::poll_fn;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::Context;
use crate::hca::{Event, Subscription};
use crate::platform::Deadline;

/// A device's events, from the moment that [`Device::events`](crate::Device::events) made it, or
/// [from the open](crate::OpenOptions::early_events). Every stream gets all of them.
///
/// Its descriptor is readable for as long as there is an event to take.
pub struct EventStream {
    subscription: Arc<Subscription>,
    context: Arc<Context>,
}

impl EventStream {
    pub(crate) fn new(context: &Arc<Context>, subscription: Arc<Subscription>) -> Self {
        Self { subscription, context: Arc::clone(context) }
    }

    /// The next event, if there is one.
    pub fn poll(&mut self) -> Option<Event> {
        self.subscription.pop()
    }

    /// Sleeps until there is an event and returns it, or returns `None` after `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Option<Event> {
        let platform = self.context.hca.platform();
        let deadline = Deadline::after(platform, timeout);
        loop {
            match (self.subscription.pop(), deadline.remaining()) {
                (None, Some(left)) => platform.wait(&[&self.subscription.signal], left),
                (event, _) => return event,
            }
        }
    }

    /// Finishes with the next event. Dropping the future loses none.
    pub async fn next_event(&mut self) -> Event {
        poll_fn(|context| {
            self.subscription.waiter.register(context.waker(), &self.context.hca.tasks);
            self.subscription.pop().map_or(Poll::Pending, Poll::Ready)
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

//! A result that the service loop gives and the application waits for, as a future or asleep.

use std::sync::{Arc, Mutex};
use std::task::{Poll, Wake, Waker};
use std::time::Duration;

use super::local::LocalPort;
use crate::error::Result;
use crate::platform::sync::lock;
use crate::platform::{Deadline, Platform, Signal};

pub struct Promise<T>(Mutex<State<T>>);

struct State<T> {
    value: Option<T>,
    is_kept: bool,
    waker: Option<Waker>,
}

struct Sleeper(Signal);

impl<T> Promise<T> {
    /// Only the first value counts.
    pub fn keep(&self, value: T, local: &mut LocalPort) {
        let mut state = lock(&self.0);
        if !std::mem::replace(&mut state.is_kept, true) {
            state.value = Some(value);
            local.wakers.extend(state.waker.take());
        }
    }

    pub fn is_kept(&self) -> bool {
        lock(&self.0).is_kept
    }

    /// Gives the value once.
    pub fn poll(&self, waker: &Waker) -> Poll<T> {
        // Cloning and dropping a waker run the application's code, so neither is under the lock.
        let mut spare = Some(waker.clone());
        let mut state = lock(&self.0);
        let value = state.value.take();
        if value.is_none() {
            std::mem::swap(&mut state.waker, &mut spare);
        }
        drop(state);
        value.map_or(Poll::Pending, Poll::Ready)
    }

    /// For a waiter that gives up. Its waker may own a descriptor, or a whole task.
    pub fn forget_waker(&self) {
        let waker = lock(&self.0).waker.take();
        drop(waker);
    }
}

impl<T> Default for Promise<T> {
    fn default() -> Self {
        Self(Mutex::new(State { value: None, is_kept: false, waker: None }))
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.0.raise();
    }
}

/// Polls, and sleeps until woken, until there is a value or `timeout` has passed.
pub fn block_on<T>(
    platform: &dyn Platform,
    timeout: Duration,
    mut poll: impl FnMut(&Waker) -> Poll<T>,
) -> Result<Option<T>> {
    let deadline = Deadline::after(platform, timeout);
    let sleeper = Arc::new(Sleeper(Signal::new()?));
    let waker = Waker::from(Arc::clone(&sleeper));
    loop {
        match (poll(&waker), deadline.remaining()) {
            (Poll::Ready(value), _) => return Ok(Some(value)),
            (Poll::Pending, None) => return Ok(None),
            (Poll::Pending, Some(left)) => platform.wait(&[&sleeper.0], left),
        }
        sleeper.0.clear();
    }
}

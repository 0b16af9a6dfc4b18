//! Waking the application's futures.
//!
//! A waker runs the application's code, which may call back into the driver. So only the service
//! loop calls one, once it has let go of every lock that such a call could want.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use crate::platform::Signal;
use crate::platform::sync::lock;

/// The tasks of one card that are due to be woken.
pub struct Tasks {
    state: Mutex<State>,
    /// Starts a step of the service loop.
    interrupt: Arc<Signal>,
}

#[derive(Default)]
struct State {
    due: Vec<Waker>,
    /// Whether a step is under way, which will wake them anyway.
    is_stepping: bool,
}

/// The task that waits for one thing, if any.
#[derive(Default)]
pub struct Waiter(Mutex<Option<(Waker, Arc<Tasks>)>>);

impl Tasks {
    pub(super) fn new(interrupt: &Arc<Signal>) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), interrupt: Arc::clone(interrupt) })
    }

    /// Runs a step of the service loop, and then wakes the tasks that are due.
    pub fn wake_after<T>(&self, step: impl FnOnce() -> T) -> T {
        lock(&self.state).is_stepping = true;
        let result = step();
        let State { due, .. } = mem::take(&mut *lock(&self.state));
        wake_all(due);
        result
    }
}

impl Waiter {
    /// Takes the place of any earlier one.
    pub fn register(&self, waker: &Waker, tasks: &Arc<Tasks>) {
        let task = (waker.clone(), Arc::clone(tasks));
        let earlier = lock(&self.0).replace(task);
        drop(earlier);
    }

    pub fn wake(&self) {
        let Some((waker, tasks)) = lock(&self.0).take() else { return };
        let mut state = lock(&tasks.state);
        state.due.push(waker);
        if !state.is_stepping {
            tasks.interrupt.raise();
        }
    }

    /// Lets go of the task now, where the caller holds no lock.
    pub fn forget(&self) {
        let earlier = lock(&self.0).take();
        drop(earlier);
    }
}

/// One that panics takes neither the others nor the service loop with it.
pub fn wake_all(wakers: Vec<Waker>) {
    for waker in wakers {
        // The panic hook has reported it.
        let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
    }
}

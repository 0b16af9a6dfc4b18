//! How events reach the threads that poll completion queues.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use super::tasks::Waiter;
use super::{Event, Hca};
use crate::error::Result;
use crate::platform::Signal;
use crate::platform::sync::lock;
use crate::ring::alerts::{Alert, Alerts};
use crate::ring::arming::Sequence;

/// What the service loop knows of a completion queue. It keeps nothing on the card alive.
#[derive(Default)]
pub struct CqWatch {
    pub alerts: Arc<Alerts>,
    pub waiter: Waiter,
    pub(super) sequence: Sequence,
    /// Made at the first sleep, so that a queue which is only polled takes no descriptor.
    wake: Mutex<Option<Arc<Signal>>>,
}

#[derive(Default)]
pub struct Watches(Mutex<State>);

#[derive(Default)]
struct State {
    by_number: HashMap<u32, Arc<CqWatch>>,
    /// Queues that may have lost an event. The card gives one that has no more, and no other driver
    /// shows how to mend that. The next event clears a queue.
    suspects: HashSet<u32>,
}

impl Hca {
    /// If the card has failed, tells every completion queue and event stream, and returns `true`.
    pub fn announce_failure(&self) -> bool {
        let Some(stopped) = self.firmware.stopped() else { return false };
        let alert = if stopped.cut_off { Alert::CutOff } else { Alert::Failed };
        lock(&self.watches.0).by_number.values().for_each(|watch| watch.alert(alert));
        self.subscribers.publish(Event::DeviceFailed(stopped.fault));
        true
    }
}

impl CqWatch {
    /// Raised by every event and alert from now on.
    pub fn signal(&self) -> Result<Arc<Signal>> {
        let mut wake = lock(&self.wake);
        match &*wake {
            Some(signal) => Ok(Arc::clone(signal)),
            None => Ok(Arc::clone(wake.insert(Arc::new(Signal::new()?)))),
        }
    }

    pub fn wake(&self) {
        self.waiter.wake();
        if let Some(signal) = &*lock(&self.wake) {
            signal.raise();
        }
    }

    fn alert(&self, alert: Alert) {
        self.alerts.raise(alert);
        self.wake();
    }
}

impl Watches {
    pub(super) fn add(&self, number: u32) -> Arc<CqWatch> {
        let watch = Arc::new(CqWatch::default());
        lock(&self.0).by_number.insert(number, Arc::clone(&watch));
        watch
    }

    pub(super) fn remove(&self, number: u32) {
        let mut state = lock(&self.0);
        state.by_number.remove(&number);
        state.suspects.remove(&number);
    }

    /// `None` if there is no such queue. One is watched until its last event has been read.
    pub(super) fn completion_event(&self, number: u32) -> Option<()> {
        let mut state = lock(&self.0);
        state.suspects.remove(&number);
        state.by_number.get(&number).map(|watch| watch.sequence.advance(|| watch.wake()))
    }

    /// Likewise.
    pub(super) fn overrun(&self, number: u32) -> Option<()> {
        lock(&self.0).by_number.get(&number).map(|watch| watch.alert(Alert::Overrun))
    }

    pub(super) fn suspect_all(&self) {
        let state = &mut *lock(&self.0);
        state.suspects.extend(state.by_number.keys());
    }

    pub fn has_suspects(&self) -> bool {
        !lock(&self.0).suspects.is_empty()
    }

    /// Has their sleepers look for themselves.
    pub fn wake_suspects(&self) {
        let State { by_number, suspects } = &*lock(&self.0);
        suspects.iter().filter_map(|number| by_number.get(number)).for_each(|watch| watch.wake());
    }
}

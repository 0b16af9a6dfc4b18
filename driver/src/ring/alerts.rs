//! The one word in which other threads ask a poller to leave its fast path.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::platform::sync::AtomicU32;

#[derive(Clone, Copy)]
pub enum Alert {
    /// The inbox has notes.
    Notes = 1,
    /// The poller's own: destroyed queues still have requests to hand back.
    Retiring = 2,
    /// The card has stopped writing to this queue.
    Overrun = 4,
    /// The card has failed, and can no longer reach any memory.
    CutOff = 8,
    /// The card has failed, and may still reach memory.
    Failed = 16,
    /// The poller's own: Tavor has failed a chain of requests with one CQE.
    Chain = 32,
}

#[derive(Default)]
pub struct Alerts(AtomicU32);

impl Alerts {
    #[inline(always)]
    pub fn any(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    pub fn is_raised(&self, alert: Alert) -> bool {
        self.0.load(Acquire) & alert as u32 != 0
    }

    pub fn raise(&self, alert: Alert) {
        self.0.fetch_or(alert as u32, Release);
    }

    pub fn lower(&self, alert: Alert) {
        self.0.fetch_and(!(alert as u32), Relaxed);
    }
}

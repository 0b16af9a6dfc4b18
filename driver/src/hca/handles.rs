//! Counts the application's handles of a card, so that a refused open can name what holds the card.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Hca;

/// The kinds of handle that are counted. Channels, streams and the like are made of these.
#[derive(Clone, Copy)]
pub enum HandleKind {
    Device,
    EventStream,
    Listener,
    QueuePair,
    SharedReceiveQueue,
    CompletionQueue,
    Registration,
    ProtectionDomain,
}

/// The name of each [`HandleKind`], in the order of its variants.
const NAMES: [&str; 8] = [
    "device handle",
    "event stream",
    "listener",
    "queue pair",
    "shared receive queue",
    "completion queue",
    "memory registration",
    "protection domain",
];

#[derive(Default)]
pub(super) struct HandleCounts([AtomicUsize; NAMES.len()]);

/// Counts as one handle until it is dropped. A clone counts as another.
pub struct Counted {
    kind: HandleKind,
    counts: Arc<HandleCounts>,
}

impl Hca {
    pub fn count_handle(&self, kind: HandleKind) -> Counted {
        Counted::new(kind, &self.firmware.claim.handles)
    }
}

impl Counted {
    fn new(kind: HandleKind, counts: &Arc<HandleCounts>) -> Self {
        counts.0[kind as usize].fetch_add(1, Relaxed);
        Self { kind, counts: Arc::clone(counts) }
    }
}

impl Clone for Counted {
    fn clone(&self) -> Self {
        Self::new(self.kind, &self.counts)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.counts.0[self.kind as usize].fetch_sub(1, Relaxed);
    }
}

impl HandleCounts {
    /// The counts in words, such as "2 queue pairs and 1 listener", unless all are zero.
    pub fn describe(&self) -> Option<String> {
        let phrase = |(count, name): (&AtomicUsize, &str)| match count.load(Relaxed) {
            0 => None,
            1 => Some(format!("1 {name}")),
            count => Some(format!("{count} {name}s")),
        };
        let held: Vec<String> = self.0.iter().zip(NAMES).filter_map(phrase).collect();
        match &held[..] {
            [] => None,
            [only] => Some(only.clone()),
            [others @ .., last] => Some(format!("{} and {last}", others.join(", "))),
        }
    }
}

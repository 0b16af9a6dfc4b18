//! The thread that reads a fabric's sockets, and how it is woken and stopped.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::background;

/// How often a cable that waits for room is looked at, to see whether it has stalled.
pub(super) const RECHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Waits until one of `sources` is ready. It may return early, so the caller must look at each.
pub(super) fn wait(sources: &mut [PollFd], timeout: Option<Duration>) {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let _ = poll(sources, timeout.as_ref());
}

/// Wakes a reader thread, so that it looks at its cables again or stops.
#[derive(Clone)]
pub(super) struct Alarm(Arc<(OwnedFd, AtomicBool)>);

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new((eventfd, AtomicBool::new(false)))))
    }

    pub fn ring(&self) {
        // A write fails only if the count is at its limit, and the alarm is then ringing already.
        let _ = rustix::io::write(&self.0.0, &1u64.to_ne_bytes());
    }

    /// The source that [`wait`] watches for this alarm.
    pub fn source(&self) -> PollFd<'_> {
        PollFd::new(&self.0.0, PollFlags::IN)
    }

    /// Ends the ringing, if `source` has shown any.
    pub fn silence(&self, source: &PollFd) {
        if !source.revents().is_empty() {
            let _ = rustix::io::read(&self.0.0, &mut [0; 8]);
        }
    }

    pub fn asks_to_stop(&self) -> bool {
        self.0.1.load(Ordering::Acquire)
    }
}

/// A running reader thread. Dropping this asks the thread to stop, and waits for it.
pub(in crate::fabric) struct ReaderThread {
    alarm: Alarm,
    thread: Option<JoinHandle<()>>,
}

impl ReaderThread {
    /// Starts `run`, which must return once `alarm` asks it to stop.
    pub(super) fn start(alarm: Alarm, run: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        Ok(Self { alarm, thread: Some(background::spawn("mthca-cables", run)?) })
    }
}

impl Drop for ReaderThread {
    fn drop(&mut self) {
        self.alarm.0.1.store(true, Ordering::Release);
        self.alarm.ring();
        // If the thread panicked, its message has been printed already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

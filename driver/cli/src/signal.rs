//! Handling of Ctrl-C (SIGINT) and SIGTERM.
//!
//! A signal only sets a flag. Every long wait is cut into short slices and checks the flag between
//! them, so that the cards are closed in order before the process ends.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use mthca::{Error, Port, PortInfo};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::Result;

/// The length of one slice of a wait, and so the longest that a signal goes unnoticed.
const WAIT_SLICE: Duration = Duration::from_millis(100);

static RECEIVED: OnceLock<Arc<AtomicBool>> = OnceLock::new();

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// Makes SIGINT and SIGTERM set the flag instead of ending the process. A second Ctrl-C still ends
/// it.
pub fn catch() -> io::Result<()> {
    let received = Arc::default();
    if RECEIVED.set(Arc::clone(&received)).is_ok() {
        signal_hook::flag::register_conditional_default(SIGINT, Arc::clone(&received))?;
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::clone(&received))?;
        }
    }
    Ok(())
}

pub fn was_received() -> bool {
    RECEIVED.get().is_some_and(|received| received.load(Ordering::Relaxed))
}

/// Fails with [`Interrupted`] if a signal has been received.
pub fn check() -> Result<()> {
    if was_received() { Err(Interrupted.into()) } else { Ok(()) }
}

/// Calls `wait` with one slice of time after another, until it returns a value, `timeout` has
/// passed or a signal is received.
pub fn wait<T, E: Into<Box<dyn std::error::Error>>>(
    timeout: Duration,
    mut wait: impl FnMut(Duration) -> std::result::Result<Option<T>, E>,
) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        check()?;
        let found = wait(WAIT_SLICE).map_err(Into::into)?;
        if found.is_some() || start.elapsed() >= timeout {
            return Ok(found);
        }
    }
}

/// Sleeps, and returns `false` if a signal has ended the sleep.
pub fn sleep(duration: Duration) -> bool {
    let start = Instant::now();
    while let (Some(left), false) = (duration.checked_sub(start.elapsed()), was_received()) {
        thread::sleep(left.min(WAIT_SLICE));
    }
    !was_received()
}

/// Sleeps for at most one slice, and returns whether one of the `sources` is ready.
pub fn poll_one_slice(sources: &mut [PollFd<'_>]) -> io::Result<bool> {
    match poll(sources, Some(&Timespec { tv_sec: 0, tv_nsec: WAIT_SLICE.subsec_nanos().into() })) {
        Err(Errno::INTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}

/// Waits until `source` is ready for `events`, and returns whether that happened within `timeout`.
pub fn wait_ready(source: &impl AsFd, events: PollFlags, timeout: Duration) -> Result<bool> {
    let slice = |_| {
        poll_one_slice(&mut [PollFd::new(source, events)]).map(|is_ready| is_ready.then_some(()))
    };
    Ok(wait(timeout, slice)?.is_some())
}

/// Runs a blocking `call` that cannot be cut into slices, on another thread. After a signal, this
/// calls `cancel` again and again until `call` returns.
pub fn cancelling<T: Send>(call: impl FnOnce() -> T + Send, cancel: impl Fn()) -> Result<T> {
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let worker = scope.spawn(|| {
            let _running = running;
            call()
        });
        while ended.recv_timeout(WAIT_SLICE) == Err(mpsc::RecvTimeoutError::Timeout) {
            if was_received() {
                cancel();
            }
        }
        check().and(worker.join().map_err(|_| "a thread panicked".into()))
    })
}

/// Waits as [`Port::wait_active`] does, but a signal ends the wait. A timeout's error reports
/// the whole `timeout`, not the last slice.
pub fn wait_active(port: &Port, timeout: Duration) -> Result<PortInfo> {
    let mut obstacle = None;
    let active = wait(timeout, |slice| {
        let mut outcome = port.wait_active(slice);
        let Err(
            Error::LinkDown { waited, .. }
            | Error::NoSubnetManager { waited, .. }
            | Error::NeedsOpenSm { waited, .. },
        ) = &mut outcome
        else {
            return outcome.map(Some);
        };
        *waited = timeout;
        obstacle = outcome.err();
        Ok(None)
    })?;
    active.ok_or_else(|| obstacle.map_or("the port is not active".into(), Into::into))
}

//! Ctrl-C. It raises a flag, which every long wait looks at, so that the cards are closed in order.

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

/// The longest that a signal goes unnoticed.
const NAP: Duration = Duration::from_millis(100);

static STOP: OnceLock<Arc<AtomicBool>> = OnceLock::new();

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// From now on SIGINT and SIGTERM raise the flag, and do not end the process. A second Ctrl-C does.
pub fn catch() -> io::Result<()> {
    let stop = Arc::default();
    if STOP.set(Arc::clone(&stop)).is_ok() {
        signal_hook::flag::register_conditional_default(SIGINT, Arc::clone(&stop))?;
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::clone(&stop))?;
        }
    }
    Ok(())
}

pub fn has_come() -> bool {
    STOP.get().is_some_and(|stop| stop.load(Ordering::Relaxed))
}

pub fn check() -> Result<()> {
    if has_come() { Err(Interrupted.into()) } else { Ok(()) }
}

/// Calls `wait` with one nap after another, until it has something or `timeout` has passed.
pub fn wait<T, E: Into<Box<dyn std::error::Error>>>(
    timeout: Duration,
    mut wait: impl FnMut(Duration) -> std::result::Result<Option<T>, E>,
) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        check()?;
        let found = wait(NAP).map_err(Into::into)?;
        if found.is_some() || start.elapsed() >= timeout {
            return Ok(found);
        }
    }
}

/// Sleeps for a nap at most, and says whether one of the `sources` is ready.
pub fn nap_on(sources: &mut [PollFd<'_>]) -> io::Result<bool> {
    match poll(sources, Some(&Timespec { tv_sec: 0, tv_nsec: NAP.subsec_nanos().into() })) {
        Err(Errno::INTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}

/// Whether `source` became ready in time.
pub fn wait_ready(source: &impl AsFd, to: PollFlags, timeout: Duration) -> Result<bool> {
    let nap = |_| nap_on(&mut [PollFd::new(source, to)]).map(|is_ready| is_ready.then_some(()));
    Ok(wait(timeout, nap)?.is_some())
}

/// For a `call` that cannot be taken in naps. After Ctrl-C, `cancel` is repeated until it returns.
pub fn cancelling<T: Send>(call: impl FnOnce() -> T + Send, cancel: impl Fn()) -> Result<T> {
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let worker = scope.spawn(|| {
            let _running = running;
            call()
        });
        while ended.recv_timeout(NAP) == Err(mpsc::RecvTimeoutError::Timeout) {
            if has_come() {
                cancel();
            }
        }
        check().and(worker.join().map_err(|_| "a thread panicked".into()))
    })
}

/// As [`Port::wait_active`].
pub fn wait_active(port: &Port, timeout: Duration) -> Result<PortInfo> {
    let mut obstacle = None;
    let active = wait(timeout, |nap| {
        let mut outcome = port.wait_active(nap);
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

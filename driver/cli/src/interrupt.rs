//! Ctrl-C. It raises a flag, which every long wait looks at, so that the cards are closed in order.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use mthca::{Error, Port, PortInfo};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::Result;

/// The longest that a signal goes unnoticed.
const NAP: Duration = Duration::from_millis(100);

static STOP: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// Becomes true at SIGINT or SIGTERM, which then no longer end the process. A second Ctrl-C does.
pub fn stop_flag() -> io::Result<Arc<AtomicBool>> {
    signal_hook::flag::register_conditional_default(SIGINT, Arc::clone(&STOP))?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&STOP))?;
    }
    Ok(Arc::clone(&STOP))
}

pub fn check() -> Result<()> {
    if STOP.load(Ordering::Relaxed) { Err(Interrupted.into()) } else { Ok(()) }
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

/// Whether `source` became readable in time.
pub fn wait_readable(source: &impl AsFd, timeout: Duration) -> Result<bool> {
    let readable = wait(timeout, |nap| {
        let nap = Timespec { tv_sec: 0, tv_nsec: nap.subsec_nanos().into() };
        match poll(&mut [PollFd::new(source, PollFlags::IN)], Some(&nap)) {
            Ok(0) | Err(Errno::INTR) => Ok(None),
            other => other.map(Some),
        }
    });
    Ok(readable?.is_some())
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

//! Waiting without sleeping, until a timeout or Ctrl-C.

use std::thread;
use std::time::Duration;

use crate::{Result, interrupt};

const STEPS_PER_BURST: u32 = 256;

/// Repeats `step` until it returns true. A short wait reads no clock.
pub fn spin(timeout: Duration, mut step: impl FnMut() -> Result<bool>) -> Result<()> {
    let mut burst = || -> Result<Option<()>> {
        for _ in 0..STEPS_PER_BURST {
            if step()? {
                return Ok(Some(()));
            }
        }
        Ok(None)
    };
    interrupt::check()?;
    if burst()?.is_some() {
        return Ok(());
    }
    let done = interrupt::wait(timeout, |_| {
        // A simulated card may need this processor.
        thread::yield_now();
        burst()
    })?;
    done.ok_or_else(|| format!("the peer was silent for {timeout:?}").into())
}

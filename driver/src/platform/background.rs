//! Starts threads that take none of the application's Unix signals.

#![allow(unsafe_code)]

use std::thread::{Builder, JoinHandle};
use std::{io, mem, ptr};

/// The signals that a thread causes itself, which stay unblocked. Blocking one would only bypass
/// its handler, such as the one that reports a stack overflow.
const FAULTS: [libc::c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

/// Starts a thread with every signal blocked, apart from those that a thread causes itself.
///
/// The kernel gives a process's signal to any thread that has not blocked it, so a driver thread
/// could take one that the application means to `sigwait` for. The caller's mask is changed around
/// the spawn and inherited, so that the new thread never runs with the signals unblocked.
#[allow(clippy::missing_errors_doc, reason = "they are those of `std::thread`")]
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    // SAFETY: all zeroes is a valid `sigset_t`, and every pointer is to one of the two locals.
    let callers_mask = unsafe {
        let (mut blocked, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut blocked);
        for fault in FAULTS {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        before
    };
    let spawned = Builder::new().name(name.into()).spawn(run);
    // SAFETY: `callers_mask` is a valid signal set, and the pointer for the old mask may be null.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &callers_mask, ptr::null_mut()) };
    spawned
}

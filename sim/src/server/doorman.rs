//! Refuses clients while the card has an owner. They would otherwise wait, with no word of why.

use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use zerocopy::IntoBytes;

/// Time for the server to notice an owner that has just gone.
const GRACE: Duration = Duration::from_millis(500);
const ERROR_REPLY: u32 = 1 | 1 << 5;

/// When the card's owner came, if it has one. While it does, only the doorman accepts clients.
#[derive(Clone, Default)]
pub(super) struct Owner(Arc<Mutex<Option<Instant>>>);

impl Owner {
    pub fn arrive(&self) {
        self.since().get_or_insert_with(Instant::now);
    }

    pub fn leave(&self) {
        *self.since() = None;
    }

    fn since(&self) -> MutexGuard<'_, Option<Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) fn start(
    listener: UnixListener,
    owner: Owner,
    stopping: Arc<AtomicBool>,
) -> io::Result<()> {
    let watch = move || {
        while !stopping.load(Ordering::Acquire) {
            let in_the_way = owner.since().filter(|_| has_caller(&listener));
            thread::sleep(GRACE);
            // The lock keeps the server from accepting the same client.
            let still = owner.since();
            if in_the_way.is_some() && *still == in_the_way {
                let caller = listener.accept();
                drop(still);
                if let Err(error) = caller.and_then(|(stream, _)| refuse(stream)) {
                    tracing::debug!(%error, "a client has not heard that the card is busy");
                }
            }
        }
    };
    thread::Builder::new().name("mthca-doorman".into()).spawn(watch).map(drop)
}

fn has_caller(listener: &UnixListener) -> bool {
    poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// Answers the client's first request.
fn refuse(mut stream: UnixStream) -> io::Result<()> {
    stream.set_read_timeout(Some(GRACE))?;
    let mut id_and_command = 0u32;
    stream.read_exact(id_and_command.as_mut_bytes())?;
    let header = [id_and_command, 16, ERROR_REPLY, Errno::BUSY.raw_os_error() as u32];
    stream.write_all(header.as_bytes())
}

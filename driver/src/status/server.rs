//! The thread that answers on a card's status socket.
//!
//! It never reads from a reader and never waits for one. However many ask, it spends at most a tenth
//! of its time on snapshots, whose commands the service loop and the application may have to wait for.
//! The exception is a snapshot that takes over a second.

use std::collections::VecDeque;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown, send, shutdown};
use rustix::process::geteuid;

use super::{Observer, StatusSocket};
use crate::error::{Error, Result};
use crate::platform::sync::lock;
use crate::platform::{Signal, background, peer};

/// Each reader that has not taken its whole answer costs the application a descriptor. Beyond this
/// many, the one that came first is cut off.
const MOST_READERS: usize = 8;
/// A snapshot is given again for nine times as long as it took, and at least for this long.
const SHORTEST_REUSE: Duration = Duration::from_millis(20);
/// Without this limit, a process that was stopped in the middle of a snapshot would show it for hours.
const LONGEST_REUSE: Duration = Duration::from_secs(10);
/// The pause after each connection, which keeps a flood of them from taking a whole CPU.
const ACCEPT_PAUSE: Duration = Duration::from_millis(1);

/// Keeps the socket open until it is dropped.
pub struct StatusServer {
    shared: Arc<Shared>,
    thread: ThreadId,
}

struct Shared {
    listener: UnixListener,
    /// `None` once the card is closing. It is locked while a snapshot is taken.
    observer: Mutex<Option<Arc<Observer>>>,
    stop: Signal,
}

struct Server {
    shared: Arc<Shared>,
    readers: VecDeque<Reader>,
    /// The latest snapshot, and until when it is given again.
    latest: Option<(Arc<[u8]>, Instant)>,
}

struct Reader {
    stream: UnixStream,
    answer: Arc<[u8]>,
    sent: usize,
}

impl StatusServer {
    pub fn start(observer: &Arc<Observer>) -> Result<Self> {
        let listener = listen().map_err(Error::system("create the status socket"))?;
        let observer = Mutex::new(Some(Arc::clone(observer)));
        let shared = Arc::new(Shared { listener, observer, stop: Signal::new()? });
        let server = Server { shared: Arc::clone(&shared), readers: VecDeque::new(), latest: None };
        let thread = background::spawn("mthca-status", move || server.run());
        let thread = thread.map_err(Error::system("start the status thread"))?.thread().id();
        Ok(Self { shared, thread })
    }
}

fn listen() -> io::Result<UnixListener> {
    let address = SocketAddr::from_abstract_name(StatusSocket::new()?.name())?;
    let listener = UnixListener::bind_addr(&address)?;
    listener.set_nonblocking(true).map(|()| listener)
}

/// The thread is not joined. A reader can pass it a descriptor whose closing blocks, and that must
/// not keep the card open.
impl Drop for StatusServer {
    fn drop(&mut self) {
        // A child of `fork` may still have the socket, and would never answer on it.
        let _ = shutdown(&self.shared.listener, Shutdown::Both);
        self.shared.stop.raise();
        // A log subscriber that a snapshot calls may drop the card's last handle.
        if thread::current().id() != self.thread {
            lock(&self.shared.observer).take();
        }
    }
}

impl Server {
    fn run(mut self) {
        while !self.shared.stop.clear() {
            let accepted = self.shared.listener.accept();
            let is_idle =
                accepted.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
            accepted.into_iter().for_each(|(stream, _)| self.admit(stream));
            self.readers.retain_mut(Reader::send_more);
            if is_idle { self.sleep() } else { thread::sleep(ACCEPT_PAUSE) }
        }
    }

    fn admit(&mut self, stream: UnixStream) {
        if !peer::credentials(&stream).is_ok_and(|peer| [0, geteuid().as_raw()].contains(&peer.uid))
        {
            return;
        }
        let _ = shutdown(&stream, Shutdown::Read);
        if self.readers.len() == MOST_READERS {
            self.readers.pop_front();
        }
        let answer = self.answer();
        self.readers.push_back(Reader { stream, answer, sent: 0 });
    }

    fn answer(&mut self) -> Arc<[u8]> {
        let start = Instant::now();
        self.latest.take_if(|(_, until)| start >= *until);
        let (answer, _) = self.latest.get_or_insert_with(|| {
            let snapshot = lock(&self.shared.observer).as_deref().map(Observer::snapshot);
            let json = snapshot.and_then(|it| serde_json::to_vec(&it).ok()).unwrap_or_default();
            let reuse = (9 * start.elapsed()).clamp(SHORTEST_REUSE, LONGEST_REUSE);
            (json.into(), Instant::now() + reuse)
        });
        Arc::clone(answer)
    }

    /// Waits for a connection, for room to send, or for the end.
    fn sleep(&self) {
        let readers = self.readers.iter().map(|reader| PollFd::new(&reader.stream, PollFlags::OUT));
        let own = [
            PollFd::new(&self.shared.stop, PollFlags::IN),
            PollFd::new(&self.shared.listener, PollFlags::IN),
        ];
        if poll(&mut readers.chain(own).collect::<Vec<_>>(), None::<&Timespec>).is_err() {
            thread::sleep(ACCEPT_PAUSE);
        }
    }
}

impl Reader {
    /// Sends what the socket has room for, and returns whether more is to be sent later.
    fn send_more(&mut self) -> bool {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match send(&self.stream, &self.answer[self.sent..], flags) {
            Ok(len) => self.sent += len,
            Err(errno) => return errno == Errno::AGAIN,
        }
        self.sent < self.answer.len()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // Closing is not enough if the application has forked, and the child has the socket too.
        let _ = shutdown(&self.stream, Shutdown::Both);
    }
}

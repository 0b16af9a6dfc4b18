//! A byte stream over a reliable connection, with the manners of `TcpStream`.

#[cfg(any(feature = "tokio", feature = "futures-io"))]
mod async_io;
mod buffers;
mod listener;
mod reader;
mod state;
mod waiting;
mod writer;

use std::future::poll_fn;
use std::net::{Ipv6Addr, Shutdown, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

pub use self::buffers::BufferTransfer;
pub use self::listener::{StreamListener, StreamOpening, StreamRequest};
use self::state::{SharedState, StreamState};
use super::Channel;
use super::progress::WaitContext;
use super::waiters::Interest;
use crate::error::{Error, TransferError};
use crate::platform::sync::lock;

/// A byte stream over a reliable connection, on which protocols written for TCP run unchanged. Both
/// ends must be streams of this crate.
///
/// It implements [`Read`](io::Read) and [`Write`](io::Write), also through `&Stream`. The features
/// `tokio` and `futures-io` add those crates' `AsyncRead` and `AsyncWrite`. One task can wait to
/// read while another waits to write. Their `shutdown` and `close` shut down writing, and do not wait.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
/// # fn main() -> Result<(), Box<dyn std::error::Error>> { set_up!(pd, port, _cq);
/// use std::io::{Read, Write};
/// use mthca::transfer::{Stream, StreamListener};
///
/// port.set_ip_address([192, 0, 2, 1].into(), TIMEOUT)?;
/// let mut listener = StreamListener::bind(&pd.channel(&port), 7471)?;
/// let opening = Stream::start_connecting(&pd.channel(&port), "192.0.2.1:7471")?;
/// let (mut server, mut client) = (listener.accept()?, opening.wait()?);
///
/// client.write_all(b"hello")?;
/// client.shutdown(std::net::Shutdown::Write)?;
/// let mut text = String::new();
/// server.read_to_string(&mut text)?;
/// assert_eq!(text, "hello");
/// # Ok(()) }
/// ```
///
/// **Delivery.** Bytes that a write has accepted are delivered with no further call, even if the
/// stream is dropped, so `flush` does nothing. But no kernel outlives the process to do that. Before
/// exiting, [`drain`](Self::drain) a stream whose peer may be slow to read.
///
/// **Dropping** the last handle blocks until the peer's card has all that it has room for, for
/// at most 100 ms. The card's service thread delivers any rest, and keeps the card open meanwhile.
/// It gives up a peer that finishes no part or buffer for 60 s, or for the
/// [stall timeout](super::ChannelBuilder::stall_timeout).
///
/// **Errors.** A read gives every byte that has arrived, and then 0 only if none was lost. Each
/// `io::Error` holds an [`Error`] that names the cause.
///
/// | Kind | Cause |
/// |---|---|
/// | `BrokenPipe` | A write after the peer has closed, or after a shutdown |
/// | `ConnectionReset` | The peer has failed, or has closed with bytes unsent |
/// | `ConnectionAborted` | The peer's card no longer answers, or the stall timeout has passed |
/// | `NetworkDown` | Our card has failed |
/// | `InvalidData` | The peer has broken the protocol |
/// | `TimedOut`, `WouldBlock` | A timeout has passed, or a non-blocking call must wait. The stream goes on. |
#[doc(alias("TcpStream", "socket"))]
pub struct Stream(Arc<Handle>);

/// What a stream's clones share. Dropping it closes the stream.
struct Handle {
    state: Arc<SharedState>,
    context: WaitContext,
    blocking: Mutex<Blocking>,
    /// Whether the latest blocking read, or write, has moved bulk data.
    is_reading_bulk: AtomicBool,
    is_writing_bulk: AtomicBool,
    local_address: Option<SocketAddr>,
    peer_address: Option<SocketAddr>,
    peer_gid: Ipv6Addr,
}

/// How long the calls of `Read` and `Write` may wait.
#[derive(Clone, Copy, Default)]
struct Blocking {
    is_nonblocking: bool,
    read_timeout: Option<Duration>,
    write_timeout: Option<Duration>,
}

impl Stream {
    fn new(Channel { engine, context, .. }: Channel) -> Self {
        let connection = &engine.connection;
        Self(Arc::new(Handle {
            local_address: connection.local_address(),
            peer_address: connection.peer_address(),
            peer_gid: connection.peer_gid(),
            blocking: Mutex::default(),
            is_reading_bulk: AtomicBool::new(false),
            is_writing_bulk: AtomicBool::new(false),
            state: SharedState::new(*engine, Arc::clone(&context.port.context.hca)),
            context,
        }))
    }

    /// Another handle of the same stream, with the same timeouts. The stream closes when the last
    /// has been dropped. Of the tasks that wait to read, or to write, only the latest is woken.
    ///
    /// # Errors
    /// None. The signature is that of `TcpStream`.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(Arc::clone(&self.0)))
    }

    /// The IP address and port number of the peer, as it claims them.
    ///
    /// # Errors
    /// `AddrNotAvailable` if the connection was made to a GID.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.0.peer_address.ok_or_else(no_ip_address)
    }

    /// The IP address and port number of this end.
    ///
    /// # Errors
    /// As for [`peer_addr`](Self::peer_addr).
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_address.ok_or_else(no_ip_address)
    }

    /// How full the stream is. Its bytes travel as messages of one part each.
    pub fn occupancy(&self) -> super::Occupancy {
        let mut state = lock(&self.0.state.0);
        let StreamState { engine, writer, .. } = state::open(&mut state);
        super::Occupancy { unsent_bytes: writer.backlog_len(), ..engine.occupancy() }
    }

    /// The GID of the peer's port.
    pub fn peer_gid(&self) -> Ipv6Addr {
        self.0.peer_gid
    }

    /// Shuts down one direction or both, for every handle, and returns at once.
    ///
    /// After `Write`, the peer reads all that was written and then 0. After `Read`, reads give 0, and
    /// later calls throw away what the peer has sent, which the peer takes for delivered.
    ///
    /// # Errors
    /// None. The signature is that of `TcpStream`.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.change(|state| {
            state.reader.is_shut_down |= how != Shutdown::Write;
            state.writer.is_shut_down |= how != Shutdown::Read;
        });
        Ok(())
    }

    /// Sets how long a blocking read may wait before it gives `TimedOut`. `None`, the default, is
    /// without limit.
    ///
    /// # Errors
    /// `InvalidInput` for a timeout of zero.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        lock(&self.0.blocking).read_timeout = check_timeout(timeout)?;
        Ok(())
    }

    /// As [`set_read_timeout`](Self::set_read_timeout), for a blocking write.
    ///
    /// # Errors
    /// `InvalidInput` for a timeout of zero.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        lock(&self.0.blocking).write_timeout = check_timeout(timeout)?;
        Ok(())
    }

    /// The timeout of blocking reads.
    ///
    /// # Errors
    /// None. The signature is that of `TcpStream`.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(lock(&self.0.blocking).read_timeout)
    }

    /// The timeout of blocking writes.
    ///
    /// # Errors
    /// None. The signature is that of `TcpStream`.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(lock(&self.0.blocking).write_timeout)
    }

    /// Makes the calls of `Read` and `Write` give `WouldBlock` instead of waiting. An event loop then
    /// passes [`readable`](Self::readable) or [`writable`](Self::writable) to its
    /// [`Watch`](super::Watch), to be woken.
    ///
    /// # Errors
    /// None. The signature is that of `TcpStream`.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        lock(&self.0.blocking).is_nonblocking = nonblocking;
        Ok(())
    }

    /// Waits until a read would return at once: with bytes, the end or an error.
    pub async fn readable(&self) {
        let is_readable = |state: &mut StreamState| state.reader.fill(&mut state.engine).map(drop);
        poll_fn(|context| self.poll(Interest::Receive, context.waker(), is_readable)).await;
    }

    /// Waits until a write would return at once, having accepted some bytes or with an error.
    pub async fn writable(&self) {
        let is_writable =
            |state: &mut StreamState| state.writer.is_writable(&mut state.engine).then_some(());
        poll_fn(|context| self.poll(Interest::Send, context.waker(), is_writable)).await;
    }

    /// Waits until the peer's card has every byte that has been written. A peer that is behind must
    /// read first.
    ///
    /// # Errors
    /// Why the connection has ended, if that may have lost a byte.
    #[doc(alias = "SO_LINGER")]
    pub async fn drain(&self) -> io::Result<()> {
        let drained = poll_fn(|context| self.poll(Interest::Send, context.waker(), drained));
        drained.await.map_err(write_error)
    }

    /// As [`drain`](Self::drain), but it blocks as a write does.
    ///
    /// # Errors
    /// As for [`drain`](Self::drain), and `TimedOut` or `WouldBlock`.
    pub fn wait_drained(&self) -> io::Result<()> {
        self.block(Interest::Send, |state| Some(drained(state)?.map(|()| 0))).map(drop)
    }
}

fn drained(state: &mut StreamState) -> Option<Result<(), TransferError>> {
    state.writer.drained(&mut state.engine)
}

fn check_timeout(timeout: Option<Duration>) -> io::Result<Option<Duration>> {
    if timeout == Some(Duration::ZERO) {
        Err(Error::Invalid("a timeout of 0").into())
    } else {
        Ok(timeout)
    }
}

fn no_ip_address() -> io::Error {
    io::Error::new(
        io::ErrorKind::AddrNotAvailable,
        "it is addressed by GID and service ID, not by IP",
    )
}

fn read_error(error: TransferError) -> io::Error {
    Error::from(error).into()
}

fn write_error(error: TransferError) -> io::Error {
    match error {
        TransferError::Closed | TransferError::ShutDown => {
            io::Error::new(io::ErrorKind::BrokenPipe, Error::from(error))
        }
        _ => read_error(error),
    }
}

/// The condition of a read into `destination`.
fn read_into(
    destination: &mut [u8],
) -> impl FnMut(&mut StreamState) -> Option<Result<usize, TransferError>> {
    move |state| {
        let mut len = 0;
        state.reader.read(&mut state.engine, destination.len(), |bytes| {
            destination[len..][..bytes.len()].copy_from_slice(bytes);
            len += bytes.len();
        })
    }
}

impl io::Read for &Stream {
    fn read(&mut self, destination: &mut [u8]) -> io::Result<usize> {
        self.block(Interest::Receive, read_into(destination))
    }
}

impl io::Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.block(Interest::Send, |state| state.writer.write(&mut state.engine, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl io::Read for Stream {
    fn read(&mut self, destination: &mut [u8]) -> io::Result<usize> {
        (&*self).read(destination)
    }
}

impl io::Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.state.close();
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("peer_address", &self.0.peer_address)
            .field("peer_gid", &self.0.peer_gid)
            .finish_non_exhaustive()
    }
}

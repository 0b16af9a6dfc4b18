//! The names of status sockets, and finding and reading them.
//!
//! A socket is in Linux's abstract namespace, so it needs no writable folder and disappears however
//! its process ends. Its name is `mthca-status/PID/RANDOM`. The random part keeps others from taking
//! the name first. Whoever connects is sent one snapshot as JSON, and then the end of the stream.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{fs, process};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
use rustix::process::geteuid;

use super::Snapshot;
use crate::error::{Error, Result};
use crate::platform::peer;

const PREFIX: &str = "mthca-status/";
/// Anybody can make a socket with such a name, and must not be able to fill a reader's memory. This
/// is enough for a quarter of a million connections.
const LONGEST_ANSWER: usize = 128 << 20;

/// The [status socket](crate::OpenOptions::status_socket) of a card that some process has open.
///
/// ```no_run
/// # fn main() -> mthca::Result<()> {
/// for socket in mthca::status::StatusSocket::all()? {
///     let snapshot = socket.read(std::time::Duration::from_secs(5))?;
///     println!("{} has {} queue pairs", socket.process_id(), snapshot.queue_pairs.len());
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StatusSocket {
    process_id: u32,
    random: u64,
}

impl StatusSocket {
    /// The sockets in this network namespace, whoever owns them, in the order of their processes.
    ///
    /// # Errors
    /// [`Error::System`] if `/proc/net/unix` cannot be read.
    pub fn all() -> Result<Vec<Self>> {
        let table = fs::read("/proc/net/unix").map_err(Error::system("read /proc/net/unix"))?;
        let parse = |line: &str| {
            let name = line.split_whitespace().nth(7)?.strip_prefix('@')?;
            let (process_id, random) = name.strip_prefix(PREFIX)?.split_once('/')?;
            let random = u64::from_str_radix(random, 16).ok()?;
            Some(Self { process_id: process_id.parse().ok()?, random })
        };
        // The table has a line for each connection too.
        let found: BTreeSet<Self> =
            String::from_utf8_lossy(&table).lines().filter_map(parse).collect();
        Ok(found.into_iter().collect())
    }

    /// The process that has the card open, by the socket's name. Anybody can make a socket of any
    /// name, so only the process ID in the snapshot is sure.
    pub fn process_id(&self) -> u32 {
        self.process_id
    }

    /// Reads a snapshot. One that was taken for another reader just before may be given again.
    ///
    /// # Errors
    /// [`Error::System`], whose cause has one of these kinds:
    ///
    /// | Kind | Cause |
    /// |---|---|
    /// | `ConnectionRefused` | The card has been closed. |
    /// | `PermissionDenied` | The process is another user's. |
    /// | `TimedOut`, `WouldBlock` | The process is stopped, or too many are reading. |
    /// | `InvalidData`, `UnexpectedEof` | The answer is not a whole snapshot. |
    pub fn read(&self, timeout: Duration) -> Result<Snapshot> {
        self.ask(timeout).map_err(Error::system("read the card's status"))
    }

    fn ask(&self, timeout: Duration) -> io::Result<Snapshot> {
        let start = Instant::now();
        // A blocking connect would wait without end for a stopped process whose backlog is full.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        connect(&socket, &SocketAddrUnix::new_abstract_name(self.name().as_bytes())?)?;
        let mut stream = UnixStream::from(socket);
        let owner = peer::credentials(&stream)?;
        stream.set_nonblocking(false)?;

        let (mut answer, mut part) = (Vec::new(), vec![0; 64 << 10]);
        while answer.len() <= LONGEST_ANSWER {
            let left = timeout.checked_sub(start.elapsed()).filter(|left| !left.is_zero());
            let silence = || io::Error::new(ErrorKind::TimedOut, "the process does not answer");
            stream.set_read_timeout(Some(left.ok_or_else(silence)?))?;
            match stream.read(&mut part) {
                Ok(0) if answer.is_empty() && ![0, owner.uid].contains(&geteuid().as_raw()) => {
                    let text = format!("it is open only to user {} and root", owner.uid);
                    return Err(io::Error::new(ErrorKind::PermissionDenied, text));
                }
                Ok(0) if answer.is_empty() => return Err(ErrorKind::ConnectionRefused.into()),
                Ok(0) => {
                    let process_id = owner.pid.cast_unsigned();
                    return Ok(Snapshot { process_id, ..serde_json::from_slice(&answer)? });
                }
                Ok(len) => answer.extend(&part[..len]),
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock | ErrorKind::Interrupted => {}
                    // The card was closed while this connection waited to be accepted.
                    ErrorKind::ConnectionReset => return Err(ErrorKind::ConnectionRefused.into()),
                    _ => return Err(error),
                },
            }
        }
        Err(io::Error::new(ErrorKind::InvalidData, "the answer is too long"))
    }

    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { process_id: process::id(), random: getrandom::u64()? })
    }

    pub(super) fn name(&self) -> String {
        format!("{PREFIX}{}/{:016x}", self.process_id, self.random)
    }
}

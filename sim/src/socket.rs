//! Binding a server's Unix socket, and connecting to one.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// The longest path that fits in a socket's address.
const LONGEST_PATH: usize = 107;

/// Listens at `path`. A socket that a killed server has left there is replaced, but nothing else
/// is.
#[cfg(feature = "vfio-user")]
pub(crate) fn listen(path: &Path) -> io::Result<UnixListener> {
    bind(path).map_err(|error| cannot_listen(path, &error))
}

/// Like `listen`, but the path may be of any length that [`connect`] takes.
pub(crate) fn listen_at_any_length(path: &Path) -> io::Result<UnixListener> {
    by_short_path(path, bind).map_err(|error| cannot_listen(path, &error))
}

/// Connects to `path`, which may be longer than a socket's address. Neither the call nor the
/// socket blocks.
pub(crate) fn connect(path: &Path) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    by_short_path(path, |path| Ok(net::connect(&socket, &SocketAddrUnix::new(path)?)?))?;
    Ok(socket.into())
}

/// Calls `action` with `path`, or if that is too long with a path that leads to the same file
/// through a descriptor of its directory.
fn by_short_path<T>(path: &Path, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let directory = path.parent().filter(|directory| !directory.as_os_str().is_empty());
    match directory.zip(path.file_name()) {
        Some((directory, name)) if path.as_os_str().len() > LONGEST_PATH => {
            let directory =
                rustix::fs::open(directory, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            action(&Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name))
        }
        _ => action(path),
    }
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    UnixListener::bind(path).or_else(|error| match error.kind() {
        ErrorKind::AddrInUse => remove_dead_socket(path).and_then(|()| UnixListener::bind(path)),
        _ => Err(error),
    })
}

fn cannot_listen(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot listen on {}: {error}", path.display()))
}

fn remove_dead_socket(path: &Path) -> io::Result<()> {
    let in_use = |why| Err(io::Error::new(ErrorKind::AddrInUse, why));
    if !fs::symlink_metadata(path)?.file_type().is_socket() {
        return in_use("it exists, and is not a socket");
    }
    // A live server would take a stream connection for a client. The kernel refuses a datagram
    // socket for its type, so the server never sees this probe.
    match UnixDatagram::unbound()?.connect(path) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(error),
        _ => in_use("a server is listening there already"),
    }
}

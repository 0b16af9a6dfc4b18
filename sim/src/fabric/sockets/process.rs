//! The process at the other end of a socket.

#![allow(unsafe_code, reason = "rustix cannot return the process ID 0, which the kernel may give")]

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::process::{Pid, PidfdFlags, pidfd_open};

#[derive(Default)]
pub(super) struct PeerProcess {
    pub id: Option<u32>,
    /// The name of the process's program.
    pub name: Option<String>,
    /// Becomes readable when the process ends. Its socket may outlive it, in a child that it forked.
    pub pidfd: Option<OwnedFd>,
}

impl PeerProcess {
    /// Nothing is known of a process that lies outside this one's PID namespace.
    pub fn of(socket: &UnixStream) -> Self {
        let Some(pid) = peer_pid(socket) else { return Self::default() };
        let id = pid.as_raw_pid().cast_unsigned();
        let name = fs::read_to_string(format!("/proc/{id}/comm")).ok();
        Self {
            id: Some(id),
            name: name.map(|name| name.trim_end().to_owned()),
            pidfd: pidfd_open(pid, PidfdFlags::empty()).ok(),
        }
    }
}

fn peer_pid(socket: &UnixStream) -> Option<Pid> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (socket, out) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the kernel writes at most `len` bytes to `peer`, which has only integers. After a
    // failure the process ID is still 0.
    unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) };
    Pid::from_raw(peer.pid)
}

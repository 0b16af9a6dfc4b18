//! The sending half of a cable that is a socket, with its flow control.
//!
//! Frames gather in a backlog and leave in batches. A long backlog holds up its senders, as a link
//! without credits does, so a slow receiver loses no packet. If it stays long, the cable stalls and
//! discards packets, as a switch's port does after its head-of-queue lifetime. So a stopped process
//! holds nobody up for long.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{SendFlags, send, sockopt};

use super::frame::{Frame, MAX_BODY};
use super::reader::{Alarm, RECHECK_INTERVAL, wait};
use crate::Violation;

/// A backlog of this many bytes is sent without waiting for more, and holds up its senders if the
/// socket has no room for it.
const BATCH_SIZE: usize = 128 << 10;
/// The bytes that the kernel is asked to buffer.
const SOCKET_BUFFER_SIZE: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    Open,
    /// The backlog has been long since this time, and its senders must wait.
    Congested(Instant),
    /// The backlog has been long for too long, and new packets are discarded.
    Stalled,
}

pub(in crate::fabric) struct SocketCable {
    socket: Arc<UnixStream>,
    backlog: Vec<u8>,
    flow: Flow,
    /// How long the cable may be congested before it stalls.
    patience: Duration,
    /// Wakes the reader thread, which also waits for room in the socket.
    alarm: Alarm,
    /// Whether the socket had too little room at the last flush.
    awaits_room: bool,
    /// The packets that have been put on the cable, discarded or not.
    pub(super) packets: u64,
    /// What the far end was last told of the near port.
    near_is_training: bool,
    /// What the far end has last said of its own port.
    pub far_is_training: bool,
}

impl SocketCable {
    pub(super) fn new(socket: Arc<UnixStream>, alarm: Alarm, patience: Duration) -> Self {
        // The size is only a matter of speed, and the kernel may grant less.
        let _ = sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER_SIZE);
        Self {
            socket,
            // A backlog that grew later could be mapped where the application has just unmapped
            // memory that is still registered, and the card would then write over it.
            backlog: Vec::with_capacity(4 * BATCH_SIZE),
            flow: Flow::Open,
            patience,
            alarm,
            awaits_room: false,
            packets: 0,
            near_is_training: false,
            far_is_training: false,
        }
    }

    pub(super) fn push(&mut self, frame: Frame) {
        frame.emit(&mut self.backlog);
    }

    pub fn send_packet(&mut self, packet: &[u8]) {
        self.packets += 1;
        if self.flow != Flow::Stalled {
            self.push(Frame::Packet(packet));
        }
        if self.backlog.len() >= BATCH_SIZE && self.flow == Flow::Open {
            self.flush();
        }
    }

    /// Tells the far end whether the near port is training, if that has changed.
    pub fn tell_training(&mut self, is_training: bool) {
        if std::mem::replace(&mut self.near_is_training, is_training) != is_training {
            self.push(Frame::Training(is_training));
        }
    }

    pub(super) fn is_congested(&self) -> bool {
        matches!(self.flow, Flow::Congested(_))
    }

    pub(super) fn awaits_room(&self) -> bool {
        self.awaits_room
    }

    /// Gives the socket as much of the backlog as it has room for.
    pub(super) fn flush(&mut self) {
        if self.backlog.is_empty() {
            return;
        }
        match send(&self.socket, &self.backlog, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(len) => drop(self.backlog.drain(..len)),
            Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => {}
            // The peer has gone. The reader thread learns that after the peer's last frame.
            Err(_) => self.backlog.clear(),
        }
        self.flow = match self.flow {
            _ if self.backlog.len() < BATCH_SIZE => Flow::Open,
            Flow::Open => Flow::Congested(Instant::now()),
            Flow::Congested(since) if since.elapsed() >= self.patience => Flow::Stalled,
            unchanged => unchanged,
        };
        let awaited_room = std::mem::replace(&mut self.awaits_room, !self.backlog.is_empty());
        if self.awaits_room && !awaited_room {
            self.alarm.ring();
        }
    }

    /// Waits until the socket has the whole backlog, which then outlives this process. Gives up,
    /// and stalls the cable, if the peer takes too long.
    pub(super) fn drain(&mut self) {
        let start = Instant::now();
        self.flush();
        while self.awaits_room && self.flow != Flow::Stalled {
            wait(&mut [PollFd::new(&self.socket, PollFlags::OUT)], Some(RECHECK_INTERVAL));
            self.flush();
            if self.awaits_room && start.elapsed() >= self.patience {
                self.flow = Flow::Stalled;
            }
        }
    }
}

/// The cables of one fabric that are sockets. A fabric within one process has none.
#[derive(Default)]
pub(in crate::fabric) struct SocketCables {
    /// Indexed by the number in `NodeId::Socket`. It is `None` where no process is connected.
    pub(super) cables: Vec<Option<SocketCable>>,
    /// Whether this is a card's fabric, whose one cable leads to the switch.
    pub(super) is_uplink: bool,
}

impl SocketCables {
    pub fn get(&self, index: usize) -> Option<&SocketCable> {
        self.cables.get(index)?.as_ref()
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut SocketCable> {
        self.cables.get_mut(index)?.as_mut()
    }

    fn uplink(&self) -> Option<&SocketCable> {
        self.is_uplink.then(|| self.get(0)).flatten()
    }

    /// Whether the fabric's card must send nothing for now.
    pub fn hold_the_card(&self) -> bool {
        self.uplink().is_some_and(SocketCable::is_congested)
    }

    /// Whether the fabric's card has a switch in another process, and has brought up its port.
    pub fn link_the_card(&self) -> bool {
        self.uplink().is_some_and(|cable| cable.near_is_training && cable.far_is_training)
    }

    pub fn flush(&mut self) {
        self.cables.iter_mut().flatten().for_each(SocketCable::flush);
    }

    /// Tells the switch of a violation, if the card has a switch in another process. The report has
    /// left by the time that the access which broke the rule returns, as a crash may follow.
    pub fn report(&mut self, violation: &Violation) {
        if self.is_uplink
            && let Some(cable) = self.get_mut(0)
        {
            let text = format!("{:?} {}", violation.rule(), violation.detail());
            cable.push(Frame::Violation(&text[..text.floor_char_boundary(MAX_BODY)]));
            cable.drain();
        }
    }
}

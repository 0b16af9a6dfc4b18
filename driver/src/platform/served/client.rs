//! The client's half of the vfio-user protocol, as far as a driver needs it.
//!
//! The `vfio_user` crate's own client ignores error replies and has no timeout. Most message bodies
//! are modelled on structures of Linux's `include/uapi/linux/vfio.h`, and start with their own
//! size, `argsz`.

use std::io::{self, ErrorKind, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown,
    SocketAddrUnix, SocketFlags, SocketType,
};
use vfio_bindings::bindings::vfio::{VFIO_DMA_MAP_FLAG_READ, VFIO_DMA_MAP_FLAG_WRITE};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// A server that takes longer than this over one request is taken to have hung.
const REPLY_DEADLINE: Duration = Duration::from_secs(10);
const LONGEST_REPLY: usize = 8192;

const FLAG_REPLY: u32 = 1;
const FLAG_ERROR: u32 = 1 << 5;

#[derive(Clone, Copy)]
enum VfioUserCommand {
    Version = 1,
    DmaMap = 2,
    DmaUnmap = 3,
    DeviceGetRegionInfo = 5,
    DeviceSetIrqs = 8,
    RegionRead = 9,
    RegionWrite = 10,
}

/// The start of every vfio-user message.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct VfioUserHeader {
    id: u16,
    command: u16,
    /// The size of the message in bytes, this header included.
    len: u32,
    flags: u32,
    errno: u32,
}

/// A connection to a vfio-user server. It makes one request at a time, and waits for each reply.
pub struct VfioUserClient {
    socket: OwnedFd,
    last_id: u16,
    lost: Option<ConnectionLoss>,
}

/// Why the connection can take no more requests.
#[derive(Clone, Copy, Debug, thiserror::Error)]
enum ConnectionLoss {
    #[error("the server has closed the connection")]
    Closed,
    #[error("the server has not answered in {REPLY_DEADLINE:?}")]
    Hung,
    #[error("the server does not speak vfio-user")]
    Garbled,
    #[error("the connection has failed: {0}")]
    Failed(Errno),
}

impl VfioUserClient {
    /// Connects to the server at `path`. Fails with `ResourceBusy` if the server has another
    /// client.
    pub fn connect(path: &Path) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        let mut client = Self { socket, last_id: 0, lost: None };
        let version = [[0u16, 1].as_bytes(), b"{\"capabilities\":{}}\0"];
        client.call(VfioUserCommand::Version, &version, None)?;
        Ok(client)
    }

    /// Whether the server has ended the connection, and so has let go of all DMA memory. That is
    /// not so for a server that has hung, which may yet go on.
    pub fn is_closed(&self) -> bool {
        matches!(self.lost, Some(ConnectionLoss::Closed))
    }

    /// Ends the connection, which frees the card for the server's next client. No memory may be
    /// mapped, as [`is_closed`](Self::is_closed) is true from now on.
    pub fn close(&mut self) {
        self.lost = Some(ConnectionLoss::Closed);
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }

    pub fn region_len(&mut self, region: u32) -> io::Result<u64> {
        // A `vfio_region_info`, in dwords: `argsz`, `flags`, `index`, and fields for the reply.
        let request = [32, 0, region, 0, 0, 0, 0, 0];
        let reply = self.call(VfioUserCommand::DeviceGetRegionInfo, &[request.as_bytes()], None)?;
        let ([_, _, len, _], _) =
            <[u64; 4]>::read_from_prefix(&reply).map_err(|_| self.lose(ConnectionLoss::Garbled))?;
        Ok(len)
    }

    pub fn read(&mut self, region: u32, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let region_and_len = [region, out.len() as u32];
        let reply = self.call(
            VfioUserCommand::RegionRead,
            &[offset.as_bytes(), region_and_len.as_bytes()],
            None,
        )?;
        // The reply repeats the 16 bytes of the request before the data.
        let data = reply.get(16..).filter(|data| data.len() == out.len());
        out.copy_from_slice(data.ok_or_else(|| self.lose(ConnectionLoss::Garbled))?);
        Ok(())
    }

    pub fn write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        let region_and_len = [region, data.len() as u32];
        let request = [offset.as_bytes(), region_and_len.as_bytes(), data];
        self.call(VfioUserCommand::RegionWrite, &request, None).map(drop)
    }

    /// Lets the card reach the first `len` bytes of `file` at `iova`.
    pub fn map(&mut self, iova: u64, file: BorrowedFd<'_>, len: u64) -> io::Result<()> {
        let size_and_flags = [32, VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE];
        // The offset in the file, the bus address and the size.
        let extent = [0, iova, len];
        let request = [size_and_flags.as_bytes(), extent.as_bytes()];
        self.call(VfioUserCommand::DmaMap, &request, Some(file)).map(drop)
    }

    pub fn unmap(&mut self, iova: u64, len: u64) -> io::Result<()> {
        let (size_and_flags, extent) = ([24u32, 0], [iova, len]);
        let request = [size_and_flags.as_bytes(), extent.as_bytes()];
        self.call(VfioUserCommand::DmaUnmap, &request, None).map(drop)
    }

    /// Acts on the first `count` interrupts of the type `index`, as `VFIO_DEVICE_SET_IRQS` does.
    pub fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        count: u32,
        eventfd: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        // A `vfio_irq_set`: `argsz`, `flags`, `index`, `start` and `count`.
        let request = [20, flags, index, 0, count];
        self.call(VfioUserCommand::DeviceSetIrqs, &[request.as_bytes()], eventfd).map(drop)
    }

    /// Sends a request whose body is all of `parts`, and returns the body of the reply.
    fn call(
        &mut self,
        command: VfioUserCommand,
        parts: &[&[u8]],
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<Vec<u8>> {
        if let Some(loss) = self.lost {
            return Err(io::Error::other(loss));
        }
        self.last_id = self.last_id.wrapping_add(1);
        let body = parts.concat();
        let len = (size_of::<VfioUserHeader>() + body.len()) as u32;
        let request =
            VfioUserHeader { id: self.last_id, command: command as u16, len, flags: 0, errno: 0 };
        let reply = self.send(&request, &body, descriptor).and_then(|()| self.receive(&request));
        match reply.map_err(|loss| self.lose(loss))? {
            (VfioUserHeader { flags, .. }, body) if flags & FLAG_ERROR == 0 => Ok(body),
            (VfioUserHeader { errno: 0, .. }, _) => Err(io::Error::other("the server has refused")),
            (VfioUserHeader { errno, .. }, _) => Err(io::Error::from_raw_os_error(errno as i32)),
        }
    }

    /// Sends one message without waiting. Only one short request is ever under way, so the socket
    /// always has room for it.
    fn send(
        &self,
        header: &VfioUserHeader,
        body: &[u8],
        descriptor: Option<BorrowedFd<'_>>,
    ) -> Result<(), ConnectionLoss> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        let message = [header.as_bytes(), body].map(IoSlice::new);
        match net::sendmsg(&self.socket, &message, &mut control, SendFlags::NOSIGNAL)? {
            sent if sent == header.len as usize => Ok(()),
            _ => Err(ConnectionLoss::Failed(Errno::AGAIN)),
        }
    }

    fn receive(
        &self,
        request: &VfioUserHeader,
    ) -> Result<(VfioUserHeader, Vec<u8>), ConnectionLoss> {
        let deadline = Instant::now() + REPLY_DEADLINE;
        let mut reply = VfioUserHeader::new_zeroed();
        self.fill(reply.as_mut_bytes(), deadline)?;
        let answers = (reply.id, reply.command) == (request.id, request.command)
            && reply.flags & FLAG_REPLY != 0;
        let len = (reply.len as usize).checked_sub(size_of::<VfioUserHeader>());
        let mut body = vec![
            0;
            len.filter(|&len| answers && len <= LONGEST_REPLY)
                .ok_or(ConnectionLoss::Garbled)?
        ];
        self.fill(&mut body, deadline)?;
        Ok((reply, body))
    }

    fn fill(&self, mut out: &mut [u8], deadline: Instant) -> Result<(), ConnectionLoss> {
        while !out.is_empty() {
            // The clock is read before the socket, so that a process that was stopped past the
            // deadline still reads a reply that has arrived.
            let left = deadline.saturating_duration_since(Instant::now());
            match rustix::io::read(&self.socket, &mut *out) {
                Ok(0) => return Err(ConnectionLoss::Closed),
                Ok(read) => out = &mut out[read..],
                Err(Errno::AGAIN) if left.is_zero() => return Err(ConnectionLoss::Hung),
                Err(Errno::AGAIN) => {
                    let timeout = Timespec::try_from(left).unwrap_or_default();
                    // The result does not matter: the next read tells whether data or an error
                    // came.
                    let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&timeout));
                }
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// Gives the connection up for the reason `loss`, and returns that as an error.
    fn lose(&mut self, loss: ConnectionLoss) -> io::Error {
        self.lost = Some(loss);
        // If a hung server goes on after all, it then finds its client gone and frees the card.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
        log!(DEBUG, %loss, "the served card is lost");
        let kind =
            if let ConnectionLoss::Hung = loss { ErrorKind::TimedOut } else { ErrorKind::Other };
        io::Error::new(kind, loss)
    }
}

impl From<Errno> for ConnectionLoss {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::PIPE | Errno::CONNRESET => Self::Closed,
            other => Self::Failed(other),
        }
    }
}

//! What can go wrong. The data path has small error types of its own, which convert to [`Error`].

mod data_path;
mod poll;
mod transfer;

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use mthca_firmware_cmds::CommandError;

pub use self::data_path::{PoolEmpty, PostError, Refused, RequestError, WorkError};
pub use self::poll::PollError;
pub use self::transfer::{DescriptorError, TransferError};
use crate::fabric::{Address, RejectReason, Service};
use crate::host::Finding;
use crate::verbs::QueuePairState;

/// The result of an operation outside the data path.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a card could not be opened, or an object created, changed or queried.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum Error {
    #[error("{0:?} is not a PCI address; the form is [DOMAIN:]BUS:DEVICE.FUNCTION, as in 03:00.0")]
    BadPciAddress(String),
    #[error("there is no PCI device at {0}")]
    NoSuchDevice(String),
    #[error("PCI device {vendor:04x}:{device:04x} is not an InfiniHost card")]
    NotInfiniHost { vendor: u16, device: u16 },
    #[error("the card (device {0:04x}) is in flash-recovery mode; mstflint must burn its firmware")]
    RecoveryMode(u16),
    #[error("this card or its firmware does not support {0}")]
    Unsupported(&'static str),
    #[error("{0}")]
    Setup(Box<Finding>),
    #[error("there is no user {0:?} in /etc/passwd; one from elsewhere goes by number")]
    NoSuchUser(String),
    #[error("the card is already open, in this process or another")]
    Busy,
    #[error("no card is served at {}: {cause}; `mthca sim` serves one", socket.display())]
    NoServer { socket: PathBuf, cause: io::Error },
    #[error("this needs the `{0}` feature of the mthca crate; enable it in Cargo.toml")]
    FeatureDisabled(&'static str),
    #[error(
        "a card behind a socket cannot reach the application's own memory; use a buffer, pool or \
         region that the protection domain allocates"
    )]
    PrivateMemory,
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
    #[error("cannot pin {bytes} bytes for the card: {cause}{}", memlock_hint(*memlock_limit))]
    Pin { bytes: usize, memlock_limit: Option<u64>, cause: io::Error },
    #[error("the card did not come back within {0:?} of its reset")]
    ResetFailed(Duration),
    #[error("a test interrupt did not arrive within {0:?}")]
    NoInterrupt(Duration),
    #[error("the card has gone on interrupting for {0:?}, with no event to report")]
    EndlessInterrupt(Duration),
    #[error(transparent)]
    Command(#[from] CommandError),
    #[error("the port refused management attribute {attribute:#06x} with status {status:#06x}")]
    Management { attribute: u16, status: u16 },
    #[error("firmware reported an impossible {0}")]
    BadFirmwareReply(&'static str),
    #[error("the card has failed and must be opened again: {0}")]
    DeviceFailed(Fault),
    #[error("{what} of {requested} is beyond the limit of {limit}")]
    OverLimit { what: &'static str, requested: u64, limit: u64 },
    #[error("{0} is not valid")]
    Invalid(&'static str),
    #[error("no {what} are left: {needed} needed, {free} of {total} free")]
    Exhausted { what: &'static str, needed: u64, free: u64, total: u64 },
    #[error(
        "the queue pair needs room for {needed} completions, but only {free} of the completion \
         queue's {capacity} are not promised to others"
    )]
    CompletionQueueFull { needed: u32, free: u32, capacity: u32 },
    #[error("room for {capacity} completions is less than the {reserved} promised to queue pairs")]
    Promised { capacity: u32, reserved: u64 },
    #[error("cannot {action} a queue pair in state {state:?}")]
    WrongState { action: &'static str, state: QueuePairState },
    #[error("the queue pair still has {requests} requests whose completions have not been polled")]
    Outstanding { requests: u32 },
    #[error("the {what} is still in use by {by}")]
    InUse { what: &'static str, by: &'static str },
    #[error("the {0} belongs to another device")]
    WrongDevice(&'static str),
    #[error("there is no port {port}: the card has {ports}, numbered from 1")]
    NoSuchPort { port: u8, ports: u8 },
    #[error("port {port} has no link after {waited:?}; check the cable and the other end")]
    LinkDown { port: u8, waited: Duration },
    #[error("port {port} has waited {waited:?} in vain: link up, no subnet manager")]
    NoSubnetManager { port: u8, waited: Duration },
    #[error(
        "port {port} has waited {waited:?} in vain: the fabric is more than a cable or one switch, \
         and needs OpenSM"
    )]
    NeedsOpenSm { port: u8, waited: Duration },
    #[error("{0:?} is not an address; the forms are 192.0.2.1:7471 and [GID]:SERVICE_ID")]
    BadAddress(String),
    #[error("port {port} has no IP address to connect from; give it one with set_ip_address")]
    NoIpAddress { port: u8 },
    #[error("{0} is in use on this port")]
    ServiceInUse(Service),
    #[error("no port that this one can reach has the address {0}")]
    UnknownAddress(IpAddr),
    #[error("nobody is listening at {0}")]
    NobodyListening(Address),
    #[error("the peer rejected the connection: {reason}")]
    Rejected { reason: RejectReason, private_data: Vec<u8> },
    #[error("the peer has the request, but has neither accepted nor rejected it in {waited:?}")]
    Unanswered { waited: Duration },
    #[error("the peer has not answered in {waited:?}, and may have died")]
    PeerLost { waited: Duration },
    #[error("the peer sent an impossible {0}")]
    BadPeer(&'static str),
    #[error("the subnet administrator refused {request} with status {status:#06x}")]
    Administrator { request: &'static str, status: u16 },
    #[error("the multicast group has Q_Key {group:#x}, but the queue pair has {queue_pair:#x}")]
    WrongQkey { group: u32, queue_pair: u32 },
    #[error("{len} bytes at offset {offset} do not fit in {size} bytes")]
    OutOfBounds { offset: usize, len: usize, size: usize },
    #[error(transparent)]
    Post(#[from] PostError),
    #[error(transparent)]
    Poll(#[from] PollError),
    #[error(transparent)]
    Work(#[from] WorkError),
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    PoolEmpty(#[from] PoolEmpty),
    #[error(transparent)]
    Transfer(#[from] TransferError),
    #[error(transparent)]
    Descriptor(#[from] DescriptorError),
}

/// Why the driver gave a card up. It has then cut the card off from memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// A command never finished, or one failed that takes memory back or ends a connection.
    #[error(transparent)]
    Command(CommandError),
    /// Firmware reported an internal error. This is the first non-zero word of its report.
    #[error("firmware reported catastrophic error {0:#010x}")]
    Catastrophic(u32),
    /// The card's registers read as all ones.
    #[error("it has gone from the bus")]
    Gone,
    /// The card reported a fatal error, or that it has lost events.
    #[error("it raised fatal event {0:#04x}")]
    Event(u8),
}

impl Error {
    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action, cause: cause.into() }
    }
}

impl<T, E: Into<Error>> From<Refused<T, E>> for Error {
    fn from(refused: Refused<T, E>) -> Self {
        refused.error.into()
    }
}

/// Passes `requested` on if it is within `limit`.
pub(crate) fn within<T>(what: &'static str, requested: T, limit: T) -> Result<T>
where
    T: Copy + PartialOrd + TryInto<u64>,
{
    let widen = |value: T| value.try_into().unwrap_or(u64::MAX);
    if requested > limit {
        return Err(Error::OverLimit { what, requested: widen(requested), limit: widen(limit) });
    }
    Ok(requested)
}

fn memlock_hint(limit: Option<u64>) -> String {
    limit.map_or_else(String::new, |bytes| {
        format!("; the locked-memory limit (ulimit -l) is {} KiB", bytes / 1024)
    })
}

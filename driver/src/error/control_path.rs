//! The error of every call outside the data path.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;
use std::time::Duration;

use mthca_firmware_cmds::CommandError;

use super::{
    Address, DescriptorError, ErrorKind, Fault, Finding, GroupMismatch, PciAddress, PollError,
    PoolEmpty, PostError, QueuePairState, Refused, RejectReason, RequestError, Service,
    TransferError, WorkError,
};

/// Why a card could not be opened, or an object created, changed or queried.
///
/// # Common errors
/// Besides the errors that its documentation lists, a call can give these:
///
/// | If it | Errors |
/// |---|---|
/// | uses the card | [`DeviceFailed`](Self::DeviceFailed), [`Command`](Self::Command), [`Management`](Self::Management), [`BadFirmwareReply`](Self::BadFirmwareReply) |
/// | creates something | [`Pin`](Self::Pin), [`Exhausted`](Self::Exhausted) |
/// | sleeps, or makes a file descriptor | [`System`](Self::System) |
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum Error {
    /// The text is not a PCI address.
    #[error("{0:?} is not a PCI address; the form is [DOMAIN:]BUS:DEVICE.FUNCTION, as in 03:00.0")]
    BadPciAddress(String),
    /// There is no PCI device at the address.
    #[error("there is no PCI device at {address}")]
    #[non_exhaustive]
    NoSuchDevice { address: PciAddress },
    /// The device at the address, whose PCI IDs these are, is not an InfiniHost. It has not been
    /// touched.
    #[error("PCI device {vendor:04x}:{device:04x} is not an InfiniHost card")]
    #[non_exhaustive]
    NotInfiniHost { vendor: u16, device: u16 },
    /// The card has no working firmware, and new firmware must be burnt to its flash.
    #[error(
        "the card (device {device:04x}) is in flash-recovery mode; mstflint must burn its firmware"
    )]
    #[non_exhaustive]
    RecoveryMode { device: u16 },
    /// The card or its firmware lacks the feature.
    #[error("this card or its firmware does not support {0}")]
    Unsupported(&'static str),
    /// The host is not ready. The finding has the remedy.
    #[error("{0}")]
    Setup(Box<Finding>),
    /// The user is not a number, and neither `/etc/passwd` nor the name service has that name.
    #[error("there is no user {0:?}; give an account's name, or a user ID as a number")]
    NoSuchUser(String),
    /// The card is already open, in this process or another. The finding names the other
    /// process, if this one can see it, or counts this process's handles of the card.
    #[error("the card is already open, in this process or another{}", owner_hint(owner.as_deref()))]
    #[non_exhaustive]
    Busy { owner: Option<Box<Finding>> },
    /// Nothing serves a card at the socket.
    #[error("no card is served at {}: {cause}; `mthca sim` serves one", socket.display())]
    #[non_exhaustive]
    NoServer {
        socket: PathBuf,
        #[source]
        cause: io::Error,
    },
    /// No simulated switch is at the socket.
    #[error("no switch is at {}: {cause}; `mthca sim --switch SOCKET` starts one", socket.display())]
    #[non_exhaustive]
    NoSwitch {
        socket: PathBuf,
        #[source]
        cause: io::Error,
    },
    /// The call needs a Cargo feature of this crate.
    #[error("this needs the `{0}` feature of the mthca crate; enable it in Cargo.toml")]
    FeatureDisabled(&'static str),
    /// A card that is served over vfio-user cannot reach the application's own memory.
    #[error(
        "a card behind a socket cannot reach the application's own memory; use a buffer, pool or \
         region that the protection domain allocates"
    )]
    PrivateMemory,
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    System {
        action: &'static str,
        #[source]
        cause: io::Error,
    },
    /// The file of [`OpenOptions::pcap`](crate::OpenOptions::pcap) cannot be used. The error's kind
    /// is [`ErrorKind::InUse`] if another card is writing to it.
    #[error("cannot capture to {}: {cause}", path.display())]
    #[non_exhaustive]
    Capture {
        path: PathBuf,
        #[source]
        cause: io::Error,
    },
    /// Memory could not be pinned, often because of the locked-memory limit. `memlock_limit` is
    /// that limit in bytes.
    #[error("cannot pin {bytes} bytes for the card: {cause}{}", pin_hint(*memlock_limit, cause))]
    #[non_exhaustive]
    Pin {
        bytes: usize,
        memlock_limit: Option<u64>,
        #[source]
        cause: io::Error,
    },
    /// The card did not come back from its reset.
    #[error(
        "the card did not come back within {waited:?} of its reset; try loading vfio-pci with \
         disable_idle_d3=1, so that it does not power the idle card down"
    )]
    #[non_exhaustive]
    ResetFailed { waited: Duration },
    /// The card's test interrupt did not arrive.
    #[error("a test interrupt did not arrive within {waited:?}")]
    #[non_exhaustive]
    NoInterrupt { waited: Duration },
    /// The card keeps interrupting, with no event to report.
    #[error("the card has gone on interrupting for {waited:?}, with no event to report")]
    #[non_exhaustive]
    EndlessInterrupt { waited: Duration },
    /// A firmware command failed. Unless [the device has failed](Self::is_device_failure), the call
    /// can be tried again.
    #[error(transparent)]
    Command(#[from] CommandError),
    /// Firmware refused a MAD that reads or sets an attribute of one of our own ports.
    #[error("the port refused management attribute {attribute:#06x} with status {status:#06x}")]
    #[non_exhaustive]
    Management { attribute: u16, status: u16 },
    /// Firmware reported something impossible.
    #[error("firmware reported an impossible {0}")]
    BadFirmwareReply(&'static str),
    /// The card has failed. Open it again, and make new handles; the old ones need not be dropped
    /// first.
    #[error("the card has failed and must be opened again: {0}")]
    DeviceFailed(#[source] Fault),
    /// An argument or option is too large.
    #[error("{what} of {requested} is beyond the limit of {limit}")]
    #[non_exhaustive]
    OverLimit { what: &'static str, requested: u64, limit: u64 },
    /// An argument or option is not allowed here.
    #[error("{0} is not valid")]
    Invalid(&'static str),
    /// A resource of the card has run out. Drop some objects of that kind, or open the card with
    /// larger tables in [`OpenOptions`](crate::OpenOptions).
    #[error("no {what} are left: {needed} needed, {free} of {total} free")]
    #[non_exhaustive]
    Exhausted { what: &'static str, needed: u64, free: u64, total: u64 },
    /// The completion queue has too little unreserved room for the queue pair. Resize it, or
    /// [overcommit](crate::QueuePairBuilder::overcommit).
    #[error(
        "the queue pair needs room for {needed} completions, but only {free} of the completion \
         queue's {capacity} are not promised to others"
    )]
    #[non_exhaustive]
    NoCompletionRoom { needed: u32, free: u32, capacity: u32 },
    /// The completion queue cannot shrink below what its queue pairs have reserved.
    #[error("room for {capacity} completions is less than the {reserved} promised to queue pairs")]
    #[non_exhaustive]
    BelowReserved { capacity: u32, reserved: u64 },
    /// The queue pair's state does not allow the call.
    #[error("cannot {action} a queue pair in state {state:?}")]
    #[non_exhaustive]
    WrongState { action: &'static str, state: QueuePairState },
    /// The queue pair has requests whose completions must be polled first.
    #[error("the queue pair still has {requests} requests whose completions have not been polled")]
    #[non_exhaustive]
    Outstanding { requests: u32 },
    /// Another object still needs the one that the call would change or destroy.
    #[error("the {what} is still in use by {by}")]
    #[non_exhaustive]
    InUse { what: &'static str, by: &'static str },
    /// An argument belongs to another device.
    #[error("the {0} belongs to another device")]
    WrongDevice(&'static str),
    /// The card has no such port. Ports are numbered from 1.
    #[error("there is no port {port}: the card has {ports}, numbered from 1")]
    #[non_exhaustive]
    NoSuchPort { port: u8, ports: u8 },
    /// The port had no link by the timeout.
    #[error("port {port} has no link after {waited:?}; check the cable and the other end")]
    #[non_exhaustive]
    LinkDown { port: u8, waited: Duration },
    /// The link is up, but no subnet manager has answered.
    #[error("port {port} has waited {waited:?} in vain: link up, no subnet manager")]
    #[non_exhaustive]
    NoSubnetManager { port: u8, waited: Duration },
    /// The fabric is too large for the built-in subnet manager.
    #[error(
        "port {port} has waited {waited:?} in vain: the fabric is more than a cable or one switch, \
         and needs OpenSM"
    )]
    #[non_exhaustive]
    NeedsOpenSm { port: u8, waited: Duration },
    /// The text is not an [`Address`].
    #[error("{0:?} is not an address; the forms are 192.0.2.1:7471 and [GID]:0xSERVICE_ID")]
    BadAddress(String),
    /// Our port needs [an IP address](crate::Port::set_ip_address) first.
    #[error("port {port} has no IP address to connect from; give it one with set_ip_address")]
    #[non_exhaustive]
    NoIpAddress { port: u8 },
    /// A listener or datagram service on the port already has this service ID.
    #[error("{0} is in use on this port")]
    ServiceInUse(Service),
    /// No port has the IP address.
    #[error("no port that this one can reach has the address {address}")]
    #[non_exhaustive]
    UnknownAddress { address: IpAddr },
    /// No port has the GID.
    #[error("no port that this one can reach has the GID {gid}")]
    #[non_exhaustive]
    UnknownGid { gid: Ipv6Addr },
    /// The peer's port has no such service.
    #[error("nobody is listening at {0}")]
    NobodyListening(Address),
    /// The peer answered the connection request with a REJ, or refused the lookup of a datagram
    /// service.
    #[error("the peer rejected the connection: {reason}")]
    #[non_exhaustive]
    Rejected { reason: RejectReason, private_data: Vec<u8> },
    /// The peer's connection manager has acknowledged the request with an MRA, but its application
    /// has not answered.
    #[error("the peer has the request, but has neither accepted nor rejected it in {waited:?}")]
    #[non_exhaustive]
    Unanswered { waited: Duration },
    /// The peer has fallen silent.
    #[error("the peer has not answered in {waited:?}, and may have died")]
    #[non_exhaustive]
    PeerLost { waited: Duration },
    /// The peer broke the protocol.
    #[error("the peer sent an impossible {0}")]
    BadPeer(&'static str),
    /// The subnet administrator refused a path or a join.
    #[error("the subnet administrator refused {request} with status {status:#06x}")]
    #[non_exhaustive]
    Administrator { request: &'static str, status: u16 },
    /// A multicast group has a higher rate or MTU than the port, so the port may not join it.
    #[error("{0}")]
    GroupExceedsPort(GroupMismatch),
    /// The port's P_Key table has no entry for [its partition](crate::Port::partition).
    #[error(
        "port {port} is not in partition {pkey:#06x}; the subnet manager must add it, which for \
         OpenSM is set in partitions.conf"
    )]
    #[non_exhaustive]
    NotInPartition { port: u8, pkey: u16 },
    /// The multicast group has another Q_Key than the queue pair.
    #[error("the multicast group has Q_Key {group:#x}, but the queue pair has {queue_pair:#x}")]
    #[non_exhaustive]
    WrongQkey { group: u32, queue_pair: u32 },
    /// The range is not inside the region.
    #[error("{len} bytes at offset {offset} do not fit in {size} bytes")]
    #[non_exhaustive]
    OutOfBounds { offset: usize, len: usize, size: usize },
    /// A request was not posted.
    #[error(transparent)]
    Post(#[from] PostError),
    /// A completion queue could not be polled.
    #[error(transparent)]
    Poll(#[from] PollError),
    /// A posted request failed.
    #[error(transparent)]
    Work(#[from] WorkError),
    /// A posted request failed, and this names it and its peer.
    #[error(transparent)]
    Request(#[from] RequestError),
    /// Every buffer of a pool is in use.
    #[error(transparent)]
    PoolEmpty(#[from] PoolEmpty),
    /// A transfer was refused or failed.
    #[error(transparent)]
    Transfer(#[from] TransferError),
    /// Some bytes are not a descriptor.
    #[error(transparent)]
    Descriptor(#[from] DescriptorError),
}

impl Error {
    /// Whether the card has failed, and must be opened again. Commands, polls and transfers each
    /// report that with a variant of their own, and this recognises them all.
    pub fn is_device_failure(&self) -> bool {
        self.kind() == ErrorKind::DeviceFailed
    }

    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action, cause: cause.into() }
    }
}

impl<T, E: Into<Error>> From<Refused<T, E>> for Error {
    fn from(refused: Refused<T, E>) -> Self {
        refused.error.into()
    }
}

fn owner_hint(owner: Option<&Finding>) -> String {
    owner.map_or_else(String::new, |finding| format!(": {finding}"))
}

fn pin_hint(limit: Option<u64>, cause: &io::Error) -> String {
    if cause.raw_os_error() == Some(libc::EFAULT) {
        return "; the memory must be mapped, and if the card is to write it, neither read-only nor \
                a shared mapping of a file on disk"
            .into();
    }
    limit.map_or_else(String::new, |bytes| {
        format!("; the locked-memory limit (ulimit -l) is {} KiB", bytes / 1024)
    })
}

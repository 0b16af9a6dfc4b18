//! Sorting errors into a few kinds, and converting them to `io::Error`.

use std::io;

use super::{Error, PollError, PostError, TransferError, WorkError};

/// The kind of an [`Error`], for a program that decides what to do next. The error itself has the
/// details.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
/// # fn main() -> mthca::Result<()> { set_up!(device);
/// let error = device.port(3).unwrap_err();
/// assert_eq!(error.kind(), mthca::ErrorKind::InvalidInput);
/// assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::InvalidInput);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong, or the object's state does not allow the call. Repeating the call will
    /// not help.
    InvalidInput,
    /// The card, its firmware, this build of the crate or the peer's lacks a feature.
    Unsupported,
    /// The host has no working card at that address, or is not set up to open it.
    Setup,
    /// The card, a service or an object is still in use.
    InUse,
    /// Memory, or a table of the card, has run out. The call can succeed once some has been freed.
    Exhausted,
    /// A queue is full, or every buffer of a pool is in use. Take some completions and try again.
    Full,
    /// A system call failed. [`source`](std::error::Error::source) has the operating system's
    /// error.
    System,
    /// The card did not start, refused a command, reported something impossible or overran a
    /// completion queue.
    Card,
    /// The card has failed and must be opened again, as for [`Error::is_device_failure`].
    DeviceFailed,
    /// The subnet cannot carry the traffic: the link is down, no subnet manager answers, or its
    /// configuration keeps this port out of a partition or multicast group.
    Subnet,
    /// No port has the peer's address.
    Unreachable,
    /// The peer has no such service, or rejected the connection.
    Rejected,
    /// A wait ended without its result, or the peer's application did not answer a request to
    /// connect.
    TimedOut,
    /// The peer has stopped answering, and the connection is lost.
    PeerLost,
    /// The connection has ended, or the request was flushed or cancelled. A card that fails cancels
    /// its requests too.
    Closed,
    /// A posted request failed for a reason of its own, such as a key that the peer refused.
    Request,
    /// The peer broke the protocol.
    Protocol,
}

impl Error {
    /// Sorts the error into one of a few kinds, to match on in place of its many variants.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::BadPciAddress(_)
            | Self::BadAddress(_)
            | Self::NoSuchUser(_)
            | Self::OverLimit { .. }
            | Self::Invalid(_)
            | Self::BelowReserved { .. }
            | Self::WrongState { .. }
            | Self::WrongDevice(_)
            | Self::NoSuchPort { .. }
            | Self::NoIpAddress { .. }
            | Self::WrongQkey { .. }
            | Self::OutOfBounds { .. }
            | Self::Descriptor(_) => ErrorKind::InvalidInput,
            Self::Unsupported(_) | Self::FeatureDisabled(_) | Self::PrivateMemory => {
                ErrorKind::Unsupported
            }
            Self::NoSuchDevice { .. }
            | Self::NotInfiniHost { .. }
            | Self::RecoveryMode { .. }
            | Self::Setup(_)
            | Self::NoServer { .. }
            | Self::NoSwitch { .. } => ErrorKind::Setup,
            Self::Busy { .. }
            | Self::InUse { .. }
            | Self::Outstanding { .. }
            | Self::ServiceInUse(_) => ErrorKind::InUse,
            Self::Pin { cause, .. } if cause.kind() == io::ErrorKind::OutOfMemory => {
                ErrorKind::Exhausted
            }
            Self::Exhausted { .. } | Self::NoCompletionRoom { .. } => ErrorKind::Exhausted,
            Self::PoolEmpty(_) => ErrorKind::Full,
            Self::Capture { cause, .. } if cause.kind() == io::ErrorKind::ResourceBusy => {
                ErrorKind::InUse
            }
            Self::System { .. } | Self::Pin { .. } | Self::Capture { .. } => ErrorKind::System,
            Self::Command(error) if error.failure.is_fatal() => ErrorKind::DeviceFailed,
            Self::DeviceFailed(_) => ErrorKind::DeviceFailed,
            Self::ResetFailed { .. }
            | Self::NoInterrupt { .. }
            | Self::EndlessInterrupt { .. }
            | Self::Command(_)
            | Self::Management { .. }
            | Self::BadFirmwareReply(_) => ErrorKind::Card,
            Self::LinkDown { .. }
            | Self::NoSubnetManager { .. }
            | Self::NeedsOpenSm { .. }
            | Self::Administrator { .. }
            | Self::GroupExceedsPort(_)
            | Self::NotInPartition { .. } => ErrorKind::Subnet,
            Self::UnknownAddress { .. } | Self::UnknownGid { .. } => ErrorKind::Unreachable,
            Self::NobodyListening(_) | Self::Rejected { .. } => ErrorKind::Rejected,
            Self::Unanswered { .. } => ErrorKind::TimedOut,
            Self::PeerLost { .. } => ErrorKind::PeerLost,
            Self::BadPeer(_) => ErrorKind::Protocol,
            Self::Post(error) => kind_of_post(*error),
            Self::Poll(error) => kind_of_poll(*error),
            Self::Work(error) => kind_of_work(*error),
            Self::Request(error) => kind_of_work(error.cause),
            Self::Transfer(error) => kind_of_transfer(*error),
        }
    }
}

fn kind_of_post(error: PostError) -> ErrorKind {
    match error {
        PostError::QueueFull { .. } => ErrorKind::Full,
        _ => ErrorKind::InvalidInput,
    }
}

fn kind_of_poll(error: PollError) -> ErrorKind {
    match error {
        PollError::DeviceFailed => ErrorKind::DeviceFailed,
        PollError::UnknownRequest { .. } | PollError::Overrun => ErrorKind::Card,
    }
}

fn kind_of_work(error: WorkError) -> ErrorKind {
    match error {
        WorkError::Flushed | WorkError::Cancelled => ErrorKind::Closed,
        WorkError::RetryExceeded => ErrorKind::PeerLost,
        WorkError::BadResponse => ErrorKind::Protocol,
        WorkError::BadCompletion => ErrorKind::Card,
        _ => ErrorKind::Request,
    }
}

fn kind_of_transfer(error: TransferError) -> ErrorKind {
    match error {
        TransferError::OffsetOverflow { .. }
        | TransferError::OutOfBounds { .. }
        | TransferError::NotReadable
        | TransferError::NotWritable
        | TransferError::MessageTooLong { .. }
        | TransferError::BufferTooSmall { .. }
        | TransferError::ShutDown
        | TransferError::Finished => ErrorKind::InvalidInput,
        TransferError::ShutdownUnsupported => ErrorKind::Unsupported,
        TransferError::TooManyDetached { .. } => ErrorKind::Full,
        TransferError::CannotSleep | TransferError::CannotPin { .. } => ErrorKind::Exhausted,
        TransferError::TimedOut => ErrorKind::TimedOut,
        TransferError::Revoked => ErrorKind::Request,
        TransferError::PeerLost | TransferError::PeerStalled => {
            kind_of_work(WorkError::RetryExceeded)
        }
        TransferError::Aborted(_)
        | TransferError::PeerFailed
        | TransferError::CutShort
        | TransferError::Closed
        | TransferError::Stopped => ErrorKind::Closed,
        TransferError::BadPeer(_) => ErrorKind::Protocol,
        TransferError::Post(error) => kind_of_post(error),
        TransferError::Poll(error) => kind_of_poll(error),
        TransferError::Failed(error) => kind_of_work(error),
    }
}

/// The `io::Error` has the same text, and holds the original error, which [`io::Error::downcast`]
/// gives back. An error that comes from a system call keeps that call's kind. Any other gets its
/// kind from [`Error::kind`]:
///
/// | [`ErrorKind`] | [`io::ErrorKind`] |
/// |---|---|
/// | `InvalidInput` | `InvalidInput`, or `AddrNotAvailable` for a port with no IP address |
/// | `Unsupported` | `Unsupported` |
/// | `InUse` | `ResourceBusy`, or `AddrInUse` for a service |
/// | `Exhausted` | `OutOfMemory` |
/// | `Full` | `WouldBlock` |
/// | `Subnet`, `DeviceFailed` | `NetworkDown` |
/// | `Unreachable` | `HostUnreachable` |
/// | `Rejected` | `ConnectionRefused` |
/// | `TimedOut` | `TimedOut` |
/// | `PeerLost` | `ConnectionAborted` |
/// | `Closed` | `ConnectionReset` |
/// | `Protocol` | `InvalidData` |
/// | `Setup`, `Card`, `Request` | `Other`, or `NotFound` for a PCI address with no device |
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match (&error, error.kind()) {
            (
                Error::System { cause, .. }
                | Error::Pin { cause, .. }
                | Error::Capture { cause, .. }
                | Error::NoServer { cause, .. }
                | Error::NoSwitch { cause, .. },
                _,
            ) => cause.kind(),
            (Error::NoSuchDevice { .. }, _) => Io::NotFound,
            (Error::ServiceInUse(_), _) => Io::AddrInUse,
            (Error::NoIpAddress { .. }, _) => Io::AddrNotAvailable,
            (_, ErrorKind::InvalidInput) => Io::InvalidInput,
            (_, ErrorKind::Unsupported) => Io::Unsupported,
            (_, ErrorKind::InUse) => Io::ResourceBusy,
            (_, ErrorKind::Exhausted) => Io::OutOfMemory,
            (_, ErrorKind::Full) => Io::WouldBlock,
            (_, ErrorKind::Subnet | ErrorKind::DeviceFailed) => Io::NetworkDown,
            (_, ErrorKind::Unreachable) => Io::HostUnreachable,
            (_, ErrorKind::Rejected) => Io::ConnectionRefused,
            (_, ErrorKind::TimedOut) => Io::TimedOut,
            (_, ErrorKind::PeerLost) => Io::ConnectionAborted,
            (_, ErrorKind::Closed) => Io::ConnectionReset,
            (_, ErrorKind::Protocol) => Io::InvalidData,
            (_, ErrorKind::Setup | ErrorKind::System | ErrorKind::Card | ErrorKind::Request) => {
                Io::Other
            }
        };
        Self::new(kind, error)
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;
    use crate::error::{Fault, Refused, Service};

    #[test]
    fn a_failure_has_one_kind_whichever_layer_reports_it() {
        let failed = PollError::DeviceFailed;
        for error in
            [Error::DeviceFailed(Fault::Gone), failed.into(), TransferError::Poll(failed).into()]
        {
            assert_eq!(error.kind(), ErrorKind::DeviceFailed, "{error}");
        }
        let full = PostError::QueueFull { depth: 4 };
        for error in [Error::from(full), TransferError::Post(full).into()] {
            assert_eq!(error.kind(), ErrorKind::Full, "{error}");
        }
        let silent = WorkError::RetryExceeded;
        for error in [Error::from(silent), TransferError::Failed(silent).into()] {
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
        }
    }

    #[test]
    fn the_cause_is_the_source() {
        let system = Error::system("sleep")(io::Error::from_raw_os_error(libc::EMFILE));
        let refused = Refused::new(system, ());
        let cause = refused.source().unwrap().downcast_ref::<io::Error>().unwrap();
        assert_eq!(cause.raw_os_error(), Some(libc::EMFILE));

        let failed = Error::DeviceFailed(Fault::Gone);
        assert_eq!(failed.source().unwrap().downcast_ref(), Some(&Fault::Gone));
        let aborted = Error::from(TransferError::Aborted(WorkError::RemoteAccess));
        assert_eq!(aborted.source().unwrap().downcast_ref(), Some(&WorkError::RemoteAccess));
    }

    #[test]
    fn an_io_error_has_a_sockets_kind_and_gives_the_error_back() {
        let denied = Error::system("open")(io::Error::from_raw_os_error(libc::EACCES));
        for (error, kind) in [
            (PostError::QueueFull { depth: 4 }.into(), io::ErrorKind::WouldBlock),
            (WorkError::RetryExceeded.into(), io::ErrorKind::ConnectionAborted),
            (denied, io::ErrorKind::PermissionDenied),
            (Error::ServiceInUse(Service::Port(7)), io::ErrorKind::AddrInUse),
            (
                Error::NobodyListening("192.0.2.1:7".parse().unwrap()),
                io::ErrorKind::ConnectionRefused,
            ),
            (TransferError::Closed.into(), io::ErrorKind::ConnectionReset),
        ] {
            let (text, own_kind) = (error.to_string(), error.kind());
            let converted = io::Error::from(error);
            assert_eq!((converted.kind(), converted.to_string()), (kind, text));
            assert_eq!(converted.downcast::<Error>().unwrap().kind(), own_kind);
        }
    }
}

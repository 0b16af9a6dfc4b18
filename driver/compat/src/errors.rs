//! The errno that Linux gives for each of the driver's errors.

use std::fmt::Display;
use std::io::{self, Write};

use mthca::{CommandFailure, Error, ErrorKind, PostError};
use mthca_abi::card::command::Status;

use crate::export::Errno;

/// Turns the driver's error in a result into an errno.
pub(crate) trait ErrnoResult<T> {
    fn errno(self) -> Result<T, Errno>;
}

impl<T> ErrnoResult<T> for mthca::Result<T> {
    fn errno(self) -> Result<T, Errno> {
        self.map_err(|error| {
            // An errno cannot say which limit to raise, and this one is met on most first runs.
            if matches!(error, Error::Pin { memlock_limit: Some(_), .. }) {
                remark(&error);
            }
            errno_of(&error)
        })
    }
}

impl<T> ErrnoResult<T> for Result<T, PostError> {
    #[inline(always)]
    fn errno(self) -> Result<T, Errno> {
        self.map_err(|error| match error {
            PostError::QueueFull { .. } => Errno::NOMEM,
            _ => Errno::INVAL,
        })
    }
}

pub(crate) fn errno_of(error: &Error) -> Errno {
    match (error, error.kind()) {
        (
            Error::System { cause, .. } | Error::Pin { cause, .. } | Error::Capture { cause, .. },
            _,
        ) => Errno::from_io_error(cause).unwrap_or(Errno::IO),
        (Error::Command(command), ErrorKind::Card) => match command.failure {
            CommandFailure::Status(status) => errno_of_status(Status(status)),
            _ => Errno::IO,
        },
        (_, ErrorKind::InvalidInput) => Errno::INVAL,
        (_, ErrorKind::Unsupported) => Errno::OPNOTSUPP,
        (_, ErrorKind::Setup) => Errno::NODEV,
        (_, ErrorKind::InUse) => Errno::BUSY,
        (_, ErrorKind::Exhausted | ErrorKind::Full) => Errno::NOMEM,
        _ => Errno::IO,
    }
}

/// The statuses that a program can cause, as in Linux's `mthca_status_to_errno`. For a CQ that is
/// too small Linux says `ENOMEM`, but rdma-core's own test expects `EINVAL`.
fn errno_of_status(status: Status) -> Errno {
    match status {
        Status::BadParameter | Status::BadQpState | Status::CqTooSmall => Errno::INVAL,
        Status::ResourceBusy | Status::RegionHasWindows => Errno::BUSY,
        Status::LimitExceeded => Errno::NOMEM,
        _ => Errno::IO,
    }
}

/// Fails with `EINVAL` unless `condition` holds.
pub(crate) fn require(condition: bool) -> Result<(), Errno> {
    if condition { Ok(()) } else { Err(Errno::INVAL) }
}

/// Tells the program's user what an errno cannot.
pub(crate) fn remark(text: impl Display) {
    // A program may have closed stderr, and then there is nobody to tell.
    let _ = io::stderr().write_all(format!("mthca: {text}\n").as_bytes());
}

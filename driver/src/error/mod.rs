//! What can go wrong. The data path has small error types of its own, which convert to [`Error`].

mod control_path;
mod data_path;
mod poll;
mod transfer;

use mthca_firmware_cmds::CommandError;

pub use self::control_path::Error;
pub use self::data_path::{PoolEmpty, PostError, Refused, RequestError, WorkError};
pub use self::poll::PollError;
pub use self::transfer::{DescriptorError, TransferError};

/// The result of an operation outside the data path.
pub type Result<T, E = Error> = std::result::Result<T, E>;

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
    /// The card's registers read as all ones, or its server has gone.
    #[error("it has gone from the bus")]
    Gone,
    /// The card reported a fatal error, or that it has lost events. This is the event's code.
    #[error("it raised fatal event {0:#04x}")]
    Event(u8),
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

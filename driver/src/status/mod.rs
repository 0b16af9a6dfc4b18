//! What a running card is doing, as a plain value.
//!
//! [`Device::snapshot`](crate::Device::snapshot) gives a [`Snapshot`] to the card's owner. With the
//! `status-socket` feature and `OpenOptions::status_socket`, other processes can read one too, which
//! is what `mthca status` does. Its JSON is a snapshot as serde writes it.
//!
//! ```
//! # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
//! # fn main() -> mthca::Result<()> { set_up!(device);
//! let snapshot = device.snapshot();
//! for qp in snapshot.queue_pairs.iter().filter(|qp| qp.send.outstanding == qp.send.depth) {
//!     println!("the send queue of queue pair {:#x} is full", qp.number);
//! }
//! assert!(snapshot.resources.memory_keys.used > 0);
//! # Ok(()) }
//! ```

#[cfg(feature = "status-socket")]
mod server;
mod snapshot;
#[cfg(feature = "status-socket")]
mod socket;

#[cfg(feature = "status-socket")]
pub(crate) use self::server::StatusServer;
pub(crate) use self::snapshot::{Identity, Observer};
pub use self::snapshot::{PortStatus, Snapshot};
#[cfg(feature = "status-socket")]
pub use self::socket::StatusSocket;
pub use crate::fabric::{ConnectionState, ConnectionStatus, GroupStatus, ListenerStatus};
pub use crate::hca::{History, Incident, Resources, Usage};
pub use crate::verbs::{
    CompletionQueueStatus, QueuePairStatus, SharedReceiveQueueStatus, WorkQueueStatus,
};

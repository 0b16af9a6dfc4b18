//! Queue pairs (QPs) in the public API.
//!
//! `builder` creates a [`QueuePair`] in the Init state. `connect` or `datagram` takes it to RTS,
//! and splits it into a [`SendQueue`] and a [`ReceiveQueue`], which both hold the `SharedQp` of
//! `shared`. `control` has the later changes of state. Firmware's QP context is encoded in
//! `hca::qp`.

mod attachments;
mod builder;
mod capacity;
mod connect;
mod control;
mod datagram;
mod messages;
mod modifier;
mod options;
mod queue_pair;
mod receive;
mod send;
mod send_batch;
mod send_request;
mod shared;

pub use self::attachments::Attachments;
pub use self::builder::QueuePairBuilder;
pub use self::capacity::Capacity;
pub use self::connect::Endpoint;
pub use self::control::QueuePairInfo;
pub use self::datagram::UdQpRef;
pub use self::messages::{Message, Polled};
pub use self::modifier::{QpModifier, RemoteQp};
pub use self::options::{AckTimeout, ConnectOptions, QpAttrs};
pub use self::queue_pair::QueuePair;
pub use self::receive::ReceiveQueue;
pub use self::send::SendQueue;
pub use self::send_batch::SendBatch;
#[cfg(feature = "raw")]
pub use self::shared::SharedQp;
pub use crate::error::QueuePairState;
pub use crate::hca::MigrationState;

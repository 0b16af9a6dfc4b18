//! Verbs with the rules of libibverbs, for mthca-compat alone. Any release may change them.
//!
//! Here a queue pair's state is known only at run time, a request names its memory by address and
//! key, and an unsignalled request that succeeds gives no completion. The rings, the contexts and
//! the transitions are those of the safe verbs. Nothing here takes a lock: each queue is a value of
//! its own, which the caller locks.

#![allow(clippy::missing_errors_doc, reason = "the one caller turns each error into an errno")]

mod cq;
mod memory;
mod port;
mod qp;
mod receive;
mod segments;
mod send;

pub use self::cq::{Completion, CompletionQueue, Outcome};
pub use self::memory::{Region, Window};
pub use self::port::{address_vector, capabilities, node_info, port_info};
pub use self::qp::{QpSpec, QueuePair};
pub use self::receive::{ReceiveBatch, ReceiveQueue, SharedReceiveQueue};
pub use self::segments::{LoneSegment, Segment, Segments};
pub use self::send::{Operation, SendBatch, SendQueue, SendRequest};
pub use crate::hca::{
    AhAttrs, AltPath, MptAccess, QpChanges, QueriedPath, QueriedQp, RemoteAccess,
};
pub use crate::ring::cqes::ReceiveCqe;

//! The safe API: memory, queues and requests.

pub mod access;
mod buffer;
mod buffer_list;
mod completion;
mod cq;
mod domain;
mod payload;
mod port;
mod qp;
mod region;
mod request;

use std::sync::Arc;

pub use self::buffer::{Buffer, BufferPool};
pub use self::buffer_list::BufferList;
pub use self::completion::{Completion, CompletionKind};
pub use self::cq::CompletionQueue;
pub use self::domain::ProtectionDomain;
pub use self::payload::{Destination, Inline, Payload, RawSegment, RawSegments};
pub use self::port::{Mtu, Port, PortInfo, PortState};
pub(crate) use self::qp::{Arrival, SubnetQp};
pub use self::qp::{
    Capacity, ConnectOptions, Endpoint, GlobalRoute, QueuePair, QueuePairBuilder, QueuePairState,
    Rc, ReceiveBatch, ReceiveQueue, SendBatch, SendQueue, StaticRate,
};
pub use self::region::{MemoryRegion, RemoteAddress};
pub use self::request::{Operation, Request, op};
use crate::hca::Hca;

/// What every handle shares. The card closes when the last handle has gone.
pub(crate) struct Context {
    /// Stops the service loop when dropped. The loop's own handles have none.
    _service: Option<Box<dyn Send + Sync>>,
    pub hca: Arc<Hca>,
}

impl Context {
    pub fn new(hca: &Arc<Hca>, service: Option<Box<dyn Send + Sync>>) -> Arc<Self> {
        Arc::new(Self { _service: service, hca: Arc::clone(hca) })
    }
}

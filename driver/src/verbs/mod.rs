//! The safe API: memory, queues and requests.

pub mod access;
mod address;
mod buffer;
mod buffer_list;
mod completion;
mod cq;
mod domain;
mod events;
mod exposure;
mod finally;
mod kept;
pub mod op;
mod path;
mod payload;
mod port;
mod posted;
mod qp;
mod receiving;
mod region;
mod request;
mod room;
mod srq;
mod transport;
mod window;

use std::any::Any;
use std::sync::Arc;

pub use self::address::{AddressHandle, GlobalHeader, Recipient, Sender};
pub use self::buffer::{Buffer, BufferPool};
pub use self::buffer_list::{BufferList, Buffers, IntoBuffers};
pub use self::completion::{Completion, CompletionKind};
pub use self::cq::{CompletionQueue, Notifier, Wake};
pub use self::domain::ProtectionDomain;
pub use self::events::EventStream;
pub use self::exposure::Exposure;
pub(crate) use self::kept::{KeptPages, ReleasedPages};
pub(crate) use self::op::Operation;
pub use self::path::{GlobalRoute, Path, StaticRate};
pub use self::payload::{Destination, Inline, Payload, RawSegment, RawSegments};
pub use self::port::{Mtu, Port, PortCounters, PortInfo, PortState};
pub(crate) use self::qp::{
    Arrival, Listing, MadAddress, ManagementQp, Remote, SubnetQp, Terms, Wiring,
};
pub use self::qp::{
    Capacity, ConnectOptions, Endpoint, MigrationState, QueuePair, QueuePairBuilder, QueuePairInfo,
    QueuePairState, ReceiveQueue, SendBatch, SendQueue,
};
pub use self::receiving::{AnyReceiveQueue, ReceiveBatch};
pub use self::region::{MemoryRegion, RemoteAddress};
pub use self::request::Request;
pub use self::srq::SharedReceiveQueue;
pub use self::transport::{Connected, Rc, Transport, Uc, Ud};
pub use self::window::MemoryWindow;
use crate::hca::Hca;

/// What every handle shares. The card closes when the last handle has gone.
pub(crate) struct Context {
    /// The service loop's own handles have none.
    pub services: Option<Services>,
    pub hca: Arc<Hca>,
}

/// What the layers above this one keep for an open card.
pub(crate) struct Services {
    /// The ports as members of the fabric.
    pub fabric: Box<dyn Any + Send + Sync>,
    /// Stops the service loop when dropped.
    pub _guard: Box<dyn Send + Sync>,
}

impl Context {
    pub fn new(hca: &Arc<Hca>, services: Option<Services>) -> Arc<Self> {
        Arc::new(Self { services, hca: Arc::clone(hca) })
    }
}

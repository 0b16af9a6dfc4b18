//! The verbs: the safe API for protection domains, memory, queues and work requests.

mod address;
mod bind;
mod completion;
mod completion_kind;
mod context;
mod cq;
mod cq_capacity;
mod domain;
mod events;
mod finally;
mod inventory;
mod memory;
pub mod op;
mod partition;
mod path;
mod payload;
mod port;
pub(crate) mod posted;
mod qp;
mod receiving;
mod request;
mod special;
mod srq;
mod transport;
mod wqe_size;

pub use self::address::{AddressHandle, GlobalHeader, Recipient, Sender};
pub use self::completion::Completion;
pub use self::completion_kind::CompletionKind;
pub(crate) use self::context::{ClientData, Context, Services};
pub use self::cq::{CompletionQueue, Notifier, Wake};
pub use self::domain::ProtectionDomain;
pub use self::events::EventStream;
pub(crate) use self::inventory::Inventory;
pub use self::inventory::{
    CompletionQueueStatus, QueuePairStatus, SharedReceiveQueueStatus, WorkQueueStatus,
};
pub use self::memory::access;
pub use self::memory::arena::BufferArena;
pub use self::memory::buffer::{Buffer, BufferPool};
pub use self::memory::buffer_list::{BufferList, Buffers, IntoBuffers};
pub use self::memory::exposure::Exposure;
pub use self::memory::queue_buffers::InPlace;
pub use self::memory::region::{MemoryRegion, RemoteAddress};
pub use self::memory::region_slice::RegionSlice;
pub use self::memory::shared_buffer::SharedBuffer;
pub(crate) use self::memory::user_pages::{BufferLender, UserPages};
pub use self::memory::window::MemoryWindow;
pub(crate) use self::op::Operation;
pub(crate) use self::partition::{PkeyTable, is_same_partition, is_valid_pkey};
pub use self::path::{GlobalRoute, Path, StaticRate};
pub use self::payload::{AtomicDestination, Destination, Inline, Payload, RawSegment, RawSegments};
pub use self::port::{Mtu, Port, PortCounters, PortInfo, PortState};
#[cfg(feature = "raw")]
pub(crate) use self::qp::SharedQp;
pub(crate) use self::qp::{AckTimeout, Attachments, QpAttrs, QpModifier, RemoteQp, UdQpRef};
pub use self::qp::{
    Capacity, ConnectOptions, Endpoint, Message, MigrationState, Polled, QueuePair,
    QueuePairBuilder, QueuePairInfo, QueuePairState, ReceiveQueue, SendBatch, SendQueue,
};
pub use self::receiving::{AnyReceiveQueue, ReceiveBatch};
pub use self::request::Request;
pub(crate) use self::special::{Capture, MadAddress, MadQp, Qp0, ReceivedSmp, Tap, UdHeaders};
pub use self::srq::SharedReceiveQueue;
pub use self::transport::{Connected, Rc, Transport, Uc, Ud};

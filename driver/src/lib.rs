//! A userspace driver, with safe verbs, for Mellanox InfiniHost InfiniBand cards.
//!
//! Most applications want the [`transfer`] layer: channels that connect by address, and carry
//! reads, writes and messages of any size, and byte streams like `TcpStream`. It is built on the
//! verbs, which are the rest of this crate.
//!
//! To use the verbs, open a [`Device`], make a [`ProtectionDomain`] and a [`CompletionQueue`], and
//! from them a [`QueuePair`]. Connecting the queue pair, [by address](QueuePair::connect_to) or by
//! hand, yields a [`SendQueue`] and a [`ReceiveQueue`]. A post takes its [`Buffer`] by value, and
//! the [`Completion`] gives it back. Peers reach a [`MemoryRegion`] by RDMA. Datagrams are
//! addressed with an [`AddressHandle`], and [`Device::events`] reports asynchronous events. The
//! [`status`] module shows what a running card is doing.
//! Searching these pages for a libibverbs name, such as `ibv_post_send` or `wr_id`, finds its
//! counterpart.
//!
//! With the `sim` feature the same code runs on simulated cards:
//!
//! ```
//! use std::time::Duration;
//!
//! use mthca::{OpenOptions, sim};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let fabric = sim::Fabric::builder().card(sim::Model::Sinai).card(sim::Model::Sinai).build()?;
//! let options = OpenOptions::new().subnet_manager(true);
//! let a = options.open_simulated(&fabric.card(0).unwrap())?;
//! let b = options.open_simulated(&fabric.card(1).unwrap())?;
//!
//! let timeout = Duration::from_secs(10);
//! let set_up = |device: &mthca::Device| -> mthca::Result<_> {
//!     let (port, pd) = (device.port(1)?, device.protection_domain()?);
//!     port.wait_active(timeout)?;
//!     let cq = device.completion_queue(256)?;
//!     Ok((pd.rc_queue_pair(&port, &cq).build()?, cq, pd))
//! };
//! let ((qp_a, _, _), (qp_b, mut cq_b, pd_b)) = (set_up(&a)?, set_up(&b)?);
//! let (end_a, end_b) = (qp_a.endpoint()?, qp_b.endpoint()?);
//! let ((mut tx, _), (_, mut rx)) = (qp_a.connect(end_b)?, qp_b.connect(end_a)?);
//!
//! rx.post(pd_b.buffer(64)?, 1)?;
//! tx.send_inline(b"ping", 2)?;
//! let done = cq_b.wait(timeout)?.expect("the message arrives");
//! assert_eq!(done.into_buffer().as_deref(), Some(&b"ping"[..]));
//! # Ok(()) }
//! ```
//!
//! The driver has not yet run on a physical card.
//!
//! # Stability
//! A program written against one release works with every later one. That leaves out what is meant
//! for people: the text of errors and findings, their `&'static str` fields, logs and `Debug`
//! output. The traits are sealed.

#![warn(clippy::missing_errors_doc)]

// This module comes first, so that every other can use its `log!` macro.
#[macro_use]
mod foreign;

mod device;
mod error;
mod fabric;
mod hca;
pub mod host;
mod platform;
#[cfg(feature = "raw")]
#[doc(hidden)]
pub mod raw;
mod ring;
mod service;
pub mod status;
pub mod transfer;
mod verbs;
mod wake;

pub use mthca_firmware_cmds::{CommandError, Failure as CommandFailure};
/// Simulated cards, for [`OpenOptions::open_simulated`].
#[cfg(feature = "sim")]
pub use mthca_sim as sim;

pub use self::device::{Device, DeviceInfo, OpenOptions};
pub use self::error::{
    Address, Error, ErrorKind, Fault, GroupMismatch, PollError, PoolEmpty, PostError, Refused,
    RejectReason, RequestError, Result, Service, ToAddress, WorkError,
};
#[cfg(feature = "raw")]
#[doc(hidden)]
pub use self::fabric::raw as raw_cm;
pub use self::fabric::{
    Advertisement, Connecting, Connection, ConnectionRequest, DatagramService, Listener,
    ManagementInfo, MulticastGroup, PathRecord, RDMA_CM_QKEY, SubnetManagerInfo,
    SubnetManagerState,
};
pub use self::hca::{Diagnostics, Event, FirmwareVersion, Limits, Model, QueuePairEvent};
pub use self::platform::{Interrupt, NumaPolicy};
pub use self::verbs::{
    AddressHandle, AnyReceiveQueue, AtomicDestination, Buffer, BufferArena, BufferList, BufferPool,
    Buffers, Capacity, Completion, CompletionKind, CompletionQueue, ConnectOptions, Connected,
    Destination, Endpoint, EventStream, Exposure, GlobalHeader, GlobalRoute, InPlace, Inline,
    IntoBuffers, MemoryRegion, MemoryWindow, Message, MigrationState, Mtu, Notifier, Path, Payload,
    Polled, Port, PortCounters, PortInfo, PortState, ProtectionDomain, QueuePair, QueuePairBuilder,
    QueuePairInfo, QueuePairState, RawSegment, RawSegments, Rc, ReceiveBatch, ReceiveQueue,
    Recipient, RegionSlice, RemoteAddress, Request, SendBatch, SendQueue, Sender, SharedBuffer,
    SharedReceiveQueue, StaticRate, Transport, Uc, Ud, Wake, access, op,
};

// A package has only what is under `driver`. Cargo copies the README there, and `docs` is a link.
#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/simulator.md")]
struct SimulatorPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/verbs.md")]
struct VerbsPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/memory.md")]
struct MemoryPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/tuning.md")]
struct TuningPage;

// Buffers move with every post and completion, so each must stay the size of one pointer.
static_assertions::assert_eq_size!(Option<Buffer>, BufferList, usize);
static_assertions::assert_impl_all!(Refused<Buffer>: std::error::Error);

/// Users rely on these types being `Send` and `Sync`, and a new private field could take that away
/// unseen.
macro_rules! assert_send_and_sync {
    ($($name:ty),*) => {$(static_assertions::assert_impl_all!($name: Send, Sync);)*};
}

assert_send_and_sync! {
    AddressHandle, Advertisement, Buffer, BufferList, BufferPool, Completion, CompletionQueue,
    Connecting<Rc>, Connection, ConnectionRequest<Rc>, Device, Error, EventStream,
    Exposure<access::Write>, Listener<Rc>, MemoryRegion<access::Write>, MemoryWindow, MulticastGroup,
    Notifier, Port, ProtectionDomain, QueuePair<Rc>, QueuePairBuilder<Rc>, ReceiveQueue<Rc>,
    Refused<Buffer>, SendQueue<Rc>, SharedReceiveQueue<Ud>, host::Card, transfer::Channel,
    transfer::ChannelBuilder, transfer::ChannelListener, transfer::Opening,
    transfer::RegistrationCache, transfer::Transfer<'static>, BufferArena,
    RegionSlice<access::Write>, SendBatch<'static, Rc>, SharedBuffer, transfer::SendHalf,
    transfer::ReceiveHalf, transfer::ReceiveInPlace<'static>, transfer::ReceiveInto<'static>,
    transfer::ChannelRequest, transfer::SharedCompletionQueue, transfer::Poller, transfer::Watch,
    transfer::Stream, transfer::StreamListener, transfer::StreamOpening, transfer::StreamRequest,
    transfer::BufferTransfer<'static>, status::Snapshot
}

#[cfg(doctest)]
#[doc = include_str!("../docs/fabric.md")]
struct FabricPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/streams.md")]
struct StreamsPage;

#[cfg(doctest)]
#[doc = include_str!("../docs/recovery.md")]
struct RecoveryPage;

#[cfg(all(doctest, feature = "status-socket"))]
#[doc = include_str!("../docs/operating.md")]
struct OperatingPage;

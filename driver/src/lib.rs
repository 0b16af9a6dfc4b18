//! A userspace driver, with safe verbs, for Mellanox InfiniHost InfiniBand cards.
//!
//! Most applications want the [`transfer`] layer: channels that connect by address, and carry reads,
//! writes and messages of any size. It is built on the verbs, which are the rest of this crate.
//!
//! For those, open a [`Device`], make a [`ProtectionDomain`] and a [`CompletionQueue`], and from
//! them a [`QueuePair`]. Connecting it, [by address](QueuePair::connect_to) or by hand, yields a
//! [`SendQueue`] and a [`ReceiveQueue`]. A post takes its [`Buffer`] by value, and the [`Completion`]
//! gives it back. Peers reach a [`MemoryRegion`] by RDMA. Datagrams go by an [`AddressHandle`], and
//! [`Device::events`] tells of all that happens apart from a request.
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

#![warn(clippy::missing_errors_doc)]

mod device;
mod error;
mod fabric;
mod hca;
pub mod host;
mod platform;
mod ring;
mod service;
pub mod transfer;
mod verbs;

pub use mthca_firmware_cmds::{CommandError, Failure as CommandFailure};
/// Simulated cards, for [`OpenOptions::open_simulated`].
#[cfg(feature = "sim")]
pub use mthca_sim as sim;

pub use self::device::{Device, DeviceInfo, OpenOptions};
pub use self::error::{
    Error, Fault, PollError, PoolEmpty, PostError, Refused, RequestError, Result, WorkError,
};
pub use self::fabric::{
    Address, Advertisement, Connecting, Connection, ConnectionRequest, DatagramService, Listener,
    ManagementInfo, ManagerState, ManagerStatus, MulticastGroup, PathRecord, RDMA_CM_QKEY,
    RejectReason, Service, ToAddress,
};
pub use self::hca::{Event, FirmwareVersion, Limits, Model, QueuePairEvent};
pub use self::platform::Interrupt;
pub use self::verbs::{
    AddressHandle, AnyReceiveQueue, Buffer, BufferList, BufferPool, Capacity, Completion,
    CompletionKind, CompletionQueue, ConnectOptions, Connected, Destination, Endpoint, EventStream,
    Exposure, GlobalHeader, GlobalRoute, Inline, MemoryRegion, MemoryWindow, MigrationState, Mtu,
    Notifier, Operation, Path, Payload, Port, PortCounters, PortInfo, PortState, ProtectionDomain,
    QueuePair, QueuePairBuilder, QueuePairInfo, QueuePairState, RawSegment, RawSegments, Rc,
    ReceiveBatch, ReceiveQueue, Recipient, RemoteAddress, Request, SendBatch, SendQueue, Sender,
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

// A buffer is one pointer, and the halves of a queue pair can go to different threads.
static_assertions::assert_eq_size!(Option<Buffer>, BufferList, usize);
static_assertions::assert_impl_all!(SendQueue<Rc>: Send);
static_assertions::assert_impl_all!(ReceiveQueue<Rc>: Send);
static_assertions::assert_impl_all!(SharedReceiveQueue<Ud>: Send);
static_assertions::assert_impl_all!(CompletionQueue: Send);
static_assertions::assert_impl_all!(BufferPool: Send);
static_assertions::assert_impl_all!(Connecting<Rc>: Send);
static_assertions::assert_impl_all!(Listener<Rc>: Send, Sync);
static_assertions::assert_impl_all!(Connection: Send, Sync);
static_assertions::assert_impl_all!(MulticastGroup: Send);
static_assertions::assert_impl_all!(transfer::Channel: Send);
static_assertions::assert_impl_all!(transfer::ChannelListener: Send);
static_assertions::assert_impl_all!(transfer::RegistrationCache: Send);
static_assertions::assert_impl_all!(Device: Send, Sync);
static_assertions::assert_impl_all!(Refused<Buffer>: Send, Sync, std::error::Error);

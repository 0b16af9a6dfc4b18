//! RDMA reads, RDMA writes and messages over a reliable connection, without a queue pair's limits
//! on size and depth.
//!
//! One end of a [`Channel`] [exposes](crate::ProtectionDomain::expose) a buffer and sends its
//! [`Descriptor`]. The other end reads or writes it at any offset.
//!
//! ```
//! # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
//! # fn main() -> mthca::Result<()> { set_up!(pd, port, _cq);
//! use mthca::access;
//! use mthca::transfer::Descriptor;
//!
//! port.set_ip_address([192, 0, 2, 1].into(), TIMEOUT)?;
//! let mut listener = pd.channel(&port).listen(7471)?;
//! let opening = pd.channel(&port).start_connecting("192.0.2.1:7471")?;
//! let (mut server, mut client) = (listener.wait(TIMEOUT)?.unwrap(), opening.wait()?);
//!
//! let exposure = pd.expose(pd.buffer(4096)?, access::Write)?;
//! server.send(&exposure.descriptor().to_bytes()).wait(TIMEOUT)?;
//!
//! let place = Descriptor::from_bytes(&client.receive().wait(TIMEOUT)?.unwrap())?;
//! client.write(b"hello", &place, 100).detach()?;
//! client.send(b"done").wait(TIMEOUT)?;
//!
//! server.receive().wait(TIMEOUT)?;
//! assert_eq!(&exposure.revoke()?[100..105], b"hello");
//! # Ok(()) }
//! ```
//!
//! Where the example calls `wait`, async code uses `.await`, on any runtime or on
//! [`Device::block_on`](crate::Device::block_on), and an event loop uses a [`Poller`]. A [`Stream`]
//! carries bytes as a `TcpStream` does. A [`RegistrationCache`] makes buffers of memory
//! that the application continues to own.

// The protocol between the two ends is our own, and its formats are in `mthca_abi::wire::channel`.
// A *transfer* is one read, write or send that the application starts. It is posted as one or more
// *pieces*, each of which is one work request. A piece of a send is also called a *part* of its
// message. A *notice* is an empty send that only carries a header. A *direct part* is a whole
// message that is copied and posted at once, with no transfer to keep track of it.

mod builder;
mod cache;
mod cache_entries;
mod cache_table;
mod channel;
mod credits;
mod descriptor;
mod engine;
mod farewell;
mod halves;
mod incoming;
mod listener;
mod occupancy;
mod opening;
mod outcome;
mod outgoing;
mod pieces;
mod progress;
mod receives;
mod request;
mod send_slots;
mod shared_cq;
mod source;
mod starts;
mod stream;
mod waiters;
mod waits;
mod watchdog;

pub use self::builder::ChannelBuilder;
pub use self::cache::{CacheInfo, RegistrationCache};
pub use self::channel::{Activity, Channel};
pub use self::descriptor::Descriptor;
pub use self::halves::{ReceiveHalf, SendHalf};
pub use self::listener::ChannelListener;
pub use self::occupancy::Occupancy;
pub use self::opening::Opening;
pub use self::outcome::{Done, Failure};
pub use self::receives::{ReceiveInPlace, ReceiveInto};
pub use self::request::ChannelRequest;
pub use self::shared_cq::SharedCompletionQueue;
pub use self::source::Source;
pub use self::stream::{BufferTransfer, Stream, StreamListener, StreamOpening, StreamRequest};
pub use self::waits::{Pending, Transfer};
pub use crate::error::{DescriptorError, TransferError};
pub use crate::wake::{Poller, Watch};

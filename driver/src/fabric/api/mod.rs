//! The public calls that use QP1: connections, listeners, multicast groups, datagram services and
//! paths.
//!
//! They do the jobs of librdmacm. Each takes its port's lock through `GsiHandle`, and never holds
//! that lock while it sleeps or after it returns.

mod connection;
mod datagram_service;
mod endpoint;
mod group;
mod listener;
mod port;
#[cfg(feature = "raw")]
pub mod raw;

pub use self::connection::{Connecting, Connection};
pub use self::datagram_service::{Advertisement, DatagramService, RDMA_CM_QKEY};
pub use self::group::MulticastGroup;
pub use self::listener::{ConnectionRequest, Listener};
pub use self::port::PathRecord;

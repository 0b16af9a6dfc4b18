//! What applications see of the fabric. Each handle locks its port only for the length of a call.

mod connection;
mod datagram_service;
mod group;
mod listener;
mod port;

pub use self::connection::{Connecting, Connection};
pub use self::datagram_service::{Advertisement, DatagramService, RDMA_CM_QKEY};
pub use self::group::MulticastGroup;
pub use self::listener::{ConnectionRequest, Listener};
pub use self::port::PathRecord;

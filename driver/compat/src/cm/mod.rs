//! librdmacm, on the driver's connection manager.
//!
//! An identifier's work goes on in the background: on the service thread for a connection, and on a
//! short-lived thread for an address, a lookup or a join. The result waits on the event channel as a
//! `Notice`. As in librdmacm, the thread that takes the event then updates the identifier and moves
//! its queue pair, so no other thread writes what the program may be reading.
//!
//! Limits:
//! - Addresses are IPv4, and the card has one, on its first active port. A multicast group may have
//!   an IPv6 address too. `AF_IB` gives `EAFNOSUPPORT`.
//! - The port spaces are `RDMA_PS_TCP` and `RDMA_PS_UDP`. Others give `EOPNOTSUPP`.
//! - A send-only member joins as a full member, and attaches no queue pair.
//! - The type of service is accepted and ignored.
//! - A process that exits ends its connections. One that is killed cannot, as no kernel does it. On
//!   a simulated switch its peers notice that its port has gone. On real cards they learn of it only
//!   when a request fails, as when a machine loses power.

mod background;
pub mod binding;
pub mod connection;
pub mod datagram;
pub mod endpoint;
pub mod events;
pub mod host;
pub mod id;
pub mod listener;
mod ports;
pub mod queues;
mod sockaddr;

//! What travels on an InfiniBand link: packet headers, management datagrams and our own formats.
//!
//! These layouts were taken from Linux and OpenSM, not from the InfiniBand specification itself.

pub mod arp;
pub mod channel;
pub mod cm;
pub mod erf;
pub mod header;
pub mod mad;
pub mod notice;
pub mod performance;
pub mod sa;
pub mod switch;

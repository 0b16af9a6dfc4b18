//! What travels on an InfiniBand link.

pub mod arp;
pub mod channel;
pub mod cm;
pub mod header;
pub mod mad;
pub mod notice;
pub mod performance;
pub mod sa;
pub mod switch;

//! What travels on an InfiniBand link.

pub mod header;
pub mod mad;
pub mod performance;
pub mod sa;

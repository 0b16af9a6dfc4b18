//! What travels on an InfiniBand link.

pub mod header;
pub mod mad;
pub mod notice;
pub mod performance;
pub mod sa;
pub mod switch;

//! The lock-free queues between the application's threads and the card.
//!
//! loom-tests compiles this folder as it is, so it may use nothing of the driver but
//! `platform::{sync, Entries, Entry, Record, Doorbells}` and `error::PollError`.

pub mod alerts;
pub mod completion;
pub mod inbox;
pub mod owned;
pub mod pool;
pub mod receive;
pub mod send;
pub mod slots;
pub mod wqe;

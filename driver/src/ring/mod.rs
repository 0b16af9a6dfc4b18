//! The lock-free queues between the application's threads and the card.
//!
//! loom-tests compiles this folder as it is, so it may use nothing of the driver but
//! `platform::{sync, Entries, Entry, Place, Record, Doorbells}` and `error::PollError`.

pub mod alerts;
pub mod arming;
pub mod completion;
pub mod cqes;
pub mod events;
pub mod inbox;
pub mod owned;
pub mod pool;
pub mod receive;
pub mod send;
pub mod shared_receive;
pub mod shared_slots;
pub mod slots;
pub mod wqe;

use crate::platform::{Doorbells, Record};

/// How a queue tells the card of its progress.
pub struct Bell {
    /// Tavor has no records, and is told everything by doorbell.
    pub record: Option<Record>,
    pub doorbells: Doorbells,
    /// Of the queue pair, shared receive queue or completion queue.
    pub number: u32,
}

impl Bell {
    #[inline(always)]
    fn is_tavor(&self) -> bool {
        self.record.is_none()
    }
}

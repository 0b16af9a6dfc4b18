//! The data path: lock-free queues between the application's threads and the card.
//!
//! One thread, the *poster*, writes work queue entries (WQEs) and rings the queue's doorbell. The
//! card runs them and writes completion queue entries (CQEs), which one thread, the *poller*,
//! reads. Each posted request has a *slot* in ordinary memory, which owns the request's buffers
//! from the post until the poll. A *position* is a count of entries that wraps only at 2^32; an
//! *index* is a position modulo the size of the ring.
//! The *consumer index* of a CQ or an EQ keeps its usual name, although it is a position.
//!
//! | To learn how | Read |
//! |---|---|
//! | a WQE is written, linked and announced | `wqe`, `send`, `send_batch`, `receive`, `shared_receive` |
//! | a queue with buffers of its own receives, and posts them again | `receive_run`, `repost` |
//! | a request's buffers get from the poster to the poller | `slots`, `shared_slots` |
//! | a CQE is read and matched to its request | `ownership`, `cqes`, `wq_table`, `completion` |
//! | other threads reach a poller | `alerts`, `wq_updates` |
//! | a thread sleeps until a completion | `arming`, `events` |
//! | a dropped buffer returns to its pool, also if it was shared | `pool` |
//!
//! The two generations of card differ in how they are told of progress. Tavor (the MT23108, and the
//! MT25208 in its compatible mode) is told everything by MMIO doorbells. The mem-free cards also
//! read counters, called doorbell records, from host memory. "The PRM" is Mellanox's Programmer's
//! Reference Manual, whose layouts are in iPXE's `MT25218_PRM.h` and, for Tavor, in `MT23108_PRM.h`
//! in iPXE's history.
//!
//! loom-tests compiles this directory as it is, so it may use nothing of the driver but
//! `platform::{sync, RingEntries, RingEntry, RingCursor, DbRecordRef, UarPage}` and
//! `error::PollError`.

pub mod alerts;
pub mod arming;
pub mod completion;
pub mod cqes;
pub mod events;
pub mod ownership;
pub mod pool;
pub mod receive;
pub mod receive_run;
pub mod repost;
pub mod send;
pub mod send_batch;
pub mod shared_receive;
pub mod shared_slots;
pub mod slots;
pub mod wq_table;
pub mod wq_updates;
pub mod wqe;

use crate::platform::{DbRecordRef, UarPage};

/// The means by which one queue tells the card of new WQEs or of consumed CQEs.
pub struct Doorbell {
    /// The queue's doorbell record on a mem-free card. `None` on Tavor, which has no records.
    pub record: Option<DbRecordRef>,
    /// The page of MMIO doorbell registers, which all queues of the device share.
    pub uar: UarPage,
    /// The QPN, SRQN or CQN that names the queue in a doorbell.
    pub number: u32,
}

impl Doorbell {
    #[inline(always)]
    fn is_tavor(&self) -> bool {
        self.record.is_none()
    }
}

//! The barriers between DMA memory and the card's registers. No other module has a fence.
//!
//! | First | Then | Or else | Kept in order by |
//! |---|---|---|---|
//! | A WQE, record or mailbox is written, or an entry given back | A doorbell or register is written | The card reads what was there before | [`before_register_write`] |
//! | A register is read | A mailbox, CQE or EQE is read | We miss what the card wrote before it answered | [`after_register_read`] |
//! | A WQE is written, or a CQE given back | Its link or record is written | A card that needs no doorbell is too early | The release stores of [`Entry`](super::Entry) and [`Record`](super::Record) |
//! | An entry's owner is read | The rest of it, or its buffer, is read | We read half of it | The acquire load of [`Entry`](super::Entry) |
//! | Tavor's CQ doorbell is written | Another thread posts to the freed slot | The completion queue overruns | The release store that frees the slot |
//!
//! x86-64 keeps uncached accesses in order with ordinary ones, so each of these only has to stop
//! the compiler. That holds because no BAR is mapped for write combining. Other processors need
//! real instructions, which we cannot test.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::sync::fence;

#[cfg(not(all(target_arch = "x86_64", target_pointer_width = "64", target_os = "linux")))]
compile_error!("mthca runs only on x86-64 Linux: its memory barriers are not tested elsewhere");

/// Everything written to DMA memory so far reaches it before the next register or doorbell write.
#[inline(always)]
pub fn before_register_write() {
    fence(Release);
}

/// What the card wrote before a register took the value just read is visible to later reads.
#[inline(always)]
pub fn after_register_read() {
    fence(Acquire);
}

//! The barriers between DMA memory and the card's registers.
//!
//! Within DMA memory, order comes from the release stores and acquire loads of
//! [`Entry`](super::Entry) and [`Record`](super::Record). x86-64 keeps uncached accesses in order
//! with ordinary ones, so each barrier here only has to stop the compiler. Other processors need
//! real instructions, which we cannot test.

use std::sync::atomic::{Ordering, fence};

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
compile_error!("mthca's memory barriers are only known to be right on x86-64 Linux");

/// Everything written to DMA memory so far reaches it before the next register or doorbell write.
#[inline(always)]
pub fn before_register_write() {
    fence(Ordering::Release);
}

/// What the card wrote before a register took the value just read is visible to later reads.
#[inline(always)]
pub fn after_register_read() {
    fence(Ordering::Acquire);
}

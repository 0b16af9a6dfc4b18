//! Mapped BARs.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use mthca_abi::card::PAGE_SIZE;
use volatile::VolatilePtr;
use zerocopy::{Immutable, IntoBytes};

use super::barrier;

/// Part of a BAR. Accesses use native integers: a volatile access to a byte array would be split.
#[derive(Clone)]
pub struct Mmio {
    base: NonNull<u8>,
    len: usize,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: the memory belongs to a device, which takes accesses from any thread at any time.
unsafe impl Send for Mmio {}
// SAFETY: as above.
unsafe impl Sync for Mmio {}

impl Mmio {
    /// # Safety
    /// `base` must be 8-byte aligned and stay valid for `len` bytes of volatile access for as long
    /// as `owner` lives.
    pub unsafe fn new(base: NonNull<u8>, len: usize, owner: Arc<dyn Send + Sync>) -> Self {
        Self { base, len, _owner: owner }
    }

    /// The dword at `offset`, if that is inside the mapping and aligned.
    pub fn dword(&self, offset: usize) -> Option<VolatilePtr<'_, u32>> {
        (offset.is_multiple_of(4) && offset < self.len & !3).then(|| {
            // SAFETY: just checked to be an aligned dword of the mapping, which `self` keeps.
            unsafe { VolatilePtr::new(self.base.add(offset).cast()) }
        })
    }
}

/// Delivers a doorbell, given its offset in the page, to a card whose BAR is not memory.
pub type DoorbellTrap = Arc<dyn Fn(usize, [u8; 8]) + Send + Sync>;

/// One UAR page.
#[derive(Clone)]
pub struct Doorbells(Target);

#[derive(Clone)]
enum Target {
    /// At least a page long.
    Mapped(Mmio),
    #[cfg_attr(not(feature = "vfio-user"), expect(dead_code))]
    Trapped(DoorbellTrap),
}

impl Doorbells {
    pub(super) fn mapped(page: Mmio) -> Self {
        assert!(page.len >= PAGE_SIZE);
        Self(Target::Mapped(page))
    }

    #[cfg(feature = "vfio-user")]
    pub(super) fn trapped(trap: DoorbellTrap) -> Self {
        Self(Target::Trapped(trap))
    }

    /// Rings the doorbell at `OFFSET`, after all earlier writes to DMA memory.
    ///
    /// It is a single 64-bit store, so threads that share the page need no lock.
    #[inline(always)]
    pub fn ring<const OFFSET: usize>(&self, doorbell: impl IntoBytes + Immutable) {
        const { assert!(OFFSET.is_multiple_of(8) && OFFSET < PAGE_SIZE) };
        let mut bytes = [0; 8];
        bytes.copy_from_slice(doorbell.as_bytes());
        barrier::before_register_write();
        match &self.0 {
            Target::Mapped(page) => {
                // SAFETY: an aligned quadword of the page, which `mapped` checked is whole.
                let register = unsafe { VolatilePtr::new(page.base.add(OFFSET).cast::<u64>()) };
                register.write(u64::from_ne_bytes(bytes));
            }
            Target::Trapped(trap) => call_trap(&**trap, OFFSET, bytes),
        }
    }
}

/// It cannot unwind, which spares every post a path for that.
#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions, reason = "only Rust calls it")]
extern "C" fn call_trap(
    trap: &(dyn Fn(usize, [u8; 8]) + Send + Sync),
    offset: usize,
    bytes: [u8; 8],
) {
    trap(offset, bytes);
}

//! loom's primitives, under the names that the driver takes from its own `sync`.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::Ordering;

pub use loom::cell::UnsafeCell;
use loom::sync::atomic;
pub use loom::sync::atomic::{AtomicPtr, fence};
pub use loom::sync::{Arc, Mutex};

thread_local! {
    /// All of a model's threads run on one of the system's.
    static ATOMICS: RefCell<Vec<Rc<atomic::AtomicU32>>> = RefCell::default();
}

/// The index of one of loom's. It has the size of a real one, so that the driver's own address
/// arithmetic finds it in DMA memory.
#[repr(transparent)]
pub struct AtomicU32(u32);

/// Two dwords, of which the card may see one before the other.
#[derive(Default)]
#[repr(C, align(8))]
pub struct AtomicU64(pub(super) [AtomicU32; 2]);

pub fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
    mutex.lock().expect("no model panics with a lock held")
}

/// A plain copy into DMA memory, which the card may see in any order.
///
/// # Safety
/// As for `std::ptr::copy_nonoverlapping`, and `to` must be whole dwords of DMA memory.
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    for offset in (0..len).step_by(4) {
        // SAFETY: the caller's promise.
        unsafe {
            let dword = from.add(offset).cast::<u32>().read_unaligned();
            (*to.add(offset).cast::<AtomicU32>()).store(dword, Ordering::Relaxed);
        }
    }
}

/// Between two schedules, when none of them is left.
pub(crate) fn forget_atomics() {
    ATOMICS.with_borrow_mut(Vec::clear);
}

impl AtomicU32 {
    pub fn new(value: u32) -> Self {
        let atomic = Rc::new(atomic::AtomicU32::new(value));
        ATOMICS.with_borrow_mut(|atomics| {
            atomics.push(atomic);
            Self(atomics.len() as u32 - 1)
        })
    }
}

impl Default for AtomicU32 {
    fn default() -> Self {
        Self::new(0)
    }
}

impl Deref for AtomicU32 {
    type Target = atomic::AtomicU32;

    fn deref(&self) -> &Self::Target {
        // SAFETY: the table keeps it in place until the schedule, and so this borrow, has ended.
        unsafe { &*ATOMICS.with_borrow(|atomics| Rc::as_ptr(&atomics[self.0 as usize])) }
    }
}

impl AtomicU64 {
    pub fn store(&self, value: u64, order: Ordering) {
        let dwords: [u32; 2] = zerocopy::transmute!(value);
        self.0.iter().zip(dwords).for_each(|(atomic, dword)| atomic.store(dword, order));
    }
}

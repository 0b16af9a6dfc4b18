//! Arenas: one registration that is cut into buffers of any size.
//!
//! A buffer of an arena returns as a pool's does, on whatever thread drops it. The arena's owner
//! frees that buffer's bytes at its next `take`, so the allocator needs no lock.

#![allow(unsafe_code)]

use std::{fmt, mem};

use offset_allocator::ext::min_allocator_size;
use offset_allocator::{Allocation, Allocator};

use super::buffer::{ALIGNMENT, Buffer, BufferState, MAX_LEN, MAX_POOL_BUFFERS};
use super::registration::{Registration, SharedRegistration};
use crate::error::{Error, PoolEmpty, Result, within};
use crate::hca::MptAccess;
use crate::ring::pool::Pool;
use crate::verbs::ProtectionDomain;

/// The allocator counts in units of [`ALIGNMENT`] bytes, with 32 bits.
const MAX_ARENA_LEN: usize = ALIGNMENT << 31;

/// One registration from which [`Buffer`]s of any size are taken. Taking one allocates nothing,
/// makes no system call, and costs the same however many are in use.
///
/// Every buffer starts on a 64-byte boundary, and shares no cache line with another. Dropping it,
/// on any thread, gives its bytes back to the arena. Buffers may outlive the arena.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
/// # fn main() -> mthca::Result<()> { set_up!(pd, _port, _cq);
/// let mut arena = pd.buffer_arena(1000, 1 << 20)?;
/// let (small, large) = (arena.take(24)?, arena.take(300_000)?);
/// assert_eq!((small.len(), large.len()), (24, 300_000));
/// assert!(large.as_ptr().addr().is_multiple_of(64));
/// # Ok(()) }
/// ```
pub struct BufferArena {
    buffers: Pool<BufferState>,
    allocator: Allocator,
    /// The bytes that each buffer has, by the buffer's index in the pool.
    allocations: Box<[Option<Allocation>]>,
    capacity: usize,
    /// Set while the allocator runs. It logs in the middle of its changes, so a logger that panics
    /// could leave it in a state in which it gives the same bytes out twice.
    is_poisoned: bool,
}

/// The units that `len` bytes take. The allocator sorts free space into size classes, and would not
/// find a freed block again for the same `len` unless the block had the size of a class.
fn units(len: usize) -> u32 {
    min_allocator_size(len.div_ceil(ALIGNMENT).max(1) as u32)
}

impl ProtectionDomain {
    /// Allocates and registers an arena of at least `total_len` zeroed bytes, of which up to `count`
    /// buffers can be in use at once.
    ///
    /// A buffer takes its length rounded up to 64 bytes, and above 1 KiB up to an eighth more.
    /// Buffers never move, so leave room for the gaps between them too.
    ///
    /// # Errors
    /// [`Error::OverLimit`] for more than 2²⁴ buffers or 128 GiB, and
    /// otherwise as for [`buffer`](Self::buffer).
    #[doc(alias = "ibv_reg_mr")]
    pub fn buffer_arena(&self, count: usize, total_len: usize) -> Result<BufferArena> {
        let count = within("a buffer count", count, MAX_POOL_BUFFERS)?;
        let units = units(within("an arena's length", total_len, MAX_ARENA_LEN)?);
        let capacity = units as usize * ALIGNMENT;
        let registration = SharedRegistration::new(Registration::allocate(
            self,
            capacity,
            MptAccess::LOCAL_WRITE,
        )?);
        // SAFETY: a buffer of no bytes overlaps no other.
        let empty = |_| unsafe { BufferState::new(registration.clone(), 0, 0) };
        Ok(BufferArena {
            buffers: Pool::new((0..count).map(empty)),
            // The allocator needs a node for each buffer and each gap, and keeps one spare.
            allocator: Allocator::with_max_allocs(units, 2 * count as u32 + 2),
            allocations: vec![None; count].into(),
            capacity,
            is_poisoned: false,
        })
    }
}

impl BufferArena {
    /// Takes a buffer whose length and capacity are `len`. It holds whatever bytes were there last.
    ///
    /// # Errors
    /// [`Error::PoolEmpty`] if the arena's count of buffers is in use or no
    /// gap is wide enough. [`Error::OverLimit`] if waiting cannot help:
    /// beyond the arena's [`capacity`](Self::capacity), or from 2 GiB up.
    #[inline]
    pub fn take(&mut self, len: usize) -> Result<Buffer> {
        let Self { buffers, allocator, allocations, capacity, is_poisoned } = self;
        within("a buffer length", len, (*capacity).min(MAX_LEN as usize))?;
        if mem::replace(is_poisoned, true) {
            return Err(Error::Invalid("an arena whose last `take` has panicked"));
        }
        let free = |index: u32| {
            if let Some(allocation) = allocations[index as usize].take() {
                allocator.free(allocation);
            }
        };
        let taken = buffers.reclaim_and_take(free);
        let taken = taken.and_then(|state| Some((state, allocator.allocate(units(len))?)));
        *is_poisoned = false;
        let (mut state, allocation) = taken.ok_or(PoolEmpty)?;
        allocations[state.index() as usize] = Some(allocation);
        // SAFETY: the allocator's units lie inside the registration, and it gives these to no other
        // buffer until this one has been dropped. `len` fits in them, and is at most `MAX_LEN`.
        unsafe { state.relocate(allocation.offset as usize * ALIGNMENT, len) };
        Ok(Buffer(state))
    }

    /// Counts how many more buffers may be in use at once, if their bytes fit.
    pub fn available(&self) -> usize {
        self.buffers.available().count()
    }

    /// Counts the bytes that no buffer has. They need not be in one piece.
    pub fn available_bytes(&self) -> usize {
        let bytes = |allocation: &Option<Allocation>| {
            allocation.map_or(0, |one| self.allocator.allocation_size(one) as usize * ALIGNMENT)
        };
        // The bytes of a dropped buffer stay allocated until the next `take`.
        let dropped =
            self.buffers.available().map(|index| bytes(&self.allocations[index as usize]));
        self.capacity - self.allocations.iter().map(bytes).sum::<usize>() + dropped.sum::<usize>()
    }

    /// The arena's size in bytes.
    pub fn capacity(&self) -> usize {
        self.capacity
    }
}

impl fmt::Debug for BufferArena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferArena").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}

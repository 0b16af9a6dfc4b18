//! Allocation of DMA memory. Small pieces share arenas, as the kernel limits the number of mappings.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

use mthca_abi::card::PAGE_SIZE;
use range_alloc::RangeAllocator;

use super::Platform;
use super::iommu::Iommu;
use super::memory::{DmaMemory, HUGE_PAGE_SIZE};
use super::sync::lock;
use crate::error::{Error, Refused, Result, within};

const ARENA_SIZE: usize = HUGE_PAGE_SIZE;
/// Beyond any address space, and clear of overflow when rounded up.
const LARGEST_ALLOCATION: usize = 1 << 47;

pub struct Dma {
    iommu: Arc<Iommu>,
    /// An arena goes when its last piece does.
    arenas: Mutex<Vec<Weak<Arena>>>,
}

struct Arena {
    memory: DmaMemory,
    free: Mutex<RangeAllocator<usize>>,
}

struct Lease {
    arena: Arc<Arena>,
    range: Range<usize>,
}

impl Dma {
    /// No bus address will lie in `avoid`, or in one of the card's BARs.
    pub fn new(platform: Arc<dyn Platform>, avoid: Range<u64>) -> Result<Self> {
        Ok(Self { iommu: Arc::new(Iommu::new(platform, avoid)?), arenas: Mutex::default() })
    }

    /// At least `len` zeroed bytes, in whole pages. The bus address is aligned to the length,
    /// rounded up to a power of two, or to 1 GiB.
    pub fn allocate(&self, len: usize) -> Result<DmaMemory> {
        let len = within("an allocation", len, LARGEST_ALLOCATION)?;
        let len = len.max(1).next_multiple_of(PAGE_SIZE);
        if len > ARENA_SIZE / 2 {
            return DmaMemory::map_new(&self.iommu, len);
        }
        let mut arenas = lock(&self.arenas);
        arenas.retain(|arena| arena.strong_count() > 0);
        let mut newest_first = arenas.iter().rev().filter_map(Weak::upgrade);
        if let Some(piece) = newest_first.find_map(|arena| arena.carve(len)) {
            return Ok(piece);
        }
        let memory = DmaMemory::map_new(&self.iommu, ARENA_SIZE)?;
        let arena =
            Arc::new(Arena { memory, free: Mutex::new(RangeAllocator::new(0..ARENA_SIZE)) });
        arenas.push(Arc::downgrade(&arena));
        Ok(arena.carve(len).expect("an empty arena has room for half its size"))
    }

    /// Lets the card reach the application's own memory.
    pub fn pin(&self, memory: Vec<u8>) -> Result<DmaMemory, Refused<Vec<u8>, Error>> {
        DmaMemory::map_vec(&self.iommu, memory)
    }

    /// Likewise for whole pages that the application keeps.
    ///
    /// # Safety
    /// They must be mapped now, and later wherever the card or the result is made to touch them.
    #[allow(unsafe_code)]
    pub unsafe fn pin_kept(&self, pages: NonNull<[u8]>) -> Result<DmaMemory> {
        // SAFETY: the caller's promise.
        unsafe { DmaMemory::map_kept(&self.iommu, pages) }
    }

    /// Cuts the card off from all memory, for good, and says whether that worked.
    pub fn revoke_all(&self) -> bool {
        self.iommu.revoke_all()
    }
}

impl Arena {
    #[allow(unsafe_code)]
    fn carve(self: Arc<Self>, len: usize) -> Option<DmaMemory> {
        let range = lock(&self.free).allocate_range_aligned(len, len.next_power_of_two()).ok()?;
        let lease = Box::new(Lease { arena: Arc::clone(&self), range: range.clone() });
        // SAFETY: the lease holds the arena, and the range stays allocated until it is dropped.
        Some(unsafe { self.memory.part(range, lease) })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.arena.free).free_range(self.range.clone());
    }
}

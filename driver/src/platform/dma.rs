//! Allocates and pins DMA memory. Small allocations share arenas, because the kernel limits the
//! number of IOMMU mappings.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use mthca_abi::card::PAGE_SIZE;

use super::arenas::{ARENA_SIZE, SizeClass};
use super::iommu::Iommu;
use super::memory::DmaMemory;
use super::{Platform, Protection};
use crate::error::{Error, Fault, Refused, Result, within};

/// The number of slot sizes: each power of two from a page to half an arena.
const SIZE_CLASSES: usize = (ARENA_SIZE / PAGE_SIZE).ilog2() as usize;
/// The size of the first arena for smaller slots, which is itself a slot. A size that is little
/// used therefore pins no whole arena.
const FIRST_ARENA_SIZE: usize = 256 << 10;
/// More than a process can map, but small enough that rounding a size up cannot overflow.
const LARGEST_ALLOCATION: usize = 1 << 47;

/// The allocator of one card's DMA memory.
pub struct Dma {
    iommu: Arc<Iommu>,
    /// The arenas of each slot size, smallest first.
    classes: [Arc<SizeClass>; SIZE_CLASSES],
}

impl Dma {
    /// Makes an allocator whose bus addresses lie neither in `avoid` nor in one of the card's BARs,
    /// and whose memory comes from `numa_node` if it can.
    pub fn new(
        platform: Arc<dyn Platform>,
        avoid: Range<u64>,
        numa_node: Option<u32>,
    ) -> Result<Self> {
        let classes = std::array::from_fn(|index| SizeClass::new(PAGE_SIZE << index));
        Ok(Self { iommu: Arc::new(Iommu::new(platform, avoid, numa_node)?), classes })
    }

    /// Allocates at least `len` zeroed bytes, in whole pages. The bus address is aligned to the
    /// length rounded up to a power of two, or to 1 GiB if that is less.
    pub fn allocate(&self, len: usize) -> Result<DmaMemory> {
        let len = within("an allocation", len, LARGEST_ALLOCATION)?;
        let len = len.max(1).next_multiple_of(PAGE_SIZE);
        if len > ARENA_SIZE / 2 {
            return DmaMemory::map_new(&self.iommu, len);
        }
        let slot_size = len.next_power_of_two();
        self.classes[(slot_size / PAGE_SIZE).ilog2() as usize].allocate(len, |is_first| {
            if is_first && slot_size < FIRST_ARENA_SIZE {
                self.allocate(FIRST_ARENA_SIZE)
            } else {
                DmaMemory::map_new(&self.iommu, ARENA_SIZE)
            }
        })
    }

    /// Pins the application's vector where it lies, so that the card can reach it.
    pub fn pin(&self, memory: Vec<u8>) -> Result<DmaMemory, Refused<Vec<u8>, Error>> {
        DmaMemory::map_vec(&self.iommu, memory)
    }

    /// Pins whole pages that the application goes on owning. The card gets at least the `needed`
    /// access.
    ///
    /// # Safety
    /// `pages` must be mapped in this process now. Once the application has unmapped a page,
    /// neither the card nor the result's methods may be made to touch it. Those methods may not be
    /// made to write a read-only page.
    #[allow(unsafe_code)]
    pub unsafe fn pin_user_pages(
        &self,
        pages: NonNull<[u8]>,
        needed: Protection,
    ) -> Result<DmaMemory> {
        // SAFETY: the caller promises that `pages` are mapped now, and that nothing touches a page
        // after it is unmapped or writes one that is read-only.
        unsafe { DmaMemory::map_user_pages(&self.iommu, pages, needed) }
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.iommu.mapped_bytes()
    }

    /// Cuts the card off from all memory for good, and returns whether that worked. Every later
    /// mapping fails with `fault`.
    pub fn revoke_all(&self, fault: Fault) -> bool {
        self.iommu.revoke_all(fault)
    }
}

//! The card's space of bus addresses (IOVAs): which are free, and what is mapped at the others.
//!
//! Source: `vfio_dma_do_map` in Linux's `drivers/vfio/vfio_iommu_type1.c`, for the errors of
//! mapping.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::ops::{Range, RangeInclusive};
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use mthca_abi::card::PAGE_SIZE;
use rustix::process::{Resource, getrlimit};

use super::sync::lock;
use super::{Platform, Protection, RangeAllocator, SharedMemory, config};
use crate::error::{Error, Fault, Result};

/// Addresses from here up are used first. Below 4 GiB lie the bridge windows of 32-bit BARs, where
/// a PCIe switch could divert the card's DMA to another device.
const PREFERRED_START: u64 = 1 << 32;
/// The largest page size of any IOMMU. More alignment than this gains nothing.
const LARGEST_ALIGNMENT: u64 = 1 << 30;
/// No address from here up is used, so that the allocator's arithmetic cannot overflow.
const ADDRESS_LIMIT: u64 = 1 << 62;

/// One card's IOMMU mappings.
pub struct Iommu {
    platform: Arc<dyn Platform>,
    space: Mutex<IovaSpace>,
    /// Whether the lack of huge pages has been logged, so that it is logged only once.
    pub has_lacked_huge_pages: AtomicBool,
    /// The NUMA node that new memory should come from.
    pub numa_node: Option<u32>,
}

struct IovaSpace {
    /// An allocator for each usable range of addresses, in order of preference.
    free: Vec<RangeAllocator>,
    /// The length of each mapping, by its address.
    mapped: BTreeMap<u64, usize>,
    /// The sum of those lengths.
    mapped_bytes: u64,
    /// Why the card was cut off from memory, if it has been.
    revoked: Option<Fault>,
}

impl Iommu {
    pub fn new(
        platform: Arc<dyn Platform>,
        avoid: Range<u64>,
        numa_node: Option<u32>,
    ) -> Result<Self> {
        let mut holes = config::bar_windows(&*platform)?;
        holes.push(avoid);
        let space = Mutex::new(IovaSpace::new(usable_ranges(platform.iova_ranges()?, &holes)));
        Ok(Self { platform, space, has_lacked_huge_pages: AtomicBool::new(false), numa_node })
    }

    /// Maps whole pages, and returns their bus address. The address is aligned to `len` rounded up
    /// to a power of two, or to 1 GiB if that is less, so that the card's translation table (MTT)
    /// can use large pages.
    ///
    /// # Safety
    /// The memory must stay allocated until [`unmap`](Self::unmap) has succeeded, or at least for
    /// as long as the card can be made to touch it.
    pub unsafe fn map(
        &self,
        memory: NonNull<u8>,
        len: usize,
        protection: Protection,
    ) -> Result<u64> {
        if self.shared_memory().is_some() {
            return Err(Error::PrivateMemory);
        }
        // SAFETY: the caller keeps the memory allocated for as long as the card can be made to
        // touch it.
        self.map_by(len, |iova| unsafe { self.platform.map_dma(iova, memory, len, protection) })
    }

    pub fn shared_memory(&self) -> Option<&dyn SharedMemory> {
        self.platform.shared_memory()
    }

    /// Chooses an address as [`map`](Self::map) does, and calls `map_at` to put the memory there.
    pub fn map_by(&self, len: usize, map_at: impl FnOnce(u64) -> io::Result<()>) -> Result<u64> {
        let mut space = lock(&self.space);
        if let Some(fault) = space.revoked {
            return Err(Error::DeviceFailed(fault));
        }
        let iova = space.allocate(len as u64)?;
        if let Err(cause) = map_at(iova) {
            space.release(iova, len);
            let memlock_limit = match cause.kind() {
                io::ErrorKind::OutOfMemory => getrlimit(Resource::Memlock).current,
                // The kernel says ENOSPC, whose text "No space left on device" would mislead.
                io::ErrorKind::StorageFull => {
                    let what = "IOMMU mappings (vfio_iommu_type1's dma_entry_limit)";
                    let total = space.mapped.len() as u64;
                    return Err(Error::Exhausted { what, needed: 1, free: 0, total });
                }
                _ => None,
            };
            return Err(Error::Pin { bytes: len, memlock_limit, cause });
        }
        space.mapped.insert(iova, len);
        space.mapped_bytes += len as u64;
        Ok(iova)
    }

    /// Removes the mapping at `iova`, if there is one. On success the card can no longer reach that
    /// memory.
    pub fn unmap(&self, iova: u64) -> io::Result<()> {
        let mut space = lock(&self.space);
        if let Some(&len) = space.mapped.get(&iova) {
            self.platform.unmap_dma(iova, len)?;
            space.mapped.remove(&iova);
            space.mapped_bytes -= len as u64;
            space.release(iova, len);
        }
        Ok(())
    }

    /// Unmaps everything and says whether that worked. Every later mapping fails with `fault`.
    pub fn revoke_all(&self, fault: Fault) -> bool {
        let mut space = lock(&self.space);
        space.revoked = Some(fault);
        space.mapped.retain(|&iova, &mut len| self.platform.unmap_dma(iova, len).is_err());
        space.mapped_bytes = space.mapped.values().map(|&len| len as u64).sum();
        space.mapped.is_empty()
    }

    pub fn mapped_bytes(&self) -> u64 {
        lock(&self.space).mapped_bytes
    }
}

impl IovaSpace {
    fn new(usable: Vec<Range<u64>>) -> Self {
        let free = usable.into_iter().map(|range| RangeAllocator::new(range, LARGEST_ALIGNMENT));
        Self { free: free.collect(), mapped: BTreeMap::new(), mapped_bytes: 0, revoked: None }
    }

    fn allocate(&mut self, len: u64) -> Result<u64> {
        let found = self.free.iter_mut().find_map(|free| free.allocate(len));
        found.map(|range| range.start).ok_or_else(|| Error::Exhausted {
            what: "bytes of bus address space",
            needed: len,
            free: self.free.iter().map(RangeAllocator::free).sum(),
            total: self.free.iter().map(RangeAllocator::total).sum(),
        })
    }

    fn release(&mut self, iova: u64, len: usize) {
        if let Some(free) = self.free.iter_mut().find(|free| free.contains(iova)) {
            free.release(iova..iova + len as u64);
        }
    }
}

/// The ranges that the kernel allows, less `holes` and page 0, in order of preference.
fn usable_ranges(allowed: Vec<RangeInclusive<u64>>, holes: &[Range<u64>]) -> Vec<Range<u64>> {
    let half_open = |r: RangeInclusive<u64>| *r.start()..r.end().saturating_add(1);
    // The empty hole splits a range that spans 4 GiB, so that its upper part can be sorted before
    // its lower part.
    let always = [0..PAGE_SIZE as u64, PREFERRED_START..PREFERRED_START, ADDRESS_LIMIT..u64::MAX];
    let whole = allowed.into_iter().map(half_open).collect();
    let mut usable = without(without(whole, holes), &always);
    usable.sort_by_key(|range| (range.start < PREFERRED_START, range.start));
    usable
}

/// What is left of `ranges` when `holes` are cut out. An empty hole splits the range that it is in.
pub(super) fn without(ranges: Vec<Range<u64>>, holes: &[Range<u64>]) -> Vec<Range<u64>> {
    holes.iter().fold(ranges, |ranges, hole| {
        ranges
            .into_iter()
            .flat_map(|r| [r.start..r.end.min(hole.start), r.start.max(hole.end)..r.end])
            .filter(|range| !range.is_empty())
            .collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_avoid_holes_and_prefer_to_lie_above_4_gib() {
        let allowed = vec![0..=0xfedf_ffff, 0xfef0_0000..=(1 << 39) - 1];
        let bars = [0x8000_0000..0x8010_0000, 0x40_0000_0000..0x40_0080_0000, 0..0];
        assert_eq!(
            usable_ranges(allowed, &bars),
            [
                0x1_0000_0000..0x40_0000_0000,
                0x40_0080_0000..1 << 39,
                0x1000..0x8000_0000,
                0x8010_0000..0xfee0_0000,
                0xfef0_0000..0x1_0000_0000,
            ]
        );
    }

    #[test]
    fn a_64_bit_range_does_not_overflow() {
        let mut space = IovaSpace::new(usable_ranges(vec![0..=u64::MAX], &[]));
        assert_eq!(space.allocate(4096).unwrap(), 1 << 32);
        assert_eq!(space.allocate(3 << 20).unwrap(), (1 << 32) + (4 << 20));
        assert!(matches!(space.allocate(1 << 63), Err(Error::Exhausted { .. })));
    }
}

//! The card's address space: which bus addresses are free, and what is mapped at the others.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::ops::{Range, RangeInclusive};
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use mthca_abi::card::PAGE_SIZE;
use range_alloc::RangeAllocator;
use rustix::process::{Resource, getrlimit};

use super::sync::lock;
use super::{Platform, SharedMemory, config};
use crate::error::{Error, Result};

/// Below this lie the bridge windows of 32-bit BARs, where a switch could divert the card's DMA.
const PREFERRED_START: u64 = 1 << 32;
/// The largest page of any IOMMU, beyond which alignment gains nothing.
const LARGEST_ALIGNMENT: u64 = 1 << 30;
/// Keeps the allocator's arithmetic clear of overflow.
const ADDRESS_LIMIT: u64 = 1 << 62;

pub struct Iommu {
    platform: Arc<dyn Platform>,
    state: Mutex<State>,
    /// So that this is reported once.
    pub has_lacked_huge_pages: AtomicBool,
}

struct State {
    free: Vec<RangeAllocator<u64>>,
    /// The length of each mapping, by its address.
    mapped: BTreeMap<u64, usize>,
    revoked: bool,
}

impl Iommu {
    pub fn new(platform: Arc<dyn Platform>, avoid: Range<u64>) -> Result<Self> {
        let mut holes = config::bar_windows(&*platform)?;
        holes.push(avoid);
        let usable = usable_ranges(platform.iova_ranges()?, &holes);
        let free = usable.into_iter().map(RangeAllocator::new).collect();
        let state = Mutex::new(State { free, mapped: BTreeMap::new(), revoked: false });
        Ok(Self { platform, state, has_lacked_huge_pages: AtomicBool::new(false) })
    }

    /// Maps whole pages at an address that is aligned to their length, rounded up to a power of
    /// two, so that the card can use its large pages.
    ///
    /// # Safety
    /// The memory must stay allocated until [`unmap`](Self::unmap) has succeeded, or at least for as
    /// long as the card can be made to touch it.
    pub unsafe fn map(&self, memory: NonNull<u8>, len: usize) -> Result<u64> {
        if self.shared_memory().is_some() {
            return Err(Error::PrivateMemory);
        }
        // SAFETY: the caller keeps the memory until it is unmapped.
        self.map_by(len, |iova| unsafe { self.platform.map_dma(iova, memory, len) })
    }

    pub fn shared_memory(&self) -> Option<&dyn SharedMemory> {
        self.platform.shared_memory()
    }

    /// Chooses an address as [`map`](Self::map) does, and has `map_at` put the memory there.
    pub fn map_by(&self, len: usize, map_at: impl FnOnce(u64) -> io::Result<()>) -> Result<u64> {
        let mut state = lock(&self.state);
        if state.revoked {
            return Err(Error::Poll(crate::error::PollError::DeviceFailed));
        }
        let iova = state.allocate(len as u64)?;
        if let Err(cause) = map_at(iova) {
            state.release(iova, len);
            let memlock_limit = match cause.kind() {
                io::ErrorKind::OutOfMemory => getrlimit(Resource::Memlock).current,
                // The kernel's own words for this are "No space left on device".
                io::ErrorKind::StorageFull => {
                    let what = "IOMMU mappings (vfio_iommu_type1's dma_entry_limit)";
                    let total = state.mapped.len() as u64;
                    return Err(Error::Exhausted { what, needed: 1, free: 0, total });
                }
                _ => None,
            };
            return Err(Error::Pin { bytes: len, memlock_limit, cause });
        }
        state.mapped.insert(iova, len);
        Ok(iova)
    }

    /// On success the card can no longer reach what was mapped at `iova`.
    pub fn unmap(&self, iova: u64) -> io::Result<()> {
        let mut state = lock(&self.state);
        if let Some(&len) = state.mapped.get(&iova) {
            self.platform.unmap_dma(iova, len)?;
            state.mapped.remove(&iova);
            state.release(iova, len);
        }
        Ok(())
    }

    /// Unmaps everything, for good, and says whether that worked.
    pub fn revoke_all(&self) -> bool {
        let mut state = lock(&self.state);
        state.revoked = true;
        state.mapped.retain(|&iova, &mut len| self.platform.unmap_dma(iova, len).is_err());
        state.mapped.is_empty()
    }
}

impl State {
    fn allocate(&mut self, len: u64) -> Result<u64> {
        let alignment = len.min(LARGEST_ALIGNMENT).next_power_of_two();
        let mut roomy = self.free.iter_mut().filter(|f| len <= f.initial_range().end);
        let found = roomy.find_map(|free| free.allocate_range_aligned(len, alignment).ok());
        found.map(|range| range.start).ok_or_else(|| Error::Exhausted {
            what: "bytes of bus address space",
            needed: len,
            free: self.free.iter().map(RangeAllocator::total_available).sum(),
            total: self.free.iter().map(|f| f.initial_range().end - f.initial_range().start).sum(),
        })
    }

    fn release(&mut self, iova: u64, len: usize) {
        if let Some(free) = self.free.iter_mut().find(|f| f.initial_range().contains(&iova)) {
            free.free_range(iova..iova + len as u64);
        }
    }
}

/// What the kernel allows, less `holes` and page 0, in order of preference.
fn usable_ranges(allowed: Vec<RangeInclusive<u64>>, holes: &[Range<u64>]) -> Vec<Range<u64>> {
    let cut = |ranges: Vec<Range<u64>>, hole: &Range<u64>| -> Vec<Range<u64>> {
        ranges
            .into_iter()
            .flat_map(|r| [r.start..r.end.min(hole.start), r.start.max(hole.end)..r.end])
            .filter(|range| !range.is_empty())
            .collect()
    };
    let half_open = |r: RangeInclusive<u64>| *r.start()..r.end().saturating_add(1);
    let always = [0..PAGE_SIZE as u64, PREFERRED_START..PREFERRED_START, ADDRESS_LIMIT..u64::MAX];
    let whole = allowed.into_iter().map(half_open).collect();
    let mut usable = holes.iter().chain(&always).fold(whole, cut);
    usable.sort_by_key(|range| (range.start < PREFERRED_START, range.start));
    usable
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
        let free = usable_ranges(vec![0..=u64::MAX], &[]).into_iter().map(RangeAllocator::new);
        let mut state = State { free: free.collect(), mapped: BTreeMap::new(), revoked: false };
        assert_eq!(state.allocate(4096).unwrap(), 1 << 32);
        assert_eq!(state.allocate(3 << 20).unwrap(), (1 << 32) + (4 << 20));
        assert!(matches!(state.allocate(1 << 63), Err(Error::Exhausted { .. })));
    }
}

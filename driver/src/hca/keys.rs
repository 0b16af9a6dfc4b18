//! Memory keys: an entry in the protection table, and the translation entries behind it.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use mthca_abi::card::memory::{
    self, MPT_OWNED_BY_SOFTWARE, MTT_ENTRY_SIZE, MTT_PRESENT, MTT_SEGMENT_SIZE, MptEntry, MptFlags,
};
use mthca_abi::card::{Number, PAGE_SIZE};
use mthca_firmware_cmds::commands::{DisableKey, EnableKey};
use range_alloc::RangeAllocator;

use super::Hca;
use super::ids::{Id, IdTable};
use super::profile::Profile;
use crate::error::{Error, Result};
use crate::platform::DmaMemory;
use crate::platform::sync::lock;

const ENTRIES_PER_SEGMENT: u64 = (MTT_SEGMENT_SIZE / MTT_ENTRY_SIZE) as u64;
const LOG_SMALLEST_PAGE: u32 = PAGE_SIZE.ilog2();
/// DMA memory is aligned to no more than this.
const LOG_LARGEST_PAGE: u32 = 30;

pub struct KeyTables {
    ids: Arc<IdTable>,
    segments: Mutex<RangeAllocator<u32>>,
}

/// What a key allows beyond the card's reading the memory.
#[derive(Clone, Copy, Default)]
pub struct KeyAccess {
    pub local_write: bool,
    pub remote_read: bool,
    pub remote_write: bool,
}

/// A valid key. Its owner drops it before the memory.
pub struct MemoryKey {
    key: u32,
    id: Id,
    segments: Segments,
}

struct Segments {
    range: Range<u32>,
    hca: Arc<Hca>,
}

impl KeyTables {
    pub fn new(profile: &Profile, random: fastrand::Rng) -> Self {
        let key_bits = if profile.sinai_keys { 23 } else { 32 };
        let log_entries = profile.mpts.log_entries();
        let tags = 1 << (key_bits - log_entries);
        Self {
            ids: IdTable::new("memory keys", profile.mpts.usable(), log_entries, tags, random),
            segments: Mutex::new(RangeAllocator::new(profile.mtt_segments.usable())),
        }
    }
}

impl KeyAccess {
    pub const LOCAL_WRITE: Self =
        Self { local_write: true, remote_read: false, remote_write: false };
}

impl MemoryKey {
    /// A key through which `memory` appears at its bus address.
    pub fn new(hca: &Arc<Hca>, pd: u32, memory: &DmaMemory, access: KeyAccess) -> Result<Self> {
        // Bus addresses are contiguous, so pages of any size fit. The key's bounds keep the card out
        // of the rest of the first and last.
        Self::enable(hca, pd, memory, memory.iova(), log_page_size(memory.len() as u64), access)
    }

    /// A key through which a page-aligned ring appears at address 0. Its pages are small, as no
    /// driver is known to have put a ring on large ones.
    pub(super) fn for_ring(
        hca: &Arc<Hca>,
        pd: u32,
        memory: &DmaMemory,
        access: KeyAccess,
    ) -> Result<Self> {
        Self::enable(hca, pd, memory, 0, LOG_SMALLEST_PAGE, access)
    }

    fn enable(
        hca: &Arc<Hca>,
        pd: u32,
        memory: &DmaMemory,
        start: u64,
        log_page: u32,
        access: KeyAccess,
    ) -> Result<Self> {
        let len = memory.len() as u64;
        let pages = memory.iova() >> log_page..((memory.iova() + len.max(1) - 1) >> log_page) + 1;
        let segments =
            Segments::allocate(hca, (pages.end - pages.start).div_ceil(ENTRIES_PER_SEGMENT))?;
        let mtt_address = hca.profile.mtt_segments.address(segments.range.start);
        for (address, page) in (mtt_address..).step_by(MTT_ENTRY_SIZE).zip(pages) {
            hca.icm.write(address, &(page << log_page | MTT_PRESENT).to_be_bytes())?;
        }

        let id = hca.keys.ids.allocate()?;
        hca.icm.back(&hca.profile.mpts, id.index()..id.index() + 1)?;
        let key = if hca.profile.sinai_keys { memory::sinai_key(id.number()) } else { id.number() };
        let entry = MptEntry {
            flags: MptFlags::new()
                .with_status(MPT_OWNED_BY_SOFTWARE)
                .with_memory_space(true)
                .with_region(true)
                .with_local_read(true)
                .with_local_write(access.local_write)
                .with_remote_read(access.remote_read)
                .with_remote_write(access.remote_write),
            page_shift: (log_page - LOG_SMALLEST_PAGE).into(),
            key: key.into(),
            pd: Number::of(pd),
            start: start.into(),
            length: len.into(),
            mtt_address: mtt_address.into(),
            ..MptEntry::default()
        };
        hca.firmware.run(&EnableKey { index: id.index(), entry: &entry })?;
        Ok(Self { key: memory::wire_key(key), id, segments })
    }

    /// As it stands in WQEs, contexts and packets.
    pub fn value(&self) -> u32 {
        self.key
    }
}

impl Drop for MemoryKey {
    fn drop(&mut self) {
        self.segments.hca.firmware.reclaim(&DisableKey { index: self.id.index() });
    }
}

impl Segments {
    fn allocate(hca: &Arc<Hca>, needed: u64) -> Result<Self> {
        let mut free = lock(&hca.keys.segments);
        let range = u32::try_from(needed).ok().and_then(|count| free.allocate_range(count).ok());
        let range = range.ok_or_else(|| Error::Exhausted {
            what: "segments of the translation table (MTT)",
            needed,
            free: free.total_available().into(),
            total: free.initial_range().len() as u64,
        })?;
        drop(free);
        let segments = Self { range, hca: Arc::clone(hca) };
        hca.icm.back(&hca.profile.mtt_segments, segments.range.clone())?;
        Ok(segments)
    }
}

impl Drop for Segments {
    fn drop(&mut self) {
        lock(&self.hca.keys.segments).free_range(self.range.clone());
    }
}

/// Pages of a quarter of the length or more, so that a key of up to 7 GiB takes one segment.
fn log_page_size(len: u64) -> u32 {
    len.div_ceil(4).next_power_of_two().ilog2().clamp(LOG_SMALLEST_PAGE, LOG_LARGEST_PAGE)
}

//! Memory keys: an entry in the protection table, and the translation entries behind it.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use mthca_abi::card::memory::{
    self, MPT_OWNED_BY_SOFTWARE, MTT_ENTRY_SIZE, MTT_PRESENT, MTT_SEGMENT_SIZE, MTTS_PER_COMMAND,
    MptEntry, MptFlags, WriteMtt,
};
use mthca_abi::card::wqe::END_OF_LIST_KEY;
use mthca_abi::card::{Number, PAGE_SIZE};
use mthca_firmware_cmds::commands::{DisableKey, EnableKey, WriteTranslations};
use range_alloc::RangeAllocator;
use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

use super::ids::{Id, IdTable};
use super::profile::Profile;
use super::{Hca, Model};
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
    pub atomic: bool,
    pub bindable: bool,
}

/// A valid key. Its owner drops it before the memory.
pub struct MemoryKey {
    entry: KeyEntry,
    _segments: Segments,
}

/// An entry of the protection table that the card has been given.
pub(super) struct KeyEntry {
    table_key: u32,
    id: Id,
    hca: Arc<Hca>,
}

struct Segments {
    range: Range<u32>,
    hca: Arc<Hca>,
}

impl KeyTables {
    pub fn new(model: Model, profile: &Profile, random: fastrand::Rng) -> Self {
        let key_bits = if model == Model::Sinai { 23 } else { 32 };
        let log_entries = profile.mpts.log_entries();
        let tags = 1 << (key_bits - log_entries);
        Self {
            ids: IdTable::new("memory keys", profile.mpts.usable(), log_entries, tags, random),
            segments: Mutex::new(RangeAllocator::new(profile.mtt_segments.usable())),
        }
    }
}

impl KeyAccess {
    pub const LOCAL_WRITE: Self = Self {
        local_write: true,
        remote_read: false,
        remote_write: false,
        atomic: false,
        bindable: false,
    };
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
        write_translations(hca, mtt_address, pages.map(|page| page << log_page | MTT_PRESENT))?;
        let entry = MptEntry {
            flags: MptFlags::new()
                .with_status(MPT_OWNED_BY_SOFTWARE)
                .with_memory_space(true)
                .with_region(true)
                .with_local_read(true)
                .with_local_write(access.local_write)
                .with_remote_read(access.remote_read)
                .with_remote_write(access.remote_write)
                .with_atomic(access.atomic)
                .with_bindable(access.bindable),
            page_shift: (log_page - LOG_SMALLEST_PAGE).into(),
            pd: Number::of(pd),
            start: start.into(),
            length: len.into(),
            mtt_address: mtt_address.into(),
            ..MptEntry::default()
        };
        Ok(Self { entry: KeyEntry::enable(hca, entry)?, _segments: segments })
    }

    /// As it stands in WQEs, contexts and packets.
    pub fn value(&self) -> u32 {
        self.entry.value_plus(0)
    }
}

impl KeyEntry {
    /// Gives `entry` a key, and the card the entry.
    pub fn enable(hca: &Arc<Hca>, entry: MptEntry) -> Result<Self> {
        let mut id = hca.keys.ids.allocate()?;
        if hca.model.is_tavor() && id.number() == END_OF_LIST_KEY {
            // A receive could not name it.
            drop(id);
            id = hca.keys.ids.allocate()?;
        }
        hca.back(&hca.profile.mpts, id.index()..id.index() + 1)?;
        let table_key =
            if hca.model == Model::Sinai { memory::sinai_key(id.number()) } else { id.number() };
        let entry = MptEntry { key: table_key.into(), ..entry };
        hca.firmware.run(&EnableKey { index: id.index(), entry: &entry })?;
        Ok(Self { table_key, id, hca: Arc::clone(hca) })
    }

    /// The form for WQEs, contexts and packets, of its table key plus `step`.
    pub fn value_plus(&self, step: u32) -> u32 {
        let table_key = self.table_key.wrapping_add(step);
        if self.hca.model.is_tavor() { table_key } else { memory::wire_key(table_key) }
    }
}

impl Drop for KeyEntry {
    fn drop(&mut self) {
        self.hca.firmware.reclaim(&DisableKey { index: self.id.index() });
    }
}

fn write_translations(hca: &Hca, start: u64, entries: impl Iterator<Item = u64>) -> Result<()> {
    let entries: Vec<U64> = entries.map(U64::new).collect();
    if let Some(icm) = &hca.icm {
        let mut addressed = (start..).step_by(MTT_ENTRY_SIZE).zip(&entries);
        return addressed.try_for_each(|(address, entry)| icm.write(address, entry.as_bytes()));
    }
    let addresses = (start..).step_by(MTTS_PER_COMMAND * MTT_ENTRY_SIZE);
    for (address, batch) in addresses.zip(entries.chunks(MTTS_PER_COMMAND)) {
        let mut mailbox = WriteMtt { address: address.into(), ..WriteMtt::default() };
        mailbox.entries[..batch.len()].copy_from_slice(batch);
        // The padding lands in our own last segment, whose size is even.
        let count = batch.len().next_multiple_of(2) as u32;
        hca.firmware.run(&WriteTranslations { entries: &mailbox, count })?;
    }
    Ok(())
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
        hca.back(&hca.profile.mtt_segments, segments.range.clone())?;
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

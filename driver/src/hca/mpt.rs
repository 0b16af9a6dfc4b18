//! Memory regions on the card. Each has an entry in the memory protection table (MPT), which holds
//! its PD, bounds and access rights, and points to its MTT entries.
//!
//! An entry is `mpt` in the PRMs. Linux fills it in `mthca_mr_alloc`.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use mthca_abi::card::memory::{self, MPT_STATUS_SW_OWNS, MptEntry, MptFlags};
use mthca_abi::card::wqe::INVALID_LKEY;
use mthca_abi::card::{Number, PAGE_SIZE};
use mthca_firmware_cmds::commands::{Hw2SwMpt, Sw2HwMpt};

use super::key_allocator::{AllocatedKey, KeyAllocator};
use super::mtt::MttSegments;
use super::profile::Profile;
use super::random::Random;
use super::{Hca, Model};
use crate::error::Result;
use crate::platform::{DmaMemory, RangeAllocator};

const LOG_SMALLEST_PAGE: u32 = PAGE_SIZE.ilog2();
/// DMA memory is aligned to at most 1 GiB, so no page is larger than that. The card would take
/// pages of up to 2 GiB (`mpt.page_size`).
const LOG_LARGEST_PAGE: u32 = 30;

/// The allocators of memory keys and of MTT segments.
pub struct MrTable {
    pub keys: Arc<KeyAllocator>,
    pub mtt_segments: Mutex<RangeAllocator>,
}

/// The access rights in an MPT entry. Local read is always allowed.
#[derive(Clone, Copy, Default)]
#[allow(missing_docs, reason = "each field names its right")]
pub struct MptAccess {
    pub local_write: bool,
    pub remote_read: bool,
    pub remote_write: bool,
    pub atomic: bool,
    /// Whether memory windows may be bound to the region.
    pub bindable: bool,
}

/// A memory region that the card can use. Its owner must drop it before the memory that it covers.
pub struct HardwareMr {
    mpt: OwnedMpt,
    _mtt: MttSegments,
}

/// How to choose the size of the pages that a region's MTT entries point to.
#[derive(Clone, Copy)]
pub enum MttPages {
    /// Large pages, so that a region needs few MTT entries. A region's bus addresses are
    /// contiguous, so pages of any size fit, and its bounds keep the card out of the rest of its
    /// first and last page. Older Linux and WinOF use pages of up to 2 GiB in `mthca_reg_phys_mr`.
    Fewest,
    /// Pages of 4 KiB, for the driver's own buffers. That size has had by far the most use on these
    /// cards, so bringing a port up does not depend on large pages working.
    Smallest,
}

/// An MPT entry, of a region or a window, that the card owns from SW2HW_MPT until this value is
/// dropped.
pub(super) struct OwnedMpt {
    /// The key as the MPT entry holds it. On a mem-free card the lkey and rkey are a rotation of
    /// it.
    mem_key: u32,
    allocated: AllocatedKey,
    is_owned_by_card: bool,
    hca: Arc<Hca>,
}

impl MrTable {
    pub fn new(profile: &Profile, random: Random) -> Self {
        let segments = profile.mtt_segments.usable();
        Self {
            keys: KeyAllocator::new(profile.mpts.usable(), profile.mpts.log_entries(), random),
            mtt_segments: Mutex::new(RangeAllocator::new(
                segments.start.into()..segments.end.into(),
                1,
            )),
        }
    }

    /// A new generator of secret numbers, for the rkeys of one memory window.
    pub(super) fn fork_random(&self) -> Random {
        self.keys.fork_random()
    }
}

impl MptAccess {
    pub(crate) const LOCAL_WRITE: Self = Self {
        local_write: true,
        remote_read: false,
        remote_write: false,
        atomic: false,
        bindable: false,
    };
}

impl HardwareMr {
    /// Registers `memory`. The region's addresses are the memory's bus addresses.
    pub fn new(
        hca: &Arc<Hca>,
        pd: u32,
        memory: &DmaMemory,
        pages: MttPages,
        access: MptAccess,
    ) -> Result<Self> {
        let log_page = match pages {
            MttPages::Fewest => log_page_size(memory.len() as u64),
            MttPages::Smallest => LOG_SMALLEST_PAGE,
        };
        let start = memory.iova();
        Self::register(hca, pd, memory, start..start + memory.len() as u64, log_page, access)
    }

    /// Registers the page-aligned memory of a queue, as a region that starts at address 0. It gets
    /// 4 KiB pages, as Linux never puts a queue on pages above 16 KiB (`mthca_buf_alloc`,
    /// `MTHCA_MAX_DIRECT_QP_SIZE`).
    pub(super) fn for_ring(
        hca: &Arc<Hca>,
        pd: u32,
        memory: &DmaMemory,
        access: MptAccess,
    ) -> Result<Self> {
        Self::at_addresses(hca, pd, memory, 0..memory.len() as u64, access)
    }

    /// Registers whole `pages` as a region with these `addresses`, which start in its first page and
    /// end in its last. The card takes the offset in a page from the address, so only 4 KiB pages
    /// suit every address.
    pub fn at_addresses(
        hca: &Arc<Hca>,
        pd: u32,
        pages: &DmaMemory,
        addresses: Range<u64>,
        access: MptAccess,
    ) -> Result<Self> {
        Self::register(hca, pd, pages, addresses, LOG_SMALLEST_PAGE, access)
    }

    /// Writes the MTT entries for `memory`, and then an MPT entry whose region has `addresses`.
    fn register(
        hca: &Arc<Hca>,
        pd: u32,
        memory: &DmaMemory,
        addresses: Range<u64>,
        log_page: u32,
        access: MptAccess,
    ) -> Result<Self> {
        let len = memory.len() as u64;
        let pages = memory.iova() >> log_page..((memory.iova() + len.max(1) - 1) >> log_page) + 1;
        let mtt = MttSegments::for_pages(hca, pages, log_page)?;
        let entry = MptEntry {
            flags: MptFlags::new()
                .with_status(MPT_STATUS_SW_OWNS)
                .with_mio(true)
                .with_region(true)
                .with_local_read(true)
                .with_local_write(access.local_write)
                .with_remote_read(access.remote_read)
                .with_remote_write(access.remote_write)
                .with_atomic(access.atomic)
                .with_bind_enable(access.bindable),
            page_size: (log_page - LOG_SMALLEST_PAGE).into(),
            pd: Number::of(pd),
            start: addresses.start.into(),
            length: (addresses.end - addresses.start).into(),
            mtt_address: mtt.address().into(),
            ..MptEntry::default()
        };
        Ok(Self { mpt: OwnedMpt::create(hca, entry)?, _mtt: mtt })
    }

    /// Takes the region from the card now. Unlike a drop, this can be refused with no harm done,
    /// as firmware does while a window is bound to the region (illumos's `tavor_mr_deregister`).
    #[cfg(feature = "raw")]
    pub fn deregister(&mut self) -> Result<()> {
        let mpt = &mut self.mpt;
        mpt.hca.firmware.run(&Hw2SwMpt { index: mpt.allocated.index() })?;
        mpt.is_owned_by_card = false;
        Ok(())
    }

    /// The region's lkey, which is also its rkey.
    pub fn key(&self) -> u32 {
        self.mpt.key_plus(0)
    }
}

impl OwnedMpt {
    /// Allocates a key for `entry`, and hands the entry to the card with SW2HW_MPT.
    pub fn create(hca: &Arc<Hca>, entry: MptEntry) -> Result<Self> {
        let mut allocated = hca.mr_table.keys.allocate()?;
        while hca.model.is_tavor() && allocated.value() == INVALID_LKEY {
            // This lkey marks the end of a scatter list, so a receive WQE could not use it.
            drop(allocated);
            allocated = hca.mr_table.keys.allocate()?;
        }
        let (index, key) = (allocated.index(), allocated.value());
        hca.map_icm(&hca.profile.mpts, index..index + 1)?;
        let mem_key = if hca.model == Model::Sinai { memory::sinai_key(key) } else { key };
        let entry = MptEntry { mem_key: mem_key.into(), ..entry };
        hca.firmware.run(&Sw2HwMpt { index, entry: &entry })?;
        Ok(Self { mem_key, allocated, is_owned_by_card: true, hca: Arc::clone(hca) })
    }

    /// The lkey or rkey that corresponds to the entry's own key plus `step`. A step other than 0
    /// gives a window the rkey for a bind.
    pub fn key_plus(&self, step: u32) -> u32 {
        let mem_key = self.mem_key.wrapping_add(step);
        if self.hca.model.is_tavor() { mem_key } else { memory::hw_index_to_key(mem_key) }
    }
}

impl Drop for OwnedMpt {
    fn drop(&mut self) {
        if self.is_owned_by_card {
            self.hca.firmware.reclaim(&Hw2SwMpt { index: self.allocated.index() });
        }
    }
}

/// The logarithm of the page size for a region of `len` bytes. Pages have at least a quarter of
/// that length, up to the largest size, so that a region of up to 7 GiB takes one MTT segment.
fn log_page_size(len: u64) -> u32 {
    len.div_ceil(4).next_power_of_two().ilog2().clamp(LOG_SMALLEST_PAGE, LOG_LARGEST_PAGE)
}

//! Memory regions: protection checks through the MPT, and address translation through the MTT.
//!
//! The sources are the PRMs' `mpt` and `mtt`, and `mthca_mr_alloc`, `__mthca_write_mtt` and
//! `adjust_key` in Linux's `mthca_mr.c`.

mod window;

use std::cell::Cell;
use std::fmt;
use std::ops::Range;

use mthca_abi::card::memory::{
    MPT_STATUS_SW_OWNS, MTT_ENTRY_SIZE, MTT_PRESENT, MptEntry, WriteMttIn, key_to_hw_index,
};
use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::coverage::Coverage;
use super::departures::Departures;
use super::icm::{CachedPage, MappedIcm, PAGE};
use super::object_table::ObjectTable;
use super::tables::ContextTables;
use crate::dma::SimIommu;
use crate::guarded::ReadHint;
use crate::model::CardSpec;
use crate::violation::{Breach, Checked};

const CACHED_TRANSLATIONS: usize = 8;

/// The kind of an access that the TPT (translation and protection table: the MPT and MTT) checks,
/// with the PD of the queue that makes the access.
#[derive(Clone, Copy)]
pub(crate) enum TptAccess {
    LocalRead(u32),
    LocalWrite(u32),
    RemoteRead(u32),
    RemoteWrite(u32),
    Atomic(u32),
    /// An access by a test, for which only the key and the bounds matter.
    Inspection,
}

impl TptAccess {
    /// Whether the application may have unmapped the memory at this address of a region, which lies
    /// at `bus`. The safe verbs keep a region's memory mapped, and address it by its bus address.
    /// Any other address is one that a C program has chosen, and such a program promises nothing.
    #[inline(always)]
    fn needs_guard(self, address: u64, bus: u64) -> bool {
        address != bus && !matches!(self, Self::Inspection)
    }
}

/// Why the TPT refused an access through an lkey or rkey.
#[derive(Debug)]
pub(crate) enum TptError {
    /// The region does not allow the access, which need not be the driver's fault.
    Denied(&'static str),
    /// The driver broke a rule.
    Breach(Breach),
}

impl From<Breach> for TptError {
    fn from(breach: Breach) -> Self {
        Self::Breach(breach)
    }
}

impl fmt::Display for TptError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied(reason) => f.write_str(reason),
            Self::Breach(breach) => f.write_str(breach.detail()),
        }
    }
}

impl TptError {
    /// Turns a failure to reach a queue's own ring into a breach, as the driver must keep the ring
    /// reachable.
    pub fn on_ring(self) -> Breach {
        match self {
            Self::Denied(reason) => breach!(QueueKey, "{reason}"),
            Self::Breach(breach) => breach,
        }
    }
}

/// An MPT entry that the card owns: a region or a window. A bound window's entry holds the lkey of
/// its region.
struct HwMpt {
    entry: MptEntry,
    /// The ICM addresses of the region's MTT entries.
    mtts: Range<u64>,
    /// The bus addresses that the region covers.
    extents: Vec<Range<u64>>,
    /// A cache of MTT entries. Only SYNC_TPT and HW2SW_MPT clear it, so a driver that edits a live
    /// MTT gets stale translations.
    translations: [Cell<Option<CachedPage>>; CACHED_TRANSLATIONS],
}

impl HwMpt {
    fn page_size(&self) -> u64 {
        PAGE << self.entry.page_size.get()
    }
}

/// A bus address, and how many bytes of a region are contiguous from there.
struct BusSpan {
    bus: u64,
    contiguous: usize,
}

/// All that translates a memory key or an ICM address to the host's memory: the MPT, the context
/// tables, ICM and the IOMMU.
pub(crate) struct ChipMemory {
    pub spec: CardSpec,
    pub bus: SimIommu,
    pub departures: Departures,
    pub(super) icm: MappedIcm,
    pub(super) tables: ContextTables,
    mpts: ObjectTable<HwMpt>,
    /// The extents of all the regions in `mpts`.
    coverage: Coverage,
}

impl ChipMemory {
    pub(super) fn new(spec: CardSpec) -> Self {
        Self {
            spec,
            bus: SimIommu::default(),
            departures: Departures::default(),
            icm: MappedIcm::default(),
            tables: ContextTables::default(),
            mpts: ObjectTable::default(),
            coverage: Coverage::default(),
        }
    }

    /// The key that an MPT entry holds, given the lkey or rkey of WQEs and packets. On a mem-free
    /// card the two differ by a rotation.
    fn mpt_key(&self, key: u32) -> u32 {
        if self.spec.is_tavor() { key } else { key_to_hw_index(key) }
    }

    /// Checks that bit 23 of an MPT entry's key repeats bit 3, if software promised that at
    /// INIT_HCA.
    fn require_sinai_rule(&self, key: u32) -> Checked {
        let obeys = (key >> 23 ^ key >> 3) & 1 == 0;
        require!(obeys || !self.tables.sinai_keys, SinaiKey, "table key {key:#x}");
        Ok(())
    }

    /// WRITE_MTT: stores `count` MTT entries, which must be an even number.
    pub(super) fn write_mtt(&self, request: &WriteMttIn, count: usize) -> Checked {
        let entries = request.entries.get(..count).filter(|_| count > 0 && count.is_multiple_of(2));
        let entries = entries.ok_or_else(|| breach!(BadParameter, "{count} entries"))?;
        let range = self.tables.mtts.require_range(request.mtt_address.get(), count as u64)?;
        range.step_by(MTT_ENTRY_SIZE).zip(entries).try_for_each(|(at, mtt)| self.store(at, mtt))
    }

    #[inline(always)]
    pub(super) fn load<T: FromBytes + IntoBytes>(&self, icm_address: u64) -> Checked<T> {
        self.icm.load(&self.bus, icm_address)
    }

    pub(super) fn store<T: IntoBytes + Immutable>(&self, icm_address: u64, value: &T) -> Checked {
        self.icm.store(&self.bus, icm_address, value)
    }

    /// Checks that a context is still as the card left it.
    pub(super) fn verify<T>(&self, icm_address: u64, expected: &T) -> Checked
    where
        T: FromBytes + IntoBytes + PartialEq,
    {
        let intact = self.load::<T>(icm_address)? == *expected;
        require!(intact, ContextOverwritten, "at ICM address {icm_address:#x}");
        Ok(())
    }

    pub(super) fn mpt_count(&self) -> usize {
        self.mpts.count()
    }

    pub fn largest_page(&self) -> Option<u64> {
        self.mpts.iter().map(HwMpt::page_size).max()
    }

    /// Whether ICM or any region has memory in this range of bus addresses.
    pub(super) fn owns(&self, bus_range: &Range<u64>) -> bool {
        self.icm.owns(bus_range) || self.coverage.overlaps(bus_range)
    }

    /// SW2HW_MPT: checks a new region or window, and takes its entry over.
    pub(super) fn sw2hw_mpt(&mut self, index: u32, mut entry: MptEntry) -> Checked {
        self.tables.mpts.require_usable(index)?;
        require!(self.mpts.get(index).is_none(), ResourceState, "MPT {index} is in use");
        let icm_range = self.tables.mpts.entry(index);
        self.icm.require_mapped("the MPT entry", &icm_range)?;
        self.check_format(index, &entry)?;

        entry.flags.set_status(0);
        let mut region =
            HwMpt { entry, mtts: 0..0, extents: Vec::new(), translations: Default::default() };
        if !entry.flags.physical() && entry.length != 0 {
            self.scan_mtts(&mut region)?;
        }
        self.store(icm_range.start, &entry)?;
        self.icm.pin(&icm_range);
        self.icm.pin(&region.mtts);
        region.extents.iter().for_each(|extent| self.coverage.add(extent));
        self.mpts.insert(index, region);
        Ok(())
    }

    fn check_format(&self, index: u32, entry: &MptEntry) -> Checked {
        let (flags, key) = (entry.flags, entry.mem_key.get());

        // iPXE's `arbel_setup_mpt` leaves both the status and bit 17 zero. illumos's
        // `tavor_mr_register_shared` leaves the status zero.
        if flags.region() {
            if flags.status() == 0 {
                self.departures.note("an MPT entry with status 0");
            }
            let status = matches!(flags.status(), 0 | MPT_STATUS_SW_OWNS);
            require!(status, MptFormat, "the status is not 0xf in {flags:?}");
            let space = flags.mio() || self.tolerate_on_mem_free("an MPT entry without bit 17");
            require!(space, MptFormat, "bit 17 is clear in {flags:?}");
        }
        require!(flags.version() == 0 || !self.spec.is_tavor(), MptFormat, "{flags:?}");
        // The lkey field, which names a window's region, must start at 0 (the PRMs' `mpt.lkey`).
        let unbound = (flags.region() || entry.length == 0) && entry.lkey == 0;
        require!(unbound && entry.window_count == 0, MptFormat, "a new entry has no binding");
        require!(self.tables.mpts.index(key) == index, MptFormat, "key {key:#x} in MPT {index}");
        self.require_sinai_rule(key)?;
        // This check also refuses the mem-free PRM's `mpt.type`, which is in the same dword and
        // must be 0 for a region.
        require!(entry.page_size.get() < 20, MptFormat, "page shift {}", entry.page_size);
        let last = entry.start.get().checked_add(entry.length.get().saturating_sub(1));
        require!(last.is_some(), MptFormat, "the region wraps around");
        self.spec.require_usable_pd(entry.pd.value())
    }

    /// Checks a new region's MTT entries, and notes which bus addresses the region covers.
    fn scan_mtts(&self, region: &mut HwMpt) -> Checked {
        let page_size = region.page_size();
        let first = region.entry.start.get() % page_size;
        let end = first.saturating_add(region.entry.length.get());
        let pages = end.div_ceil(page_size);
        region.mtts = self.tables.mtts.require_range(region.entry.mtt_address.get(), pages)?;
        let aligned = region.mtts.start.is_multiple_of(self.tables.mtt_alignment);
        require!(
            aligned,
            MptFormat,
            "its MTTs start within a segment, at {:#x}",
            region.mtts.start
        );
        self.icm.require_mapped("an MTT entry", &region.mtts)?;
        for page in 0..pages {
            let address = self.read_mtt(region, page)?;
            let from = if page == 0 { first } else { 0 };
            let to = page_size.min(end - page * page_size);
            let extent = address + from..address.saturating_add(to);
            match region.extents.last_mut() {
                Some(last) if last.end == extent.start => last.end = extent.end,
                _ => region.extents.push(extent),
            }
        }
        Ok(())
    }

    pub(super) fn has_windows(&self, index: u32) -> bool {
        self.mpts.get(index).is_some_and(|region| region.entry.window_count != 0)
    }

    /// HW2SW_MPT: gives a region or window back to software, and returns its entry.
    pub(super) fn hw2sw_mpt(&mut self, index: u32) -> Checked<MptEntry> {
        let Some(HwMpt { mut entry, mtts, extents, .. }) = self.mpts.remove(index) else {
            return Err(breach!(ResourceState, "MPT {index} is not the card's"));
        };
        let icm_range = self.tables.mpts.entry(index);
        self.icm.unpin(&icm_range);
        self.icm.unpin(&mtts);
        extents.iter().for_each(|extent| self.coverage.remove(extent));
        self.detach_window(&entry)?;
        self.verify(icm_range.start, &entry)?;
        entry.flags.set_status(MPT_STATUS_SW_OWNS);
        self.store(icm_range.start, &entry)?;
        Ok(entry)
    }

    /// Drops the regions and windows that are left at CLOSE_HCA.
    pub(super) fn forget_mpts(&mut self) {
        (self.mpts, self.coverage) = Default::default();
    }

    /// SYNC_TPT: drops every cached MTT entry.
    pub(super) fn sync_tpt(&mut self) {
        self.mpts.iter_mut().for_each(|region| region.translations = Default::default());
    }

    fn read_mtt(&self, region: &HwMpt, page: u64) -> Checked<u64> {
        let at = region.mtts.start + page * MTT_ENTRY_SIZE as u64;
        let mtt = self.load::<U64>(at)?.get();
        require!(
            mtt % region.page_size() == MTT_PRESENT,
            MttFormat,
            "{mtt:#x} at ICM address {at:#x}, for pages of {:#x} bytes",
            region.page_size()
        );
        Ok(mtt - MTT_PRESENT)
    }

    #[inline(always)]
    fn translate(&self, region: &HwMpt, page: u64) -> Checked<u64> {
        let slot = &region.translations[page as usize % CACHED_TRANSLATIONS];
        if let Some(cached) = slot.get().filter(|cached| cached.number == page) {
            return Ok(cached.bus_address);
        }
        let address = self.read_mtt(region, page)?;
        slot.set(Some(CachedPage { number: page, bus_address: address }));
        Ok(address)
    }

    #[inline(always)]
    fn find(&self, mpt_key: u32) -> Option<&HwMpt> {
        let region = self.mpts.get(self.tables.mpts.index(mpt_key));
        region.filter(|region| region.entry.mem_key == mpt_key)
    }

    /// Checks an access through a key, and returns the region that translates it. For a window,
    /// that is the region to which the window is bound.
    #[inline(always)]
    fn checked_region(
        &self,
        access: TptAccess,
        key: u32,
        address: u64,
        len: u64,
    ) -> Result<&HwMpt, TptError> {
        let region =
            self.find(self.mpt_key(key)).ok_or(TptError::Denied("no region has that key"))?;
        let MptEntry { flags, pd, start, length, lkey: region_key, .. } = region.entry;
        let (access_pd, allowed) = match access {
            TptAccess::LocalRead(access_pd) => (access_pd, flags.region() && flags.local_read()),
            TptAccess::LocalWrite(access_pd) => (access_pd, flags.region() && flags.local_write()),
            TptAccess::RemoteRead(access_pd) => (access_pd, flags.remote_read()),
            TptAccess::RemoteWrite(access_pd) => (access_pd, flags.remote_write()),
            TptAccess::Atomic(access_pd) => (access_pd, flags.atomic()),
            TptAccess::Inspection => (pd.value(), true),
        };
        let end = address.checked_sub(start.get()).and_then(|offset| offset.checked_add(len));
        if access_pd != pd.value() {
            Err(TptError::Denied("the region is in another protection domain"))
        } else if !allowed {
            Err(TptError::Denied("the region does not allow that access"))
        } else if end.is_none_or(|end| end > length.get()) {
            Err(TptError::Denied("the range is outside the region"))
        } else if flags.region() {
            Ok(region)
        } else {
            let bound = self.find(region_key.get()).filter(|_| length != 0);
            bound.ok_or(TptError::Denied("the window is not bound"))
        }
    }

    /// Checks an access to a whole range without touching it. `key` is the lkey or rkey as a WQE or
    /// packet holds it.
    pub fn check(
        &self,
        access: TptAccess,
        key: u32,
        address: u64,
        len: u64,
    ) -> Result<(), TptError> {
        self.checked_region(access, key, address, len).map(drop)
    }

    /// Translates an address in a region.
    #[inline(always)]
    fn locate(&self, region: &HwMpt, address: u64) -> Checked<BusSpan> {
        if region.entry.flags.physical() {
            return Ok(BusSpan { bus: address, contiguous: usize::MAX });
        }
        let page_size = region.page_size();
        let position = address - (region.entry.start.get() & !(page_size - 1));
        let offset = position & (page_size - 1);
        let page = self.translate(region, position >> page_size.trailing_zeros())?;
        Ok(BusSpan { bus: page + offset, contiguous: (page_size - offset) as usize })
    }

    /// Calls `visit` for each contiguous part of an access, with its bus address and its part of
    /// `0..len`.
    #[inline(always)]
    fn walk(
        &self,
        region: &HwMpt,
        address: u64,
        len: usize,
        mut visit: impl FnMut(u64, Range<usize>) -> Checked,
    ) -> Checked {
        let mut done = 0;
        while done < len {
            let BusSpan { bus, contiguous } = self.locate(region, address + done as u64)?;
            let share = (len - done).min(contiguous);
            visit(bus, done..done + share)?;
            done += share;
        }
        Ok(())
    }

    /// Checks an access to a WQE's link, a CQE or an EQE, and returns its bus address. The object
    /// must be aligned to its size, so that it lies in one page.
    #[inline(always)]
    pub(super) fn resolve<T>(&self, access: TptAccess, key: u32, at: u64) -> Result<u64, TptError> {
        let region = self.checked_region(access, key, at, size_of::<T>() as u64)?;
        match self.locate(region, at)? {
            BusSpan { bus, contiguous } if contiguous >= size_of::<T>() => Ok(bus),
            _ => Err(TptError::Denied("an entry of a ring crosses a page")),
        }
    }

    /// Reads from a queue's ring, which its driver keeps mapped.
    pub fn read_ring(&self, pd: u32, key: u32, at: u64, out: &mut [u8]) -> Result<(), TptError> {
        let region = self.checked_region(TptAccess::LocalRead(pd), key, at, out.len() as u64)?;
        Ok(self.walk(region, at, out.len(), |bus, part| self.bus.read(bus, &mut out[part]))?)
    }

    pub fn read(
        &self,
        access: TptAccess,
        key: u32,
        at: u64,
        out: &mut [u8],
    ) -> Result<(), TptError> {
        self.read_part(access, key, at, out, 0)
    }

    /// Reads a part of a message, whose next `following` bytes lie right after it.
    pub fn read_part(
        &self,
        access: TptAccess,
        key: u32,
        at: u64,
        out: &mut [u8],
        following: usize,
    ) -> Result<(), TptError> {
        let region = self.checked_region(access, key, at, out.len() as u64)?;
        Ok(self.walk(region, at, out.len(), |bus, part| {
            if access.needs_guard(at + part.start as u64, bus) {
                let following = out.len() - part.end + following;
                let is_response = matches!(access, TptAccess::RemoteRead(_));
                self.bus.read_guarded(bus, &mut out[part], ReadHint { following, is_response })
            } else {
                self.bus.read(bus, &mut out[part])
            }
        })?)
    }

    /// Where a byte of a region lies in this process, if it is mapped.
    pub fn host_address(&self, key: u32, at: u64) -> Option<*const u8> {
        self.bus.host_address(self.resolve::<u8>(TptAccess::Inspection, key, at).ok()?)
    }

    pub fn write(&self, access: TptAccess, key: u32, at: u64, data: &[u8]) -> Result<(), TptError> {
        let region = self.checked_region(access, key, at, data.len() as u64)?;
        Ok(self.walk(region, at, data.len(), |bus, part| {
            if access.needs_guard(at + part.start as u64, bus) {
                self.bus.write_guarded(bus, &data[part])
            } else {
                self.bus.write(bus, &data[part])
            }
        })?)
    }
}

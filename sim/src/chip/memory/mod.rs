//! Memory regions: protection checks and address translation.

mod window;

use std::cell::Cell;
use std::fmt;
use std::ops::Range;

use mthca_abi::card::memory::{
    MPT_OWNED_BY_SOFTWARE, MTT_ENTRY_SIZE, MTT_PRESENT, MptEntry, WriteMtt, table_key,
};
use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::icm::{Icm, PAGE};
use super::slots::Slots;
use super::tables::Tables;
use crate::dma::{Iommu, overlap};
use crate::model::Spec;
use crate::violation::{Breach, Checked};

const CACHED_TRANSLATIONS: usize = 8;

/// What is being done through a key, and from which protection domain.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    LocalRead(u32),
    LocalWrite(u32),
    RemoteRead(u32),
    RemoteWrite(u32),
    Atomic(u32),
    /// A test looks from the card's side. Only the key and the bounds matter.
    Inspection,
}

/// Why an access through a key failed.
#[derive(Debug)]
pub(crate) enum Fault {
    /// The region does not allow it, which need not be the driver's doing.
    Denied(&'static str),
    Broken(Breach),
}

impl From<Breach> for Fault {
    fn from(breach: Breach) -> Self {
        Self::Broken(breach)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied(reason) => f.write_str(reason),
            Self::Broken(breach) => f.write_str(breach.detail()),
        }
    }
}

impl Fault {
    /// A queue's own ring must always be reachable.
    pub fn on_ring(self) -> Breach {
        match self {
            Self::Denied(reason) => breach!(QueueKey, "{reason}"),
            Self::Broken(breach) => breach,
        }
    }
}

/// A region, or a window, whose entry names its region while it is bound.
struct Region {
    entry: MptEntry,
    /// In ICM.
    mtts: Range<u64>,
    /// The bus addresses that the region covers.
    extents: Vec<Range<u64>>,
    /// Page numbers and their bus addresses. Only SYNC_TPT and HW2SW_MPT clear these.
    translations: [Cell<Option<(u64, u64)>>; CACHED_TRANSLATIONS],
}

impl Region {
    fn page_size(&self) -> u64 {
        PAGE << self.entry.page_shift.get()
    }
}

/// Everything that stands between a key or an ICM address and the host's memory.
pub(crate) struct Memory {
    pub spec: Spec,
    pub bus: Iommu,
    pub(super) icm: Icm,
    pub(super) tables: Tables,
    regions: Slots<Region>,
}

impl Memory {
    pub(super) fn new(spec: Spec) -> Self {
        Self {
            spec,
            bus: Iommu::default(),
            icm: Icm::default(),
            tables: Tables::default(),
            regions: Slots::default(),
        }
    }

    /// The key that an MPT entry holds, given the one in WQEs and packets.
    fn table_key(&self, key: u32) -> u32 {
        if self.spec.is_tavor() { key } else { table_key(key) }
    }

    fn require_sinai_rule(&self, key: u32) -> Checked {
        let obeys = (key >> 23 ^ key >> 3) & 1 == 0;
        require!(obeys || !self.tables.sinai_keys, SinaiKey, "table key {key:#x}");
        Ok(())
    }

    /// WRITE_MTT.
    pub(super) fn write_mtts(&self, request: &WriteMtt, count: usize) -> Checked {
        let entries = request.entries.get(..count).filter(|_| count > 0 && count.is_multiple_of(2));
        let entries = entries.ok_or_else(|| breach!(BadParameter, "{count} entries"))?;
        let range = self.tables.mtts.require_range(request.address.get(), count as u64)?;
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

    pub(super) fn region_count(&self) -> usize {
        self.regions.count()
    }

    pub(super) fn owns(&self, bus_range: &Range<u64>) -> bool {
        let mut extents = self.regions.iter().flat_map(|region| &region.extents);
        self.icm.owns(bus_range) || extents.any(|extent| overlap(extent, bus_range))
    }

    /// SW2HW_MPT.
    pub(super) fn add_region(&mut self, index: u32, mut entry: MptEntry) -> Checked {
        self.tables.mpts.require_usable(index)?;
        require!(self.regions.get(index).is_none(), ResourceState, "MPT {index} is in use");
        let home = self.tables.mpts.entry(index);
        self.icm.require_mapped("the MPT entry", &home)?;
        self.check_format(index, &entry)?;

        entry.flags.set_status(0);
        let mut region =
            Region { entry, mtts: 0..0, extents: Vec::new(), translations: Default::default() };
        if !entry.flags.physical() && entry.length != 0 {
            self.survey(&mut region)?;
        }
        self.store(home.start, &entry)?;
        self.icm.pin(&home);
        self.icm.pin(&region.mtts);
        self.regions.insert(index, region);
        Ok(())
    }

    fn check_format(&self, index: u32, entry: &MptEntry) -> Checked {
        let (flags, key) = (entry.flags, entry.key.get());

        let complete = flags.status() == MPT_OWNED_BY_SOFTWARE && flags.memory_space();
        require!(
            complete || !flags.region(),
            MptFormat,
            "status must be 0xf and bit 17 set in {flags:?}"
        );
        let unbound = flags.region() || entry.length == 0;
        require!(unbound && entry.window_count == 0, MptFormat, "a new entry has no binding");
        require!(self.tables.mpts.index(key) == index, MptFormat, "key {key:#x} in MPT {index}");
        self.require_sinai_rule(key)?;
        require!(entry.page_shift.get() < 20, MptFormat, "page shift {}", entry.page_shift);
        let last = entry.start.get().checked_add(entry.length.get().saturating_sub(1));
        require!(last.is_some(), MptFormat, "the region wraps around");
        self.spec.require_usable_pd(entry.pd.value())
    }

    /// Checks a new region's MTT entries, and notes which memory it covers.
    fn survey(&self, region: &mut Region) -> Checked {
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
        self.regions.get(index).is_some_and(|region| region.entry.window_count != 0)
    }

    /// HW2SW_MPT.
    pub(super) fn remove_region(&mut self, index: u32) -> Checked<MptEntry> {
        let Some(Region { mut entry, mtts, .. }) = self.regions.remove(index) else {
            return Err(breach!(ResourceState, "MPT {index} is not the card's"));
        };
        let home = self.tables.mpts.entry(index);
        self.icm.unpin(&home);
        self.icm.unpin(&mtts);
        self.detach_window(&entry)?;
        self.verify(home.start, &entry)?;
        entry.flags.set_status(MPT_OWNED_BY_SOFTWARE);
        self.store(home.start, &entry)?;
        Ok(entry)
    }

    /// SYNC_TPT.
    pub(super) fn forget_translations(&mut self) {
        self.regions.iter_mut().for_each(|region| region.translations = Default::default());
    }

    fn read_mtt(&self, region: &Region, page: u64) -> Checked<u64> {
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
    fn translate(&self, region: &Region, page: u64) -> Checked<u64> {
        let slot = &region.translations[page as usize % CACHED_TRANSLATIONS];
        if let Some((_, address)) = slot.get().filter(|&(cached, _)| cached == page) {
            return Ok(address);
        }
        let address = self.read_mtt(region, page)?;
        slot.set(Some((page, address)));
        Ok(address)
    }

    #[inline(always)]
    fn find(&self, table_key: u32) -> Option<&Region> {
        let region = self.regions.get(self.tables.mpts.index(table_key));
        region.filter(|region| region.entry.key == table_key)
    }

    /// Checks an access, and returns the region whose pages it goes to.
    #[inline(always)]
    fn region(&self, access: Access, key: u32, address: u64, len: u64) -> Result<&Region, Fault> {
        let region =
            self.find(self.table_key(key)).ok_or(Fault::Denied("no region has that key"))?;
        let MptEntry { flags, pd, start, length, region_key, .. } = region.entry;
        let (domain, allowed) = match access {
            Access::LocalRead(domain) => (domain, flags.region() && flags.local_read()),
            Access::LocalWrite(domain) => (domain, flags.region() && flags.local_write()),
            Access::RemoteRead(domain) => (domain, flags.remote_read()),
            Access::RemoteWrite(domain) => (domain, flags.remote_write()),
            Access::Atomic(domain) => (domain, flags.atomic()),
            Access::Inspection => (pd.value(), true),
        };
        let end = address.checked_sub(start.get()).and_then(|offset| offset.checked_add(len));
        if domain != pd.value() {
            Err(Fault::Denied("the region is in another protection domain"))
        } else if !allowed {
            Err(Fault::Denied("the region does not allow that access"))
        } else if end.is_none_or(|end| end > length.get()) {
            Err(Fault::Denied("the range is outside the region"))
        } else if flags.region() {
            Ok(region)
        } else {
            let bound = self.find(region_key.get()).filter(|_| length != 0);
            bound.ok_or(Fault::Denied("the window is not bound"))
        }
    }

    /// Checks a whole range without touching it. `key` is as in a WQE.
    pub fn check(&self, access: Access, key: u32, address: u64, len: u64) -> Result<(), Fault> {
        self.region(access, key, address, len).map(drop)
    }

    /// The bus address of `address`, and how many bytes are contiguous from there.
    #[inline(always)]
    fn locate(&self, region: &Region, address: u64) -> Checked<(u64, usize)> {
        if region.entry.flags.physical() {
            return Ok((address, usize::MAX));
        }
        let page_size = region.page_size();
        let position = address - (region.entry.start.get() & !(page_size - 1));
        let offset = position & (page_size - 1);
        let page = self.translate(region, position >> page_size.trailing_zeros())?;
        Ok((page + offset, (page_size - offset) as usize))
    }

    /// Calls `visit` with each bus address and its share of `0..len`.
    #[inline(always)]
    fn walk(
        &self,
        region: &Region,
        address: u64,
        len: usize,
        mut visit: impl FnMut(u64, Range<usize>) -> Checked,
    ) -> Checked {
        let mut done = 0;
        while done < len {
            let (bus, contiguous) = self.locate(region, address + done as u64)?;
            let share = (len - done).min(contiguous);
            visit(bus, done..done + share)?;
            done += share;
        }
        Ok(())
    }

    /// Checks an access to a link or a ring's entry, and returns its bus address. It must be aligned
    /// to its size, so that it lies in one page.
    #[inline(always)]
    pub(super) fn resolve<T>(&self, access: Access, key: u32, at: u64) -> Result<u64, Fault> {
        let region = self.region(access, key, at, size_of::<T>() as u64)?;
        match self.locate(region, at)? {
            (bus, contiguous) if contiguous >= size_of::<T>() => Ok(bus),
            _ => Err(Fault::Denied("an entry of a ring crosses a page")),
        }
    }

    pub fn read(&self, access: Access, key: u32, at: u64, out: &mut [u8]) -> Result<(), Fault> {
        let region = self.region(access, key, at, out.len() as u64)?;
        Ok(self.walk(region, at, out.len(), |bus, part| self.bus.read(bus, &mut out[part]))?)
    }

    pub fn write(&self, access: Access, key: u32, at: u64, data: &[u8]) -> Result<(), Fault> {
        let region = self.region(access, key, at, data.len() as u64)?;
        Ok(self.walk(region, at, data.len(), |bus, part| self.bus.write(bus, &data[part]))?)
    }
}

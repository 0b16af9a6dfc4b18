//! Context memory (ICM): host pages that the driver maps into the card's own address space.
//!
//! Tavor has no such pages. Its context addresses are bus addresses in its own memory.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::init::PageMapping;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::dma::{Iommu, overlap};
use crate::violation::Checked;

pub(super) const PAGE: u64 = PAGE_SIZE as u64;

struct Page {
    bus_address: u64,
    /// Live objects that have something in this page.
    users: u32,
}

/// Pages by their number in ICM.
#[derive(Default)]
pub(super) struct Icm {
    pages: BTreeMap<u64, Page>,
    /// Some of `pages`, as number and bus address. Any change to those clears it.
    recent: [Cell<Option<(u64, u64)>>; 8],
    /// As SET_ICM_SIZE gave it.
    pub size: u64,
    /// The contexts are in the card's own memory, where everything is always mapped.
    pub on_card: bool,
}

fn page_numbers(range: &Range<u64>) -> Range<u64> {
    if range.is_empty() { 0..0 } else { range.start / PAGE..range.end.div_ceil(PAGE) }
}

/// The bus addresses of one entry of a mapping command.
pub(super) fn block_extent(block: &PageMapping) -> Checked<Range<u64>> {
    let (start, log_pages) = (block.bus_address(), block.log_pages());
    require!(log_pages < 20, BadParameter, "a block of 2^{log_pages} pages");
    let len = PAGE << log_pages;
    require!(start % len == 0, BlockAlignment, "{len:#x} bytes at bus address {start:#x}");
    Ok(start..start.saturating_add(len))
}

pub(super) fn is_zeroed(bus: &Iommu, page: u64) -> Checked<bool> {
    Ok(bus.load::<[u8; PAGE_SIZE]>(page)? == [0; PAGE_SIZE])
}

impl Icm {
    /// Maps a block, and returns the ICM addresses of its pages that are not zeroed.
    ///
    /// An unused page among `records` may be mapped again. Linux does so when a process has freed all
    /// of a page's doorbell records and takes another.
    pub fn map(
        &mut self,
        bus: &Iommu,
        block: &PageMapping,
        records: &Range<u64>,
    ) -> Checked<Vec<u64>> {
        let extent = block_extent(block)?;
        let (start, len) = (block.icm_address.get(), extent.end - extent.start);
        require!(start % len == 0, BlockAlignment, "{len:#x} bytes at ICM address {start:#x}");
        let range = start..start.saturating_add(len);
        require!(range.end <= self.size, IcmRange, "{range:x?} is beyond {:#x}", self.size);
        let replaceable = overlap(&range, records);
        let taken =
            self.pages.range(page_numbers(&range)).any(|(_, page)| page.users > 0 || !replaceable);
        require!(!taken, IcmRange, "{len:#x} bytes at {start:#x} are mapped already");

        self.recent = Default::default();
        let mut dirty = Vec::new();
        for (number, bus_address) in page_numbers(&range).zip(extent.step_by(PAGE_SIZE)) {
            if !is_zeroed(bus, bus_address)? {
                dirty.push(number * PAGE);
            }
            self.pages.insert(number, Page { bus_address, users: 0 });
        }
        Ok(dirty)
    }

    /// Pages that are not mapped are no error: Linux unmaps 256 KiB of a smaller table too.
    pub fn unmap(&mut self, start: u64, pages: u32) -> Checked {
        require!(start.is_multiple_of(PAGE), BlockAlignment, "ICM address {start:#x}");
        let numbers = start / PAGE..start / PAGE + u64::from(pages);
        for (number, page) in self.pages.range(numbers.clone()) {
            require!(page.users == 0, IcmInUse, "the page at {:#x}", number * PAGE);
        }
        self.recent = Default::default();
        self.pages.extract_if(numbers, |_, _| true).for_each(drop);
        Ok(())
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.pages.len() as u64 * PAGE
    }

    pub fn owns(&self, bus_range: &Range<u64>) -> bool {
        let extent = |page: &Page| page.bus_address..page.bus_address.saturating_add(PAGE);
        self.pages.values().any(|page| overlap(&extent(page), bus_range))
    }

    pub fn require_mapped(&self, what: &str, range: &Range<u64>) -> Checked {
        if self.on_card {
            return Ok(());
        }
        match page_numbers(range).find(|number| !self.pages.contains_key(number)) {
            Some(number) => {
                let address = range.start.max(number * PAGE);
                Err(breach!(IcmNotMapped, "{what} at ICM address {address:#x}"))
            }
            None => Ok(()),
        }
    }

    /// Keeps the pages under `range` from being unmapped.
    pub fn pin(&mut self, range: &Range<u64>) {
        self.pages.range_mut(page_numbers(range)).for_each(|(_, page)| page.users += 1);
    }

    pub fn unpin(&mut self, range: &Range<u64>) {
        self.pages.range_mut(page_numbers(range)).for_each(|(_, page)| page.users -= 1);
    }

    pub fn unpin_all(&mut self) {
        self.pages.values_mut().for_each(|page| page.users = 0);
    }

    #[inline(always)]
    fn bus_address(&self, address: u64) -> Checked<u64> {
        let number = address / PAGE;
        let recent = &self.recent[number as usize % self.recent.len()];
        let page = match recent.get() {
            Some((cached, page)) if cached == number => page,
            _ => match self.pages.get(&number) {
                Some(page) => page.bus_address,
                None if self.on_card => return Ok(address),
                None => return Err(breach!(IcmNotMapped, "ICM address {address:#x}")),
            },
        };
        recent.set(Some((number, page)));
        Ok(page + address % PAGE)
    }

    /// Entries are aligned to their size, so none crosses a page.
    #[inline(always)]
    pub fn load<T: FromBytes + IntoBytes>(&self, bus: &Iommu, address: u64) -> Checked<T> {
        bus.load(self.bus_address(address)?)
    }

    pub fn store<T: IntoBytes + Immutable>(&self, bus: &Iommu, address: u64, value: &T) -> Checked {
        bus.write(self.bus_address(address)?, value.as_bytes())
    }
}

//! Where INIT_HCA put each context table.

use std::ops::Range;

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::doorbell::Record;
use mthca_abi::card::init::{InitHca, READ_ENTRY_SIZE, TableBase};
use mthca_abi::card::memory::MTT_ENTRY_SIZE;

use super::icm::PAGE;
use super::limits::{self, TableLimits};
use crate::Model;
use crate::dma::overlap;
use crate::violation::Checked;

#[derive(Clone, Copy, Default)]
pub(super) struct Table {
    name: &'static str,
    base: u64,
    entry_size: u64,
    entries: u64,
    reserved: u64,
}

impl Table {
    fn new(name: &'static str, base: u64, log_entries: u8, limits: &TableLimits) -> Checked<Self> {
        let allowed = limits.log_reserved..=limits.log_max;
        require!(allowed.contains(&log_entries), TableLayout, "2^{log_entries} {name} entries");
        Ok(Self {
            name,
            base,
            entry_size: limits.entry_size.into(),
            entries: 1 << log_entries,
            reserved: 1 << limits.log_reserved,
        })
    }

    fn at(name: &'static str, base: TableBase, limits: &TableLimits) -> Checked<Self> {
        Self::new(name, base.address(), base.log_entries(), limits)
    }

    /// Drops the bits above the table's size, which are a tag.
    pub fn index(&self, number: u32) -> u32 {
        number & self.entries.wrapping_sub(1) as u32
    }

    pub fn entry(&self, index: u32) -> Range<u64> {
        let start = self.base + u64::from(index) * self.entry_size;
        start..start + self.entry_size
    }

    pub fn require_usable(&self, index: u32) -> Checked {
        let Self { name, entries, reserved, .. } = *self;
        require!(u64::from(index) < entries, BadParameter, "{name} {index} of {entries}");
        require!(u64::from(index) >= reserved, ReservedResource, "{name} {index} is firmware's");
        Ok(())
    }

    /// Checks entries that a context names by address.
    pub fn require_range(&self, start: u64, count: u64) -> Checked<Range<u64>> {
        let range = start..start.saturating_add(count.saturating_mul(self.entry_size));
        let (name, whole) = (self.name, self.extent());
        let inside = whole.start <= range.start && range.end <= whole.end;
        require!(
            inside && start.is_multiple_of(self.entry_size),
            TableLayout,
            "{count} {name} entries at {start:#x}, but the table is at {:#x} to {:#x}",
            whole.start,
            whole.end
        );
        let reserved = start < self.reserved_extent().end;
        require!(!reserved, ReservedResource, "the {name} entry at {start:#x} is firmware's");
        Ok(range)
    }

    pub fn extent(&self) -> Range<u64> {
        self.base..self.base.saturating_add(self.entries * self.entry_size)
    }

    fn reserved_extent(&self) -> Range<u64> {
        self.base..self.base + self.reserved * self.entry_size
    }
}

#[derive(Default)]
pub(super) struct Tables {
    pub qps: Table,
    pub extended_qps: Table,
    pub cqs: Table,
    pub eqs: Table,
    pub mpts: Table,
    pub mtts: Table,
    pub reads: Table,
    srqs: Table,
    multicast: Table,
    uar_contexts: Table,
    pub sinai_keys: bool,
}

impl Tables {
    pub fn new(init: &InitHca, model: Model, icm_size: u64) -> Checked<Self> {
        let sinai_keys = init.sinai_keys.get() & 1 != 0;
        let keys_possible = model == Model::Sinai && init.log_mpts <= 23;
        require!(!sinai_keys || keys_possible, SinaiKey, "promised on another card or table size");
        require!(init.uar_page_shift == 0, NotModelled, "UAR pages larger than 4 KiB");
        let (log_pages, log_entry) = (init.log_uar_context_pages, init.log_multicast_entry_size);
        require!(log_pages <= 12, TableLayout, "2^{log_pages} pages of records for each UAR");
        require!(log_entry.get() <= 12, TableLayout, "multicast entries of 2^{log_entry} bytes");

        let plain = |name, base, log_entries, log_max, entry_size| {
            let limits = TableLimits { log_max, log_reserved: 0, entry_size: 0 };
            let table = Table::new(name, base, log_entries, &limits)?;
            Checked::Ok(Table { entry_size, reserved: 0, ..table })
        };
        // INIT_HCA gives no size for these two. They are grown below.
        let open_ended = |name, base, entry_size, reserved: u64| Table {
            name,
            base,
            entry_size,
            entries: reserved.max(1),
            reserved,
        };
        let log_max_uars = (limits::DOORBELLS_SIZE / PAGE_SIZE).ilog2() as u8;
        let uars = |name, base, size| plain(name, base, init.log_uars, log_max_uars, size);
        let scratch =
            uars("UAR scratch", init.uar_scratch.get(), limits::UAR_SCRATCH_ENTRY_SIZE.into())?;
        let mut tables = Self {
            qps: Table::at("QP", init.qps, &limits::QPS)?,
            extended_qps: Table::new(
                "extended QP",
                init.extended_qps.get(),
                init.qps.log_entries(),
                &limits::EXTENDED_QPS,
            )?,
            cqs: Table::at("CQ", init.cqs, &limits::CQS)?,
            eqs: Table::at("EQ", init.eqs, &limits::EQS)?,
            mpts: Table::new("MPT", init.mpts.get(), init.log_mpts, &limits::MPTS)?,
            mtts: open_ended(
                "MTT",
                init.mtts.get(),
                MTT_ENTRY_SIZE as u64,
                1 << limits::LOG_RESERVED_MTTS,
            ),
            reads: open_ended("RDB", init.reads.get(), READ_ENTRY_SIZE, 0),
            srqs: Table::at("SRQ", init.srqs, &limits::SRQS)?,
            multicast: plain(
                "multicast",
                init.multicast.get(),
                init.log_multicast_entries,
                16,
                1 << log_entry.get(),
            )?,
            uar_contexts: Table {
                reserved: limits::RESERVED_UARS.into(),
                ..uars("UAR", init.uar_contexts.get(), PAGE << log_pages)?
            },
            sinai_keys,
        };

        let Self { qps, extended_qps, cqs, eqs, mpts, mtts, reads, srqs, .. } = tables;
        let all = [qps, extended_qps, cqs, eqs, mpts, mtts, reads, srqs];
        let all = [&all[..], &[tables.multicast, tables.uar_contexts, scratch]].concat();
        check_layout(&all, icm_size)?;
        for table in [&mut tables.mtts, &mut tables.reads] {
            let next = all.iter().map(|other| other.base).filter(|&base| base > table.base).min();
            table.entries = (next.unwrap_or(icm_size) - table.base) / table.entry_size;
        }
        Ok(tables)
    }

    /// What must be mapped for as long as the card is open.
    pub fn firmware_extents(&self) -> impl Iterator<Item = (&'static str, Range<u64>)> + use<> {
        let reserved = [self.qps, self.extended_qps, self.cqs, self.srqs, self.mpts, self.mtts];
        let whole = [self.eqs, self.multicast].map(|table| (table.name, table.extent()));
        reserved.map(|table| (table.name, table.reserved_extent())).into_iter().chain(whole)
    }

    /// Where a doorbell record lies.
    pub fn record(&self, uar: u32, index: u32) -> Checked<Range<u64>> {
        const SIZE: u64 = size_of::<Record>() as u64;
        self.uar_contexts.require_usable(uar)?;
        let context = self.uar_contexts.entry(uar);
        let start = context.start + u64::from(index) * SIZE;
        require!(start < context.end, RecordPlacement, "record {index} is beyond UAR {uar}'s");
        Ok(start..start + SIZE)
    }
}

fn check_layout(tables: &[Table], icm_size: u64) -> Checked {
    for (position, table) in tables.iter().enumerate() {
        let Table { name, base, .. } = *table;
        let size = table.entries * table.entry_size;
        require!(
            base % size == 0 && table.extent().end <= icm_size,
            TableLayout,
            "the {name} table, {size:#x} bytes at {base:#x}, is misaligned or beyond {icm_size:#x}"
        );
        for other in &tables[..position] {
            let clash = overlap(&table.extent(), &other.extent());
            require!(!clash, TableLayout, "the {name} and {} tables overlap", other.name);
        }
    }
    Ok(())
}

pub(super) fn require_usable_pd(pd: u32) -> Checked {
    require!(pd >= limits::RESERVED_PDS.into(), ReservedResource, "PD {pd} is firmware's");
    require!(pd < 1 << limits::LOG_MAX_PDS, BadParameter, "PD {pd}");
    Ok(())
}

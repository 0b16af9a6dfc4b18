//! Where INIT_HCA put each context table.

use std::ops::Range;

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::doorbell::Record;
use mthca_abi::card::init::{InitHca, READ_ENTRY_SIZE, TableBase};
use mthca_abi::card::memory::{MTT_ENTRY_SIZE, MTT_SEGMENT_SIZE};

use super::icm::PAGE;
use super::limits::{self, TableLimits};
use crate::Model;
use crate::dma::overlap;
use crate::model::Spec;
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

    /// Completes an address in the table of which a context holds only the low half.
    pub fn widen(&self, low: u32) -> u64 {
        self.base >> 32 << 32 | u64::from(low)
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
    pub srqs: Table,
    pub multicast: Table,
    pub uars: Table,
    /// The part of the multicast table that hashes point into.
    pub multicast_hashes: u32,
    /// What the MTT address of a region must be a multiple of.
    pub mtt_alignment: u64,
    pub sinai_keys: bool,
    pub check_ud_port: bool,
    pub big_endian_atomics: bool,
}

impl Tables {
    /// `room` is the part of ICM, or of the card's memory, that the tables may use.
    pub fn new(init: &InitHca, spec: Spec, room: Range<u64>) -> Checked<Self> {
        check_options(init, spec)?;
        let plain = |name, base, log_entries, log_max, entry_size| {
            let limits = TableLimits { log_max, log_reserved: 0, entry_size: 0 };
            let table = Table::new(name, base, log_entries, &limits)?;
            Checked::Ok(Table { entry_size, reserved: 0, ..table })
        };
        // INIT_HCA gives no size for the MTTs and the read entries. They are grown below.
        let open_ended = |name, base, entry_size, reserved: u64| Table {
            name,
            base,
            entry_size,
            entries: reserved.max(1),
            reserved,
        };
        let mtt_size = MTT_ENTRY_SIZE as u64;
        let mtt_alignment = if spec.is_tavor() {
            (MTT_SEGMENT_SIZE as u64) << init.mtt_segment_shift
        } else {
            mtt_size
        };
        let reserved_mtts = (mtt_alignment / mtt_size) << limits::LOG_RESERVED_MTTS;

        let log_max_uars = (limits::DOORBELLS_SIZE / PAGE_SIZE).ilog2() as u8;
        let (log_uars, uar_context_size) = if spec.is_tavor() {
            (log_max_uars, 0)
        } else {
            (init.log_uars, PAGE << init.log_uar_context_pages)
        };
        let uars = plain("UAR", init.uar_contexts.get(), log_uars, log_max_uars, uar_context_size)?;
        let scratch_size = limits::UAR_SCRATCH_ENTRY_SIZE.into();
        let scratch = plain(
            "UAR scratch",
            init.uar_scratch.get(),
            init.log_uars,
            log_max_uars,
            scratch_size,
        )?;
        let group_size = 1 << init.log_multicast_entry_size.get();
        let multicast =
            plain("multicast", init.multicast.get(), init.log_multicast_entries, 16, group_size)?;
        let multicast_hashes = init.multicast_hash_size.get().into();
        let fits = u64::from(multicast_hashes) <= multicast.entries;
        require!(fits, TableLayout, "{multicast_hashes} multicast hashes");

        let (log_qps, extended) = (init.qps.log_entries(), &spec.limits().extended_qps);
        let mut tables = Self {
            qps: Table::at("QP", init.qps, &limits::QPS)?,
            extended_qps: Table::new("extended QP", init.extended_qps.get(), log_qps, extended)?,
            cqs: Table::at("CQ", init.cqs, &limits::CQS)?,
            eqs: Table::at("EQ", init.eqs, &limits::EQS)?,
            mpts: Table::new("MPT", init.mpts.get(), init.log_mpts, &limits::MPTS)?,
            mtts: open_ended("MTT", init.mtts.get(), mtt_size, reserved_mtts),
            reads: open_ended("RDB", init.reads.get(), READ_ENTRY_SIZE, 0),
            srqs: if spec.has_srqs() {
                Table::at("SRQ", init.srqs, &limits::SRQS)?
            } else {
                Table::default()
            },
            multicast,
            uars: Table { reserved: limits::RESERVED_UARS.into(), ..uars },
            multicast_hashes,
            mtt_alignment,
            sinai_keys: init.sinai_keys.get() & 1 != 0,
            check_ud_port: init.flags.check_ud_port(),
            big_endian_atomics: init.flags.big_endian_host(),
        };

        let Self { qps, extended_qps, cqs, eqs, mpts, mtts, reads, srqs, .. } = tables;
        let mut all =
            vec![qps, extended_qps, cqs, eqs, mpts, mtts, reads, srqs, multicast, uars, scratch];
        all.retain(|table| table.entry_size > 0);
        check_layout(&all, &room)?;
        for table in [&mut tables.mtts, &mut tables.reads] {
            let next = all.iter().map(|other| other.base).filter(|&base| base > table.base).min();
            table.entries = (next.unwrap_or(room.end) - table.base) / table.entry_size;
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
        self.uars.require_usable(uar)?;
        let context = self.uars.entry(uar);
        let start = context.start + u64::from(index) * SIZE;
        require!(start < context.end, RecordPlacement, "record {index} is beyond UAR {uar}'s");
        Ok(start..start + SIZE)
    }
}

fn check_options(init: &InitHca, spec: Spec) -> Checked {
    let keys_possible = spec.model == Model::Sinai && init.log_mpts <= 23;
    let promised = init.sinai_keys.get() & 1 != 0;
    require!(!promised || keys_possible, SinaiKey, "promised on another card or table size");
    require!(init.uar_page_shift == 0, NotModelled, "UAR pages larger than 4 KiB");
    let (log_pages, log_entry) = (init.log_uar_context_pages, init.log_multicast_entry_size.get());
    require!(log_pages <= 12, TableLayout, "2^{log_pages} pages of records for each UAR");
    require!(
        (6..=12).contains(&log_entry),
        TableLayout,
        "multicast entries of 2^{log_entry} bytes"
    );
    require!(
        init.mtt_segment_shift < 8,
        TableLayout,
        "MTT segment shift {}",
        init.mtt_segment_shift
    );
    Ok(())
}

fn check_layout(tables: &[Table], room: &Range<u64>) -> Checked {
    for (position, table) in tables.iter().enumerate() {
        let Table { name, base, .. } = *table;
        let size = table.entries * table.entry_size;
        require!(
            base % size == 0 && room.start <= base && table.extent().end <= room.end,
            TableLayout,
            "the {name} table, {size:#x} bytes at {base:#x}, is misaligned or outside {room:x?}"
        );
        for other in &tables[..position] {
            let clash = overlap(&table.extent(), &other.extent());
            require!(!clash, TableLayout, "the {name} and {} tables overlap", other.name);
        }
    }
    Ok(())
}

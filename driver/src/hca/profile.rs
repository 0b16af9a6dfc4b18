//! The sizes of the card's tables, and where each lies in context memory or, on Tavor, in the
//! card's own.

use std::cmp::Reverse;
use std::ops::Range;

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::doorbell::Record;
use mthca_abi::card::init::{InitHca, InitHcaFlags, READ_ENTRY_SIZE, TableBase};
use mthca_abi::card::memory::{MTT_ENTRY_SIZE, MTT_SEGMENT_SIZE, MptEntry};
use mthca_abi::card::query::{Capabilities, DeviceLimits};

use super::Model;
use crate::error::{Error, Result, within};

/// Two for each of two ports, whether the card has a second or not.
pub const SPECIAL_QPS: u32 = 4;
/// The driver's own: one for each port's QP0 and QP1.
const OWN_CQS: u32 = SPECIAL_QPS;
/// The driver's own: the event ring, and each special QP's completion ring, work queues and buffers.
const OWN_KEYS: u32 = 1 + 3 * SPECIAL_QPS;
/// The driver's own, most of them for the largest event ring.
const OWN_SEGMENTS: u32 = 150;
const EQS: u32 = 32;
const PDS: u32 = 1 << 15;
pub const MULTICAST_ENTRY_SIZE: usize = 256;
/// Half the table that Linux uses.
const MAX_MULTICAST_GROUPS: u32 = 4096;
/// Bytes of doorbell records. Every UAR gets this much ICM, though only ours is ever backed.
const UAR_CONTEXT_SIZES: Range<u64> = 256 << 10..1 << 20;
/// Keeps ICM under 4 GiB, beyond which a QP's context cannot point to its read entries.
const MAX_OBJECTS: u32 = 1 << 19;
const MAX_RESPONDER_DEPTH: u32 = 128;

/// How many of each object the application wants room for.
#[derive(Clone, Debug)]
pub struct TableSizes {
    pub queue_pairs: u32,
    pub completion_queues: u32,
    pub memory_regions: u32,
    pub translation_segments: u32,
    pub responder_depth: u32,
    pub multicast_groups: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Table {
    pub base: u64,
    /// A power of two.
    pub entries: u32,
    /// Firmware's own, at the start.
    pub reserved: u32,
    entry_size: u64,
}

pub struct Profile {
    pub qps: Table,
    pub extended_qps: Table,
    /// One entry for each QP, which holds all its responder reads.
    pub reads: Table,
    pub cqs: Table,
    pub srqs: Table,
    pub eqs: Table,
    pub multicast: Table,
    pub mpts: Table,
    pub mtt_segments: Table,
    pub uar_contexts: Table,
    uar_scratch: Table,
    /// For end-to-end contexts, which no card supports but each must be told a place for.
    unused: [Table; 2],
    /// Of all the tables together.
    pub icm_size: u64,
    pub pds: Range<u32>,
    /// The UAR that all our queues use.
    pub uar: u32,
    pub responder_depth: u32,
    model: Model,
}

impl Default for TableSizes {
    fn default() -> Self {
        Self {
            queue_pairs: 3000,
            completion_queues: 3000,
            memory_regions: 8000,
            translation_segments: 1_000_000,
            responder_depth: 4,
            multicast_groups: 512,
        }
    }
}

impl TableSizes {
    /// Refuses what no card allows, before the card is touched.
    pub(super) fn check(&self) -> Result<()> {
        within("a queue pair count", self.queue_pairs, MAX_OBJECTS)?;
        within("a completion queue count", self.completion_queues, MAX_OBJECTS)?;
        within("a memory region count", self.memory_regions, MAX_OBJECTS)?;
        within("a translation table size", self.translation_segments, 8 * MAX_OBJECTS)?;
        within("a multicast group count", self.multicast_groups, MAX_MULTICAST_GROUPS)?;
        within("a responder depth", self.responder_depth, MAX_RESPONDER_DEPTH).map(drop)
    }
}

impl Table {
    fn new(wanted: u32, reserved: u32, entry_size: impl Into<u64>) -> Result<Self> {
        let entry_size = entry_size.into();
        if !entry_size.is_power_of_two() {
            return Err(Error::BadFirmwareReply("context entry size"));
        }
        Ok(Self { base: 0, entries: (wanted + reserved).next_power_of_two(), reserved, entry_size })
    }

    pub fn len(&self) -> u64 {
        (u64::from(self.entries) * self.entry_size).max(PAGE_SIZE as u64)
    }

    pub fn entry_size(&self) -> u64 {
        self.entry_size
    }

    pub fn address(&self, index: u32) -> u64 {
        self.base.wrapping_add(u64::from(index) * self.entry_size)
    }

    pub fn usable(&self) -> Range<u32> {
        self.reserved..self.entries
    }

    pub fn log_entries(&self) -> u8 {
        self.entries.ilog2() as u8
    }

    fn at_most(self, what: &'static str, log_limit: u8) -> Result<Self> {
        within(what, u64::from(self.entries), 1 << log_limit.min(32)).map(|_| self)
    }

    fn base_and_size(&self) -> TableBase {
        TableBase::new(self.base, self.log_entries())
    }
}

impl Profile {
    /// `card_memory` is where Tavor's tables go.
    pub fn new(
        model: Model,
        card: &DeviceLimits,
        sizes: &TableSizes,
        card_memory: &Range<u64>,
    ) -> Result<Self> {
        let responder_depth = sizes.responder_depth.next_power_of_two();
        within(
            "a responder depth",
            responder_depth,
            1 << card.reads.log_max_as_responder().min(7),
        )?;

        // One more, as the special QPs start at an even number.
        let wanted_qps = sizes.queue_pairs + SPECIAL_QPS + 1;
        let reserved_qps = 1 << card.qps.log_reserved();
        let qp_table = |entry_size: u64| Table::new(wanted_qps, reserved_qps, entry_size);
        let qps = qp_table(card.qp_entry_size.into())?.at_most("a QP table", card.qps.log_max())?;
        let cqs = Table::new(
            sizes.completion_queues + OWN_CQS,
            1 << card.cqs.log_reserved(),
            card.cq_entry_size,
        )?
        .at_most("a CQ table", card.cqs.log_max())?;

        // Each queue has a key for its ring.
        let keys = sizes.memory_regions + sizes.queue_pairs + sizes.completion_queues + OWN_KEYS;
        // Tavor states no size for a key, and counts its own translation entries in segments.
        let (mpt_size, mtt_unit) = match model.is_tavor() {
            true => (size_of::<MptEntry>() as u64, MTT_SEGMENT_SIZE),
            false => (card.mpt_entry_size.into(), MTT_ENTRY_SIZE),
        };
        let mpts = Table::new(keys, 1 << card.translation.log_reserved_mpts(), mpt_size)?
            .at_most("a key table", card.eqs.log_max_mpts())?;
        let reserved_mtts = mtt_unit << card.translation.log_reserved_mtts();
        let mtt_segments = Table::new(
            sizes.translation_segments + OWN_SEGMENTS,
            reserved_mtts.div_ceil(MTT_SEGMENT_SIZE) as u32,
            MTT_SEGMENT_SIZE as u64,
        )?;

        if card.uars.log_total_mib() > 7 || card.uars.log_min_page_size() > PAGE_SIZE.ilog2() as u8
        {
            return Err(Error::BadFirmwareReply("doorbell layout"));
        }
        let uars = ((1 << 20) / PAGE_SIZE as u32) << card.uars.log_total_mib();
        let record_bytes = 2 * u64::from(qps.entries + cqs.entries) * size_of::<Record>() as u64;
        let uar_context_size =
            record_bytes.next_power_of_two().clamp(UAR_CONTEXT_SIZES.start, UAR_CONTEXT_SIZES.end);

        let reserved_eqs = 1 << card.eqs.log_reserved();
        let mut profile = Self {
            qps,
            extended_qps: qp_table(card.extended_qp_entry_size.into())?,
            reads: qp_table(READ_ENTRY_SIZE * u64::from(responder_depth))?,
            cqs,
            srqs: srq_table(card)?,
            eqs: Table::new(EQS.saturating_sub(reserved_eqs), reserved_eqs, card.eq_entry_size)?,
            multicast: Table::new(
                2 * sizes.multicast_groups.max(1),
                0,
                MULTICAST_ENTRY_SIZE as u64,
            )?,
            mpts,
            mtt_segments,
            uar_contexts: Table::new(uars, 0, uar_context_size)?,
            uar_scratch: Table::new(uars, 0, card.uar_scratch_entry_size)?,
            unused: [Table::default(); 2],
            icm_size: 0,
            pds: card.pds.reserved().into()..PDS.min(1 << card.pds.log_max().clamp(5, 31)),
            // Linux leaves the first one after firmware's alone too.
            uar: u32::from(card.uars.reserved()) + 1,
            responder_depth,
            model,
        };
        if profile.eqs.reserved >= EQS {
            return Err(Error::BadFirmwareReply("number of reserved event queues"));
        }
        if model.is_tavor() {
            profile.place_tables(card_memory.start);
            within(
                "card memory, in bytes,",
                profile.icm_size,
                card_memory.end.saturating_sub(card_memory.start),
            )?;
        } else {
            profile.place_tables(0);
            within(
                "context memory, in bytes,",
                profile.icm_size,
                card.max_icm_size.get().min(1 << 32),
            )?;
        }
        Ok(profile)
    }

    /// In order of falling size, which leaves each naturally aligned.
    fn place_tables(&mut self, start: u64) {
        let mut tables = vec![
            &mut self.qps,
            &mut self.extended_qps,
            &mut self.reads,
            &mut self.cqs,
            &mut self.srqs,
            &mut self.eqs,
            &mut self.multicast,
            &mut self.mpts,
            &mut self.mtt_segments,
            &mut self.uar_scratch,
        ];
        if !self.model.is_tavor() {
            tables.extend(self.unused.iter_mut().chain([&mut self.uar_contexts]));
        }
        tables.sort_by_key(|table| Reverse(table.len()));
        for table in tables {
            table.base = start.wrapping_add(self.icm_size);
            self.icm_size += table.len();
        }
    }

    pub fn first_special_qp(&self) -> u32 {
        self.qps.reserved.next_multiple_of(2)
    }

    /// The indices that ordinary queue pairs may have.
    pub fn ordinary_qps(&self) -> Range<u32> {
        self.first_special_qp() + SPECIAL_QPS..self.qps.entries
    }

    pub fn application_cqs(&self) -> u32 {
        self.cqs.usable().len() as u32 - OWN_CQS
    }

    pub fn application_keys(&self) -> u32 {
        self.mpts.usable().len() as u32 - OWN_KEYS
    }

    pub fn init_hca(&self) -> InitHca {
        let [ees, extended_ees] = self.unused;
        let common = InitHca {
            sinai_keys: u32::from(self.model == Model::Sinai).into(),
            flags: InitHcaFlags::new().with_check_ud_port(true),
            qps: self.qps.base_and_size(),
            ees: TableBase::new(ees.base, 0),
            srqs: self.srqs.base_and_size(),
            cqs: self.cqs.base_and_size(),
            extended_qps: self.extended_qps.base.into(),
            extended_ees: extended_ees.base.into(),
            eqs: self.eqs.base_and_size(),
            reads: self.reads.base.into(),
            multicast: self.multicast.base.into(),
            log_multicast_entry_size: (MULTICAST_ENTRY_SIZE.ilog2() as u16).into(),
            // The upper half holds the groups whose hashes collide.
            multicast_hash_size: (self.multicast.entries as u16 / 2).into(),
            log_multicast_entries: self.multicast.log_entries(),
            mpts: self.mpts.base.into(),
            log_mpts: self.mpts.log_entries(),
            mtts: self.mtt_segments.base.into(),
            uar_scratch: self.uar_scratch.base.into(),
            ..InitHca::default()
        };
        if self.model.is_tavor() {
            return common;
        }
        InitHca {
            log_uar_context_pages: (self.uar_contexts.entry_size / PAGE_SIZE as u64).ilog2() as u8,
            log_uars: self.uar_contexts.log_entries(),
            uar_contexts: self.uar_contexts.base.into(),
            ..common
        }
    }
}

/// All the card's SRQs, as their table is small.
fn srq_table(card: &DeviceLimits) -> Result<Table> {
    if !Capabilities::from_bits_retain(card.flags.get()).contains(Capabilities::SRQ) {
        return Table::new(0, 1, 1u64);
    }
    let reserved = 1 << card.srqs.log_reserved();
    let all: u32 = 1 << card.srqs.log_max().min(16);
    Table::new(all.saturating_sub(reserved), reserved, card.srq_entry_size)
}

//! Doorbell records: counters that the driver keeps in each UAR's context.

use std::collections::BTreeSet;
use std::ops::Range;

use mthca_abi::card::doorbell::{Record, RecordKind};

use super::memory::Memory;
use crate::violation::Checked;

/// Where a queue's record is, and what it must say about itself.
#[derive(Clone)]
pub(super) struct RecordSlot {
    uar: u32,
    index: u32,
    kind: RecordKind,
    number: u32,
    extent: Range<u64>,
}

impl RecordSlot {
    pub fn new(
        memory: &Memory,
        uar: u32,
        index: u32,
        kind: RecordKind,
        number: u32,
    ) -> Checked<Self> {
        let extent = memory.tables.record(uar, index)?;
        memory.icm.require_mapped("a doorbell record", &extent)?;
        // The owner is not checked yet: libmthca writes it once it knows a new CQ's number.
        let counter = memory.load::<Record>(extent.start)?.counter;
        // Receives may be posted ahead of the transition to INIT.
        let fresh = counter == 0 || kind == RecordKind::Receive;
        require!(fresh, StaleRecord, "the {kind:?} record starts at {counter}");
        Ok(Self { uar, index, kind, number, extent })
    }

    pub fn read(&self, memory: &Memory) -> Checked<Record> {
        let record: Record = memory.load(self.extent.start)?;
        let Self { index, kind, number, .. } = *self;
        require!(
            record.owner.kind() == kind && record.owner.number() == number,
            RecordOwner,
            "record {index} should be the {kind:?} record of {number:#x}, but has {:?}",
            record.owner
        );
        Ok(record)
    }
}

/// The records in use, as UAR and index, by the end of the context from which they are allotted.
#[derive(Default)]
pub(super) struct Records {
    upward: BTreeSet<(u32, u32)>,
    downward: BTreeSet<(u32, u32)>,
}

impl Records {
    /// Takes a queue's two records, one of each group, and pins their pages.
    pub fn claim(&mut self, memory: &mut Memory, up: &RecordSlot, down: &RecordSlot) -> Checked {
        let uar = up.uar;
        let (low, high) = ((uar, up.index), (uar, down.index));
        let shared = self.upward.contains(&low) || self.downward.contains(&high);
        require!(!shared, RecordPlacement, "record {} or {} is in use", up.index, down.index);
        let interleaved = low >= high
            || self.downward.range((uar, 0)..=low).next().is_some()
            || self.upward.range(high..=(uar, u32::MAX)).next().is_some();
        require!(
            !interleaved,
            RecordPlacement,
            "{:?} record {} and {:?} record {}: the first group must lie wholly below the second",
            up.kind,
            up.index,
            down.kind,
            down.index
        );
        self.upward.insert(low);
        self.downward.insert(high);
        memory.icm.pin(&up.extent);
        memory.icm.pin(&down.extent);
        Ok(())
    }

    pub fn release(&mut self, memory: &mut Memory, up: &RecordSlot, down: &RecordSlot) {
        self.upward.remove(&(up.uar, up.index));
        self.downward.remove(&(down.uar, down.index));
        memory.icm.unpin(&up.extent);
        memory.icm.unpin(&down.extent);
    }
}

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
    fn group(&mut self, slot: &RecordSlot) -> &mut BTreeSet<(u32, u32)> {
        if slot.kind.grows_upward() { &mut self.upward } else { &mut self.downward }
    }

    /// Takes all of a queue's records or none, and pins their pages.
    pub fn claim(&mut self, memory: &mut Memory, slots: &[RecordSlot]) -> Checked {
        for (taken, slot) in slots.iter().enumerate() {
            if let Err(breach) = self.take(slot) {
                self.release(memory, &slots[..taken]);
                return Err(breach);
            }
            memory.icm.pin(&slot.extent);
        }
        Ok(())
    }

    fn take(&mut self, slot: &RecordSlot) -> Checked {
        let RecordSlot { uar, index, kind, .. } = *slot;
        let mut misplaced = if kind.grows_upward() {
            self.downward.range((uar, 0)..=(uar, index))
        } else {
            self.upward.range((uar, index)..=(uar, u32::MAX))
        };
        if let Some((_, other)) = misplaced.next() {
            return Err(breach!(
                RecordPlacement,
                "{kind:?} record {index} is on the wrong side of {other}"
            ));
        }
        require!(
            self.group(slot).insert((uar, index)),
            RecordPlacement,
            "record {index} is in use"
        );
        Ok(())
    }

    pub fn release(&mut self, memory: &mut Memory, slots: &[RecordSlot]) {
        for slot in slots {
            self.group(slot).remove(&(slot.uar, slot.index));
            memory.icm.unpin(&slot.extent);
        }
    }
}

//! Doorbell records: counters in host memory that the card reads through our UAR's context.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::doorbell::{self, RECORDS_PER_PAGE, RecordKind, RecordOwner};

use super::icm::Chunk;
use super::profile::Profile;
use super::{Firmware, Hca};
use crate::error::{Error, Result};
use crate::platform::Record;
use crate::platform::sync::lock;
use crate::ring::Bell;

pub struct RecordTable {
    /// Of our UAR's context in ICM.
    address: u64,
    records: usize,
    /// The group that grows down from the end of the context, then the one that grows up.
    groups: Mutex<[Group; 2]>,
    firmware: Arc<Firmware>,
}

/// Records and pages are counted from the group's own end of the context.
#[derive(Default)]
struct Group {
    pages: Vec<Chunk>,
    free: BTreeSet<usize>,
}

/// A record that is taken until this is dropped, which must be after the card is done with it.
pub struct RecordLease {
    kind: RecordKind,
    number: u32,
    /// With its rank. Tavor has no records.
    taken: Option<(usize, Record)>,
    hca: Arc<Hca>,
}

impl RecordTable {
    pub fn new(firmware: &Arc<Firmware>, profile: &Profile) -> Self {
        Self {
            address: profile.uar_contexts.address(profile.uar),
            records: profile.uar_contexts.entry_size() as usize / size_of::<doorbell::Record>(),
            groups: Mutex::default(),
            firmware: Arc::clone(firmware),
        }
    }

    fn index(&self, kind: RecordKind, rank: usize) -> usize {
        if kind.grows_upward() { rank } else { self.records - 1 - rank }
    }

    fn take(&self, kind: RecordKind) -> Result<(usize, Record)> {
        let mut groups = lock(&self.groups);
        let full =
            (groups[0].pages.len() + groups[1].pages.len()) * RECORDS_PER_PAGE == self.records;
        let group = &mut groups[usize::from(kind.grows_upward())];
        let rank = match group.free.pop_first() {
            Some(rank) => rank,
            None if full => {
                let total = self.records as u64;
                return Err(Error::Exhausted {
                    what: "doorbell records",
                    needed: 1,
                    free: 0,
                    total,
                });
            }
            None => {
                let rank = group.pages.len() * RECORDS_PER_PAGE;
                let offset = self.index(kind, rank) / RECORDS_PER_PAGE * PAGE_SIZE;
                group.pages.push(Chunk::map(
                    &self.firmware,
                    self.address + offset as u64,
                    PAGE_SIZE,
                )?);
                group.free.extend(rank + 1..rank + RECORDS_PER_PAGE);
                rank
            }
        };
        let offset = self.index(kind, rank) % RECORDS_PER_PAGE * size_of::<doorbell::Record>();
        Ok((rank, Record::new(&group.pages[rank / RECORDS_PER_PAGE].memory, offset)))
    }
}

impl RecordLease {
    /// A zero counter for the queue `number`.
    pub fn new(hca: &Arc<Hca>, kind: RecordKind, number: u32) -> Result<Self> {
        let taken = (!hca.model.is_tavor()).then(|| hca.records.take(kind)).transpose()?;
        let lease = Self { kind, number, taken, hca: Arc::clone(hca) };
        lease.restart();
        Ok(lease)
    }

    pub fn restart(&self) {
        if let Some((_, record)) = &self.taken {
            let owner = RecordOwner::new().with_kind(self.kind).with_number(self.number);
            record.replace(doorbell::Record { counter: 0.into(), owner });
        }
    }

    /// What a queue's context names it by.
    pub fn index(&self) -> u32 {
        self.taken.as_ref().map_or(0, |&(rank, _)| self.hca.records.index(self.kind, rank) as u32)
    }

    pub fn bell(&self) -> Bell {
        let record = self.taken.as_ref().map(|(_, record)| record.clone());
        Bell { record, doorbells: self.hca.doorbells.clone(), number: self.number }
    }
}

impl Drop for RecordLease {
    fn drop(&mut self) {
        // A failed card may still have the queue, and reads the record if it could not be cut off.
        if let Some((rank, record)) = &self.taken
            && self.hca.firmware.stopped().is_none()
        {
            record.replace(doorbell::Record::default());
            lock(&self.hca.records.groups)[usize::from(self.kind.grows_upward())]
                .free
                .insert(*rank);
        }
    }
}

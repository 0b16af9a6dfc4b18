//! What completion and event queues share: a ring of 32-byte entries that the card fills.

use mthca_abi::card::OWNED_BY_CARD;
use mthca_abi::card::cq::RingSize;

use super::limits::LOG_MAX_RING_ENTRIES;
use super::memory::{Access, Fault, Memory};

use crate::violation::Checked;

pub(super) const ENTRY_SIZE: usize = 32;

pub(super) struct Ring {
    start: u64,
    pub entries: u32,
    key: u32,
    access: Access,
    /// Free-running, as is the consumer's index.
    pub producer: u32,
}

/// An entry without the byte that says whose it is.
pub(super) fn contents(entry: &mut [u8; ENTRY_SIZE]) -> &mut [u8] {
    &mut entry[..ENTRY_SIZE - 1]
}

impl Ring {
    pub fn new(memory: &Memory, start: u64, size: RingSize, key: u32, pd: u32) -> Checked<Self> {
        let log_entries = size.log_entries();
        require!(log_entries <= LOG_MAX_RING_ENTRIES, BadParameter, "2^{log_entries} entries");
        require!(start.is_multiple_of(ENTRY_SIZE as u64), BadParameter, "a ring at {start:#x}");
        memory.spec.require_usable_pd(pd)?;
        let access = Access::LocalWrite(pd);
        memory
            .check(access, key, start, (ENTRY_SIZE as u64) << log_entries)
            .map_err(Fault::on_ring)?;
        Ok(Self { start, entries: 1 << log_entries, key, access, producer: 0 })
    }

    /// How many entries software has yet to read, if it has read up to `consumer`.
    pub fn unread(&self, consumer: u32) -> Checked<u32> {
        let unread = self.producer.wrapping_sub(consumer);
        require!(
            unread < self.entries,
            ConsumerIndex,
            "consumer index {consumer}, with producer index {} and {} entries",
            self.producer,
            self.entries
        );
        Ok(unread)
    }

    /// One entry always stays empty.
    pub fn is_full(&self, consumer: u32) -> Checked<bool> {
        Ok(self.unread(consumer)? == self.entries - 1)
    }

    pub fn push(&mut self, memory: &Memory, entry: &[u8; ENTRY_SIZE]) -> Checked {
        let slot = self.producer & (self.entries - 1);
        let at = self.start + u64::from(slot) * ENTRY_SIZE as u64;
        let bus = memory.resolve::<[u8; ENTRY_SIZE]>(self.access, self.key, at);
        let bus = bus.map_err(Fault::on_ring)?;
        let tail: [u8; 8] =
            memory.bus.uncounted(|| memory.bus.load(bus + ENTRY_SIZE as u64 - 8))?;
        require!(tail[7] & OWNED_BY_CARD != 0, EntryNotReturned, "entry {slot}");
        memory.bus.write(bus, entry)?;
        self.producer = self.producer.wrapping_add(1);
        Ok(())
    }
}

//! The registration cache's entries, by address.
//!
//! Each entry counts its buffers. The count rises when the cache makes a buffer, and falls when the
//! cache collects the buffer's drop from its [`BufferLender`]. So it may be too high for a while,
//! but an entry whose count is 0 is certainly idle.

use std::collections::BTreeMap;
use std::ops::Range;

use mthca_abi::card::PAGE_SIZE;
use static_assertions::const_assert_eq;

use super::cache_table::{CacheTable, Node};
use crate::platform::Protection;
use crate::verbs::{Buffer, BufferLender, ProtectionDomain, UserPages};

/// The indices of [`CacheEntries::maps`], in the order of growing access.
const READ_ONLY: usize = 0;
const READ_WRITE: usize = 1;
/// How many drops a hit collects. A hit leads to one drop, so with two a backlog shrinks, and yet no
/// hit pays for all of it.
const COLLECTED_PER_HIT: usize = 2;

pub struct CacheEntries {
    table: CacheTable<Entry>,
    /// The IDs of the registrations that the card may only read, and then of those that it may also
    /// write, by their start addresses. No entry of a map contains another, so they are also in the
    /// order of their end addresses.
    maps: [BTreeMap<usize, u32>; 2],
    hints: Hints,
    lender: BufferLender,
    /// The total size of all entries.
    bytes: usize,
    /// The total size of the entries that have no buffer.
    idle_bytes: usize,
}

/// A registration.
struct Entry {
    /// The pages are released if the entry is removed from its map while in use. Its buffers then
    /// keep them pinned, so it counts against the budget until the last of them is dropped.
    pages: UserPages,
    /// How many of its buffers are not yet known to have been dropped.
    buffers: u32,
    /// The index of its map.
    map: u8,
}

// An entry and its links fill one cache line, so a hit waits for memory once to read them.
const_assert_eq!(size_of::<Node<Entry>>(), 64);

/// For each page, modulo the table's size, the ID of the entry that last served a range which
/// starts there. A hint may be stale. A right one spares a hit the search of a map, whose nodes are
/// out of the processor's cache if there are many.
struct Hints(Vec<u32>);

fn map_for(protection: Protection) -> usize {
    match protection {
        Protection::ReadOnly => READ_ONLY,
        Protection::ReadWrite => READ_WRITE,
    }
}

impl CacheEntries {
    pub fn new(domain: &ProtectionDomain) -> Self {
        Self {
            table: CacheTable::default(),
            maps: Default::default(),
            hints: Hints(vec![0]),
            lender: BufferLender::new(domain),
            bytes: 0,
            idle_bytes: 0,
        }
    }

    /// The ID of a registration that covers `range` with at least the `needed` access.
    pub fn find(&mut self, range: &Range<usize>, needed: Protection) -> Option<u32> {
        // The buffer that is made next can then reuse the memory of a dropped one.
        self.collect_drops(COLLECTED_PER_HIT);
        let least_map = map_for(needed);
        let serves = |entry: &Entry| {
            let Range { start, end } = entry.pages.addresses();
            !entry.pages.is_released()
                && usize::from(entry.map) >= least_map
                && start <= range.start
                && range.end <= end
        };
        let hinted = self.hints.get(range.start);
        if self.table.get(hinted).is_some_and(serves) {
            return Some(hinted);
        }
        let maps = self.maps[least_map..].iter();
        let mut nearest = maps.filter_map(|map| map.range(..=range.start).next_back());
        let (_, &id) = nearest.find(|&(_, &id)| serves(&self.table[id]))?;
        self.hints.set(range.start, id);
        Some(id)
    }

    /// Adds a registration and returns its ID. Call [`remove_covered`](Self::remove_covered) before
    /// this, and [`lend`](Self::lend) after it.
    pub fn insert(&mut self, pages: UserPages, protection: Protection) -> u32 {
        let (map, range) = (map_for(protection), pages.addresses());
        self.bytes += range.len();
        self.idle_bytes += range.len();
        let id = self.table.insert(Entry { pages, buffers: 0, map: map as u8 });
        self.maps[map].insert(range.start, id);
        self.hints.grow_to(self.table.len());
        self.hints.set(range.start, id);
        id
    }

    /// Has `make` make one buffer of a registration, with `id` as its tag. The registration becomes
    /// the most recently used.
    pub fn lend(
        &mut self,
        id: u32,
        make: impl FnOnce(&mut BufferLender, &mut UserPages) -> Buffer,
    ) -> Buffer {
        let entry = &mut self.table[id];
        if entry.buffers == 0 {
            self.idle_bytes -= entry.pages.addresses().len();
        }
        entry.buffers += 1;
        let buffer = make(&mut self.lender, &mut entry.pages);
        // This writes to the entry's neighbours in the order. It comes last, because the locked
        // instructions of `make` would wait until their cache lines had arrived.
        self.table.touch(id);
        buffer
    }

    /// Removes the entries that a new one of `range` and `protection` would make redundant.
    pub fn remove_covered(&mut self, range: &Range<usize>, protection: Protection) {
        for map in 0..=map_for(protection) {
            while let Some((_, &next)) = self.maps[map].range(range.start..).next()
                && self.table[next].pages.addresses().end <= range.end
            {
                self.remove(next);
            }
        }
    }

    /// Removes every entry that has a page of `range`.
    pub fn remove_overlapping(&mut self, range: &Range<usize>) {
        for map in 0..self.maps.len() {
            while let Some((_, &last)) = self.maps[map].range(..range.end).next_back()
                && self.table[last].pages.addresses().end > range.start
            {
                self.remove(last);
            }
        }
    }

    /// The number of registrations that exist now, and their total size.
    pub fn census(&mut self) -> (usize, usize) {
        self.collect_drops(usize::MAX);
        (self.table.len(), self.bytes)
    }

    /// How many bytes would stay pinned if every idle entry were evicted.
    pub fn bytes_in_use(&mut self) -> usize {
        self.collect_drops(usize::MAX);
        self.bytes - self.idle_bytes
    }

    /// Evicts idle entries, least recently used first, until at most `target` bytes are pinned.
    /// Returns how many.
    pub fn evict_down_to(&mut self, target: usize) -> u64 {
        let mut evicted = 0;
        while self.bytes > target && self.evict_one() {
            evicted += 1;
        }
        evicted
    }

    /// Evicts the least recently used entry that is idle. Returns whether there was one.
    pub fn evict_one(&mut self) -> bool {
        self.collect_drops(usize::MAX);
        let oldest = self.table.oldest_idle(|entry| entry.buffers == 0);
        oldest.map(|id| self.remove(id)).is_some()
    }

    /// Takes at most `limit` dropped buffers off their entries' counts.
    fn collect_drops(&mut self, limit: usize) {
        for _ in 0..limit {
            let Some(id) = self.lender.next_dropped() else { return };
            let entry = &mut self.table[id];
            entry.buffers -= 1;
            if entry.buffers > 0 {
                continue;
            }
            if entry.pages.is_released() {
                self.forget(id);
            } else {
                self.lender.settle(&mut entry.pages);
                self.idle_bytes += entry.pages.addresses().len();
                self.table.fall_idle(id);
            }
        }
    }

    /// Removes an entry from its map. Its pages are unpinned once no buffer uses them.
    fn remove(&mut self, id: u32) {
        let entry = &mut self.table[id];
        let range = entry.pages.addresses();
        self.maps[usize::from(entry.map)].remove(&range.start);
        if entry.buffers > 0 {
            self.lender.release(&mut entry.pages);
            self.table.exempt(id);
        } else {
            self.idle_bytes -= range.len();
            self.forget(id);
        }
    }

    /// Drops an entry that has no buffer and is in no map.
    fn forget(&mut self, id: u32) {
        let entry = self.table.remove(id);
        self.bytes -= entry.pages.addresses().len();
    }
}

impl Hints {
    fn index(&self, address: usize) -> usize {
        (address / PAGE_SIZE) & (self.0.len() - 1)
    }

    fn get(&self, address: usize) -> u32 {
        self.0[self.index(address)]
    }

    fn set(&mut self, address: usize, id: u32) {
        let index = self.index(address);
        self.0[index] = id;
    }

    /// Doubles the table until it has `len` hints. Both halves get the old hints, so none is lost.
    fn grow_to(&mut self, len: usize) {
        while self.0.len() < len {
            self.0.extend_from_within(..);
        }
    }
}

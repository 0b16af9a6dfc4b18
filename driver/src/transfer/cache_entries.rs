//! The registration cache's entries, by address.
//!
//! Each entry counts its buffers. The count rises when the cache makes a buffer, and falls when the
//! cache collects the buffer's drop from a [`DropQueue`]. So it may be too high for a while, but an
//! entry whose count is 0 is certainly idle.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use mthca_abi::card::PAGE_SIZE;

use super::cache_order::EvictionOrder;
use crate::platform::Protection;
use crate::ring::drop_queue::{DropCounter, DropQueue};
use crate::verbs::{NewUserPages, UserPages};

/// The indices of [`CacheEntries::maps`], in the order of growing access.
const READ_ONLY: usize = 0;
const READ_WRITE: usize = 1;
/// For how many entries a hit collects drops. A hit leads to one drop, so with two a backlog
/// shrinks, and yet no hit pays for all of it.
const COLLECTED_PER_HIT: usize = 2;

#[derive(Default)]
pub struct CacheEntries {
    table: EntryTable,
    /// The IDs of the registrations that the card may only read, and then of those that it may also
    /// write, by their start addresses. No entry of a map contains another, so they are also in the
    /// order of their end addresses.
    maps: [BTreeMap<usize, usize>; 2],
    hints: Hints,
    order: EvictionOrder,
    drops: DropQueue,
    /// The total size of all entries.
    bytes: usize,
    /// The total size of the entries that have no buffer.
    idle_bytes: usize,
}

/// A registration.
struct Entry {
    /// `None` once the entry has been removed from its map while in use. Its buffers then keep the
    /// pages pinned, so it counts against the budget until the last of them is dropped.
    pages: Option<UserPages>,
    addresses: Range<usize>,
    /// The index of its map.
    map: usize,
    /// How many of its buffers are not yet known to have been dropped.
    buffers: usize,
    drops: Arc<DropCounter>,
}

/// The entries by their IDs.
#[derive(Default)]
struct EntryTable {
    slots: Vec<Option<Entry>>,
    free_ids: Vec<usize>,
}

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
    /// Finds a registration that covers `range` with at least the `needed` access, and makes it the
    /// most recently used. The caller must make exactly one buffer of it, which is counted here.
    pub fn acquire(&mut self, range: &Range<usize>, needed: Protection) -> Option<&UserPages> {
        let id = self.find(range, map_for(needed))?;
        let entry = self.table.get_mut(id);
        if entry.buffers == 0 {
            self.idle_bytes -= entry.addresses.len();
        }
        self.order.touch(id);
        entry.buffers += 1;
        self.collect_drops(COLLECTED_PER_HIT);
        self.table.get(id).pages.as_ref()
    }

    /// The ID of an entry that covers `range`, and is in `least_map` or in one with more access.
    fn find(&mut self, range: &Range<usize>, least_map: usize) -> Option<usize> {
        let serves = |entry: &Entry| {
            let Range { start, end } = entry.addresses;
            entry.pages.is_some()
                && entry.map >= least_map
                && start <= range.start
                && range.end <= end
        };
        let hinted = self.hints.get(range.start);
        if self.table.slots.get(hinted).and_then(Option::as_ref).is_some_and(serves) {
            return Some(hinted);
        }
        let maps = self.maps[least_map..].iter();
        let mut nearest = maps.filter_map(|map| map.range(..=range.start).next_back());
        let (_, &id) = nearest.find(|&(_, &id)| serves(self.table.get(id)))?;
        self.hints.set(range.start, id);
        Some(id)
    }

    /// Adds a registration of `range`. Call [`remove_covered`](Self::remove_covered) first. The
    /// caller must make exactly one buffer of the result, which is counted here.
    pub fn insert(
        &mut self,
        range: Range<usize>,
        protection: Protection,
        pages: NewUserPages,
    ) -> &UserPages {
        let (map, start) = (map_for(protection), range.start);
        self.bytes += range.len();
        let id = self.table.insert(|id| {
            let drops = self.drops.counter(id as u32);
            let pages = Some(pages.report_drops_to(Arc::clone(&drops)));
            Entry { pages, addresses: range, map, buffers: 1, drops }
        });
        self.maps[map].insert(start, id);
        self.order.touch(id);
        self.hints.grow_to(self.table.len());
        self.hints.set(start, id);
        self.table.get(id).pages.as_ref().expect("a new entry has its pages")
    }

    /// Removes the entries that a new one of `range` and `protection` would make redundant.
    pub fn remove_covered(&mut self, range: &Range<usize>, protection: Protection) {
        for map in 0..=map_for(protection) {
            while let Some((_, &next)) = self.maps[map].range(range.start..).next()
                && self.table.get(next).addresses.end <= range.end
            {
                self.remove(next);
            }
        }
    }

    /// Removes every entry that has a page of `range`.
    pub fn remove_overlapping(&mut self, range: &Range<usize>) {
        for map in 0..self.maps.len() {
            while let Some((_, &last)) = self.maps[map].range(..range.end).next_back()
                && self.table.get(last).addresses.end > range.start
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
        let oldest = self.order.oldest_idle(|id| self.table.get(id).buffers == 0);
        oldest.map(|id| self.remove(id)).is_some()
    }

    /// Takes the dropped buffers off the counts of at most `limit` entries.
    fn collect_drops(&mut self, limit: usize) {
        for _ in 0..limit {
            let Some((id, drops)) = self.drops.pop(|id| &self.table.get(id as usize).drops) else {
                return;
            };
            let (id, drops) = (id as usize, drops as usize);
            let entry = self.table.get_mut(id);
            entry.buffers -= drops;
            if entry.buffers > 0 {
                continue;
            }
            if entry.pages.is_some() {
                self.order.fall_idle(id);
                self.idle_bytes += entry.addresses.len();
            } else {
                self.forget(id);
            }
        }
    }

    /// Removes an entry from its map. Its pages are unpinned once no buffer uses them.
    fn remove(&mut self, id: usize) {
        let entry = self.table.get_mut(id);
        self.maps[entry.map].remove(&entry.addresses.start);
        self.order.remove(id);
        if entry.buffers > 0 {
            entry.pages = None;
        } else {
            self.idle_bytes -= entry.addresses.len();
            self.forget(id);
        }
    }

    /// Drops an entry that has no buffer and is in neither a map nor `order`.
    fn forget(&mut self, id: usize) {
        let entry = self.table.remove(id);
        self.bytes -= entry.addresses.len();
    }
}

impl EntryTable {
    fn len(&self) -> usize {
        self.slots.len() - self.free_ids.len()
    }

    fn get(&self, id: usize) -> &Entry {
        self.slots[id].as_ref().expect("an entry outlives every use of its ID")
    }

    fn get_mut(&mut self, id: usize) -> &mut Entry {
        self.slots[id].as_mut().expect("an entry outlives every use of its ID")
    }

    /// Adds the entry that `make` makes for a free ID.
    fn insert(&mut self, make: impl FnOnce(usize) -> Entry) -> usize {
        let id = self.free_ids.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[id] = Some(make(id));
        id
    }

    fn remove(&mut self, id: usize) -> Entry {
        self.free_ids.push(id);
        self.slots[id].take().expect("an entry outlives every use of its ID")
    }
}

impl Default for Hints {
    fn default() -> Self {
        Self(vec![0])
    }
}

impl Hints {
    fn index(&self, address: usize) -> usize {
        (address / PAGE_SIZE) & (self.0.len() - 1)
    }

    fn get(&self, address: usize) -> usize {
        self.0[self.index(address)] as usize
    }

    fn set(&mut self, address: usize, id: usize) {
        let index = self.index(address);
        self.0[index] = id as u32;
    }

    /// Doubles the table until it has `len` hints. Both halves get the old hints, so none is lost.
    fn grow_to(&mut self, len: usize) {
        while self.0.len() < len {
            self.0.extend_from_within(..);
        }
    }
}

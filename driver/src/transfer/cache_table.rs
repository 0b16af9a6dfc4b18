//! The registration cache's entries by their IDs, and the order in which it evicts them: by their
//! last use, leaving out those that are in use.
//!
//! A use moves its entry to the end of a linked list, which takes no search. An eviction takes the
//! entries that are in use off the front of the list, so that it meets each only once. When such an
//! entry falls idle, it is older than all of the list, and waits in a heap.
//!
//! Only [`CacheTable::insert`] allocates.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::mem;
use std::ops::{Index, IndexMut};

/// The ID of the node that closes the list into a ring. It has no entry.
const ENDS: u32 = 0;
/// The last use of a node that has no place in the order.
const NEVER: u64 = 0;

pub struct CacheTable<T> {
    nodes: Vec<Node<T>>,
    free_ids: Vec<u32>,
    /// The last uses and IDs of the entries that fell idle after an eviction had passed over them.
    /// An item is stale if its node's last use differs. Evictions pass over entries only while this
    /// is empty, so it never has more items than there are nodes.
    overdue: BinaryHeap<Reverse<(u64, u32)>>,
    /// How many uses there have been.
    uses: u64,
}

/// An entry and its links, which share a cache line. A node that is not in the list links to itself.
#[repr(align(64))]
pub struct Node<T> {
    entry: Option<T>,
    older: u32,
    newer: u32,
    last_used: u64,
}

impl<T> Node<T> {
    fn vacant(id: u32) -> Self {
        Self { entry: None, older: id, newer: id, last_used: NEVER }
    }
}

impl<T> Default for CacheTable<T> {
    fn default() -> Self {
        let nodes = vec![Node::vacant(ENDS)];
        Self { nodes, free_ids: Vec::new(), overdue: BinaryHeap::new(), uses: NEVER }
    }
}

impl<T> CacheTable<T> {
    pub fn len(&self) -> usize {
        self.nodes.len() - 1 - self.free_ids.len()
    }

    pub fn get(&self, id: u32) -> Option<&T> {
        self.nodes.get(id as usize)?.entry.as_ref()
    }

    /// Adds an entry and returns its ID. It has no place in the order until it is touched.
    pub fn insert(&mut self, entry: T) -> u32 {
        let id = self.free_ids.pop().unwrap_or_else(|| {
            let id = self.nodes.len();
            self.nodes.push(Node::vacant(id as u32));
            self.free_ids.reserve(id);
            self.overdue.reserve(id - self.overdue.len());
            id as u32
        });
        self.node(id).entry = Some(entry);
        id
    }

    pub fn remove(&mut self, id: u32) -> T {
        self.exempt(id);
        self.free_ids.push(id);
        self.node(id).entry.take().expect("an entry outlives every use of its ID")
    }

    /// Makes an entry the most recently used.
    pub fn touch(&mut self, id: u32) {
        self.unlink(id);
        self.uses += 1;
        let older = mem::replace(&mut self.node(ENDS).older, id);
        self.node(older).newer = id;
        let node = &mut self.nodes[id as usize];
        (node.older, node.newer, node.last_used) = (older, ENDS, self.uses);
    }

    /// Notes that an entry, which has a place in the order, is no longer in use.
    pub fn fall_idle(&mut self, id: u32) {
        let &mut Node { newer, last_used, .. } = self.node(id);
        if newer == id {
            self.overdue.push(Reverse((last_used, id)));
        }
    }

    /// Takes an entry out of the order, so that no eviction finds it.
    pub fn exempt(&mut self, id: u32) {
        self.unlink(id);
        self.node(id).last_used = NEVER;
    }

    /// The least recently used entry that `is_idle`.
    pub fn oldest_idle(&mut self, is_idle: impl Fn(&T) -> bool) -> Option<u32> {
        while let Some(&Reverse((last_used, id))) = self.overdue.peek() {
            if self.node(id).last_used == last_used {
                return Some(id);
            }
            self.overdue.pop();
        }
        loop {
            let id = self.node(ENDS).newer;
            if is_idle(self.get(id)?) {
                return Some(id);
            }
            self.unlink(id);
        }
    }

    fn unlink(&mut self, id: u32) {
        let node = self.node(id);
        let (older, newer) = (mem::replace(&mut node.older, id), mem::replace(&mut node.newer, id));
        self.node(older).newer = newer;
        self.node(newer).older = older;
    }

    fn node(&mut self, id: u32) -> &mut Node<T> {
        &mut self.nodes[id as usize]
    }
}

impl<T> Index<u32> for CacheTable<T> {
    type Output = T;

    fn index(&self, id: u32) -> &T {
        self.get(id).expect("an entry outlives every use of its ID")
    }
}

impl<T> IndexMut<u32> for CacheTable<T> {
    fn index_mut(&mut self, id: u32) -> &mut T {
        self.node(id).entry.as_mut().expect("an entry outlives every use of its ID")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_agrees_with_a_search_of_all_entries_and_only_inserting_allocates() {
        // An entry is whether it is idle.
        let (mut table, mut random) = (CacheTable::<bool>::default(), fastrand::Rng::with_seed(1));
        let room = |table: &CacheTable<bool>| (table.free_ids.capacity(), table.overdue.capacity());
        // Each entry's last use and its ID.
        let mut entries: [Option<(u32, u32)>; 8] = [None; 8];
        for now in 0..50_000 {
            let entry = &mut entries[random.usize(..8)];
            let id = entry.map_or_else(|| table.insert(false), |(_, id)| id);
            let room_before = room(&table);
            match random.u8(..8) {
                choice if choice < 2 || entry.is_none() => {
                    table.touch(id);
                    (table[id], *entry) = (false, Some((now, id)));
                }
                2..5 if !table[id] => {
                    table.fall_idle(id);
                    table[id] = true;
                }
                5 => {
                    table.remove(id);
                    *entry = None;
                }
                _ => {
                    let oldest = entries.iter().flatten().filter(|&&(_, id)| table[id]).min();
                    assert_eq!(table.oldest_idle(|&is_idle| is_idle), oldest.map(|&(_, id)| id));
                }
            }
            assert_eq!(table.len(), entries.iter().flatten().count());
            assert_eq!(room(&table), room_before);
        }
    }
}

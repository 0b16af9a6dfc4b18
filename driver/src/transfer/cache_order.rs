//! The order in which the registration cache evicts its entries: by their last use, leaving out
//! those that are in use.
//!
//! A use moves its entry to the end of a linked list, which takes no search. An eviction takes the
//! entries that are in use off the front of the list, so that it meets each only once. When such an
//! entry falls idle, it is older than all of the list, and waits in a map of its own.

use std::collections::BTreeMap;

/// The index of the node that closes the list into a ring. Entry `id` has node `id + 1`.
const ENDS: u32 = 0;

pub struct EvictionOrder {
    nodes: Vec<Node>,
    /// The idle entries that an eviction passed over while they were in use, by their last use.
    overdue: BTreeMap<u64, usize>,
    /// How many uses there have been.
    uses: u64,
}

/// A node that is not in the list links to itself.
#[derive(Clone, Copy)]
struct Node {
    older: u32,
    newer: u32,
    last_used: u64,
}

impl Node {
    fn unlinked(index: u32) -> Self {
        Self { older: index, newer: index, last_used: 0 }
    }
}

impl Default for EvictionOrder {
    fn default() -> Self {
        Self { nodes: vec![Node::unlinked(ENDS)], overdue: BTreeMap::new(), uses: 0 }
    }
}

impl EvictionOrder {
    /// Makes an entry, which may be new, the most recently used.
    pub fn touch(&mut self, id: usize) {
        let index = id as u32 + 1;
        self.nodes.extend((self.nodes.len() as u32..=index).map(Node::unlinked));
        self.remove(id);
        self.uses += 1;
        let older = std::mem::replace(&mut self.node(ENDS).older, index);
        self.node(older).newer = index;
        *self.node(index) = Node { older, newer: ENDS, last_used: self.uses };
    }

    /// Notes that an entry is no longer in use.
    pub fn fall_idle(&mut self, id: usize) {
        let index = id as u32 + 1;
        let Node { newer, last_used, .. } = *self.node(index);
        if newer == index {
            self.overdue.insert(last_used, id);
        }
    }

    pub fn remove(&mut self, id: usize) {
        let index = id as u32 + 1;
        let Node { older, newer, last_used } = *self.node(index);
        if newer == index {
            self.overdue.remove(&last_used);
        }
        self.node(older).newer = newer;
        self.node(newer).older = older;
        *self.node(index) = Node { last_used, ..Node::unlinked(index) };
    }

    /// The least recently used entry that `is_idle`.
    pub fn oldest_idle(&mut self, is_idle: impl Fn(usize) -> bool) -> Option<usize> {
        if let Some((_, &id)) = self.overdue.first_key_value() {
            return Some(id);
        }
        loop {
            let id = self.node(ENDS).newer.checked_sub(1)? as usize;
            if is_idle(id) {
                return Some(id);
            }
            self.remove(id);
        }
    }

    fn node(&mut self, index: u32) -> &mut Node {
        &mut self.nodes[index as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_agrees_with_a_search_of_all_entries() {
        let (mut order, mut random) = (EvictionOrder::default(), fastrand::Rng::with_seed(1));
        // Each entry's last use, and whether it is idle.
        let mut entries: [Option<(u32, bool)>; 8] = [None; 8];
        for now in 0..20_000 {
            let id = random.usize(..entries.len());
            match (random.u8(..4), &mut entries[id]) {
                (0, entry) => {
                    order.touch(id);
                    *entry = Some((now, false));
                }
                (1, Some((_, is_idle @ false))) => {
                    order.fall_idle(id);
                    *is_idle = true;
                }
                (2, entry @ Some(_)) => {
                    order.remove(id);
                    *entry = None;
                }
                _ => {
                    let is_idle = |id: usize| matches!(entries[id], Some((_, true)));
                    let oldest = (0..8).filter(|&id| is_idle(id)).min_by_key(|&id| entries[id]);
                    assert_eq!(order.oldest_idle(is_idle), oldest);
                }
            }
        }
    }
}

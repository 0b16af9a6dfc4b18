//! The allocator of QPNs, CQNs, SRQNs, PD numbers and multicast table entries.
//!
//! The low bits of a number are an index in one of the card's tables. The bits above are a tag,
//! which changes each time that the index is reused. Linux's `mthca_alloc` makes its numbers the
//! same way.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::Usage;
use crate::error::{Error, Result};
use crate::platform::sync::lock;

/// While unused indices remain, a freed index is not reused until this many have been freed. That
/// way a late packet for an old QP is unlikely to reach a new one.
const QUARANTINE: usize = 256;

/// Allocates the numbers for one table.
pub struct IdTable {
    /// The name of the objects, for the error when none is left.
    what: &'static str,
    total: usize,
    log_entries: u8,
    /// The number of different tags. They count up from 0, and wrap around.
    tags: u32,
    state: Mutex<State>,
}

struct State {
    /// The indices that have never been allocated.
    unused: Range<u32>,
    /// For each freed index, oldest first, the number that it will have next.
    freed: VecDeque<u32>,
    random: fastrand::Rng,
}

/// A number that is freed when this value is dropped.
pub struct Id {
    number: u32,
    table: Arc<IdTable>,
}

impl IdTable {
    /// Numbers have `log_entries` bits of index, and a tag below `tags` that starts at random.
    pub fn new(
        what: &'static str,
        indices: Range<u32>,
        log_entries: u8,
        tags: u32,
        random: fastrand::Rng,
    ) -> Arc<Self> {
        let total = indices.len();
        let state = Mutex::new(State { unused: indices, freed: VecDeque::new(), random });
        Arc::new(Self { what, total, log_entries, tags: tags.max(1), state })
    }

    /// A table whose numbers are plain indices.
    pub fn untagged(what: &'static str, indices: Range<u32>) -> Arc<Self> {
        Self::new(what, indices, 24, 1, fastrand::Rng::with_seed(0))
    }

    pub fn usage(&self) -> Usage {
        let state = lock(&self.state);
        Usage::of(self.total - state.unused.len() - state.freed.len(), self.total)
    }

    pub fn allocate(self: &Arc<Self>) -> Result<Id> {
        let mut state = lock(&self.state);
        let fresh = if state.freed.len() < QUARANTINE { state.unused.next() } else { None };
        let number = fresh
            .map(|index| state.random.u32(..self.tags) << self.log_entries | index)
            .or_else(|| state.freed.pop_front())
            .ok_or(Error::Exhausted {
                what: self.what,
                needed: 1,
                free: 0,
                total: self.total as u64,
            })?;
        Ok(Id { number, table: Arc::clone(self) })
    }
}

impl Id {
    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn index(&self) -> u32 {
        self.number % (1 << self.table.log_entries)
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        let IdTable { log_entries, tags, .. } = *self.table;
        let next_tag = ((self.number >> log_entries) + 1) % tags;
        lock(&self.table.state).freed.push_back(next_tag << log_entries | self.index());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_number_returns_only_after_every_other() {
        let table = IdTable::new("things", 5..8, 3, 7, fastrand::Rng::with_seed(1));
        let numbers: HashSet<u32> = (0..21).map(|_| table.allocate().unwrap().number()).collect();
        assert_eq!(numbers.len(), 21);
        assert!(numbers.iter().all(|number| number & 7 >= 5 && number >> 3 < 7));
    }

    #[test]
    fn a_full_table_is_named_and_recovers() {
        let table = IdTable::untagged("things", 4..6);
        let (first, _second) = (table.allocate().unwrap(), table.allocate().unwrap());
        let error = table.allocate().err().unwrap().to_string();
        assert_eq!(error, "no things are left: 1 needed, 0 of 2 free");
        drop(first);
        assert_eq!(table.allocate().unwrap().number(), 4);
    }

    #[test]
    fn churn_stays_at_the_bottom_of_the_table() {
        let table = IdTable::untagged("things", 0..1 << 20);
        assert!((0..10_000).all(|_| table.allocate().unwrap().index() < QUARANTINE as u32));
    }
}

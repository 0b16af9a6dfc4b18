//! Chooses memory keys (lkeys and rkeys) that a peer cannot predict, and that stay invalid for a
//! long time after they are released.
//!
//! The low bits of a key are its index in the memory protection table (MPT), and the rest are its
//! tag. Both are drawn at random. A key that was released lately is "resting", and a draw that hits
//! one is repeated.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::Usage;
use super::random::Random;
use crate::error::{Error, Result};
use crate::platform::sync::lock;

/// The allocator remembers keys by this many low bits, which are all that the MT25204 lets us
/// choose (Linux's `adjust_key`). On other cards the bits above are random too, but are not
/// tracked, as a memory window's binds change them.
const TRACKED_BITS: u8 = 23;
/// Time is counted in rounds of this many releases, so that a key's age fits a byte.
const ROUND: usize = 1 << 16;
/// A released key rests for this many whole rounds, which is 2^20 releases.
const RESTING_ROUNDS: u8 = 16;
/// The pool of free indices is kept large enough to supply keys for this many rounds. At most 17
/// rounds' keys are resting, so over a quarter of all draws succeed. A larger pool would pin more
/// ICM.
const POOL_ROUNDS: usize = 24;
/// If this many draws find only resting keys, the key that has rested longest is taken.
const DRAWS: usize = 256;

pub struct KeyAllocator {
    /// The number of MPT indices that firmware has not reserved.
    total: usize,
    log_entries: u8,
    /// The number of tags that each index has within the tracked bits.
    tags: usize,
    state: Mutex<State>,
}

struct State {
    /// The pool of free MPT indices that keys are drawn from. It is filled from the bottom of the
    /// table, because a mem-free card's table takes host memory only where it has been used.
    free: Vec<u32>,
    /// The indices that have never been in the pool.
    unused: Range<u32>,
    /// The round in which each key was last released, by index and then by tag. Rounds wrap around,
    /// which can only make an old key look young.
    released_in: Vec<u8>,
    round: u8,
    releases_in_round: usize,
    random: Random,
}

/// A key that is released when this value is dropped.
pub struct AllocatedKey {
    value: u32,
    table: Arc<KeyAllocator>,
}

impl KeyAllocator {
    pub fn new(indices: Range<u32>, log_entries: u8, random: Random) -> Arc<Self> {
        let (total, tags) = (indices.len(), 1 << TRACKED_BITS.saturating_sub(log_entries));
        let state = State {
            free: Vec::new(),
            unused: indices,
            released_in: Vec::new(),
            round: 0,
            releases_in_round: 0,
            random,
        };
        Arc::new(Self { total, log_entries, tags, state: Mutex::new(state) })
    }

    pub fn allocate(self: &Arc<Self>) -> Result<AllocatedKey> {
        let state = &mut *lock(&self.state);
        self.fill_pool(state);
        if state.free.is_empty() {
            let total = self.total as u64;
            return Err(Error::Exhausted { what: "memory keys", needed: 1, free: 0, total });
        }
        let mut oldest = self.draw(state);
        for _ in 1..DRAWS {
            if oldest.age > RESTING_ROUNDS {
                break;
            }
            oldest = std::cmp::max_by_key(oldest, self.draw(state), |draw| draw.age);
        }
        let untracked = state.random.below(1 << (32 - TRACKED_BITS)) << TRACKED_BITS;
        let tag = (untracked | oldest.tag << self.log_entries) as u32;
        Ok(AllocatedKey {
            value: tag | state.free.swap_remove(oldest.place),
            table: Arc::clone(self),
        })
    }

    pub fn usage(&self) -> Usage {
        let state = lock(&self.state);
        Usage::of(self.total - state.unused.len() - state.free.len(), self.total)
    }

    pub fn fork_random(&self) -> Random {
        lock(&self.state).random.fork()
    }

    fn fill_pool(&self, state: &mut State) {
        let missing = (POOL_ROUNDS * ROUND).div_ceil(self.tags).saturating_sub(state.free.len());
        state.free.extend(state.unused.by_ref().take(missing));
        let long_ago = state.round.wrapping_sub(RESTING_ROUNDS + 1);
        state.released_in.resize(state.unused.start as usize * self.tags, long_ago);
    }

    fn draw(&self, state: &mut State) -> Draw {
        let (place, tag) = (state.random.below(state.free.len()), state.random.below(self.tags));
        let released_in = state.released_in[state.free[place] as usize * self.tags + tag];
        Draw { place, tag, age: state.round.wrapping_sub(released_in) }
    }
}

/// A key that could be handed out.
struct Draw {
    /// The position of the key's MPT index in `State::free`.
    place: usize,
    tag: usize,
    /// The rounds since the key was last released.
    age: u8,
}

impl AllocatedKey {
    pub fn value(&self) -> u32 {
        self.value
    }

    pub fn index(&self) -> u32 {
        self.value % (1 << self.table.log_entries)
    }
}

impl Drop for AllocatedKey {
    fn drop(&mut self) {
        let (table, index) = (&*self.table, self.index());
        let tag = (self.value >> table.log_entries) as usize % table.tags;
        let state = &mut *lock(&table.state);
        state.released_in[index as usize * table.tags + tag] = state.round;
        state.free.push(index);
        // In a nearly full table rounds are shorter, so that some keys have always finished
        // resting.
        let free_keys = (state.free.len() + state.unused.len()) * table.tags;
        state.releases_in_round += 1;
        if state.releases_in_round >= ROUND.min(free_keys / POOL_ROUNDS) {
            (state.round, state.releases_in_round) = (state.round.wrapping_add(1), 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(log_entries: u8, seed: Option<u64>) -> Arc<KeyAllocator> {
        KeyAllocator::new(16..1 << log_entries, log_entries, Random::new(seed).unwrap())
    }

    /// Allocates and releases a key `cycles` times, and returns the fewest cycles after which the
    /// tracked bits of any key came again.
    fn shortest_period(table: &Arc<KeyAllocator>, cycles: u32) -> u32 {
        let mut last_seen = vec![0u32; 1 << TRACKED_BITS];
        let period = |cycle| {
            let key = table.allocate().unwrap().value() % (1 << TRACKED_BITS);
            let earlier = std::mem::replace(&mut last_seen[key as usize], cycle);
            (earlier != 0).then(|| cycle - earlier)
        };
        (1..=cycles).filter_map(period).min().expect("some key came again")
    }

    #[test]
    fn a_key_rests_for_a_million_cycles_in_a_table_that_is_four_fifths_full() {
        // These are the sizes of the default table, and of a table for 500,000 regions.
        for log_entries in [14, 19] {
            let table = table(log_entries, Some(1));
            let _live: Vec<_> = (0..table.total * 4 / 5).map(|_| table.allocate()).collect();
            assert!(shortest_period(&table, 1_300_000) > 1 << 20);
        }
    }

    #[test]
    fn a_full_table_is_named_and_its_last_index_uses_half_its_tags_before_one_returns() {
        let table = table(14, Some(1));
        let mut live: Vec<_> = std::iter::from_fn(|| table.allocate().ok()).collect();
        let error = table.allocate().err().unwrap().to_string();
        assert_eq!(error, "no memory keys are left: 1 needed, 0 of 16368 free");
        live.pop();
        // The rounds wrap around several times.
        assert!(shortest_period(&table, 50_000) > 256);
    }

    #[test]
    fn churn_stays_in_the_first_chunk_of_the_default_table() {
        let table = table(14, Some(1));
        assert!((0..100_000).all(|_| (16..4096).contains(&table.allocate().unwrap().index())));
    }

    #[test]
    fn without_a_seed_no_two_tables_agree() {
        let keys = |table: Arc<KeyAllocator>| [(); 8].map(|()| table.allocate().unwrap().value());
        assert_ne!(keys(table(14, None)), keys(table(14, None)));
    }
}

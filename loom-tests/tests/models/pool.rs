//! The buffer pool, whose values come back from any thread.

#![allow(unsafe_code)]

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;
use mthca_loom_tests::ring::pool::{GrowingPool, Lent, Pool};
use mthca_loom_tests::{check, sometimes};

/// Stands for a buffer. loom reports a race on `number`, and a leak of the `Arc`.
struct PooledValue {
    number: UnsafeCell<u32>,
    _alive: Arc<()>,
}

/// Freeing a value counts as a write to it, so loom also reports a race with that.
impl Drop for PooledValue {
    fn drop(&mut self) {
        add(self, 0);
    }
}

fn pool_of_two() -> Pool<PooledValue> {
    Pool::new([1, 2].map(|n| PooledValue { number: UnsafeCell::new(n), _alive: Arc::new(()) }))
}

fn add(value: &mut PooledValue, amount: u32) -> u32 {
    // SAFETY: a lent value has one owner, so no other thread touches the cell. loom checks that
    // claim here.
    value.number.with_mut(|number| unsafe {
        *number += amount;
        *number
    })
}

fn use_and_drop_elsewhere(pool: &mut Pool<PooledValue>) -> thread::JoinHandle<u32> {
    let mut value = pool.take().unwrap();
    thread::spawn(move || add(&mut value, 10))
}

#[test]
fn each_value_comes_back_once_with_its_writes() {
    check(3, || {
        let mut pool = pool_of_two();
        let threads = [use_and_drop_elsewhere(&mut pool), use_and_drop_elsewhere(&mut pool)];
        let mut taken: Vec<Lent<PooledValue>> = pool.take().into_iter().collect();
        taken.iter_mut().for_each(|value| assert!(add(value, 0) > 10));
        assert_eq!(threads.map(|thread| thread.join().unwrap()), [12, 11]);
        taken.extend(std::iter::from_fn(|| pool.take()));
        let mut numbers: Vec<u32> = taken.iter_mut().map(|value| add(value, 0)).collect();
        numbers.sort_unstable();
        assert_eq!(numbers, [11, 12]);
    });
}

#[test]
fn values_are_freed_whether_they_or_the_pool_go_first() {
    check(3, || {
        let mut pool = pool_of_two();
        let threads = [use_and_drop_elsewhere(&mut pool), use_and_drop_elsewhere(&mut pool)];
        // loom does not try the other threads first unless it is asked to.
        thread::yield_now();
        drop(pool);
        assert_eq!(threads.map(|thread| thread.join().unwrap()), [12, 11]);
    });
}

fn read(value: &PooledValue) -> u32 {
    // SAFETY: nothing writes a value while it is shared. loom checks that claim here.
    value.number.with(|number| unsafe { *number })
}

#[test]
fn a_shared_value_comes_back_once_after_every_read() {
    check(3, || {
        let mut pool = pool_of_two();
        let (_other, share) = (pool.take().unwrap(), pool.take().unwrap().share());
        let threads = [share.clone(), share].map(|share| thread::spawn(move || read(&share)));
        thread::yield_now();
        let mut early = pool.take();
        sometimes("it is back during the race", early.is_some());
        early.iter_mut().for_each(|value| assert_eq!(add(value, 10), 11));
        assert_eq!(threads.map(|thread| thread.join().unwrap()), [1, 1]);
        assert!(early.is_some() != pool.take().is_some());
    });
}

#[test]
fn the_last_share_can_write_after_the_others_reads() {
    check(3, || {
        let share = pool_of_two().take().unwrap().share();
        let other = share.clone();
        let thread = thread::spawn(move || read(&other));
        thread::yield_now();
        let mut lent = share.into_lent();
        sometimes("it is the last during the race", lent.is_ok());
        lent.iter_mut().for_each(|value| assert_eq!(add(value, 10), 12));
        assert_eq!(thread.join().unwrap(), 2);
    });
}

/// An arena frees a buffer's bytes when it hears of its return, and must hear before it reuses the
/// buffer.
#[test]
fn a_value_is_reclaimed_before_it_is_lent_again() {
    check(3, || {
        let mut pool = pool_of_two();
        let threads = [use_and_drop_elsewhere(&mut pool), use_and_drop_elsewhere(&mut pool)];
        let (mut reclaimed, mut taken) = (Vec::new(), Vec::new());
        let mut take = |pool: &mut Pool<PooledValue>| {
            if let Some(mut value) = pool.reclaim_and_take(|index| reclaimed.push(index)) {
                assert!(reclaimed.contains(&value.index()));
                assert_eq!(add(&mut value, 0), 11 + value.index());
                taken.push(value);
            }
            taken.len()
        };
        thread::yield_now();
        sometimes("one is back during the race", take(&mut pool) == 1);
        threads.into_iter().for_each(|thread| _ = thread.join().unwrap());
        take(&mut pool);
        assert_eq!((take(&mut pool), reclaimed.len()), (2, 2));
    });
}

/// Lends two values that share a registration, as the registration cache does, and drops each on a
/// thread of its own.
fn lend_and_drop_elsewhere(
    pool: &mut GrowingPool<Option<Arc<PooledValue>>>,
) -> (Arc<PooledValue>, [thread::JoinHandle<u32>; 2]) {
    let shared = Arc::new(PooledValue { number: UnsafeCell::new(1), _alive: Arc::new(()) });
    let loans = [(); 2].map(|()| pool.lend(Some(Arc::clone(&shared))));
    (shared, loans.map(|lent| thread::spawn(move || read(lent.as_ref().unwrap()))))
}

#[test]
fn a_growing_pool_hears_of_each_drop_once_and_after_it_is_cleared() {
    check(3, || {
        let mut pool = GrowingPool::new(|value| *value = None);
        let (mut shared, threads) = lend_and_drop_elsewhere(&mut pool);
        thread::yield_now();
        let mut indices: Vec<u32> = std::iter::from_fn(|| pool.reclaim()).collect();
        sometimes("one is back during the race", indices.len() == 1);
        sometimes("both are back during the race", indices.len() == 2);
        if indices.len() == 2 {
            assert_eq!(add(Arc::get_mut(&mut shared).unwrap(), 10), 11);
        }
        assert_eq!(threads.map(|thread| thread.join().unwrap()), [1, 1]);
        indices.extend(std::iter::from_fn(|| pool.reclaim()));
        indices.sort_unstable();
        assert_eq!(indices, [0, 1]);
        assert_eq!([(); 3].map(|()| pool.lend(None).index() < 2), [true, true, false]);
    });
}

#[test]
fn values_are_freed_whether_they_or_the_growing_pool_go_first() {
    check(2, || {
        let mut pool = GrowingPool::new(|value| *value = None);
        let (mut shared, threads) = lend_and_drop_elsewhere(&mut pool);
        thread::yield_now();
        sometimes("a node is spare when the pool goes", pool.reclaim().is_some());
        drop(pool);
        assert_eq!(threads.map(|thread| thread.join().unwrap()), [1, 1]);
        assert!(Arc::get_mut(&mut shared).is_some());
    });
}

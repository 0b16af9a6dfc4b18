//! The buffer pool, whose values come back from any thread.

#![allow(unsafe_code)]

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;
use mthca_loom_tests::check;
use mthca_loom_tests::ring::pool::{Lent, Pool};

/// loom reports a race on the cell, and a leak of the `Arc`.
struct Value {
    number: UnsafeCell<u32>,
    _alive: Arc<()>,
}

/// Freeing it counts as a write.
impl Drop for Value {
    fn drop(&mut self) {
        add(self, 0);
    }
}

fn pool_of_two() -> Pool<Value> {
    Pool::new([1, 2].map(|n| Value { number: UnsafeCell::new(n), _alive: Arc::new(()) }))
}

fn add(value: &mut Value, amount: u32) -> u32 {
    // SAFETY: a lent value has one owner, which is what loom checks here.
    value.number.with_mut(|number| unsafe {
        *number += amount;
        *number
    })
}

fn use_and_drop_elsewhere(pool: &mut Pool<Value>) -> thread::JoinHandle<u32> {
    let mut value = pool.take().unwrap();
    thread::spawn(move || add(&mut value, 10))
}

#[test]
fn each_value_comes_back_once_with_its_writes() {
    check(3, || {
        let mut pool = pool_of_two();
        let threads = [use_and_drop_elsewhere(&mut pool), use_and_drop_elsewhere(&mut pool)];
        let mut taken: Vec<Lent<Value>> = pool.take().into_iter().collect();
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

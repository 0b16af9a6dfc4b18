//! Counting how full a queue or a pool is, on one thread, while others use it.

use loom::thread;
use mthca_loom_tests::ring::pool::Pool;
use mthca_loom_tests::ring::slots;
use mthca_loom_tests::{check, sometimes};

#[test]
fn a_third_thread_never_sees_more_polled_than_posted() {
    check(3, || {
        let (mut producer, mut consumer) = slots::channel(2, 2);
        let slots = producer.slots();
        let observer = thread::spawn(move || slots.progress());
        producer.vacancy().unwrap().fill(7);
        assert_eq!(consumer.pop(), Some(7));
        let progress = observer.join().unwrap();
        sometimes("the observer sees the poll", progress.0 == 1);
        assert!(matches!(progress, (0, 0 | 1) | (1, 0)), "{progress:?}");
    });
}

#[test]
fn a_pool_counts_each_returned_value_once() {
    check(3, || {
        let mut pool = Pool::new([(); 3]);
        let lent = [(); 2].map(|()| pool.take().unwrap());
        let threads = lent.map(|value| thread::spawn(move || drop(value)));
        thread::yield_now();
        let mut seen: Vec<u32> = pool.available().collect();
        sometimes("one is back at the look", seen.len() == 2);
        sometimes("both are back at the look", seen.len() == 3);
        seen.sort_unstable();
        assert!(matches!(seen[..], [0] | [0, 1] | [0, 2] | [0, 1, 2]), "{seen:?}");
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(pool.available().count(), 3);
    });
}

//! Feeds each entry point seeded random input. The environment variable MTHCA_SEED chooses other
//! seeds.

use fastrand::Rng;
use mthca_test_support::seed::seeds_or;

/// Calls `entry` with `runs` inputs from `make`. In all, at least `deep` of their steps must get
/// past the first checks, or the test would show little.
fn feed(entry: fn(&[u8]) -> usize, runs: u64, deep: usize, make: impl Fn(&mut Rng) -> Vec<u8>) {
    for seed in seeds_or(1..2) {
        let mut random = Rng::with_seed(seed);
        println!("seed {seed}");
        let reached: usize = (0..runs).map(|_| entry(&make(&mut random))).sum();
        println!("{reached} steps got past the first checks");
        assert!(reached >= deep);
    }
}

fn noise(random: &mut Rng) -> Vec<u8> {
    mthca_test_support::noise(random.usize(..4000), random.u64(..))
}

#[test]
fn descriptors() {
    feed(crate::descriptor, 200_000, 1000, |random| {
        let len = random.choice([24, 24, 24, 0, 23, 25]).unwrap();
        let mut byte = |_| [0, 0, 1, 3, 0xff, random.u8(..)][random.usize(..6)];
        (0..len).map(|at| if at == 0 { byte(at) | 1 } else { byte(at) }).collect()
    });
}

#[test]
fn packets() {
    feed(crate::packet, 40, 4000, noise);
}

#[test]
fn mads() {
    feed(crate::mad, 40, 4000, noise);
}

#[test]
fn registers() {
    feed(crate::registers, 100, 200, noise);
}

#[test]
fn switch_frames() {
    feed(crate::switch, 60, 2000, noise);
}

#[test]
fn vfio_user_messages() {
    feed(crate::vfio_user, 100, 1000, noise);
}

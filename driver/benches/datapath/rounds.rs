//! Timing a round of operations.

use std::time::{Duration, Instant};

use mthca::Completion;

/// Operations in one timed round, and rounds in one pass of a case.
pub const OPS: usize = 128;
pub const ROUNDS: usize = 200;
pub const PAYLOAD: &[u8] = b"0123456789abcdefghijklmnopqrstuv";

#[derive(Default)]
pub struct Samples(Vec<Duration>);

impl Samples {
    /// Runs a round, and keeps its time if it is `wanted`.
    pub fn take_if(&mut self, wanted: bool, round: &mut dyn FnMut() -> bool) -> bool {
        if !wanted {
            return round();
        }
        let start = Instant::now();
        let succeeded = counted(round);
        self.0.push(start.elapsed());
        succeeded
    }

    /// For one operation.
    pub fn median_ns(mut self) -> f64 {
        self.0.sort_unstable();
        self.0[self.0.len() / 2].as_nanos() as f64 / OPS as f64
    }
}

/// The `instructions` script counts inside this function.
#[inline(never)]
fn counted(round: &mut dyn FnMut() -> bool) -> bool {
    std::hint::black_box(round())
}

/// Like the peer's array, `done` never grows.
#[inline(always)]
pub fn keep(done: &mut Vec<Completion>, completion: Completion) {
    if done.len() < done.capacity() {
        done.push(completion);
    }
}

pub fn pin_to(cpu: usize) {
    let mut cpus = rustix::thread::CpuSet::new();
    cpus.set(cpu);
    rustix::thread::sched_setaffinity(None, &cpus).expect("this takes CPUs 0 and 1");
}

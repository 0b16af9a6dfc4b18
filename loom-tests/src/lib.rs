//! The driver's rings and barriers, compiled from their own source against loom's primitives, and a
//! card that runs as a thread. The models are in `tests/`.
//!
//! No thread spins. Each makes a fixed number of attempts, and [`rig::finish`] then runs what is
//! left on one thread, so that every schedule ends with every request accounted for.

#![allow(missing_docs, reason = "the rings are private to the driver")]
#![allow(clippy::new_without_default, reason = "likewise")]

pub mod card;
// `driver-src` is a link. `cargo package --workspace` builds this crate too, from its folder alone.
#[path = "../driver-src/error/poll.rs"]
pub mod error;
pub mod host;
pub mod mutant;
pub mod platform;
pub mod rig;
#[path = "../driver-src/ring/mod.rs"]
pub mod ring;

use std::cell::RefCell;
use std::collections::BTreeMap;

use loom::thread::{self, JoinHandle};

thread_local! {
    static SEEN: RefCell<BTreeMap<&'static str, bool>> = RefCell::default();
}

/// Runs `model` under every schedule with up to `preemptions` forced thread switches.
pub fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    builder.check(move || {
        platform::sync::forget_atomics();
        model();
    });
    for (what, seen) in SEEN.take() {
        assert!(seen, "in no schedule {what}");
    }
}

/// Fails the model unless `happened` is true in some schedule. loom's search skips some orders, so
/// a model says which ones it is there for.
pub fn sometimes(what: &'static str, happened: bool) {
    SEEN.with_borrow_mut(|seen| *seen.entry(what).or_default() |= happened);
}

/// Runs `step` `times` times on a thread of its own, and hands the value back when joined.
pub fn repeat<T: 'static>(
    mut value: T,
    times: u32,
    step: impl Fn(&mut T) + 'static,
) -> JoinHandle<T> {
    thread::spawn(move || {
        (0..times).for_each(|_| step(&mut value));
        value
    })
}

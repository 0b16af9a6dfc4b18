//! The driver's rings, compiled from their own source against loom's primitives, and a card that
//! runs as a thread. The models are in `tests/`.

#![allow(missing_docs, reason = "the rings are private to the driver")]
#![allow(clippy::new_without_default, reason = "likewise")]

pub mod card;
#[path = "../../driver/src/error/poll.rs"]
pub mod error;
pub mod platform;
#[path = "../../driver/src/ring/mod.rs"]
pub mod ring;

/// Runs `model` under every schedule with up to `preemptions` forced thread switches.
pub fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    builder.check(model);
}

//! What the driver's tests, benchmarks and fuzz targets share.
//!
//! A typical test calls [`on_cards`] or [`stepped`] to get two cabled cards, connects an [`End`] on
//! each, posts requests, and checks their completions with [`End::succeeds`] or [`End::fails`].

#![allow(missing_docs, reason = "a helper is described only where its name does not say enough")]

mod cards;
pub mod channels;
mod ends;
pub mod handshakes;
pub mod leftovers;
pub mod machine;
pub mod played;
pub mod played_peer;
pub mod process;
pub mod seed;
pub mod streams;
pub mod switch;
pub mod system_calls;

use std::os::fd::AsFd;
use std::time::Duration;

use mthca::{Completion, Device, Event, EventStream, OpenOptions, Port, WorkError};
use rustix::event::{PollFd, PollFlags, poll};

pub use self::cards::*;
pub use self::ends::*;

/// How long a test waits for something that must happen.
pub const TIMEOUT: Duration = Duration::from_secs(60);
/// How long a test waits to see that nothing happens.
pub const A_WHILE: Duration = Duration::from_millis(300);

/// The environment variable with the PCI addresses of two cabled cards to test on.
const DEVICES: &str = "MTHCA_TEST_DEVICES";
/// The Q_Key of the tests' UD queue pairs.
pub const QKEY: u32 = 0x1234_5678;

/// Options that open a card with the built-in subnet manager.
pub fn with_manager() -> OpenOptions {
    OpenOptions::new().subnet_manager(true)
}

/// The card's first port.
pub fn port(device: &Device) -> Port {
    device.port(1).unwrap()
}

/// Waits for the event `wanted`, and skips any that come before it.
#[track_caller]
pub fn expect_event(events: &mut EventStream, wanted: Event) {
    assert!(
        std::iter::from_fn(|| events.wait(TIMEOUT)).any(|event| event == wanted),
        "no {wanted:?}"
    );
}

pub fn is_readable(source: &impl AsFd, timeout: Duration) -> bool {
    poll(&mut [PollFd::new(source, PollFlags::IN)], Some(&timeout.try_into().unwrap())).unwrap()
        == 1
}

/// The bytes in a completion's buffers.
pub fn bytes(done: &Completion) -> Vec<u8> {
    done.buffers.iter().map(|buffer| &buffer[..]).collect::<Vec<_>>().concat()
}

/// The tags of the completions, sorted. Each request must have been cancelled, and have its buffer.
pub fn cancelled_tags(ended: Vec<Completion>) -> Vec<u64> {
    let tag = |done: Completion| {
        assert_eq!((done.result, done.buffers.len()), (Err(WorkError::Cancelled), 1));
        done.tag
    };
    let mut tags: Vec<u64> = ended.into_iter().map(tag).collect();
    tags.sort_unstable();
    tags
}

/// Random bytes, which are the same for the same seed.
pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut data = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

/// Lets time pass until `condition` holds. On real cards a completion takes a moment.
#[track_caller]
pub fn eventually(device: &Device, condition: impl Fn() -> bool) {
    let pause = || device.block_on(std::future::pending::<()>(), A_WHILE / 30).unwrap();
    assert!((0..3000).any(|_| condition() || pause().is_some()));
}

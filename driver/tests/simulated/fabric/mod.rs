//! The protocols on QP1, against a network that loses, repeats and forges packets.

mod agent;
mod capture;
mod counters;
mod deadlines;
mod handshake;
mod hostile;
mod load;
mod mtus;
mod multicast;
mod partitions;
mod paths;
mod scripted;
mod stale;
mod timeouts;
mod tshark;
mod wire;

use std::time::Duration;

use mthca::sim::Fabric;
use mthca::{Device, ManagementInfo};
use mthca_test_support::{Cards, port};

/// A time that is too short for any MAD to be sent again.
const A_MOMENT: Duration = Duration::from_millis(100);

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn gsi_counts(device: &Device) -> ManagementInfo {
    port(device).management_info()
}

/// Lets every retry run out and every ended connection be forgotten, and checks that neither port
/// then keeps any state.
#[track_caller]
fn assert_nothing_stays(fabric: &Fabric, cards: &Cards) {
    fabric.advance(seconds(20));
    for info in [&cards.a, &cards.b].map(gsi_counts) {
        assert_eq!([info.connections, info.services, info.groups, info.queries], [0; 4]);
    }
}

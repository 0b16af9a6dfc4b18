//! The port as a member of the fabric, against a network that loses, repeats and lies.

mod agent;
mod deadlines;
mod handshake;
mod hostile;
mod load;
mod multicast;
mod paths;
mod stale;
mod tshark;
mod wire;

use std::time::Duration;

use mthca::sim::Fabric;
use mthca::{Device, ManagementInfo};

use crate::support::{Cards, port};

/// Too short for anything to be asked again.
const A_MOMENT: Duration = Duration::from_millis(100);

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn counts(device: &Device) -> ManagementInfo {
    port(device).management_info()
}

/// Lets every retry run out and every ended connection be forgotten.
#[track_caller]
fn assert_nothing_stays(fabric: &Fabric, cards: &Cards) {
    fabric.advance(seconds(20));
    for info in [&cards.a, &cards.b].map(counts) {
        assert_eq!([info.connections, info.services, info.groups, info.queries], [0; 4]);
    }
}

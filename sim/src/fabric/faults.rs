//! What a test can have happen to packets.

use std::collections::BTreeMap;
use std::time::Duration;

use super::cables::Socket;

const MAX_HELD: usize = 1 << 16;

/// What becomes of a packet. See [`Fabric::intercept_packets`](super::Fabric::intercept_packets).
///
/// At most 65,536 packets wait for their time. Any more that would have to are lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// It arrives.
    Deliver,
    /// It never arrives.
    Lose,
    /// It arrives this much later, and others may overtake it.
    Delay(Duration),
    /// It arrives now, and again this much later.
    Repeat(Duration),
}

impl Fate {
    /// [`Lose`](Self::Lose) if `lost`, and else [`Deliver`](Self::Deliver).
    pub const fn lose_if(lost: bool) -> Self {
        if lost { Self::Lose } else { Self::Deliver }
    }
}

pub(super) type Interceptor = Box<dyn FnMut(&[u8]) -> Fate + Send>;

/// Packets on their way, by their time of arrival and then in the order in which they left.
#[derive(Default)]
pub(super) struct Held {
    packets: BTreeMap<(Duration, u64), (Socket, Vec<u8>)>,
    count: u64,
}

impl Held {
    pub fn push(&mut self, due: Duration, to: Socket, packet: &[u8]) {
        if self.packets.len() < MAX_HELD {
            self.count += 1;
            self.packets.insert((due, self.count), (to, packet.to_vec()));
        }
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.packets.first_key_value().map(|((due, _), _)| *due)
    }

    pub fn pop_due(&mut self, now: Duration) -> Option<(Socket, Vec<u8>)> {
        self.packets.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }
}

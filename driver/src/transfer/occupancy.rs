//! How full a channel or a stream is.

use super::engine::ProgressEngine;

/// How full a [channel](super::Channel::occupancy) or a [stream](super::Stream::occupancy) is. Asking
/// does not poll, so it leaves out what the card has done since the last other call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// The transfers that have been started and have not ended.
    pub transfers: usize,
    /// The bytes that a stream has accepted, and keeps until it has credits for them.
    pub unsent_bytes: usize,
    /// The work requests in the send queue.
    pub requests: u32,
    /// How many work requests the send queue holds.
    pub send_depth: u32,
    /// How many more parts of messages the peer has room for. At 0, sends wait for it to receive.
    pub credits: u16,
    /// The most credits that there can be.
    pub peer_window: u16,
    /// The messages that have arrived whole and have not been received.
    pub unread_messages: usize,
}

impl ProgressEngine {
    pub fn occupancy(&self) -> Occupancy {
        let (credits, peer_window) = self.credits.available_of_window();
        Occupancy {
            transfers: self.outgoing.queued(),
            unsent_bytes: 0,
            requests: self.queues.as_ref().map_or(0, |(send, _)| send.outstanding()),
            send_depth: self.terms.capacity.send_depth,
            credits,
            peer_window,
            unread_messages: self.incoming.unread_messages(),
        }
    }
}

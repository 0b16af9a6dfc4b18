//! How full a channel or a stream is.

use super::engine::{ChannelCq, ProgressEngine};

/// How full a [channel](super::Channel::occupancy) or a [stream](super::Stream::occupancy) is. Asking
/// does not poll, so only the last field shows what the card has done since the last other call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// The transfers that have been started and have not ended.
    pub transfers: usize,
    /// The bytes that a stream has accepted, and keeps until it has credits for them.
    pub unsent_bytes: usize,
    /// The work requests that have been posted to the send queue and not yet polled.
    pub outstanding: u32,
    /// How many work requests the send queue holds.
    pub send_depth: u32,
    /// How many more parts of messages the peer has room for. At 0, sends wait for it to receive.
    pub credits: u16,
    /// The most credits that there can be.
    pub max_credits: u16,
    /// The messages that have arrived whole and have not been received.
    pub unread_messages: usize,
    /// The completions that no call has looked at yet. Each part that has arrived since is one.
    pub unpolled_completions: usize,
}

impl ProgressEngine {
    pub fn occupancy(&self) -> Occupancy {
        let (credits, max_credits) = self.credits.available_of_window();
        Occupancy {
            transfers: self.outgoing.queued(),
            unsent_bytes: 0,
            outstanding: self.queues.as_ref().map_or(0, |(send, _)| send.outstanding()),
            send_depth: self.terms.capacity.send_depth,
            credits,
            max_credits,
            unread_messages: self.incoming.unread_messages(),
            unpolled_completions: match &self.cq {
                ChannelCq::Own(cq) => cq.waiting() as usize,
                ChannelCq::Shared(inbox) => inbox.waiting(),
            },
        }
    }
}

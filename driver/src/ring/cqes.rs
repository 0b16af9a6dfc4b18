//! The entries of a completion queue, and telling the card how far they have been read.

use std::mem::offset_of;

use mthca_abi::card::cq::{Cqe, IS_SEND, OPCODE_RECEIVE_ERROR, OPCODE_SEND_ERROR, Source};
use mthca_abi::card::tavor::{CqCommand, CqDoorbell, CqRequest};
use mthca_abi::card::{Number, doorbell};

use super::Bell;
use super::inbox::QueueId;
use super::owned::{Filled, Oldest, OwnedRing};

/// Tavor is told of read entries by doorbell, so it is told only when more than this many have
/// gathered. They take up room meanwhile.
pub const TAVOR_LAG: u32 = 15;

pub struct Cqes {
    ring: OwnedRing,
    reporter: Reporter,
}

struct Reporter {
    bell: Bell,
    /// Tavor: the consumer index that it knows, and how far that may lag.
    reported: u32,
    lag: u32,
}

/// The entry that is next to be read.
pub struct OldestCqe<'a> {
    oldest: Oldest<'a>,
    reporter: &'a mut Reporter,
}

/// What every CQE says: which request it is about.
#[derive(Clone, Copy)]
pub struct Subject {
    pub queue: QueueId,
    pub wqe: u32,
    pub failed: bool,
}

/// What the CQE of a successful receive says beyond that.
#[derive(Clone, Copy)]
pub struct Arrival {
    /// That of the last packet.
    pub opcode: u8,
    pub len: u32,
    pub immediate: u32,
    pub remote_qp: u32,
    /// A raw [`Source`].
    pub source: u32,
}

impl Arrival {
    #[inline(always)]
    pub fn has_grh(self) -> bool {
        const HAS_GRH: u32 = zerocopy::transmute!(Source::new().with_has_grh(true));
        self.source & HAS_GRH != 0
    }
}

impl Filled<'_> {
    #[inline(always)]
    fn field(self, offset: usize) -> u32 {
        u32::from_be(self.dword(offset))
    }

    #[inline(always)]
    pub fn about(self, is_send: bool, failed: bool) -> Subject {
        let qp = self.field(offset_of!(Cqe, qp)) & Number::MASK;
        Subject { queue: QueueId::new(qp, is_send), wqe: self.field(offset_of!(Cqe, wqe)), failed }
    }

    /// Unless it has failed, whether it is a send.
    #[inline(always)]
    pub fn success(self) -> Option<bool> {
        let [opcode, flags, ..] = self.dword(offset_of!(Cqe, opcode)).to_ne_bytes();
        (opcode < OPCODE_RECEIVE_ERROR).then_some(flags & IS_SEND != 0)
    }

    pub fn subject(self) -> Subject {
        let [opcode, ..] = self.dword(offset_of!(Cqe, opcode)).to_ne_bytes();
        self.about(self.success().unwrap_or(opcode == OPCODE_SEND_ERROR), self.success().is_none())
    }

    #[inline(always)]
    pub fn arrival(self) -> Arrival {
        Arrival {
            opcode: self.dword(offset_of!(Cqe, opcode)).to_ne_bytes()[0],
            len: self.field(offset_of!(Cqe, byte_count)),
            immediate: self.field(offset_of!(Cqe, immediate)),
            remote_qp: self.field(offset_of!(Cqe, remote_qp)) & Number::MASK,
            source: self.dword(offset_of!(Cqe, source)),
        }
    }
}

impl Cqes {
    pub fn new(ring: OwnedRing, bell: Bell, lag: u32) -> Self {
        Self { ring, reporter: Reporter { bell, reported: 0, lag } }
    }

    pub fn is_tavor(&self) -> bool {
        self.reporter.bell.is_tavor()
    }

    #[inline(always)]
    pub fn ring(&self) -> &OwnedRing {
        &self.ring
    }

    #[inline(always)]
    pub fn oldest(&mut self) -> Option<OldestCqe<'_>> {
        Some(OldestCqe { oldest: self.ring.oldest()?, reporter: &mut self.reporter })
    }

    /// Tells Tavor of every entry that has been read.
    pub fn catch_up(&mut self) {
        if self.is_tavor() && self.ring.position() != self.reporter.reported {
            self.reporter.tell_tavor(self.ring.position());
        }
    }

    /// Follows the card to a new ring, after [`catch_up`](Self::catch_up) and RESIZE_CQ. Returns
    /// how far that has moved the consumer index.
    pub fn move_to(&mut self, mut ring: OwnedRing, lag: u32) -> u32 {
        let (before, pending) = (self.ring.position(), self.ring.pending());
        // Tavor's producer index wraps at the ring's size, and goes on from there in the new ring.
        let wrapped = before.wrapping_add(pending) % self.ring.count();
        let after = if self.is_tavor() { wrapped.wrapping_sub(pending) } else { before };
        ring.take_over(&self.ring, after);
        (self.ring, self.reporter.reported, self.reporter.lag) = (ring, after, lag);
        after.wrapping_sub(before)
    }
}

impl<'a> OldestCqe<'a> {
    #[inline(always)]
    pub fn entry(&self) -> Filled<'a> {
        self.oldest.filled
    }

    /// Gives it back to the card.
    #[inline(always)]
    pub fn release(&mut self) {
        let (position, reporter) = (self.oldest.release(), &mut *self.reporter);
        match &reporter.bell.record {
            Some(record) => record.publish(position),
            None if position.wrapping_sub(reporter.reported) > reporter.lag => {
                reporter.tell_tavor(position)
            }
            None => {}
        }
    }
}

impl Reporter {
    /// `position` is beyond what it knows.
    #[inline(always)]
    fn tell_tavor(&mut self, position: u32) {
        let unreported = position.wrapping_sub(std::mem::replace(&mut self.reported, position));
        self.bell.doorbells.ring::<{ doorbell::CQ }>(CqDoorbell {
            request: CqRequest::pack(self.bell.number, CqCommand::Consume),
            parameter: (unreported - 1).into(),
        });
    }
}

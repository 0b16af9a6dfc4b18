//! The entries of a completion queue, and telling the card how far they have been read.

use std::mem::offset_of;

use mthca_abi::card::cq::{Cqe, IS_SEND, OPCODE_RECEIVE_ERROR, OPCODE_SEND_ERROR, Source};
use mthca_abi::card::tavor::{CqCommand, CqDoorbell, CqRequest};
use mthca_abi::card::{Number, doorbell};

use super::Bell;
use super::inbox::QueueId;
use super::owned::{Filled, OwnedRing};

/// Tavor is told of read entries by doorbell, so it is told only when more than this many have
/// gathered. They take up room meanwhile.
pub const TAVOR_LAG: u32 = 15;

pub struct Cqes {
    ring: OwnedRing,
    bell: Bell,
    /// Tavor: the consumer index that it knows, and how far that may lag.
    reported: u32,
    lag: u32,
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
    pub fn subject(self) -> Subject {
        let [opcode, flags, ..] = self.dword(offset_of!(Cqe, opcode)).to_ne_bytes();
        let failed = opcode >= OPCODE_RECEIVE_ERROR;
        let is_send = if failed { opcode == OPCODE_SEND_ERROR } else { flags & IS_SEND != 0 };
        let qp = self.field(offset_of!(Cqe, qp)) & Number::MASK;
        Subject { queue: QueueId::new(qp, is_send), wqe: self.field(offset_of!(Cqe, wqe)), failed }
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
        Self { ring, bell, reported: 0, lag }
    }

    pub fn is_tavor(&self) -> bool {
        self.bell.is_tavor()
    }

    #[inline(always)]
    pub fn ring(&self) -> &OwnedRing {
        &self.ring
    }

    /// Gives the oldest entry back to the card.
    #[inline(always)]
    pub fn release(&mut self) {
        let position = self.ring.release();
        match &self.bell.record {
            Some(record) => record.publish(position),
            None if position.wrapping_sub(self.reported) > self.lag => self.catch_up(),
            None => {}
        }
    }

    /// Tells Tavor of every entry that has been read.
    #[inline(always)]
    pub fn catch_up(&mut self) {
        let unreported = self.ring.position().wrapping_sub(self.reported);
        if self.is_tavor() && unreported > 0 {
            self.reported = self.ring.position();
            self.bell.doorbells.ring::<{ doorbell::CQ }>(CqDoorbell {
                request: CqRequest::pack(self.bell.number, CqCommand::Consume),
                parameter: (unreported - 1).into(),
            });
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
        (self.ring, self.reported, self.lag) = (ring, after, lag);
        after.wrapping_sub(before)
    }
}

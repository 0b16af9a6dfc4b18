//! The peer's messages on their way to the application. A message arrives as one or more parts,
//! each in a receive buffer of its own.

use std::collections::VecDeque;
use std::mem;

use mthca_abi::wire::channel::PartHeader;

use crate::verbs::Buffer;

/// The buffers that stand in on the receive queue for those that hold a message: one for the next
/// message, and one for the message that is on [`Loan`].
pub const STAND_IN_BUFFERS: usize = 2;

/// Makes one message ready at a time. Until the application takes that message, later parts stay in
/// their receive buffers. Their credits are then not returned, which makes the peer wait.
pub struct Incoming {
    /// The parts that have arrived and have not become part of `next`.
    parts: VecDeque<Part>,
    next: Loan,
    /// Whether `next` has its last part.
    is_complete: bool,
    stand_ins: Vec<Buffer>,
    /// How many bytes have arrived of the message that the peer is still sending.
    arrived: u64,
    /// The longest message that the peer may send.
    max_len: u32,
    /// Whether nobody will receive any more, so that parts are thrown away.
    is_discarding: bool,
    /// How many messages have arrived in full.
    pub messages: u64,
    /// Whether the peer has shut down writing.
    pub has_ended: bool,
}

/// A message that can be read where it lies. A message of one part stays in its receive buffer, and
/// a longer one is assembled in a vector that is reused.
#[derive(Default)]
pub struct Loan {
    single_part: Option<Buffer>,
    assembled: Vec<u8>,
    pub is_offer: bool,
}

struct Part {
    buffer: Buffer,
    header: PartHeader,
}

impl Loan {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.single_part.as_deref().unwrap_or(&self.assembled)
    }
}

impl Incoming {
    /// `stand_ins` must be `STAND_IN_BUFFERS` receive buffers.
    pub fn new(window: u16, max_len: u32, stand_ins: Vec<Buffer>) -> Self {
        Self {
            parts: VecDeque::with_capacity(window.into()),
            next: Loan::default(),
            is_complete: false,
            stand_ins,
            arrived: 0,
            max_len,
            is_discarding: false,
            messages: 0,
            has_ended: false,
        }
    }

    /// Queues a part that has arrived, or says how it breaks the protocol.
    #[inline(always)]
    pub fn add(&mut self, part: Buffer, header: PartHeader) -> Result<(), &'static str> {
        // Empty parts do not count towards `max_len`, so a peer could send them without end.
        if part.is_empty() && !header.is_last() {
            return Err("an empty part");
        }
        if self.has_ended {
            return Err("a part after its shutdown");
        }
        self.arrived += part.len() as u64;
        if self.arrived > self.max_len.into() {
            return Err("a message beyond our limit");
        }
        if header.is_last() {
            self.arrived = 0;
            self.messages += 1;
        }
        self.parts.push_back(Part { buffer: part, header });
        Ok(())
    }

    /// Records that the peer has shut down writing, or says how that breaks the protocol.
    pub fn end(&mut self) -> Result<(), &'static str> {
        if self.has_ended || !self.is_between_messages() {
            return Err("a shutdown out of place");
        }
        self.has_ended = true;
        Ok(())
    }

    /// Adds the oldest part to the next message, and returns a buffer to be posted in its place.
    /// Returns `None` if no part is waiting or the message is complete.
    #[inline(always)]
    pub fn assemble_part(&mut self) -> Option<Buffer> {
        let Part { buffer, header } = self.parts.pop_front_if(|_| !self.is_complete)?;
        if self.is_discarding {
            return Some(buffer);
        }
        (self.is_complete, self.next.is_offer) = (header.is_last(), header.is_offer());
        if header.is_last() && self.next.assembled.is_empty() {
            self.next.single_part = Some(buffer);
            return self.stand_ins.pop();
        }
        self.append(&buffer);
        Some(buffer)
    }

    /// Takes back buffers from [`assemble_part`](Self::assemble_part) that can no longer be posted.
    #[cold]
    pub fn keep_as_stand_ins(&mut self, buffers: &mut Vec<Buffer>) {
        self.stand_ins.append(buffers);
    }

    #[inline(never)]
    fn append(&mut self, part: &[u8]) {
        let assembled = &mut self.next.assembled;
        let len = assembled.len() + part.len();
        if len > assembled.capacity() {
            // A vector would grow by itself to as much as twice the longest message.
            assembled.reserve_exact((2 * len).min(self.max_len as usize) - assembled.len());
        }
        assembled.extend_from_slice(part);
    }

    #[inline]
    pub fn has_message(&self) -> bool {
        self.is_complete
    }

    pub fn unread_messages(&self) -> usize {
        usize::from(self.is_complete)
            + self.parts.iter().filter(|part| part.header.is_last()).count()
    }

    /// The next message, if it is complete.
    pub fn peek(&self) -> Option<&[u8]> {
        self.is_complete.then(|| self.next.bytes())
    }

    /// Drops the next message, which must be complete.
    pub fn skip(&mut self) {
        self.is_complete = false;
        self.stand_ins.extend(self.next.single_part.take());
        self.next.assembled.clear();
    }

    /// Takes the next message, if it is complete.
    pub fn take(&mut self) -> Option<Vec<u8>> {
        self.is_complete.then_some(())?;
        let Loan { single_part, assembled, .. } = &mut self.next;
        let message = single_part.as_deref().map_or_else(|| mem::take(assembled), <[u8]>::to_vec);
        self.skip();
        Some(message)
    }

    /// Puts the next message in place of the one in `loan`, and returns whether there was one. A
    /// channel must have only one loan.
    #[inline(always)]
    pub fn lend(&mut self, loan: &mut Loan) -> bool {
        if !mem::take(&mut self.is_complete) {
            return false;
        }
        if let Some(buffer) = mem::replace(&mut loan.single_part, self.next.single_part.take()) {
            self.stand_ins.push(buffer);
        }
        loan.is_offer = self.next.is_offer;
        if loan.single_part.is_none() {
            mem::swap(&mut loan.assembled, &mut self.next.assembled);
            self.next.assembled.clear();
        }
        true
    }

    /// Whether a part that arrives now would begin the very next message to be received.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.parts.is_empty() && !self.is_complete && self.is_between_messages() && !self.has_ended
    }

    #[inline(always)]
    pub fn allows(&self, message_len: u32) -> bool {
        message_len <= self.max_len
    }

    /// Puts a message of one part, which has arrived while this [is idle](Self::is_idle), in place of
    /// the one in `loan`. Returns a buffer to be posted in its place.
    #[inline(always)]
    pub fn lend_arrived(&mut self, part: Buffer, loan: &mut Loan) -> Option<Buffer> {
        self.messages += 1;
        loan.single_part.replace(part).or_else(|| self.stand_ins.pop())
    }

    /// Throws away every message from now on, so that the peer does not wait for credits in vain.
    pub fn discard(&mut self) {
        self.is_discarding = true;
        self.skip();
    }

    /// Whether every message that has begun to arrive has arrived in full.
    #[inline]
    pub fn is_between_messages(&self) -> bool {
        self.arrived == 0
    }
}

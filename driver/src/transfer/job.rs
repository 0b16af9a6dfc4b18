//! One transfer, and the pieces that it is posted as.
//!
//! A piece names part of the transfer's buffers by address. That is sound because the job keeps
//! those buffers, and lends them to nobody, until every piece that it posted has completed. If it is
//! dropped before that, it leaks them.

#![allow(unsafe_code)]

use std::mem;

use super::credits::Credits;
use super::source::Given;
use crate::error::PostError;
use crate::verbs::{
    Buffer, BufferList, BufferPool, Inline, Payload, RawSegment, RawSegments, Rc, RemoteAddress,
    Request, SendBatch, op,
};

/// The tag of every piece.
pub const PIECE: u64 = 1;

#[derive(Clone, Copy)]
pub enum Operation {
    Send,
    Write(RemoteAddress),
    Read(RemoteAddress),
}

pub struct Job {
    pub operation: Operation,
    len: u64,
    /// Bytes that have been posted, or `None` before the first piece, which may have none.
    posted: Option<u64>,
    /// Pieces that the card has.
    under_way: u32,
    memory: Memory,
}

enum Memory {
    Bytes(Vec<u8>),
    Buffers(Cursor),
}

/// A place in a list of buffers.
#[derive(Default)]
struct Cursor {
    /// It allocates only for a list of several.
    passed: Vec<Buffer>,
    rest: BufferList,
    /// In the first of the rest.
    offset: usize,
}

/// What one request can carry, and the room in which to make one.
pub struct Cutter {
    pub inline_len: usize,
    pub segment_count: usize,
    /// Of a read or a write, and of a send.
    pub piece_len: usize,
    pub part_len: usize,
    /// For plain bytes that are too long to go inline.
    pub bounce: BufferPool,
    pub segments: Vec<RawSegment>,
    pub gathered: Vec<u8>,
}

/// All that a piece needs apart from its payload.
struct Heading<'a> {
    operation: Operation,
    fence: bool,
    credits: &'a mut Credits,
}

impl Job {
    /// A read's memory must be buffers.
    pub fn new(operation: Operation, given: Given) -> Self {
        let len = given.len();
        let memory = match given {
            Given::Bytes(bytes) => Memory::Bytes(bytes),
            Given::Buffers(rest) => Memory::Buffers(Cursor { rest, ..Cursor::default() }),
        };
        Self { operation, len, posted: None, under_way: 0, memory }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn has_begun(&self) -> bool {
        self.posted.is_some()
    }

    pub fn is_posted(&self) -> bool {
        self.posted == Some(self.len)
    }

    pub fn is_under_way(&self) -> bool {
        self.under_way > 0
    }

    /// Posts its next piece, and says whether it could: a bounce buffer may be lacking. Every buffer
    /// must be of the queue's protection domain.
    pub fn post_piece(
        &mut self,
        batch: &mut SendBatch<'_, Rc>,
        cutter: &mut Cutter,
        credits: &mut Credits,
        fence: bool,
    ) -> Result<bool, PostError> {
        let posted = self.posted.unwrap_or(0);
        let (left, (operation, most)) = (
            (self.len - posted) as usize,
            match self.operation {
                Operation::Send => (Operation::Send, cutter.part_len),
                Operation::Write(to) => (Operation::Write(to.offset(posted)), cutter.piece_len),
                Operation::Read(from) => (Operation::Read(from.offset(posted)), cutter.piece_len),
            },
        );
        let heading = Heading { operation, fence, credits };
        let is_small =
            !matches!(operation, Operation::Read(_)) && left <= most.min(cutter.inline_len);
        let len = match &mut self.memory {
            Memory::Bytes(bytes) if is_small => {
                heading.post(batch, Inline(&bytes[posted as usize..]), true).map(|()| left)
            }
            Memory::Bytes(bytes) => {
                let Ok(mut copy) = cutter.bounce.take() else { return Ok(false) };
                let len = left.min(most).min(copy.capacity());
                copy.set_contents(&bytes[posted as usize..][..len]).expect("it has the capacity");
                heading.post(batch, copy, len == left).map(|()| len)
            }
            Memory::Buffers(cursor) if is_small && posted == 0 => {
                cutter.gathered.clear();
                cursor.rest.iter().for_each(|buffer| cutter.gathered.extend_from_slice(buffer));
                heading.post(batch, Inline(&cutter.gathered), true).map(|()| left)
            }
            Memory::Buffers(cursor) => {
                let len = cursor.cut(left.min(most), cutter.segment_count, &mut cutter.segments);
                // SAFETY: the reason at the top of this file. No two pieces overlap.
                let payload = unsafe { RawSegments::new(&cutter.segments) };
                match operation {
                    Operation::Read(from) => submit(batch, Request::read(payload, from, PIECE)),
                    _ => heading.post(batch, payload, len == left),
                }
                .map(|()| len)
            }
        }?;
        self.posted = Some(posted + len as u64);
        self.under_way += 1;
        Ok(true)
    }

    /// The oldest of its pieces has completed, and so the card has let go of it.
    pub fn piece_ended(&mut self) {
        self.under_way -= 1;
    }

    /// Its buffers, or none if the card may still be using them. Plain bytes' storage goes to
    /// `spare`, if it is small.
    pub fn finish(mut self, spare: &mut Vec<u8>) -> BufferList {
        const LARGEST_SPARE: usize = 64 << 10;
        match &mut self.memory {
            Memory::Buffers(cursor) if self.under_way == 0 => {
                let Cursor { passed, rest, .. } = mem::take(cursor);
                return if passed.is_empty() {
                    rest
                } else {
                    passed.into_iter().chain(rest).collect()
                };
            }
            Memory::Bytes(bytes) if bytes.capacity() <= LARGEST_SPARE => {
                bytes.clear();
                mem::swap(bytes, spare);
            }
            _ => {}
        }
        BufferList::new()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let (Memory::Buffers(cursor), 1..) = (&mut self.memory, self.under_way) {
            mem::forget(mem::take(cursor));
            tracing::error!("leaking the buffers of a transfer that cannot be stopped");
        }
    }
}

impl Given {
    pub fn len(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Buffers(list) => list.iter().map(|buffer| buffer.len() as u64).sum(),
        }
    }
}

impl Cursor {
    /// Moves on by up to `most` bytes in up to `count` segments, and says how far.
    fn cut(&mut self, most: usize, count: usize, segments: &mut Vec<RawSegment>) -> usize {
        segments.clear();
        let mut taken = 0;
        while taken < most && segments.len() < count {
            let Some(buffer) = self.rest.iter().next() else { break };
            let len = (buffer.data_len() - self.offset).min(most - taken);
            if len == 0 {
                self.passed.extend(self.rest.pop_front());
                self.offset = 0;
                continue;
            }
            let address = buffer.address() + self.offset as u64;
            segments.push(RawSegment { address, len: len as u32, key: buffer.local_key() });
            self.offset += len;
            taken += len;
        }
        taken
    }
}

impl Heading<'_> {
    /// A send or a write.
    fn post(
        self,
        batch: &mut SendBatch<'_, Rc>,
        payload: impl Payload,
        is_last: bool,
    ) -> Result<(), PostError> {
        if let Operation::Write(to) = self.operation {
            return submit(batch, fenced(Request::write(payload, to, PIECE), self.fence));
        }
        let header = self.credits.header_of_part(is_last);
        submit(batch, fenced(Request::send(payload, PIECE).immediate(header), self.fence))
    }
}

fn fenced<O, P>(request: Request<O, P>, fence: bool) -> Request<O, P> {
    if fence { request.fence() } else { request }
}

pub fn submit<O: op::Operation<Rc>>(
    batch: &mut SendBatch<'_, Rc>,
    request: Request<O, impl Payload>,
) -> Result<(), PostError> {
    batch.post(request).map_err(|refused| refused.error)
}

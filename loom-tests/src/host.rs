//! The application's threads.

use mthca_abi::card::wqe::WqeOpcode;
use mthca_abi::wire::header::Grh;

use crate::error::PollError;
use crate::platform::sync::Arc;
use crate::rig::segment;
use crate::ring::completion::{CompletionRing, Held, Outcome, Polled};
use crate::ring::receive::{Batch, ReceiveRing, Receiving};
use crate::ring::send::{Announcement, SendRing};
use crate::ring::shared_receive::SharedReceiveRing;
use crate::ring::wqe::Wqe;

pub struct Request {
    /// Stands for a buffer: it has one owner, and loom reports it if it is leaked.
    number: Arc<u32>,
    starts_batch: bool,
}

pub struct Poster {
    pub ring: Ring,
    pub posted: u32,
}

pub enum Ring {
    Send(SendRing<Request>),
    Receive(ReceiveRing<Request>),
    Shared(SharedReceiveRing<Request>),
}

pub struct Poller {
    pub ring: CompletionRing<Request>,
    /// Each request's number, and how it ended.
    pub ended: Vec<(u32, End)>,
    pub errors: Vec<PollError>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Done,
    /// Done, with a length that the card did not report for it.
    Garbled,
    Failed,
    Cancelled,
}

impl Held for Request {
    /// So the card may leave any of them out.
    fn is_signaled(&self) -> bool {
        false
    }

    fn starts_batch(&self) -> bool {
        self.starts_batch
    }

    fn keep_grh(&mut self, _: Grh) {}
}

impl Poster {
    /// Posts as many of `count` requests as there is room for, as one batch.
    pub fn post(&mut self, count: u32) {
        let numbers = self.posted..self.posted + count;
        self.posted += match &mut self.ring {
            Ring::Send(ring) => post_sends(ring, numbers),
            Ring::Receive(ring) => post_receives(ring, numbers),
            Ring::Shared(ring) => post_receives(ring, numbers),
        };
    }
}

fn post_sends(ring: &mut SendRing<Request>, numbers: impl Iterator<Item = u32>) -> u32 {
    let mut written = Vec::new();
    for number in numbers {
        let Some(vacancy) = ring.vacancy() else { break };
        let starts_batch = written.is_empty();
        let announcement = Announcement { opcode: WqeOpcode::Send, fence: false, starts_batch };
        written.push(vacancy.write(announcement, |wqe| {
            wqe.push(0u64);
            wqe.push(segment(number));
            Request { number: Arc::new(number), starts_batch }
        }));
    }
    if let Some(&first) = written.first() {
        ring.ring(first, written.len() as u8);
    }
    written.len() as u32
}

fn post_receives(ring: &mut impl Receiving<Request>, numbers: impl Iterator<Item = u32>) -> u32 {
    let build = |number: u32, wqe: &mut Wqe<'_>| {
        wqe.push(segment(number));
        Request { number: Arc::new(number), starts_batch: true }
    };
    let numbers: Vec<u32> = numbers.collect();
    // One receive has a path of its own.
    if let [number] = numbers[..] {
        return ring.post(false, number, build).is_ok().into();
    }
    let mut batch = ring.batch();
    let count = numbers.iter().map_while(|&number| batch.write(false, number, build).ok()).count();
    batch.publish();
    count as u32
}

impl Poller {
    pub fn poll(&mut self) {
        let result = self.ring.poll(|polled| polled);
        self.note(result);
    }

    /// Returns whether there was anything to note.
    pub fn note(&mut self, result: Result<Option<Polled<Request>>, PollError>) -> bool {
        match result {
            Ok(None) => return false,
            Ok(Some(Polled { held, outcome, .. })) => {
                let end = match outcome {
                    Outcome::Received(arrival) if arrival.len != *held.number + 1 => End::Garbled,
                    Outcome::Sent | Outcome::Received(_) => End::Done,
                    Outcome::Failed(..) => End::Failed,
                    Outcome::Cancelled => End::Cancelled,
                };
                self.ended.push((*held.number, end));
            }
            Err(error) => self.errors.push(error),
        }
        true
    }

    /// The requests from 0 on have ended once each, in order and in these ways.
    pub fn assert_ended(&self, ends: &[End]) {
        assert_eq!(self.ended, (0..).zip(ends.iter().copied()).collect::<Vec<_>>());
        assert_eq!(self.errors, []);
    }

    /// The numbers of the requests that have ended, in whatever way.
    pub fn numbers(&self) -> Vec<u32> {
        self.ended.iter().map(|&(number, _)| number).collect()
    }
}

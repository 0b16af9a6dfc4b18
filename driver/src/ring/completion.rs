//! The completion queue of a mem-free card: matches each CQE to the request that it ends.

use std::collections::VecDeque;

use mthca_abi::card::cq::{Cqe, Syndrome};
use zerocopy::transmute;

use super::alerts::{Alert, Alerts};
use super::inbox::{Inbox, Lease, Note, Queue, QueueId, Queues};
use super::owned::OwnedRing;
use crate::error::PollError;
use crate::platform::Record;
use crate::platform::sync::Arc;

pub struct CompletionRing<T> {
    entries: OwnedRing,
    record: Record,
    alerts: Arc<Alerts>,
    queues: Queues<T>,
    inbox: Arc<Inbox<T>>,
    retiring: VecDeque<Retiring>,
}

/// What a slot keeps for a request.
pub trait Held {
    /// Whether the card will write a CQE for it if it succeeds.
    fn is_signaled(&self) -> bool;
}

/// A request that has ended.
pub struct Polled<T> {
    pub held: T,
    pub qp: u32,
    pub outcome: Outcome,
}

pub enum Outcome {
    Sent,
    Received(Cqe),
    Failed(Syndrome),
    Cancelled,
}

/// A destroyed queue that still holds requests.
struct Retiring {
    id: QueueId,
    /// All its CQEs come before this consumer index.
    until: u32,
    _lease: Lease,
}

impl<T: Held> CompletionRing<T> {
    pub fn new(entries: OwnedRing, record: Record, inbox: Arc<Inbox<T>>) -> Self {
        let alerts = Arc::clone(&inbox.alerts);
        Self { entries, record, alerts, queues: Queues::new(), inbox, retiring: VecDeque::new() }
    }

    /// The free-running consumer index.
    pub fn position(&self) -> u32 {
        self.entries.position()
    }

    /// Ends at most one request, and has `finish` make the caller's value of it.
    #[inline(always)]
    pub fn poll<R>(&mut self, finish: impl Fn(Polled<T>) -> R) -> Result<Option<R>, PollError> {
        if !self.alerts.any() {
            let Some(entry) = self.entries.peek() else { return Ok(None) };
            if let Some(polled) = self.consume(transmute!(entry)) {
                return Ok(Some(finish(polled)));
            }
        }
        Ok(self.poll_with_care()?.map(finish))
    }

    /// `None`, with nothing changed, if the entry matches no request that we know of.
    #[inline(always)]
    fn consume(&mut self, cqe: Cqe) -> Option<Polled<T>> {
        let (qp, is_send) = (cqe.qp.value(), cqe.is_send());
        let queue = self.queues.get(QueueId::new(qp, is_send))?;
        let distance = queue.slots.distance_to(index_of(queue, &cqe))?;
        if distance > 0 {
            // Unsignalled sends have no entries of their own. This one stays for its own request.
            let held = queue.slots.pop_if(|held| !held.is_signaled())?;
            return Some(Polled { held, qp, outcome: Outcome::Sent });
        }
        // The card must see the entry freed before the slot is, or the next request posted there
        // could overrun this queue.
        let held = queue.slots.pop_if(|_| {
            self.record.publish(self.entries.release());
            true
        })?;
        let outcome = match (cqe.failed(), is_send) {
            (true, _) => Outcome::Failed(cqe.error().syndrome),
            (false, true) => Outcome::Sent,
            (false, false) => Outcome::Received(cqe),
        };
        Some(Polled { held, qp, outcome })
    }

    #[cold]
    #[inline(never)]
    fn poll_with_care(&mut self) -> Result<Option<Polled<T>>, PollError> {
        // Read before the ring is, so that what the card wrote before it stopped is not missed.
        let stopped =
            [Alert::CutOff, Alert::Failed, Alert::Overrun].map(|a| self.alerts.is_raised(a));
        // Read before the inbox is, so that the note about the entry's queue is not missed.
        let entry = self.entries.peek();
        self.read_notes();
        if let Some(cancelled) = self.cancel_retired() {
            return Ok(Some(cancelled));
        }
        if let Some(entry) = entry {
            let cqe: Cqe = transmute!(entry);
            return self.consume(cqe).map(Some).ok_or_else(|| {
                self.record.publish(self.entries.release());
                PollError::UnknownRequest { qp: cqe.qp.value(), wqe: cqe.wqe.get() }
            });
        }
        match stopped {
            [true, _, _] => {
                self.queues.iter_mut().find_map(cancel).map(Some).ok_or(PollError::DeviceFailed)
            }
            [_, true, _] => Err(PollError::DeviceFailed),
            [_, _, true] => Err(PollError::Overrun),
            _ => Ok(None),
        }
    }

    fn read_notes(&mut self) {
        let notes = self.inbox.take();
        if notes.is_empty() {
            return;
        }
        let until = self.entries.position().wrapping_add(self.entries.pending());
        for note in notes {
            match note {
                Note::Attach(queue) => self.queues.insert(queue),
                Note::Retire(id, None) => self.queues.remove(id),
                Note::Retire(id, Some(_lease)) => {
                    self.retiring.push_back(Retiring { id, until, _lease });
                    self.alerts.raise(Alert::Retiring);
                }
            }
        }
    }

    /// Hands back one request of a destroyed queue whose CQEs have all been delivered.
    fn cancel_retired(&mut self) -> Option<Polled<T>> {
        while let Some(&Retiring { id, until, .. }) = self.retiring.front() {
            if self.entries.position().wrapping_sub(until).cast_signed() < 0 {
                return None;
            }
            if let Some(cancelled) = self.queues.get(id).and_then(cancel) {
                return Some(cancelled);
            }
            self.queues.remove(id);
            self.retiring.pop_front();
        }
        self.alerts.lower(Alert::Retiring);
        None
    }
}

fn cancel<T>(queue: &mut Queue<T>) -> Option<Polled<T>> {
    Some(Polled { held: queue.slots.pop()?, qp: queue.id.qp(), outcome: Outcome::Cancelled })
}

/// The slot that a CQE names, which may be out of range.
#[inline(always)]
fn index_of<T>(queue: &Queue<T>, cqe: &Cqe) -> u32 {
    let index = cqe.wqe.get().wrapping_sub(queue.base).cast_signed() >> queue.log_stride;
    // MT25204 firmware 1.0.800 and MT25208 5.1.400 can put a failed receive's last slot just
    // below the ring.
    if index == -1 && cqe.failed() && !cqe.is_send() {
        return queue.slots.last_index();
    }
    index.cast_unsigned()
}

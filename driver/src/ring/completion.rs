//! The completion queue: matches each CQE to the request that it ends.

use std::collections::VecDeque;

use mthca_abi::card::cq::{Cqe, Syndrome};
use mthca_abi::wire::header::Grh;
use zerocopy::transmute;

use super::alerts::{Alert, Alerts};
use super::cqes::{Arrival, Cqes, OldestCqe, Subject};
use super::inbox::{Inbox, Lease, Note, Queue, QueueId, Queues, Requests};
use super::owned::OwnedRing;
use super::slots::Consumer;
use super::wqe::Annex;
use crate::error::PollError;
use crate::platform::sync::Arc;

pub struct CompletionRing<T> {
    cqes: Cqes,
    alerts: Arc<Alerts>,
    queues: Queues<T>,
    inbox: Arc<Inbox<T>>,
    retiring: VecDeque<Retiring>,
    chain: Option<Chain>,
    /// The slow path's result. Returning it would force the fast path's through memory too.
    found: Option<Polled<T>>,
}

/// What a slot keeps for a request.
pub trait Held {
    /// Whether the card will write a CQE for it if it succeeds.
    fn is_signaled(&self) -> bool;
    /// Whether Tavor needed a doorbell's credit to start it, as it does for every receive.
    fn starts_batch(&self) -> bool;
    /// Takes the GRH that its datagram came with.
    fn keep_grh(&mut self, grh: Grh);
}

/// A request that has ended.
pub struct Polled<T> {
    pub held: T,
    pub qp: u32,
    pub outcome: Outcome,
}

pub enum Outcome {
    Sent,
    Received(Arrival),
    /// With the LID and the queue pair of a connected send queue's peer.
    Failed(Syndrome, Option<(u16, u32)>),
    Cancelled,
}

/// A destroyed queue that still holds requests.
struct Retiring {
    id: QueueId,
    /// All its CQEs come before this consumer index.
    until: u32,
    _lease: Lease,
}

/// Tavor writes one CQE for a failed request and for the flushed ones behind it.
struct Chain {
    id: QueueId,
    /// How many more batches it runs into.
    doorbells: u16,
}

impl<T: Held> CompletionRing<T> {
    pub fn new(cqes: Cqes, inbox: Arc<Inbox<T>>) -> Self {
        let (alerts, queues) = (Arc::clone(&inbox.alerts), Queues::new());
        Self { cqes, alerts, queues, inbox, retiring: VecDeque::new(), chain: None, found: None }
    }

    /// Makes sure that the card knows the consumer index, and returns it.
    pub fn synchronize(&mut self) -> u32 {
        self.cqes.catch_up();
        self.cqes.ring().position()
    }

    /// Follows the card to a new ring, after [`synchronize`](Self::synchronize) and RESIZE_CQ.
    pub fn move_to(&mut self, ring: OwnedRing, lag: u32) {
        let moved = self.cqes.move_to(ring, lag);
        self.retiring.iter_mut().for_each(|queue| queue.until = queue.until.wrapping_add(moved));
    }

    /// Ends at most one request, and has `finish` make the caller's value of it.
    #[inline(always)]
    pub fn poll<R>(
        &mut self,
        mut finish: impl FnMut(Polled<T>) -> R,
    ) -> Result<Option<R>, PollError> {
        if !self.alerts.any() {
            let Some(mut cqe) = self.cqes.oldest() else { return Ok(None) };
            // The common cases, each with its own copy of the code, which knows the outcome.
            match cqe.entry().success() {
                Some(true) => {
                    if let Some((slots, index, qp)) = own_queue(&mut self.queues, &cqe, true)
                        && let Some(held) = end_send(slots, index, &mut cqe)
                    {
                        return Ok(Some(finish(Polled { held, qp, outcome: Outcome::Sent })));
                    }
                }
                Some(false) => {
                    if let Some((slots, index, qp)) = own_queue(&mut self.queues, &cqe, false)
                        && let arrival = cqe.entry().arrival()
                        && !arrival.has_grh()
                        && let Some(held) = end_named(slots, index, None, &mut cqe)
                    {
                        let outcome = Outcome::Received(arrival);
                        return Ok(Some(finish(Polled { held, qp, outcome })));
                    }
                }
                None => {}
            }
        }
        std::hint::cold_path();
        self.poll_the_rest()?;
        let Some(polled) = self.found.take() else { return Ok(None) };
        Ok(Some(finish(polled)))
    }

    /// Takes no lock for a shared queue's receive, or one with a GRH. It leaves what it finds in
    /// `self.found`.
    #[inline(never)]
    fn poll_the_rest(&mut self) -> Result<(), PollError> {
        if !self.alerts.any()
            && let Some(entry) = self.cqes.ring().peek()
            && entry.success() == Some(false)
        {
            self.found = self.end(entry.about(false, false), Outcome::Received(entry.arrival()));
        }
        if self.found.is_none() { self.poll_with_care() } else { Ok(()) }
    }

    /// `None`, with nothing changed, if no request of ours matches.
    #[inline(always)]
    fn end(&mut self, subject: Subject, mut outcome: Outcome) -> Option<Polled<T>> {
        let (queue, qp) = (self.queues.get(subject.queue)?, subject.queue.qp());
        let named = queue.index_of(subject.wqe);
        let grh_in = match outcome {
            Outcome::Received(arrival) if arrival.has_grh() => {
                queue.annex.as_ref().map(|annex| (annex, named))
            }
            _ => None,
        };
        let cqe = &mut self.cqes.oldest()?;
        let slots = match &mut queue.requests {
            Requests::Own(slots) => slots,
            Requests::Shared(slots) => {
                let held = slots.take(
                    named,
                    #[inline(always)]
                    |held| before_freeing(held, grh_in, cqe),
                )?;
                return Some(Polled { held, qp, outcome });
            }
        };
        // MT25204 firmware 1.0.800 and MT25208 5.1.400 can put a failed receive's last slot just
        // below the ring.
        let is_send = subject.queue.is_send();
        let index =
            if subject.failed && !is_send && named == !0 { slots.last_index() } else { named };
        let held = if is_send && !slots.is_oldest(index) {
            outcome = Outcome::Sent;
            end_unsignaled(slots, index)
        } else {
            end_named(slots, index, grh_in, cqe)
        }?;
        Some(Polled { held, qp, outcome })
    }

    #[cold]
    #[inline(never)]
    fn poll_with_care(&mut self) -> Result<(), PollError> {
        // Read before the ring is, so that what the card wrote before it stopped is not missed.
        let stopped = [Alert::CutOff, Alert::Failed, Alert::Overrun];
        let [cut_off, failed, overrun] = stopped.map(|alert| self.alerts.is_raised(alert));
        // Read before the inbox is, so that the note about the entry's queue is not missed.
        let entry =
            self.cqes.ring().peek().map(|entry| (entry.subject(), entry.arrival(), entry.dwords()));
        self.read_notes();
        self.found = self.flush_chain().or_else(|| self.cancel_retired());
        if self.found.is_some() {
            return Ok(());
        }
        if let Some((subject, arrival, dwords)) = entry {
            self.found = self.end_any(subject, arrival, transmute!(dwords));
            if self.found.is_none() {
                self.cqes.oldest().iter_mut().for_each(OldestCqe::release);
                return Err(PollError::UnknownRequest {
                    queue_pair: subject.queue.qp(),
                    address: subject.wqe,
                });
            }
        } else if cut_off || failed {
            let left = self.queues.iter_mut().filter(|_| cut_off).find_map(cancel);
            self.found = Some(left.ok_or(PollError::DeviceFailed)?);
        } else if overrun {
            return Err(PollError::Overrun);
        }
        Ok(())
    }

    fn end_any(&mut self, subject: Subject, arrival: Arrival, cqe: Cqe) -> Option<Polled<T>> {
        let queue = self.queues.get(subject.queue)?;
        let outcome = match (subject.failed, subject.queue.is_send()) {
            (true, _) => Outcome::Failed(cqe.error().syndrome, queue.peer.get()),
            (false, true) => Outcome::Sent,
            (false, false) => Outcome::Received(arrival),
        };
        let has_successor = queue.holds_several();
        let polled = self.end(subject, outcome)?;
        if self.cqes.is_tavor() && has_successor && matches!(polled.outcome, Outcome::Failed(..)) {
            self.chain =
                Some(Chain { id: subject.queue, doorbells: cqe.error().doorbell_count.get() });
            self.alerts.raise(Alert::Chain);
        }
        Some(polled)
    }

    /// Ends the next request of a failed chain. The slots say what the links do, so the poller
    /// never reads the poster's WQEs. Each receive of a shared queue has a CQE of its own.
    ///
    /// A chain ends with the last request that is posted, whatever the card counted, or it would
    /// take in those of a queue that has since been resumed.
    fn flush_chain(&mut self) -> Option<Polled<T>> {
        let Chain { id, doorbells } = self.chain.as_mut()?;
        let (qp, mut queue) = (id.qp(), self.queues.get(*id));
        let has_successor = queue.as_deref_mut().is_some_and(Queue::holds_several);
        let peer = queue.as_ref().and_then(|queue| queue.peer.get());
        let reached = |held: &mut T| {
            let left = doorbells.checked_sub(held.starts_batch().into());
            left.inspect(|&left| *doorbells = left).is_some()
        };
        let held = match queue {
            Some(Queue { requests: Requests::Own(slots), .. }) => slots.pop_if(reached),
            _ => None,
        };
        if held.is_none() || !has_successor {
            self.end_chain();
        }
        Some(Polled { held: held?, qp, outcome: Outcome::Failed(Syndrome::Flushed, peer) })
    }

    fn end_chain(&mut self) {
        self.chain = None;
        self.alerts.lower(Alert::Chain);
    }

    fn read_notes(&mut self) {
        let notes = self.inbox.take();
        if notes.len() == 0 {
            return;
        }
        let until = self.cqes.ring().position().wrapping_add(self.cqes.ring().pending());
        for note in notes {
            match note {
                Note::Attach(queue) => self.queues.insert(queue),
                Note::Retire(id, None) => {
                    self.queues.remove(id);
                    // Or it would run on into a new queue of that name.
                    if self.chain.as_ref().is_some_and(|chain| chain.id == id) {
                        self.end_chain();
                    }
                }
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
            if self.cqes.ring().position().wrapping_sub(until).cast_signed() < 0 {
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

/// Its queue pairs keep the inbox alive.
impl<T> Drop for CompletionRing<T> {
    fn drop(&mut self) {
        self.inbox.close();
    }
}

/// The slots that `cqe` is about, unless they are shared, with the index and the queue pair that it
/// names.
#[inline(always)]
fn own_queue<'a, T>(
    queues: &'a mut Queues<T>,
    cqe: &OldestCqe<'_>,
    is_send: bool,
) -> Option<(&'a mut Consumer<T>, u32, u32)> {
    let Subject { queue: id, wqe, .. } = cqe.entry().about(is_send, false);
    let queue = queues.get(id)?;
    match (queue.index_of(wqe), &mut queue.requests) {
        (index, Requests::Own(slots)) => Some((slots, index, id.qp())),
        _ => None,
    }
}

#[inline(always)]
fn end_send<T: Held>(slots: &mut Consumer<T>, index: u32, cqe: &mut OldestCqe<'_>) -> Option<T> {
    if slots.is_oldest(index) {
        end_named(slots, index, None, cqe)
    } else {
        end_unsignaled(slots, index)
    }
}

/// Ends the oldest request if it is the one at `index`, and with it the entry.
#[inline(always)]
fn end_named<T: Held>(
    slots: &mut Consumer<T>,
    index: u32,
    grh_in: Option<(&Annex, u32)>,
    cqe: &mut OldestCqe<'_>,
) -> Option<T> {
    slots.is_oldest(index).then_some(())?;
    slots.pop_if(
        #[inline(always)]
        |held| {
            before_freeing(held, grh_in, cqe);
            true
        },
    )
}

/// Unsignalled sends have no entries of their own. The one for `index` stays for its own request.
#[inline(always)]
fn end_unsignaled<T: Held>(slots: &mut Consumer<T>, index: u32) -> Option<T> {
    slots.holds(index).then_some(())?;
    slots.pop_if(
        #[inline(always)]
        |held| !held.is_signaled(),
    )
}

/// The card must see an entry freed before its slot is, or the next request posted there could
/// overrun the completion queue.
#[inline(always)]
fn before_freeing<T: Held>(held: &mut T, grh_in: Option<(&Annex, u32)>, cqe: &mut OldestCqe<'_>) {
    if let Some((annex, position)) = grh_in {
        keep_grh(held, annex, position);
    }
    cqe.release();
}

#[inline(never)]
fn keep_grh<T: Held>(held: &mut T, annex: &Annex, position: u32) {
    held.keep_grh(annex.grh(position));
}

/// A shared queue's requests are left alone: another poller may yet have completions for them.
fn cancel<T>(queue: &mut Queue<T>) -> Option<Polled<T>> {
    let Requests::Own(slots) = &mut queue.requests else { return None };
    Some(Polled { held: slots.pop()?, qp: queue.id.qp(), outcome: Outcome::Cancelled })
}

//! A completion queue that reports only what libibverbs would.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::task::Waker;

use mthca_abi::card::cq::Syndrome;

use crate::error::{Error, PollError, Result};
use crate::ring::completion::{PolledRequest, RequestOutcome};
use crate::ring::cqes::ReceiveCqe;
use crate::verbs::posted::Posted;
use crate::verbs::{self, CompletionKind, Wake};

/// A completion queue. Its queue pairs reserve nothing in it, so it can overrun.
pub struct CompletionQueue {
    pub(super) cq: verbs::CompletionQueue,
    /// What has been taken from the ring and not yet given to the application, oldest first.
    backlog: VecDeque<Result<Completion, PollError>>,
}

/// A request that has ended.
pub struct Completion {
    /// The request's `wr_id`.
    pub id: u64,
    /// The number of the local queue pair.
    pub qpn: u32,
    /// The request's operation.
    pub kind: CompletionKind,
    /// How the request has ended.
    pub outcome: Outcome,
}

/// How a request has ended.
pub enum Outcome {
    /// A request on the send queue has moved this many bytes.
    Sent(u32),
    /// A message has arrived.
    Received(ReceiveCqe),
    /// The request has failed or was flushed.
    Failed(Syndrome),
}

impl Completion {
    /// Returns `None` for a request that was cancelled, as libibverbs never reports those.
    #[inline(always)]
    fn new(PolledRequest { request, qpn, outcome }: PolledRequest<Posted>) -> Option<Self> {
        // The requests of this layer own no memory, so there is nothing to drop.
        let summary = *ManuallyDrop::new(request).summary();
        let outcome = match outcome {
            RequestOutcome::Sent => Outcome::Sent(summary.len),
            RequestOutcome::Received(cqe) => Outcome::Received(cqe),
            RequestOutcome::Failed(syndrome, _) => Outcome::Failed(syndrome),
            RequestOutcome::Cancelled => return None,
        };
        Some(Self { id: summary.tag, qpn, kind: summary.kind, outcome })
    }
}

impl CompletionQueue {
    /// Takes over a queue that no queue pair uses yet.
    pub fn new(cq: verbs::CompletionQueue) -> Self {
        Self { cq, backlog: VecDeque::new() }
    }

    /// The CQN, by which events name the queue.
    pub fn number(&self) -> u32 {
        self.cq.number()
    }

    /// How many completions the queue holds.
    pub fn capacity(&self) -> u32 {
        self.cq.capacity()
    }

    /// Fills `results` from the start with what `convert` makes of the waiting completions, and
    /// returns how many there were. An error that comes after a completion is kept for the next call.
    #[inline(always)]
    pub fn poll<R>(
        &mut self,
        results: &mut [R],
        convert: impl Fn(Completion) -> R,
    ) -> Result<usize, PollError> {
        if !self.backlog.is_empty() {
            return self.poll_backlog(results, convert);
        }
        let mut count = 0;
        while let Some(result) = results.get_mut(count) {
            let polled = self.cq.ring.poll(
                #[inline(always)]
                |polled| {
                    let Some(done) = Completion::new(polled) else { return false };
                    *result = convert(done);
                    true
                },
            );
            match polled {
                Ok(Some(is_reported)) => count += usize::from(is_reported),
                Ok(None) => break,
                Err(error) if count == 0 => return Err(error),
                Err(error) => {
                    self.backlog.push_back(Err(error));
                    break;
                }
            }
        }
        Ok(count)
    }

    /// A caller may take a short result to mean that the queue is empty, so this goes on to the ring.
    #[cold]
    #[inline(never)]
    fn poll_backlog<R>(
        &mut self,
        results: &mut [R],
        convert: impl Fn(Completion) -> R,
    ) -> Result<usize, PollError> {
        while self.backlog.len() < results.len() && self.take_from_ring() {}
        for (count, result) in results.iter_mut().enumerate() {
            match self.backlog.pop_front_if(|next| next.is_ok() || count == 0) {
                Some(next) => *result = convert(next?),
                None => return Ok(count),
            }
        }
        Ok(results.len())
    }

    /// Moves one request from the ring to the backlog. Returns whether the ring may have more.
    fn take_from_ring(&mut self) -> bool {
        match self.cq.ring.poll(Completion::new) {
            Ok(Some(completion)) => self.backlog.extend(completion.map(Ok)),
            Err(error @ PollError::UnknownRequest { .. }) => self.backlog.push_back(Err(error)),
            // The ring repeats any other error at every poll.
            Ok(None) | Err(_) => return false,
        }
        true
    }

    /// Removes the completions of a queue pair that has been reset, and keeps the others in order.
    /// This does the job of Linux's `mthca_cq_clean`, and like that it looks at every completion.
    pub fn discard(&mut self, qpn: u32) {
        while self.cq.ring.has_alerts() && self.take_from_ring() {}
        self.backlog.retain(|next| !matches!(next, Ok(completion) if completion.qpn == qpn));
    }

    /// Asks for `waker` to be woken once, on the service thread, at the next completion that `wake`
    /// selects.
    pub fn arm(&mut self, wake: Wake, waker: &Waker) {
        // The card raises its event at once for a CQE that is still unread. It knows nothing of the
        // backlog, so that is done here.
        if wake == Wake::Any && !self.backlog.is_empty() {
            return waker.wake_by_ref();
        }
        self.cq.register(waker);
        self.cq.arm(wake);
    }

    /// Makes the queue hold at least `capacity` completions. The ring must hold no more than that
    /// now. The backlog does not count: it takes no room there, and its requests have left their
    /// queues, so it can hold more than the program would ever have outstanding under libmthca.
    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        if self.cq.waiting() > capacity {
            return Err(Error::Invalid("a size below the completions that have not been polled"));
        }
        self.cq.resize_or_overcommit(capacity, true)
    }
}

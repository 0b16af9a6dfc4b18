//! The queue of transfers: posted in order as there is room, and ended in order.

use std::collections::VecDeque;

use super::credits::Credits;
use super::job::{Cutter, Job, Operation, PIECE, submit};
use super::waits::{Done, Failure};
use crate::error::{PostError, TransferError, WorkError};
use crate::verbs::{Completion, CompletionKind, Inline, Rc, Request, SendBatch};

/// The tag of a send that only returns credits.
const GRANT: u64 = 0;

pub type Outcome = Result<Done, Failure>;

/// Who wants a transfer's outcome.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    /// The future that started it. That borrows the channel, so there is at most one: the newest.
    Awaited,
    Detached,
    Abandoned,
}

struct Entry {
    job: Job,
    claim: Claim,
    /// Of the first piece that failed.
    error: Option<WorkError>,
}

pub struct Outgoing {
    entries: VecDeque<Entry>,
    /// The first entry that is not wholly posted.
    next: usize,
    /// Free places in the send queue.
    room: u32,
    reads_under_way: u32,
    /// Whether one of those was posted after the last fence.
    needs_fence: bool,
    cutter: Cutter,
    /// Storage for the next copy of borrowed bytes.
    pub spare: Vec<u8>,

    awaited: Option<Outcome>,
    ended: VecDeque<Outcome>,
    /// Detached transfers that have not been collected, whether or not they have ended.
    detached: usize,
    /// That of the first transfer to fail.
    pub first_error: Option<TransferError>,
}

impl Outgoing {
    pub fn new(depth: u32, cutter: Cutter) -> Self {
        Self {
            entries: VecDeque::new(),
            next: 0,
            room: depth,
            reads_under_way: 0,
            needs_fence: false,
            cutter,
            spare: Vec::new(),
            awaited: None,
            ended: VecDeque::new(),
            detached: 0,
            first_error: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn push(&mut self, job: Job) {
        // The last one's future may have been forgotten.
        self.abandon();
        self.entries.push_back(Entry { job, claim: Claim::Awaited, error: None });
    }

    /// Posts all that there is room and credit for.
    pub fn post(
        &mut self,
        batch: &mut SendBatch<'_, Rc>,
        credits: &mut Credits,
    ) -> Result<(), PostError> {
        // First, as the transfers may themselves be waiting for the peer.
        if self.room > 0 && credits.are_due() {
            submit(batch, Request::send(Inline(&[]), GRANT).immediate(credits.grant()))?;
            self.room -= 1;
        }
        while self.room > 0
            && let Some(Entry { job, .. }) = self.entries.get_mut(self.next)
            && (credits.can_send() || !matches!(job.operation, Operation::Send))
            && job.post_piece(batch, &mut self.cutter, credits, self.needs_fence)?
        {
            self.room -= 1;
            self.needs_fence = matches!(job.operation, Operation::Read(_));
            self.reads_under_way += u32::from(self.needs_fence);
            self.next += usize::from(job.is_posted());
        }
        Ok(())
    }

    /// Takes a completion of the send queue.
    pub fn complete(&mut self, done: &Completion) {
        self.room += 1;
        self.reads_under_way -= u32::from(done.kind == CompletionKind::Read);
        self.needs_fence &= self.reads_under_way > 0;
        if done.tag != PIECE {
            return;
        }
        // Only a failed transfer stays in the queue without a piece under way.
        let mut entries = self.entries.iter_mut();
        let Some(entry) = entries.find(|entry| entry.job.is_under_way()) else { return };
        entry.job.piece_ended();
        entry.error = entry.error.or(done.result.err());
        let has_succeeded = |entry: &mut Entry| {
            entry.job.is_posted() && !entry.job.is_under_way() && entry.error.is_none()
        };
        if let Some(entry) = self.entries.pop_front_if(has_succeeded) {
            self.next -= 1;
            self.end(entry, None);
        }
    }

    /// Ends every transfer. Those that did not fail by themselves report `cause`.
    pub fn fail_all(&mut self, cause: TransferError) {
        self.next = 0;
        while let Some(entry) = self.entries.pop_front() {
            let error = match entry.error {
                None | Some(WorkError::Flushed | WorkError::Cancelled) => cause,
                // The bounds and the access have been checked, which leaves the key.
                Some(WorkError::RemoteAccess) => TransferError::Revoked,
                Some(error) => TransferError::Failed(error),
            };
            self.first_error.get_or_insert(error);
            self.end(entry, Some(error));
        }
    }

    fn end(&mut self, Entry { job, claim, .. }: Entry, error: Option<TransferError>) {
        let (len, buffers) = (job.len(), job.finish(&mut self.spare));
        let outcome = match error {
            None => Ok(Done { len, buffers }),
            Some(error) => Err(Failure::new(error, buffers)),
        };
        match claim {
            Claim::Awaited => self.awaited = Some(outcome),
            Claim::Detached => self.ended.push_back(outcome),
            Claim::Abandoned => {}
        }
    }

    pub fn detached(&self) -> usize {
        self.detached
    }

    pub fn oldest_has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    /// The outcome of the awaited transfer, or of the oldest detached one, if it has ended.
    pub fn collect(&mut self, claim: Claim) -> Option<Outcome> {
        match claim {
            Claim::Detached => self.ended.pop_front().inspect(|_| self.detached -= 1),
            _ => self.awaited.take(),
        }
    }

    /// Detaches the awaited transfer.
    pub fn detach(&mut self) {
        self.detached += 1;
        self.ended.extend(self.awaited.take());
        self.reclaim(Claim::Detached);
    }

    /// Withdraws the awaited transfer if it has not begun, and else lets it run on unclaimed.
    pub fn abandon(&mut self) {
        self.withdraw(Claim::Awaited);
        self.awaited = None;
        self.reclaim(Claim::Abandoned);
    }

    /// Takes out the awaited transfer, or the oldest detached one, unless it has begun.
    pub fn withdraw(&mut self, claim: Claim) -> Option<Job> {
        let index = match claim {
            Claim::Detached if self.oldest_has_ended() => return None,
            Claim::Detached => self.entries.iter().position(|entry| entry.claim == claim)?,
            _ => self.entries.len().checked_sub(1)?,
        };
        let entry = &self.entries[index];
        if entry.claim != claim || entry.job.has_begun() {
            return None;
        }
        self.detached -= usize::from(claim == Claim::Detached);
        self.entries.remove(index).map(|entry| entry.job)
    }

    fn reclaim(&mut self, claim: Claim) {
        if let Some(newest) = self.entries.back_mut().filter(|e| e.claim == Claim::Awaited) {
            newest.claim = claim;
        }
    }
}

//! Completion queues.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::Duration;

use mthca_abi::card::doorbell::ArmCommand;

use super::completion::Posted;
use super::{Completion, Context};
use crate::error::{Error, PollError, Result, within};
use crate::hca::HardwareCq;
use crate::platform::Deadline;
use crate::ring::completion::CompletionRing;
use crate::ring::inbox::Inbox;

/// Where requests end. Any number of queue pairs can share one, and the thread that polls it need
/// not be one that posts.
pub struct CompletionQueue {
    ring: CompletionRing<Posted>,
    pub(super) shared: Arc<SharedCq>,
}

/// The part that its queue pairs keep alive.
pub(super) struct SharedCq {
    pub inbox: Arc<Inbox<Posted>>,
    pub hardware: HardwareCq,
    capacity: u32,
    reserved: Arc<AtomicU64>,
    pub context: Arc<Context>,
}

/// Room that is promised to one work queue.
pub(super) struct Reservation {
    entries: u32,
    reserved: Arc<AtomicU64>,
}

impl CompletionQueue {
    pub(crate) fn new(context: &Arc<Context>, capacity: u32) -> Result<Self> {
        let hca = &context.hca;
        within("a completion queue size", capacity, hca.limits.completion_depth)?;
        let entries = (capacity.max(1) + 1).next_power_of_two();
        let (hardware, ring) = HardwareCq::create(hca, entries)?;
        let inbox = Arc::new(Inbox::new(Arc::clone(&hardware.watch.alerts)));
        let ring = CompletionRing::new(ring, hardware.consumer_record(), Arc::clone(&inbox));
        let (reserved, context) = (Arc::default(), Arc::clone(context));
        let shared = SharedCq { inbox, hardware, capacity: entries - 1, reserved, context };
        Ok(Self { ring, shared: Arc::new(shared) })
    }

    /// The completions that it holds, which may be more than was asked for.
    pub fn capacity(&self) -> u32 {
        self.shared.capacity
    }

    /// The card's number for it.
    pub fn number(&self) -> u32 {
        self.shared.hardware.number()
    }

    /// The next completion, if there is one.
    ///
    /// It makes no system call and takes no lock, except just after one of its queue pairs was
    /// created or dropped.
    ///
    /// # Errors
    /// Only if the queue or the card is at fault. A request's own failure is in its completion.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>, PollError> {
        self.ring.poll(Completion::new)
    }

    /// Passes up to `max` waiting completions to `handle`, and says how many there were.
    ///
    /// # Errors
    /// As for [`poll`](Self::poll).
    #[inline]
    pub fn poll_each(
        &mut self,
        max: usize,
        mut handle: impl FnMut(Completion),
    ) -> Result<usize, PollError> {
        for count in 0..max {
            match self.poll()? {
                Some(completion) => handle(completion),
                None => return Ok(count),
            }
        }
        Ok(max)
    }

    /// Sleeps until there is a completion and returns it, or returns `None` after `timeout`.
    ///
    /// # Errors
    /// As for [`poll`](Self::poll), or [`Error::System`] if there is no descriptor to sleep on.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        self.sleep(ArmCommand::Any, timeout)
    }

    /// Like [`wait`](Self::wait), but once asleep only a failure or the receive of a
    /// [solicited](crate::Request::solicited) message ends the sleep early.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait).
    pub fn wait_solicited(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        self.sleep(ArmCommand::Solicited, timeout)
    }

    fn sleep(&mut self, until: ArmCommand, timeout: Duration) -> Result<Option<Completion>> {
        if let Some(completion) = self.poll()? {
            return Ok(Some(completion));
        }
        let shared = Arc::clone(&self.shared);
        let platform = shared.context.hca.platform();
        let deadline = Deadline::after(platform, timeout);
        let signal = shared.hardware.watch.signal()?;
        loop {
            // Whatever comes after the clearing is either found by the poll or raises the signal.
            signal.clear();
            self.arm(until);
            match (self.poll()?, deadline.remaining()) {
                (None, Some(left)) => platform.wait(&[&signal], left),
                (completion, _) => return Ok(completion),
            }
        }
    }

    /// Asks for an interrupt at the next completion.
    pub(crate) fn arm(&self, until: ArmCommand) {
        self.shared.hardware.arm(self.ring.position(), until);
    }
}

impl SharedCq {
    pub fn reserve(&self, entries: u32, overcommit: bool) -> Result<Reservation> {
        let free = |reserved: u64| u64::from(self.capacity).saturating_sub(reserved) as u32;
        let grant = |reserved: u64| {
            (overcommit || entries <= free(reserved)).then_some(reserved + u64::from(entries))
        };
        match self.reserved.fetch_update(AcqRel, Acquire, grant) {
            Ok(_) => Ok(Reservation { entries, reserved: Arc::clone(&self.reserved) }),
            Err(reserved) => Err(Error::CompletionQueueFull {
                needed: entries,
                free: free(reserved),
                capacity: self.capacity,
            }),
        }
    }
}

impl Reservation {
    /// Moves the room to a new reservation.
    pub fn transfer(&mut self) -> Self {
        Self { entries: std::mem::take(&mut self.entries), reserved: Arc::clone(&self.reserved) }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.reserved.fetch_sub(self.entries.into(), Release);
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("number", &self.number())
            .field("capacity", &self.capacity())
            .finish()
    }
}

//! Completion queues (CQs): polling, resizing, and sleeping until a completion arrives.
//!
//! The CQEs themselves are read by [`CompletionRing`].

use std::fmt;
use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use mthca_abi::card::doorbell::CqArmCommand;

use super::cq_capacity::{CqCapacity, CqReservation, CqSize};
use super::inventory::{CqRecord, FailedRequest, Listing};
use super::posted::Posted;
use super::{Completion, Context};
use crate::error::{Error, PollError, Result, WorkError};
use crate::hca::{Counted, HandleKind, HardwareCq};
use crate::platform::sync::lock;
use crate::platform::{Deadline, Signal};
use crate::ring::completion::{CompletionRing, PolledRequest};
use crate::ring::cqes::CqBuffer;
use crate::ring::wq_updates::WqUpdates;

/// A completion queue (CQ), which reports the end of each work request. Any number of queue pairs
/// can share one, and the thread that polls it need not be a thread that posts.
#[doc(alias("ibv_cq", "CQ"))]
pub struct CompletionQueue {
    pub(crate) ring: CompletionRing<Posted>,
    pub(super) shared: Arc<SharedCq>,
}

/// The part of a CQ that its queue pairs keep alive, even after the [`CompletionQueue`] is dropped.
pub(super) struct SharedCq {
    /// Tells the poller of work queues that have been attached or destroyed.
    pub wq_updates: Arc<WqUpdates<Posted>>,
    listing: Listing<CqRecord>,
    pub hardware: HardwareCq,
    pub capacity: Arc<Mutex<CqCapacity>>,
    pub context: Arc<Context>,
    _counted: Option<Counted>,
}

/// A file descriptor that becomes readable when a completion queue has something to poll, as a
/// completion channel does. See [`CompletionQueue::poll_or_arm`].
#[doc(alias = "ibv_comp_channel")]
pub struct Notifier(Arc<Signal>);

/// Which completions wake a caller that sleeps on a completion queue.
#[doc(alias = "solicited_only")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wake {
    /// Every completion.
    Any,
    /// Failures, and the receives of [solicited](crate::Request::solicited) messages.
    Solicited,
}

impl CompletionQueue {
    pub(crate) fn new(context: &Arc<Context>, capacity: u32) -> Result<Self> {
        let CqSize { entries, lag, capacity } = CqSize::for_capacity(&context.hca, capacity)?;
        let (hardware, ring) = HardwareCq::create(&context.hca, entries)?;
        let mut wq_updates = WqUpdates::new(Arc::clone(&hardware.watch.alerts));
        let failures = Arc::clone(&context.inventory.failures);
        wq_updates.on_error = Some(Box::new(move |queue, syndrome, peer| {
            let cause = WorkError::from_syndrome(syndrome);
            if cause != WorkError::Flushed {
                lock(&failures).record(FailedRequest { queue, cause, peer });
            }
        }));
        let wq_updates = Arc::new(wq_updates);
        let shared_capacity = Arc::new(Mutex::new(CqCapacity { capacity, reserved: 0 }));
        let record = CqRecord { capacity: Arc::clone(&shared_capacity), entries: ring.view() };
        let ring = CompletionRing::new(
            CqBuffer::new(ring, hardware.doorbell(), lag),
            Arc::clone(&wq_updates),
        );
        let shared = SharedCq {
            wq_updates,
            listing: context.inventory.completion_queues.add(hardware.number(), record),
            hardware,
            capacity: shared_capacity,
            context: Arc::clone(context),
            _counted: context.count(HandleKind::CompletionQueue),
        };
        Ok(Self { ring, shared: Arc::new(shared) })
    }

    /// The number of completions that the queue holds, which may be more than was asked for.
    #[doc(alias = "cqe")]
    pub fn capacity(&self) -> u32 {
        lock(&self.shared.capacity).capacity
    }

    /// Counts the entries that the card has written and that have not been polled. One entry can
    /// stand for several completions, as an unsignalled request has none of its own.
    pub fn waiting(&self) -> u32 {
        self.ring.unread_cqes()
    }

    /// Makes the queue hold at least `capacity` completions. Its queue pairs keep running, and
    /// completions that have not been polled stay in order.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(_pd, _port, cq);
    /// cq.resize(5000)?;
    /// assert!(cq.capacity() >= 5000);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::OverLimit`] beyond [`Limits::completion_depth`](crate::Limits::completion_depth),
    /// and [`Error::BelowReserved`] if the queue would shrink below what its queue pairs have
    /// reserved.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        self.resize_or_overcommit(capacity, false)
    }

    /// With `overcommit`, the queue may shrink below what its queue pairs have reserved.
    pub(crate) fn resize_or_overcommit(&mut self, capacity: u32, overcommit: bool) -> Result<()> {
        let CqSize { entries, lag, capacity } =
            CqSize::for_capacity(&self.shared.context.hca, capacity)?;
        let mut current = lock(&self.shared.capacity);
        if !overcommit && capacity < current.capacity && u64::from(capacity) < current.reserved {
            return Err(Error::BelowReserved { capacity, reserved: current.reserved });
        }
        self.ring.sync_consumer_index();
        if capacity != current.capacity {
            self.shared.hardware.resize(entries, |ring| self.ring.move_to(ring, lag))?;
            current.capacity = capacity;
            // A snapshot takes these two locks in the other order.
            drop(current);
            self.shared.listing.update(|record| record.entries = self.ring.view());
        }
        Ok(())
    }

    /// The card's number for the queue (CQN).
    #[doc(alias = "cqn")]
    pub fn number(&self) -> u32 {
        self.shared.hardware.number()
    }

    /// Takes the next completion, if there is one.
    ///
    /// Polling makes no system call and takes no lock, except just after one of the queue's queue
    /// pairs was created, has failed or was dropped. But it drops the payloads that no completion
    /// gives back, and dropping the last owner of a registration takes a firmware command.
    ///
    /// # Errors
    /// Only if the completion queue or the card is at fault. The failure of a work request is
    /// reported in its completion.
    #[doc(alias = "ibv_poll_cq")]
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>, PollError> {
        #[allow(clippy::redundant_closure, reason = "a function's shim is not inlined")]
        self.ring.poll(
            #[inline(always)]
            |polled| Completion::new(polled),
        )
    }

    /// Passes up to `max` waiting completions to `handle`, and returns how many there were.
    ///
    /// # Errors
    /// As for [`poll`](Self::poll).
    #[doc(alias = "ibv_poll_cq")]
    #[inline]
    pub fn poll_each(
        &mut self,
        max: usize,
        mut handle: impl FnMut(Completion),
    ) -> Result<usize, PollError> {
        for count in 0..max {
            // Calling `handle` inside the ring's poll lets the compiler build each completion where
            // `handle` needs it, with no copy through a return value.
            let polled = self.ring.poll(
                #[inline(always)]
                |polled| handle(Completion::new(polled)),
            );
            if polled?.is_none() {
                return Ok(count);
            }
        }
        Ok(max)
    }

    /// The oldest completion queue entry (CQE) that has not been polled, byte for byte as the card
    /// wrote it. This is meant for bug reports about the card. The CQE stays in the queue.
    ///
    /// Not every completion has a CQE. When this returns `None`, [`poll`](Self::poll) may still
    /// have a completion, such as that of an unsignalled or a cancelled request.
    pub fn peek_raw_cqe(&self) -> Option<[u8; 32]> {
        self.ring.peek().map(|entry| zerocopy::transmute!(entry))
    }

    /// Sleeps until there is a completion and returns it, or returns `None` after `timeout`.
    ///
    /// The queue holds a file descriptor only during the sleep, so a thread may wait on any number
    /// of queues in turn.
    ///
    /// # Errors
    /// As for [`poll`](Self::poll), or [`Error::System`] if there is no file descriptor to sleep
    /// on.
    #[doc(alias("ibv_get_cq_event", "ibv_req_notify_cq"))]
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        self.sleep(Wake::Any, timeout)
    }

    /// Like [`wait`](Self::wait), but once asleep only a failure or the receive of a
    /// [solicited](crate::Request::solicited) message ends the sleep early.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, tx, rx, cq);
    /// use mthca::{Inline, Request};
    ///
    /// rx.post(pd.buffer(64)?, 1)?;
    /// // The peer marks the message that is worth waking for:
    /// tx.post(Request::send(Inline(b"urgent"), 2).solicited().unsignaled())?;
    /// assert_eq!(cq.wait_solicited(TIMEOUT)?.unwrap().tag, 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`wait`](Self::wait).
    #[doc(alias = "solicited_only")]
    pub fn wait_solicited(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        self.sleep(Wake::Solicited, timeout)
    }

    /// Waits for the next completion. Dropping the future loses no completion.
    ///
    /// # Errors
    /// As for [`poll`](Self::poll).
    #[doc(alias = "ibv_get_cq_event")]
    pub async fn next_completion(&mut self) -> Result<Completion, PollError> {
        poll_fn(|context| self.poll_or_register(context.waker())).await
    }

    /// Takes the next completion. If there is none, arms the CQ and arranges for `waker` to be
    /// woken at the next completion.
    pub(crate) fn poll_or_register(
        &mut self,
        waker: &Waker,
    ) -> Poll<Result<Completion, PollError>> {
        let listen = || {
            self.shared.register(waker);
            Ok(())
        };
        let arm = |index| self.shared.hardware.arm(index, CqArmCommand::Any);
        let polled = self.ring.poll_or_arm(Completion::new, listen, arm);
        polled.transpose().map_or(Poll::Pending, Poll::Ready)
    }

    /// Arranges for `waker` to be woken at the CQ's next event.
    #[cfg(feature = "raw")]
    pub(crate) fn register(&self, waker: &Waker) {
        self.shared.register(waker);
    }

    /// A file descriptor for an event loop to watch, together with
    /// [`poll_or_arm`](Self::poll_or_arm).
    ///
    /// # Errors
    /// [`Error::System`] if the process cannot open another file descriptor.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn notifier(&self) -> Result<Notifier> {
        self.shared.hardware.watch.signal().map(Notifier)
    }

    /// Takes the next completion. If there is none, this arms the queue (requests a completion
    /// notification) and returns `None`. The [`notifier`](Self::notifier) then becomes readable at
    /// the next completion that `wake` selects, or earlier.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(_pd, _port, cq);
    /// let notifier = cq.notifier()?;
    /// // Give `notifier` to epoll. Now, and whenever it is readable:
    /// while let Some(done) = cq.poll_or_arm(mthca::Wake::Any)? {
    ///     println!("request {} has ended", done.tag);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`wait`](Self::wait).
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn poll_or_arm(&mut self, wake: Wake) -> Result<Option<Completion>> {
        let hardware = &self.shared.hardware;
        let listen = || hardware.watch.signal().map(|signal| _ = signal.clear());
        self.ring.poll_or_arm(Completion::new, listen, |index| hardware.arm(index, wake.command()))
    }

    fn sleep(&mut self, wake: Wake, timeout: Duration) -> Result<Option<Completion>> {
        if let Some(completion) = self.poll()? {
            return Ok(Some(completion));
        }
        let shared = Arc::clone(&self.shared);
        let SharedCq { hardware, context, .. } = &*shared;
        // An event that comes before the CQ has its signal is not missed, as `poll_or_arm` polls
        // again. It also clears a signal that an earlier sleeper has left raised.
        let sleep = hardware.watch.signal_for_sleep(&context.hca.spare_signals)?;
        let deadline = Deadline::after(context.hca.platform(), timeout);
        loop {
            match (self.poll_or_arm(wake)?, deadline.remaining()) {
                (None, Some(left)) => context.hca.platform().wait(&[&sleep.signal], left),
                (completion, _) => return Ok(completion),
            }
        }
    }

    /// Whether a [`poll`](Self::poll) would find nothing. It is cheaper to inline than a poll.
    #[inline(always)]
    pub(crate) fn is_surely_empty(&self) -> bool {
        self.ring.is_surely_empty()
    }

    /// Polls without building a [`Completion`], for the special QPs, which need CQE fields that a
    /// `Completion` leaves out.
    pub(super) fn poll_raw(&mut self) -> Result<Option<PolledRequest<Posted>>, PollError> {
        self.ring.poll(|polled| polled)
    }

    /// Arms the CQ, so that the card raises an event at the next completion that `wake` selects.
    pub(crate) fn arm(&mut self, wake: Wake) {
        self.shared.hardware.arm(self.ring.sync_consumer_index(), wake.command());
    }
}

impl SharedCq {
    fn register(&self, waker: &Waker) {
        self.hardware.watch.waiter.register(waker, &self.context.hca.wake_queue);
    }

    /// Reserves `entries` of this CQ for a work queue. With `overcommit` this succeeds even if they
    /// are not free.
    pub fn reserve(&self, entries: u32, overcommit: bool) -> Result<Arc<CqReservation>> {
        CqReservation::new(&self.capacity, entries, overcommit).map(Arc::new)
    }
}

impl Wake {
    fn command(self) -> CqArmCommand {
        match self {
            Self::Any => CqArmCommand::Any,
            Self::Solicited => CqArmCommand::Solicited,
        }
    }
}

impl AsRawFd for Notifier {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl fmt::Debug for Notifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Notifier").field(&self.as_fd()).finish()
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

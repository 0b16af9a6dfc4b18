//! Completion queues.

use std::fmt;
use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use mthca_abi::card::doorbell::ArmCommand;

use super::posted::Posted;
use super::room::{Room, Size};
use super::{Completion, Context};
use crate::error::{Error, PollError, Result};
use crate::hca::HardwareCq;
use crate::platform::sync::lock;
use crate::platform::{Deadline, Signal};
use crate::ring::completion::{CompletionRing, Polled};
use crate::ring::cqes::Cqes;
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
    pub room: Arc<Mutex<Room>>,
    pub context: Arc<Context>,
}

/// Becomes readable when a completion queue has something to poll. See
/// [`CompletionQueue::poll_or_arm`].
pub struct Notifier(Arc<Signal>);

/// Which completions end a sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wake {
    /// Every one.
    Any,
    /// Failures, and the receives of [solicited](crate::Request::solicited) messages.
    Solicited,
}

impl CompletionQueue {
    pub(crate) fn new(context: &Arc<Context>, capacity: u32) -> Result<Self> {
        let Size { entries, lag, capacity } = Size::holding(&context.hca, capacity)?;
        let (hardware, ring) = HardwareCq::create(&context.hca, entries)?;
        let inbox = Arc::new(Inbox::new(Arc::clone(&hardware.watch.alerts)));
        let ring = CompletionRing::new(Cqes::new(ring, hardware.bell(), lag), Arc::clone(&inbox));
        let room = Arc::new(Mutex::new(Room { capacity, reserved: 0 }));
        let shared = SharedCq { inbox, hardware, room, context: Arc::clone(context) };
        Ok(Self { ring, shared: Arc::new(shared) })
    }

    /// The completions that it holds, which may be more than was asked for.
    pub fn capacity(&self) -> u32 {
        lock(&self.shared.room).capacity
    }

    /// Makes it hold at least `capacity` completions. Its queue pairs keep running, and the
    /// completions that wait stay in order.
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
    /// and [`Error::BelowReserved`] if it would shrink below what its queue pairs have reserved.
    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        let Size { entries, lag, capacity } = Size::holding(&self.shared.context.hca, capacity)?;
        let mut room = lock(&self.shared.room);
        if capacity < room.capacity && u64::from(capacity) < room.reserved {
            return Err(Error::BelowReserved { capacity, reserved: room.reserved });
        }
        self.ring.synchronize();
        if capacity != room.capacity {
            self.shared.hardware.resize(entries, |ring| self.ring.move_to(ring, lag))?;
            room.capacity = capacity;
        }
        Ok(())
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
        #[allow(clippy::redundant_closure, reason = "a function's shim is not inlined")]
        self.ring.poll(
            #[inline(always)]
            |polled| Completion::new(polled),
        )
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
            // Each kind of completion goes straight to `handle`, and so is built where that wants it.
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

    /// Sleeps until there is a completion and returns it, or returns `None` after `timeout`.
    ///
    /// # Errors
    /// As for [`poll`](Self::poll), or [`Error::System`] if there is no file descriptor to sleep on.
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
    pub fn wait_solicited(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        self.sleep(Wake::Solicited, timeout)
    }

    /// Finishes with the next completion. Dropping the future loses none.
    ///
    /// # Errors
    /// As for [`poll`](Self::poll).
    pub async fn next_completion(&mut self) -> Result<Completion, PollError> {
        poll_fn(|context| self.poll_or_register(context.waker())).await
    }

    pub(crate) fn poll_or_register(
        &mut self,
        waker: &Waker,
    ) -> Poll<Result<Completion, PollError>> {
        let SharedCq { hardware, context, .. } = &*self.shared;
        let listen = || {
            hardware.watch.waiter.register(waker, &context.hca.tasks);
            Ok(())
        };
        let arm = |index| hardware.arm(index, ArmCommand::Any);
        let polled = self.ring.poll_or_arm(Completion::new, listen, arm);
        polled.transpose().map_or(Poll::Pending, Poll::Ready)
    }

    /// A file descriptor for an event loop to watch, together with [`poll_or_arm`](Self::poll_or_arm).
    ///
    /// # Errors
    /// [`Error::System`] if the process can have no more.
    pub fn notifier(&self) -> Result<Notifier> {
        self.shared.hardware.watch.signal().map(Notifier)
    }

    /// The next completion. If it returns `None`, the [`notifier`](Self::notifier) will become
    /// readable at the next one that is to `wake` it, or earlier.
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
    pub fn poll_or_arm(&mut self, wake: Wake) -> Result<Option<Completion>> {
        let hardware = &self.shared.hardware;
        let listen = || hardware.watch.signal().map(|signal| _ = signal.clear());
        self.ring.poll_or_arm(Completion::new, listen, |index| hardware.arm(index, wake.command()))
    }

    fn sleep(&mut self, wake: Wake, timeout: Duration) -> Result<Option<Completion>> {
        if let Some(completion) = self.poll()? {
            return Ok(Some(completion));
        }
        let (context, Notifier(signal)) = (Arc::clone(&self.shared.context), self.notifier()?);
        let deadline = Deadline::after(context.hca.platform(), timeout);
        loop {
            match (self.poll_or_arm(wake)?, deadline.remaining()) {
                (None, Some(left)) => context.hca.platform().wait(&[&signal], left),
                (completion, _) => return Ok(completion),
            }
        }
    }

    /// With all that the card says of the request.
    pub(super) fn poll_raw(&mut self) -> Result<Option<Polled<Posted>>, PollError> {
        self.ring.poll(|polled| polled)
    }

    /// Asks for an interrupt at the next completion.
    pub(crate) fn arm(&mut self, wake: Wake) {
        self.shared.hardware.arm(self.ring.synchronize(), wake.command());
    }
}

impl Wake {
    fn command(self) -> ArmCommand {
        match self {
            Self::Any => ArmCommand::Any,
            Self::Solicited => ArmCommand::Solicited,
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

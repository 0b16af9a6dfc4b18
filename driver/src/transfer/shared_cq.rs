//! A completion queue that many channels share. Whoever polls it sorts its completions into an
//! inbox for each channel, and wakes the channels that wait.
//!
//! When nobody polls, the service thread does the sorting at the CQ's event. Leaving that to one of
//! the waiting channels would hang the others if its future were dropped, and waking them all would
//! cost more with every channel.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Wake, Waker};

use super::waiters::Waiters;
use crate::error::{Error, PollError};
use crate::hca::QpNumber;
use crate::platform::sync::lock;
use crate::verbs::{Completion, CompletionQueue};

/// One completion queue for any number of channels and streams of its card. Pass it to
/// [`ChannelBuilder::shared_completion_queue`](super::ChannelBuilder::shared_completion_queue).
///
/// It saves each channel a CQ of its own, and one interrupt serves them all. The price is a lock
/// around each poll, which the card's service thread also takes to wake the right channels.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
/// # fn main() -> mthca::Result<()> { set_up!(device);
/// # let (pd, port) = (device.protection_domain()?, device.port(1)?);
/// // Room for 100 channels with the default sizes.
/// let cq = device.shared_completion_queue(100 * 96)?;
/// let listener = pd.channel(&port).shared_completion_queue(&cq).listen(7471)?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SharedCompletionQueue(Arc<Owner>);

/// Takes the CQ out of the sorter when the last handle goes. The CQ holds the sorter as its waker,
/// so otherwise neither would be dropped.
struct Owner {
    sorter: Arc<Sorter>,
}

/// The CQ's waker, which sorts its completions on the service thread.
struct Sorter {
    state: Mutex<Option<State>>,
}

struct State {
    cq: CompletionQueue,
    /// Each channel's completions, by its QPN.
    inboxes: HashMap<u32, VecDeque<Completion>>,
    /// The channels to wake at their next completion, by QPN.
    waiting: HashMap<u32, Arc<Waiters>>,
    /// How many polls have failed. Nothing says whose completion a failed poll has lost, so every
    /// channel is given the latest error.
    failures: u64,
    last_error: Option<PollError>,
}

/// One channel's use of a shared CQ.
pub(super) struct Inbox {
    /// Held so that no other queue pair gets this number while it has an inbox.
    qpn: Arc<QpNumber>,
    failures_seen: u64,
    cq: SharedCompletionQueue,
}

impl SharedCompletionQueue {
    /// `cq` must have no queue pairs.
    pub(crate) fn new(cq: CompletionQueue) -> Self {
        let state = State {
            cq,
            inboxes: HashMap::new(),
            waiting: HashMap::new(),
            failures: 0,
            last_error: None,
        };
        let sorter = Arc::new(Sorter { state: Mutex::new(Some(state)) });
        Self(Arc::new(Owner { sorter }))
    }

    /// Makes the queue hold at least `capacity` completions, while its channels go on.
    ///
    /// # Errors
    /// As for [`CompletionQueue::resize`].
    pub fn resize(&self, capacity: u32) -> Result<(), Error> {
        self.with(|state| {
            let resized = state.cq.resize(capacity);
            // Nothing says that a CQ stays armed through a resize, so those who wait arm it again.
            state.waiting.drain().for_each(|(_, waiters)| waiters.wake_later());
            resized
        })
    }

    /// Counts the completions that their channels have not taken yet.
    pub fn waiting(&self) -> usize {
        self.with(|State { cq, inboxes, .. }| {
            cq.waiting() as usize + inboxes.values().map(VecDeque::len).sum::<usize>()
        })
    }

    pub(super) fn with_cq<R>(&self, call: impl FnOnce(&CompletionQueue) -> R) -> R {
        self.with(|state| call(&state.cq))
    }

    pub(super) fn add_inbox(&self, qpn: Arc<QpNumber>) -> Inbox {
        let failures_seen = self.with(|state| {
            state.inboxes.insert(qpn.value(), VecDeque::new());
            state.failures
        });
        Inbox { qpn, failures_seen, cq: self.clone() }
    }

    fn with<R>(&self, call: impl FnOnce(&mut State) -> R) -> R {
        call(lock(&self.0.sorter.state).as_mut().expect("only the last handle takes the state"))
    }
}

impl State {
    /// Sorts completions until the CQ is empty, and with a `waker` then arms it. Each channel that
    /// waits and gets something is passed to `wake`.
    fn sort(&mut self, waker: Option<&Waker>, mut wake: impl FnMut(Arc<Waiters>)) {
        loop {
            let polled = match waker.map(|waker| self.cq.poll_or_register(waker)) {
                Some(Poll::Ready(polled)) => polled.map(Some),
                Some(Poll::Pending) => Ok(None),
                None => self.cq.poll(),
            };
            match polled {
                Ok(None) => return,
                Ok(Some(done)) => {
                    self.waiting.remove(&done.queue_pair).into_iter().for_each(&mut wake);
                    if let Some(inbox) = self.inboxes.get_mut(&done.queue_pair) {
                        inbox.push_back(done);
                    }
                }
                Err(error) => {
                    self.failures += 1;
                    self.last_error = Some(error);
                    return self.waiting.drain().for_each(|(_, waiters)| wake(waiters));
                }
            }
        }
    }

    /// The oldest completion of a channel, or else a failure that it has not seen.
    fn take(&mut self, qpn: u32, failures_seen: &mut u64) -> Result<Option<Completion>, PollError> {
        match (self.inboxes.get_mut(&qpn).and_then(VecDeque::pop_front), self.last_error) {
            (None, Some(error)) if self.failures != *failures_seen => {
                *failures_seen = self.failures;
                Err(error)
            }
            (done, _) => Ok(done),
        }
    }
}

impl Inbox {
    /// Counts this channel's completions, for which it must sort those of all.
    pub fn waiting(&self) -> usize {
        self.cq.with(|state| {
            state.sort(None, |waiters| waiters.wake_later());
            state.inboxes.get(&self.qpn.value()).map_or(0, VecDeque::len)
        })
    }

    #[inline(never)]
    pub fn poll(&mut self) -> Result<Option<Completion>, PollError> {
        let Self { qpn, failures_seen, cq } = self;
        cq.with(|state| match state.take(qpn.value(), failures_seen) {
            Ok(None) => {
                state.sort(None, |waiters| waiters.wake_later());
                state.take(qpn.value(), failures_seen)
            }
            found => found,
        })
    }

    /// Takes the next completion. If there is none, arranges for `waiters` to be woken at the next.
    pub fn poll_or_register(
        &mut self,
        waiters: &Arc<Waiters>,
    ) -> Poll<Result<Completion, PollError>> {
        let Self { qpn, failures_seen, cq } = self;
        let sorter = Waker::from(Arc::clone(&cq.0.sorter));
        cq.with(|state| {
            state.sort(Some(&sorter), |waiters| waiters.wake_later());
            let found = state.take(qpn.value(), failures_seen).transpose();
            found.map(Poll::Ready).unwrap_or_else(|| {
                state.waiting.insert(qpn.value(), Arc::clone(waiters));
                Poll::Pending
            })
        })
    }
}

impl Wake for Sorter {
    fn wake(self: Arc<Self>) {
        let mut due = Vec::new();
        if let Some(state) = &mut *lock(&self.state)
            && !state.waiting.is_empty()
        {
            state.sort(Some(&Waker::from(Arc::clone(&self))), |waiters| due.push(waiters));
        }
        due.into_iter().for_each(Wake::wake);
    }
}

/// The queue pair has been dropped before its inbox. Sorting once more frees its buffers and its
/// room in the CQ.
impl Drop for Inbox {
    fn drop(&mut self) {
        let removed = self.cq.with(|state| {
            let waiters = state.waiting.remove(&self.qpn.value());
            state.sort(None, |waiters| waiters.wake_later());
            (waiters, state.inboxes.remove(&self.qpn.value()))
        });
        drop(removed);
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let state = lock(&self.sorter.state).take();
        drop(state);
    }
}

impl fmt::Debug for SharedCompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let channels = self.with(|state| state.inboxes.len());
        f.debug_struct("SharedCompletionQueue").field("channels", &channels).finish_non_exhaustive()
    }
}

//! What a channel's calls return: futures that can also be waited for without a runtime.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, mem};

use super::Channel;
use super::link::Link;
use super::outgoing::{Claim, Outcome};
use crate::error::{Refused, TransferError};
use crate::verbs::{Buffer, BufferList};

/// A transfer that has succeeded.
#[derive(Debug)]
#[non_exhaustive]
pub struct Done {
    /// The bytes that it moved.
    pub len: u64,
    /// Those that it was given, in order.
    pub buffers: BufferList,
}

/// Why a transfer was refused or failed, with its buffers. Some of a failed one's bytes may have
/// moved.
pub type Failure = Refused<BufferList, TransferError>;

/// A read, write or send that has been started or refused. `.await` it, [`wait`](Self::wait) for it,
/// or [`detach`](Self::detach) it to start more.
///
/// Dropping it is as [`cancel`](Self::cancel), and the buffers go to their pool. One that came from
/// [`Channel::oldest`] stays detached instead.
#[must_use = "dropping a transfer may cancel it"]
pub struct Transfer<'a> {
    channel: &'a mut Channel,
    state: State,
}

enum State {
    Started(Claim),
    Refused(Failure),
    Finished,
}

/// A wait for something on a channel. `.await` it, or call [`wait`](Self::wait).
#[must_use = "it does nothing until it is waited for"]
pub struct Pending<'a, T> {
    channel: &'a mut Channel,
    goal: Goal<T>,
}

type Goal<T> = fn(&mut Link) -> Option<Result<T, TransferError>>;

impl Done {
    /// The first of its buffers, which is often the only one.
    pub fn into_buffer(mut self) -> Option<Buffer> {
        self.buffers.pop_front()
    }
}

impl<'a> Transfer<'a> {
    pub(super) fn started(channel: &'a mut Channel, claim: Claim) -> Self {
        Self { channel, state: State::Started(claim) }
    }

    pub(super) fn refused(channel: &'a mut Channel, failure: Failure) -> Self {
        Self { channel, state: State::Refused(failure) }
    }

    /// Sleeps until it has ended. With a `timeout` of zero it only polls, and makes no system call.
    ///
    /// # Errors
    /// Its own, with its buffers. After [`TransferError::TimedOut`] or
    /// [`CannotSleep`](TransferError::CannotSleep) it still has them and goes on, and can be waited
    /// for again, detached or cancelled.
    pub fn wait(&mut self, timeout: Duration) -> Result<Done, Failure> {
        let claim = self.claim()?;
        let outcome = self.channel.wait_for(timeout, |link| link.outgoing.collect(claim));
        let outcome = outcome.map_err(|error| Failure::new(error, BufferList::new()))?;
        self.state = State::Finished;
        outcome
    }

    /// Lets it go on by itself, and frees the channel for more. Collect its outcome with
    /// [`Channel::oldest`].
    ///
    /// ```
    /// # use mthca::transfer::{Channel, Descriptor};
    /// # async fn demo(channel: &mut Channel, pool: &mut mthca::BufferPool, to: &Descriptor)
    /// # -> mthca::Result<()> {
    /// for offset in (0..to.len()).step_by(pool.buffer_capacity()) {
    ///     if channel.detached() == 8 {
    ///         channel.oldest().unwrap().await?;
    ///     }
    ///     channel.write(pool.take()?, to, offset).detach()?;
    /// }
    /// channel.flush().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If it was refused, as it is while the channel is at its
    /// [limit](super::ChannelBuilder::detached_limit).
    pub fn detach(mut self) -> Result<(), Failure> {
        if self.claim()? == Claim::Awaited {
            self.channel.link.outgoing.detach();
        }
        self.state = State::Finished;
        Ok(())
    }

    /// Withdraws it and gives its buffers back, if none of it has reached the card. Otherwise it
    /// returns `None` and the transfer runs to its end, so the peer never gets a part of one.
    /// For plain bytes the list is empty.
    pub fn cancel(mut self) -> Option<BufferList> {
        match self.claim() {
            Ok(claim) => {
                let outgoing = &mut self.channel.link.outgoing;
                let job = outgoing.withdraw(claim)?;
                self.state = State::Finished;
                Some(job.finish(&mut outgoing.spare))
            }
            Err(Refused { error: TransferError::Finished, .. }) => None,
            Err(refused) => Some(refused.returned),
        }
    }

    /// Gives a refusal once.
    fn claim(&mut self) -> Result<Claim, Failure> {
        if let State::Started(claim) = self.state {
            return Ok(claim);
        }
        match mem::replace(&mut self.state, State::Finished) {
            State::Refused(failure) => Err(failure),
            _ => Err(Failure::new(TransferError::Finished, BufferList::new())),
        }
    }
}

impl Future for Transfer<'_> {
    type Output = Outcome;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome> {
        let claim = self.claim()?;
        let collect = |link: &mut Link| link.outgoing.collect(claim);
        let outcome = ready!(self.channel.poll_for(context.waker(), collect));
        self.state = State::Finished;
        Poll::Ready(outcome)
    }
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        if let State::Started(Claim::Awaited) = self.state {
            self.channel.link.outgoing.abandon();
        }
    }
}

impl<'a, T> Pending<'a, T> {
    pub(super) fn new(channel: &'a mut Channel, goal: Goal<T>) -> Self {
        Self { channel, goal }
    }

    /// Sleeps until it is over. With a `timeout` of zero it only polls, and makes no system call.
    ///
    /// # Errors
    /// [`TransferError::TimedOut`], [`TransferError::CannotSleep`], or why the channel has
    /// [ended](TransferError::ends_channel).
    pub fn wait(self, timeout: Duration) -> Result<T, TransferError> {
        self.channel.wait_for(timeout, self.goal)?
    }
}

impl<T> Future for Pending<'_, T> {
    type Output = Result<T, TransferError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let goal = self.goal;
        self.channel.poll_for(context.waker(), goal)
    }
}

impl fmt::Debug for Transfer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Pending<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

//! A connection that carries transfers and messages.

use std::fmt;
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use super::job::{Job, Operation};
use super::link::Link;
use super::outgoing::Claim;
use super::source::Given;
use super::{Descriptor, Failure, Pending, Source, Transfer};
use crate::error::{PostError, TransferError};
use crate::fabric::Connection;
use crate::platform::Deadline;
use crate::verbs::{BufferList, Capacity, Port, ProtectionDomain};

/// A reliable connection for RDMA reads and writes of any size, and for messages. See
/// [`ProtectionDomain::channel`].
///
/// **Order.** Transfers take effect, and end, in the order in which they were started. A message
/// arrives after the writes before it, and nothing overtakes a read.
///
/// **Progress.** A channel has no thread and no lock. Transfers beyond the queue pair's depth are
/// posted, and credits go back to the peer, only while the application starts or waits for
/// something on it. The peer's reads and writes need no help.
///
/// **The end.** Dropping it disconnects at once, so [`flush`](Self::flush) it first. A failure
/// disconnects it too. Every buffer comes back either way, and messages that have arrived can still
/// be received.
pub struct Channel {
    pub(super) link: Link,
    pub(super) capacity: Capacity,
    pub(super) detached_limit: usize,
    /// The longest that the peer takes.
    pub(super) message_len: u32,
    pub(super) can_read: bool,
    pub(super) domain: ProtectionDomain,
    pub(super) port: Port,
}

/// What a [`Channel`] has for the application.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activity {
    /// The [oldest](Channel::oldest) detached transfer has ended.
    Transfer,
    /// [`Channel::receive`] would finish at once.
    Message,
}

impl Channel {
    /// Starts writing `source` at `offset` in the peer's memory. It ends when the peer's card has
    /// all of it.
    ///
    /// # Errors
    /// The transfer gives them: [`TransferError::NotWritable`], [`TransferError::OutOfBounds`],
    /// [`TransferError::OffsetOverflow`], [`TransferError::TooManyDetached`], [`TransferError::Post`],
    /// or why the channel has [ended](TransferError::ends_channel).
    pub fn write(&mut self, source: impl Source, to: &Descriptor, offset: u64) -> Transfer<'_> {
        let given = source.give(&mut self.link.outgoing.spare);
        let place = to.is_writable().then(|| to.locate(offset, given.len()));
        self.start(place.unwrap_or(Err(TransferError::NotWritable)).map(Operation::Write), given)
    }

    /// Starts filling `destination`, each buffer up to its length, from `offset` in the peer's memory.
    ///
    /// # Errors
    /// As for [`write`](Self::write), with [`TransferError::NotReadable`].
    pub fn read(
        &mut self,
        destination: impl Into<BufferList>,
        from: &Descriptor,
        offset: u64,
    ) -> Transfer<'_> {
        let given = Given::Buffers(destination.into());
        let place = match (from.is_readable(), self.can_read) {
            (false, _) => Err(TransferError::NotReadable),
            (_, false) => Err(TransferError::Post(PostError::ReadsDisabled)),
            _ => from.locate(offset, given.len()),
        };
        self.start(place.map(Operation::Read), given)
    }

    /// Starts sending a message. It ends when the peer's card has all of it. While the peer is slow
    /// to receive it waits here, and so does every transfer behind it.
    ///
    /// # Errors
    /// As for [`write`](Self::write), with [`TransferError::MessageTooLong`] in place of the first three.
    pub fn send(&mut self, message: impl Source) -> Transfer<'_> {
        let given = message.give(&mut self.link.outgoing.spare);
        let (len, limit) = (given.len(), self.message_len);
        let fits = len <= limit.into();
        let too_long = TransferError::MessageTooLong { len, limit };
        self.start(fits.then_some(Operation::Send).ok_or(too_long), given)
    }

    /// Waits for the peer's next message. `None` means that the connection is closed; a timeout is
    /// [`TransferError::TimedOut`]. Dropping the wait loses no message.
    pub fn receive(&mut self) -> Pending<'_, Option<Vec<u8>>> {
        Pending::new(self, |link| match (link.incoming.take(), &link.halves) {
            (Some(message), _) => {
                link.post();
                Some(Ok(Some(message)))
            }
            (None, Ok(_)) => None,
            (None, Err(TransferError::Closed)) if link.incoming.is_between_messages() => {
                Some(Ok(None))
            }
            (None, &Err(cause)) => Some(Err(cause)),
        })
    }

    /// The oldest transfer that was [detached](Transfer::detach) and has not been collected.
    pub fn oldest(&mut self) -> Option<Transfer<'_>> {
        (self.detached() > 0).then(|| Transfer::started(self, Claim::Detached))
    }

    /// How many such transfers there are.
    pub fn detached(&self) -> usize {
        self.link.outgoing.detached()
    }

    /// Waits until every transfer has ended, and gives the error of the first that failed, if any
    /// ever has. Detached ones are still to be collected.
    pub fn flush(&mut self) -> Pending<'_, ()> {
        Pending::new(self, |Link { outgoing, .. }| {
            outgoing.is_idle().then(|| outgoing.first_error.map_or(Ok(()), Err))
        })
    }

    /// Waits for a detached transfer or a message, whichever is first, and takes neither.
    pub fn activity(&mut self) -> Pending<'_, Activity> {
        Pending::new(self, |link| {
            let can_receive = link.incoming.has_message() || link.halves.is_err();
            let transfer = link.outgoing.oldest_has_ended().then_some(Activity::Transfer);
            transfer.or(can_receive.then_some(Activity::Message)).map(Ok)
        })
    }

    /// Who the peer is.
    pub fn connection(&self) -> &Connection {
        &self.link.connection
    }

    /// The way to disconnect, and to hear that the peer knows.
    pub fn connection_mut(&mut self) -> &mut Connection {
        &mut self.link.connection
    }

    /// The sizes of its queue pair.
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// The longest message that the peer takes.
    pub fn peer_message_len(&self) -> u32 {
        self.message_len
    }

    fn start(&mut self, operation: Result<Operation, TransferError>, given: Given) -> Transfer<'_> {
        match operation.and_then(|operation| self.admit(&given).map(|()| operation)) {
            Ok(operation) => {
                self.link.outgoing.push(Job::new(operation, given));
                self.link.advance();
                Transfer::started(self, Claim::Awaited)
            }
            Err(error) => {
                let buffers =
                    if let Given::Buffers(list) = given { list } else { BufferList::new() };
                Transfer::refused(self, Failure::new(error, buffers))
            }
        }
    }

    fn admit(&self, given: &Given) -> Result<(), TransferError> {
        match (given, &self.link.halves) {
            (_, &Err(cause)) => Err(cause),
            (Given::Buffers(list), _) if !list.iter().all(|buffer| self.domain.owns(buffer)) => {
                Err(TransferError::Post(PostError::WrongDomain))
            }
            _ if self.detached() >= self.detached_limit => {
                Err(TransferError::TooManyDetached { limit: self.detached_limit })
            }
            _ => Ok(()),
        }
    }

    /// Once the link has shut down, every goal must have its answer.
    pub(super) fn poll_for<T>(
        &mut self,
        waker: &Waker,
        mut goal: impl FnMut(&mut Link) -> Option<T>,
    ) -> Poll<T> {
        loop {
            self.link.advance();
            if let Some(reached) = goal(&mut self.link) {
                return Poll::Ready(reached);
            }
            ready!(self.link.advance_or_register(waker));
        }
    }

    pub(super) fn wait_for<T>(
        &mut self,
        timeout: Duration,
        mut goal: impl FnMut(&mut Link) -> Option<T>,
    ) -> Result<T, TransferError> {
        let Self { link, port, .. } = self;
        let mut deadline = None;
        loop {
            link.advance();
            if let Some(reached) = goal(link) {
                return Ok(reached);
            }
            // Someone who polls in a loop does not pay for the clock.
            if timeout.is_zero() {
                return Err(TransferError::TimedOut);
            }
            let platform = port.context.hca.platform();
            let deadline = deadline.get_or_insert_with(|| Deadline::after(platform, timeout));
            link.sleep(deadline.remaining().ok_or(TransferError::TimedOut)?)?;
        }
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel")
            .field("connection", &self.link.connection)
            .field("detached", &self.detached())
            .finish_non_exhaustive()
    }
}

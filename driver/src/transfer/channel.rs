//! The channel: the calls that start transfers and receive messages on one RC queue pair.

use std::fmt;

use super::Occupancy;
use super::engine::ProgressEngine;
use super::incoming::Loan;
use super::pieces::AtomicOperation;
use super::progress::WaitContext;
use super::waiters::Interest;
use super::waits::BorrowedChannel;
use super::{Descriptor, Pending, ReceiveInPlace, ReceiveInto, Source, Transfer};
use crate::error::TransferError;
use crate::fabric::Connection;
use crate::verbs::access::Writable;
use crate::verbs::{BufferList, Capacity, RegionSlice};

/// A reliable connection (one RC queue pair) for RDMA reads and writes of any size, atomics and
/// messages. See [`ProtectionDomain::channel`](crate::ProtectionDomain::channel).
///
/// **Order.** Transfers take effect, and end, in the order in which they were started. A message
/// arrives after the writes before it, and nothing overtakes a read or an atomic.
///
/// **Progress.** A channel has no thread and no lock, so it works only while the application starts
/// or waits for something on it. Only then does it post the transfers that did not fit in the send
/// queue, and return flow-control credits to the peer. The card serves the peer's reads and writes
/// at all times. To send and receive at once, [`split`](Self::split) it.
///
/// **The end.** Dropping a channel disconnects it at once, so [`flush`](Self::flush) it first. A
/// failure disconnects it too, and messages that have arrived can then still be received. Either
/// way the channel lets go of every buffer.
pub struct Channel {
    pub(super) engine: Box<ProgressEngine>,
    pub(super) context: WaitContext,
    /// The message that was last received in place.
    pub(super) loan: Loan,
}

/// What is ready to be collected from a [`Channel`]. See [`Channel::activity`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activity {
    /// The [oldest](Channel::oldest) detached transfer has ended.
    Transfer,
    /// [`Channel::receive`] would finish at once.
    Message,
}

impl Channel {
    /// Starts an RDMA write of `source` to `offset` in the peer's memory. The transfer ends when
    /// the peer's card has all of the data.
    ///
    /// # Errors
    /// Errors are reported by the returned transfer: [`TransferError::NotWritable`],
    /// [`TransferError::OutOfBounds`], [`TransferError::OffsetOverflow`],
    /// [`TransferError::TooManyDetached`], [`TransferError::ShutDown`], [`TransferError::Post`], or
    /// the reason why the channel has [ended](TransferError::ends_channel).
    pub fn write(&mut self, source: impl Source, to: &Descriptor, offset: u64) -> Transfer<'_> {
        self.borrow().write(source, to, offset)
    }

    /// Starts an RDMA read from `offset` in the peer's memory. It fills each buffer of
    /// `destination` up to that buffer's length.
    ///
    /// # Errors
    /// As for [`write`](Self::write), with [`TransferError::NotReadable`] in place of
    /// `NotWritable`.
    pub fn read(
        &mut self,
        destination: impl Into<BufferList>,
        from: &Descriptor,
        offset: u64,
    ) -> Transfer<'_> {
        self.borrow().read(destination.into(), from, offset)
    }

    /// Like [`read`](Self::read), into part of a memory region.
    ///
    /// # Errors
    /// As for [`read`](Self::read).
    pub fn read_into_region<A: Writable>(
        &mut self,
        destination: RegionSlice<A>,
        from: &Descriptor,
        offset: u64,
    ) -> Transfer<'_> {
        self.borrow().read_into_region(destination, from, offset)
    }

    /// Starts an atomic fetch and add on the 64-bit value at `offset` in the peer's memory, which
    /// must allow [`Atomic`](crate::access::Atomic) access. The sum wraps on overflow.
    /// [`Done::previous_value`](super::Done::previous_value) has what the value was before.
    ///
    /// # Errors
    /// As for [`read`](Self::read) and [`write`](Self::write), and
    /// [`PostError::Misaligned`](crate::PostError::Misaligned) unless the value's address is a
    /// multiple of 8. A descriptor does not say whether it allows atomics. If it does not, the
    /// transfer [fails](TransferError::Failed) and the channel ends.
    pub fn fetch_add(&mut self, at: &Descriptor, offset: u64, addend: u64) -> Transfer<'_> {
        self.borrow().atomic(AtomicOperation::FetchAdd { addend }, at, offset)
    }

    /// Like [`fetch_add`](Self::fetch_add), but replaces the value with `new` if it is `expected`.
    ///
    /// # Errors
    /// As for [`fetch_add`](Self::fetch_add).
    pub fn compare_swap(
        &mut self,
        at: &Descriptor,
        offset: u64,
        expected: u64,
        new: u64,
    ) -> Transfer<'_> {
        self.borrow().atomic(AtomicOperation::CompareSwap { expected, new }, at, offset)
    }

    /// Starts sending a message. The transfer ends when the peer's card has all of the message.
    /// While the peer is slow to receive, the message waits in this channel, and so does every
    /// later transfer. If the peer dies meanwhile, they fail with [`TransferError::PeerLost`].
    ///
    /// # Errors
    /// As for [`write`](Self::write), with [`TransferError::MessageTooLong`] in place of
    /// `NotWritable`, `OutOfBounds` and `OffsetOverflow`.
    pub fn send(&mut self, message: impl Source) -> Transfer<'_> {
        self.borrow().send(message)
    }

    /// Sends a copy of `message`, and returns at once with nothing to wait for or collect. This is
    /// the fastest way to send a short message. If it fails, the channel ends and later calls say so.
    ///
    /// A message of one part goes straight to the card if the peer has room for it, and then nothing
    /// is allocated. Any other waits its turn in the channel, as a detached transfer does.
    ///
    /// # Errors
    /// [`TransferError::MessageTooLong`], [`TransferError::ShutDown`], the reason why the channel
    /// has [ended](TransferError::ends_channel), or [`TransferError::TooManyDetached`] if as many
    /// transfers are waiting as the [limit](super::ChannelBuilder::detached_limit). Then
    /// [`flush`](Self::flush) and try again.
    #[inline]
    pub fn send_silent(&mut self, message: &[u8]) -> Result<(), TransferError> {
        self.borrow().send_silent(message)
    }

    /// Waits for the peer's next message. `None` means that the peer has closed the connection or
    /// [shut down](Self::shutdown) writing; a timeout is [`TransferError::TimedOut`]. Dropping the
    /// wait loses no message.
    ///
    /// A peer that has failed, or has closed with transfers unfinished, gives
    /// [`TransferError::PeerFailed`] or [`TransferError::CutShort`] after its last whole message,
    /// or [`TransferError::Closed`] if it closed in the middle of one.
    /// A peer that has lost power is noticed only with a
    /// [keep-alive](super::ChannelBuilder::keep_alive).
    pub fn receive(&mut self) -> Pending<'_, Option<Vec<u8>>> {
        self.borrow().receive()
    }

    /// Like [`receive`](Self::receive), but lends the message instead of allocating a vector. A
    /// message of one part is read where the card put it. A longer one is assembled in memory that
    /// the channel reuses.
    ///
    /// The message borrows the channel. To send while it is lent, [`split`](Self::split) the channel.
    #[inline]
    pub fn receive_in_place(&mut self) -> ReceiveInPlace<'_> {
        BorrowedChannel::own(&mut *self.engine, &self.context).receive_in_place(&mut self.loan)
    }

    /// Like [`receive`](Self::receive), but copies the message to the start of `destination`, and
    /// gives its length. One that does not fit gives [`TransferError::BufferTooSmall`], and stays
    /// to be received.
    pub fn receive_into<'a>(&'a mut self, destination: &'a mut [u8]) -> ReceiveInto<'a> {
        self.borrow().receive_into(destination)
    }

    /// The oldest transfer that was [detached](Transfer::detach) and has not been collected.
    pub fn oldest(&mut self) -> Option<Transfer<'_>> {
        self.borrow().oldest()
    }

    /// The number of transfers that were [detached](Transfer::detach) and have not been collected.
    pub fn detached(&self) -> usize {
        self.engine.outgoing.detached()
    }

    /// Waits until every transfer has ended, [silent sends](Self::send_silent) too. If any transfer
    /// on this channel has ever failed, the result is the error of the first that did. Detached
    /// transfers remain to be collected with [`oldest`](Self::oldest).
    pub fn flush(&mut self) -> Pending<'_, ()> {
        self.borrow().flush()
    }

    /// Shuts the channel down for writing. The peer's `receive` gives `None` after all that was
    /// started before. This end can still receive and read, but its sends, writes and atomics are
    /// refused as [`TransferError::ShutDown`].
    ///
    /// The result waits as [`flush`](Self::flush) does, and until the peer's card has heard.
    /// Dropping it does not undo the shutdown, and calling this again only waits again. With a peer
    /// of release 50219b0 nothing changes, and it gives [`TransferError::ShutdownUnsupported`].
    #[doc(alias = "half-close")]
    pub fn shutdown(&mut self) -> Pending<'_, ()> {
        self.borrow().shutdown()
    }

    /// Waits until a detached transfer has ended or a message can be received, and collects
    /// neither.
    pub fn activity(&mut self) -> Pending<'_, Activity> {
        Pending::new(self.borrow(), Interest::Activity, |engine| {
            let can_receive = engine.incoming.has_message() || engine.end_of_messages().is_some();
            let transfer = engine.outgoing.oldest_has_ended().then_some(Activity::Transfer);
            transfer.or(can_receive.then_some(Activity::Message)).map(Ok)
        })
    }

    /// The channel's connection, which says who the peer is.
    pub fn connection(&self) -> &Connection {
        &self.engine.connection
    }

    /// The channel's connection, for disconnecting and for waiting until the peer has confirmed
    /// that.
    pub fn connection_mut(&mut self) -> &mut Connection {
        self.engine.prepare_to_close();
        &mut self.engine.connection
    }

    /// How full the channel is.
    pub fn occupancy(&self) -> Occupancy {
        self.engine.occupancy()
    }

    /// The sizes of the channel's queue pair.
    pub fn capacity(&self) -> Capacity {
        self.engine.terms.capacity
    }

    /// The longest message that the peer accepts, in bytes.
    pub fn peer_message_len(&self) -> u32 {
        self.engine.terms.peer_message_len
    }

    #[inline]
    fn borrow(&mut self) -> BorrowedChannel<'_> {
        BorrowedChannel::own(&mut *self.engine, &self.context)
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel")
            .field("connection", &self.engine.connection)
            .field("detached", &self.detached())
            .finish_non_exhaustive()
    }
}

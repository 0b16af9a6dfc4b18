//! The halves of a channel that has been split. They share its engine under a lock, which is never
//! held during a sleep.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::Occupancy;
use super::engine::ProgressEngine;
use super::incoming::Loan;
use super::pieces::AtomicOperation;
use super::progress::WaitContext;
use super::starts::shut_down_writing;
use super::waits::BorrowedChannel;
use super::{Channel, Descriptor, Pending, ReceiveInPlace, ReceiveInto, Source, Transfer};
use crate::error::TransferError;
use crate::platform::sync::lock;
use crate::verbs::access::Writable;
use crate::verbs::{BufferList, RegionSlice};

/// The half of a [`Channel`] that starts transfers. See [`Channel::split`].
///
/// Dropping it [shuts the channel down](Self::shutdown) for writing. Transfers that are still queued
/// then go on only while the other half waits, so [flush](Self::flush) it first.
pub struct SendHalf(Half);

/// The half of a [`Channel`] that receives messages. See [`Channel::split`].
///
/// Once it has been dropped, the calls of the other half throw the peer's messages away.
pub struct ReceiveHalf {
    half: Half,
    loan: Loan,
}

#[derive(Clone)]
struct Half {
    engine: Arc<Mutex<ProgressEngine>>,
    context: WaitContext,
}

impl Channel {
    /// Splits the channel into halves that different tasks or threads can own. Each has its own
    /// waker, and one that is blocked never holds up the other. The channel is disconnected when
    /// both have been dropped.
    ///
    /// Each call of a half takes a lock, which a whole channel does not.
    ///
    /// ```
    /// # use mthca::transfer::Channel;
    /// async fn echo(channel: Channel) -> mthca::Result<()> {
    ///     let (mut sender, mut receiver) = channel.split();
    ///     while let Some(message) = receiver.receive_in_place().await? {
    ///         sender.send(message).await?;
    ///     }
    ///     Ok(sender.shutdown().await?)
    /// }
    /// ```
    #[doc(alias = "into_split")]
    pub fn split(self) -> (SendHalf, ReceiveHalf) {
        let Self { engine, context, loan } = self;
        let half = Half { engine: Arc::new(Mutex::new(*engine)), context };
        (SendHalf(half.clone()), ReceiveHalf { half, loan })
    }
}

impl Half {
    #[inline]
    fn borrow(&self) -> BorrowedChannel<'_> {
        BorrowedChannel::locked(&self.engine, &self.context)
    }
}

impl SendHalf {
    /// As [`Channel::write`].
    pub fn write(&mut self, source: impl Source, to: &Descriptor, offset: u64) -> Transfer<'_> {
        self.0.borrow().write(source, to, offset)
    }

    /// As [`Channel::read`].
    pub fn read(
        &mut self,
        destination: impl Into<BufferList>,
        from: &Descriptor,
        offset: u64,
    ) -> Transfer<'_> {
        self.0.borrow().read(destination.into(), from, offset)
    }

    /// As [`Channel::read_into_region`].
    pub fn read_into_region<A: Writable>(
        &mut self,
        destination: RegionSlice<A>,
        from: &Descriptor,
        offset: u64,
    ) -> Transfer<'_> {
        self.0.borrow().read_into_region(destination, from, offset)
    }

    /// As [`Channel::fetch_add`].
    pub fn fetch_add(&mut self, at: &Descriptor, offset: u64, addend: u64) -> Transfer<'_> {
        self.0.borrow().atomic(AtomicOperation::FetchAdd { addend }, at, offset)
    }

    /// As [`Channel::compare_swap`].
    pub fn compare_swap(
        &mut self,
        at: &Descriptor,
        offset: u64,
        expected: u64,
        new: u64,
    ) -> Transfer<'_> {
        self.0.borrow().atomic(AtomicOperation::CompareSwap { expected, new }, at, offset)
    }

    /// As [`Channel::send`].
    pub fn send(&mut self, message: impl Source) -> Transfer<'_> {
        self.0.borrow().send(message)
    }

    /// As [`Channel::send_silent`].
    ///
    /// # Errors
    /// As for [`Channel::send_silent`].
    pub fn send_silent(&mut self, message: &[u8]) -> Result<(), TransferError> {
        self.0.borrow().send_silent(message)
    }

    /// As [`Channel::oldest`].
    pub fn oldest(&mut self) -> Option<Transfer<'_>> {
        self.0.borrow().oldest()
    }

    /// As [`Channel::detached`].
    pub fn detached(&self) -> usize {
        lock(&self.0.engine).outgoing.detached()
    }

    /// As [`Channel::occupancy`].
    pub fn occupancy(&self) -> Occupancy {
        lock(&self.0.engine).occupancy()
    }

    /// As [`Channel::flush`].
    pub fn flush(&mut self) -> Pending<'_, ()> {
        self.0.borrow().flush()
    }

    /// As [`Channel::shutdown`].
    pub fn shutdown(&mut self) -> Pending<'_, ()> {
        self.0.borrow().shutdown()
    }
}

impl ReceiveHalf {
    /// As [`Channel::receive`].
    pub fn receive(&mut self) -> Pending<'_, Option<Vec<u8>>> {
        self.half.borrow().receive()
    }

    /// As [`Channel::receive_in_place`]. The other half can be used while the message is lent.
    #[inline]
    pub fn receive_in_place(&mut self) -> ReceiveInPlace<'_> {
        self.half.borrow().receive_in_place(&mut self.loan)
    }

    /// As [`Channel::occupancy`].
    pub fn occupancy(&self) -> Occupancy {
        lock(&self.half.engine).occupancy()
    }

    /// As [`Channel::receive_into`].
    pub fn receive_into<'a>(&'a mut self, destination: &'a mut [u8]) -> ReceiveInto<'a> {
        self.half.borrow().receive_into(destination)
    }
}

impl Drop for SendHalf {
    fn drop(&mut self) {
        self.0.borrow().with(shut_down_writing);
    }
}

impl Drop for ReceiveHalf {
    fn drop(&mut self) {
        self.half.borrow().with(|engine| {
            engine.incoming.discard();
            engine.advance();
        });
    }
}

impl fmt::Debug for SendHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendHalf").field("detached", &self.detached()).finish_non_exhaustive()
    }
}

impl fmt::Debug for ReceiveHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveHalf").finish_non_exhaustive()
    }
}

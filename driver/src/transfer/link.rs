//! A channel's queue pair: feeds it, passes its completions on, and shuts it down.

use std::task::{Poll, Waker};
use std::time::Duration;

use super::credits::Credits;
use super::incoming::Incoming;
use super::outgoing::Outgoing;
use crate::error::{Error, PollError, PostError, TransferError, WorkError};
use crate::fabric::Connection;
use crate::verbs::{Completion, CompletionKind, CompletionQueue, Rc, ReceiveQueue, SendQueue};

pub struct Link {
    /// Or why they have gone.
    pub halves: Result<(SendQueue<Rc>, ReceiveQueue<Rc>), TransferError>,
    pub cq: CompletionQueue,
    pub connection: Connection,
    pub credits: Credits,
    pub outgoing: Outgoing,
    pub incoming: Incoming,
    /// Once a receive has failed, no later one is believed: its message would lack a part.
    pub has_gap: bool,
}

impl Link {
    /// Does all that can be done without waiting.
    pub fn advance(&mut self) {
        for _ in 0..self.most_requests() {
            match self.cq.poll().transpose() {
                Some(polled) => self.take(polled),
                None => break,
            }
        }
        self.post();
    }

    /// Takes one completion, or has `waker` woken at the next.
    pub fn advance_or_register(&mut self, waker: &Waker) -> Poll<()> {
        self.cq.poll_or_register(waker).map(|polled| self.take(polled))
    }

    /// Takes one completion, if it comes within `timeout`.
    pub fn sleep(&mut self, timeout: Duration) -> Result<(), TransferError> {
        match self.cq.wait(timeout) {
            Ok(None) => {}
            Ok(Some(done)) => self.take(Ok(done)),
            Err(Error::Poll(error)) => self.take(Err(error)),
            Err(_) => return Err(TransferError::CannotSleep),
        }
        Ok(())
    }

    pub fn post(&mut self) {
        if let Err(error) = self.try_to_post() {
            self.shut_down(TransferError::Post(error));
        }
    }

    fn try_to_post(&mut self) -> Result<(), PostError> {
        let Ok((tx, rx)) = &mut self.halves else {
            while self.incoming.assemble().is_some() {}
            return Ok(());
        };
        while let Some(buffer) = self.incoming.assemble() {
            rx.post(buffer, 0).map_err(|refused| refused.error)?;
            self.credits.replenish();
        }
        tx.batch(|batch| self.outgoing.post(batch, &mut self.credits))
    }

    fn most_requests(&self) -> u32 {
        let sizes = self.halves.as_ref().map(|(tx, _)| tx.capacity());
        sizes.map_or(0, |sizes| sizes.send_depth + sizes.receive_depth)
    }

    fn take(&mut self, polled: Result<Completion, PollError>) {
        if let Err(cause) = polled.map_err(TransferError::Poll).and_then(|done| self.pass_on(done))
        {
            self.shut_down(cause);
        }
    }

    fn pass_on(&mut self, done: Completion) -> Result<(), TransferError> {
        let is_receive =
            matches!(done.kind, CompletionKind::Receive | CompletionKind::WriteReceived);
        if !is_receive {
            self.outgoing.complete(&done);
        }
        let passed = match done.result {
            _ if is_receive && self.has_gap => Ok(()),
            Ok(()) if is_receive => self.receive(done),
            Ok(()) => Ok(()),
            Err(WorkError::Flushed) if self.connection.is_open() => Err(TransferError::Stopped),
            Err(WorkError::Flushed) => Err(TransferError::Closed),
            Err(WorkError::Cancelled) => Err(TransferError::Poll(PollError::DeviceFailed)),
            Err(WorkError::LocalLength) if is_receive => {
                Err(TransferError::BadPeer("a part beyond our limit"))
            }
            Err(error) => Err(TransferError::Aborted(error)),
        };
        self.has_gap |= is_receive && passed.is_err();
        passed
    }

    fn receive(&mut self, done: Completion) -> Result<(), TransferError> {
        let immediate = done.immediate.filter(|_| done.kind == CompletionKind::Receive);
        let (immediate, buffer) =
            immediate.zip(done.into_buffer()).ok_or(TransferError::BadPeer("no header"))?;
        let header = self.credits.account(immediate).map_err(TransferError::BadPeer)?;
        if header.is_part() {
            return self.incoming.add(buffer, header.is_last()).map_err(TransferError::BadPeer);
        }
        let Ok((_, rx)) = &mut self.halves else { return Ok(()) };
        rx.post(buffer, 0).map_err(|refused| TransferError::Post(refused.error))
    }

    /// Drops the queue pair, which tells the peer and brings every request back.
    #[cold]
    fn shut_down(&mut self, mut cause: TransferError) {
        // A card that invents completions cannot keep us here.
        let most = 2 * self.most_requests();
        if self.halves.is_err() {
            return;
        }
        self.halves = Err(cause);
        for _ in 0..most {
            match self.cq.poll() {
                Ok(None) => break,
                // The other queue's flush may have come before the failure that caused it.
                Ok(Some(done)) => match (cause, self.pass_on(done)) {
                    (TransferError::Stopped, Err(found @ TransferError::Aborted(_)))
                    | (_, Err(found @ TransferError::Aborted(WorkError::BadCompletion)))
                    | (_, Err(found @ TransferError::BadPeer(_))) => cause = found,
                    _ => {}
                },
                Err(_) => {}
            }
        }
        self.halves = Err(cause);
        self.outgoing.fail_all(cause);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.shut_down(TransferError::Closed);
    }
}

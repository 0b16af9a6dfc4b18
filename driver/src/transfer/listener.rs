//! Accepting channels.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::builder::read_greeting;
use super::{Channel, ChannelBuilder, Opening};
use crate::error::{Error, Result};
use crate::fabric::{ConnectionRequest, Listener, Service, block_on};
use crate::verbs::Rc;

/// Requests that have been accepted, and that the peers have yet to confirm.
const MOST_OPENING: usize = 64;

/// Accepts every peer that asks for a channel, but only while [`wait`](Self::wait) or
/// [`next_channel`](Self::next_channel) runs. Up to 64 can be opening at once. One that is slow, fails
/// or speaks something else holds up no other, and is not reported.
#[must_use = "dropping it ends the listening"]
pub struct ChannelListener {
    listener: Listener<Rc>,
    opening: Vec<Opening>,
    settings: ChannelBuilder,
}

impl ChannelBuilder {
    /// Listens as [`Port::listen`](crate::Port::listen) does.
    ///
    /// # Errors
    /// [`Error::ServiceInUse`], and as for [`start_connecting`](Self::start_connecting).
    pub fn listen(&self, service: impl Into<Service>) -> Result<ChannelListener> {
        self.check()?;
        let listener = self.port.listen(service)?;
        Ok(ChannelListener { listener, opening: Vec::new(), settings: self.clone() })
    }
}

impl ChannelListener {
    /// What it answers to, with the port number that 0 has become.
    pub fn service(&self) -> Service {
        self.listener.service()
    }

    /// Finishes with the next channel. Dropping the future loses none.
    ///
    /// # Errors
    /// The [common ones](Error#common-errors), such as [`Error::Exhausted`] if there is no room for a
    /// channel. That peer is then rejected. Unless the card has failed, the listener goes on.
    pub async fn next_channel(&mut self) -> Result<Channel> {
        poll_fn(|context| self.poll_accept(context)).await
    }

    /// Sleeps until there is a channel and returns it, or returns `None` after `timeout`.
    ///
    /// # Errors
    /// As for [`next_channel`](Self::next_channel).
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Channel>> {
        let port = self.settings.port.clone();
        let poll = |waker: &_| self.poll_accept(&mut Context::from_waker(waker));
        block_on(port.context.hca.platform(), timeout, poll)?.transpose()
    }

    fn poll_accept(&mut self, context: &mut Context<'_>) -> Poll<Result<Channel>> {
        let mut index = 0;
        loop {
            while let Some(opening) = self.opening.get_mut(index) {
                let Poll::Ready(opened) = Pin::new(opening).poll(context) else {
                    index += 1;
                    continue;
                };
                drop(self.opening.remove(index));
                match opened {
                    Ok(channel) => return Poll::Ready(Ok(channel)),
                    Err(error @ Error::Command(_)) => return Poll::Ready(Err(error)),
                    Err(error) => tracing::debug!(%error, "a peer did not open its channel"),
                }
            }
            if self.opening.len() == MOST_OPENING {
                return Poll::Pending;
            }
            let request = ready!(pin!(self.listener.next_request()).poll(context))?;
            self.answer(request)?;
        }
    }

    fn answer(&mut self, request: ConnectionRequest<Rc>) -> Result<()> {
        if read_greeting(request.private_data()).is_err() {
            return request.reject(b"this service takes mthca channels, version 1");
        }
        self.settings.pkey_index = request.pkey_index();
        match self.settings.open(|qp, options| request.start_accepting(qp, options)) {
            Ok(opening) => self.opening.push(opening),
            // The peer has given up.
            Err(Error::Rejected { .. }) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl fmt::Debug for ChannelListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChannelListener").field(&self.service()).finish()
    }
}

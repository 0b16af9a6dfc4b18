//! Connecting a queue pair to a peer whose numbers are known.

use std::net::Ipv6Addr;

use mthca_abi::card::qp::Service;

use super::options::Terms;
use super::wiring::{Remote, Wiring};
use super::{ConnectOptions, QueuePair, ReceiveQueue, SendQueue};
use crate::error::Result;
use crate::platform::sync::lock;
use crate::verbs::{Connected, Port};

/// What a peer needs to know to connect to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Endpoint {
    /// Its port's LID.
    pub lid: u16,
    /// Its port's GID, which only a [global route](ConnectOptions::global_route) needs.
    pub gid: Ipv6Addr,
    /// Its number.
    pub queue_pair: u32,
    /// The sequence number of the first packet that it will send.
    pub psn: u32,
}

impl Endpoint {
    /// From numbers that the peer has passed on. Its [`gid`](Self::gid) is zero until it is set.
    pub fn new(lid: u16, queue_pair: u32, psn: u32) -> Self {
        Self { lid, gid: Ipv6Addr::UNSPECIFIED, queue_pair, psn }
    }

    /// The same with a GID.
    #[must_use]
    pub fn with_gid(self, gid: Ipv6Addr) -> Self {
        Self { gid, ..self }
    }
}

impl<T: Connected> QueuePair<T> {
    /// Connects with the default [`ConnectOptions`] to an endpoint that was learnt by other means.
    /// [`connect_to`](Self::connect_to) needs only an address.
    ///
    /// # Errors
    /// As for [`connect_with`](Self::connect_with).
    pub fn connect(self, peer: Endpoint) -> Result<(SendQueue<T>, ReceiveQueue<T>)> {
        self.connect_with(peer, &ConnectOptions::default())
    }

    /// Points the queue pair at `peer`, and splits it into halves that can go to different threads.
    ///
    /// Nothing is sent: the peer connects by itself, and should have before the first request's
    /// retries run out. The queue pair lives until both halves are dropped.
    ///
    /// # Errors
    /// [`Error::OverLimit`](crate::Error::OverLimit) or [`Error::Invalid`](crate::Error::Invalid)
    /// for an attribute out of range. The queue pair is then dropped, and its receives complete as
    /// cancelled.
    pub fn connect_with(
        self,
        peer: Endpoint,
        options: &ConnectOptions,
    ) -> Result<(SendQueue<T>, ReceiveQueue<T>)> {
        let (wiring, port) = (self.wiring(), self.port());
        let terms = self.terms(options)?;
        let global = options.global_route.map(|route| (peer.gid, route));
        let path = options.path.redirected(peer.lid, global);
        let remote = Remote { path, queue_pair: peer.queue_pair, psn: peer.psn };
        wiring.start_receiving(port, &remote, &terms)?;
        wiring.start_sending(self.psn, &terms)?;
        Ok(self.split(terms.read_depth))
    }

    pub(crate) fn port(&self) -> &Port {
        &self.send.shared.port
    }

    pub(crate) fn terms(&self, options: &ConnectOptions) -> Result<Terms> {
        options.terms(&self.port().context.hca.limits, T::SERVICE == Service::Rc)
    }

    pub(crate) fn wiring(&self) -> Wiring {
        Wiring::new(&self.send.shared, self.psn)
    }

    /// Has `tie` dropped just before the queue pair is reset or destroyed.
    pub(crate) fn tie(&self, tie: Box<dyn Send>) {
        *lock(&self.send.shared.tie) = Some(tie);
    }

    /// The halves of one that has been connected.
    pub(crate) fn split(mut self, read_depth: u8) -> (SendQueue<T>, ReceiveQueue<T>) {
        self.send.bounds.reads = read_depth > 0;
        (self.send, self.receive)
    }
}

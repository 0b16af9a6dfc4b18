//! Listening for connections, and answering a request for one.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use mthca_abi::card::qp;
use mthca_abi::wire::cm::reason;
use mthca_abi::wire::header::Transport;

use super::{Connecting, Connection};
use crate::error::{Error, Result, within};
use crate::fabric::Service;
use crate::fabric::cm::{Listening, Offer, padded};
use crate::fabric::member::Member;
use crate::fabric::promise::block_on;
use crate::platform::Signal;
use crate::verbs::{ConnectOptions, Connected, Port, QueuePair, ReceiveQueue, SendQueue};

const DEFAULT_BACKLOG: usize = 128;
const LARGEST_BACKLOG: usize = 1 << 16;

/// Takes requests for connections of transport `T`. Dropping it rejects those in its backlog.
///
/// Its file descriptor is readable for as long as there is a request to take.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
/// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
/// port.set_ip_address([192, 0, 2, 1].into(), TIMEOUT)?;
/// let mut listener = port.listen(7471)?;
/// # let options = mthca::ConnectOptions::new().private_data(b"v1");
/// # let client = pd.rc_queue_pair(&port, &cq).build()?.start_connecting("192.0.2.1:7471", &options)?;
/// while let Some(request) = listener.wait(TIMEOUT)? {
///     if !request.private_data().starts_with(b"v1") {
///         request.reject(b"unknown version")?;
///         continue;
///     }
///     let mut qp = pd.rc_queue_pair(&port, &cq).build()?;
///     qp.receive_queue().post(pd.buffer(4096)?, 1)?;
///     let (tx, rx, connection) = request.accept(qp)?;
/// #   return client.wait().map(drop);
/// }
/// # unreachable!() }
/// ```
#[must_use = "dropping it ends the listening"]
pub struct Listener<T> {
    service: Service,
    service_id: u64,
    signal: Arc<Signal>,
    port: Port,
    transport: PhantomData<T>,
}

/// A peer's request for a connection. Dropping it rejects it.
pub struct ConnectionRequest<T> {
    offer: Offer,
    port: Port,
    transport: PhantomData<T>,
}

impl Port {
    /// Listens at a port number of [our IP address](Self::set_ip_address), or at a [`Service::Id`].
    /// Up to 128 requests wait to be taken, and any more are rejected. `T` is [`Rc`](crate::Rc) or
    /// [`Uc`](crate::Uc), as in `port.listen::<Rc>(7471)`.
    ///
    /// # Errors
    /// [`Error::ServiceInUse`].
    pub fn listen<T: Connected>(&self, service: impl Into<Service>) -> Result<Listener<T>> {
        self.listen_with_backlog(service, DEFAULT_BACKLOG)
    }

    /// As [`listen`](Self::listen), with room for `backlog` requests.
    ///
    /// # Errors
    /// [`Error::ServiceInUse`], and [`Error::Invalid`] or [`Error::OverLimit`] for a backlog outside
    /// 1 to 65,536.
    pub fn listen_with_backlog<T: Connected>(
        &self,
        service: impl Into<Service>,
        backlog: usize,
    ) -> Result<Listener<T>> {
        if within("a backlog", backlog, LARGEST_BACKLOG)? == 0 {
            return Err(Error::Invalid("a backlog of 0"));
        }
        let (wanted, signal) = (service.into(), Arc::new(Signal::new()?));
        let transport = if T::SERVICE == qp::Service::Rc { Transport::Rc } else { Transport::Uc };
        let service = Member::of(self).with(|node| {
            let service = node.cm.services.claim(wanted, T::SERVICE)?;
            let (signal, offers) = (Arc::clone(&signal), Default::default());
            let listening = Listening { service, transport, backlog, offers, signal, waker: None };
            node.cm.services.listen(service.id(T::SERVICE), listening);
            Ok(service)
        })?;
        let service_id = service.id(T::SERVICE);
        Ok(Listener { service, service_id, signal, port: self.clone(), transport: PhantomData })
    }
}

impl<T: Connected> Listener<T> {
    /// What it answers to, with the port number that 0 has become.
    pub fn service(&self) -> Service {
        self.service
    }

    /// The oldest request, if there is one.
    ///
    /// # Errors
    /// [`Error::DeviceFailed`].
    pub fn poll(&mut self) -> Result<Option<ConnectionRequest<T>>> {
        self.take(None)
    }

    /// Sleeps until there is a request and returns it, or returns `None` after `timeout`.
    ///
    /// # Errors
    /// As for [`poll`](Self::poll).
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<ConnectionRequest<T>>> {
        let platform = self.port.context.hca.platform();
        block_on(platform, timeout, |waker| self.poll_next(waker))?.transpose()
    }

    /// Finishes with the next request. Dropping the future loses none.
    ///
    /// # Errors
    /// As for [`poll`](Self::poll).
    pub async fn next_request(&mut self) -> Result<ConnectionRequest<T>> {
        let this = &mut *self;
        poll_fn(move |context| this.poll_next(context.waker())).await
    }

    fn poll_next(&self, waker: &Waker) -> Poll<Result<ConnectionRequest<T>>> {
        self.take(Some(waker.clone())).transpose().map_or(Poll::Pending, Poll::Ready)
    }

    /// If there is no request, `waker` is woken at the next.
    fn take(&self, mut waker: Option<Waker>) -> Result<Option<ConnectionRequest<T>>> {
        let offer = Member::of(&self.port).with(|node| {
            let offer = node.cm.next_offer(self.service_id);
            if let (None, Some(listening)) = (&offer, node.cm.services.listener(self.service_id)) {
                // The earlier one is dropped outside the lock.
                std::mem::swap(&mut listening.waker, &mut waker);
            }
            Ok(offer)
        })?;
        let port = self.port.clone();
        Ok(offer.map(|offer| ConnectionRequest { offer, port, transport: PhantomData }))
    }
}

impl<T: Connected> ConnectionRequest<T> {
    /// The peer's [private data](ConnectOptions::private_data), padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.offer.private_data
    }

    /// The GID of the peer's port.
    pub fn peer_gid(&self) -> Ipv6Addr {
        self.offer.route.record.destination_gid.into()
    }

    /// The IP address and port number that it claims, if it asked for ours.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.offer.peer_ip.map(SocketAddr::V4)
    }

    /// The [P_Key index](crate::QueuePairBuilder::pkey_index) that a queue pair needs to accept it.
    pub fn pkey_index(&self) -> u16 {
        self.offer.route.agent.pkey_index
    }

    /// Connects `qp` to the peer with the default [`ConnectOptions`], and waits for the peer to
    /// confirm. Post the receives for its first messages beforehand.
    ///
    /// # Errors
    /// As for [`start_accepting`](Self::start_accepting) and [`Connecting::wait`].
    pub fn accept(self, qp: QueuePair<T>) -> Result<(SendQueue<T>, ReceiveQueue<T>, Connection)> {
        self.start_accepting(qp, &ConnectOptions::default())?.wait()
    }

    /// Begins to accept, and returns at once.
    ///
    /// # Errors
    /// [`Error::Rejected`] if the peer has given up, [`Error::Invalid`] for a queue pair of another
    /// port or partition, and [`Error::OverLimit`] for an option out of range. The request is then
    /// rejected and the queue pair dropped.
    pub fn start_accepting(
        self,
        qp: QueuePair<T>,
        options: &ConnectOptions,
    ) -> Result<Connecting<T>> {
        if !Arc::ptr_eq(Member::of(qp.port()), Member::of(&self.port)) {
            return Err(Error::Invalid("accepting with a queue pair of another port"));
        }
        let private_data = padded(&options.private_data)?;
        Connecting::start(qp, options, |own, node| {
            let local = &mut node.local;
            if local.pkey_index(local.pkey(own.wiring.pkey_index)) != Some(self.pkey_index()) {
                return Err(Error::Invalid("accepting with a queue pair of another partition"));
            }
            node.cm.accept(self.offer.id, own, private_data, local).map(|()| self.offer.id)
        })
    }

    /// Gives the peer an [`Error::Rejected`] with `private_data`.
    ///
    /// # Errors
    /// [`Error::OverLimit`] for more than 148 bytes. The request is then rejected without them.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        padded::<148>(private_data).map(|data| self.refuse(&data))
    }
}

impl<T> ConnectionRequest<T> {
    fn refuse(&self, data: &[u8]) {
        Member::of(&self.port)
            .visit(|node| node.cm.reject(self.offer.id, reason::CONSUMER, data, &mut node.local));
    }
}

impl<T> Drop for ConnectionRequest<T> {
    fn drop(&mut self) {
        self.refuse(&[]);
    }
}

impl<T> Drop for Listener<T> {
    fn drop(&mut self) {
        Member::of(&self.port)
            .visit(|node| node.cm.stop_listening(self.service_id, &mut node.local));
    }
}

impl<T> AsRawFd for Listener<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl<T> AsFd for Listener<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

impl<T> fmt::Debug for Listener<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.service).finish()
    }
}

impl<T: Connected> fmt::Debug for ConnectionRequest<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionRequest")
            .field("peer_gid", &self.peer_gid())
            .finish_non_exhaustive()
    }
}

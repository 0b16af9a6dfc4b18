//! Listening for connection requests (REQs), and accepting or rejecting them.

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
use mthca_abi::wire::header::BthTransport;

use super::{Connecting, Connection};
use crate::error::{Error, Result, Service, within};
use crate::fabric::qp1::cm::{Backlog, ListenEntry, ReceivedReq, pad_private_data};
use crate::fabric::qp1::gsi_handle::GsiHandle;
use crate::hca::{Counted, HandleKind};
use crate::platform::Signal;
use crate::verbs::{ConnectOptions, Connected, Port, QueuePair, ReceiveQueue, SendQueue};
use crate::wake::{Waiter, block_on};

const DEFAULT_BACKLOG: usize = 128;
const MAX_BACKLOG: usize = 1 << 16;

/// Receives connection requests for transport `T`, like a listening `rdma_cm_id`.
///
/// The listener's file descriptor is readable for as long as there is a request to take. Dropping
/// the listener rejects the requests in its backlog.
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
    waiter: Arc<Waiter>,
    port: Port,
    transport: PhantomData<T>,
    _counted: Option<Counted>,
}

/// A peer's connection request (REQ), to be accepted or rejected. Dropping it rejects the
/// connection.
#[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
pub struct ConnectionRequest<T> {
    pub(super) req: ReceivedReq,
    pub(super) port: Port,
    transport: PhantomData<T>,
}

impl Port {
    /// Listens for connections at a port number of the port's [IP address](Self::set_ip_address),
    /// or at a [`Service::Id`]. Port number 0 picks a free one.
    ///
    /// Up to 128 requests wait to be taken, and any more are rejected. `T` is [`Rc`](crate::Rc) or
    /// [`Uc`](crate::Uc), as in `port.listen::<Rc>(7471)`.
    ///
    /// # Errors
    /// [`Error::ServiceInUse`].
    #[doc(alias = "rdma_listen", alias = "rdma_bind_addr")]
    pub fn listen<T: Connected>(&self, service: impl Into<Service>) -> Result<Listener<T>> {
        self.listen_with_backlog(service, DEFAULT_BACKLOG)
    }

    /// As [`listen`](Self::listen), with room for `backlog` requests.
    ///
    /// # Errors
    /// [`Error::ServiceInUse`], and [`Error::Invalid`] or [`Error::OverLimit`] for a backlog
    /// outside 1 to 65,536.
    #[doc(alias = "rdma_listen")]
    pub fn listen_with_backlog<T: Connected>(
        &self,
        service: impl Into<Service>,
        backlog: usize,
    ) -> Result<Listener<T>> {
        if within("a backlog", backlog, MAX_BACKLOG)? == 0 {
            return Err(Error::Invalid("a backlog of 0"));
        }
        let (wanted, signal) = (service.into(), Arc::new(Signal::new()?));
        let waiter = Arc::new(Waiter::default());
        let transport =
            if T::SERVICE == qp::ServiceType::Rc { BthTransport::Rc } else { BthTransport::Uc };
        let service = GsiHandle::of(self).try_with(|gsi| {
            let service = gsi.cm.services.find_free(wanted, T::SERVICE)?;
            let entry = ListenEntry {
                service,
                transport,
                max_backlog: backlog,
                backlog: Backlog::default(),
                signal: Arc::clone(&signal),
                waiter: Arc::clone(&waiter),
            };
            gsi.cm.services.add_listener(service.id(T::SERVICE), entry);
            Ok(service)
        })?;
        let service_id = service.id(T::SERVICE);
        Ok(Listener {
            service,
            service_id,
            signal,
            waiter,
            port: self.clone(),
            transport: PhantomData,
            _counted: self.context.count(HandleKind::Listener),
        })
    }
}

impl<T: Connected> Listener<T> {
    /// The service that is listened at. If port number 0 was asked for, this has the number picked.
    #[doc(alias = "rdma_get_src_port")]
    pub fn service(&self) -> Service {
        self.service
    }

    /// Takes the oldest request from the backlog, if there is one, without blocking.
    ///
    /// # Errors
    /// [`Error::DeviceFailed`].
    pub fn poll(&mut self) -> Result<Option<ConnectionRequest<T>>> {
        self.take()
    }

    /// Sleeps until there is a request and returns it, or returns `None` after `timeout`.
    ///
    /// # Errors
    /// As for [`poll`](Self::poll).
    #[doc(alias = "rdma_get_request", alias = "rdma_get_cm_event")]
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<ConnectionRequest<T>>> {
        let platform = self.port.context.hca.platform();
        block_on(platform, timeout, |waker| self.poll_next(waker))?.transpose()
    }

    /// Waits for the next request. Dropping the future loses no request.
    ///
    /// # Errors
    /// As for [`poll`](Self::poll).
    pub async fn next_request(&mut self) -> Result<ConnectionRequest<T>> {
        let this = &mut *self;
        poll_fn(move |context| this.poll_next(context.waker())).await
    }

    fn poll_next(&self, waker: &Waker) -> Poll<Result<ConnectionRequest<T>>> {
        let take = || self.take().transpose();
        self.waiter.poll(waker, &self.port.context.hca.wake_queue, take)
    }

    fn take(&self) -> Result<Option<ConnectionRequest<T>>> {
        let req = GsiHandle::of(&self.port).try_with(|gsi| Ok(gsi.cm.take_req(self.service_id)))?;
        let port = self.port.clone();
        Ok(req.map(|req| ConnectionRequest { req, port, transport: PhantomData }))
    }
}

impl<T: Connected> ConnectionRequest<T> {
    /// The peer's [private data](ConnectOptions::private_data), padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.req.private_data
    }

    /// The GID of the peer's port.
    pub fn peer_gid(&self) -> Ipv6Addr {
        self.req.route.record.dgid.into()
    }

    /// The IP address and port number that the peer claims to have, if it is connecting to an IP
    /// address.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.req.peer_ip.map(SocketAddr::V4)
    }

    /// The [P_Key index](crate::QueuePairBuilder::pkey_index) that a queue pair needs in order to
    /// accept this request.
    ///
    /// A queue pair that was given no index can accept requests in
    /// [the port's partition](Port::partition), and in the partition of the P_Key table's entry 0.
    pub fn pkey_index(&self) -> u16 {
        self.req.route.remote_gsi.pkey_index
    }

    /// Connects `qp` to the peer with the default [`ConnectOptions`], and waits for the peer to
    /// confirm. Post the receives for the peer's first messages beforehand.
    ///
    /// # Errors
    /// As for [`start_accepting`](Self::start_accepting) and [`Connecting::wait`].
    #[doc(alias = "rdma_accept")]
    pub fn accept(self, qp: QueuePair<T>) -> Result<(SendQueue<T>, ReceiveQueue<T>, Connection)> {
        self.start_accepting(qp, &ConnectOptions::default())?.wait()
    }

    /// Starts to accept with `qp` and `options`, and returns without waiting for the peer to
    /// confirm.
    ///
    /// If the [MTU](ConnectOptions::mtu) of `options` is lower than the request's, the peer is told
    /// to lower its own. A peer that cannot, such as Linux, is rejected.
    ///
    /// # Errors
    /// [`Error::Rejected`] if the peer has given up, [`Error::Invalid`] for a queue pair of another
    /// port or partition, and [`Error::OverLimit`] for an option out of range. The request is then
    /// rejected and the queue pair dropped.
    #[doc(alias = "rdma_accept")]
    pub fn start_accepting(
        self,
        qp: QueuePair<T>,
        options: &ConnectOptions,
    ) -> Result<Connecting<T>> {
        if !Arc::ptr_eq(GsiHandle::of(qp.port()), GsiHandle::of(&self.port)) {
            return Err(Error::Invalid("accepting with a queue pair of another port"));
        }
        let private_data = pad_private_data(&options.private_data)?;
        Connecting::start(qp, options, |qp, gsi| {
            let id = self.req.local_id;
            self.req.pkey_index_for(&qp.modifier, gsi.port.partitions())?;
            gsi.cm.accept(id, qp, private_data, &gsi.port, &mut gsi.timers, &mut gsi.mads)?;
            Ok(id)
        })
    }

    /// Rejects the request (with a REJ). The peer gets an [`Error::Rejected`] with `private_data`.
    ///
    /// # Errors
    /// [`Error::OverLimit`] for more than 148 bytes of private data. The request is then rejected
    /// without any.
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        pad_private_data::<148>(private_data)
            .map(|data| self.send_rej(reason::CONSUMER_DEFINED, &data))
    }

    /// Rejects the request because this end cannot make a queue pair for it.
    pub(crate) fn reject_for_lack_of_resources(self) {
        self.send_rej(reason::NO_RESOURCES, &[]);
    }
}

impl<T> ConnectionRequest<T> {
    /// Does nothing if the request has been accepted or rejected already.
    fn send_rej(&self, reason: u16, data: &[u8]) {
        GsiHandle::of(&self.port).with(|gsi| {
            gsi.cm.reject(
                self.req.local_id,
                reason,
                data,
                &gsi.port,
                &mut gsi.timers,
                &mut gsi.mads,
            )
        });
    }
}

impl<T> Drop for ConnectionRequest<T> {
    fn drop(&mut self) {
        self.send_rej(reason::CONSUMER_DEFINED, &[]);
    }
}

impl<T> Drop for Listener<T> {
    fn drop(&mut self) {
        GsiHandle::of(&self.port).with(|gsi| {
            gsi.cm.stop_listening(self.service_id, &gsi.port, &mut gsi.timers, &mut gsi.mads)
        });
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

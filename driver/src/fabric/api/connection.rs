//! Connecting a queue pair by address through the connection manager (CM), and the resulting
//! connection.

use std::fmt;
use std::future::poll_fn;
use std::net::{Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use crate::error::{Address, Error, Result, ToAddress};
use crate::fabric::qp1::cm::{
    CloseReason, CmEvents, ConnParams, DreqData, LocalQp, PeerClose, ReqParams, req_private_data,
};
use crate::fabric::qp1::gsi::Gsi;
use crate::fabric::qp1::gsi_handle::GsiHandle;
use crate::platform::sync::lock;
use crate::verbs::{ConnectOptions, Connected, Mtu, Port, QueuePair, ReceiveQueue, SendQueue};
use crate::wake::block_on;

/// The service loop enforces the CM's deadlines. A blocking call gives up by itself after this much
/// more time, in case a firmware command is holding the service loop up.
const GRACE: Duration = Duration::from_secs(90);

/// A connection whose handshake is under way.
///
/// The card's service thread does the work. [`wait`](Self::wait) for the result, or `.await` it.
/// Dropping this value cancels the handshake and drops the queue pair.
#[must_use]
pub struct Connecting<T> {
    /// `None` once the result has been taken.
    qp: Option<QueuePair<T>>,
    cm_id: CmIdRef,
    timeout: Duration,
}

/// A connection that the connection manager (CM) has established, like a connected `rdma_cm_id`.
///
/// The connection lasts until either end [disconnects](Self::disconnect), or drops or resets its
/// queue pair. The other end's queue pair then goes to the error state, which flushes its receives,
/// and that end gets a [`QueuePairEvent::Disconnected`](crate::QueuePairEvent::Disconnected).
/// Dropping this handle does not end the connection.
///
/// As with TCP, nothing is sent while a connection is idle. If the peer has died, the next RC
/// request fails with [`WorkError::RetryExceeded`](crate::WorkError::RetryExceeded).
#[doc(alias = "rdma_cm_id")]
pub struct Connection {
    params: ConnParams,
    /// Kept here once known, as `CmEvents::closed` gives its result only once.
    close_reason: Option<CloseReason>,
    /// The time of the alarm that was set last.
    alarm: Duration,
    cm_id: CmIdRef,
}

/// The application's reference to a connection in its port's connection manager.
#[derive(Clone)]
struct CmIdRef {
    local_id: u32,
    events: Arc<CmEvents>,
    port: Port,
}

/// Ends a connection when dropped. The queue pair owns it, and drops it just before being reset, so
/// the connection manager never modifies a queue pair that is no longer its own.
struct CmGuard {
    local_id: u32,
    gsi: Arc<GsiHandle>,
}

impl<T: Connected> QueuePair<T> {
    /// Connects to a [`Listener`](crate::Listener), or to a program on Linux's rdma_cm, with the
    /// default [`ConnectOptions`]. Post the receives for the peer's first messages beforehand.
    ///
    /// This does the work of `rdma_resolve_addr`, `rdma_resolve_route` and `rdma_connect`, and
    /// returns when the connection is established.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// port.set_ip_address([192, 0, 2, 1].into(), TIMEOUT)?;
    /// # let (mut listener, served) = (port.listen(7471)?, pd.rc_queue_pair(&port, &cq).build()?);
    /// # let server = std::thread::spawn(move || listener.wait(TIMEOUT)?.unwrap().accept(served));
    /// let qp = pd.rc_queue_pair(&port, &cq).build()?;
    /// let (tx, rx, mut connection) = qp.connect_to("192.0.2.1:7471")?;
    /// connection.disconnect()?;
    /// # assert!(!server.join().unwrap()?.2.is_open());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`start_connecting`](Self::start_connecting) and [`Connecting::wait`].
    #[doc(alias = "rdma_connect", alias = "rdma_resolve_addr")]
    pub fn connect_to(
        self,
        address: impl ToAddress,
    ) -> Result<(SendQueue<T>, ReceiveQueue<T>, Connection)> {
        self.start_connecting(address, &ConnectOptions::default())?.wait()
    }

    /// Starts to connect to `address` with `options`, and returns without waiting for the
    /// handshake.
    ///
    /// # Errors
    /// | Error | Cause |
    /// |---|---|
    /// | [`Error::BadAddress`] | `address` is not a valid address. |
    /// | [`Error::NoIpAddress`] | `address` is an IP address, and the local port has [none](Port::set_ip_address). |
    /// | [`Error::Invalid`] | `address` is an IP address, and the queue pair is outside the [chosen partition](Port::set_partition). |
    /// | [`Error::OverLimit`] | An option is out of range. |
    ///
    /// The queue pair is then dropped, and its receives complete as cancelled.
    #[doc(alias = "rdma_connect")]
    pub fn start_connecting(
        self,
        address: impl ToAddress,
        options: &ConnectOptions,
    ) -> Result<Connecting<T>> {
        let address = address.to_address()?;
        Connecting::start(self, options, |qp, gsi| {
            let (own_ip, partitions) = (gsi.ip_address(), gsi.port.partitions());
            if let (Address::Ip(_), Some(index)) = (address, qp.modifier.pkey_index)
                && !partitions.allows(partitions.pkey(index))
            {
                return Err(Error::Invalid("a queue pair outside its IP address's partition"));
            }
            let params = ReqParams {
                address,
                service_id: address.service().id(T::SERVICE),
                private_data: req_private_data(
                    address,
                    &options.private_data,
                    (own_ip, None),
                    &gsi.port,
                )?,
                attrs: qp.attrs,
            };
            Ok(gsi.cm.connect(params, qp, &mut gsi.arp, &gsi.port, &mut gsi.timers, &mut gsi.mads))
        })
    }
}

impl<T: Connected> Connecting<T> {
    /// Hands `qp` to the connection manager. `begin` runs under the port's lock, starts either side
    /// of the handshake, and returns the connection's local ID.
    pub(super) fn start(
        qp: QueuePair<T>,
        options: &ConnectOptions,
        begin: impl FnOnce(LocalQp, &mut Gsi) -> Result<u32>,
    ) -> Result<Self> {
        let (timeout, port) = (options.timeout, qp.port().clone());
        let events = Arc::new(CmEvents::default());
        let attrs = qp.qp_attrs(options)?;
        let local =
            LocalQp { modifier: qp.modifier(), attrs, timeout, events: Arc::clone(&events) };
        let gsi = Arc::clone(GsiHandle::of(&port));
        let local_id = gsi.try_with(|gsi| begin(local, gsi))?;
        qp.set_cm_guard(Box::new(CmGuard { local_id, gsi }));
        Ok(Self { qp: Some(qp), cm_id: CmIdRef { local_id, events, port }, timeout })
    }

    /// Sleeps until the connection is established or has failed, which happens within its
    /// [timeout](ConnectOptions::timeout).
    ///
    /// # Errors
    /// | Error | Cause |
    /// |---|---|
    /// | [`Error::LinkDown`], [`Error::NoSubnetManager`] | The port is not active, or no subnet administrator answers. |
    /// | [`Error::UnknownAddress`], [`Error::UnknownGid`] | No port has that IP address or GID. |
    /// | [`Error::NotInPartition`] | The port is not in its [partition](Port::set_partition). |
    /// | [`Error::Administrator`] | The subnet administrator has refused the path. |
    /// | [`Error::NobodyListening`] | The peer's port has no such service. |
    /// | [`Error::Rejected`] | The peer has rejected the connection (with a REJ). |
    /// | [`Error::Unanswered`] | The peer has the request, but its application has neither accepted nor rejected it. |
    /// | [`Error::PeerLost`] | The peer's port does not respond. |
    /// | [`Error::OverLimit`] | This end accepts with a lower [MTU](ConnectOptions::mtu), and the peer does not lower its own. |
    ///
    /// The queue pair is then dropped, and its receives complete as flushed or cancelled.
    #[doc(alias = "RDMA_CM_EVENT_ESTABLISHED")]
    pub fn wait(mut self) -> Result<(SendQueue<T>, ReceiveQueue<T>, Connection)> {
        let hca = Arc::clone(&self.cm_id.port.context.hca);
        let waited = self.timeout.saturating_add(GRACE);
        block_on(hca.platform(), waited, |waker| self.poll_established(waker))?
            .unwrap_or(Err(Error::PeerLost { waited }))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.cm_id.events.established.is_set()
    }

    fn poll_established(&mut self, waker: &Waker) -> Poll<<Self as Future>::Output> {
        let Some(qp) = self.qp.take() else {
            return Poll::Ready(Err(Error::Invalid("polling a future that has finished")));
        };
        let Poll::Ready(result) =
            self.cm_id.events.established.poll(waker, &self.cm_id.port.context.hca.wake_queue)
        else {
            self.qp = Some(qp);
            return Poll::Pending;
        };
        Poll::Ready(result.map(|params| {
            let (tx, rx) = qp.split(params.attrs.max_rd_atomic);
            (
                tx,
                rx,
                Connection {
                    params,
                    close_reason: None,
                    alarm: Duration::ZERO,
                    cm_id: self.cm_id.clone(),
                },
            )
        }))
    }
}

impl<T> Drop for Connecting<T> {
    fn drop(&mut self) {
        self.cm_id.events.established.forget_waker();
    }
}

impl<T> Unpin for Connecting<T> {}

impl<T: Connected> Future for Connecting<T> {
    type Output = Result<(SendQueue<T>, ReceiveQueue<T>, Connection)>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_established(context.waker())
    }
}

impl Connection {
    /// The private data of the peer's request (REQ) or acceptance (REP), padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.params.private_data
    }

    /// The GID of the peer's port.
    pub fn peer_gid(&self) -> Ipv6Addr {
        self.params.peer_gid
    }

    /// The peer's IP address and port number, if the connection was made to an IP address.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.params.peer_ip.map(SocketAddr::V4)
    }

    /// This end's IP address and port number, if the connection was made to an IP address.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.params.local_ip.map(SocketAddr::V4)
    }

    /// The path MTU: the largest payload of the connection's packets.
    #[doc(alias = "path_mtu")]
    pub fn mtu(&self) -> Mtu {
        self.params.attrs.mtu.unwrap_or(Mtu::Bytes256)
    }

    /// The initiator depth: how many RDMA reads and atomics this end may have outstanding, as
    /// agreed with the peer. The card rounds this down to a power of two.
    #[doc(alias = "initiator_depth", alias = "max_rd_atomic")]
    pub fn read_depth(&self) -> u32 {
        self.params.attrs.max_rd_atomic.into()
    }

    /// The responder resources: how many of the peer's RDMA reads and atomics this end has agreed
    /// to serve at a time.
    #[doc(alias = "responder_resources", alias = "max_dest_rd_atomic")]
    pub fn responder_depth(&self) -> u32 {
        self.params.attrs.max_dest_rd_atomic.into()
    }

    /// Whether the connection is still established. Once a disconnection has flushed any request,
    /// this returns `false`.
    pub fn is_open(&self) -> bool {
        // The service loop flushes the queue pair and closes the connection under the port's lock.
        // Taking that lock here rules out an answer from after the flush but before the close.
        GsiHandle::of(&self.cm_id.port).with(|_| !self.cm_id.events.closed.is_set())
    }

    /// Ends the connection: flushes the queue pair's requests, sends the peer a disconnect request
    /// (DREQ), and waits for its reply.
    ///
    /// First wait for the completions of any sends that must arrive. If the connection has already
    /// ended, nothing is sent.
    ///
    /// # Errors
    /// [`Error::PeerLost`] after 8.6 s without a reply. The connection has ended even so.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&mut self) -> Result<()> {
        let CmIdRef { local_id, port, .. } = &self.cm_id;
        GsiHandle::of(port)
            .with(|gsi| gsi.cm.disconnect(*local_id, &gsi.port, &mut gsi.timers, &mut gsi.mads));
        self.wait_closed(GRACE)?.then_some(()).ok_or(Error::PeerLost { waited: GRACE })
    }

    /// Sleeps until the connection has ended or `timeout` has passed. Returns whether it has ended.
    ///
    /// # Errors
    /// [`Error::DeviceFailed`], or as for [`disconnect`](Self::disconnect).
    #[doc(alias = "RDMA_CM_EVENT_DISCONNECTED")]
    pub fn wait_closed(&mut self, timeout: Duration) -> Result<bool> {
        let hca = Arc::clone(&self.cm_id.port.context.hca);
        let ended = block_on(hca.platform(), timeout, |waker| self.poll_closed(waker))?;
        self.cm_id.events.closed.forget_waker();
        ended.transpose().map(|ended| ended.is_some())
    }

    /// Waits until the connection has ended.
    ///
    /// # Errors
    /// As for [`wait_closed`](Self::wait_closed).
    pub async fn closed(&mut self) -> Result<()> {
        poll_fn(|context| self.poll_closed(context.waker())).await
    }

    /// Sets what the DREQ will say, if this end sends one.
    pub(crate) fn set_dreq_data(&self, data: DreqData) {
        *lock(&self.cm_id.events.dreq_data) = data;
    }

    /// How the peer has ended the connection, if it has.
    pub(crate) fn peer_close(&self) -> Option<PeerClose> {
        self.cm_id.events.peer_close.get().copied()
    }

    /// The time on the platform's clock.
    pub(crate) fn now(&self) -> Duration {
        self.cm_id.port.context.hca.platform().now()
    }

    /// Has `waker` woken at `time` or before, if the connection lasts that long.
    pub(crate) fn wake_by(&mut self, time: Duration, waker: &Waker) {
        let CmIdRef { local_id, events, port } = &self.cm_id;
        events.alarm.register(waker, &port.context.hca.wake_queue);
        // An earlier alarm that has yet to ring will do, which spares most calls the port's lock.
        // The clock is read after the registration, so that this alarm cannot have missed `waker`.
        if self.alarm <= self.now() || time < self.alarm {
            self.alarm = time;
            GsiHandle::of(port)
                .with(|gsi| gsi.cm.set_alarm(*local_id, time, &gsi.port, &mut gsi.timers));
        }
    }

    /// Drops the waker of [`wake_by`](Self::wake_by). The connection manager must not be left to do
    /// that, as it would run the application's code under the port's lock.
    pub(crate) fn forget_waker(&self) {
        self.cm_id.events.alarm.forget();
    }

    fn poll_closed(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let reason = match self.close_reason {
            Some(reason) => reason,
            None => *self.close_reason.insert(ready!(
                self.cm_id.events.closed.poll(waker, &self.cm_id.port.context.hca.wake_queue)
            )),
        };
        Poll::Ready(match reason {
            CloseReason::Disconnected => Ok(()),
            CloseReason::DreqTimedOut { waited } => Err(Error::PeerLost { waited }),
            CloseReason::DeviceFailed => self.cm_id.port.context.hca.check_health(),
        })
    }
}

impl Drop for CmGuard {
    fn drop(&mut self) {
        self.gsi.with(|gsi| {
            gsi.cm.release_qp(self.local_id, &gsi.port, &mut gsi.timers, &mut gsi.mads)
        });
    }
}

impl<T> fmt::Debug for Connecting<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting").finish_non_exhaustive()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("peer_gid", &self.peer_gid())
            .field("is_open", &self.is_open())
            .finish_non_exhaustive()
    }
}

//! Connecting by address, and the connection that comes of it.

use std::fmt;
use std::future::poll_fn;
use std::net::{Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::fabric::ToAddress;
use crate::fabric::cm::{Agreement, Dial, Ending, Outcomes, Own, request_data};
use crate::fabric::member::Member;
use crate::fabric::node::Node;
use crate::fabric::promise::block_on;
use crate::verbs::{ConnectOptions, Connected, Mtu, Port, QueuePair, ReceiveQueue, SendQueue};

/// The service loop keeps each deadline. This bounds a wait even if firmware holds that loop up.
const GRACE: Duration = Duration::from_secs(90);

/// A connection that is being made. The service thread does the work: [`wait`](Self::wait) for the
/// result, or `.await` it. Dropping this withdraws it, and drops the queue pair.
#[must_use]
pub struct Connecting<T> {
    /// `None` once the result has been taken.
    qp: Option<QueuePair<T>>,
    session: Session,
    timeout: Duration,
}

/// What the connection manager knows of a connected queue pair.
///
/// The connection lasts until either end [disconnects](Self::disconnect), or drops or resets its
/// queue pair. The other end's queue pair then goes to the error state, which flushes its receives,
/// and there is a [`QueuePairEvent::Disconnected`](crate::QueuePairEvent::Disconnected). Dropping
/// this handle changes nothing.
///
/// As with TCP, nothing is sent while a connection is idle. A peer that has died shows at the next
/// RC request, as [`WorkError::RetryExceeded`](crate::WorkError::RetryExceeded).
pub struct Connection {
    agreement: Agreement,
    ending: Option<Ending>,
    session: Session,
}

#[derive(Clone)]
struct Session {
    id: u32,
    outcomes: Arc<Outcomes>,
    port: Port,
}

/// Tells the connection manager when the queue pair goes.
struct Tie {
    id: u32,
    member: Arc<Member>,
}

impl<T: Connected> QueuePair<T> {
    /// Connects to a [`Listener`](crate::Listener), or to a program on Linux's rdma_cm, with the
    /// default [`ConnectOptions`]. Post the receives for the peer's first messages beforehand.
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
    pub fn connect_to(
        self,
        address: impl ToAddress,
    ) -> Result<(SendQueue<T>, ReceiveQueue<T>, Connection)> {
        self.start_connecting(address, &ConnectOptions::default())?.wait()
    }

    /// Begins to connect, and returns at once.
    ///
    /// # Errors
    /// [`Error::BadAddress`], [`Error::NoIpAddress`], and [`Error::OverLimit`] for an option out of
    /// range. The queue pair is then dropped, and its receives complete as cancelled.
    pub fn start_connecting(
        self,
        address: impl ToAddress,
        options: &ConnectOptions,
    ) -> Result<Connecting<T>> {
        let address = address.to_address()?;
        Connecting::start(self, options, |own, node| {
            let own_ip = node.ip_address();
            let dial = Dial {
                address,
                service_id: address.service().id(T::SERVICE),
                private_data: request_data(address, &options.private_data, own_ip, &node.local)?,
                terms: own.terms,
            };
            Ok(node.cm.connect(dial, own, &mut node.arp, &mut node.local))
        })
    }
}

impl<T: Connected> Connecting<T> {
    /// `begin` returns the ID of the session that it has given the queue pair.
    pub(super) fn start(
        qp: QueuePair<T>,
        options: &ConnectOptions,
        begin: impl FnOnce(Own, &mut Node) -> Result<u32>,
    ) -> Result<Self> {
        let (outcomes, timeout, port) = (Arc::default(), options.timeout, qp.port().clone());
        let terms = qp.terms(options)?;
        let own = Own { wiring: qp.wiring(), terms, timeout, outcomes: Arc::clone(&outcomes) };
        let member = Arc::clone(Member::of(&port));
        let id = member.with(|node| begin(own, node))?;
        qp.tie(Box::new(Tie { id, member }));
        Ok(Self { qp: Some(qp), session: Session { id, outcomes, port }, timeout })
    }

    /// Sleeps until the connection is made or has failed, which is within its
    /// [timeout](ConnectOptions::timeout).
    ///
    /// # Errors
    /// | Error | Cause |
    /// |---|---|
    /// | [`Error::LinkDown`], [`Error::NoSubnetManager`] | The port is not active, or no subnet administrator answers. |
    /// | [`Error::UnknownAddress`], [`Error::UnknownGid`] | No port has that IP address or GID. |
    /// | [`Error::Administrator`] | The subnet administrator has refused the path. |
    /// | [`Error::NobodyListening`] | The port has no such service. |
    /// | [`Error::Rejected`] | The peer said no. |
    /// | [`Error::Unanswered`] | The peer's application has said nothing. |
    /// | [`Error::PeerLost`] | The peer itself has fallen silent. |
    ///
    /// The queue pair is then dropped, and its receives complete as flushed or cancelled.
    pub fn wait(mut self) -> Result<(SendQueue<T>, ReceiveQueue<T>, Connection)> {
        let hca = Arc::clone(&self.session.port.context.hca);
        let waited = self.timeout.saturating_add(GRACE);
        block_on(hca.platform(), waited, |waker| self.advance(waker))?
            .unwrap_or(Err(Error::PeerLost { waited }))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.session.outcomes.opened.is_kept()
    }

    fn advance(&mut self, waker: &Waker) -> Poll<<Self as Future>::Output> {
        let Some(qp) = self.qp.take() else {
            return Poll::Ready(Err(Error::Invalid("polling a future that has finished")));
        };
        let Poll::Ready(opened) = self.session.outcomes.opened.poll(waker) else {
            self.qp = Some(qp);
            return Poll::Pending;
        };
        Poll::Ready(opened.map(|agreement| {
            let (tx, rx) = qp.split(agreement.terms.read_depth);
            (tx, rx, Connection { agreement, ending: None, session: self.session.clone() })
        }))
    }
}

impl<T> Drop for Connecting<T> {
    fn drop(&mut self) {
        self.session.outcomes.opened.forget_waker();
    }
}

impl<T> Unpin for Connecting<T> {}

impl<T: Connected> Future for Connecting<T> {
    type Output = Result<(SendQueue<T>, ReceiveQueue<T>, Connection)>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.advance(context.waker())
    }
}

impl Connection {
    /// What the peer sent with its request or its acceptance, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.agreement.private_data
    }

    /// The GID of the peer's port.
    pub fn peer_gid(&self) -> Ipv6Addr {
        self.agreement.peer_gid
    }

    /// Its IP address and port number, if the connection was made by one.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.agreement.peer_ip.map(SocketAddr::V4)
    }

    /// The largest payload of its packets.
    pub fn mtu(&self) -> Mtu {
        self.agreement.terms.mtu.unwrap_or(Mtu::Bytes256)
    }

    /// Our reads and atomics that the peer has agreed to serve at once. The card rounds this down to
    /// a power of two.
    pub fn read_depth(&self) -> u32 {
        self.agreement.terms.read_depth.into()
    }

    /// The peer's reads and atomics that we have agreed to serve at once.
    pub fn responder_depth(&self) -> u32 {
        self.agreement.terms.responder_depth.into()
    }

    /// Whether it has not ended yet. If a disconnect has flushed a request, it has.
    pub fn is_open(&self) -> bool {
        // The service loop flushes the queue pair and ends the session under this lock.
        Member::of(&self.session.port).visit(|_| !self.session.outcomes.ended.is_kept())
    }

    /// Flushes the queue pair's requests, tells the peer, and waits for its answer. Poll the sends
    /// that must arrive before calling this. It does nothing to a connection that has ended.
    ///
    /// # Errors
    /// [`Error::PeerLost`] after 8.6 s without an answer. The connection has ended even so.
    pub fn disconnect(&mut self) -> Result<()> {
        let Session { id, port, .. } = &self.session;
        Member::of(port).visit(|node| node.cm.disconnect(*id, &mut node.local));
        self.wait_closed(GRACE)?.then_some(()).ok_or(Error::PeerLost { waited: GRACE })
    }

    /// Sleeps until it has ended or `timeout` has passed, and says whether it has ended.
    ///
    /// # Errors
    /// [`Error::DeviceFailed`], or as for [`disconnect`](Self::disconnect).
    pub fn wait_closed(&mut self, timeout: Duration) -> Result<bool> {
        let hca = Arc::clone(&self.session.port.context.hca);
        let ended = block_on(hca.platform(), timeout, |waker| self.poll_closed(waker))?;
        self.session.outcomes.ended.forget_waker();
        ended.transpose().map(|ended| ended.is_some())
    }

    /// Finishes when it has ended.
    ///
    /// # Errors
    /// As for [`wait_closed`](Self::wait_closed).
    pub async fn closed(&mut self) -> Result<()> {
        poll_fn(|context| self.poll_closed(context.waker())).await
    }

    fn poll_closed(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let ending = match self.ending {
            Some(ending) => ending,
            None => *self.ending.insert(ready!(self.session.outcomes.ended.poll(waker))),
        };
        Poll::Ready(match ending {
            Ending::Agreed => Ok(()),
            Ending::Unanswered(waited) => Err(Error::PeerLost { waited }),
            Ending::CardFailed => self.session.port.context.hca.firmware.check_health(),
        })
    }
}

impl Drop for Tie {
    fn drop(&mut self) {
        self.member.visit(|node| node.cm.release(self.id, &mut node.local));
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

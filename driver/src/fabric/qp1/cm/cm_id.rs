//! The state of one connection, on either side, with its retries and deadlines.
//!
//! Linux's counterpart is `struct cm_id_private` in `core/cm.c`.

use std::net::{Ipv6Addr, SocketAddrV4};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::Duration;

use mthca_abi::wire::cm::{CommIds, MsgResponse, attribute, reason};
use mthca_abi::wire::mad::Mad;

use super::active::{ReceivedRep, ReqParams, SentReq};
use super::messages;
use super::passive::{ReceivedReq, RepParams};
use crate::error::{Address, Error, Result, Service};
use crate::fabric::qp1::arp::Arp;
use crate::fabric::qp1::mad_agent::MadAgent;
use crate::fabric::qp1::oneshot::Oneshot;
use crate::fabric::qp1::port_cache::PortCache;
use crate::fabric::qp1::query::{RetryAction, RetryTimer};
use crate::fabric::qp1::sa::RouteResolver;
use crate::fabric::qp1::status::{ConnectionState, ConnectionStatus};
use crate::fabric::qp1::timers::Timers;
use crate::hca::Hca;
use crate::verbs::{MadAddress, QpAttrs, QpModifier};
use crate::wake::Waiter;

/// At a timeout, a peer whose last MRA is older than this is reported as lost rather than as slow.
const MRA_LIFETIME: Duration = Duration::from_secs(4);

/// One connection, from its first message to the end of its `TimeWait`.
pub struct CmId {
    /// Our communication ID.
    pub local_id: u32,
    pub service_id: u64,
    pub state: CmState,
    pub remote: RemoteCm,
    /// The peer's IP address, once the connection is established.
    pub peer_ip: Option<SocketAddrV4>,
    /// The number of our QP. On the passive side it is 0 until the application accepts.
    pub local_qpn: u32,
    /// Changes the state of our QP. `None` before the application has given a QP, and after that QP
    /// has been released or moved to the error state.
    pub qp: Option<QpModifier>,
    pub events: Arc<CmEvents>,
    /// The last message that we sent, for retries and for answering duplicates. The next message
    /// takes its TID from this header.
    pub last_sent: Mad,
    pub retry: RetryTimer,
    /// When the application began to connect, accept or disconnect. Errors report the time since.
    pub started: Duration,
    /// When the handshake fails, even if retries remain.
    pub deadline: Duration,
    /// When the peer last sent an MRA.
    last_mra: Option<Duration>,
    /// When to wake [`CmEvents::alarm`], while the connection is established.
    pub alarm: Option<Duration>,
}

pub enum CmState {
    /// The REQ waits for a route to the peer.
    ResolvingRoute {
        resolver: Box<RouteResolver>,
        params: Box<ReqParams>,
    },
    ReqSent(Box<SentReq>),
    ReqRcvd(Box<ReceivedReq>),
    /// The REP has come for a foreign QP, which the application has yet to move to RTS.
    RepRcvd(Box<ConnParams>),
    /// The application has accepted with a lower MTU than the REQ's. We have sent a REJ that names
    /// that MTU, and wait for the REQ to come again with it.
    AwaitLowerMtu(Box<RepParams>),
    /// `sq_psn` is the PSN of our first packet. The QP needs it for RTS, once the RTU has come.
    RepSent {
        params: Box<ConnParams>,
        sq_psn: u32,
    },
    Established,
    DreqSent,
    /// The connection, or the attempt at one, has ended.
    TimeWait,
}

/// The other side of a connection. The last three fields are 0 until its REQ or REP has come.
#[derive(Clone, Copy, Default)]
pub struct RemoteCm {
    /// The address of the peer's QP1.
    pub gsi: MadAddress,
    /// Our P_Key for the partition of `gsi`. It is kept because a subnet manager may move the P_Key
    /// to another index.
    pub pkey: u16,
    pub comm_id: u32,
    pub node_guid: u64,
    pub qpn: u32,
}

/// Identifies a connection by the peer's communication ID.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct RemoteIdKey {
    pub lid: u16,
    pub comm_id: u32,
}

/// Identifies the peer's QP on the whole fabric.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct RemoteQpKey {
    node_guid: u64,
    qpn: u32,
}

/// The QP that the application connects or accepts with, and its options.
pub struct LocalQp {
    pub modifier: QpModifier,
    /// The attributes that the application asks for, before any negotiation.
    pub attrs: QpAttrs,
    /// The time allowed for the handshake.
    pub timeout: Duration,
    pub events: Arc<CmEvents>,
}

/// What a connection shares with the application's handles.
#[derive(Default)]
pub struct CmEvents {
    /// Set when the REP for a foreign QP has come.
    pub replied: Oneshot<ReceivedRep>,
    /// The reason in the REJ that has ended the handshake, if one has.
    pub rej_reason: OnceLock<u16>,
    /// Set when the handshake has succeeded or failed.
    pub established: Oneshot<Result<ConnParams>>,
    /// Set when an established connection has ended, or the card has failed.
    pub closed: Oneshot<CloseReason>,
    /// Set if the peer has ended the connection, before the QP is flushed.
    pub peer_close: OnceLock<PeerClose>,
    /// What our DREQ will say.
    pub dreq_data: Mutex<DreqData>,
    pub alarm: Waiter,
}

/// The start of a DREQ's private data.
pub type DreqData = [u8; 16];

/// How the peer has ended a connection.
#[derive(Clone, Copy)]
pub enum PeerClose {
    Dreq(DreqData),
    /// It has sent a REJ, or its QP has turned up in another connection.
    WithoutDreq,
}

/// The negotiated attributes of a connection, and what the handshake has told us about the peer.
#[derive(Clone)]
pub struct ConnParams {
    pub attrs: QpAttrs,
    pub peer_gid: Ipv6Addr,
    pub local_ip: Option<SocketAddrV4>,
    pub peer_ip: Option<SocketAddrV4>,
    pub private_data: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum CloseReason {
    /// The peer has answered our DREQ, or has itself ended the connection.
    Disconnected,
    /// No DREP came.
    DreqTimedOut {
        waited: Duration,
    },
    DeviceFailed,
}

/// What became of a received message, for the port's counters.
pub enum CmDisposition {
    Handled,
    /// No connection was in a state to take the message.
    Unsolicited,
    Malformed,
}

impl RemoteCm {
    pub fn id_key(&self) -> RemoteIdKey {
        RemoteIdKey { lid: self.gsi.route.rlid(), comm_id: self.comm_id }
    }

    pub fn qp_key(&self) -> RemoteQpKey {
        RemoteQpKey { node_guid: self.node_guid, qpn: self.qpn }
    }

    /// Whether a REQ or REP may give this ID and QPN. An ID of 0 stands for "unknown" here, and no
    /// peer may point our QP at a QP0 or a QP1.
    pub fn is_valid(&self) -> bool {
        self.comm_id != 0 && self.qpn > 1
    }
}

impl CmId {
    pub fn new(local_id: u32, service_id: u64, state: CmState, now: Duration) -> Self {
        Self {
            local_id,
            service_id,
            state,
            remote: RemoteCm::default(),
            peer_ip: None,
            local_qpn: 0,
            qp: None,
            events: Arc::default(),
            last_sent: Mad::default(),
            retry: RetryTimer::default(),
            started: now,
            deadline: Duration::MAX,
            last_mra: None,
            alarm: None,
        }
    }

    /// The connection as a snapshot shows it, unless it has ended.
    pub fn status(&self) -> Option<ConnectionStatus> {
        let ip_of = |address| if let Address::Ip(ip) = address { Some(ip) } else { None };
        let (state, peer_address) = match &self.state {
            CmState::ResolvingRoute { params, .. } => {
                (ConnectionState::Resolving, ip_of(params.address))
            }
            CmState::ReqSent(sent) => (ConnectionState::Connecting, ip_of(sent.address)),
            CmState::RepRcvd(params) => (ConnectionState::Connecting, params.peer_ip),
            CmState::ReqRcvd(received) => (ConnectionState::Requested, received.peer_ip),
            CmState::AwaitLowerMtu(_) => (ConnectionState::Accepting, None),
            CmState::RepSent { params, .. } => (ConnectionState::Accepting, params.peer_ip),
            CmState::Established => (ConnectionState::Established, self.peer_ip),
            CmState::DreqSent => (ConnectionState::Disconnecting, self.peer_ip),
            CmState::TimeWait => return None,
        };
        Some(ConnectionStatus {
            state,
            service: Service::from_id(self.service_id),
            queue_pair: Some(self.local_qpn).filter(|&qpn| qpn != 0),
            peer_lid: Some(self.remote.gsi.route.rlid()).filter(|&lid| lid != 0),
            peer_address,
        })
    }

    /// Gives the connection its QP, and starts the application's timeout.
    pub fn attach_qp(&mut self, qp: LocalQp, now: Duration) {
        (self.started, self.deadline) = (now, now.saturating_add(qp.timeout));
        (self.local_qpn, self.qp) = (qp.modifier.qpn, Some(qp.modifier));
        self.events = qp.events;
    }

    /// The two IDs, as our own messages carry them.
    pub fn comm_ids(&self) -> CommIds {
        CommIds { local: self.local_id.into(), remote: self.remote.comm_id.into() }
    }

    /// Sends a message once, with the TID of `last_sent`.
    pub fn send(&mut self, attr_id: u16, data: [u8; 232], port: &PortCache, mads: &mut MadAgent) {
        self.last_sent = messages::in_transaction(&self.last_sent, attr_id, data);
        self.resend(port, mads);
    }

    pub fn resend(&self, port: &PortCache, mads: &mut MadAgent) {
        let RemoteCm { mut gsi, pkey, .. } = self.remote;
        gsi.pkey_index = port.partitions().index_of(pkey).unwrap_or(gsi.pkey_index);
        mads.send(self.last_sent, gsi);
    }

    /// Enters `state` and sends `mad`, which is retried for as long as that state lasts.
    pub fn send_with_retries(
        &mut self,
        mad: Mad,
        state: CmState,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        (self.last_sent, self.retry, self.state) = (mad, RetryTimer::default(), state);
        self.run_retry_timer(port, timers, mads);
    }

    /// Goes on resolving the route, or acts on a timer that has expired.
    pub fn advance(
        &mut self,
        arp: &mut Option<Arp>,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        match &mut self.state {
            CmState::ResolvingRoute { resolver, .. } => {
                match resolver.poll(arp, port, timers, mads) {
                    Poll::Ready(Ok(route)) => self.send_req(route, port, timers, mads),
                    Poll::Ready(Err(error)) => self.fail(error),
                    Poll::Pending => {
                        if timers.poll_deadline(self.deadline).is_ready() {
                            let error = resolver.timeout_error(port, timers.now());
                            self.fail(error);
                        }
                    }
                }
            }
            CmState::ReqRcvd(_) => {
                if timers.poll_deadline(self.deadline).is_ready() {
                    self.send_rej(reason::TIMEOUT, &[], port, mads);
                }
            }
            CmState::AwaitLowerMtu(params) => {
                if timers.poll_deadline(params.lower_mtu_deadline.min(self.deadline)).is_ready() {
                    let error = params.mtu_error();
                    self.send_rej(reason::TIMEOUT, &[], port, mads);
                    self.fail(error);
                }
            }
            CmState::ReqSent(_) => {
                self.run_retry_timer(port, timers, mads);
                self.follow_moved_address(arp, port, timers, mads);
            }
            CmState::RepSent { .. } | CmState::DreqSent => self.run_retry_timer(port, timers, mads),
            CmState::Established => {
                if self.alarm.take_if(|&mut time| timers.poll_deadline(time).is_ready()).is_some() {
                    self.events.alarm.wake();
                }
            }
            CmState::RepRcvd(_) | CmState::TimeWait => {}
        }
    }

    fn run_retry_timer(&mut self, port: &PortCache, timers: &mut Timers, mads: &mut MadAgent) {
        let action = match timers.poll_deadline(self.deadline) {
            Poll::Ready(()) => RetryAction::GiveUp,
            Poll::Pending => self.retry.poll(timers, mads.counters_mut()),
        };
        match action {
            RetryAction::Wait => {}
            RetryAction::Send => self.resend(port, mads),
            RetryAction::GiveUp => self.time_out(port, timers.now(), mads),
        }
    }

    /// Gives up on a REQ, REP or DREQ that has had no answer.
    fn time_out(&mut self, port: &PortCache, now: Duration, mads: &mut MadAgent) {
        let waited = now - self.started;
        if matches!(self.state, CmState::DreqSent) {
            return self.close(CloseReason::DreqTimedOut { waited });
        }
        let error = if self.has_recent_mra(now) {
            Error::Unanswered { waited }
        } else if port.is_active() {
            Error::PeerLost { waited }
        } else {
            port.timeout_error(waited)
        };
        self.send_rej(reason::TIMEOUT, &[], port, mads);
        self.fail(error);
    }

    pub fn has_recent_mra(&self, now: Duration) -> bool {
        self.last_mra.is_some_and(|then| now - then < MRA_LIFETIME)
    }

    /// Handles an MRA, by which the peer says that it has our message and needs time to answer.
    pub fn handle_mra(&mut self, now: Duration) -> CmDisposition {
        if !matches!(self.state, CmState::ReqSent(_) | CmState::RepSent { .. }) {
            return CmDisposition::Unsolicited;
        }
        // We go on retrying instead of waiting out the MRA's service timeout, so that a peer which
        // dies in that time is soon noticed.
        self.retry.restart(now);
        self.last_mra = Some(now);
        CmDisposition::Handled
    }

    /// Sends a REJ and enters `TimeWait`. To tell the application, call [`fail`](Self::fail) too.
    pub fn send_rej(
        &mut self,
        reason: u16,
        private_data: &[u8],
        port: &PortCache,
        mads: &mut MadAgent,
    ) {
        let rejected = match self.state {
            CmState::ReqRcvd(_) | CmState::AwaitLowerMtu(_) => MsgResponse::Req,
            // The peer's ID is known in `ReqSent` only while its REP is being handled.
            CmState::ReqSent(_) if self.remote.comm_id != 0 => MsgResponse::Rep,
            CmState::RepRcvd(_) => MsgResponse::Rep,
            _ => MsgResponse::Other,
        };
        let rej = messages::rej(self.comm_ids(), rejected, reason, private_data, port.node_guid());
        self.send(attribute::REJ, rej, port, mads);
        self.state = CmState::TimeWait;
    }

    pub fn last_sent_is(&self, attr_id: u16) -> bool {
        self.last_sent.header.attr_id == attr_id
    }

    /// Ends a handshake that has failed, and gives the application `error`.
    pub fn fail(&mut self, error: Error) {
        self.move_qp_to_error();
        self.events.established.set(Err(error));
        self.state = CmState::TimeWait;
    }

    /// Ends a connection that was established, and tells the application.
    pub fn close(&mut self, reason: CloseReason) {
        self.events.closed.set(reason);
        self.state = CmState::TimeWait;
    }

    /// Moves the QP to the error state, which flushes its work requests, and lets go of it.
    pub fn move_qp_to_error(&mut self) {
        self.qp.take().inspect(QpModifier::modify_to_error);
    }

    /// Ends both of the application's waits, if the card has failed.
    pub fn handle_device_failure(&self, hca: &Hca) {
        if let Err(error) = hca.check_health() {
            self.events.established.set(Err(error));
            self.events.closed.set(CloseReason::DeviceFailed);
        }
    }
}

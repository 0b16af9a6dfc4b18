//! Connecting, accepting, rejecting and disconnecting. The events and their statuses are those of
//! Linux's `cma_ib_handler`.

use std::ffi::{c_int, c_void};
use std::slice;
use std::sync::Arc;
use std::task::Waker;

use mthca::raw_cm::{CmId, Offer, Progress, Terms};
use mthca::{ErrorKind, Limits};

use super::events::{Event, Notice, status_of};
use super::id::{Id, Phase, State, field};
use super::sockaddr::ipv4;
use crate::abi::*;
use crate::errors::{ErrnoResult, require};
use crate::export::{Errno, OrMinusOne, export};

/// The size of a REJ's private data.
const REJ_PRIVATE_DATA: usize = 148;

pub(super) struct Connection {
    cm: CmId,
    /// Known on the passive side from the start, and on the active side from the REP on.
    pub terms: Option<Box<Terms>>,
    /// The RDMA reads and atomics that this end serves and starts at once.
    pub depths: Depths,
    stage: Stage,
    /// Whether the program has called `rdma_disconnect`, and has taken the event for the end. The
    /// time wait starts with the later of the two.
    has_disconnected: bool,
    has_heard_of_end: bool,
    /// Whether the program has had a `CONNECT_ERROR` for the REP, after which it gets no `REJECTED`.
    has_heard_of_error: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Depths {
    pub responder_resources: u8,
    pub initiator_depth: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    ReqSent,
    ReqRcvd,
    RepSent,
    RepRcvd,
    Established,
    Disconnected,
    /// The handshake has failed, or one end has rejected it.
    Failed,
}

impl Depths {
    /// The depths that suit the peer's: each end serves what the other starts.
    fn matching(peer: &Offer) -> Self {
        Self {
            responder_resources: peer.initiator_depth,
            initiator_depth: peer.responder_resources,
        }
    }

    /// The depths that `param` asks for. Where it leaves the choice open, they are `self`, as far as
    /// the card allows.
    fn chosen(self, param: Option<&rdma_conn_param>, limits: &Limits) -> Result<Self, Errno> {
        let choose = |asked: Option<u8>, default: u8, limit: u32| match asked {
            None | Some(u8::MAX) => Ok(default.min(limit as u8)),
            Some(depth) => require(u32::from(depth) <= limit).map(|()| depth),
        };
        let (serves, starts) =
            param.map(|param| (param.responder_resources, param.initiator_depth)).unzip();
        Ok(Self {
            responder_resources: choose(serves, self.responder_resources, limits.responder_depth)?,
            initiator_depth: choose(starts, self.initiator_depth, limits.read_depth)?,
        })
    }
}

impl Connection {
    fn new(cm: CmId, depths: Depths, stage: Stage) -> Self {
        Self {
            cm,
            terms: None,
            depths,
            stage,
            has_disconnected: false,
            has_heard_of_end: false,
            has_heard_of_error: false,
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Disconnected | Stage::Failed)
    }

    pub fn requested(cm: CmId, terms: Terms) -> Self {
        let depths = Depths::matching(&terms.peer);
        Self { terms: Some(Box::new(terms)), ..Self::new(cm, depths, Stage::ReqRcvd) }
    }
}

impl State {
    pub fn connection(&mut self) -> Result<&mut Connection, Errno> {
        match &mut self.phase {
            Phase::Connection(connection) => Ok(connection),
            _ => Err(Errno::INVAL),
        }
    }

    fn connection_in(&mut self, stage: Stage) -> Result<&mut Connection, Errno> {
        self.connection()
            .and_then(|connection| require(connection.stage == stage).map(|()| connection))
    }
}

/// Gives `event` what the peer's REQ or REP has said.
pub(super) fn describe(Terms { peer, private_data, .. }: &Terms, event: &mut Event) {
    let Depths { responder_resources, initiator_depth } = Depths::matching(peer);
    event.c.param.conn = rdma_conn_param {
        responder_resources,
        initiator_depth,
        flow_control: peer.flow_control.into(),
        retry_count: peer.retry_count,
        rnr_retry_count: peer.rnr_retry_count,
        srq: peer.has_srq.into(),
        qp_num: peer.qpn,
        ..rdma_conn_param::default()
    };
    event.attach(private_data.clone());
}

/// # Safety
/// `data` must be null or have `len` bytes.
unsafe fn private_data<'a>(data: *const c_void, len: u8) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if data.is_null() { &[] } else { unsafe { slice::from_raw_parts(data.cast(), len.into()) } }
}

/// # Safety
/// `param` must be null, or parameters whose private data is valid.
unsafe fn parameters<'a>(param: *const rdma_conn_param) -> (Option<&'a rdma_conn_param>, &'a [u8]) {
    // SAFETY: the caller's promise.
    unsafe {
        let param = param.as_ref();
        (param, param.map_or(&[], |param| private_data(param.private_data, param.private_data_len)))
    }
}

impl Id {
    /// What this end's REQ or REP is to say. Without a queue pair of its own, an identifier needs
    /// `param` to name one.
    fn offer(&self, param: Option<&rdma_conn_param>, depths: Depths) -> Result<Offer, Errno> {
        let (qpn, has_srq) = self.qp_number(param)?;
        Ok(Offer {
            qpn,
            has_srq,
            flow_control: param.is_some_and(|param| param.flow_control != 0),
            responder_resources: depths.responder_resources,
            initiator_depth: depths.initiator_depth,
            retry_count: param.map_or(7, |param| param.retry_count),
            rnr_retry_count: param.map_or(7, |param| param.rnr_retry_count),
        })
    }

    fn connect(self: &Arc<Self>, param: Option<&rdma_conn_param>, data: &[u8]) -> OrMinusOne {
        let mut state = self.state();
        require(matches!(state.phase, Phase::RouteResolved))?;
        let ((host, interface), peer) = (state.bound()?, ipv4(state.peer.ok_or(Errno::INVAL)?)?);
        let source_port = state.lease.as_ref().map_or(0, |lease| lease.number);
        state.phase = if self.space == RDMA_PS_UDP {
            self.start_lookup(&interface.port, source_port, peer, data)?;
            Phase::LookingUp
        } else {
            let most = Depths { responder_resources: u8::MAX, initiator_depth: u8::MAX };
            let depths = most.chosen(param, host.context.card.device.limits())?;
            let cm =
                CmId::connect(&interface.port, source_port, peer, self.offer(param, depths)?, data);
            Phase::Connection(Box::new(Connection::new(cm.errno()?, depths, Stage::ReqSent)))
        };
        self.advance(&mut state);
        drop(state);
        self.complete()
    }

    fn accept(self: &Arc<Self>, param: Option<&rdma_conn_param>, data: &[u8]) -> OrMinusOne {
        let mut state = self.state();
        if let Phase::LookedUp(lookup) = &mut state.phase {
            let answered = lookup.answer(Some((self.qp_number(param)?.0, RDMA_UDP_QKEY)), data);
            // As on Linux, an answer that cannot be sent becomes a rejection.
            answered.inspect_err(|_| drop(lookup.answer(None, &[]))).errno()?;
            self.acknowledge_kept_event();
            return Ok(0);
        }
        let limits = state.bound()?.0.context.card.device.limits();
        let connection = state.connection_in(Stage::ReqRcvd)?;
        connection.depths = connection.depths.chosen(param, limits)?;
        let offer = self.offer(param, connection.depths)?;
        self.move_qp_to_rts(&state).inspect_err(|_| self.move_qp_to_error())?;
        let connection = state.connection()?;
        if connection.cm.accept(offer, data).is_err() {
            // The private data is too long, or the peer has just given up. Linux rejects then too.
            self.move_qp_to_error();
            connection.stage = Stage::Failed;
            return connection.cm.reject(&[]).errno().and(Err(Errno::INVAL));
        }
        connection.stage = Stage::RepSent;
        drop(state);
        self.complete()
    }

    fn reject(&self, data: &[u8]) -> OrMinusOne {
        match &mut self.state().phase {
            Phase::LookedUp(lookup) => lookup.answer(None, data).errno()?,
            Phase::Connection(connection)
                if !connection.has_ended() && connection.stage != Stage::Established =>
            {
                connection.cm.reject(data).errno()?;
                connection.stage = Stage::Failed;
            }
            _ => return Err(Errno::INVAL),
        }
        Ok(0)
    }

    fn disconnect(self: &Arc<Self>) -> OrMinusOne {
        let mut state = self.state();
        self.move_qp_to_error();
        // Linux lets a program disconnect a lookup, or a listener that has a device. Nothing is sent.
        if matches!(state.phase, Phase::Listening(_) | Phase::LookingUp | Phase::LookedUp(_)) {
            require(!field!(self.verbs).get().is_null())?;
            return Ok(0);
        }
        let (host, connection) = (state.bound()?.0, state.connection()?);
        let is_first = !std::mem::replace(&mut connection.has_disconnected, true);
        connection.cm.disconnect();
        if is_first && connection.has_heard_of_end {
            host.background.start_time_wait(self);
        }
        // A synchronous call waits only if the event is sure to come.
        let will_hear = matches!(connection.stage, Stage::Established | Stage::Disconnected)
            && !connection.has_heard_of_end;
        drop(state);
        if will_hear { self.complete() } else { Ok(0) }
    }

    /// Turns the steps of the driver's connection into notices.
    pub fn take_progress(self: &Arc<Self>, state: &mut State) {
        let Ok(connection) = state.connection() else { return };
        for progress in connection.cm.progress(&Waker::from(Arc::clone(self))) {
            let Ok(Connection { stage, .. }) = state.connection() else { return };
            let notice = match (progress, *stage) {
                (_, Stage::Failed | Stage::Disconnected) => continue,
                (Progress::Replied(terms), _) => Notice::Replied(terms),
                // On the active side, the event for the REP has said it.
                (Progress::Established, Stage::ReqSent | Stage::RepRcvd | Stage::Established) => {
                    continue;
                }
                (Progress::Established, _) => {
                    self.become_established(state);
                    Notice::plain(RDMA_CM_EVENT_ESTABLISHED, 0)
                }
                // Linux gives no event for a request that the program has not accepted. The accept fails.
                (Progress::Rejected(..), Stage::ReqRcvd) => {
                    *stage = Stage::Failed;
                    continue;
                }
                (Progress::Rejected(reason, data), _) => {
                    *stage = Stage::Failed;
                    Notice::Rejected(reason, data)
                }
                (Progress::Failed(error), _) => {
                    *stage = Stage::Failed;
                    match error.kind() {
                        ErrorKind::DeviceFailed => Notice::plain(RDMA_CM_EVENT_DEVICE_REMOVAL, 0),
                        ErrorKind::Protocol => {
                            Notice::plain(RDMA_CM_EVENT_CONNECT_ERROR, status_of(&error))
                        }
                        _ => Notice::plain(RDMA_CM_EVENT_UNREACHABLE, status_of(&error)),
                    }
                }
                (Progress::Closed { timed_out }, _) => {
                    *stage = Stage::Disconnected;
                    Notice::Disconnected { status: if timed_out { -libc::ETIMEDOUT } else { 0 } }
                }
            };
            state.channel.push(self, notice);
        }
    }

    fn become_established(self: &Arc<Self>, state: &mut State) {
        let (Ok((host, interface)), Ok(connection)) = (state.bound(), state.connection()) else {
            return;
        };
        connection.stage = Stage::Established;
        // Only on a simulated switch does a port's disappearance prove that its process has died. On
        // a real fabric a connection must outlast a pulled cable.
        if let (Some(_), Some(terms)) = (&host.context.card.switch, &connection.terms) {
            host.background.watch_peer(self, &interface.port, terms.record.dgid.into());
        }
    }

    /// Ends the connection as the peer's kernel would have, had it had one.
    pub fn lose_peer(self: &Arc<Self>) {
        let mut state = self.state();
        if let Ok(connection) = state.connection_in(Stage::Established) {
            connection.stage = Stage::Disconnected;
            state.channel.push(self, Notice::Disconnected { status: 0 });
        }
    }

    /// Sends the RTU, if the REP has come.
    fn establish(self: &Arc<Self>, state: &mut State) {
        if let Ok(connection) = state.connection_in(Stage::RepRcvd) {
            connection.cm.establish();
            self.become_established(state);
        }
    }

    /// With a queue pair of its own, the identifier ends the handshake. Otherwise the program does.
    pub fn deliver_reply(self: &Arc<Self>, terms: Box<Terms>, event: &mut Event) -> Option<()> {
        let mut state = self.state();
        let connection = state.connection().ok()?;
        describe(&terms, event);
        (connection.depths, connection.terms) = (Depths::matching(&terms.peer), Some(terms));
        if connection.stage == Stage::ReqSent {
            connection.stage = Stage::RepRcvd;
        }
        if field!(self.qp).get().is_null() {
            event.set(RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
        } else if let Err(errno) = self.move_qp_to_rts(&state) {
            self.move_qp_to_error();
            state.connection().ok()?.has_heard_of_error = true;
            drop(state);
            // The connection may have ended already, and then there is nothing to reject.
            let _ = self.reject(&[]);
            event.set(RDMA_CM_EVENT_CONNECT_ERROR, -errno.raw_os_error());
        } else {
            self.establish(&mut state);
            event.set(RDMA_CM_EVENT_ESTABLISHED, 0);
        }
        Some(())
    }

    pub fn deliver_rejection(
        &self,
        reason: u16,
        mut data: Vec<u8>,
        event: &mut Event,
    ) -> Option<()> {
        (!self.state().connection().ok()?.has_heard_of_error).then_some(())?;
        self.move_qp_to_error();
        data.resize(REJ_PRIVATE_DATA, 0);
        event.set(RDMA_CM_EVENT_REJECTED, reason.into());
        event.attach(data);
        Some(())
    }

    pub fn deliver_disconnection(self: &Arc<Self>, status: c_int, event: &mut Event) -> Option<()> {
        let mut state = self.state();
        let (host, connection) = (state.interface?.0, state.connection().ok()?);
        connection.has_heard_of_end = true;
        if connection.has_disconnected {
            host.background.start_time_wait(self);
        }
        event.set(RDMA_CM_EVENT_DISCONNECTED, status);
        Some(())
    }
}

export! {
    /// Starts to connect, or in the UDP port space to look a service up.
    "RDMACM_1.0" unsafe fn rdma_connect(id: *mut rdma_cm_id, param: *mut rdma_conn_param) -> OrMinusOne {
        // SAFETY: the caller gives parameters or null.
        let (param, data) = unsafe { parameters(param) };
        Id::find(id)?.connect(param, data)
    }

    /// Accepts a request. The identifier's own queue pair goes to RTS first.
    "RDMACM_1.0" unsafe fn rdma_accept(id: *mut rdma_cm_id, param: *mut rdma_conn_param) -> OrMinusOne {
        // SAFETY: the caller gives parameters or null.
        let (param, data) = unsafe { parameters(param) };
        Id::find(id)?.accept(param, data)
    }

    /// Rejects a request, or on the active side a response.
    "RDMACM_1.0" unsafe fn rdma_reject(id: *mut rdma_cm_id, data: *const c_void, len: u8) -> OrMinusOne {
        // SAFETY: the caller gives that many bytes or null.
        Id::find(id)?.reject(unsafe { private_data(data, len) })
    }

    /// Ends the active side's handshake, for a queue pair that the program has moved itself.
    "RDMACM_1.2" unsafe fn rdma_establish(id: *mut rdma_cm_id) -> OrMinusOne {
        let id = Id::find(id)?;
        let mut state = id.state();
        require(field!(id.qp).get().is_null())?;
        state.connection_in(Stage::RepRcvd)?;
        id.establish(&mut state);
        Ok(0)
    }

    /// Tells the passive side that its queue pair has received a message, which stands for the RTU.
    /// The driver sees that itself, so this mostly finds the connection established.
    "RDMACM_1.0" unsafe fn rdma_notify(id: *mut rdma_cm_id, event_type: u32) -> OrMinusOne {
        let id = Id::find(id)?;
        let mut state = id.state();
        let connection = state.connection()?;
        match (event_type, connection.stage) {
            (IBV_EVENT_COMM_EST, Stage::RepSent) => connection.cm.establish(),
            (IBV_EVENT_COMM_EST, Stage::Established) => return Err(Errno::ISCONN),
            _ => return Err(Errno::INVAL),
        }
        Ok(0)
    }

    /// Moves the identifier's own queue pair to the error state, and ends the connection.
    "RDMACM_1.0" unsafe fn rdma_disconnect(id: *mut rdma_cm_id) -> OrMinusOne {
        Id::find(id)?.disconnect()
    }
}

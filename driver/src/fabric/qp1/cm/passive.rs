//! The passive side of the handshake, which takes the REQ, sends the REP and waits for the RTU.
//!
//! Linux's counterparts in `core/cm.c` are `cm_match_req`, `cm_dup_req_handler` and
//! `cm_process_routed_req`.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use mthca_abi::wire::cm::{
    CommIds, FAILOVER_UNSUPPORTED, MsgResponse, NumberAndByte, RepMsg, RepOptions, ReqMsg,
    attribute, reason,
};
use mthca_abi::wire::header::PERMISSIVE_LID;
use mthca_abi::wire::mad::Mad;
use mthca_abi::wire::sa::{HopFlowRaw, PathRec, PathRecClass, SelectorValue};
use zerocopy::transmute;

use super::cm_id::{CmDisposition, CmEvents, CmId, CmState, ConnParams, LocalQp, RemoteCm};
use super::teardown::peer_gave_up_error;
use super::{ConnectionManager, messages};
use crate::error::{Error, Result, Service};
use crate::fabric::qp1::mad_agent::MadAgent;
use crate::fabric::qp1::management_info::ManagementInfo;
use crate::fabric::qp1::port_cache::PortCache;
use crate::fabric::qp1::sa::ResolvedRoute;
use crate::fabric::qp1::timers::{Task, Timers};
use crate::verbs::{
    AckTimeout, MadAddress, Mtu, PkeyTable, QpAttrs, QpModifier, RemoteQp, is_same_partition,
};

/// A REQ that the application has not answered is rejected once its sender has not repeated it for
/// this long.
const REQ_LIFETIME: Duration = Duration::from_secs(30);
/// How long a peer has to send its REQ again with a lower MTU. A peer that runs this driver tries
/// three times in that time.
const LOWER_MTU_TIMEOUT: Duration = Duration::from_secs(2);

/// A valid REQ for one of our listeners, which the application has yet to accept or reject.
#[derive(Clone)]
pub struct ReceivedReq {
    pub local_id: u32,
    pub req: ReqMsg,
    /// Tells of a REJ that comes before the application has answered.
    pub events: Arc<CmEvents>,
    /// The REQ's primary path, as seen from our side.
    pub route: ResolvedRoute,
    local_ip: Option<SocketAddrV4>,
    pub peer_ip: Option<SocketAddrV4>,
    /// The REQ's private data, without any rdma_cm header.
    pub private_data: Vec<u8>,
}

/// What a REP is built from: the REQ, and the options with which the application has accepted it.
#[derive(Clone)]
pub struct RepParams {
    received: ReceivedReq,
    attrs: QpAttrs,
    private_data: [u8; 196],
    /// When we stop waiting in `AwaitLowerMtu`.
    pub lower_mtu_deadline: Duration,
}

impl ReceivedReq {
    /// The P_Key index with which `qp` would accept the REQ. Fails if `qp` cannot be in its
    /// partition.
    pub fn pkey_index_for(&self, qp: &QpModifier, partitions: &PkeyTable) -> Result<u16> {
        let candidates = match qp.pkey_index {
            Some(index) => [Some(index), None],
            None => [partitions.port_pkey_index().ok(), partitions.endpoint_pkey_index().ok()],
        };
        let fits =
            |&index: &u16| is_same_partition(partitions.pkey(index), self.req.options.pkey());
        let found = candidates.into_iter().flatten().find(fits);
        found.ok_or(Error::Invalid("accepting with a queue pair of another partition"))
    }
}

impl RepParams {
    /// The largest MTU that both the REQ and the application allow.
    fn mtu(&self) -> Mtu {
        self.attrs.mtu.map_or(self.received.route.mtu, |own| own.min(self.received.route.mtu))
    }

    /// The error for a peer that has not lowered its MTU.
    pub fn mtu_error(&self) -> Error {
        let (requested, limit) =
            (self.received.route.mtu.bytes().into(), self.mtu().bytes().into());
        Error::OverLimit { what: "the peer's MTU", requested, limit }
    }
}

impl ConnectionManager {
    /// Puts a new REQ in its listener's backlog or rejects it, and answers a duplicate.
    pub(super) fn handle_req(
        &mut self,
        mad: &Mad,
        from: &MadAddress,
        own_ip: Option<Ipv4Addr>,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) -> CmDisposition {
        let req: ReqMsg = transmute!(mad.data);
        let remote = RemoteCm {
            gsi: *from,
            pkey: port.partitions().pkey(from.pkey_index),
            comm_id: req.local_comm_id.get(),
            node_guid: req.local_ca_guid.get(),
            qpn: req.qpn_responder_resources.number(),
        };
        if !remote.is_valid() {
            return CmDisposition::Malformed;
        }
        // A duplicate must name the same QP too, as a peer that has restarted may reuse an ID.
        if let Some(&id) = self.by_remote_id.get(&remote.id_key())
            && self.cm_ids.get(&id).is_some_and(|known| known.remote.qp_key() == remote.qp_key())
        {
            let disposition = self.update(id, port, timers, |cm_id, timers| {
                cm_id.handle_duplicate_req(&req, port, timers, mads)
            });
            return disposition.unwrap_or(CmDisposition::Unsolicited);
        }
        match self.match_req(req, &remote, own_ip, port, timers, mads.counters_mut()) {
            Ok(received) => {
                let (id, service_id, now) = (received.local_id, req.service_id.get(), timers.now());
                let events = Arc::clone(&received.events);
                let mut cm_id = CmId::new(id, service_id, CmState::ReqRcvd(received.into()), now);
                cm_id.events = events;
                // Our answers must carry the REQ's TID.
                (cm_id.remote, cm_id.last_sent.header) = (remote, mad.header);
                cm_id.deadline = now + REQ_LIFETIME;
                self.cm_ids.insert(id, cm_id);
                timers.add_task(Task::Connection(id));
                self.by_remote_id.insert(remote.id_key(), id);
                self.by_remote_qp.insert(remote.qp_key(), id);
                self.services.push_req(service_id, id);
            }
            // No `CmId` is made for a rejected REQ, so that a flood of them leaves nothing behind.
            Err(reason) => {
                let ids = CommIds { local: 0.into(), remote: req.local_comm_id };
                let rej = messages::rej(ids, MsgResponse::Req, reason, &[], port.node_guid());
                mads.send(messages::in_transaction(mad, attribute::REJ, rej), *from);
            }
        }
        CmDisposition::Handled
    }

    /// Checks a new REQ against the existing connections, the listeners and the port, and gives it
    /// a local ID. An error is the reason for the REJ.
    fn match_req(
        &mut self,
        req: ReqMsg,
        remote: &RemoteCm,
        own_ip: Option<Ipv4Addr>,
        port: &PortCache,
        timers: &mut Timers,
        counters: &mut ManagementInfo,
    ) -> Result<ReceivedReq, u16> {
        // A QP has only one connection, so any that we still have to the peer's QP is stale.
        // Linux's `cm_match_req` also ends the old connection and rejects the new REQ.
        if let Some(&old) = self.by_remote_qp.get(&remote.qp_key()) {
            let old_state = self.cm_ids.get(&old).map(|cm_id| &cm_id.state);
            let was_established = matches!(old_state, Some(CmState::Established));
            self.close_stale(old, port, timers);
            if was_established {
                return Err(reason::STALE_CONN);
            }
        }
        let listener = self.services.listener(req.service_id.get());
        let listener = listener.ok_or(reason::INVALID_SERVICE_ID)?;
        let data = messages::parse_req_private_data(listener.service, &req.private_data, own_ip)
            .ok_or(reason::INVALID_SERVICE_ID)?;
        // An extended transport type is refused, as Linux sets one only for XRC
        // (`cm_req_set_qp_type`).
        if req.transport.transport_service_type() != listener.transport
            || req.options.extended_transport() != 0
        {
            return Err(reason::INVALID_TRANSPORT_TYPE);
        }
        let route = route_from_req(&req, &remote.gsi, port)?;
        if !port.partitions().allows(req.options.pkey()) {
            return Err(reason::INVALID_SERVICE_ID);
        }
        if listener.is_full() {
            counters.over_backlog += 1;
            return Err(reason::NO_RESOURCES);
        }
        let (peer_ip, private_data) = (data.source, data.user_data.to_vec());
        let local_ip = match listener.service {
            Service::Port(number) => own_ip.map(|ip| SocketAddrV4::new(ip, number)),
            Service::Id(_) => None,
        };
        Ok(ReceivedReq {
            local_id: self.alloc_local_id(),
            req,
            events: Arc::default(),
            route,
            local_ip,
            peer_ip,
            private_data,
        })
    }

    /// Takes the oldest REQ from a listener's backlog.
    pub fn take_req(&mut self, service_id: u64) -> Option<ReceivedReq> {
        match &self.cm_ids.get(&self.services.pop_req(service_id)?)?.state {
            CmState::ReqRcvd(received) => Some(ReceivedReq::clone(received)),
            _ => None,
        }
    }

    /// Accepts the REQ of connection `id` with `qp`. `private_data` goes in the REP.
    pub fn accept(
        &mut self,
        id: u32,
        qp: LocalQp,
        private_data: [u8; 196],
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) -> Result<()> {
        self.update(id, port, timers, |cm_id, timers| {
            cm_id.accept(qp, private_data, port, timers, mads)
        })
        .unwrap_or_else(|| Err(peer_gave_up_error()))
    }

    /// Rejects the REQ or REP of connection `id`, unless it has been accepted or rejected already.
    pub fn reject(
        &mut self,
        id: u32,
        reason: u16,
        private_data: &[u8],
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        self.update(id, port, timers, |cm_id, _| {
            if matches!(cm_id.state, CmState::ReqRcvd(_) | CmState::RepRcvd(_)) {
                cm_id.send_rej(reason, private_data, port, mads);
            }
        });
    }

    /// Removes a listener, and rejects the REQs in its backlog.
    pub fn stop_listening(
        &mut self,
        service_id: u64,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        for id in self.services.remove_listener(service_id) {
            self.reject(id, reason::INVALID_SERVICE_ID, &[], port, timers, mads);
        }
    }
}

/// The primary path of `req` as seen from our side. An error is the reason for the REJ.
fn route_from_req(req: &ReqMsg, from: &MadAddress, port: &PortCache) -> Result<ResolvedRoute, u16> {
    // In `path`, "local" is the REQ's sender and "remote" is this port.
    let path = req.primary_path;
    // The limit is the MTU that the port supports, not its active MTU. OpenSM derives a path's MTU
    // from the former (`pr_rcv_get_path_parms`), and Linux's `__mthca_modify_qp` checks only the
    // card's range.
    if !(1..=port.info().max_mtu as u8).contains(&req.options.path_mtu()) {
        return Err(reason::INVALID_MTU);
    }
    // Linux's `cm_init_av_by_path` also requires the GID and the P_Key to be in the port's tables.
    port.gid_index(path.remote_gid.into()).ok_or(reason::INVALID_GID)?;
    let pkey_index = port.partitions().index_of(req.options.pkey()).or(Err(reason::UNSUPPORTED))?;
    // A sender beyond a router cannot know the LIDs in our subnet, and gives the permissive LID.
    // The LIDs of the packet that carried the REQ are then used.
    let or_packet_lid = |lid: u16, packet: u16| if lid == PERMISSIVE_LID { packet } else { lid };
    let own_lid = port.info().lid | u16::from(from.route.ml_path());
    let record = PathRec {
        dgid: path.local_gid,
        sgid: path.remote_gid,
        dlid: or_packet_lid(path.local_lid.get(), from.route.rlid()).into(),
        slid: or_packet_lid(path.remote_lid.get(), own_lid).into(),
        hop_flow_raw: HopFlowRaw::new()
            .with_hop_limit(path.class.hop_limit())
            .with_flow_label(path.flow.flow_label()),
        class: PathRecClass::new().with_tclass(path.class.tclass()),
        qos_class_sl: u16::from(path.class.sl()).into(),
        mtu: SelectorValue::exactly(req.options.path_mtu()),
        rate: SelectorValue::exactly(path.flow.packet_rate()),
        ..PathRec::default()
    };
    ResolvedRoute::new(record, pkey_index, port).ok_or(reason::INVALID_LID)
}

impl CmId {
    fn handle_duplicate_req(
        &mut self,
        req: &ReqMsg,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) -> CmDisposition {
        match &self.state {
            CmState::AwaitLowerMtu(params) if req.options.path_mtu() == params.mtu() as u8 => {
                if let Err(error) = self.send_rep(RepParams::clone(params), port, timers, mads) {
                    self.fail(error);
                }
            }
            // The application has not answered yet. An MRA tells the peer that we are slow, not
            // dead.
            CmState::ReqRcvd(_) => {
                self.deadline = timers.now() + REQ_LIFETIME;
                self.send(
                    attribute::MRA,
                    messages::mra(self.comm_ids(), MsgResponse::Req),
                    port,
                    mads,
                );
            }
            CmState::AwaitLowerMtu(_) | CmState::RepSent { .. } => self.resend(port, mads),
            CmState::TimeWait if self.last_sent_is(attribute::REJ) => self.resend(port, mads),
            _ => return CmDisposition::Unsolicited,
        }
        CmDisposition::Handled
    }

    /// Sends the REP or, if the application wants a lower MTU than the REQ's, a REJ that names it.
    fn accept(
        &mut self,
        qp: LocalQp,
        private_data: [u8; 196],
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) -> Result<()> {
        let CmState::ReqRcvd(received) = &self.state else { return Err(peer_gave_up_error()) };
        let params = RepParams {
            received: ReceivedReq::clone(received),
            attrs: qp.attrs,
            private_data,
            lower_mtu_deadline: timers.now() + LOWER_MTU_TIMEOUT,
        };
        self.attach_qp(qp, timers.now());
        if params.mtu() == params.received.route.mtu {
            return self.send_rep(params, port, timers, mads).inspect_err(|_| self.qp = None);
        }
        let rej = messages::rej_invalid_mtu(self.comm_ids(), params.mtu());
        self.send(attribute::REJ, rej, port, mads);
        timers.schedule_step(params.lower_mtu_deadline.min(self.deadline));
        self.state = CmState::AwaitLowerMtu(Box::new(params));
        Ok(())
    }

    /// Moves our QP to RTR and sends the REP. If the transition fails, a REJ is sent instead.
    fn send_rep(
        &mut self,
        params: RepParams,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) -> Result<()> {
        let (mtu, own) = (params.mtu(), params.attrs);
        let (req, received) = (params.received.req, params.received);
        let qp = self.qp.as_ref().ok_or_else(peer_gave_up_error)?;
        // A foreign QP has its depths already, so the REP must give them as they are.
        let (peer_responder_resources, peer_initiator_depth) = match qp.is_foreign() {
            true => (u8::MAX, u8::MAX),
            false => (req.qpn_responder_resources.byte(), req.initiator_depth),
        };
        let attrs = QpAttrs {
            mtu: Some(mtu),
            ack_timeout: AckTimeout::Code(req.primary_path.class.local_ack_timeout()),
            retry_count: req.sequence.retry_count(),
            rnr_retry: req.options.rnr_retry_count(),
            max_rd_atomic: own.max_rd_atomic.min(peer_responder_resources),
            max_dest_rd_atomic: own.max_dest_rd_atomic.min(peer_initiator_depth),
            ..own
        };
        let rtr = received.pkey_index_for(qp, port.partitions()).and_then(|pkey_index| {
            // The starting PSN in a REQ or REP is the one that its sender expects to receive first.
            let path = received.route.path;
            let remote = RemoteQp { path, pkey_index, qpn: self.remote.qpn, psn: qp.starting_psn };
            qp.modify_to_rtr(port.handle(), &port.handle().info()?, &remote, &attrs)
        });
        if rtr.is_err() {
            self.send_rej(reason::NO_RESOURCES, &[], port, mads);
            return rtr;
        }
        let rep = RepMsg {
            comm_ids: self.comm_ids(),
            local_qpn: NumberAndByte::new().with_number(qp.qpn),
            starting_psn: NumberAndByte::new().with_number(qp.starting_psn),
            options: RepOptions::new()
                .with_responder_resources(attrs.max_dest_rd_atomic)
                .with_initiator_depth(attrs.max_rd_atomic)
                .with_target_ack_delay(port.hca().limits.port_abilities.local_ca_ack_delay())
                .with_failover_accepted(FAILOVER_UNSUPPORTED)
                .with_flow_control(qp.flow_control)
                .with_rnr_retry_count(own.rnr_retry)
                .with_srq(qp.has_srq),
            local_ca_guid: port.node_guid().into(),
            private_data: params.private_data,
            ..RepMsg::default()
        };
        let mad = messages::in_transaction(&self.last_sent, attribute::REP, transmute!(rep));
        let ReceivedReq { route, local_ip, peer_ip, private_data, .. } = received;
        let peer_gid = route.record.dgid.into();
        let params = Box::new(ConnParams { attrs, peer_gid, local_ip, peer_ip, private_data });
        let state = CmState::RepSent { params, sq_psn: req.sequence.starting_psn() };
        self.send_with_retries(mad, state, port, timers, mads);
        Ok(())
    }

    /// Moves our QP to RTS on an RTU, or on anything else that shows that the peer has our REP.
    pub fn handle_rtu(&mut self, port: &PortCache, mads: &mut MadAgent) -> CmDisposition {
        let (params, sq_psn, qp) = match (&self.state, &self.qp) {
            (CmState::RepSent { params, sq_psn }, Some(qp)) => (params, *sq_psn, qp),
            // The peer's first packet may have established the connection before the RTU came.
            (CmState::Established, _) => return CmDisposition::Handled,
            _ => return CmDisposition::Unsolicited,
        };
        // If the peer's first packet has put the QP in the error state, the transition fails. The
        // connection is established even so, and the application sees the failure as it would have
        // after the RTU.
        let rts = qp.modify_to_rts(sq_psn, &params.attrs);
        match rts.or_else(|error| if qp.is_in_error_state() { Ok(()) } else { Err(error) }) {
            Ok(()) => {
                self.peer_ip = params.peer_ip;
                self.events.established.set(Ok(ConnParams::clone(params)));
                self.state = CmState::Established;
            }
            Err(error) => {
                self.send_rej(reason::NO_RESOURCES, &[], port, mads);
                self.fail(error);
            }
        }
        CmDisposition::Handled
    }
}

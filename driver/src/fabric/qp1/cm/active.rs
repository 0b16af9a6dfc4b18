//! The active side of the handshake, which sends the REQ, takes the REP and sends the RTU.
//!
//! Linux's counterparts in `core/cm.c` are `cm_format_req` and `cm_rep_handler`.

use std::time::Duration;

use mthca_abi::wire::cm::{
    MsgResponse, NumberAndByte, RejMsg, RepMsg, ReqMsg, ReqOptions, ReqPath, ReqPathClass,
    ReqPathFlow, ReqSequence, ReqTransport, attribute, reason,
};
use mthca_abi::wire::header::BthTransport;
use mthca_abi::wire::mad::Mad;
use zerocopy::transmute;

use super::cm_id::{CmDisposition, CmId, CmState, ConnParams, LocalQp};
use super::{ConnectionManager, LocalQpKey, messages, rdma_cm};
use crate::error::{Address, Error};
use crate::fabric::qp1::arp::{Arp, Neighbour};
use crate::fabric::qp1::mad_agent::MadAgent;
use crate::fabric::qp1::port_cache::PortCache;
use crate::fabric::qp1::query::{MAX_RETRIES, RESPONSE_TIMEOUT_CODE};
use crate::fabric::qp1::sa::{ResolvedRoute, RouteResolver};
use crate::fabric::qp1::timers::Timers;
use crate::verbs::{AckTimeout, QpAttrs, QpModifier, RemoteQp};

/// The largest code that the five bits of a local ACK timeout hold. It stands for 2.4 hours.
const MAX_ACK_TIMEOUT: u8 = 31;
/// How many "stale connection" REJs a REQ survives. Linux forgets a stale connection only when its
/// DREQ has been answered (`cm_match_req`), so a single retry may come too soon.
const STALE_RETRIES: u8 = 3;

/// The contents of a REQ that do not depend on the route.
#[derive(Clone, Copy)]
pub struct ReqParams {
    pub address: Address,
    pub service_id: u64,
    pub private_data: [u8; 92],
    pub attrs: QpAttrs,
}

/// What the active side remembers of its REQ while it waits for the REP.
#[derive(Clone, Copy)]
pub struct SentReq {
    pub address: Address,
    /// What the application has asked for, in case the address must be resolved again.
    params: ReqParams,
    neighbour: Option<Neighbour>,
    route: ResolvedRoute,
    /// The attributes that the REQ asks for.
    attrs: QpAttrs,
    stale_retries_left: u8,
}

/// A REP, with what the active side had settled before it.
#[cfg_attr(not(feature = "raw"), allow(unused, reason = "only a foreign QP needs it"))]
pub struct ReceivedRep {
    pub rep: RepMsg,
    pub route: ResolvedRoute,
    pub attrs: QpAttrs,
}

/// Why a REP cannot be accepted.
struct RepFailure {
    /// The reason in our REJ.
    reason: u16,
    /// The error for the application.
    error: Error,
}

impl ConnectionManager {
    /// Starts to connect `qp`, and returns the connection's local ID.
    pub fn connect(
        &mut self,
        params: ReqParams,
        qp: LocalQp,
        arp: &mut Option<Arp>,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) -> u32 {
        let (id, now) = (self.alloc_local_id(), timers.now());
        let ReqParams { address, service_id, .. } = params;
        let resolver = RouteResolver::new(address, service_id, qp.modifier.pkey_index, now);
        let state = CmState::ResolvingRoute { resolver: resolver.into(), params: params.into() };
        let mut cm_id = CmId::new(id, service_id, state, now);
        cm_id.attach_qp(qp, now);
        self.cm_ids.insert(id, cm_id);
        self.advance(id, arp, port, timers, mads);
        id
    }

    /// Turns off the retries after a "stale connection" REJ if the application has reset the QP out
    /// of a recent connection. The application then caused the REJ, and so must see it. The recent
    /// connection is recognised by its QPN, as it is still in our table.
    pub(super) fn forbid_stale_retry_if_qp_was_reset(&mut self, id: u32) {
        let Some(CmId { local_qpn, state: CmState::ReqSent(_), .. }) = self.cm_ids.get(&id) else {
            return;
        };
        let key = |awaits_rtu| LocalQpKey { qpn: *local_qpn, awaits_rtu };
        let was_reset = self.local_qps.keys_with(key(false)..=key(true)).any(|other| other != id);
        if let Some(CmId { state: CmState::ReqSent(sent), .. }) = self.cm_ids.get_mut(&id)
            && was_reset
        {
            sent.stale_retries_left = 0;
        }
    }
}

impl CmId {
    /// Sends the REQ, once its route has been resolved.
    pub fn send_req(
        &mut self,
        route: ResolvedRoute,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        let (CmState::ResolvingRoute { params, resolver }, Some(qp)) = (&self.state, &self.qp)
        else {
            return;
        };
        let (params, neighbour) = (**params, resolver.neighbour());
        let ReqParams { address, service_id, private_data, mut attrs } = params;
        let mtu = attrs.mtu.map_or(route.mtu, |own| own.min(route.mtu));
        attrs.mtu = Some(mtu);
        let (record, pkey) = (route.record, port.partitions().pkey(route.remote_gsi.pkey_index));
        let ack_timeout = match attrs.ack_timeout {
            AckTimeout::Unset => {
                ack_timeout(&route, port.hca().limits.port_abilities.local_ca_ack_delay())
            }
            // A code of 0 means no timeout, but a Linux peer would turn it into 8 µs
            // (`cm_format_paths_from_req`, `cm_init_av_by_path`).
            AckTimeout::Code(0) => MAX_ACK_TIMEOUT,
            AckTimeout::Code(code) => code,
        };
        let req = ReqMsg {
            local_comm_id: self.local_id.into(),
            service_id: service_id.into(),
            local_ca_guid: port.node_guid().into(),
            qpn_responder_resources: NumberAndByte::new()
                .with_number(qp.qpn)
                .with_byte(attrs.max_dest_rd_atomic),
            initiator_depth: attrs.max_rd_atomic,
            transport: ReqTransport::new()
                .with_transport_service_type(if qp.is_reliable {
                    BthTransport::Rc
                } else {
                    BthTransport::Uc
                })
                .with_flow_control(qp.flow_control)
                .with_remote_cm_response_timeout(RESPONSE_TIMEOUT_CODE),
            sequence: ReqSequence::new()
                .with_starting_psn(qp.starting_psn)
                .with_retry_count(attrs.retry_count)
                .with_local_cm_response_timeout(RESPONSE_TIMEOUT_CODE),
            options: ReqOptions::new()
                .with_pkey(pkey)
                .with_path_mtu(mtu as u8)
                .with_rnr_retry_count(attrs.rnr_retry)
                .with_max_cm_retries(MAX_RETRIES)
                .with_srq(qp.has_srq),
            primary_path: ReqPath {
                local_lid: record.slid,
                remote_lid: record.dlid,
                local_gid: record.sgid,
                remote_gid: record.dgid,
                flow: ReqPathFlow::new()
                    .with_flow_label(record.hop_flow_raw.flow_label())
                    .with_packet_rate(record.rate.value()),
                class: ReqPathClass::new()
                    .with_tclass(record.class.tclass())
                    .with_hop_limit(record.hop_flow_raw.hop_limit())
                    .with_sl(record.sl())
                    .with_subnet_local(route.remote_gsi.grh.is_none())
                    .with_local_ack_timeout(ack_timeout),
            },
            private_data,
            ..ReqMsg::default()
        };
        (self.remote.gsi, self.remote.pkey) = (route.remote_gsi, pkey);
        let mad = messages::new_transaction(attribute::REQ, transmute!(req), mads);
        let sent =
            SentReq { address, params, neighbour, route, attrs, stale_retries_left: STALE_RETRIES };
        self.send_with_retries(mad, CmState::ReqSent(Box::new(sent)), port, timers, mads);
    }

    /// Withdraws a REQ that has been repeated in vain and starts again, if another port has taken
    /// over the peer's IP address.
    pub(super) fn follow_moved_address(
        &mut self,
        arp: &mut Option<Arp>,
        port: &PortCache,
        timers: &mut Timers,
        mads: &mut MadAgent,
    ) {
        let is_silent = self.retry.sends() > 1 && !self.has_recent_mra(timers.now());
        if let CmState::ReqSent(sent) = &self.state
            && let (true, Some(neighbour), Some(arp)) = (is_silent, sent.neighbour, arp)
            && arp.has_moved(neighbour, port, timers)
        {
            let params = sent.params;
            // The old port may have the REQ, even though we have not heard from it.
            self.send_rej(reason::TIMEOUT, &[], port, mads);
            self.resolve_again(params, None, timers.now());
            timers.schedule_step_now();
        }
    }

    /// Goes back to `ResolvingRoute`. With `refuser`, the handshake fails as that neighbour's REJ
    /// has said, unless the address has moved.
    fn resolve_again(&mut self, params: ReqParams, refuser: Option<Neighbour>, now: Duration) {
        let pkey_index = self.qp.as_ref().and_then(|qp| qp.pkey_index);
        let mut resolver = RouteResolver::new(params.address, params.service_id, pkey_index, now);
        if let Some(refuser) = refuser {
            resolver.doubt(refuser, Error::NobodyListening(params.address), now);
        }
        self.state = CmState::ResolvingRoute { resolver: resolver.into(), params: params.into() };
    }

    /// Keeps the handshake going if `rej` names a lower MTU or a stale connection, or may come from
    /// a port that has given up the IP address, as another try can then succeed. Returns `false`,
    /// having changed nothing, for any other REJ.
    pub(super) fn try_recover_from_rej(
        &mut self,
        rej: &RejMsg,
        port: &PortCache,
        now: Duration,
        mads: &mut MadAgent,
    ) -> bool {
        let CmState::ReqSent(sent) = &mut self.state else { return false };
        if let Some(mtu) = messages::mtu_in_rej(rej) {
            // A REJ whose MTU is not lower than ours is a late duplicate, and is ignored.
            if Some(mtu) < sent.attrs.mtu {
                sent.attrs.mtu = Some(mtu);
                let mut req: ReqMsg = transmute!(self.last_sent.data);
                req.options.set_path_mtu(mtu as u8);
                self.last_sent.data = transmute!(req);
                self.retry.restart(now);
                self.resend(port, mads);
            }
            return true;
        }
        // A port gives the same reason for an IP address that it no longer has as for a service
        // that it lacks. Only a new ARP request tells the two apart.
        let cached = sent.neighbour.filter(|neighbour| neighbour.is_cached);
        if rej.cause.reason() == reason::INVALID_SERVICE_ID && cached.is_some() {
            let params = sent.params;
            self.resolve_again(params, cached, now);
            return true;
        }
        // The peer still has a connection to a QP of this number, which the card's last owner made.
        // It ends that connection as it rejects our REQ, so the same REQ can then succeed.
        if rej.cause.reason() == reason::STALE_CONN && sent.stale_retries_left > 0 {
            sent.stale_retries_left -= 1;
            // The first retry goes at once, and the others when the retry timer expires.
            if sent.stale_retries_left == STALE_RETRIES - 1 {
                self.resend(port, mads);
            }
            return true;
        }
        false
    }

    pub fn handle_rep(
        &mut self,
        mad: &Mad,
        port: &PortCache,
        mads: &mut MadAgent,
    ) -> CmDisposition {
        let rep: RepMsg = transmute!(mad.data);
        match &self.state {
            CmState::ReqSent(sent) => {
                self.remote.comm_id = rep.comm_ids.local.get();
                self.remote.node_guid = rep.local_ca_guid.get();
                self.remote.qpn = rep.local_qpn.number();
                match self.move_qp_to_rts(sent, &rep, port) {
                    Ok(params) if self.qp.as_ref().is_some_and(QpModifier::is_foreign) => {
                        let (route, attrs) = (sent.route, params.attrs);
                        self.events.replied.set(ReceivedRep { rep, route, attrs });
                        self.state = CmState::RepRcvd(Box::new(params));
                    }
                    Ok(params) => self.send_rtu(params, port, mads),
                    Err(RepFailure { reason, error }) => {
                        self.send_rej(reason, &[], port, mads);
                        self.fail(error);
                    }
                }
            }
            // The application is still moving its QP. An MRA tells the peer that we are slow, not dead.
            CmState::RepRcvd(_) => {
                self.send(
                    attribute::MRA,
                    messages::mra(self.comm_ids(), MsgResponse::Rep),
                    port,
                    mads,
                );
            }
            // The peer repeats its REP because our RTU was lost.
            CmState::Established if self.last_sent_is(attribute::RTU) => self.resend(port, mads),
            // We have given up and the peer does not know. Our REJ was lost or crossed this REP, or
            // the peer has accepted a duplicate of a REQ that it had rejected.
            CmState::TimeWait => {
                let (ids, guid) = (messages::swap_ids(rep.comm_ids), port.node_guid());
                let rej = messages::rej(ids, MsgResponse::Rep, reason::TIMEOUT, &[], guid);
                mads.send(messages::in_transaction(mad, attribute::REJ, rej), self.remote.gsi);
            }
            _ => return CmDisposition::Unsolicited,
        }
        CmDisposition::Handled
    }

    fn send_rtu(&mut self, params: ConnParams, port: &PortCache, mads: &mut MadAgent) {
        self.send(attribute::RTU, messages::rtu_or_drep(self.comm_ids()), port, mads);
        self.peer_ip = params.peer_ip;
        self.events.established.set(Ok(params));
        self.state = CmState::Established;
    }

    /// Ends the handshake on whichever side has only its last step left.
    pub fn establish(&mut self, port: &PortCache, mads: &mut MadAgent) {
        match &self.state {
            CmState::RepRcvd(params) => self.send_rtu(ConnParams::clone(params), port, mads),
            _ => _ = self.handle_rtu(port, mads),
        }
    }

    /// Settles the QP's attributes from our REQ and the peer's REP, and moves the QP through RTR to
    /// RTS.
    fn move_qp_to_rts(
        &self,
        sent: &SentReq,
        rep: &RepMsg,
        port: &PortCache,
    ) -> Result<ConnParams, RepFailure> {
        let SentReq { address, route, attrs: asked, .. } = *sent;
        let Some(qp) = self.qp.as_ref().filter(|_| self.remote.is_valid()) else {
            return Err(RepFailure {
                reason: reason::INVALID_COMM_ID,
                error: Error::BadPeer("reply"),
            });
        };
        let mut attrs = asked;
        if qp.is_reliable {
            // Linux takes the REP's initiator depth as its responder resources, even if its REQ
            // offered fewer (`cm_rep_handler`). Only the card's limit is enforced
            // (`mthca_modify_qp`).
            if u32::from(rep.options.initiator_depth()) > port.hca().limits.responder_depth {
                let error = Error::BadPeer("read depth");
                return Err(RepFailure { reason: reason::INSUFFICIENT_RESP_RESOURCES, error });
            }
            if asked.max_dest_rd_atomic > 0 {
                attrs.max_dest_rd_atomic = rep.options.initiator_depth();
            }
            if let AckTimeout::Unset = asked.ack_timeout {
                attrs.ack_timeout =
                    AckTimeout::Code(ack_timeout(&route, rep.options.target_ack_delay()));
            }
            attrs.max_rd_atomic = asked.max_rd_atomic.min(rep.options.responder_resources());
            attrs.rnr_retry = rep.options.rnr_retry_count();
        }
        let no_resources = |error| RepFailure { reason: reason::NO_RESOURCES, error };
        let pkey_index =
            qp.pkey_index.map_or_else(|| port.partitions().index_of(self.remote.pkey), Ok);
        let pkey_index = pkey_index.map_err(no_resources)?;
        // The starting PSN in a REQ or REP is the one that its sender expects to receive first.
        let remote =
            RemoteQp { path: route.path, pkey_index, qpn: self.remote.qpn, psn: qp.starting_psn };
        (port.handle().info())
            .and_then(|info| qp.modify_to_rtr(port.handle(), &info, &remote, &attrs))
            .and_then(|()| qp.modify_to_rts(rep.starting_psn.number(), &attrs))
            .map_err(no_resources)?;
        let peer_ip = if let Address::Ip(ip) = address { Some(ip) } else { None };
        let header =
            peer_ip.and_then(|ip| rdma_cm::strip_cma_header(&sent.params.private_data, *ip.ip()));
        Ok(ConnParams {
            attrs,
            peer_gid: route.record.dgid.into(),
            local_ip: header.map(|(source, _)| source),
            peer_ip,
            private_data: rep.private_data.to_vec(),
        })
    }
}

/// The local ACK timeout for `route`: the packet lifetime in each direction, plus the ACK delay of
/// the card that acknowledges. The lifetime, the delay and the result are all encoded as base-2
/// logarithms, so the sum is rounded to the nearer power of two, and up from half way. The result
/// equals that of Linux's `cm_ack_timeout`.
fn ack_timeout(route: &ResolvedRoute, ack_delay: u8) -> u8 {
    let sum = (2_u128 << route.record.packet_life.value()) + (1 << ack_delay);
    ((sum + sum / 3).ilog2() as u8).min(MAX_ACK_TIMEOUT)
}

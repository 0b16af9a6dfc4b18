//! The accepting end of the handshake.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use mthca_abi::wire::cm::{
    FAILOVER_UNSUPPORTED, Ids, NumberAndByte, Reply, ReplyTerms, Request, Subject, attribute,
    reason,
};
use mthca_abi::wire::header::PERMISSIVE_LID;
use mthca_abi::wire::mad::Mad;
use mthca_abi::wire::sa::{PathClass, PathRecord, PathRoute, Selected};
use zerocopy::transmute;

use super::closing::withdrawn;
use super::session::{Agreement, Own, Peer, Session, State};
use super::{ConnectionManager, messages};
use crate::error::Result;
use crate::fabric::local::LocalPort;
use crate::fabric::route::Route;
use crate::verbs::{MadAddress, Remote, Terms};

/// A request is forgotten once its sender has not repeated it for this long.
const OFFER_LIFE: Duration = Duration::from_secs(30);

/// A request that a listener could accept.
#[derive(Clone)]
pub struct Offer {
    pub id: u32,
    pub request: Request,
    pub route: Route,
    pub peer_ip: Option<SocketAddrV4>,
    pub private_data: Vec<u8>,
}

impl ConnectionManager {
    /// Takes a REQ.
    pub(super) fn requested(
        &mut self,
        mad: &Mad,
        from: &MadAddress,
        own_ip: Option<Ipv4Addr>,
        local: &mut LocalPort,
    ) {
        let request: Request = transmute!(mad.data);
        let peer = Peer {
            agent: *from,
            id: request.local_id.get(),
            node_guid: request.node_guid.get(),
            queue_pair: request.queue_pair.number(),
        };
        if peer.id == 0 || peer.queue_pair <= 1 {
            return local.counts.malformed += 1;
        }
        if let Some(&id) = self.by_request.get(&peer.request_key()) {
            let expected = self.update(id, local, Session::requested_again);
            return local.counts.unsolicited += u64::from(expected != Some(true));
        }
        match self.screen(request, &peer, own_ip, local) {
            Ok(offer) => {
                let (id, service_id) = (offer.id, request.service_id.get());
                let mut session = Session::new(id, service_id, State::Offered(offer.into()), local);
                (session.peer, session.last.header) = (peer, mad.header);
                session.deadline = local.now + OFFER_LIFE;
                self.sessions.insert(id, session);
                self.waiting.insert(id);
                self.by_request.insert(peer.request_key(), id);
                self.by_peer_qp.insert((peer.node_guid, peer.queue_pair), id);
                self.services.offer(service_id, id, local);
            }
            // No session, so that a flood leaves nothing behind.
            Err(reason) => {
                let ids = Ids { local: 0.into(), remote: request.local_id };
                let reject = messages::reject(ids, Subject::Request, reason, &[], local);
                local.send(messages::answer(mad, attribute::REJECT, reject), *from);
            }
        }
    }

    /// The offer to make of a new request, or the reason to reject it.
    fn screen(
        &mut self,
        request: Request,
        peer: &Peer,
        own_ip: Option<Ipv4Addr>,
        local: &mut LocalPort,
    ) -> Result<Offer, u16> {
        // One queue pair has one connection, so the peer has lost the one that we still have.
        if let Some(&old) = self.by_peer_qp.get(&(peer.node_guid, peer.queue_pair))
            && self.update(old, local, Session::superseded) == Some(true)
        {
            return Err(reason::STALE);
        }
        let listening = self.services.listener(request.service_id.get());
        let listening = listening.ok_or(reason::INVALID_SERVICE_ID)?;
        let (peer_ip, private_data) =
            messages::open_data(listening.service, &request.private_data, own_ip)
                .ok_or(reason::INVALID_SERVICE_ID)?;
        if request.transport.kind() != listening.transport
            || request.terms.extended_transport() != 0
        {
            return Err(reason::INVALID_TRANSPORT);
        }
        let route = route_back(&request, &peer.agent, local)?;
        if listening.is_full() {
            local.counts.over_backlog += 1;
            return Err(reason::NO_RESOURCES);
        }
        let private_data = private_data.to_vec();
        Ok(Offer { id: self.new_id(), request, route, peer_ip, private_data })
    }

    /// The oldest request in a listener's backlog.
    pub fn next_offer(&mut self, service_id: u64) -> Option<Offer> {
        match &self.sessions.get(&self.services.take(service_id)?)?.state {
            State::Offered(offer) => Some(Offer::clone(offer)),
            _ => None,
        }
    }

    pub fn accept(
        &mut self,
        id: u32,
        own: Own,
        data: [u8; 196],
        local: &mut LocalPort,
    ) -> Result<()> {
        let accepted = self.update(id, local, |session, local| session.accept(own, data, local));
        accepted.flatten().unwrap_or_else(|| Err(withdrawn()))
    }

    /// Does nothing to a request that has been answered.
    pub fn reject(&mut self, id: u32, reason: u16, private_data: &[u8], local: &mut LocalPort) {
        self.update(id, local, |session, local| {
            if matches!(session.state, State::Offered(_)) {
                session.reject(reason, private_data, local);
            }
        });
    }

    pub fn stop_listening(&mut self, service_id: u64, local: &mut LocalPort) {
        for id in self.services.stop_listening(service_id, local) {
            self.reject(id, reason::INVALID_SERVICE_ID, &[], local);
        }
    }
}

/// The path of a request as seen from our end, or the reason to reject it.
fn route_back(request: &Request, from: &MadAddress, local: &LocalPort) -> Result<Route, u16> {
    let path = request.path;
    if !(1..=local.info.mtu as u8).contains(&request.terms.mtu()) {
        return Err(reason::INVALID_MTU);
    }
    local.gid_index(path.remote_gid.into()).ok_or(reason::INVALID_GID)?;
    let pkey_index = local.pkey_index(request.terms.pkey()).ok_or(reason::UNSUPPORTED)?;
    // A sender beyond a router cannot know the LIDs on our side.
    let or_as_it_came = |lid: u16, seen: u16| if lid == PERMISSIVE_LID { seen } else { lid };
    let own_lid = local.info.lid | u16::from(from.route.path_bits());
    let record = PathRecord {
        destination_gid: path.local_gid,
        source_gid: path.remote_gid,
        destination_lid: or_as_it_came(path.local_lid.get(), from.route.lid()).into(),
        source_lid: or_as_it_came(path.remote_lid.get(), own_lid).into(),
        route: PathRoute::new()
            .with_hop_limit(path.class.hop_limit())
            .with_flow_label(path.flow.flow_label()),
        class: PathClass::new().with_traffic_class(path.class.traffic_class()),
        quality: u16::from(path.class.service_level()).into(),
        mtu: Selected::exactly(request.terms.mtu()),
        rate: Selected::exactly(path.flow.rate()),
        ..PathRecord::default()
    };
    Route::new(record, pkey_index, local).ok_or(reason::INVALID_LID)
}

impl Session {
    fn requested_again(&mut self, local: &mut LocalPort) -> bool {
        match self.state {
            State::Offered(_) => {
                self.deadline = local.now + OFFER_LIFE;
                self.say(attribute::RECEIPT, messages::receipt(self.ids()), local);
            }
            State::Replying(..) => self.say_again(local),
            State::Over if self.has_rejected() => self.say_again(local),
            _ => return false,
        }
        true
    }

    /// `None` if it is no longer on offer.
    fn accept(&mut self, own: Own, data: [u8; 196], local: &mut LocalPort) -> Option<Result<()>> {
        let State::Offered(offer) = &self.state else { return None };
        let Offer { request, route, peer_ip, private_data, .. } = Offer::clone(offer);
        let terms = Terms {
            mtu: Some(route.mtu),
            ack_timeout: request.path.class.ack_timeout(),
            retries: request.sequence.retries(),
            rnr_retries: request.terms.rnr_retries(),
            read_depth: own.terms.read_depth.min(request.queue_pair.byte()),
            responder_depth: own.terms.responder_depth.min(request.read_depth),
            ..own.terms
        };
        let wiring = &own.wiring;
        let remote = Remote { path: route.path, queue_pair: self.peer.queue_pair, psn: wiring.psn };
        if let Err(error) = wiring.start_receiving(&local.port, &remote, &terms) {
            self.reject(reason::NO_RESOURCES, &[], local);
            return Some(Err(error));
        }
        let reply = Reply {
            ids: self.ids(),
            queue_pair: NumberAndByte::new().with_number(wiring.number),
            psn: NumberAndByte::new().with_number(wiring.psn),
            terms: ReplyTerms::new()
                .with_responder_depth(terms.responder_depth)
                .with_read_depth(terms.read_depth)
                .with_ack_delay(local.hca.limits.port_abilities.ack_delay())
                .with_failover(FAILOVER_UNSUPPORTED)
                .with_flow_control(wiring.is_reliable && !wiring.shares_receives)
                .with_rnr_retries(own.terms.rnr_retries)
                .with_shared_receives(wiring.shares_receives),
            node_guid: local.node_guid.into(),
            private_data: data,
            ..Reply::default()
        };
        self.adopt(own, local);
        let peer_gid = route.record.destination_gid.into();
        let agreement = Agreement { terms, peer_gid, peer_ip, private_data };
        let reply = messages::answer(&self.last, attribute::REPLY, transmute!(reply));
        let state = State::Replying(agreement.into(), request.sequence.psn());
        self.ask(reply.header, reply.data, state, local);
        Some(Ok(()))
    }

    /// Takes an RTU, or whatever else shows that the peer has our REP.
    pub fn confirmed(&mut self, local: &mut LocalPort) -> bool {
        let (State::Replying(agreement, psn), Some(wiring)) = (&self.state, &self.wiring) else {
            // The first packet may have come before the RTU.
            return matches!(self.state, State::Open);
        };
        // If the first packet has stopped the queue pair, the application learns of that as it
        // would have after the RTU.
        let started = wiring.start_sending(*psn, &agreement.terms);
        match started.or_else(|error| if wiring.has_failed() { Ok(()) } else { Err(error) }) {
            Ok(()) => {
                self.outcomes.opened.keep(Ok(Agreement::clone(agreement)), local);
                self.state = State::Open;
            }
            Err(error) => {
                self.reject(reason::NO_RESOURCES, &[], local);
                self.fail(error, local);
            }
        }
        true
    }
}

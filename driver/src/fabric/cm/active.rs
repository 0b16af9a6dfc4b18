//! The connecting end of the handshake.

use mthca_abi::wire::cm::{
    self, NumberAndByte, PathClass, PathFlow, Reply, Request, RequestPath, RequestSequence,
    RequestTerms, RequestTransport, Subject, attribute, reason,
};
use mthca_abi::wire::header::Transport;
use mthca_abi::wire::mad::{Class, Mad, Method};
use zerocopy::transmute;

use super::session::{Agreement, Own, Proposal, Session, State};
use super::{ConnectionManager, messages};
use crate::error::Error;
use crate::fabric::address::Address;
use crate::fabric::arp::Arp;
use crate::fabric::local::LocalPort;
use crate::fabric::query::{RETRIES, TIMEOUT_CODE};
use crate::fabric::route::{Route, Search};
use crate::verbs::{Remote, Terms};

/// What a request will need, once it has a path.
#[derive(Clone, Copy)]
pub struct Dial {
    pub address: Address,
    pub service_id: u64,
    pub private_data: [u8; 92],
    pub terms: Terms,
}

impl ConnectionManager {
    /// Returns the session's ID.
    pub fn connect(
        &mut self,
        dial: Dial,
        own: Own,
        arp: &mut Option<Arp>,
        local: &mut LocalPort,
    ) -> u32 {
        let id = self.new_id();
        let search = Search::new(dial.address, dial.service_id, own.wiring.pkey_index, local);
        let state = State::Resolving(Box::new((search, dial)));
        let mut session = Session::new(id, dial.service_id, state, local);
        session.adopt(own, local);
        self.sessions.insert(id, session);
        self.update(id, local, |session, local| session.advance(arp, local));
        id
    }
}

impl Session {
    pub fn request(&mut self, route: Route, local: &mut LocalPort) {
        let (State::Resolving(resolving), Some(wiring)) = (&self.state, &self.wiring) else {
            return;
        };
        let Dial { address, service_id, private_data, mut terms } = resolving.1;
        let mtu = *terms.mtu.insert(terms.mtu.map_or(route.mtu, |own| own.min(route.mtu)));
        let record = route.record;
        let request = Request {
            local_id: self.id.into(),
            service_id: service_id.into(),
            node_guid: local.node_guid.into(),
            queue_pair: NumberAndByte::new()
                .with_number(wiring.number)
                .with_byte(terms.responder_depth),
            read_depth: terms.read_depth,
            transport: RequestTransport::new()
                .with_kind(if wiring.is_reliable { Transport::Rc } else { Transport::Uc })
                .with_flow_control(wiring.is_reliable && !wiring.shares_receives)
                .with_remote_response_timeout(TIMEOUT_CODE),
            sequence: RequestSequence::new()
                .with_psn(wiring.psn)
                .with_retries(terms.retries)
                .with_local_response_timeout(TIMEOUT_CODE),
            terms: RequestTerms::new()
                .with_pkey(local.pkey(wiring.pkey_index))
                .with_mtu(mtu as u8)
                .with_rnr_retries(terms.rnr_retries)
                .with_message_retries(RETRIES)
                .with_shared_receives(wiring.shares_receives),
            path: RequestPath {
                local_lid: record.source_lid,
                remote_lid: record.destination_lid,
                local_gid: record.source_gid,
                remote_gid: record.destination_gid,
                flow: PathFlow::new()
                    .with_flow_label(record.route.flow_label())
                    .with_rate(record.rate.value()),
                class: PathClass::new()
                    .with_traffic_class(record.class.traffic_class())
                    .with_hop_limit(record.route.hop_limit())
                    .with_service_level(record.service_level())
                    .with_subnet_local(route.agent.grh.is_none())
                    .with_ack_timeout(terms.ack_timeout),
            },
            private_data,
            ..Request::default()
        };
        self.peer.agent = route.agent;
        let header =
            local.begin(Class::Communication, cm::CLASS_VERSION, Method::Send, attribute::REQUEST);
        let state = State::Requesting(Box::new(Proposal { address, route, terms }));
        self.ask(header, transmute!(request), state, local);
    }

    /// Takes a REP.
    pub fn replied(&mut self, mad: &Mad, local: &mut LocalPort) -> bool {
        let reply: Reply = transmute!(mad.data);
        match &self.state {
            State::Requesting(proposal) => {
                let Proposal { address, route, terms } = **proposal;
                self.peer.id = reply.ids.local.get();
                self.peer.node_guid = reply.node_guid.get();
                self.peer.queue_pair = reply.queue_pair.number();
                match self.agree(&reply, address, &route, terms, local) {
                    Ok(agreement) => {
                        self.say(attribute::READY, messages::confirmation(self.ids()), local);
                        self.outcomes.opened.keep(Ok(agreement), local);
                        self.state = State::Open;
                    }
                    Err((reason, error)) => {
                        self.reject(reason, &[], local);
                        self.fail(error, local);
                    }
                }
            }
            // Our RTU was lost.
            State::Open if self.last.header.attribute_id == attribute::READY => {
                self.say_again(local);
            }
            // Our REJ was, or it crossed this, or the peer has accepted a repeat of a request that
            // it had rejected.
            State::Over => {
                let ids = messages::mirror(reply.ids);
                let reject = messages::reject(ids, Subject::Reply, reason::TIMEOUT, &[], local);
                local.send(messages::answer(mad, attribute::REJECT, reject), self.peer.agent);
            }
            _ => return false,
        }
        true
    }

    /// Connects our queue pair, or gives the reason for the peer and the error for us.
    fn agree(
        &self,
        reply: &Reply,
        address: Address,
        route: &Route,
        asked: Terms,
        local: &LocalPort,
    ) -> Result<Agreement, (u16, Error)> {
        let wiring = self.wiring.as_ref().filter(|_| self.peer.id != 0 && self.peer.queue_pair > 1);
        let wiring = wiring.ok_or((reason::INVALID_ID, Error::BadPeer("reply")))?;
        let mut terms = asked;
        if wiring.is_reliable {
            if reply.terms.read_depth() > asked.responder_depth {
                return Err((reason::READ_DEPTH, Error::BadPeer("read depth")));
            }
            terms.responder_depth = reply.terms.read_depth();
            terms.read_depth = asked.read_depth.min(reply.terms.responder_depth());
            terms.rnr_retries = reply.terms.rnr_retries();
        }
        let remote = Remote { path: route.path, queue_pair: self.peer.queue_pair, psn: wiring.psn };
        (wiring.start_receiving(&local.port, &remote, &terms))
            .and_then(|()| wiring.start_sending(reply.psn.number(), &terms))
            .map_err(|error| (reason::NO_RESOURCES, error))?;
        Ok(Agreement {
            terms,
            peer_gid: route.record.destination_gid.into(),
            peer_ip: if let Address::Ip(ip) = address { Some(ip) } else { None },
            private_data: reply.private_data.to_vec(),
        })
    }
}

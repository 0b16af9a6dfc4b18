//! A connection between RC queue pairs, of which the connection manager knows only the numbers.

use std::net::SocketAddrV4;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::qp::ServiceType;
use mthca_abi::wire::cm::reason;
use mthca_abi::wire::sa::{PathRec, SelectorValue};

use crate::error::{Address, Error, Result};
use crate::fabric::ConnectionRequest;
use crate::fabric::qp1::cm::{
    CloseReason, CmEvents, LocalQp, ReceivedRep, ReceivedReq, ReqParams, pad_private_data,
    req_private_data,
};
use crate::fabric::qp1::gsi_handle::GsiHandle;
use crate::verbs::{Path, Port, QpAttrs, QpModifier, Rc};

/// What a REQ or a REP says of its sender's queue pair.
#[derive(Clone, Copy, Default)]
#[allow(missing_docs, reason = "the fields have their names in the messages")]
pub struct Offer {
    pub qpn: u32,
    pub has_srq: bool,
    pub flow_control: bool,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    /// Only a REQ has this. It holds for both ends.
    pub retry_count: u8,
    /// How often the other end is to retry after an RNR NAK.
    pub rnr_retry_count: u8,
}

/// What the handshake has settled, and this end's queue pair needs for RTR and RTS.
#[allow(missing_docs, reason = "the fields have their names in `ibv_qp_attr`")]
pub struct Terms {
    pub peer: Offer,
    /// The private data of the peer's REQ or REP, without rdma_cm's header.
    pub private_data: Vec<u8>,
    pub record: PathRec,
    pub path: Path,
    pub pkey_index: u16,
    pub path_mtu: u8,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub timeout: u8,
    pub retry_count: u8,
}

/// A step in a connection's life.
pub enum Progress {
    /// The REP has come. Move the queue pair to RTS, and then [establish](CmId::establish).
    Replied(Box<Terms>),
    /// This end has sent or received the RTU.
    Established,
    /// The peer has sent a REJ, with this reason and private data.
    Rejected(u16, Vec<u8>),
    /// The handshake has failed in another way.
    Failed(Error),
    /// The connection has ended.
    Closed {
        /// Whether our DREQ got no answer.
        timed_out: bool,
    },
}

/// One end of a connection. Dropping it ends the connection or the handshake, and tells the peer.
pub struct CmId {
    local_id: u32,
    /// The PSN that this end's REQ or REP asks the peer to start with.
    psn: u32,
    events: Arc<CmEvents>,
    /// On the passive side. Its drop rejects the request, unless that has been answered.
    request: Option<ConnectionRequest<Rc>>,
    port: Port,
}

impl CmId {
    /// Starts the active side of a handshake.
    pub fn connect(
        port: &Port,
        source_port: u16,
        to: SocketAddrV4,
        offer: Offer,
        private_data: &[u8],
    ) -> Result<Self> {
        let (psn, events) = (port.context.hca.random() & Number::MASK, Arc::default());
        let (address, qp) = (Address::Ip(to), offer.local_qp(psn, None, &events));
        let local_id = GsiHandle::of(port).try_with(|gsi| {
            let from = (gsi.ip_address(), Some(source_port));
            let params = ReqParams {
                address,
                service_id: address.service().id(ServiceType::Rc),
                private_data: req_private_data(address, private_data, from, &gsi.port)?,
                attrs: qp.attrs,
            };
            Ok(gsi.cm.connect(params, qp, &mut gsi.arp, &gsi.port, &mut gsi.timers, &mut gsi.mads))
        })?;
        Ok(Self { local_id, psn, events, request: None, port: port.clone() })
    }

    /// Takes over the passive side of a handshake.
    pub fn from_request(request: ConnectionRequest<Rc>) -> (Self, Terms) {
        let (port, received) = (request.port.clone(), &request.req);
        let (local_id, psn) = (received.local_id, port.context.hca.random() & Number::MASK);
        let (terms, events) = (Terms::of_req(received, psn), Arc::clone(&received.events));
        (Self { local_id, psn, events, request: Some(request), port }, terms)
    }

    /// Sends the REP. The queue pair must be ready to receive.
    pub fn accept(&self, offer: Offer, private_data: &[u8]) -> Result<()> {
        let request =
            self.request.as_ref().ok_or(Error::Invalid("accepting on the active side"))?;
        let qp = offer.local_qp(self.psn, Some(request.pkey_index()), &self.events);
        let data = pad_private_data(private_data)?;
        GsiHandle::of(&self.port).try_with(|gsi| {
            gsi.cm.accept(self.local_id, qp, data, &gsi.port, &mut gsi.timers, &mut gsi.mads)
        })
    }

    /// Rejects the peer's REQ or REP, or withdraws our own. Only a rejection carries `private_data`.
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        let (reason, data) = (reason::CONSUMER_DEFINED, pad_private_data::<148>(private_data)?);
        GsiHandle::of(&self.port).with(|gsi| {
            gsi.cm.reject(self.local_id, reason, &data, &gsi.port, &mut gsi.timers, &mut gsi.mads);
            gsi.cm.release_qp(self.local_id, &gsi.port, &mut gsi.timers, &mut gsi.mads);
        });
        Ok(())
    }

    /// On the active side, sends the RTU. On the passive side, goes on as if the RTU had come.
    pub fn establish(&self) {
        GsiHandle::of(&self.port)
            .with(|gsi| gsi.cm.establish(self.local_id, &gsi.port, &mut gsi.timers, &mut gsi.mads));
    }

    /// Sends a DREQ, if the connection is established.
    pub fn disconnect(&self) {
        GsiHandle::of(&self.port).with(|gsi| {
            gsi.cm.disconnect(self.local_id, &gsi.port, &mut gsi.timers, &mut gsi.mads)
        });
    }

    /// Takes the steps that have been made, in order, and has `waker` woken on the service thread at
    /// the next.
    pub fn progress(&self, waker: &Waker) -> impl Iterator<Item = Progress> + use<> {
        let (events, queue) = (&self.events, &self.port.context.hca.wake_queue);
        // The latest step is looked at first, so that it cannot overtake one that was made meanwhile.
        let closed = events.closed.poll(waker, queue).map(|reason| Progress::Closed {
            timed_out: matches!(reason, CloseReason::DreqTimedOut { .. }),
        });
        let settled = events.established.poll(waker, queue).map(|result| match result {
            Ok(_) => Progress::Established,
            Err(Error::Rejected { private_data, .. }) => {
                let reason = events.rej_reason.get().copied().unwrap_or(reason::TIMEOUT);
                Progress::Rejected(reason, private_data)
            }
            Err(Error::NobodyListening(_)) => {
                Progress::Rejected(reason::INVALID_SERVICE_ID, Vec::new())
            }
            Err(error) => Progress::Failed(error),
        });
        let replied = events.replied.poll(waker, queue);
        let replied = replied.map(|rep| Progress::Replied(Box::new(Terms::of_rep(&rep, self.psn))));
        [replied, settled, closed].into_iter().filter_map(|step| match step {
            Poll::Ready(step) => Some(step),
            Poll::Pending => None,
        })
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        GsiHandle::of(&self.port).with(|gsi| {
            gsi.cm.release_qp(self.local_id, &gsi.port, &mut gsi.timers, &mut gsi.mads)
        });
        // The connection outlives this value, and must not be left to drop a waker under its lock.
        self.events.replied.forget_waker();
        self.events.established.forget_waker();
        self.events.closed.forget_waker();
    }
}

impl Offer {
    fn local_qp(&self, psn: u32, pkey_index: Option<u16>, events: &Arc<CmEvents>) -> LocalQp {
        let mut modifier = QpModifier::foreign(self.qpn & Number::MASK, psn);
        (modifier.pkey_index, modifier.has_srq) = (pkey_index, self.has_srq);
        modifier.flow_control = self.flow_control;
        let attrs = QpAttrs {
            retry_count: self.retry_count.min(7),
            rnr_retry: self.rnr_retry_count.min(7),
            max_rd_atomic: self.initiator_depth,
            max_dest_rd_atomic: self.responder_resources,
            ..QpAttrs::default()
        };
        // A silent peer ends the handshake when the retries run out. A slow one is waited for.
        LocalQp { modifier, attrs, timeout: Duration::MAX, events: Arc::clone(events) }
    }
}

impl Terms {
    fn of_req(received: &ReceivedReq, rq_psn: u32) -> Self {
        let ReceivedReq { req, route, .. } = received;
        let peer = Offer {
            qpn: req.qpn_responder_resources.number(),
            has_srq: req.options.srq(),
            flow_control: req.transport.flow_control(),
            responder_resources: req.qpn_responder_resources.byte(),
            initiator_depth: req.initiator_depth,
            retry_count: req.sequence.retry_count(),
            rnr_retry_count: req.options.rnr_retry_count(),
        };
        // A REQ has no packet lifetime, so Linux reports half of the ACK timeout. Both are logarithms.
        let timeout = req.primary_path.class.local_ack_timeout();
        let packet_life = SelectorValue::exactly(timeout.saturating_sub(1));
        Self {
            peer,
            private_data: received.private_data.clone(),
            record: PathRec { packet_life, ..route.record },
            path: route.path,
            pkey_index: route.remote_gsi.pkey_index,
            path_mtu: route.mtu as u8,
            rq_psn,
            sq_psn: req.sequence.starting_psn(),
            timeout,
            retry_count: peer.retry_count,
        }
    }

    fn of_rep(ReceivedRep { rep, route, attrs }: &ReceivedRep, rq_psn: u32) -> Self {
        let peer = Offer {
            qpn: rep.local_qpn.number(),
            has_srq: rep.options.srq(),
            flow_control: rep.options.flow_control(),
            responder_resources: rep.options.responder_resources(),
            initiator_depth: rep.options.initiator_depth(),
            retry_count: 0,
            rnr_retry_count: rep.options.rnr_retry_count(),
        };
        Self {
            peer,
            private_data: rep.private_data.to_vec(),
            record: route.record,
            path: route.path,
            pkey_index: route.remote_gsi.pkey_index,
            path_mtu: attrs.mtu.unwrap_or(route.mtu) as u8,
            rq_psn,
            sq_psn: rep.starting_psn.number(),
            timeout: attrs.ack_timeout.code(),
            retry_count: attrs.retry_count,
        }
    }
}

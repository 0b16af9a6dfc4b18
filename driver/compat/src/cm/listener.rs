//! Listening, and making an identifier for each request.

use std::ffi::c_int;
use std::net::{SocketAddr, SocketAddrV4};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use mthca::raw_cm::{CmId, Lookup, LookupListener};
use mthca::{ConnectionRequest, Listener, Rc};

use super::binding::WILDCARD;
use super::connection::{Connection, describe};
use super::events::{Event, Notice};
use super::id::{Id, Phase, State, field};
use super::sockaddr::store;
use crate::abi::*;
use crate::errors::{ErrnoResult, require};
use crate::export::{OrMinusOne, export};

/// The default and the limit of Linux's `max_backlog`.
const MAX_BACKLOG: usize = 1024;

pub(super) struct Listening {
    /// `None` once the card has failed.
    source: Option<Source>,
    /// How many more requests may wait on the channel. Others wait in the driver, which tells their
    /// senders to be patient.
    room: usize,
}

enum Source {
    Connections(Listener<Rc>),
    Lookups(LookupListener),
}

impl Id {
    pub fn listen(self: &Arc<Self>, backlog: c_int) -> OrMinusOne {
        let mut state = self.state();
        require(matches!(state.phase, Phase::Idle))?;
        if state.lease.is_none() {
            self.bind(&mut state, WILDCARD)?;
        }
        state.lease.as_mut().map_or(Ok(()), |lease| lease.set_sharing(false))?;
        let (port, number) =
            (&state.bound()?.1.port, state.lease.as_ref().map_or(0, |lease| lease.number));
        let source = match self.space {
            RDMA_PS_TCP => port.listen_with_backlog(number, MAX_BACKLOG).map(Source::Connections),
            _ => LookupListener::new(port, number).map(Source::Lookups),
        };
        let room = usize::try_from(backlog).ok().filter(|room| (1..MAX_BACKLOG).contains(room));
        state.phase = Phase::Listening(Listening {
            source: Some(source.errno()?),
            room: room.unwrap_or(MAX_BACKLOG),
        });
        self.advance(&mut state);
        Ok(0)
    }

    /// Moves requests from the driver to the channel.
    pub fn take_requests(self: &Arc<Self>, state: &mut State) {
        let Phase::Listening(Listening { source, room }) = &mut state.phase else { return };
        let waker = Waker::from(Arc::clone(self));
        while *room > 0 {
            let polled = match source {
                Some(Source::Connections(listener)) => pin!(listener.next_request())
                    .poll(&mut Context::from_waker(&waker))
                    .map_ok(|request| Notice::Request(Box::new(request))),
                Some(Source::Lookups(listener)) => {
                    listener.poll(&waker).map(|lookup| Ok(Notice::Lookup(Box::new(lookup))))
                }
                None => Poll::Pending,
            };
            let Poll::Ready(taken) = polled else { return };
            *room -= 1;
            let notice = taken.unwrap_or_else(|_| {
                *source = None;
                Notice::plain(RDMA_CM_EVENT_DEVICE_REMOVAL, 0)
            });
            state.channel.push(self, notice);
        }
    }

    pub fn deliver_request(
        self: &Arc<Self>,
        request: ConnectionRequest<Rc>,
        event: &mut Event,
    ) -> Option<()> {
        let child = self.new_child(request.peer_address()?, event)?;
        let (cm, terms) = CmId::from_request(request);
        describe(&terms, event);
        let mut state = child.state();
        let pkey = state.interface?.1.pkey;
        child.show_route(&mut state, &terms.record, pkey);
        state.phase = Phase::Connection(Box::new(Connection::requested(cm, terms)));
        child.advance(&mut state);
        Some(())
    }

    pub fn deliver_lookup(self: &Arc<Self>, lookup: Box<Lookup>, event: &mut Event) -> Option<()> {
        let child = self.new_child(lookup.peer_address().into(), event)?;
        event.attach(lookup.private_data().to_vec());
        child.state().phase = Phase::LookedUp(lookup);
        Some(())
    }

    /// Makes the identifier for a request from `peer`, and makes `event` announce it. If that fails,
    /// the caller drops the request, which rejects it.
    fn new_child(self: &Arc<Self>, peer: SocketAddr, event: &mut Event) -> Option<Arc<Self>> {
        let mut state = self.state();
        let Phase::Listening(listening) = &mut state.phase else { return None };
        listening.room += 1;
        self.advance(&mut state);
        let ((host, interface), port) = (state.interface?, state.lease.as_ref()?.number);
        let channel = (!state.is_synchronous).then(|| Arc::clone(&state.channel));
        let child = Self::create(channel, field!(self.context).get(), self.space).ok()?;
        let mut new = child.state();
        (new.interface, new.peer, new.ack_timeout) =
            (state.interface, Some(peer), state.ack_timeout);
        drop(new);
        child.show_device(host, interface);
        field!(child.route.addr.src_storage).set(store(SocketAddrV4::new(interface.ip, port)));
        field!(child.route.addr.dst_storage).set(store(peer));
        (event.c.id, event.c.listen_id) = (child.as_ptr(), self.as_ptr());
        event.set(RDMA_CM_EVENT_CONNECT_REQUEST, 0);
        Some(child)
    }
}

export! {
    /// Starts to listen, at a free port number if the identifier is not bound.
    "RDMACM_1.0" unsafe fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> OrMinusOne {
        Id::find(id)?.listen(backlog)
    }
}

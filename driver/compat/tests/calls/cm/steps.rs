//! Short ways to make the calls of librdmacm. Each `unsafe` function needs its identifiers to be alive.

use std::net::Ipv4Addr;
use std::ptr::null_mut;
use std::slice;

use mthca_compat::abi::*;
use mthca_compat::cm::binding::*;
use mthca_compat::cm::events::*;
use mthca_compat::cm::host::rdma_get_devices;
use mthca_compat::cm::id::*;
use mthca_compat::cm::listener::*;
use mthca_compat::cm::queues::*;

use crate::rig::{Rig, errno, made, rc};

pub type Id = *mut rdma_cm_id;

/// The address of the first card on a switch.
pub const FIRST: Ipv4Addr = Ipv4Addr::LOCALHOST;
pub const PORT: u16 = 7000;
pub const TIMEOUT_MS: i32 = 30_000;
/// The reasons in a REJ.
pub const INVALID_SERVICE_ID: i32 = 8;
pub const CONSUMER_REJECT: i32 = 28;

/// An event that has been acknowledged.
pub struct Heard {
    pub id: Id,
    pub param: rdma_cm_event_param,
    /// The private data, without the zeros that pad it.
    pub data: Vec<u8>,
}

#[track_caller]
pub fn ok(result: i32) {
    assert_eq!(result, 0, "{}", errno::errno());
}

#[track_caller]
pub fn fails(result: i32, expected: i32) {
    assert_eq!((result, errno()), (-1, expected));
}

pub fn at(ip: Ipv4Addr, port: u16) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    let bytes = port.to_be_bytes().into_iter().chain(ip.octets());
    sa_data.iter_mut().zip(bytes).for_each(|(place, byte)| *place = byte as _);
    libc::sockaddr { sa_family: libc::AF_INET as _, sa_data }
}

/// Parameters that carry `data`, which must outlive their use.
pub fn saying(data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: data.as_ptr().cast(),
        private_data_len: data.len() as u8,
        retry_count: 7,
        ..Default::default()
    }
}

/// A rig on the context that every identifier uses.
pub fn shared_rig() -> Rig {
    // SAFETY: the list has one context, which stays open.
    Rig::on(unsafe { *made(rdma_get_devices(null_mut())) })
}

/// Makes an identifier with a channel of its own.
pub fn new_id(space: u32) -> Id {
    let mut id = null_mut();
    // SAFETY: the channel is new, and the result goes to a local variable.
    ok(unsafe { rdma_create_id(made(rdma_create_event_channel()), &mut id, null_mut(), space) });
    id
}

pub fn bound(space: u32, port: u16) -> Id {
    let id = new_id(space);
    // SAFETY: the identifier is new.
    ok(unsafe { rdma_bind_addr(id, &mut at(FIRST, port)) });
    id
}

pub fn listening(space: u32) -> Id {
    let id = bound(space, PORT);
    // SAFETY: the identifier is new.
    ok(unsafe { rdma_listen(id, 0) });
    id
}

/// Makes an identifier that is ready to connect to the listener.
pub fn routed(space: u32) -> Id {
    let id = new_id(space);
    // SAFETY: the identifier is new.
    unsafe {
        ok(rdma_resolve_addr(id, null_mut(), &mut at(FIRST, PORT), TIMEOUT_MS));
        hear(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
        ok(rdma_resolve_route(id, TIMEOUT_MS));
        hear(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
    }
    id
}

/// Gives an identifier a queue pair of its own on the rig.
pub unsafe fn with_qp(id: Id, rig: &Rig) -> Id {
    // SAFETY: the caller's promise.
    unsafe {
        let mut init = ibv_qp_init_attr { qp_type: (*id).qp_type, ..rc(rig.cq) };
        ok(rdma_create_qp(id, rig.pd, &mut init));
    }
    id
}

/// Checks the type and the status of an event that has not been acknowledged.
#[track_caller]
pub unsafe fn read(event: *mut rdma_cm_event, code: u32, status: i32) -> Heard {
    // SAFETY: the caller's promise. Both kinds of parameters start with the private data.
    unsafe {
        let rdma_cm_event { id, param, .. } = *event;
        assert_eq!(((*event).event, (*event).status), (code, status));
        let mut data = match param.conn.private_data_len {
            0 => Vec::new(),
            len => slice::from_raw_parts(param.conn.private_data.cast(), len.into()).to_vec(),
        };
        while data.pop_if(|byte| *byte == 0).is_some() {}
        Heard { id, param, data }
    }
}

/// Waits for the next event on an identifier's channel, and checks its type and status.
#[track_caller]
pub unsafe fn hear(id: Id, code: u32, status: i32) -> Heard {
    let mut event = null_mut();
    // SAFETY: the caller's promise.
    unsafe {
        ok(rdma_get_cm_event((*id).channel, &mut event));
        let heard = read(event, code, status);
        ok(rdma_ack_cm_event(event));
        heard
    }
}

/// Whether an event waits on a live channel, or comes in time. A timeout of -1 has no end.
pub unsafe fn has_event(channel: *mut rdma_event_channel, timeout_ms: i32) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let mut watched = libc::pollfd { fd: (*channel).fd, events: libc::POLLIN, revents: 0 };
        libc::poll(&mut watched, 1, timeout_ms) == 1
    }
}

/// Checks that an RDMA write gets through a connected queue pair whose peer is on the same rig.
pub unsafe fn carries_a_write(rig: &Rig, qp: *mut ibv_qp) {
    // SAFETY: the caller's promise.
    unsafe {
        (*rig.word(0), *rig.word(8)) = (42, 0);
        assert_eq!((rig.write(qp, rig.at(8)), *rig.word(8)), (IBV_WC_SUCCESS, 42));
    }
}

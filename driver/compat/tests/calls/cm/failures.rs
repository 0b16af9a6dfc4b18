//! Connections that are refused, and peers that are absent or die.

use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;

use mthca_compat::abi::*;
use mthca_compat::cm::binding::*;
use mthca_compat::cm::connection::*;
use mthca_compat::cm::endpoint::*;
use mthca_compat::cm::id::*;
use mthca_compat::cm::queues::*;

use super::steps::*;
use crate::process::{fork, on_cards, wait_for};
use crate::rig::*;

on_cards! {
    unsafe fn a_refused_client_hears_why() {
        let rig = shared_rig();
        let connecting = || {
            let client = with_qp(routed(RDMA_PS_TCP), &rig);
            ok(rdma_connect(client, null_mut()));
            client
        };
        hear(connecting(), RDMA_CM_EVENT_REJECTED, INVALID_SERVICE_ID);

        let (listener, client) = (listening(RDMA_PS_TCP), connecting());
        let server = hear(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0).id;
        ok(rdma_reject(server, [3_u8; 148].as_ptr().cast(), 148));
        assert_eq!(hear(client, RDMA_CM_EVENT_REJECTED, CONSUMER_REJECT).data, [3; 148]);
        assert_eq!(rig.write((*client).qp, rig.at(8)), IBV_WC_WR_FLUSH_ERR);

        let client = connecting();
        let server = hear(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0).id;
        fails(rdma_accept(with_qp(server, &rig), &mut saying(&[4; 197])), libc::EINVAL);
        hear(client, RDMA_CM_EVENT_REJECTED, CONSUMER_REJECT);

        // A server may change its mind for as long as the client has not confirmed.
        let client = routed(RDMA_PS_TCP);
        ok(rdma_connect(client, &mut rdma_conn_param { qp_num: (*rig.qp()).qp_num, ..saying(&[]) }));
        let server = hear(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0).id;
        ok(rdma_accept(with_qp(server, &rig), null_mut()));
        hear(client, RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
        ok(rdma_reject(server, null_mut(), 0));
        hear(client, RDMA_CM_EVENT_REJECTED, CONSUMER_REJECT);

        let client = connecting();
        assert!(has_event((*listener).channel, -1));
        ok(rdma_destroy_id(listener));
        hear(client, RDMA_CM_EVENT_REJECTED, CONSUMER_REJECT);
    }

    unsafe fn an_unknown_address_times_out_and_another_can_be_tried() {
        let id = new_id(RDMA_PS_TCP);
        ok(rdma_resolve_addr(id, null_mut(), &mut at(Ipv4Addr::new(127, 0, 0, 99), PORT), 1));
        hear(id, RDMA_CM_EVENT_ADDR_ERROR, -libc::ETIMEDOUT);
        fails(rdma_resolve_route(id, TIMEOUT_MS), libc::EINVAL);
        ok(rdma_resolve_addr(id, null_mut(), &mut at(FIRST, PORT), TIMEOUT_MS));
        hear(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
    }

    unsafe fn a_killed_peer_is_disconnected() {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        let child = fork(|| {
            let (rig, listener) = (shared_rig(), listening(RDMA_PS_TCP));
            far.write_all(&[0]).unwrap();
            let server = hear(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0).id;
            ok(rdma_accept(with_qp(server, &rig), null_mut()));
            libc::pause();
        });
        drop(far);
        let rig = shared_rig();
        near.read_exact(&mut [0]).unwrap();
        let client = with_qp(routed(RDMA_PS_TCP), &rig);
        ok(rdma_connect(client, null_mut()));
        hear(client, RDMA_CM_EVENT_ESTABLISHED, 0);
        assert_eq!((libc::kill(child, libc::SIGKILL), wait_for(child)), (0, libc::SIGKILL));
        hear(client, RDMA_CM_EVENT_DISCONNECTED, 0);
    }

    unsafe fn xrc_fails_with_eopnotsupp() {
        let (rig, id) = (shared_rig(), bound(RDMA_PS_TCP, 0));
        for qp_type in [IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV] {
            fails(rdma_create_qp(id, rig.pd, &mut ibv_qp_init_attr { qp_type, ..rc(rig.cq) }), libc::EOPNOTSUPP);
            let mut info = rdma_addrinfo { ai_qp_type: qp_type as _, ai_port_space: RDMA_PS_TCP as _, ..Default::default() };
            fails(rdma_create_ep(&mut null_mut(), &mut info, null_mut(), null_mut()), libc::EOPNOTSUPP);
        }
        let mut init = ibv_srq_init_attr_ex { comp_mask: IBV_SRQ_INIT_ATTR_TYPE, srq_type: IBV_SRQT_XRC, ..Default::default() };
        fails(rdma_create_srq_ex(id, &mut init), libc::EOPNOTSUPP);
    }
}

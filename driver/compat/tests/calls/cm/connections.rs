//! Connections that succeed.

use std::ptr::null_mut;
use std::thread;

use mthca_compat::abi::*;
use mthca_compat::addrinfo::*;
use mthca_compat::cm::connection::*;
use mthca_compat::cm::endpoint::*;
use mthca_compat::cm::events::*;
use mthca_compat::cm::listener::*;
use mthca_compat::cm::queues::*;
use mthca_compat::qp::*;

use super::steps::*;
use crate::process::on_cards;
use crate::rig::*;

/// Takes a live queue pair to RTS with the attributes of a live identifier.
unsafe fn follow(id: Id, qp: *mut ibv_qp) {
    for qp_state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
        let (mut attr, mut mask) = (ibv_qp_attr { qp_state, ..Default::default() }, 0);
        // SAFETY: the caller's promise.
        unsafe {
            ok(rdma_init_qp_attr(id, &mut attr, &mut mask));
            ok(ibv_modify_qp(qp, &mut attr, mask));
        }
    }
}

/// Makes an endpoint for the listener's address. The rig must be alive.
unsafe fn endpoint(rig: &Rig, ai_flags: i32) -> Id {
    let hints = rdma_addrinfo { ai_flags, ai_port_space: RDMA_PS_TCP as _, ..Default::default() };
    let (mut info, mut id) = (null_mut(), null_mut());
    // SAFETY: the caller's promise, and the results go to local variables.
    unsafe {
        ok(rdma_getaddrinfo(c"127.0.0.1".as_ptr(), c"7000".as_ptr(), &hints, &mut info));
        ok(rdma_create_ep(&mut id, info, rig.pd, &mut rc(rig.cq)));
        rdma_freeaddrinfo(info);
    }
    id
}

on_cards! {
    unsafe fn private_data_goes_both_ways_and_both_ends_hear_of_the_end() {
        let (rig, listener) = (shared_rig(), listening(RDMA_PS_TCP));
        let client = with_qp(routed(RDMA_PS_TCP), &rig);
        fails(rdma_connect(client, &mut saying(&[1; 57])), libc::EINVAL);
        ok(rdma_connect(client, &mut saying(&[1; 56])));
        let request = hear(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
        assert_eq!((request.data, request.param.conn.qp_num), (vec![1; 56], (*(*client).qp).qp_num));
        let server = with_qp(request.id, &rig);
        ok(rdma_accept(server, &mut saying(&[2; 196])));
        assert_eq!(hear(client, RDMA_CM_EVENT_ESTABLISHED, 0).data, [2; 196]);
        assert_eq!(hear(listener, RDMA_CM_EVENT_ESTABLISHED, 0).id, server);
        carries_a_write(&rig, (*client).qp);
        carries_a_write(&rig, (*server).qp);

        ok(rdma_disconnect(client));
        hear(client, RDMA_CM_EVENT_DISCONNECTED, 0);
        hear(server, RDMA_CM_EVENT_DISCONNECTED, 0);
        assert_eq!(rig.write((*client).qp, rig.at(8)), IBV_WC_WR_FLUSH_ERR);
    }

    unsafe fn a_program_can_move_its_queue_pairs_itself() {
        let (rig, listener, client) = (Rig::new(), listening(RDMA_PS_TCP), routed(RDMA_PS_TCP));
        let (near, far) = (rig.qp(), rig.qp());
        let naming = |qp: *mut ibv_qp| rdma_conn_param { qp_num: (*qp).qp_num, ..saying(&[]) };
        ok(rdma_connect(client, &mut naming(near)));
        fails(rdma_init_qp_attr(client, &mut ibv_qp_attr { qp_state: IBV_QPS_RTR, ..Default::default() }, &mut 0), libc::EINVAL);
        let server = hear(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0).id;
        follow(server, far);
        ok(rdma_accept(server, &mut naming(far)));
        hear(client, RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
        follow(client, near);
        assert!(!has_event((*server).channel, 0));
        ok(rdma_establish(client));
        hear(server, RDMA_CM_EVENT_ESTABLISHED, 0);
        carries_a_write(&rig, near);
        carries_a_write(&rig, far);
    }

    unsafe fn an_endpoint_waits_in_each_call_and_keeps_its_event() {
        let rig = shared_rig();
        let listener = endpoint(&rig, RAI_PASSIVE);
        fails(rdma_connect(endpoint(&rig, 0), null_mut()), libc::ECONNREFUSED);
        ok(rdma_listen(listener, 1));
        let connecting = thread::spawn(move || {
            let client = endpoint(&rig, 0);
            ok(rdma_connect(client, &mut saying(b"hello")));
            assert_eq!(read((*client).event, RDMA_CM_EVENT_ESTABLISHED, 0).data, b"welcome");
            client.expose_provenance()
        });
        let mut server = null_mut();
        ok(rdma_get_request(listener, &mut server));
        assert_eq!(read((*server).event, RDMA_CM_EVENT_CONNECT_REQUEST, 0).data, b"hello");
        ok(rdma_accept(server, &mut saying(b"welcome")));
        let client = connecting.join().unwrap() as Id;
        carries_a_write(&rig, (*server).qp);
        rdma_destroy_ep(client);
        ok(rdma_disconnect(server));
        read((*server).event, RDMA_CM_EVENT_DISCONNECTED, 0);
    }

    unsafe fn extended_attributes_come_back_with_their_mask() {
        let (rig, id) = (shared_rig(), routed(RDMA_PS_TCP));
        let (cap, comp_mask) = (crate::rig::rc(rig.cq).cap, IBV_QP_INIT_ATTR_PD);
        let mut init = ibv_qp_init_attr_ex { qp_type: IBV_QPT_RC, cap, comp_mask, pd: rig.pd, ..Default::default() };
        ok(mthca_compat::cm::queues::rdma_create_qp_ex(id, &mut init));
        assert_eq!((init.comp_mask, init.send_cq, init.recv_cq), (comp_mask, (*id).send_cq, (*id).recv_cq));
        assert!(!init.send_cq.is_null());
    }

    unsafe fn a_migrating_identifier_takes_its_waiting_events_along() {
        let (rig, listener) = (shared_rig(), listening(RDMA_PS_TCP));
        let client = with_qp(routed(RDMA_PS_TCP), &rig);
        ok(rdma_connect(client, null_mut()));
        let (old, new) = ((*listener).channel, made(rdma_create_event_channel()));
        assert!(has_event(old, -1));
        ok(rdma_migrate_id(listener, new));
        assert_eq!((has_event(old, 0), (*listener).channel), (false, new));
        let server = hear(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0).id;
        assert_eq!((*server).channel, new);

        ok(rdma_migrate_id(server, old));
        ok(rdma_accept(with_qp(server, &rig), null_mut()));
        hear(client, RDMA_CM_EVENT_ESTABLISHED, 0);
        hear(server, RDMA_CM_EVENT_ESTABLISHED, 0);
        // Without a channel, the identifier is synchronous.
        ok(rdma_migrate_id(client, null_mut()));
        ok(rdma_disconnect(client));
        read((*client).event, RDMA_CM_EVENT_DISCONNECTED, 0);
    }
}

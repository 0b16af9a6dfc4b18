//! Looking a UD service up, and multicast.

use std::net::Ipv4Addr;
use std::ptr::null_mut;

use mthca_compat::abi::*;
use mthca_compat::address::ibv_create_ah;
use mthca_compat::cm::connection::*;
use mthca_compat::cm::datagram::*;
use mthca_compat::qp::*;

use super::steps::*;
use crate::process::on_cards;
use crate::rig::*;

/// The statuses in a SIDR_REP.
const UNSUPPORTED: i32 = 1;
const REJECTED: i32 = 2;

/// Checks that a datagram which `from` sends as an event has described reaches `to`. The rig and both
/// identifiers must be alive.
unsafe fn delivers(rig: &Rig, from: Id, mut param: rdma_ud_param, to: Id) {
    // SAFETY: the caller's promise.
    unsafe {
        let sge = |offset, length| ibv_sge { addr: rig.at(offset).0, length, lkey: (*rig.mr).lkey };
        let (mut source, mut sink) = (sge(0, 8), sge(8, 48));
        (*rig.word(0), *rig.word(48)) = (42, 0);
        let mut receive = ibv_recv_wr { sg_list: &mut sink, num_sge: 1, ..Default::default() };
        ok(rig.ops.post_recv.unwrap()((*to).qp, &mut receive, &mut null_mut()));
        let ah = made(ibv_create_ah(rig.pd, &mut param.ah_attr));
        let ud = ibv_send_wr_ud { ah, remote_qpn: param.qp_num, remote_qkey: param.qkey };
        let mut send = ibv_send_wr {
            sg_list: &mut source,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            wr: ibv_send_wr_remote { ud },
            ..Default::default()
        };
        ok(rig.ops.post_send.unwrap()((*from).qp, &mut send, &mut null_mut()));
        let wc = rig.completion();
        assert_eq!((wc.status, wc.qp_num, *rig.word(48)), (IBV_WC_SUCCESS, (*(*to).qp).qp_num, 42));
    }
}

on_cards! {
    unsafe fn a_lookup_finds_a_queue_pair_or_hears_why_not() {
        let rig = shared_rig();
        let asking = || {
            let client = with_qp(routed(RDMA_PS_UDP), &rig);
            ok(rdma_connect(client, &mut saying(b"where")));
            client
        };
        hear(asking(), RDMA_CM_EVENT_UNREACHABLE, UNSUPPORTED);

        let (listener, client) = (listening(RDMA_PS_UDP), asking());
        ok(rdma_reject(hear(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0).id, b"no".as_ptr().cast(), 2));
        assert_eq!(hear(client, RDMA_CM_EVENT_UNREACHABLE, REJECTED).data, b"no");

        let client = asking();
        let request = hear(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
        ok(rdma_accept(with_qp(request.id, &rig), &mut saying(b"here")));
        let answer = hear(client, RDMA_CM_EVENT_ESTABLISHED, 0);
        assert_eq!((&*request.data, &*answer.data), (&b"where"[..], &b"here"[..]));
        delivers(&rig, client, answer.param.ud, request.id);
    }

    unsafe fn a_join_attaches_the_queue_pair_and_a_leave_detaches_it() {
        let (rig, mut group) = (shared_rig(), at(Ipv4Addr::new(224, 1, 2, 3), 0));
        let [sender, member] = [0; 2].map(|_| with_qp(bound(RDMA_PS_UDP, 0), &rig));
        ok(rdma_join_multicast(member, &mut group, sender.cast()));
        let joined = hear(member, RDMA_CM_EVENT_MULTICAST_JOIN, 0).param.ud;
        assert_eq!(joined.private_data, sender.cast_const().cast());
        delivers(&rig, sender, joined, member);

        assert_eq!(ibv_destroy_qp((*member).qp), libc::EBUSY);
        ok(rdma_leave_multicast(member, &mut group));
        fails(rdma_leave_multicast(member, &mut group), libc::EADDRNOTAVAIL);
        assert_eq!(ibv_destroy_qp((*member).qp), 0);
    }
}

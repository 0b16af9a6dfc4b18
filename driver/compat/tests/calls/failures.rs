//! A peer or a card that dies under the program.

use std::env;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;

use mthca::sim::{CardFault, Fabric, Server};
use mthca_compat::abi::*;
use mthca_compat::context::*;
use mthca_compat::cq::*;
use mthca_compat::memory::*;
use mthca_compat::qp::*;
use zerocopy::IntoBytes;

use crate::process::{fork, model, on_cards, wait_for};
use crate::rig::*;

/// Swaps addresses with the other process and connects. Returns the start of the other's page. The
/// rig and the queue pair must be alive.
unsafe fn meet(rig: &Rig, qp: *mut ibv_qp, mut socket: &UnixStream, timeout: u8) -> (u64, u32) {
    // SAFETY: the caller's promise.
    unsafe {
        let (address, rkey) = rig.at(0);
        let mut words = [rig.lid.into(), (*qp).qp_num.into(), address, rkey.into()];
        socket.write_all(words.as_bytes()).unwrap();
        socket.read_exact(words.as_mut_bytes()).unwrap();
        connect(qp, (words[0] as u16, words[1] as u32), timeout);
        socket.write_all(&[0]).unwrap();
        socket.read_exact(&mut [0]).unwrap();
        (words[2], words[3] as u32)
    }
}

on_cards! {
    unsafe fn requests_to_a_killed_peer_fail() {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        let child = fork(|| {
            let rig = Rig::new();
            let qp = rig.qp();
            *rig.word(0) = 42;
            assert_eq!(rig.write(qp, meet(&rig, qp, &far, PATIENT)), IBV_WC_SUCCESS);
            far.write_all(&[0]).unwrap();
            libc::pause();
        });
        drop(far);
        let rig = Rig::new();
        let qp = rig.qp();
        let target = meet(&rig, qp, &near, HASTY);
        near.read_exact(&mut [0]).unwrap();
        assert_eq!(*rig.word(0), 42);
        assert_eq!((libc::kill(child, libc::SIGKILL), wait_for(child)), (0, libc::SIGKILL));

        assert_eq!([1, 2].map(|id| rig.post(qp, id, IBV_WR_RDMA_WRITE, target)), [0, 0]);
        let ended = [0; 2].map(|_| rig.completion()).map(|wc| (wc.wr_id, wc.status));
        assert_eq!(ended, [(1, IBV_WC_RETRY_EXC_ERR), (2, IBV_WC_WR_FLUSH_ERR)]);
        assert_eq!(rig.write(rig.looped_qp(), rig.at(8)), IBV_WC_SUCCESS);
    }

    /// Programs drain a queue pair in this way. A mem-free card does not notice such a receive.
    unsafe fn a_receive_that_is_posted_in_the_error_state_is_flushed() {
        let rig = Rig::new();
        let (qp, mut attr) = (rig.looped_qp(), ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() });
        assert_eq!(ibv_modify_qp(qp, &mut attr, IBV_QP_STATE.cast_signed()), 0);
        for wr_id in 1..=3 {
            let mut wr = ibv_recv_wr { wr_id, ..Default::default() };
            assert_eq!(rig.ops.post_recv.unwrap()(qp, &mut wr, &mut null_mut()), 0);
            let wc = rig.completion();
            assert_eq!((wc.wr_id, wc.status), (wr_id, IBV_WC_WR_FLUSH_ERR));
        }
    }

    /// Only a card behind a socket can be made to crash from outside the library.
    unsafe fn a_failed_card_is_an_event_and_its_objects_can_be_destroyed() {
        let (fabric, folder) = (Fabric::builder().card(model()).build().unwrap(), tempfile::tempdir().unwrap());
        let (card, socket) = (fabric.card(0).unwrap(), folder.path().join("card"));
        let _server = Server::start(card.clone(), &socket).unwrap();
        env::set_var("MTHCA_DEVICE", format!("unix:{}", socket.display()));
        env::set_var("MTHCA_PORT_WAIT", "0");
        let context = open();
        let pd = made(ibv_alloc_pd(context));
        let cq = made(ibv_create_cq(context, 1, null_mut(), null_mut(), 0));
        let qp = made(ibv_create_qp(pd, &mut rc(cq)));
        connect(qp, (1, 1), PATIENT);

        card.plan_fault(CardFault::CrashesAtCommand, 0);
        assert_eq!((ibv_create_cq(context, 1, null_mut(), null_mut(), 0), errno()), (null_mut(), libc::EIO));
        assert_eq!(next_event(context).event_type, IBV_EVENT_DEVICE_FATAL);
        assert_eq!(ibv_query_qp(qp, &mut Default::default(), 0, &mut Default::default()), libc::EIO);
        assert_eq!(((*context).ops.poll_cq.unwrap()(cq, 1, &mut ibv_wc::default()), errno()), (-1, libc::EIO));
        assert_eq!([ibv_destroy_qp(qp), ibv_destroy_cq(cq), ibv_dealloc_pd(pd), ibv_close_device(context)], [0; 4]);
    }
}

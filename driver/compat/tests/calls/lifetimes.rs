//! Contexts, forks, and pointers and memory that outlive their use.

use std::ptr::null_mut;
use std::{fs, thread};

use mthca_compat::abi::*;
use mthca_compat::channel::*;
use mthca_compat::context::*;
use mthca_compat::cq::*;
use mthca_compat::memory::*;
use mthca_compat::qp::*;
use mthca_compat::srq::*;

use crate::process::{fork, on_cards, wait_for};
use crate::rig::*;

on_cards! {
    unsafe fn two_contexts_exchange_data_but_share_no_objects() {
        let (one, two) = (Rig::new(), Rig::new());
        assert!(ibv_create_qp(one.pd, &mut rc(two.cq)).is_null());
        assert_eq!(errno(), libc::EINVAL);
        let (a, b) = (one.qp(), two.qp());
        connect(a, (two.lid, (*b).qp_num), PATIENT);
        connect(b, (one.lid, (*a).qp_num), PATIENT);
        *one.word(0) = 42;
        assert_eq!((one.write(a, two.at(8)), *two.word(8)), (IBV_WC_SUCCESS, 42));

        assert_eq!(one.write(a, one.at(8)), IBV_WC_REM_ACCESS_ERR);
        let event = next_event(two.context);
        assert_eq!((event.event_type, event.element.qp), (IBV_EVENT_QP_ACCESS_ERR, b));
    }

    unsafe fn closing_a_context_destroys_its_objects_and_no_others() {
        let other = Rig::new();
        let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
        let before = descriptors();
        let rig = Rig::new();
        let (qp, mut init) = (rig.looped_qp(), ibv_srq_init_attr::default());
        init.attr.max_wr = 1;
        let srq = made(ibv_create_srq(rig.pd, &mut init));
        made(ibv_create_qp(rig.pd, &mut ibv_qp_init_attr { srq, ..rc(rig.cq) }));
        rig.raise_cq_event();
        assert_eq!(rig.post(qp, 1, IBV_WR_RDMA_WRITE, rig.at(8)), 0);

        assert_eq!(ibv_close_device(rig.context), 0);
        assert_eq!([ibv_destroy_qp(qp), ibv_destroy_srq(srq), ibv_destroy_cq(rig.cq)], [libc::ENOENT; 3]);
        assert_eq!([ibv_dereg_mr(rig.mr), ibv_dealloc_pd(rig.pd)], [libc::ENOENT; 2]);
        assert_eq!(ibv_destroy_comp_channel(rig.channel), 0);
        // The service thread keeps the channel open while it is delivering the event.
        while descriptors() != before {
            thread::yield_now();
        }
        assert_eq!(other.write(other.looped_qp(), other.at(8)), IBV_WC_SUCCESS);
    }

    unsafe fn a_stale_null_or_mistyped_pointer_is_an_error() {
        let rig = Rig::new();
        let (qp, mut attr) = (rig.qp(), ibv_qp_attr::default());
        assert_eq!([ibv_destroy_qp(rig.cq.cast()), ibv_dealloc_pd(qp.cast())], [libc::ENOENT; 2]);
        assert_eq!([ibv_destroy_qp(null_mut()), ibv_modify_qp(qp, null_mut(), 1)], [libc::EINVAL; 2]);
        assert_eq!([ibv_destroy_qp(qp), ibv_destroy_cq(rig.cq), ibv_dereg_mr(rig.mr)], [0; 3]);
        assert_eq!([ibv_destroy_qp(qp), ibv_modify_qp(qp, &mut attr, 1)], [libc::ENOENT; 2]);
        assert_eq!([ibv_resize_cq(rig.cq, 1), ibv_dereg_mr(rig.mr)], [libc::ENOENT; 2]);
        assert_eq!((ibv_create_qp(rig.pd, &mut rc(rig.cq)), errno()), (null_mut(), libc::ENOENT));
        assert_eq!([0; 2].map(|_| ibv_destroy_comp_channel(rig.channel)), [0, libc::EINVAL]);
        assert_eq!([0; 2].map(|_| ibv_close_device(rig.context)), [0, -1]);
        assert_eq!((ibv_alloc_pd(rig.context), errno()), (null_mut(), libc::EINVAL));
    }

    /// libmthca would ring a doorbell that the card forbids, so the lab cannot compare these.
    unsafe fn a_request_that_the_state_or_the_card_forbids_is_refused() {
        let rig = Rig::new();
        let qp = rig.qp();
        assert_eq!(rig.post(qp, 1, IBV_WR_RDMA_WRITE, rig.at(8)), libc::EINVAL);
        assert_eq!(rig.ops.post_recv.unwrap()(qp, &mut Default::default(), &mut null_mut()), libc::EINVAL);
        let mut attr = ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num: 1, ..Default::default() };
        let mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        assert_eq!(ibv_modify_qp(qp, &mut attr, mask.cast_signed()), 0);
        assert_eq!(rig.post(qp, 2, IBV_WR_RDMA_WRITE, rig.at(8)), libc::EINVAL);
        assert_eq!(rig.post(rig.looped_qp(), 3, IBV_WR_SEND_WITH_INV, rig.at(8)), libc::EOPNOTSUPP);
        assert!(rig.poll().is_none());
    }

    unsafe fn a_forked_child_gets_its_own_card_and_leaves_its_parents_alone() {
        let rig = Rig::new();
        let qp = rig.looped_qp();
        let child = fork(|| {
            assert_eq!([ibv_destroy_qp(qp), ibv_dereg_mr(rig.mr)], [libc::EACCES; 2]);
            assert_eq!((ibv_close_device(rig.context), errno()), (-1, libc::EACCES));
            let own = Rig::new();
            assert_ne!(own.lid, rig.lid);
            assert_eq!(own.write(own.looped_qp(), own.at(8)), IBV_WC_SUCCESS);
        });
        *rig.word(0) = 42;
        assert_eq!(wait_for(child), 0);
        assert_eq!((rig.write(qp, rig.at(8)), *rig.word(8)), (IBV_WC_SUCCESS, 42));
    }

    unsafe fn registered_memory_may_be_unmapped() {
        let rig = Rig::new();
        let qp = rig.looped_qp();
        assert_eq!(libc::munmap(rig.memory.cast(), PAGE), 0);
        assert_eq!((ibv_reg_mr(rig.pd, rig.memory.cast(), PAGE, 0), errno()), (null_mut(), libc::EFAULT));
        assert_eq!(rig.write(qp, rig.at(8)), IBV_WC_SUCCESS);
        assert_eq!(ibv_dereg_mr(rig.mr), 0);
    }
}

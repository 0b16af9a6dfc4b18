//! Memory windows, which Linux's driver does not offer.

use std::ptr::null_mut;

use mthca_compat::abi::*;
use mthca_compat::context::ibv_close_device;
use mthca_compat::memory::*;

use crate::process::on_cards;
use crate::rig::*;

/// Makes a window. The rig must be alive.
unsafe fn window(rig: &Rig) -> *mut ibv_mw {
    // SAFETY: the caller's promise.
    made(unsafe { rig.ops.alloc_mw.unwrap()(rig.pd, IBV_MW_TYPE_1) })
}

/// Binds a live window to part of the rig's page, and returns the completion's status or the errno.
unsafe fn bind(rig: &Rig, mw: *mut ibv_mw, offset: u64, length: u64) -> Result<u32, i32> {
    let (addr, mw_access_flags) = (rig.memory as u64 + offset, IBV_ACCESS_REMOTE_WRITE);
    let mr = if length == 0 { null_mut() } else { rig.mr };
    let bind_info = ibv_mw_bind_info { mr, addr, length, mw_access_flags };
    let mut request = ibv_mw_bind { wr_id: 7, send_flags: IBV_SEND_SIGNALED, bind_info };
    // SAFETY: the caller's promise.
    let wc = unsafe {
        match rig.ops.bind_mw.unwrap()(rig.looped_qp(), mw, &mut request) {
            0 => rig.completion(),
            error => return Err(error),
        }
    };
    assert_eq!((wc.wr_id, wc.opcode), (7, IBV_WC_BIND_MW));
    Ok(wc.status)
}

/// Whether `rkey` allows a write at `offset` in a live rig's page.
unsafe fn allows(rig: &Rig, rkey: u32, offset: usize) -> bool {
    // SAFETY: the caller's promise. The card touches the page only during the write.
    unsafe {
        (*rig.word(0), *rig.word(offset)) = (42, 0);
        let (requester, responder) = (rig.qp(), rig.qp());
        connect(requester, (rig.lid, (*responder).qp_num), PATIENT);
        connect(responder, (rig.lid, (*requester).qp_num), PATIENT);
        let status = rig.write(requester, (rig.word(offset) as u64, rkey));
        let outcome = (status, *rig.word(offset));
        assert!(
            matches!(outcome, (IBV_WC_SUCCESS, 42) | (IBV_WC_REM_ACCESS_ERR, 0)),
            "{outcome:?}"
        );
        status == IBV_WC_SUCCESS
    }
}

on_cards! {
    unsafe fn only_the_latest_bind_gives_access() {
        let rig = Rig::new();
        let mw = window(&rig);
        assert!(!allows(&rig, (*mw).rkey, 64));

        assert_eq!(bind(&rig, mw, 64, 16), Ok(IBV_WC_SUCCESS));
        let first = (*mw).rkey;
        assert_eq!([56, 64, 72, 80].map(|at| allows(&rig, first, at)), [false, true, true, false]);

        assert_eq!(bind(&rig, mw, 128, 8), Ok(IBV_WC_SUCCESS));
        let second = (*mw).rkey;
        assert!(allows(&rig, second, 128) && !allows(&rig, second, 64));
        assert!(!allows(&rig, first, 128) && !allows(&rig, first, 64));

        assert_eq!(bind(&rig, mw, 0, 0), Ok(IBV_WC_SUCCESS));
        assert!(!allows(&rig, second, 128) && !allows(&rig, (*mw).rkey, 128));
        assert_eq!(ibv_dereg_mr(rig.mr), 0);
    }

    unsafe fn a_bound_window_keeps_its_region_and_its_domain() {
        let rig = Rig::new();
        let mw = window(&rig);
        assert_eq!(bind(&rig, mw, 64, 8), Ok(IBV_WC_SUCCESS));
        assert_eq!(ibv_dereg_mr(rig.mr), libc::EBUSY);
        assert!(allows(&rig, (*mw).rkey, 64) && allows(&rig, (*rig.mr).rkey, 128));
        assert_eq!(rig.ops.dealloc_mw.unwrap()(mw), 0);
        assert_eq!(ibv_dereg_mr(rig.mr), 0);

        let pd = made(ibv_alloc_pd(rig.context));
        let mw = window(&Rig { pd, ..rig });
        assert_eq!(ibv_dealloc_pd(pd), libc::EBUSY);
        assert_eq!((rig.ops.dealloc_mw.unwrap()(mw), ibv_dealloc_pd(pd)), (0, 0));
    }

    unsafe fn a_wrong_bind_is_refused() {
        let rig = Rig::new();
        assert_eq!(bind(&rig, window(&rig), 8, PAGE as u64), Ok(IBV_WC_MW_BIND_ERR));
        let mr = made(ibv_reg_mr(rig.pd, rig.memory.cast(), PAGE, IBV_ACCESS_LOCAL_WRITE));
        assert_eq!(bind(&Rig { mr, ..rig }, window(&rig), 8, 8), Ok(IBV_WC_MW_BIND_ERR));
        let pd = made(ibv_alloc_pd(rig.context));
        assert_eq!(bind(&rig, window(&Rig { pd, ..rig }), 8, 8), Err(libc::EPERM));
        assert_eq!((ibv_dereg_mr(mr), ibv_dereg_mr(rig.mr)), (0, 0));
    }

    /// The card refuses the second bind, so the window is still on the first region.
    unsafe fn a_window_can_be_unbound_after_a_failed_bind() {
        let rig = Rig::new();
        let mw = window(&rig);
        assert_eq!(bind(&rig, mw, 64, 8), Ok(IBV_WC_SUCCESS));
        let rkey = (*mw).rkey;
        assert_eq!(bind(&rig, mw, 8, PAGE as u64), Ok(IBV_WC_MW_BIND_ERR));
        assert_eq!(bind(&rig, mw, 0, 0), Ok(IBV_WC_SUCCESS));
        assert!(!allows(&rig, rkey, 64));
        assert_eq!(ibv_dereg_mr(rig.mr), 0);
    }

    unsafe fn closing_with_a_window_bound_leaves_the_card_working() {
        let (rig, other) = (Rig::new(), Rig::new());
        assert_eq!(bind(&rig, window(&rig), 64, 8), Ok(IBV_WC_SUCCESS));
        assert_eq!(ibv_close_device(rig.context), 0);
        assert!(allows(&other, (*other.mr).rkey, 64));
    }
}

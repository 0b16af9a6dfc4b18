//! Memory windows of type 1, which `ibv_bind_mw` binds. The cards have no other type.

use std::sync::{Arc, Mutex};

use mthca::raw::{Operation, SendRequest, Window};
use mthca_abi::card::wqe::{BindAccess, BindSegment};

use crate::abi::*;
use crate::card::lock;
use crate::errors::{ErrnoResult, require};
use crate::export::{Errno, OrErrno, OrNull, callback};
use crate::memory::{Mr, Pd, REMOTE_ACCESS};
use crate::objects::{Dependency, Object, argument, kind};
use crate::qp::Qp;

pub(crate) struct Mw {
    state: Mutex<MwState>,
    pd: Dependency<Pd>,
}
kind!(Mw, ibv_mw);

struct MwState {
    window: Window,
    /// The region of the latest bind, unless an unbind has followed it.
    bound_lkey: Option<u32>,
}

callback! {
    /// The header's `ibv_alloc_mw`.
    pub(crate) unsafe fn alloc_mw(pd: *mut ibv_pd, r#type: u32) -> OrNull<ibv_mw> {
        let pd = Object::<Pd>::find(pd)?;
        match r#type {
            IBV_MW_TYPE_1 => {}
            IBV_MW_TYPE_2 => return Err(Errno::OPNOTSUPP),
            _ => return Err(Errno::INVAL),
        }
        let (window, context) = (Window::new(&pd.domain).errno()?, Arc::clone(&pd.context));
        let rkey = window.rkey_for_unbind();
        let c = ibv_mw { context: context.as_ptr(), pd: pd.as_ptr(), rkey, handle: 0, r#type };
        let state = Mutex::new(MwState { window, bound_lkey: None });
        Ok(Object::create(&context, c, Mw { state, pd: pd.into() }).as_ptr())
    }

    /// The header's `ibv_dealloc_mw`.
    pub(crate) unsafe fn dealloc_mw(mw: *mut ibv_mw) -> OrErrno {
        Object::<Mw>::take(mw, |_| Ok(())).map(drop)
    }

    /// The header's `ibv_bind_mw`. A length of 0 unbinds the window.
    pub(crate) unsafe fn bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind) -> OrErrno {
        // SAFETY: the caller gives a request, and a queue pair that it is posting to.
        let (bind, qp) = unsafe { (argument(bind)?, Object::<Qp>::trusted(qp)) };
        let (mw, info) = (Object::<Mw>::find_for(&qp.context, mw)?, &bind.bind_info);
        require(qp.qp_type != IBV_QPT_UD && info.mw_access_flags & IBV_ACCESS_ZERO_BASED == 0)?;
        let (mut state, is_unbind) = (lock(&mw.state), info.length == 0);
        // Even an unbind must name a region (illumos's `tavor_wr_bind_check`).
        let lkey = match state.bound_lkey {
            Some(lkey) if is_unbind && info.mr.is_null() => lkey,
            _ => {
                let mr = Object::<Mr>::find(info.mr)?;
                if !Arc::ptr_eq(&mr.pd, &mw.pd) {
                    return Err(Errno::PERM);
                }
                mr.lkey
            }
        };
        let rkey = if is_unbind { state.window.rkey_for_unbind() } else { state.window.rkey_for_bind() };
        let access = if is_unbind { 0 } else { info.mw_access_flags & REMOTE_ACCESS };
        let segment = BindSegment {
            access: BindAccess::new()
                .with_remote_read(access & IBV_ACCESS_REMOTE_READ != 0)
                .with_remote_write(access & IBV_ACCESS_REMOTE_WRITE != 0)
                .with_atomic(access & IBV_ACCESS_REMOTE_ATOMIC != 0),
            new_rkey: rkey.into(),
            lkey: lkey.into(),
            address: if is_unbind { 0 } else { info.addr }.into(),
            length: info.length.into(),
            ..BindSegment::default()
        };
        let request = SendRequest {
            id: bind.wr_id,
            operation: Operation::Bind(&segment),
            segments: [].as_slice(),
            immediate: None,
            is_inline: false,
            signaled: (bind.send_flags | qp.forced_flags) & IBV_SEND_SIGNALED != 0,
            solicited: false,
            fence: bind.send_flags & IBV_SEND_FENCE != 0,
        };
        // SAFETY: the queue pair exists, and a bind names no memory of its own.
        unsafe { qp.send.lock().as_mut().ok_or(Errno::INVAL)?.post(request) }.errno()?;
        state.bound_lkey = (!is_unbind).then_some(lkey);
        // SAFETY: the window is alive, and libibverbs sets its rkey in this call too.
        unsafe { (*mw.as_ptr()).rkey = rkey };
        Ok(())
    }
}

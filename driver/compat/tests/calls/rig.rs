//! A context with registered memory, and short ways to make the C calls on it.

use std::ptr::null_mut;
use std::thread;

use mthca_compat::abi::*;
use mthca_compat::async_events::ibv_get_async_event;
use mthca_compat::channel::ibv_create_comp_channel;
use mthca_compat::context::*;
use mthca_compat::cq::*;
use mthca_compat::memory::*;
use mthca_compat::qp::*;
use mthca_compat::query::ibv_query_port;

pub const PAGE: usize = 4096;
/// Local ACK timeouts of about 4 seconds and 1 millisecond.
pub const PATIENT: u8 = 20;
pub const HASTY: u8 = 8;

/// A context with a domain, a CQ on a channel, and one registered page.
#[derive(Clone, Copy)]
pub struct Rig {
    pub context: *mut ibv_context,
    pub ops: ibv_context_ops,
    pub lid: u16,
    pub pd: *mut ibv_pd,
    pub channel: *mut ibv_comp_channel,
    pub cq: *mut ibv_cq,
    pub mr: *mut ibv_mr,
    pub memory: *mut u8,
}

// SAFETY: libibverbs allows calls on its objects from any thread.
unsafe impl Send for Rig {}
// SAFETY: as above.
unsafe impl Sync for Rig {}

pub fn errno() -> i32 {
    errno::errno().0
}

#[track_caller]
pub fn made<T>(object: *mut T) -> *mut T {
    assert!(!object.is_null(), "{}", errno::errno());
    object
}

pub fn open() -> *mut ibv_context {
    // SAFETY: the list has at least its terminator, and its device outlives it.
    unsafe {
        let list = ibv_get_device_list(null_mut());
        let context = made(ibv_open_device(*list));
        ibv_free_device_list(list);
        context
    }
}

/// Describes a reliable queue pair.
pub fn rc(cq: *mut ibv_cq) -> ibv_qp_init_attr {
    let cap = ibv_qp_cap { max_send_wr: 64, max_recv_wr: 64, ..ibv_qp_cap::default() };
    ibv_qp_init_attr { send_cq: cq, recv_cq: cq, cap, qp_type: IBV_QPT_RC, ..Default::default() }
}

/// Every method that is `unsafe` needs the rig's objects, and those that it is given, to be alive.
impl Rig {
    pub fn new() -> Self {
        Self::on(open())
    }

    /// Builds on a context that stays open.
    pub fn on(context: *mut ibv_context) -> Self {
        let mut port = _compat_ibv_port_attr::default();
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_MW_BIND;
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: each call gets what an earlier one has made.
        unsafe {
            assert_eq!(ibv_query_port(context, 1, &mut port), 0);
            let memory = libc::mmap(null_mut(), PAGE, protection, flags, -1, 0);
            let (pd, channel) =
                (made(ibv_alloc_pd(context)), made(ibv_create_comp_channel(context)));
            let cq = made(ibv_create_cq(context, 1000, null_mut(), channel, 0));
            let mr = made(ibv_reg_mr(pd, memory, PAGE, access));
            let (ops, memory) = ((*context).ops, memory.cast());
            Self { context, ops, lid: port.lid, pd, channel, cq, mr, memory }
        }
    }

    pub unsafe fn qp(&self) -> *mut ibv_qp {
        // SAFETY: the caller's promise.
        made(unsafe { ibv_create_qp(self.pd, &mut rc(self.cq)) })
    }

    /// Makes a queue pair that is connected to itself.
    pub unsafe fn looped_qp(&self) -> *mut ibv_qp {
        // SAFETY: the caller's promise.
        unsafe {
            let qp = self.qp();
            connect(qp, (self.lid, (*qp).qp_num), PATIENT);
            qp
        }
    }

    /// Posts a signalled request for the page's first 8 bytes, and returns the errno.
    pub unsafe fn post(&self, qp: *mut ibv_qp, id: u64, opcode: u32, target: (u64, u32)) -> i32 {
        let (remote_addr, rkey) = target;
        // SAFETY: the caller's promise.
        unsafe {
            let mut sge = ibv_sge { addr: self.memory as u64, length: 8, lkey: (*self.mr).lkey };
            let mut wr = ibv_send_wr {
                wr_id: id,
                sg_list: &mut sge,
                num_sge: 1,
                opcode,
                send_flags: IBV_SEND_SIGNALED,
                wr: ibv_send_wr_remote { rdma: ibv_send_wr_rdma { remote_addr, rkey } },
                ..ibv_send_wr::default()
            };
            self.ops.post_send.unwrap()(qp, &mut wr, &mut null_mut())
        }
    }

    /// Writes the page's first 8 bytes to `target`, and returns the completion's status.
    pub unsafe fn write(&self, qp: *mut ibv_qp, target: (u64, u32)) -> u32 {
        // SAFETY: the caller's promise.
        unsafe {
            assert_eq!(self.post(qp, 0, IBV_WR_RDMA_WRITE, target), 0);
            self.completion().status
        }
    }

    /// The address and the rkey of a place in the page.
    pub unsafe fn at(&self, offset: u64) -> (u64, u32) {
        // SAFETY: the caller's promise.
        (self.memory as u64 + offset, unsafe { (*self.mr).rkey })
    }

    /// The 8 bytes at a place in the page.
    pub fn word(&self, offset: usize) -> *mut u64 {
        self.memory.wrapping_add(offset).cast()
    }

    pub unsafe fn poll(&self) -> Option<ibv_wc> {
        let mut wc = ibv_wc::default();
        // SAFETY: the caller's promise.
        let count = unsafe { self.ops.poll_cq.unwrap()(self.cq, 1, &mut wc) };
        assert!(count >= 0);
        (count == 1).then_some(wc)
    }

    pub unsafe fn completion(&self) -> ibv_wc {
        loop {
            // SAFETY: the caller's promise.
            match unsafe { self.poll() } {
                Some(wc) => return wc,
                None => thread::yield_now(),
            }
        }
    }

    /// Puts one event on the channel.
    pub unsafe fn raise_cq_event(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            let qp = self.looped_qp();
            assert_eq!(self.ops.req_notify_cq.unwrap()(self.cq, 0), 0);
            assert_eq!(self.write(qp, self.at(8)), IBV_WC_SUCCESS);
            assert_eq!(ibv_destroy_qp(qp), 0);
        }
    }
}

/// Takes a live queue pair from RESET to RTS. `peer` is a LID and a QPN.
pub unsafe fn connect(qp: *mut ibv_qp, peer: (u16, u32), timeout: u8) {
    let mut attr = ibv_qp_attr {
        port_num: 1,
        qp_access_flags: IBV_ACCESS_REMOTE_WRITE,
        ah_attr: ibv_ah_attr { dlid: peer.0, port_num: 1, ..ibv_ah_attr::default() },
        dest_qp_num: peer.1,
        path_mtu: IBV_MTU_1024,
        timeout,
        retry_cnt: 7,
        ..ibv_qp_attr::default()
    };
    let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
    let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    for (state, mask) in [
        (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
        (IBV_QPS_RTR, path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
        (IBV_QPS_RTS, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
    ] {
        attr.qp_state = state;
        // SAFETY: the caller's promise.
        let error = unsafe { ibv_modify_qp(qp, &mut attr, (mask | IBV_QP_STATE).cast_signed()) };
        assert_eq!(error, 0);
    }
}

/// Waits for a live context's next event that is not about a port. It is left unacknowledged.
pub unsafe fn next_event(context: *mut ibv_context) -> ibv_async_event {
    let mut event = ibv_async_event::default();
    loop {
        // SAFETY: the caller's promise, and the event is a local variable.
        assert_eq!(unsafe { ibv_get_async_event(context, &mut event) }, 0);
        match event.event_type {
            IBV_EVENT_PORT_ACTIVE..=IBV_EVENT_SM_CHANGE | IBV_EVENT_CLIENT_REREGISTER => {}
            _ => return event,
        }
    }
}

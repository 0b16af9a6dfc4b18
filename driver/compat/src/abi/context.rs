//! An open device, and the tables through which the header's inline functions call the library.

use std::ffi::{c_int, c_void};

use super::declare::types;
use super::*;

/// The value of `ibv_context::abi_compat` that announces a [`verbs_context`].
pub const VERBS_ABI_IS_EXTENDED: *mut c_void = std::ptr::without_provenance_mut(usize::MAX);

/// A slot that this library leaves null. The header then fails the call or uses an older one.
pub type EmptySlot = Option<unsafe extern "C" fn()>;

pub type QueryDevice = unsafe extern "C" fn(*mut ibv_context, *mut ibv_device_attr) -> c_int;
/// The last argument is the size of the caller's structure, which depends on its headers.
pub type QueryDeviceEx = unsafe extern "C" fn(
    *mut ibv_context,
    *const ibv_query_device_ex_input,
    *mut ibv_device_attr_ex,
    usize,
) -> c_int;
pub type QueryOldPort =
    unsafe extern "C" fn(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
/// The last argument is the size of the caller's structure, which depends on its headers.
pub type QueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int;
pub type AllocMw = unsafe extern "C" fn(*mut ibv_pd, u32) -> *mut ibv_mw;
pub type BindMw = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int;
pub type DeallocMw = unsafe extern "C" fn(*mut ibv_mw) -> c_int;
pub type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
pub type ReqNotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
/// Posts a list of requests. A failure stores the first one not posted through the last argument.
pub type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;

types! {
    /// The functions that every context has.
    struct ibv_context_ops {
        _compat_query_device: Option<QueryDevice>,
        _compat_query_port: Option<QueryOldPort>,
        _compat_alloc_pd: EmptySlot,
        _compat_dealloc_pd: EmptySlot,
        _compat_reg_mr: EmptySlot,
        _compat_rereg_mr: EmptySlot,
        _compat_dereg_mr: EmptySlot,
        alloc_mw: Option<AllocMw>,
        bind_mw: Option<BindMw>,
        dealloc_mw: Option<DeallocMw>,
        _compat_create_cq: EmptySlot,
        poll_cq: Option<PollCq>,
        req_notify_cq: Option<ReqNotifyCq>,
        _compat_cq_event: EmptySlot,
        _compat_resize_cq: EmptySlot,
        _compat_destroy_cq: EmptySlot,
        _compat_create_srq: EmptySlot,
        _compat_modify_srq: EmptySlot,
        _compat_query_srq: EmptySlot,
        _compat_destroy_srq: EmptySlot,
        post_srq_recv: Option<Post<ibv_srq, ibv_recv_wr>>,
        _compat_create_qp: EmptySlot,
        _compat_query_qp: EmptySlot,
        _compat_modify_qp: EmptySlot,
        _compat_destroy_qp: EmptySlot,
        post_send: Option<Post<ibv_qp, ibv_send_wr>>,
        post_recv: Option<Post<ibv_qp, ibv_recv_wr>>,
        _compat_create_ah: EmptySlot,
        _compat_destroy_ah: EmptySlot,
        _compat_attach_mcast: EmptySlot,
        _compat_detach_mcast: EmptySlot,
        _compat_async_event: EmptySlot,
    }

    /// An open device.
    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: pthread_mutex_t,
        /// [`VERBS_ABI_IS_EXTENDED`] if this is the last field of a [`verbs_context`].
        abi_compat: *mut c_void,
    }

    /// A context with the table of newer functions before it.
    ///
    /// New releases add slots at the front. A program treats a slot as empty if `sz` is too small
    /// to include it, so programs built against a longer table work too.
    struct verbs_context {
        query_port: Option<QueryPort>,
        advise_mr: EmptySlot,
        alloc_null_mr: EmptySlot,
        read_counters: EmptySlot,
        attach_counters_point_flow: EmptySlot,
        create_counters: EmptySlot,
        destroy_counters: EmptySlot,
        reg_dm_mr: EmptySlot,
        alloc_dm: EmptySlot,
        free_dm: EmptySlot,
        modify_flow_action_esp: EmptySlot,
        destroy_flow_action: EmptySlot,
        create_flow_action_esp: EmptySlot,
        modify_qp_rate_limit: EmptySlot,
        alloc_parent_domain: EmptySlot,
        dealloc_td: EmptySlot,
        alloc_td: EmptySlot,
        modify_cq: EmptySlot,
        post_srq_ops: EmptySlot,
        destroy_rwq_ind_table: EmptySlot,
        create_rwq_ind_table: EmptySlot,
        destroy_wq: EmptySlot,
        modify_wq: EmptySlot,
        create_wq: EmptySlot,
        query_rt_values: EmptySlot,
        create_cq_ex: EmptySlot,
        r#priv: *mut c_void,
        query_device_ex: Option<QueryDeviceEx>,
        ibv_destroy_flow: EmptySlot,
        ABI_placeholder2: EmptySlot,
        ibv_create_flow: EmptySlot,
        ABI_placeholder1: EmptySlot,
        open_qp: EmptySlot,
        create_qp_ex: EmptySlot,
        get_srq_num: EmptySlot,
        create_srq_ex: EmptySlot,
        open_xrcd: EmptySlot,
        close_xrcd: EmptySlot,
        _ABI_placeholder3: u64,
        /// The size of this whole structure.
        sz: usize,
        context: ibv_context,
    }
}

//! The private symbols that libibverbs offers to the libraries of other vendors' cards.
//!
//! Programs such as perftest link libmlx5 or libefa, and the loader refuses to start them unless
//! every symbol that those import exists. Their constructors call `verbs_register_driver_34`. They
//! call the rest only for a device of their own, and this library never lists one.

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;

use crate::export::{Errno, OrErrno, OrMinusOne, OrNull, export, version};

/// Exports each group of names with one result. The functions declare no arguments, which is
/// harmless because in the x86-64 calling convention the caller removes them.
macro_rules! stubs {
    ($($outcome:ty = $result:expr => [$($name:ident)*])*) => {
        export! {$($(
            /// Exists so that other vendors' libraries can load.
            "IBVERBS_PRIVATE_34" unsafe fn $name() -> $outcome { $result }
        )*)*}
    };
}

stubs! {
    () = {} => [
        __verbs_log verbs_init_cq verbs_register_driver_34 verbs_set_ops verbs_uninit_context
    ]
    u32 = 0 => [__ioctl_final_num_attrs]
    OrNull<c_void> = Err(Errno::OPNOTSUPP) => [_verbs_init_and_alloc_context verbs_open_device]
    OrMinusOne = Err(Errno::OPNOTSUPP) => [ibv_cmd_poll_cq ibv_read_ibdev_sysfs_file]
    OrErrno = Err(Errno::OPNOTSUPP) => [
        execute_ioctl
        ibv_cmd_advise_mr ibv_cmd_alloc_dm ibv_cmd_alloc_mw ibv_cmd_alloc_pd ibv_cmd_attach_mcast
        ibv_cmd_close_xrcd ibv_cmd_create_ah ibv_cmd_create_counters ibv_cmd_create_cq
        ibv_cmd_create_cq_ex ibv_cmd_create_cq_ex2 ibv_cmd_create_flow
        ibv_cmd_create_flow_action_esp ibv_cmd_create_qp ibv_cmd_create_qp_ex ibv_cmd_create_qp_ex2
        ibv_cmd_create_rwq_ind_table ibv_cmd_create_srq ibv_cmd_create_srq_ex ibv_cmd_create_wq
        ibv_cmd_dealloc_mw ibv_cmd_dealloc_pd ibv_cmd_dereg_mr ibv_cmd_destroy_ah
        ibv_cmd_destroy_counters ibv_cmd_destroy_cq ibv_cmd_destroy_flow
        ibv_cmd_destroy_flow_action ibv_cmd_destroy_qp ibv_cmd_destroy_rwq_ind_table
        ibv_cmd_destroy_srq ibv_cmd_destroy_wq ibv_cmd_detach_mcast ibv_cmd_free_dm
        ibv_cmd_get_context ibv_cmd_modify_cq ibv_cmd_modify_flow_action_esp ibv_cmd_modify_qp
        ibv_cmd_modify_qp_ex ibv_cmd_modify_srq ibv_cmd_modify_wq ibv_cmd_open_qp ibv_cmd_open_xrcd
        ibv_cmd_post_recv ibv_cmd_post_send ibv_cmd_post_srq_recv ibv_cmd_query_context
        ibv_cmd_query_device_any ibv_cmd_query_mr ibv_cmd_query_port ibv_cmd_query_qp
        ibv_cmd_query_srq ibv_cmd_read_counters ibv_cmd_reg_dm_mr ibv_cmd_reg_dmabuf_mr
        ibv_cmd_reg_mr ibv_cmd_req_notify_cq ibv_cmd_rereg_mr ibv_cmd_resize_cq
    ]
}

/// The one private symbol that is data, a C `bool`.
#[unsafe(no_mangle)]
static verbs_allow_disassociate_destroy: AtomicBool = AtomicBool::new(false);
version!("IBVERBS_PRIVATE_34", verbs_allow_disassociate_destroy);

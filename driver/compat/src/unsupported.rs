//! Public functions for what these cards lack, or for what only a kernel driver can do.

use std::ffi::{c_int, c_void};

use crate::abi::{ibv_ah_attr, ibv_context, ibv_ece, ibv_mr, ibv_pd, ibv_qp, rdma_cm_id};
use crate::export::{OrErrno, OrMinusOne, OrNull, export};

/// Exports functions that fail with `EOPNOTSUPP`.
macro_rules! unsupported {
    ($($node:literal $name:ident($($type:ty),*) -> $outcome:ty;)*) => {
        $crate::export::export! {$(
            /// Fails with `EOPNOTSUPP`.
            $node unsafe fn $name($(_: $type),*) -> $outcome {
                Err($crate::export::Errno::OPNOTSUPP)
            }
        )*}
    };
}
pub(crate) use unsupported;

/// Exports functions that no program can reach, and that have no way to report a failure.
macro_rules! unreached {
    ($($node:literal $name:ident($($type:ty),*);)*) => {
        export! {$(
            /// Does nothing. It exists so that programs which import it can load.
            $node unsafe fn $name($(_: $type),*) {}
        )*}
    };
}

unsupported! {
    // Importing shares the kernel's objects between processes.
    "IBVERBS_1.10" ibv_import_device(c_int) -> OrNull<ibv_context>;
    "IBVERBS_1.10" ibv_import_pd(*mut ibv_context, u32) -> OrNull<ibv_pd>;
    "IBVERBS_1.10" ibv_import_mr(*mut ibv_pd, u32) -> OrNull<ibv_mr>;
    "IBVERBS_1.13" ibv_import_dm(*mut ibv_context, u32) -> OrNull<c_void>;
    // Only a kernel driver can attach to a dma-buf.
    "IBVERBS_1.12" ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> OrNull<ibv_mr>;
    // Linux offers neither extended queue pairs nor enhanced connection establishment on these cards.
    "IBVERBS_1.6" ibv_qp_to_qp_ex(*mut ibv_qp) -> OrNull<c_void>;
    "IBVERBS_1.10" ibv_query_ece(*mut ibv_qp, *mut c_void) -> OrErrno;
    "IBVERBS_1.10" ibv_set_ece(*mut ibv_qp, *mut c_void) -> OrErrno;
    "RDMACM_1.3" rdma_set_local_ece(*mut rdma_cm_id, *mut ibv_ece) -> OrMinusOne;
    "RDMACM_1.3" rdma_get_remote_ece(*mut rdma_cm_id, *mut ibv_ece) -> OrMinusOne;
    "RDMACM_1.3" rdma_reject_ece(*mut rdma_cm_id, *const c_void, u8) -> OrMinusOne;
    // The cards have no Ethernet ports.
    "IBVERBS_1.1" ibv_resolve_eth_l2_from_gid(*mut ibv_context, *mut ibv_ah_attr, *mut u8, *mut u16) -> OrErrno;
}

unreached! {
    // Importing always fails, so there is never an object to give to these.
    "IBVERBS_1.10" ibv_unimport_pd(*mut ibv_pd);
    "IBVERBS_1.10" ibv_unimport_mr(*mut ibv_mr);
    "IBVERBS_1.13" ibv_unimport_dm(*mut c_void);
    // librdmacm uses these on what it exchanges with the kernel's connection manager about a device,
    // and the kernel knows none of our devices. No installed header declares them.
    "IBVERBS_1.1" ibv_copy_ah_attr_from_kern(*mut c_void, *mut c_void);
    "IBVERBS_1.0" ibv_copy_qp_attr_from_kern(*mut c_void, *mut c_void);
    "IBVERBS_1.0" ibv_copy_path_rec_from_kern(*mut c_void, *mut c_void);
    "IBVERBS_1.0" ibv_copy_path_rec_to_kern(*mut c_void, *mut c_void);
}

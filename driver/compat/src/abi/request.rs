//! Work requests.

use std::ffi::c_int;

use super::declare::{constants, types};
use super::*;

types! {
    /// One segment of a request's memory.
    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    /// A request to receive.
    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }

    /// A request for the send queue. A program need not initialise the fields that its opcode and
    /// its transport do not use.
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        /// In C this shares its place with `invalidate_rkey`, which these cards cannot use.
        imm_data: be32,
        wr: ibv_send_wr_remote,
        /// In C this is a union that only XRC uses.
        qp_type: u32,
        /// In C this shares its place with the smaller `tso`, which these cards cannot use.
        bind_mw: ibv_send_wr_bind_mw,
    }

    /// Where a request goes. The opcode and the transport say which member is valid.
    union ibv_send_wr_remote in ibv_send_wr.wr {
        rdma: ibv_send_wr_rdma,
        atomic: ibv_send_wr_atomic,
        ud: ibv_send_wr_ud,
    }

    /// The remote memory of an RDMA read or write.
    struct ibv_send_wr_rdma in ibv_send_wr.wr.rdma {
        remote_addr: u64,
        rkey: u32,
    }

    /// The remote memory and the operands of an atomic operation.
    struct ibv_send_wr_atomic in ibv_send_wr.wr.atomic {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    /// The destination of a datagram.
    struct ibv_send_wr_ud in ibv_send_wr.wr.ud {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }

    /// The operands of `IBV_WR_BIND_MW`.
    struct ibv_send_wr_bind_mw in ibv_send_wr.bind_mw {
        mw: *mut ibv_mw,
        rkey: u32,
        bind_info: ibv_mw_bind_info,
    }
}

constants! {
    // `ibv_send_wr::opcode`
    u32 {
        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_RDMA_WRITE_WITH_IMM = 1,
        IBV_WR_SEND = 2,
        IBV_WR_SEND_WITH_IMM = 3,
        IBV_WR_RDMA_READ = 4,
        IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
        IBV_WR_LOCAL_INV = 7,
        IBV_WR_BIND_MW = 8,
        IBV_WR_SEND_WITH_INV = 9,
        IBV_WR_TSO = 10,
        IBV_WR_DRIVER1 = 11,
        IBV_WR_FLUSH = 14,
        IBV_WR_ATOMIC_WRITE = 15,
    }

    // `ibv_send_wr::send_flags`
    u32 {
        IBV_SEND_FENCE = 1 << 0,
        IBV_SEND_SIGNALED = 1 << 1,
        IBV_SEND_SOLICITED = 1 << 2,
        IBV_SEND_INLINE = 1 << 3,
        IBV_SEND_IP_CSUM = 1 << 4,
    }
}

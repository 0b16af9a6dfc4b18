//! The names of statuses, states, events and opcodes.
//!
//! Scripts search the output of programs for these names, so they are the same as the stock ones.

use std::ffi::{CStr, c_char, c_int};

use crate::abi::*;
use crate::export::export;

const UNKNOWN: &CStr = c"unknown";

export! {
    /// Names a completion's status.
    "IBVERBS_1.1" unsafe fn ibv_wc_status_str(status: u32) -> *const c_char {
        let name = match status {
            IBV_WC_SUCCESS => c"success",
            IBV_WC_LOC_LEN_ERR => c"local length error",
            IBV_WC_LOC_QP_OP_ERR => c"local QP operation error",
            IBV_WC_LOC_EEC_OP_ERR => c"local EE context operation error",
            IBV_WC_LOC_PROT_ERR => c"local protection error",
            IBV_WC_WR_FLUSH_ERR => c"Work Request Flushed Error",
            IBV_WC_MW_BIND_ERR => c"memory management operation error",
            IBV_WC_BAD_RESP_ERR => c"bad response error",
            IBV_WC_LOC_ACCESS_ERR => c"local access error",
            IBV_WC_REM_INV_REQ_ERR => c"remote invalid request error",
            IBV_WC_REM_ACCESS_ERR => c"remote access error",
            IBV_WC_REM_OP_ERR => c"remote operation error",
            IBV_WC_RETRY_EXC_ERR => c"transport retry counter exceeded",
            IBV_WC_RNR_RETRY_EXC_ERR => c"RNR retry counter exceeded",
            IBV_WC_LOC_RDD_VIOL_ERR => c"local RDD violation error",
            IBV_WC_REM_INV_RD_REQ_ERR => c"remote invalid RD request",
            IBV_WC_REM_ABORT_ERR => c"aborted error",
            IBV_WC_INV_EECN_ERR => c"invalid EE context number",
            IBV_WC_INV_EEC_STATE_ERR => c"invalid EE context state",
            IBV_WC_FATAL_ERR => c"fatal error",
            IBV_WC_RESP_TIMEOUT_ERR => c"response timeout error",
            IBV_WC_GENERAL_ERR => c"general error",
            IBV_WC_TM_ERR => c"TM error",
            IBV_WC_TM_RNDV_INCOMPLETE => c"TM software rendezvous",
            _ => UNKNOWN,
        };
        name.as_ptr()
    }

    /// Names an asynchronous event.
    "IBVERBS_1.1" unsafe fn ibv_event_type_str(event: u32) -> *const c_char {
        let name = match event {
            IBV_EVENT_CQ_ERR => c"CQ error",
            IBV_EVENT_QP_FATAL => c"local work queue catastrophic error",
            IBV_EVENT_QP_REQ_ERR => c"invalid request local work queue error",
            IBV_EVENT_QP_ACCESS_ERR => c"local access violation work queue error",
            IBV_EVENT_COMM_EST => c"communication established",
            IBV_EVENT_SQ_DRAINED => c"send queue drained",
            IBV_EVENT_PATH_MIG => c"path migrated",
            IBV_EVENT_PATH_MIG_ERR => c"path migration request error",
            IBV_EVENT_DEVICE_FATAL => c"local catastrophic error",
            IBV_EVENT_PORT_ACTIVE => c"port active",
            IBV_EVENT_PORT_ERR => c"port error",
            IBV_EVENT_LID_CHANGE => c"LID change",
            IBV_EVENT_PKEY_CHANGE => c"P_Key change",
            IBV_EVENT_SM_CHANGE => c"SM change",
            IBV_EVENT_SRQ_ERR => c"SRQ catastrophic error",
            IBV_EVENT_SRQ_LIMIT_REACHED => c"SRQ limit reached",
            IBV_EVENT_QP_LAST_WQE_REACHED => c"last WQE reached",
            IBV_EVENT_CLIENT_REREGISTER => c"client reregistration",
            IBV_EVENT_GID_CHANGE => c"GID table change",
            IBV_EVENT_WQ_FATAL => c"WQ fatal",
            _ => UNKNOWN,
        };
        name.as_ptr()
    }

    /// Names a port's state.
    "IBVERBS_1.1" unsafe fn ibv_port_state_str(state: u32) -> *const c_char {
        let name = match state {
            IBV_PORT_NOP => c"no state change (NOP)",
            IBV_PORT_DOWN => c"down",
            IBV_PORT_INIT => c"init",
            IBV_PORT_ARMED => c"armed",
            IBV_PORT_ACTIVE => c"active",
            IBV_PORT_ACTIVE_DEFER => c"active defer",
            _ => UNKNOWN,
        };
        name.as_ptr()
    }

    /// Names a type of node.
    "IBVERBS_1.1" unsafe fn ibv_node_type_str(node: c_int) -> *const c_char {
        let name = match node {
            IBV_NODE_CA => c"InfiniBand channel adapter",
            IBV_NODE_SWITCH => c"InfiniBand switch",
            IBV_NODE_ROUTER => c"InfiniBand router",
            IBV_NODE_RNIC => c"iWARP NIC",
            IBV_NODE_USNIC => c"usNIC",
            IBV_NODE_USNIC_UDP => c"usNIC UDP",
            IBV_NODE_UNSPECIFIED => c"unspecified",
            _ => UNKNOWN,
        };
        name.as_ptr()
    }

    /// Names a send request's opcode. The header declares this function, though its node is private.
    "IBVERBS_PRIVATE_34" unsafe fn ibv_wr_opcode_str(opcode: u32) -> *const c_char {
        let name = match opcode {
            IBV_WR_RDMA_WRITE => c"rdma-write",
            IBV_WR_RDMA_WRITE_WITH_IMM => c"rdma-write-with-imm",
            IBV_WR_SEND => c"send",
            IBV_WR_SEND_WITH_IMM => c"send-with-imm",
            IBV_WR_RDMA_READ => c"rdma-read",
            IBV_WR_ATOMIC_CMP_AND_SWP => c"atomic-cmp-and-swp",
            IBV_WR_ATOMIC_FETCH_AND_ADD => c"atomic-fetch-and-add",
            IBV_WR_LOCAL_INV => c"local-inv",
            IBV_WR_BIND_MW => c"bind-mw",
            IBV_WR_SEND_WITH_INV => c"send-with-inv",
            IBV_WR_TSO => c"tso",
            IBV_WR_DRIVER1 => c"driver1",
            IBV_WR_FLUSH => c"flush",
            IBV_WR_ATOMIC_WRITE => c"atomic-write",
            _ => UNKNOWN,
        };
        name.as_ptr()
    }

    /// Names an event of the connection manager's.
    "RDMACM_1.0" unsafe fn rdma_event_str(event: u32) -> *const c_char {
        let name = match event {
            RDMA_CM_EVENT_ADDR_RESOLVED => c"RDMA_CM_EVENT_ADDR_RESOLVED",
            RDMA_CM_EVENT_ADDR_ERROR => c"RDMA_CM_EVENT_ADDR_ERROR",
            RDMA_CM_EVENT_ROUTE_RESOLVED => c"RDMA_CM_EVENT_ROUTE_RESOLVED",
            RDMA_CM_EVENT_ROUTE_ERROR => c"RDMA_CM_EVENT_ROUTE_ERROR",
            RDMA_CM_EVENT_CONNECT_REQUEST => c"RDMA_CM_EVENT_CONNECT_REQUEST",
            RDMA_CM_EVENT_CONNECT_RESPONSE => c"RDMA_CM_EVENT_CONNECT_RESPONSE",
            RDMA_CM_EVENT_CONNECT_ERROR => c"RDMA_CM_EVENT_CONNECT_ERROR",
            RDMA_CM_EVENT_UNREACHABLE => c"RDMA_CM_EVENT_UNREACHABLE",
            RDMA_CM_EVENT_REJECTED => c"RDMA_CM_EVENT_REJECTED",
            RDMA_CM_EVENT_ESTABLISHED => c"RDMA_CM_EVENT_ESTABLISHED",
            RDMA_CM_EVENT_DISCONNECTED => c"RDMA_CM_EVENT_DISCONNECTED",
            RDMA_CM_EVENT_DEVICE_REMOVAL => c"RDMA_CM_EVENT_DEVICE_REMOVAL",
            RDMA_CM_EVENT_MULTICAST_JOIN => c"RDMA_CM_EVENT_MULTICAST_JOIN",
            RDMA_CM_EVENT_MULTICAST_ERROR => c"RDMA_CM_EVENT_MULTICAST_ERROR",
            RDMA_CM_EVENT_ADDR_CHANGE => c"RDMA_CM_EVENT_ADDR_CHANGE",
            RDMA_CM_EVENT_TIMEWAIT_EXIT => c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
            _ => c"UNKNOWN EVENT",
        };
        name.as_ptr()
    }
}

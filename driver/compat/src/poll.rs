//! Polling a completion queue. The fields of a completion are those of libmthca's `mthca_poll_one`.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::slice;

use mthca::CompletionKind;
use mthca::raw::{Completion, Outcome, ReceiveCqe};
use mthca_abi::card::cq::{CqeSource, Syndrome};
use mthca_abi::wire::header::BthOpcode;

use crate::abi::*;
use crate::cq::Cq;
use crate::export::{Errno, OrMinusOne, callback};
use crate::objects::Object;

callback! {
    in data_path_guard;

    /// The header's `ibv_poll_cq`. It fails if the CQ has overrun or the card has failed.
    pub(crate) unsafe fn poll_cq(cq: *mut ibv_cq, room: c_int, results: *mut ibv_wc) -> OrMinusOne {
        if room <= 0 {
            return Ok(0);
        }
        // SAFETY: the header has followed the pointer to get here, and the caller gives that room.
        let (cq, results) = unsafe {
            let results = results.cast::<MaybeUninit<ibv_wc>>();
            (Object::<Cq>::trusted(cq), slice::from_raw_parts_mut(results, room as usize))
        };
        let count = cq.queue.lock().poll(results, #[inline(always)] |done| MaybeUninit::new(convert(done)));
        count.map(|count| count as c_int).map_err(|_| Errno::IO)
    }
}

#[inline(always)]
fn convert(Completion { id, qpn, kind, outcome }: Completion) -> ibv_wc {
    let wc = ibv_wc { wr_id: id, qp_num: qpn, ..ibv_wc::default() };
    match outcome {
        Outcome::Sent(byte_len) => ibv_wc { opcode: opcode(kind), byte_len, ..wc },
        Outcome::Received(cqe) => received(cqe, wc),
        Outcome::Failed(syndrome) => {
            ibv_wc { opcode: opcode(kind), status: status(syndrome), ..wc }
        }
    }
}

#[inline(always)]
fn received(cqe: ReceiveCqe, wc: ibv_wc) -> ibv_wc {
    let source: CqeSource = zerocopy::transmute!(cqe.source);
    let mut wc = ibv_wc {
        opcode: IBV_WC_RECV,
        byte_len: cqe.byte_count,
        src_qp: cqe.remote_qpn,
        wc_flags: if cqe.has_grh() { IBV_WC_GRH } else { 0 },
        slid: source.rlid(),
        sl: source.sl(),
        dlid_path_bits: source.ml_path(),
        ..wc
    };
    let operation = BthOpcode(cqe.opcode).operation();
    if operation.has_immediate() {
        wc.imm_data = cqe.immediate.to_be();
        wc.wc_flags |= IBV_WC_WITH_IMM;
        wc.opcode = if operation.is_send() { IBV_WC_RECV } else { IBV_WC_RECV_RDMA_WITH_IMM };
    }
    wc
}

#[inline(always)]
fn opcode(kind: CompletionKind) -> u32 {
    match kind {
        CompletionKind::Send => IBV_WC_SEND,
        CompletionKind::Write => IBV_WC_RDMA_WRITE,
        CompletionKind::Read => IBV_WC_RDMA_READ,
        CompletionKind::CompareSwap => IBV_WC_COMP_SWAP,
        CompletionKind::FetchAdd => IBV_WC_FETCH_ADD,
        CompletionKind::Bind => IBV_WC_BIND_MW,
        _ => IBV_WC_RECV,
    }
}

fn status(syndrome: Syndrome) -> u32 {
    match syndrome {
        Syndrome::LocalLength => IBV_WC_LOC_LEN_ERR,
        Syndrome::LocalQpOperation => IBV_WC_LOC_QP_OP_ERR,
        Syndrome::LocalProtection => IBV_WC_LOC_PROT_ERR,
        Syndrome::WrFlush => IBV_WC_WR_FLUSH_ERR,
        Syndrome::MwBind => IBV_WC_MW_BIND_ERR,
        Syndrome::BadResponse => IBV_WC_BAD_RESP_ERR,
        Syndrome::LocalAccess => IBV_WC_LOC_ACCESS_ERR,
        Syndrome::RemoteInvalidRequest => IBV_WC_REM_INV_REQ_ERR,
        Syndrome::RemoteAccess => IBV_WC_REM_ACCESS_ERR,
        Syndrome::RemoteOperation => IBV_WC_REM_OP_ERR,
        Syndrome::RetryExceeded => IBV_WC_RETRY_EXC_ERR,
        Syndrome::RnrRetryExceeded => IBV_WC_RNR_RETRY_EXC_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

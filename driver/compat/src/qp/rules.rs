//! Which attributes each transition of a queue pair requires, and which more it allows.
//!
//! These are the rules of the InfiniBand specification's Modify Queue Pair verb, as Linux's
//! `ib_modify_qp_is_ok` enforces them.

use mthca_abi::card::qp::QpState;

use crate::abi::*;
use crate::errors::require;
use crate::export::{Errno, OrErrno};

/// The attributes that only RC has.
const RELIABLE: u32 = IBV_QP_TIMEOUT
    | IBV_QP_RETRY_CNT
    | IBV_QP_RNR_RETRY
    | IBV_QP_MAX_QP_RD_ATOMIC
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER;
/// The attributes that UC has too, and UD does not.
const CONNECTED: u32 = IBV_QP_ACCESS_FLAGS
    | IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_ALT_PATH
    | IBV_QP_PATH_MIG_STATE;
/// Linux's `IB_QP_ATTR_STANDARD_BITS`. Later attributes belong to later cards.
const STANDARD: u32 = (IBV_QP_DEST_QPN << 1) - 1;

const OF_INIT: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_ACCESS_FLAGS;
const OF_RESPONDER: u32 = IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER;
const OF_REQUESTER: u32 =
    IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
/// What may change while the queue pair is sending.
const WHILE_SENDING: u32 = IBV_QP_QKEY
    | IBV_QP_ACCESS_FLAGS
    | IBV_QP_ALT_PATH
    | IBV_QP_PATH_MIG_STATE
    | IBV_QP_MIN_RNR_TIMER;

/// Checks that a queue pair of `qp_type` may go between these states with the attributes of `mask`.
pub(super) fn check(qp_type: u32, from: QpState, to: QpState, mask: u32) -> OrErrno {
    use QpState as State;
    if mask & !STANDARD != 0 {
        return Err(Errno::OPNOTSUPP);
    }
    let is_rc = qp_type == IBV_QPT_RC;
    let from = if from == State::Draining { State::Sqd } else { from };
    let (required, optional) = match (from, to) {
        (_, State::Reset) => (0, 0),
        (_, State::Error) if from != State::Reset => (0, 0),
        (State::Reset, State::Init) => (OF_INIT, 0),
        (State::Init, State::Init) => (0, OF_INIT),
        (State::Init, State::Rtr) => (OF_RESPONDER, OF_INIT & !IBV_QP_PORT | IBV_QP_ALT_PATH),
        (State::Rtr, State::Rts) => (OF_REQUESTER, WHILE_SENDING | IBV_QP_CUR_STATE),
        (State::Rts | State::Sqd, State::Rts) => (0, WHILE_SENDING | IBV_QP_CUR_STATE),
        (State::Rts, State::Sqd) => (0, IBV_QP_EN_SQD_ASYNC_NOTIFY),
        (State::Sqd, State::Sqd) => {
            let port = if is_rc { IBV_QP_PORT } else { 0 };
            (0, WHILE_SENDING | RELIABLE | IBV_QP_PKEY_INDEX | IBV_QP_AV | port)
        }
        (State::Sqe, State::Rts) => (0, IBV_QP_CUR_STATE | IBV_QP_QKEY | IBV_QP_ACCESS_FLAGS),
        _ => return Err(Errno::INVAL),
    };
    let of_transport = match qp_type {
        IBV_QPT_RC => !IBV_QP_QKEY,
        IBV_QPT_UC => !(IBV_QP_QKEY | RELIABLE),
        _ => !(CONNECTED | RELIABLE),
    };
    let (required, allowed) = (required & of_transport, (required | optional) & of_transport);
    require(mask & required == required && mask & !(allowed | IBV_QP_STATE) == 0)
}

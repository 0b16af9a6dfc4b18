//! Converts between `struct ibv_qp_attr` and the driver's attributes. The checks are those of
//! Linux's `mthca_modify_qp` and of `modify_qp` in `uverbs_cmd.c`. A value that Linux does not check
//! is cut to the width of its field.

use mthca::MigrationState;
use mthca::raw::{AltPath, QpChanges, QueriedQp, RemoteAccess};
use mthca_abi::card::Number;
use mthca_abi::card::qp::QpState;

use crate::abi::*;
use crate::address::{attr_of, path_of};
use crate::card::Card;
use crate::errors::require;
use crate::export::Errno;

const STATES: [(u32, QpState); 8] = [
    (IBV_QPS_RESET, QpState::Reset),
    (IBV_QPS_INIT, QpState::Init),
    (IBV_QPS_RTR, QpState::Rtr),
    (IBV_QPS_RTS, QpState::Rts),
    (IBV_QPS_SQD, QpState::Sqd),
    (IBV_QPS_SQD, QpState::Draining),
    (IBV_QPS_SQE, QpState::Sqe),
    (IBV_QPS_ERR, QpState::Error),
];
const MIGRATION_STATES: [(u32, MigrationState); 3] = [
    (IBV_MIG_MIGRATED, MigrationState::Migrated),
    (IBV_MIG_REARM, MigrationState::Rearming),
    (IBV_MIG_ARMED, MigrationState::Armed),
];

pub(super) fn state_of(code: u32) -> Result<QpState, Errno> {
    STATES.iter().find(|row| row.0 == code).map(|row| row.1).ok_or(Errno::INVAL)
}

pub(super) fn code_of(state: QpState) -> u32 {
    STATES.iter().find(|row| row.1 == state).map_or(IBV_QPS_UNKNOWN, |row| row.0)
}

/// The attributes that `mask` names, for a transition to the state `to` of a queue pair that is on
/// `current_port`.
pub(super) fn changes(
    card: &Card,
    attr: &ibv_qp_attr,
    mask: u32,
    (to, current_port): (QpState, Option<u8>),
) -> Result<QpChanges, Errno> {
    let (limits, has) = (card.device.limits(), |bit: u32| mask & bit != 0);
    let pkey_index = |index: u16| require(index < limits.pkeys).map(|()| index as u8);
    let at_most = |depth: u8, limit: u32| require(u32::from(depth) <= limit).map(|()| depth);

    // A path names its port. On the way to RTR that must be the port from Init, and in SQD it may
    // move the queue pair to the other.
    let mut port = has(IBV_QP_PORT).then_some(attr.port_num);
    if has(IBV_QP_AV) {
        let fixed = if to == QpState::Rtr { current_port } else { port };
        require(fixed.is_none_or(|port| port == attr.ah_attr.port_num))?;
        port = (Some(attr.ah_attr.port_num) != current_port).then_some(attr.ah_attr.port_num);
    }
    port.map(|number| card.port(number)).transpose()?;
    let alt_path = || {
        require(attr.alt_port_num == attr.alt_ah_attr.port_num)?;
        Ok(AltPath {
            path: path_of(card, &attr.alt_ah_attr)?,
            port: attr.alt_port_num,
            pkey_index: pkey_index(attr.alt_pkey_index)?,
            ack_timeout: attr.alt_timeout & 0x1f,
            rnr_retry: 0,
        })
    };
    let migration = MIGRATION_STATES.iter().find(|row| row.0 == attr.path_mig_state);
    require(!has(IBV_QP_PATH_MTU) || (IBV_MTU_256..=IBV_MTU_2048).contains(&attr.path_mtu))?;
    Ok(QpChanges {
        port,
        pkey_index: has(IBV_QP_PKEY_INDEX).then(|| pkey_index(attr.pkey_index)).transpose()?,
        qkey: has(IBV_QP_QKEY).then_some(attr.qkey),
        path: has(IBV_QP_AV).then(|| path_of(card, &attr.ah_attr)).transpose()?,
        alt_path: has(IBV_QP_ALT_PATH).then(alt_path).transpose()?,
        migration: has(IBV_QP_PATH_MIG_STATE)
            .then(|| migration.map(|row| row.1).ok_or(Errno::INVAL))
            .transpose()?,
        path_mtu: has(IBV_QP_PATH_MTU).then_some(attr.path_mtu as u8),
        dest_qpn: has(IBV_QP_DEST_QPN).then_some(attr.dest_qp_num & Number::MASK),
        rq_psn: has(IBV_QP_RQ_PSN).then_some(attr.rq_psn & Number::MASK),
        sq_psn: has(IBV_QP_SQ_PSN).then_some(attr.sq_psn & Number::MASK),
        remote_access: has(IBV_QP_ACCESS_FLAGS).then_some(RemoteAccess {
            read: attr.qp_access_flags & IBV_ACCESS_REMOTE_READ != 0,
            write: attr.qp_access_flags & IBV_ACCESS_REMOTE_WRITE != 0,
            atomic: attr.qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC != 0,
        }),
        max_dest_rd_atomic: has(IBV_QP_MAX_DEST_RD_ATOMIC)
            .then(|| at_most(attr.max_dest_rd_atomic, limits.responder_depth))
            .transpose()?,
        max_rd_atomic: has(IBV_QP_MAX_QP_RD_ATOMIC)
            .then(|| at_most(attr.max_rd_atomic, limits.read_depth))
            .transpose()?,
        min_rnr_timer: has(IBV_QP_MIN_RNR_TIMER).then_some(attr.min_rnr_timer & 0x1f),
        ack_timeout: has(IBV_QP_TIMEOUT).then_some(attr.timeout & 0x1f),
        retry_count: has(IBV_QP_RETRY_CNT).then_some(attr.retry_cnt & 7),
        rnr_retry: has(IBV_QP_RNR_RETRY).then_some(attr.rnr_retry & 7),
    })
}

/// What the card reports of a queue pair, apart from its sizes.
pub(super) fn attr(card: &Card, queried: &QueriedQp) -> Result<ibv_qp_attr, Errno> {
    let QueriedQp { primary_path: path, alt_path, remote_access: access, .. } = queried;
    let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
    let migration = MIGRATION_STATES.iter().find(|row| row.1 == queried.migration);
    Ok(ibv_qp_attr {
        qp_state: code_of(queried.state),
        cur_qp_state: code_of(queried.state),
        path_mtu: queried.path_mtu.into(),
        path_mig_state: migration.map_or(IBV_MIG_MIGRATED, |row| row.0),
        qkey: queried.qkey,
        rq_psn: queried.rq_psn,
        sq_psn: queried.sq_psn,
        dest_qp_num: queried.dest_qpn,
        qp_access_flags: flag(access.read, IBV_ACCESS_REMOTE_READ)
            | flag(access.write, IBV_ACCESS_REMOTE_WRITE)
            | flag(access.atomic, IBV_ACCESS_REMOTE_ATOMIC),
        ah_attr: attr_of(card, path)?,
        alt_ah_attr: attr_of(card, alt_path)?,
        pkey_index: path.pkey_index.into(),
        alt_pkey_index: alt_path.pkey_index.into(),
        sq_draining: (queried.state == QpState::Draining).into(),
        max_rd_atomic: queried.max_rd_atomic,
        max_dest_rd_atomic: queried.max_dest_rd_atomic,
        min_rnr_timer: queried.min_rnr_timer,
        port_num: path.port,
        timeout: path.ack_timeout,
        retry_cnt: queried.retry_count,
        rnr_retry: path.rnr_retry,
        alt_port_num: alt_path.port,
        alt_timeout: alt_path.ack_timeout,
        ..ibv_qp_attr::default()
    })
}

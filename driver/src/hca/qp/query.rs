//! Reading a QP's context with QUERY_QP, and decoding it. Linux's counterpart is `mthca_query_qp`.

use mthca_abi::card::qp::{AddressPath, PmState, QpContext, QpState};
use mthca_firmware_cmds::commands::QueryQp;

use super::{QpStateMachine, RemoteAccess};
use crate::error::{Error, QueuePairState, Result};
use crate::hca::{Firmware, Model};

/// Whether a connection can move to an alternate path: its state of automatic path migration (APM).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_mig_state")]
pub enum MigrationState {
    /// The connection has no alternate path, or has already moved to it.
    #[doc(alias = "IBV_MIG_MIGRATED")]
    Migrated,
    /// The connection has an alternate path, and waits for a packet that shows that the peer has
    /// one too.
    #[doc(alias = "IBV_MIG_REARM")]
    Rearming,
    /// The connection moves to its alternate path when its primary path fails, or when the peer
    /// moves.
    #[doc(alias = "IBV_MIG_ARMED")]
    Armed,
}

/// A QP's context at one moment. The fields are those of [`QpChanges`](super::QpChanges), but the
/// PSNs are those of the next packets.
#[allow(missing_docs)]
#[cfg_attr(not(feature = "raw"), allow(unused, reason = "the safe verbs report only some fields"))]
pub struct QueriedQp {
    pub state: QpState,
    pub migration: MigrationState,
    /// The path that the QP uses at the moment. A migration changes it without any command.
    pub primary_path: QueriedPath,
    pub alt_path: QueriedPath,
    pub path_mtu: u8,
    pub sq_psn: u32,
    pub rq_psn: u32,
    pub dest_qpn: u32,
    pub qkey: u32,
    pub remote_access: RemoteAccess,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub retry_count: u8,
}

/// One of a QP's two paths.
#[allow(missing_docs, reason = "the fields are those of `QpChanges`")]
#[cfg_attr(not(feature = "raw"), allow(unused, reason = "the safe verbs report only some fields"))]
pub struct QueriedPath {
    pub port: u8,
    pub pkey_index: u8,
    pub dlid: u16,
    pub ack_timeout: u8,
    pub rnr_retry: u8,
    encoded: AddressPath,
    model: Model,
}

impl QpStateMachine {
    pub fn query(&self) -> Result<QueriedQp> {
        let context = self.query_context()?;
        let QpContext { requester, responder, .. } = context;
        Ok(QueriedQp {
            state: context.flags.state(),
            migration: match context.flags.pm_state() {
                PmState::Armed => MigrationState::Armed,
                PmState::Rearm => MigrationState::Rearming,
                _ => MigrationState::Migrated,
            },
            primary_path: QueriedPath::decode(context.pri_path, self.hca.model),
            alt_path: QueriedPath::decode(context.alt_path, self.hca.model),
            path_mtu: context.sizes.mtu(),
            sq_psn: context.next_send_psn.value(),
            rq_psn: context.rnr_next_rcv_psn.next_rcv_psn(),
            dest_qpn: context.remote_qpn.value(),
            qkey: context.qkey.get(),
            remote_access: RemoteAccess {
                read: responder.rre(),
                write: responder.rwe(),
                atomic: responder.rae(),
            },
            max_rd_atomic: 1 << requester.sra_max(),
            max_dest_rd_atomic: 1 << responder.rra_max(),
            min_rnr_timer: context.rnr_next_rcv_psn.min_rnr_nak(),
            retry_count: requester.retry_count(),
        })
    }

    /// Asks the card whether the QP is in the error state. A query that fails counts as "no".
    pub fn is_in_error_state(&self) -> bool {
        is_in_error_state(&self.hca.firmware, self.qpn).unwrap_or(false)
    }

    /// Reads the context. A QP that turns out to have failed is reported to `LateReceives`, so that
    /// the receives which are posted to it from now on get flushed.
    fn query_context(&self) -> Result<QpContext> {
        let context = self.hca.firmware.run(&QueryQp { qpn: self.qpn })?.context;
        if context.flags.state() == QpState::Error {
            self.hca.late_receives.report(self.qpn);
        }
        Ok(context)
    }
}

impl QueriedPath {
    /// Where the path leads, given the rate of its port's link.
    #[cfg(feature = "raw")]
    pub fn address(&self, port_rate_mbps: u32) -> super::AhAttrs {
        super::AhAttrs::decode(&self.encoded, self.model, port_rate_mbps)
    }

    fn decode(path: AddressPath, model: Model) -> Self {
        Self {
            encoded: path,
            model,
            port: path.port_pkey.port_number(),
            pkey_index: path.port_pkey.pkey_index(),
            dlid: path.destination.rlid(),
            ack_timeout: path.timing.ack_timeout(),
            rnr_retry: path.destination.rnr_retry(),
        }
    }
}

pub(super) fn is_in_error_state(firmware: &Firmware, qpn: u32) -> Result<bool> {
    Ok(firmware.run(&QueryQp { qpn })?.context.flags.state() == QpState::Error)
}

impl QueriedQp {
    /// The state, as the safe verbs tell it.
    pub(crate) fn public_state(&self) -> Result<QueuePairState> {
        Ok(match self.state {
            // The public API does not tell apart the states in which a QP cannot send yet.
            QpState::Reset | QpState::Init | QpState::Rtr => QueuePairState::Init,
            QpState::Rts => QueuePairState::Ready,
            QpState::Draining => QueuePairState::Draining,
            QpState::Sqd => QueuePairState::Drained,
            QpState::Sqe => QueuePairState::SendError,
            QpState::Error => QueuePairState::Error,
            // The PRMs' `queue_pair_ee_context_entry` has only one more state, that of a QP which
            // software has suspended. This driver suspends none.
            _ => return Err(Error::BadFirmwareReply("queue pair state")),
        })
    }
}

//! The attributes that a transition sets, and how each goes into the context and its mask.
//!
//! The optional-parameter mask names the fields that firmware is to take besides those that the
//! transition always takes. The fields and masks follow Linux's `__mthca_modify_qp`.

use mthca_abi::card::Number;
use mthca_abi::card::qp::{OptParamMask, PathPortPkey, PmState, QpContext};

use super::{AhAttrs, MigrationState};
use crate::hca::{Hca, Limits};

/// The attributes that one transition sets, like `struct ibv_qp_attr` with its mask. The caller has
/// checked each value's range, and that the transition takes it.
#[derive(Default)]
pub struct QpChanges {
    /// The port of the primary path.
    pub port: Option<u8>,
    /// The entry of that port's P_Key table.
    pub pkey_index: Option<u8>,
    /// The Q_Key that a datagram must carry.
    pub qkey: Option<u32>,
    /// The primary path.
    pub path: Option<AhAttrs>,
    /// The path to which the connection can migrate.
    pub alt_path: Option<AltPath>,
    /// The state of automatic path migration.
    pub migration: Option<MigrationState>,
    /// InfiniBand's code for the path MTU.
    pub path_mtu: Option<u8>,
    /// The peer's QPN.
    pub dest_qpn: Option<u32>,
    /// The PSN that the peer's first packet will have.
    pub rq_psn: Option<u32>,
    /// The PSN of the QP's first packet.
    pub sq_psn: Option<u32>,
    /// What the peer may do.
    pub remote_access: Option<RemoteAccess>,
    /// The peer's RDMA reads and atomics that are served at once. It is rounded up to a power of
    /// two.
    pub max_dest_rd_atomic: Option<u8>,
    /// Our RDMA reads and atomics that may be outstanding. It is rounded up to a power of two.
    pub max_rd_atomic: Option<u8>,
    /// The code of the delay that an RNR NAK asks of the peer.
    pub min_rnr_timer: Option<u8>,
    /// The local ACK timeout is 4.096 µs shifted left by this code, and code 0 waits for ever.
    pub ack_timeout: Option<u8>,
    /// How many times a request is sent again before it fails.
    pub retry_count: Option<u8>,
    /// How many times a request is sent again after an RNR NAK, on either path. 7 means for ever.
    pub rnr_retry: Option<u8>,
}

/// An alternate path for automatic path migration.
#[allow(missing_docs, reason = "the fields are those of `QpChanges` for the primary path")]
pub struct AltPath {
    pub path: AhAttrs,
    pub port: u8,
    pub pkey_index: u8,
    pub ack_timeout: u8,
    pub rnr_retry: u8,
}

/// The operations that a QP's responder allows.
#[derive(Clone, Copy, Default)]
#[allow(missing_docs, reason = "each field names its operation")]
pub struct RemoteAccess {
    pub read: bool,
    pub write: bool,
    pub atomic: bool,
}

impl RemoteAccess {
    /// The context holds the responder's depth as a logarithm, which cannot express 0. So that depth
    /// turns RDMA reads and atomics off instead.
    pub(crate) fn at_depth(self, max_dest_rd_atomic: u8) -> Self {
        let can_serve = max_dest_rd_atomic > 0;
        Self { read: self.read && can_serve, atomic: self.atomic && can_serve, ..self }
    }
}

impl QpChanges {
    /// Writes the changes into `context`, and returns the optional-parameter mask for them.
    pub(super) fn encode(&self, hca: &Hca, context: &mut QpContext) -> OptParamMask {
        self.encode_paths(hca, context)
            | self.encode_requester(context)
            | self.encode_responder(context)
    }

    fn encode_paths(&self, hca: &Hca, context: &mut QpContext) -> OptParamMask {
        let mut mask = OptParamMask::empty();
        // A whole path comes first, as the fields below lie inside it.
        if let Some(path) = &self.path {
            context.pri_path = path.encode(hca);
            mask |= OptParamMask::PRIMARY_ADDR_PATH;
        }
        if let Some(alt) = &self.alt_path {
            context.alt_path = alt.path.encode(hca);
            context.alt_path.port_pkey =
                PathPortPkey::new().with_port_number(alt.port).with_pkey_index(alt.pkey_index);
            context.alt_path.timing.set_ack_timeout(alt.ack_timeout);
            context.alt_path.destination.set_rnr_retry(alt.rnr_retry);
            mask |= OptParamMask::ALT_ADDR_PATH;
        }
        if let Some(port) = self.port {
            context.pri_path.port_pkey.set_port_number(port);
            mask |= OptParamMask::PORT_NUM;
        }
        if let Some(index) = self.pkey_index {
            context.pri_path.port_pkey.set_pkey_index(index);
            mask |= OptParamMask::PKEY_INDEX;
        }
        if let Some(code) = self.ack_timeout {
            context.pri_path.timing.set_ack_timeout(code);
            mask |= OptParamMask::ACK_TIMEOUT;
        }
        if let Some(count) = self.rnr_retry {
            context.pri_path.destination.set_rnr_retry(count);
            context.alt_path.destination.set_rnr_retry(count);
            mask |= OptParamMask::RNR_RETRY | OptParamMask::ALT_RNR_RETRY;
        }
        if let Some(state) = self.migration {
            context.flags.set_pm_state(match state {
                MigrationState::Migrated => PmState::Migrated,
                MigrationState::Rearming => PmState::Rearm,
                MigrationState::Armed => PmState::Armed,
            });
            mask |= OptParamMask::PM_STATE;
        }
        if let Some(code) = self.path_mtu {
            context.sizes.set_mtu(code);
            context.sizes.set_log_msg_max(Limits::MESSAGE_LEN.ilog2() as u8);
        }
        if let Some(qpn) = self.dest_qpn {
            context.remote_qpn = Number::of(qpn);
        }
        mask
    }

    fn encode_requester(&self, context: &mut QpContext) -> OptParamMask {
        let mut mask = OptParamMask::empty();
        if let Some(psn) = self.sq_psn {
            context.next_send_psn = Number::of(psn);
        }
        if let Some(count) = self.retry_count {
            context.requester.set_retry_count(count);
            mask |= OptParamMask::RETRY_COUNT;
        }
        if let Some(depth) = self.max_rd_atomic {
            context.requester.set_sra_max(log_depth(depth));
            context.requester.set_sre(depth > 0);
            context.requester.set_sae(depth > 0);
            mask |= OptParamMask::SRA_MAX;
        }
        mask
    }

    fn encode_responder(&self, context: &mut QpContext) -> OptParamMask {
        let mut mask = OptParamMask::empty();
        if let Some(psn) = self.rq_psn {
            context.rnr_next_rcv_psn.set_next_rcv_psn(psn);
        }
        if let Some(qkey) = self.qkey {
            context.qkey = qkey.into();
            mask |= OptParamMask::Q_KEY;
        }
        if let Some(RemoteAccess { read, write, atomic }) = self.remote_access {
            context.responder = context.responder.with_rre(read).with_rwe(write).with_rae(atomic);
            mask |= OptParamMask::RRE | OptParamMask::RWE | OptParamMask::RAE;
        }
        if let Some(depth) = self.max_dest_rd_atomic {
            context.responder.set_rra_max(log_depth(depth));
            mask |= OptParamMask::RRA_MAX;
        }
        if let Some(code) = self.min_rnr_timer {
            context.rnr_next_rcv_psn.set_min_rnr_nak(code);
            mask |= OptParamMask::RNR_TIMEOUT;
        }
        mask
    }
}

fn log_depth(depth: u8) -> u8 {
    u32::from(depth).next_power_of_two().ilog2() as u8
}

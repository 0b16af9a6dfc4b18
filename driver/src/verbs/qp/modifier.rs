//! Taking a connected QP to RTR, RTS and the error state, through a handle that the connection
//! manager can hold. This file checks the attributes, and `hca::qp` encodes them.

use mthca_abi::card::Number;
use mthca_abi::card::qp::ServiceType;
use mthca_abi::wire::header::FIRST_MULTICAST_LID;

use super::options::QpAttrs;
use super::shared::SharedQp;
use crate::error::{Error, Result, within};
use crate::hca::{QpChanges, QpStateMachine, RemoteAccess, Transition};
use crate::ring::wq_table::PeerQpCell;
use crate::verbs::{Path, Port, PortInfo};

/// Changes the state of an RC or UC QP, as `ibv_modify_qp` does.
///
/// It does not keep the QP alive. Whoever stores a modifier must let go of it when the QP drops its
/// `CmGuard`, which the QP does just before it is reset.
///
/// A *foreign* QP is one that the application moves itself. Its modifier has only the facts that the
/// handshake needs, and changes nothing.
pub struct QpModifier {
    pub qpn: u32,
    /// The starting PSN that the QP was built with.
    pub starting_psn: u32,
    /// The P_Key index that the application has chosen, if any. Without one the QP has index 0
    /// until it connects.
    pub pkey_index: Option<u16>,
    /// Whether the transport is RC, and not UC.
    pub is_reliable: bool,
    /// Whether the QP takes its receives from an SRQ.
    pub has_srq: bool,
    /// Whether the QP's ACKs carry end-to-end credits.
    pub flow_control: bool,
    peer: PeerQpCell,
    /// `None` for a foreign QP.
    state_machine: Option<QpStateMachine>,
}

/// The QP at the other end of a connection, and the way to it.
pub struct RemoteQp {
    pub path: Path,
    /// The entry of the local port's P_Key table for the connection's partition.
    pub pkey_index: u16,
    pub qpn: u32,
    /// The PSN that the remote QP's first packet will have.
    pub psn: u32,
}

impl QpModifier {
    pub(super) fn new(shared: &SharedQp, psn: u32) -> Self {
        let state_machine = shared.state_machine().clone();
        let is_reliable = state_machine.service() == ServiceType::Rc;
        Self {
            qpn: shared.number(),
            starting_psn: psn,
            pkey_index: shared.is_pkey_index_chosen.then_some(shared.pkey_index.into()),
            is_reliable,
            has_srq: shared.srq.is_some(),
            flow_control: is_reliable && shared.srq.is_none(),
            peer: shared.peer.clone(),
            state_machine: Some(state_machine),
        }
    }

    /// The modifier of a foreign RC QP.
    #[cfg(feature = "raw")]
    pub fn foreign(qpn: u32, starting_psn: u32) -> Self {
        Self {
            qpn,
            starting_psn,
            pkey_index: None,
            is_reliable: true,
            has_srq: false,
            flow_control: false,
            peer: PeerQpCell::default(),
            state_machine: None,
        }
    }

    pub fn is_foreign(&self) -> bool {
        self.state_machine.is_none()
    }

    fn modify(&self, transition: Transition, changes: &QpChanges) -> Result<()> {
        self.state_machine.as_ref().map_or(Ok(()), |own| own.modify(transition, changes))
    }

    /// Takes the QP from Init to RTR. `info` is the current state of `port`.
    pub fn modify_to_rtr(
        &self,
        port: &Port,
        info: &PortInfo,
        remote: &RemoteQp,
        attrs: &QpAttrs,
    ) -> Result<()> {
        let path = check_unicast(&remote.path)?.ah_attrs(port, info)?;
        let dest_qpn = within("a queue pair number", remote.qpn, Number::MASK)?;
        let rq_psn = within("a starting PSN", remote.psn, Number::MASK)?;
        let mtu = attrs.mtu.unwrap_or(info.mtu);
        within("an MTU", mtu.bytes(), info.max_mtu.bytes())?;
        let pkey_index_changes = remote.pkey_index != self.pkey_index.unwrap_or(0);
        let (read, write, atomic) = (attrs.remote_reads, attrs.remote_writes, attrs.remote_atomics);
        let max_dest_rd_atomic = self.if_reliable(attrs.max_dest_rd_atomic);
        let access = RemoteAccess { read, write, atomic }.at_depth(max_dest_rd_atomic.unwrap_or(0));
        let changes = QpChanges {
            path: Some(path),
            // INIT2RTR may change the P_Key index (`qp_state_table` in Linux's `core/verbs.c`).
            pkey_index: pkey_index_changes.then_some(remote.pkey_index as u8),
            path_mtu: Some(mtu as u8),
            dest_qpn: Some(dest_qpn),
            rq_psn: Some(rq_psn),
            remote_access: Some(access),
            max_dest_rd_atomic,
            min_rnr_timer: self.if_reliable(attrs.min_rnr_timer),
            ..QpChanges::default()
        };
        self.modify(Transition::Init2Rtr, &changes)?;
        self.peer.set(remote.path.lid, remote.qpn);
        Ok(())
    }

    /// Takes the QP from RTR to RTS. Its first packet will have `sq_psn`.
    pub fn modify_to_rts(&self, sq_psn: u32, attrs: &QpAttrs) -> Result<()> {
        // The card takes a power of two. Rounding down keeps within what the peer has agreed to.
        let max_rd_atomic = attrs.max_rd_atomic.checked_ilog2().map_or(0, |log| 1 << log);
        let changes = QpChanges {
            sq_psn: Some(sq_psn),
            ack_timeout: self.if_reliable(attrs.ack_timeout.code()),
            retry_count: self.if_reliable(attrs.retry_count),
            rnr_retry: self.if_reliable(attrs.rnr_retry),
            max_rd_atomic: self.if_reliable(max_rd_atomic),
            ..QpChanges::default()
        };
        self.modify(Transition::Rtr2Rts, &changes)
    }

    /// An attribute that RC has and UC does not.
    fn if_reliable(&self, attribute: u8) -> Option<u8> {
        self.is_reliable.then_some(attribute)
    }

    /// Asks the card whether the QP is in the error state.
    pub fn is_in_error_state(&self) -> bool {
        self.state_machine.as_ref().is_some_and(QpStateMachine::is_in_error_state)
    }

    /// Puts the QP in the error state, which flushes its requests. The connection manager cannot
    /// try again, so if firmware refuses, the card is stopped, which also ends the requests.
    pub fn modify_to_error(&self) {
        self.state_machine.iter().for_each(QpStateMachine::any2err_or_stop_card);
    }
}

pub(super) fn check_unicast(path: &Path) -> Result<&Path> {
    if !path.is_loopback && !(1..FIRST_MULTICAST_LID).contains(&path.lid) {
        return Err(Error::Invalid("a peer LID of 0 or in the multicast range"));
    }
    Ok(path)
}

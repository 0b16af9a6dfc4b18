//! The state transitions of a QP, each of which is a firmware command.
//!
//! ```text
//! Reset ──RST2INIT──► Init ──INIT2RTR──► RTR ──RTR2RTS──► RTS
//!
//! RTS ──RTS2SQD──► SQD ──SQD2RTS──► RTS          any state ──2ERR──► Error
//! RTS ──a send fails──► SQE ──SQERR2RTS──► RTS   any state ──2RST──► Reset
//! ```
//!
//! INIT2INIT, RTS2RTS and SQD2SQD change attributes and keep the state. Every command but 2RST
//! carries a whole context: the base context, with the transition's [`QpChanges`] on top.

use std::sync::Arc;

use mthca_abi::card::qp::{OptParamMask, QpContext, QpParam, ServiceType};
use mthca_firmware_cmds::commands::{Err2RstQp, ModifyQp, Transition};

use super::QpChanges;
use crate::error::{Error, Fault, Result};
use crate::hca::Hca;

/// The schedule queue that Linux gives to applications' RC QPs, which keeps them apart from
/// management traffic.
const RC_SCHED_QUEUE: u8 = 2;

/// Issues the commands that change or read one QP's context.
///
/// It owns nothing of the QP, so a clone does not keep the QP alive. The holder of a clone must
/// stop using it before the QP is reset, because another QP may then get the QPN.
#[derive(Clone)]
pub struct QpStateMachine {
    pub(super) qpn: u32,
    /// The fields that every transition carries.
    base: QpContext,
    pub(super) hca: Arc<Hca>,
}

impl QpStateMachine {
    pub(super) fn new(hca: &Arc<Hca>, qpn: u32, base: QpContext) -> Self {
        Self { qpn, base, hca: Arc::clone(hca) }
    }

    pub fn service(&self) -> ServiceType {
        self.base.flags.service_type()
    }

    /// Runs `transition`. RST2INIT must go through `HardwareQp::init`, which has to know of it.
    pub fn modify(&self, transition: Transition, changes: &QpChanges) -> Result<()> {
        let mut context = self.base;
        let mut mask = changes.encode(&self.hca, &mut context);
        if transition == Transition::Init2Rtr && self.service() == ServiceType::Rc {
            match self.hca.model.is_tavor() {
                true => context.tavor_sched_queue = u32::from(RC_SCHED_QUEUE).into(),
                false => context.sizes.set_sched_queue(RC_SCHED_QUEUE),
            }
            mask |= OptParamMask::SCHED_QUEUE;
        }
        context.flags.set_state(transition.target());
        let param = QpParam { opt_param_mask: mask.bits().into(), context, ..Default::default() };
        self.hca.firmware.run(&ModifyQp { qpn: self.qpn, transition, param: &param })?;
        if transition == Transition::Any2Err {
            self.hca.late_receives.report(self.qpn);
        }
        Ok(())
    }

    /// Runs a transition that changes no attribute.
    pub fn run(&self, transition: Transition) -> Result<()> {
        self.modify(transition, &QpChanges::default())
    }

    /// 2ERR for a caller that cannot try again. If firmware refuses, the card is stopped, so that
    /// the QP's requests still end and no thread waits for one of them for ever.
    pub fn any2err_or_stop_card(&self) {
        if let Err(Error::Command(error)) = self.run(Transition::Any2Err) {
            self.hca.firmware.stop(Fault::Command(error));
        }
    }

    /// 2RST: enters the reset state, without completions for what is posted. If firmware refuses,
    /// the card is stopped. Returns whether the card has provably let go of the QP's memory.
    pub(super) fn any2rst(&self) -> bool {
        self.hca.firmware.reclaim(&Err2RstQp { qpn: self.qpn })
    }
}

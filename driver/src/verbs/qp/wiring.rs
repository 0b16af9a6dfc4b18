//! The transitions that connect a queue pair, in a form that the service thread can hold.

use std::sync::Arc;

use mthca_abi::card::Number;
use mthca_abi::card::qp::{Optional, QpContext, QpState, Service};
use mthca_abi::wire::header::FIRST_MULTICAST_LID;
use mthca_firmware_cmds::commands::{QueryQp, Transition};

use super::options::Terms;
use super::shared::SharedQp;
use crate::error::{Error, Fault, Result, within};
use crate::hca::{Hca, Limits};
use crate::ring::inbox::Peer;
use crate::verbs::{Path, Port};

pub(super) const REMOTE_ACCESS: Optional =
    Optional::REMOTE_READS.union(Optional::REMOTE_WRITES).union(Optional::REMOTE_ATOMICS);
/// What only the reliable transport sets, as is the next.
const WHEN_RECEIVING: Optional =
    Optional::RESPONDER_READ_DEPTH.union(Optional::RNR_TIMER).union(Optional::SCHEDULE_QUEUE);
const WHEN_SENDING: Optional = Optional::ACK_TIMEOUT
    .union(Optional::RETRIES)
    .union(Optional::RNR_RETRIES)
    .union(Optional::ALTERNATE_RNR_RETRIES)
    .union(Optional::REQUESTER_READ_DEPTH);

/// The one that Linux gives applications' RC queue pairs, apart from management traffic.
const SCHEDULE_QUEUE: u8 = 2;

/// It does not keep the queue pair alive. Whoever stores one lets go of it when the queue pair's
/// [tie](super::QueuePair::tie) is dropped.
pub struct Wiring {
    pub number: u32,
    /// The queue pair's starting PSN.
    pub psn: u32,
    pub pkey_index: u16,
    pub is_reliable: bool,
    pub shares_receives: bool,
    /// Each transition carries these fields and its own, as with Linux.
    context: QpContext,
    peer: Peer,
    hca: Arc<Hca>,
}

/// The other end, and the sequence number of the first packet from it.
pub struct Remote {
    pub path: Path,
    pub queue_pair: u32,
    pub psn: u32,
}

impl Wiring {
    pub(super) fn new(shared: &SharedQp, psn: u32) -> Self {
        Self {
            number: shared.number(),
            psn,
            pkey_index: shared.pkey_index.into(),
            is_reliable: shared.context.flags.service() == Service::Rc,
            shares_receives: shared.srq.is_some(),
            context: shared.context,
            peer: shared.peer.clone(),
            hca: Arc::clone(shared.domain.hca()),
        }
    }

    pub fn start_receiving(&self, port: &Port, remote: &Remote, terms: &Terms) -> Result<()> {
        let (info, mut context) = (port.info()?, self.context);
        let mut optional = Optional::PATH | REMOTE_ACCESS;
        context.path = check_unicast(&remote.path)?.encode(port, &info)?;
        context.remote_qp =
            Number::of(within("a queue pair number", remote.queue_pair, Number::MASK)?);
        context.receive.set_psn(within("a starting PSN", remote.psn, Number::MASK)?);
        let mtu = terms.mtu.unwrap_or(info.mtu);
        within("an MTU", mtu.bytes(), info.max_mtu.bytes())?;
        context.sizes.set_mtu(mtu as u8);
        context.sizes.set_log_max_message(Limits::MESSAGE_LEN.ilog2() as u8);
        context.responder.set_writes(terms.remote_writes);
        if self.is_reliable {
            let depth = u32::from(terms.responder_depth);
            context.responder = context
                .responder
                .with_log_read_depth(depth.next_power_of_two().ilog2() as u8)
                // The depth's field cannot say 0.
                .with_reads(terms.remote_reads && depth > 0)
                .with_atomics(terms.remote_atomics && depth > 0);
            context.receive.set_rnr_timer(terms.rnr_timer);
            match self.hca.model.is_tavor() {
                true => context.tavor_schedule_queue = u32::from(SCHEDULE_QUEUE).into(),
                false => context.sizes.set_schedule_queue(SCHEDULE_QUEUE),
            }
            optional |= WHEN_RECEIVING;
        }
        self.hca.modify_qp(self.number, Transition::StartReceiving, &context, optional)?;
        self.peer.set(remote.path.lid, remote.queue_pair);
        Ok(())
    }

    pub fn start_sending(&self, psn: u32, terms: &Terms) -> Result<()> {
        let mut context = QpContext { send_psn: Number::of(psn), ..self.context };
        let mut optional = Optional::empty();
        if self.is_reliable {
            context.requester = context
                .requester
                .with_retries(terms.retries)
                .with_log_read_depth(terms.read_depth.max(1).ilog2() as u8)
                .with_reads(terms.read_depth > 0)
                .with_atomics(terms.read_depth > 0);
            context.path.destination.set_rnr_retries(terms.rnr_retries);
            context.alternate_path.destination.set_rnr_retries(terms.rnr_retries);
            context.path.timing.set_ack_timeout(terms.ack_timeout);
            optional = WHEN_SENDING;
        }
        self.hca.modify_qp(self.number, Transition::StartSending, &context, optional)
    }

    pub fn has_failed(&self) -> bool {
        let queried = self.hca.firmware.run(&QueryQp { number: self.number });
        queried.is_ok_and(|queried| queried.context.flags.state() == QpState::Error)
    }

    /// Flushes its requests, or failing that stops the card, which ends them too. Nobody is there to
    /// try again, and whoever waits for one would wait for ever.
    pub fn fail(&self) {
        let failed =
            self.hca.modify_qp(self.number, Transition::Fail, &self.context, Optional::empty());
        if let Err(Error::Command(error)) = failed {
            self.hca.firmware.stop(Fault::Command(error));
        }
    }
}

pub(super) fn check_unicast(path: &Path) -> Result<&Path> {
    if !path.is_loopback && !(1..FIRST_MULTICAST_LID).contains(&path.lid) {
        return Err(Error::Invalid("a peer LID of 0 or in the multicast range"));
    }
    Ok(path)
}

//! What the two halves of a queue pair share, and how the queue pair is started and stopped.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use mthca_abi::card::qp::ServiceType;

use super::Capacity;
use super::attachments::Attachments;
use crate::error::Result;
use crate::hca::{Counted, HardwareQp, QpChanges, QpStateMachine, RemoteAccess};
use crate::platform::sync::lock;
use crate::ring::receive::ReceiveRing;
use crate::ring::send::SendRing;
use crate::ring::slots::WqSlots;
use crate::ring::wq_table::{PeerQpCell, PolledWq, WqId, WqRequests};
use crate::ring::wq_updates::QpnGuard;
use crate::verbs::cq::SharedCq;
use crate::verbs::cq_capacity::CqReservation;
use crate::verbs::inventory::{Listing, QpRecord};
use crate::verbs::memory::queue_buffers::QueueBuffers;
use crate::verbs::posted::Posted;
use crate::verbs::srq::SharedSrq;
use crate::verbs::{CompletionQueue, Port, ProtectionDomain};

/// A QP and all that it depends on. Fields are dropped in order, so the card's QP goes before the
/// CQs, the SRQ and the PD that its context names.
pub struct SharedQp {
    pub(in crate::verbs) listing: Listing<QpRecord>,
    pub hardware: HardwareQp,
    pub capacity: Capacity,
    /// The P_Key index for RST2INIT. Connecting may change the QP's index, unless the application
    /// has chosen it.
    pub pkey_index: u8,
    pub is_pkey_index_chosen: bool,
    pub qkey: u32,
    pub groups: Arc<Attachments>,
    /// The remote LID and QPN, which the poller names in errors. They are set at INIT2RTR.
    pub peer: PeerQpCell,
    /// The connection manager's `CmGuard`. Dropping it takes the QP away from its connection, and
    /// tells the peer.
    pub cm_guard: Mutex<Option<Box<dyn Send>>>,
    pub send: CqBinding,
    pub receive: CqBinding,
    pub(in crate::verbs) srq: Option<Arc<SharedSrq>>,
    pub port: Port,
    pub domain: ProtectionDomain,
    pub(super) _counted: Option<Counted>,
}

/// Binds a send queue or a receive queue to the CQ on which it completes.
pub struct CqBinding {
    /// `None` until the CQ's poller has been told of the work queue.
    id: Option<WqId>,
    /// Keeps the posted buffers alive even if both the poster and the poller are dropped. It is
    /// `None` for the receives of a QP with an SRQ, as the SRQ keeps those.
    slots: Option<Arc<WqSlots<Posted>>>,
    /// The buffers that the work queue owns.
    pub(in crate::verbs) buffers: QueueBuffers,
    /// Whether the driver flushed this queue's receives itself, before an earlier reset of the QP.
    was_software_flushed: bool,
    /// The room that this work queue has reserved in the CQ.
    reservation: Arc<CqReservation>,
    cq: Arc<SharedCq>,
}

impl CqBinding {
    pub(in crate::verbs) fn new(
        cq: Arc<SharedCq>,
        reservation: Arc<CqReservation>,
        buffers: QueueBuffers,
    ) -> Self {
        Self { id: None, slots: None, buffers, was_software_flushed: false, reservation, cq }
    }

    /// Tells the CQ's poller of a new work queue. After a reset, the new queue replaces the old
    /// one.
    fn attach(&mut self, polled: PolledWq<Posted>, slots: Option<Arc<WqSlots<Posted>>>) {
        self.was_software_flushed = self.may_have_surplus_flushes();
        let polled = PolledWq { has_stale_flushes: self.was_software_flushed, ..polled };
        match (self.id.replace(polled.id), &slots) {
            (None, _) => self.cq.wq_updates.attach(polled),
            (Some(_), Some(_)) => self.cq.wq_updates.replace(polled),
            // With an SRQ the poller keeps the queue that it has, as completions from before the
            // reset may still be waiting.
            (Some(_), None) => {}
        }
        self.slots = slots;
    }

    /// Whether the CQ may still hold flush CQEs from the card for receives that the driver has
    /// already flushed itself.
    fn may_have_surplus_flushes(&self) -> bool {
        self.was_software_flushed
            || self.slots.as_ref().is_some_and(|slots| slots.is_software_flushed())
    }

    pub fn is_on(&self, cq: &CompletionQueue) -> bool {
        Arc::ptr_eq(&self.cq, &cq.shared)
    }

    pub fn outstanding(&self) -> Option<u32> {
        self.slots.as_ref().map(|slots| slots.outstanding())
    }
}

impl SharedQp {
    pub fn number(&self) -> u32 {
        self.hardware.qpn.value()
    }

    pub fn state_machine(&self) -> &QpStateMachine {
        &self.hardware.state_machine
    }

    fn bindings(&self) -> [&CqBinding; 2] {
        [&self.send, &self.receive]
    }

    /// What RST2INIT sets for the safe verbs. A connected QP starts with all remote access off.
    pub(super) fn initial_attributes(&self) -> QpChanges {
        let service = self.state_machine().service();
        let is_connected = matches!(service, ServiceType::Rc | ServiceType::Uc);
        QpChanges {
            // The port of QP0 or QP1 is fixed by its QPN.
            port: (service != ServiceType::Mlx).then_some(self.port.number()),
            pkey_index: Some(self.pkey_index),
            qkey: (!is_connected).then_some(self.qkey),
            remote_access: is_connected.then(RemoteAccess::default),
            ..QpChanges::default()
        }
    }

    /// Takes the QP from the reset state to Init, and returns the rings of its empty work queues.
    pub fn start(
        &mut self,
        changes: &QpChanges,
    ) -> Result<(SendRing<Posted>, ReceiveRing<Posted>)> {
        let (send, mut receive) = self.hardware.new_work_queues();
        self.hardware.init(changes)?;

        if let Some(srq) = &self.srq {
            receive.polled.requests = WqRequests::Srq(Arc::clone(&srq.slots));
            receive.polled.log_stride = srq.hardware.shape.stride.ilog2();
            receive.polled.side_table = srq.hardware.side_table();
        }
        self.peer = send.polled.peer.clone();
        self.send.attach(send.polled, Some(send.slots));
        self.receive.attach(receive.polled, self.srq.is_none().then_some(receive.slots));
        if let CqBinding { slots: Some(slots), cq, .. } = &self.receive {
            let (wq_updates, watch) = (Arc::clone(&cq.wq_updates), Arc::clone(&cq.hardware.watch));
            self.domain.hca().late_receives.watch(
                self.number(),
                Arc::clone(slots),
                wq_updates,
                watch,
            );
        }
        let slots = (self.send.slots.clone(), self.receive.slots.clone());
        self.listing.update(|record| (record.send, record.receive) = slots);
        Ok((send.ring, receive.ring))
    }

    /// How many requests have been posted and not yet polled, apart from those in an SRQ.
    pub fn outstanding(&self) -> u32 {
        self.bindings().into_iter().filter_map(CqBinding::outstanding).sum()
    }

    /// Resets the QP, so that it can be started again. Every request must have been polled.
    pub fn reset(&mut self) -> Result<()> {
        // If the reset fails the card is stopped, which the health check then reports.
        self.stop();
        self.domain.hca().check_health()?;
        self.hardware.clear()
    }

    /// Like [`reset`](Self::reset), whatever is outstanding: the pollers cancel that. They must
    /// have done so before the QP is started again.
    #[cfg(feature = "raw")]
    pub fn reset_and_cancel(&mut self) -> Result<()> {
        if self.stop() {
            self.detach_queues();
        }
        self.domain.hca().check_health()?;
        self.hardware.clear()
    }

    /// Takes the work queues of a QP that has been reset from their pollers, which cancel the
    /// requests that are left.
    fn detach_queues(&mut self) {
        for queue in [&mut self.send, &mut self.receive] {
            let Some(id) = queue.id.take() else { continue };
            // The CQ may still hold CQEs of this queue. Until the poller has read them, the QPN and
            // the room in the CQ must not be reused.
            let guard: QpnGuard =
                Box::new((Arc::clone(&self.hardware.qpn), Arc::clone(&queue.reservation)));
            let is_idle = queue.outstanding() == Some(0) && !queue.may_have_surplus_flushes();
            queue.cq.wq_updates.detach(id, (!is_idle).then_some(guard));
            (queue.slots, queue.was_software_flushed) = (None, false);
        }
    }

    /// Ends the QP's connection, and resets the QP. Returns whether the card has provably let go of
    /// its requests.
    fn stop(&mut self) -> bool {
        drop(lock(&self.cm_guard).take());
        self.listing.update(|record| (record.send, record.receive) = (None, None));
        if self.srq.is_some() && !self.hardware.is_reset() {
            let flushed = self.hardware.flush_srq_receives();
            flushed.unwrap_or_else(|error| log!(WARN, %error, "cannot flush a queue pair"));
        }
        self.hardware.reset()
    }
}

impl Drop for SharedQp {
    fn drop(&mut self) {
        // The card may use the posted buffers until the reset has worked. So they are leaked if the
        // reset fails, or if anything before it panics.
        let posted = self.bindings().map(|queue| (queue.slots.clone(), queue.buffers.clone()));
        let posted = ManuallyDrop::new(posted);
        self.groups.detach_all();
        if !self.stop() {
            log!(ERROR, "leaking the buffers of a queue pair that cannot be stopped");
            return;
        }
        drop(ManuallyDrop::into_inner(posted));
        let was_started = self.send.id.is_some();
        self.detach_queues();
        if was_started {
            self.bindings().iter().for_each(|queue| queue.cq.hardware.watch.wake());
        }
    }
}

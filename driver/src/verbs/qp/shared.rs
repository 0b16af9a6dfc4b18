//! What the two halves of a queue pair share, and how it starts and stops.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use mthca_abi::card::Number;
use mthca_abi::card::qp::{Optional, PathPort, QpContext, Service};
use mthca_firmware_cmds::commands::Transition;

use super::attachments::Attachments;
use super::wiring::REMOTE_ACCESS;
use super::{Capacity, QueuePair, ReceiveQueue, SendQueue};
use crate::error::Result;
use crate::hca::HardwareQp;
use crate::platform::sync::lock;
use crate::ring::inbox::{Lease, Peer, Queue, QueueId, Requests};
use crate::ring::slots::Slots;
use crate::verbs::cq::SharedCq;
use crate::verbs::posted::Posted;
use crate::verbs::room::Reservation;
use crate::verbs::srq::SharedSrq;
use crate::verbs::{Port, ProtectionDomain, Transport};

/// The card's queue pair goes before all that it names.
pub struct SharedQp {
    pub hardware: HardwareQp,
    pub capacity: Capacity,
    /// The fields that every transition carries.
    pub context: QpContext,
    pub pkey_index: u8,
    pub qkey: u32,
    pub groups: Arc<Attachments>,
    pub peer: Peer,
    /// What the connection manager has tied to it.
    pub tie: Mutex<Option<Box<dyn Send>>>,
    /// The send and the receive queue.
    pub queues: [WorkQueue; 2],
    pub(in crate::verbs) srq: Option<Arc<SharedSrq>>,
    pub port: Port,
    pub domain: ProtectionDomain,
}

/// Where a work queue completes.
pub struct WorkQueue {
    /// `None` until the completion queue is told of it.
    id: Option<QueueId>,
    /// Holds the posted buffers even if both the poster and the poller are dropped. A shared
    /// receive queue holds its own.
    slots: Option<Arc<Slots<Posted>>>,
    reservation: Arc<Reservation>,
    cq: Arc<SharedCq>,
}

impl WorkQueue {
    pub(in crate::verbs) fn new(cq: Arc<SharedCq>, reservation: Arc<Reservation>) -> Self {
        Self { id: None, slots: None, reservation, cq }
    }

    fn attach(&mut self, polled: Queue<Posted>, slots: Option<Arc<Slots<Posted>>>) {
        if let Some(id) = self.id.replace(polled.id) {
            // A shared queue's completions from before a reset may still be waiting.
            if slots.is_none() {
                return;
            }
            self.cq.inbox.retire(id, None);
        }
        self.slots = slots;
        self.cq.inbox.attach(polled);
    }

    fn outstanding(&self) -> Option<u32> {
        self.slots.as_ref().map(|slots| slots.outstanding())
    }
}

impl SharedQp {
    pub fn number(&self) -> u32 {
        self.hardware.number.value()
    }

    /// Takes it from the reset state to the initialised one, with empty queues.
    pub fn start<T: Transport>(mut self, psn: Option<u32>) -> Result<QueuePair<T>> {
        let (send, mut receive) = self.hardware.work_queues();
        let mut initial = self.context;
        initial.path.port =
            PathPort::new().with_number(self.port.number()).with_pkey_index(self.pkey_index);
        initial.qkey = self.qkey.into();
        let optional = match T::SERVICE {
            Service::Mlx => Optional::QKEY,
            Service::Ud => Optional::PORT | Optional::QKEY,
            _ => Optional::PORT | REMOTE_ACCESS,
        };
        self.hardware.modify(Transition::Initialise, &initial, optional | Optional::PKEY_INDEX)?;

        if let Some(srq) = &self.srq {
            receive.polled.requests = Requests::Shared(Arc::clone(&srq.slots));
            receive.polled.log_stride = srq.hardware.shape.stride.ilog2();
            receive.polled.annex = srq.hardware.annex();
        }
        self.peer = send.polled.peer.clone();
        self.queues[0].attach(send.polled, Some(send.slots));
        self.queues[1].attach(receive.polled, self.srq.is_none().then_some(receive.slots));
        let psn = psn.unwrap_or_else(|| self.domain.hca().random() & Number::MASK);
        let shared = Arc::new(self);
        Ok(QueuePair {
            send: SendQueue::new(send.ring, &shared),
            receive: ReceiveQueue::new(receive.ring, &shared),
            psn,
        })
    }

    /// The requests that have not been polled.
    pub fn outstanding(&self) -> u32 {
        self.queues.iter().filter_map(WorkQueue::outstanding).sum()
    }

    /// Starts it again, once every request has been polled.
    pub fn restart<T: Transport>(self) -> Result<QueuePair<T>> {
        // A reset that fails gives the card up.
        self.stop();
        self.domain.hca().firmware.check_health()?;
        self.hardware.clear()?;
        self.start(None)
    }

    /// Returns whether the card has provably let go of its requests.
    fn stop(&self) -> bool {
        drop(lock(&self.tie).take());
        if self.srq.is_some() && self.queues[1].id.is_some() {
            let left = self.hardware.leave_srq(&self.context);
            left.unwrap_or_else(|error| tracing::warn!(%error, "cannot flush a queue pair"));
        }
        self.hardware.reset()
    }
}

impl Drop for SharedQp {
    fn drop(&mut self) {
        // Leaked unless the reset is seen to work, and so also by a panic on the way.
        let posted = ManuallyDrop::new(self.queues.each_ref().map(|queue| queue.slots.clone()));
        self.groups.detach_all();
        if !self.stop() {
            tracing::error!("leaking the buffers of a queue pair that cannot be stopped");
            return;
        }
        drop(ManuallyDrop::into_inner(posted));
        for queue in &self.queues {
            let Some(id) = queue.id else { continue };
            let lease: Lease =
                Box::new((Arc::clone(&self.hardware.number), Arc::clone(&queue.reservation)));
            queue.cq.inbox.retire(id, (queue.outstanding() != Some(0)).then_some(lease));
            queue.cq.hardware.watch.wake();
        }
    }
}

//! What the two halves of a queue pair share, and its destruction.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use mthca_abi::card::qp::QpState;

use super::Capacity;
use crate::error::{Error, Result};
use crate::hca::{HardwareQp, WorkQueue};
use crate::ring::inbox::QueueId;
use crate::ring::slots::Slots;
use crate::verbs::ProtectionDomain;
use crate::verbs::completion::Posted;
use crate::verbs::cq::{Reservation, SharedCq};

/// A queue pair's state on the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QueuePairState {
    /// It is not connected.
    Init,
    /// It sends and receives.
    Ready,
    /// A request has failed, and all others are flushed.
    Error,
}

pub struct SharedQp {
    pub hardware: HardwareQp,
    pub capacity: Capacity,
    /// The send and the receive queue.
    pub queues: Vec<Attached>,
    pub domain: ProtectionDomain,
}

/// A work queue that its completion queue knows of.
pub struct Attached {
    id: QueueId,
    /// Holds the posted buffers even if both the poster and the poller are dropped.
    slots: Arc<Slots<Posted>>,
    reservation: Reservation,
    cq: Arc<SharedCq>,
}

impl Attached {
    pub fn new<R>(
        queue: WorkQueue<R, Posted>,
        cq: &Arc<SharedCq>,
        reservation: Reservation,
    ) -> (Self, R) {
        let id = queue.polled.id;
        cq.inbox.attach(queue.polled);
        (Self { id, slots: queue.slots, reservation, cq: Arc::clone(cq) }, queue.ring)
    }
}

impl SharedQp {
    pub fn state(&self) -> Result<QueuePairState> {
        match self.hardware.state()? {
            QpState::Init => Ok(QueuePairState::Init),
            QpState::ReadyToSend => Ok(QueuePairState::Ready),
            QpState::Error => Ok(QueuePairState::Error),
            _ => Err(Error::BadFirmwareReply("queue pair state")),
        }
    }
}

impl Drop for SharedQp {
    fn drop(&mut self) {
        // Leaked unless the reset is seen to work, and so also by a panic on the way.
        let posted: Vec<_> = self.queues.iter().map(|queue| Arc::clone(&queue.slots)).collect();
        let posted = ManuallyDrop::new(posted);
        if !self.hardware.reset() {
            tracing::error!("leaking the buffers of a queue pair that cannot be stopped");
            return;
        }
        drop(ManuallyDrop::into_inner(posted));
        // They are only borrowed, so that the card's queue pair goes before its completion queues.
        for queue in &mut self.queues {
            let lease = (Arc::clone(&self.hardware.number), queue.reservation.transfer());
            queue.cq.inbox.retire(queue.id, &queue.slots, Box::new(lease));
            queue.cq.hardware.watch.wake();
        }
    }
}

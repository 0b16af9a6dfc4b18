//! Tells a CQ's poller of work queues that are created, flushed or destroyed on other threads.
//!
//! Linux's `mthca_cq_clean` locks the CQ to remove a destroyed QP's CQEs. Here the poller takes no
//! lock on its fast path, so other threads queue an update and raise an alert, and the poller
//! applies the update at its next poll.

use std::collections::{BTreeMap, btree_map};

use mthca_abi::card::cq::Syndrome;

use super::alerts::{Alert, Alerts};
use super::wq_table::{PeerQp, PolledWq, WqId};
use crate::platform::sync::{Arc, Mutex, lock};

/// Keeps a destroyed QP's number, and its share of the CQ's capacity, from being reused while the
/// CQ may still hold its CQEs.
pub type QpnGuard = Box<dyn Send + Sync>;

/// A change to the work queues that complete on a CQ.
pub(super) enum WqUpdate<T> {
    /// A work queue has been created.
    Attach(Box<PolledWq<T>>),
    /// The card has let go of the work queue. With a guard, it may have left CQEs to deliver and
    /// requests to cancel; without one, it is idle.
    Detach(WqId, Option<QpnGuard>),
    /// The QP has failed, and the queue's requests before this position are to complete as flushed.
    Flush(WqId, u32),
}

/// The updates that wait for one CQ's poller.
pub struct WqUpdates<T> {
    /// `None` once the poller has been dropped.
    pending: Mutex<Option<PendingUpdates<T>>>,
    pub(super) alerts: Arc<Alerts>,
    /// It is kept here, with the rest that only the poller's slow path needs.
    pub on_error: Option<ErrorHook>,
}

/// A function that the poller calls once for each request that an error CQE completes.
pub type ErrorHook = Box<dyn Fn(WqId, Syndrome, Option<PeerQp>) + Send + Sync>;

struct PendingUpdates<T> {
    /// The updates by serial number, so that one can be withdrawn without a search.
    updates: BTreeMap<u64, WqUpdate<T>>,
    /// The serial number of each work queue's latest `Attach`.
    attached: BTreeMap<WqId, u64>,
}

impl<T> WqUpdates<T> {
    pub fn new(alerts: Arc<Alerts>) -> Self {
        Self { pending: Mutex::new(Some(PendingUpdates::new())), alerts, on_error: None }
    }

    /// Adds a work queue. Call this before anything is posted to it, so that the poller knows the
    /// queue by the time of its first CQE.
    pub fn attach(&self, wq: PolledWq<T>) {
        let Some(pending) = &mut *lock(&self.pending) else { return };
        pending.attach(wq);
        self.alerts.raise(Alert::WqUpdates);
    }

    /// Replaces the empty work queue that had the same ID before its QP was reset. The poller
    /// applies the removal and the addition together, so no CQE finds the ID unknown.
    pub fn replace(&self, wq: PolledWq<T>) {
        let Some(pending) = &mut *lock(&self.pending) else { return };
        pending.detach(wq.id, None);
        pending.attach(wq);
        self.alerts.raise(Alert::WqUpdates);
    }

    /// Asks the poller to complete the queue's requests before `position` as flushed, after the
    /// CQEs that are already waiting. Call `WqSlots::start_software_flush` on the queue's slots
    /// first.
    pub fn flush(&self, id: WqId, position: u32) {
        let Some(pending) = &mut *lock(&self.pending) else { return };
        pending.push(WqUpdate::Flush(id, position));
        self.alerts.raise(Alert::WqUpdates);
    }

    /// Removes a work queue. Call this once nothing more can be posted to it, and the card has let
    /// go of it.
    ///
    /// The poller delivers the queue's waiting CQEs, cancels its other requests and then drops
    /// `guard`. A queue with no request outstanding has no CQE that could be mistaken for a later
    /// QP's. Pass no guard for such a queue, so that its QPN does not wait for a poll that may
    /// never come.
    pub fn detach(&self, id: WqId, guard: Option<QpnGuard>) {
        let Some(pending) = &mut *lock(&self.pending) else { return };
        if pending.detach(id, guard) {
            self.alerts.raise(Alert::WqUpdates);
        }
    }

    /// Takes all waiting updates, oldest first, and lowers their alert.
    pub(super) fn take(&self) -> btree_map::IntoValues<u64, WqUpdate<T>> {
        let mut pending = lock(&self.pending);
        self.alerts.lower(Alert::WqUpdates);
        pending
            .replace(PendingUpdates::new())
            .map(|taken| taken.updates)
            .unwrap_or_default()
            .into_values()
    }

    /// Drops the waiting updates, and makes later ones do nothing.
    pub(super) fn close(&self) {
        let pending = lock(&self.pending).take();
        drop(pending);
    }
}

impl<T> PendingUpdates<T> {
    fn new() -> Self {
        Self { updates: BTreeMap::new(), attached: BTreeMap::new() }
    }

    fn attach(&mut self, wq: PolledWq<T>) {
        let id = wq.id;
        let serial = self.push(WqUpdate::Attach(Box::new(wq)));
        self.attached.insert(id, serial);
    }

    /// Queues a `Detach`, and returns true. For an idle queue whose `Attach` the poller has not
    /// read yet, it withdraws that update instead, and returns false.
    fn detach(&mut self, id: WqId, guard: Option<QpnGuard>) -> bool {
        if let (Some(serial), None) = (self.attached.remove(&id), &guard) {
            self.updates.remove(&serial);
            return false;
        }
        self.push(WqUpdate::Detach(id, guard));
        true
    }

    /// Queues an update, and returns its serial number.
    fn push(&mut self, update: WqUpdate<T>) -> u64 {
        let serial = self.updates.last_key_value().map_or(0, |(last, _)| last + 1);
        self.updates.insert(serial, update);
        serial
    }
}

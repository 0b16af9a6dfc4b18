//! How a completion queue's poller learns of the work queues that complete on it.

use std::collections::{BTreeMap, btree_map};
use std::sync::OnceLock;

use super::alerts::{Alert, Alerts};
use super::shared_slots::SharedSlots;
use super::slots::Consumer;
use super::wqe::Annex;
use crate::platform::sync::{Arc, Mutex, lock};

/// Names the send or the receive queue of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueId(pub(super) u32);

/// The poller's end of a work queue.
pub struct Queue<T> {
    pub id: QueueId,
    /// The card's address of the first WQE.
    pub base: u32,
    pub log_stride: u32,
    pub requests: Requests<T>,
    /// Of a UD receive queue.
    pub annex: Option<Annex>,
    /// Of a send queue.
    pub peer: Peer,
}

/// The LID and the number of the queue pair that a queue is connected to, for naming them in errors.
#[derive(Clone, Default)]
pub struct Peer(std::sync::Arc<OnceLock<(u16, u32)>>);

pub enum Requests<T> {
    Own(Consumer<T>),
    Shared(Arc<SharedSlots<T>>),
}

/// Keeps a queue pair's number, and its room in the completion queue, from being reused.
pub type Lease = Box<dyn Send + Sync>;

pub(super) enum Note<T> {
    Attach(Box<Queue<T>>),
    /// The card is done with the queue. Completions may be waiting, and requests left over.
    Retire(QueueId, Option<Lease>),
}

pub struct Inbox<T> {
    /// `None` once the poller has gone.
    unread: Mutex<Option<Unread<T>>>,
    pub(super) alerts: Arc<Alerts>,
}

struct Unread<T> {
    /// By their turns, so that one can be withdrawn without a search.
    notes: BTreeMap<u64, Note<T>>,
    /// The turn of each queue's last `Attach`.
    attached: BTreeMap<QueueId, u64>,
}

/// Work queues by their IDs, found without a search.
///
/// The low bits of live queue pairs' numbers differ, so doubling the table ends every collision.
pub(super) struct Queues<T> {
    table: Vec<Option<Box<Queue<T>>>>,
    mask: u32,
}

impl QueueId {
    #[inline(always)]
    pub fn new(qp: u32, is_send: bool) -> Self {
        Self(qp << 1 | u32::from(is_send))
    }

    #[inline(always)]
    pub fn qp(self) -> u32 {
        self.0 >> 1
    }

    #[inline(always)]
    pub fn is_send(self) -> bool {
        self.0 & 1 != 0
    }
}

impl Peer {
    pub fn set(&self, lid: u16, qp: u32) {
        self.0.get_or_init(|| (lid, qp));
    }

    pub(super) fn get(&self) -> Option<(u16, u32)> {
        self.0.get().copied()
    }
}

impl<T> Queue<T> {
    /// The slot of the WQE at `address`. It may be out of range, and just below the ring is `!0`.
    #[inline(always)]
    pub(super) fn index_of(&self, address: u32) -> u32 {
        (address.wrapping_sub(self.base).cast_signed() >> self.log_stride).cast_unsigned()
    }

    pub(super) fn holds_several(&mut self) -> bool {
        match &mut self.requests {
            Requests::Own(slots) => slots.holds_more_than(1),
            Requests::Shared(_) => false,
        }
    }
}

impl<T> Inbox<T> {
    pub fn new(alerts: Arc<Alerts>) -> Self {
        Self { unread: Mutex::new(Some(Unread::new())), alerts }
    }

    /// Call this before anything is posted to the queue.
    pub fn attach(&self, queue: Queue<T>) {
        let (Some(unread), id) = (&mut *lock(&self.unread), queue.id) else { return };
        let turn = unread.push(Note::Attach(Box::new(queue)));
        unread.attached.insert(id, turn);
        self.alerts.raise(Alert::Notes);
    }

    /// Call this once nothing more can be posted, and the card has let go of the queue.
    ///
    /// A queue with no request outstanding has no completion that could be mistaken for a later
    /// queue's. It needs no lease, so that nothing of it waits for a poll that may never come.
    pub fn retire(&self, id: QueueId, lease: Option<Lease>) {
        let Some(unread) = &mut *lock(&self.unread) else { return };
        if let (Some(turn), None) = (unread.attached.remove(&id), &lease) {
            unread.notes.remove(&turn);
        } else {
            unread.push(Note::Retire(id, lease));
            self.alerts.raise(Alert::Notes);
        }
    }

    pub(super) fn take(&self) -> btree_map::IntoValues<u64, Note<T>> {
        let mut unread = lock(&self.unread);
        self.alerts.lower(Alert::Notes);
        unread.replace(Unread::new()).map(|taken| taken.notes).unwrap_or_default().into_values()
    }

    /// Lets go of what the notes hold, and keeps no more.
    pub(super) fn close(&self) {
        let unread = lock(&self.unread).take();
        drop(unread);
    }
}

impl<T> Unread<T> {
    fn new() -> Self {
        Self { notes: BTreeMap::new(), attached: BTreeMap::new() }
    }

    fn push(&mut self, note: Note<T>) -> u64 {
        let turn = self.notes.last_key_value().map_or(0, |(last, _)| last + 1);
        self.notes.insert(turn, note);
        turn
    }
}

impl<T> Queues<T> {
    pub fn new() -> Self {
        Self { table: vec![None], mask: 0 }
    }

    #[inline(always)]
    pub fn get(&mut self, id: QueueId) -> Option<&mut Queue<T>> {
        self.table
            .get_mut((id.0 & self.mask) as usize)?
            .as_deref_mut()
            .filter(|queue| queue.id == id)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Queue<T>> {
        self.table.iter_mut().filter_map(Option::as_deref_mut)
    }

    pub fn insert(&mut self, queue: Box<Queue<T>>) {
        while self.table[self.place(queue.id)].as_ref().is_some_and(|other| other.id != queue.id) {
            let doubled = (0..2 * self.table.len()).map(|_| None).collect();
            self.mask = 2 * self.mask + 1;
            for other in std::mem::replace(&mut self.table, doubled).into_iter().flatten() {
                self.insert(other);
            }
        }
        let place = self.place(queue.id);
        self.table[place] = Some(queue);
    }

    pub fn remove(&mut self, id: QueueId) {
        let place = self.place(id);
        self.table[place].take_if(|queue| queue.id == id);
    }

    #[inline(always)]
    fn place(&self, id: QueueId) -> usize {
        (id.0 & self.mask) as usize
    }
}

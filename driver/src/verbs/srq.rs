//! Shared receive queues (SRQs).
//!
//! An SRQ has one WQE more than it can have receives posted, as in Linux's `mthca_alloc_srq`
//! (`mthca_srq.c`).

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, Weak};

use mthca_abi::card::query::DevLimFlags;

use super::cq::SharedCq;
use super::cq_capacity::CqReservation;
use super::inventory::{Listing, SrqRecord};
use super::payload::Bounds;
use super::posted::Posted;
use super::receiving::{self, AnyReceiveQueue, PostReceive, ReceiveBatch};
use super::wqe_size::receive_shape;
use super::{Completion, Destination, ProtectionDomain, Rc, Transport, Ud};
use crate::error::{Error, Refused, Result, within};
use crate::hca::{Counted, HandleKind, HardwareSrq, QueueShape};
use crate::platform::sync::lock;
use crate::ring::completion::{PolledRequest, RequestOutcome};
use crate::ring::shared_receive::SrqRing;
use crate::ring::shared_slots::{SrqProducer, SrqSlots};

/// A shared receive queue (SRQ): receives for any number of queue pairs of transport `T`. Each
/// receive completes on the completion queue of the queue pair whose message consumed it. Those
/// completion queues may be polled on different threads.
///
/// Receives that no message has consumed belong to no completion queue. [`close`](Self::close)
/// gives them back, even after the card has failed. If the queue is dropped instead, they are
/// dropped once its queue pairs have gone.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
/// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
/// let mut srq = pd.rc_shared_receive_queue(128, 1)?;
/// let one = pd.rc_queue_pair(&port, &cq).shared_receive_queue(&srq).build()?;
/// let other = pd.rc_queue_pair(&port, &cq).shared_receive_queue(&srq).build()?;
/// let ends = (one.endpoint()?, other.endpoint()?);
/// let ((mut tx, _), _other) = (one.connect(ends.1)?, other.connect(ends.0)?);
///
/// srq.post(pd.buffer(64)?, 7)?;
/// srq.arm(1)?; // The device's event streams will hear when it is empty.
/// tx.post(mthca::Request::send(mthca::Inline(b"ping"), 1).unsignaled())?;
/// let done = cq.wait(TIMEOUT)?.unwrap();
/// assert_eq!((done.tag, done.queue_pair), (7, ends.1.queue_pair));
/// # Ok(()) }
/// ```
#[doc(alias("ibv_srq", "SRQ"))]
pub struct SharedReceiveQueue<T> {
    pub(crate) ring: SrqRing<Posted>,
    bounds: Bounds,
    pub(super) shared: Arc<SharedSrq>,
    transport: PhantomData<T>,
}

/// The part of an SRQ that its queue pairs keep alive, even after the [`SharedReceiveQueue`] is
/// dropped.
pub(super) struct SharedSrq {
    _listing: Listing<SrqRecord>,
    pub hardware: HardwareSrq,
    pub slots: Arc<SrqSlots<Posted>>,
    depth: u32,
    /// The SRQ's reservation in each CQ that its queue pairs receive on, by CQN. No reservation
    /// outlives its CQ, so a CQN that is used again finds no live entry.
    reservations: Mutex<HashMap<u32, Weak<CqReservation>>>,
    pub domain: ProtectionDomain,
    _counted: Option<Counted>,
}

impl ProtectionDomain {
    /// Creates a queue for at least `depth` receives of up to `segments` buffers each, which [`Rc`]
    /// queue pairs can [share](crate::QueuePairBuilder::shared_receive_queue).
    ///
    /// # Errors
    /// [`Error::OverLimit`] for a size beyond the card's [`Limits`](crate::Limits),
    /// [`Error::Exhausted`] if the card has no room for another queue, and [`Error::Unsupported`]
    /// if its firmware is too old.
    #[doc(alias = "ibv_create_srq")]
    pub fn rc_shared_receive_queue(
        &self,
        depth: u32,
        segments: u32,
    ) -> Result<SharedReceiveQueue<Rc>> {
        SharedReceiveQueue::new(self, depth, segments)
    }

    /// Like [`rc_shared_receive_queue`](Self::rc_shared_receive_queue), for [`Ud`] queue pairs.
    ///
    /// # Errors
    /// As for [`rc_shared_receive_queue`](Self::rc_shared_receive_queue).
    #[doc(alias = "ibv_create_srq")]
    pub fn ud_shared_receive_queue(
        &self,
        depth: u32,
        segments: u32,
    ) -> Result<SharedReceiveQueue<Ud>> {
        SharedReceiveQueue::new(self, depth, segments)
    }
}

impl<T: Transport> SharedReceiveQueue<T> {
    fn new(domain: &ProtectionDomain, depth: u32, segments: u32) -> Result<Self> {
        let (hca, limits) = (domain.hca(), &domain.hca().limits);
        limits.require(DevLimFlags::SRQ, "shared receive queues")?;
        within("a shared receive queue depth", depth, limits.shared_receive_depth)?;
        // One WQE always stays unposted, as the tail of the list to which freed WQEs are linked.
        let wqes = (depth.max(1) + 1).next_power_of_two();
        let depth = (wqes - 1).min(limits.shared_receive_depth);
        let shape = receive_shape(T::DATAGRAM, depth, segments, limits.shared_receive_segments)?;
        let shape = QueueShape { capacity: depth + 1, ..shape };

        let producer = SrqProducer::new(shape.capacity);
        let slots = producer.slots();
        let (hardware, ring) =
            HardwareSrq::create(hca, domain.number(), shape, T::DATAGRAM, producer)?;
        let record = SrqRecord { depth, slots: Arc::clone(&slots) };
        let shared = SharedSrq {
            _listing: domain.inventory().shared_receive_queues.add(hardware.number(), record),
            hardware,
            slots,
            depth,
            reservations: Mutex::default(),
            domain: domain.clone(),
            _counted: domain.count(HandleKind::SharedReceiveQueue),
        };
        let bounds = Bounds::new(domain, depth, shape.segments);
        Ok(Self { ring, bounds, shared: Arc::new(shared), transport: PhantomData })
    }

    /// The card's number for the queue (SRQN), by which events name it.
    #[doc(alias = "srqn")]
    pub fn number(&self) -> u32 {
        self.shared.hardware.number()
    }

    /// The most receives that can be posted and not yet polled, which may be more than was asked
    /// for.
    #[doc(alias = "max_wr")]
    pub fn depth(&self) -> u32 {
        self.shared.depth
    }

    /// Counts the receives that have been posted and not yet polled, by looking at every slot.
    pub fn outstanding(&self) -> u32 {
        self.shared.slots.outstanding()
    }

    /// The most buffers (scatter entries) that one receive can have.
    #[doc(alias = "max_sge")]
    pub fn segments(&self) -> u32 {
        self.bounds.segments
    }

    /// Sets the SRQ limit: asks for one
    /// [`Event::SharedReceiveQueueLow`](crate::Event::SharedReceiveQueueLow) when a message leaves
    /// fewer than `limit` receives posted. A limit of 0 disarms the queue.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(device);
    /// # let (pd, port) = (device.protection_domain()?, device.port(1)?);
    /// # port.wait_active(TIMEOUT)?;
    /// # let cq = device.completion_queue(256)?;
    /// # let mut srq = pd.rc_shared_receive_queue(16, 1)?;
    /// # let qp = pd.rc_queue_pair(&port, &cq).shared_receive_queue(&srq).build()?;
    /// # let itself = qp.endpoint()?;
    /// # let (mut peer, _) = qp.connect(itself)?;
    /// let mut events = device.events()?;
    /// srq.post(pd.buffer(64)?, 1)?;
    /// srq.post(pd.buffer(64)?, 2)?;
    /// srq.arm(2)?;
    /// peer.send_inline(b"ping", 3)?;
    ///
    /// let low = mthca::Event::SharedReceiveQueueLow { number: srq.number() };
    /// assert!(std::iter::from_fn(|| events.wait(TIMEOUT)).any(|event| event == low));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::OverLimit`] if `limit` exceeds the queue's [depth](Self::depth).
    #[doc(alias("ibv_modify_srq", "srq_limit", "IBV_SRQ_LIMIT"))]
    pub fn arm(&self, limit: u32) -> Result<()> {
        let limit = within("a shared receive queue's low mark", limit, self.depth())?;
        self.shared.hardware.arm(limit as u16)
    }

    /// Asks the card for the SRQ limit, which is 0 once its event has been raised.
    #[cfg(feature = "raw")]
    pub(crate) fn limit(&self) -> Result<u16> {
        self.shared.hardware.query_limit()
    }

    /// Posts a receive, as [`ReceiveQueue::post`](crate::ReceiveQueue::post) does.
    ///
    /// # Errors
    /// A [`PostError`](crate::PostError), with `destination`: `QueueFull`, `TooManySegments`,
    /// `TooLong` or `WrongDomain`.
    #[doc(alias = "ibv_post_srq_recv")]
    #[inline(always)]
    pub fn post<P: Destination>(&mut self, destination: P, tag: u64) -> Result<(), Refused<P>> {
        receiving::post(self, destination, tag)
    }

    /// Posts several receives and tells the card of them together, as
    /// [`ReceiveQueue::batch`](crate::ReceiveQueue::batch) does.
    #[doc(alias = "ibv_post_srq_recv")]
    #[inline(always)]
    pub fn batch<R>(&mut self, post: impl FnOnce(&mut ReceiveBatch<'_, Self>) -> R) -> R {
        receiving::batch(self, post)
    }

    /// Destroys the queue, and completes each receive that no message consumed as
    /// [`Cancelled`](crate::WorkError::Cancelled). The completions come in no particular order, and
    /// their [`queue_pair`](Completion::queue_pair) is 0.
    ///
    /// First drop the queue pairs that use this queue. Then poll their completion queues until they
    /// are empty, or drop them too.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, _port, _cq);
    /// let mut srq = pd.rc_shared_receive_queue(16, 1)?;
    /// srq.post(pd.buffer(64)?, 7)?;
    /// let unused = srq.close()?.pop().unwrap();
    /// assert_eq!((unused.tag, unused.into_buffer().unwrap().capacity()), (7, 64));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::InUse`] while a queue pair, a builder or a completion queue still uses the queue,
    /// and [`Error::DeviceFailed`] if the card has failed and could not be cut off from the
    /// buffers. The queue comes back with either error.
    #[doc(alias = "ibv_destroy_srq")]
    #[allow(clippy::result_large_err, reason = "it is the queue")]
    pub fn close(mut self) -> Result<Vec<Completion>, Refused<Self, Error>> {
        if let Err(error) = self.destroy_on_card() {
            return Err(Refused::new(error, self));
        }
        let cancel = |held| {
            Completion::new(PolledRequest {
                request: held,
                qpn: 0,
                outcome: RequestOutcome::Cancelled,
            })
        };
        Ok(self.shared.slots.take_all().map(cancel).collect())
    }

    /// Takes the SRQ from the card (HW2SW_SRQ), unless something still uses it.
    fn destroy_on_card(&mut self) -> Result<()> {
        let in_use = |by| Error::InUse { what: "shared receive queue", by };
        let shared = Arc::get_mut(&mut self.shared).ok_or(in_use("a queue pair or its builder"))?;
        // `shared`, its listing and the ring hold one reference to the slots each. Any other belongs
        // to a CQ that has yet to deliver the last completion of a dropped queue pair.
        if Arc::strong_count(&shared.slots) > 3 {
            return Err(in_use("a completion queue that has not been polled to its end"));
        }
        shared.hardware.hw2sw()
    }
}

impl<T: Transport> AnyReceiveQueue for SharedReceiveQueue<T> {}

impl<T: Transport> PostReceive for SharedReceiveQueue<T> {
    type Ring = SrqRing<Posted>;
    const DATAGRAM: bool = T::DATAGRAM;

    #[inline(always)]
    fn parts(&mut self) -> (&mut Self::Ring, &Bounds) {
        (&mut self.ring, &self.bounds)
    }
}

impl SharedSrq {
    /// Reserves an entry of `cq` for every receive that the SRQ can hold. All its queue pairs that
    /// receive on `cq` share one reservation.
    pub fn reserve(&self, cq: &SharedCq, overcommit: bool) -> Result<Arc<CqReservation>> {
        let mut reservations = lock(&self.reservations);
        let existing = reservations.entry(cq.hardware.number()).or_default();
        if let Some(reservation) = existing.upgrade() {
            return Ok(reservation);
        }
        let reservation = cq.reserve(self.depth, overcommit)?;
        *existing = Arc::downgrade(&reservation);
        Ok(reservation)
    }
}

impl Drop for SharedSrq {
    fn drop(&mut self) {
        // This extra reference keeps the posted buffers alive. It is released only after the card
        // has let go of the SRQ, so a failure or a panic leaks the buffers.
        let posted = ManuallyDrop::new(Arc::clone(&self.slots));
        if self.hardware.hw2sw().is_ok() {
            drop(ManuallyDrop::into_inner(posted));
        } else {
            log!(ERROR, "leaking the buffers of a shared receive queue that cannot be stopped");
        }
    }
}

impl<T> fmt::Debug for SharedReceiveQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = self.shared.hardware.number();
        f.debug_struct("SharedReceiveQueue").field("number", &number).finish_non_exhaustive()
    }
}

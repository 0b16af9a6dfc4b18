//! Shared receive queues.

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, Weak};

use mthca_abi::card::query::Capabilities;

use super::cq::SharedCq;
use super::payload::Bounds;
use super::posted::Posted;
use super::qp::receive_shape;
use super::receiving::{self, AnyReceiveQueue, Post, ReceiveBatch};
use super::room::Reservation;
use super::{Completion, Destination, ProtectionDomain, Rc, Transport, Ud};
use crate::error::{Error, Refused, Result, within};
use crate::hca::{HardwareSrq, QueueShape};
use crate::platform::sync::lock;
use crate::ring::completion::{Outcome, Polled};
use crate::ring::shared_receive::SharedReceiveRing;
use crate::ring::shared_slots::{SharedProducer, SharedSlots};

/// Receives for any number of queue pairs of transport `T`. Each completes on the completion queue
/// of the queue pair whose message took it, and those may be polled on different threads.
///
/// The receives that no message took belong to no completion queue. [`close`](Self::close) gives them
/// back, also after the card has failed. Dropping the queue drops them, once its queue pairs have gone.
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
pub struct SharedReceiveQueue<T> {
    ring: SharedReceiveRing<Posted>,
    bounds: Bounds,
    pub(super) shared: Arc<SharedSrq>,
    transport: PhantomData<T>,
}

/// The part that its queue pairs keep alive.
pub(super) struct SharedSrq {
    pub hardware: HardwareSrq,
    pub slots: Arc<SharedSlots<Posted>>,
    depth: u32,
    /// By the number of the completion queue, which none of them outlives.
    reservations: Mutex<HashMap<u32, Weak<Reservation>>>,
    pub domain: ProtectionDomain,
}

impl ProtectionDomain {
    /// A queue for at least `depth` receives of up to `segments` buffers each, which
    /// [`Rc`] queue pairs can [share](crate::QueuePairBuilder::shared_receive_queue).
    ///
    /// # Errors
    /// [`Error::OverLimit`] for a size beyond the card's
    /// [`Limits`](crate::Limits), [`Error::Exhausted`] if it has no room
    /// for another, and [`Error::Unsupported`] with old firmware.
    pub fn rc_shared_receive_queue(
        &self,
        depth: u32,
        segments: u32,
    ) -> Result<SharedReceiveQueue<Rc>> {
        SharedReceiveQueue::new(self, depth, segments)
    }

    /// The same for [`Ud`] queue pairs.
    ///
    /// # Errors
    /// As for [`rc_shared_receive_queue`](Self::rc_shared_receive_queue).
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
        limits.require(Capabilities::SRQ, "shared receive queues")?;
        within("a shared receive queue depth", depth, limits.shared_receive_depth)?;
        // One WQE always stays unposted.
        let wqes = (depth.max(1) + 1).next_power_of_two();
        let depth = (wqes - 1).min(limits.shared_receive_depth);
        let shape = receive_shape::<T>(depth, segments, limits.shared_receive_segments)?;
        let shape = QueueShape { capacity: depth + 1, ..shape };

        let producer = SharedProducer::new(shape.capacity);
        let slots = producer.slots();
        let (hardware, ring) =
            HardwareSrq::create(hca, domain.number(), shape, T::DATAGRAM, producer)?;
        let shared = SharedSrq {
            hardware,
            slots,
            depth,
            reservations: Mutex::default(),
            domain: domain.clone(),
        };
        let bounds = Bounds::new(domain, depth, shape.segments);
        Ok(Self { ring, bounds, shared: Arc::new(shared), transport: PhantomData })
    }

    /// The number by which events name it.
    pub fn number(&self) -> u32 {
        self.shared.hardware.number()
    }

    /// The receives that can be posted and not yet polled, which may be more than was asked for.
    pub fn depth(&self) -> u32 {
        self.shared.depth
    }

    /// The buffers that one receive can have.
    pub fn segments(&self) -> u32 {
        self.bounds.segments
    }

    /// Asks for one [`Event::SharedReceiveQueueLow`](crate::Event::SharedReceiveQueueLow) when a
    /// message leaves fewer than `limit` receives. 0 takes the request back.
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
    /// [`Error::OverLimit`] beyond its depth.
    pub fn arm(&self, limit: u32) -> Result<()> {
        let limit = within("a shared receive queue's low mark", limit, self.depth())?;
        self.shared.hardware.arm(limit as u16)
    }

    /// As [`ReceiveQueue::post`](crate::ReceiveQueue::post).
    ///
    /// # Errors
    /// A [`PostError`](crate::PostError), with `destination`: `QueueFull`, `TooManySegments`, `TooLong` or
    /// `WrongDomain`.
    #[inline(always)]
    pub fn post<P: Destination>(&mut self, destination: P, tag: u64) -> Result<(), Refused<P>> {
        receiving::post(self, destination, tag)
    }

    /// As [`ReceiveQueue::batch`](crate::ReceiveQueue::batch).
    #[inline(always)]
    pub fn batch<R>(&mut self, post: impl FnOnce(&mut ReceiveBatch<'_, Self>) -> R) -> R {
        receiving::batch(self, post)
    }

    /// Destroys the queue, and ends each receive that no message took as
    /// [`Cancelled`](crate::WorkError::Cancelled). They come in no particular order, and their
    /// [`queue_pair`](Completion::queue_pair) is 0.
    ///
    /// First drop its queue pairs, and then poll their completion queues to the end or drop those.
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
    /// [`Error::InUse`] before that, and [`Error::DeviceFailed`] if the card has failed and could
    /// not be cut off from the buffers. The queue comes back with either.
    #[allow(clippy::result_large_err, reason = "it is the queue")]
    pub fn close(mut self) -> Result<Vec<Completion>, Refused<Self, Error>> {
        if let Err(error) = self.stop() {
            return Err(Refused::new(error, self));
        }
        let cancel = |held| Completion::new(Polled { held, qp: 0, outcome: Outcome::Cancelled });
        Ok(self.shared.slots.take_all().map(cancel).collect())
    }

    fn stop(&mut self) -> Result<()> {
        let in_use = |by| Error::InUse { what: "shared receive queue", by };
        let shared = Arc::get_mut(&mut self.shared).ok_or(in_use("a queue pair or its builder"))?;
        // Beside `shared` and the ring, pollers hold the slots until they have delivered the last
        // completion of a queue pair that has gone.
        if Arc::strong_count(&shared.slots) > 2 {
            return Err(in_use("a completion queue that has not been polled to its end"));
        }
        shared.hardware.disable()
    }
}

impl<T: Transport> AnyReceiveQueue for SharedReceiveQueue<T> {}

impl<T: Transport> Post for SharedReceiveQueue<T> {
    type Ring = SharedReceiveRing<Posted>;
    const DATAGRAM: bool = T::DATAGRAM;

    #[inline(always)]
    fn parts(&mut self) -> (&mut Self::Ring, &Bounds) {
        (&mut self.ring, &self.bounds)
    }
}

impl SharedSrq {
    /// Room in `cq` for all its receives, which its queue pairs there share.
    pub fn reserve(&self, cq: &SharedCq, overcommit: bool) -> Result<Arc<Reservation>> {
        let mut reservations = lock(&self.reservations);
        let room = reservations.entry(cq.hardware.number()).or_default();
        if let Some(room) = room.upgrade() {
            return Ok(room);
        }
        let reservation = cq.reserve(self.depth, overcommit)?;
        *room = Arc::downgrade(&reservation);
        Ok(reservation)
    }
}

impl Drop for SharedSrq {
    fn drop(&mut self) {
        // Leaked unless the card is seen to let go, and so also by a panic on the way.
        let posted = ManuallyDrop::new(Arc::clone(&self.slots));
        if self.hardware.disable().is_ok() {
            drop(ManuallyDrop::into_inner(posted));
        } else {
            tracing::error!("leaking the buffers of a shared receive queue that cannot be stopped");
        }
    }
}

impl<T> fmt::Debug for SharedReceiveQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = self.shared.hardware.number();
        f.debug_struct("SharedReceiveQueue").field("number", &number).finish_non_exhaustive()
    }
}

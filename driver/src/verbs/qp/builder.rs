//! Creating a queue pair.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use mthca_abi::card::Number;
use mthca_abi::card::qp::{Service, SrqLink};

use super::attachments::Attachments;
use super::shared::{SharedQp, WorkQueue};
use super::{Capacity, QueuePair};
use crate::error::{Error, Result, within};
use crate::hca::{HardwareQp, QpNumber};
use crate::verbs::cq::SharedCq;
use crate::verbs::srq::SharedSrq;
use crate::verbs::{
    CompletionQueue, Port, ProtectionDomain, Rc, SharedReceiveQueue, Transport, Uc, Ud,
};

/// Sets up a queue pair of transport `T`. See [`ProtectionDomain::rc_queue_pair`].
#[derive(Clone)]
#[must_use]
pub struct QueuePairBuilder<T> {
    wanted: Capacity,
    pkey_index: u16,
    psn: Option<u32>,
    pub(super) qkey: u32,
    overcommit: bool,
    srq: Option<Arc<SharedSrq>>,
    send_cq: Arc<SharedCq>,
    receive_cq: Arc<SharedCq>,
    port: Port,
    domain: ProtectionDomain,
    transport: PhantomData<T>,
}

impl ProtectionDomain {
    /// Begins a reliable connected queue pair on `port`, whose requests complete on `cq`.
    pub fn rc_queue_pair(&self, port: &Port, cq: &CompletionQueue) -> QueuePairBuilder<Rc> {
        QueuePairBuilder::new(self, port, cq)
    }

    /// Begins an unreliable connected queue pair on `port`, whose requests complete on `cq`.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// let qp = pd.uc_queue_pair(&port, &cq).build()?;
    /// # let peer = qp.endpoint()?;
    /// let (mut tx, _rx) = qp.connect(peer)?;
    /// // It succeeds once it has left, though the peer has no receive for it.
    /// tx.send_inline(b"ping", 1)?;
    /// assert_eq!(cq.wait(TIMEOUT)?.unwrap().result, Ok(()));
    /// # Ok(()) }
    /// ```
    pub fn uc_queue_pair(&self, port: &Port, cq: &CompletionQueue) -> QueuePairBuilder<Uc> {
        QueuePairBuilder::new(self, port, cq)
    }

    /// Begins a datagram queue pair on `port`, whose requests complete on `cq`.
    pub fn ud_queue_pair(&self, port: &Port, cq: &CompletionQueue) -> QueuePairBuilder<Ud> {
        QueuePairBuilder::new(self, port, cq)
    }
}

impl<T: Transport> QueuePairBuilder<T> {
    pub(super) fn new(domain: &ProtectionDomain, port: &Port, cq: &CompletionQueue) -> Self {
        Self {
            wanted: Capacity {
                send_depth: 64,
                receive_depth: 64,
                send_segments: 1,
                receive_segments: 1,
                inline_len: 0,
            },
            pkey_index: 0,
            psn: None,
            qkey: 0,
            overcommit: false,
            srq: None,
            send_cq: Arc::clone(&cq.shared),
            receive_cq: Arc::clone(&cq.shared),
            port: port.clone(),
            domain: domain.clone(),
            transport: PhantomData,
        }
    }

    /// Has receives complete on another queue than sends.
    pub fn receive_cq(self, cq: &CompletionQueue) -> Self {
        Self { receive_cq: Arc::clone(&cq.shared), ..self }
    }

    /// At least this [`Capacity::send_depth`], which may be 0. The default is 64.
    pub fn send_depth(mut self, requests: u32) -> Self {
        self.wanted.send_depth = requests;
        self
    }

    /// At least this [`Capacity::receive_depth`], which may be 0. The default is 64.
    pub fn receive_depth(mut self, requests: u32) -> Self {
        self.wanted.receive_depth = requests;
        self
    }

    /// At least this [`Capacity::send_segments`]. There is always room for 2.
    pub fn send_segments(mut self, buffers: u32) -> Self {
        self.wanted.send_segments = buffers;
        self
    }

    /// At least this [`Capacity::receive_segments`]. The default is 1.
    pub fn receive_segments(mut self, buffers: u32) -> Self {
        self.wanted.receive_segments = buffers;
        self
    }

    /// At least this [`Capacity::inline_len`]. There is always room for 28.
    pub fn inline_len(mut self, bytes: u32) -> Self {
        self.wanted.inline_len = bytes;
        self
    }

    /// The entry of the port's P_Key table that names its partition. The default is 0.
    pub fn pkey_index(self, pkey_index: u16) -> Self {
        Self { pkey_index, ..self }
    }

    /// The 24-bit sequence number of its first packet. The default is random.
    pub fn starting_psn(self, psn: u32) -> Self {
        Self { psn: Some(psn), ..self }
    }

    /// Allows completion queues that could not hold a completion for every request at once. It is
    /// then up to the application to keep them from overrunning.
    pub fn overcommit(self, overcommit: bool) -> Self {
        Self { overcommit, ..self }
    }

    /// Takes its receives from `srq`, of the same domain, instead of a queue of its own. The
    /// completion queue needs room for all of them once, however many queue pairs share them.
    pub fn shared_receive_queue(self, srq: &SharedReceiveQueue<T>) -> Self {
        Self { srq: Some(Arc::clone(&srq.shared)), ..self }
    }

    /// Creates the queue pair.
    ///
    /// # Errors
    /// [`Error::OverLimit`] for a size, P_Key index or PSN beyond the card's [`Limits`](crate::Limits),
    /// [`Error::Invalid`] for a shared receive queue of another domain,
    /// [`Error::NoCompletionRoom`] if a completion queue could overrun, [`Error::WrongDevice`],
    /// and [`Error::Exhausted`] if the card has no room for another.
    pub fn build(self) -> Result<QueuePair<T>> {
        let number = QpNumber::allocate(self.domain.hca())?;
        self.build_as(number)
    }

    pub(super) fn build_as(self, number: QpNumber) -> Result<QueuePair<T>> {
        self.check()?;
        let Self { mut wanted, overcommit, srq, send_cq, receive_cq, port, domain, .. } = self;
        wanted.receive_depth = if srq.is_some() { 0 } else { wanted.receive_depth };
        let (capacity, shapes) = wanted.grant::<T>(&domain.hca().limits)?;
        let send_room = send_cq.reserve(capacity.send_depth, overcommit)?;
        let receive_room = match &srq {
            Some(srq) => srq.reserve(&receive_cq, overcommit)?,
            None => receive_cq.reserve(capacity.receive_depth, overcommit)?,
        };

        let hardware = HardwareQp::new(domain.hca(), number, T::SERVICE, domain.number(), shapes)?;
        let mut context = hardware.context(send_cq.hardware.number(), receive_cq.hardware.number());
        if T::SERVICE == Service::Mlx {
            context.path.port.set_number(port.number());
            context.requester.set_signal_all(true);
        }
        if let Some(srq) = &srq {
            context.srq = SrqLink::new().with_attached(true).with_number(srq.hardware.number());
            context.responder.set_invalid_credits(true);
        }
        let queues = [WorkQueue::new(send_cq, send_room), WorkQueue::new(receive_cq, receive_room)];
        let (pkey_index, qkey) = (self.pkey_index as u8, self.qkey);
        let groups = Attachments::new(domain.hca(), hardware.number.value());
        SharedQp {
            hardware,
            capacity,
            context,
            pkey_index,
            qkey,
            groups,
            peer: Default::default(),
            tie: Mutex::default(),
            queues,
            srq,
            port,
            domain,
        }
        .start(self.psn)
    }

    fn check(&self) -> Result<()> {
        self.domain.check_device("port", &self.port.context)?;
        self.domain.check_device("completion queue", &self.send_cq.context)?;
        self.domain.check_device("completion queue", &self.receive_cq.context)?;
        if self.srq.as_ref().is_some_and(|srq| srq.domain.identity() != self.domain.identity()) {
            return Err(Error::Invalid("a shared receive queue of another protection domain"));
        }
        within("a P_Key index", self.pkey_index, self.domain.hca().limits.pkeys - 1)?;
        within("a starting PSN", self.psn.unwrap_or(0), Number::MASK).map(drop)
    }
}

impl QueuePairBuilder<Ud> {
    /// The Q_Key that a datagram must have to be received. The default is 0.
    pub fn qkey(self, qkey: u32) -> Self {
        Self { qkey, ..self }
    }
}

impl<T> fmt::Debug for QueuePairBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePairBuilder").finish_non_exhaustive()
    }
}

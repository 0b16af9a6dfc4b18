//! Creating a queue pair.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use mthca_abi::card::Number;
use mthca_abi::card::qp::ServiceType;

use super::attachments::Attachments;
use super::capacity::Granted;
use super::shared::{CqBinding, SharedQp};
use super::{Capacity, QueuePair};
use crate::error::{Error, Result, within};
use crate::hca::{HandleKind, HardwareQp, QpInitAttrs, QpNumber};
use crate::ring::wq_table::PeerQpCell;
use crate::verbs::cq::SharedCq;
use crate::verbs::inventory::QpRecord;
use crate::verbs::memory::queue_buffers::QueueBuffers;
use crate::verbs::srq::SharedSrq;
use crate::verbs::{
    CompletionQueue, Port, ProtectionDomain, Rc, SharedReceiveQueue, Transport, Uc, Ud,
};

/// Collects the attributes of a new queue pair of transport `T`. See
/// [`ProtectionDomain::rc_queue_pair`].
#[derive(Clone)]
#[must_use]
#[doc(alias = "ibv_qp_init_attr")]
pub struct QueuePairBuilder<T> {
    wanted: Capacity,
    send_buffer_len: usize,
    receive_buffer_len: usize,
    pkey_index: Option<u16>,
    psn: Option<u32>,
    pub(in crate::verbs) qkey: u32,
    overcommit: bool,
    srq: Option<Arc<SharedSrq>>,
    send_cq: Arc<SharedCq>,
    receive_cq: Arc<SharedCq>,
    port: Port,
    pub(crate) domain: ProtectionDomain,
    transport: PhantomData<T>,
}

impl ProtectionDomain {
    /// Starts building a reliable connected (RC) queue pair on `port`, whose requests complete on
    /// `cq`.
    #[doc(alias = "ibv_create_qp")]
    pub fn rc_queue_pair(&self, port: &Port, cq: &CompletionQueue) -> QueuePairBuilder<Rc> {
        QueuePairBuilder::new(self, port, cq)
    }

    /// Starts building an unreliable connected (UC) queue pair on `port`, whose requests complete
    /// on `cq`.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, port, cq);
    /// let qp = pd.uc_queue_pair(&port, &cq).build()?;
    /// # let peer = qp.endpoint()?;
    /// let (mut tx, _rx) = qp.connect(peer)?;
    /// // A UC send succeeds once it has left, even though the peer has no receive for it.
    /// tx.send_inline(b"ping", 1)?;
    /// assert_eq!(cq.wait(TIMEOUT)?.unwrap().result, Ok(()));
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ibv_create_qp")]
    pub fn uc_queue_pair(&self, port: &Port, cq: &CompletionQueue) -> QueuePairBuilder<Uc> {
        QueuePairBuilder::new(self, port, cq)
    }

    /// Starts building an unreliable datagram (UD) queue pair on `port`, whose requests complete on
    /// `cq`.
    #[doc(alias = "ibv_create_qp")]
    pub fn ud_queue_pair(&self, port: &Port, cq: &CompletionQueue) -> QueuePairBuilder<Ud> {
        QueuePairBuilder::new(self, port, cq)
    }
}

impl<T: Transport> QueuePairBuilder<T> {
    pub(in crate::verbs) fn new(
        domain: &ProtectionDomain,
        port: &Port,
        cq: &CompletionQueue,
    ) -> Self {
        Self {
            wanted: Capacity {
                send_depth: 64,
                receive_depth: 64,
                send_segments: 1,
                receive_segments: 1,
                inline_len: 0,
            },
            send_buffer_len: 0,
            receive_buffer_len: 0,
            pkey_index: None,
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

    /// Makes receives complete on `cq`. By default they complete on the same completion queue as
    /// sends.
    #[doc(alias = "recv_cq")]
    pub fn receive_cq(self, cq: &CompletionQueue) -> Self {
        Self { receive_cq: Arc::clone(&cq.shared), ..self }
    }

    /// Asks for a [`Capacity::send_depth`] of at least `requests`, which may be 0. The default is
    /// 64.
    #[doc(alias = "max_send_wr")]
    pub fn send_depth(mut self, requests: u32) -> Self {
        self.wanted.send_depth = requests;
        self
    }

    /// Asks for a [`Capacity::receive_depth`] of at least `requests`, which may be 0. The default
    /// is 64.
    #[doc(alias = "max_recv_wr")]
    pub fn receive_depth(mut self, requests: u32) -> Self {
        self.wanted.receive_depth = requests;
        self
    }

    /// Asks for a [`Capacity::send_segments`] of at least `buffers`. There is always room for 2.
    #[doc(alias = "max_send_sge")]
    pub fn send_segments(mut self, buffers: u32) -> Self {
        self.wanted.send_segments = buffers;
        self
    }

    /// Asks for a [`Capacity::receive_segments`] of at least `buffers`. The default is 1.
    #[doc(alias = "max_recv_sge")]
    pub fn receive_segments(mut self, buffers: u32) -> Self {
        self.wanted.receive_segments = buffers;
        self
    }

    /// Asks for a [`Capacity::inline_len`] of at least `bytes`. There is always room for 28.
    #[doc(alias = "max_inline_data")]
    pub fn inline_len(mut self, bytes: u32) -> Self {
        self.wanted.inline_len = bytes;
        self
    }

    /// Gives the send queue a buffer of `len` bytes for each request that it can hold, in which
    /// payloads are built [`InPlace`](crate::InPlace). Other payloads can still be posted. The
    /// default, 0, gives it none.
    pub fn send_buffer_len(self, len: usize) -> Self {
        Self { send_buffer_len: len, ..self }
    }

    /// Gives the receive queue a buffer of `len` bytes for each receive that it can hold, and posts
    /// them all. The application reads each message where it arrived, with
    /// [`CompletionQueue::poll_messages`] or with [`message`](crate::ReceiveQueue::message) and
    /// [`repost`](crate::ReceiveQueue::repost). The queue takes no other receives. The default, 0,
    /// gives it no buffers.
    pub fn receive_buffer_len(self, len: usize) -> Self {
        Self { receive_buffer_len: len, ..self }
    }

    /// Puts the queue pair in the partition that this entry of the port's P_Key table names.
    ///
    /// By default a queue pair is in [the port's partition](Port::partition). A datagram queue pair
    /// looks that partition up when it is built, and a connected one when it connects. But a
    /// connection to an [`Endpoint`](crate::Endpoint) takes entry 0, as other verbs programs do,
    /// unless that entry is unused or a partition has been [chosen](Port::set_partition).
    pub fn pkey_index(self, pkey_index: u16) -> Self {
        Self { pkey_index: Some(pkey_index), ..self }
    }

    /// Sets the 24-bit packet sequence number (PSN) of the queue pair's first packet. The default
    /// is random.
    #[doc(alias = "sq_psn")]
    pub fn starting_psn(self, psn: u32) -> Self {
        Self { psn: Some(psn), ..self }
    }

    /// Allows completion queues that are too small to hold a completion for every request at once.
    /// It is then up to the application to keep them from overrunning.
    pub fn overcommit(self, overcommit: bool) -> Self {
        Self { overcommit, ..self }
    }

    /// Makes the queue pair take its receives from `srq`, instead of from a queue of its own. `srq`
    /// must belong to the same protection domain. The completion queue needs room for all of
    /// `srq`'s receives, but only once, however many queue pairs share them.
    #[doc(alias = "srq")]
    pub fn shared_receive_queue(self, srq: &SharedReceiveQueue<T>) -> Self {
        Self { srq: Some(Arc::clone(&srq.shared)), ..self }
    }

    /// Creates the queue pair, in the Init state: it takes receives, but cannot send yet.
    ///
    /// # Errors
    /// [`Error::OverLimit`] for a size, P_Key index or PSN beyond the card's
    /// [`Limits`](crate::Limits), [`Error::Invalid`] for a shared receive queue of another domain
    /// or together with [`receive_buffer_len`](Self::receive_buffer_len), [`Error::Pin`] if the queues'
    /// memory cannot be pinned,
    /// [`Error::NoCompletionRoom`] if a completion queue could overrun, [`Error::WrongDevice`],
    /// [`Error::NotInPartition`] for a datagram queue pair whose port is not in its chosen
    /// partition, and [`Error::Exhausted`] if the card has no room for another.
    #[doc(alias = "ibv_create_qp")]
    pub fn build(self) -> Result<QueuePair<T>> {
        let qpn = QpNumber::allocate(self.domain.hca())?;
        self.build_with_qpn(qpn)
    }

    pub(in crate::verbs) fn build_with_qpn(self, qpn: QpNumber) -> Result<QueuePair<T>> {
        let psn = self.psn;
        QueuePair::start(self.create(qpn, T::SERVICE, T::DATAGRAM)?, psn)
    }

    /// Creates a QP of `service`, and leaves it in the reset state. With `has_grh_table`, the GRH of
    /// each receive goes to a side table.
    pub(crate) fn create(
        self,
        qpn: QpNumber,
        service: ServiceType,
        has_grh_table: bool,
    ) -> Result<SharedQp> {
        self.check()?;
        let pkey_index = self.initial_pkey_index()? as u8;
        let Self { mut wanted, overcommit, srq, send_cq, receive_cq, port, domain, .. } = self;
        wanted.receive_depth = if srq.is_some() { 0 } else { wanted.receive_depth };
        let Granted { capacity, send, receive } =
            wanted.grant(service, has_grh_table, &domain.hca().limits)?;
        let send_reservation = send_cq.reserve(capacity.send_depth, overcommit)?;
        let receive_reservation = match &srq {
            Some(srq) => srq.reserve(&receive_cq, overcommit)?,
            None => receive_cq.reserve(capacity.receive_depth, overcommit)?,
        };
        let send_buffer_len = QueueBuffers::new(&domain, send.wqes(), self.send_buffer_len)?;
        let receive_buffer_len =
            QueueBuffers::new(&domain, receive.wqes(), self.receive_buffer_len)?;

        let attrs = QpInitAttrs {
            service,
            pd: domain.number(),
            port: port.number(),
            send_cqn: send_cq.hardware.number(),
            receive_cqn: receive_cq.hardware.number(),
            srqn: srq.as_ref().map(|srq| srq.hardware.number()),
            send,
            receive,
            has_grh_table,
        };
        let hardware = HardwareQp::new(domain.hca(), qpn, attrs)?;
        let groups = Attachments::new(domain.hca(), hardware.qpn.value());
        let record = QpRecord {
            state_machine: hardware.state_machine.clone(),
            capacity,
            send_cqn: send_cq.hardware.number(),
            receive_cqn: receive_cq.hardware.number(),
            srqn: srq.as_ref().map(|srq| srq.hardware.number()),
            send: None,
            receive: None,
        };
        Ok(SharedQp {
            listing: domain.inventory().queue_pairs.add(hardware.qpn.value(), record),
            hardware,
            capacity,
            pkey_index,
            is_pkey_index_chosen: self.pkey_index.is_some(),
            qkey: self.qkey,
            groups,
            peer: PeerQpCell::default(),
            cm_guard: Mutex::default(),
            send: CqBinding::new(send_cq, send_reservation, send_buffer_len),
            receive: CqBinding::new(receive_cq, receive_reservation, receive_buffer_len),
            srq,
            port,
            _counted: domain.count(HandleKind::QueuePair),
            domain,
        })
    }

    /// The P_Key index for RST2INIT. A connected QP without a chosen index gets its real one at
    /// INIT2RTR, but a UD QP keeps this one.
    fn initial_pkey_index(&self) -> Result<u16> {
        if self.pkey_index.is_some() || T::SERVICE != ServiceType::Ud {
            return Ok(self.pkey_index.unwrap_or(0));
        }
        let partitions = self.port.partitions()?;
        // A P_Key table that is still empty gives index 0. It is an error only if the application
        // has chosen a partition.
        partitions.port_pkey_index().or_else(|_| partitions.endpoint_pkey_index())
    }

    fn check(&self) -> Result<()> {
        self.domain.check_device("port", &self.port.context)?;
        self.domain.check_device("completion queue", &self.send_cq.context)?;
        self.domain.check_device("completion queue", &self.receive_cq.context)?;
        // The MT23108 needs an SRQ and its QPs in one protection domain (its PRM's
        // `srq_context.pd`).
        if self.srq.as_ref().is_some_and(|srq| srq.domain.identity() != self.domain.identity()) {
            return Err(Error::Invalid("a shared receive queue of another protection domain"));
        }
        if self.srq.is_some() && self.receive_buffer_len > 0 {
            return Err(Error::Invalid("receive buffers together with a shared receive queue"));
        }
        within("a P_Key index", self.pkey_index.unwrap_or(0), self.domain.hca().limits.pkeys - 1)?;
        within("a starting PSN", self.psn.unwrap_or(0), Number::MASK).map(drop)
    }
}

impl QueuePairBuilder<Ud> {
    /// Sets the Q_Key that a datagram must carry to be received. The default is 0.
    pub fn qkey(self, qkey: u32) -> Self {
        Self { qkey, ..self }
    }
}

impl<T> fmt::Debug for QueuePairBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePairBuilder").finish_non_exhaustive()
    }
}

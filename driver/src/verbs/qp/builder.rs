//! Creating a queue pair.

use std::marker::PhantomData;
use std::sync::Arc;

use mthca_abi::card::Number;
use mthca_abi::card::qp::{Optional, PathPort, QpContext, Service};
use mthca_abi::card::wqe::{INLINE_HEADER_SIZE, MIN_STRIDE, UNIT};
use mthca_firmware_cmds::commands::Transition;

use super::shared::{Attached, SharedQp};
use super::{QueuePair, Rc, ReceiveQueue, SendQueue};
use crate::error::{Error, Result, within};
use crate::hca::{HardwareQp, Limits, QpNumber, QueueShape};
use crate::verbs::cq::SharedCq;
use crate::verbs::{CompletionQueue, Port, ProtectionDomain};

/// The link and control segments, and a remote address, come before a send's data.
const SEND_PREAMBLE: u32 = 2 * UNIT as u32;
const RECEIVE_PREAMBLE: u32 = UNIT as u32;

/// The sizes of a queue pair's two queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capacity {
    /// Sends, writes and reads that can be posted and not yet polled.
    pub send_depth: u32,
    /// Likewise for receives.
    pub receive_depth: u32,
    /// Buffers in one send, write or read.
    pub send_segments: u32,
    /// Buffers in one receive.
    pub receive_segments: u32,
    /// Bytes in an [`Inline`](crate::Inline) payload.
    pub inline_len: u32,
}

/// Sets up a queue pair of transport `T`. See [`ProtectionDomain::rc_queue_pair`].
#[must_use]
pub struct QueuePairBuilder<T> {
    wanted: Capacity,
    pkey_index: u16,
    psn: Option<u32>,
    overcommit: bool,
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
}

impl<T> QueuePairBuilder<T> {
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
            overcommit: false,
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

    /// At least this [`Capacity::send_depth`]. The default is 64.
    pub fn send_depth(mut self, requests: u32) -> Self {
        self.wanted.send_depth = requests;
        self
    }

    /// At least this [`Capacity::receive_depth`]. The default is 64.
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
    pub fn overcommit(self) -> Self {
        Self { overcommit: true, ..self }
    }

    /// Creates the queue pair and takes it to the initialised state.
    pub(super) fn create(
        self,
        service: Service,
        number: QpNumber,
        optional: Optional,
    ) -> Result<QueuePair<T>> {
        let hca = self.domain.hca();
        self.check_device()?;
        let (capacity, send_shape, receive_shape) = self.wanted.grant(&hca.limits)?;
        let pkey_index = within("a P_Key index", self.pkey_index, hca.limits.pkeys - 1)? as u8;
        let psn = self.psn.unwrap_or_else(|| hca.random() & Number::MASK);
        within("a starting PSN", psn, Number::MASK)?;
        let send_room = self.send_cq.reserve(capacity.send_depth, self.overcommit)?;
        let receive_room = self.receive_cq.reserve(capacity.receive_depth, self.overcommit)?;

        let pd = self.domain.number();
        let hardware = HardwareQp::new(hca, number, pd, send_shape, receive_shape)?;
        let send = hardware.send_queue();
        let receive = hardware.receive_queue(capacity.receive_segments);
        let cqs = (self.send_cq.hardware.number(), self.receive_cq.hardware.number());
        let mut context: QpContext = hardware.context(service, pd, cqs.0, cqs.1);
        let port = PathPort::new().with_number(self.port.number());
        if service == Service::Mlx {
            context.path.port = port;
            context.sizes = context.sizes.with_mtu(4).with_log_max_message(11);
            context.requester.set_signal_all(true);
        }
        let mut initial = context;
        initial.path.port = port.with_pkey_index(pkey_index);
        hardware.modify(Transition::Initialise, &initial, optional | Optional::PKEY_INDEX)?;

        let (send, send_ring) = Attached::new(send, &self.send_cq, send_room);
        let (receive, receive_ring) = Attached::new(receive, &self.receive_cq, receive_room);
        let queues = vec![send, receive];
        let shared = Arc::new(SharedQp { hardware, capacity, queues, domain: self.domain });
        Ok(QueuePair {
            send: SendQueue::new(send_ring, &shared),
            receive: ReceiveQueue::new(receive_ring, &shared),
            port: self.port,
            context,
            psn,
        })
    }

    fn check_device(&self) -> Result<()> {
        let others = [
            ("port", &self.port.context),
            ("completion queue", &self.send_cq.context),
            ("completion queue", &self.receive_cq.context),
        ];
        match others.into_iter().find(|(_, other)| !Arc::ptr_eq(&other.hca, self.domain.hca())) {
            Some((what, _)) => Err(Error::WrongDevice(what)),
            None => Ok(()),
        }
    }
}

impl QueuePairBuilder<Rc> {
    /// Creates the queue pair.
    ///
    /// # Errors
    /// [`Error::OverLimit`] for a size beyond the card's [`Limits`],
    /// [`Error::CompletionQueueFull`] if a completion queue could overrun, [`Error::WrongDevice`],
    /// and [`Error::Exhausted`] if the card has no room for another.
    pub fn build(self) -> Result<QueuePair<Rc>> {
        let number = QpNumber::allocate(self.domain.hca())?;
        self.create(Service::Rc, number, Optional::PORT | super::connect::REMOTE_ACCESS)
    }
}

impl Capacity {
    /// What the card gives for this much, and the shapes of the send and the receive queue.
    fn grant(self, limits: &Limits) -> Result<(Self, QueueShape, QueueShape)> {
        let depth = |what, wanted: u32| {
            within(what, wanted, limits.queue_depth).map(u32::next_power_of_two)
        };
        let send_depth = depth("a send queue depth", self.send_depth)?;
        let receive_depth = depth("a receive queue depth", self.receive_depth)?;
        within("a send segment count", self.send_segments, limits.segments)?;
        within("a receive segment count", self.receive_segments, limits.segments)?;
        within("an inline length", self.inline_len, limits.inline_len)?;

        let (unit, header) = (UNIT as u32, INLINE_HEADER_SIZE as u32);
        let stride = |bytes: u32| bytes.next_power_of_two().max(MIN_STRIDE as u32);
        let send_data = (self.send_segments * unit).max(self.inline_len + header);
        let send = QueueShape { depth: send_depth, stride: stride(SEND_PREAMBLE + send_data) };
        let send_data = send.stride.min(limits.wqe_size) - SEND_PREAMBLE;
        let receive_segments = self.receive_segments.max(1);
        let receive_stride = stride(RECEIVE_PREAMBLE + receive_segments * unit);
        let granted = Self {
            send_depth,
            receive_depth,
            send_segments: limits.segments.min(send_data / unit),
            receive_segments,
            inline_len: send_data - header,
        };
        Ok((granted, send, QueueShape { depth: receive_depth, stride: receive_stride }))
    }
}

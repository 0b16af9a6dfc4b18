//! What a QP owns on the card: its QPN, its entries in ICM, its WQE memory and its doorbell
//! records.
//!
//! Linux allocates these in `mthca_alloc_qp`, `mthca_map_memfree`, `mthca_alloc_wqe_buf` and
//! `mthca_alloc_memfree`.

use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::doorbell::DbType;
use mthca_abi::card::qp::ServiceType;

use super::context::{QueueLocations, base_context};
use super::{QpChanges, QpNumber, QpStateMachine};
use crate::error::Result;
use crate::hca::doorbell_records::OwnedDbRecord;
use crate::hca::queue_memory::QueueMemory;
use crate::hca::{Hca, MptAccess, QueueShape, Transition};
use crate::platform::Deadline;
use crate::platform::sync::lock;
use crate::ring::receive::{ReceiveRing, ReceiveWqes};
use crate::ring::send::SendRing;
use crate::ring::slots::{self, WqSlots};
use crate::ring::wq_table::{PeerQpCell, PolledWq, WqId, WqKind, WqRequests};

/// How long a QP with an SRQ may take to raise its Last WQE Reached event.
const LAST_WQE_TIMEOUT: Duration = Duration::from_secs(1);
const LAST_WQE_POLL_INTERVAL: Duration = Duration::from_micros(50);

/// What is fixed when a QP is created, like `struct ibv_qp_init_attr`.
pub struct QpInitAttrs {
    pub service: ServiceType,
    pub pd: u32,
    /// The port of QP0 or QP1. Other QPs get theirs at RST2INIT.
    pub port: u8,
    pub send_cqn: u32,
    pub receive_cqn: u32,
    pub srqn: Option<u32>,
    pub send: QueueShape,
    /// The receive queue's capacity is 0 if the QP has an SRQ.
    pub receive: QueueShape,
    /// Whether each receive's GRH goes to a side table, and not into the application's buffers.
    pub has_grh_table: bool,
}

/// A QP on the card. Its owner calls [`reset`](Self::reset) before dropping it, because a drop
/// frees the memory without telling the card.
pub struct HardwareQp {
    attrs: QpInitAttrs,
    send_record: OwnedDbRecord,
    receive_record: OwnedDbRecord,
    /// Holds the receive queue, then the send queue and, for UD on Tavor, an address vector for
    /// each send WQE.
    wqes: QueueMemory,
    /// For UD: room for the GRH of each receive WQE.
    grhs: Option<QueueMemory>,
    /// Shared, so that a CQ which still holds CQEs of this QP can keep the QPN from being reused.
    pub qpn: Arc<QpNumber>,
    is_reset: bool,
    pub state_machine: QpStateMachine,
}

/// A new send or receive queue, split by who keeps each part.
pub struct WorkQueueParts<R, T> {
    /// The end that the posting thread writes to.
    pub ring: R,
    /// The end that the CQ's poller reads from.
    pub polled: PolledWq<T>,
    /// The posted requests, which the QP keeps alive for as long as the card may use their buffers.
    pub slots: Arc<WqSlots<T>>,
}

impl QpInitAttrs {
    /// The offset of the send queue in the WQE memory. It follows the receive queue, aligned to its
    /// own stride.
    fn send_base(&self) -> u32 {
        self.receive.len().next_multiple_of(self.send.stride)
    }
}

impl HardwareQp {
    /// Allocates everything that the QP needs, and leaves the QP in the reset state.
    pub fn new(hca: &Arc<Hca>, qpn: QpNumber, attrs: QpInitAttrs) -> Result<Self> {
        let profile = &hca.profile;
        let index = qpn.value() % profile.qps.entries;
        for table in [&profile.qps, &profile.eqps, &profile.rdb] {
            hca.map_icm(table, index..index + 1)?;
        }
        let QpInitAttrs { pd, send, receive, .. } = attrs;
        let is_ud = attrs.service == ServiceType::Ud;
        let address_vectors_len =
            if is_ud && hca.model.is_tavor() { send.side_table().len() } else { 0 };
        let len = attrs.send_base() + send.len() + address_vectors_len;
        let has_grhs = attrs.has_grh_table && receive.capacity > 0;

        let send_record = OwnedDbRecord::new(hca, DbType::Sq, qpn.value())?;
        let receive_record = OwnedDbRecord::new(hca, DbType::Rq, qpn.value())?;
        let wqes = QueueMemory::new(hca, pd, len, MptAccess::default())?;
        let grhs = has_grhs.then(|| QueueMemory::for_grhs(hca, pd, receive)).transpose()?;
        let locations = QueueLocations {
            wqe_lkey: wqes.mr.key(),
            send_base: attrs.send_base(),
            send_db_index: send_record.index(),
            receive_db_index: receive_record.index(),
        };
        let base = base_context(hca, qpn.value(), &attrs, &locations);
        Ok(Self {
            state_machine: QpStateMachine::new(hca, qpn.value(), base),
            attrs,
            send_record,
            receive_record,
            wqes,
            grhs,
            qpn: Arc::new(qpn),
            is_reset: true,
        })
    }

    fn hca(&self) -> &Hca {
        &self.state_machine.hca
    }

    /// The QP's index in the QP table: its QPN without the tag.
    fn index(&self) -> u32 {
        self.qpn.value() % self.hca().profile.qps.entries
    }

    /// Makes an empty send queue and an empty receive queue. The QP must be in the reset state, and
    /// the queues from any earlier call must have been dropped.
    pub fn new_work_queues<T>(
        &self,
    ) -> (WorkQueueParts<SendRing<T>, T>, WorkQueueParts<ReceiveRing<T>, T>) {
        lock(&self.hca().last_wqe_reached).remove(&self.index());
        let QpInitAttrs { service, send: send_shape, receive: receive_shape, .. } = self.attrs;

        let base = self.attrs.send_base();
        let address_vectors = (service == ServiceType::Ud && self.hca().model.is_tavor())
            .then(|| self.wqes.side_table(base + send_shape.len(), send_shape));
        let send = self.new_work_queue(WqKind::Send, base, send_shape, |slots| {
            let entries = self.wqes.wqes(base, send_shape);
            SendRing::new(slots, entries, base, address_vectors, self.send_record.doorbell())
        });

        let grhs = self.grhs.as_ref().map(|grhs| grhs.side_table(0, receive_shape));
        let (entries, doorbell) =
            (self.wqes.wqes(0, receive_shape), self.receive_record.doorbell());
        let wqes = ReceiveWqes::new(entries, receive_shape.segments, grhs.clone(), doorbell);
        let mut receive = self.new_work_queue(WqKind::Receive, 0, receive_shape, |slots| {
            ReceiveRing::new(slots, wqes)
        });
        receive.polled.side_table = grhs;
        (send, receive)
    }

    fn new_work_queue<R, T>(
        &self,
        kind: WqKind,
        base: u32,
        shape: QueueShape,
        ring: impl FnOnce(slots::Producer<T>) -> R,
    ) -> WorkQueueParts<R, T> {
        let (producer, consumer) = slots::channel(shape.wqes(), shape.capacity);
        // A failed send on an unreliable transport stops only the send queue. Any other failed
        // request puts the whole QP in the error state.
        let failure_is_fatal = kind == WqKind::Receive || self.attrs.service == ServiceType::Rc;
        let polled = PolledWq {
            id: WqId::new(self.qpn.value(), kind),
            base,
            log_stride: shape.stride.ilog2(),
            requests: WqRequests::Own(consumer),
            side_table: None,
            peer: PeerQpCell::default(),
            on_failure: failure_is_fatal.then(|| self.hca().late_receives.hook(self.qpn.value())),
            has_stale_flushes: false,
        };
        WorkQueueParts { slots: producer.slots(), ring: ring(producer), polled }
    }

    /// Zeroes the WQE memory and the doorbell counters of a QP that has been reset.
    pub fn clear(&mut self) -> Result<()> {
        self.send_record.restart();
        self.receive_record.restart();
        self.wqes.clear()
    }

    /// Takes the QP from the reset state to Init, in which receives may be posted.
    pub fn init(&mut self, changes: &QpChanges) -> Result<()> {
        self.state_machine.modify(Transition::Rst2Init, changes)?;
        self.is_reset = false;
        if let Some(srqn) = self.attrs.srqn {
            lock(&self.hca().srqn_of_qp).insert(self.qpn.value(), srqn);
        }
        Ok(())
    }

    pub fn is_reset(&self) -> bool {
        self.is_reset
    }

    /// Makes the QP complete the receives that it has taken from its SRQ, which a reset would lose.
    /// It puts the QP in the error state, and waits for the Last WQE Reached event.
    pub fn flush_srq_receives(&self) -> Result<()> {
        let hca = self.hca();
        let poll_for_event = || {
            hca.flush_events();
            lock(&hca.last_wqe_reached).contains(&self.index())
        };
        if !poll_for_event() {
            self.state_machine.run(Transition::Any2Err)?;
        }
        let deadline = Deadline::after(hca.platform(), LAST_WQE_TIMEOUT);
        while !poll_for_event() {
            if deadline.remaining().is_none() {
                log!(WARN, "a queue pair has not reported its last receive, which may be lost");
                break;
            }
            hca.platform().pause(LAST_WQE_POLL_INTERVAL);
        }
        Ok(())
    }

    /// Puts the QP in the reset state. Returns whether the card has provably let go of its
    /// requests.
    ///
    /// A QP that is in the reset state already gets no command, as in Linux's `mthca_free_qp`.
    /// Firmware might refuse that command, and a refusal here stops the card.
    pub fn reset(&mut self) -> bool {
        if !self.is_reset {
            self.hca().late_receives.forget(self.qpn.value());
            lock(&self.hca().srqn_of_qp).remove(&self.qpn.value());
            self.is_reset = self.state_machine.any2rst();
        }
        self.is_reset
    }
}

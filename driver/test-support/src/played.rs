//! Queues whose doorbells go into plain memory, and whose card is played by the caller, who writes
//! the CQEs. So posting and polling run without the simulator.
//!
//! The sizes are those of the libmthca benchmark in `driver/benches/peer`.

use mthca::sim::{Card, Fabric, Model};
use mthca::{
    AddressHandle, Capacity, CompletionQueue, Device, Endpoint, OpenOptions, Path,
    ProtectionDomain, QueuePairBuilder, Rc, ReceiveQueue, SendQueue, SharedReceiveQueue, Ud,
};
use mthca_abi::card::cq::{CqContext, Cqe, IS_SEND};
use mthca_abi::card::qp::QpContext;
use mthca_abi::card::wqe::{DS_UNIT, DataSegment};
use mthca_abi::card::{ENTRY_OWNER_HW, Number};
use zerocopy::IntoBytes;

pub const DEPTH: u32 = 256;
pub const CQ_ENTRIES: u32 = 512;
/// The capacity to ask for. On Tavor the driver adds spare entries, and the ring must not grow
/// beyond [`CQ_ENTRIES`].
pub const CQ_CAPACITY: u32 = CQ_ENTRIES - 16;
/// The bytes of an RC send WQE that cannot hold inline data.
pub const RC_INLINE_OVERHEAD: u32 = 36;
pub const REMOTE_QPN: u32 = 0xc1_c2c3;
pub const QKEY: u32 = 0x5152_5354;

/// The send queue or the receive queue of a queue pair.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Receive,
    Send,
}

impl Direction {
    /// The queue that the benchmark case of this name posts to.
    pub fn of_case(case: &str) -> Self {
        if case.contains("recv") { Self::Receive } else { Self::Send }
    }
}

/// An open simulated card, on which to make [`PlayedQueues`].
pub struct PlayedCard {
    pub device: Device,
    pub pd: ProtectionDomain,
    pub card: Card,
}

/// The queues of one benchmark case, and the card's side of their state.
pub struct PlayedQueues {
    pub tx: SendQueue<Rc>,
    pub rx: ReceiveQueue<Rc>,
    /// The UD send queue that the case `ud-send` uses in place of `tx`.
    pub ud: Option<(SendQueue<Ud>, AddressHandle)>,
    /// The SRQ that the case `srq-recv` uses in place of `rx`.
    pub srq: Option<SharedReceiveQueue<Rc>>,
    pub cq: CompletionQueue,
    pub qp_context: QpContext,
    pub cq_context: CqContext,
    card: Card,
    send_stride: u32,
    /// How many CQEs have been written.
    produced: u32,
    /// How many requests have been given a CQE, for each [`Direction`].
    completed: [u32; 2],
}

impl PlayedCard {
    pub fn new(model: Model) -> Self {
        let fabric = Fabric::builder().card(model).stepped().plain_doorbells().build().unwrap();
        Self::on(
            fabric.card(0).unwrap(),
            &OpenOptions::new().queue_pairs(16_000).memory_regions(32_000),
        )
    }

    pub fn on(card: Card, options: &OpenOptions) -> Self {
        let device = options.open_simulated(&card).unwrap();
        Self { pd: device.protection_domain().unwrap(), device, card }
    }

    /// Makes the queues for the benchmark case of this name.
    pub fn queues(&self, case: &str) -> PlayedQueues {
        self.queues_with(case, |builder| builder)
    }

    /// Like [`queues`](Self::queues), and lets `adjust` change the RC queue pair's attributes.
    pub fn queues_with(
        &self,
        case: &str,
        adjust: impl FnOnce(QueuePairBuilder<Rc>) -> QueuePairBuilder<Rc>,
    ) -> PlayedQueues {
        let mut cq = self.device.completion_queue(CQ_CAPACITY).unwrap();
        let (pd, port) = (&self.pd, self.device.port(1).unwrap());
        let srq = (case == "srq-recv").then(|| pd.rc_shared_receive_queue(DEPTH, 1).unwrap());
        let mut builder =
            pd.rc_queue_pair(&port, &cq).overcommit(true).send_depth(DEPTH).receive_depth(DEPTH);
        if let Some(srq) = &srq {
            builder = builder.shared_receive_queue(srq);
        }
        let builder = builder.inline_len(if case == "send-inline" { 32 } else { 0 });
        let qp = adjust(builder).build().unwrap();
        let peer = Endpoint::new(0x12, qp.number(), qp.endpoint().unwrap().psn);
        let (tx, rx) = qp.connect(peer).unwrap();
        let ud = (case == "ud-send").then(|| {
            let builder = pd
                .ud_queue_pair(&port, &cq)
                .overcommit(true)
                .send_depth(DEPTH)
                .receive_depth(DEPTH);
            let handle = pd.address_handle(&port, &Path::to(0x12).service_level(3)).unwrap();
            (builder.build().unwrap().activate().unwrap().0, handle)
        });
        assert!(cq.poll().unwrap().is_none());
        let (qp, Capacity { inline_len, .. }) = match &ud {
            Some((tx, _)) => (tx.queue_pair(), tx.capacity()),
            None => (tx.queue_pair(), tx.capacity()),
        };
        PlayedQueues {
            qp_context: self.card.qp_context(qp).unwrap(),
            cq_context: self.card.cq_context(cq.number()).unwrap(),
            send_stride: inline_len + if ud.is_some() { 68 } else { RC_INLINE_OVERHEAD },
            tx,
            rx,
            ud,
            srq,
            cq,
            card: self.card.clone(),
            produced: 0,
            completed: [0; 2],
        }
    }
}

impl PlayedQueues {
    pub fn qpn(&self) -> u32 {
        self.qp_context.local_qpn.value()
    }

    /// The address and stride of the WQE of a queue's request number `position`, if its requests
    /// complete in order.
    pub fn wqe(&self, direction: Direction, position: u32) -> (u32, u32) {
        match (direction, &self.srq) {
            (Direction::Send, _) => {
                (DEPTH * 64 + position % DEPTH * self.send_stride, self.send_stride)
            }
            (Direction::Receive, Some(srq)) => (position % (srq.depth() + 1) * 64, 64),
            (Direction::Receive, None) => (position % DEPTH * 64, 64),
        }
    }

    /// Makes the CQE that ends a queue's next request with success. The caller writes it.
    pub fn next_cqe(&mut self, direction: Direction, opcode: u8, len: u32) -> Cqe {
        let position = self.completed[direction as usize];
        self.completed[direction as usize] += 1;
        Cqe {
            my_qpn: Number::of(self.qpn()),
            byte_cnt: len.into(),
            wqe_addr: self.wqe(direction, position).0.into(),
            opcode,
            flags: if direction == Direction::Send { IS_SEND } else { 0 },
            ..Cqe::default()
        }
    }

    /// Writes CQEs that end a queue's next `count` requests with success.
    pub fn complete(&mut self, direction: Direction, opcode: u8, len: u32, count: usize) {
        // The libmthca benchmark writes CQEs one at a time too, so both leave the same in the
        // processor's cache.
        for _ in 0..count {
            let cqe = self.next_cqe(direction, opcode, len);
            self.write(&[cqe]);
        }
    }

    /// Evicts from the processor's cache what DMA would have written: the latest `cqes` CQEs, and
    /// the start of the buffers of the latest `receives` receives that were completed.
    #[allow(unsafe_code)]
    pub fn evict(&self, cqes: u32, receives: u32) {
        let entries = (self.produced - cqes..self.produced).map(|position| {
            (self.cq_context.lkey.get(), u64::from(position % CQ_ENTRIES) * size_of::<Cqe>() as u64)
        });
        let completed = self.completed[Direction::Receive as usize];
        let payloads = (completed - receives..completed).map(|position| {
            let at = u64::from(self.wqe(Direction::Receive, position).0) + DS_UNIT as u64;
            let mut segment = DataSegment::END_OF_LIST;
            let wqe_lkey = self.qp_context.wqe_lkey.get();
            self.card.read_region(wqe_lkey, at, segment.as_mut_bytes()).unwrap();
            (segment.lkey.get(), segment.address.get())
        });
        for (lkey, address) in entries.chain(payloads) {
            let line = self.card.host_address(lkey, address).unwrap();
            // SAFETY: the address is mapped, and evicting a line changes no byte.
            unsafe { std::arch::x86_64::_mm_clflush(line) };
        }
        // SAFETY: every x86-64 processor has this instruction.
        unsafe { std::arch::x86_64::_mm_mfence() };
    }

    /// Writes CQEs as the card would. They must not straddle the end of the ring.
    #[allow(unsafe_code)]
    pub fn write(&mut self, cqes: &[Cqe]) {
        let lkey = self.cq_context.lkey.get();
        let address = u64::from(self.produced % CQ_ENTRIES) * size_of::<Cqe>() as u64;
        let mut old = vec![Cqe::default(); cqes.len()];
        self.card.read_region(lkey, address, old.as_mut_bytes()).unwrap();
        assert!(old.iter().all(|cqe| cqe.owner == ENTRY_OWNER_HW), "an entry was not handed back");
        // SAFETY: the entries are the card's to write, and nothing is polling meanwhile.
        unsafe { self.card.write_region(lkey, address, cqes.as_bytes()) }.unwrap();
        self.produced += cqes.len() as u32;
    }
}

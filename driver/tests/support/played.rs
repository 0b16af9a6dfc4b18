//! A queue pair whose doorbells go into plain memory, and whose card is played by the caller.
//!
//! Its sizes are those of the peer's benchmark in `benches/peer`.

use mthca::sim::{Card, Fabric, Model};
use mthca::{
    AddressHandle, Capacity, CompletionQueue, Device, Endpoint, OpenOptions, Path,
    ProtectionDomain, Rc, ReceiveQueue, SendQueue, SharedReceiveQueue, Ud,
};
use mthca_abi::card::cq::{CqContext, Cqe, IS_SEND};
use mthca_abi::card::qp::QpContext;
use mthca_abi::card::{Number, OWNED_BY_CARD};
use zerocopy::IntoBytes;

pub const DEPTH: u32 = 256;
const CQ_ENTRIES: u32 = 512;
pub const REMOTE_QP: u32 = 0xc1_c2c3;
pub const QKEY: u32 = 0x5152_5354;

pub struct Bench {
    pub device: Device,
    pub pd: ProtectionDomain,
    pub card: Card,
}

pub struct Played {
    pub tx: SendQueue<Rc>,
    pub rx: ReceiveQueue<Rc>,
    /// Played in place of `tx` in the case `ud-send`.
    pub ud: Option<(SendQueue<Ud>, AddressHandle)>,
    /// Played in place of `rx` in the case `srq-recv`.
    pub srq: Option<SharedReceiveQueue<Rc>>,
    pub cq: CompletionQueue,
    pub qp_context: QpContext,
    pub cq_context: CqContext,
    card: Card,
    send_stride: u32,
    produced: u32,
    /// Receives, then sends.
    completed: [u32; 2],
}

impl Bench {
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

    /// The queues for one of the peer's cases.
    pub fn queues(&self, case: &str) -> Played {
        // Tavor keeps some entries back.
        let mut cq = self.device.completion_queue(CQ_ENTRIES - 16).unwrap();
        let (pd, port) = (&self.pd, self.device.port(1).unwrap());
        let srq = (case == "srq-recv").then(|| pd.rc_shared_receive_queue(DEPTH, 1).unwrap());
        let mut builder =
            pd.rc_queue_pair(&port, &cq).overcommit(true).send_depth(DEPTH).receive_depth(DEPTH);
        if let Some(srq) = &srq {
            builder = builder.shared_receive_queue(srq);
        }
        let qp = builder.inline_len(if case == "send-inline" { 32 } else { 0 }).build().unwrap();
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
        Played {
            qp_context: self.card.qp_context(qp).unwrap(),
            cq_context: self.card.cq_context(cq.number()).unwrap(),
            send_stride: inline_len + if ud.is_some() { 68 } else { 36 },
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

impl Played {
    pub fn queue_pair(&self) -> u32 {
        self.qp_context.number.value()
    }

    /// The address and stride of a queue's WQE, if its requests complete in order.
    pub fn wqe(&self, is_send: bool, position: u32) -> (u32, u32) {
        match (is_send, &self.srq) {
            (true, _) => (DEPTH * 64 + position % DEPTH * self.send_stride, self.send_stride),
            (false, Some(srq)) => (position % (srq.depth() + 1) * 64, 64),
            (false, None) => (position % DEPTH * 64, 64),
        }
    }

    /// The entry that ends a queue's next request with success.
    pub fn next_cqe(&mut self, is_send: bool, opcode: u8, len: u32) -> Cqe {
        let position = self.completed[usize::from(is_send)];
        self.completed[usize::from(is_send)] += 1;
        Cqe {
            qp: Number::of(self.queue_pair()),
            byte_count: len.into(),
            wqe: self.wqe(is_send, position).0.into(),
            opcode,
            flags: if is_send { IS_SEND } else { 0 },
            ..Cqe::default()
        }
    }

    pub fn complete(&mut self, is_send: bool, opcode: u8, len: u32, count: usize) {
        // One at a time, as the peer's card does, which leaves the same in the processor's cache.
        for _ in 0..count {
            let cqe = self.next_cqe(is_send, opcode, len);
            self.write(&[cqe]);
        }
    }

    /// The entries must not straddle the end of the ring.
    #[allow(unsafe_code)]
    pub fn write(&mut self, cqes: &[Cqe]) {
        let key = self.cq_context.key.get();
        let address = u64::from(self.produced % CQ_ENTRIES) * size_of::<Cqe>() as u64;
        let mut old = vec![Cqe::default(); cqes.len()];
        self.card.read_region(key, address, old.as_mut_bytes()).unwrap();
        assert!(old.iter().all(|cqe| cqe.owner == OWNED_BY_CARD), "an entry was not handed back");
        // SAFETY: the entries are the card's to write, and nothing is polling meanwhile.
        unsafe { self.card.write_region(key, address, cqes.as_bytes()) }.unwrap();
        self.produced += cqes.len() as u32;
    }
}

//! A queue pair whose doorbells go into plain memory, and whose card is played by the caller.
//!
//! Its sizes are those of the peer's benchmark in `benches/peer`.

use mthca::sim::{Card, Fabric, Model};
use mthca::{
    CompletionQueue, Device, Endpoint, OpenOptions, ProtectionDomain, Rc, ReceiveQueue, SendQueue,
};
use mthca_abi::card::cq::{CqContext, Cqe, IS_SEND};
use mthca_abi::card::qp::QpContext;
use mthca_abi::card::{Number, OWNED_BY_CARD};
use zerocopy::IntoBytes;

pub const DEPTH: u32 = 256;
const CQ_ENTRIES: u32 = 512;

pub struct Bench {
    pub device: Device,
    pub pd: ProtectionDomain,
    pub card: Card,
}

pub struct Played {
    pub tx: SendQueue<Rc>,
    pub rx: ReceiveQueue,
    pub cq: CompletionQueue,
    pub qp_context: QpContext,
    pub cq_context: CqContext,
    card: Card,
    produced: u32,
    /// Receives, then sends.
    completed: [u32; 2],
}

impl Bench {
    pub fn new(model: Model) -> Self {
        let fabric = Fabric::builder().card(model).stepped().plain_doorbells().build().unwrap();
        let card = fabric.card(0).unwrap();
        let device = OpenOptions::new().open_simulated(&card).unwrap();
        Self { pd: device.protection_domain().unwrap(), device, card }
    }

    pub fn queues(&self, inline_len: u32) -> Played {
        let mut cq = self.device.completion_queue(CQ_ENTRIES - 1).unwrap();
        let builder = self.pd.rc_queue_pair(&self.device.port(1).unwrap(), &cq).overcommit();
        let qp =
            builder.send_depth(DEPTH).receive_depth(DEPTH).inline_len(inline_len).build().unwrap();
        let peer = Endpoint { lid: 0x12, ..qp.endpoint().unwrap() };
        let (tx, rx) = qp.connect(peer).unwrap();
        assert!(cq.poll().unwrap().is_none());
        Played {
            qp_context: self.card.qp_context(tx.queue_pair()).unwrap(),
            cq_context: self.card.cq_context(cq.number()).unwrap(),
            tx,
            rx,
            cq,
            card: self.card.clone(),
            produced: 0,
            completed: [0; 2],
        }
    }
}

impl Played {
    /// The address and stride of a queue's WQE.
    pub fn wqe(&self, is_send: bool, position: u32) -> (u32, u32) {
        let sizes = self.qp_context.sizes;
        let (base, stride) = match is_send {
            true => (self.qp_context.send_base.get(), 16 << sizes.send_stride()),
            false => (0, 16 << sizes.receive_stride()),
        };
        (base + position % DEPTH * stride, stride)
    }

    /// The entry that ends a queue's next request with success.
    pub fn next_cqe(&mut self, is_send: bool, opcode: u8, len: u32) -> Cqe {
        let position = self.completed[usize::from(is_send)];
        self.completed[usize::from(is_send)] += 1;
        Cqe {
            qp: Number::of(self.tx.queue_pair()),
            byte_count: len.into(),
            wqe: self.wqe(is_send, position).0.into(),
            opcode,
            flags: if is_send { IS_SEND } else { 0 },
            ..Cqe::default()
        }
    }

    pub fn complete(&mut self, is_send: bool, opcode: u8, len: u32, count: usize) {
        let cqes: Vec<Cqe> = (0..count).map(|_| self.next_cqe(is_send, opcode, len)).collect();
        self.write(&cqes);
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

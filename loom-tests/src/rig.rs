//! Sets up the driver's end and the card's end of each queue.

use mthca_abi::card::wqe::{DataSegment, MIN_STRIDE};

use crate::card::{Card, CardCq, WorkQueue};
use crate::host::{End, Poller, Poster, Request, Ring};
use crate::platform::sync::Arc;
use crate::platform::{DmaMemory, DoorbellPage, Doorbells, Entries, Record};
use crate::ring::alerts::Alerts;
use crate::ring::completion::CompletionRing;
use crate::ring::cqes::Cqes;
use crate::ring::inbox::{Inbox, Peer, Queue, QueueId, Requests};
use crate::ring::owned::{ENTRY_SIZE, OwnedRing};
use crate::ring::receive::{ReceiveRing, ReceiveWqes};
use crate::ring::send::SendRing;
use crate::ring::shared_receive::SharedReceiveRing;
use crate::ring::shared_slots::{SharedProducer, SharedSlots};
use crate::ring::{Bell, slots};

pub const QP: u32 = 0x405;
pub const GENERATIONS: [Generation; 2] = [Generation::MemFree, Generation::Tavor];
/// A queue pair's own queues.
pub const OWN: &[Kind] = &[Kind::Send, Kind::Receive];
pub const EVERY_KIND: &[Kind] = &[Kind::Send, Kind::Receive, Kind::Shared];

type Memory = std::sync::Arc<DmaMemory>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generation {
    MemFree,
    Tavor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send,
    Receive,
    Shared,
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub generation: Generation,
    pub kind: Kind,
    pub qp: u32,
    /// The requests that can be posted at once.
    pub depth: u32,
    /// The read CQEs that Tavor may not have been told of.
    pub lag: u32,
    /// Mem-free: the consumer index to begin at.
    pub first_index: u32,
}

/// One work queue on one completion queue.
pub struct Rig {
    pub poster: Poster,
    pub poller: Poller,
    pub card: Card,
    pub control: Control,
    pub slots: Slots,
}

/// What other threads than its poller have of a completion queue.
pub struct Control {
    pub inbox: Arc<Inbox<Request>>,
    pub alerts: Arc<Alerts>,
    pub arm_bell: Bell,
}

pub enum Slots {
    Own(Arc<slots::Slots<Request>>),
    Shared(Arc<SharedSlots<Request>>),
}

/// What the WQE of request `number` must hold, in every dword different from the last lap's.
pub fn segment(number: u32) -> DataSegment {
    DataSegment::new(u64::from(number + 1) * 0x1_0000_0001, number + 1, number + 1)
}

/// A completion or event ring, and the card's view of it.
pub fn owned_ring(entries: u32) -> (OwnedRing, Memory) {
    let memory = DmaMemory::new(entries as usize * ENTRY_SIZE);
    (OwnedRing::new(Entries::new(&memory, 0, entries, ENTRY_SIZE as u32)), memory)
}

/// Each of `kinds` on both generations.
pub fn shapes(kinds: &[Kind], depth: u32) -> impl Iterator<Item = Shape> {
    let on = move |generation| {
        kinds.iter().map(move |&kind| Shape {
            generation,
            kind,
            qp: QP,
            depth,
            lag: 0,
            first_index: 0,
        })
    };
    // A failing model then says which it was.
    GENERATIONS.into_iter().flat_map(on).inspect(|shape| println!("{shape:?}"))
}

impl Shape {
    pub fn id(self) -> QueueId {
        QueueId::new(self.qp, self.kind == Kind::Send)
    }

    pub fn wqes(self) -> u32 {
        (self.depth + u32::from(self.kind == Kind::Shared)).max(2).next_power_of_two()
    }

    pub fn cqes(self) -> u32 {
        (self.depth + self.lag + 1).next_power_of_two()
    }

    fn bell(self, record: &Memory, doorbells: Doorbells) -> Bell {
        let record = (self.generation == Generation::MemFree).then(|| Record::new(record, 0));
        Bell { record, doorbells, number: self.qp }
    }

    pub fn completion_queue(self) -> (Poller, CardCq, Control) {
        let ((mut ring, memory), (page, doorbells)) =
            (owned_ring(self.cqes()), DoorbellPage::new());
        let mut cq = CardCq::new(self.generation, memory, self.depth + self.lag, page);
        if self.first_index != 0 {
            ring.take_over(&owned_ring(2).0, self.first_index);
            Record::new(&cq.consumer_record, 0).publish(self.first_index);
            cq.produced = self.first_index;
        }
        let cqes = Cqes::new(ring, self.bell(&cq.consumer_record, doorbells.clone()), self.lag);
        let alerts = Arc::<Alerts>::default();
        let inbox = Arc::new(Inbox::new(alerts.clone()));
        let ring = CompletionRing::new(cqes, inbox.clone());
        let control = Control { inbox, alerts, arm_bell: self.bell(&cq.arm_record, doorbells) };
        (Poller { ring, ended: Vec::new(), errors: Vec::new() }, cq, control)
    }

    /// A work queue that completes on the queue of `control`.
    pub fn work_queue(self, control: &Control) -> (Poster, WorkQueue, Slots) {
        let (page, doorbells) = DoorbellPage::new();
        let queue = WorkQueue::new(self, page);
        let wqes = Entries::new(&queue.wqes, 0, self.wqes(), MIN_STRIDE as u32);
        let bell = self.bell(&queue.record, doorbells);
        let (ring, requests, slots) = if self.kind == Kind::Shared {
            let producer = SharedProducer::new(self.depth + 1);
            let (slots, wqes) = (producer.slots(), ReceiveWqes::new(wqes, 1, None, bell));
            let ring = Ring::Shared(SharedReceiveRing::new(producer, self.depth + 1, wqes));
            (ring, Requests::Shared(slots.clone()), Slots::Shared(slots))
        } else {
            let (producer, consumer) = slots::channel(self.wqes(), self.depth);
            let slots = Slots::Own(producer.slots());
            let ring = match self.kind {
                Kind::Send => Ring::Send(SendRing::new(producer, wqes, 0, None, bell)),
                _ => {
                    Ring::Receive(ReceiveRing::new(producer, ReceiveWqes::new(wqes, 1, None, bell)))
                }
            };
            (ring, Requests::Own(consumer), slots)
        };
        control.attach(self.id(), requests);
        (Poster { ring, posted: 0 }, queue, slots)
    }
}

impl Control {
    pub fn attach(&self, id: QueueId, requests: Requests<Request>) {
        let log_stride = MIN_STRIDE.ilog2();
        self.inbox.attach(Queue {
            id,
            base: 0,
            log_stride,
            requests,
            annex: None,
            peer: Peer::default(),
        });
    }
}

impl Rig {
    pub fn new(shape: Shape) -> Self {
        let (mut poller, cq, control) = shape.completion_queue();
        let (poster, queue, slots) = shape.work_queue(&control);
        // It reads its inbox now, so that the models start on its fast path.
        poller.poll();
        Self { poster, poller, card: Card { queue, cq }, control, slots }
    }

    /// One that `count` requests have been through.
    pub fn after(shape: Shape, count: u32) -> Self {
        let mut rig = Self::new(shape);
        finish(&mut rig.poster, &mut rig.card, &mut rig.poller, count);
        rig
    }
}

/// Posts, runs and polls until `count` requests have been through, and checks that they have.
pub fn finish(poster: &mut Poster, card: &mut Card, poller: &mut Poller, count: u32) {
    for _ in poller.ended.len()..count as usize {
        poster.post(count - poster.posted);
        card.run();
        poller.poll();
    }
    poller.assert_ended(&vec![End::Done; count as usize]);
}

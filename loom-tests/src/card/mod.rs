//! One work queue on one completion queue, and the card behind them.
//!
//! No thread spins. Each makes a fixed number of attempts, and [`finish`] then runs what is left on
//! one thread, so that every schedule ends with every request accounted for.

use mthca_abi::card::cq::{Cqe, IS_SEND};
use mthca_abi::card::doorbell::SendDoorbell;
use mthca_abi::card::tavor;
use mthca_abi::card::wqe::{DataSegment, LinkNext, LinkSize, MIN_STRIDE, UNIT, WqeOpcode};
use mthca_abi::card::{Number, OWNED_BY_CARD};
use mthca_abi::wire::header::Grh;
use zerocopy::transmute;

use crate::platform::sync::Arc;
use crate::platform::{Doorbells, Entries, Record};
use crate::ring::Bell;
use crate::ring::completion::{self, CompletionRing, Outcome};
use crate::ring::cqes::Cqes;
use crate::ring::inbox::{Inbox, Queue, QueueId, Requests};
use crate::ring::owned::{ENTRY_SIZE, OwnedRing};
use crate::ring::receive::{ReceiveRing, ReceiveWqes, Receiving};
use crate::ring::send::{Announcement, SendRing, Written};
use crate::ring::slots::{self, Slots};
use crate::ring::wqe::WqeEntries;

pub const QP: u32 = 0x405;

/// Stands for a buffer: it has one owner, and loom reports it if it is leaked.
pub type Held = Arc<u32>;

/// Any request may be left out by `run_unsignaled`.
impl completion::Held for Held {
    fn is_signaled(&self) -> bool {
        false
    }

    fn starts_batch(&self) -> bool {
        true
    }

    fn keep_grh(&mut self, _: Grh) {}
}

pub struct Poster {
    pub ring: Ring,
    pub posted: u32,
}

pub enum Ring {
    Send(SendRing<Held>),
    Receive(ReceiveRing<Held>),
}

pub struct Poller {
    pub ring: CompletionRing<Held>,
    /// Each request's number, and whether it was cancelled.
    pub ended: Vec<(u32, bool)>,
    pub errors: u32,
    wrong_lengths: u32,
}

pub struct Card {
    is_send: bool,
    wqes: WqeEntries,
    record: Record,
    doorbells: Doorbells,
    cqes: Entries<ENTRY_SIZE>,
    consumer_record: Record,
    fetched: u32,
    produced: u32,
}

pub struct Rig {
    pub poster: Poster,
    pub poller: Poller,
    pub card: Card,
    pub id: QueueId,
    pub inbox: Arc<Inbox<Held>>,
    pub slots: Arc<Slots<Held>>,
}

/// What the WQE of request `number` must hold, in every dword different from the last lap's.
fn segment(number: u32) -> DataSegment {
    DataSegment::new(u64::from(number + 1) * 0x1_0000_0001, number + 1, number + 1)
}

impl Rig {
    pub fn new(is_send: bool, depth: u32) -> Self {
        Self::of_generation(false, is_send, depth)
    }

    /// Its work queue has no record. Its completion queue keeps one, to check for overruns by.
    pub fn tavor(is_send: bool, depth: u32) -> Self {
        Self::of_generation(true, is_send, depth)
    }

    fn of_generation(is_tavor: bool, is_send: bool, depth: u32) -> Self {
        let card = Card {
            is_send,
            wqes: Entries::new(depth),
            record: Record::default(),
            doorbells: Doorbells::default(),
            cqes: Entries::new(2 * depth),
            consumer_record: Record::default(),
            fetched: 0,
            produced: 0,
        };
        let (producer, consumer) = slots::channel(depth, depth);
        let slots = producer.slots();
        let bell = |record| Bell { record, doorbells: card.doorbells.clone(), number: QP };
        let (wqes, record) = (card.wqes.clone(), (!is_tavor).then(|| card.record.clone()));
        let ring = match is_send {
            true => Ring::Send(SendRing::new(producer, wqes, 0, None, bell(record))),
            false => Ring::Receive(ReceiveRing::new(
                producer,
                ReceiveWqes::new(wqes, 1, None, bell(record)),
            )),
        };
        let (id, inbox) = (QueueId::new(QP, is_send), Arc::new(Inbox::new(Arc::default())));
        inbox.attach(Queue {
            id,
            base: 0,
            log_stride: MIN_STRIDE.ilog2(),
            requests: Requests::Own(consumer),
            annex: None,
        });
        let entries = OwnedRing::new(card.cqes.clone());
        let completions = CompletionRing::new(
            Cqes::new(entries, bell(Some(card.consumer_record.clone())), 0),
            inbox.clone(),
        );
        let mut poller =
            Poller { ring: completions, ended: Vec::new(), errors: 0, wrong_lengths: 0 };
        // It reads its inbox now, so that the models start on its fast path.
        poller.poll();
        Self { poster: Poster { ring, posted: 0 }, poller, card, id, inbox, slots }
    }
}

impl Poster {
    /// Posts as many of `count` requests as there is room for, as one batch.
    pub fn post(&mut self, count: u32) {
        let start = self.posted;
        let mut first: Option<Written> = None;
        for number in start..start + count {
            match &mut self.ring {
                Ring::Send(ring) => {
                    let Some(vacancy) = ring.vacancy() else { break };
                    let announcement = Announcement {
                        opcode: WqeOpcode::Send,
                        fence: false,
                        starts_batch: first.is_none(),
                    };
                    let written = vacancy.write(announcement, |wqe| {
                        wqe.push(0u64);
                        wqe.push(segment(number));
                        Arc::new(number)
                    });
                    first = first.or(Some(written));
                }
                Ring::Receive(ring) => {
                    let written = ring.write(false, number, |number, wqe| {
                        wqe.push(segment(number));
                        Arc::new(number)
                    });
                    if written.is_err() {
                        break;
                    }
                }
            }
            self.posted += 1;
        }
        match (&mut self.ring, first) {
            (Ring::Send(ring), Some(first)) => ring.ring(first, (self.posted - start) as u8),
            (Ring::Send(_), None) => {}
            (Ring::Receive(ring), _) => ring.publish(),
        }
    }
}

impl Poller {
    pub fn poll(&mut self) {
        match self.ring.poll(|polled| polled) {
            Ok(Some(polled)) => {
                if let Outcome::Received(arrival) = polled.outcome {
                    self.wrong_lengths += u32::from(arrival.len != *polled.held + 1);
                }
                self.ended.push((*polled.held, matches!(polled.outcome, Outcome::Cancelled)));
            }
            Ok(None) => {}
            Err(_) => self.errors += 1,
        }
    }

    /// Requests 0 to `count` have each ended once, in order, with success.
    pub fn assert_completed(&self, count: u32) {
        assert_eq!(self.ended, (0..count).map(|number| (number, false)).collect::<Vec<_>>());
        assert_eq!(self.errors, 0);
        assert_eq!(self.wrong_lengths, 0, "a half-written CQE");
    }
}

impl Card {
    /// Runs the next request if the doorbell record counts it.
    pub fn follow_record(&mut self) {
        if self.record.observe() > self.fetched {
            self.fetch();
            self.complete();
        }
    }

    /// Runs the next request if the last doorbell reaches that far.
    pub fn follow_doorbell(&mut self) {
        let doorbell: SendDoorbell = transmute!(self.doorbells.observe());
        let end = u32::from(doorbell.batch.first()) + u32::from(doorbell.batch.count());
        if end > self.fetched {
            assert!(self.record.observe() >= end, "the doorbell overtook its record");
            self.fetch();
            self.complete();
        }
    }

    /// Runs the next request if Tavor's last doorbell names it or a later one of the first lap.
    pub fn follow_tavor_doorbell(&mut self) {
        let rung = self.doorbells.observe();
        let doorbell: tavor::SendDoorbell = transmute!(rung);
        // A receive doorbell has the address in the same bits.
        let named = u32::from_be(transmute!(doorbell.first)) / MIN_STRIDE as u32;
        if rung != 0 && named >= self.fetched {
            self.fetch();
            self.complete();
        }
    }

    /// Runs the next request as soon as its link shows, which only the first lap can tell.
    pub fn follow_link(&mut self) {
        let previous = self.wqes.entry(self.fetched.wrapping_sub(1));
        let size: LinkSize = transmute!(previous.observe(4));
        if self.fetched < self.wqes.count() && size.units() != 0 {
            let address = self.wqes.offset_of(self.fetched) as u32;
            let next: LinkNext = previous.read(0);
            assert_eq!(next.address(), address);
            assert!(!self.is_send || next.opcode() == WqeOpcode::Send);
            self.fetch();
            self.complete();
        }
    }

    /// Runs `count` requests once the record counts them all, and reports only the last.
    pub fn run_unsignaled(&mut self, count: u32) {
        if self.record.observe() >= self.fetched + count {
            (0..count).for_each(|_| self.fetch());
            self.complete();
        }
    }

    /// Reports the next request without a look at whether it was posted, and so without passing
    /// on any order between poster and poller.
    pub fn lie(&mut self) {
        self.fetched += 1;
        self.write_cqe();
    }

    fn fetch(&mut self) {
        let found: DataSegment = self.wqes.entry(self.fetched).read(UNIT);
        assert_eq!(found, segment(self.fetched), "a half-written WQE");
        self.fetched += 1;
    }

    fn complete(&mut self) {
        // The queue has no more room than the driver reserves: one entry for each WQE.
        let unread = self.produced - self.consumer_record.observe();
        assert!(unread < self.wqes.count(), "the completion queue overran");
        let owner = self.cqes.entry(self.produced).read::<Cqe>(0).owner;
        assert_eq!(owner, OWNED_BY_CARD, "the consumer index overtook the entry's release");
        self.write_cqe();
    }

    fn write_cqe(&mut self) {
        let dwords: [u32; 8] = transmute!(Cqe {
            qp: Number::of(QP),
            wqe: (self.wqes.offset_of(self.fetched - 1) as u32).into(),
            byte_count: self.fetched.into(),
            flags: if self.is_send { IS_SEND } else { 0 },
            ..Cqe::default()
        });
        let entry = self.cqes.entry(self.produced);
        [0, 5, 6].into_iter().for_each(|n| entry.store32(4 * n, dwords[n]));
        entry.publish(28, dwords[7]);
        self.produced += 1;
    }
}

/// Posts, runs and polls until `count` requests have been through, and checks that they have.
pub fn finish(mut poster: Poster, mut card: Card, mut poller: Poller, count: u32) {
    for _ in 0..count {
        poster.post(count - poster.posted);
        card.follow_record();
        poller.poll();
    }
    poller.assert_completed(count);
}

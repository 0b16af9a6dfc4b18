//! The card's side of a send, receive or shared receive queue.

use std::mem::offset_of;
use std::sync::Arc;

use mthca_abi::card::cq::{
    Cqe, ErrorDetail, IS_SEND, OPCODE_RECEIVE_ERROR, OPCODE_SEND_ERROR, Syndrome,
};
use mthca_abi::card::doorbell::{Record, SendDoorbell};
use mthca_abi::card::wqe::{DataSegment, Link, LinkNext, LinkSize, MIN_STRIDE, UNIT, WqeOpcode};
use mthca_abi::card::{Number, tavor};
use zerocopy::big_endian::U32;
use zerocopy::transmute;

use crate::platform::{DmaMemory, DoorbellPage};
use crate::rig::{Generation, Kind, Shape, segment};

const LINK_SIZE: usize = offset_of!(Link, size);

pub struct WorkQueue {
    shape: Shape,
    pub wqes: Arc<DmaMemory>,
    pub record: Arc<DmaMemory>,
    doorbells: DoorbellPage,
    /// The requests that it has run, and those that doorbells have told it of.
    fetched: u32,
    announced: u32,
    /// The address of the next WQE.
    next: usize,
}

impl WorkQueue {
    pub fn new(shape: Shape, doorbells: DoorbellPage) -> Self {
        let wqes = DmaMemory::new(shape.wqes() as usize * MIN_STRIDE);
        let record = DmaMemory::new(size_of::<Record>());
        Self { shape, wqes, record, doorbells, fetched: 0, announced: 0, next: 0 }
    }

    /// Runs the next request if it has been told of it in the usual way.
    pub fn run(&mut self) -> Option<Cqe> {
        self.is_told().then(|| self.fetch())
    }

    /// Mem-free: runs the next request as soon as the record counts it.
    pub fn follow_record(&mut self) -> Option<Cqe> {
        (self.counted() > self.fetched).then(|| self.fetch())
    }

    /// Runs the next request as soon as its link shows, which only the first lap can tell.
    pub fn follow_link(&mut self) -> Option<Cqe> {
        let previous = (self.next + self.wqes.len() - MIN_STRIDE) % self.wqes.len();
        let size: LinkSize = self.wqes.read_first(previous + LINK_SIZE);
        let shows =
            if self.shape.kind == Kind::Shared { size.doorbell() } else { size.units() > 0 };
        shows.then(|| {
            let next: LinkNext = self.wqes.read(previous);
            assert!(self.shape.kind == Kind::Shared || next.address() as usize == self.next);
            assert!(self.shape.kind != Kind::Send || next.opcode() == WqeOpcode::Send);
            self.fetch()
        })
    }

    /// Runs a batch of two, of which the first is unsignalled.
    pub fn run_two(&mut self) -> Option<Cqe> {
        self.run().map(|_| self.run().expect("half a batch"))
    }

    /// Fails the next request. Tavor's CQE stands for all that it has been told of.
    pub fn fail(&mut self) -> Option<Cqe> {
        let (mut cqe, mut doorbells) = (self.run()?, 0u16);
        let Shape { generation, kind, .. } = self.shape;
        if generation == Generation::Tavor && kind != Kind::Shared {
            loop {
                let takes_credit = kind == Kind::Receive || self.announced == self.fetched;
                let Some(_) = self.run() else { break };
                doorbells += u16::from(takes_credit);
            }
        }
        cqe.opcode = if kind == Kind::Send { OPCODE_SEND_ERROR } else { OPCODE_RECEIVE_ERROR };
        cqe.immediate = transmute!(ErrorDetail {
            syndrome: Syndrome::Flushed,
            vendor_code: 0,
            doorbell_count: doorbells.into()
        });
        Some(cqe)
    }

    /// The CQE of the next WQE in memory.
    pub(super) fn invent(&mut self) -> Cqe {
        let wqe = (self.next as u32).into();
        self.fetched += 1;
        self.next = (self.next + MIN_STRIDE) % self.wqes.len();
        let flags = if self.shape.kind == Kind::Send { IS_SEND } else { 0 };
        Cqe {
            qp: Number::of(self.shape.qp),
            wqe,
            byte_count: self.fetched.into(),
            flags,
            ..Cqe::default()
        }
    }

    fn counted(&self) -> u32 {
        self.record.read_first::<U32>(0).get()
    }

    fn is_told(&mut self) -> bool {
        if self.shape.generation == Generation::MemFree && self.shape.kind != Kind::Send {
            return self.counted() > self.fetched;
        }
        while self.announced <= self.fetched {
            let Some(doorbell) = self.doorbells.take() else { return false };
            self.announced += self.count(doorbell);
        }
        true
    }

    /// The requests that a doorbell announces.
    fn count(&self, doorbell: u64) -> u32 {
        let (first, count) = match (self.shape.generation, self.shape.kind) {
            (Generation::MemFree, _) => {
                let SendDoorbell { batch, .. } = transmute!(doorbell);
                let (first, count) = (u32::from(batch.first()), u32::from(batch.count()));
                assert!(self.counted() >= first + count, "the doorbell overtook its record");
                (first % self.shape.wqes() * MIN_STRIDE as u32, count)
            }
            (Generation::Tavor, Kind::Send) => {
                let tavor::SendDoorbell { first, .. } = transmute!(doorbell);
                (first.address(), 1)
            }
            (Generation::Tavor, _) => {
                let tavor::ReceiveDoorbell { first, queue } = transmute!(doorbell);
                (first.address(), queue.count().into())
            }
        };
        assert!(self.announced < self.fetched || first as usize == self.next, "the wrong WQE");
        count
    }

    fn fetch(&mut self) -> Cqe {
        let address = self.next;
        let found: DataSegment = self.wqes.read(address + UNIT);
        assert_eq!(found, segment(self.fetched), "a half-written WQE");
        let cqe = self.invent();
        match (self.shape.generation, self.shape.kind) {
            (_, Kind::Shared) => self.next = self.wqes.read::<LinkNext>(address).address() as usize,
            // A batch runs to a link that is empty or wants a doorbell.
            (Generation::Tavor, Kind::Send) => {
                let size: LinkSize = self.wqes.read_first(address + LINK_SIZE);
                self.announced += u32::from(size.units() > 0 && !size.doorbell());
            }
            _ => {}
        }
        cqe
    }
}

//! Shared receive queues. Their WQEs are found by following links, never by counting slots.

use std::collections::VecDeque;

use mthca_abi::card::doorbell::RecordKind;
use mthca_abi::card::eq::EventType;
use mthca_abi::card::srq::{SrqContext, TavorSrqContext};
use mthca_abi::card::tavor::RECEIVE_LINK_BIT;
use mthca_abi::card::wqe::{MIN_STRIDE, UNIT};
use zerocopy::{IntoBytes, transmute};

use super::Core;
use super::eq::queue_event;
use super::memory::Memory;
use super::records::RecordSlot;
use super::wqe::{ReceiveWork, WqeSource};
use crate::violation::Checked;

/// The mailbox of either generation. The table holds its first 32 bytes.
pub(super) type Mailbox = [u8; size_of::<SrqContext>()];
type Entry = [u8; size_of::<TavorSrqContext>()];

fn entry(mailbox: Mailbox) -> Entry {
    let [first, second, _]: [[u8; 16]; 3] = transmute!(mailbox);
    transmute!([first, second])
}

enum Supply {
    /// Mem-free: the record counts WQEs, and each is read when it is needed.
    Recorded { record: RecordSlot, depth: u32, taken: u16 },
    /// Tavor: WQEs are read at their doorbell.
    Rung(VecDeque<ReceiveWork>),
}

pub(super) struct SharedQueue {
    number: u32,
    context: Mailbox,
    uar: u32,
    wqes: WqeSource,
    wqe_size: usize,
    supply: Supply,
    /// Where the last WQE that was read leads. Tavor learns the first address from a doorbell.
    next: Option<u32>,
    limit: u16,
    pub failed: bool,
    pub users: u32,
}

impl SharedQueue {
    fn new(memory: &Memory, number: u32, context: Mailbox) -> Checked<Self> {
        let (uar, wqes, wqe_size, supply, next);
        if memory.spec.is_tavor() {
            let given: TavorSrqContext = transmute!(entry(context));
            let (high, key) = (given.wqe_base_high.get(), given.key.get());
            (uar, wqes) = (given.uar.value(), WqeSource { high, key, pd: given.pd.value() });
            wqe_size = given.units.get() as usize * UNIT;
            let fits = (UNIT..=memory.spec.limits().max_wqe_size).contains(&wqe_size);
            require!(fits, BadParameter, "WQEs of {wqe_size} bytes");
            (supply, next) = (Supply::Rung(VecDeque::new()), None);
        } else {
            let given: SrqContext = transmute!(context);
            let (start, key, identity) = (given.start.get(), given.key.get(), given.identity);
            let high = (start >> 32) as u32;
            (uar, wqes) = (given.shape.uar(), WqeSource { high, key, pd: given.pd.value() });
            wqe_size = UNIT << given.shape.stride();
            let valid =
                identity.number() == number && identity.state() == 0 && wqe_size >= MIN_STRIDE;
            require!(valid, BadParameter, "{identity:?} and {:?}", given.shape);
            let record = RecordSlot::new(
                memory,
                uar,
                given.record.get(),
                RecordKind::SharedReceive,
                number,
            )?;
            supply = Supply::Recorded { record, depth: 1 << identity.log_depth(), taken: 0 };
            next = Some(start as u32);
        }
        memory.tables.uars.require_usable(uar)?;
        memory.spec.require_usable_pd(wqes.pd)?;
        Ok(Self {
            number,
            context,
            uar,
            wqes,
            wqe_size,
            supply,
            next,
            limit: 0,
            failed: false,
            users: 0,
        })
    }

    pub fn pd(&self) -> u32 {
        self.wqes.pd
    }

    fn records(&self) -> &[RecordSlot] {
        match &self.supply {
            Supply::Recorded { record, .. } => std::slice::from_ref(record),
            Supply::Rung(_) => &[],
        }
    }

    fn posted(&self, memory: &Memory) -> Checked<u32> {
        match &self.supply {
            Supply::Recorded { record, depth, taken } => {
                let posted =
                    (record.read(memory)?.counter.get() as u16).wrapping_sub(*taken).into();
                require!(
                    posted < *depth,
                    WorkQueueOverflow,
                    "{posted} receives in an SRQ of {depth}"
                );
                Ok(posted)
            }
            Supply::Rung(works) => Ok(works.len() as u32),
        }
    }

    /// A posted WQE always leads somewhere, as one stays unposted.
    fn fetch(&mut self, memory: &Memory, address: u32) -> Checked<ReceiveWork> {
        let (work, link) = self.wqes.receive(memory, address, self.wqe_size)?;
        let linked =
            link.next.into_bits().get() & RECEIVE_LINK_BIT != 0 && link.next.address() != address;
        require!(linked, WqeLink, "the shared receive at {address:#x} has {link:?}");
        self.next = Some(link.next.address());
        Ok(work)
    }

    fn take(&mut self, memory: &Memory) -> Checked<Option<ReceiveWork>> {
        let any = self.posted(memory)? > 0;
        match (&mut self.supply, self.next) {
            (Supply::Rung(works), _) => Ok(works.pop_front()),
            (Supply::Recorded { taken, .. }, Some(next)) if any => {
                *taken = taken.wrapping_add(1);
                self.fetch(memory, next).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn snapshot(&self, memory: &Memory) -> Mailbox {
        // libmthca fills in the record's owner after the queue is created.
        let (limit, posted) = (self.limit.into(), (self.posted(memory).unwrap_or(0) as u16).into());
        if let Supply::Recorded { taken, .. } = self.supply {
            let given: SrqContext = transmute!(self.context);
            return transmute!(SrqContext { limit, posted, counter: taken.into(), ..given });
        }
        let given: TavorSrqContext = transmute!(entry(self.context));
        let mut mailbox = [0; _];
        let context = TavorSrqContext { limit, posted, ..given };
        mailbox[..size_of::<Entry>()].copy_from_slice(context.as_bytes());
        mailbox
    }
}

impl Core {
    /// SW2HW_SRQ.
    pub(super) fn add_srq(&mut self, number: u32, context: Mailbox) -> Checked {
        let memory = &mut self.memory;
        require!(memory.spec.has_srqs(), NotModelled, "this firmware has no SRQs");
        memory.tables.srqs.require_usable(number)?;
        require!(self.srqs.get(number).is_none(), ResourceState, "SRQ {number} is in use");
        let home = memory.tables.srqs.entry(number);
        memory.icm.require_mapped("the SRQ's context", &home)?;
        let srq = SharedQueue::new(memory, number, context)?;
        memory.store(home.start, &entry(context))?;
        self.records.claim(memory, srq.records())?;
        memory.icm.pin(&home);
        self.srqs.insert(number, srq);
        Ok(())
    }

    pub(super) fn srq_mut(&mut self, number: u32) -> Checked<&mut SharedQueue> {
        self.srqs.get_mut(number).ok_or_else(|| missing(number))
    }

    /// QUERY_SRQ.
    pub(super) fn query_srq(&self, number: u32) -> Checked<Mailbox> {
        let srq = self.srqs.get(number).ok_or_else(|| missing(number))?;
        self.memory.verify(self.memory.tables.srqs.entry(number).start, &entry(srq.context))?;
        Ok(srq.snapshot(&self.memory))
    }

    /// HW2SW_SRQ.
    pub(super) fn remove_srq(&mut self, number: u32) -> Checked<Mailbox> {
        require!(self.srq_mut(number)?.users == 0, ResourceInUse, "a QP still uses SRQ {number}");
        let context = self.query_srq(number)?;
        if let Some(srq) = self.srqs.remove(number) {
            self.records.release(&mut self.memory, srq.records());
            self.memory.icm.unpin(&self.memory.tables.srqs.entry(number));
        }
        Ok(context)
    }

    /// ARM_SRQ.
    pub(super) fn arm_srq(&mut self, number: u32, limit: u64) -> Checked {
        let limit = limit.try_into().map_err(|_| breach!(BadParameter, "a limit of {limit}"))?;
        self.srq_mut(number)?.limit = limit;
        Ok(())
    }

    /// Returns whether there is such a queue.
    pub fn fail_srq(&mut self, number: u32) -> bool {
        let Some(srq) = self.srqs.get_mut(number) else { return false };
        if !std::mem::replace(&mut srq.failed, true) {
            self.post_event(queue_event(EventType::SrqFatal, number, 0));
        }
        true
    }

    pub(super) fn ring_srq(&mut self, uar: u32, number: u32, first: u32, count: u32) -> Checked {
        let Some(srq) = self.srqs.get_mut(number).filter(|srq| srq.uar == uar) else {
            return Err(breach!(DoorbellTarget, "UAR {uar} has no SRQ {number}"));
        };
        let expected = srq.next.unwrap_or(first);
        require!(first == expected, DoorbellMismatch, "SRQ {number} is linked to {expected:#x}");
        let held = srq.posted(&self.memory)? + count;
        let fits = held < 1 << self.memory.spec.limits().log_max_depth;
        require!(fits, WorkQueueOverflow, "{held} receives in SRQ {number}");
        for _ in 0..count {
            let work = srq.fetch(&self.memory, srq.next.unwrap_or(first))?;
            if let Supply::Rung(works) = &mut srq.supply {
                works.push_back(work);
            }
        }
        Ok(())
    }

    pub(super) fn take_shared_receive(&mut self, number: u32) -> Checked<Option<ReceiveWork>> {
        let srq = self.srqs.get_mut(number).ok_or_else(|| missing(number))?;
        let work = srq.take(&self.memory)?;
        if work.is_some() && srq.limit > 0 && srq.posted(&self.memory)? < srq.limit.into() {
            srq.limit = 0;
            let event = queue_event(EventType::SrqLimit, srq.number, 0);
            self.post_event(event);
        }
        Ok(work)
    }
}

fn missing(number: u32) -> crate::violation::Breach {
    breach!(ResourceState, "SRQ {number} does not exist")
}

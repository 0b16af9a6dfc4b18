//! Finding send WQEs: doorbells, the record and links. WQEs are copied as soon as they are found.
//!
//! On a mem-free card the newest WQE still holds the link of the ring's last lap, so only a
//! doorbell's count or the record says how far the chain is valid. Tavor knows of no ring: it
//! follows links from each doorbell to one that is empty or is marked as the next doorbell's.

use std::collections::VecDeque;

use mthca_abi::card::doorbell::SendDoorbell;
use mthca_abi::card::tavor;
use mthca_abi::card::wqe::{Link, LinkNext, LinkSize, MIN_STRIDE, UNIT};

use super::QueuePair;
use super::send_wqe::SendWork;
use crate::chip::Core;
use crate::chip::memory::Memory;
use crate::chip::records::RecordSlot;
use crate::violation::Checked;

/// Where a mem-free send or receive ring lies.
#[derive(Clone, Copy)]
pub(super) struct WorkRing {
    base: u32,
    pub stride: usize,
    pub depth: u32,
}

impl WorkRing {
    pub fn new(base: u32, stride_code: u8, log_depth: u8) -> Self {
        Self { base, stride: UNIT << stride_code, depth: 1 << log_depth }
    }

    /// The address of the WQE that is posted after `count` others.
    pub fn address(&self, count: u32) -> u32 {
        self.base.wrapping_add((count & (self.depth - 1)) * self.stride as u32)
    }
}

pub(super) struct SendQueue {
    /// None on Tavor.
    ring: Option<(WorkRing, RecordSlot)>,
    /// Free-running counts of WQEs. Either may be ahead of the other.
    announced: u32,
    fetched: u32,
    /// Fetched and not yet complete, oldest first.
    pub works: VecDeque<SendWork>,
}

impl SendQueue {
    pub fn new(ring: Option<(WorkRing, RecordSlot)>) -> Self {
        Self { ring, announced: 0, fetched: 0, works: VecDeque::new() }
    }

    pub fn push(&mut self, work: SendWork) {
        self.fetched = self.fetched.wrapping_add(1);
        self.works.push_back(work);
    }

    pub fn retired(&self) -> u32 {
        self.fetched.wrapping_sub(self.works.len() as u32)
    }

    /// How many WQEs the record counts beyond those fetched.
    fn recorded(&self, memory: &Memory) -> Checked<u32> {
        let Some((ring, record)) = &self.ring else { return Ok(0) };
        // The doorbell says as much, so a card need not read it.
        let counter = memory.bus.uncounted(|| record.read(memory))?.counter.get();
        let ahead = (counter as u16).wrapping_sub(self.fetched as u16);
        require!(ahead.cast_signed() >= 0, RecordBehindDoorbell, "it went back to {counter}");
        let (held, depth) = (self.works.len() as u32 + u32::from(ahead), ring.depth);
        require!(held <= depth, WorkQueueOverflow, "{held} sends in a ring of {depth}");
        Ok(ahead.into())
    }
}

fn address_of(work: &SendWork) -> u32 {
    work.wqe - work.wqe % MIN_STRIDE as u32
}

impl QueuePair {
    /// A mem-free card's doorbell.
    pub(super) fn fetch_announced(&mut self, core: &mut Core, doorbell: SendDoorbell) -> Checked {
        let (batch, sends) = (doorbell.batch, &mut self.sends);
        let (first, count) = (sends.announced, u32::from(batch.count()));
        let in_step = count > 0 && batch.first() == first as u16;
        require!(in_step, DoorbellSequence, "{batch:?} after {} WQEs", first as u16);
        sends.announced = first.wrapping_add(count);
        let Ok(missing) = u32::try_from(sends.announced.wrapping_sub(sends.fetched).cast_signed())
        else {
            return Ok(());
        };
        let recorded = sends.recorded(&core.memory)?;
        require!(recorded >= missing, RecordBehindDoorbell, "by {} WQEs", missing - recorded);

        if let Some((ring, _)) = sends.ring
            && sends.fetched == first
        {
            let link = self.wqes().link(&core.memory, ring.address(first.wrapping_sub(1)))?;
            let linked = (link.next.opcode(), link.size.units(), link.size.fence());
            let rung = (batch.opcode(), doorbell.queue.units(), batch.fence());
            require!(linked == rung, DoorbellMismatch, "{doorbell:?} against {link:?}");
        }
        self.fetch_from_ring(core, missing)
    }

    /// A card that is working on a queue may go by the record without waiting for the doorbell.
    pub(super) fn fetch_ahead(&mut self, core: &mut Core) {
        if core.rng.bool() {
            let recorded = self.sends.recorded(&core.memory);
            if let Err(breach) = recorded.and_then(|count| self.fetch_from_ring(core, count)) {
                self.report(core, breach);
            }
        }
    }

    fn fetch_from_ring(&mut self, core: &mut Core, count: u32) -> Checked {
        let Some((ring, _)) = self.sends.ring else { return Ok(()) };
        for _ in 0..count {
            let (fetched, wqes) = (self.sends.fetched, self.wqes());
            let mut link = wqes.link(&core.memory, ring.address(fetched.wrapping_sub(1)))?;
            let address = ring.address(fetched);
            let valid = link.next.address() == address
                && link.size.doorbell()
                && usize::from(link.size.units()) * UNIT <= ring.stride;
            let verdict = if valid { Ok(()) } else { Err(breach!(WqeLink, "{link:?}")) };
            link.next = LinkNext::to(address, link.next.opcode());
            self.fetch(core, link, verdict);
        }
        Ok(())
    }

    /// Tavor's doorbell.
    pub(super) fn fetch_chain(
        &mut self,
        core: &mut Core,
        doorbell: tavor::SendDoorbell,
    ) -> Checked {
        let (first, wqes) = (doorbell.first, self.wqes());
        let size = LinkSize::new().with_units(doorbell.queue.units()).with_fence(first.fence());
        let mut link = Link {
            next: LinkNext::to(first.address(), first.opcode()),
            size: size.with_doorbell(true),
        };
        // A completed WQE may have been reused, but the card can still be following an open one.
        if let Some(last) = self.sends.works.back() {
            let linked = wqes.link(&core.memory, address_of(last))?;
            require!(linked == link, DoorbellMismatch, "{doorbell:?} against {linked:?}");
        }
        loop {
            let (address, works) = (link.next.address(), &self.sends.works);
            let lapped = works.front().is_some_and(|oldest| address_of(oldest) == address);
            let fits = !lapped && works.len() < 1 << core.memory.spec.limits().log_max_depth;
            require!(fits, WorkQueueOverflow, "the chain leads to {address:#x} again");
            self.fetch(core, link, Ok(()));
            link = wqes.link(&core.memory, address)?;
            if link.size.units() == 0 || link.size.doorbell() {
                return Ok(());
            }
        }
    }
}

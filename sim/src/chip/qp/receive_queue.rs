//! Where a queue pair's receives come from.

use std::collections::VecDeque;

use mthca_abi::card::cq::{Cqe, Source, Syndrome};
use mthca_abi::card::qp::QpState;
use mthca_abi::card::tavor::{FirstReceive, RECEIVE_LINK_BIT};
use mthca_abi::card::wqe::UNIT;

use super::QueuePair;
use super::send_queue::WorkRing;
use crate::chip::Core;
use crate::chip::records::RecordSlot;
use crate::chip::wqe::ReceiveWork;
use crate::packet::Headers;
use crate::violation::Checked;

pub(super) enum ReceiveQueue {
    /// Mem-free: only the record announces a WQE, which is read when it is needed.
    Ring { ring: WorkRing, record: RecordSlot, taken: u16 },
    /// Tavor: WQEs are read at their doorbell.
    Rung(VecDeque<ReceiveWork>),
    /// The number of a shared receive queue.
    Shared(u32),
}

impl ReceiveQueue {
    /// How an error completion names a WQE, which some firmware gets wrong.
    pub fn name_in_error(&self, core: &Core, wqe: u32) -> u32 {
        match self {
            Self::Ring { ring, .. }
                if core.memory.spec.misreports_last_receive()
                    && wqe == ring.address(ring.depth - 1) =>
            {
                ring.address(0).wrapping_sub(1)
            }
            _ => wqe,
        }
    }
}

impl QueuePair {
    /// The receive in use, or else the oldest posted one. A broken ring dooms the queue pair.
    pub(super) fn claim_receive(&mut self, core: &mut Core) -> Option<&ReceiveWork> {
        if self.current_receive.is_none() {
            self.current_receive = self.take_receive(core).unwrap_or_else(|breach| {
                self.report(core, breach);
                self.doomed = true;
                None
            });
        }
        self.current_receive.as_ref()
    }

    fn take_receive(&mut self, core: &mut Core) -> Checked<Option<ReceiveWork>> {
        let wqes = self.wqes();
        let (ring, record, taken) = match &mut self.receives {
            ReceiveQueue::Ring { ring, record, taken } => (ring, record, taken),
            ReceiveQueue::Rung(works) => return Ok(works.pop_front()),
            ReceiveQueue::Shared(number) if core.srq_mut(*number)?.failed => {
                self.doomed = true;
                return Ok(None);
            }
            ReceiveQueue::Shared(number) => return core.take_shared_receive(*number),
        };
        let posted = (record.read(&core.memory)?.counter.get() as u16).wrapping_sub(*taken);
        if posted == 0 {
            return Ok(None);
        }
        let depth = ring.depth;
        require!(
            u32::from(posted) <= depth,
            WorkQueueOverflow,
            "{posted} receives in a ring of {depth}"
        );

        // libmthca fills more segments than its links count, so the stride bounds the list.
        let address = ring.address((*taken).into());
        let (work, link) = wqes.receive(&core.memory, address, ring.stride)?;
        let chained = link.next.address() == ring.address(u32::from(*taken) + 1);
        let sized = (UNIT..=ring.stride).contains(&(usize::from(link.size.units()) * UNIT));
        require!(chained && sized, WqeLink, "the receive at {address:#x} has {link:?}");
        *taken = taken.wrapping_add(1);
        Ok(Some(work))
    }

    /// Tavor's receive doorbell.
    pub fn ring_receive(&mut self, core: &mut Core, first: FirstReceive, count: u32) -> Checked {
        let wqes = self.wqes();
        let ReceiveQueue::Rung(works) = &mut self.receives else {
            return Err(breach!(DoorbellTarget, "it receives from an SRQ"));
        };
        let (mut address, mut units) = (first.address(), first.units());
        for _ in 0..count {
            require!(
                units > 0,
                WqeLink,
                "the chain ends before the {count} receives of its doorbell"
            );
            let (work, link) = wqes.receive(&core.memory, address, usize::from(units) * UNIT)?;
            let marked =
                link.next.into_bits().get() & RECEIVE_LINK_BIT != 0 && link.size.doorbell();
            require!(marked, WqeLink, "the receive at {address:#x} has {link:?}");
            let lapped = works.front().is_some_and(|oldest| oldest.wqe >> 6 == work.wqe >> 6);
            let fits = !lapped && works.len() < 1 << core.memory.spec.limits().log_max_depth;
            require!(fits, WorkQueueOverflow, "the receive at {address:#x} is posted already");
            works.push_back(work);
            (address, units) = (link.next.address(), link.size.units());
        }
        if self.state() == QpState::Error {
            self.flush_receives(core, Syndrome::Flushed);
        }
        Ok(())
    }

    /// Completes the receive in use, given its last packet.
    pub(super) fn complete_receive(
        &mut self,
        core: &mut Core,
        last: &Headers,
        len: u64,
        pkey_index: u8,
    ) {
        let Some(work) = self.current_receive.take() else { return };
        let route = last.lrh.route;
        let cqe = Cqe {
            remote_qp: last.deth.map_or(self.context.remote_qp, |deth| deth.source_qp),
            source: Source::new()
                .with_lid(last.lrh.source.lid())
                .with_path_bits(core.ports[self.port()].path_bits(route.destination_lid()))
                .with_has_grh(last.grh.is_some())
                .with_service_level(route.service_level()),
            immediate: last.immediate.unwrap_or((u32::from(pkey_index) << 16).into()),
            byte_count: (len as u32).into(),
            wqe: work.wqe.into(),
            opcode: last.bth.operation.opcode().0,
            ..Cqe::default()
        };
        self.complete(core, cqe, last.bth.operation.solicited());
    }
}

//! Fetching receive WQEs, which only the record announces.

use mthca_abi::card::cq::{Cqe, Source};
use mthca_abi::card::wqe::{DataSegment, END_OF_LIST_KEY, Link, UNIT};
use zerocopy::FromBytes;

use super::QueuePair;
use super::scatter::{Piece, ScatterList};
use super::send_queue::{WorkRing, read_wqe};
use crate::chip::Core;
use crate::chip::limits::MAX_WQE_SIZE;
use crate::chip::records::RecordSlot;
use crate::packet::Headers;
use crate::violation::Checked;

pub(super) struct ReceiveQueue {
    pub ring: WorkRing,
    pub record: RecordSlot,
    /// WQEs taken so far, wrapping as the record does.
    pub taken: u16,
}

pub(super) struct ReceiveWork {
    pub address: u32,
    pub data: ScatterList,
}

impl QueuePair {
    /// The oldest posted receive. A ring that makes no sense dooms the queue pair.
    pub(super) fn take_receive(&mut self, core: &mut Core) -> Option<ReceiveWork> {
        self.fetch_receive(core).unwrap_or_else(|breach| {
            self.report(core, breach);
            self.doomed = true;
            None
        })
    }

    fn fetch_receive(&mut self, core: &Core) -> Checked<Option<ReceiveWork>> {
        let ReceiveQueue { ring, record, taken } = &mut self.receives;
        let posted = (record.read(&core.memory)?.counter.get() as u16).wrapping_sub(*taken);
        if posted == 0 {
            return Ok(None);
        }
        let depth = ring.depth;
        let fits = u32::from(posted) <= depth;
        require!(fits, WorkQueueOverflow, "{posted} receives in a ring of {depth}");

        // libmthca fills more segments than its links count, so the stride bounds the list.
        let address = ring.address((*taken).into());
        let mut bytes = [0; MAX_WQE_SIZE];
        let bytes = &mut bytes[..ring.stride.min(MAX_WQE_SIZE)];
        read_wqe(&core.memory, &self.context, address, bytes)?;
        let link = Link::read_from_bytes(&bytes[..size_of::<Link>()]).unwrap_or_default();
        let size = usize::from(link.size.units()) * UNIT;
        let chained = link.next.address() == ring.address(u32::from(*taken) + 1);
        let sized = (UNIT..=ring.stride).contains(&size);
        require!(chained && sized, WqeLink, "the receive at {address:#x} has {link:?}");

        let mut data = ScatterList::default();
        for &unit in &bytes.as_chunks::<UNIT>().0[1..] {
            let segment: DataSegment = zerocopy::transmute!(unit);
            if segment.key == END_OF_LIST_KEY {
                break;
            }
            let written = segment != DataSegment::default();
            require!(written, UnterminatedScatterList, "the receive at {address:#x}");
            data.0.push(Piece::of(segment));
        }
        *taken = taken.wrapping_add(1);
        Ok(Some(ReceiveWork { address, data }))
    }

    /// The completion of a receive, given its last packet.
    pub(super) fn receive_cqe(&self, core: &Core, last: &Headers, wqe: u32, len: u64) -> Cqe {
        let route = last.lrh.route;
        Cqe {
            remote_qp: last.deth.map_or(self.context.remote_qp, |deth| deth.source_qp),
            source: Source::new()
                .with_lid(last.lrh.source.lid())
                .with_path_bits(core.ports[self.port()].path_bits(route.destination_lid()))
                .with_has_grh(last.grh.is_some())
                .with_service_level(route.service_level()),
            immediate: last.immediate.unwrap_or_default(),
            byte_count: (len as u32).into(),
            wqe: wqe.into(),
            opcode: last.bth.operation.opcode().0,
            ..Cqe::default()
        }
    }
}

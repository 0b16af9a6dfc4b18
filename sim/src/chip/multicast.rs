//! The multicast group table, which lives with the other contexts.

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::multicast::{GroupHeader, Member};
use zerocopy::transmute;

use super::memory::Memory;
use crate::violation::Checked;

/// The real hash is unknown. This one has so few values that chains form at once.
const HASHES: u32 = 3;
const CHUNK: usize = size_of::<GroupHeader>();

fn header(entry: &[u8]) -> GroupHeader {
    transmute!(entry.as_chunks::<CHUNK>().0[0])
}

impl Memory {
    /// MGID_HASH.
    pub(super) fn group_hash(&self, gid: [u8; 16]) -> u32 {
        let sum: u32 = gid.into_iter().map(u32::from).sum();
        sum % HASHES * self.tables.multicast_hashes / HASHES
    }

    /// READ_MGM.
    pub(super) fn read_group(&self, index: u32) -> Checked<Vec<u8>> {
        self.tables.multicast.require_usable(index)?;
        let chunks = self.tables.multicast.entry(index).step_by(CHUNK);
        Ok(chunks.map(|at| self.load::<[u8; CHUNK]>(at)).collect::<Checked<Vec<_>>>()?.concat())
    }

    /// WRITE_MGM.
    pub(super) fn write_group(&self, index: u32, mailbox: &[u8; PAGE_SIZE]) -> Checked {
        let table = &self.tables.multicast;
        table.require_usable(index)?;
        let next = header(mailbox).next.index();
        let in_upper_half =
            next >= self.tables.multicast_hashes && table.require_usable(next).is_ok();
        let valid = next == 0 || in_upper_half && next != index;
        require!(valid, MulticastChain, "entry {index} leads to {next}");
        let mut chunks = table.entry(index).step_by(CHUNK).zip(mailbox.as_chunks::<CHUNK>().0);
        chunks.try_for_each(|(at, chunk)| self.store(at, chunk))
    }

    /// The QPs that are attached to a group.
    pub(super) fn group_members(&self, gid: [u8; 16]) -> Checked<Vec<u32>> {
        let mut index = self.group_hash(gid);
        for _ in 0..=u16::MAX {
            let entry = self.read_group(index)?;
            if header(&entry).gid == gid {
                let members = entry[CHUNK..].as_chunks::<4>().0.iter();
                let members = members.map(|&bytes| -> Member { transmute!(bytes) });
                return Ok(members.take_while(Member::present).map(|member| member.qp()).collect());
            }
            index = header(&entry).next.index();
            if index == 0 {
                return Ok(Vec::new());
            }
        }
        Err(breach!(MulticastChain, "the chain through entry {index} is a loop"))
    }
}

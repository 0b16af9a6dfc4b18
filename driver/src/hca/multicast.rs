//! The multicast table: which queue pairs get the datagrams of which groups.
//!
//! Firmware hashes a group to an entry in the table's low half, and groups that collide are chained
//! through the high half. We keep the table's contents ourselves, and only ever write it.

use std::collections::HashMap;
use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};

use mthca_abi::card::multicast::{GroupHeader, GroupLink, Member};
use mthca_firmware_cmds::commands::{HashGroup, WriteGroup};
use zerocopy::{Immutable, IntoBytes};

use super::Hca;
use super::ids::{Id, IdTable};
use super::profile::{MULTICAST_ENTRY_SIZE, Profile};
use crate::error::{Error, Fault, Result};
use crate::platform::sync::lock;

pub const MEMBERS_PER_GROUP: usize =
    (MULTICAST_ENTRY_SIZE - size_of::<GroupHeader>()) / size_of::<Member>();

pub struct MulticastTable {
    /// The chain of each hash.
    chains: Mutex<HashMap<u32, Vec<Group>>>,
    overflow: Arc<IdTable>,
}

struct Group {
    gid: Ipv6Addr,
    members: Vec<u32>,
    /// `None` for the first of a chain, whose entry is the hash's.
    overflow: Option<Id>,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct TableEntry {
    header: GroupHeader,
    members: [Member; MEMBERS_PER_GROUP],
}

/// One chain, while the table is locked.
struct Chain<'a> {
    hash: u32,
    groups: &'a mut Vec<Group>,
    hca: &'a Hca,
}

impl MulticastTable {
    pub fn new(profile: &Profile) -> Self {
        let entries = profile.multicast.entries;
        let overflow =
            IdTable::untagged("entries for colliding multicast groups", entries / 2..entries);
        Self { chains: Mutex::default(), overflow }
    }
}

impl Hca {
    /// Attaching twice is the same as once.
    pub fn attach(&self, gid: Ipv6Addr, qp: u32) -> Result<()> {
        self.with_chain(gid, |mut chain, place| match place {
            Some(place) => chain.add_member(place, qp),
            None => chain.add_group(gid, qp),
        })
    }

    /// If the table cannot be written the card is stopped, as it would go on filling the queue
    /// pair's receives, or those of the next to have its number.
    pub fn detach(&self, gid: Ipv6Addr, qp: u32) -> Result<()> {
        let detached = self.with_chain(gid, |mut chain, place| {
            place.map_or(Ok(()), |place| chain.remove(place, qp))
        });
        if let Err(Error::Command(error)) = detached {
            self.firmware.stop(Fault::Command(error));
        }
        detached
    }

    fn with_chain(
        &self,
        gid: Ipv6Addr,
        change: impl FnOnce(Chain<'_>, Option<usize>) -> Result<()>,
    ) -> Result<()> {
        let hash = u32::from(self.firmware.run(&HashGroup { gid: &gid.octets() })? as u16);
        if hash >= self.profile.multicast.entries / 2 {
            return Err(Error::BadFirmwareReply("multicast hash"));
        }
        let mut chains = lock(&self.multicast.chains);
        let groups = chains.entry(hash).or_default();
        let place = groups.iter().position(|group| group.gid == gid);
        change(Chain { hash, groups, hca: self }, place)
    }
}

impl Chain<'_> {
    fn add_member(&mut self, place: usize, qp: u32) -> Result<()> {
        let members = &mut self.groups[place].members;
        if members.contains(&qp) {
            return Ok(());
        }
        if members.len() == MEMBERS_PER_GROUP {
            let total = MEMBERS_PER_GROUP as u64;
            return Err(Error::Exhausted {
                what: "places in the multicast group",
                needed: 1,
                free: 0,
                total,
            });
        }
        members.push(qp);
        self.write(place).inspect_err(|_| _ = self.groups[place].members.pop())
    }

    fn add_group(&mut self, gid: Ipv6Addr, qp: u32) -> Result<()> {
        let place = self.groups.len();
        let overflow = (place > 0).then(|| self.hca.multicast.overflow.allocate()).transpose()?;
        self.groups.push(Group { gid, members: vec![qp], overflow });
        // The entry is whole before anything leads to it.
        let linked =
            self.write(place).and_then(|()| place.checked_sub(1).map_or(Ok(()), |p| self.write(p)));
        linked.inspect_err(|_| _ = self.groups.pop())
    }

    fn remove(&mut self, place: usize, qp: u32) -> Result<()> {
        self.groups[place].members.retain(|&member| member != qp);
        if !self.groups[place].members.is_empty() {
            return self.write(place);
        }
        // Its entry stays taken until nothing leads to it.
        let _removed = self.groups.remove(place);
        // The next group, if there is one, moves up into the hash's own entry.
        let _vacated = self.groups.first_mut().and_then(|first| first.overflow.take());
        self.write(place.saturating_sub(1))
    }

    fn write(&self, place: usize) -> Result<()> {
        let index_of = |group: &Group| group.overflow.as_ref().map_or(self.hash, Id::number);
        let group = self.groups.get(place);
        let mut entry = TableEntry {
            header: GroupHeader::default(),
            members: [Member::new(); MEMBERS_PER_GROUP],
        };
        if let Some(group) = group {
            entry.header.gid = group.gid.octets();
            entry.header.next =
                GroupLink::new().with_index(self.groups.get(place + 1).map_or(0, index_of));
            for (member, &qp) in entry.members.iter_mut().zip(&group.members) {
                *member = Member::new().with_qp(qp).with_present(true);
            }
        }
        self.hca
            .firmware
            .run(&WriteGroup { index: group.map_or(self.hash, index_of), entry: entry.as_bytes() })
    }
}

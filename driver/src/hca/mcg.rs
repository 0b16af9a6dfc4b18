//! The multicast group table (MGM), which says which QPs get the datagrams of which groups.
//!
//! Firmware hashes a group's MGID to an entry in the table's lower half. Groups whose hashes
//! collide are chained through the upper half. The driver keeps a copy of the table's contents, so
//! it never needs READ_MGM.
//!
//! An entry is `mgm_entry` in the PRMs. Linux's counterparts are `find_mgm` and
//! `mthca_multicast_attach`.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};

use mthca_abi::card::multicast::{MgmHeader, MgmNext, MgmQp};
use mthca_firmware_cmds::commands::{MgidHash, WriteMgm};
use zerocopy::{Immutable, IntoBytes};

use super::Hca;
use super::ids::{Id, IdTable};
use super::profile::{MGM_ENTRY_SIZE, Profile};
use crate::error::{Error, Fault, Result};
use crate::platform::sync::lock;

pub const QPS_PER_MGM: usize = (MGM_ENTRY_SIZE - size_of::<MgmHeader>()) / size_of::<MgmQp>();

pub struct McgTable {
    /// For each hash, the groups that have it.
    chains: Mutex<HashMap<u32, ChainedGroups>>,
    /// Allocates the entries of the table's upper half.
    overflow: Arc<IdTable>,
}

/// The groups that share one hash. A group's position grows along the chain, and never changes.
#[derive(Default)]
struct ChainedGroups {
    by_position: BTreeMap<u64, Mcg>,
    positions: HashMap<Ipv6Addr, u64>,
}

/// One multicast group.
struct Mcg {
    mgid: Ipv6Addr,
    /// The QPNs that are attached.
    members: Vec<u32>,
    /// The group's entry in the table's upper half. It is `None` for the first group of a chain,
    /// which has the entry that the hash names.
    overflow: Option<Id>,
}

/// The mailbox of WRITE_MGM.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct MgmEntry {
    header: MgmHeader,
    members: [MgmQp; QPS_PER_MGM],
}

/// One chain, borrowed while the table is locked.
struct Chain<'a> {
    hash: u32,
    groups: &'a mut BTreeMap<u64, Mcg>,
    positions: &'a mut HashMap<Ipv6Addr, u64>,
    hca: &'a Hca,
}

impl McgTable {
    /// The number of groups that have a member.
    pub fn len(&self) -> usize {
        lock(&self.chains).values().map(|chain| chain.positions.len()).sum()
    }

    pub fn new(profile: &Profile) -> Self {
        let entries = profile.mgms.entries;
        let overflow =
            IdTable::untagged("entries for colliding multicast groups", entries / 2..entries);
        Self { chains: Mutex::default(), overflow }
    }
}

impl Hca {
    /// Attaches the QP to the group. Attaching twice is the same as once.
    pub fn attach_multicast(&self, mgid: Ipv6Addr, qpn: u32) -> Result<()> {
        self.with_chain(mgid, |mut chain, position| match position {
            Some(position) => chain.add_member(position, qpn),
            None => chain.add_group(mgid, qpn),
        })
    }

    /// Detaches the QP from the group. If the table cannot be written, the card is stopped, because
    /// it would go on delivering the group's datagrams to this QP, or to the next QP with this
    /// number.
    pub fn detach_multicast(&self, mgid: Ipv6Addr, qpn: u32) -> Result<()> {
        let detached = self.with_chain(mgid, |mut chain, position| {
            position.map_or(Ok(()), |position| chain.remove(position, qpn))
        });
        if let Err(Error::Command(error)) = detached {
            self.firmware.stop(Fault::Command(error));
        }
        detached
    }

    /// Locks the table, and calls `change` with the chain for `mgid` and the group's position in
    /// that chain, if the group exists.
    fn with_chain(
        &self,
        mgid: Ipv6Addr,
        change: impl FnOnce(Chain<'_>, Option<u64>) -> Result<()>,
    ) -> Result<()> {
        let hash = u32::from(self.firmware.run(&MgidHash { mgid: &mgid.octets() })? as u16);
        if hash >= self.profile.mgms.entries / 2 {
            return Err(Error::BadFirmwareReply("multicast hash"));
        }
        let mut chains = lock(&self.mcg_table.chains);
        let ChainedGroups { by_position: groups, positions } = chains.entry(hash).or_default();
        let position = positions.get(&mgid).copied();
        change(Chain { hash, groups, positions, hca: self }, position)
    }
}

impl Chain<'_> {
    fn members(&mut self, position: u64) -> &mut Vec<u32> {
        &mut self.groups.get_mut(&position).expect("each position has a group").members
    }

    fn add_member(&mut self, position: u64, qpn: u32) -> Result<()> {
        let members = self.members(position);
        if members.contains(&qpn) {
            return Ok(());
        }
        if members.len() == QPS_PER_MGM {
            let total = QPS_PER_MGM as u64;
            return Err(Error::Exhausted {
                what: "places in the multicast group",
                needed: 1,
                free: 0,
                total,
            });
        }
        members.push(qpn);
        self.write(position).inspect_err(|_| _ = self.members(position).pop())
    }

    fn add_group(&mut self, mgid: Ipv6Addr, qpn: u32) -> Result<()> {
        let last = self.groups.keys().next_back().copied();
        let position = last.map_or(0, |last| last + 1);
        let overflow = last.map(|_| self.hca.mcg_table.overflow.allocate()).transpose()?;
        self.groups.insert(position, Mcg { mgid, members: vec![qpn], overflow });
        // The new entry is written before its predecessor links to it.
        let linked = self.write(position).and_then(|()| last.map_or(Ok(()), |p| self.write(p)));
        linked.inspect_err(|_| _ = self.groups.pop_last())?;
        self.positions.insert(mgid, position);
        Ok(())
    }

    fn remove(&mut self, position: u64, qpn: u32) -> Result<()> {
        self.members(position).retain(|&member| member != qpn);
        if !self.members(position).is_empty() {
            return self.write(position);
        }
        // The removed group's entry stays allocated until the write below has unlinked it.
        let _removed =
            self.groups.remove(&position).inspect(|old| _ = self.positions.remove(&old.mgid));
        // If the first group was removed, the second moves up into the entry that the hash names.
        let _vacated = self.groups.values_mut().next().and_then(|first| first.overflow.take());
        let before = self.groups.range(..position).next_back();
        self.write(before.or(self.groups.first_key_value()).map_or(0, |(&changed, _)| changed))
    }

    /// Writes the entry of the group at `position` with WRITE_MGM. If the chain is empty, this
    /// clears the entry that the hash names.
    fn write(&self, position: u64) -> Result<()> {
        let index_of = |group: &Mcg| group.overflow.as_ref().map_or(self.hash, Id::number);
        let mut onwards = self.groups.range(position..).map(|(_, group)| group);
        let group = onwards.next();
        let mut entry =
            MgmEntry { header: MgmHeader::default(), members: [MgmQp::new(); QPS_PER_MGM] };
        if let Some(group) = group {
            entry.header.mgid = group.mgid.octets();
            entry.header.next =
                MgmNext::new().with_next_gid_index(onwards.next().map_or(0, index_of));
            for (member, &qpn) in entry.members.iter_mut().zip(&group.members) {
                *member = MgmQp::new().with_qpn(qpn).with_valid(true);
            }
        }
        self.hca
            .firmware
            .run(&WriteMgm { index: group.map_or(self.hash, index_of), entry: entry.as_bytes() })
    }
}

//! The port numbers that identifiers are bound to. The rules are those of Linux's `cma_check_port`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Mutex;

use crate::card::lock;
use crate::export::{Errno, OrErrno};

/// Linux's default for `ip_local_port_range`, from which its rdma_cm picks too.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;

#[derive(Default)]
pub(super) struct Ports(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// The users of each port space and number. No list is empty.
    users: BTreeMap<(u32, u16), Vec<Use>>,
    /// How many ephemeral numbers have been tried, so that a number is not soon used again.
    tried: usize,
}

/// How an identifier is bound.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Use {
    pub is_wildcard: bool,
    /// Identifiers may share a number if all of them have set `RDMA_OPTION_ID_REUSEADDR`.
    pub may_share: bool,
}

/// A port number that is in use until this is dropped.
pub(super) struct PortLease {
    pub number: u16,
    space: u32,
    usage: Use,
    ports: &'static Ports,
}

impl Use {
    fn check_beside(self, others: &[Self]) -> OrErrno {
        match others.iter().find(|other| !(self.may_share && other.may_share)) {
            Some(other) if self.is_wildcard || other.is_wildcard => Err(Errno::ADDRNOTAVAIL),
            Some(_) => Err(Errno::ADDRINUSE),
            None => Ok(()),
        }
    }
}

impl Ports {
    /// Takes a port number of a port space, or for 0 a free one.
    pub fn lease(&'static self, space: u32, wanted: u16, usage: Use) -> Result<PortLease, Errno> {
        let Table { users, tried } = &mut *lock(&self.0);
        let count = EPHEMERAL_PORTS.len();
        let number = match wanted {
            0 => (0..count)
                .map(|_| {
                    *tried += 1;
                    EPHEMERAL_PORTS.start() + (*tried % count) as u16
                })
                .find(|&number| !users.contains_key(&(space, number)))
                .ok_or(Errno::ADDRNOTAVAIL)?,
            _ => wanted,
        };
        let others = users.entry((space, number)).or_default();
        usage.check_beside(others)?;
        others.push(usage);
        Ok(PortLease { number, space, usage, ports: self })
    }
}

impl PortLease {
    /// Allows or forbids sharing the number. It cannot be forbidden while the number is shared.
    pub fn set_sharing(&mut self, may_share: bool) -> OrErrno {
        let (old, new) = (self.usage, Use { may_share, ..self.usage });
        self.usage = self.among_others(|others| {
            let checked = new.check_beside(others);
            others.push(if checked.is_ok() { new } else { old });
            checked.map(|()| new)
        })?;
        Ok(())
    }

    /// Removes this lease from its number's users, and has `change` work on the rest.
    fn among_others<R>(&self, change: impl FnOnce(&mut Vec<Use>) -> R) -> R {
        let (mut table, key) = (lock(&self.ports.0), (self.space, self.number));
        let users = table.users.entry(key).or_default();
        if let Some(index) = users.iter().position(|usage| *usage == self.usage) {
            users.swap_remove(index);
        }
        let result = change(users);
        if users.is_empty() {
            table.users.remove(&key);
        }
        result
    }
}

impl Drop for PortLease {
    fn drop(&mut self) {
        self.among_others(|_| ());
    }
}

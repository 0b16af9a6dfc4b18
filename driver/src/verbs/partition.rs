//! A port's P_Key table, and the rules for choosing an index in it.
//!
//! The low 15 bits of a P_Key name a partition, and the top bit is set for a full member.

use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use mthca_abi::wire::header::{DEFAULT_PKEY, PKEY_FULL_MEMBER};

use super::Port;
use crate::error::{Error, Result};

/// A copy of a port's P_Key table at one moment, with the partition that the application has
/// chosen.
#[derive(Clone)]
pub struct PkeyTable {
    port: u8,
    pkeys: Vec<u16>,
    /// The P_Key that was given to [`Port::set_partition`], if any.
    pub chosen: Option<u16>,
}

impl Port {
    /// Reads the port's P_Key table from the card.
    pub(crate) fn partitions(&self) -> Result<PkeyTable> {
        let chosen = Some(self.chosen_pkey().load(Relaxed)).filter(|&pkey| pkey != 0);
        Ok(PkeyTable { port: self.number(), pkeys: self.pkeys()?, chosen })
    }

    pub(crate) fn choose_partition(&self, pkey: u16) {
        self.chosen_pkey().store(pkey, Relaxed);
    }

    fn chosen_pkey(&self) -> &AtomicU16 {
        &self.context.chosen_pkeys[usize::from(self.number()) - 1]
    }
}

impl PkeyTable {
    /// The P_Key at `index`. Beyond the table it is 0, which is not a valid P_Key.
    pub fn pkey(&self, index: u16) -> u16 {
        self.pkeys.get(usize::from(index)).copied().unwrap_or(0)
    }

    /// The index of the port's entry for the partition of `pkey`. A full member's entry is
    /// preferred, as in Linux's `ib_find_cached_pkey`.
    pub fn index_of(&self, pkey: u16) -> Result<u16> {
        let find =
            |wanted: u16| self.pkeys.iter().position(|&own| own == wanted && is_valid_pkey(own));
        let index = find(pkey | PKEY_FULL_MEMBER).or_else(|| find(pkey & !PKEY_FULL_MEMBER));
        index.map(|index| index as u16).ok_or(Error::NotInPartition { port: self.port, pkey })
    }

    /// The P_Key index of the port's own partition, as [`Port::partition`] defines it. That is the
    /// chosen partition if there is one, then the default partition if the port is a full member of
    /// it, and then the partition of the first valid entry.
    pub fn port_pkey_index(&self) -> Result<u16> {
        let fallback = || match self.pkeys.contains(&DEFAULT_PKEY) {
            true => Some(DEFAULT_PKEY),
            false => self.pkeys.iter().copied().find(|&pkey| is_valid_pkey(pkey)),
        };
        self.index_of(self.chosen.or_else(fallback).unwrap_or(DEFAULT_PKEY))
    }

    /// The P_Key index for a connection to an [`Endpoint`](crate::Endpoint). The two ends of such a
    /// connection negotiate nothing, so the index is 0, as in other verbs programs, unless the
    /// application has chosen a partition or entry 0 is unused.
    pub fn endpoint_pkey_index(&self) -> Result<u16> {
        match self.chosen {
            Some(pkey) => self.index_of(pkey),
            None if is_valid_pkey(self.pkey(0)) => Ok(0),
            None => Ok(self.port_pkey_index().unwrap_or(0)),
        }
    }

    /// Whether the partition of `pkey` may be used: the application has chosen that partition, or
    /// none.
    pub fn allows(&self, pkey: u16) -> bool {
        self.chosen.is_none_or(|chosen| is_same_partition(chosen, pkey))
    }
}

/// Whether `pkey` is a valid P_Key. 0x0000 and 0x8000 are not, and mark unused entries of the
/// table.
pub fn is_valid_pkey(pkey: u16) -> bool {
    pkey & !PKEY_FULL_MEMBER != 0
}

/// Whether two P_Keys name one partition, as full or as limited members.
pub fn is_same_partition(one: u16, other: u16) -> bool {
    is_valid_pkey(one) && one | PKEY_FULL_MEMBER == other | PKEY_FULL_MEMBER
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ports_partition_is_the_chosen_then_the_default_then_the_first() {
        let indices = |pkeys: &[u16], chosen| {
            let partitions = PkeyTable { port: 1, pkeys: pkeys.to_vec(), chosen };
            (partitions.port_pkey_index().ok(), partitions.endpoint_pkey_index().ok())
        };
        assert_eq!(indices(&[0x8001, 0xffff], None), (Some(1), Some(0)));
        assert_eq!(indices(&[0x8001, 0x7fff], None), (Some(0), Some(0)));
        assert_eq!(indices(&[0x8000, 0x7fff], None), (Some(1), Some(1)));
        assert_eq!(indices(&[0, 0], None), (None, Some(0)));
        assert_eq!(indices(&[0xffff, 0x0001, 0x8001], Some(1)), (Some(2), Some(2)));
        assert_eq!(indices(&[0xffff, 0x0001], Some(0x8001)), (Some(1), Some(1)));
        assert_eq!(indices(&[0xffff, 0], Some(0x8001)), (None, None));
    }
}

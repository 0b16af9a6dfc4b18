//! The machine that the cards are in: where their BARs lie, and what its IOMMU allows.

use std::ops::RangeInclusive;

use mthca_abi::card::registers::{BAR_CARD_MEMORY, BAR_DOORBELLS, BAR_REGISTERS};

/// The narrowest has room for the window for interrupt messages.
pub(super) const ADDRESS_BITS: RangeInclusive<u32> = 32..=64;

#[derive(Clone, Copy, Debug)]
pub(super) struct Host {
    pub high_card_memory: bool,
    pub address_bits: u32,
    pub mapping_limit: usize,
}

impl Default for Host {
    fn default() -> Self {
        Self { high_card_memory: false, address_bits: 39, mapping_limit: 65_535 }
    }
}

impl Host {
    pub fn bar_addresses(&self) -> [(u8, u64); 3] {
        let memory = if self.high_card_memory { 1 << 32 } else { 0xe000_0000 };
        [(BAR_CARD_MEMORY, memory), (BAR_REGISTERS, 0xfe90_0000), (BAR_DOORBELLS, 0xfd00_0000)]
    }

    /// All but the window for interrupt messages.
    pub fn iova_ranges(&self) -> [RangeInclusive<u64>; 2] {
        [0..=0xfedf_ffff, 0xfef0_0000..=u64::MAX >> (u64::BITS - self.address_bits)]
    }
}

//! A memory window on the card: a key whose range and access are set by a request.

use std::sync::Arc;

use mthca_abi::card::Number;
use mthca_abi::card::memory::MptEntry;

use super::Hca;
use super::keys::KeyEntry;
use crate::error::Result;

/// Changes neither the index nor a bit that the MT25204 has a rule for.
const KEY_STEP: u32 = 1 << 24;

pub struct HardwareWindow {
    entry: KeyEntry,
    binds: u32,
}

impl HardwareWindow {
    /// An unbound window.
    pub fn create(hca: &Arc<Hca>, pd: u32) -> Result<Self> {
        let entry = KeyEntry::enable(hca, MptEntry { pd: Number::of(pd), ..MptEntry::default() })?;
        Ok(Self { entry, binds: 0 })
    }

    /// The key for its next bind. One comes round again after 256 binds.
    pub fn next_key(&mut self) -> u32 {
        self.binds = self.binds.wrapping_add(1);
        self.entry.value_plus(self.binds.wrapping_mul(KEY_STEP))
    }
}

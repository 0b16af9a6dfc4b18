//! Protection domains, and the memory registered in them.

use std::fmt;
use std::sync::Arc;

use super::{Buffer, Context};
use crate::error::{Error, Refused, Result};
use crate::hca::{Hca, Id, KeyAccess, MemoryKey};
use crate::platform::DmaMemory;

/// Memory and queue pairs that belong together. A queue pair, and so its peer, can reach only the
/// memory of its own domain.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<Domain>);

struct Domain {
    id: Id,
    context: Arc<Context>,
}

/// Pinned memory with a valid key.
pub(super) struct Registration {
    // The card lets go of the memory before it is freed.
    /// Empty memory has none: a card checks no key for an access of no bytes.
    key: Option<MemoryKey>,
    pub memory: DmaMemory,
    pub domain: ProtectionDomain,
}

impl ProtectionDomain {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self(Arc::new(Domain { id: context.hca.allocate_pd()?, context: Arc::clone(context) })))
    }

    pub(super) fn number(&self) -> u32 {
        self.0.id.number()
    }

    /// Differs from that of every other live domain, of this device or another.
    pub(super) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(crate) fn owns(&self, buffer: &Buffer) -> bool {
        buffer.domain() == self.identity()
    }

    pub(super) fn hca(&self) -> &Arc<Hca> {
        &self.0.context.hca
    }

    pub(super) fn check_device(&self, what: &'static str, other: &Context) -> Result<()> {
        if Arc::ptr_eq(&other.hca, self.hca()) { Ok(()) } else { Err(Error::WrongDevice(what)) }
    }
}

impl Registration {
    /// Registers `len` new, zeroed bytes.
    pub fn allocate(domain: &ProtectionDomain, len: usize, access: KeyAccess) -> Result<Self> {
        let memory = domain.hca().firmware.allocate(len)?.truncated(len);
        Self::new(domain, memory, access).map_err(|refused| refused.error)
    }

    pub fn pin(
        domain: &ProtectionDomain,
        memory: Vec<u8>,
        access: KeyAccess,
    ) -> Result<Self, Refused<Vec<u8>, Error>> {
        if let Err(error) = domain.hca().firmware.check_health() {
            return Err(Refused { error, returned: memory });
        }
        let memory = domain.hca().firmware.dma.pin(memory)?;
        Self::new(domain, memory, access)
            .map_err(|Refused { error, returned }| Refused { error, returned: returned.into_vec() })
    }

    pub fn new(
        domain: &ProtectionDomain,
        memory: DmaMemory,
        access: KeyAccess,
    ) -> Result<Self, Refused<DmaMemory, Error>> {
        let key = (memory.len() > 0)
            .then(|| MemoryKey::new(domain.hca(), domain.number(), &memory, access));
        match key.transpose() {
            Ok(key) => Ok(Self { key, memory, domain: domain.clone() }),
            Err(error) => Err(Refused { error, returned: memory }),
        }
    }

    pub fn key(&self) -> u32 {
        self.key.as_ref().map_or(0, MemoryKey::value)
    }

    pub fn into_vec(self) -> Vec<u8> {
        drop(self.key);
        self.memory.into_vec()
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ProtectionDomain").field(&self.number()).finish()
    }
}

//! A memory registration: pinned memory together with the MPT entry through which the card reaches
//! it. Every buffer, region and exposure rests on one.

use std::ops::Deref;
use std::sync::Arc;

use crate::error::{Error, Refused, Result};
use crate::hca::{Counted, HandleKind, HardwareMr, MptAccess};
use crate::platform::{DmaMemory, Protection};
use crate::verbs::ProtectionDomain;

/// Pinned memory with a valid key in one protection domain.
pub(crate) struct Registration {
    // `key` is declared before `memory`, so the card loses its access before the memory is freed.
    /// `None` for empty memory, because the card checks no key for an access of no bytes.
    key: Option<HardwareMr>,
    pub memory: DmaMemory,
    pub domain: ProtectionDomain,
    _counted: Option<Counted>,
}

/// The registration that some buffers share, which lasts until the last of them is gone.
///
/// The `Arc` holds only a *place* for the registration, so that the registration cache can move many
/// registrations through one `Arc` in turn. A hit then changes a reference count that is in the
/// processor's cache.
#[derive(Clone, Default)]
pub(super) struct SharedRegistration(Arc<Option<Box<Registration>>>);

impl Registration {
    /// Registers `len` new, zeroed bytes.
    pub fn allocate(domain: &ProtectionDomain, len: usize, access: MptAccess) -> Result<Self> {
        let memory = domain.hca().allocate(len)?.truncated(len);
        Self::new(domain, memory, access).map_err(|refused| refused.error)
    }

    /// Pins and registers a vector in place. On failure the vector comes back.
    pub fn pin(
        domain: &ProtectionDomain,
        memory: Vec<u8>,
        access: MptAccess,
    ) -> Result<Self, Refused<Vec<u8>, Error>> {
        if let Err(error) = domain.hca().check_health() {
            return Err(Refused { error, returned: memory });
        }
        let memory = domain.hca().dma().pin(memory)?;
        Self::new(domain, memory, access)
            .map_err(|Refused { error, returned }| Refused { error, returned: returned.into_vec() })
    }

    /// Registers memory that is already pinned. On failure the memory comes back.
    pub fn new(
        domain: &ProtectionDomain,
        memory: DmaMemory,
        access: MptAccess,
    ) -> Result<Self, Refused<DmaMemory, Error>> {
        // The IOMMU would drop the card's writes to read-only memory. Testing local write is
        // enough, because every key with remote write has local write too.
        if access.local_write && memory.protection() == Protection::ReadOnly {
            let error = Error::Invalid("write access to memory that is pinned for reading only");
            return Err(Refused { error, returned: memory });
        }
        let key = (memory.len() > 0).then(|| {
            HardwareMr::new(domain.hca(), domain.number(), &memory, domain.pages(), access)
        });
        match key.transpose() {
            Ok(key) => {
                let _counted = domain.count(HandleKind::Registration);
                Ok(Self { key, memory, domain: domain.clone(), _counted })
            }
            Err(error) => Err(Refused { error, returned: memory }),
        }
    }

    /// The key by which a WQE names this memory, or 0 for empty memory.
    pub fn lkey(&self) -> u32 {
        self.key.as_ref().map_or(0, HardwareMr::key)
    }

    /// The key by which a peer names this memory. On these cards it equals the lkey.
    pub fn rkey(&self) -> u32 {
        self.lkey()
    }

    /// Deregisters the memory and returns its bytes.
    pub fn into_vec(self) -> Vec<u8> {
        drop(self.key);
        self.memory.into_vec()
    }
}

impl SharedRegistration {
    pub fn new(registration: Registration) -> Self {
        Self(Arc::new(Some(Box::new(registration))))
    }

    /// The place of the registration, which is empty by default.
    ///
    /// # Panics
    /// If a clone lives.
    pub fn place(&mut self) -> &mut Option<Box<Registration>> {
        Arc::get_mut(&mut self.0).expect("no other buffer shares the registration")
    }
}

impl Deref for SharedRegistration {
    type Target = Registration;

    #[inline]
    fn deref(&self) -> &Registration {
        self.0.as_deref().expect("only a full place is shared")
    }
}

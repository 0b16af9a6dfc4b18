//! Registered pages that the application keeps.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use super::Buffer;
use super::buffer::check_len;
use super::domain::{ProtectionDomain, Registration};
use crate::error::Result;
use crate::hca::KeyAccess;

/// They stay registered for as long as this or one of their buffers lives.
pub struct KeptPages(Arc<Registration>);

/// Pages that only their buffers keep registered.
pub struct ReleasedPages(Weak<Registration>);

impl KeptPages {
    /// `pages` begins and ends on a page's boundary.
    ///
    /// # Safety
    /// The pages must be mapped. Their key allows no remote access, so they need stay mapped only
    /// where, and while, there is a [`buffer`](Self::buffer).
    pub unsafe fn register(
        domain: &ProtectionDomain,
        pages: NonNull<[u8]>,
        card_writes: bool,
    ) -> Result<Self> {
        let firmware = &domain.hca().firmware;
        firmware.check_health()?;
        // SAFETY: the card touches them only for a request that holds one of their buffers.
        let memory = unsafe { firmware.dma.pin_kept(pages) }?;
        let access = KeyAccess { local_write: card_writes, ..KeyAccess::default() };
        Ok(Self(Arc::new(Registration::new(domain, memory, access)?)))
    }

    /// # Safety
    /// `memory` must lie in the pages, which must not have been unmapped since they were registered.
    /// It must be initialised, and stay valid until the buffer is dropped. Whenever it is written or
    /// mutably borrowed meanwhile, through the buffer or otherwise, nothing else may be using it.
    pub unsafe fn buffer(&self, memory: NonNull<[u8]>) -> Result<Buffer> {
        check_len(memory.len())?;
        // SAFETY: the caller's promises, and the length has been checked.
        Ok(unsafe { Buffer::over(Arc::clone(&self.0), memory) })
    }

    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn release(self) -> ReleasedPages {
        ReleasedPages(Arc::downgrade(&self.0))
    }
}

impl ReleasedPages {
    pub fn is_in_use(&self) -> bool {
        self.0.strong_count() > 0
    }
}

//! Memory regions at the application's own addresses, and memory windows.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::query::DevLimFlags;

use crate::error::{Error, Result};
use crate::hca::{HardwareMr, HardwareMw, MptAccess};
use crate::platform::{DmaMemory, Protection};
use crate::verbs::ProtectionDomain;

/// A memory region over memory that the application goes on owning.
pub struct Region {
    // `key` is declared before `_pages`, so the card loses its access before they are unpinned.
    key: HardwareMr,
    _pages: DmaMemory,
    _domain: ProtectionDomain,
}

/// A memory window of type 1.
pub struct Window {
    hardware: HardwareMw,
    _domain: ProtectionDomain,
}

impl Region {
    /// Pins `memory` and registers it, so that requests reach its first byte at `address`.
    ///
    /// # Safety
    /// Until the region is dropped, the card reads and writes `memory` whenever a request names it
    /// and `access` allows that.
    pub unsafe fn register(
        domain: &ProtectionDomain,
        memory: *mut [u8],
        address: u64,
        access: MptAccess,
    ) -> Result<Self> {
        let offset = memory.addr() % PAGE_SIZE;
        if address % PAGE_SIZE as u64 != offset as u64 {
            return Err(Error::Invalid("a region's address at another place in its page"));
        }
        let pages_end = memory.addr().checked_add(memory.len());
        let pages_end = pages_end.and_then(|end| end.checked_next_multiple_of(PAGE_SIZE));
        let (Some(pages_end), Some(end), 1..) =
            (pages_end, address.checked_add(memory.len() as u64), memory.len())
        else {
            return Err(Error::Invalid("a region that is empty or wraps around"));
        };
        let first = memory.cast::<u8>().wrapping_sub(offset);
        let pages = ptr::slice_from_raw_parts_mut(first, pages_end - first.addr());
        let pages = NonNull::new(pages).ok_or_else(|| Error::Pin {
            bytes: memory.len(),
            memlock_limit: None,
            cause: rustix::io::Errno::FAULT.into(),
        })?;
        let hca = domain.hca();
        hca.check_health()?;
        let needed = if access.local_write { Protection::ReadWrite } else { Protection::ReadOnly };
        // SAFETY: pinning fails for pages that are not mapped, and the result's methods are never
        // used. If the application unmaps a page later, a real card keeps the pinned one. The
        // simulator lets the kernel copy for a region like this one, so it cannot crash either.
        let pages = unsafe { hca.dma().pin_user_pages(pages, needed) }?;
        let key = HardwareMr::at_addresses(hca, domain.number(), &pages, address..end, access)?;
        Ok(Self { key, _pages: pages, _domain: domain.clone() })
    }

    /// The region's lkey, which is also its rkey.
    pub fn key(&self) -> u32 {
        self.key.key()
    }

    /// Makes the key invalid, which firmware refuses while a window is bound to the region. Call
    /// this before dropping a region that may have windows, as a refusal in a drop stops the card.
    pub fn deregister(&mut self) -> Result<()> {
        self.key.deregister()
    }
}

impl Window {
    /// Creates a window that is not bound.
    pub fn new(domain: &ProtectionDomain) -> Result<Self> {
        domain.hca().limits.require(DevLimFlags::MEMORY_WINDOWS, "memory windows")?;
        let hardware = HardwareMw::create(domain.hca(), domain.number())?;
        Ok(Self { hardware, _domain: domain.clone() })
    }

    /// Draws the rkey for the next bind.
    pub fn rkey_for_bind(&mut self) -> u32 {
        self.hardware.rkey_for_bind()
    }

    /// The rkey that the window has while it is not bound.
    pub fn rkey_for_unbind(&self) -> u32 {
        self.hardware.rkey_for_unbind()
    }
}

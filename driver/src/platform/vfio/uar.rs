//! A mapped page of doorbells that can be taken from the card while other threads ring them.
//!
//! Source: `mremap(2)`.

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::{io, mem};

use memmap2::{Advice, MmapMut, MmapRaw};

use super::group::GroupMember;
use crate::platform::sync::lock;

pub struct UarMapping {
    // The page holds the device open, so it must be unmapped before `member` leaves its group.
    page: MmapRaw,
    /// `None` once the page is ordinary memory.
    member: Mutex<Option<Arc<GroupMember>>>,
}

impl UarMapping {
    pub fn new(page: MmapRaw, member: Arc<GroupMember>) -> Arc<Self> {
        Arc::new(Self { page, member: Mutex::new(Some(member)) })
    }

    /// Puts a page of ordinary memory in the place of the card's. The kernel does that in one step,
    /// so each doorbell either reaches the card before this returns or never does.
    pub fn detach(&self) -> io::Result<()> {
        // The page is allocated first and then moved. An `mmap` with `MAP_FIXED` that ran out of
        // memory could leave nothing mapped at the doorbells.
        let blank = MmapMut::map_anon(self.page.len())?;
        blank.advise(Advice::DontFork)?;
        let (from, to, len) = (blank.as_ptr().cast_mut(), self.page.as_mut_ptr(), blank.len());
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: this function owns the mapping at `from`, and `self` the one at `to`. The latter
        // stays mapped and writable, and nothing ever reads it.
        if unsafe { libc::mremap(from.cast(), len, len, flags, to) } == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // The page has left its old address, where another thread may have mapped something since.
        mem::forget(blank);
        *lock(&self.member) = None;
        Ok(())
    }
}

//! Registrations of pages that the application continues to own, for the registration cache.
//!
//! A buffer of such pages reuses the memory of a dropped one, because the allocator may make a
//! system call. Making it does not read the registration, as that would be a processor cache miss
//! when there are many.

#![allow(unsafe_code)]

use std::mem;
use std::ops::Range;
use std::ptr::NonNull;

use mthca_abi::card::wqe::DataSegment;

use super::buffer::{Buffer, BufferState};
use super::registration::{Registration, SharedRegistration};
use crate::error::{Result, within};
use crate::hca::MptAccess;
use crate::platform::Protection;
use crate::ring::pool::GrowingPool;
use crate::verbs::ProtectionDomain;

/// Pages of the application's memory, pinned and registered for local access. They stay registered
/// while one of their buffers lives, and until this value is dropped or
/// [released](BufferLender::release).
pub struct UserPages {
    start: usize,
    iova: u64,
    len: u32,
    lkey: u32,
    hold: Hold,
}

/// How [`UserPages`] keep their registration.
enum Hold {
    /// They have no buffer.
    Alone(Box<Registration>),
    Shared(SharedRegistration),
    /// Only their buffers keep it.
    Released,
}

/// Makes the buffers of [`UserPages`], and learns of their drops on any thread.
pub struct BufferLender {
    states: GrowingPool<BufferState>,
    /// The tag of each buffer, by its index in `states`.
    tags: Vec<u32>,
    /// Empty [places](SharedRegistration::place), of which pages take one while they have buffers.
    /// With those in use there is one more than there are `tags`, because a new buffer takes its
    /// place before [`grow`](Self::grow) adds another.
    places: Vec<SharedRegistration>,
    /// The `ProtectionDomain::identity` of the domain of all the pages.
    domain: usize,
}

impl UserPages {
    /// Pins and registers `pages`, which must begin and end on page boundaries. `protection` says
    /// whether the card may write them.
    ///
    /// # Safety
    /// The pages must be mapped during this call. Their key allows no remote access, so afterwards
    /// only the memory of a live [`buffer`](BufferLender::buffer) has to stay mapped.
    pub unsafe fn register(
        domain: &ProtectionDomain,
        pages: NonNull<[u8]>,
        protection: Protection,
    ) -> Result<Self> {
        let len = within("a registration's length", pages.len(), u32::MAX as usize)? as u32;
        domain.hca().check_health()?;
        // SAFETY: the caller guarantees that the pages are mapped. Their key allows no remote
        // access, so the card touches them only for a request that holds one of their buffers.
        let memory = unsafe { domain.hca().dma().pin_user_pages(pages, protection) }?;
        let local_write = protection == Protection::ReadWrite;
        let access = MptAccess { local_write, ..MptAccess::default() };
        let registration = Box::new(Registration::new(domain, memory, access)?);
        let (iova, lkey) = (registration.memory.iova(), registration.lkey());
        Ok(Self { start: pages.addr().get(), iova, len, lkey, hold: Hold::Alone(registration) })
    }

    /// The pages' virtual addresses.
    pub fn addresses(&self) -> Range<usize> {
        self.start..self.start + self.len as usize
    }

    /// Whether the pages have been [released](BufferLender::release) to their buffers.
    pub fn is_released(&self) -> bool {
        matches!(self.hold, Hold::Released)
    }
}

impl BufferLender {
    pub fn new(domain: &ProtectionDomain) -> Self {
        // A drop lets go of the registration before the lender hears of it, so the cache never
        // counts pinned pages as free.
        let states = GrowingPool::new(BufferState::release_registration);
        let places = vec![SharedRegistration::default()];
        Self { states, tags: Vec::new(), places, domain: domain.identity() }
    }

    /// A buffer over `memory`, which is part of `pages`. [`next_dropped`](Self::next_dropped) will
    /// give its `tag`. This allocates only if it cannot reuse a buffer whose tag has been given.
    ///
    /// # Safety
    /// The pages must be of the lender's domain, and must not have been unmapped since they were
    /// registered. `memory` must be shorter than 2 GiB and lie in them. It must be initialised, and
    /// stay valid until the buffer is dropped. Whenever it is written or mutably borrowed before
    /// then, through the buffer or otherwise, it must be writable and nothing else may be using it.
    pub unsafe fn buffer(
        &mut self,
        pages: &mut UserPages,
        memory: NonNull<[u8]>,
        tag: u32,
    ) -> Buffer {
        let shared = match mem::replace(&mut pages.hold, Hold::Released) {
            Hold::Alone(registration) => {
                let mut shared = self.places.pop().unwrap_or_default();
                *shared.place() = Some(registration);
                shared
            }
            Hold::Shared(shared) => shared,
            Hold::Released => unreachable!("released pages get no more buffers"),
        };
        pages.hold = Hold::Shared(shared.clone());
        let address = pages.iova + (memory.addr().get() - pages.start) as u64;
        let segment = DataSegment::new(address, memory.len() as u32, pages.lkey);
        // SAFETY: the segment names `memory` in the pages' registration. The caller guarantees the
        // domain and the length, and keeps `memory` valid and free of conflicting uses.
        let state = unsafe { BufferState::from_parts(shared, self.domain, memory.cast(), segment) };
        let lent = self.states.lend(state);
        match self.tags.get_mut(lent.index() as usize) {
            Some(old) => *old = tag,
            None => self.grow(tag),
        }
        Buffer(lent)
    }

    #[cold]
    fn grow(&mut self, tag: u32) {
        self.tags.push(tag);
        self.places.reserve(self.tags.len() + 1 - self.places.len());
        self.places.push(SharedRegistration::default());
    }

    /// The tag of a buffer that has been dropped. Each drop is given once.
    pub fn next_dropped(&mut self) -> Option<u32> {
        self.states.reclaim().map(|index| self.tags[index as usize])
    }

    /// Frees the place of `pages` for others, once the drops of all their buffers have been given.
    pub fn settle(&mut self, pages: &mut UserPages) {
        let Hold::Shared(mut shared) = mem::replace(&mut pages.hold, Hold::Released) else {
            unreachable!("only pages that had a buffer, and are not released, are settled");
        };
        pages.hold = Hold::Alone(shared.place().take().expect("only a full place is shared"));
        self.places.push(shared);
    }

    /// Leaves the registration of `pages` to their buffers, so that the last of them unpins it.
    pub fn release(&mut self, pages: &mut UserPages) {
        if let Hold::Shared(_) = mem::replace(&mut pages.hold, Hold::Released) {
            self.places.push(SharedRegistration::default());
        }
    }
}

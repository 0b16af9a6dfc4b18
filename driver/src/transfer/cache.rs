//! The registration cache, which keeps the application's own memory registered between uses.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};

use mthca_abi::card::PAGE_SIZE;

use super::cache_entries::CacheEntries;
use crate::error::{Error, Result, within};
use crate::platform::Protection;
use crate::platform::sync::lock;
use crate::verbs::{Buffer, ProtectionDomain, UserPages};

/// Makes [`Buffer`]s of memory that the application continues to own, and keeps that memory
/// registered for its next use. This is also known as a pin-down cache.
///
/// A *hit* is a range whose pages one registration covers with enough access. It takes no firmware
/// command. It takes no allocation or system call either, unless more of the cache's buffers are
/// then alive than ever before. A *miss* pins and registers the pages. If the budget demands it, a
/// miss first evicts the least recently used registrations that are not in use. A registration is
/// in use while one of its buffers lives, also as a [frozen](Buffer::freeze) clone, in an exposure
/// or in a request. Its last use is the last call that returned one of its buffers. Buffers may be
/// dropped on any thread.
///
/// **The card goes on using the pages that were pinned**, even if other pages are mapped at their
/// address. So [`invalidate`](Self::invalidate) memory before it is unmapped, and also before it is
/// freed, as the allocator may unmap it. The note on `fork` at [`ProtectionDomain::register`] holds
/// here too.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
/// # fn main() -> mthca::Result<()> { set_up!(pd, tx, _rx, cq);
/// # let region = pd.region(100, mthca::access::Write)?;
/// let mut cache = pd.registration_cache(64 << 20);
/// let table = vec![7; 100_000];
/// for row in table.chunks(100).take(3) {
///     // SAFETY: the table does not change, outlives the buffer and is invalidated below.
///     let buffer = unsafe { cache.source(row) }?;
///     tx.write(buffer, region.remote(), 1)?;
///     cq.wait(TIMEOUT)?.expect("the write ends").result?;
/// }
/// assert!(cache.info().hits > 0);
/// cache.invalidate(&table[..]);
/// # Ok(()) }
/// ```
#[doc(alias = "ibv_reg_mr")]
pub struct RegistrationCache {
    /// Only [`info`](Self::info) takes the lock, to collect dropped buffers through `&self`.
    entries: Mutex<CacheEntries>,
    budget: usize,
    hits: u64,
    misses: u64,
    evictions: u64,
    domain: ProtectionDomain,
}

/// What a [`RegistrationCache`] has done, and what it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheInfo {
    /// Requests that found a registration to reuse.
    pub hits: u64,
    /// Requests that found no registration to reuse.
    pub misses: u64,
    /// Registrations that were dropped to make room.
    pub evictions: u64,
    /// The number of registrations that exist now.
    pub registrations: usize,
    /// The total size of the registrations. A page that is in several of them counts once for each.
    pub bytes: usize,
}

impl ProtectionDomain {
    /// A registration cache that pins at most `budget` bytes.
    pub fn registration_cache(&self, budget: usize) -> RegistrationCache {
        RegistrationCache {
            entries: Mutex::new(CacheEntries::new(self)),
            budget,
            hits: 0,
            misses: 0,
            evictions: 0,
            domain: self.clone(),
        }
    }
}

impl RegistrationCache {
    /// A buffer over `memory`, to send or write from. The memory may be read-only, like a `static`
    /// or a mapped file.
    ///
    /// # Safety
    /// - `memory` must be initialised, and stay valid until the buffer is dropped. A transfer that
    ///   has timed out or been dropped keeps its buffer until a [`flush`](super::Channel::flush)
    ///   has ended other than by its timeout, or the channel is dropped.
    /// - A [`silent`](crate::Request::silent) request keeps its buffer after the card has finished
    ///   with it, and drops it only at a later poll. The completion of a later request on the same
    ///   queue shows that this has happened.
    /// - A buffer that is [frozen](Buffer::freeze) lives on, for all of these rules, until the last
    ///   clone or slice of the [`SharedBuffer`](crate::SharedBuffer) is dropped. That includes the
    ///   clones that requests hold.
    /// - If the card fails and the buffer does not come back, it may have been leaked because the
    ///   card can still reach it. `memory` must then be leaked too.
    /// - While the buffer lives, nothing may write `memory` or borrow it mutably, even without
    ///   writing. That holds for the application's own references, for a peer to whom the buffer is
    ///   exposed, and for the buffer itself: its bytes must not be reached through
    ///   [`DerefMut`](std::ops::DerefMut), [`AsMut`], [`set_contents`](Buffer::set_contents) or an
    ///   exposure's `write_at`, `store_u64`, `store_at` and `as_atomics`. Nothing may be written
    ///   through the pointer from an exposure's `as_ptr`.
    /// - `memory` must be [invalidated](Self::invalidate) before it is freed, reallocated,
    ///   unmapped, discarded by `madvise` or made writable by `mprotect`, and before a file behind
    ///   it is truncated, unless the cache is used no more.
    ///
    /// # Errors
    /// [`Error::Exhausted`] if the budget is all in use or the card has no key left,
    /// [`Error::OverLimit`] from 2 GiB up, and [`Error::Pin`]. A card that is served over vfio-user
    /// gives [`Error::PrivateMemory`].
    pub unsafe fn source(&mut self, memory: *const [u8]) -> Result<Buffer> {
        // SAFETY: the caller meets the contract of `source`, which `buffer` requires for read-only
        // access.
        unsafe { self.buffer(memory.cast_mut(), Protection::ReadOnly) }
    }

    /// A buffer over `memory`, for any use.
    ///
    /// # Safety
    /// As for [`source`](Self::source), but the buffer may be written and borrowed mutably. Until
    /// it is dropped, `memory` must not be read, written or borrowed other than through it.
    ///
    /// # Errors
    /// As for [`source`](Self::source). [`Error::Pin`] also comes for read-only memory, and on
    /// newer kernels for a shared mapping of a file on disk.
    pub unsafe fn destination(&mut self, memory: *mut [u8]) -> Result<Buffer> {
        // SAFETY: the caller meets the contract of `destination`, which `buffer` requires for write
        // access.
        unsafe { self.buffer(memory, Protection::ReadWrite) }
    }

    /// Forgets every registration that includes a page of `memory`. The memory itself is not read.
    /// A registration that is in use lasts until its buffers are dropped, but gives no more hits.
    pub fn invalidate(&mut self, memory: *const [u8]) {
        self.entries().remove_overlapping(&pages_of(memory));
    }

    /// The cache's counters and its present size.
    pub fn info(&self) -> CacheInfo {
        let (registrations, bytes) = lock(&self.entries).census();
        let &Self { hits, misses, evictions, .. } = self;
        CacheInfo { hits, misses, evictions, registrations, bytes }
    }

    fn entries(&mut self) -> &mut CacheEntries {
        self.entries.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// The contract of [`source`](Self::source) for [`Protection::ReadOnly`], and that of
    /// [`destination`](Self::destination) for [`Protection::ReadWrite`].
    unsafe fn buffer(&mut self, memory: *mut [u8], protection: Protection) -> Result<Buffer> {
        within("a buffer length", memory.len(), i32::MAX as usize)?;
        let Some(bytes) = NonNull::new(memory).filter(|bytes| !bytes.is_empty()) else {
            // Empty memory may have a dangling address, so there is no page to register.
            return self.domain.buffer(0);
        };
        let range = pages_of(memory);
        let id = match self.entries().find(&range, protection) {
            Some(id) => {
                self.hits += 1;
                id
            }
            None => {
                self.misses += 1;
                let pages = memory.cast::<u8>().with_addr(range.start);
                let pages = ptr::slice_from_raw_parts_mut(pages, range.len());
                // SAFETY: each of the pages holds some of the caller's valid memory.
                unsafe { self.register(pages, protection) }?
            }
        };
        // SAFETY: the length was checked above, and the entry's pages are of our domain and cover
        // `bytes`. They have not been unmapped, as the caller must invalidate memory before that.
        // The caller also keeps `bytes` valid, and free of conflicting uses, for as long as the
        // buffer lives.
        Ok(self.entries().lend(id, |lender, pages| unsafe { lender.buffer(pages, bytes, id) }))
    }

    /// Adds an entry for the whole `pages`, and returns its ID.
    ///
    /// # Safety
    /// The pages must be mapped.
    unsafe fn register(&mut self, pages: *mut [u8], protection: Protection) -> Result<u32> {
        self.free_budget_for(&pages_of(pages), protection)?;
        let pages = NonNull::new(pages).ok_or(Error::Invalid("memory on page 0"))?;
        let pages = loop {
            // SAFETY: the caller guarantees that the pages are mapped.
            match unsafe { UserPages::register(&self.domain, pages, protection) } {
                // The card's keys or the kernel's limits on pinning may run out before the budget
                // does, so evict a registration and try again.
                Err(error) if is_shortage(&error) && self.entries().evict_one() => {
                    self.evictions += 1
                }
                registered => break registered?,
            }
        };
        Ok(self.entries().insert(pages, protection))
    }

    /// Prepares for a new registration of `range`. Drops the registrations that it will make
    /// redundant, and then evicts others until it fits the budget.
    fn free_budget_for(&mut self, range: &Range<usize>, protection: Protection) -> Result<()> {
        let free = self.budget.saturating_sub(self.entries().bytes_in_use());
        if range.len() > free {
            return Err(Error::Exhausted {
                what: "bytes of the registration cache's budget",
                needed: range.len() as u64,
                free: free as u64,
                total: self.budget as u64,
            });
        }
        let target = self.budget - range.len();
        self.entries().remove_covered(range, protection);
        self.evictions += self.entries().evict_down_to(target);
        Ok(())
    }
}

/// The addresses of the whole pages that `memory` touches.
fn pages_of(memory: *const [u8]) -> Range<usize> {
    let (start, end) = (memory.addr(), memory.addr().saturating_add(memory.len()));
    if memory.is_empty() {
        return 0..0;
    }
    start - start % PAGE_SIZE..end.checked_next_multiple_of(PAGE_SIZE).unwrap_or(usize::MAX)
}

/// Whether evicting a registration could cure `error`.
fn is_shortage(error: &Error) -> bool {
    match error {
        Error::Pin { cause, .. } => cause.kind() == std::io::ErrorKind::OutOfMemory,
        other => matches!(other, Error::Exhausted { .. }),
    }
}

impl fmt::Debug for RegistrationCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RegistrationCache").field(&self.info()).finish()
    }
}

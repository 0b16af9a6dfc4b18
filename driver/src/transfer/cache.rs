//! Registrations of the application's own memory, kept for the next use.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::ptr::{self, NonNull};

use mthca_abi::card::PAGE_SIZE;

use crate::error::{Error, Result, within};
use crate::verbs::{Buffer, KeptPages, ProtectionDomain, ReleasedPages};

/// Makes [`Buffer`]s of memory that the application keeps, and keeps the registrations.
///
/// A *hit* is a range whose pages one registration covers with enough access. It takes no firmware
/// command and no system call. A *miss* pins those pages, and first evicts what has gone unused for
/// longest, as far as the budget demands. A registration is in use while one of its buffers lives.
///
/// **The card goes on using the pages that were pinned**, even if others are mapped at their address.
/// So [`invalidate`](Self::invalidate) memory before it is unmapped, or freed, as the allocator may
/// unmap it. The note on `fork` at [`ProtectionDomain::register`] holds here too.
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
pub struct RegistrationCache {
    /// Those that the card may only read, and those that it may write too.
    shelves: [Shelf; 2],
    /// Taken off the shelves while in use, each with its size.
    released: Vec<(ReleasedPages, usize)>,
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
    /// Requests that found a registration.
    pub hits: u64,
    /// Requests that did not.
    pub misses: u64,
    /// Registrations that were dropped to make room.
    pub evictions: u64,
    /// Those that exist now.
    pub registrations: usize,
    /// Their size. Pages that several have count for each.
    pub bytes: usize,
}

/// By first address. None covers another, so they are in the order of their ends too.
type Shelf = BTreeMap<usize, Entry>;

struct Entry {
    pages: KeptPages,
    end: usize,
    /// The count of requests at its last use.
    used: u64,
}

impl ProtectionDomain {
    /// A cache that pins at most `budget` bytes.
    pub fn registration_cache(&self, budget: usize) -> RegistrationCache {
        let (shelves, released, hits, misses, evictions) = Default::default();
        RegistrationCache {
            shelves,
            released,
            budget,
            hits,
            misses,
            evictions,
            domain: self.clone(),
        }
    }
}

impl RegistrationCache {
    /// A buffer over `memory`, to send or write from.
    ///
    /// # Safety
    /// - `memory` must be initialised, and stay valid until the buffer is dropped. A transfer that
    ///   has timed out or been dropped keeps its buffer until a [`flush`](super::Channel::flush) has
    ///   ended other than by its timeout, or the channel is dropped.
    /// - If the card fails and the buffer does not come back, it may have been leaked because the
    ///   card can still reach it. `memory` must then be leaked too.
    /// - Meanwhile nothing may write it: not the application, not through the buffer, and not a peer
    ///   to whom the buffer is exposed.
    /// - It must be [invalidated](Self::invalidate) before it is freed, reallocated, unmapped or
    ///   discarded by `madvise`, unless the cache is used no more.
    ///
    /// # Errors
    /// [`Error::Exhausted`] if the budget is all in use or the card has no key left,
    /// [`Error::OverLimit`] from 2 GiB up, and [`Error::Pin`], also for a read-only mapping. A
    /// card behind a socket gives [`Error::PrivateMemory`].
    pub unsafe fn source(&mut self, memory: *const [u8]) -> Result<Buffer> {
        // SAFETY: the caller's promises.
        unsafe { self.buffer(memory.cast_mut(), false) }
    }

    /// A buffer over `memory`, for any use.
    ///
    /// # Safety
    /// As for [`source`](Self::source), but until the buffer is dropped `memory` may be written, and
    /// must be neither read nor written, other than through it.
    ///
    /// # Errors
    /// As for [`source`](Self::source).
    pub unsafe fn destination(&mut self, memory: *mut [u8]) -> Result<Buffer> {
        // SAFETY: the caller's promises.
        unsafe { self.buffer(memory, true) }
    }

    /// Forgets every registration that has a page of `memory`, which is not read. One that is in use
    /// lasts until its buffers are dropped, and serves no more.
    pub fn invalidate(&mut self, memory: *const [u8]) {
        let Range { start, end } = pages_of(memory);
        for shelf in 0..self.shelves.len() {
            while let Some((&first, entry)) = self.shelves[shelf].range(..end).next_back()
                && entry.end > start
            {
                self.release(shelf, first);
            }
        }
    }

    /// Its counts.
    pub fn info(&self) -> CacheInfo {
        let shelved = self.shelves.iter().flatten().map(|(start, entry)| entry.end - start);
        let released = self.released.iter().filter(|(pages, _)| pages.is_in_use());
        let sizes = shelved.chain(released.map(|&(_, size)| size));
        let (registrations, bytes) =
            sizes.fold((0, 0), |(count, sum), size| (count + 1, sum + size));
        let &Self { hits, misses, evictions, .. } = self;
        CacheInfo { hits, misses, evictions, registrations, bytes }
    }

    /// # Safety
    /// As for [`source`](Self::source) or [`destination`](Self::destination).
    unsafe fn buffer(&mut self, memory: *mut [u8], card_writes: bool) -> Result<Buffer> {
        within("a buffer length", memory.len(), i32::MAX as usize)?;
        let Some(bytes) = NonNull::new(memory).filter(|bytes| !bytes.is_empty()) else {
            // It may lie on no page.
            return self.domain.buffer(0);
        };
        let (range, shelf, used) =
            (pages_of(memory), usize::from(card_writes), self.hits + self.misses);
        let nearest =
            self.shelves[shelf..].iter_mut().map(|s| s.range_mut(..=range.start).next_back());
        if let Some((_, entry)) = nearest.flatten().find(|(_, entry)| entry.end >= range.end) {
            self.hits += 1;
            entry.used = used;
            // SAFETY: the pages cover it, and would have been invalidated before they were unmapped.
            return unsafe { entry.pages.buffer(bytes) };
        }

        self.misses += 1;
        self.make_room(&range, shelf)?;
        let whole =
            ptr::slice_from_raw_parts_mut(memory.cast::<u8>().with_addr(range.start), range.len());
        let whole = NonNull::new(whole).ok_or(Error::Invalid("memory on page 0"))?;
        let pages = loop {
            // SAFETY: each page holds some of the caller's memory.
            match unsafe { KeptPages::register(&self.domain, whole, card_writes) } {
                // The card's keys and the kernel's limits may run out before the budget does.
                Err(error) if is_shortage(&error) && self.evict() => {}
                registered => break registered?,
            }
        };
        // SAFETY: the pages cover it.
        let buffer = unsafe { pages.buffer(bytes) };
        self.shelves[shelf].insert(range.start, Entry { pages, end: range.end, used });
        buffer
    }

    /// Drops what a new registration will make redundant, and then evicts until it fits the budget.
    fn make_room(&mut self, range: &Range<usize>, shelf: usize) -> Result<()> {
        let idle = self.shelves.iter().flatten().filter(|(_, entry)| !entry.pages.is_in_use());
        let idle: usize = idle.map(|(start, entry)| entry.end - start).sum();
        let free = self.budget.saturating_sub(self.info().bytes - idle);
        if range.len() > free {
            return Err(Error::Exhausted {
                what: "bytes of the registration cache's budget",
                needed: range.len() as u64,
                free: free as u64,
                total: self.budget as u64,
            });
        }
        for covered in 0..=shelf {
            while let Some((&first, entry)) = self.shelves[covered].range(range.start..).next()
                && entry.end <= range.end
            {
                self.release(covered, first);
            }
        }
        while self.info().bytes > self.budget - range.len() && self.evict() {}
        Ok(())
    }

    /// Drops the idle registration that has gone unused for longest, if there is one.
    fn evict(&mut self) -> bool {
        let entries = self.shelves.iter().enumerate().flat_map(|(shelf, entries)| {
            let idle = entries.iter().filter(|(_, entry)| !entry.pages.is_in_use());
            idle.map(move |(&first, entry)| (entry.used, shelf, first))
        });
        let Some((_, shelf, first)) = entries.min() else { return false };
        self.release(shelf, first);
        self.evictions += 1;
        true
    }

    fn release(&mut self, shelf: usize, first: usize) {
        if let Some(Entry { pages, end, .. }) = self.shelves[shelf].remove(&first) {
            self.released.push((pages.release(), end - first));
        }
        self.released.retain(|(pages, _)| pages.is_in_use());
    }
}

fn pages_of(memory: *const [u8]) -> Range<usize> {
    let (start, end) = (memory.addr(), memory.addr().saturating_add(memory.len()));
    if memory.is_empty() {
        return 0..0;
    }
    start - start % PAGE_SIZE..end.checked_next_multiple_of(PAGE_SIZE).unwrap_or(usize::MAX)
}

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

//! Memory that the card can reach, and the ways to touch it that are sound at any time.

#![allow(unsafe_code)]

use std::io;
use std::mem::{self, ManuallyDrop};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use memmap2::{Advice, MmapOptions, MmapRaw};
use mthca_abi::card::PAGE_SIZE;

use super::iommu::Iommu;
use crate::error::{Error, Refused, Result};

pub const HUGE_PAGE_SIZE: usize = 2 << 20;

/// Pinned memory and its bus address. Dropping it cuts the card off first.
pub struct DmaMemory {
    start: NonNull<u8>,
    len: usize,
    iova: u64,
    owner: Owner,
}

enum Owner {
    Mapping(Mapping),
    /// Keeps a larger memory alive, of which this is a part.
    Lease(#[expect(dead_code, reason = "held for its drop")] Box<dyn Send + Sync>),
}

struct Mapping {
    iommu: Arc<Iommu>,
    iova: u64,
    /// Freed only once the IOMMU has let go.
    storage: ManuallyDrop<Option<Storage>>,
}

enum Storage {
    Pages(#[expect(dead_code, reason = "held for its drop")] MmapRaw),
    Vec(Vec<u8>),
    /// The application frees it.
    Kept,
}

// SAFETY: the bytes are owned. Safe methods touch them only as atomics.
unsafe impl Send for DmaMemory {}
// SAFETY: as above.
unsafe impl Sync for DmaMemory {}

impl DmaMemory {
    /// Zeroed pages with an IOMMU mapping of their own.
    pub(super) fn map_new(iommu: &Arc<Iommu>, len: usize) -> Result<Self> {
        let allocated = match iommu.shared_memory() {
            Some(shared) => shared
                .create(len.next_multiple_of(PAGE_SIZE))
                .and_then(|file| Ok((MmapRaw::map_raw(&file)?, Some((shared, file))))),
            None => private_pages(iommu, len).map(|pages| (pages, None)),
        };
        let (pages, file) = allocated.map_err(Error::system("allocate memory for the card"))?;
        // After a fork, copy-on-write would otherwise part this process from the pinned pages.
        pages.advise(Advice::DontFork).map_err(Error::system("keep DMA memory out of forks"))?;
        let start = NonNull::new(pages.as_mut_ptr()).ok_or(Error::Invalid("a null mapping"))?;
        let iova = match file {
            Some((shared, file)) => {
                iommu.map_by(pages.len(), |at| shared.map(at, &file, pages.len()))
            }
            // SAFETY: the `Mapping` keeps the pages until they are unmapped.
            None => unsafe { iommu.map(start, pages.len()) },
        }?;
        Ok(Self { start, len, iova, owner: Owner::mapping(iommu, iova, Storage::Pages(pages)) })
    }

    /// Pins a vector where it lies. The mapping takes in its neighbours on the first and last page;
    /// the bounds of its key keep the card out of them.
    pub(super) fn map_vec(
        iommu: &Arc<Iommu>,
        mut vec: Vec<u8>,
    ) -> Result<Self, Refused<Vec<u8>, Error>> {
        // Even an empty vector then lies on a page.
        vec.reserve(usize::from(vec.is_empty()));
        let len = vec.len();
        // SAFETY: a vector's pointer is never null.
        let start = unsafe { NonNull::new_unchecked(vec.as_mut_ptr()) };
        let offset = start.addr().get() % PAGE_SIZE;
        // SAFETY: page 0 is never mapped, so the start of the vector's page is not null either.
        let page = unsafe { NonNull::new_unchecked(start.as_ptr().wrapping_sub(offset)) };
        // SAFETY: the `Mapping` keeps the vector, and so its pages, until they are unmapped.
        match unsafe { iommu.map(page, (offset + len.max(1)).next_multiple_of(PAGE_SIZE)) } {
            Ok(iova) => {
                let owner = Owner::mapping(iommu, iova, Storage::Vec(vec));
                Ok(Self { start, len, iova: iova + offset as u64, owner })
            }
            Err(error) => Err(Refused { error, returned: vec }),
        }
    }

    /// Pins whole pages that the application keeps.
    ///
    /// # Safety
    /// They must be mapped now. Later, neither the card nor this value's methods may be made to
    /// touch any that no longer are.
    pub(super) unsafe fn map_kept(iommu: &Arc<Iommu>, pages: NonNull<[u8]>) -> Result<Self> {
        let (start, len) = (pages.cast(), pages.len());
        // SAFETY: the caller keeps the card off pages that have gone.
        let iova = unsafe { iommu.map(start, len) }?;
        Ok(Self { start, len, iova, owner: Owner::mapping(iommu, iova, Storage::Kept) })
    }

    /// Memory that something else keeps pinned at `iova`.
    ///
    /// # Safety
    /// It must be initialised, outlive the result, and be used by nothing else meanwhile.
    pub unsafe fn borrowed(memory: NonNull<[u8]>, iova: u64) -> Self {
        Self { start: memory.cast(), len: memory.len(), iova, owner: Owner::Lease(Box::new(())) }
    }

    /// A zeroed part of this memory.
    ///
    /// # Safety
    /// `lease` must keep `self` alive, and nothing else may use `range` while it lives.
    pub(super) unsafe fn part(&self, range: Range<usize>, lease: Box<dyn Send + Sync>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is inside this memory, and the caller lends it to us alone.
        let start = unsafe {
            let start = self.start.add(range.start);
            start.write_bytes(0, range.len());
            start
        };
        let iova = self.iova + range.start as u64;
        Self { start, len: range.len(), iova, owner: Owner::Lease(lease) }
    }

    pub fn iova(&self) -> u64 {
        self.iova
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn as_ptr(&self) -> NonNull<u8> {
        self.start
    }

    /// Copies bytes out. If the card writes them meanwhile, the copy may be part old and part new.
    pub fn read(&self, offset: usize, mut out: &mut [u8]) -> Result<()> {
        let (head, words, tail) = self.atomics(offset, out.len())?;
        let mut put = |bytes: &[u8]| {
            let (filled, rest) = mem::take(&mut out).split_at_mut(bytes.len());
            filled.copy_from_slice(bytes);
            out = rest;
        };
        head.iter().for_each(|byte| put(&[byte.load(Relaxed)]));
        words.iter().for_each(|word| put(&word.load(Relaxed).to_ne_bytes()));
        tail.iter().for_each(|byte| put(&[byte.load(Relaxed)]));
        Ok(())
    }

    /// Copies bytes in. The caller keeps other threads off those bytes meanwhile, as atomics of
    /// different sizes must not race.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let (head, words, tail) = self.atomics(offset, data.len())?;
        let (head_data, rest) = data.split_at(head.len());
        let (word_data, tail_data) = rest.as_chunks::<8>();
        let bytes = head.iter().zip(head_data).chain(tail.iter().zip(tail_data));
        bytes.for_each(|(byte, &value)| byte.store(value, Relaxed));
        for (word, &value) in words.iter().zip(word_data) {
            word.store(u64::from_ne_bytes(value), Relaxed);
        }
        Ok(())
    }

    /// The aligned word at `offset`.
    pub fn word(&self, offset: usize) -> Result<&AtomicU64> {
        self.atomics(offset, 8)?
            .1
            .first()
            .ok_or(Error::Invalid("a word that is not 8-byte aligned"))
    }

    /// Its first `len` bytes.
    pub fn truncated(self, len: usize) -> Self {
        Self { len: len.min(self.len), ..self }
    }

    pub fn is_vec(&self) -> bool {
        matches!(&self.owner, Owner::Mapping(m) if matches!(*m.storage, Some(Storage::Vec(_))))
    }

    /// Unpins a vector and gives it back. Other memory, and a vector that the IOMMU will not let
    /// go of, is copied.
    pub fn into_vec(mut self) -> Vec<u8> {
        if let Owner::Mapping(mapping) = &mut self.owner
            && let Some(Storage::Vec(vec)) = &mut *mapping.storage
            && mapping.iommu.unmap(mapping.iova).is_ok()
        {
            let vec = mem::take(vec);
            *mapping.storage = None;
            return vec;
        }
        let mut copy = vec![0; self.len];
        self.read(0, &mut copy).expect("the copy is as long as the memory");
        copy
    }

    /// A range as bytes up to the first aligned word, whole words, and the bytes that are left.
    fn atomics(
        &self,
        offset: usize,
        len: usize,
    ) -> Result<(&[AtomicU8], &[AtomicU64], &[AtomicU8])> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(Error::OutOfBounds { offset, len, size: self.len });
        }
        // SAFETY: the range is inside our initialised memory, and atomics allow the card's writes.
        // Any bytes are a valid `AtomicU64`.
        Ok(unsafe {
            let start = self.start.add(offset).cast::<AtomicU8>();
            NonNull::slice_from_raw_parts(start, len).as_ref().align_to()
        })
    }
}

/// Huge ones if the system has any to spare.
fn private_pages(iommu: &Iommu, len: usize) -> io::Result<MmapRaw> {
    let anonymous = |unit: usize| MmapOptions::new().len(len.next_multiple_of(unit)).clone();
    if let Ok(huge) = anonymous(HUGE_PAGE_SIZE).huge(Some(HUGE_PAGE_SIZE.ilog2() as u8)).map_anon()
    {
        return Ok(huge.into());
    }
    if !iommu.has_lacked_huge_pages.swap(true, Relaxed) {
        tracing::info!("no huge pages are free, so the card gets ordinary ones");
    }
    let pages = anonymous(PAGE_SIZE).map_anon()?;
    // Only a hint, which a kernel without transparent huge pages refuses.
    let _ = pages.advise(Advice::HugePage);
    Ok(pages.into())
}

impl Owner {
    fn mapping(iommu: &Arc<Iommu>, iova: u64, storage: Storage) -> Self {
        let storage = ManuallyDrop::new(Some(storage));
        Self::Mapping(Mapping { iommu: Arc::clone(iommu), iova, storage })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // Without storage it is unmapped already, and the address may be someone else's by now.
        if self.storage.is_some() {
            match self.iommu.unmap(self.iova) {
                Ok(()) => *self.storage = None,
                Err(error) => tracing::error!(%error, "leaking memory that the card can reach"),
            }
        }
    }
}

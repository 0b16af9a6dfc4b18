//! Host memory as a card reaches it: by bus address, through an IOMMU.

#![allow(unsafe_code, reason = "the card reads and writes memory that the driver owns")]

use std::cell::Cell;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

use memmap2::MmapRaw;
use zerocopy::{FromBytes, IntoBytes};

use crate::violation::Checked;

/// Bytes that the host may be using at the same time, so that no reference to them is ever made.
pub(crate) struct HostMemory {
    start: NonNull<u8>,
    len: usize,
    _mapping: Option<Arc<MmapRaw>>,
}

// SAFETY: both constructors establish that the memory is valid from any thread.
unsafe impl Send for HostMemory {}
// SAFETY: as above, and the methods expect concurrent access.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// # Safety
    ///
    /// `len` bytes at `start` must stay readable and writable, from any thread, while this lives.
    pub unsafe fn borrowed(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, _mapping: None }
    }

    /// Part of a writable mapping, or `None` if the mapping is too short.
    pub fn within(mapping: Arc<MmapRaw>, offset: usize, len: usize) -> Option<Self> {
        let start = NonNull::new(mapping.as_mut_ptr().wrapping_add(offset))?;
        let fits = offset.checked_add(len)? <= mapping.len();
        fits.then_some(Self { start, len, _mapping: Some(mapping) })
    }

    /// Zeroed memory of the simulator's own.
    pub fn allocate(len: usize) -> Option<Self> {
        Self::within(Arc::new(memmap2::MmapMut::map_anon(len).ok()?.into()), 0, len)
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Where a range of addresses is in it, if all of it is, given its own address.
    #[inline(always)]
    fn offset_of(&self, address: u64, len: usize, start: u64) -> Option<usize> {
        let offset = address.checked_sub(start)?;
        (offset <= self.len.checked_sub(len)? as u64).then_some(offset as usize)
    }

    #[inline(always)]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.as_ptr().wrapping_add(offset)
    }

    /// An aligned 8 bytes, which is a link or a record, is read whole with acquire ordering.
    #[inline(always)]
    pub fn read(&self, offset: usize, out: &mut [u8]) {
        let source = self.at(offset, out.len());
        if out.len() == 8 && source.cast::<u64>().is_aligned() {
            // SAFETY: the address is in bounds and aligned.
            let word = unsafe { AtomicU64::from_ptr(source.cast()) }.load(Ordering::Acquire);
            out.copy_from_slice(&word.to_ne_bytes());
        } else {
            // SAFETY: the source is in bounds, and `out` is exclusive, so the two are disjoint.
            unsafe { ptr::copy_nonoverlapping(source, out.as_mut_ptr(), out.len()) };
        }
    }

    /// The last dword, or byte if that is unaligned, goes last and with release ordering: that is
    /// where pollers look.
    #[inline(always)]
    pub fn write(&self, offset: usize, data: &[u8]) {
        let target = self.at(offset, data.len());
        let ends_on_dword = target.wrapping_add(data.len()).cast::<u32>().is_aligned();
        let tail_len = if ends_on_dword && data.len() >= 4 { 4 } else { 1 };
        let (body, tail) = data.split_at(data.len().saturating_sub(tail_len));
        // SAFETY: the target is in bounds, and nobody may hold a slice of memory being written.
        unsafe { ptr::copy_nonoverlapping(body.as_ptr(), target, body.len()) };
        let last = target.wrapping_add(body.len());
        match *tail {
            // SAFETY: these four bytes are in bounds and aligned.
            [a, b, c, d] => unsafe { AtomicU32::from_ptr(last.cast()) }
                .store(u32::from_ne_bytes([a, b, c, d]), Ordering::Release),
            // SAFETY: this byte is in bounds.
            [byte] => unsafe { AtomicU8::from_ptr(last) }.store(byte, Ordering::Release),
            _ => {}
        }
    }
}

struct Mapping {
    start: u64,
    memory: HostMemory,
    writable: bool,
}

impl Mapping {
    fn extent(&self) -> Range<u64> {
        self.start..self.start.saturating_add(self.memory.len as u64)
    }
}

/// The mappings of one card, and whether it may use them.
#[derive(Default)]
pub(crate) struct Iommu {
    /// By address.
    mappings: Vec<Mapping>,
    /// For each 2 MiB of addresses, the position of the mapping last found there. It may be stale.
    hints: [Cell<usize>; 32],
    pub bus_master: bool,
    /// The card's own memory and its bus address. Accesses to it never leave the card.
    pub card_memory: Option<(u64, HostMemory)>,
    /// Of host memory, since the fabric was built.
    pub reads: Cell<u64>,
}

impl Iommu {
    /// The caller has made sure that the range is free.
    pub fn map(&mut self, address: u64, memory: HostMemory, writable: bool) {
        let position = self.mappings.partition_point(|mapping| mapping.start < address);
        self.mappings.insert(position, Mapping { start: address, memory, writable });
    }

    /// Removes the mappings that touch `range`.
    pub fn unmap(&mut self, range: Range<u64>) {
        self.mappings.drain(self.positions(range));
    }

    /// The extents of the mappings that touch `range`.
    pub fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.mappings[self.positions(range)].iter().map(Mapping::extent)
    }

    fn positions(&self, range: Range<u64>) -> Range<usize> {
        let end = self.mappings.partition_point(|mapping| mapping.start < range.end);
        self.mappings[..end].partition_point(|mapping| mapping.extent().end <= range.start)..end
    }

    fn hint(&self, address: u64) -> &Cell<usize> {
        &self.hints[(address >> 21) as usize % self.hints.len()]
    }

    /// The memory and the offset in it, if the card's own or the hinted mapping allows all of it.
    #[inline(always)]
    fn at_hand(&self, address: u64, len: usize, writing: bool) -> Option<(&HostMemory, usize)> {
        if let Some((start, memory)) = &self.card_memory
            && let Some(offset) = memory.offset_of(address, len, *start)
        {
            return Some((memory, offset));
        }
        let mapping = self.mappings.get(self.hint(address).get());
        let mapping = mapping.filter(|m| self.bus_master && (m.writable || !writing))?;
        let offset = mapping.memory.offset_of(address, len, mapping.start)?;
        self.reads.set(self.reads.get() + u64::from(!writing));
        Some((&mapping.memory, offset))
    }

    /// Calls `visit` with each mapping's memory, the offset in it, and its share of `0..len`.
    #[inline(never)]
    fn walk(
        &self,
        address: u64,
        len: usize,
        writing: bool,
        mut visit: impl FnMut(&HostMemory, usize, Range<usize>),
    ) -> Checked {
        require!(self.bus_master, BusMasterOff, "DMA at {address:#x}");
        self.reads.set(self.reads.get() + u64::from(!writing));
        let mut done = 0;
        while done < len {
            let at = address.wrapping_add(done as u64);
            let Some(position) = self.positions(at..at.saturating_add(1)).next() else {
                return Err(breach!(DmaFault, "bus address {at:#x} is not mapped"));
            };
            self.hint(at).set(position);
            let mapping = &self.mappings[position];
            require!(mapping.writable || !writing, DmaFault, "bus address {at:#x} is read-only");
            let offset = (at - mapping.start) as usize;
            let share = (len - done).min(mapping.memory.len - offset);
            visit(&mapping.memory, offset, done..done + share);
            done += share;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn read(&self, address: u64, out: &mut [u8]) -> Checked {
        if let Some((memory, offset)) = self.at_hand(address, out.len(), false) {
            memory.read(offset, out);
            return Ok(());
        }
        self.walk(address, out.len(), false, |memory, at, part| memory.read(at, &mut out[part]))
    }

    #[inline(always)]
    pub fn write(&self, address: u64, data: &[u8]) -> Checked {
        if let Some((memory, offset)) = self.at_hand(address, data.len(), true) {
            memory.write(offset, data);
            return Ok(());
        }
        self.walk(address, data.len(), true, |memory, at, part| memory.write(at, &data[part]))
    }

    /// For reads that serve the simulator's checks or a test, and that a card need not make.
    pub fn uncounted<T>(&self, read: impl FnOnce() -> T) -> T {
        let before = self.reads.get();
        let result = read();
        self.reads.set(before);
        result
    }

    #[inline(always)]
    pub fn load<T: FromBytes + IntoBytes>(&self, address: u64) -> Checked<T> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes())?;
        Ok(value)
    }
}

pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

//! Host memory as a card reaches it: by bus address, through an IOMMU.

#![allow(unsafe_code, reason = "the card reads and writes memory that the driver owns")]

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering, fence};

use memmap2::MmapRaw;
use zerocopy::{FromBytes, IntoBytes};

use crate::guarded::{GuardedCopies, ReadHint};
use crate::violation::Checked;

/// Memory that the host may be using at the same time as the card, so no Rust reference to it is
/// ever made.
pub(crate) struct HostMemory {
    start: NonNull<u8>,
    len: usize,
    /// `None` if the memory is borrowed.
    mapping: Option<Arc<MmapRaw>>,
}

// SAFETY: both constructors establish that the memory is valid from any thread.
unsafe impl Send for HostMemory {}
// SAFETY: the memory is valid from any thread, and the methods expect concurrent access.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// # Safety
    ///
    /// `len` bytes at `start` must stay readable, from any thread, while the result lives. They
    /// must be writable too, unless nothing calls [`write`](Self::write). Pages that get only
    /// guarded accesses may be unmapped, as long as nothing else is mapped in their place.
    pub unsafe fn borrowed(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, mapping: None }
    }

    /// Part of a writable mapping, or `None` if the mapping is too short.
    pub fn within(mapping: Arc<MmapRaw>, offset: usize, len: usize) -> Option<Self> {
        let start = NonNull::new(mapping.as_mut_ptr().wrapping_add(offset))?;
        let fits = offset.checked_add(len)? <= mapping.len();
        fits.then_some(Self { start, len, mapping: Some(mapping) })
    }

    /// Allocates zeroed memory that the simulator owns.
    pub fn allocate(len: usize) -> Option<Self> {
        Self::within(Arc::new(memmap2::MmapMut::map_anon(len).ok()?.into()), 0, len)
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    fn is_borrowed(&self) -> bool {
        self.mapping.is_none()
    }

    /// The offset of `address` in this memory, which begins at bus address `start`. `None` unless
    /// all `len` bytes lie inside.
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

    /// Copies bytes out with atomic loads, because another thread may be writing them. No aligned
    /// word is torn, and the copy as a whole has acquire ordering.
    #[inline(always)]
    pub fn read(&self, offset: usize, out: &mut [u8]) {
        let source = self.at(offset, out.len());
        let (head, rest) = out.split_at_mut(bytes_before_word(source, out.len()));
        let (words, tail) = rest.as_chunks_mut::<8>();
        // SAFETY: the three parts cover the range, which is in bounds, and the words are aligned.
        // The loads are relaxed, which is the only ordering that read-only memory allows.
        unsafe {
            load_fragment(source, head);
            let mut at = source.add(head.len());
            for word in words {
                *word = AtomicU64::from_ptr(at.cast()).load(Ordering::Relaxed).to_ne_bytes();
                at = at.add(8);
            }
            load_fragment(at, tail);
        }
        fence(Ordering::Acquire);
    }

    /// Copies bytes in with atomic stores, because another thread may be reading them. The stores
    /// ascend and have release ordering, so a poller that sees the last byte sees the others too.
    #[inline(always)]
    pub fn write(&self, offset: usize, data: &[u8]) {
        let target = self.at(offset, data.len());
        let (head, rest) = data.split_at(bytes_before_word(target, data.len()));
        let (words, tail) = rest.as_chunks::<8>();
        // SAFETY: the three parts cover the range, which is in bounds, and the words are aligned.
        // Nobody may hold a slice of memory that the card writes.
        unsafe {
            store_fragment(target, head);
            let mut at = target.add(head.len());
            for &word in words {
                AtomicU64::from_ptr(at.cast()).store(u64::from_ne_bytes(word), Ordering::Release);
                at = at.add(8);
            }
            store_fragment(at, tail);
        }
    }
}

/// How many of the `len` bytes at `start` come before the first 8-byte boundary.
#[inline(always)]
fn bytes_before_word(start: *mut u8, len: usize) -> usize {
    (start.addr().wrapping_neg() % 8).min(len)
}

/// Loads less than a word. An aligned dword, which may be a counter, is loaded in one piece.
///
/// # Safety
///
/// `out.len()` bytes at `source` must be readable.
#[inline(always)]
unsafe fn load_fragment(source: *mut u8, out: &mut [u8]) {
    if out.len() == 4 && source.cast::<u32>().is_aligned() {
        // SAFETY: the four bytes are readable and aligned.
        let dword = unsafe { AtomicU32::from_ptr(source.cast()) }.load(Ordering::Relaxed);
        return out.copy_from_slice(&dword.to_ne_bytes());
    }
    for (offset, byte) in out.iter_mut().enumerate() {
        // SAFETY: the byte is readable.
        *byte = unsafe { AtomicU8::from_ptr(source.add(offset)) }.load(Ordering::Relaxed);
    }
}

/// Stores less than a word. An aligned dword is stored in one piece.
///
/// # Safety
///
/// `data.len()` bytes at `target` must be writable.
#[inline(always)]
unsafe fn store_fragment(target: *mut u8, data: &[u8]) {
    if let Ok(dword) = data.try_into().map(u32::from_ne_bytes)
        && target.cast::<u32>().is_aligned()
    {
        // SAFETY: the four bytes are writable and aligned.
        return unsafe { AtomicU32::from_ptr(target.cast()) }.store(dword, Ordering::Release);
    }
    for (offset, &byte) in data.iter().enumerate() {
        // SAFETY: the byte is writable.
        unsafe { AtomicU8::from_ptr(target.add(offset)) }.store(byte, Ordering::Release);
    }
}

/// What an IOMMU mapping lets the card do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IommuProt {
    ReadOnly,
    ReadWrite,
}

/// What a DMA access does to memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DmaOp {
    Read,
    Write,
}

/// The DDR memory on a card of the Tavor generation.
pub(crate) struct Ddr {
    pub bus_address: u64,
    pub memory: HostMemory,
}

struct MappedRange {
    start: u64,
    memory: HostMemory,
    prot: IommuProt,
}

impl MappedRange {
    fn allows(&self, op: DmaOp) -> bool {
        self.prot == IommuProt::ReadWrite || op == DmaOp::Read
    }

    fn extent(&self) -> Range<u64> {
        self.start..self.start.saturating_add(self.memory.len as u64)
    }
}

/// The IOMMU mappings of one card, and whether the card may use them.
#[derive(Default)]
pub(crate) struct SimIommu {
    /// In no order. A mapping keeps its position until it is removed.
    mappings: Vec<Option<MappedRange>>,
    /// The positions in `mappings` that are empty.
    vacant: Vec<usize>,
    /// The position of each mapping, by its bus address.
    by_address: BTreeMap<u64, usize>,
    /// For each 2 MiB of bus addresses, the position in `mappings` of the mapping last found there.
    /// A hint may be stale.
    hints: [Cell<usize>; 32],
    /// A copy of the bus master bit in the card's PCI command register.
    pub bus_master: bool,
    /// The card's own memory. Accesses to its bus addresses never leave the card.
    pub ddr: Option<Ddr>,
    /// The card's reads of host memory since the fabric was built.
    pub read_count: Cell<u64>,
    guarded: RefCell<GuardedCopies>,
}

impl SimIommu {
    /// Maps `memory` at a bus address. The caller has made sure that no mapping is in the way.
    pub fn map(&mut self, address: u64, memory: HostMemory, prot: IommuProt) {
        let position = self.vacant.pop().unwrap_or_else(|| {
            self.mappings.push(None);
            self.mappings.len() - 1
        });
        self.mappings[position] = Some(MappedRange { start: address, memory, prot });
        self.by_address.insert(address, position);
    }

    /// Removes the mappings that touch `range`.
    pub fn unmap(&mut self, range: Range<u64>) {
        // The fabric has finished the guarded writes already, and reported any failure. This call
        // keeps memory safety from resting on that.
        let _ = self.finish_guarded();
        let touched = self.touching(range).map(|(position, mapping)| (position, mapping.start));
        for (position, start) in touched.collect::<Vec<_>>() {
            self.by_address.remove(&start);
            self.mappings[position] = None;
            self.vacant.push(position);
        }
    }

    /// The extents of the mappings that touch `range`.
    pub fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.touching(range).map(|(_, mapping)| mapping.extent())
    }

    /// The mappings that touch `range`, with their positions, from the highest address down.
    fn touching(&self, range: Range<u64>) -> impl Iterator<Item = (usize, &MappedRange)> {
        let positions = self.by_address.range(..range.end).rev().map(|(_, &position)| position);
        positions
            .filter_map(|position| Some((position, self.mappings[position].as_ref()?)))
            .take_while(move |(_, mapping)| mapping.extent().end > range.start)
    }

    fn hint(&self, address: u64) -> &Cell<usize> {
        &self.hints[(address >> 21) as usize % self.hints.len()]
    }

    /// The fast path: finds the memory and the offset of an access that lies wholly in the card's
    /// DDR, or in the hinted mapping. Counts a read of host memory.
    #[inline(always)]
    fn lookup_fast(&self, address: u64, len: usize, op: DmaOp) -> Option<(&HostMemory, usize)> {
        if let Some(Ddr { bus_address, memory }) = &self.ddr
            && let Some(offset) = memory.offset_of(address, len, *bus_address)
        {
            return Some((memory, offset));
        }
        let mapping = self.mappings.get(self.hint(address).get())?.as_ref();
        let mapping = mapping.filter(|m| self.bus_master && m.allows(op))?;
        let offset = mapping.memory.offset_of(address, len, mapping.start)?;
        self.read_count.set(self.read_count.get() + u64::from(op == DmaOp::Read));
        Some((&mapping.memory, offset))
    }

    /// The slow path: calls `visit` for each mapping that the access touches, with the mapping's
    /// memory, the offset in that memory, and the part of `0..len` that lies there.
    #[inline(never)]
    fn walk(
        &self,
        address: u64,
        len: usize,
        op: DmaOp,
        mut visit: impl FnMut(&HostMemory, usize, Range<usize>) -> Checked,
    ) -> Checked {
        require!(self.bus_master, BusMasterOff, "DMA at {address:#x}");
        self.read_count.set(self.read_count.get() + u64::from(op == DmaOp::Read));
        let mut done = 0;
        while done < len {
            let at = address.wrapping_add(done as u64);
            let Some((position, mapping)) = self.touching(at..at.saturating_add(1)).next() else {
                return Err(breach!(DmaFault, "bus address {at:#x} is not mapped"));
            };
            self.hint(at).set(position);
            require!(mapping.allows(op), DmaFault, "bus address {at:#x} is read-only");
            let offset = (at - mapping.start) as usize;
            let share = (len - done).min(mapping.memory.len - offset);
            visit(&mapping.memory, offset, done..done + share)?;
            done += share;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn read(&self, address: u64, out: &mut [u8]) -> Checked {
        if let Some((memory, offset)) = self.lookup_fast(address, out.len(), DmaOp::Read) {
            memory.read(offset, out);
            return Ok(());
        }
        self.walk(address, out.len(), DmaOp::Read, |memory, at, part| {
            memory.read(at, &mut out[part]);
            Ok(())
        })
    }

    #[inline(always)]
    pub fn write(&self, address: u64, data: &[u8]) -> Checked {
        // This may be a CQE, which must not overtake its message.
        self.guarded.borrow_mut().flush()?;
        if let Some((memory, offset)) = self.lookup_fast(address, data.len(), DmaOp::Write) {
            memory.write(offset, data);
            return Ok(());
        }
        self.walk(address, data.len(), DmaOp::Write, |memory, at, part| {
            memory.write(at, &data[part]);
            Ok(())
        })
    }

    /// Like [`read`](Self::read), for memory that the application may have unmapped.
    #[inline(never)]
    pub fn read_guarded(&self, address: u64, out: &mut [u8], hint: ReadHint) -> Checked {
        let len = out.len();
        self.visit(address, len, DmaOp::Read, |memory, at, part| {
            if !memory.is_borrowed() {
                memory.read(at, &mut out[part]);
                return Ok(());
            }
            let following = (len - part.end + hint.following).min(memory.len - at - part.len());
            let source = memory.at(at, part.len()).expose_provenance();
            self.guarded.borrow_mut().read(source, &mut out[part], ReadHint { following, ..hint })
        })
    }

    /// Like [`write`](Self::write), for memory that the application may have unmapped. The data may
    /// be held back until the next other write, or [`finish_guarded`](Self::finish_guarded).
    #[inline(never)]
    pub fn write_guarded(&self, address: u64, data: &[u8]) -> Checked {
        self.visit(address, data.len(), DmaOp::Write, |memory, at, part| {
            if !memory.is_borrowed() {
                memory.write(at, &data[part]);
                return Ok(());
            }
            let target = memory.at(at, part.len()).expose_provenance();
            // SAFETY: the range is in bounds, and whoever lent it answers for what is mapped there.
            // `unmap` flushes before that loan ends.
            unsafe { self.guarded.borrow_mut().write(target, &data[part]) }
        })
    }

    /// Completes the guarded writes, and makes the next guarded read go to memory.
    #[inline(always)]
    pub fn finish_guarded(&mut self) -> Checked {
        self.guarded.get_mut().finish()
    }

    /// Like [`walk`](Self::walk), but tries the fast path first.
    fn visit(
        &self,
        address: u64,
        len: usize,
        op: DmaOp,
        mut visit: impl FnMut(&HostMemory, usize, Range<usize>) -> Checked,
    ) -> Checked {
        match self.lookup_fast(address, len, op) {
            Some((memory, offset)) => visit(memory, offset, 0..len),
            None => self.walk(address, len, op, visit),
        }
    }

    /// Where the byte at a bus address lies in this process, if it is mapped.
    pub fn host_address(&self, address: u64) -> Option<*const u8> {
        let mut found = None;
        let visit = |memory: &HostMemory, at, _| {
            found = Some(memory.at(at, 1).cast_const());
            Ok(())
        };
        self.uncounted(|| self.walk(address, 1, DmaOp::Read, visit)).ok().and(found)
    }

    /// Runs `read` without counting its DMA reads. This is for reads that serve the simulator's
    /// checks or a test, and that a real card need not make.
    pub fn uncounted<T>(&self, read: impl FnOnce() -> T) -> T {
        let before = self.read_count.get();
        let result = read();
        self.read_count.set(before);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Rule;

    #[test]
    fn a_copy_of_any_alignment_and_length_moves_its_own_bytes_and_no_others() {
        let data: Vec<u8> = (1..=32).collect();
        for (offset, len) in (0..16).flat_map(|offset| (0..=32).map(move |len| (offset, len))) {
            let memory = HostMemory::allocate(64).unwrap();
            memory.write(offset, &data[..len]);
            let (mut all, mut expected, mut back) = ([0; 64], [0; 64], vec![0; len]);
            expected[offset..offset + len].copy_from_slice(&data[..len]);
            memory.read(0, &mut all);
            memory.read(offset, &mut back);
            assert_eq!((all, &back[..]), (expected, &data[..len]));
        }
    }

    /// The driver's `load_u64` and `read_at` load aligned words of a region while the fabric's
    /// thread writes them.
    #[test]
    fn a_reader_on_another_thread_never_sees_half_of_a_word() {
        let memory = HostMemory::allocate(64).unwrap();
        // SAFETY: the pointer is to the aligned last word of the memory, which is only accessed
        // atomically.
        let last = unsafe { AtomicU64::from_ptr(memory.at(56, 8).cast()) };
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for round in 0..1_000_000 {
                    let start = [0, 3, 56][round % 3];
                    memory.write(start, &[round as u8; 64][start..]);
                }
            });
            while !writer.is_finished() {
                let bytes = last.load(Ordering::Acquire).to_ne_bytes();
                assert_eq!(bytes, [bytes[0]; 8]);
            }
        });
    }

    #[test]
    fn a_write_to_a_read_only_mapping_is_a_fault_and_changes_nothing() {
        let mut iommu = SimIommu { bus_master: true, ..SimIommu::default() };
        iommu.map(0x1000, HostMemory::allocate(0x1000).unwrap(), IommuProt::ReadOnly);
        assert_eq!(iommu.write(0x1000, &[1; 8]).unwrap_err().rule(), Rule::DmaFault);
        assert_eq!(iommu.load::<u64>(0x1000).ok(), Some(0));
    }
}

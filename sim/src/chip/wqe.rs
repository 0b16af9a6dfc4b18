//! What all work queues share: reading WQEs, and the local memory that they name.
//!
//! The sources are the PRMs' `wqe_segment_next` and `wqe_segment_data_ptr`, and
//! `mthca_tavor_post_receive` and `mthca_arbel_post_receive` in Linux's `mthca_qp.c`. A WQE's
//! "link" is its `NextSegment`: the first 8 bytes, which give the address, opcode and size of the
//! WQE that follows.

use std::ops::Range;

use mthca_abi::card::wqe::{
    CtrlSegment, DS_UNIT, DataSegment, INLINE_SEGMENT, INVALID_LKEY, MAX_WQE_SIZE, NextSegment,
    TAVOR_INVALID_LKEY,
};
use zerocopy::transmute;

use super::memory::{ChipMemory, TptAccess, TptError};
use crate::Reading;
use crate::violation::{Breach, Checked};

/// The lkey, PD and address space through which the card reads a queue's WQEs.
#[derive(Clone, Copy)]
pub(super) struct WqeSource {
    /// The top 32 bits of every WQE's address.
    pub address_high: u32,
    pub lkey: u32,
    pub pd: u32,
}

/// A receive WQE that the card has read.
pub(super) struct FetchedReceive {
    /// The value by which a CQE names this WQE.
    pub cqe_wqe: u32,
    pub pd: u32,
    pub sg_list: SgList,
    /// Whether the WQE asks for a completion, which matters only if its QP does not signal all
    /// receives.
    pub signaled: bool,
    /// Why the WQE is malformed, if it is. Such a WQE fails when a message comes for it.
    pub malformed: Option<Breach>,
}

impl WqeSource {
    fn address(&self, low: u32) -> u64 {
        u64::from(self.address_high) << 32 | u64::from(low)
    }

    /// Reads the `size` bytes of a WQE, and gives `parse` the copy.
    #[inline(always)]
    pub fn read<T>(
        &self,
        memory: &ChipMemory,
        address: u32,
        size: usize,
        parse: impl FnOnce(&[u8]) -> Checked<T>,
    ) -> Checked<T> {
        // Most WQEs fit the small buffer. Zeroing a buffer for the largest WQE would take longer
        // than all the rest of the read.
        let (mut usual, mut largest) = ([0; 128], None);
        let bytes = match usual.get_mut(..size) {
            Some(bytes) => bytes,
            None => &mut largest.insert([0; MAX_WQE_SIZE])[..size],
        };
        memory
            .read_ring(self.pd, self.lkey, self.address(address), bytes)
            .map_err(TptError::on_ring)?;
        parse(bytes)
    }

    /// Reads the link at the start of a WQE. This is not counted as a DMA read, as a real card gets
    /// the link with the rest of the WQE.
    pub fn read_next_segment(&self, memory: &ChipMemory, address: u32) -> Checked<NextSegment> {
        let bus = memory.resolve::<NextSegment>(
            TptAccess::LocalRead(self.pd),
            self.lkey,
            self.address(address),
        );
        let bus = bus.map_err(TptError::on_ring)?;
        memory.bus.uncounted(|| memory.bus.load(bus))
    }

    /// Reads a receive WQE of at most `size` bytes, and returns it with its link to the next WQE.
    #[inline(always)]
    pub fn read_receive(
        &self,
        memory: &ChipMemory,
        address: u32,
        size: usize,
    ) -> Checked<(FetchedReceive, NextSegment)> {
        let link = self.read_next_segment(memory, address)?;
        let (mut sg_list, mut signaled, mut malformed) = (SgList::default(), false, None);
        self.read(memory, address, size.min(memory.spec.limits().max_wqe_size), |bytes| {
            let Some((&first, units)) = bytes.as_chunks::<DS_UNIT>().0.split_first() else {
                return Ok(());
            };
            let [_, control]: [CtrlSegment; 2] = transmute!(first);
            signaled = control.flags.signaled();
            for &unit in units {
                let segment: DataSegment = transmute!(unit);
                // The length must be 0 too, as on Tavor lkey 0x100 can be a real key.
                if segment.lkey == INVALID_LKEY && segment.byte_count == 0 {
                    // If Tavor knows only illumos's terminator, lkey 1, it takes this for a segment
                    // of 2 GiB.
                    if memory.spec.is_tavor() && memory.spec.takes(Reading::IgnoredTerminator) {
                        sg_list.push(Sge::of(segment));
                    }
                    break;
                }
                if segment.byte_count == 0
                    && segment.lkey == TAVOR_INVALID_LKEY
                    && memory.tolerate_on_tavor("a scatter list that ends with key 1")
                {
                    break;
                }
                // The inline bit must be 0 in a receive (the PRMs' `wqe_segment_data_ptr.always0`).
                if segment.byte_count.get() & INLINE_SEGMENT != 0 {
                    malformed =
                        Some(breach!(WqeFormat, "the receive at {address:#x} has {segment:?}"));
                    break;
                }
                // iPXE's `arbel_create_recv_wq` leaves zeros after its two segments, and no message
                // is long enough to reach the zeros.
                if segment == DataSegment::default() {
                    let harmless =
                        memory.tolerate_on_mem_free("a scatter list that is not terminated");
                    require!(harmless, UnterminatedScatterList, "the receive at {address:#x}");
                    sg_list.push(Sge::Unwritten);
                    break;
                }
                sg_list.push(Sge::of(segment));
            }
            Ok(())
        })?;
        let cqe_wqe = cqe_wqe_field(memory, address, size);
        Ok((FetchedReceive { cqe_wqe, pd: self.pd, sg_list, signaled, malformed }, link))
    }
}

/// The value by which a CQE names a WQE: its address, with Tavor adding the size in the low bits.
pub(super) fn cqe_wqe_field(memory: &ChipMemory, address: u32, size: usize) -> u32 {
    if memory.spec.is_tavor() { address | (size / DS_UNIT) as u32 } else { address }
}

/// A scatter/gather entry.
pub(super) enum Sge {
    Memory {
        lkey: u32,
        address: u64,
        len: u64,
    },
    Inline(Vec<u8>),
    /// The zeros after a receive's last segment, which the card takes for a segment of 2 GiB.
    Unwritten,
}

impl Sge {
    /// Decodes a data segment, in which a length of 0 means 2 GiB.
    pub fn of(segment: DataSegment) -> Self {
        let len = if segment.byte_count == 0 { 1 << 31 } else { segment.byte_count.get().into() };
        Self::Memory { lkey: segment.lkey.get(), address: segment.address.get(), len }
    }

    fn len(&self) -> u64 {
        match self {
            Self::Memory { len, .. } => *len,
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Unwritten => 1 << 31,
        }
    }
}

/// The part of one scatter/gather entry that a read or write of the list touches.
struct SgePart<'a> {
    sge: &'a Sge,
    /// The offset in the entry at which the part starts.
    skip: u64,
    /// The bytes of the caller's buffer that correspond to the part.
    share: Range<usize>,
}

/// A WQE's scatter/gather list.
#[derive(Default)]
pub(super) struct SgList {
    /// The entry of a list that has only one. This usual case needs no allocation.
    only: Option<Sge>,
    several: Vec<Sge>,
    len: u64,
}

impl SgList {
    #[inline(always)]
    pub fn push(&mut self, sge: Sge) {
        self.len += sge.len();
        if self.sges().is_empty() {
            self.only = Some(sge);
        } else {
            self.several.extend(self.only.take().into_iter().chain([sge]));
        }
    }

    pub fn sges(&self) -> &[Sge] {
        self.only.as_ref().map_or(&self.several, std::slice::from_ref)
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn check(&self, memory: &ChipMemory, access: TptAccess) -> Result<(), TptError> {
        self.sges().iter().try_for_each(|sge| match *sge {
            Sge::Memory { lkey, address, len } => memory.check(access, lkey, address, len),
            Sge::Inline(_) | Sge::Unwritten => Ok(()),
        })
    }

    /// The parts of the entries that hold the `len` bytes at `offset` in the message.
    fn parts(&self, offset: u64, len: usize) -> impl Iterator<Item = SgePart<'_>> {
        let mut end = 0;
        self.sges().iter().filter_map(move |sge| {
            let start = end;
            end += sge.len();
            let (from, to) = (start.max(offset), end.min(offset + len as u64));
            (from < to).then(|| SgePart {
                sge,
                skip: from - start,
                share: (from - offset) as usize..(to - offset) as usize,
            })
        })
    }

    pub fn read(
        &self,
        memory: &ChipMemory,
        pd: u32,
        offset: u64,
        out: &mut [u8],
    ) -> Result<(), TptError> {
        for SgePart { sge, skip, share } in self.parts(offset, out.len()) {
            let out = &mut out[share];
            match sge {
                &Sge::Memory { lkey, address, len } => {
                    let (at, following) =
                        (address.saturating_add(skip), len as usize - skip as usize - out.len());
                    memory.read_part(TptAccess::LocalRead(pd), lkey, at, out, following)?;
                }
                Sge::Inline(bytes) => out.copy_from_slice(&bytes[skip as usize..][..out.len()]),
                Sge::Unwritten => return Err(TptError::Denied("the segment was never written")),
            }
        }
        Ok(())
    }

    pub fn write(
        &self,
        memory: &ChipMemory,
        pd: u32,
        offset: u64,
        data: &[u8],
    ) -> Result<(), TptError> {
        for SgePart { sge, skip, share } in self.parts(offset, data.len()) {
            let written = !matches!(sge, Sge::Unwritten);
            require!(written, UnterminatedScatterList, "a message runs past the last segment");
            let Sge::Memory { lkey, address, .. } = *sge else {
                return Err(TptError::Denied("an inline segment cannot be written to"));
            };
            memory.write(
                TptAccess::LocalWrite(pd),
                lkey,
                address.saturating_add(skip),
                &data[share],
            )?;
        }
        Ok(())
    }
}

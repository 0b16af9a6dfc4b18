//! What all work queues share: reading WQEs, and the local memory that they name.

use std::ops::Range;

use mthca_abi::card::wqe::{DataSegment, END_OF_LIST_KEY, Link, MAX_SIZE, UNIT};
use zerocopy::transmute;

use super::memory::{Access, Fault, Memory};
use crate::violation::Checked;

/// How a queue reaches its WQEs.
#[derive(Clone, Copy)]
pub(super) struct WqeSource {
    /// The top half of every address.
    pub high: u32,
    pub key: u32,
    pub pd: u32,
}

pub(super) struct ReceiveWork {
    /// As its completion names it.
    pub wqe: u32,
    pub pd: u32,
    pub data: ScatterList,
}

impl WqeSource {
    fn address(&self, low: u32) -> u64 {
        u64::from(self.high) << 32 | u64::from(low)
    }

    /// Gives `parse` a copy of a WQE.
    #[inline(always)]
    pub fn read<T>(
        &self,
        memory: &Memory,
        address: u32,
        size: usize,
        parse: impl FnOnce(&[u8]) -> Checked<T>,
    ) -> Checked<T> {
        // Clearing room for the largest would take longer than all the rest.
        let (mut usual, mut largest) = ([0; 128], None);
        let bytes = match usual.get_mut(..size) {
            Some(bytes) => bytes,
            None => &mut largest.insert([0; MAX_SIZE])[..size],
        };
        let access = Access::LocalRead(self.pd);
        memory.read(access, self.key, self.address(address), bytes).map_err(Fault::on_ring)?;
        parse(bytes)
    }

    /// It is not counted as a read, as a card gets it with the rest of its WQE.
    pub fn link(&self, memory: &Memory, address: u32) -> Checked<Link> {
        let bus =
            memory.resolve::<Link>(Access::LocalRead(self.pd), self.key, self.address(address));
        let bus = bus.map_err(Fault::on_ring)?;
        memory.bus.uncounted(|| memory.bus.load(bus))
    }

    /// Reads a receive of at most `size` bytes, and its link.
    #[inline(always)]
    pub fn receive(
        &self,
        memory: &Memory,
        address: u32,
        size: usize,
    ) -> Checked<(ReceiveWork, Link)> {
        let link = self.link(memory, address)?;
        let mut data = ScatterList::default();
        self.read(memory, address, size.min(memory.spec.limits().max_wqe_size), |bytes| {
            for &unit in bytes.as_chunks::<UNIT>().0.iter().skip(1) {
                let segment: DataSegment = transmute!(unit);
                // On Tavor the key alone may be a real one.
                if segment.key == END_OF_LIST_KEY && segment.length == 0 {
                    break;
                }
                let written = segment != DataSegment::default();
                require!(written, UnterminatedScatterList, "the receive at {address:#x}");
                data.push(Piece::of(segment));
            }
            Ok(())
        })?;
        let wqe = completion_address(memory, address, size);
        Ok((ReceiveWork { wqe, pd: self.pd, data }, link))
    }
}

/// How a completion names a WQE. Tavor adds its size.
pub(super) fn completion_address(memory: &Memory, address: u32, size: usize) -> u32 {
    if memory.spec.is_tavor() { address | (size / UNIT) as u32 } else { address }
}

pub(super) enum Piece {
    Memory { key: u32, address: u64, len: u64 },
    Inline(Vec<u8>),
}

impl Piece {
    /// A length of 0 means 2 GiB.
    pub fn of(segment: DataSegment) -> Self {
        let len = if segment.length == 0 { 1 << 31 } else { segment.length.get().into() };
        Self::Memory { key: segment.key.get(), address: segment.address.get(), len }
    }

    fn len(&self) -> u64 {
        match self {
            Self::Memory { len, .. } => *len,
            Self::Inline(bytes) => bytes.len() as u64,
        }
    }
}

#[derive(Default)]
pub(super) struct ScatterList {
    /// A lone piece, which is the usual, is kept here and needs no allocation.
    only: Option<Piece>,
    several: Vec<Piece>,
    len: u64,
}

impl ScatterList {
    #[inline(always)]
    pub fn push(&mut self, piece: Piece) {
        self.len += piece.len();
        if self.pieces().is_empty() {
            self.only = Some(piece);
        } else {
            self.several.extend(self.only.take().into_iter().chain([piece]));
        }
    }

    pub fn pieces(&self) -> &[Piece] {
        self.only.as_ref().map_or(&self.several, std::slice::from_ref)
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn check(&self, memory: &Memory, access: Access) -> Result<(), Fault> {
        self.pieces().iter().try_for_each(|piece| match *piece {
            Piece::Memory { key, address, len } => memory.check(access, key, address, len),
            Piece::Inline(_) => Ok(()),
        })
    }

    /// The pieces under `len` bytes at `offset`: each with an offset in it and a share of `0..len`.
    fn parts(&self, offset: u64, len: usize) -> impl Iterator<Item = (&Piece, u64, Range<usize>)> {
        let mut end = 0;
        self.pieces().iter().filter_map(move |piece| {
            let start = end;
            end += piece.len();
            let (from, to) = (start.max(offset), end.min(offset + len as u64));
            (from < to)
                .then(|| (piece, from - start, (from - offset) as usize..(to - offset) as usize))
        })
    }

    pub fn read(&self, memory: &Memory, pd: u32, offset: u64, out: &mut [u8]) -> Result<(), Fault> {
        for (piece, skip, share) in self.parts(offset, out.len()) {
            let out = &mut out[share];
            match piece {
                Piece::Memory { key, address, .. } => {
                    memory.read(Access::LocalRead(pd), *key, address.saturating_add(skip), out)?;
                }
                Piece::Inline(bytes) => out.copy_from_slice(&bytes[skip as usize..][..out.len()]),
            }
        }
        Ok(())
    }

    pub fn write(&self, memory: &Memory, pd: u32, offset: u64, data: &[u8]) -> Result<(), Fault> {
        for (piece, skip, share) in self.parts(offset, data.len()) {
            let Piece::Memory { key, address, .. } = *piece else {
                return Err(Fault::Denied("an inline segment cannot be written to"));
            };
            memory.write(
                Access::LocalWrite(pd),
                key,
                address.saturating_add(skip),
                &data[share],
            )?;
        }
        Ok(())
    }
}

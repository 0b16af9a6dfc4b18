//! The local memory that a WQE names.

use std::ops::Range;

use mthca_abi::card::wqe::DataSegment;

use crate::chip::memory::{Access, Fault, Memory};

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
pub(super) struct ScatterList(pub Vec<Piece>);

impl ScatterList {
    pub fn len(&self) -> u64 {
        self.0.iter().map(Piece::len).sum()
    }

    pub fn check(&self, memory: &Memory, access: Access) -> Result<(), Fault> {
        self.0.iter().try_for_each(|piece| match *piece {
            Piece::Memory { key, address, len } => memory.check(access, key, address, len),
            Piece::Inline(_) => Ok(()),
        })
    }

    /// The pieces under `len` bytes at `offset`: each with an offset in it and a share of `0..len`.
    fn parts(&self, offset: u64, len: usize) -> impl Iterator<Item = (&Piece, u64, Range<usize>)> {
        let mut end = 0;
        self.0.iter().filter_map(move |piece| {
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

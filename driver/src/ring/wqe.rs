//! Writes a WQE's segments, one after another.

use std::mem::offset_of;

use mthca_abi::card::Number;
use mthca_abi::card::wqe::{
    AddressVector, DataSegment, DatagramSegment, INLINE, INLINE_HEADER_SIZE, MIN_STRIDE,
    TavorDatagramSegment, UNIT,
};
use mthca_abi::wire::header::Grh;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes};

use crate::platform::{Entries, Entry};

pub type WqeEntries = Entries<MIN_STRIDE>;

/// An entry for each WQE of a UD queue, for what the card keeps outside the WQE: the GRH of a
/// receive, or on Tavor the address vector of a send. Being the WQE's own, it needs no lifetime.
#[derive(Clone)]
pub struct Annex {
    pub entries: WqeEntries,
    /// The card's address of the first entry.
    pub address: u64,
    pub key: u32,
}

/// A WQE that the card cannot see yet.
pub struct Wqe<'a> {
    entry: Entry<'a, MIN_STRIDE>,
    len: usize,
    position: u32,
    annex: &'a Option<Annex>,
}

impl Annex {
    #[inline(always)]
    fn address_of(&self, position: u32) -> u64 {
        self.address + self.entries.offset_of(position) as u64
    }

    /// The GRH that the card wrote for the receive at `position`.
    pub fn grh(&self, position: u32) -> Grh {
        let entry = self.entries.entry(position);
        let dwords: [u32; 10] = std::array::from_fn(|n| entry.load32(4 * n));
        zerocopy::transmute!(dwords)
    }
}

impl<'a> Wqe<'a> {
    /// Starts at `offset`, as what comes before belongs to the ring.
    #[inline(always)]
    pub(super) fn new(
        entry: Entry<'a, MIN_STRIDE>,
        position: u32,
        offset: usize,
        annex: &'a Option<Annex>,
    ) -> Self {
        Self { entry, len: offset, position, annex }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Appends a datagram's destination. Every WQE of its queue has one here, so the reserved parts
    /// stay zero.
    #[inline(always)]
    pub fn push_destination(&mut self, address: &AddressVector, remote_qp: u32, qkey: u32) {
        match self.annex {
            None => self.put(offset_of!(DatagramSegment, address), address),
            Some(annex) => {
                annex.entries.entry(self.position).write(0, address.as_bytes());
                self.put(offset_of!(TavorDatagramSegment, address_key), &U32::new(annex.key));
                let place = U64::new(annex.address_of(self.position));
                self.put(offset_of!(TavorDatagramSegment, address), &place);
            }
        }
        // Both generations have these two in the same place.
        self.put(offset_of!(DatagramSegment, remote_qp), &Number::pack(remote_qp));
        self.put(offset_of!(DatagramSegment, qkey), &U32::new(qkey));
        self.len += size_of::<DatagramSegment>();
    }

    /// Appends the segment that takes a datagram's GRH, if this is a UD queue.
    pub(super) fn push_grh_segment(&mut self) {
        if let Some(annex) = self.annex {
            let address = annex.address_of(self.position);
            self.push(DataSegment::new(address, size_of::<Grh>() as u32, annex.key));
        }
    }

    /// Appends a layout.
    #[inline(always)]
    pub fn push<S: IntoBytes + Immutable>(&mut self, segment: S) {
        self.push_ready(&segment);
    }

    /// Likewise, straight from where it lies.
    #[inline(always)]
    pub fn push_ready<S: IntoBytes + Immutable>(&mut self, segment: &S) {
        self.put(0, segment);
        self.len += size_of::<S>();
    }

    /// Appends a data segment, unless it is empty: the card would take a length of 0 for 2 GiB.
    #[inline(always)]
    pub fn push_data(&mut self, segment: &DataSegment) {
        if segment.length != 0 {
            self.push_ready(segment);
        }
    }

    /// Appends an inline segment.
    #[inline(always)]
    pub fn push_inline(&mut self, data: &[u8]) {
        self.put(0, &U32::new(INLINE | data.len() as u32));
        self.entry.write_short(self.len + INLINE_HEADER_SIZE, data);
        self.len += (INLINE_HEADER_SIZE + data.len()).next_multiple_of(UNIT);
    }

    /// Writes a field of the segment that comes next.
    #[inline(always)]
    fn put<F: IntoBytes + Immutable>(&mut self, offset: usize, field: &F) {
        self.entry.write(self.len + offset, field.as_bytes());
    }
}

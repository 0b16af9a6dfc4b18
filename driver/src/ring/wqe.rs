//! Writes a WQE's segments, one after another.

use mthca_abi::card::Number;
use mthca_abi::card::wqe::{
    AddressVector, DataSegment, DatagramSegment, INLINE, INLINE_HEADER_SIZE, MIN_STRIDE,
    TavorDatagramSegment, UNIT,
};
use mthca_abi::wire::header::Grh;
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
        entries: &'a WqeEntries,
        position: u32,
        offset: usize,
        annex: &'a Option<Annex>,
    ) -> Self {
        Self { entry: entries.entry(position), len: offset, position, annex }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Appends a datagram's destination.
    #[inline(always)]
    pub fn push_destination(&mut self, address: &AddressVector, remote_qp: u32, qkey: u32) {
        let (remote_qp, qkey) = (Number::pack(remote_qp), qkey.into());
        let Some(annex) = self.annex else {
            return self.push(DatagramSegment {
                address: *address,
                remote_qp,
                qkey,
                reserved: 0.into(),
            });
        };
        Wqe::new(&annex.entries, self.position, 0, &None).push(*address);
        self.push(TavorDatagramSegment {
            address_key: annex.key.into(),
            address: annex.address_of(self.position).into(),
            remote_qp,
            qkey,
            ..Default::default()
        });
    }

    /// Appends the segment that takes a datagram's GRH, if this is a UD queue.
    pub(super) fn push_grh_segment(&mut self) {
        if let Some(annex) = self.annex {
            let address = annex.address_of(self.position);
            self.push(DataSegment::new(address, size_of::<Grh>() as u32, annex.key));
        }
    }

    /// Appends a layout whose size is a multiple of eight.
    #[inline(always)]
    pub fn push<S: IntoBytes + Immutable>(&mut self, segment: S) {
        const { assert!(size_of::<S>().is_multiple_of(8)) };
        self.push_words(segment.as_bytes().as_chunks().0);
    }

    /// Appends an inline segment.
    #[inline(always)]
    pub fn push_inline(&mut self, data: &[u8]) {
        let (first, rest) = data.split_at(data.len().min(8 - INLINE_HEADER_SIZE));
        let header = u64::from((INLINE | data.len() as u32).to_be());
        self.push_word(header | little_endian(first) << (8 * INLINE_HEADER_SIZE));
        let (words, tail) = rest.as_chunks();
        self.push_words(words);
        if !tail.is_empty() {
            self.push_word(little_endian(tail));
        }
        self.len = self.len.next_multiple_of(UNIT);
    }

    #[inline(always)]
    fn push_words(&mut self, words: &[[u8; 8]]) {
        for &word in words {
            self.push_word(u64::from_le_bytes(word));
        }
    }

    #[inline(always)]
    fn push_word(&mut self, word: u64) {
        self.entry.store64(self.len, word.to_le());
        self.len += 8;
    }
}

/// Packs fewer than eight bytes without a call to `memcpy`.
#[inline(always)]
fn little_endian(bytes: &[u8]) -> u64 {
    match (bytes.first_chunk(), bytes.last_chunk()) {
        // The two overlap, and agree where they do.
        (Some(&low), Some(&high)) => {
            let high = u64::from(u32::from_le_bytes(high)) << (8 * (bytes.len() - 4));
            u64::from(u32::from_le_bytes(low)) | high
        }
        _ => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

//! Writes a WQE's segments, one after another.

use mthca_abi::card::wqe::{INLINE, INLINE_HEADER_SIZE, MIN_STRIDE, UNIT};
use zerocopy::{Immutable, IntoBytes};

use crate::platform::{Entries, Entry};

pub type WqeEntries = Entries<MIN_STRIDE>;

/// A WQE that the card cannot see yet.
pub struct Wqe<'a> {
    entry: Entry<'a, MIN_STRIDE>,
    len: usize,
}

impl<'a> Wqe<'a> {
    /// Starts at `offset`, as the link before it belongs to the ring.
    #[inline(always)]
    pub(super) fn new(entry: Entry<'a, MIN_STRIDE>, offset: usize) -> Self {
        Self { entry, len: offset }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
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

//! Writes the segments of a WQE, one after another.
//!
//! The segments are those of Linux's `mthca_wqe.h`, in the order that libmthca's
//! `mthca_tavor_post_send` and `mthca_arbel_post_send` write them.

use std::mem::offset_of;

use mthca_abi::card::Number;
use mthca_abi::card::wqe::{
    AddressVector, DS_UNIT, DataSegment, INLINE_HEADER_SIZE, INLINE_SEGMENT, MIN_STRIDE,
    TavorUdSegment, UdSegment,
};
use mthca_abi::wire::header::Grh;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes};

use crate::platform::{RingEntries, RingEntry};

/// The ring of WQEs of one work queue.
pub type WqeEntries = RingEntries<MIN_STRIDE>;

/// A table beside a UD work queue, with an entry for each WQE, for data that the WQE points to: the
/// GRH of a receive or, on Tavor, the address vector of a send. An entry is in use exactly as long
/// as its WQE, so it is never allocated or freed.
#[derive(Clone)]
pub struct UdSideTable {
    pub entries: WqeEntries,
    /// The address of the first entry, as the card sees it through the lkey.
    pub address: u64,
    pub lkey: u32,
}

/// Writes a WQE that the card has not been told of yet.
pub struct WqeWriter<'a> {
    entry: RingEntry<'a, MIN_STRIDE>,
    /// The size of the WQE so far in bytes, which is also the offset of the next segment to be
    /// written.
    len: usize,
    position: u32,
    side_table: &'a Option<UdSideTable>,
}

impl UdSideTable {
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

impl<'a> WqeWriter<'a> {
    /// Starts writing `entry` at `offset`. The bytes before that, such as the link to the next WQE,
    /// are written by the send or receive ring.
    ///
    /// # Safety
    /// While the result lives, neither another thread nor the card may touch `entry` from `offset`
    /// on, or the side table's entry at `position`.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(super) unsafe fn new(
        entry: RingEntry<'a, MIN_STRIDE>,
        position: u32,
        offset: usize,
        side_table: &'a Option<UdSideTable>,
    ) -> Self {
        Self { entry, len: offset, position, side_table }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Appends the UD segment, which names a datagram's destination. On a mem-free card it contains
    /// the address vector; on Tavor it points to a copy in the side table.
    ///
    /// Every WQE of a UD send queue has this segment at the same offset, so its reserved fields
    /// stay zero without being written.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn push_ud_segment(&mut self, address: &AddressVector, remote_qpn: u32, qkey: u32) {
        match self.side_table {
            None => self.put(offset_of!(UdSegment, av), address),
            Some(side_table) => {
                // SAFETY: the caller of `new` promised that neither another thread nor the card
                // touches the side table's entry at `position` while `self` lives.
                unsafe { side_table.entries.entry(self.position).write(0, address.as_bytes()) };
                self.put(offset_of!(TavorUdSegment, lkey), &U32::new(side_table.lkey));
                let av_address = U64::new(side_table.address_of(self.position));
                self.put(offset_of!(TavorUdSegment, av_address), &av_address);
            }
        }
        // The destination QPN and the Q_Key have the same offsets in both generations' segments.
        self.put(offset_of!(UdSegment, dqpn), &Number::pack(remote_qpn));
        self.put(offset_of!(UdSegment, qkey), &U32::new(qkey));
        self.len += size_of::<UdSegment>();
    }

    /// On a UD receive queue, appends the data segment that scatters the 40-byte GRH into the side
    /// table. Does nothing on other queues.
    pub(super) fn push_grh_segment(&mut self) {
        if let Some(side_table) = self.side_table {
            let address = side_table.address_of(self.position);
            self.push(DataSegment::new(address, size_of::<Grh>() as u32, side_table.lkey));
        }
    }

    /// Appends a segment.
    #[inline(always)]
    pub fn push<S: IntoBytes + Immutable>(&mut self, segment: S) {
        self.push_ref(&segment);
    }

    /// Appends a segment by reference, which saves a copy of one that is already in memory.
    #[inline(always)]
    pub fn push_ref<S: IntoBytes + Immutable>(&mut self, segment: &S) {
        self.put(0, segment);
        self.len += size_of::<S>();
    }

    /// Appends a data segment, unless it is empty: the card would take a length of 0 for 2 GiB
    /// (illumos's `tavor_wqe_send_build`).
    #[inline(always)]
    pub fn push_data(&mut self, segment: &DataSegment) {
        if segment.byte_count != 0 {
            self.push_ref(segment);
        }
    }

    /// Like [`push_data`](Self::push_data), but skips the test if the segment `is_known_not_empty`.
    #[inline(always)]
    pub fn push_data_unless_empty(&mut self, segment: &DataSegment, is_known_not_empty: bool) {
        if is_known_not_empty { self.push_ref(segment) } else { self.push_data(segment) }
    }

    /// Appends an inline segment: a length word and a copy of `data`, padded to 16 bytes.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn push_inline(&mut self, data: &[u8]) {
        self.put(0, &U32::new(INLINE_SEGMENT | data.len() as u32));
        // SAFETY: the bytes lie beyond the offset given to `new`, whose caller promised that
        // neither another thread nor the card touches that part of the WQE while `self` lives.
        unsafe { self.entry.write_short(self.len + INLINE_HEADER_SIZE, data) };
        self.len += (INLINE_HEADER_SIZE + data.len()).next_multiple_of(DS_UNIT);
    }

    /// Like [`push_inline`](Self::push_inline), for data that lies in several `parts`.
    #[cfg(feature = "raw")]
    #[allow(unsafe_code)]
    pub fn push_inline_parts<'b>(&mut self, parts: impl Iterator<Item = &'b [u8]>) {
        let mut len = 0;
        for part in parts {
            // SAFETY: as in `push_inline`.
            unsafe { self.entry.write(self.len + INLINE_HEADER_SIZE + len, part) };
            len += part.len();
        }
        self.put(0, &U32::new(INLINE_SEGMENT | len as u32));
        self.len += (INLINE_HEADER_SIZE + len).next_multiple_of(DS_UNIT);
    }

    /// Writes `field` at `offset` within the segment that is being appended.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn put<F: IntoBytes + Immutable>(&mut self, offset: usize, field: &F) {
        // SAFETY: the bytes lie at or beyond the offset given to `new`, whose caller promised that
        // neither another thread nor the card touches that part of the WQE while `self` lives.
        unsafe { self.entry.write(self.len + offset, field.as_bytes()) };
    }
}

//! The ownership protocol of completion and event queues, whose entries the card writes and the
//! driver reads.
//!
//! The last byte of each 32-byte entry has an owner bit. The card writes the entry and clears the
//! bit; the driver reads the entry, sets the bit again, and then tells the card its consumer index.
//!
//! Sources: `next_cqe_sw` and `set_cqe_hw` in Linux's `mthca_cq.c`, and `next_eqe_sw` and
//! `set_eqe_hw` in `mthca_eq.c`.

use mthca_abi::card::ENTRY_OWNER_HW;

use crate::platform::{RingEntries, RingEntry};

/// The size in bytes of a CQE and of an EQE.
pub const ENTRY_SIZE: usize = 32;
const LAST_DWORD: usize = ENTRY_SIZE - 4;
/// The last dword of an entry that the card owns, in the card's byte order.
const HW_OWNED: u32 = (ENTRY_OWNER_HW as u32).to_be();

/// The entries of a CQ or an EQ, and the driver's consumer index in them.
pub struct OwnershipRing {
    entries: RingEntries<ENTRY_SIZE>,
    consumer_index: u32,
}

/// Lets a thread other than the poller see how full a ring is.
pub struct OwnershipView(RingEntries<ENTRY_SIZE>);

/// An entry that the card has written and handed to software.
#[derive(Clone, Copy)]
pub struct SwOwnedEntry<'a> {
    raw: RingEntry<'a, ENTRY_SIZE>,
    /// The entry's last dword, as it was read to test the owner bit.
    last: u32,
}

/// The software-owned entry at the consumer index, with the means to release it.
pub struct OldestEntry<'a> {
    pub entry: SwOwnedEntry<'a>,
    next: u32,
    consumer_index: &'a mut u32,
}

impl OldestEntry<'_> {
    /// Hands the entry back to the card and advances the consumer index. Returns the new index,
    /// which the caller reports to the card.
    ///
    /// The owner bit must be set before the card learns of that index, or this store could land on
    /// a new entry. The release store or the barrier that comes with the report ensures that.
    #[inline(always)]
    pub fn release(&mut self) -> u32 {
        self.entry.hand_back();
        *self.consumer_index = self.next;
        self.next
    }
}

impl<'a> SwOwnedEntry<'a> {
    #[inline(always)]
    fn at(entry: RingEntry<'a, ENTRY_SIZE>) -> Option<Self> {
        // An acquire load, so that the owner bit is read before the rest of the entry.
        let last = entry.observe(LAST_DWORD);
        (last & HW_OWNED == 0).then_some(Self { raw: entry, last })
    }

    /// Makes the entry the card's again. The caller advances the consumer index over it.
    #[inline(always)]
    pub fn hand_back(self) {
        self.raw.store32(LAST_DWORD, HW_OWNED);
    }

    /// The dword at `offset`, in the card's byte order.
    #[inline(always)]
    pub fn dword(self, offset: usize) -> u32 {
        if offset == LAST_DWORD { self.last } else { self.raw.load32(offset) }
    }

    pub fn dwords(self) -> [u32; ENTRY_SIZE / 4] {
        std::array::from_fn(|n| self.dword(4 * n))
    }
}

impl OwnershipView {
    /// Counts the entries that software owns. It looks at them all, as only the poller knows where
    /// they start.
    pub fn written(&self) -> u32 {
        let is_written = |&index: &u32| SwOwnedEntry::at(self.0.smallest_entry(index)).is_some();
        (0..self.0.count()).filter(is_written).count() as u32
    }
}

impl OwnershipRing {
    /// Marks every entry as owned by the card.
    pub fn new(entries: RingEntries<ENTRY_SIZE>) -> Self {
        assert_eq!(entries.size() as usize, ENTRY_SIZE);
        for position in 0..entries.count() {
            entries.smallest_entry(position).store32(LAST_DWORD, HW_OWNED);
        }
        Self { entries, consumer_index: 0 }
    }

    pub fn view(&self) -> OwnershipView {
        OwnershipView(self.entries.clone())
    }

    pub fn count(&self) -> u32 {
        self.entries.count()
    }

    /// The consumer index: how many entries have been released, modulo 2^32.
    #[inline(always)]
    pub fn consumer_index(&self) -> u32 {
        self.consumer_index
    }

    /// The entry at the consumer index, if the card has written it.
    #[inline(always)]
    pub fn peek(&self) -> Option<SwOwnedEntry<'_>> {
        self.entry_at(self.consumer_index)
    }

    /// Advances the consumer index over `count` entries that have been handed back, and returns it.
    #[inline(always)]
    pub fn advance(&mut self, count: u32) -> u32 {
        self.consumer_index = self.consumer_index.wrapping_add(count);
        self.consumer_index
    }

    /// The entry at `position`, if the card has written it.
    #[inline(always)]
    pub fn entry_at(&self, position: u32) -> Option<SwOwnedEntry<'_>> {
        SwOwnedEntry::at(self.entries.smallest_entry(position))
    }

    /// The entry at the consumer index, if the card has written it, with the means to release it.
    #[inline(always)]
    pub fn oldest(&mut self) -> Option<OldestEntry<'_>> {
        let next = self.consumer_index.wrapping_add(1);
        let entry = SwOwnedEntry::at(self.entries.smallest_entry(self.consumer_index))?;
        Some(OldestEntry { entry, next, consumer_index: &mut self.consumer_index })
    }

    /// Releases each entry that the card has written and passes a copy to `handle`. It stops after
    /// one lap of the ring, so that a faulty card cannot hold the thread for ever.
    ///
    /// `report` tells the card the consumer index. It is called every `spare` entries and at the
    /// end.
    pub fn drain(
        &mut self,
        spare: u32,
        report: impl Fn(u32),
        mut handle: impl FnMut([u32; ENTRY_SIZE / 4]),
    ) {
        for _ in 0..self.count() {
            let Some(mut oldest) = self.oldest() else { break };
            let dwords = oldest.entry.dwords();
            if oldest.release().is_multiple_of(spare) {
                report(self.consumer_index);
            }
            handle(dwords);
        }
        report(self.consumer_index);
    }

    /// How many entries the card has written that are not yet released.
    pub fn pending(&self) -> u32 {
        let written =
            |&distance: &u32| self.entry_at(self.consumer_index.wrapping_add(distance)).is_some();
        (0..self.count()).take_while(written).count() as u32
    }

    /// Sets the consumer index to `position` and copies the unreleased entries of `old` there. This
    /// follows RESIZE_CQ, after which the card writes to this ring and no longer to `old`.
    pub fn copy_pending(&mut self, old: &Self, position: u32) {
        self.consumer_index = position;
        for distance in 0..old.pending() {
            let entry = self.entries.smallest_entry(position.wrapping_add(distance));
            let dwords =
                old.entry_at(old.consumer_index.wrapping_add(distance)).map(SwOwnedEntry::dwords);
            (0..)
                .zip(dwords.into_iter().flatten())
                .for_each(|(n, dword)| entry.store32(4 * n, dword));
        }
    }
}

//! A ring that the card fills and the driver reads: the entries of a completion or event queue.

use mthca_abi::card::OWNED_BY_CARD;

use crate::platform::{Entries, Entry};

pub const ENTRY_SIZE: usize = 32;
const LAST_DWORD: usize = ENTRY_SIZE - 4;
const CARDS_TURN: u32 = (OWNED_BY_CARD as u32).to_be();

pub struct OwnedRing {
    entries: Entries<ENTRY_SIZE>,
    position: u32,
}

/// An entry that the card has written.
#[derive(Clone, Copy)]
pub struct Filled<'a> {
    entry: Entry<'a, ENTRY_SIZE>,
    last: u32,
}

/// The entry that is next to be read.
pub struct Oldest<'a> {
    pub filled: Filled<'a>,
    next: u32,
    position: &'a mut u32,
}

impl Oldest<'_> {
    /// Gives it back, and returns the consumer index to tell the card next.
    #[inline(always)]
    pub fn release(&mut self) -> u32 {
        self.filled.entry.store32(LAST_DWORD, CARDS_TURN);
        *self.position = self.next;
        self.next
    }
}

impl<'a> Filled<'a> {
    #[inline(always)]
    fn at(entry: Entry<'a, ENTRY_SIZE>) -> Option<Self> {
        let last = entry.observe(LAST_DWORD);
        (last & CARDS_TURN == 0).then_some(Self { entry, last })
    }

    /// The raw dword at `offset`.
    #[inline(always)]
    pub fn dword(self, offset: usize) -> u32 {
        if offset == LAST_DWORD { self.last } else { self.entry.load32(offset) }
    }

    pub fn dwords(self) -> [u32; ENTRY_SIZE / 4] {
        std::array::from_fn(|n| self.dword(4 * n))
    }
}

impl OwnedRing {
    /// Gives every entry to the card.
    pub fn new(entries: Entries<ENTRY_SIZE>) -> Self {
        assert_eq!(entries.size() as usize, ENTRY_SIZE);
        for position in 0..entries.count() {
            entries.smallest_entry(position).store32(LAST_DWORD, CARDS_TURN);
        }
        Self { entries, position: 0 }
    }

    pub fn count(&self) -> u32 {
        self.entries.count()
    }

    /// The free-running consumer index.
    #[inline(always)]
    pub fn position(&self) -> u32 {
        self.position
    }

    /// The oldest entry, if the card has written it.
    #[inline(always)]
    pub fn peek(&self) -> Option<Filled<'_>> {
        self.filled(self.position)
    }

    #[inline(always)]
    fn filled(&self, position: u32) -> Option<Filled<'_>> {
        Filled::at(self.entries.smallest_entry(position))
    }

    /// Likewise, with the means to give it back.
    #[inline(always)]
    pub fn oldest(&mut self) -> Option<Oldest<'_>> {
        let next = self.position.wrapping_add(1);
        let filled = Filled::at(self.entries.smallest_entry(self.position))?;
        Some(Oldest { filled, next, position: &mut self.position })
    }

    /// Gives back and handles what the card has written, but a lap at most. Has `report` tell the
    /// card the consumer index every `spare` entries, and at the end.
    pub fn drain(
        &mut self,
        spare: u32,
        report: impl Fn(u32),
        mut handle: impl FnMut([u32; ENTRY_SIZE / 4]),
    ) {
        for _ in 0..self.count() {
            let Some(mut oldest) = self.oldest() else { break };
            let dwords = oldest.filled.dwords();
            if oldest.release().is_multiple_of(spare) {
                report(self.position);
            }
            handle(dwords);
        }
        report(self.position);
    }

    /// How many entries the card has written that are not yet released.
    pub fn pending(&self) -> u32 {
        let written = |&distance: &u32| self.filled(self.position.wrapping_add(distance)).is_some();
        (0..self.count()).take_while(written).count() as u32
    }

    /// Takes over the pending entries of `old`, which the card has left for this ring, and puts the
    /// first at `position`.
    pub fn take_over(&mut self, old: &Self, position: u32) {
        self.position = position;
        for distance in 0..old.pending() {
            let entry = self.entries.smallest_entry(position.wrapping_add(distance));
            let dwords = old.filled(old.position.wrapping_add(distance)).map(Filled::dwords);
            (0..)
                .zip(dwords.into_iter().flatten())
                .for_each(|(n, dword)| entry.store32(4 * n, dword));
        }
    }
}

//! A ring that the card fills and the driver reads: the entries of a completion or event queue.

use mthca_abi::card::OWNED_BY_CARD;

use crate::platform::Entries;

pub const ENTRY_SIZE: usize = 32;
const LAST_DWORD: usize = ENTRY_SIZE - 4;
const CARDS_TURN: u32 = (OWNED_BY_CARD as u32).to_be();

pub struct OwnedRing {
    entries: Entries<ENTRY_SIZE>,
    position: u32,
}

impl OwnedRing {
    /// Gives every entry to the card.
    pub fn new(entries: Entries<ENTRY_SIZE>) -> Self {
        for position in 0..entries.count() {
            entries.entry(position).store32(LAST_DWORD, CARDS_TURN);
        }
        Self { entries, position: 0 }
    }

    /// The free-running consumer index.
    #[inline(always)]
    pub fn position(&self) -> u32 {
        self.position
    }

    /// A copy of the oldest entry, if the card has written it.
    #[inline(always)]
    pub fn peek(&self) -> Option<[u32; 8]> {
        let entry = self.entries.entry(self.position);
        let last = entry.observe(LAST_DWORD);
        (last & CARDS_TURN == 0)
            .then(|| std::array::from_fn(|n| if n == 7 { last } else { entry.load32(4 * n) }))
    }

    /// Gives the oldest entry back, and returns the consumer index to tell the card next.
    #[inline(always)]
    pub fn release(&mut self) -> u32 {
        let position = self.position;
        self.entries.entry(position).store32(LAST_DWORD, CARDS_TURN);
        self.position = position.wrapping_add(1);
        position.wrapping_add(1)
    }

    /// How many entries the card has written that are not yet released.
    pub fn pending(&self) -> u32 {
        let written = |&distance: &u32| {
            let entry = self.entries.entry(self.position.wrapping_add(distance));
            entry.observe(LAST_DWORD) & CARDS_TURN == 0
        };
        (0..self.entries.count()).take_while(written).count() as u32
    }
}

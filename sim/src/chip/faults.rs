//! The faults that a test has planned for a card.

use mthca_abi::card::command::{Opcode, Status};

/// Something that goes wrong once. See [`Card::plan_fault`](crate::Card::plan_fault).
///
/// Garbage is seeded. It ranges from one wrong bit to nothing but zeros, ones or noise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CardFault {
    /// A command does nothing, and ends with an internal error.
    CommandFails,
    /// A command holds the command register until a reset.
    CommandStalls,
    /// At a command, the card has a [fatal error](crate::Card::raise_fatal_error).
    CrashesAtCommand,
    /// At a command, the card [goes from the bus](crate::Card::set_present).
    VanishesAtCommand,
    /// Memory cannot be mapped for DMA, as when the locked-memory limit is reached.
    MappingFails,
    /// A DMA mapping cannot be removed.
    UnmappingFails,
    /// A command that has a reply succeeds, and the reply holds garbage.
    GarbledReply,
    /// An entry of a completion queue holds garbage.
    GarbledCompletion,
    /// An entry of an event queue holds garbage.
    GarbledEvent,
}

#[derive(Clone, Copy)]
pub(crate) enum CommandFault {
    Fail(Status),
    Stall,
}

/// Each fault applies once, and outlives a reset.
#[derive(Default)]
pub(crate) struct Faults {
    /// For the next command of an opcode.
    pub by_opcode: Vec<(Opcode, CommandFault)>,
    /// With the occasions that each has yet to let pass.
    pub by_count: Vec<(CardFault, u64)>,
}

impl Faults {
    pub fn pending(&self) -> usize {
        self.by_opcode.len() + self.by_count.len()
    }

    /// Counts an occasion for `fault`, and says whether it happens.
    pub fn strikes(&mut self, fault: CardFault) -> bool {
        if self.by_count.is_empty() {
            return false;
        }
        let due = self.by_count.iter().position(|&planned| planned == (fault, 0));
        for (_, left) in self.by_count.iter_mut().filter(|(planned, _)| *planned == fault) {
            *left = left.saturating_sub(1);
        }
        due.map(|at| self.by_count.remove(at)).is_some()
    }

    pub(super) fn for_command(&mut self, opcode: Opcode) -> Option<CommandFault> {
        let fails = self.strikes(CardFault::CommandFails);
        let stalls = self.strikes(CardFault::CommandStalls);
        match self.by_opcode.iter().position(|(target, _)| *target == opcode) {
            Some(at) => Some(self.by_opcode.remove(at).1),
            None if stalls => Some(CommandFault::Stall),
            None => fails.then_some(CommandFault::Fail(Status::InternalError)),
        }
    }

    /// Counts an occasion for `fault`, and garbles `bytes` if it happens.
    pub(super) fn garble(&mut self, fault: CardFault, bytes: &mut [u8], rng: &mut fastrand::Rng) {
        if !self.strikes(fault) {
            return;
        }
        match rng.u8(..16) {
            0 => bytes.fill(0),
            1 => bytes.fill(0xff),
            2 => rng.fill(bytes),
            // Most garbage is slight, as that gets past the reader's first checks.
            3..6 => flip_a_bit(bytes, rng),
            _ => {
                for _ in 0..rng.usize(1..=bytes.len().div_ceil(8)) {
                    let values = [0, 0xff, rng.u8(..), rng.u8(..)];
                    bytes[rng.usize(..bytes.len())] = values[rng.usize(..values.len())];
                }
            }
        }
    }
}

pub(crate) fn flip_a_bit(bytes: &mut [u8], rng: &mut fastrand::Rng) {
    bytes[rng.usize(..bytes.len())] ^= 1 << rng.u8(..8);
}

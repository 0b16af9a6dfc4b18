//! The faults that a test has planned for a card.

use mthca_abi::card::command::{Opcode, Status};

/// Something that goes wrong once. See [`Card::plan_fault`](crate::Card::plan_fault).
///
/// The garbage of the `Garbled` faults is drawn from the fabric's seed. It may be one wrong bit, a
/// few wrong bytes, or all zeros, all ones or all noise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CardFault {
    /// A command does nothing, and ends with an internal error.
    CommandFails,
    /// A command holds the command register until a reset.
    CommandStalls,
    /// At a command, the card has a [fatal error](crate::Card::raise_fatal_error).
    CrashesAtCommand,
    /// At a command, the card [leaves the bus](crate::Card::set_present).
    VanishesAtCommand,
    /// Memory cannot be mapped for DMA, as when the locked-memory limit is reached.
    MappingFails,
    /// A DMA mapping cannot be removed.
    UnmappingFails,
    /// A command that has a reply succeeds, and the reply holds garbage.
    GarbledReply,
    /// An entry of a completion queue holds garbage. If the garbage names another request that
    /// could have ended, the driver hands back a buffer that the card may still write.
    GarbledCompletion,
    /// An entry of an event queue holds garbage.
    GarbledEvent,
    /// An event is lost, and the card reports in its place that the event queue has overflowed.
    EventQueueOverflows,
}

#[derive(Clone, Copy)]
pub(crate) enum CommandFault {
    Fail(Status),
    Stall,
}

/// A fault that happens after `skip` more occasions for it have passed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CountedFault {
    pub fault: CardFault,
    pub skip: u64,
}

/// A card's planned faults. Each happens once, and outlives a reset.
#[derive(Default)]
pub(crate) struct PlannedFaults {
    /// Faults that each wait for the next command with their opcode.
    pub by_opcode: Vec<(Opcode, CommandFault)>,
    /// Faults that each wait for a number of occasions to pass.
    pub by_count: Vec<CountedFault>,
    /// Whether firmware refuses every Set of PortCounters. Unlike the others, this fault lasts.
    pub refuses_counter_clears: bool,
}

impl PlannedFaults {
    pub fn pending(&self) -> usize {
        self.by_opcode.len() + self.by_count.len()
    }

    /// Counts an occasion for `fault`, and returns whether the fault happens now.
    pub fn trigger(&mut self, fault: CardFault) -> bool {
        if self.by_count.is_empty() {
            return false;
        }
        let due =
            self.by_count.iter().position(|&planned| planned == CountedFault { fault, skip: 0 });
        for planned in self.by_count.iter_mut().filter(|planned| planned.fault == fault) {
            planned.skip = planned.skip.saturating_sub(1);
        }
        due.map(|at| self.by_count.remove(at)).is_some()
    }

    /// Counts a command as an occasion for failing and for stalling, and returns the fault that it
    /// meets, if any.
    pub(super) fn trigger_for_command(&mut self, opcode: Opcode) -> Option<CommandFault> {
        let fails = self.trigger(CardFault::CommandFails);
        let stalls = self.trigger(CardFault::CommandStalls);
        match self.by_opcode.iter().position(|(target, _)| *target == opcode) {
            Some(at) => Some(self.by_opcode.remove(at).1),
            None if stalls => Some(CommandFault::Stall),
            None => fails.then_some(CommandFault::Fail(Status::InternalError)),
        }
    }

    /// Counts an occasion for `fault`, and garbles `bytes` if it happens.
    pub(super) fn garble(&mut self, fault: CardFault, bytes: &mut [u8], rng: &mut fastrand::Rng) {
        if !self.trigger(fault) {
            return;
        }
        match rng.u8(..16) {
            0 => bytes.fill(0),
            1 => bytes.fill(0xff),
            2 => rng.fill(bytes),
            // Most garbage is slight, as slight garbage gets past the driver's first checks.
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

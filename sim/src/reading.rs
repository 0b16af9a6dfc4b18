//! Readings: alternative behaviours of a card, where no source says what a real card does.

use std::fmt;
use std::str::FromStr;

/// Declares [`Reading`], with the name that each reading has on a command line.
macro_rules! readings {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// A way in which a real card may differ from the simulator's default, as neither the
        /// manuals nor the drivers that ran on the cards rule it out.
        ///
        /// A program that is to work on a real card must work under each reading. See
        /// [`FabricBuilder::readings`](crate::FabricBuilder::readings).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Reading {
            $($(#[$doc])* $variant,)*
        }

        impl Reading {
            /// Every reading. Later releases may add more.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

readings! {
    /// The fields of a completion entry (CQE) that are reserved, or not valid for its kind, hold
    /// junk.
    JunkInCompletions = "junk-in-completions",
    /// The reserved fields of an event entry (EQE) hold junk.
    JunkInEvents = "junk-in-events",
    /// The reserved and unused fields of a command's reply hold junk.
    JunkInReplies = "junk-in-replies",
    /// A refused command leaves junk in its output mailbox.
    JunkAfterRefusal = "junk-after-refusal",
    /// The catastrophic error buffer holds junk until 2 s after INIT_HCA.
    JunkInErrorBuffer = "junk-in-error-buffer",
    /// A datagram that has no GRH leaves junk in the 40 bytes that are kept for one.
    JunkInGrh = "junk-in-grh",
    /// A receive's completion gives its packet's BTH opcode without the three bits of the
    /// transport.
    BareOpcodes = "bare-opcodes",
    /// The command register (HCR) sometimes reads as all ones while a command runs.
    PassingAllOnes = "passing-all-ones",
    /// ERR2RST, 2ERR and QUERY_QP are refused for a queue pair that is in the reset state.
    RefusedInReset = "refused-in-reset",
    /// Events come up to 300 µs after their causes.
    LateEvents = "late-events",
    /// A queue pair flushes its requests up to 300 µs after it has entered the error state.
    SlowFlush = "slow-flush",
    /// An idle send queue stays in the draining state, on its way to SQD, for up to 300 µs.
    SlowDrain = "slow-drain",
    /// A mem-free card finds the receives that are posted in the error state, and flushes them
    /// within 50 ms.
    PolledLateReceives = "polled-late-receives",
    /// Tavor ignores a receive doorbell in the error state.
    IgnoredLateReceives = "ignored-late-receives",
    /// Tavor writes an error completion for each doorbell of a failed chain.
    ErrorPerDoorbell = "error-per-doorbell",
    /// Tavor remembers a request to arm a completion queue that comes between the queue's event and
    /// its disarming.
    KeptArming = "kept-arming",
    /// A UC or UD queue pair goes on working after a receive has failed.
    SurvivedReceiveErrors = "survived-receive-errors",
    /// A path migration that software asked for raises no event on the card that was asked.
    QuietMigration = "quiet-migration",
    /// Firmware sends each trap once, whether or not it is repressed.
    UnrepeatedTraps = "unrepeated-traps",
    /// Firmware's MGID_HASH spreads multicast groups over the whole table.
    SpreadHash = "spread-hash",
    /// A mem-free card loops packets back only on an active port.
    ActiveLoopbackOnly = "active-loopback-only",
    /// The catastrophic error event of a shared receive queue names one of its queue pairs, if it
    /// has any.
    SrqEventNamesQp = "srq-event-names-qp",
    /// Tavor does not take lkey 0x100 for the end of a scatter list, so a message that is too long
    /// for such a receive fails with a protection error.
    IgnoredTerminator = "ignored-terminator",
    /// Tavor interrupts up to 300 µs before the event is in memory.
    EarlyInterrupts = "early-interrupts",
    /// The MT25208 in native mode has locally attached memory (LAM): ENABLE_LAM succeeds, and
    /// SYS_DIS is refused.
    FittedMemory = "fitted-memory",
    /// Loading an alternate path replaces its RNR retry count, whatever the optional parameter mask
    /// says.
    ReplacedRnrRetries = "replaced-rnr-retries",
    /// Firmware's performance agent supports AllPortSelect: port 255 stands for all ports together.
    AllPortSelect = "all-port-select",
}

/// The set of readings that a card takes, with a bit for each.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Readings(u64);

impl Readings {
    /// Draws a set from `seed`, in which each reading has even odds.
    pub fn drawn(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed).u64(..))
    }

    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    pub fn bits(self) -> u64 {
        self.0
    }

    pub fn contains(self, reading: Reading) -> bool {
        self.0 >> reading as u32 & 1 != 0
    }

    pub fn iter(self) -> impl Iterator<Item = Reading> {
        Reading::ALL.iter().copied().filter(move |&reading| self.contains(reading))
    }
}

impl FromIterator<Reading> for Readings {
    fn from_iter<I: IntoIterator<Item = Reading>>(readings: I) -> Self {
        Self(readings.into_iter().fold(0, |bits, reading| bits | 1 << reading as u32))
    }
}

/// Shows the reading's name, such as `late-events`.
impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is not a [`Reading`]'s.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown reading `{0}`; the readings are {names}", names = names())]
pub struct UnknownReading(String);

fn names() -> String {
    Reading::ALL.iter().map(Reading::to_string).collect::<Vec<_>>().join(", ")
}

/// Parses a reading's name in any case, with hyphens, underscores, spaces or none of them. The word
/// `all` is known only to the `mthca sim` command; a program uses [`Reading::ALL`].
impl FromStr for Reading {
    type Err = UnknownReading;

    fn from_str(name: &str) -> Result<Self, UnknownReading> {
        let letters = |text: &str| text.trim().replace(['-', '_', ' '], "").to_lowercase();
        let reading = Self::ALL.iter().find(|reading| letters(reading.name()) == letters(name));
        reading.copied().ok_or_else(|| UnknownReading(name.to_owned()))
    }
}

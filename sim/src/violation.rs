//! The rules that a driver must keep, and reports of broken ones.
//!
//! What an application or a peer can do wrong through a correct driver (a bad key, a short buffer,
//! a full completion queue) is no violation. It ends in an error completion or an event.

use std::fmt;

/// Something that real hardware would punish, often silently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rule {
    /// The card was touched while it was restarting.
    AccessDuringReset,
    /// Configuration dword 0x58 or 0x5c, a window into the chip, was touched.
    ChipWindow,
    /// A BAR was touched while memory decoding was off.
    DecodingOff,
    /// A register was not accessed as one dword, or a doorbell not as one 64-bit store.
    AccessWidth,
    /// An offset that holds no register was touched.
    UnknownRegister,
    /// The card needed memory before bus mastering was on.
    BusMasterOff,
    /// The card was given a bus address that the IOMMU does not allow.
    DmaFault,
    /// Memory was taken out of the IOMMU while the card still owned it.
    UnmappedWhileOwned,
    /// A bus address that the card serves from its own memory was mapped in the IOMMU.
    MappedOverCardMemory,

    /// The command register was written while `go` was set.
    CommandWhileBusy,
    /// More event-mode commands were pending than firmware allows.
    TooManyCommands,
    /// A polled command was posted while event-mode commands were pending.
    MixedCommandModes,
    /// An event-mode command was posted with no event queue for its result.
    NoCommandEventQueue,
    /// A mailbox was not aligned to 4 KiB.
    MailboxAlignment,
    /// A command came at the wrong point of bring-up or tear-down.
    CommandOrder,
    /// A command's modifier or mailbox held a value that firmware refuses.
    BadParameter,
    /// The card has this feature but the simulator does not, or no card has it.
    NotModelled,

    /// A block of firmware memory or ICM was not aligned to its size.
    BlockAlignment,
    /// Firmware memory or ICM was not zeroed before it was mapped.
    MemoryNotZeroed,
    /// Firmware was given less memory than it asked for.
    TooLittleMemory,
    /// An ICM page was mapped twice, or lies beyond the size that was set.
    IcmRange,
    /// A context, translation, read entry or doorbell record lies in unmapped ICM.
    IcmNotMapped,
    /// ICM was unmapped while something in it was in use.
    IcmInUse,
    /// Context tables overlap, are misaligned or do not fit.
    TableLayout,
    /// Software wrote to a context that the card owned.
    ContextOverwritten,
    /// A number or table entry that firmware reserves was used.
    ReservedResource,
    /// A resource was created twice, or used without having been created.
    ResourceState,
    /// A resource was freed, or the card closed, while something still relied on it.
    ResourceInUse,

    /// An MPT entry lacked a mandatory flag, or its key did not match its index.
    MptFormat,
    /// A key broke the MT25204's promise that bit 23 repeats bit 3.
    SinaiKey,
    /// An MTT entry lacked its present bit or was not aligned to the region's page size.
    MttFormat,
    /// A queue's own key did not let the card reach its ring.
    QueueKey,

    /// A doorbell record did not carry its queue's number and kind.
    RecordOwner,
    /// Records of the two groups were interleaved in a UAR's context, or one was used twice.
    RecordPlacement,
    /// A new queue's doorbell record did not start at zero.
    StaleRecord,
    /// A doorbell was rung before its record was written.
    RecordBehindDoorbell,
    /// A doorbell named a queue that does not exist or that belongs to another UAR.
    DoorbellTarget,
    /// A send doorbell counted no WQEs, or did not start where the last one ended.
    DoorbellSequence,
    /// A send doorbell and the link to its first WQE disagreed.
    DoorbellMismatch,
    /// A send was posted before its queue pair was ready to send.
    SendBeforeReady,
    /// More WQEs were posted than the ring holds.
    WorkQueueOverflow,
    /// A WQE's link had the wrong address, size or flags.
    WqeLink,
    /// A WQE's flags or segments did not fit its opcode and size.
    WqeFormat,
    /// A short scatter list did not end with key 0x100.
    UnterminatedScatterList,
    /// A send on QP0 or QP1 had wrong flags or headers.
    MlxFormat,
    /// An address vector was misaligned, or lacked a value that the card needs.
    AddressVector,
    /// A multicast entry was chained outside the upper half of its table.
    MulticastChain,
    /// A queue pair's context held a value that the card cannot work with.
    QpContext,
    /// A queue pair was asked for a transition that its state does not allow.
    QpTransition,

    /// A completion or event was due in an entry that software had not handed to the card.
    EntryNotReturned,
    /// A consumer index was ahead of what the card had produced.
    ConsumerIndex,
    /// A completion queue was armed with a wrong command or sequence number.
    ArmSequence,
    /// Tavor: an event queue was armed again with a completion event's CQ not disarmed.
    CqNotDisarmed,
    /// An event queue overflowed.
    EventQueueOverflow,
}

/// A broken [`Rule`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    card: usize,
    breach: Breach,
}

impl Violation {
    pub(crate) fn new(card: usize, breach: Breach) -> Self {
        Self { card, breach }
    }

    /// The rule that was broken.
    pub fn rule(&self) -> Rule {
        self.breach.rule()
    }

    /// The index of the card whose driver broke it.
    pub fn card(&self) -> usize {
        self.card
    }

    /// What happened, with the values involved.
    pub fn detail(&self) -> &str {
        self.breach.detail()
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "card {}: {:?}: {}", self.card, self.rule(), self.detail())
    }
}

/// A violation as a card sees it, not knowing its own index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Breach(Box<(Rule, String)>);

impl Breach {
    /// Out of line and boxed, so that a check which passes costs next to nothing.
    #[cold]
    #[inline(never)]
    pub fn new(rule: Rule, detail: fmt::Arguments) -> Self {
        Self(Box::new((rule, detail.to_string())))
    }

    pub fn rule(&self) -> Rule {
        self.0.0
    }

    pub fn detail(&self) -> &str {
        &self.0.1
    }

    /// Says what the card was doing.
    pub fn during(self, activity: impl fmt::Display) -> Self {
        Self::new(self.rule(), format_args!("{activity}: {}", self.detail()))
    }
}

pub(crate) type Checked<T = ()> = Result<T, Breach>;

macro_rules! breach {
    ($rule:ident, $($detail:tt)+) => {
        $crate::violation::Breach::new($crate::violation::Rule::$rule, format_args!($($detail)+))
    };
}

/// Returns a [`Breach`] of the rule unless the condition holds.
macro_rules! require {
    ($condition:expr, $rule:ident, $($detail:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(breach!($rule, $($detail)+).into());
        }
    };
}

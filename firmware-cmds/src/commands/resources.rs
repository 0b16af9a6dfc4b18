//! Handing regions and queues to the card, and taking them back.

use mthca_abi::card::command::{Opcode, modifier};
use mthca_abi::card::cq::{self, CqContext};
use mthca_abi::card::eq::EqContext;
use mthca_abi::card::memory::{MptEntry, WriteMtt};
use mthca_abi::card::qp::{QpParameters, QpState};

use crate::{InMailbox, Request};

/// A change of a queue pair's state that takes parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transition {
    /// From reset to initialised, in which receives may be posted.
    Initialise,
    /// From initialised to ready to receive.
    StartReceiving,
    /// From ready to receive to ready to send.
    StartSending,
    /// From ready to send to the same, with other parameters.
    Amend,
    /// From ready to send to draining, with an event once the send queue has drained.
    Drain,
    /// From drained back to ready to send.
    ResumeAfterDrain,
    /// From a send-queue error back to ready to send.
    ResumeAfterError,
    /// From any state to the error state, which flushes both queues.
    Fail,
}

impl Transition {
    /// The state that the queue pair is in afterwards.
    pub fn target(self) -> QpState {
        match self {
            Self::Initialise => QpState::Init,
            Self::StartReceiving => QpState::ReadyToReceive,
            Self::StartSending | Self::Amend | Self::ResumeAfterDrain | Self::ResumeAfterError => {
                QpState::ReadyToSend
            }
            Self::Drain => QpState::Drained,
            Self::Fail => QpState::Error,
        }
    }

    fn opcode(self) -> Opcode {
        match self {
            Self::Initialise => Opcode::RST2INIT_QP,
            Self::StartReceiving => Opcode::INIT2RTR_QP,
            Self::StartSending => Opcode::RTR2RTS_QP,
            Self::Amend => Opcode::RTS2RTS_QP,
            Self::Drain => Opcode::RTS2SQD_QP,
            Self::ResumeAfterDrain => Opcode::SQD2RTS_QP,
            Self::ResumeAfterError => Opcode::SQERR2RTS_QP,
            Self::Fail => Opcode::TO_ERR_QP,
        }
    }
}

commands! {
    /// Makes a memory key valid.
    EnableKey<'a> {
        /// Its place in the protection table.
        index: u32,
        /// What it gives access to.
        entry: &'a MptEntry,
    } -> () = Request::new(Opcode::SW2HW_MPT).mailbox(entry).in_modifier(index);

    /// Makes a memory key invalid. Once this ends, the card is done with the memory.
    DisableKey {
        /// Its place in the protection table.
        index: u32,
    } -> () = Request::new(Opcode::HW2SW_MPT)
        .in_modifier(index)
        .op_modifier(modifier::MPT_NO_MAILBOX);

    /// Writes translation entries, which only Tavor cannot be given through memory.
    WriteTranslations<'a> {
        /// Their address and values.
        entries: &'a WriteMtt,
        /// How many to write, which must be even.
        count: u32,
    } -> () = Request::new(Opcode::WRITE_MTT).mailbox(entries).in_modifier(count);

    /// Hands an event queue to the card.
    EnableEq<'a> {
        /// The queue's number.
        number: u32,
        /// Its ring and interrupt.
        context: &'a EqContext,
    } -> () = Request::new(Opcode::SW2HW_EQ).mailbox(context).in_modifier(number);

    /// Takes an event queue back.
    DisableEq {
        /// The queue's number.
        number: u32,
    } -> InMailbox<EqContext> = Request::new(Opcode::HW2SW_EQ).in_modifier(number);

    /// Sends events of some kinds to a queue.
    RouteEvents {
        /// The queue's number.
        eq: u32,
        /// A bit for each kind.
        kinds: u64,
    } -> () = Request::new(Opcode::MAP_EQ).immediate(kinds).in_modifier(eq);

    /// Undoes [`RouteEvents`].
    UnrouteEvents {
        /// The queue's number.
        eq: u32,
        /// A bit for each kind.
        kinds: u64,
    } -> () = Request::new(Opcode::MAP_EQ).immediate(kinds).in_modifier(eq | modifier::EQ_UNMAP);

    /// Hands a completion queue to the card.
    EnableCq<'a> {
        /// The queue's number.
        number: u32,
        /// Its ring, records and event queues.
        context: &'a CqContext,
    } -> () = Request::new(Opcode::SW2HW_CQ).mailbox(context).in_modifier(number);

    /// Takes a completion queue back.
    DisableCq {
        /// The queue's number.
        number: u32,
    } -> InMailbox<CqContext> = Request::new(Opcode::HW2SW_CQ).in_modifier(number);

    /// Moves a completion queue to a new ring. Software copies what is left in the old one.
    ResizeCq<'a> {
        /// The queue's number.
        number: u32,
        /// The new ring.
        ring: &'a cq::ResizeCq,
    } -> () = Request::new(Opcode::RESIZE_CQ)
        .mailbox(ring)
        .in_modifier(number)
        .op_modifier(modifier::RESIZE_BY_SOFTWARE);

    /// Hands a shared receive queue to the card.
    EnableSrq<'a> {
        /// The queue's number.
        number: u32,
        /// Its context, in the layout of the card's generation.
        context: &'a [u8],
    } -> () = Request::new(Opcode::SW2HW_SRQ).mailbox(context).in_modifier(number);

    /// Takes a shared receive queue back.
    DisableSrq {
        /// The queue's number.
        number: u32,
    } -> InMailbox<[u8; 32]> = Request::new(Opcode::HW2SW_SRQ).in_modifier(number);

    /// Asks for one event, when a shared receive queue runs low.
    ArmSrq {
        /// The queue's number.
        number: u32,
        /// The event comes when fewer receives than this are left.
        limit: u16,
    } -> () = Request::new(Opcode::ARM_SRQ).immediate(limit.into()).in_modifier(number);

    /// Moves a queue pair to another state.
    ModifyQp<'a> {
        /// The queue pair's number.
        number: u32,
        /// From which state to which.
        transition: Transition,
        /// Its context.
        parameters: &'a QpParameters,
    } -> () = Request::new(transition.opcode())
        .mailbox(parameters)
        .in_modifier(number | if transition == Transition::Drain { modifier::DRAINED_EVENT } else { 0 });

    /// Resets a queue pair from any state. Once this ends, the card is done with its requests.
    ResetQp {
        /// The queue pair's number.
        number: u32,
    } -> () = Request::new(Opcode::ERR2RST_QP)
        .in_modifier(number)
        .op_modifier(modifier::RESET_ANY_STATE | modifier::RESET_NO_MAILBOX);

    /// Reads a queue pair's context.
    QueryQp {
        /// The queue pair's number.
        number: u32,
    } -> InMailbox<QpParameters> = Request::new(Opcode::QUERY_QP).in_modifier(number);
}

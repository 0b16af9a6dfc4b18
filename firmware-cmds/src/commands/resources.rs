//! The commands that hand memory regions and queues to the card (SW2HW) and take them back (HW2SW),
//! and the QP transitions.
//!
//! Source: Linux's `mthca_cmd.c`.

use mthca_abi::card::command::{Opcode, modifier};
use mthca_abi::card::cq::{self, CqContext};
use mthca_abi::card::eq::EqContext;
use mthca_abi::card::memory::{MptEntry, WriteMttIn};
use mthca_abi::card::qp::{QpParam, QpState};

use crate::{HcrRequest, InMailbox};

/// A change of a QP's state that takes a context. Each is a firmware command of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transition {
    /// From Reset to Init, in which receives may be posted.
    Rst2Init,
    /// From Init to ready to receive (RTR).
    Init2Rtr,
    /// From RTR to ready to send (RTS).
    Rtr2Rts,
    /// Changes attributes of a QP that stays in RTS.
    Rts2Rts,
    /// From RTS to send queue drained (SQD), with an event once the send queue has drained.
    Rts2Sqd,
    /// From SQD back to RTS.
    Sqd2Rts,
    /// From send queue error (SQE) back to RTS.
    SqErr2Rts,
    /// From any state to the error state, which flushes both queues.
    Any2Err,
    /// Changes attributes of a QP that stays in Init.
    Init2Init,
    /// Like [`Rts2Sqd`](Self::Rts2Sqd), with no event.
    Rts2SqdWithoutEvent,
    /// Changes attributes of a QP whose send queue has drained.
    Sqd2Sqd,
}

impl Transition {
    /// The state that the QP is in after this transition.
    pub fn target(self) -> QpState {
        match self {
            Self::Rst2Init | Self::Init2Init => QpState::Init,
            Self::Init2Rtr => QpState::Rtr,
            Self::Rtr2Rts | Self::Rts2Rts | Self::Sqd2Rts | Self::SqErr2Rts => QpState::Rts,
            Self::Rts2Sqd | Self::Rts2SqdWithoutEvent | Self::Sqd2Sqd => QpState::Sqd,
            Self::Any2Err => QpState::Error,
        }
    }

    fn opcode(self) -> Opcode {
        match self {
            Self::Rst2Init => Opcode::RST2INIT_QP,
            Self::Init2Rtr => Opcode::INIT2RTR_QP,
            Self::Rtr2Rts => Opcode::RTR2RTS_QP,
            Self::Rts2Rts => Opcode::RTS2RTS_QP,
            Self::Rts2Sqd | Self::Rts2SqdWithoutEvent => Opcode::RTS2SQD_QP,
            Self::Init2Init => Opcode::INIT2INIT_QP,
            Self::Sqd2Sqd => Opcode::SQD2SQD_QP,
            Self::Sqd2Rts => Opcode::SQD2RTS_QP,
            Self::SqErr2Rts => Opcode::SQERR2RTS_QP,
            Self::Any2Err => Opcode::TO_ERR_QP,
        }
    }
}

commands! {
    /// SW2HW_MPT: hands an entry of the memory protection table to the card, which makes its key
    /// valid.
    Sw2HwMpt<'a> {
        /// The entry's index in the MPT.
        index: u32,
        /// The memory region or window.
        entry: &'a MptEntry,
    } -> () = HcrRequest::new(Opcode::SW2HW_MPT).mailbox(entry).in_modifier(index);

    /// HW2SW_MPT: takes an MPT entry back, which makes its key invalid. Once the command ends, the
    /// card no longer accesses the memory through that key.
    Hw2SwMpt {
        /// The entry's index in the MPT.
        index: u32,
    } -> () = HcrRequest::new(Opcode::HW2SW_MPT)
        .in_modifier(index)
        .op_modifier(modifier::MPT_NO_MAILBOX);

    /// WRITE_MTT: writes entries of the memory translation table. Only Tavor needs this, as a
    /// mem-free card's MTT is in host memory.
    WriteMtt<'a> {
        /// The entries, and the address at which to write them.
        entries: &'a WriteMttIn,
        /// The number of entries to write, which must be even.
        count: u32,
    } -> () = HcrRequest::new(Opcode::WRITE_MTT).mailbox(entries).in_modifier(count);

    /// SW2HW_EQ: hands an event queue to the card.
    Sw2HwEq<'a> {
        /// The EQ's number.
        eqn: u32,
        /// The EQ's ring and interrupt.
        context: &'a EqContext,
    } -> () = HcrRequest::new(Opcode::SW2HW_EQ).mailbox(context).in_modifier(eqn);

    /// HW2SW_EQ: takes an event queue back.
    Hw2SwEq {
        /// The EQ's number.
        eqn: u32,
    } -> InMailbox<EqContext> = HcrRequest::new(Opcode::HW2SW_EQ).in_modifier(eqn);

    /// MAP_EQ: routes events of the given types to an EQ.
    MapEq {
        /// The EQ's number.
        eqn: u32,
        /// A bit for each event type.
        event_mask: u64,
    } -> () = HcrRequest::new(Opcode::MAP_EQ).immediate(event_mask).in_modifier(eqn);

    /// MAP_EQ with its unmap bit: undoes [`MapEq`].
    UnmapEq {
        /// The EQ's number.
        eqn: u32,
        /// A bit for each event type.
        event_mask: u64,
    } -> () = HcrRequest::new(Opcode::MAP_EQ).immediate(event_mask).in_modifier(eqn | modifier::EQ_UNMAP);

    /// SW2HW_CQ: hands a completion queue to the card.
    Sw2HwCq<'a> {
        /// The CQ's number.
        cqn: u32,
        /// The CQ's ring, doorbell records and EQs.
        context: &'a CqContext,
    } -> () = HcrRequest::new(Opcode::SW2HW_CQ).mailbox(context).in_modifier(cqn);

    /// HW2SW_CQ: takes a completion queue back.
    Hw2SwCq {
        /// The CQ's number.
        cqn: u32,
    } -> InMailbox<CqContext> = HcrRequest::new(Opcode::HW2SW_CQ).in_modifier(cqn);

    /// RESIZE_CQ: moves a CQ to a new ring. Software copies the CQEs that are left in the old ring.
    ResizeCq<'a> {
        /// The CQ's number.
        cqn: u32,
        /// The new ring.
        ring: &'a cq::ResizeCqIn,
    } -> () = HcrRequest::new(Opcode::RESIZE_CQ)
        .mailbox(ring)
        .in_modifier(cqn)
        .op_modifier(modifier::RESIZE_BY_SOFTWARE);

    /// SW2HW_SRQ: hands a shared receive queue to the card.
    Sw2HwSrq<'a> {
        /// The SRQ's number.
        srqn: u32,
        /// The SRQ's context, in the layout of the card's generation.
        context: &'a [u8],
    } -> () = HcrRequest::new(Opcode::SW2HW_SRQ).mailbox(context).in_modifier(srqn);

    /// HW2SW_SRQ: takes a shared receive queue back.
    Hw2SwSrq {
        /// The SRQ's number.
        srqn: u32,
    } -> InMailbox<[u8; 32]> = HcrRequest::new(Opcode::HW2SW_SRQ).in_modifier(srqn);

    /// QUERY_SRQ: reads a shared receive queue's context, in the layout of the card's generation.
    QuerySrq {
        /// The SRQ's number.
        srqn: u32,
    } -> InMailbox<[u8; 32]> = HcrRequest::new(Opcode::QUERY_SRQ).in_modifier(srqn);

    /// ARM_SRQ: asks for one event when an SRQ runs low.
    ArmSrq {
        /// The SRQ's number.
        srqn: u32,
        /// The event comes when fewer receives than this are left.
        limit: u16,
    } -> () = HcrRequest::new(Opcode::ARM_SRQ).immediate(limit.into()).in_modifier(srqn);

    /// Moves a QP to another state, with the command for that transition, such as RST2INIT_QP.
    ModifyQp<'a> {
        /// The QP's number.
        qpn: u32,
        /// The transition, which selects the opcode.
        transition: Transition,
        /// The QP's context, and the mask of the optional fields to change.
        param: &'a QpParam,
    } -> () = HcrRequest::new(transition.opcode())
        .mailbox(param)
        .in_modifier(qpn | if transition == Transition::Rts2Sqd { modifier::SQD_EVENT } else { 0 });

    /// ERR2RST_QP: resets a QP from any state. Once the command ends, the card no longer works on
    /// the QP's WQEs, and they get no completions (illumos's `TAVOR_CMD_DIRECT_TO_RESET`).
    Err2RstQp {
        /// The QP's number.
        qpn: u32,
    } -> () = HcrRequest::new(Opcode::ERR2RST_QP)
        .in_modifier(qpn)
        .op_modifier(modifier::RESET_ANY_STATE | modifier::RESET_NO_MAILBOX);

    /// QUERY_QP: reads a QP's context.
    QueryQp {
        /// The QP's number.
        qpn: u32,
    } -> InMailbox<QpParam> = HcrRequest::new(Opcode::QUERY_QP).in_modifier(qpn);
}

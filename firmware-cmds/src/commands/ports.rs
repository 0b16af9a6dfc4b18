//! Ports and their management.

use mthca_abi::card::command::{MadInput, Opcode, modifier};
use mthca_abi::card::init;

use crate::{Immediate, InMailbox, Request};

/// One of the two management queue pairs that each port has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpecialQp {
    /// QP0.
    Subnet,
    /// QP1.
    General,
}

commands! {
    /// Starts a port's link. Its QP0 must be ready to receive.
    InitPort<'a> {
        /// Counted from 1.
        port: u8,
        /// What the port offers.
        settings: &'a init::InitPort,
    } -> () = Request::new(Opcode::INIT_IB).mailbox(settings).in_modifier(port);

    /// Takes a port's link down.
    ClosePort {
        /// Counted from 1.
        port: u8,
    } -> () = Request::new(Opcode::CLOSE_IB).in_modifier(port);

    /// Changes what a port says that it can do.
    SetPort<'a> {
        /// Counted from 1.
        port: u8,
        /// The new capability mask.
        settings: &'a init::SetPort,
    } -> () = Request::new(Opcode::SET_IB).mailbox(settings).in_modifier(port);

    /// Claims a management queue pair of both ports for software, or gives it back.
    ClaimSpecialQp {
        /// Which of the two.
        which: SpecialQp,
        /// The even number that port 1's will have, with port 2's after it. 0 gives them back.
        first_number: u32,
    } -> () = Request::new(Opcode::CONF_SPECIAL_QP).in_modifier(first_number).op_modifier(
        match which {
            SpecialQp::Subnet => modifier::SPECIAL_QP0,
            SpecialQp::General => modifier::SPECIAL_QP1,
        },
    );

    /// Asks where in the multicast table a group belongs. The reply is an index in its low half.
    HashGroup<'a> {
        /// The group's GID.
        gid: &'a [u8; 16],
    } -> Immediate = Request::new(Opcode::MGID_HASH).mailbox(gid);

    /// Replaces an entry of the multicast table.
    WriteGroup<'a> {
        /// The entry's index.
        index: u32,
        /// Its header and members.
        entry: &'a [u8],
    } -> () = Request::new(Opcode::WRITE_MGM).mailbox(entry).in_modifier(index);

    /// Has firmware answer a management datagram from this host, with no key checked.
    LocalMad<'a> {
        /// Counted from 1.
        port: u8,
        /// The request.
        mad: &'a [u8; 256],
    } -> InMailbox<[u8; 256]> = Request::new(Opcode::MAD_IFC)
        .mailbox(mad)
        .in_modifier(port)
        .op_modifier(modifier::MAD_SKIP_M_KEY | modifier::MAD_SKIP_B_KEY);

    /// Has firmware check and answer a management datagram from the fabric.
    ReceivedMad<'a> {
        /// Counted from 1.
        port: u8,
        /// The request and its origin.
        input: &'a MadInput,
    } -> InMailbox<[u8; 256]> = Request::new(Opcode::MAD_IFC)
        .mailbox(input)
        .in_modifier(u32::from(input.source.lid()) << 16 | u32::from(port))
        .op_modifier(modifier::MAD_HAS_ORIGIN);
}

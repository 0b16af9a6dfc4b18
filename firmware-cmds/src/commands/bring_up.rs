//! Starting and stopping the card, and giving it memory.

use mthca_abi::card::command::{Opcode, modifier};
use mthca_abi::card::init::{self, PageMapping};
use mthca_abi::card::query::{AdapterInfo, CardMemory, DeviceLimits, FirmwareInfo};

use crate::{Immediate, InMailbox, Request};

commands! {
    /// Asks for the firmware's version, needs and register addresses.
    QueryFirmware -> InMailbox<FirmwareInfo> = Request::new(Opcode::QUERY_FW);

    /// Asks for the card's limits.
    QueryLimits -> InMailbox<DeviceLimits> = Request::new(Opcode::QUERY_DEV_LIM);

    /// Asks for the board's identity and interrupt pin.
    QueryAdapter -> InMailbox<AdapterInfo> = Request::new(Opcode::QUERY_ADAPTER);

    /// Tavor: starts the firmware and the card's own memory.
    EnableSystem -> () = Request::new(Opcode::SYS_EN);

    /// Tavor: asks where the card's own memory lies.
    QueryCardMemory -> InMailbox<CardMemory> = Request::new(Opcode::QUERY_DDR);

    /// Mem-free: switches on the card's own memory. Most cards have none, and say so in the status.
    EnableCardMemory -> InMailbox<CardMemory> = Request::new(Opcode::ENABLE_LAM);

    /// Undoes [`EnableSystem`]. Linux also sends this to undo [`EnableCardMemory`].
    DisableSystem -> () = Request::new(Opcode::SYS_DIS);

    /// Mem-free: lends firmware the memory that it runs in.
    MapFirmwareArea<'a> {
        /// At most [`PageMapping::PER_COMMAND`].
        blocks: &'a [PageMapping],
    } -> () = map(Opcode::MAP_FA, blocks);

    /// Mem-free: starts the firmware in its area.
    RunFirmware -> () = Request::new(Opcode::RUN_FW);

    /// Mem-free: stops the firmware and takes its area back.
    UnmapFirmwareArea -> () = Request::new(Opcode::UNMAP_FA);

    /// Mem-free: states the size of context memory. The reply is the auxiliary pages it needs.
    SetIcmSize {
        /// Up to the end of the last table.
        bytes: u64,
    } -> Immediate = Request::new(Opcode::SET_ICM_SIZE).immediate(bytes);

    /// Mem-free: lends the pages that [`SetIcmSize`] asked for.
    MapIcmAux<'a> {
        /// At most [`PageMapping::PER_COMMAND`].
        blocks: &'a [PageMapping],
    } -> () = map(Opcode::MAP_ICM_AUX, blocks);

    /// Mem-free: takes the auxiliary pages back.
    UnmapIcmAux -> () = Request::new(Opcode::UNMAP_ICM_AUX);

    /// Mem-free: backs part of context memory.
    MapIcm<'a> {
        /// At most [`PageMapping::PER_COMMAND`].
        blocks: &'a [PageMapping],
    } -> () = map(Opcode::MAP_ICM, blocks);

    /// Mem-free: takes part of context memory back.
    UnmapIcm {
        /// The first byte, in context memory.
        address: u64,
        /// The length, in pages.
        pages: u32,
    } -> () = Request::new(Opcode::UNMAP_ICM).immediate(address).in_modifier(pages);

    /// Starts the card.
    InitHca<'a> {
        /// Where its tables are.
        layout: &'a init::InitHca,
    } -> () = Request::new(Opcode::INIT_HCA).mailbox(layout);

    /// Stops the card.
    CloseHca -> () = Request::new(Opcode::CLOSE_HCA);

    /// Does nothing. Started for an event, it proves that interrupts arrive.
    Nop -> () = Request::new(Opcode::NOP).in_modifier(modifier::NOP_AT_ONCE);
}

fn map(opcode: Opcode, blocks: &[PageMapping]) -> Request<'_> {
    // The channel refuses a list that is too long for the mailbox, so the count fits.
    Request::new(opcode).mailbox(blocks).in_modifier(blocks.len() as u32)
}

//! Bring-up and tear-down: firmware's memory, ICM, INIT_HCA and CLOSE_HCA.

use std::ops::Range;

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::command::{Hcr, Opcode, Status};
use mthca_abi::card::init::{InitHca, PageMapping};
use mthca_abi::card::query::CardMemory;
use mthca_abi::card::registers::BAR_CARD_MEMORY;

use super::firmware::Refusal;
use super::icm::{PAGE, block_extent, is_zeroed};
use super::tables::Tables;
use super::{Chip, limits};
use crate::dma::{HostMemory, overlap};
use crate::model::Spec;
use crate::violation::Checked;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    #[default]
    Booted,
    /// After RUN_FW.
    Running,
    /// After SET_ICM_SIZE, or Tavor's SYS_EN.
    Sized,
    /// After INIT_HCA.
    Open,
}

/// Where Tavor believes its memory to be when no BAR says.
const HIDDEN_MEMORY: u64 = 0xd000_0000;

/// Host memory that firmware keeps for itself, as bus addresses.
#[derive(Default)]
struct Area(Vec<Range<u64>>);

impl Area {
    fn pages(&self) -> u64 {
        self.0.iter().map(|block| (block.end - block.start) / PAGE).sum()
    }
}

#[derive(Default)]
pub(super) struct Boot {
    pub stage: Stage,
    firmware: Area,
    auxiliary: Area,
    /// ICM pages that were mapped unzeroed before INIT_HCA said what they are for.
    dirty_pages: Vec<u64>,
}

/// Eight bytes for each page of ICM, and two pages more: 310 pages for the 629104 KiB of a real log.
fn auxiliary_pages(icm_size: u64) -> u64 {
    (icm_size.div_ceil(PAGE) * 8).div_ceil(PAGE) + 2
}

impl Boot {
    pub fn require_stage_for(&self, opcode: Opcode, spec: Spec) -> Checked {
        use Stage::*;
        let foreign = match opcode {
            Opcode::SYS_EN | Opcode::SYS_DIS | Opcode::QUERY_DDR => !spec.is_tavor(),
            _ => spec.is_tavor() && opcode.0 >= Opcode::RUN_FW.0,
        };
        require!(!foreign, NotModelled, "it is the other generation's");
        let allowed = match opcode {
            Opcode::SYS_EN => Booted..=Booted,
            Opcode::SYS_DIS => Sized..=Sized,
            Opcode::QUERY_DDR => Sized..=Open,
            Opcode::QUERY_FW | Opcode::NOP => Booted..=Open,
            Opcode::MAP_FA | Opcode::RUN_FW | Opcode::ENABLE_LAM => Booted..=Booted,
            Opcode::UNMAP_FA | Opcode::DISABLE_LAM => Booted..=Sized,
            Opcode::QUERY_DEV_LIM | Opcode::QUERY_ADAPTER => Running..=Open,
            Opcode::SET_ICM_SIZE => Running..=Sized,
            Opcode::MAP_ICM_AUX | Opcode::UNMAP_ICM_AUX | Opcode::INIT_HCA => Sized..=Sized,
            Opcode::MAP_ICM | Opcode::UNMAP_ICM => Sized..=Open,
            _ => Open..=Open,
        };
        let stage = self.stage;
        require!(allowed.contains(&stage), CommandOrder, "the card is {stage:?}, not {allowed:?}");
        Ok(())
    }

    pub fn has_firmware(&self) -> bool {
        !self.firmware.0.is_empty() || self.stage != Stage::Booted
    }

    pub fn owns(&self, bus_range: &Range<u64>) -> bool {
        self.firmware.0.iter().chain(&self.auxiliary.0).any(|block| overlap(block, bus_range))
    }
}

impl Chip {
    /// The bus addresses of Tavor's own memory.
    pub(super) fn card_memory(&self) -> Range<u64> {
        let start = match &self.core.memory.bus.card_memory {
            Some((start, _)) => *start,
            None if self.spec().hidden_memory => HIDDEN_MEMORY,
            None => self.config.bar_address(BAR_CARD_MEMORY).min(1 << 63),
        };
        start..start + limits::CARD_MEMORY_SIZE
    }

    pub(super) fn describe_card_memory(&self) -> CardMemory {
        let Range { start, end } = self.card_memory();
        let info = if self.spec().hidden_memory { CardMemory::HIDDEN } else { 0 };
        CardMemory { start: start.into(), end: (end - 1).into(), info, ..CardMemory::default() }
    }

    /// SYS_EN.
    pub(super) fn enable_system(&mut self) -> Result<(), Refusal> {
        let (extent, memory) = (self.card_memory(), &mut self.core.memory);
        let pages = HostMemory::allocate(limits::CARD_MEMORY_SIZE as usize);
        let pages = pages.ok_or(Refusal::Status(Status::CardMemoryError))?;
        memory.bus.card_memory = Some((extent.start, pages));
        memory.icm.on_card = true;
        self.boot.stage = Stage::Sized;
        let shadowed = self.core.memory.bus.overlapping(extent).next();
        self.core.note(shadowed.map_or(Ok(()), |mapping| self.require_outside_card(&mapping)));
        Ok(())
    }

    pub(super) fn require_outside_card(&self, mapping: &Range<u64>) -> Checked {
        let clash = self.core.memory.icm.on_card && overlap(mapping, &self.card_memory());
        require!(!clash, MappedOverCardMemory, "{:#x} to {:#x}", mapping.start, mapping.end);
        Ok(())
    }

    fn blocks(&self, command: &Hcr) -> Checked<Vec<PageMapping>> {
        let all: [PageMapping; PageMapping::PER_COMMAND] = self.input(command)?;
        let count = command.in_modifier.get() as usize;
        require!((1..=all.len()).contains(&count), BadParameter, "{count} blocks");
        Ok(all[..count].to_vec())
    }

    /// Checks memory that firmware is given, and dirties it, so that reusing it unzeroed shows.
    fn take_area(&self, command: &Hcr) -> Checked<Vec<Range<u64>>> {
        let bus = &self.core.memory.bus;
        let take = |block| {
            let extent = block_extent(block)?;
            for page in extent.clone().step_by(PAGE_SIZE) {
                require!(is_zeroed(bus, page)?, MemoryNotZeroed, "bus address {page:#x}");
            }
            bus.write(extent.start, b"firmware")?;
            Ok(extent)
        };
        self.blocks(command)?.iter().map(take).collect()
    }

    pub(super) fn map_firmware_area(&mut self, command: &Hcr) -> Checked {
        let blocks = self.take_area(command)?;
        self.boot.firmware.0.extend(blocks);
        Ok(())
    }

    pub(super) fn run_firmware(&mut self) -> Checked {
        let (given, needed) = (self.boot.firmware.pages(), limits::FIRMWARE_PAGES);
        require!(given >= needed, TooLittleMemory, "{given} of {needed} firmware pages");
        self.boot.stage = Stage::Running;
        Ok(())
    }

    pub(super) fn unmap_firmware_area(&mut self) -> Checked {
        require!(self.boot.auxiliary.0.is_empty(), CommandOrder, "auxiliary ICM is still mapped");
        self.boot = Boot::default();
        Ok(())
    }

    pub(super) fn set_icm_size(&mut self, size: u64) -> Checked<u64> {
        require!(self.boot.auxiliary.0.is_empty(), CommandOrder, "auxiliary ICM is mapped");
        require!((1..=limits::MAX_ICM_SIZE).contains(&size), BadParameter, "{size:#x} bytes");
        self.core.memory.icm.size = size.next_multiple_of(PAGE);
        self.boot.stage = Stage::Sized;
        Ok(auxiliary_pages(size))
    }

    pub(super) fn map_auxiliary(&mut self, command: &Hcr) -> Checked {
        let blocks = self.take_area(command)?;
        self.boot.auxiliary.0.extend(blocks);
        Ok(())
    }

    pub(super) fn unmap_auxiliary(&mut self) -> Checked {
        let mapped = self.core.memory.icm.mapped_bytes();
        require!(mapped == 0, CommandOrder, "{mapped} bytes of ICM are still mapped");
        self.boot.auxiliary = Area::default();
        Ok(())
    }

    pub(super) fn map_icm(&mut self, command: &Hcr) -> Checked {
        let given = self.boot.auxiliary.pages();
        let needed = auxiliary_pages(self.core.memory.icm.size);
        require!(given >= needed, TooLittleMemory, "{given} of {needed} auxiliary pages");
        for block in self.blocks(command)? {
            let memory = &mut self.core.memory;
            self.boot.dirty_pages.extend(memory.icm.map(
                &memory.bus,
                &block,
                &memory.tables.uars.extent(),
            )?);
        }
        if self.boot.stage == Stage::Open { self.require_zeroed_icm(0..0) } else { Ok(()) }
    }

    pub(super) fn unmap_icm(&mut self, command: &Hcr) -> Checked {
        self.core.memory.icm.unmap(command.in_param.get(), command.in_modifier.get())
    }

    fn require_zeroed_icm(&mut self, except: Range<u64>) -> Checked {
        match self.boot.dirty_pages.drain(..).find(|&at| !overlap(&(at..at + PAGE), &except)) {
            Some(page) => Err(breach!(MemoryNotZeroed, "ICM address {page:#x}")),
            None => Ok(()),
        }
    }

    /// INIT_HCA.
    pub(super) fn open(&mut self, init: &InitHca) -> Checked {
        let Range { start, end } = self.card_memory();
        let room = if self.spec().is_tavor() {
            start..end - limits::CARD_FIRMWARE_SIZE
        } else {
            0..self.core.memory.icm.size
        };
        let tables = Tables::new(init, self.spec(), room)?;
        // Linux does not zero the page of EQ contexts.
        self.require_zeroed_icm(tables.eqs.extent())?;
        let icm = &mut self.core.memory.icm;
        for (name, extent) in tables.firmware_extents() {
            icm.require_mapped(&format!("firmware's part of the {name} table"), &extent)?;
        }
        tables.firmware_extents().for_each(|(_, extent)| icm.pin(&extent));
        self.core.memory.tables = tables;
        self.boot.stage = Stage::Open;
        Ok(())
    }

    /// CLOSE_HCA.
    pub(super) fn close(&mut self) -> Checked {
        let usage = self.usage();
        let ports = self.core.ports.iter().filter(|port| port.open).count();
        let left = [
            usage.queue_pairs,
            usage.shared_receive_queues,
            usage.completion_queues,
            usage.event_queues,
            usage.memory_keys,
            ports,
        ];
        require!(
            left == [0; 6],
            ResourceInUse,
            "QPs, SRQs, CQs, EQs, MPTs and ports left: {left:?}"
        );
        self.core.memory.icm.unpin_all();
        self.special_qps = [None; 2];
        self.boot.stage = Stage::Sized;
        Ok(())
    }
}

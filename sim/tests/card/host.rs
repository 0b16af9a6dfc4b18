//! The least driver that brings a card up. Everything is at a fixed address.

use std::ops::Deref;
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::command::{Hcr, HcrControl, Opcode, Status};
use mthca_abi::card::init::{InitHca, PageMapping, TableBase};
use mthca_abi::card::memory::{MptEntry, MptFlags, wire_key};
use mthca_abi::card::pci::{command, config};
use mthca_abi::card::registers::{HCR, RESET};
use mthca_sim::{Card, Fabric, Model};
use zerocopy::big_endian::U64;
use zerocopy::{Immutable, IntoBytes};

use crate::ram::{BASE, Ram};

pub const MIB: u64 = 1 << 20;
pub const FIRMWARE: u64 = BASE;
pub const AUXILIARY: u64 = BASE + 8 * MIB;
pub const INBOX: u64 = AUXILIARY + 0x4000;
pub const OUTBOX: u64 = AUXILIARY + 0x5000;
/// The lower half of ICM is mapped here in one block.
pub const ICM: u64 = BASE + 10 * MIB;
pub const ICM_SIZE: u64 = 4 * MIB;
/// Rings and data, which one region covers from address 0.
pub const REGION: u64 = BASE + 12 * MIB;
pub const REGION_SIZE: u64 = 4 * MIB;

/// Addresses in ICM.
pub const MTTS: u64 = 0x10_0000;
pub const READS: u64 = 0x11_0000;
pub const UAR_CONTEXTS: u64 = 0x12_0000;

pub const PD: u32 = 4;
pub const REGION_INDEX: u32 = 16;
pub const KEY: u32 = wire_key(REGION_INDEX);

pub struct Host {
    pub fabric: Fabric,
    pub card: Card,
    ram: Ram,
}

impl Deref for Host {
    type Target = Ram;

    fn deref(&self) -> &Ram {
        &self.ram
    }
}

pub fn profile() -> InitHca {
    InitHca {
        sinai_keys: 1.into(),
        qps: TableBase::new(0, 11),
        extended_qps: 0x8_0000.into(),
        cqs: TableBase::new(0xa_0000, 8),
        srqs: TableBase::new(0xb_0000, 6),
        eqs: TableBase::new(0xc_0000, 5),
        mpts: 0xd_0000.into(),
        log_mpts: 8,
        multicast: 0xe_0000.into(),
        log_multicast_entry_size: 6.into(),
        log_multicast_entries: 4,
        uar_scratch: 0xf_0000.into(),
        mtts: MTTS.into(),
        reads: READS.into(),
        uar_contexts: UAR_CONTEXTS.into(),
        log_uars: 2,
        ..InitHca::default()
    }
}

/// All of [`REGION`], in two pages of 2 MiB.
pub fn region(index: u32) -> MptEntry {
    let flags = MptFlags::new().with_status(0xf).with_memory_space(true).with_region(true);
    let flags = flags.with_local_read(true).with_local_write(true);
    MptEntry {
        flags: flags.with_remote_read(true).with_remote_write(true),
        page_shift: 9.into(),
        key: index.into(),
        pd: Number::of(PD),
        length: REGION_SIZE.into(),
        mtt_address: (MTTS + 128).into(),
        ..MptEntry::default()
    }
}

impl Host {
    /// The owner of a single stepped card, which it has not touched.
    pub fn alone() -> Self {
        Self::attach(&Fabric::builder().card(Model::Sinai).stepped().build().unwrap(), 0)
    }

    pub fn attach(fabric: &Fabric, index: usize) -> Self {
        let card = fabric.card(index).unwrap();
        Self { fabric: fabric.clone(), ram: Ram::new(card.attach().unwrap()), card }
    }

    pub fn write_register(&self, offset: usize, value: u32) {
        self.function.bar_write(0, offset as u64, &value.to_be_bytes());
    }

    pub fn read_register(&self, offset: usize) -> u32 {
        let mut bytes = [0; 4];
        self.function.bar_read(0, offset as u64, &mut bytes);
        u32::from_be_bytes(bytes)
    }

    pub fn read_config(&self, offset: u16) -> u32 {
        let mut bytes = [0; 4];
        self.function.config_read(offset, &mut bytes);
        u32::from_le_bytes(bytes)
    }

    pub fn set_command(&self, bits: u16) {
        self.function.config_write(config::COMMAND, &bits.to_le_bytes());
    }

    pub fn enable(&self) {
        self.set_command(command::MEMORY | command::BUS_MASTER);
    }

    pub fn start_reset(&self) {
        self.write_register(RESET, 1);
    }

    pub fn post(&self, opcode: Opcode, control: HcrControl, in_param: u64, modifier: u32) {
        let hcr = Hcr {
            in_param: in_param.into(),
            in_modifier: modifier.into(),
            out_param: OUTBOX.into(),
            control: control.with_opcode(opcode.0).with_go(true),
            ..Hcr::default()
        };
        for (dword, offset) in hcr.as_bytes().chunks(4).zip((HCR as u64..).step_by(4)) {
            self.function.bar_write(0, offset, dword);
        }
    }

    /// The status of the last polled command, or `None` if it has not ended after a millisecond.
    pub fn outcome(&self) -> Option<Status> {
        self.function.sleep(Duration::from_millis(1));
        let control = HcrControl::from_bits(self.read_register(HCR + 24).into());
        (!control.go()).then(|| control.status())
    }

    pub fn run_with(
        &self,
        opcode: Opcode,
        op_modifier: u8,
        in_param: u64,
        modifier: u32,
    ) -> Status {
        self.post(opcode, HcrControl::new().with_op_modifier(op_modifier), in_param, modifier);
        self.outcome().unwrap()
    }

    pub fn run(&self, opcode: Opcode, in_param: u64, modifier: u32) -> Status {
        self.run_with(opcode, 0, in_param, modifier)
    }

    /// Runs a command with an input mailbox.
    pub fn give<T: IntoBytes + Immutable>(
        &self,
        opcode: Opcode,
        modifier: u32,
        input: &T,
    ) -> Status {
        self.put(INBOX, input);
        self.run(opcode, INBOX, modifier)
    }

    pub fn run_firmware(&self) {
        self.enable();
        self.give(Opcode::MAP_FA, 1, &PageMapping::new(0, FIRMWARE, 11));
        self.run(Opcode::RUN_FW, 0, 0);
    }

    pub fn map_icm(&self) {
        self.run_firmware();
        self.run(Opcode::SET_ICM_SIZE, ICM_SIZE, 0);
        self.give(Opcode::MAP_ICM_AUX, 1, &PageMapping::new(0, AUXILIARY, 2));
        self.give(Opcode::MAP_ICM, 1, &PageMapping::new(0, ICM, 9));
    }

    /// Up to INIT_HCA and the one region.
    pub fn open(&self) {
        self.map_icm();
        let sinai_keys = u32::from(self.card.model() == Model::Sinai).into();
        self.give(Opcode::INIT_HCA, 0, &InitHca { sinai_keys, ..profile() });
        self.put(ICM + MTTS + 128, &[REGION | 1, (REGION + 2 * MIB) | 1].map(U64::new));
        self.give(Opcode::SW2HW_MPT, REGION_INDEX, &region(REGION_INDEX));
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!(self.fabric.violations(), []);
    }
}

//! PCI configuration space, as the card itself holds it.

use mthca_abi::card::pci::{self, capability, command, config};
use mthca_abi::card::registers::{
    BAR_CARD_MEMORY, BAR_DOORBELLS, BAR_REGISTERS, MSIX_PENDING, MSIX_TABLE, REGISTERS_SIZE,
};

use super::limits::{CARD_MEMORY_SIZE, DOORBELLS_SIZE, MSIX_VECTORS};
use crate::Model;
use crate::model::Spec;

const SIZE: usize = 256;
const POWER: u16 = 0x40;
const VPD: u16 = 0x48;
const EXPRESS: u16 = 0x60;
const PCIX: u16 = 0x70;
const CLASS_INFINIBAND: u32 = 0x0c_0600;

pub(crate) const MSIX_ENABLE: u16 = 1 << 15;
const STATUS_INTERRUPT: u8 = 1 << 3;

/// The offset, value and writable bits of a dword.
type Dword = (u16, u32, u32);

fn header(id: u8, next: u16, flags: u16) -> u32 {
    u32::from(id) | u32::from(next) << 8 | u32::from(flags) << 16
}

/// Always ready, and empty.
fn vpd(at: u16, next: u16) -> [Dword; 1] {
    [(at, header(capability::VPD, next, 0x8000), 0)]
}

/// 64-bit, with 32 vectors.
fn msi(at: u16, next: u16) -> [Dword; 4] {
    let first = (at, header(capability::MSI, next, 0x8a), 0x71 << 16);
    [first, (at + 4, 0, !0x3), (at + 8, 0, !0), (at + 12, 0, 0xffff)]
}

fn msix(at: u16, next: u16) -> [Dword; 3] {
    let first = (at, header(capability::MSIX, next, MSIX_VECTORS as u16 - 1), 0xc000 << 16);
    [first, (at + 4, MSIX_TABLE as u32, 0), (at + 8, MSIX_PENDING as u32, 0)]
}

impl Spec {
    /// The size of a BAR, or 0 if the card has none of that number.
    pub(crate) fn bar_len(&self, bar: u8) -> u64 {
        match bar {
            BAR_REGISTERS => REGISTERS_SIZE as u64,
            BAR_DOORBELLS => DOORBELLS_SIZE as u64,
            BAR_CARD_MEMORY if self.is_tavor() && !self.hidden_memory => CARD_MEMORY_SIZE,
            _ => 0,
        }
    }

    /// Where the PCI Express device control register is, if there is one.
    pub(crate) fn device_control(&self) -> Option<u16> {
        (self.model != Model::Tavor).then_some(EXPRESS + capability::EXPRESS_DEVICE_CONTROL)
    }

    pub(crate) fn msix_control(&self) -> u16 {
        if self.model == Model::Tavor { 0x42 } else { 0x86 }
    }

    /// The list starts at 0x40 on every card.
    fn capabilities(&self) -> Vec<Dword> {
        let msix_at = self.msix_control() - 2;
        let Some(device_control) = self.device_control() else {
            let pcix = [
                (PCIX, header(capability::PCIX, 0, 0x10), 0x7f << 16), // 512-byte reads.
                (PCIX + 4, 0x00e3_0000, 0), // 64 bits, 133 MHz, reads of up to 4096 bytes.
            ];
            return [&msix(msix_at, 0x50)[..], &vpd(0x50, 0x60), &msi(0x60, PCIX), &pcix].concat();
        };
        let power = [(POWER, header(capability::POWER, VPD, 2), 0), (POWER + 4, 0, 0x3)];
        let express = [
            (EXPRESS, header(capability::EXPRESS, 0, 1), 0),
            // 128-byte payloads, and no function-level reset.
            (EXPRESS + 4, u32::from(self.figures().extended_tags) << 5, 0),
            (device_control, 0x2000, 0x79ff), // 512-byte read requests.
            (EXPRESS + 12, 8 << 24 | 0x81, 0), // Port 8, x8, 2.5 GT/s.
            (EXPRESS + 16, 0x81 << 16, 0xcb),
        ];
        [&power[..], &vpd(VPD, 0x90), &msi(0x90, msix_at), &msix(msix_at, EXPRESS), &express]
            .concat()
    }
}

pub(crate) const fn bar_offset(bar: u8) -> u16 {
    config::BAR0 + 4 * bar as u16
}

pub(crate) struct ConfigSpace {
    bytes: [u8; SIZE],
    writable: [u8; SIZE],
    msix_control: u16,
}

impl ConfigSpace {
    /// As it is after power-on or a soft reset.
    pub fn new(spec: Spec) -> Self {
        let figures = spec.figures();
        let device =
            if spec.recovery_mode { figures.recovery_device_id } else { figures.device_id };
        let identity = u32::from(device) << 16 | u32::from(pci::VENDOR_MELLANOX);
        let command_bits = command::MEMORY
            | command::BUS_MASTER
            | command::PARITY_RESPONSE
            | command::INTX_DISABLE
            | 1 << 8;
        let mut dwords = vec![
            (config::VENDOR, identity, 0),
            (config::COMMAND, 1 << 20, command_bits.into()), // Has capabilities.
            (config::CLASS_REVISION, CLASS_INFINIBAND << 8 | u32::from(figures.revision), 0),
            (config::CACHE_LINE, 0, if spec.model == Model::Tavor { 0xffff } else { 0xff }),
            (0x2c, identity, 0), // Subsystem.
            (config::CAPABILITIES, 0x40, 0),
            (0x3c, 0x100, 0xff), // Interrupt pin A, and its line.
        ];
        for bar in (0..6).filter(|&bar| spec.bar_len(bar) > 0) {
            // All are 64-bit, and all but the registers are prefetchable.
            let kind = if bar == BAR_REGISTERS { 0x4 } else { 0xc };
            dwords.push((bar_offset(bar), kind, !(spec.bar_len(bar) as u32 - 1)));
            dwords.push((bar_offset(bar + 1), 0, !0));
        }
        dwords.extend(spec.capabilities());

        let mut space =
            Self { bytes: [0; SIZE], writable: [0; SIZE], msix_control: spec.msix_control() };
        for (offset, value, writable) in dwords {
            let at = usize::from(offset);
            space.bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
            space.writable[at..at + 4].copy_from_slice(&writable.to_le_bytes());
        }
        space
    }

    /// Extended configuration space reads as zero.
    pub fn read(&self, offset: u16, out: &mut [u8]) {
        for (at, byte) in (usize::from(offset)..).zip(out) {
            *byte = self.bytes.get(at).copied().unwrap_or(0);
        }
    }

    pub fn write(&mut self, offset: u16, data: &[u8]) {
        for (at, new) in (usize::from(offset)..SIZE).zip(data) {
            self.bytes[at] = self.bytes[at] & !self.writable[at] | new & self.writable[at];
        }
    }

    pub fn word(&self, offset: u16) -> u16 {
        let mut bytes = [0; 2];
        self.read(offset, &mut bytes);
        u16::from_le_bytes(bytes)
    }

    pub fn bus_master(&self) -> bool {
        self.word(config::COMMAND) & command::BUS_MASTER != 0
    }

    pub fn msix_enabled(&self) -> bool {
        self.word(self.msix_control) & MSIX_ENABLE != 0
    }

    /// Shows the card's wish for INTx in STATUS, and returns whether the pin is driven.
    pub fn drive_intx(&mut self, pending: bool) -> bool {
        let status = &mut self.bytes[usize::from(config::STATUS)];
        *status = *status & !STATUS_INTERRUPT | if pending { STATUS_INTERRUPT } else { 0 };
        pending && self.word(config::COMMAND) & command::INTX_DISABLE == 0 && !self.msix_enabled()
    }

    pub fn bar_address(&self, bar: u8) -> u64 {
        let mut address = [0; 8];
        self.read(bar_offset(bar), &mut address);
        u64::from_le_bytes(address) & !0xf
    }

    /// Whether the BAR has an address and decoding is on.
    pub fn decodes(&self, bar: u8) -> bool {
        self.word(config::COMMAND) & command::MEMORY != 0 && self.bar_address(bar) != 0
    }
}

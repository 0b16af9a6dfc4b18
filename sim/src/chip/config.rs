//! PCI configuration space, as the card itself holds it.

use mthca_abi::card::pci::{self, capability, command, config};
use mthca_abi::card::registers::{
    BAR_DOORBELLS, BAR_REGISTERS, MSIX_PENDING, MSIX_TABLE, REGISTERS_SIZE,
};

use super::limits::{DOORBELLS_SIZE, MSIX_VECTORS};
use crate::Model;

const SIZE: usize = 256;
const POWER: u16 = 0x40;
const VPD: u16 = 0x48;
const EXPRESS: u16 = 0x60;
const MSIX: u16 = 0x84;
const MSI: u16 = 0x90;
const CLASS_INFINIBAND: u32 = 0x0c_0600;

pub(crate) const DEVICE_CONTROL: u16 = EXPRESS + capability::EXPRESS_DEVICE_CONTROL;
pub(crate) const MSIX_CONTROL: u16 = MSIX + 2;
pub(crate) const MSIX_ENABLE: u16 = 1 << 15;

/// The size of a BAR, or 0 if the card has none of that number.
pub(crate) fn bar_len(bar: u8) -> u64 {
    match bar {
        BAR_REGISTERS => REGISTERS_SIZE as u64,
        BAR_DOORBELLS => DOORBELLS_SIZE as u64,
        _ => 0,
    }
}

pub(crate) const fn bar_offset(bar: u8) -> u16 {
    config::BAR0 + 4 * bar as u16
}

pub(crate) struct ConfigSpace {
    bytes: [u8; SIZE],
    writable: [u8; SIZE],
}

impl ConfigSpace {
    /// As it is after power-on or a soft reset.
    pub fn new(model: Model) -> Self {
        let figures = model.figures();
        let identity = u32::from(figures.device_id) << 16 | u32::from(pci::VENDOR_MELLANOX);
        let header = |id: u8, next: u16, flags: u16| {
            u32::from(id) | u32::from(next) << 8 | u32::from(flags) << 16
        };
        let command_bits = command::MEMORY
            | command::BUS_MASTER
            | command::PARITY_RESPONSE
            | command::INTX_DISABLE
            | 1 << 8;
        let address_bits = |bar| !(bar_len(bar) as u32 - 1);

        // Offset, value and writable bits of each dword.
        let dwords = [
            (config::VENDOR, identity, 0),
            (config::COMMAND, 1 << 20, command_bits.into()), // Has capabilities.
            (config::CLASS_REVISION, CLASS_INFINIBAND << 8 | u32::from(figures.revision), 0),
            (config::CACHE_LINE, 0, 0xff),
            (bar_offset(BAR_REGISTERS), 0x4, address_bits(BAR_REGISTERS)), // 64-bit.
            (bar_offset(BAR_REGISTERS + 1), 0, !0),
            (bar_offset(BAR_DOORBELLS), 0xc, address_bits(BAR_DOORBELLS)), // And prefetchable.
            (bar_offset(BAR_DOORBELLS + 1), 0, !0),
            (0x2c, identity, 0), // Subsystem.
            (config::CAPABILITIES, POWER.into(), 0),
            (0x3c, 0x100, 0xff), // Interrupt pin A, and its line.
            (POWER, header(capability::POWER, VPD, 2), 0),
            (POWER + 4, 0, 0x3),
            (VPD, header(capability::VPD, MSI, 0x8000), 0), // Always ready, and empty.
            (MSI, header(capability::MSI, MSIX, 0x8a), 0x71 << 16), // 64-bit, 32 vectors.
            (MSI + 4, 0, !0x3),
            (MSI + 8, 0, !0),
            (MSI + 12, 0, 0xffff),
            (MSIX, header(capability::MSIX, EXPRESS, MSIX_VECTORS as u16 - 1), 0xc000 << 16),
            (MSIX + 4, MSIX_TABLE as u32, 0),
            (MSIX + 8, MSIX_PENDING as u32, 0),
            (EXPRESS, header(capability::EXPRESS, 0, 1), 0),
            (EXPRESS + 4, u32::from(figures.extended_tags) << 5, 0), // 128-byte payloads, no FLR.
            (DEVICE_CONTROL, 0x2000, 0x79ff),                        // 512-byte read requests.
            (EXPRESS + 12, 8 << 24 | 0x81, 0),                       // Port 8, x8, 2.5 GT/s.
            (EXPRESS + 16, 0x81 << 16, 0xcb),
        ];
        let mut space = Self { bytes: [0; SIZE], writable: [0; SIZE] };
        for (offset, value, writable) in dwords {
            let at = usize::from(offset);
            space.bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
            space.writable[at..at + 4].copy_from_slice(&u32::to_le_bytes(writable));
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
        self.word(MSIX_CONTROL) & MSIX_ENABLE != 0
    }

    /// Whether the BAR has an address and decoding is on.
    pub fn decodes(&self, bar: u8) -> bool {
        let mut address = [0; 8];
        self.read(bar_offset(bar), &mut address);
        self.word(config::COMMAND) & command::MEMORY != 0 && u64::from_le_bytes(address) >> 4 != 0
    }
}

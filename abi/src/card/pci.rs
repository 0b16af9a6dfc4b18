//! PCI identity and configuration space.

pub const VENDOR_MELLANOX: u16 = 0x15b3;
pub const VENDOR_TOPSPIN: u16 = 0x1867;

pub const DEVICE_TAVOR: u16 = 0x5a44;
pub const DEVICE_TAVOR_BRIDGE: u16 = 0x5a46;
pub const DEVICE_ARBEL_COMPAT: u16 = 0x6278;
pub const DEVICE_ARBEL: u16 = 0x6282;
pub const DEVICE_SINAI: u16 = 0x6274;
pub const DEVICE_SINAI_EARLY: u16 = 0x5e8c;
/// The device IDs of cards in flash-recovery mode.
pub const DEVICES_IN_RECOVERY: [u16; 4] = [0x5a45, 0x6279, 0x6275, 0x5e8d];

/// Offsets in configuration space, which is little-endian.
pub mod config {
    pub const VENDOR: u16 = 0x00;
    pub const DEVICE: u16 = 0x02;
    pub const COMMAND: u16 = 0x04;
    pub const STATUS: u16 = 0x06;
    pub const CLASS_REVISION: u16 = 0x08;
    pub const CACHE_LINE: u16 = 0x0c;
    pub const BAR0: u16 = 0x10;
    pub const CAPABILITIES: u16 = 0x34;
    /// An address and a data dword that reach into the chip. Never read or write them.
    pub const CHIP_WINDOW: core::ops::Range<u16> = 0x58..0x60;
}

/// Bits of the COMMAND register.
pub mod command {
    pub const MEMORY: u16 = 1 << 1;
    pub const BUS_MASTER: u16 = 1 << 2;
    pub const PARITY_RESPONSE: u16 = 1 << 6;
    pub const INTX_DISABLE: u16 = 1 << 10;
}

/// Capability IDs, and registers relative to the start of their capability.
pub mod capability {
    pub const POWER: u8 = 0x01;
    pub const VPD: u8 = 0x03;
    pub const MSI: u8 = 0x05;
    pub const PCIX: u8 = 0x07;
    pub const EXPRESS: u8 = 0x10;
    pub const MSIX: u8 = 0x11;

    pub const PCIX_COMMAND: u16 = 0x02;
    pub const EXPRESS_DEVICE_CONTROL: u16 = 0x08;
    /// The largest read request, in the device control register.
    pub const READ_REQUEST_MASK: u16 = 0x7000;
}

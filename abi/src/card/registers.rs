//! The BARs, and the registers at fixed offsets in BAR 0. Every access is 32 bits wide.

pub const BAR_REGISTERS: u8 = 0;
pub const BAR_DOORBELLS: u8 = 2;
pub const BAR_CARD_MEMORY: u8 = 4;

pub const REGISTERS_SIZE: usize = 1 << 20;

/// The command register, [`Hcr`](super::command::Hcr).
pub const HCR: usize = 0x8_0680;
pub const TAVOR_EVENT_CAUSE: usize = 0x8_0700;
pub const TAVOR_EVENT_CAUSE_CLEAR: usize = 0x8_0708;
pub const TAVOR_INTERRUPT_CLEAR: usize = 0xf_00d8;
pub const MSIX_TABLE: usize = 0x8_2000;
pub const MSIX_PENDING: usize = 0x8_2200;

/// Writing [`RESET_VALUE`] here restarts the chip and clears its configuration space.
pub const RESET: usize = 0xf_0010;
pub const RESET_VALUE: u32 = 1;

/// Where an address that firmware reports lies in BAR 0.
///
/// Firmware gives its own view of the bus, so only the bits inside the BAR mean anything.
pub const fn offset_of_bus_address(address: u64) -> usize {
    (address % REGISTERS_SIZE as u64) as usize
}

/// Tavor: from the event cause register, or its clear, to the dword in which bit `n` is queue `n`.
pub const EVENT_CAUSE_LOW: usize = 4;

/// The dword, from the start of the 64-bit interrupt-clear register, and the value that lower INTx.
pub const fn interrupt_clear(pin: u8) -> (usize, u32) {
    (if pin < 32 { 4 } else { 0 }, 1 << (pin % 32))
}

/// Mem-free: from the arm base to the dword in which bit `n` arms event queue `n`.
pub const EQ_ARM_LOW: usize = 4;
/// Mem-free: the distance between the consumer-index registers of two event queues.
pub const EQ_CONSUMER_STRIDE: usize = 8;

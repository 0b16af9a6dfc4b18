//! The host's accesses to configuration space and the BARs.

use std::ops::Range;
use std::time::Duration;

use mthca_abi::card::command::Hcr;
use mthca_abi::card::pci::config::CHIP_WINDOW;
use mthca_abi::card::registers::{
    BAR_CARD_MEMORY, BAR_DOORBELLS, EQ_ARM_LOW, EQ_CONSUMER_STRIDE, EVENT_CAUSE_LOW, HCR,
    MSIX_PENDING, RESET, RESET_VALUE, TAVOR_EVENT_CAUSE, TAVOR_EVENT_CAUSE_CLEAR, interrupt_clear,
};
use mthca_abi::card::{PAGE_SIZE, doorbell};
use zerocopy::{IntoBytes, transmute};

use super::boot::Stage;

use super::limits::{
    EQ_ARM, EQ_CONSUMERS, EQS, ERROR_BUFFER, ERROR_BUFFER_SIZE, INTERRUPT_CLEAR, MSIX_VECTORS,
};
use super::{Chip, Health};
use crate::violation::Checked;

/// How long a soft reset keeps the card silent. It can outlast the second that a driver waits.
const SILENCE_MILLIS: Range<u64> = 400..1300;
/// A configuration read this soon after a reset can bring down the bridge above the card.
const FRAGILE: Duration = Duration::from_millis(100);

const COMMAND_REGISTER: Range<usize> = HCR..HCR + size_of::<Hcr>();
const EVENT_CAUSES: Range<usize> = TAVOR_EVENT_CAUSE..TAVOR_EVENT_CAUSE + 8;
const ERRORS: Range<usize> = ERROR_BUFFER..ERROR_BUFFER + ERROR_BUFFER_SIZE;
const PENDING_VECTORS: Range<usize> = MSIX_PENDING..MSIX_PENDING + MSIX_VECTORS.div_ceil(64) * 8;
const CONSUMERS: Range<usize> = EQ_CONSUMERS..EQ_CONSUMERS + (EQ_CONSUMER_STRIDE << EQS.log_max);

fn holds(registers: &Range<usize>, offset: usize, len: usize) -> bool {
    registers.start <= offset && offset + len <= registers.end
}

fn require_outside_window(offset: u16, len: usize) -> Checked {
    let clear = offset >= CHIP_WINDOW.end || usize::from(offset) + len <= CHIP_WINDOW.start.into();
    require!(clear, ChipWindow, "{len} bytes at configuration offset {offset:#x}");
    Ok(())
}

impl Chip {
    /// How long ago the card was reset, if it is still silent.
    fn silent_for(&self, clock: Duration) -> Option<Duration> {
        self.silence.contains(&clock).then(|| clock - self.silence.start)
    }

    pub fn end_silence(&mut self) {
        self.silence = Range::default();
    }

    pub fn config_read(&mut self, offset: u16, out: &mut [u8], clock: Duration) {
        self.core.note(require_outside_window(offset, out.len()));
        if self.health == Health::Gone {
            return out.fill(0xff);
        }
        let Some(elapsed) = self.silent_for(clock) else { return self.config.read(offset, out) };
        out.fill(0xff);
        if elapsed < FRAGILE {
            self.core.breaches.push(breach!(AccessDuringReset, "a read after {elapsed:?}"));
        }
    }

    pub fn config_write(&mut self, offset: u16, data: &[u8], clock: Duration) {
        self.core.note(require_outside_window(offset, data.len()));
        if self.health == Health::Gone {
            return;
        }
        if let Some(elapsed) = self.silent_for(clock) {
            let breach = breach!(AccessDuringReset, "a write to {offset:#x} after {elapsed:?}");
            return self.core.breaches.push(breach);
        }
        self.config.write(offset, data);
        self.follow_bus_master();
    }

    /// Running firmware does not survive losing the host's memory.
    pub(super) fn follow_bus_master(&mut self) {
        self.core.memory.bus.bus_master = self.config.bus_master();
        if !self.config.bus_master() && self.boot.has_firmware() && self.health == Health::Working {
            self.health = Health::CutOff;
        }
    }

    fn locate(&self, bar: u8, offset: u64, len: usize, clock: Duration) -> Checked<usize> {
        let inside = offset.saturating_add(len as u64) <= self.spec().bar_len(bar) && len > 0;
        require!(inside, UnknownRegister, "{len} bytes at {offset:#x} in BAR {bar}");
        let silent = self.silent_for(clock).is_some();
        require!(!silent, AccessDuringReset, "offset {offset:#x} in BAR {bar}");
        require!(self.config.decodes(bar), DecodingOff, "offset {offset:#x} in BAR {bar}");
        Ok(offset as usize)
    }

    /// A read that the card does not answer gives all ones.
    pub fn bar_read(&mut self, bar: u8, offset: u64, out: &mut [u8], clock: Duration) {
        out.fill(0xff);
        if self.health == Health::Gone {
            return;
        }
        self.register_reads += 1;
        let result = self.locate(bar, offset, out.len(), clock).and_then(|offset| {
            require!(bar != BAR_DOORBELLS, UnknownRegister, "a read of doorbell {offset:#x}");
            if bar == BAR_CARD_MEMORY {
                return self.core.memory.bus.read(self.in_card_memory(offset)?, out);
            }
            self.run_commands(clock);
            self.read_register(offset, out)
        });
        self.core.note(result);
    }

    pub fn bar_write(&mut self, bar: u8, offset: u64, data: &[u8], clock: Duration) {
        if self.health == Health::Gone {
            return;
        }
        let result = self.locate(bar, offset, data.len(), clock).and_then(|offset| match bar {
            BAR_DOORBELLS => self.ring_doorbell(offset, data),
            BAR_CARD_MEMORY => self.core.memory.bus.write(self.in_card_memory(offset)?, data),
            _ => self.write_register(offset, data, clock),
        });
        self.core.note(result);
    }

    fn in_card_memory(&self, offset: usize) -> Checked<u64> {
        require!(self.core.memory.icm.on_card, CommandOrder, "BAR 4 was touched before SYS_EN");
        Ok(self.card_memory().start + offset as u64)
    }

    fn read_register(&self, offset: usize, out: &mut [u8]) -> Checked {
        let len = out.len();
        let dwords = offset.is_multiple_of(4) && len.is_multiple_of(4);
        require!(dwords, AccessWidth, "a read of {len} bytes at {offset:#x}");
        if holds(&COMMAND_REGISTER, offset, len) {
            require!(len == 4, AccessWidth, "a read of {len} bytes of the command register");
            out.copy_from_slice(&self.commands.register.as_bytes()[offset - HCR..][..len]);
        } else if holds(&ERRORS, offset, len) {
            out.copy_from_slice(&self.error_buffer[offset - ERROR_BUFFER..][..len]);
        } else if self.spec().is_tavor() && holds(&EVENT_CAUSES, offset, len) {
            let causes = u64::from(self.core.interrupts.causes).to_be_bytes();
            out.copy_from_slice(&causes[offset - TAVOR_EVENT_CAUSE..][..len]);
        } else if holds(&PENDING_VECTORS, offset, len) {
            out.fill(0);
        } else {
            return Err(breach!(UnknownRegister, "a read at {offset:#x}"));
        }
        Ok(())
    }

    fn write_register(&mut self, offset: usize, data: &[u8], clock: Duration) -> Checked {
        let Some(dword) = <[u8; 4]>::try_from(data).ok().filter(|_| offset.is_multiple_of(4))
        else {
            return Err(breach!(AccessWidth, "a write of {} bytes at {offset:#x}", data.len()));
        };
        let (value, tavor) = (u32::from_be_bytes(dword), self.spec().is_tavor());
        if COMMAND_REGISTER.contains(&offset) {
            self.write_hcr(offset - HCR, dword, clock)?;
        } else if offset == RESET && value == RESET_VALUE {
            self.restart();
            self.silence = clock..clock + Duration::from_millis(self.core.rng.u64(SILENCE_MILLIS));
        } else if tavor && offset == TAVOR_EVENT_CAUSE_CLEAR + EVENT_CAUSE_LOW {
            self.core.interrupts.causes &= !value;
        } else if !tavor && offset == EQ_ARM + EQ_ARM_LOW {
            self.core.arm_eqs(value);
        } else if !tavor && CONSUMERS.contains(&offset) && offset.is_multiple_of(EQ_CONSUMER_STRIDE)
        {
            let eq = (offset - EQ_CONSUMERS) / EQ_CONSUMER_STRIDE;
            self.core.set_eq_consumer(eq as u32, value)?;
        } else if (INTERRUPT_CLEAR..INTERRUPT_CLEAR + 8).contains(&offset) {
            let (dword, bit) = interrupt_clear(self.spec().limits().intx_pin);
            self.core.interrupts.pin &= offset != INTERRUPT_CLEAR + dword || value & bit == 0;
        } else {
            return Err(breach!(UnknownRegister, "a write of {value:#x} at {offset:#x}"));
        }
        Ok(())
    }

    fn ring_doorbell(&mut self, offset: usize, data: &[u8]) -> Checked {
        self.doorbells += 1;
        let Ok(bytes) = <[u8; 8]>::try_from(data) else {
            return Err(breach!(AccessWidth, "a doorbell of {} bytes", data.len()));
        };
        if self.health != Health::Working {
            return Ok(());
        }
        require!(self.boot.stage == Stage::Open, DoorbellTarget, "the card is not open");
        let uar = (offset / PAGE_SIZE) as u32;
        match offset % PAGE_SIZE {
            doorbell::SEND => self.ring_send(uar, bytes),
            doorbell::CQ => self.core.ring_cq(uar, bytes),
            doorbell::TAVOR_RECEIVE if self.spec().is_tavor() => {
                self.ring_receive(uar, transmute!(bytes))
            }
            doorbell::TAVOR_EQ if self.spec().is_tavor() => {
                self.core.ring_tavor_eq(uar, transmute!(bytes))
            }
            other => Err(breach!(UnknownRegister, "doorbell {other:#x} of UAR {uar}")),
        }
    }
}

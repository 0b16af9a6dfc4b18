//! Where firmware reports a catastrophic error.

use std::ops::Range;

use mthca_abi::card::query::FirmwareInfo;
use mthca_abi::card::registers::{self, REGISTERS_SIZE};

use crate::error::Fault;
use crate::platform::Platform;

/// Real cards have 16.
const MAX_DWORDS: usize = 64;

/// Offsets in BAR 0. By default none, as before firmware has said where it is.
#[derive(Clone, Default)]
pub struct ErrorBuffer(Range<usize>);

impl ErrorBuffer {
    pub fn new(info: &FirmwareInfo) -> Self {
        let start = registers::offset_of_bus_address(info.error_buffer.get()) & !3;
        let dwords = (info.error_buffer_dwords.get() as usize).min(MAX_DWORDS);
        Self(start..REGISTERS_SIZE.min(start + 4 * dwords))
    }

    pub fn fault(&self, platform: &dyn Platform) -> Option<Fault> {
        let mut words = self.0.clone().step_by(4).map(|offset| platform.read_register(offset));
        let word = words.find(|&word| word != 0)?;
        Some(if word == !0 { Fault::Gone } else { Fault::Catastrophic(word) })
    }
}

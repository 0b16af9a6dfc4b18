//! A simulated card behind the seam.

#![allow(unsafe_code)]

use std::io;
use std::ops::RangeInclusive;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::registers::{BAR_DOORBELLS, BAR_REGISTERS};
use mthca_sim::{Card, Function};

use super::mmio::Mmio;
use super::{Deadline, Doorbells, Interrupt, Platform, ServiceHook, Signal};
use crate::error::{Error, Result};

pub struct Simulated(Arc<Function>);

impl Simulated {
    pub fn open(card: &Card) -> Result<Self> {
        card.attach()
            .map(|function| Self(Arc::new(function)))
            .map_err(|_| Error::Busy { owner: None })
    }
}

impl Platform for Simulated {
    fn read_config(&self, offset: u16, bytes: &mut [u8]) -> io::Result<()> {
        self.0.config_read(offset, bytes);
        Ok(())
    }

    fn write_config(&self, offset: u16, bytes: &[u8]) -> io::Result<()> {
        self.0.config_write(offset, bytes);
        Ok(())
    }

    fn bar_len(&self, bar: u8) -> u64 {
        self.0.bar_len(bar)
    }

    fn read_register(&self, offset: usize) -> u32 {
        let mut bytes = [0; 4];
        self.0.bar_read(BAR_REGISTERS, offset as u64, &mut bytes);
        u32::from_be_bytes(bytes)
    }

    fn write_register(&self, offset: usize, value: u32) {
        self.0.bar_write(BAR_REGISTERS, offset as u64, &value.to_be_bytes());
    }

    fn doorbells(&self, page: u32) -> Result<Doorbells> {
        let start = page as usize * PAGE_SIZE;
        if (start + PAGE_SIZE) as u64 > self.bar_len(BAR_DOORBELLS) {
            return Err(Error::BadFirmwareReply("doorbell page"));
        }
        let function = Arc::clone(&self.0);
        let Some(bar) = function.bar_memory(BAR_DOORBELLS) else {
            return Ok(Doorbells::trapped(Arc::new(move |offset, bytes| {
                function.bar_write(BAR_DOORBELLS, (start + offset) as u64, &bytes);
            })));
        };
        // SAFETY: the page is inside the BAR's memory, which lives as long as the function.
        Ok(Doorbells::mapped(unsafe { Mmio::new(bar.add(start), PAGE_SIZE, function) }))
    }

    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>> {
        Ok(self.0.iova_ranges())
    }

    unsafe fn map_dma(&self, iova: u64, memory: NonNull<u8>, len: usize) -> io::Result<()> {
        // SAFETY: the caller keeps the memory until it is unmapped.
        unsafe { self.0.dma_map(iova, memory, len) }
    }

    fn unmap_dma(&self, iova: u64, len: usize) -> io::Result<()> {
        self.0.dma_unmap(iova, len)
    }

    fn enable_interrupt(&self, kind: Interrupt, signal: &Signal) -> Result<()> {
        let descriptor = signal.duplicate()?;
        match kind {
            Interrupt::MsiX => {
                self.0.set_msix(vec![descriptor]).map_err(Error::system("enable MSI-X"))?
            }
            Interrupt::Intx => self.0.set_intx(Some(descriptor)),
        }
        Ok(())
    }

    fn disable_msix(&self) {
        let _ = self.0.set_msix(Vec::new());
    }

    fn unmask_intx(&self) {
        self.0.unmask_intx();
    }

    fn now(&self) -> Duration {
        self.0.now()
    }

    fn pause(&self, duration: Duration) {
        self.0.sleep(duration);
    }

    fn wait(&self, signals: &[&Signal], timeout: Duration) {
        if !self.0.is_stepped() {
            Signal::wait_for_any(signals, timeout);
            return;
        }
        let deadline = Deadline::after(self, timeout);
        while !Signal::wait_for_any(signals, Duration::ZERO)
            && let Some(left) = deadline.remaining()
        {
            self.0.idle(left.min(Duration::from_millis(10)));
        }
    }

    fn adopt_service(&self, hook: Option<ServiceHook>) -> bool {
        if self.0.is_stepped() {
            self.0.set_service_hook(hook);
        }
        self.0.is_stepped()
    }

    fn seed(&self) -> u64 {
        self.0.seed()
    }
}

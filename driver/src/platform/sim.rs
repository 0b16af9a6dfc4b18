//! The [`Platform`] of a simulated card in this process.

#![allow(unsafe_code)]

use std::io;
use std::ops::RangeInclusive;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::registers::{BAR_REGISTERS, BAR_UAR};
use mthca_sim::{Card, Function, PlugError, SwitchServer};

use super::mmio::Mmio;
use super::{CardId, Deadline, Interrupt, Platform, Protection, ServiceHook, Signal, UarPage};
use crate::error::{Error, Result};

pub struct Simulated {
    id: CardId,
    function: Arc<Function>,
    removal_request: Signal,
}

impl Simulated {
    pub fn id_of(card: &Card) -> CardId {
        let (fabric, index) = card.identity();
        CardId::Simulated(fabric, index)
    }

    pub fn open(card: &Card) -> Result<Self> {
        let function = Arc::new(card.attach().map_err(|_| Error::Busy { owner: None })?);
        let removal_request = Signal::new()?;
        function.set_request_interrupt(removal_request.duplicate()?);
        Ok(Self { id: Self::id_of(card), function, removal_request })
    }

    /// Opens a new card, whose cable leads to the switch at `socket`.
    pub fn on_switch(socket: &Path) -> Result<Self> {
        let card = Card::on_switch(socket).map_err(|error| match error {
            PlugError::NoSwitch(cause) => Error::NoSwitch { socket: socket.to_owned(), cause },
            PlugError::Full => {
                let (what, total) =
                    ("ports of the simulated switch", SwitchServer::CAPACITY as u64);
                Error::Exhausted { what, needed: 1, free: 0, total }
            }
            PlugError::System(cause) => Error::system("start a simulated card")(cause),
        })?;
        Self::open(&card)
    }
}

impl Platform for Simulated {
    fn card_id(&self) -> CardId {
        self.id.clone()
    }

    fn detach(&self) -> Result<Option<ServiceHook>> {
        Ok(self.function.close())
    }

    fn read_config(&self, offset: u16, bytes: &mut [u8]) -> io::Result<()> {
        self.function.config_read(offset, bytes);
        Ok(())
    }

    fn write_config(&self, offset: u16, bytes: &[u8]) -> io::Result<()> {
        self.function.config_write(offset, bytes);
        Ok(())
    }

    fn bar_len(&self, bar: u8) -> u64 {
        self.function.bar_len(bar)
    }

    fn read_register(&self, offset: usize) -> u32 {
        let mut bytes = [0; 4];
        self.function.bar_read(BAR_REGISTERS, offset as u64, &mut bytes);
        u32::from_be_bytes(bytes)
    }

    fn write_register(&self, offset: usize, value: u32) {
        self.function.bar_write(BAR_REGISTERS, offset as u64, &value.to_be_bytes());
    }

    fn map_uar(&self, page: u32) -> Result<UarPage> {
        let start = page as usize * PAGE_SIZE;
        if (start + PAGE_SIZE) as u64 > self.bar_len(BAR_UAR) {
            return Err(Error::BadFirmwareReply("doorbell page"));
        }
        let function = Arc::clone(&self.function);
        let Some(bar) = function.bar_memory(BAR_UAR) else {
            return Ok(UarPage::trapped(Arc::new(move |offset, bytes| {
                function.bar_write(BAR_UAR, (start + offset) as u64, &bytes);
            })));
        };
        // SAFETY: the page was checked above to be inside the BAR, whose memory lives as long as
        // `function`, which the `Mmio` keeps.
        Ok(UarPage::mapped(unsafe { Mmio::new(bar.add(start), PAGE_SIZE, function) }))
    }

    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>> {
        Ok(self.function.iova_ranges())
    }

    unsafe fn map_dma(
        &self,
        iova: u64,
        memory: NonNull<u8>,
        len: usize,
        protection: Protection,
    ) -> io::Result<()> {
        // SAFETY: the caller of `map_dma` keeps the memory allocated for as long as the card can be
        // made to touch it.
        unsafe {
            match protection {
                Protection::ReadOnly => self.function.dma_map_read_only(iova, memory, len),
                Protection::ReadWrite => self.function.dma_map(iova, memory, len),
            }
        }
    }

    fn unmap_dma(&self, iova: u64, len: usize) -> io::Result<()> {
        self.function.dma_unmap(iova, len)
    }

    fn enable_interrupt(&self, kind: Interrupt, signal: &Signal) -> Result<()> {
        let descriptor = signal.duplicate()?;
        match kind {
            Interrupt::MsiX => {
                self.function.set_msix(vec![descriptor]).map_err(Error::system("enable MSI-X"))?
            }
            Interrupt::Intx => self.function.set_intx(Some(descriptor)),
        }
        Ok(())
    }

    fn disable_msix(&self) {
        let _ = self.function.set_msix(Vec::new());
    }

    fn unmask_intx(&self) {
        self.function.unmask_intx();
    }

    fn removal_request(&self) -> Option<&Signal> {
        Some(&self.removal_request)
    }

    fn now(&self) -> Duration {
        self.function.now()
    }

    fn pause(&self, duration: Duration) {
        self.function.sleep(duration);
    }

    fn wait(&self, signals: &[&Signal], timeout: Duration) {
        if !self.function.is_stepped() {
            Signal::wait_for_any(signals, timeout);
            return;
        }
        // A stepped simulator has no thread, so time passes only in these calls to `idle`.
        let deadline = Deadline::after(self, timeout);
        while !Signal::wait_for_any(signals, Duration::ZERO)
            && let Some(left) = deadline.remaining()
        {
            self.function.idle(left.min(Duration::from_millis(10)));
        }
    }

    fn adopt_service(&self, hook: Option<ServiceHook>) -> bool {
        if self.function.is_stepped() {
            self.function.set_service_hook(hook);
        }
        self.function.is_stepped()
    }

    fn seed(&self) -> Option<u64> {
        Some(self.function.seed())
    }
}

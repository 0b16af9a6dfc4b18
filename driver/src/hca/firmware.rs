//! Running firmware: its memory, its commands, and what is done when it fails.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::command::Status;
use mthca_abi::card::query::FirmwareInfo;
use mthca_firmware_cmds::commands::{
    DisableSystem, EnableCardMemory, EnableSystem, MapFirmwareArea, QueryCardMemory, QueryFirmware,
    RunFirmware, UnmapFirmwareArea,
};
use mthca_firmware_cmds::{Channel, Command, CommandError, Failure, Reply, Token};

use super::command_bus::CommandBus;
use super::error_buffer::ErrorBuffer;
use super::{Model, icm, reset};
use crate::error::{Error, Fault, Result};
use crate::platform::sync::lock;
use crate::platform::{Dma, DmaMemory, Platform, Signal};

type Value<C> = <<C as Command>::Reply as Reply>::Value;

pub struct Firmware {
    pub(super) info: FirmwareInfo,
    /// Tavor: the part of its own memory that is free for tables.
    pub(super) card_memory: Range<u64>,
    pub dma: Dma,
    /// Raised by the card's interrupt, and whenever the service loop has something else to do.
    pub interrupt: Arc<Signal>,
    channel: Mutex<Channel<CommandBus>>,
    failure: OnceLock<Stopped>,
    error_buffer: ErrorBuffer,
    model: Model,
    needs_disabling: bool,
    area: Option<DmaMemory>,
    platform: Arc<dyn Platform>,
}

#[derive(Clone, Copy)]
pub struct Stopped {
    pub fault: Fault,
    /// Whether the IOMMU now keeps the card from all memory.
    pub cut_off: bool,
}

impl Firmware {
    /// Starts a freshly reset card's firmware.
    pub(super) fn load(platform: Arc<dyn Platform>, model: Model) -> Result<Arc<Self>> {
        let own_memory = if model.is_tavor() { enable_tavor(&platform, model)? } else { 0..0 };
        // Tavor would serve such a bus address from its own memory.
        let parts = Dma::new(Arc::clone(&platform), own_memory.clone())
            .and_then(|dma| Ok((CommandBus::channel(&platform, &dma)?, dma, Signal::new()?)));
        // With no channel, only a reset can disable Tavor again.
        let enabled = model.is_tavor().then_some(model);
        let (channel, dma, interrupt) =
            parts.inspect_err(|_| _ = reset::leave_idle(&*platform, enabled))?;
        let mut firmware = Self {
            info: FirmwareInfo::default(),
            card_memory: 0..0,
            channel: Mutex::new(channel),
            dma,
            interrupt: Arc::new(interrupt),
            failure: OnceLock::new(),
            error_buffer: ErrorBuffer::default(),
            model,
            needs_disabling: model.is_tavor(),
            area: None,
            platform,
        };
        firmware.info = firmware.run(&QueryFirmware)?;
        if model.is_tavor() {
            let firmware_start = firmware.info.interrupt_clear_or_start.get();
            firmware.card_memory = own_memory.start..firmware_start.min(own_memory.end);
        } else {
            firmware.run_in_host_memory()?;
        }
        firmware.error_buffer = ErrorBuffer::new(&firmware.info);
        lock(&firmware.channel).bus_mut().error_buffer = firmware.error_buffer.clone();
        Ok(Arc::new(firmware))
    }

    fn run_in_host_memory(&mut self) -> Result<()> {
        self.needs_disabling = match self.run(&EnableCardMemory) {
            Ok(_) => true,
            Err(Error::Command(e)) if e.failure == Failure::Status(Status::NoCardMemory.0) => false,
            Err(error) => return Err(error),
        };
        let area = self.dma.allocate(usize::from(self.info.pages.get()) * PAGE_SIZE)?;
        icm::lend(self, &area, None, |blocks| self.run(&MapFirmwareArea { blocks }))?;
        self.area = Some(area);
        self.run(&RunFirmware)
    }

    pub fn platform(&self) -> &dyn Platform {
        &*self.platform
    }

    pub fn run<C: Command>(&self, command: &C) -> Result<Value<C>> {
        self.with_channel(|channel| channel.execute(command))
    }

    /// Starts a command whose result will come in an event.
    pub(super) fn start<C: Command<Reply = ()>>(&self, command: &C) -> Result<Token> {
        self.with_channel(|channel| channel.start(command))
    }

    fn with_channel<T>(
        &self,
        action: impl FnOnce(&mut Channel<CommandBus>) -> Result<T, CommandError>,
    ) -> Result<T> {
        let mut channel = lock(&self.channel);
        self.check_health()?;
        action(&mut channel).map_err(|error| {
            // It may yet be carried out, on memory that its caller is about to free.
            if error.failure.is_fatal() {
                self.stop(Fault::Command(error));
            }
            error.into()
        })
    }

    /// Runs a command that takes memory back from the card, or failing that stops the card.
    /// Returns whether the card has provably let go.
    pub fn reclaim<C: Command>(&self, command: &C) -> bool {
        match self.run(command) {
            Ok(_) => true,
            Err(Error::Command(error)) => self.stop(Fault::Command(error)).cut_off,
            Err(_) => self.stopped().is_some_and(|stopped| stopped.cut_off),
        }
    }

    /// Gives the card up and cuts it off from memory. Only the first fault is kept.
    pub fn stop(&self, fault: Fault) -> Stopped {
        let mut first = None;
        let stopped = *self.failure.get_or_init(|| {
            // The error buffer knows the first cause, if it knows any.
            let fault = self.error_buffer.fault(self.platform()).unwrap_or(fault);
            first = Some(reset::stop_bus_mastering(self.platform()));
            Stopped { fault, cut_off: self.dma.revoke_all() }
        });
        self.interrupt.raise();
        // Last, as logging runs the application's code, which may panic.
        if let Some(bus_mastering_off) = first {
            tracing::error!(%stopped.fault, ?bus_mastering_off, stopped.cut_off, "stopped the card");
        }
        stopped
    }

    /// Stops the card if firmware has reported a fatal error or the card is gone.
    pub fn check_error_buffer(&self) {
        if let Some(fault) = self.error_buffer.fault(self.platform()) {
            self.stop(fault);
        }
    }

    pub fn stopped(&self) -> Option<Stopped> {
        self.failure.get().copied()
    }

    pub fn check_health(&self) -> Result<()> {
        self.stopped().map_or(Ok(()), |stopped| Err(Error::DeviceFailed(stopped.fault)))
    }

    /// Zeroed memory that the card can reach.
    pub fn allocate(&self, len: usize) -> Result<DmaMemory> {
        self.check_health()?;
        self.dma.allocate(len)
    }
}

impl Drop for Firmware {
    fn drop(&mut self) {
        if self.area.is_some() {
            self.reclaim(&UnmapFirmwareArea);
        }
        if self.needs_disabling {
            self.reclaim(&DisableSystem);
        }
        if let Err(error) = reset::leave_idle(self.platform(), self.stopped().map(|_| self.model)) {
            tracing::warn!(%error, "cannot leave the card idle");
        }
    }
}

/// Returns where Tavor's own memory lies on the bus. Until that is known, no bus address can be
/// chosen for good, so these commands have mailboxes of their own.
fn enable_tavor(platform: &Arc<dyn Platform>, model: Model) -> Result<Range<u64>> {
    let mut channel = CommandBus::channel(platform, &Dma::new(Arc::clone(platform), 0..0)?)?;
    let reply = channel.execute(&EnableSystem).and_then(|()| channel.execute(&QueryCardMemory));
    // A command that has stalled may yet write its mailbox.
    let memory = reply.inspect_err(|_| _ = reset::leave_idle(&**platform, Some(model)))?;
    Ok(memory.start.get()..memory.end.get().saturating_add(1))
}

//! Running firmware: its memory, its commands, and what is done when it fails.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::command::Status;
use mthca_abi::card::query::FirmwareInfo;
use mthca_abi::card::registers::HCR;
use mthca_firmware_cmds::commands::{
    DisableCardMemory, EnableCardMemory, MapFirmwareArea, QueryFirmware, RunFirmware,
    UnmapFirmwareArea,
};
use mthca_firmware_cmds::{Bus, Channel, Command, CommandError, Failure, Reply, Token};

use super::error_buffer::ErrorBuffer;
use super::{icm, reset};
use crate::error::{Error, Fault, Result};
use crate::platform::sync::lock;
use crate::platform::{Dma, DmaMemory, Platform, Signal};

type Value<C> = <<C as Command>::Reply as Reply>::Value;

pub struct Firmware {
    pub dma: Dma,
    /// Raised by the card's interrupt, and whenever the service loop has something else to do.
    pub interrupt: Signal,
    channel: Mutex<Channel<CommandBus>>,
    failure: OnceLock<Stopped>,
    error_buffer: ErrorBuffer,
    has_card_memory: bool,
    area: Option<DmaMemory>,
    platform: Arc<dyn Platform>,
}

#[derive(Clone, Copy)]
pub struct Stopped {
    pub fault: Fault,
    /// Whether the IOMMU now keeps the card from all memory.
    pub cut_off: bool,
}

struct CommandBus {
    /// The input mailbox, then the output mailbox.
    mailboxes: DmaMemory,
    error_buffer: ErrorBuffer,
    platform: Arc<dyn Platform>,
}

impl Firmware {
    /// Gives a freshly reset card's firmware its memory, and starts it.
    pub(super) fn load(platform: Arc<dyn Platform>) -> Result<(Arc<Self>, FirmwareInfo)> {
        let dma = Dma::new(Arc::clone(&platform))?;
        let bus = CommandBus {
            mailboxes: dma.allocate(2 * PAGE_SIZE)?,
            error_buffer: ErrorBuffer::default(),
            platform: platform.clone(),
        };
        let mut firmware = Self {
            dma,
            interrupt: Signal::new()?,
            channel: Mutex::new(Channel::new(bus)),
            failure: OnceLock::new(),
            error_buffer: ErrorBuffer::default(),
            has_card_memory: false,
            area: None,
            platform,
        };
        let info = firmware.run(&QueryFirmware)?;
        firmware.has_card_memory = match firmware.run(&EnableCardMemory) {
            Ok(_) => true,
            Err(Error::Command(e)) if e.failure == Failure::Status(Status::NoCardMemory) => false,
            Err(error) => return Err(error),
        };
        let area = firmware.dma.allocate(usize::from(info.pages.get()) * PAGE_SIZE)?;
        icm::lend(&firmware, &area, None, |blocks| firmware.run(&MapFirmwareArea { blocks }))?;
        firmware.area = Some(area);
        firmware.run(&RunFirmware)?;
        firmware.error_buffer = ErrorBuffer::new(&info);
        lock(&firmware.channel).bus_mut().error_buffer = ErrorBuffer::new(&info);
        Ok((Arc::new(firmware), info))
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
        if self.has_card_memory {
            self.reclaim(&DisableCardMemory);
        }
        // Otherwise a failed card would keep its link up, and its firmware running without memory.
        let reset = self.stopped().map_or(Ok(()), |_| reset::soft_reset(self.platform()));
        if let Err(error) = reset.and(reset::stop_bus_mastering(self.platform())) {
            tracing::warn!(%error, "cannot leave the card idle");
        }
    }
}

impl Bus for CommandBus {
    fn read_register(&self, offset: usize) -> u32 {
        self.platform.read_register(HCR + offset)
    }

    fn write_register(&mut self, offset: usize, value: u32) {
        self.platform.write_register(HCR + offset, value);
    }

    fn write_input(&mut self, bytes: &[u8]) -> u64 {
        self.mailboxes.write(0, bytes).expect("the channel writes at most a page");
        self.mailboxes.iova()
    }

    fn output_address(&self) -> u64 {
        self.mailboxes.iova() + PAGE_SIZE as u64
    }

    fn read_output(&self, bytes: &mut [u8]) {
        self.mailboxes.read(PAGE_SIZE, bytes).expect("no reply is longer than a page");
    }

    fn has_crashed(&self) -> bool {
        self.error_buffer.fault(&*self.platform).is_some()
    }

    fn now(&self) -> Duration {
        self.platform.now()
    }

    fn pause(&self, duration: Duration) {
        self.platform.pause(duration);
    }
}

//! The card's firmware: starting it, issuing its commands, and stopping the card when it fails.
//!
//! Starting and stopping follow `mthca_init_tavor`, `mthca_init_arbel`, `mthca_load_fw` and
//! `mthca_close_hca` in Linux's `mthca_main.c`.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::command::Status;
use mthca_abi::card::query::QueryFwOut;
use mthca_firmware_cmds::commands::{
    EnableLam, MapFa, Nop, QueryDdr, QueryFw, RunFw, SysDis, SysEn, UnmapFa,
};
use mthca_firmware_cmds::{Command, CommandError, CommandInterface, CommandToken, Failure, Reply};

use super::claim::Claim;
use super::error_buffer::{ErrorBuffer, Health};
use super::hcr::PlatformHcr;
use super::{Model, icm, reset};
use crate::error::{Error, Fault, Result};
use crate::platform::sync::lock;
use crate::platform::{Dma, DmaMemory, Platform, Signal};

/// What the command `C` returns.
type Value<C> = <<C as Command>::Reply as Reply>::Value;

/// Firmware that is running. Dropping it stops firmware and leaves the card idle.
pub struct Firmware {
    /// The reply to QUERY_FW.
    pub(super) info: QueryFwOut,
    /// The part of Tavor's own memory (DDR) that is free for tables. It is empty for a mem-free
    /// card.
    pub(super) ddr: Range<u64>,
    pub dma: Dma,
    /// Raised by the card's interrupt, and whenever the service loop has something else to do.
    pub interrupt: Arc<Signal>,
    /// The command interface. Commands run one at a time, under this lock.
    channel: Mutex<CommandInterface<PlatformHcr>>,
    /// Set once the card has been stopped.
    failure: OnceLock<Stopped>,
    pub(super) claim: Arc<Claim>,
    pub(super) error_buffer: Arc<ErrorBuffer>,
    model: Model,
    /// Whether SYS_EN or ENABLE_LAM has succeeded, so that shutdown must issue SYS_DIS.
    needs_sys_dis: bool,
    /// The host memory in which a mem-free card's firmware runs.
    firmware_area: Option<DmaMemory>,
    platform: Arc<dyn Platform>,
}

/// Why the driver has given the card up, and whether its memory can be reused.
#[derive(Clone, Copy)]
pub struct Stopped {
    pub fault: Fault,
    /// Whether the IOMMU now keeps the card from all memory.
    pub cut_off: bool,
}

impl Firmware {
    /// Starts a freshly reset card's firmware.
    pub(super) fn load(
        platform: Arc<dyn Platform>,
        model: Model,
        numa_node: Option<u32>,
    ) -> Result<Arc<Self>> {
        let ddr = if model.is_tavor() { enable_tavor(&platform, model)? } else { 0..0 };
        // No bus address may lie in the range of Tavor's own memory, because the card would serve
        // an access to it from that memory.
        let parts = Dma::new(Arc::clone(&platform), ddr.clone(), numa_node)
            .and_then(|dma| Ok((PlatformHcr::channel(&platform, &dma)?, dma, Signal::new()?)));
        // Without a command interface, only a reset can undo Tavor's SYS_EN.
        let to_reset = model.is_tavor().then_some(model);
        let (channel, dma, interrupt) =
            parts.inspect_err(|_| _ = reset::leave_idle(&*platform, to_reset))?;
        let mut firmware = Self {
            info: QueryFwOut::default(),
            ddr: 0..0,
            channel: Mutex::new(channel),
            dma,
            interrupt: Arc::new(interrupt),
            failure: OnceLock::new(),
            claim: Claim::new(&platform),
            error_buffer: Arc::default(),
            model,
            needs_sys_dis: model.is_tavor(),
            firmware_area: None,
            platform,
        };
        firmware.info = firmware.run(&QueryFw)?;
        if model.is_tavor() {
            // Tavor's firmware occupies the top of the card's memory.
            let firmware_start = firmware.info.clr_int_base_or_fw_start.get();
            firmware.ddr = ddr.start..firmware_start.min(ddr.end);
        } else {
            firmware.start_mem_free()?;
        }
        firmware.error_buffer = Arc::new(ErrorBuffer::new(&firmware.info, firmware.platform()));
        lock(&firmware.channel).bus_mut().error_buffer = firmware.error_buffer.clone();
        let firmware = Arc::new(firmware);
        firmware.claim.publish(&firmware);
        Ok(firmware)
    }

    /// Starts a mem-free card's firmware: ENABLE_LAM for any memory on the card, then MAP_FA and
    /// RUN_FW.
    fn start_mem_free(&mut self) -> Result<()> {
        self.needs_sys_dis = match self.run(&EnableLam) {
            Ok(_) => true,
            Err(Error::Command(e)) if e.failure == Failure::Status(Status::NoCardMemory.0) => false,
            Err(error) => return Err(error),
        };
        let firmware_area = self.dma.allocate(usize::from(self.info.fw_pages.get()) * PAGE_SIZE)?;
        icm::give_to_card(self, &firmware_area, None, |blocks| self.run(&MapFa { blocks }))?;
        self.firmware_area = Some(firmware_area);
        self.run(&RunFw)
    }

    pub fn platform(&self) -> &dyn Platform {
        &*self.platform
    }

    /// Issues a command, and polls the HCR until the command has finished.
    pub fn run<C: Command>(&self, command: &C) -> Result<Value<C>> {
        self.with_channel(|channel| channel.execute(command))
    }

    /// Issues a command without waiting for it. Its result comes in an EQE that carries the token.
    pub(super) fn start<C: Command<Reply = ()>>(&self, command: &C) -> Result<CommandToken> {
        self.with_channel(|channel| channel.start(command))
    }

    fn with_channel<T>(
        &self,
        action: impl FnOnce(&mut CommandInterface<PlatformHcr>) -> Result<T, CommandError>,
    ) -> Result<T> {
        let mut channel = lock(&self.channel);
        self.check_health()?;
        action(&mut channel).map_err(|error| {
            // Firmware may still carry out an unanswered command, on memory that the caller is
            // about to free. So the card is stopped.
            if error.failure.is_fatal() {
                self.stop(Fault::Command(error));
            }
            error.into()
        })
    }

    /// Runs a command that takes memory back from the card. If the command fails, the card is
    /// stopped. Returns whether the card has provably let go of the memory, by the command or by
    /// being cut off.
    pub fn reclaim<C: Command>(&self, command: &C) -> bool {
        match self.run(command) {
            Ok(_) => true,
            Err(Error::Command(error)) => self.stop(Fault::Command(error)).cut_off,
            Err(_) => self.stopped().is_some_and(|stopped| stopped.cut_off),
        }
    }

    /// Gives the card up: turns its bus mastering off, and revokes its IOMMU mappings. Only the
    /// first call does so, and later calls return the first fault.
    pub fn stop(&self, fault: Fault) -> Stopped {
        let mut bus_mastering_off = None;
        let stopped = *self.failure.get_or_init(|| {
            // If the error buffer shows a crash, that is the root cause, and `fault` only a result
            // of it.
            let is_silent = matches!(fault, Fault::Command(error) if error.failure.is_fatal());
            let fault = match self.error_buffer.health(self.platform()) {
                Health::Failed(cause) => cause,
                Health::Doubtful(cause) if is_silent => cause,
                _ => fault,
            };
            bus_mastering_off = Some(reset::stop_bus_mastering(self.platform()));
            Stopped { fault, cut_off: self.claim.fail(|| self.dma.revoke_all(fault)) }
        });
        self.interrupt.raise();
        // Logging comes last, because it runs the application's code, which may call the driver.
        if let Some(bus_mastering_off) = bus_mastering_off {
            log!(ERROR, %stopped.fault, ?bus_mastering_off, stopped.cut_off, "stopped the card");
        }
        stopped
    }

    /// Notes that bring-up has ended, after which no command is expected to be slow.
    pub fn end_bring_up(&self) {
        self.error_buffer.start_settling(self.platform());
    }

    /// Stops the card if firmware has reported a fatal error or the card is gone.
    pub fn check_error_buffer(&self) {
        match self.error_buffer.health(self.platform()) {
            Health::Good => {}
            // A NOP settles the doubt: if firmware does not answer it, the card is stopped.
            Health::Doubtful(_) => _ = self.run(&Nop),
            Health::Failed(fault) => _ = self.stop(fault),
        }
    }

    pub(super) fn all_ones_reads(&self) -> u64 {
        lock(&self.channel).bus_mut().all_ones_reads.get()
    }

    /// Why the card has been stopped, if it has.
    pub fn stopped(&self) -> Option<Stopped> {
        self.failure.get().copied()
    }

    pub fn check_health(&self) -> Result<()> {
        self.stopped().map_or(Ok(()), |stopped| Err(Error::DeviceFailed(stopped.fault)))
    }

    /// Allocates zeroed memory that the card can reach, unless the card has failed.
    pub fn allocate(&self, len: usize) -> Result<DmaMemory> {
        self.check_health()?;
        self.dma.allocate(len)
    }
}

impl Drop for Firmware {
    fn drop(&mut self) {
        if self.firmware_area.is_some() {
            self.reclaim(&UnmapFa);
        }
        if self.needs_sys_dis && self.model.is_tavor() {
            self.reclaim(&SysDis);
        } else if self.needs_sys_dis {
            // Linux's `mthca_close_hca` also sends SYS_DIS to disable a mem-free card's own memory.
            // It ignores the status, so the command may always be refused. A refusal is harmless,
            // as the card holds no host memory by now.
            let _ = self.run(&SysDis);
        }
        let failed = self.stopped().map(|_| self.model);
        if let Err(error) = self.claim.close(|| reset::leave_idle(self.platform(), failed)) {
            log!(WARN, %error, "cannot leave the card idle");
        }
    }
}

/// Starts Tavor with SYS_EN, and returns the bus addresses of its own memory, from QUERY_DDR.
/// Lasting DMA memory must avoid those addresses, so these two commands use temporary mailboxes.
fn enable_tavor(platform: &Arc<dyn Platform>, model: Model) -> Result<Range<u64>> {
    let mut channel = PlatformHcr::channel(platform, &Dma::new(Arc::clone(platform), 0..0, None)?)?;
    let reply = channel.execute(&SysEn).and_then(|()| channel.execute(&QueryDdr));
    // A command that has stalled may still write its mailbox, so the card is stopped before the
    // mailboxes are freed.
    let memory = reply.inspect_err(|_| _ = reset::leave_idle(&**platform, Some(model)))?;
    Ok(memory.start.get()..memory.end.get().saturating_add(1))
}

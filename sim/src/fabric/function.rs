//! A card as vfio-pci presents it to a process.
//!
//! The quirks of configuration space follow `vfio_basic_config_write` and `vfio_exp_config_write`
//! in Linux's `vfio_pci_config.c`. The rules for DMA mappings follow `vfio_dma_do_map` and
//! `vfio_dma_do_unmap` in `vfio_iommu_type1.c`. INTx is masked as by `vfio_intx_handler` in
//! `vfio_pci_intrs.c`.

use std::io;
use std::ops::{Range, RangeInclusive};
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::pci::capability::READ_REQUEST_MASK;
use mthca_abi::card::pci::{command, config};
use mthca_abi::card::registers::BAR_UAR;
use rustix::io::Errno;

use super::host::HostConfig;
use super::runner::StopAt;
use super::world::PciSlot;
use super::{Card, pinning};
use crate::chip::config::{ConfigSpace, MSIX_ENABLE, bar_offset};
use crate::chip::faults::CardFault;
use crate::chip::limits::{MSIX_VECTORS, UAR_BAR_SIZE};
use crate::dma::{HostMemory, IommuProt};
use crate::model::CardSpec;

/// The maximum payload size in the PCI Express device control register.
const PAYLOAD_SIZE_MASK: u16 = 0xe0;

/// The bits of a configuration byte that vfio-pci serves from its own copy, for reads and writes
/// alike.
fn cached_bits(spec: CardSpec, offset: u16) -> u8 {
    const BARS: Range<u16> = config::BAR0..bar_offset(6);
    match offset {
        _ if offset < config::COMMAND || BARS.contains(&offset) => 0xff,
        _ if Some(offset & !1) == spec.device_control() => {
            (READ_REQUEST_MASK | PAYLOAD_SIZE_MASK).to_le_bytes()[usize::from(offset % 2)]
        }
        _ => 0,
    }
}

/// Whether vfio-pci drops writes to a byte, as it does for link control and the MSI-X capability.
fn is_read_only(spec: CardSpec, offset: u16) -> bool {
    let word = offset & !1;
    word == spec.msix_control() || spec.device_control().is_some_and(|control| word == control + 8)
}

fn restore_bars(slot: &mut PciSlot, host: &HostConfig) {
    for (bar, address) in host.bar_addresses() {
        slot.chip.config_write(bar_offset(bar), &address.to_le_bytes(), slot.clock);
    }
}

/// An open card, with the quirks of vfio-pci.
///
/// Dropping a `Function` is like closing the vfio descriptor: DMA stops, and mappings and
/// interrupts go. The card is not reset, and its driver need not have closed it.
pub struct Function {
    card: Card,
    spec: CardSpec,
    /// The kernel's copy of configuration space.
    cached: Mutex<ConfigSpace>,
    /// The number of mappings in the IOMMU, which is limited.
    mappings: Mutex<usize>,
    /// Set before the card is released, and read under the fabric's lock. So no access of this
    /// owner's can come after the next owner's open.
    is_closed: AtomicBool,
    /// After [`close`](Self::close), the memory of the plain doorbells, which the driver may still
    /// write.
    closed_doorbells: Mutex<Option<HostMemory>>,
}

impl std::fmt::Debug for Function {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Function").field("card", &self.card).finish_non_exhaustive()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Function {
    pub(super) fn open(card: Card) -> Self {
        let spec = card.spec();
        let mut cached = ConfigSpace::new(spec);
        for (bar, address) in card.fabric.host.bar_addresses() {
            cached.write(bar_offset(bar), &address.to_le_bytes());
        }
        card.operate(|slot| {
            // The kernel waits for a card that its last owner left restarting.
            slot.chip.end_reset_silence();
            // Each open gets a new seed, as a driver on a real card draws other random numbers each
            // time.
            slot.seed = fastrand::Rng::with_seed(slot.seed).u64(..);
            if let Some(at) = spec.device_control() {
                cached.write(at, &slot.chip.config.read_u16(at).to_le_bytes());
            }
            restore_bars(slot, &card.fabric.host);
            slot.chip.config_write(config::COMMAND, &command::MEMORY.to_le_bytes(), slot.clock);
            if card.fabric.plain_doorbells {
                slot.plain_doorbells = HostMemory::allocate(UAR_BAR_SIZE);
            }
        });
        Self {
            card,
            spec,
            cached: Mutex::new(cached),
            mappings: Mutex::new(0),
            is_closed: AtomicBool::new(false),
            closed_doorbells: Mutex::new(None),
        }
    }

    /// Closes the card as a drop does, and returns the service hook. From then on this value does
    /// not reach the card: reads give all ones, writes are lost, and nothing can be mapped.
    pub fn close(&self) -> Option<Arc<dyn Fn() + Send + Sync>> {
        if self.is_closed.swap(true, Ordering::Relaxed) {
            return None;
        }
        *lock(&self.closed_doorbells) = self.card.operate(|slot| slot.plain_doorbells.take());
        self.card.release()
    }

    fn is_open(&self) -> bool {
        !self.is_closed.load(Ordering::Relaxed)
    }

    /// Runs `action` on the card, or returns `None` if this owner has closed it.
    fn operate<T>(&self, action: impl FnOnce(&mut PciSlot) -> T) -> Option<T> {
        self.card.operate(|slot| self.is_open().then(|| action(slot)))
    }

    /// Reads configuration space. The IDs and BARs come from the kernel's copy, even while the card
    /// does not answer.
    pub fn config_read(&self, offset: u16, out: &mut [u8]) {
        out.fill(0xff);
        let offsets = || (0..).map(|step| offset.saturating_add(step));
        if offsets().take(out.len()).any(|at| cached_bits(self.spec, at) != 0xff) {
            self.operate(|slot| slot.chip.config_read(offset, out, slot.clock));
        }
        let cached = lock(&self.cached);
        for (byte, at) in out.iter_mut().zip(offsets()) {
            *byte = *byte & !cached_bits(self.spec, at)
                | cached.read_u16(at) as u8 & cached_bits(self.spec, at);
        }
    }

    /// Writes configuration space.
    ///
    /// BAR writes never reach the card; a write that starts at COMMAND restores the real BARs. The
    /// read-request size reaches the card only when it differs from the size last written.
    pub fn config_write(&self, offset: u16, data: &[u8]) {
        let mut cached = lock(&self.cached);
        let control = self.spec.device_control();
        let read_request =
            |space: &ConfigSpace| control.map(|at| (at, space.read_u16(at) & READ_REQUEST_MASK));
        let before = read_request(&cached);
        cached.write(offset, data);
        let after = read_request(&cached);

        self.operate(|slot| {
            if offset == config::COMMAND {
                restore_bars(slot, &self.card.fabric.host);
            }
            for (at, new) in (offset..=u16::MAX).zip(data) {
                let kept =
                    if is_read_only(self.spec, at) { 0xff } else { cached_bits(self.spec, at) };
                if kept != 0xff {
                    let byte = slot.chip.config.read_u16(at) as u8 & kept | new & !kept;
                    slot.chip.config_write(at, &[byte], slot.clock);
                }
            }
            if let Some((at, size)) = after.filter(|_| after != before) {
                let control = slot.chip.config.read_u16(at) & !READ_REQUEST_MASK | size;
                slot.chip.config_write(at, &control.to_le_bytes(), slot.clock);
            }
        });
    }

    /// The size of a BAR, or 0 if there is none of that number.
    pub fn bar_len(&self, bar: u8) -> u64 {
        self.spec.bar_len(bar)
    }

    /// Makes one load from a BAR. What the card does not answer reads as all ones.
    pub fn bar_read(&self, bar: u8, offset: u64, out: &mut [u8]) {
        out.fill(0xff);
        self.operate(|slot| slot.chip.bar_read(bar, offset, out, slot.clock));
    }

    /// Makes one store to a BAR.
    #[inline]
    pub fn bar_write(&self, bar: u8, offset: u64, data: &[u8]) {
        if bar != BAR_UAR || !self.card.fabric.ignores_doorbells.load(Ordering::Relaxed) {
            self.deliver_write(bar, offset, data);
        }
    }

    fn deliver_write(&self, bar: u8, offset: u64, data: &[u8]) {
        self.card.fabric.runner.operate_keeping_links(|world| {
            if self.is_open() {
                world.links_may_change |= bar != BAR_UAR;
                let slot = &mut world.slots[self.card.index];
                slot.chip.bar_write(bar, offset, data, slot.clock);
            }
        });
    }

    /// For BAR 2 of a fabric with [plain doorbells](crate::FabricBuilder::plain_doorbells):
    /// [`bar_len`](Self::bar_len) bytes of memory that the card ignores, valid while `self` lives.
    pub fn bar_memory(&self, bar: u8) -> Option<NonNull<u8>> {
        let memory = self.card.inspect(|slot| slot.plain_doorbells.as_ref().map(HostMemory::start));
        memory.filter(|_| bar == BAR_UAR && self.is_open())
    }

    /// The bus addresses that may be mapped.
    pub fn iova_ranges(&self) -> Vec<RangeInclusive<u64>> {
        self.card.fabric.host.iova_ranges().to_vec()
    }

    /// Lets the card read and write `memory` at `iova`, by the rules of the kernel's type-1 IOMMU.
    ///
    /// # Errors
    ///
    /// `EINVAL` unless `iova`, `memory` and `len` are multiples of a page and the range is allowed,
    /// `EEXIST` if the range overlaps a mapping, `ENOSPC` beyond the
    /// [limit](crate::FabricBuilder::mapping_limit), and `ENOMEM` for a planned fault. `EFAULT` if
    /// a page is not writable, or is a shared mapping of a file on disk.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until it is unmapped or `self` is dropped. The card reads and
    /// writes it from any thread, wherever the driver tells it to. Only data in a region whose
    /// addresses are not its bus addresses may be unmapped sooner, if nothing takes its place.
    #[allow(unsafe_code, reason = "the contract is the caller's")]
    pub unsafe fn dma_map(&self, iova: u64, memory: NonNull<u8>, len: usize) -> io::Result<()> {
        // SAFETY: the caller keeps the memory valid for as long as it is mapped.
        unsafe { self.map(iova, memory, len, IommuProt::ReadWrite) }
    }

    /// Like [`dma_map`](Self::dma_map), but a write by the card is a violation.
    ///
    /// # Errors
    ///
    /// As for `dma_map`, except that the pages need only be readable.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until it is unmapped or `self` is dropped.
    #[allow(unsafe_code, reason = "the contract is the caller's")]
    pub unsafe fn dma_map_read_only(
        &self,
        iova: u64,
        memory: NonNull<u8>,
        len: usize,
    ) -> io::Result<()> {
        // SAFETY: the caller keeps the memory valid for as long as it is mapped.
        unsafe { self.map(iova, memory, len, IommuProt::ReadOnly) }
    }

    /// # Safety
    ///
    /// The memory must stay valid until it is unmapped or `self` is dropped.
    #[allow(unsafe_code, reason = "the contract is the caller's")]
    unsafe fn map(
        &self,
        iova: u64,
        memory: NonNull<u8>,
        len: usize,
        prot: IommuProt,
    ) -> io::Result<()> {
        let range = page_range(iova, len)?;
        let holds = |allowed: &RangeInclusive<u64>| {
            allowed.contains(&range.start) && allowed.contains(&(range.end - 1))
        };
        let host = &self.card.fabric.host;
        if !host.iova_ranges().iter().any(holds) || !memory.addr().get().is_multiple_of(PAGE_SIZE) {
            return Err(Errno::INVAL.into());
        }
        let start = memory.addr().get();
        if pinning::is_refused(start..start.saturating_add(len), prot) {
            return Err(Errno::FAULT.into());
        }
        // SAFETY: the caller keeps the memory valid until `dma_unmap` or `drop` removes the
        // mapping, and the IOMMU writes it only if `prot` allows that.
        let memory = unsafe { HostMemory::borrowed(memory, len) };
        let mut mappings = lock(&self.mappings);
        self.operate(|slot| {
            if *mappings == host.mapping_limit {
                return Err(Errno::NOSPC.into());
            }
            if slot.chip.core.faults.trigger(CardFault::MappingFails) {
                return Err(Errno::NOMEM.into());
            }
            if !slot.chip.map(range, memory, prot) {
                return Err(Errno::EXIST.into());
            }
            *mappings += 1;
            Ok(())
        })
        .unwrap_or(Err(Errno::NODEV.into()))
    }

    /// Removes every mapping in the range. The card never touches that memory again.
    ///
    /// # Errors
    ///
    /// `EINVAL` if the range is not whole pages, or would split a mapping, and `EIO` for a planned
    /// fault.
    pub fn dma_unmap(&self, iova: u64, len: usize) -> io::Result<()> {
        let range = page_range(iova, len)?;
        let mut mappings = lock(&self.mappings);
        self.operate(|slot| {
            let touched: Vec<_> = slot.chip.core.memory.bus.overlapping(range.clone()).collect();
            if touched.iter().any(|mapping| mapping.start < range.start || mapping.end > range.end)
            {
                return Err(Errno::INVAL.into());
            }
            if slot.chip.core.faults.trigger(CardFault::UnmappingFails) {
                return Err(Errno::IO.into());
            }
            slot.chip.unmap(range);
            *mappings -= touched.len();
            Ok(())
        })
        .unwrap_or(Ok(()))
    }

    /// Enables MSI-X with an eventfd for each vector, or disables MSI-X if `vectors` is empty.
    ///
    /// A soft reset disables MSI-X in the card, so this call must come after the reset.
    ///
    /// # Errors
    /// If the host has no MSI-X to give, or the card has fewer vectors.
    pub fn set_msix(&self, vectors: Vec<OwnedFd>) -> io::Result<()> {
        if vectors.len() > MSIX_VECTORS {
            return Err(Errno::INVAL.into());
        }
        if self.card.fabric.without_msix && !vectors.is_empty() {
            return Err(Errno::NOSPC.into());
        }
        let control = if vectors.is_empty() { 0 } else { MSIX_ENABLE };
        self.operate(|slot| {
            slot.chip.config_write(self.spec.msix_control(), &control.to_le_bytes(), slot.clock);
            slot.msix_eventfds = vectors.into_iter().map(Some).collect();
        });
        Ok(())
    }

    /// Enables INTx with an eventfd, or disables it. Each delivery masks INTx until
    /// [`unmask_intx`](Self::unmask_intx).
    pub fn set_intx(&self, eventfd: Option<OwnedFd>) {
        self.operate(|slot| (slot.intx_eventfd, slot.intx_masked) = (eventfd, false));
    }

    /// Lets INTx be delivered again, at once if the card still drives the pin.
    pub fn unmask_intx(&self) {
        self.operate(|slot| slot.intx_masked = false);
    }

    /// Sets the eventfd of VFIO's request interrupt, which [`Card::request_removal`] raises.
    pub fn set_request_interrupt(&self, eventfd: OwnedFd) {
        self.operate(|slot| slot.request_eventfd = Some(eventfd));
    }

    /// The driver's clock.
    pub fn now(&self) -> Duration {
        self.card.fabric.runner.clock(self.card.index)
    }

    /// Moves the driver's clock on and runs the card, at no cost in wall time. No service hook is
    /// called.
    ///
    /// In a stepped fabric the time passes for every card. Otherwise it passes for this card's
    /// commands and reset alone. A card on a switch in another process really sleeps, if its link
    /// is up and it has no command to run.
    pub fn sleep(&self, duration: Duration) {
        // The card's clock belongs to its next owner, whose commands must not time out early.
        if !self.is_open() && !self.is_stepped() {
            return std::thread::sleep(duration);
        }
        self.card.fabric.runner.sleep(self.card.index, duration);
    }

    /// Whether the fabric runs on virtual time, with no thread.
    pub fn is_stepped(&self) -> bool {
        self.card.fabric.runner.is_stepped()
    }

    /// A seed for the driver's own choices, derived from the fabric's. Each open has its own.
    pub fn seed(&self) -> u64 {
        self.card.inspect(|slot| slot.seed)
    }

    /// Sets the function that stands in for the driver's service thread in a stepped fabric.
    ///
    /// [`Fabric::advance`](crate::Fabric::advance) and [`idle`](Self::idle) call the hook, with no
    /// lock held, after this card raises an interrupt and every 10 ms of virtual time.
    pub fn set_service_hook(&self, mut hook: Option<Arc<dyn Fn() + Send + Sync>>) {
        // Swapping leaves the unwanted hook to be dropped outside the lock.
        self.operate(|slot| std::mem::swap(&mut slot.hook, &mut hook));
    }

    /// Like [`Fabric::advance`](crate::Fabric::advance), but a stepped fabric returns as soon as
    /// some card has raised an interrupt and the hooks have run.
    pub fn idle(&self, at_most: Duration) {
        self.card.fabric.runner.advance(at_most, StopAt::EndOrInterrupt);
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        self.close();
    }
}

fn page_range(iova: u64, len: usize) -> io::Result<Range<u64>> {
    let whole = len > 0 && (iova | len as u64).is_multiple_of(PAGE_SIZE as u64);
    let end = iova.checked_add(len as u64).filter(|_| whole).ok_or(Errno::INVAL)?;
    Ok(iova..end)
}

//! A card as vfio-pci presents it to a process.

use std::io;
use std::ops::{Range, RangeInclusive};
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::pci::capability::READ_REQUEST_MASK;
use mthca_abi::card::pci::{command, config};
use mthca_abi::card::registers::BAR_DOORBELLS;
use rustix::io::Errno;

use super::Card;
use super::host::Host;
use super::world::Slot;
use crate::chip::config::{ConfigSpace, MSIX_ENABLE, bar_offset};
use crate::chip::faults::CardFault;
use crate::chip::limits::{DOORBELLS_SIZE, MSIX_VECTORS};
use crate::dma::HostMemory;
use crate::model::Spec;

const PAYLOAD_SIZE_MASK: u16 = 0xe0;

/// The bits of a configuration byte that the kernel keeps to itself, for reads and writes alike.
fn cached_bits(spec: Spec, offset: u16) -> u8 {
    const BARS: Range<u16> = config::BAR0..bar_offset(6);
    match offset {
        _ if offset < config::COMMAND || BARS.contains(&offset) => 0xff,
        _ if Some(offset & !1) == spec.device_control() => {
            (READ_REQUEST_MASK | PAYLOAD_SIZE_MASK).to_le_bytes()[usize::from(offset % 2)]
        }
        _ => 0,
    }
}

/// Whether the kernel drops writes to a byte: link control, and the MSI-X capability.
fn is_read_only(spec: Spec, offset: u16) -> bool {
    let word = offset & !1;
    word == spec.msix_control() || spec.device_control().is_some_and(|control| word == control + 8)
}

fn restore_bars(slot: &mut Slot, host: &Host) {
    for (bar, address) in host.bar_addresses() {
        slot.chip.config_write(bar_offset(bar), &address.to_le_bytes(), slot.clock);
    }
}

/// An open card, with the quirks of vfio-pci.
///
/// Dropping it is like closing the descriptor: DMA stops, and mappings and interrupts go. The card
/// is not reset, and its driver need not have closed it.
pub struct Function {
    card: Card,
    spec: Spec,
    /// The kernel's copy of configuration space.
    cached: Mutex<ConfigSpace>,
    /// Mappings in the IOMMU, which has a limit on them.
    mappings: Mutex<usize>,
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
            slot.chip.end_silence();
            if let Some(at) = spec.device_control() {
                cached.write(at, &slot.chip.config.word(at).to_le_bytes());
            }
            restore_bars(slot, &card.fabric.host);
            slot.chip.config_write(config::COMMAND, &command::MEMORY.to_le_bytes(), slot.clock);
            if card.fabric.plain_doorbells {
                slot.plain_doorbells = HostMemory::allocate(DOORBELLS_SIZE);
            }
        });
        Self { card, spec, cached: Mutex::new(cached), mappings: Mutex::new(0) }
    }

    /// Reads configuration space. The IDs and BARs come from a copy, even if the card is silent.
    pub fn config_read(&self, offset: u16, out: &mut [u8]) {
        let offsets = || (0..).map(|step| offset.saturating_add(step));
        if offsets().take(out.len()).any(|at| cached_bits(self.spec, at) != 0xff) {
            self.card.operate(|slot| slot.chip.config_read(offset, out, slot.clock));
        }
        let cached = lock(&self.cached);
        for (byte, at) in out.iter_mut().zip(offsets()) {
            *byte = *byte & !cached_bits(self.spec, at)
                | cached.word(at) as u8 & cached_bits(self.spec, at);
        }
    }

    /// Writes configuration space.
    ///
    /// BAR writes never reach the card; a write that starts at COMMAND restores the real BARs. The
    /// read-request size reaches it only when it differs from the last one written.
    pub fn config_write(&self, offset: u16, data: &[u8]) {
        let mut cached = lock(&self.cached);
        let control = self.spec.device_control();
        let read_request =
            |space: &ConfigSpace| control.map(|at| (at, space.word(at) & READ_REQUEST_MASK));
        let before = read_request(&cached);
        cached.write(offset, data);
        let after = read_request(&cached);

        self.card.operate(|slot| {
            if offset == config::COMMAND {
                restore_bars(slot, &self.card.fabric.host);
            }
            for (at, new) in (offset..=u16::MAX).zip(data) {
                let kept =
                    if is_read_only(self.spec, at) { 0xff } else { cached_bits(self.spec, at) };
                if kept != 0xff {
                    let byte = slot.chip.config.word(at) as u8 & kept | new & !kept;
                    slot.chip.config_write(at, &[byte], slot.clock);
                }
            }
            if let Some((at, size)) = after.filter(|_| after != before) {
                let control = slot.chip.config.word(at) & !READ_REQUEST_MASK | size;
                slot.chip.config_write(at, &control.to_le_bytes(), slot.clock);
            }
        });
    }

    /// The size of a BAR, or 0 if there is none of that number.
    pub fn bar_len(&self, bar: u8) -> u64 {
        self.spec.bar_len(bar)
    }

    /// One load from a BAR. What the card does not answer reads as all ones.
    pub fn bar_read(&self, bar: u8, offset: u64, out: &mut [u8]) {
        self.card.operate(|slot| slot.chip.bar_read(bar, offset, out, slot.clock));
    }

    /// One store to a BAR.
    pub fn bar_write(&self, bar: u8, offset: u64, data: &[u8]) {
        self.card.fabric.runner.run_after(|world| {
            world.links_may_change |= bar != BAR_DOORBELLS;
            let slot = &mut world.slots[self.card.index];
            slot.chip.bar_write(bar, offset, data, slot.clock);
        });
    }

    /// For BAR 2 of a fabric with [plain doorbells](crate::FabricBuilder::plain_doorbells):
    /// [`bar_len`](Self::bar_len) bytes of memory that the card ignores, valid while `self` lives.
    pub fn bar_memory(&self, bar: u8) -> Option<NonNull<u8>> {
        let memory = self.card.look(|slot| slot.plain_doorbells.as_ref().map(HostMemory::start));
        memory.filter(|_| bar == BAR_DOORBELLS)
    }

    /// The bus addresses that may be mapped.
    pub fn iova_ranges(&self) -> Vec<RangeInclusive<u64>> {
        self.card.fabric.host.iova_ranges().to_vec()
    }

    /// Lets the card reach `memory` at `iova`, by the rules of the kernel's type-1 IOMMU.
    ///
    /// # Errors
    ///
    /// `EINVAL` unless all three are whole pages and the range is allowed, `EEXIST` if it overlaps
    /// a mapping, `ENOSPC` beyond the [limit](crate::FabricBuilder::mapping_limit), and `ENOMEM` for
    /// a planned fault.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until it is unmapped or `self` is dropped. The card reads and
    /// writes it from any thread, wherever the driver tells it to.
    #[allow(unsafe_code, reason = "the contract is the caller's")]
    pub unsafe fn dma_map(&self, iova: u64, memory: NonNull<u8>, len: usize) -> io::Result<()> {
        let range = page_range(iova, len)?;
        let holds = |allowed: &RangeInclusive<u64>| {
            allowed.contains(&range.start) && allowed.contains(&(range.end - 1))
        };
        let host = &self.card.fabric.host;
        if !host.iova_ranges().iter().any(holds) || !memory.addr().get().is_multiple_of(PAGE_SIZE) {
            return Err(Errno::INVAL.into());
        }
        // SAFETY: the caller keeps it valid until `dma_unmap` or `drop` removes the mapping.
        let memory = unsafe { HostMemory::borrowed(memory, len) };
        let mut mappings = lock(&self.mappings);
        self.card.operate(|slot| {
            if *mappings == host.mapping_limit {
                return Err(Errno::NOSPC.into());
            }
            if slot.chip.core.faults.strikes(CardFault::MappingFails) {
                return Err(Errno::NOMEM.into());
            }
            if !slot.chip.map(range, memory, true) {
                return Err(Errno::EXIST.into());
            }
            *mappings += 1;
            Ok(())
        })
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
        self.card.operate(|slot| {
            let touched: Vec<_> = slot.chip.core.memory.bus.overlapping(range.clone()).collect();
            if touched.iter().any(|mapping| mapping.start < range.start || mapping.end > range.end)
            {
                return Err(Errno::INVAL.into());
            }
            if slot.chip.core.faults.strikes(CardFault::UnmappingFails) {
                return Err(Errno::IO.into());
            }
            slot.chip.unmap(range);
            *mappings -= touched.len();
            Ok(())
        })
    }

    /// Enables MSI-X with an eventfd for each vector, or disables it if there are none.
    ///
    /// A soft reset disables it in the card, so this must come after the reset.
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
        self.card.operate(|slot| {
            slot.chip.config_write(self.spec.msix_control(), &control.to_le_bytes(), slot.clock);
            slot.vectors = vectors.into_iter().map(Some).collect();
        });
        Ok(())
    }

    /// Enables INTx with an eventfd, or disables it. Each delivery masks it.
    pub fn set_intx(&self, eventfd: Option<OwnedFd>) {
        self.card.operate(|slot| (slot.intx, slot.intx_masked) = (eventfd, false));
    }

    /// Lets INTx be delivered again, at once if the card still drives the pin.
    pub fn unmask_intx(&self) {
        self.card.operate(|slot| slot.intx_masked = false);
    }

    /// The driver's clock.
    pub fn now(&self) -> Duration {
        self.card.fabric.runner.clock(self.card.index)
    }

    /// Moves the driver's clock on and runs the card, at no cost in wall time. It calls no hook.
    ///
    /// In a stepped fabric the time passes for every card. Otherwise it passes for this card's
    /// commands and reset alone.
    pub fn sleep(&self, duration: Duration) {
        self.card.fabric.runner.sleep(self.card.index, duration);
    }

    /// Whether the fabric runs on virtual time, with no thread.
    pub fn is_stepped(&self) -> bool {
        self.card.fabric.runner.is_stepped()
    }

    /// A seed for the driver's own choices, derived from the fabric's.
    pub fn seed(&self) -> u64 {
        self.card.look(|slot| slot.seed)
    }

    /// Sets what stands in for the driver's service thread in a stepped fabric.
    ///
    /// [`Fabric::advance`](crate::Fabric::advance) and [`idle`](Self::idle) call it, with no lock
    /// held, after this card raises an interrupt and every 10 ms of virtual time.
    pub fn set_service_hook(&self, hook: Option<Arc<dyn Fn() + Send + Sync>>) {
        let earlier = self.card.operate(|slot| std::mem::replace(&mut slot.hook, hook));
        drop(earlier);
    }

    /// Like [`Fabric::advance`](crate::Fabric::advance), but a stepped fabric returns as soon as
    /// some card has raised an interrupt and the hooks have run.
    pub fn idle(&self, at_most: Duration) {
        self.card.fabric.runner.advance(at_most, true);
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        self.card.release();
    }
}

fn page_range(iova: u64, len: usize) -> io::Result<Range<u64>> {
    let whole = len > 0 && (iova | len as u64).is_multiple_of(PAGE_SIZE as u64);
    let end = iova.checked_add(len as u64).filter(|_| whole).ok_or(Errno::INVAL)?;
    Ok(iova..end)
}

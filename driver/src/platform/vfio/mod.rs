//! The [`Platform`] of a real card, which is bound to vfio-pci.
//!
//! Sources: Linux's `include/uapi/linux/vfio.h` and `drivers/vfio/pci/vfio_pci_core.c`.

#![allow(unsafe_code)]

mod bridge;
mod group;
mod ioctl;
mod sysfs;
mod uar;

use std::fs::File;
use std::io;
use std::ops::{Range, RangeInclusive};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use memmap2::{Advice, MmapOptions, MmapRaw};
use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::registers::{BAR_REGISTERS, BAR_UAR, MSIX_TABLE, REGISTERS_SIZE};
use vfio_bindings::bindings::vfio::{
    VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_INTX_IRQ_INDEX, VFIO_PCI_MSIX_IRQ_INDEX,
    VFIO_PCI_REQ_IRQ_INDEX,
};
use vfio_ioctls::VfioError;
use vmm_sys_util::eventfd::EventFd;
use volatile::VolatilePtr;

pub use self::bridge::TavorBridge;
use self::group::GroupMember;
pub use self::group::{OpenInProcess, container_has_type1, open_in_process};
pub use self::sysfs::read_id;
use self::uar::UarMapping;
use super::mmio::Mmio;
use super::sync::lock;
use super::{CardId, Interrupt, Platform, Protection, ServiceHook, Signal, UarPage, barrier};
use crate::error::{Error, Fault, Result};

/// The parts of BAR 0 that are mapped: all but the page of the MSI-X table, which some kernels do
/// not let a process map. The MT25204 keeps its error buffer in that page, so the page is read
/// through the device's descriptor.
const REGISTER_WINDOWS: [Range<usize>; 2] = [0..MSIX_TABLE, MSIX_TABLE + PAGE_SIZE..REGISTERS_SIZE];
/// A sleep takes at least about this long, so shorter pauses spin.
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);

pub struct Vfio {
    /// `None` once the card has been detached. Each access holds the lock for reading, so that none
    /// is under way when the card closes. Doorbells take no lock: see [`UarMapping::detach`].
    card: RwLock<Option<OpenCard>>,
    removal_request: Signal,
    sysfs_path: PathBuf,
    opened: Instant,
}

/// Everything that holds the card open.
struct OpenCard {
    // The mappings and `file` hold the device open, so they must be dropped before `member` leaves
    // its group. The order of the fields ensures that.
    /// Each of the [`REGISTER_WINDOWS`]: its offset in BAR 0, and its mapping.
    registers: Vec<(usize, Mmio)>,
    uars: Mutex<Vec<Arc<UarMapping>>>,
    /// A duplicate of the device's descriptor, because vfio-ioctls' own reads and writes swallow
    /// their errors.
    file: File,
    /// Shared with each mapping of a UAR, which may outlive this value.
    member: Arc<GroupMember>,
}

impl Vfio {
    /// Opens the card whose directory in sysfs is `sysfs_path`. `group` has the directory of every
    /// card in its IOMMU group, its own included.
    pub fn open(sysfs_path: &Path, group: &[PathBuf]) -> Result<Self> {
        let member = Arc::new(GroupMember::open(sysfs_path, group)?);
        // SAFETY: `member` keeps the descriptor open for the length of this borrow.
        let file = unsafe { BorrowedFd::borrow_raw(member.device().as_raw_fd()) }
            .try_clone_to_owned()
            .map_err(Error::system("duplicate the device's descriptor"))?
            .into();
        let mut card = OpenCard { registers: vec![], uars: Mutex::default(), file, member };
        // An unbind waits until the card is closed, and tells the process so only by this interrupt
        // (`vfio_pci_core_request` in Linux).
        let (removal_request, action) = (Signal::new()?, "enable VFIO's request interrupt");
        card.route_interrupt(VFIO_PCI_REQ_IRQ_INDEX, &removal_request, action)?;
        for window in REGISTER_WINDOWS {
            let (mapping, base) = card.map_bar(BAR_REGISTERS, window.clone())?;
            // SAFETY: `base` is the start of `mapping`, which is page-aligned and as long as the
            // window.
            let registers = unsafe { Mmio::new(base, window.len(), Arc::new(mapping)) };
            card.registers.push((window.start, registers));
        }
        Ok(Self {
            card: RwLock::new(Some(card)),
            removal_request,
            sysfs_path: sysfs_path.to_owned(),
            opened: Instant::now(),
        })
    }

    /// Calls `access`, or returns `None` if the card has been detached. `access` must not log,
    /// because a log subscriber may call the driver.
    fn with_card<T>(&self, access: impl FnOnce(&OpenCard) -> T) -> Option<T> {
        self.card.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(access)
    }

    /// As [`with_card`](Self::with_card), for a call that must fail on a detached card.
    fn require_card<T>(&self, access: impl FnOnce(&OpenCard) -> Result<T>) -> Result<T> {
        self.with_card(access).unwrap_or(Err(Error::DeviceFailed(Fault::Gone)))
    }
}

impl OpenCard {
    fn bar_len(&self, bar: u8) -> u64 {
        self.member.device().get_region_size(bar.into())
    }

    /// Maps a part of a BAR, and returns the mapping and its start.
    fn map_bar(&self, bar: u8, range: Range<usize>) -> Result<(MmapRaw, NonNull<u8>)> {
        if range.end as u64 > self.bar_len(bar) {
            return Err(Error::BadFirmwareReply("BAR size"));
        }
        let mapping = MmapOptions::new()
            .offset(self.file_offset(bar.into(), range.start))
            .len(range.len())
            .map_raw(&self.file)
            .and_then(|mapping| mapping.advise(Advice::DontFork).map(|()| mapping))
            .map_err(Error::system("map a BAR"))?;
        let base = NonNull::new(mapping.as_mut_ptr()).ok_or(Error::Invalid("a null mapping"))?;
        Ok((mapping, base))
    }

    fn file_offset(&self, region: u32, offset: usize) -> u64 {
        self.member.device().get_region_offset(region) + offset as u64
    }

    fn config_offset(&self, offset: u16) -> u64 {
        self.file_offset(VFIO_PCI_CONFIG_REGION_INDEX, offset.into())
    }

    fn route_interrupt(&self, index: u32, signal: &Signal, action: &'static str) -> Result<()> {
        // SAFETY: the descriptor is a new duplicate of an eventfd, so nothing else owns it.
        let event = unsafe { EventFd::from_raw_fd(signal.duplicate()?.into_raw_fd()) };
        self.member.device().enable_irq(index, vec![&event]).map_err(explain(action))
    }

    fn mapped_register(&self, offset: usize) -> Option<VolatilePtr<'_, u32>> {
        self.registers.iter().find_map(|(start, window)| window.dword(offset.checked_sub(*start)?))
    }

    fn read_register(&self, offset: usize) -> u32 {
        if let Some(register) = self.mapped_register(offset) {
            return u32::from_be(register.read());
        }
        let mut bytes = [0; 4];
        let read = self.file.read_exact_at(&mut bytes, self.file_offset(0, offset));
        read.map_or(u32::MAX, |()| u32::from_be_bytes(bytes))
    }

    fn write_register(&self, offset: usize, value: u32) -> io::Result<()> {
        let Some(register) = self.mapped_register(offset) else {
            return self.file.write_all_at(&value.to_be_bytes(), self.file_offset(0, offset));
        };
        register.write(value.to_be());
        Ok(())
    }
}

impl Platform for Vfio {
    fn card_id(&self) -> CardId {
        CardId::Pci(self.sysfs_path.clone())
    }

    fn detach(&self) -> Result<Option<ServiceHook>> {
        let mut card = self.card.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(OpenCard { uars, .. }) = &*card {
            let detached = lock(uars).iter().try_for_each(|uar| uar.detach());
            detached.map_err(Error::system("take the failed card's doorbells from its queues"))?;
        }
        *card = None;
        Ok(None)
    }

    fn read_config(&self, offset: u16, bytes: &mut [u8]) -> io::Result<()> {
        bytes.fill(0xff);
        self.with_card(|card| card.file.read_exact_at(bytes, card.config_offset(offset)))
            .unwrap_or(Ok(()))
    }

    fn write_config(&self, offset: u16, bytes: &[u8]) -> io::Result<()> {
        self.with_card(|card| card.file.write_all_at(bytes, card.config_offset(offset)))
            .unwrap_or(Ok(()))
    }

    fn bar_len(&self, bar: u8) -> u64 {
        self.with_card(|card| card.bar_len(bar)).unwrap_or(0)
    }

    fn read_register(&self, offset: usize) -> u32 {
        let value = self.with_card(|card| card.read_register(offset)).unwrap_or(u32::MAX);
        barrier::after_register_read();
        value
    }

    fn write_register(&self, offset: usize, value: u32) {
        barrier::before_register_write();
        if let Some(Err(error)) = self.with_card(|card| card.write_register(offset, value)) {
            log!(ERROR, offset, %error, "cannot write a register");
        }
    }

    fn map_uar(&self, page: u32) -> Result<UarPage> {
        let start = page as usize * PAGE_SIZE;
        self.require_card(|card| {
            let (mapping, base) = card.map_bar(BAR_UAR, start..start + PAGE_SIZE)?;
            let owner = UarMapping::new(mapping, Arc::clone(&card.member));
            lock(&card.uars).push(Arc::clone(&owner));
            // SAFETY: `owner` keeps a page mapped at `base`, also after it has been detached.
            Ok(UarPage::mapped(unsafe { Mmio::new(base, PAGE_SIZE, owner) }))
        })
    }

    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>> {
        self.require_card(|card| {
            Ok(card.member.addresses.iter().map(|range| range.start..=range.end - 1).collect())
        })
    }

    unsafe fn map_dma(
        &self,
        iova: u64,
        memory: NonNull<u8>,
        len: usize,
        protection: Protection,
    ) -> io::Result<()> {
        let map = |card: &OpenCard| {
            let container = &card.member.container;
            // SAFETY: the caller keeps the memory allocated until it is unmapped. The card writes
            // only where a posted request or an rkey lets it, and the driver lends a slice only of
            // memory that has neither: see `verbs::memory::buffer` and `verbs::memory::region`.
            unsafe {
                match protection {
                    Protection::ReadOnly => ioctl::map_dma_read_only(container, iova, memory, len),
                    Protection::ReadWrite => {
                        container.vfio_dma_map(iova, len, memory.as_ptr()).map_err(os_error)
                    }
                }
            }
        };
        self.with_card(map).unwrap_or_else(|| Err(io::Error::from_raw_os_error(libc::ENODEV)))
    }

    fn unmap_dma(&self, iova: u64, len: usize) -> io::Result<()> {
        self.with_card(|card| card.member.container.vfio_dma_unmap(iova, len).map_err(os_error))
            .unwrap_or(Ok(()))
    }

    fn enable_interrupt(&self, kind: Interrupt, signal: &Signal) -> Result<()> {
        let (index, action) = match kind {
            Interrupt::MsiX => (VFIO_PCI_MSIX_IRQ_INDEX, "enable MSI-X"),
            Interrupt::Intx => (VFIO_PCI_INTX_IRQ_INDEX, "enable INTx"),
        };
        self.require_card(|card| card.route_interrupt(index, signal, action))
    }

    fn disable_msix(&self) {
        // The kernel refuses this if MSI-X is not enabled, which is harmless.
        let _ = self.with_card(|card| card.member.device().disable_msix());
    }

    fn unmask_intx(&self) {
        let unmask = |card: &OpenCard| card.member.device().unmask_irq(VFIO_PCI_INTX_IRQ_INDEX);
        if let Some(Err(error)) = self.with_card(unmask) {
            log!(ERROR, %error, "cannot unmask INTx");
        }
    }

    fn removal_request(&self) -> Option<&Signal> {
        Some(&self.removal_request)
    }

    fn save_bridge(&self) -> io::Result<Option<TavorBridge>> {
        self.with_card(|_| TavorBridge::save(&self.sysfs_path)).unwrap_or(Ok(None))
    }

    fn now(&self) -> Duration {
        self.opened.elapsed()
    }

    fn pause(&self, duration: Duration) {
        if duration >= SHORTEST_SLEEP {
            return std::thread::sleep(duration);
        }
        let start = Instant::now();
        while start.elapsed() < duration {
            std::hint::spin_loop();
        }
    }
}

/// Turns an error of vfio-ioctls into the driver's own, naming the `action` that failed.
fn explain(action: &'static str) -> impl FnOnce(VfioError) -> Error {
    move |error| match os_error(error) {
        cause if cause.kind() == io::ErrorKind::ResourceBusy => Error::Busy { owner: None },
        cause => Error::System { action, cause },
    }
}

fn os_error(error: VfioError) -> io::Error {
    match error {
        VfioError::OpenContainer(cause) | VfioError::OpenGroup(cause, _) => cause,
        VfioError::GroupGetDeviceFD(cause)
        | VfioError::IommuDmaMap(cause)
        | VfioError::IommuDmaUnmap(cause) => cause.into(),
        VfioError::GroupViable => {
            io::Error::other("another device in the group is still bound to a kernel driver")
        }
        other => io::Error::other(other.to_string()),
    }
}

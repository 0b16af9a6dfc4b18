//! A real card, through vfio-pci.

#![allow(unsafe_code)]

mod bridge;
mod iova_ranges;
mod sysfs;

use std::fs::File;
use std::io;
use std::ops::{Range, RangeInclusive};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memmap2::{Advice, MmapOptions};
use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::registers::{BAR_DOORBELLS, BAR_REGISTERS, MSIX_TABLE, REGISTERS_SIZE};
use vfio_bindings::bindings::vfio::{
    VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_INTX_IRQ_INDEX, VFIO_PCI_MSIX_IRQ_INDEX,
};
use vfio_ioctls::{VfioContainer, VfioDevice, VfioError};
use vmm_sys_util::eventfd::EventFd;
use volatile::VolatilePtr;

pub use self::bridge::Bridge;
pub use self::sysfs::read_id;
use super::mmio::Mmio;
use super::{Doorbells, Interrupt, Platform, Signal, barrier};
use crate::error::{Error, Result};

/// BAR 0 without the page of the MSI-X table, which some kernels do not let a process map. The
/// MT25204 keeps its error buffer in that page, so that is read through the descriptor.
const REGISTER_WINDOWS: [Range<usize>; 2] = [0..MSIX_TABLE, MSIX_TABLE + PAGE_SIZE..REGISTERS_SIZE];
/// Sleeping takes longer than this, so shorter pauses spin.
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);

pub struct Vfio {
    // The mappings and `file` hold the device open, so they go before `device` leaves its group.
    registers: Vec<(usize, Mmio)>,
    /// The device's descriptor. vfio-ioctls' own reads and writes swallow their errors.
    file: File,
    device: Arc<VfioDevice>,
    container: Arc<VfioContainer>,
    sysfs_path: PathBuf,
    opened: Instant,
}

impl Vfio {
    pub fn open(sysfs_path: &Path) -> Result<Self> {
        let container = Arc::new(VfioContainer::new(None).map_err(explain("open /dev/vfio/vfio"))?);
        let device = VfioDevice::new(sysfs_path, container.clone(), false)
            .map_err(explain("open the card's IOMMU group in /dev/vfio"))?;
        // SAFETY: `device` keeps the descriptor open for the length of this borrow.
        let file = unsafe { BorrowedFd::borrow_raw(device.as_raw_fd()) }
            .try_clone_to_owned()
            .map_err(Error::system("duplicate the device's descriptor"))?
            .into();
        let device = Arc::new(device);
        let mut vfio = Self {
            registers: vec![],
            file,
            device,
            container,
            sysfs_path: sysfs_path.to_owned(),
            opened: Instant::now(),
        };
        for window in REGISTER_WINDOWS {
            vfio.registers.push((window.start, vfio.map_bar(BAR_REGISTERS, window)?));
        }
        Ok(vfio)
    }

    fn map_bar(&self, bar: u8, range: Range<usize>) -> Result<Mmio> {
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
        let owner = Arc::new((mapping, Arc::clone(&self.device)));
        // SAFETY: the owner holds the mapping, which is page-aligned and this long.
        Ok(unsafe { Mmio::new(base, range.len(), owner) })
    }

    fn file_offset(&self, region: u32, offset: usize) -> u64 {
        self.device.get_region_offset(region) + offset as u64
    }

    fn mapped_register(&self, offset: usize) -> Option<VolatilePtr<'_, u32>> {
        self.registers.iter().find_map(|(start, window)| window.dword(offset.checked_sub(*start)?))
    }
}

impl Platform for Vfio {
    fn read_config(&self, offset: u16, bytes: &mut [u8]) -> io::Result<()> {
        self.file
            .read_exact_at(bytes, self.file_offset(VFIO_PCI_CONFIG_REGION_INDEX, offset.into()))
    }

    fn write_config(&self, offset: u16, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, self.file_offset(VFIO_PCI_CONFIG_REGION_INDEX, offset.into()))
    }

    fn bar_len(&self, bar: u8) -> u64 {
        self.device.get_region_size(bar.into())
    }

    fn read_register(&self, offset: usize) -> u32 {
        let value = match self.mapped_register(offset) {
            Some(register) => u32::from_be(register.read()),
            None => {
                let mut bytes = [0; 4];
                let read = self.file.read_exact_at(&mut bytes, self.file_offset(0, offset));
                read.map_or(u32::MAX, |()| u32::from_be_bytes(bytes))
            }
        };
        barrier::after_register_read();
        value
    }

    fn write_register(&self, offset: usize, value: u32) {
        barrier::before_register_write();
        if let Some(register) = self.mapped_register(offset) {
            register.write(value.to_be());
        } else if let Err(error) =
            self.file.write_all_at(&value.to_be_bytes(), self.file_offset(0, offset))
        {
            tracing::error!(offset, %error, "cannot write a register");
        }
    }

    fn doorbells(&self, page: u32) -> Result<Doorbells> {
        let start = page as usize * PAGE_SIZE;
        self.map_bar(BAR_DOORBELLS, start..start + PAGE_SIZE).map(Doorbells::mapped)
    }

    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>> {
        iova_ranges::query(&self.container).map_err(Error::system("learn the IOMMU's ranges"))
    }

    unsafe fn map_dma(&self, iova: u64, memory: NonNull<u8>, len: usize) -> io::Result<()> {
        // SAFETY: the caller keeps the memory until it is unmapped. vfio-ioctls also forbids
        // references into it, as it must assume that a device may write at any time. This card
        // writes only where a posted request or a remote key lets it, and the driver lends a slice
        // only of memory that has neither: see `verbs::buffer` and `verbs::region`.
        unsafe { self.container.vfio_dma_map(iova, len, memory.as_ptr()) }.map_err(os_error)
    }

    fn unmap_dma(&self, iova: u64, len: usize) -> io::Result<()> {
        self.container.vfio_dma_unmap(iova, len).map_err(os_error)
    }

    fn enable_interrupt(&self, kind: Interrupt, signal: &Signal) -> Result<()> {
        // SAFETY: the duplicate is an eventfd that nothing else owns.
        let event = unsafe { EventFd::from_raw_fd(signal.duplicate()?.into_raw_fd()) };
        let (index, action) = match kind {
            Interrupt::MsiX => (VFIO_PCI_MSIX_IRQ_INDEX, "enable MSI-X"),
            Interrupt::Intx => (VFIO_PCI_INTX_IRQ_INDEX, "enable INTx"),
        };
        self.device.enable_irq(index, vec![&event]).map_err(explain(action))
    }

    fn disable_msix(&self) {
        // The kernel refuses this if it is not enabled.
        let _ = self.device.disable_msix();
    }

    fn unmask_intx(&self) {
        if let Err(error) = self.device.unmask_irq(VFIO_PCI_INTX_IRQ_INDEX) {
            tracing::error!(%error, "cannot unmask INTx");
        }
    }

    fn save_bridge(&self) -> io::Result<Option<Bridge>> {
        Bridge::save(&self.sysfs_path)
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

    fn seed(&self) -> u64 {
        fastrand::u64(..)
    }
}

fn explain(action: &'static str) -> impl FnOnce(VfioError) -> Error {
    move |error| match os_error(error) {
        cause if cause.kind() == io::ErrorKind::ResourceBusy => Error::Busy { owner: None },
        cause => Error::System { action, cause },
    }
}

fn os_error(error: VfioError) -> io::Error {
    match error {
        VfioError::OpenContainer(cause) | VfioError::OpenGroup(cause, _) => cause,
        VfioError::IommuDmaMap(cause) | VfioError::IommuDmaUnmap(cause) => cause.into(),
        VfioError::GroupViable => {
            io::Error::other("another device in the group is still bound to a kernel driver")
        }
        other => io::Error::other(other.to_string()),
    }
}

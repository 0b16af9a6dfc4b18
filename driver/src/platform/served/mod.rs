//! The [`Platform`] of a simulated card that another process serves over vfio-user.
//!
//! The server offers the bare card, so this module also does the kernel's part: it places the BARs
//! and enables MSI-X. Once the server is lost, reads give all ones, as from a card that has left
//! the bus.

mod client;

use std::fs::{self, File};
use std::io;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mthca_abi::card::PAGE_SIZE;
use mthca_abi::card::pci::{capability, config as offsets};
use mthca_abi::card::registers::{BAR_DDR, BAR_REGISTERS, BAR_UAR};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_SET_ACTION_TRIGGER as TRIGGER, VFIO_IRQ_SET_ACTION_UNMASK as UNMASK,
    VFIO_IRQ_SET_DATA_EVENTFD as EVENTFD, VFIO_IRQ_SET_DATA_NONE as NO_DATA,
    VFIO_PCI_CONFIG_REGION_INDEX as CONFIG, VFIO_PCI_INTX_IRQ_INDEX as INTX,
    VFIO_PCI_MSIX_IRQ_INDEX as MSIX,
};

use self::client::VfioUserClient;
use super::sync::lock;
use super::{
    CardId, Interrupt, Platform, Protection, ServiceHook, SharedMemory, Signal, UarPage, config,
};
use crate::error::{Error, Result};

/// Each BAR's number and the bus address that it is given, with room for 512 MiB.
const BAR_ADDRESSES: [(u8, u64); 3] =
    [(BAR_REGISTERS, 0x8000_0000), (BAR_UAR, 0xa000_0000), (BAR_DDR, 0xc000_0000)];
const IOVA_RANGE: RangeInclusive<u64> = 0..=(1 << 48) - 1;
/// The offset of the Message Control register in the MSI-X capability.
const MSIX_CONTROL: u16 = 2;
const MSIX_ENABLE: u16 = 1 << 15;

pub struct Served {
    id: CardId,
    client: Arc<Mutex<VfioUserClient>>,
    bar_lens: [u64; 6],
    opened: Instant,
}

impl Served {
    pub fn id_of(socket: &Path) -> CardId {
        // If the socket cannot be found, connecting to it fails too, and gives the better error.
        let (device, inode) = fs::metadata(socket).map_or((0, 0), |file| (file.dev(), file.ino()));
        CardId::Served(device, inode)
    }

    pub fn open(socket: &Path) -> Result<Self> {
        Self::connect(socket).map_err(|cause| match cause.kind() {
            io::ErrorKind::ResourceBusy => Error::Busy { owner: None },
            _ => Error::NoServer { socket: socket.to_owned(), cause },
        })
    }

    fn connect(socket: &Path) -> io::Result<Self> {
        let mut client = VfioUserClient::connect(socket)?;
        let mut bar_lens = [0; 6];
        for (bar, len) in (0..).zip(&mut bar_lens) {
            *len = client.region_len(bar)?;
        }
        let client = Arc::new(Mutex::new(client));
        Ok(Self { id: Self::id_of(socket), client, bar_lens, opened: Instant::now() })
    }

    /// Makes a request, and counts it as done if the server has closed the connection.
    fn unless_gone(
        &self,
        request: impl FnOnce(&mut VfioUserClient) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut client = lock(&self.client);
        request(&mut client).or_else(|error| if client.is_closed() { Ok(()) } else { Err(error) })
    }

    fn switch_msix(&self, control: u16) -> Result<()> {
        let start = config::find_capability(self, capability::MSIX)?;
        let start = start.ok_or(io::ErrorKind::Unsupported).map_err(Error::system("find MSI-X"))?;
        config::write(self, start + MSIX_CONTROL, control)
    }
}

/// Writes to a BAR and waits for the server's reply. The card then has the write before this
/// process does anything else, such as telling a peer that a receive is posted.
fn write_bar(client: &Mutex<VfioUserClient>, bar: u8, offset: usize, bytes: &[u8]) {
    // As on a PCI bus, a write cannot fail. If the server is lost, the next read finds that out.
    let _ = lock(client).write(bar.into(), offset as u64, bytes);
}

impl Platform for Served {
    fn card_id(&self) -> CardId {
        self.id.clone()
    }

    fn detach(&self) -> Result<Option<ServiceHook>> {
        lock(&self.client).close();
        Ok(None)
    }

    fn read_config(&self, offset: u16, bytes: &mut [u8]) -> io::Result<()> {
        bytes.fill(0xff);
        // The server answers a read of more than a dword from a copy of configuration space, and
        // not from the card.
        let mut dwords = (offset.into()..).step_by(4).zip(bytes.chunks_mut(4));
        self.unless_gone(|client| dwords.try_for_each(|(at, out)| client.read(CONFIG, at, out)))
    }

    fn write_config(&self, offset: u16, bytes: &[u8]) -> io::Result<()> {
        self.unless_gone(|client| {
            // A reset clears the BARs, and vfio-pci would restore them at this write to COMMAND.
            if offset == offsets::COMMAND {
                for (bar, address) in BAR_ADDRESSES {
                    let at = offsets::BAR0 + 4 * u16::from(bar);
                    client.write(CONFIG, at.into(), &address.to_le_bytes())?;
                }
            }
            client.write(CONFIG, offset.into(), bytes)
        })
    }

    fn bar_len(&self, bar: u8) -> u64 {
        self.bar_lens.get(usize::from(bar)).copied().unwrap_or(0)
    }

    fn read_register(&self, offset: usize) -> u32 {
        let mut bytes = [0; 4];
        let read = lock(&self.client).read(BAR_REGISTERS.into(), offset as u64, &mut bytes);
        read.map_or(u32::MAX, |()| u32::from_be_bytes(bytes))
    }

    fn write_register(&self, offset: usize, value: u32) {
        write_bar(&self.client, BAR_REGISTERS, offset, &value.to_be_bytes());
    }

    fn map_uar(&self, page: u32) -> Result<UarPage> {
        let (start, client) = (page as usize * PAGE_SIZE, Arc::clone(&self.client));
        if u64::from(page) >= self.bar_len(BAR_UAR) / PAGE_SIZE as u64 {
            return Err(Error::BadFirmwareReply("doorbell page"));
        }
        Ok(UarPage::trapped(Arc::new(move |offset, bytes| {
            write_bar(&client, BAR_UAR, start + offset, &bytes);
        })))
    }

    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>> {
        Ok(vec![IOVA_RANGE])
    }

    fn shared_memory(&self) -> Option<&dyn SharedMemory> {
        Some(self)
    }

    #[allow(unsafe_code)]
    unsafe fn map_dma(
        &self,
        _iova: u64,
        _memory: NonNull<u8>,
        _len: usize,
        _protection: Protection,
    ) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn unmap_dma(&self, iova: u64, len: usize) -> io::Result<()> {
        self.unless_gone(|client| client.unmap(iova, len as u64))
    }

    fn enable_interrupt(&self, kind: Interrupt, signal: &Signal) -> Result<()> {
        let index = if kind == Interrupt::MsiX { MSIX } else { INTX };
        lock(&self.client)
            .set_irqs(index, EVENTFD | TRIGGER, 1, Some(signal.as_fd()))
            .map_err(Error::system("enable the card's interrupt"))?;
        if kind == Interrupt::MsiX { self.switch_msix(MSIX_ENABLE) } else { Ok(()) }
    }

    fn disable_msix(&self) {
        // Errors are ignored. Whatever causes one would also fail the driver's test of the next
        // interrupt that it enables.
        let _ = self.switch_msix(0);
        let _ = lock(&self.client).set_irqs(MSIX, NO_DATA | TRIGGER, 0, None);
    }

    fn unmask_intx(&self) {
        // This fails only if the server is lost, which the service loop's health check detects.
        let _ = lock(&self.client).set_irqs(INTX, NO_DATA | UNMASK, 1, None);
    }

    fn now(&self) -> Duration {
        self.opened.elapsed()
    }

    fn pause(&self, duration: Duration) {
        std::thread::sleep(duration);
    }
}

impl SharedMemory for Served {
    /// Creates a memfd of ordinary pages. Huge pages would gain nothing without an IOMMU.
    fn create(&self, len: usize) -> io::Result<File> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create("mthca-dma", flags)?);
        file.set_len(len as u64)?;
        // Without the seals, either process could truncate the file under the other's mapping.
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    fn map(&self, iova: u64, file: &File, len: usize) -> io::Result<()> {
        lock(&self.client).map(iova, file.as_fd(), len as u64)
    }
}

//! Serves a card to another process, such as QEMU, over vfio-user.
//!
//! The client gets the bare card. The quirks of vfio-pci, if any, come from the guest's kernel.

mod busy;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use memmap2::MmapRaw;
use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_AUTOMASKED, VFIO_IRQ_INFO_EVENTFD, VFIO_IRQ_INFO_MASKABLE,
    VFIO_IRQ_SET_ACTION_MASK, VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_IRQ_SET_DATA_EVENTFD,
    VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_INTX_IRQ_INDEX, VFIO_PCI_MSI_IRQ_INDEX,
    VFIO_PCI_MSIX_IRQ_INDEX, VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS, VFIO_REGION_INFO_FLAG_READ,
    VFIO_REGION_INFO_FLAG_WRITE, vfio_region_info,
};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, ServerBackend, ServerRegion};

use self::busy::Occupancy;
use crate::chip::limits::MSIX_VECTORS;
use crate::dma::{HostMemory, IommuProt};
use crate::model::CardSpec;
use crate::{Card, background, socket};

const CONFIG_SIZE: u64 = 256;
const EXPRESS_CONFIG_SIZE: u64 = 4096;

/// A vfio-user socket through which one client at a time can own a card. Each client finds the card
/// just powered on. A client that comes while the card has an owner is refused with `EBUSY`.
///
/// Dropping the server removes the socket. A client that is already connected is served until it
/// leaves.
///
/// This type needs the `vfio-user` feature of `mthca-sim` itself, which no feature of `mthca`
/// enables.
#[derive(Debug)]
#[must_use = "dropping it removes the socket"]
pub struct Server {
    path: PathBuf,
    stopping: Arc<AtomicBool>,
}

impl Server {
    /// Starts a thread that serves `card` at `path`. A socket that nobody listens at any more is
    /// replaced.
    ///
    /// # Errors
    /// If the card or the path is in use.
    pub fn start(card: Card, path: &Path) -> io::Result<Self> {
        card.claim().map_err(|error| io::Error::new(io::ErrorKind::ResourceBusy, error))?;
        let spec = card.spec();
        let mut backend =
            VfioUserBackend { card, spec, files: HashMap::new(), occupancy: Occupancy::default() };
        let listener = socket::listen(path)?;
        let server = Self { path: path.to_owned(), stopping: Arc::default() };
        busy::start(
            listener.try_clone()?,
            backend.occupancy.clone(),
            Arc::clone(&server.stopping),
        )?;
        let stopping = Arc::clone(&server.stopping);
        background::spawn("mthca-vfio-user", move || {
            let resettable = true;
            let protocol = vfio_user::Server::from_owned_fd(
                listener.into(),
                resettable,
                irqs(),
                regions(spec),
            );
            while !stopping.load(Ordering::Acquire) {
                // vfio_user panics at a malformed version message.
                match catch_unwind(AssertUnwindSafe(|| protocol.run(&mut backend))) {
                    Ok(Err(vfio_user::Error::SocketAccept(error))) => {
                        return log!(ERROR, %error, "no more clients can be accepted");
                    }
                    Ok(Err(error)) => log!(WARN, %error, "a client was lost"),
                    Ok(Ok(())) => {}
                    Err(_) => log!(WARN, "a client was dropped after a panic"),
                }
                backend.power_off();
            }
        })?;
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Release);
        // Connecting wakes the thread if it is waiting for a client. If the socket has gone, there
        // is no more to do.
        let _ = UnixStream::connect(&self.path);
        let _ = fs::remove_file(&self.path);
    }
}

fn region_len(spec: CardSpec, index: u32) -> u64 {
    match index {
        VFIO_PCI_CONFIG_REGION_INDEX if spec.device_control().is_some() => EXPRESS_CONFIG_SIZE,
        VFIO_PCI_CONFIG_REGION_INDEX => CONFIG_SIZE,
        _ => u8::try_from(index).map_or(0, |bar| spec.bar_len(bar)),
    }
}

fn regions(spec: CardSpec) -> Vec<ServerRegion> {
    let region = |index| {
        let size = region_len(spec, index);
        let flags =
            if size > 0 { VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE } else { 0 };
        let argsz = size_of::<vfio_region_info>() as u32;
        let region_info = vfio_region_info { argsz, flags, index, size, ..Default::default() };
        ServerRegion { region_info, sparse_areas: Vec::new(), mmap_fd: None }
    };
    (0..VFIO_PCI_NUM_REGIONS).map(region).collect()
}

fn irqs() -> Vec<IrqInfo> {
    let irq = |index| {
        let count = match index {
            VFIO_PCI_INTX_IRQ_INDEX => 1,
            VFIO_PCI_MSI_IRQ_INDEX | VFIO_PCI_MSIX_IRQ_INDEX => MSIX_VECTORS as u32,
            _ => 0,
        };
        let masking = if index == VFIO_PCI_INTX_IRQ_INDEX {
            VFIO_IRQ_INFO_MASKABLE | VFIO_IRQ_INFO_AUTOMASKED
        } else {
            0
        };
        IrqInfo { index, flags: VFIO_IRQ_INFO_EVENTFD | masking, count }
    };
    (0..VFIO_PCI_NUM_IRQS).map(irq).collect()
}

fn invalid(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, what)
}

struct VfioUserBackend {
    card: Card,
    spec: CardSpec,
    /// The files that hold the client's memory, by device and inode. The client sends a descriptor
    /// with every small mapping, and all the mappings of one file share a single `mmap`.
    files: HashMap<(u64, u64), Weak<MmapRaw>>,
    occupancy: Occupancy,
}

impl VfioUserBackend {
    fn power_off(&mut self) {
        self.occupancy.vacate();
        self.card.operate(|slot| {
            slot.chip.restart();
            slot.chip.disconnect();
            slot.forget_interrupts();
        });
        self.files.clear();
    }

    fn map_file(&mut self, file: &File) -> io::Result<Arc<MmapRaw>> {
        let metadata = file.metadata()?;
        let identity = (metadata.dev(), metadata.ino());
        let known = self.files.get(&identity).and_then(Weak::upgrade);
        if let Some(known) = known.filter(|mapping| mapping.len() as u64 == metadata.len()) {
            return Ok(known);
        }
        // Unused files are swept out only when the table is full, and room is then made for as many
        // again, so that each call pays a constant share of the sweeps.
        if self.files.len() == self.files.capacity() {
            self.files.retain(|_, mapping| mapping.strong_count() > 0);
            self.files.reserve(self.files.len());
        }
        let mapping = Arc::new(MmapRaw::map_raw(file)?);
        self.files.insert(identity, Arc::downgrade(&mapping));
        Ok(mapping)
    }
}

impl Drop for VfioUserBackend {
    fn drop(&mut self) {
        self.card.release();
    }
}

fn check_access(spec: CardSpec, region: u32, offset: u64, len: usize) -> io::Result<()> {
    let inside = len > 0 && offset.saturating_add(len as u64) <= region_len(spec, region);
    if inside { Ok(()) } else { Err(invalid("an access outside its region")) }
}

impl ServerBackend for VfioUserBackend {
    fn region_read(&mut self, region: u32, offset: u64, out: &mut [u8]) -> io::Result<()> {
        // Every client begins by reading the card's IDs, so a read shows that the card has an
        // owner.
        self.occupancy.occupy();
        check_access(self.spec, region, offset, out.len())?;
        self.card.operate(|slot| match region {
            // No configuration cycle is longer than a dword, so the client is taking a copy of
            // configuration space for its own use.
            VFIO_PCI_CONFIG_REGION_INDEX if out.len() > 4 => {
                slot.chip.config.read(offset as u16, out)
            }
            VFIO_PCI_CONFIG_REGION_INDEX => slot.chip.config_read(offset as u16, out, slot.clock),
            bar => slot.chip.bar_read(bar as u8, offset, out, slot.clock),
        });
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        check_access(self.spec, region, offset, data.len())?;
        self.card.operate(|slot| match region {
            VFIO_PCI_CONFIG_REGION_INDEX => slot.chip.config_write(offset as u16, data, slot.clock),
            bar => slot.chip.bar_write(bar as u8, offset, data, slot.clock),
        });
        Ok(())
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // ROM and other devices' registers come without a descriptor, and stay out of reach.
        let Some(file) = file else { return Ok(()) };
        let end = address.checked_add(size).filter(|_| size > 0);
        let end = end.ok_or_else(|| invalid("a mapping that is empty or wraps around"))?;
        let memory = HostMemory::within(self.map_file(&file)?, offset as usize, size as usize)
            .ok_or_else(|| invalid("a mapping beyond the end of its file"))?;
        let writable = flags.contains(DmaMapFlags::WRITE);
        let prot = if writable { IommuProt::ReadWrite } else { IommuProt::ReadOnly };
        let mapped = self.card.operate(|slot| slot.chip.map(address..end, memory, prot));
        if mapped { Ok(()) } else { Err(invalid("a mapping that overlaps another")) }
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        let all = flags.contains(DmaUnmapFlags::UNMAP_ALL);
        let range = if all { 0..u64::MAX } else { address..address.saturating_add(size) };
        self.card.operate(|slot| slot.chip.unmap(range));
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.card.operate(|slot| slot.chip.restart());
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        eventfds: Vec<File>,
    ) -> io::Result<()> {
        if index == VFIO_PCI_INTX_IRQ_INDEX {
            self.card.operate(|slot| {
                if flags & VFIO_IRQ_SET_ACTION_TRIGGER != 0 {
                    slot.intx_eventfd = eventfds.into_iter().next().map(Into::into);
                }
                // Besides the trigger, the only actions are to mask and to unmask.
                slot.intx_masked = flags & VFIO_IRQ_SET_ACTION_MASK != 0;
            });
            return Ok(());
        }
        if index != VFIO_PCI_MSIX_IRQ_INDEX || flags & VFIO_IRQ_SET_ACTION_TRIGGER == 0 {
            return Ok(());
        }
        let vectors = start as usize..start as usize + count as usize;
        if vectors.end > MSIX_VECTORS {
            return Err(invalid("no such MSI-X vector"));
        }
        self.card.operate(|slot| {
            slot.msix_eventfds.resize_with(MSIX_VECTORS, || None);
            if count == 0 {
                slot.msix_eventfds.clear();
            } else if flags & VFIO_IRQ_SET_DATA_EVENTFD != 0 {
                // A vector that comes without an eventfd loses the eventfd that it had.
                let mut eventfds = eventfds.into_iter();
                slot.msix_eventfds[vectors].fill_with(|| eventfds.next().map(Into::into));
            }
        });
        Ok(())
    }
}

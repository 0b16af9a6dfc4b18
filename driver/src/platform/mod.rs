//! All that the driver needs from outside itself: a PCI function, DMA memory, interrupts and time.
//!
//! [`Platform`] has three implementations: `vfio` for a real card, `sim` for a simulated card in
//! this process, and `served` for one in another process. Nothing above this module knows which it
//! has.

mod arenas;
mod atomic_access;
pub mod background;
pub mod barrier;
pub mod config;
mod dma;
mod entries;
mod iommu;
mod memory;
mod mmio;
mod numa;
#[cfg(feature = "status-socket")]
pub mod peer;
mod ranges;
#[cfg(feature = "vfio-user")]
pub mod served;
mod signal;
#[cfg(feature = "sim")]
pub mod sim;
pub mod sync;
pub mod vfio;

use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

pub use dma::Dma;
pub use entries::{DbRecordRef, RingCursor, RingEntries, RingEntry};
pub use memory::DmaMemory;
pub use mmio::UarPage;
pub use numa::NumaPolicy;
pub use ranges::RangeAllocator;
pub use signal::Signal;

use crate::error::Result;

/// A function that runs one pass of a device's service loop.
pub type ServiceHook = Arc<dyn Fn() + Send + Sync>;

/// How a card interrupts the processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interrupt {
    /// MSI-X: by a message, which is the card's own.
    MsiX,
    /// Legacy INTx: by a line, which other devices may share.
    Intx,
}

/// What the IOMMU lets the card do to a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    ReadOnly,
    ReadWrite,
}

/// Tells whether two opens are of the same card.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum CardId {
    /// The card's directory in sysfs.
    Pci(PathBuf),
    /// The device and inode of the server's socket, which several paths may lead to.
    #[cfg(feature = "vfio-user")]
    Served(u64, u64),
    #[cfg(feature = "sim")]
    Simulated(usize, usize),
}

/// One PCI function, with the operations that vfio-pci offers a process, and a clock.
pub trait Platform: Send + Sync {
    fn card_id(&self) -> CardId;
    /// Closes the card, so that it can be opened again while this value and its [`UarPage`]s are
    /// still in use. From then on they act as for a card that has left the bus: reads give all ones,
    /// writes and doorbells are lost, and no interrupt comes. The clock goes on.
    ///
    /// Returns the service loop, if the platform had [adopted](Self::adopt_service) it.
    fn detach(&self) -> Result<Option<ServiceHook>>;

    fn read_config(&self, offset: u16, bytes: &mut [u8]) -> io::Result<()>;
    fn write_config(&self, offset: u16, bytes: &[u8]) -> io::Result<()>;
    fn bar_len(&self, bar: u8) -> u64;

    /// Reads a big-endian dword of BAR 0. A failed read gives all ones, as on the bus.
    fn read_register(&self, offset: usize) -> u32;
    /// Writes a big-endian dword of BAR 0. The card sees all earlier writes to DMA memory before it
    /// sees this write.
    fn write_register(&self, offset: usize, value: u32);
    /// Maps one User Access Region (UAR), which is a page of doorbell registers in BAR 2.
    fn map_uar(&self, page: u32) -> Result<UarPage>;

    /// The bus addresses (IOVAs) at which memory can be mapped for this card.
    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>>;
    /// `Some` if the card is in another process. DMA memory must then come from the result, because
    /// [`map_dma`](Self::map_dma) cannot give the card this process's private memory.
    fn shared_memory(&self) -> Option<&dyn SharedMemory> {
        None
    }
    /// Pins whole pages and lets the card reach them at `iova`. Fails with `EFAULT` if the
    /// process's own mapping of them does not allow `protection`.
    ///
    /// # Safety
    /// The memory must stay allocated until [`unmap_dma`](Self::unmap_dma) has succeeded, or at
    /// least for as long as the card can be made to touch it.
    #[allow(unsafe_code)]
    unsafe fn map_dma(
        &self,
        iova: u64,
        memory: NonNull<u8>,
        len: usize,
        protection: Protection,
    ) -> io::Result<()>;
    /// Removes a whole mapping. On success the card can no longer reach that memory.
    fn unmap_dma(&self, iova: u64, len: usize) -> io::Result<()>;

    /// Enables the card's interrupt, which from then on raises `signal`.
    fn enable_interrupt(&self, kind: Interrupt, signal: &Signal) -> Result<()>;
    /// Disables MSI-X, if it is enabled.
    fn disable_msix(&self);
    /// Allows the next INTx. vfio-pci masks the line each time that it delivers the interrupt.
    fn unmask_intx(&self);
    /// A signal that is raised each time that the host asks for the card to be closed, as it does
    /// to unbind the card. `None` if this platform has no such request.
    fn removal_request(&self) -> Option<&Signal> {
        None
    }

    /// Saves the configuration of the MT23108's own bridge, which the card's reset clears. `None`
    /// if the card has no such bridge.
    fn save_bridge(&self) -> io::Result<Option<vfio::TavorBridge>> {
        Ok(None)
    }

    /// The time since an arbitrary fixed moment.
    fn now(&self) -> Duration;
    /// Waits while the card works. The service loop does not run inside this call, so the caller
    /// may hold locks.
    fn pause(&self, duration: Duration);
    /// Returns when one of `signals` is raised or `timeout` has passed, or earlier. The service
    /// loop may run inside this call, so the caller must hold no lock.
    fn wait(&self, signals: &[&Signal], timeout: Duration) {
        Signal::wait_for_any(signals, timeout);
    }
    /// Offers the service loop to the platform, or with `None` withdraws it. A stepped simulator
    /// takes it, runs it inside [`wait`](Self::wait), and returns true. After false, the loop needs
    /// a thread.
    fn adopt_service(&self, _hook: Option<ServiceHook>) -> bool {
        false
    }

    /// A simulator's seed for memory keys, queue numbers and starting PSNs, so that a run can be
    /// replayed. With `None` the seed comes from the operating system.
    fn seed(&self) -> Option<u64> {
        None
    }
}

/// DMA memory for a card in another process, which is passed to that process as files.
pub trait SharedMemory {
    /// Creates a file of `len` zero bytes, which cannot shrink.
    fn create(&self, len: usize) -> io::Result<File>;
    /// Lets the card reach the first `len` bytes of `file` at `iova`, until
    /// [`Platform::unmap_dma`].
    fn map(&self, iova: u64, file: &File, len: usize) -> io::Result<()>;
}

/// A moment on a platform's clock, by which a wait must end.
pub struct Deadline<'a> {
    platform: &'a dyn Platform,
    at: Duration,
}

impl<'a> Deadline<'a> {
    pub fn after(platform: &'a dyn Platform, timeout: Duration) -> Self {
        Self { platform, at: platform.now().saturating_add(timeout) }
    }

    /// The time that is left, or `None` once the deadline has passed.
    pub fn remaining(&self) -> Option<Duration> {
        self.at.checked_sub(self.platform.now()).filter(|left| !left.is_zero())
    }
}

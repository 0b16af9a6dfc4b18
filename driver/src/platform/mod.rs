//! The seam: a PCI function, memory that it can reach, interrupts and time.
//!
//! Nothing above this module knows whether the card is real.

pub mod barrier;
pub mod config;
mod dma;
mod entries;
mod iommu;
mod memory;
mod mmio;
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
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

pub use dma::Dma;
pub use entries::{Entries, Entry, Place, Record};
pub use memory::DmaMemory;
pub use mmio::Doorbells;
pub use signal::Signal;

use crate::error::Result;

/// One pass of a device's service loop.
pub type ServiceHook = Arc<dyn Fn() + Send + Sync>;

/// How a card interrupts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interrupt {
    /// By message.
    MsiX,
    /// By a line, which other devices may share.
    Intx,
}

/// What vfio-pci gives a process.
pub trait Platform: Send + Sync {
    fn read_config(&self, offset: u16, bytes: &mut [u8]) -> io::Result<()>;
    fn write_config(&self, offset: u16, bytes: &[u8]) -> io::Result<()>;
    fn bar_len(&self, bar: u8) -> u64;

    /// Reads a big-endian dword of BAR 0. A failed read gives all ones, as on the bus.
    fn read_register(&self, offset: usize) -> u32;
    /// Writes one, after every earlier write to DMA memory.
    fn write_register(&self, offset: usize, value: u32);
    /// The doorbells in one page of BAR 2.
    fn doorbells(&self, page: u32) -> Result<Doorbells>;

    fn iova_ranges(&self) -> Result<Vec<RangeInclusive<u64>>>;
    /// For a card in another process, which takes memory from there and not by `map_dma`.
    fn shared_memory(&self) -> Option<&dyn SharedMemory> {
        None
    }
    /// Pins whole pages and lets the card reach them at `iova`.
    ///
    /// # Safety
    /// The memory must stay allocated until [`unmap_dma`](Self::unmap_dma) has succeeded, or at
    /// least for as long as the card can be made to touch it.
    #[allow(unsafe_code)]
    unsafe fn map_dma(&self, iova: u64, memory: NonNull<u8>, len: usize) -> io::Result<()>;
    fn unmap_dma(&self, iova: u64, len: usize) -> io::Result<()>;

    /// Has the interrupt raise `signal`.
    fn enable_interrupt(&self, kind: Interrupt, signal: &Signal) -> Result<()>;
    /// Does nothing if it is not enabled.
    fn disable_msix(&self);
    /// vfio-pci masks INTx each time that it delivers it.
    fn unmask_intx(&self);

    /// Saves the bridge that an MT23108's reset will clear, if there is one.
    fn save_bridge(&self) -> io::Result<Option<vfio::Bridge>> {
        Ok(None)
    }

    /// The time since any fixed moment.
    fn now(&self) -> Duration;
    /// Lets time pass for the card. The caller may hold locks.
    fn pause(&self, duration: Duration);
    /// Returns when one of `signals` is raised or `timeout` has passed, or earlier. The service
    /// loop may run meanwhile, so the caller holds no lock.
    fn wait(&self, signals: &[&Signal], timeout: Duration) {
        Signal::wait_for_any(signals, timeout);
    }
    /// Offers the platform the service loop, or withdraws it. One that steps time itself runs the
    /// loop itself, and answers `true`.
    fn adopt_service(&self, _hook: Option<ServiceHook>) -> bool {
        false
    }

    /// Seeds the tags in queue numbers and keys, and starting PSNs.
    fn seed(&self) -> u64;
}

/// Memory that can be given to another process.
pub trait SharedMemory {
    /// A file of `len` zeroes, which cannot shrink.
    fn create(&self, len: usize) -> io::Result<File>;
    /// Lets the card reach it at `iova`, until [`Platform::unmap_dma`].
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

    /// `None` once it has passed.
    pub fn remaining(&self) -> Option<Duration> {
        self.at.checked_sub(self.platform.now()).filter(|left| !left.is_zero())
    }
}

//! Cards, the cable between them, and the handles through which they are used.

mod capture;
mod card;
mod function;
mod runner;
mod world;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use self::capture::Capture;
pub use self::card::{Busy, Card, RegionError, Usage};
pub use self::function::Function;
use self::runner::Runner;
use self::world::World;
use crate::model::Spec;
use crate::{Model, Violation};

/// Describes a [`Fabric`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct FabricBuilder {
    models: Vec<Model>,
    seed: u64,
    stepped: bool,
    pcap: Option<PathBuf>,
    plain_doorbells: bool,
    without_msix: bool,
    both_ports: bool,
    hidden_memory: bool,
    recovery_mode: bool,
    firmware: Option<[u16; 3]>,
}

impl FabricBuilder {
    /// Adds a card. Two cards are cabled port 1 to port 1, and a single one has no cable.
    pub fn card(mut self, model: Model) -> Self {
        self.models.push(model);
        self
    }

    /// Seeds every delay and choice that the cards make. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Uses virtual time and no thread, so that a run replays exactly.
    ///
    /// Nothing then happens outside [`Fabric::advance`], [`Function::idle`] and
    /// [`Function::sleep`]. The default is a thread that follows the wall clock.
    pub fn stepped(mut self) -> Self {
        self.stepped = true;
        self
    }

    /// Records every packet that is put on the cable, lost or not, in a file that Wireshark opens.
    pub fn pcap(mut self, path: impl Into<PathBuf>) -> Self {
        self.pcap = Some(path.into());
        self
    }

    /// Backs the doorbell BAR with ordinary memory. See [`Function::bar_memory`].
    pub fn plain_doorbells(mut self) -> Self {
        self.plain_doorbells = true;
        self
    }

    /// Makes [`Function::set_msix`] fail, as on a host that has only INTx to give.
    pub fn without_msix(mut self) -> Self {
        self.without_msix = true;
        self
    }

    /// Also cables port 2 to port 2, if both cards have one.
    pub fn both_ports(mut self) -> Self {
        self.both_ports = true;
        self
    }

    /// Hides the memory of cards that have their own, so that they have no BAR 4.
    pub fn hidden_memory(mut self) -> Self {
        self.hidden_memory = true;
        self
    }

    /// Gives the cards the device ID of flash recovery, and no firmware to answer commands.
    pub fn recovery_mode(mut self) -> Self {
        self.recovery_mode = true;
        self
    }

    /// Gives the cards this firmware in place of the latest, with its known faults.
    ///
    /// Tavor has no shared receive queues below 3.1.0. Sinai 1.0.800 and Arbel 5.1.400 report a
    /// failed receive in a ring's last slot one below the ring's base.
    pub fn firmware(mut self, major: u16, minor: u16, subminor: u16) -> Self {
        self.firmware = Some([major, minor, subminor]);
        self
    }

    /// Fails unless there are one or two cards, or if the capture file cannot be created.
    pub fn build(self) -> io::Result<Fabric> {
        if !(1..=2).contains(&self.models.len()) {
            let message = format!("a fabric has one or two cards, not {}", self.models.len());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let capture = self.pcap.as_deref().map(Capture::create).transpose()?;
        let spec = |&model: &Model| Spec {
            model,
            firmware: self.firmware.unwrap_or(model.figures().firmware),
            hidden_memory: self.hidden_memory,
            recovery_mode: self.recovery_mode,
        };
        let specs: Vec<_> = self.models.iter().map(spec).collect();
        let mut world = World::new(&specs, self.seed, capture);
        world.plugged[1] = self.both_ports;
        let runner = Arc::new(Runner::start(world, self.stepped)?);
        Ok(Fabric {
            runner,
            plain_doorbells: self.plain_doorbells,
            without_msix: self.without_msix,
        })
    }
}

/// Simulated cards and what joins them. Its clones, [`Card`]s and [`Function`]s keep it running.
#[derive(Clone)]
pub struct Fabric {
    runner: Arc<Runner>,
    plain_doorbells: bool,
    without_msix: bool,
}

impl Fabric {
    /// Starts to describe a fabric.
    pub fn builder() -> FabricBuilder {
        FabricBuilder::default()
    }

    /// Cards are numbered from 0, in the order in which they were added.
    pub fn card(&self, index: usize) -> Option<Card> {
        (index < self.runner.lock().slots.len()).then(|| Card::new(self.clone(), index))
    }

    /// The rules broken so far, oldest first. Only the first thousand are kept.
    pub fn violations(&self) -> Vec<Violation> {
        self.runner.lock().violations.clone()
    }

    /// Writes out the capture, and reports any failure to write it so far.
    pub fn flush_capture(&self) -> io::Result<()> {
        self.runner.lock().capture.as_mut().map_or(Ok(()), Capture::flush)
    }

    /// Lets time pass. A stepped fabric runs that much virtual time and calls the service hooks.
    pub fn advance(&self, duration: Duration) {
        self.runner.advance(duration, false);
    }

    /// Plugs in or pulls port 1's cable. It starts plugged in.
    pub fn set_cable(&self, plugged: bool) {
        self.runner.operate(|world| world.plugged[0] = plugged);
    }

    /// Loses each packet on the cable for which `filter` is true, replacing any earlier filter.
    ///
    /// The filter sees the packet from its LRH to its variant CRC. It must not use the fabric.
    pub fn drop_packets(&self, filter: impl FnMut(&[u8]) -> bool + Send + 'static) {
        let earlier = self.runner.lock().filter.replace(Box::new(filter));
        drop(earlier);
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").field("stepped", &self.runner.is_stepped()).finish_non_exhaustive()
    }
}

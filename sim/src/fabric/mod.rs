//! The simulated fabric: its builder, and the handle through which a test controls it.

mod cables;
mod capture;
mod card;
mod faults;
mod function;
mod host;
mod pinning;
mod runner;
mod sockets;
mod world;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fmt, io};

pub use self::cables::CableError;
use self::cables::Cables;
use self::capture::Capture;
pub use self::card::{Busy, Card, RegionError, Transactions, Usage};
pub use self::faults::{Fate, PacketFaults};
pub use self::function::Function;
use self::host::{ADDRESS_BITS, HostConfig};
use self::runner::{Runner, StopAt};
use self::sockets::ReaderThread;
pub use self::sockets::{PlugError, ProcessViolation, SwitchOptions, SwitchServer};
use self::world::{FIRST_GUID, World};
use crate::model::CardSpec;
use crate::reading::Readings;
use crate::{Model, Reading, Violation, switch};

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
    switch: bool,
    hidden_memory: bool,
    recovery_mode: bool,
    firmware: Option<[u16; 3]>,
    readings: Readings,
    readings_by_seed: bool,
    host: HostConfig,
}

impl FabricBuilder {
    /// Adds a card. A single card has no cable, two are cabled port 1 to port 1, and more are on a
    /// [switch](Self::switch).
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
    /// Nothing then happens outside [`Fabric::advance`] and the driver's own waits. The default is
    /// a thread that follows the wall clock.
    pub fn stepped(mut self) -> Self {
        self.stepped = true;
        self
    }

    /// Records every packet that is put on a cable, lost or not, in a file that Wireshark opens.
    pub fn pcap(mut self, path: impl Into<PathBuf>) -> Self {
        self.pcap = Some(path.into());
        self
    }

    /// Backs the doorbell BAR with ordinary memory. See [`Function::bar_memory`].
    #[doc(hidden)]
    pub fn plain_doorbells(mut self) -> Self {
        self.plain_doorbells = true;
        self
    }

    /// Refuses MSI-X, like a host that has only INTx to give.
    pub fn without_msix(mut self) -> Self {
        self.without_msix = true;
        self
    }

    /// Cables port 1 of each card to a 24-port switch, however few cards there are.
    ///
    /// Card 0 is on the switch's port 1, card 1 on its port 2, and so on. Like a real switch, it
    /// passes only directed-route SMPs until a subnet manager has programmed it.
    pub fn switch(mut self) -> Self {
        self.switch = true;
        self
    }

    /// Also cables port 2 to port 2, if both cards have one. With a switch, every card's port 2
    /// goes to the switch's next free port.
    pub fn both_ports(mut self) -> Self {
        self.both_ports = true;
        self
    }

    /// Hides the memory (DDR) of cards that have their own, so that they have no BAR 4.
    pub fn hidden_memory(mut self) -> Self {
        self.hidden_memory = true;
        self
    }

    /// Puts BAR 4, the memory of cards that have their own, at 4 GiB. By default it lies below
    /// 4 GiB.
    pub fn high_card_memory(mut self) -> Self {
        self.host.high_card_memory = true;
        self
    }

    /// The width of the IOMMU's addresses, from 32 to 64. The default is 39.
    pub fn iommu_bits(mut self, bits: u32) -> Self {
        self.host.address_bits = bits;
        self
    }

    /// The most DMA mappings that a card can have. The default is the kernel's 65,535.
    pub fn mapping_limit(mut self, count: usize) -> Self {
        self.host.mapping_limit = count;
        self
    }

    /// Gives the cards the device ID of flash recovery, and no firmware to answer commands.
    pub fn recovery_mode(mut self) -> Self {
        self.recovery_mode = true;
        self
    }

    /// Gives the cards this firmware version, with its known faults, in place of the latest.
    ///
    /// Tavor has no shared receive queues below 3.1.0. For a failed receive in a ring's last slot,
    /// Sinai 1.0.800 and Arbel 5.1.400 report the ring's base address minus 1.
    pub fn firmware(mut self, major: u16, minor: u16, subminor: u16) -> Self {
        self.firmware = Some([major, minor, subminor]);
        self
    }

    /// Makes the cards behave as each of these [`Reading`]s says, in place of any that were chosen
    /// before. By default there are none.
    ///
    /// ```
    /// use mthca_sim::{Fabric, Model, Reading};
    ///
    /// let fabric = Fabric::builder().card(Model::Sinai).readings([Reading::SlowFlush]).build()?;
    /// assert_eq!(fabric.readings(), [Reading::SlowFlush]);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn readings(self, readings: impl IntoIterator<Item = Reading>) -> Self {
        Self { readings: readings.into_iter().collect(), readings_by_seed: false, ..self }
    }

    /// Makes the [seed](Self::seed) choose the [`Reading`]s, each with even odds, in place of any
    /// that were chosen before.
    pub fn readings_by_seed(self) -> Self {
        Self { readings_by_seed: true, ..self }
    }

    /// Powers the cards on.
    ///
    /// # Errors
    /// If there is no card, the switch has too few ports, the IOMMU's width is out of range, or the
    /// capture file cannot be created.
    pub fn build(self) -> io::Result<Fabric> {
        let invalid = |message: String| Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        if self.models.is_empty() {
            return invalid("a fabric needs a card".into());
        }
        if !ADDRESS_BITS.contains(&self.host.address_bits) {
            return invalid(format!("an IOMMU has {ADDRESS_BITS:?} address bits"));
        }
        let readings =
            if self.readings_by_seed { Readings::drawn(self.seed) } else { self.readings };
        let spec = |&model: &Model| CardSpec {
            model,
            firmware: self.firmware.unwrap_or(model.info().firmware),
            hidden_memory: self.hidden_memory,
            recovery_mode: self.recovery_mode,
            readings,
        };
        let specs: Vec<_> = self.models.iter().map(spec).collect();
        let ports = if self.both_ports { 2 } else { 1 };
        let cables = if self.switch || specs.len() > 2 {
            Cables::to_switch(&specs, ports)
        } else {
            Cables::back_to_back(&specs, ports)
        };
        let (needed, ports) = (cables.0.len(), switch::PORTS);
        if needed > ports.into() {
            return invalid(format!("the cards need {needed} ports, and the switch has {ports}"));
        }
        let capture = self.pcap.as_deref().map(Capture::create).transpose()?;
        let world = World::new(&specs, FIRST_GUID, cables, self.seed, capture);
        Ok(Fabric {
            host: self.host,
            plain_doorbells: self.plain_doorbells,
            without_msix: self.without_msix,
            ..Fabric::around(Runner::start(world, self.stepped)?)
        })
    }
}

/// Simulated cards, with their cables and switch. The fabric runs for as long as a clone of this
/// handle, a [`Card`] or an open device exists.
#[derive(Clone)]
pub struct Fabric {
    runner: Arc<Runner>,
    host: HostConfig,
    plain_doorbells: bool,
    ignores_doorbells: Arc<AtomicBool>,
    without_msix: bool,
    /// The thread that reads the card's cable, if that leads to a switch in another process.
    _reader: Option<Arc<ReaderThread>>,
}

impl Fabric {
    /// A fabric on a host with the default settings.
    fn around(runner: Runner) -> Self {
        Self {
            runner: Arc::new(runner),
            host: HostConfig::default(),
            plain_doorbells: false,
            ignores_doorbells: Arc::default(),
            without_msix: false,
            _reader: None,
        }
    }

    /// Starts to describe a fabric.
    pub fn builder() -> FabricBuilder {
        FabricBuilder::default()
    }

    /// Makes the cards ignore their doorbells, or heed them again. A benchmark can so connect
    /// through the simulator, and then play the card's part itself.
    #[doc(hidden)]
    pub fn ignore_doorbells(&self, ignore: bool) {
        self.ignores_doorbells.store(ignore, Ordering::Relaxed);
    }

    /// The card with this index. Cards are numbered from 0, in the order in which they were added.
    pub fn card(&self, index: usize) -> Option<Card> {
        (index < self.runner.lock().slots.len()).then(|| Card::new(self.clone(), index))
    }

    /// The [`Reading`]s that the fabric's cards follow.
    pub fn readings(&self) -> Vec<Reading> {
        self.runner.lock().slots[0].chip.spec().readings.iter().collect()
    }

    /// The rules broken so far, oldest first. Only the first thousand are kept.
    pub fn violations(&self) -> Vec<Violation> {
        self.runner.lock().violations.clone()
    }

    /// Writes out what is buffered of the packet capture.
    ///
    /// # Errors
    /// Any failure to write the capture so far.
    pub fn flush_capture(&self) -> io::Result<()> {
        self.runner.lock().capture.as_mut().map_or(Ok(()), Capture::flush)
    }

    /// Lets time pass. A stepped fabric runs its cards, and their drivers' service loops, for that
    /// much virtual time.
    pub fn advance(&self, duration: Duration) {
        self.runner.advance(duration, StopAt::End);
    }

    /// The time since the fabric was built, which on a stepped fabric is virtual.
    pub fn now(&self) -> Duration {
        self.runner.now()
    }

    /// Plugs in or pulls the cable at a port of a card. Every cable starts plugged in.
    ///
    /// # Errors
    /// [`CableError::Missing`].
    pub fn set_cable(&self, card: usize, port: u8, plugged: bool) -> Result<(), CableError> {
        self.runner.operate(|world| world.cables.at(card, port).map(|at| at.plugged = plugged))
    }

    /// From now on, chooses each packet's [`Fate`] at random, with the odds in `faults` and from
    /// the fabric's seed. This and [`intercept_packets`](Self::intercept_packets) replace each
    /// other.
    ///
    /// ```
    /// use mthca_sim::{Fabric, Model, PacketFaults};
    ///
    /// let fabric = Fabric::builder().card(Model::Sinai).card(Model::Arbel).seed(7).build()?;
    /// fabric.disturb_packets(PacketFaults::new().lose(0.01).corrupt(0.001));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn disturb_packets(&self, faults: PacketFaults) {
        let mut rng = self.runner.lock().rng.fork();
        self.intercept_packets(move |_| faults.draw(&mut rng));
    }

    /// Lets `decide` choose the fate of each packet from now on, in place of any earlier closure.
    ///
    /// `decide` sees each packet once, from its LRH to its VCRC, as the packet leaves the node that
    /// made it. `decide` must not use the fabric.
    ///
    /// ```
    /// use mthca_sim::{Fabric, Fate, Model};
    ///
    /// let fabric = Fabric::builder().card(Model::Sinai).card(Model::Arbel).build()?;
    /// let mut seen = 0;
    /// fabric.intercept_packets(move |_packet| {
    ///     seen += 1;
    ///     Fate::lose_if(seen % 10 == 0)
    /// });
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn intercept_packets(&self, decide: impl FnMut(&[u8]) -> Fate + Send + 'static) {
        let earlier = self.runner.lock().interceptor.replace(Box::new(decide));
        drop(earlier);
    }

    /// Delivers a packet to a port of a card, as if the other end of its cable had sent it.
    ///
    /// `packet` runs from the LRH to the end of the padded payload; the ICRC and VCRC are added.
    /// The packet is captured, but not intercepted.
    ///
    /// # Errors
    /// [`CableError::Missing`] or [`CableError::MalformedPacket`].
    pub fn inject_packet(&self, card: usize, port: u8, packet: &[u8]) -> Result<(), CableError> {
        self.runner.operate(|world| world.inject(card, port, packet))
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").field("stepped", &self.runner.is_stepped()).finish_non_exhaustive()
    }
}

//! Opening a card, and the handle from which everything else is made.

use std::fmt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task;
use std::time::Duration;

#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::fabric::{Agents, NodeDescription, SmaSettings};
use crate::hca::{
    Counted, Diagnostics, EventQueue, FirmwareVersion, HandleKind, Hca, Limits, Model, MttPages,
    Subscription, TableSizes, reopening,
};
use crate::host::{Host, PciAddress};
#[cfg(feature = "vfio-user")]
use crate::platform::served::Served;
#[cfg(feature = "sim")]
use crate::platform::sim::Simulated;
use crate::platform::sync::lock;
use crate::platform::vfio::Vfio;
use crate::platform::{CardId, Interrupt, NumaPolicy, Platform};
use crate::service::ServiceGuard;
#[cfg(feature = "status-socket")]
use crate::status::StatusServer;
use crate::status::{Identity, Observer, Snapshot};
use crate::transfer::SharedCompletionQueue;
use crate::verbs::{
    Capture, CompletionQueue, Context, EventStream, Port, ProtectionDomain, Services,
};
use crate::wake::block_on;

/// An open card (an HCA), real or simulated.
///
/// One process owns a card, and opening a card resets it. The card closes once the device and
/// everything made from it have been dropped, which may be in any order. Closing waits until the
/// peers have heard that their connections have ended, or until none has answered for 1.2 s.
#[derive(Clone)]
#[doc(alias = "ibv_context")]
pub struct Device {
    info: Arc<DeviceInfo>,
    /// With `OpenOptions::early_events`, the events since the open, until the first stream takes
    /// them.
    early_events: Arc<Mutex<Option<Arc<Subscription>>>>,
    observer: Arc<Observer>,
    context: Arc<Context>,
    _counted: Counted,
}

/// A card's identity.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The card's chip.
    pub model: Model,
    /// The version of the firmware that the card runs.
    #[doc(alias = "fw_ver")]
    pub firmware_version: FirmwareVersion,
    /// The maker's name for the board, such as `MT_03F0110001`.
    pub board_id: String,
    /// The card's node GUID.
    pub node_guid: u64,
    /// The kind of interrupt that the driver uses.
    pub interrupt: Interrupt,
    /// Whether the card is simulated.
    pub simulated: bool,
    /// The NUMA node that the card is attached to, if sysfs names one. A simulated card has none.
    pub numa_node: Option<u32>,
}

/// How to open a card. With the defaults, opening pins under 32 MiB.
///
/// A table's entries take memory only once they are used, and its size is rounded up;
/// [`Device::limits`] has the result.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    sizes: TableSizes,
    subnet_manager: bool,
    node_description: Option<String>,
    intx: bool,
    early_events: bool,
    #[cfg(feature = "status-socket")]
    status_socket: bool,
    service_cpu: Option<usize>,
    numa_policy: NumaPolicy,
    pcap: Option<PathBuf>,
}

/// Whether the card is real or simulated, with its name. Only reports depend on it.
enum Backing {
    Silicon(PciAddress),
    #[cfg(feature = "vfio-user")]
    Simulator(String),
}

#[cfg(feature = "vfio-user")]
impl Backing {
    fn behind(prefix: &str, socket: &Path) -> Self {
        let socket = std::path::absolute(socket).unwrap_or_else(|_| socket.into());
        Self::Simulator(format!("{prefix}:{}", socket.display()))
    }
}

impl OpenOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs the built-in subnet manager, which serves a cable or one switch. It
    /// gives way to any other manager. It is off by default.
    pub fn subnet_manager(self, subnet_manager: bool) -> Self {
        Self { subnet_manager, ..self }
    }

    /// The name that tools such as `ibnetdiscover` show for the card, of up to 64 bytes. The
    /// default is the host's name and "mthca".
    pub fn node_description(self, text: impl Into<String>) -> Self {
        Self { node_description: Some(text.into()), ..self }
    }

    /// Pins the device's service thread to one CPU, to keep it off the CPUs that poll.
    pub fn service_cpu(self, cpu: usize) -> Self {
        Self { service_cpu: Some(cpu), ..self }
    }

    /// Chooses the NUMA node for the memory that the driver allocates for the card. The default is
    /// the card's own node.
    pub fn numa_policy(self, numa_policy: NumaPolicy) -> Self {
        Self { numa_policy, ..self }
    }

    /// Uses the INTx line even if MSI-X would work. By default INTx is only the fallback.
    pub fn intx(self, intx: bool) -> Self {
        Self { intx, ..self }
    }

    /// Makes the first stream from [`Device::events`] start with the events since the open, so that
    /// it cannot miss a port's activation. By default a stream starts when it is made.
    pub fn early_events(self, early_events: bool) -> Self {
        Self { early_events, ..self }
    }

    /// Lets `mthca status` read the card's [snapshots](Device::snapshot), if it runs as this
    /// process's user or as root. A thread of its own answers, and nothing can be changed through
    /// the socket. It is off by default, and needs the `status-socket` feature.
    #[cfg(feature = "status-socket")]
    pub fn status_socket(self, status_socket: bool) -> Self {
        Self { status_socket, ..self }
    }

    /// Records the packets that the driver itself sends and receives, in a pcap file for Wireshark:
    /// the MADs of QP0 and QP1 on every port, and ARP. The application's own packets never pass
    /// through the driver. It needs the `pcap` feature, which `sim` includes.
    ///
    /// Each open replaces the file's contents, and each card needs a file of its own. MADs carry
    /// M_Keys and private data, so only the file's owner may read it. It can be read while the card
    /// runs, and it may be a FIFO. The card never waits for the file: a packet that cannot be
    /// written is dropped, with a warning for the first, and counted in
    /// [`ManagementInfo::capture_drops`](crate::ManagementInfo::capture_drops).
    ///
    /// Capture interfaces 0 and 1 are what port 1 sends and receives, and 2 and 3 are port 2's.
    /// Payloads are exact, and headers are rebuilt. What only the card knows is recorded as 0: the
    /// CRCs, a data VL, and the PSN of a received packet or of ARP. A received packet shows the
    /// port's own P_Key for its partition.
    pub fn pcap(self, path: impl Into<PathBuf>) -> Self {
        Self { pcap: Some(path.into()), ..self }
    }

    /// Room for this many multicast groups. The default is 512.
    pub fn multicast_groups(mut self, count: u32) -> Self {
        self.sizes.multicast_groups = count;
        self
    }

    /// Room for this many queue pairs. The default is 3000.
    pub fn queue_pairs(mut self, count: u32) -> Self {
        self.sizes.queue_pairs = count;
        self
    }

    /// Room for this many completion queues. The default is 3000.
    pub fn completion_queues(mut self, count: u32) -> Self {
        self.sizes.completion_queues = count;
        self
    }

    /// Room for this many memory keys (MPT entries). Each region, pool and buffer outside a pool
    /// takes one. The default is 8000.
    pub fn memory_regions(mut self, count: u32) -> Self {
        self.sizes.memory_regions = count;
        self
    }

    /// Room for this many segments of the memory translation table (MTT). Registered memory takes
    /// one segment for up to 7 GiB, and a queue takes one for every 32 KiB of its rings. The
    /// default is a million.
    pub fn translation_segments(mut self, count: u32) -> Self {
        self.sizes.translation_segments = count;
        self
    }

    /// Room for each queue pair to serve this many RDMA reads and atomics at once (its responder
    /// resources). The default is 4.
    pub fn responder_depth(mut self, reads: u32) -> Self {
        self.sizes.responder_depth = reads;
        self
    }

    /// Opens the card at a PCI address such as `03:00.0`, which must be bound to vfio-pci. The
    /// reset takes a second.
    ///
    /// A card that has failed in this process can be opened again while its old handles remain,
    /// unless it could not be cut off from memory. They stay failed, and never reach the new device.
    ///
    /// With the `sim` feature, `switch:PATH` makes a new simulated card in this process, and cables
    /// its port 1 to the switch that `mthca sim --switch PATH` runs.
    ///
    /// With the `vfio-user` feature, `unix:PATH` opens the card that `mthca sim` serves at that
    /// socket. Such a card cannot reach the application's own memory, so registering that fails
    /// with [`Error::PrivateMemory`].
    ///
    /// # Errors
    /// | Error | Cause |
    /// |---|---|
    /// | [`Error::BadPciAddress`], [`Error::NoSuchDevice`], [`Error::NotInfiniHost`], [`Error::RecoveryMode`] | The address names no working card. Nothing has been touched. |
    /// | [`Error::Setup`] | The host is not ready. It has the remedy. |
    /// | [`Error::Busy`] | The card has an owner, who is not disturbed. If that is this process, the error counts the handles that hold the card. |
    /// | [`Error::Capture`], [`Error::FeatureDisabled`] | The file of [`pcap`](Self::pcap) cannot be used. The card has not been touched. |
    /// | [`Error::OverLimit`] | An option is too large. |
    /// | [`Error::System`] | The kernel refuses the CPU or the NUMA node that an option names. |
    /// | [`Error::ResetFailed`], [`Error::NoInterrupt`], [`Error::EndlessInterrupt`] | The card does not start. |
    /// | [`Error::NoServer`], [`Error::FeatureDisabled`] | `unix:PATH` cannot be reached. |
    /// | [`Error::NoSwitch`], [`Error::FeatureDisabled`], [`Error::Exhausted`] | `switch:PATH` cannot be reached, or has no free port. |
    pub fn open(&self, address: &str) -> Result<Device> {
        let capture = self.create_capture()?;
        match address.strip_prefix("switch:").map(Path::new) {
            #[cfg(feature = "sim")]
            Some(socket) => {
                let card = Arc::new(Simulated::on_switch(socket)?);
                return self.start(card, Backing::behind("switch", socket), None, capture);
            }
            #[cfg(not(feature = "sim"))]
            Some(_) => return Err(crate::Error::FeatureDisabled("sim")),
            None => {}
        }
        match address.strip_prefix("unix:").map(Path::new) {
            #[cfg(feature = "vfio-user")]
            Some(socket) => {
                let served = reopening(&Served::id_of(socket), || Served::open(socket))?;
                return self.start(
                    Arc::new(served),
                    Backing::behind("unix", socket),
                    None,
                    capture,
                );
            }
            #[cfg(not(feature = "vfio-user"))]
            Some(_) => return Err(crate::Error::FeatureDisabled("vfio-user")),
            None => {}
        }
        let address = address.parse()?;
        let card = Host::new().card(address)?;
        card.require_bound()?;
        reopening(&CardId::Pci(card.path()), || {
            let opened = Vfio::open(&card.path(), &card.paths_of_group()).and_then(|vfio| {
                self.start(Arc::new(vfio), Backing::Silicon(address), card.numa_node(), capture)
            });
            opened.map_err(|error| card.explain(error))
        })
    }

    /// Opens a simulated card.
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    #[cfg(feature = "sim")]
    pub fn open_simulated(&self, card: &mthca_sim::Card) -> Result<Device> {
        let capture = self.create_capture()?;
        let simulated = reopening(&Simulated::id_of(card), || Simulated::open(card))?;
        self.start(
            Arc::new(simulated),
            Backing::Simulator(format!("sim:{}", card.model())),
            None,
            capture,
        )
    }

    fn create_capture(&self) -> Result<Option<Capture>> {
        self.pcap.as_deref().map(Capture::create).transpose()
    }

    /// Brings up a card that is attached to `numa_node`.
    fn start(
        &self,
        platform: Arc<dyn Platform>,
        backing: Backing,
        numa_node: Option<u32>,
        capture: Option<Capture>,
    ) -> Result<Device> {
        let description = NodeDescription::new(self.node_description.as_deref())?;
        let hca = Hca::start(platform, &self.sizes, self.numa_policy.preferred_node(numa_node)?)?;
        let early_events = self.early_events.then(|| hca.subscribers.subscribe()).transpose()?;
        let (events, interrupt) = EventQueue::start(&hca, !self.intx)?;
        let settings = SmaSettings { with_manager: self.subnet_manager, description };
        let agents = Agents::start(&hca, settings, capture)?;
        let ports = agents.gsi_handles();
        let guard = ServiceGuard::start(&hca, events, agents, self.service_cpu)?;
        let (device, simulated) = match backing {
            Backing::Silicon(address) => (address.to_string(), false),
            #[cfg(feature = "vfio-user")]
            Backing::Simulator(name) => (name, true),
        };
        let info = DeviceInfo {
            model: hca.model,
            firmware_version: hca.firmware_version,
            board_id: hca.board_id.clone(),
            node_guid: hca.node_info(1)?.node_guid.get(),
            interrupt,
            simulated,
            numa_node,
        };
        let (node_guid, node_description) = (info.node_guid, description.text());
        let identity = Identity { device, simulated, node_guid, node_description };
        let observer = Observer::new(&hca, identity, &ports)?;
        #[cfg(feature = "status-socket")]
        let guard =
            (self.status_socket.then(|| StatusServer::start(&observer)).transpose()?, guard);
        let services = Services { ports, _guard: Box::new(guard) };
        log!(DEBUG, ?info, "the card is open");
        Ok(Device {
            info: Arc::new(info),
            early_events: Arc::new(Mutex::new(early_events)),
            context: Context::new(&hca, Some(services), Arc::clone(&observer.inventory)),
            observer,
            _counted: hca.count_handle(HandleKind::Device),
        })
    }
}

impl Device {
    /// Opens the card at a PCI address with the default [`OpenOptions`].
    ///
    /// # Errors
    /// As for [`OpenOptions::open`].
    #[doc(alias = "ibv_open_device")]
    pub fn open(address: &str) -> Result<Self> {
        OpenOptions::new().open(address)
    }

    /// The card's model, firmware version and GUID.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// The card's limits and capabilities.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(device);
    /// let most = device.limits().completion_depth;
    /// println!("{:?} has queues of up to {most} completions", device.info().model);
    /// assert!(matches!(device.completion_queue(most + 1), Err(mthca::Error::OverLimit { .. })));
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ibv_query_device")]
    pub fn limits(&self) -> &Limits {
        &self.context.hca.limits
    }

    /// What the card and its queues are doing. It works on a failed card too.
    ///
    /// It takes a few firmware commands for each port and one for each queue pair, and holds up no
    /// post or poll.
    pub fn snapshot(&self) -> Snapshot {
        self.observer.snapshot()
    }

    /// Raw replies and entries that the card has written, for a report about the card's behaviour.
    pub fn diagnostics(&self) -> Diagnostics {
        self.context.hca.diagnostics()
    }

    /// One of the card's ports. They are numbered from 1.
    ///
    /// # Errors
    /// [`Error::NoSuchPort`].
    pub fn port(&self, number: u8) -> Result<Port> {
        Port::new(&self.context, number)
    }

    /// A new stream of the card's asynchronous events.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(device);
    /// let mut events = device.events()?;
    /// while let Some(event) = events.wait(std::time::Duration::from_millis(10)) {
    ///     println!("{event}");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::System`] if the process can have no more file descriptors.
    #[doc(alias = "ibv_get_async_event")]
    pub fn events(&self) -> Result<EventStream> {
        let early = lock(&self.early_events).take();
        let subscription = early.map_or_else(|| self.context.hca.subscribers.subscribe(), Ok)?;
        Ok(EventStream::new(&self.context, subscription))
    }

    /// Runs a future on this thread until it finishes, or drops it and returns `None` after
    /// `timeout`. It is for programs without an async runtime, and for a stepped simulator, whose
    /// time passes only while the driver waits.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(device);
    /// let mut events = device.events()?;
    /// let event = device.block_on(events.next_event(), std::time::Duration::from_millis(10))?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::System`] if the process can have no more file descriptors.
    pub fn block_on<F: Future>(&self, future: F, timeout: Duration) -> Result<Option<F::Output>> {
        let mut future = pin!(future);
        block_on(self.context.hca.platform(), timeout, |waker| {
            future.as_mut().poll(&mut task::Context::from_waker(waker))
        })
    }

    /// A new protection domain (PD).
    ///
    /// # Errors
    /// [`Error::Exhausted`] if the card has no more.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(&self.context, MttPages::Fewest)
    }

    /// A new completion queue (CQ) that holds at least `capacity` completions. Each queue pair that
    /// uses it reserves one completion for each request that its queues can hold.
    ///
    /// # Errors
    /// [`Error::OverLimit`] beyond [`Limits::completion_depth`], and
    /// [`Error::Exhausted`] if the card has no more.
    #[doc(alias = "ibv_create_cq")]
    pub fn completion_queue(&self, capacity: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(&self.context, capacity)
    }

    /// Creates a completion queue for many channels and streams, which holds at least `capacity`
    /// completions. Each reserves as many as its two queues hold, which is 96 with the defaults. One
    /// that finds too few fails with [`Error::NoCompletionRoom`](crate::Error::NoCompletionRoom).
    ///
    /// # Errors
    /// As for [`completion_queue`](Self::completion_queue).
    pub fn shared_completion_queue(&self, capacity: u32) -> Result<SharedCompletionQueue> {
        self.completion_queue(capacity).map(SharedCompletionQueue::new)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.info).finish()
    }
}

#[cfg(test)]
mod tests {
    use mthca_sim::{Fabric, Model};

    use super::*;

    /// No machine has node 1023, so the kernel refuses to prefer it.
    #[test]
    fn by_default_memory_prefers_the_cards_node_and_a_refusal_does_no_harm() {
        for (node, is_preferred) in [(0, true), (1023, false)] {
            let fabric = Fabric::builder().card(Model::Tavor).stepped().build().unwrap();
            let card = Arc::new(Simulated::open(&fabric.card(0).unwrap()).unwrap());
            let device = OpenOptions::new()
                .start(card, Backing::Simulator("sim".into()), Some(node), None)
                .unwrap();
            assert_eq!(device.info().numa_node, Some(node));
            let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
            assert_eq!(maps.contains(&format!(" prefer:{node} ")), is_preferred);
        }
    }
}

//! Opening a card.

use std::fmt;
use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task;
use std::time::Duration;

#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::fabric::{Agents, NodeDescription, Settings, block_on};
use crate::hca::{EventQueue, FirmwareVersion, Hca, Limits, Model, Subscription, TableSizes};
use crate::host::Host;
#[cfg(feature = "vfio-user")]
use crate::platform::served::Served;
use crate::platform::sync::lock;
use crate::platform::vfio::Vfio;
use crate::platform::{Interrupt, Platform};
use crate::service::ServiceGuard;
use crate::verbs::{CompletionQueue, Context, EventStream, Port, ProtectionDomain, Services};

/// An open card, real or simulated.
///
/// One process owns a card, and opening it resets it. It closes once the device and everything made
/// from it have been dropped, which may be in any order.
#[derive(Clone)]
pub struct Device {
    info: Arc<DeviceInfo>,
    /// Waits for the first stream, if that is to begin at the open.
    early_events: Arc<Mutex<Option<Arc<Subscription>>>>,
    context: Arc<Context>,
}

/// What a card is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its chip.
    pub model: Model,
    /// The firmware that it runs.
    pub firmware_version: FirmwareVersion,
    /// The maker's name for the board, such as `MT_03F0110001`.
    pub board_id: String,
    /// Its globally unique identifier.
    pub node_guid: u64,
    /// How it interrupts.
    pub interrupt: Interrupt,
    /// Whether it is simulated.
    pub simulated: bool,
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
    service_cpu: Option<usize>,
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

    /// The name that tools such as `ibnetdiscover` show for the card, of up to 64 bytes. The default
    /// is the host's name and "mthca".
    pub fn node_description(self, text: impl Into<String>) -> Self {
        Self { node_description: Some(text.into()), ..self }
    }

    /// Pins the device's service thread to one CPU, to keep it off those that poll.
    pub fn service_cpu(self, cpu: usize) -> Self {
        Self { service_cpu: Some(cpu), ..self }
    }

    /// Uses the interrupt line even if MSI-X would work. By default that is only the fallback.
    pub fn intx(self, intx: bool) -> Self {
        Self { intx, ..self }
    }

    /// Has the first of the [`Device::events`] streams begin at the open, so that it cannot miss
    /// a port's activation. By default a stream begins when it is made.
    pub fn early_events(self, early_events: bool) -> Self {
        Self { early_events, ..self }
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

    /// Room for this many regions, pools and lone buffers. The default is 8000.
    pub fn memory_regions(mut self, count: u32) -> Self {
        self.sizes.memory_regions = count;
        self
    }

    /// Room for this many segments of the translation table. Registered memory takes one for up to
    /// 7 GiB, and a queue one for every 32 KiB of its rings. The default is a million.
    pub fn translation_segments(mut self, count: u32) -> Self {
        self.sizes.translation_segments = count;
        self
    }

    /// Room for each queue pair to serve this many reads at once. The default is 4.
    pub fn responder_depth(mut self, reads: u32) -> Self {
        self.sizes.responder_depth = reads;
        self
    }

    /// Opens the card at a PCI address such as `03:00.0`, which must be bound to vfio-pci. The
    /// reset takes a second.
    ///
    /// With the `vfio-user` feature, `unix:PATH` opens the card that `mthca sim` serves at that
    /// socket. Such a card cannot reach the application's own memory, so registering that fails with
    /// [`Error::PrivateMemory`].
    ///
    /// # Errors
    /// | Error | Cause |
    /// |---|---|
    /// | [`Error::BadPciAddress`], [`Error::NoSuchDevice`], [`Error::NotInfiniHost`], [`Error::RecoveryMode`] | The address names no working card. Nothing has been touched. |
    /// | [`Error::Setup`] | The host is not ready. It has the remedy. |
    /// | [`Error::Busy`] | The card has an owner, who is not disturbed. |
    /// | [`Error::OverLimit`] | An option is too large. |
    /// | [`Error::ResetFailed`], [`Error::NoInterrupt`], [`Error::EndlessInterrupt`] | The card does not start. |
    /// | [`Error::NoServer`], [`Error::FeatureDisabled`] | `unix:PATH` cannot be reached. |
    pub fn open(&self, address: &str) -> Result<Device> {
        match address.strip_prefix("unix:").map(Path::new) {
            #[cfg(feature = "vfio-user")]
            Some(socket) => return self.start(Arc::new(Served::open(socket)?), true),
            #[cfg(not(feature = "vfio-user"))]
            Some(_) => return Err(crate::Error::FeatureDisabled("vfio-user")),
            None => {}
        }
        let card = Host::new().card(address.parse()?)?;
        card.require_bound()?;
        let opened = Vfio::open(&card.path()).and_then(|vfio| self.start(Arc::new(vfio), false));
        opened.map_err(|error| card.explain(error))
    }

    /// Opens a simulated card.
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    #[cfg(feature = "sim")]
    pub fn open_simulated(&self, card: &mthca_sim::Card) -> Result<Device> {
        self.start(Arc::new(crate::platform::sim::Simulated::open(card)?), true)
    }

    fn start(&self, platform: Arc<dyn Platform>, simulated: bool) -> Result<Device> {
        let description = NodeDescription::new(self.node_description.as_deref())?;
        let hca = Hca::start(platform, &self.sizes)?;
        let early_events = self.early_events.then(|| hca.subscribers.subscribe()).transpose()?;
        let (events, interrupt) = EventQueue::start(&hca, !self.intx)?;
        let agents =
            Agents::start(&hca, Settings { with_manager: self.subnet_manager, description })?;
        let fabric = Box::new(agents.members());
        let guard = ServiceGuard::start(&hca, events, agents, self.service_cpu)?;
        let services = Services { fabric, _guard: Box::new(guard) };
        let info = DeviceInfo {
            model: hca.model,
            firmware_version: hca.firmware_version,
            board_id: hca.board_id.clone(),
            node_guid: hca.node_info(1)?.node_guid.get(),
            interrupt,
            simulated,
        };
        tracing::debug!(?info, "the card is open");
        Ok(Device {
            info: Arc::new(info),
            early_events: Arc::new(Mutex::new(early_events)),
            context: Context::new(&hca, Some(services)),
        })
    }
}

impl Device {
    /// Opens the card at a PCI address with the default [`OpenOptions`].
    ///
    /// # Errors
    /// As for [`OpenOptions::open`].
    pub fn open(address: &str) -> Result<Self> {
        OpenOptions::new().open(address)
    }

    /// What the card is.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// What the card can do.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(device);
    /// let most = device.limits().completion_depth;
    /// println!("{:?} has queues of up to {most} completions", device.info().model);
    /// assert!(matches!(device.completion_queue(most + 1), Err(mthca::Error::OverLimit { .. })));
    /// # Ok(()) }
    /// ```
    pub fn limits(&self) -> &Limits {
        &self.context.hca.limits
    }

    /// One of its ports, counted from 1.
    ///
    /// # Errors
    /// [`Error::NoSuchPort`].
    pub fn port(&self, number: u8) -> Result<Port> {
        Port::new(&self.context, number)
    }

    /// A new stream of its events.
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

    /// A new protection domain.
    ///
    /// # Errors
    /// [`Error::Exhausted`] if the card has no more.
    pub fn protection_domain(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(&self.context)
    }

    /// A new completion queue that holds at least `capacity` completions. Each of its queue pairs
    /// will reserve as many as its queues are deep.
    ///
    /// # Errors
    /// [`Error::OverLimit`] beyond [`Limits::completion_depth`], and
    /// [`Error::Exhausted`] if the card has no more.
    pub fn completion_queue(&self, capacity: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(&self.context, capacity)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.info).finish()
    }
}

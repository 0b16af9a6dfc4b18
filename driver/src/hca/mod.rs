//! The card as a whole: reset, firmware, context memory, resource tables and events.

mod command_bus;
mod cq;
mod dispatch;
mod doorbell_records;
mod error_buffer;
mod event;
mod event_queue;
mod firmware;
mod icm;
mod ids;
mod keys;
mod limits;
mod model;
mod multicast;
mod ports;
mod profile;
mod qp;
mod queue_memory;
mod reset;
mod srq;
mod tasks;
mod watches;
mod window;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use mthca_firmware_cmds::commands::{CloseHca, InitHca, QueryAdapter, QueryLimits};

pub use self::cq::HardwareCq;
use self::doorbell_records::RecordTable;
pub use self::event::{Event, QueuePairEvent, Subscription};
pub use self::event_queue::EventQueue;
pub use self::firmware::Firmware;
use self::icm::Icm;
pub use self::ids::Id;
use self::ids::IdTable;
pub use self::keys::{KeyAccess, MemoryKey};
pub use self::limits::Limits;
pub use self::model::{FirmwareVersion, Model};
pub use self::profile::TableSizes;
use self::profile::{Profile, Table};
pub use self::qp::{HardwareQp, QpNumber};
pub use self::queue_memory::QueueShape;
pub use self::srq::HardwareSrq;
use self::tasks::Tasks;
pub use self::tasks::wake_all;
pub use self::window::HardwareWindow;
use crate::error::Result;
use crate::platform::{Doorbells, Platform};

/// A running card. Everything that lives on the card holds one of these, and the last to go shuts
/// the card down.
pub struct Hca {
    pub model: Model,
    pub firmware_version: FirmwareVersion,
    pub board_id: String,
    pub limits: Limits,
    pub doorbells: Doorbells,
    pub subscribers: event::Subscribers,
    pub watches: watches::Watches,
    pub tasks: Arc<Tasks>,
    intx_pin: u8,
    profile: Profile,
    pds: Arc<IdTable>,
    cqs: Arc<IdTable>,
    qps: Arc<IdTable>,
    srqs: Arc<IdTable>,
    multicast: multicast::MulticastTable,
    /// The indices of queue pairs that have reported their last receive from a shared queue.
    done_with_srq: Mutex<HashSet<u32>>,
    keys: keys::KeyTables,
    events: Mutex<Option<event_queue::EventReader>>,
    random: Mutex<fastrand::Rng>,
    /// Owns the keys of the event and completion rings.
    own_pd: Id,
    // Tear-down follows the order of the rest.
    records: RecordTable,
    _running: Running,
    /// Tavor has none.
    icm: Option<Icm>,
    pub firmware: Arc<Firmware>,
}

/// Stands for INIT_HCA.
struct Running(Arc<Firmware>);

impl Hca {
    /// Resets the card and brings it up, as far as having no queue yet.
    pub fn start(platform: Arc<dyn Platform>, sizes: &TableSizes) -> Result<Arc<Self>> {
        let model = Model::identify(&*platform)?;
        sizes.check()?;
        reset::soft_reset(&*platform, model)?;
        let firmware = Firmware::load(Arc::clone(&platform), model)?;
        let (firmware_version, latest) =
            (FirmwareVersion::from_reply(&firmware.info), model.latest_firmware());
        if firmware_version < latest {
            tracing::warn!("the card's firmware is {firmware_version}, and the latest is {latest}");
        }

        let reported = firmware.run(&QueryLimits)?;
        let profile = Profile::new(model, &reported, sizes, &firmware.card_memory)?;
        let limits = Limits::new(model, &reported, &profile)?;
        let icm = (!model.is_tavor()).then(|| Icm::new(&firmware, &profile)).transpose()?;
        firmware.run(&InitHca { layout: &profile.init_hca() })?;
        let running = Running(Arc::clone(&firmware));

        let adapter = firmware.run(&QueryAdapter)?;
        let board_id = adapter.board_id_text();
        let board_id = board_id.split(|&byte| byte == 0).next().unwrap_or_default();
        let mut random = fastrand::Rng::with_seed(platform.seed());
        let pds = IdTable::untagged("protection domains", profile.pds.clone());
        Ok(Arc::new(Self {
            model,
            firmware_version,
            board_id: board_id.escape_ascii().to_string(),
            limits,
            doorbells: platform.doorbells(profile.uar)?,
            subscribers: event::Subscribers::default(),
            tasks: Tasks::new(&firmware.interrupt),
            intx_pin: adapter.intx_pin,
            own_pd: pds.allocate()?,
            pds,
            cqs: IdTable::untagged("completion queues", profile.cqs.usable()),
            qps: qp::number_table(&profile, random.fork()),
            keys: keys::KeyTables::new(model, &profile, random.fork()),
            srqs: IdTable::untagged("shared receive queues", profile.srqs.usable()),
            multicast: multicast::MulticastTable::new(&profile),
            done_with_srq: Mutex::default(),
            watches: watches::Watches::default(),
            events: Mutex::default(),
            random: Mutex::new(random),
            records: RecordTable::new(&firmware, &profile),
            profile,
            _running: running,
            icm,
            firmware,
        }))
    }

    pub fn platform(&self) -> &dyn Platform {
        self.firmware.platform()
    }

    /// Makes sure that memory stands behind these entries of `table`.
    fn back(&self, table: &Table, entries: Range<u32>) -> Result<()> {
        self.icm.as_ref().map_or(Ok(()), |icm| icm.back(table, entries))
    }

    pub fn allocate_pd(&self) -> Result<Id> {
        self.firmware.check_health()?;
        self.pds.allocate()
    }

    pub fn random(&self) -> u32 {
        crate::platform::sync::lock(&self.random).u32(..)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.reclaim(&CloseHca);
    }
}

//! The card as a whole: reset, firmware, context memory, resource tables and events.

mod cq;
mod doorbell_records;
mod error_buffer;
mod events;
mod firmware;
mod icm;
mod ids;
mod keys;
mod limits;
mod model;
mod ports;
mod profile;
mod qp;
mod reset;

use std::sync::{Arc, Mutex};

use mthca_abi::card::query::FirmwareInfo;
use mthca_firmware_cmds::commands::{CloseHca, InitHca, QueryAdapter, QueryLimits};

pub use self::cq::HardwareCq;
use self::doorbell_records::RecordTable;
pub use self::events::EventQueue;
pub use self::firmware::Firmware;
use self::icm::Icm;
pub use self::ids::Id;
use self::ids::IdTable;
pub use self::keys::{KeyAccess, MemoryKey};
pub use self::limits::Limits;
pub use self::model::{FirmwareVersion, Model};
use self::profile::Profile;
pub use self::profile::TableSizes;
pub use self::qp::{HardwareQp, QpNumber, QueueShape, WorkQueue};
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
    firmware_info: FirmwareInfo,
    profile: Profile,
    pds: Arc<IdTable>,
    cqs: Arc<IdTable>,
    qps: Arc<IdTable>,
    keys: keys::KeyTables,
    watches: cq::Watches,
    events: Mutex<Option<events::EventReader>>,
    random: Mutex<fastrand::Rng>,
    /// Owns the keys of the event and completion rings.
    own_pd: Id,
    // Tear-down follows the order of the rest.
    records: RecordTable,
    _running: Running,
    icm: Icm,
    pub firmware: Arc<Firmware>,
}

/// Stands for INIT_HCA.
struct Running(Arc<Firmware>);

impl Hca {
    /// Resets the card and brings it up, as far as having no queue yet.
    pub fn start(platform: Arc<dyn Platform>, sizes: &TableSizes) -> Result<Arc<Self>> {
        let model = Model::identify(&*platform)?;
        sizes.check()?;
        reset::soft_reset(&*platform)?;
        let (firmware, firmware_info) = Firmware::load(Arc::clone(&platform))?;

        let reported = firmware.run(&QueryLimits)?;
        let profile = Profile::new(model, &reported, sizes)?;
        let limits = Limits::new(model, &reported, &profile)?;
        let icm = Icm::new(&firmware, &profile)?;
        firmware.run(&InitHca { layout: &profile.init_hca() })?;
        let running = Running(Arc::clone(&firmware));

        let board_id = firmware.run(&QueryAdapter)?.board_id_text();
        let board_id = board_id.split(|&byte| byte == 0).next().unwrap_or_default();
        let mut random = fastrand::Rng::with_seed(platform.seed());
        let pds = IdTable::untagged("protection domains", profile.pds.clone());
        Ok(Arc::new(Self {
            model,
            firmware_version: FirmwareVersion::from_reply(&firmware_info),
            board_id: board_id.escape_ascii().to_string(),
            limits,
            doorbells: platform.doorbells(profile.uar)?,
            firmware_info,
            own_pd: pds.allocate()?,
            pds,
            cqs: IdTable::untagged("completion queues", profile.cqs.usable()),
            qps: qp::number_table(&profile, random.fork()),
            keys: keys::KeyTables::new(&profile, random.fork()),
            watches: cq::Watches::default(),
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

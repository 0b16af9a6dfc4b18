//! The host channel adapter (HCA) as a whole: bring-up, firmware commands, context tables and
//! events.
//!
//! This is the control path's lowest layer, and the only one that issues firmware commands. Start
//! with [`Hca::start`]. Each kind of object has a file, named as in the PRMs: `qp`, `cq`, `srq`,
//! `eq`, `mpt` and `mtt` (memory regions), `mw` (memory windows) and `mcg` (multicast groups).
//!
//! "The PRMs" are Mellanox's programmer's reference manuals, as far as two headers show them:
//! `MT25218_PRM.h` in iPXE, and `MT23108_PRM.h` in iPXE's history (commit 28cefdccc414). A bare
//! citation such as `mpt.page_size` is a structure and a field there. "Tavor" is the MT23108, and
//! the MT25208 in its compatible mode, which keep their tables in memory on the card. The others
//! are "mem-free", and keep them in host memory (ICM).

mod claim;
mod counters;
mod cq;
mod diagnostics;
mod dispatch;
mod doorbell_records;
mod eq;
mod error_buffer;
mod event;
mod firmware;
mod handles;
mod hcr;
mod health;
mod history;
mod icm;
mod ids;
mod key_allocator;
mod limits;
mod mcg;
mod model;
mod mpt;
mod mtt;
mod mw;
mod ports;
mod profile;
mod qp;
mod queue_memory;
mod random;
mod reset;
mod srq;
mod usage;
mod watches;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use mthca_abi::card::query::QueryAdapterOut;
use mthca_firmware_cmds::commands::{CloseHca, InitHca, QueryAdapter, QueryDevLim};
pub use mthca_firmware_cmds::commands::{SpecialQpType, Transition};
use zerocopy::IntoBytes;

pub use self::claim::reopening;
pub use self::cq::HardwareCq;
pub use self::diagnostics::Diagnostics;
use self::doorbell_records::DbTable;
pub use self::eq::EventQueue;
pub use self::error_buffer::PATIENCE as CRASH_PATIENCE;
pub use self::event::{Event, QueuePairEvent, Subscription};
use self::firmware::Firmware;
pub use self::handles::{Counted, HandleKind};
pub use self::history::{Entry, History, Incident, Journal, time_ms};
use self::icm::Icm;
pub use self::ids::Id;
use self::ids::IdTable;
pub use self::limits::Limits;
pub use self::model::{FirmwareVersion, Model};
pub use self::mpt::{HardwareMr, MptAccess, MttPages};
pub use self::mw::HardwareMw;
pub use self::profile::TableSizes;
use self::profile::{Profile, Table};
pub use self::qp::{
    AhAttrs, AltPath, HardwareQp, MigrationState, QpChanges, QpInitAttrs, QpNumber, QpStateMachine,
    RemoteAccess,
};
#[cfg(feature = "raw")]
pub use self::qp::{QueriedPath, QueriedQp};
pub use self::queue_memory::QueueShape;
pub use self::srq::HardwareSrq;
pub use self::usage::{Resources, Usage};
use crate::error::Result;
use crate::platform::{Dma, DmaMemory, Platform, Signal, UarPage};
use crate::wake::WakeQueue;

/// A running card. Every object on the card holds an `Arc<Hca>`, and dropping the last of those
/// shuts the card down.
pub struct Hca {
    pub model: Model,
    pub firmware_version: FirmwareVersion,
    pub board_id: String,
    pub limits: Limits,
    /// The UAR page, through which every queue of this driver rings its doorbells.
    pub doorbells: UarPage,
    pub subscribers: event::Subscribers,
    pub watches: watches::Watches,
    pub spare_signals: watches::SpareSignals,
    pub late_receives: qp::LateReceives,
    pub wake_queue: Arc<WakeQueue>,
    /// The card's own number for its INTx line, from QUERY_ADAPTER.
    intx_pin: u8,
    profile: Profile,
    pds: Arc<IdTable>,
    cqns: Arc<IdTable>,
    qpns: Arc<IdTable>,
    srqns: Arc<IdTable>,
    mcg_table: mcg::McgTable,
    counters: counters::Counters,
    /// The table indices of the QPs that have raised the Last WQE Reached event.
    last_wqe_reached: Mutex<HashSet<u32>>,
    /// For each QP that has an SRQ, the SRQN by QPN.
    srqn_of_qp: Mutex<HashMap<u32, u32>>,
    mr_table: mpt::MrTable,
    /// `None` while no [`EventQueue`] exists.
    eq_reader: Mutex<Option<eq::EqReader>>,
    random: Mutex<fastrand::Rng>,
    /// The diagnostics that are kept nowhere else: QUERY_DEV_LIM's reply, and the last EQE and QP1
    /// CQE.
    diagnostics: Mutex<Diagnostics>,
    /// The protection domain of the memory regions that hold the EQ and the CQs.
    driver_pd: Id,
    // Fields are dropped from top to bottom, so those below give the order of shutdown: unmap the
    // doorbell records, CLOSE_HCA, unmap ICM, and stop firmware.
    db_table: DbTable,
    _close_hca: CloseHcaGuard,
    /// `None` on Tavor.
    icm: Option<Icm>,
    firmware: Arc<Firmware>,
}

/// Exists once INIT_HCA has succeeded, and issues CLOSE_HCA when it is dropped.
struct CloseHcaGuard(Arc<Firmware>);

impl Hca {
    /// Resets the card and brings it up to the point where queues can be created. The commands come
    /// in the order of Linux's `mthca_init_tavor` and `mthca_init_arbel`.
    ///
    /// DMA memory comes from `numa_node` if it can. If a step fails, dropping what the earlier
    /// steps returned undoes them.
    pub fn start(
        platform: Arc<dyn Platform>,
        sizes: &TableSizes,
        numa_node: Option<u32>,
    ) -> Result<Arc<Self>> {
        // 1. Identify the card and check the options, before anything is touched.
        let model = Model::identify(&*platform)?;
        sizes.check()?;

        // 2. Reset the card, and start its firmware.
        reset::soft_reset(&*platform, model)?;
        let firmware = Firmware::load(Arc::clone(&platform), model, numa_node)?;
        let firmware_version = FirmwareVersion::from_reply(&firmware.info);
        warn_of_old_firmware(model, firmware_version);

        // 3. Ask what the card can do, and lay out its context tables accordingly.
        let dev_lim = firmware.run(&QueryDevLim)?;
        let profile = Profile::new(model, &dev_lim, sizes, &firmware.ddr)?;
        let limits = Limits::new(model, &dev_lim, &profile)?;

        // 4. Give a mem-free card host memory for its tables, and tell the card where they are.
        let icm = (!model.is_tavor()).then(|| Icm::new(&firmware, &profile)).transpose()?;
        firmware.run(&InitHca { layout: &profile.init_hca() })?;
        let close_hca = CloseHcaGuard(Arc::clone(&firmware));

        // 5. Ask for the board's ID and its interrupt pin.
        let adapter = firmware.run(&QueryAdapter)?;

        // 6. Map the UAR, and set up the allocators. Memory keys must be unpredictable. Peers see
        // QPNs and PSNs, so those come from another generator than the keys do.
        let mut secret = random::Random::new(platform.seed())?;
        let mut random = secret.fork_public();
        let pds = IdTable::untagged("protection domains", profile.pds.clone());
        Ok(Arc::new(Self {
            model,
            firmware_version,
            board_id: board_id(&adapter),
            counters: counters::Counters::new(limits.ports),
            limits,
            doorbells: platform.map_uar(profile.uar)?,
            subscribers: event::Subscribers::default(),
            late_receives: qp::LateReceives::new(&firmware),
            wake_queue: WakeQueue::new(&firmware.interrupt),
            intx_pin: adapter.inta_pin,
            driver_pd: pds.allocate()?,
            pds,
            cqns: IdTable::untagged("completion queues", profile.cqs.usable()),
            qpns: qp::qpn_table(&profile, random.fork()),
            mr_table: mpt::MrTable::new(&profile, secret),
            srqns: IdTable::untagged("shared receive queues", profile.srqs.usable()),
            mcg_table: mcg::McgTable::new(&profile),
            last_wqe_reached: Mutex::default(),
            srqn_of_qp: Mutex::default(),
            watches: watches::Watches::default(),
            spare_signals: watches::SpareSignals::default(),
            eq_reader: Mutex::default(),
            diagnostics: Mutex::new(Diagnostics {
                query_dev_lim: dev_lim.as_bytes().to_vec(),
                ..Diagnostics::default()
            }),
            random: Mutex::new(random),
            db_table: DbTable::new(&firmware, &profile),
            profile,
            _close_hca: close_hca,
            icm,
            firmware,
        }))
    }

    pub fn platform(&self) -> &dyn Platform {
        self.firmware.platform()
    }

    /// The card's DMA memory, for pinning the application's own.
    pub fn dma(&self) -> &Dma {
        &self.firmware.dma
    }

    /// Allocates zeroed memory that the card can reach, unless the card has failed.
    pub fn allocate(&self, len: usize) -> Result<DmaMemory> {
        self.firmware.allocate(len)
    }

    /// The signal that the service loop sleeps on. The card's interrupt raises it, and so does any
    /// code that has work for the loop.
    pub fn interrupt(&self) -> &Signal {
        &self.firmware.interrupt
    }

    /// Makes sure that host memory is mapped into ICM for these entries of `table`. Tavor has no
    /// ICM, and needs nothing.
    fn map_icm(&self, table: &Table, entries: Range<u32>) -> Result<()> {
        self.icm.as_ref().map_or(Ok(()), |icm| icm.map(table, entries))
    }

    pub fn allocate_pd(&self) -> Result<Id> {
        self.firmware.check_health()?;
        self.pds.allocate()
    }

    /// A random number that need not be secret, such as a starting PSN.
    pub fn random(&self) -> u32 {
        crate::platform::sync::lock(&self.random).u32(..)
    }
}

impl Drop for CloseHcaGuard {
    fn drop(&mut self) {
        self.0.reclaim(&CloseHca);
    }
}

fn warn_of_old_firmware(model: Model, firmware_version: FirmwareVersion) {
    let latest = model.latest_firmware();
    if firmware_version < latest {
        log!(WARN, "the card's firmware is {firmware_version}, and the latest is {latest}");
    }
}

/// The board ID up to its first NUL, with unprintable bytes escaped.
fn board_id(adapter: &QueryAdapterOut) -> String {
    let text = adapter.board_id_text();
    text.split(|&byte| byte == 0).next().unwrap_or_default().escape_ascii().to_string()
}

//! One card, as a state machine.
//!
//! A [`Chip`] never reads a clock and never blocks. The fabric gives it register accesses, packets
//! and two kinds of time. The card's clock (`clock`) paces firmware commands and reset, and the
//! network's time (`now`) paces transport timers.
//!
//! In this module and those below it, "the PRMs" are the headers that Mellanox generated from its
//! programmer's reference manuals, iPXE's `MT25218_PRM.h` (mem-free) and `MT23108_PRM.h` (Tavor). A
//! name such as `mpt.lkey` is a structure and field of theirs. "Tavor" stands for its whole
//! generation, including the MT25208 in compatible mode.
//!
//! The Tavor header is only in iPXE's history (commit 28cefdccc414). Its WQE segments are in
//! `MT23108_PRM_append.h` beside it.

mod boot;
pub(crate) mod config;
mod coverage;
mod cq;
mod db_records;
mod departures;
mod entry_ring;
mod eq;
pub(crate) mod faults;
mod firmware;
mod hcr;
mod icm;
mod junk;
mod late_events;
pub(crate) mod limits;
pub(crate) mod memory;
mod multicast;
mod object_table;
mod port;
mod qp;
mod registers;
mod scheduler;
mod sma;
mod srq;
mod tables;
mod wqe;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use mthca_abi::card::cq::CqContext;
use mthca_abi::card::eq::EventType;
use mthca_abi::card::pci;
use mthca_abi::card::qp::QpContext;

use self::boot::{Boot, BootStage};
use self::config::ConfigSpace;
use self::cq::HwCq;
use self::db_records::DbRecords;
use self::eq::{HwEq, PendingInterrupts};
use self::faults::PlannedFaults;
pub(crate) use self::hcr::CommandFilter;
use self::hcr::HcrState;
use self::late_events::LateEvents;
use self::memory::ChipMemory;
use self::object_table::ObjectTable;
use self::port::HwPort;
use self::qp::HwQp;
use self::registers::HalfDoorbells;
use self::scheduler::QpSchedule;
use self::srq::HwSrq;
use crate::dma::{HostMemory, IommuProt};
use crate::model::CardSpec;
use crate::violation::{Breach, Checked};
use crate::{Reading, Transactions, Usage};

/// How long a `Reading` such as `LateEvents` or `SlowFlush` delays the card.
const DELAY_MICROS: Range<u64> = 20..300;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ChipHealth {
    Working,
    /// Bus mastering was turned off under running firmware. Commands fail and no packet moves.
    BusMasterLost,
    /// The card has had a catastrophic error. Commands never end.
    Failed,
    /// The card is off the bus, and without power.
    Gone,
}

/// Everything in the card that a QP uses. It is kept separate from the table of QPs, so that both
/// can be borrowed at once.
pub(crate) struct ChipCore {
    pub memory: ChipMemory,
    /// The broken rules that the fabric has not collected yet.
    pub breaches: Vec<Breach>,
    pub faults: PlannedFaults,
    /// The network's time.
    pub now: Duration,
    /// Whether the card's peers are in other processes. Its cable is then a socket, and a peer may
    /// not be running when a packet comes for it.
    pub has_distant_peers: bool,
    ports: Vec<HwPort>,
    cqs: ObjectTable<HwCq>,
    eqs: ObjectTable<HwEq>,
    /// The EQN for each event type, as MAP_EQ set it.
    event_map: BTreeMap<u8, u32>,
    interrupts: PendingInterrupts,
    late_events: LateEvents,
    srqs: ObjectTable<HwSrq>,
    db_records: DbRecords,
    schedule: QpSchedule,
    rng: fastrand::Rng,
    /// A reused buffer for the payload of the packet that is being sent.
    payload: Vec<u8>,
}

impl ChipCore {
    fn record_breach(&mut self, result: Checked) {
        self.breaches.extend(result.err());
    }

    /// Makes the writes to a C program's memory that have been held back.
    #[inline(always)]
    pub fn finish_dma(&mut self) {
        if let Err(breach) = self.memory.bus.finish_guarded() {
            self.breaches.push(breach);
        }
    }

    fn takes(&self, reading: Reading) -> bool {
        self.memory.spec.takes(reading)
    }

    /// If the card behaves as `reading` says, draws a delay and returns the network time at which
    /// the delayed action is due.
    fn draw_delay(&mut self, reading: Reading) -> Option<Duration> {
        self.takes(reading).then(|| self.now + Duration::from_micros(self.rng.u64(DELAY_MICROS)))
    }

    fn post_port_events(&mut self) {
        for index in 0..self.ports.len() {
            if let Some(event) = self.ports[index].take_event() {
                self.post_event(event);
            }
        }
    }
}

pub(crate) struct Chip {
    pub config: ConfigSpace,
    pub core: ChipCore,
    node_guid: u64,
    health: ChipHealth,
    /// The time, by the card's clock, during which the last soft reset keeps the card from
    /// answering.
    reset_silence: Range<Duration>,
    /// The catastrophic error buffer, whose address QUERY_FW gives.
    error_buffer: [u8; limits::ERROR_BUFFER_SIZE],
    /// Under `Reading::JunkInErrorBuffer`: when, by the card's clock, firmware clears the junk in
    /// the error buffer. `None` once there is no junk.
    error_buffer_clears: Option<Duration>,
    commands: HcrState,
    half_doorbells: HalfDoorbells,
    boot: Boot,
    qps: ObjectTable<HwQp>,
    /// The QPNs of port 1's QP0 and QP1, as CONF_SPECIAL_QP set them. Port 2's QPNs are each one
    /// higher.
    special_qpns: [Option<u32>; 2],
    /// The stores to UAR pages since the fabric was built.
    doorbells: u64,
    /// The loads from any BAR since the fabric was built.
    register_reads: u64,
}

impl Chip {
    pub fn new(spec: CardSpec, node_guid: u64, seed: u64) -> Self {
        let core = ChipCore {
            memory: ChipMemory::new(spec),
            breaches: Vec::new(),
            faults: PlannedFaults::default(),
            now: Duration::ZERO,
            has_distant_peers: false,
            ports: (1..=spec.model_info().ports)
                .map(|n| HwPort::new(spec.model, n, node_guid))
                .collect(),
            cqs: ObjectTable::default(),
            eqs: ObjectTable::default(),
            event_map: BTreeMap::new(),
            interrupts: PendingInterrupts::default(),
            late_events: LateEvents::default(),
            srqs: ObjectTable::default(),
            db_records: DbRecords::default(),
            schedule: QpSchedule::default(),
            rng: fastrand::Rng::with_seed(seed),
            payload: Vec::new(),
        };
        Self {
            config: ConfigSpace::new(spec),
            core,
            node_guid,
            health: ChipHealth::Working,
            reset_silence: Range::default(),
            error_buffer: [0; _],
            error_buffer_clears: spec.takes(Reading::JunkInErrorBuffer).then_some(Duration::MAX),
            commands: HcrState::default(),
            half_doorbells: HalfDoorbells::default(),
            boot: Boot::default(),
            qps: ObjectTable::default(),
            special_qpns: [None; 2],
            doorbells: 0,
            register_reads: 0,
        }
    }

    pub fn spec(&self) -> CardSpec {
        self.core.memory.spec
    }

    /// Returns to the power-on state. The IOMMU is the host's, and keeps its mappings.
    pub fn restart(&mut self) {
        let fresh = Self::new(self.spec(), self.node_guid, self.core.rng.u64(..));
        let old = std::mem::replace(self, fresh);
        (self.doorbells, self.register_reads) = (old.doorbells, old.register_reads);
        self.core.faults = old.core.faults;
        self.core.breaches = old.core.breaches;
        self.core.now = old.core.now;
        self.core.has_distant_peers = old.core.has_distant_peers;
        self.core.memory.departures = old.core.memory.departures;
        self.core.memory.bus = old.core.memory.bus;
        self.core.memory.bus.ddr = None;
        self.follow_bus_master();
    }

    /// Does what the host does when the card's owner goes: turns off bus mastering and MSI-X, and
    /// empties the IOMMU. The card is not reset.
    pub fn disconnect(&mut self) {
        let command = self.config.read_u16(pci::config::COMMAND) & !pci::command::BUS_MASTER;
        self.config.write(pci::config::COMMAND, &command.to_le_bytes());
        self.config.write(self.spec().msix_control(), &[0; 2]);
        self.follow_bus_master();
        self.core.memory.bus.unmap(0..u64::MAX);
    }

    /// Adds a mapping to the IOMMU. Returns false if it would overlap another.
    pub fn map(&mut self, range: Range<u64>, memory: HostMemory, prot: IommuProt) -> bool {
        if self.core.memory.bus.overlapping(range.clone()).next().is_some() {
            return false;
        }
        self.core.record_breach(self.require_outside_ddr(&range));
        self.core.memory.bus.map(range.start, memory, prot);
        true
    }

    /// Takes the mappings in `range` out of the IOMMU. It is a violation if the card still owns any
    /// of that memory.
    pub fn unmap(&mut self, range: Range<u64>) {
        let active = self.config.bus_master() && self.health != ChipHealth::BusMasterLost;
        if active && (self.boot.owns(&range) || self.core.memory.owns(&range)) {
            let Range { start, end } = range;
            self.core.breaches.push(breach!(UnmappedWhileOwned, "{start:#x} to {end:#x}"));
        }
        self.core.memory.bus.unmap(range);
    }

    pub fn set_present(&mut self, present: bool) {
        if present == (self.health == ChipHealth::Gone) {
            self.restart();
            self.health = if present { ChipHealth::Working } else { ChipHealth::Gone };
        }
    }

    pub fn raise_fatal_error(&mut self) {
        if self.health == ChipHealth::Gone {
            return;
        }
        self.health = ChipHealth::Failed;
        self.abandon_commands();
        self.error_buffer_clears = None;
        self.core.rng.fill(&mut self.error_buffer);
        // The first byte gives the type of error, and 0 is an internal error (Linux's
        // `handle_catas`).
        self.error_buffer[..4].copy_from_slice(&[0, 0, 0, 1]);
        self.core.ports.iter_mut().for_each(HwPort::close_ib);
        // On Tavor, the EQ that this event is mapped to interrupts but stays empty (illumos's
        // `tavor_eq_init_all`).
        if self.spec().is_tavor()
            && let Some(&eq) = self.core.event_map.get(&EventType::LocalCatasError.0)
        {
            self.core.interrupt_without_event(eq);
        }
    }

    /// Takes the MSI-X vectors raised since the last call, as bits. They are lost if MSI-X or bus
    /// mastering is off.
    pub fn take_interrupts(&mut self) -> u32 {
        let raised = std::mem::take(&mut self.core.interrupts.msix_vectors);
        if raised != 0 && self.config.msix_enabled() && self.config.bus_master() {
            raised
        } else {
            0
        }
    }

    /// Updates the interrupt bit of the PCI status register, and returns whether the INTx pin is
    /// driven.
    pub fn update_intx(&mut self) -> bool {
        self.config.drive_intx(self.core.interrupts.intx)
    }

    /// Whether port `number` exists, and would bring up a link if something answered.
    pub fn is_training(&self, number: u8) -> bool {
        self.core.ports.get(usize::from(number) - 1).is_some_and(|port| port.is_training())
    }

    pub fn set_link_up(&mut self, number: u8, up: bool) {
        if let Some(port) = self.core.ports.get_mut(usize::from(number) - 1) {
            port.set_link_up(up);
        }
        if self.health == ChipHealth::Working {
            self.core.post_port_events();
        }
    }

    pub fn usage(&self) -> Usage {
        let memory = &self.core.memory;
        let mappings = || memory.bus.overlapping(0..u64::MAX);
        Usage {
            dma_mappings: mappings().count(),
            pinned_bytes: mappings().map(|extent| extent.end - extent.start).sum(),
            context_bytes: memory.icm.mapped_bytes(),
            queue_pairs: self.qps.count(),
            shared_receive_queues: self.core.srqs.count(),
            completion_queues: self.core.cqs.count(),
            event_queues: self.core.eqs.count(),
            memory_keys: memory.mpt_count(),
            firmware_loaded: self.boot.stage != BootStage::Booted,
        }
    }

    pub fn transactions(&self) -> Transactions {
        let Self { doorbells, register_reads, .. } = *self;
        Transactions { doorbells, register_reads, dma_reads: self.core.memory.bus.read_count.get() }
    }

    pub fn qp_context(&self, qpn: u32) -> Option<QpContext> {
        self.qps.get(self.core.memory.tables.qps.index(qpn)).map(HwQp::snapshot)
    }

    pub fn cq_context(&self, cqn: u32) -> Option<CqContext> {
        self.core.cqs.get(self.core.memory.tables.cqs.index(cqn)).map(HwCq::snapshot)
    }

    pub fn srq_context(&self, srqn: u32) -> Option<Vec<u8>> {
        self.core.query_srq(srqn).ok().map(Vec::from)
    }

    pub fn doorbell_record(&self, uar: u32, index: u32) -> Option<[u8; 8]> {
        let memory = &self.core.memory;
        let extent = memory.tables.db_record(uar, index).ok()?;
        memory.bus.uncounted(|| memory.load(extent.start)).ok()
    }
}

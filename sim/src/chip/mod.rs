//! One card, as a state machine.
//!
//! It never reads a clock and never blocks. Its driver gives it register accesses, packets and two
//! kinds of time: `clock` paces commands and reset, and the network's time paces transport timers.

mod boot;
pub(crate) mod config;
mod cq;
mod eq;
pub(crate) mod faults;
mod firmware;
mod hcr;
mod icm;
pub(crate) mod limits;
pub(crate) mod memory;
mod multicast;
mod port;
mod qp;
mod records;
mod registers;
mod ring;
mod scheduler;
mod slots;
mod sma;
mod srq;
mod tables;
mod wqe;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use mthca_abi::card::cq::CqContext;
use mthca_abi::card::pci;
use mthca_abi::card::qp::QpContext;

use self::boot::{Boot, Stage};
use self::config::ConfigSpace;
use self::cq::CompletionQueue;
use self::eq::{EventQueue, Interrupts};
use self::faults::Faults;
use self::hcr::Commands;
use self::memory::Memory;
use self::port::Port;
use self::qp::QueuePair;
use self::records::Records;
use self::scheduler::Schedule;
use self::slots::Slots;
use self::srq::SharedQueue;
use crate::dma::HostMemory;
use crate::model::Spec;
use crate::violation::{Breach, Checked};
use crate::{Transactions, Usage};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Working,
    /// Bus mastering was turned off under running firmware. Commands fail and no packet moves.
    CutOff,
    /// After a catastrophic error. Commands never end.
    Failed,
    /// Off the bus, and without power.
    Gone,
}

/// The parts of the card that queue pairs use.
pub(crate) struct Core {
    pub memory: Memory,
    /// Broken rules that have not been collected yet.
    pub breaches: Vec<Breach>,
    pub faults: Faults,
    /// The network's time.
    pub now: Duration,
    ports: Vec<Port>,
    cqs: Slots<CompletionQueue>,
    eqs: Slots<EventQueue>,
    /// The event queue for each type of event.
    event_routes: BTreeMap<u8, u32>,
    interrupts: Interrupts,
    srqs: Slots<SharedQueue>,
    records: Records,
    schedule: Schedule,
    rng: fastrand::Rng,
    /// Holds one packet's payload on its way out.
    payload: Vec<u8>,
}

impl Core {
    fn note(&mut self, result: Checked) {
        self.breaches.extend(result.err());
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
    pub core: Core,
    node_guid: u64,
    health: Health,
    /// When, by the card's clock, the last soft reset began and ended.
    silence: Range<Duration>,
    error_buffer: [u8; limits::ERROR_BUFFER_SIZE],
    commands: Commands,
    boot: Boot,
    qps: Slots<QueuePair>,
    /// The numbers of port 1's QP0 and QP1. Port 2's follow them.
    special_qps: [Option<u32>; 2],
    /// Since the fabric was built.
    doorbells: u64,
    register_reads: u64,
}

impl Chip {
    pub fn new(spec: Spec, node_guid: u64, seed: u64) -> Self {
        let core = Core {
            memory: Memory::new(spec),
            breaches: Vec::new(),
            faults: Faults::default(),
            now: Duration::ZERO,
            ports: (1..=spec.figures().ports)
                .map(|n| Port::new(spec.model, n, node_guid))
                .collect(),
            cqs: Slots::default(),
            eqs: Slots::default(),
            event_routes: BTreeMap::new(),
            interrupts: Interrupts::default(),
            srqs: Slots::default(),
            records: Records::default(),
            schedule: Schedule::default(),
            rng: fastrand::Rng::with_seed(seed),
            payload: Vec::new(),
        };
        Self {
            config: ConfigSpace::new(spec),
            core,
            node_guid,
            health: Health::Working,
            silence: Range::default(),
            error_buffer: [0; _],
            commands: Commands::default(),
            boot: Boot::default(),
            qps: Slots::default(),
            special_qps: [None; 2],
            doorbells: 0,
            register_reads: 0,
        }
    }

    pub fn spec(&self) -> Spec {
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
        self.core.memory.bus = old.core.memory.bus;
        self.core.memory.bus.card_memory = None;
        self.follow_bus_master();
    }

    /// What the host does when the card's owner goes. The card is not reset.
    pub fn disconnect(&mut self) {
        let command = self.config.word(pci::config::COMMAND) & !pci::command::BUS_MASTER;
        self.config.write(pci::config::COMMAND, &command.to_le_bytes());
        self.config.write(self.spec().msix_control(), &[0; 2]);
        self.follow_bus_master();
        self.core.memory.bus.unmap(0..u64::MAX);
    }

    /// Adds a mapping to the IOMMU. Returns false if it would overlap another.
    pub fn map(&mut self, range: Range<u64>, memory: HostMemory, writable: bool) -> bool {
        if self.core.memory.bus.overlapping(range.clone()).next().is_some() {
            return false;
        }
        self.core.note(self.require_outside_card(&range));
        self.core.memory.bus.map(range.start, memory, writable);
        true
    }

    /// Takes mappings out of the IOMMU.
    pub fn unmap(&mut self, range: Range<u64>) {
        let active = self.config.bus_master() && self.health != Health::CutOff;
        if active && (self.boot.owns(&range) || self.core.memory.owns(&range)) {
            let Range { start, end } = range;
            self.core.breaches.push(breach!(UnmappedWhileOwned, "{start:#x} to {end:#x}"));
        }
        self.core.memory.bus.unmap(range);
    }

    pub fn set_present(&mut self, present: bool) {
        if present == (self.health == Health::Gone) {
            self.restart();
            self.health = if present { Health::Working } else { Health::Gone };
        }
    }

    pub fn raise_fatal_error(&mut self) {
        if self.health == Health::Gone {
            return;
        }
        self.health = Health::Failed;
        self.abandon_commands();
        self.core.rng.fill(&mut self.error_buffer);
        // The first byte gives the kind of error, and 0 is an internal one.
        self.error_buffer[..4].copy_from_slice(&[0, 0, 0, 1]);
        self.core.ports.iter_mut().for_each(Port::close);
    }

    /// The MSI-X vectors raised since the last call, as bits. With MSI-X off they are lost.
    pub fn take_interrupts(&mut self) -> u32 {
        let raised = std::mem::take(&mut self.core.interrupts.vectors);
        if raised != 0 && self.config.msix_enabled() && self.config.bus_master() {
            raised
        } else {
            0
        }
    }

    /// Whether the INTx pin is driven.
    pub fn intx(&mut self) -> bool {
        self.config.drive_intx(self.core.interrupts.pin)
    }

    /// Whether port `number` exists, and would bring up a link if something answered.
    pub fn is_training(&self, number: u8) -> bool {
        self.core.ports.get(usize::from(number) - 1).is_some_and(|port| port.is_training())
    }

    pub fn set_link(&mut self, number: u8, up: bool) {
        if let Some(port) = self.core.ports.get_mut(usize::from(number) - 1) {
            port.set_link(up);
        }
        if self.health == Health::Working {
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
            memory_keys: memory.region_count(),
            firmware_loaded: self.boot.stage != Stage::Booted,
        }
    }

    pub fn transactions(&self) -> Transactions {
        let Self { doorbells, register_reads, .. } = *self;
        Transactions { doorbells, register_reads, dma_reads: self.core.memory.bus.reads.get() }
    }

    pub fn qp_context(&self, number: u32) -> Option<QpContext> {
        self.qps.get(self.core.memory.tables.qps.index(number)).map(QueuePair::snapshot)
    }

    pub fn cq_context(&self, number: u32) -> Option<CqContext> {
        self.core.cqs.get(self.core.memory.tables.cqs.index(number)).map(CompletionQueue::snapshot)
    }

    pub fn srq_context(&self, number: u32) -> Option<Vec<u8>> {
        self.core.query_srq(number).ok().map(Vec::from)
    }

    pub fn doorbell_record(&self, uar: u32, index: u32) -> Option<[u8; 8]> {
        let memory = &self.core.memory;
        let extent = memory.tables.record(uar, index).ok()?;
        memory.bus.uncounted(|| memory.load(extent.start)).ok()
    }
}

//! Everything that the simulation consists of, advanced one round at a time.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::capture::Capture;
use crate::Violation;
use crate::chip::Chip;
use crate::dma::HostMemory;
use crate::model::Spec;
use crate::packet::Outbox;

const MAX_VIOLATIONS: usize = 1000;
/// The first card's node GUID, under Mellanox's OUI, and the distance to the next card's.
const FIRST_GUID: u64 = 0x0002_c902_0000_0100;
const GUID_STEP: u64 = 0x100;

/// How long it takes a card with work waiting to get to it.
const ROUND_NANOS: std::ops::Range<u64> = 300..3000;

pub(super) type Hook = Arc<dyn Fn() + Send + Sync>;
type Filter = Box<dyn FnMut(&[u8]) -> bool + Send>;

/// A card, and the host's side of it.
pub(crate) struct Slot {
    pub chip: Chip,
    /// An eventfd for each MSI-X vector that has one.
    pub vectors: Vec<Option<OwnedFd>>,
    pub intx: Option<OwnedFd>,
    /// The host masks INTx at each delivery.
    pub intx_masked: bool,
    pub(super) seed: u64,
    pub(super) attached: bool,
    pub(super) hook: Option<Hook>,
    /// It has raised an interrupt since its hook last ran.
    pub(super) interrupted: bool,
    pub(super) plain_doorbells: Option<HostMemory>,
    /// The time by which commands and resets go.
    pub clock: Duration,
}

pub(super) struct World {
    pub slots: Vec<Slot>,
    /// Whether each port is cabled to the same port of the other card.
    pub plugged: [bool; 2],
    pub filter: Option<Filter>,
    pub capture: Option<Capture>,
    pub violations: Vec<Violation>,
    /// The network's time, by which transport timers go.
    pub now: Duration,
    outbox: Outbox,
    rng: fastrand::Rng,
}

impl World {
    pub fn new(specs: &[Spec], seed: u64, capture: Option<Capture>) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let slot = |(&spec, index)| Slot {
            chip: Chip::new(spec, FIRST_GUID + GUID_STEP * index, rng.u64(..)),
            vectors: Vec::new(),
            intx: None,
            intx_masked: false,
            seed: rng.u64(..),
            attached: false,
            hook: None,
            interrupted: false,
            plain_doorbells: None,
            clock: Duration::ZERO,
        };
        Self {
            slots: specs.iter().zip(0u64..).map(slot).collect(),
            plugged: [true, false],
            filter: None,
            capture,
            violations: Vec::new(),
            now: Duration::ZERO,
            outbox: Outbox::default(),
            rng,
        }
    }

    pub fn set_now(&mut self, now: Duration) {
        self.now = now;
        self.slots.iter_mut().for_each(|slot| slot.chip.core.now = now);
    }

    pub fn is_busy(&self) -> bool {
        self.slots.iter().any(|slot| slot.chip.is_busy())
    }

    pub fn round_time(&mut self) -> Duration {
        Duration::from_nanos(self.rng.u64(ROUND_NANOS))
    }

    /// How long until a timer runs out or a command ends. Polled commands count only if `polled`.
    pub fn next_wake(&self, polled: bool) -> Option<Duration> {
        let waits = self.slots.iter().flat_map(|Slot { chip, clock, .. }| {
            let command = chip.next_command_due(polled).map(|due| due.saturating_sub(*clock));
            command.into_iter().chain(chip.next_timer().map(|due| due.saturating_sub(self.now)))
        });
        waits.min()
    }

    /// Gives each card a turn, and delivers what it sends.
    pub fn round(&mut self) {
        for sender in 0..self.slots.len() {
            let slot = &mut self.slots[sender];
            slot.chip.run_commands(slot.clock);
            slot.chip.take_turn(&mut self.outbox);
            for (route, packet) in self.outbox.iter() {
                let mut receiver = sender;
                if !route.loopback {
                    self.slots[sender].chip.count_sent(route.port, packet);
                    if let Some(capture) = &mut self.capture {
                        capture.record(self.now, sender, packet);
                    }
                    if self.filter.as_mut().is_some_and(|loses| loses(packet)) {
                        continue;
                    }
                    // Only a cabled port has a link, and only a port with a link sends.
                    receiver ^= 1;
                }
                if let Some(slot) = self.slots.get_mut(receiver) {
                    slot.chip.receive(route, packet);
                }
            }
            self.outbox.clear();
        }
        self.settle();
    }

    /// Carries out what the last access or round led to: link changes, interrupts and reports.
    pub fn settle(&mut self) {
        for (port, plugged) in (1..).zip(self.plugged) {
            // Twice, as a link that is to train again must first go down at both ends.
            for _ in 0..2 {
                let trained = self.slots.iter().filter(|slot| slot.chip.is_training(port)).count();
                let up = plugged && trained == 2;
                self.slots.iter_mut().for_each(|slot| slot.chip.set_link(port, up));
                if up || !plugged {
                    break;
                }
            }
        }
        for (index, slot) in self.slots.iter_mut().enumerate() {
            slot.deliver_interrupts();
            for breach in slot.chip.core.breaches.drain(..) {
                if self.violations.len() < MAX_VIOLATIONS {
                    let violation = Violation::new(index, breach);
                    tracing::debug!(%violation);
                    self.violations.push(violation);
                }
            }
        }
    }
}

impl Slot {
    pub fn forget_interrupts(&mut self) {
        self.vectors.clear();
        (self.intx, self.intx_masked) = (None, false);
    }

    fn deliver_interrupts(&mut self) {
        let raised = self.chip.take_interrupts();
        let pin = self.chip.intx() && !self.intx_masked && self.intx.is_some();
        if raised == 0 && !pin {
            return;
        }
        self.intx_masked |= pin;
        let vectors = (0..u32::BITS).zip(&self.vectors).filter(|(bit, _)| raised >> bit & 1 != 0);
        for eventfd in
            vectors.map(|(_, eventfd)| eventfd).chain(pin.then_some(&self.intx)).flatten()
        {
            self.interrupted = true;
            if let Err(error) = rustix::io::write(eventfd, &1u64.to_ne_bytes()) {
                tracing::warn!(%error, "an interrupt could not be delivered");
            }
        }
    }
}

//! Everything that the simulation consists of, advanced one round at a time.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::cables::{Cable, CableError, Cables, Node, Socket};
use super::capture::Capture;
use super::faults::{Fate, Held, Interceptor};
use crate::Violation;
use crate::chip::Chip;
use crate::chip::faults::flip_a_bit;
use crate::dma::HostMemory;
use crate::model::Spec;
use crate::packet::{Outbox, Packet, Route};
use crate::switch::Switch;

const MAX_VIOLATIONS: usize = 1000;
/// The first card's node GUID, under Mellanox's OUI, and the distance to the next card's.
const FIRST_GUID: u64 = 0x0002_c902_0000_0100;
const GUID_STEP: u64 = 0x100;
const SWITCH_GUID: u64 = 0x0002_c902_0001_0000;

/// How long it takes a card with work waiting to get to it.
const ROUND_NANOS: std::ops::Range<u64> = 300..3000;

pub(super) type Hook = Arc<dyn Fn() + Send + Sync>;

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
    pub cables: Cables,
    pub interceptor: Option<Interceptor>,
    pub capture: Option<Capture>,
    pub violations: Vec<Violation>,
    /// The network's time, by which transport timers go.
    pub now: Duration,
    /// It does nothing unless cables lead to it.
    switch: Switch,
    /// Only the host, a command or a packet to the switch can change one.
    pub links_may_change: bool,
    held: Held,
    outbox: Outbox,
    /// The copies that the switch has made of one packet.
    relayed: Outbox,
    pub rng: fastrand::Rng,
}

impl World {
    pub fn new(specs: &[Spec], cables: Cables, seed: u64, capture: Option<Capture>) -> Self {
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
            cables,
            interceptor: None,
            capture,
            violations: Vec::new(),
            now: Duration::ZERO,
            switch: Switch::new(SWITCH_GUID),
            links_may_change: true,
            held: Held::default(),
            outbox: Outbox::default(),
            relayed: Outbox::default(),
            rng,
        }
    }

    pub fn set_now(&mut self, now: Duration) {
        self.now = now;
        self.slots.iter_mut().for_each(|slot| slot.chip.core.now = now);
    }

    pub fn is_busy(&self) -> bool {
        self.switch.is_busy() || self.slots.iter().any(|slot| slot.chip.is_busy())
    }

    pub fn round_time(&mut self) -> Duration {
        Duration::from_nanos(self.rng.u64(ROUND_NANOS))
    }

    /// How long until a timer runs out or a command ends. Polled commands count only if `polled`.
    pub fn next_wake(&self, polled: bool) -> Option<Duration> {
        let (mut command, mut timer) = (Duration::MAX, Duration::MAX);
        let mut consider = |due: Option<Duration>| timer = due.map_or(timer, |due| due.min(timer));
        consider(self.held.next_due());
        consider(self.switch.next_timer());
        for Slot { chip, clock, .. } in &self.slots {
            consider(chip.next_timer());
            if let Some(due) = chip.next_command_due(polled) {
                command = command.min(due.saturating_sub(*clock));
            }
        }
        let wait = if timer == Duration::MAX { timer } else { timer.saturating_sub(self.now) };
        Some(wait.min(command)).filter(|&wait| wait < Duration::MAX)
    }

    /// Gives each node a turn, and delivers what it sends.
    pub fn round(&mut self) {
        while let Some((to, packet)) = self.held.pop_due(self.now) {
            self.arrive(to, &packet);
        }
        let mut outbox = std::mem::take(&mut self.outbox);
        for card in 0..self.slots.len() {
            let slot = &mut self.slots[card];
            self.links_may_change |= slot.chip.next_command_due(true).is_some();
            slot.chip.run_commands(slot.clock);
            slot.chip.take_turn(&mut outbox);
            for (route, packet) in outbox.iter() {
                let chip = &mut self.slots[card].chip;
                if route.loopback {
                    chip.receive(route, packet);
                } else {
                    chip.count_sent(route.port, packet);
                    self.launch(Socket::on_card(card, route.port), packet);
                }
            }
            outbox.clear();
        }
        self.switch.take_turn(self.now, &mut outbox);
        for (Route { port, .. }, packet) in outbox.iter() {
            self.launch(Socket { node: Node::Switch, port }, packet);
        }
        outbox.clear();
        self.outbox = outbox;
        self.settle();
    }

    /// Puts a new packet on a cable.
    fn launch(&mut self, from: Socket, packet: &[u8]) {
        let Some(to) = self.cables.far_end(from) else { return };
        self.record(from, packet);
        let fate = self.interceptor.as_mut().map_or(Fate::Deliver, |decide| decide(packet));
        if let Fate::Delay(delay) | Fate::Repeat(delay) = fate {
            self.held.push(self.now.saturating_add(delay), to, packet);
        }
        if let Fate::Deliver | Fate::Repeat(_) = fate {
            self.arrive(to, packet);
        }
        if fate == Fate::Corrupt {
            let mut damaged = packet.to_vec();
            flip_a_bit(&mut damaged, &mut self.rng);
            self.arrive(to, &damaged);
        }
    }

    /// Adds the CRCs to `body`, and has it reach a card in the next round.
    pub fn inject(&mut self, card: usize, port: u8, body: &[u8]) -> Result<(), CableError> {
        let to = Socket::on_card(card, port);
        let from = self.cables.far_end(to).ok_or(CableError::Missing { card, port })?;
        let mut packet = Vec::new();
        Packet::parse_body(body).map_err(|_| CableError::MalformedPacket)?.emit(&mut packet);
        self.record(from, &packet);
        self.held.push(self.now, to, &packet);
        Ok(())
    }

    fn record(&mut self, from: Socket, packet: &[u8]) {
        let sender = match from.node {
            Node::Card(card) => card,
            Node::Switch => self.slots.len(),
        };
        if let Some(capture) = &mut self.capture {
            capture.record(self.now, sender, packet);
        }
    }

    fn arrive(&mut self, Socket { node, port }: Socket, packet: &[u8]) {
        match node {
            Node::Card(card) => {
                self.slots[card].chip.receive(Route { port, loopback: false }, packet);
            }
            Node::Switch => {
                self.links_may_change = true;
                let mut relayed = std::mem::take(&mut self.relayed);
                self.switch.receive(port, packet, &mut relayed);
                for (Route { port, .. }, copy) in relayed.iter() {
                    if let Some(card) = self.cables.far_end(Socket { node, port }) {
                        self.arrive(card, copy);
                    }
                }
                relayed.clear();
                self.relayed = relayed;
            }
        }
    }

    fn is_training(&self, Socket { node, port }: Socket) -> bool {
        match node {
            Node::Card(card) => self.slots[card].chip.is_training(port),
            Node::Switch => self.switch.is_training(port),
        }
    }

    fn set_link(&mut self, Socket { node, port }: Socket, up: bool) {
        match node {
            Node::Card(card) => self.slots[card].chip.set_link(port, up),
            Node::Switch => self.switch.set_link(port, up),
        }
    }

    fn train(&mut self, Cable { ends, plugged }: Cable) {
        // Twice, as a link that is to train again must first go down at both ends.
        for _ in 0..2 {
            let up = plugged && ends.iter().all(|&end| self.is_training(end));
            ends.into_iter().for_each(|end| self.set_link(end, up));
            if up || !plugged {
                break;
            }
        }
    }

    /// Carries out what the last access or round led to: link changes, interrupts and reports.
    pub fn settle(&mut self) {
        if std::mem::take(&mut self.links_may_change) {
            (0..self.cables.0.len()).for_each(|index| self.train(self.cables.0[index]));
        }
        for (index, slot) in self.slots.iter_mut().enumerate() {
            slot.deliver_interrupts();
            if slot.chip.core.breaches.is_empty() {
                continue;
            }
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

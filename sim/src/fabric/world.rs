//! The whole state of the simulation: cards, cables and the switch. It advances in rounds, in each
//! of which every node gets one turn to send.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::cables::{Cable, CableEnd, CableError, Cables, NodeId};
use super::capture::Capture;
use super::faults::{DelayedPacket, DelayedPackets, Fate, Interceptor};
use super::sockets::SocketCables;
use crate::Violation;
use crate::chip::faults::flip_a_bit;
use crate::chip::{Chip, CommandFilter};
use crate::dma::HostMemory;
use crate::model::CardSpec;
use crate::packet::{Outbox, Packet, PortRoute, with_vcrc};
use crate::switch::SimSwitch;

pub(super) const MAX_VIOLATIONS: usize = 1000;
/// The first card's node GUID, under Mellanox's OUI.
pub(super) const FIRST_GUID: u64 = 0x0002_c902_0000_0100;
/// The distance from one card's node GUID to the next card's.
pub(super) const GUID_STEP: u64 = 0x100;
const SWITCH_GUID: u64 = 0x0002_c902_0001_0000;

/// The network time that one round takes, which is how long waiting work is delayed.
const ROUND_NANOS: std::ops::Range<u64> = 300..3000;

/// Stands in for a driver's service thread in a stepped fabric.
pub(crate) type ServiceHook = Arc<dyn Fn() + Send + Sync>;

/// A card, and the state that the host keeps for it.
pub(crate) struct PciSlot {
    pub chip: Chip,
    /// An eventfd for each MSI-X vector that has one.
    pub msix_eventfds: Vec<Option<OwnedFd>>,
    pub intx_eventfd: Option<OwnedFd>,
    /// Whether the host has masked INTx, as it does at each delivery.
    pub intx_masked: bool,
    /// The eventfd by which the host asks the driver to close the card.
    pub(super) request_eventfd: Option<OwnedFd>,
    /// The seed for the driver's own random choices.
    pub(super) seed: u64,
    /// Whether the card has an owner.
    pub(super) attached: bool,
    pub(super) hook: Option<ServiceHook>,
    /// Whether an interrupt has been signalled since the service hook last ran.
    pub(super) interrupted: bool,
    /// The memory that stands in for the UAR BAR, if the fabric was built with
    /// `FabricBuilder::plain_doorbells`.
    pub(super) plain_doorbells: Option<HostMemory>,
    /// The card's clock, which paces firmware commands and resets.
    pub clock: Duration,
}

pub(super) struct World {
    pub slots: Vec<PciSlot>,
    pub cables: Cables,
    pub sockets: SocketCables,
    pub interceptor: Option<Interceptor>,
    pub capture: Option<Capture>,
    pub violations: Vec<Violation>,
    /// The network's time, which paces transport timers.
    pub now: Duration,
    /// The switch always exists, but is idle unless cables lead to it.
    pub switch: SimSwitch,
    /// Whether [`settle`](Self::settle) must train the links again. Only the host, a firmware
    /// command or a packet to the switch can change a link.
    pub links_may_change: bool,
    delayed: DelayedPackets,
    outbox: Outbox,
    /// The copies that the switch has made of one packet.
    relayed: Outbox,
    pub rng: fastrand::Rng,
}

impl World {
    pub fn new(
        specs: &[CardSpec],
        first_guid: u64,
        cables: Cables,
        seed: u64,
        capture: Option<Capture>,
    ) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let slot = |(&spec, index)| PciSlot {
            chip: Chip::new(spec, first_guid + GUID_STEP * index, rng.u64(..)),
            msix_eventfds: Vec::new(),
            intx_eventfd: None,
            intx_masked: false,
            request_eventfd: None,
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
            sockets: SocketCables::default(),
            interceptor: None,
            capture,
            violations: Vec::new(),
            now: Duration::ZERO,
            switch: SimSwitch::new(SWITCH_GUID),
            links_may_change: true,
            delayed: DelayedPackets::default(),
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
        self.switch.is_busy()
            || self.slots.iter().any(|slot| slot.chip.is_busy()) && !self.sockets.hold_the_card()
    }

    pub fn draw_round_time(&mut self) -> Duration {
        Duration::from_nanos(self.rng.u64(ROUND_NANOS))
    }

    /// How long until a timer runs out, a delayed packet is due, or a command that passes `filter`
    /// ends.
    pub fn next_wake(&self, filter: CommandFilter) -> Option<Duration> {
        let (mut command, mut timer) = (Duration::MAX, Duration::MAX);
        let mut consider = |due: Option<Duration>| timer = due.map_or(timer, |due| due.min(timer));
        consider(self.delayed.next_due());
        consider(self.switch.next_timer());
        for PciSlot { chip, clock, .. } in &self.slots {
            consider(chip.next_timer().filter(|_| !self.sockets.hold_the_card()));
            if let Some(due) = chip.next_command_due(filter) {
                command = command.min(due.saturating_sub(*clock));
            }
        }
        let wait = if timer == Duration::MAX { timer } else { timer.saturating_sub(self.now) };
        Some(wait.min(command)).filter(|&wait| wait < Duration::MAX)
    }

    /// Gives each node a turn, and delivers what it sends.
    pub fn run_round(&mut self) {
        while let Some(DelayedPacket { to, bytes }) = self.delayed.pop_due(self.now) {
            self.deliver(to, &bytes);
        }
        let mut outbox = std::mem::take(&mut self.outbox);
        for card in 0..self.slots.len() {
            let slot = &mut self.slots[card];
            self.links_may_change |= slot.chip.next_command_due(CommandFilter::All).is_some();
            slot.chip.run_commands(slot.clock);
            if !self.sockets.hold_the_card() {
                slot.chip.take_turn(&mut outbox);
            }
            for (route, packet) in outbox.iter() {
                let chip = &mut self.slots[card].chip;
                if route.loopback {
                    chip.receive(route, packet);
                } else {
                    chip.count_sent(route.port, packet);
                    self.transmit(CableEnd::on_card(card, route.port), packet);
                }
            }
            outbox.clear();
        }
        self.switch.take_turn(self.now, &mut outbox);
        for (PortRoute { port, .. }, packet) in outbox.iter() {
            self.transmit(CableEnd { node: NodeId::SimSwitch, port }, packet);
        }
        outbox.clear();
        self.outbox = outbox;
        self.settle();
    }

    /// Puts a new packet on a cable, where it is captured and meets its fate.
    fn transmit(&mut self, from: CableEnd, packet: &[u8]) {
        let Some(to) = self.cables.far_end(from) else { return };
        self.capture_packet(from, packet);
        let fate = self.interceptor.as_mut().map_or(Fate::Deliver, |decide| decide(packet));
        if let Fate::Delay(delay) | Fate::Repeat(delay) = fate {
            self.delayed.push(self.now.saturating_add(delay), to, packet);
        }
        if let Fate::Deliver | Fate::Repeat(_) = fate {
            self.deliver(to, packet);
        }
        if fate == Fate::Corrupt {
            let mut damaged = packet.to_vec();
            flip_a_bit(&mut damaged, &mut self.rng);
            self.deliver(to, &damaged);
        }
    }

    /// Adds the CRCs to `body`, and queues the packet to reach a card in the next round.
    pub fn inject(&mut self, card: usize, port: u8, body: &[u8]) -> Result<(), CableError> {
        let to = CableEnd::on_card(card, port);
        let from = self.cables.far_end(to).ok_or(CableError::Missing { card, port })?;
        let mut packet = Vec::new();
        Packet::parse_body(body).map_err(|_| CableError::MalformedPacket)?.emit(&mut packet);
        self.capture_packet(from, &packet);
        self.delayed.push(self.now, to, &packet);
        Ok(())
    }

    pub fn capture_packet(&mut self, from: CableEnd, packet: &[u8]) {
        let sender = match from.node {
            NodeId::Card(card) => card,
            NodeId::SimSwitch => self.slots.len(),
            NodeId::Socket(index) => self.slots.len() + 1 + index,
        };
        if let Some(capture) = &mut self.capture {
            let completed = self.switch.joins_processes.then(|| with_vcrc(packet));
            capture.record(self.now, sender, completed.as_deref().unwrap_or(packet));
        }
    }

    pub fn deliver(&mut self, CableEnd { node, port }: CableEnd, packet: &[u8]) {
        match node {
            NodeId::Card(card) => {
                self.slots[card].chip.receive(PortRoute { port, loopback: false }, packet);
            }
            NodeId::SimSwitch => {
                self.links_may_change = true;
                let mut relayed = std::mem::take(&mut self.relayed);
                self.switch.receive(port, packet, &mut relayed);
                for (PortRoute { port, .. }, copy) in relayed.iter() {
                    if let Some(card) = self.cables.far_end(CableEnd { node, port }) {
                        self.deliver(card, copy);
                    }
                }
                relayed.clear();
                self.relayed = relayed;
            }
            NodeId::Socket(index) => {
                if let Some(cable) = self.sockets.get_mut(index) {
                    cable.send_packet(packet);
                }
            }
        }
    }

    /// Notes what the port behind a socket has said of its training. The link follows at once, so
    /// that it goes down even if the very next frame brings it up again.
    pub fn hear_training(&mut self, socket: usize, is_training: bool) {
        if let Some(cable) = self.sockets.get_mut(socket) {
            cable.far_is_training = is_training;
        }
        self.links_may_change = true;
        self.settle();
    }

    fn is_training(&self, CableEnd { node, port }: CableEnd) -> bool {
        match node {
            NodeId::Card(card) => self.slots[card].chip.is_training(port),
            NodeId::SimSwitch => self.switch.is_training(port),
            NodeId::Socket(index) => {
                self.sockets.get(index).is_some_and(|cable| cable.far_is_training)
            }
        }
    }

    /// Brings the link up or down at one end of a cable.
    fn set_link(&mut self, CableEnd { node, port }: CableEnd, up: bool, far_is_training: bool) {
        match node {
            NodeId::Card(card) => self.slots[card].chip.set_link_up(port, up),
            NodeId::SimSwitch => self.switch.set_link_up(port, up),
            // The other process works out for itself whether the link is up.
            NodeId::Socket(index) => {
                if let Some(cable) = self.sockets.get_mut(index) {
                    cable.tell_training(far_is_training);
                }
            }
        }
    }

    /// Brings a cable's link up if it is plugged in and both ports are training, and otherwise
    /// takes the link down.
    fn train_link(&mut self, Cable { ends, plugged }: Cable) {
        // Two passes are needed, as a link that is to retrain must first go down at both ends.
        for _ in 0..2 {
            let training = ends.map(|end| plugged && self.is_training(end));
            let up = training == [true; 2];
            self.set_link(ends[0], up, training[1]);
            self.set_link(ends[1], up, training[0]);
            if up || !plugged {
                break;
            }
        }
    }

    /// Carries out what the last access or round led to: trains links, ends DMA, delivers
    /// interrupts and collects violations.
    pub fn settle(&mut self) {
        if std::mem::take(&mut self.links_may_change) {
            (0..self.cables.0.len()).for_each(|index| self.train_link(self.cables.0[index]));
        }
        for (index, slot) in self.slots.iter_mut().enumerate() {
            slot.chip.core.finish_dma();
            slot.deliver_interrupts();
            if slot.chip.core.breaches.is_empty() {
                continue;
            }
            for breach in slot.chip.core.breaches.drain(..) {
                if self.violations.len() < MAX_VIOLATIONS {
                    let violation = Violation::new(index, breach);
                    log!(DEBUG, %violation);
                    self.sockets.report(&violation);
                    self.violations.push(violation);
                }
            }
        }
    }
}

impl PciSlot {
    pub fn forget_interrupts(&mut self) {
        self.msix_eventfds.clear();
        (self.intx_eventfd, self.intx_masked, self.request_eventfd) = (None, false, None);
    }

    pub(super) fn raise_request(&mut self) {
        if let Some(eventfd) = &self.request_eventfd {
            self.interrupted = true;
            signal(eventfd);
        }
    }

    fn deliver_interrupts(&mut self) {
        let raised = self.chip.take_interrupts();
        let pin = self.chip.update_intx() && !self.intx_masked && self.intx_eventfd.is_some();
        if raised == 0 && !pin {
            return;
        }
        self.intx_masked |= pin;
        let vectors =
            (0..u32::BITS).zip(&self.msix_eventfds).filter(|(bit, _)| raised >> bit & 1 != 0);
        for eventfd in
            vectors.map(|(_, eventfd)| eventfd).chain(pin.then_some(&self.intx_eventfd)).flatten()
        {
            self.interrupted = true;
            signal(eventfd);
        }
    }
}

fn signal(eventfd: &OwnedFd) {
    if let Err(error) = rustix::io::write(eventfd, &1u64.to_ne_bytes()) {
        log!(WARN, %error, "an interrupt could not be delivered");
    }
}

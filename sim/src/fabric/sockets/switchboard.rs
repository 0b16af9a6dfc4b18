//! The switch's reader thread. It gives each process that connects a port, and hands the frames
//! from every process to the switch.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags};

use super::cable::{SocketCable, SocketCables};
use super::frame::{Frame, Garbled, Inbox, Welcome};
use super::process::PeerProcess;
use super::reader::{Alarm, RECHECK_INTERVAL, wait};
use super::server::{ProcessViolation, SharedStatus, SwitchOptions, SwitchServer};
use crate::Model;
use crate::fabric::cables::{CableEnd, NodeId};
use crate::fabric::runner::{RunState, Runner};
use crate::fabric::world::{GUID_STEP, MAX_VIOLATIONS, World};
use crate::packet::Packet;
use crate::reading::Readings;

const PLACES: usize = SwitchServer::CAPACITY;
/// How long a process that reads nothing may hold up those that send to it.
const PATIENCE: Duration = Duration::from_millis(500);
/// The cards' node GUIDs count up from here, which is above the switch's and the manager's. No GUID
/// is used twice, so a newcomer gets a new LID, and none of the packets that were for a card that
/// has left.
const GUID_BASE: u64 = 0x0002_c902_0010_0000;

/// A process that has a card on the switch.
struct Client {
    socket: Arc<UnixStream>,
    inbox: Inbox,
    process: PeerProcess,
    /// The card's number, from 1.
    card: usize,
    /// Chooses which of the card's packets are lost.
    rng: Rng,
    violations: usize,
    /// The congested cables that the card's last packets went to. Its socket is not read until they
    /// have room.
    held_by: Vec<usize>,
}

pub(super) struct Switchboard {
    runner: Arc<Runner>,
    listener: UnixListener,
    options: SwitchOptions,
    alarm: Alarm,
    status: SharedStatus,
    /// Indexed as the fabric's socket cables are.
    clients: [Option<Client>; PLACES],
    /// How many cards have been given out.
    cards: usize,
    /// Seeds each new card.
    rng: Rng,
}

impl Switchboard {
    pub fn new(
        runner: Arc<Runner>,
        listener: UnixListener,
        options: &SwitchOptions,
        alarm: Alarm,
        status: SharedStatus,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let (options, rng) = (options.clone(), Rng::with_seed(options.seed));
        let clients = [const { None }; PLACES];
        Ok(Self { runner, listener, options, alarm, status, clients, cards: 0, rng })
    }

    pub fn run(mut self) {
        while !self.alarm.asks_to_stop() {
            self.step();
        }
        for place in 0..PLACES {
            self.see_off(place);
        }
    }

    /// Waits until something happens, and gives each socket that is ready one turn.
    fn step(&mut self) {
        let wanted = self.wanted_events();
        let mut sources = vec![self.alarm.source(), PollFd::new(&self.listener, PollFlags::IN)];
        // For each further source, its client's place and whether it is that client's pidfd.
        let mut owners = Vec::new();
        for (place, client) in self.clients.iter().enumerate() {
            let Some(client) = client else { continue };
            sources.push(PollFd::new(&client.socket, wanted[place]));
            owners.push((place, false));
            if let Some(pidfd) = &client.process.pidfd {
                sources.push(PollFd::new(pidfd, PollFlags::IN));
                owners.push((place, true));
            }
        }
        let awaits_room = wanted.iter().any(|events| events.contains(PollFlags::OUT));
        wait(&mut sources, awaits_room.then_some(RECHECK_INTERVAL));
        self.alarm.silence(&sources[0]);
        let events: Vec<PollFlags> = sources.iter().map(PollFd::revents).collect();

        if awaits_room {
            self.runner.lock().sockets.flush();
        }
        for ((place, is_pidfd), &events) in owners.into_iter().zip(&events[2..]) {
            if is_pidfd && !events.is_empty() || events.intersects(PollFlags::HUP | PollFlags::ERR)
            {
                self.see_off(place);
            } else if events.contains(PollFlags::IN) {
                self.take_turn(place);
            }
        }
        // This comes last, so that a process can have the place of one that has just left.
        if !events[1].is_empty() {
            self.accept();
        }
    }

    /// What to wait for on each client's socket.
    fn wanted_events(&mut self) -> [PollFlags; PLACES] {
        let sockets = &self.runner.lock().sockets;
        let is = |state: fn(&SocketCable) -> bool, place| sockets.get(place).is_some_and(state);
        std::array::from_fn(|place| {
            let mut events = PollFlags::empty();
            if let Some(client) = &mut self.clients[place] {
                client.held_by.retain(|&other| is(SocketCable::is_congested, other));
                events.set(PollFlags::IN, client.held_by.is_empty());
                events.set(PollFlags::OUT, is(SocketCable::awaits_room, place));
            }
            events
        })
    }

    fn accept(&mut self) {
        let accepted = self.listener.accept().and_then(|(socket, _)| {
            socket.set_nonblocking(true)?;
            Ok(Arc::new(socket))
        });
        let socket = match accepted {
            Ok(socket) => socket,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            Err(error) => {
                log!(WARN, %error, "the switch cannot take a new card");
                // The listener stays ready, so without a pause this thread would spin.
                return thread::sleep(RECHECK_INTERVAL);
            }
        };
        let mut cable = SocketCable::new(Arc::clone(&socket), self.alarm.clone(), PATIENCE);
        // The places are given out in turn, so the subnet manager has usually seen a port's last
        // card go before its next one comes.
        let mut places = (0..PLACES).map(|step| (self.cards + step) % PLACES);
        let Some(place) = places.find(|&place| self.clients[place].is_none()) else {
            cable.push(Frame::Full);
            return cable.flush();
        };
        self.cards += 1;
        cable.push(Frame::Welcome(self.next_card()));
        self.clients[place] = Some(Client {
            process: PeerProcess::of(&socket),
            socket,
            inbox: Inbox::new(),
            card: self.cards,
            rng: self.rng.fork(),
            violations: 0,
            held_by: Vec::new(),
        });
        self.status.lock().cards += 1;
        self.runner.operate(|world| world.sockets.cables[place] = Some(cable));
    }

    fn next_card(&mut self) -> Welcome {
        let SwitchOptions { model, ref readings, .. } = self.options;
        Welcome {
            model: Model::ALL.iter().take_while(|&&other| other != model).count() as u8,
            readings: Readings::from_iter(readings.iter().copied()).bits().into(),
            node_guid: (GUID_BASE + GUID_STEP * self.cards as u64).into(),
            seed: self.rng.u64(..).into(),
        }
    }

    /// Reads once from a client and handles its frames. Frees its place if it has left, or has sent
    /// garbage.
    fn take_turn(&mut self, place: usize) {
        let Some(client) = &mut self.clients[place] else { return };
        if client.inbox.fill(&client.socket) {
            let (lose, status) = (self.options.lose, &self.status);
            let handle = |world: &mut RunState| client.deliver_frames(world, place, lose, status);
            match self.runner.operate_keeping_links(handle) {
                Ok(()) => return,
                Err(error) => log!(WARN, client.card, %error, "the switch has unplugged a card"),
            }
        }
        self.clients[place] = None;
        self.runner.operate(|world| world.sockets.cables[place] = None);
        self.status.lock().cards -= 1;
    }

    /// Handles all that a client has sent so far, and frees its place.
    fn see_off(&mut self, place: usize) {
        if let Some(client) = &self.clients[place] {
            // Reads now come to an end, even if some process still has the other end of the socket.
            let _ = client.socket.shutdown(Shutdown::Read);
        }
        while self.clients[place].is_some() {
            self.take_turn(place);
        }
    }
}

impl Client {
    fn deliver_frames(
        &mut self,
        world: &mut World,
        place: usize,
        lose: f64,
        status: &SharedStatus,
    ) -> Result<(), Garbled> {
        let before = packet_counts(&world.sockets);
        let from = CableEnd { node: NodeId::Socket(place), port: 1 };
        let to = world.cables.far_end(from);
        while let Some(frame) = self.inbox.next_frame()? {
            match frame {
                Frame::Packet(packet) => {
                    world.capture_packet(from, packet);
                    let is_lost = lose > 0.0 && !is_management(packet) && self.rng.f64() < lose;
                    to.filter(|_| !is_lost).into_iter().for_each(|to| world.deliver(to, packet));
                }
                Frame::Training(is_training) => world.hear_training(place, is_training),
                Frame::Violation(_) if self.violations == MAX_VIOLATIONS => {}
                Frame::Violation(text) => {
                    self.violations += 1;
                    status.lock().violations.push(violation(self.card, &self.process, text));
                }
                Frame::Welcome(_) | Frame::Full => return Err(Garbled),
            }
        }
        let after = packet_counts(&world.sockets);
        self.held_by.clear();
        self.held_by.extend((0..PLACES).filter(|&other| before[other] != after[other]));
        Ok(())
    }
}

fn packet_counts(sockets: &SocketCables) -> [u64; PLACES] {
    std::array::from_fn(|place| sockets.get(place).map_or(0, |cable| cable.packets))
}

/// Whether a packet is for QP0 or QP1.
fn is_management(packet: &[u8]) -> bool {
    Packet::parse_unchecked(packet).is_ok_and(|packet| packet.headers.bth.dest_qpn.value() <= 1)
}

fn violation(card: usize, process: &PeerProcess, text: &str) -> ProcessViolation {
    // The text comes from another process, and will be shown on a terminal.
    let printable = |text: &str| text.replace(char::is_control, " ");
    let (rule, detail) = text.split_once(' ').unwrap_or((text, ""));
    ProcessViolation {
        card,
        process: process.id,
        program: process.name.as_deref().map(printable),
        rule: printable(rule),
        detail: printable(detail),
    }
}

//! The card's end: a card in this process, plugged into a switch in another.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::cable::{SocketCable, SocketCables};
use super::frame::{Frame, Garbled, Inbox, Welcome};
use super::reader::{Alarm, RECHECK_INTERVAL, ReaderThread, wait};
use super::server::SwitchServer;
use crate::fabric::cables::{CableEnd, Cables};
use crate::fabric::runner::Runner;
use crate::fabric::world::World;
use crate::fabric::{Card, Fabric};
use crate::model::CardSpec;
use crate::reading::Readings;
use crate::{Model, socket};

/// A switch that has not answered in this time is taken to have hung.
const WELCOME_DEADLINE: Duration = Duration::from_secs(10);
/// How long the switch may hold up the card before the card discards packets. It is well above the
/// time for which a stopped receiver makes the switch do that.
const PATIENCE: Duration = Duration::from_secs(2);

/// Why a process got no card on a switch.
#[derive(Debug, thiserror::Error)]
pub enum PlugError {
    /// No working switch is at the socket.
    #[error(transparent)]
    NoSwitch(io::Error),
    /// The switch has no free port.
    #[error("the switch has its {} cards already", SwitchServer::CAPACITY)]
    Full,
    /// The card could not have its threads or file descriptors.
    #[error(transparent)]
    System(io::Error),
}

impl Card {
    /// Makes a card in this process, with port 1 cabled to the [`SwitchServer`] at `path`. The card
    /// keeps its place on the switch until it is dropped or the process ends.
    #[doc(hidden)]
    pub fn on_switch(path: &Path) -> Result<Self, PlugError> {
        let socket = socket::connect(path).map_err(PlugError::NoSwitch)?;
        let mut inbox = Inbox::new();
        let welcome = greeting(&socket, &mut inbox).map_err(PlugError::NoSwitch)?;
        let Welcome { model, readings, node_guid, seed } = welcome.ok_or(PlugError::Full)?;
        let model = Model::ALL.get(usize::from(model));
        let spec = CardSpec {
            readings: Readings::from_bits(readings.get()),
            ..CardSpec::of(*model.ok_or_else(|| PlugError::NoSwitch(Garbled.into()))?)
        };
        let mut world = World::new(&[spec], node_guid.get(), Cables::to_socket(), seed.get(), None);
        world.slots[0].chip.core.has_distant_peers = true;
        let fabric = start(world, Arc::new(socket), inbox).map_err(PlugError::System)?;
        Ok(Self::new(fabric, 0))
    }
}

/// Waits for the switch's first frame. `None` if the switch is full.
fn greeting(socket: &UnixStream, inbox: &mut Inbox) -> io::Result<Option<Welcome>> {
    let start = Instant::now();
    while let Some(left) = WELCOME_DEADLINE.checked_sub(start.elapsed()) {
        wait(&mut [PollFd::new(socket, PollFlags::IN)], Some(left));
        if !inbox.fill(socket) {
            return Err(io::Error::new(ErrorKind::ConnectionAborted, "it has closed the socket"));
        }
        match inbox.next_frame()? {
            Some(Frame::Welcome(welcome)) => return Ok(Some(welcome)),
            Some(Frame::Full) => return Ok(None),
            Some(_) => return Err(Garbled.into()),
            None => {}
        }
    }
    let silence = format!("nothing has answered in {WELCOME_DEADLINE:?}");
    Err(io::Error::new(ErrorKind::TimedOut, silence))
}

fn start(mut world: World, socket: Arc<UnixStream>, inbox: Inbox) -> io::Result<Fabric> {
    let alarm = Alarm::new()?;
    let cable = SocketCable::new(Arc::clone(&socket), alarm.clone(), PATIENCE);
    world.sockets = SocketCables { cables: vec![Some(cable)], is_uplink: true };
    let fabric = Fabric::around(Runner::start(world, false)?);
    let plug = Plug { runner: Arc::clone(&fabric.runner), socket, inbox, alarm: alarm.clone() };
    let reader = ReaderThread::start(alarm, move || plug.run())?;
    Ok(Fabric { _reader: Some(Arc::new(reader)), ..fabric })
}

/// The state of the card's reader thread.
struct Plug {
    runner: Arc<Runner>,
    socket: Arc<UnixStream>,
    inbox: Inbox,
    alarm: Alarm,
}

impl Plug {
    fn run(mut self) {
        while self.deliver_frames() && !self.alarm.asks_to_stop() && self.read() {}
        // The cable is pulled, so the card's link goes down. Packets whose sends have completed are
        // still owed to their receivers.
        let cable = self.runner.operate(|world| world.sockets.cables[0].take());
        if let Some(mut cable) = cable.filter(|_| self.alarm.asks_to_stop()) {
            cable.drain();
        }
        // Closing the socket would not free the card's place while a forked child has a copy of it.
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Waits for frames or for room, and returns whether the switch is still there.
    fn read(&mut self) -> bool {
        let awaits_room = self.runner.lock().sockets.get(0).is_some_and(SocketCable::awaits_room);
        let wanted = if awaits_room { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let mut sources = [self.alarm.source(), PollFd::new(&self.socket, wanted)];
        wait(&mut sources, awaits_room.then_some(RECHECK_INTERVAL));
        self.alarm.silence(&sources[0]);
        self.inbox.fill(&self.socket)
    }

    /// Gives the card the frames that have come, and returns whether they all made sense.
    fn deliver_frames(&mut self) -> bool {
        let outcome = self.runner.operate_keeping_links(|world| {
            world.sockets.flush();
            while let Some(frame) = self.inbox.next_frame()? {
                match frame {
                    Frame::Packet(packet) => world.deliver(CableEnd::on_card(0, 1), packet),
                    Frame::Training(is_training) => world.hear_training(0, is_training),
                    _ => return Err(Garbled),
                }
            }
            Ok(())
        });
        outcome.inspect_err(|error| log!(WARN, %error, "the card has left its switch")).is_ok()
    }
}

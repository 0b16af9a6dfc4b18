//! The handle through which the `mthca` command runs a switch for many processes.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, fs, io};

use super::cable::SocketCables;
use super::reader::{Alarm, ReaderThread};
use super::switchboard::Switchboard;
use crate::fabric::cables::Cables;
use crate::fabric::capture::Capture;
use crate::fabric::runner::Runner;
use crate::fabric::world::{FIRST_GUID, World};
use crate::fabric::{Card, Fabric};
use crate::model::CardSpec;
use crate::{Model, Reading, socket, switch};

/// Describes a [`SwitchServer`] and the cards that it gives out.
#[derive(Clone, Debug)]
pub struct SwitchOptions {
    /// The model of every process's card.
    pub model: Model,
    /// The readings that those cards take.
    pub readings: Vec<Reading>,
    /// Seeds the cards and the losses. A card's choices depend on this and on its number alone.
    pub seed: u64,
    /// The share of the cards' packets to lose. Packets for QP0 and QP1 are never lost.
    pub lose: f64,
    /// A file in which to record every packet that reaches the switch or starts there.
    pub pcap: Option<PathBuf>,
}

impl Default for SwitchOptions {
    fn default() -> Self {
        Self { model: Model::Sinai, readings: Vec::new(), seed: 0, lose: 0.0, pcap: None }
    }
}

/// A rule that was broken on one of a switch's cards, as the card has reported it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessViolation {
    /// The card's number. The subnet manager has card 0, and the others count up as they come.
    pub card: usize,
    /// The ID of the process that had the card.
    pub process: Option<u32>,
    /// The name of that process's program.
    pub program: Option<String>,
    /// The name of the [`Rule`](crate::Rule).
    pub rule: String,
    /// What happened, with the values involved.
    pub detail: String,
}

impl fmt::Display for ProcessViolation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "card {}", self.card)?;
        if let Some(process) = self.process {
            write!(
                f,
                " of {} (process {process})",
                self.program.as_deref().unwrap_or("a program")
            )?;
        }
        write!(f, ": {}: {}", self.rule, self.detail)
    }
}

/// What the switch's thread has to tell the handle.
#[derive(Default)]
pub(super) struct Status {
    pub cards: usize,
    pub violations: Vec<ProcessViolation>,
}

#[derive(Clone, Default)]
pub(super) struct SharedStatus(Arc<Mutex<Status>>);

impl SharedStatus {
    pub fn lock(&self) -> MutexGuard<'_, Status> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A switch at a Unix socket, on which [`Card::on_switch`] gives any process a card.
///
/// No port becomes active until the caller runs a subnet manager on the
/// [manager's card](Self::manager_card). Dropping the server takes every link down and removes the
/// socket.
#[must_use = "dropping it removes the socket"]
pub struct SwitchServer {
    path: PathBuf,
    fabric: Fabric,
    status: SharedStatus,
    /// How many violations of the manager's card have been taken.
    own_violations: usize,
    reader: Option<ReaderThread>,
}

impl SwitchServer {
    /// The most cards at one time. The switch's remaining port is the subnet manager's.
    pub const CAPACITY: usize = switch::PORTS as usize - 1;

    /// Starts a switch at `path`. A socket that nobody listens at any more is replaced.
    ///
    /// # Errors
    /// If the path is in use, or the capture file cannot be created.
    pub fn start(path: &Path, options: &SwitchOptions) -> io::Result<Self> {
        // The socket comes first, so that a second server does not empty the first one's capture.
        let listener = socket::listen_at_any_length(path)?;
        let start = || {
            let capture = options.pcap.as_deref().map(Capture::create).transpose()?;
            let (manager, cables) = ([CardSpec::of(Model::Sinai)], Cables::from_sockets());
            let mut world = World::new(&manager, FIRST_GUID, cables, options.seed, capture);
            let cables = (0..Self::CAPACITY).map(|_| None).collect();
            world.sockets = SocketCables { cables, is_uplink: false };
            world.switch.joins_processes = true;
            world.slots[0].chip.core.has_distant_peers = true;
            let fabric = Fabric::around(Runner::start(world, false)?);

            let (alarm, status) = (Alarm::new()?, SharedStatus::default());
            let runner = Arc::clone(&fabric.runner);
            let board = Switchboard::new(runner, listener, options, alarm.clone(), status.clone())?;
            let reader = Some(ReaderThread::start(alarm, move || board.run())?);
            Ok(Self { path: path.to_owned(), fabric, status, own_violations: 0, reader })
        };
        start().inspect_err(|_| drop(fs::remove_file(path)))
    }

    /// The card in this process that is meant for the subnet manager. Its GUID is the lowest, so a
    /// built-in manager on any other card stands by.
    pub fn manager_card(&self) -> Card {
        Card::new(self.fabric.clone(), 0)
    }

    /// How many cards are on the switch, besides the manager's.
    pub fn cards(&self) -> usize {
        self.status.lock().cards
    }

    /// The violations that have been reported since the last call. A card reports its first
    /// thousand.
    pub fn take_violations(&mut self) -> Vec<ProcessViolation> {
        let own = self.fabric.violations().split_off(self.own_violations);
        self.own_violations += own.len();
        let own = own.into_iter().map(|violation| ProcessViolation {
            card: 0,
            process: None,
            program: None,
            rule: format!("{:?}", violation.rule()),
            detail: violation.detail().to_owned(),
        });
        own.chain(std::mem::take(&mut self.status.lock().violations)).collect()
    }

    /// Writes out what is buffered of the packet capture.
    ///
    /// # Errors
    /// Any failure to write the capture so far.
    pub fn flush_capture(&self) -> io::Result<()> {
        self.fabric.flush_capture()
    }

    /// Handles what the cards have sent so far, then takes their links down and removes the socket.
    pub fn stop(&mut self) {
        if let Some(reader) = self.reader.take() {
            // If the socket has gone, there is no more to do.
            let _ = fs::remove_file(&self.path);
            drop(reader);
        }
    }
}

impl Drop for SwitchServer {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for SwitchServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SwitchServer").field("path", &self.path).finish_non_exhaustive()
    }
}

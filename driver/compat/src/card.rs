//! The process's one card. Opening a card resets it, so it stays open until the process ends, and
//! every context shares it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, process};

use mthca::{Device, Error, ErrorKind, OpenOptions, Port, PortState};

use crate::async_events::Router;
use crate::errors::{ErrnoResult, errno_of, remark};
use crate::export::Errno;

const DEVICE_VARIABLE: &str = "MTHCA_DEVICE";
const PCAP_VARIABLE: &str = "MTHCA_PCAP";
const PORT_WAIT_VARIABLE: &str = "MTHCA_PORT_WAIT";
const SUBNET_MANAGER_VARIABLE: &str = "MTHCA_SUBNET_MANAGER";
const DEFAULT_PORT_WAIT: Duration = Duration::from_secs(15);

/// C programs expect about as many objects as Linux's driver allows. An entry takes memory only once
/// it is used, and each queue takes a memory key too.
const QUEUES: u32 = 32_000;
const MEMORY_KEYS: u32 = 100_000;

static CARD: Mutex<Option<&'static Card>> = Mutex::new(None);

pub(crate) struct Card {
    pub device: Device,
    pub router: Arc<Router>,
    /// The socket of the simulated switch that the card is on.
    pub switch: Option<String>,
    /// The process that opened the card. A child of `fork` has neither its threads nor its DMA memory.
    owner: u32,
}

/// Locks a mutex. A panic has already been reported as `EIO`, and must not fail every later call.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An environment variable that is set and not blank.
pub(crate) fn setting(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// The card that the environment names. If it names none, the user is told how to.
pub(crate) fn named_card() -> Option<String> {
    let name = setting(DEVICE_VARIABLE);
    if name.is_none() {
        remark(format!(
            "{DEVICE_VARIABLE} names no card; start the program with `mthca run`, or set it to a PCI \
             address from `mthca list`"
        ));
    }
    name
}

impl Card {
    /// The process's card, which the first call opens.
    pub fn get() -> Result<&'static Self, Errno> {
        let mut card = lock(&CARD);
        match *card {
            Some(card) if card.is_ours() => Ok(card),
            _ => Ok(card.insert(Box::leak(Box::new(Self::open()?)))),
        }
    }

    /// Whether this process has opened the card, and has not inherited it.
    pub fn is_ours(&self) -> bool {
        self.owner == process::id()
    }

    pub fn port(&self, number: u8) -> Result<Port, Errno> {
        self.device.port(number).errno()
    }

    fn open() -> Result<Self, Errno> {
        let name = named_card().ok_or(Errno::NODEV)?;
        let wait = port_wait()?;
        let switch = name.strip_prefix("switch:").map(str::to_owned);
        // A simulated switch has its own subnet manager.
        let has_manager = is_switched_on(SUBNET_MANAGER_VARIABLE)?.unwrap_or(switch.is_none());
        let options = OpenOptions::new()
            .subnet_manager(has_manager)
            .status_socket(true)
            .queue_pairs(QUEUES)
            .completion_queues(QUEUES)
            .memory_regions(MEMORY_KEYS);
        let device = open_capturing(options, &name).map_err(|error| {
            remark(format!("cannot open {name}: {error}"));
            errno_of(&error)
        })?;
        wait_for_a_port(&device, wait).errno()?;
        Ok(Self { switch, ..Self::on(device)? })
    }

    /// Takes over an open device.
    pub fn on(device: Device) -> Result<Self, Errno> {
        let router = Router::start(device.events().errno()?);
        Ok(Self { device, router, switch: None, owner: process::id() })
    }
}

/// Opens the card, with the capture that the environment asks for. All the processes of a job have
/// the same environment, so one that finds the file in use takes a name of its own.
fn open_capturing(options: OpenOptions, name: &str) -> mthca::Result<Device> {
    let Some(path) = env::var_os(PCAP_VARIABLE).filter(|path| !path.is_empty()) else {
        return options.open(name);
    };
    match options.clone().pcap(&path).open(name) {
        Err(error @ Error::Capture { .. }) if error.kind() == ErrorKind::InUse => {
            let own = with_process_id(path.as_ref());
            remark(format!("{error}; this process captures to {}", own.display()));
            options.pcap(own).open(name)
        }
        opened => opened,
    }
}

/// `run-1234.pcap` for `run.pcap`.
fn with_process_id(path: &Path) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{}", process::id()));
    path.with_file_name(name).with_added_extension(path.extension().unwrap_or_default())
}

/// Programs expect a port to be active already, as the kernel's driver brings it up at boot. If none
/// becomes active, they get the card as it is.
fn wait_for_a_port(device: &Device, timeout: Duration) -> mthca::Result<()> {
    let (mut events, start) = (device.events()?, Instant::now());
    loop {
        for number in 1..=device.limits().ports {
            if device.port(number)?.info()?.state == PortState::Active {
                return Ok(());
            }
        }
        let Some(left) = timeout.checked_sub(start.elapsed()) else { break };
        events.wait(left);
    }
    if !timeout.is_zero() {
        remark(format!(
            "no port is active after {timeout:?}; check the cable and the subnet manager, or set \
             {PORT_WAIT_VARIABLE} to other seconds"
        ));
    }
    Ok(())
}

fn port_wait() -> Result<Duration, Errno> {
    let Some(text) = setting(PORT_WAIT_VARIABLE) else { return Ok(DEFAULT_PORT_WAIT) };
    let seconds = text.trim_end_matches('s').trim_end().parse().ok();
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(|| {
        remark(format!("{PORT_WAIT_VARIABLE} is {text:?}, which is not a number of seconds"));
        Errno::INVAL
    })
}

fn is_switched_on(name: &str) -> Result<Option<bool>, Errno> {
    let Some(text) = setting(name) else { return Ok(None) };
    match &*text.to_lowercase() {
        "1" | "yes" | "on" | "true" => Ok(Some(true)),
        "0" | "no" | "off" | "false" => Ok(Some(false)),
        _ => {
            remark(format!("{name} is {text:?}, which is neither 1 nor 0"));
            Err(Errno::INVAL)
        }
    }
}

//! `mthca run`: runs a program that was built for libibverbs or librdmacm on this driver.

mod library;
mod lookup;
mod mpi;
mod program;

use std::env::{self, VarError};
use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use self::library::LibraryFolder;
use self::program::{Signals, exit_code};
use crate::cards::DeviceSpec;
use crate::output::{merge, remark};
use crate::switch::{self, ManagedSwitch, SwitchArgs};
use crate::{Result, refuse_usage};

/// The environment variable that names the card for the library to open.
const DEVICE_VARIABLE: &str = "MTHCA_DEVICE";
/// The environment variable that gives the port its address, for librdmacm.
const IP_VARIABLE: &str = "MTHCA_IP";
/// The environment variable that names the file in which the library captures its card's packets.
const PCAP_VARIABLE: &str = "MTHCA_PCAP";
/// How often the switch is asked for violations.
const REPORT_INTERVAL: Duration = Duration::from_millis(20);
/// How long the switch outlasts the program, if processes in the background still have cards. A
/// server usually ends a moment after its client.
const GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca run -- ibv_devinfo
  mthca run -- sh -c 'ibv_rc_pingpong & sleep 1; ibv_rc_pingpong localhost'
  mthca run -- mpirun -np 4 ./my-mpi-program
  mthca run --model tavor --lose 1% --pcap run.pcap -- ./my-tests
  mthca run --device 03:00.0 -- ib_write_bw                   on a real card
  mthca run --device 03:00.0 --ip 192.0.2.1 -- rping -s       with an address for librdmacm
  mthca run --device 03:00.0 --pcap cm.pcap -- ./my-client    recording its management packets

Without --device, each process that opens a device gets a simulated card of its own, on a switch
that lasts as long as the program. MTHCA_LIBRARY names libmthca_compat.so, in place of the one
that was installed with this command.")]
pub struct Args {
    /// Use this card, and start no switch: a PCI address such as 03:00.0, or switch:SOCKET for a
    /// switch that `mthca sim` runs [default: MTHCA_DEVICE]
    #[arg(long, value_name = "DEV")]
    device: Option<String>,

    /// The port's IPv4 address, for librdmacm. On a switch, each card takes the lowest free address
    /// from this one upwards [default: MTHCA_IP, or 127.0.0.1 on a switch]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_ip)]
    ip: Option<Ipv4Addr>,

    #[command(flatten)]
    switch: SwitchArgs,

    /// Print this command's own notices, which go to stderr, as JSON objects
    #[arg(long)]
    json: bool,

    /// The program, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
}

fn parse_ip(text: &str) -> std::result::Result<Ipv4Addr, &'static str> {
    let ip: Ipv4Addr = (text.trim().parse())
        .map_err(|_| "expected an IPv4 address with no prefix length or port, such as 192.0.2.1")?;
    if ip.is_unspecified() || ip.is_broadcast() || ip.is_multicast() {
        return Err("a port cannot have an unspecified, broadcast or multicast address");
    }
    Ok(ip)
}

/// A card that the user has named.
struct NamedCard {
    device: String,
    is_simulated: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let named = args.named_card().unwrap_or_else(|reason| refuse_usage("run", reason));
    // Signals are caught before anything exists that would have to be cleaned up.
    let mut signals = Signals::catch()?;
    let folder = LibraryFolder::create()?;
    let is_simulated = named.as_ref().is_none_or(|card| card.is_simulated);
    let (device, mut switch) = match named {
        Some(NamedCard { device, .. }) => {
            if is_simulated {
                let text = format!("simulated cards, not hardware: {device}");
                args.notify(text, json!({ "device": device }));
            }
            (device, None)
        }
        None => {
            let socket = format!("{}/switch", folder.path());
            let switch = args.switch.start(socket.as_ref())?;
            let (device, model) = (format!("switch:{socket}"), args.switch.model().to_string());
            let text = format!("simulated cards, not hardware: each process gets its own {model}");
            args.notify(text, json!({ "device": device, "model": model }));
            (device, Some(switch))
        }
    };

    let mut command = Command::new(&args.program[0]);
    command.args(&args.program[1..]).env(DEVICE_VARIABLE, device);
    command.envs(args.ip.map(|ip| (IP_VARIABLE, ip.to_string())));
    if let (None, Some(pcap)) = (&switch, &args.switch.pcap) {
        // The program may change its directory before it opens the card.
        command.env(PCAP_VARIABLE, path::absolute(pcap)?);
    }
    folder.put_first_for(&mut command);
    mpi::set_defaults(&mut command, folder.path(), is_simulated)?;
    let mut child = match program::start(&mut command, &mut signals) {
        Ok(child) => child,
        Err(code) => return Ok(code),
    };
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        signals.pass_on(&child, switch.is_some().then_some(REPORT_INTERVAL));
        switch.iter_mut().for_each(|switch| args.report_violations(switch));
    };
    if let Some(switch) = &mut switch
        && let Err(error) = args.wind_up(switch, &mut signals)
    {
        if status.success() {
            return Err(error);
        }
        remark(format!("mthca: {error}"));
    }
    Ok(exit_code(status))
}

impl Args {
    /// The card that `--device` or the environment names. The error says why the command line
    /// cannot be used.
    fn named_card(&self) -> std::result::Result<Option<NamedCard>, String> {
        let (source, text) = match (&self.device, env::var(DEVICE_VARIABLE)) {
            (Some(text), _) => ("--device", text.clone()),
            (None, Ok(text)) if !text.is_empty() => (DEVICE_VARIABLE, text),
            (None, Err(VarError::NotUnicode(_))) => {
                return Err(format!("{DEVICE_VARIABLE} is not UTF-8"));
            }
            (None, _) => return Ok(None),
        };
        let spec = text.parse().map_err(|error| format!("{source}: {error}"))?;
        if let DeviceSpec::Simulated(model) = spec {
            return Err(format!("for simulated cards, give --model {model} and no {source}"));
        }
        if let Some(option) = self.switch.given().find(|&option| option != "--pcap") {
            return Err(format!(
                "{option} applies to the switch that `mthca run` starts, but {source} names {text}"
            ));
        }
        let is_simulated = !matches!(spec, DeviceSpec::Pci(_));
        let device = match text.split_once(':').filter(|_| is_simulated) {
            // The program may change its directory before it opens the card.
            Some((kind, socket)) => {
                let socket = path::absolute(socket).map_err(|error| format!("{text}: {error}"))?;
                format!("{kind}:{}", socket.display())
            }
            None => text,
        };
        Ok(Some(NamedCard { device, is_simulated }))
    }

    /// Says something about the simulated cards on stderr, as stdout is the program's.
    fn notify(&self, text: String, keys: Value) {
        if self.json {
            remark(merge(json!({ "simulated": true, "text": text }), keys));
        } else {
            remark(format!("mthca: {text}"));
        }
    }

    fn report_violations(&self, switch: &mut ManagedSwitch) {
        for violation in switch.server.take_violations() {
            self.notify(format!("violation: {violation}"), switch::describe(&violation));
        }
    }

    /// Stops the switch once the last cards have left, [`GRACE`] has passed or a signal has come.
    fn wind_up(&self, switch: &mut ManagedSwitch, signals: &mut Signals) -> Result<()> {
        let start = Instant::now();
        while switch.server.cards() > 0 && start.elapsed() < GRACE {
            if signals.wait(Some(REPORT_INTERVAL / 4)).next().is_some() {
                break;
            }
        }
        let cards_left = switch.server.cards();
        switch.server.stop();
        self.report_violations(switch);
        if cards_left > 0 {
            let text = format!("the program has ended; cards that lose their switch: {cards_left}");
            self.notify(text, json!({ "cards_left": cards_left }));
        }
        switch.flush_capture()
    }
}

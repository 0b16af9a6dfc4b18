//! `mthca sim`: runs a switch for other processes' cards, or serves cards over vfio-user.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, io, thread};

use mthca_sim::{Card, Fabric, Model, Server, Transactions, Violation};
use serde_json::{Value, json};
use signal_hook::consts::SIGUSR1;

use crate::output::{remark, say};
use crate::switch::{self, SwitchArgs};
use crate::{refuse_usage, signal};

const REPORT_INTERVAL: Duration = Duration::from_millis(50);
/// The most violations that the last line of JSON lists, which is as many as a fabric keeps.
const MAX_LISTED: usize = 1000;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca sim --switch /tmp/ib.sock
  mthca info --device switch:/tmp/ib.sock                       in another shell

  mthca sim --card sinai:/tmp/a.sock --card tavor:/tmp/b.sock
  mthca info --device unix:/tmp/a.sock                          in another shell

With --card, SIGUSR1 gives the first card a catastrophic error, which lasts until it is opened again.")]
pub struct Args {
    /// A card and the socket to serve it on. Two cards are cabled port 1 to port 1, and three or
    /// more are cabled to a 24-port switch
    #[arg(long = "card", value_name = "MODEL:SOCKET", value_parser = parse_card)]
    #[arg(required_unless_present = "switch")]
    cards: Vec<(Model, PathBuf)>,

    /// Run a switch with a subnet manager, on which each process that opens switch:SOCKET gets a
    /// card of its own. With --card and no SOCKET, cable those cards to a switch even if there are
    /// only one or two
    #[arg(long, value_name = "SOCKET")]
    switch: Option<Option<PathBuf>>,

    #[command(flatten)]
    options: SwitchArgs,

    /// Keep each card's counts of doorbells, register reads and DMA reads in a file, as JSON. The
    /// file is replaced 20 times a second, each time with the next serial number
    #[arg(long, value_name = "FILE", requires = "cards")]
    transactions: Option<PathBuf>,

    /// Also cable each card's port 2, to the other card's or to the switch
    #[arg(long, requires = "cards")]
    both_ports: bool,

    /// Hide the memory of cards that have their own, so that they have no BAR for it
    #[arg(long, requires = "cards")]
    hidden_memory: bool,

    /// Give the cards this firmware, such as 1.0.800, with its known faults [default: the latest]
    #[arg(long, value_name = "VERSION", value_parser = parse_version, requires = "cards")]
    firmware: Option<[u16; 3]>,

    /// Put the cards in flash-recovery mode, in which they have no firmware
    #[arg(long, conflicts_with = "firmware", requires = "cards")]
    recovery_mode: bool,

    /// Print one JSON object for the switch or each card once it is served, and one with the
    /// violations at the end
    #[arg(long)]
    json: bool,
}

fn parse_card(text: &str) -> Result<(Model, PathBuf), Box<dyn Error + Send + Sync>> {
    let parts = text.split_once(':').filter(|(_, socket)| !socket.is_empty());
    let (model, socket) = parts.ok_or("expected MODEL:SOCKET, such as sinai:/tmp/card.sock")?;
    Ok((model.parse()?, socket.into()))
}

fn parse_version(text: &str) -> Result<[u16; 3], &'static str> {
    let numbers: Option<Vec<u16>> = text.split('.').map(|number| number.parse().ok()).collect();
    numbers.and_then(|all| all.try_into().ok()).ok_or("expected three numbers, such as 1.0.800")
}

/// Serves until SIGINT or SIGTERM, and fails if any driver broke one of the simulator's rules.
pub fn run(args: &Args) -> Result<ExitCode, Box<dyn Error>> {
    let refuse = |reason: &str| refuse_usage("sim", reason);
    let for_a_switch = args.options.given().find(|name| !["--pcap", "--readings"].contains(name));
    match (args.switch.as_ref().and_then(Option::as_deref), &args.cards[..], for_a_switch) {
        (Some(socket), [], _) => run_switch(args, socket),
        (None, [], _) => refuse("--switch needs a SOCKET, or cards from --card"),
        (Some(_), _, _) => refuse("--switch SOCKET takes no --card: each process brings its own"),
        (None, _, Some(name)) => refuse(&format!("{name} needs --switch SOCKET, and no --card")),
        (None, _, None) => serve_cards(args),
    }
}

fn run_switch(args: &Args, socket: &Path) -> Result<ExitCode, Box<dyn Error>> {
    signal::catch()?;
    let mut switch = args.options.start(socket)?;
    let (device, model) = (format!("switch:{}", socket.display()), args.options.model());
    if args.json {
        say(json!({ "simulated": true, "device": device, "model": model.to_string() }))?;
    } else {
        say(format!("each process that opens {device} gets a simulated {model}"))?;
    }

    let (mut count, mut listed) = (0, Vec::new());
    let mut stopping = false;
    while !stopping {
        thread::sleep(REPORT_INTERVAL);
        stopping = signal::was_received();
        if stopping {
            switch.server.stop();
        }
        for violation in switch.server.take_violations() {
            remark(format!("violation: {violation}"));
            count += 1;
            listed.extend((count <= MAX_LISTED).then(|| switch::describe(&violation)));
        }
        switch.flush_capture()?;
    }
    conclude(args, count, listed)
}

fn serve_cards(args: &Args) -> Result<ExitCode, Box<dyn Error>> {
    let mut builder = args.cards.iter().fold(Fabric::builder(), |all, &(model, _)| all.card(model));
    if let Some(path) = &args.options.pcap {
        builder = builder.pcap(path);
    }
    if args.switch.is_some() {
        builder = builder.switch();
    }
    if args.both_ports {
        builder = builder.both_ports();
    }
    if args.hidden_memory {
        builder = builder.hidden_memory();
    }
    if let Some([major, minor, subminor]) = args.firmware {
        builder = builder.firmware(major, minor, subminor);
    }
    if args.recovery_mode {
        builder = builder.recovery_mode();
    }
    let fabric = builder.readings(args.options.readings()).build()?;
    signal::catch()?;
    let must_crash = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGUSR1, Arc::clone(&must_crash))?;
    let cards = (0..).map_while(|index| fabric.card(index)).zip(&args.cards);
    let _servers: Vec<Server> =
        cards.map(|(card, (_, socket))| Server::start(card, socket)).collect::<io::Result<_>>()?;
    for (card, (model, socket)) in args.cards.iter().enumerate() {
        let (model, socket) = (model.to_string(), socket.to_string_lossy());
        if args.json {
            let device = format!("unix:{socket}");
            say(json!({ "simulated": true, "card": card, "device": device, "model": model }))?;
        } else {
            say(format!("card {card}: simulated {model} on {socket}"))?;
        }
    }

    let mut reported = 0;
    let mut serial = 0;
    let mut stopping = false;
    while !stopping {
        thread::sleep(REPORT_INTERVAL);
        stopping = signal::was_received();
        if must_crash.swap(false, Ordering::Relaxed) {
            fabric.card(0).inspect(Card::raise_fatal_error);
        }
        for violation in fabric.violations().iter().skip(reported) {
            remark(format!("violation: {violation}"));
            reported += 1;
        }
        fabric.flush_capture()?;
        if let Some(path) = &args.transactions {
            serial += 1;
            write_transactions(&fabric, serial, path)
                .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        }
    }
    conclude(args, reported, fabric.violations().iter().take(reported).map(describe).collect())
}

/// Prints the last line, and gives the exit code for this many violations.
fn conclude(
    args: &Args,
    reported: usize,
    violations: Vec<Value>,
) -> Result<ExitCode, Box<dyn Error>> {
    if args.json {
        say(json!({ "simulated": true, "violations": violations }))?;
    } else {
        say(format!("{reported} violations"))?;
    }
    Ok(if reported == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(violation: &Violation) -> Value {
    let rule = format!("{:?}", violation.rule());
    json!({ "card": violation.card(), "rule": rule, "detail": violation.detail() })
}

fn write_transactions(fabric: &Fabric, serial: u64, path: &Path) -> io::Result<()> {
    let cards = (0..).map_while(|index| fabric.card(index)).map(|card| {
        let Transactions { doorbells, register_reads, dma_reads, .. } = card.transactions();
        json!({ "doorbells": doorbells, "register_reads": register_reads, "dma_reads": dma_reads })
    });
    let report = json!({ "simulated": true, "serial": serial, "cards": cards.collect::<Value>() });
    if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    // The report is written beside its path and renamed, so that a reader never sees half of it.
    let draft = path.with_added_extension("new");
    // Padding keeps the file's length constant, as a guest that reads it over 9p can hang if it
    // grows.
    let width = 128 * (1 + report["cards"].as_array().map_or(0, Vec::len));
    fs::write(&draft, format!("{:width$}\n", report.to_string()))?;
    fs::rename(draft, path)
}

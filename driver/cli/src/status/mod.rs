//! `mthca status`: shows what the cards that other processes have open are doing.

mod prometheus;
mod rates;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::Path;
use std::time::Duration;
use std::{path, thread};

use mthca::Error;
use mthca::status::{Snapshot, StatusSocket};
use serde_json::{Value, json};

use self::rates::Rates;
use crate::cards::DeviceSpec;
use crate::output::{printable_json, remark};
use crate::{Result, signal};

/// How long a process has to answer.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How many processes are asked at once, so that those which are stopped share one timeout.
const AT_ONCE: usize = 64;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca status
  mthca status --device 03:00.0 --watch
  mthca status --prometheus

It shows the cards of this command's other subcommands, of programs under `mthca run`, and of
applications that set OpenOptions::status_socket. Only root sees those of other users.")]
pub struct Args {
    /// Only this card: a PCI address such as 03:00.0, sim[:MODEL], switch:SOCKET or unix:SOCKET.
    /// The card is not opened or disturbed
    #[arg(long, value_name = "DEV", value_parser = device_name)]
    device: Option<String>,
    /// Only the cards of this process
    #[arg(long)]
    pid: Option<u32>,
    /// Show the status again and again, with rates, until interrupted
    #[arg(long, conflicts_with = "prometheus")]
    watch: bool,
    /// The time between the reports of --watch
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds, requires = "watch")]
    interval: Duration,
    /// Stop --watch after this many reports
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..), requires = "watch")]
    count: Option<u64>,
    /// List every queue and connection, and with --prometheus give each queue its own series
    #[arg(long)]
    all: bool,
    /// Print one JSON object for each report, with everything in it
    #[arg(long, conflicts_with = "prometheus")]
    json: bool,
    /// Print Prometheus's text format
    #[arg(long)]
    prometheus: bool,
}

/// A card's snapshot and, from the second report of `--watch` on, its rates.
struct Card {
    snapshot: Snapshot,
    rates: Option<Rates>,
}

/// What is remembered from one report to the next.
#[derive(Default)]
struct Reader {
    cards: BTreeMap<StatusSocket, Card>,
    /// The sockets of cards that `--device` does not name, which are not asked again.
    others: BTreeSet<StatusSocket>,
}

/// The name that a snapshot gives the card. `sim:` stands for every model.
fn device_name(text: &str) -> std::result::Result<String, String> {
    let name = text.trim().parse::<DeviceSpec>()?.to_string();
    Ok(match name.split_once(':') {
        _ if text.trim() == "sim" => "sim:".into(),
        Some((prefix @ ("switch" | "unix"), socket)) => {
            let socket = path::absolute(socket).map_err(|error| error.to_string())?;
            format!("{prefix}:{}", socket.display())
        }
        _ => name,
    })
}

fn seconds(text: &str) -> std::result::Result<Duration, &'static str> {
    let seconds = text.trim().trim_end_matches('s').parse().ok().filter(|&seconds| seconds >= 0.05);
    let interval = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    interval.ok_or("it must be a number of seconds, from 0.05 up")
}

pub fn run(args: &Args) -> Result<()> {
    if args.watch {
        signal::catch()?;
    }
    let mut reader = Reader::default();
    for reports in 1.. {
        let problems = reader.read(args)?;
        let cards = reader.current();
        // A card that has been closed may be opened again, so a watch goes on for as long as
        // its process does.
        let has_ended = args.pid.is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists());
        if cards.is_empty() && (reports == 1 || has_ended) {
            problems.iter().for_each(|problem| remark(format!("mthca: {problem}")));
            return Err(nothing_found(args, !problems.is_empty()).into());
        }
        io::stdout().write_all(report(args, &cards)?.as_bytes())?;
        if args.device.is_none() || cards.is_empty() {
            problems.iter().for_each(|problem| remark(format!("mthca: {problem}")));
        }
        if !args.watch || args.count == Some(reports) || !signal::sleep(args.interval) {
            break;
        }
    }
    Ok(())
}

fn nothing_found(args: &Args, has_problems: bool) -> String {
    let card = args.device.as_deref().map_or("a card", |name| name.trim_end_matches(':'));
    match (has_problems, args.pid) {
        (true, _) => format!("cannot read the status of {card}"),
        (false, None) => format!(
            "no process has {card} open with a status socket; an application must ask for one with \
             OpenOptions::status_socket"
        ),
        (false, Some(pid)) => {
            let all = StatusSocket::all().unwrap_or_default();
            let others: BTreeSet<_> =
                all.iter().map(StatusSocket::process_id).filter(|&id| id != pid).collect();
            let hint = if others.is_empty() {
                String::new()
            } else {
                format!("; these have one: {others:?}")
            };
            format!("process {pid} does not have {card} open with a status socket{hint}")
        }
    }
}

fn report(args: &Args, cards: &[&Card]) -> Result<String> {
    if args.prometheus {
        return prometheus::report(cards, args.all);
    }
    if args.json {
        let simulated = cards.iter().any(|card| card.snapshot.simulated);
        let cards = cards.iter().map(|card| card.to_json()).collect::<Result<Vec<_>>>()?;
        return Ok(printable_json(&json!({ "simulated": simulated, "cards": cards })) + "\n");
    }
    let mut parts: Vec<_> = cards.iter().map(|card| text::report(card, args.all)).collect();
    if parts.is_empty() {
        parts.push("No card is open.\n".into());
    }
    Ok(match (args.watch, io::stdout().is_terminal()) {
        (true, true) => format!("{CLEAR_SCREEN}{}", parts.join("\n")),
        (true, false) => parts.join("\n") + "\n",
        (false, _) => parts.join("\n"),
    })
}

impl Reader {
    /// Reads each socket, and returns what went wrong with those that could not be read.
    fn read(&mut self, args: &Args) -> Result<Vec<String>> {
        let mut sockets = StatusSocket::all()?;
        let is_of = |process_id| args.pid.is_none_or(|pid| pid == process_id);
        sockets.retain(|socket| is_of(socket.process_id()) && !self.others.contains(socket));
        let is_named = |name: &str| {
            args.device
                .as_deref()
                .is_none_or(|wanted| wanted == name || wanted == "sim:" && name.starts_with(wanted))
        };
        let (earlier, mut problems) = (std::mem::take(&mut self.cards), Vec::new());
        for (socket, answer) in sockets.chunks(AT_ONCE).flat_map(read_together) {
            match answer {
                Ok(snapshot) if is_named(&snapshot.device) && is_of(snapshot.process_id) => {
                    let rates = earlier
                        .get(socket)
                        .and_then(|card| Rates::between(&card.snapshot, &snapshot));
                    self.cards.insert(socket.clone(), Card { snapshot, rates });
                }
                Ok(_) => _ = self.others.insert(socket.clone()),
                Err(Error::System { cause, .. })
                    if cause.kind() == ErrorKind::ConnectionRefused => {}
                Err(error) => {
                    let text = format!("process {}: {error}", socket.process_id());
                    problems.push(crate::output::printable(&text));
                }
            }
        }
        Ok(problems)
    }

    /// The cards in order, without a failed one that its process has opened again since.
    fn current(&self) -> Vec<&Card> {
        fn key(card: &Card) -> (u32, &str, &str) {
            (card.snapshot.process_id, &card.snapshot.device, &card.snapshot.node_guid)
        }
        let mut cards: Vec<&Card> = self.cards.values().collect();
        cards.sort_by_key(|card| {
            (key(card), card.snapshot.fault.is_some(), card.snapshot.uptime_ms)
        });
        cards.dedup_by(|later, first| key(later) == key(first) && later.snapshot.fault.is_some());
        cards
    }
}

fn read_together(sockets: &[StatusSocket]) -> Vec<(&StatusSocket, mthca::Result<Snapshot>)> {
    thread::scope(|scope| {
        let start = |socket| scope.spawn(move || (socket, StatusSocket::read(socket, TIMEOUT)));
        let reads: Vec<_> = sockets.iter().map(start).collect();
        reads.into_iter().filter_map(|read| read.join().ok()).collect()
    })
}

impl Card {
    fn to_json(&self) -> Result<Value> {
        let mut card = serde_json::to_value(&self.snapshot)?;
        if let Some(rates) = &self.rates {
            rates.add_to(&self.snapshot, &mut card);
        }
        Ok(card)
    }
}

/// The name that JSON has for a state.
fn name_of(state: &impl serde::Serialize) -> String {
    json!(state).as_str().unwrap_or("unknown").into()
}

/// The fields of a plain value, by the names that JSON has for them.
fn fields_of(value: &impl serde::Serialize) -> serde_json::Map<String, Value> {
    if let Value::Object(fields) = json!(value) { fields } else { serde_json::Map::new() }
}

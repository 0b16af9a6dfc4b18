//! `mthca sim`: serves simulated cards over vfio-user.

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use mthca_sim::{Fabric, Model, Server};
use serde_json::json;

use crate::output::{remark, say};

const REPORT_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca sim --card sinai:/tmp/a.sock --card tavor:/tmp/b.sock")]
pub struct Args {
    /// A card and the socket to serve it on. Two cards are cabled port 1 to port 1, and more to a
    /// 24-port switch
    #[arg(long = "card", value_name = "MODEL:SOCKET", required = true, value_parser = parse_card)]
    cards: Vec<(Model, PathBuf)>,

    /// Record the packets on the cables, for Wireshark
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,

    /// Cable the cards to the switch even if there are only one or two
    #[arg(long)]
    switch: bool,

    /// Also cable each card's port 2, to the other card's or to the switch
    #[arg(long)]
    both_ports: bool,

    /// Give cards that have their own memory no BAR for it
    #[arg(long)]
    hidden_memory: bool,

    /// Print one JSON object for each card once it is served, and one with the violations at the end
    #[arg(long)]
    json: bool,
}

fn parse_card(text: &str) -> Result<(Model, PathBuf), Box<dyn Error + Send + Sync>> {
    let parts = text.split_once(':').filter(|(_, socket)| !socket.is_empty());
    let (model, socket) = parts.ok_or("expected MODEL:SOCKET, such as sinai:/tmp/card.sock")?;
    Ok((model.parse()?, socket.into()))
}

/// Serves until SIGINT or SIGTERM, and fails if any driver broke a rule.
pub fn run(args: &Args) -> Result<ExitCode, Box<dyn Error>> {
    let stop = crate::stop_flag()?;

    let mut builder = args.cards.iter().fold(Fabric::builder(), |all, card| all.card(card.0));
    if let Some(path) = &args.pcap {
        builder = builder.pcap(path);
    }
    if args.switch {
        builder = builder.switch();
    }
    if args.both_ports {
        builder = builder.both_ports();
    }
    if args.hidden_memory {
        builder = builder.hidden_memory();
    }
    let fabric = builder.build()?;
    let mut servers = Vec::new();
    for (card, (model, socket)) in (0..).map_while(|index| fabric.card(index)).zip(&args.cards) {
        servers.push(Server::start(card, socket)?);
        let (card, model, socket) =
            (servers.len() - 1, model.to_string(), socket.to_string_lossy());
        if args.json {
            say(json!({ "card": card, "model": model, "socket": socket }))?;
        } else {
            say(format!("card {card}: simulated {model} on {socket}"))?;
        }
    }

    let mut reported = 0;
    let mut stopping = false;
    while !stopping {
        thread::sleep(REPORT_INTERVAL);
        stopping = stop.load(Ordering::Relaxed);
        for violation in fabric.violations().iter().skip(reported) {
            remark(format!("violation: {violation}"));
            reported += 1;
        }
        fabric.flush_capture()?;
    }
    if args.json {
        say(json!({ "violations": reported }))?;
    } else {
        say(format!("{reported} violations"))?;
    }
    Ok(if reported == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

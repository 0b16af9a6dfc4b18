//! `mthca rping`.

mod protocol;

use std::io::{self, Write};
use std::net::SocketAddrV4;
use std::path::PathBuf;

use clap::value_parser;
use mthca::Device;
use serde_json::json;

use self::protocol::Tally;
use crate::cards::{Cards, Selection};
use crate::host::{Ends, Host, Meeting, Role};
use crate::{Result, interrupt};

/// The stock rping can be the other end. With two cards, the second is.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca rping --iters 100
  mthca rping --device 03:00.0 --ip 192.0.2.1 --listen
  mthca rping --device 03:00.0 --ip 192.0.2.2 --connect 192.0.2.1")]
pub struct Args {
    #[command(flatten)]
    cards: Selection,
    #[command(flatten)]
    meeting: Meeting,
    /// Pings to send, or for a server to expect [default: 10, or as many as the client sends]
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    iters: Option<u64>,
    /// Bytes in each ping, or for a server the most [default: 64, or 65535]
    #[arg(long, value_name = "BYTES", value_parser = value_parser!(u16).range(1..))]
    size: Option<u16>,
    /// Write the packets of simulated cards to a file that Wireshark opens
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let cards = args.meeting.open(&args.cards, args.pcap.as_deref())?;
    let report = args.exchange(&cards.devices).map(|tally| args.report(&cards, &tally));
    // A broken rule would explain any other failure, so it comes first.
    Ok(writeln!(io::stdout(), "{}", cards.close().and(report)?)?)
}

impl Args {
    /// What the first card has seen.
    fn exchange(&self, devices: &[Device]) -> Result<Tally> {
        let (client, server, listener) = match self.meeting.ends(devices)? {
            Ends::Client(host, server) => return self.ping(&host, server),
            Ends::Server(host, listener) => return self.serve(&host, listener),
            Ends::Both { client, server, listener } => (client, server, listener),
        };
        let address = server.address_of(&listener);
        std::thread::scope(|scope| {
            let serving = scope.spawn(|| self.serve(&server, listener).map_err(|e| e.to_string()));
            let pinged = self.ping(&client, address);
            let served = serving.join().map_err(|_| "the server's thread panicked")?;
            interrupt::check()?;
            let (pinged, served) = (pinged?, served?);
            Ok(if self.meeting.role() == Role::Server { served } else { pinged })
        })
    }

    fn ping(&self, host: &Host, server: SocketAddrV4) -> Result<Tally> {
        host.ping(server, self.iters.unwrap_or(10), self.size.unwrap_or(64).into())
    }

    fn serve(&self, host: &Host, listener: mthca::Listener<mthca::Rc>) -> Result<Tally> {
        let tally = host.serve(listener, self.size.unwrap_or(u16::MAX).into())?;
        match self.iters {
            Some(count) if count != tally.pings => {
                Err(format!("the client sent {} pings, not {count}", tally.pings).into())
            }
            _ => Ok(tally),
        }
    }

    fn report(&self, cards: &Cards, &Tally { peer, pings, bytes }: &Tally) -> String {
        let role = self.meeting.role();
        if self.json {
            let report = json!({
                "simulated": cards.are_simulated(),
                "devices": cards.names,
                "role": role.name(),
                "peer_ip": peer.ip().to_string(),
                "peer_port": peer.port(),
                "iterations": pings,
                "total_bytes": bytes,
                "verified_bytes": if role == Role::Client { bytes } else { 0 },
            });
            report.to_string()
        } else if role == Role::Server {
            format!("{}\nServed {pings} pings from {peer}; {bytes} bytes", cards.heading())
        } else {
            format!("{}\n{pings} pings to {peer}; {bytes} bytes verified", cards.heading())
        }
    }
}

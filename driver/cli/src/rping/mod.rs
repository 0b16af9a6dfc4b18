//! `mthca rping`: its flags and its report.

mod protocol;

use std::io::{self, Write};
use std::net::SocketAddrV4;

use clap::value_parser;
use mthca::Device;
use serde_json::json;

use self::protocol::PingTotals;
use crate::cards::{DeviceArgs, OpenCards};
use crate::rendezvous::{IpPort, LocalEnds, RendezvousArgs};
use crate::role::Role;
use crate::{Result, signal};

/// The other end can be librdmacm's rping. With two cards, it is the second card.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca rping --iters 100
  mthca rping --device 03:00.0 --ip 192.0.2.1 --listen
  mthca rping --device 03:00.0 --ip 192.0.2.2 --connect 192.0.2.1
  mthca rping --device 03:00.0 --ip 192.0.2.1 --listen --pkey 0x8001 --no-subnet-manager")]
pub struct Args {
    #[command(flatten)]
    cards: DeviceArgs,
    #[command(flatten)]
    rendezvous: RendezvousArgs,
    /// Pings to send, or for a server to expect [default: 10, or as many as the client sends]
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    iters: Option<u64>,
    /// Bytes in each ping, or for a server the most that it accepts [default: 64, or 65535]
    #[arg(long, value_name = "BYTES", value_parser = value_parser!(u16).range(1..))]
    size: Option<u16>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let cards = args.rendezvous.open(&args.cards)?;
    let report = args.exchange(&cards.devices).map(|totals| args.report(&cards, &totals));
    // A violation of the simulator's rules would explain any other failure, so it is reported
    // first.
    Ok(writeln!(io::stdout(), "{}", cards.close().and(report)?)?)
}

impl Args {
    /// Runs the ends that are in this process, and returns the totals of the first card.
    fn exchange(&self, devices: &[Device]) -> Result<PingTotals> {
        let (client, server, listener) = match self.rendezvous.local_ends(devices)? {
            LocalEnds::Client(ip_port, server) => return self.ping(&ip_port, server),
            LocalEnds::Server(ip_port, listener) => return self.serve(&ip_port, listener),
            LocalEnds::Both { client, server, listener } => (client, server, listener),
        };
        let address = server.address_of(&listener);
        std::thread::scope(|scope| {
            let serving = scope.spawn(|| self.serve(&server, listener).map_err(|e| e.to_string()));
            let pinged = self.ping(&client, address);
            let served = serving.join().map_err(|_| "the server's thread panicked")?;
            signal::check()?;
            let (pinged, served) = (pinged?, served?);
            Ok(if self.rendezvous.role() == Role::Server { served } else { pinged })
        })
    }

    fn ping(&self, ip_port: &IpPort, server: SocketAddrV4) -> Result<PingTotals> {
        ip_port.ping(server, self.iters.unwrap_or(10), self.size.unwrap_or(64).into())
    }

    fn serve(&self, ip_port: &IpPort, listener: mthca::Listener<mthca::Rc>) -> Result<PingTotals> {
        let totals = ip_port.serve(listener, self.size.unwrap_or(u16::MAX).into())?;
        match self.iters {
            Some(count) if count != totals.pings => {
                Err(format!("the client sent {} pings, not {count}", totals.pings).into())
            }
            _ => Ok(totals),
        }
    }

    fn report(&self, cards: &OpenCards, &PingTotals { peer, pings, bytes }: &PingTotals) -> String {
        let role = self.rendezvous.role();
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

//! `mthca rping`.

mod protocol;

use std::io::{self, Write};
use std::net::{AddrParseError, Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;
use mthca::{Device, OpenOptions};
use serde_json::json;

use self::protocol::{Host, Tally};
use crate::cards::{Cards, Selection};
use crate::{Result, interrupt};

/// That of the stock rping.
const DEFAULT_PORT: u16 = 7174;
/// For two cards, whose addresses nobody else needs to know.
const DEFAULT_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// The stock rping can be the other end. With two cards, the second is.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca rping --count 100
  mthca rping --device 03:00.0 --ip 192.0.2.1 --listen
  mthca rping --device 03:00.0 --ip 192.0.2.2 --connect 192.0.2.1")]
pub struct Args {
    #[command(flatten)]
    cards: Selection,
    /// The IPv4 address to give the port [default with two cards: 192.0.2.1]
    #[arg(long, value_name = "LOCAL")]
    ip: Option<Ipv4Addr>,
    /// Serve one client
    #[arg(long)]
    listen: bool,
    /// Be the client of the server at this IP address, or IP:PORT
    #[arg(long, value_name = "ADDR", value_parser = parse_address, conflicts_with = "listen")]
    connect: Option<SocketAddrV4>,
    /// The port number to listen at
    #[arg(long, default_value_t = DEFAULT_PORT, conflicts_with = "connect")]
    port: u16,
    /// Pings to send, or for a server to expect [default: 10, or as many as the client sends]
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Bytes in each ping, or for a server the most [default: 64, or 65535]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    size: Option<u16>,
    /// The InfiniBand port to use on each card
    #[arg(long, default_value_t = 1)]
    ib_port: u8,
    /// Seconds to wait for the link, a client and each message
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    /// Leave it to another subnet manager to activate the port
    #[arg(long)]
    no_subnet_manager: bool,
    /// Write the packets of simulated cards to a file that Wireshark opens
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let has_role = args.listen || args.connect.is_some();
    if args.cards.is_one_real_card() && !(has_role && args.ip.is_some()) {
        return Err("one card needs --ip LOCAL, and either --listen or --connect ADDR".into());
    }
    crate::stop_flag()?;
    let options = OpenOptions::new().subnet_manager(!args.no_subnet_manager);
    let cards = args.cards.open(options, args.pcap.as_deref())?;
    let report = args.exchange(&cards.devices).map(|tally| args.report(&cards, &tally));
    // A broken rule would explain any other failure, so it comes first.
    Ok(writeln!(io::stdout(), "{}", cards.close().and(report)?)?)
}

impl Args {
    /// What the first card has seen.
    fn exchange(&self, devices: &[Device]) -> Result<Tally> {
        let own_ip = self.ip.unwrap_or(DEFAULT_IP);
        // The other address of its /30.
        let neighbour = SocketAddrV4::new(Ipv4Addr::from_bits(own_ip.to_bits() ^ 3), self.port);
        let peer = self.connect.unwrap_or(neighbour);
        let timeout = Duration::from_secs(self.timeout.into());
        let host = |device: &Device, ip: Ipv4Addr| Host::new(device, self.ib_port, ip, timeout);
        let own = host(&devices[0], own_ip)?;
        let Some(second) = devices.get(1) else {
            return match self.connect {
                Some(server) => self.ping(&own, server),
                None => self.serve(&own, own.listen(self.port)?),
            };
        };
        if *peer.ip() == own_ip {
            return Err("the two cards need different addresses".into());
        }
        let other = host(second, *peer.ip())?;
        let (client, server) = if self.listen { (&other, &own) } else { (&own, &other) };
        let listener = server.listen(peer.port())?;
        let address = server.address_of(&listener);
        std::thread::scope(|scope| {
            let serving = scope.spawn(|| self.serve(server, listener).map_err(|e| e.to_string()));
            let pinged = self.ping(client, address);
            let served = serving.join().map_err(|_| "the server's thread panicked")?;
            interrupt::check()?;
            let (pinged, served) = (pinged?, served?);
            Ok(if self.listen { served } else { pinged })
        })
    }

    fn ping(&self, host: &Host, server: SocketAddrV4) -> Result<Tally> {
        host.ping(server, self.count.unwrap_or(10), self.size.unwrap_or(64).into())
    }

    fn serve(&self, host: &Host, listener: mthca::Listener<mthca::Rc>) -> Result<Tally> {
        let tally = host.serve(listener, self.size.unwrap_or(u16::MAX).into())?;
        match self.count {
            Some(count) if count != tally.pings => {
                Err(format!("the client sent {} pings, not {count}", tally.pings).into())
            }
            _ => Ok(tally),
        }
    }

    fn report(&self, cards: &Cards, &Tally { peer, pings, bytes }: &Tally) -> String {
        if self.json {
            let report = json!({
                "simulated": cards.are_simulated(),
                "devices": cards.names,
                "role": if self.listen { "server" } else { "client" },
                "peer": peer.to_string(),
                "pings": pings,
                "bytes": bytes,
            });
            report.to_string()
        } else if self.listen {
            format!("{}\nServed {pings} pings from {peer}; {bytes} bytes", cards.heading())
        } else {
            format!("{}\n{pings} pings to {peer}; {bytes} bytes verified", cards.heading())
        }
    }
}

fn parse_address(text: &str) -> std::result::Result<SocketAddrV4, &'static str> {
    let with_default_port = |_: AddrParseError| Ok(SocketAddrV4::new(text.parse()?, DEFAULT_PORT));
    text.parse()
        .or_else(with_default_port)
        .map_err(|_: AddrParseError| "the forms are 192.0.2.1 and 192.0.2.1:7174")
}

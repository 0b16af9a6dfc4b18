//! `mthca pingpong`: bounces messages between two cards, checks their bytes and reports the
//! latency.

mod end;
mod exchange;
mod queues;
mod report;

use std::time::{Duration, Instant};

use mthca::{Device, Mtu, OpenOptions};

use self::end::{PingpongSettings, UnconnectedEnd};
use self::exchange::TcpExchange;
use self::queues::QpType;
use self::report::PingpongReport;
use crate::Result;
use crate::cards::DeviceArgs;
use crate::role::Role;

/// The defaults are those of ibv_rc_pingpong, ibv_uc_pingpong and ibv_ud_pingpong, so that one of
/// those can be the other end.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca pingpong --transport ud --size 256        between two simulated cards
  mthca pingpong --device 03:00.0                 the server
  mthca pingpong --device 03:00.0 server.example  its client")]
pub struct Args {
    #[command(flatten)]
    cards: DeviceArgs,
    /// With one real card: the server to connect to. Without it, this end is the server
    host: Option<String>,
    /// With one real card: the TCP port on which the two ends swap addresses [default: 18515]
    #[arg(long, value_name = "TCP_PORT")]
    port: Option<u16>,
    /// The transport of the queue pairs
    #[arg(long, value_enum, default_value_t = QpType::Rc)]
    transport: QpType,
    /// Bytes in each message [default: 4096, or 1024 for ud]
    #[arg(long, value_name = "BYTES")]
    size: Option<usize>,
    /// The number of round trips
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
    iters: u64,
    /// The MTU of an rc or uc connection: 256, 512, 1024 or 2048
    #[arg(long, value_name = "BYTES", default_value = "1024", value_parser = parse_mtu)]
    mtu: Mtu,
    /// The InfiniBand port to use on each card
    #[arg(long, default_value_t = 1)]
    ib_port: u8,
    /// Seconds to wait for the link, the server and each message
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Leave it to another subnet manager to activate the port
    #[arg(long)]
    no_subnet_manager: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let timeout = Duration::from_secs(args.timeout.into());
    let size = args.size.unwrap_or(if args.transport == QpType::Ud { 1024 } else { 4096 });
    let settings = PingpongSettings {
        transport: args.transport,
        size,
        mtu: args.mtu,
        ib_port: args.ib_port,
        timeout,
    };
    let tcp = if args.cards.is_one_external_card() {
        Some(TcpExchange::new(args.host.as_deref(), args.port)?)
    } else if args.host.is_some() || args.port.is_some() {
        return Err(
            "HOST and --port are for one real card; here both ends are in this process".into()
        );
    } else {
        None
    };

    let cards = args.cards.open(OpenOptions::new().subnet_manager(!args.no_subnet_manager))?;
    let role = tcp.as_ref().map_or(Role::Client, TcpExchange::role);
    let mut report = PingpongReport::new(&cards, role, args.transport, size, args.iters)?;
    let outcome = match tcp {
        Some(tcp) => one_end(&cards.devices[0], tcp, settings, &mut report),
        None => both_ends(&cards.devices, settings, &mut report),
    };
    // A violation of the simulator's rules would explain any other failure, so it is reported
    // first.
    cards.close().and(outcome)?;
    Ok(report.print(args.json)?)
}

fn both_ends(
    devices: &[Device],
    settings: PingpongSettings,
    report: &mut PingpongReport,
) -> Result<()> {
    let client = UnconnectedEnd::new(&devices[0], Role::Client, settings)?;
    let server = UnconnectedEnd::new(&devices[1], Role::Server, settings)?;
    let (client_address, server_address) = (client.endpoint()?, server.endpoint()?);
    let (mut client, mut server) =
        (client.connect(server_address)?, server.connect(client_address)?);
    for round in 0..report.iterations {
        let (ping, pong) = (client.prepare(round)?, server.prepare(round)?);
        let start = Instant::now();
        client.send(ping, round)?;
        let ping = server.receive()?;
        server.send(pong, round)?;
        let pong = client.receive()?;
        report.record_round_trip(start.elapsed());
        report.verified_bytes += server.check(ping, round)? + client.check(pong, round)?;
    }
    client.finish().and(server.finish())
}

fn one_end(
    device: &Device,
    tcp: TcpExchange,
    settings: PingpongSettings,
    report: &mut PingpongReport,
) -> Result<()> {
    let role = tcp.role();
    let unconnected = UnconnectedEnd::new(device, role, settings)?;
    let own = unconnected.endpoint()?;
    let (mut end, socket) = tcp.swap(own, settings.timeout, |peer| unconnected.connect(peer))?;

    let mut last_sent: Option<Instant> = None;
    for round in 0..report.iterations {
        let message = end.prepare(round)?;
        let received = if role == Role::Client {
            let start = Instant::now();
            end.send(message, round)?;
            end.receive().inspect(|_| report.record_round_trip(start.elapsed()))?
        } else {
            let ping = end.receive()?;
            if let Some(sent) = last_sent.replace(Instant::now()) {
                report.record_round_trip(sent.elapsed());
            }
            end.send(message, round)?;
            ping
        };
        report.verified_bytes += end.check(received, round)?;
    }
    end.finish()?;
    exchange::wait_for_peer_to_finish(&socket, settings.timeout);
    Ok(())
}

fn parse_mtu(text: &str) -> std::result::Result<Mtu, &'static str> {
    text.parse().ok().and_then(Mtu::from_bytes).ok_or("it must be 256, 512, 1024 or 2048")
}

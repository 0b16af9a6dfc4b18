//! `mthca perf`: measures latency or bandwidth over an RC connection, in the manner of perftest.

mod client;
mod connection;
mod plan;
mod report;
mod server;
mod spin;

use std::io::{self, Write};
use std::net::SocketAddrV4;

use clap::value_parser;
use mthca::Device;

use self::client::Client;
use self::connection::{PendingConnection, PerfConnection};
use self::plan::{ATOMIC_SIZE, MAX_DEPTH, MAX_SIZE, PerfOp, TestPlan};
use self::report::PerfReport;
use crate::Result;
use crate::cards::DeviceArgs;
use crate::rendezvous::{IpPort, LocalEnds, RendezvousArgs};

/// Without `--iters`, the test of one message size moves at most this many bytes.
const DEFAULT_VOLUME: u64 = 512 << 20;

const EXAMPLES: &str = "\
Examples:
  mthca perf send                                    Latency between two simulated cards
  mthca perf write --bandwidth --all                 Bandwidth at every size
  mthca perf read --device 03:00.0 --device 04:00.0  Between two cabled cards of this host

Between two hosts, where the client chooses the sizes and prints the figures:
  mthca perf send --device 03:00.0 --ip 192.0.2.1 --listen
  mthca perf send --device 03:00.0 --ip 192.0.2.2 --connect 192.0.2.1 --bandwidth";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What to measure, on a reliable connection
    operation: PerfOp,
    #[command(flatten)]
    cards: DeviceArgs,
    /// Measure bandwidth and message rate instead of latency
    #[arg(long)]
    bandwidth: bool,
    /// Bytes in each message, up to 8 MiB [default: 2, or 65536 for bandwidth]
    #[arg(long, value_name = "BYTES", value_parser = value_parser!(u32).range(1..=MAX_SIZE as i64))]
    size: Option<u32>,
    /// Sweep the sizes from 2 bytes to 8 MiB
    #[arg(long, conflicts_with = "size")]
    all: bool,
    /// Messages of each size [default: 1000, or 5000 for bandwidth, but at most 512 MiB]
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    iters: Option<u64>,
    /// The most requests that are outstanding at once, as far as their messages fit in 4 MiB
    #[arg(long, default_value_t = 128, requires = "bandwidth")]
    #[arg(value_parser = value_parser!(u16).range(1..=MAX_DEPTH as i64))]
    tx_depth: u16,
    /// Requests that share one doorbell and one completion, up to the number outstanding
    #[arg(long, default_value_t = 1, requires = "bandwidth")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    post_list: u32,
    #[command(flatten)]
    rendezvous: RendezvousArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let plans = args.plans()?;
    let cards = args.rendezvous.open(&args.cards)?;
    let mut report = PerfReport::new(&cards, args.rendezvous.role(), args.operation, args.json);
    let outcome = args.perform(&cards.devices, &plans, &mut report);
    let json = report.finish();
    // A violation of the simulator's rules would explain any other failure, so it is reported
    // first.
    cards.close().and(outcome)?;
    Ok(json.map_or(Ok(()), |json| writeln!(io::stdout(), "{json}"))?)
}

impl Args {
    /// One plan for each message size. Each plan gets a connection of its own.
    fn plans(&self) -> Result<Vec<TestPlan>> {
        let sizes = match (self.operation, self.size, self.all) {
            (PerfOp::Atomic, None | Some(ATOMIC_SIZE), false) => vec![ATOMIC_SIZE],
            (PerfOp::Atomic, ..) => {
                return Err("an atomic has 8 bytes, and no other size".into());
            }
            (_, Some(size), _) => vec![size],
            (_, None, true) => (1..=MAX_SIZE.ilog2()).map(|log| 1 << log).collect(),
            (_, None, false) => vec![if self.bandwidth { 65536 } else { 2 }],
        };
        let usual = if self.bandwidth { 5000 } else { 1000 };
        let plan = |&size: &u32| TestPlan {
            operation: self.operation,
            bandwidth: self.bandwidth,
            last: sizes.last() == Some(&size),
            size: size.into(),
            iterations: self.iters.unwrap_or(usual.min(DEFAULT_VOLUME / u64::from(size))).into(),
            tx_depth: if self.bandwidth { self.tx_depth } else { 2 }.into(),
        };
        Ok(sizes.iter().map(plan).collect())
    }

    fn perform(
        &self,
        devices: &[Device],
        plans: &[TestPlan],
        report: &mut PerfReport,
    ) -> Result<()> {
        match self.rendezvous.local_ends(devices)? {
            LocalEnds::Client(ip_port, address) => {
                self.measure(&ip_port, address, || Ok(None), plans, report)
            }
            LocalEnds::Both { client, server, mut listener } => {
                let address = server.address_of(&listener);
                let accept = || server::accept(&server, &mut listener, self.operation).map(Some);
                self.measure(&client, address, accept, plans, report)
            }
            LocalEnds::Server(ip_port, mut listener) => loop {
                let conn = server::accept(&ip_port, &mut listener, self.operation)?;
                let plan = server::serve(conn, ip_port.timeout)?;
                report.add(&plan, None)?;
                if plan.last {
                    return Ok(());
                }
            },
        }
    }

    /// Runs the client for each plan. If the server is in this process, `accept` returns its end of
    /// each connection.
    fn measure(
        &self,
        ip_port: &IpPort,
        address: SocketAddrV4,
        mut accept: impl FnMut() -> Result<Option<PerfConnection>>,
        plans: &[TestPlan],
        report: &mut PerfReport,
    ) -> Result<()> {
        for plan in plans {
            let pending = PendingConnection::new(ip_port, *plan, |qp, options| {
                qp.start_connecting(address, options)
            })?;
            let server = accept()?;
            let client =
                Client { conn: pending.finish(ip_port, None)?, server, timeout: ip_port.timeout };
            report.add(plan, Some(&client.measure(self.post_list)?))?;
        }
        Ok(())
    }
}

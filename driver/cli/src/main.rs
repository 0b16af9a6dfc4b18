//! The `mthca` command. It uses the library's public API only.

mod cards;
mod events;
mod info;
mod pingpong;
mod rping;
mod sim;
mod sm;

use std::error::Error;
use std::io;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::{Parser, Subcommand};
use signal_hook::consts::{SIGINT, SIGTERM};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Drives Mellanox InfiniHost InfiniBand cards from userspace, or simulated ones.
#[derive(Parser)]
#[command(name = "mthca", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Open a card and show its identity, limits and ports
    Info(info::Args),
    /// Bounce messages between two cards, check every byte and show the latency
    Pingpong(pingpong::Args),
    /// Connect by IP address and exchange RDMA reads and writes, as the stock rping does
    Rping(rping::Args),
    /// Open a card and print its events as they come, until interrupted
    Events(events::Args),
    /// Manage the subnet of a cable or one switch, until interrupted
    Sm(sm::Args),
    /// Serve simulated cards over vfio-user, for QEMU
    Sim(sim::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    log_to_stderr();
    let outcome = match &cli.command {
        Command::Info(args) => info::run(args).map(|()| ExitCode::SUCCESS),
        Command::Pingpong(args) => pingpong::run(args).map(|()| ExitCode::SUCCESS),
        Command::Rping(args) => rping::run(args).map(|()| ExitCode::SUCCESS),
        Command::Events(args) => events::run(args).map(|()| ExitCode::SUCCESS),
        Command::Sm(args) => sm::run(args).map(|()| ExitCode::SUCCESS),
        Command::Sim(args) => sim::run(args),
    };
    match outcome {
        Ok(code) => code,
        // Whoever was reading has seen enough.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("mthca: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Becomes true at SIGINT or SIGTERM, which then no longer end the process.
fn stop_flag() -> io::Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&stop))?;
    }
    Ok(stop)
}

fn log_to_stderr() {
    let filter: Option<Targets> = std::env::var("RUST_LOG").ok().and_then(|text| text.parse().ok());
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().with_writer(io::stderr))
        .with(filter.unwrap_or_else(|| Targets::new().with_default(LevelFilter::WARN)))
        .init();
}

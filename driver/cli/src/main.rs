//! The `mthca` command: its subcommands, logging and exit codes. It uses the library's public API
//! only.

mod cards;
mod checklist;
mod doctor;
mod events;
mod host;
mod info;
mod latency;
mod manuals;
mod monitor;
mod output;
mod perf;
mod pingpong;
mod rendezvous;
mod role;
mod rping;
mod run;
mod selftest;
mod signal;
mod sim;
mod sm;
mod status;
mod switch;

use std::error::Error;
use std::fmt::Display;
use std::io;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use self::signal::Interrupted;

/// The exit code that a shell reports for a command that Ctrl-C has ended.
const INTERRUPTED: u8 = 130;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Drives Mellanox InfiniHost InfiniBand cards from userspace, or simulated ones.
#[derive(Parser)]
#[command(
    name = "mthca",
    version,
    after_help = "Examples:
  mthca pingpong                         between two simulated cards
  mthca run -- ibv_devinfo               a libibverbs program, on a simulated card
  mthca list                             the real ones
  sudo mthca bind 03:00.0 --user $USER   take one from the kernel
  mthca selftest --device 03:00.0        test it, with no cable

Logs go to stderr and follow RUST_LOG, such as RUST_LOG=debug."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show this machine's InfiniHost cards, without opening them
    List(host::ListArgs),
    /// Hand a card to vfio-pci, until the next boot or for good
    Bind(host::BindArgs),
    /// Give a card back to the kernel's driver, and end a persistent binding
    Unbind(host::UnbindArgs),
    /// Say what keeps a card from working, and how to mend it
    Doctor(doctor::Args),
    /// Run one card through commands, interrupts and every verb, with no cable
    Selftest(selftest::Args),
    /// Open a card and show its identity, limits and ports
    Info(info::Args),
    /// Show what the cards that other processes have open are doing
    Status(status::Args),
    /// Bounce messages between two cards, check every byte and show the latency
    Pingpong(pingpong::Args),
    /// Connect by IP address and exchange RDMA reads and writes, as librdmacm's rping does
    Rping(rping::Args),
    /// Measure the latency or bandwidth of sends, writes, reads or atomics between two cards
    Perf(perf::Args),
    /// Open a card and print its events as they come, until interrupted
    Events(events::Args),
    /// Run the subnet manager for a cable or one switch, until interrupted
    Sm(sm::Args),
    /// Run a simulated switch for other processes, or serve simulated cards over vfio-user
    Sim(sim::Args),
    /// Run a program that was built for libibverbs, on a card or on simulated ones
    Run(run::Args),
}

fn main() -> ExitCode {
    let outcome = match std::env::var_os(manuals::VARIABLE) {
        Some(share) => manuals::write(Cli::command(), share.as_ref()).map(|()| ExitCode::SUCCESS),
        None => dispatch(&Cli::parse().command),
    };
    match outcome {
        Ok(code) => code,
        // The reader of our output, such as `head`, has closed the pipe. That is not a failure.
        Err(error)
            if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            output::remark(format!("mthca: {error}"));
            if error.is::<Interrupted>() { INTERRUPTED.into() } else { ExitCode::FAILURE }
        }
    }
}

fn dispatch(command: &Command) -> Result<ExitCode> {
    log_to_stderr();
    match command {
        Command::List(args) => host::list(args).map(|()| ExitCode::SUCCESS),
        Command::Bind(args) => host::bind(args).map(|()| ExitCode::SUCCESS),
        Command::Unbind(args) => host::unbind(args).map(|()| ExitCode::SUCCESS),
        Command::Doctor(args) => doctor::run(args),
        Command::Selftest(args) => selftest::run(args),
        Command::Info(args) => info::run(args).map(|()| ExitCode::SUCCESS),
        Command::Status(args) => status::run(args).map(|()| ExitCode::SUCCESS),
        Command::Pingpong(args) => pingpong::run(args).map(|()| ExitCode::SUCCESS),
        Command::Rping(args) => rping::run(args).map(|()| ExitCode::SUCCESS),
        Command::Perf(args) => perf::run(args).map(|()| ExitCode::SUCCESS),
        Command::Events(args) => events::run(args).map(|()| ExitCode::SUCCESS),
        Command::Sm(args) => sm::run(args).map(|()| ExitCode::SUCCESS),
        Command::Sim(args) => sim::run(args),
        Command::Run(args) => run::run(args),
    }
}

/// Ends the process as clap does for a command line that it cannot parse.
fn refuse_usage(subcommand: &str, reason: impl Display) -> ! {
    let mut cli = Cli::command();
    cli.build();
    let mut command = cli.find_subcommand(subcommand).unwrap_or(&cli).clone();
    command.error(ErrorKind::ArgumentConflict, reason).exit()
}

fn log_to_stderr() {
    let wanted = std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty());
    let ignore = |error: &_| output::remark(format!("mthca: RUST_LOG is ignored: {error}"));
    let filter = wanted.and_then(|text| text.parse::<Targets>().inspect_err(ignore).ok());
    // vfio-ioctls warns of each kind of interrupt that a card lacks, so only its errors are shown.
    let quiet = Targets::new()
        .with_default(LevelFilter::WARN)
        .with_target("vfio_ioctls", LevelFilter::ERROR);
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false))
        .with(filter.unwrap_or(quiet))
        .init();
}

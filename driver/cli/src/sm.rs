//! `mthca sm`.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use mthca::{Device, Event, EventStream, OpenOptions, Port, SubnetManagerInfo, SubnetManagerState};
use serde_json::json;

use crate::cards::{Cards, Selection};
use crate::{Result, events};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca sm --device 03:00.0
  mthca sm --json")]
pub struct Args {
    #[command(flatten)]
    cards: Selection,
    /// Print one JSON object for each change
    #[arg(long)]
    json: bool,
}

/// A port's manager, and what was last printed of it.
struct Watched {
    card: usize,
    port: Port,
    shown: Option<SubnetManagerInfo>,
}

pub fn run(args: &Args) -> Result<()> {
    let stop = crate::stop_flag()?;
    let cards =
        args.cards.open(OpenOptions::new().subnet_manager(true).early_events(true), None)?;
    let streams = cards.devices.iter().map(Device::events).collect::<mthca::Result<_>>()?;
    let outcome = watch(args, &cards, streams, &stop);
    cards.close().and(outcome)
}

fn watch(
    args: &Args,
    cards: &Cards,
    mut streams: Vec<EventStream>,
    stop: &AtomicBool,
) -> Result<()> {
    let out = &mut io::stdout().lock();
    if !args.json {
        writeln!(out, "{}", cards.heading())?;
    }
    let mut managers = Vec::new();
    for (card, device) in cards.devices.iter().enumerate() {
        let ports = (1..).map_while(|number| device.port(number).ok());
        managers.extend(ports.map(|port| Watched { card, port, shown: None }));
    }
    let start = Instant::now();
    while !stop.load(Ordering::Relaxed) {
        for manager in &mut managers {
            let Some(status) = manager.take_change(args.json) else { continue };
            let (card, port) = (manager.card, manager.port.number());
            let seconds = start.elapsed().as_secs_f64();
            if args.json {
                let line = json!({
                    "simulated": cards.are_simulated(),
                    "seconds": seconds,
                    "card": card,
                    "device": cards.names[card],
                    "port": port,
                    "state": name(status.state),
                    "ports": status.ports,
                    "active_ports": status.active_ports,
                    "switches": status.switches,
                    "groups": status.groups,
                });
                writeln!(out, "{line}")?;
            } else {
                writeln!(out, "{seconds:10.3}  card {card} port {port}: {}", describe(&status))?;
            }
        }
        if let Some((card, event @ Event::DeviceFailed(_))) = events::next(&mut streams)? {
            return Err(format!("{}: {event}", cards.names[card]).into());
        }
    }
    Ok(())
}

impl Watched {
    /// Text has the counts only of a master.
    fn take_change(&mut self, json: bool) -> Option<SubnetManagerInfo> {
        let status = self.port.subnet_manager_info()?;
        let is_same = |shown: SubnetManagerInfo| {
            if json { shown == status } else { describe(&shown) == describe(&status) }
        };
        (!self.shown.replace(status).is_some_and(is_same)).then_some(status)
    }
}

fn describe(status: &SubnetManagerInfo) -> String {
    let SubnetManagerInfo { state, ports, active_ports, switches, groups, .. } = status;
    if *state != SubnetManagerState::Master {
        return state.to_string();
    }
    let subnet = if *switches == 0 { "a cable" } else { "a switch" };
    format!(
        "{state} of {subnet}; active ports: {active_ports} of {ports}; multicast groups: {groups}"
    )
}

fn name(state: SubnetManagerState) -> &'static str {
    match state {
        SubnetManagerState::Discovering => "discovering",
        SubnetManagerState::Master => "master",
        SubnetManagerState::Standby => "standby",
        SubnetManagerState::GivenWay => "given_way",
        SubnetManagerState::NeedsOpenSm => "needs_opensm",
        _ => "other",
    }
}

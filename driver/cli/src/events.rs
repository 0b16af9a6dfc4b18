//! `mthca events`: prints the cards' asynchronous events as they come.

use std::time::Duration;

use mthca::{Event, OpenOptions};
use serde_json::{Value, json};

use crate::cards::DeviceArgs;
use crate::monitor::Monitor;
use crate::output::merge;
use crate::{Result, signal};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca events --count 3
  mthca events --device 03:00.0 --json")]
pub struct Args {
    #[command(flatten)]
    cards: DeviceArgs,
    /// Stop after this many events
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this many seconds, which is a failure if --count has not been reached
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: Option<u32>,
    /// Leave it to another subnet manager to activate the ports
    #[arg(long)]
    no_subnet_manager: bool,
    /// Print one JSON object for each event, with its card, its kind and the port or queue
    /// concerned
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let options = OpenOptions::new().subnet_manager(!args.no_subnet_manager);
    Monitor::run(&args.cards, options, args.json, |monitor| watch(args, monitor))
}

fn watch(args: &Args, mut monitor: Monitor<'_>) -> Result<()> {
    let timeout = args.timeout.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
    let mut seen = 0;
    while args.count != Some(seen) {
        if signal::was_received() || monitor.elapsed() >= timeout {
            let Some(count) = args.count else { break };
            signal::check()?;
            return Err(format!("{seen} of {count} events came in {timeout:?}").into());
        }
        if let Some((card, event)) = monitor.next_event()? {
            monitor.print(card, event, fields(event))?;
            seen += 1;
            // The kernel's unbind waits until this process closes the card, so stop as at Ctrl-C.
            if event == Event::RemovalRequested && args.count.is_none_or(|count| count == seen) {
                break;
            }
            monitor.check(card, event)?;
        }
    }
    Ok(())
}

/// The JSON fields of an event: its kind, and the port or queue that it concerns.
fn fields(event: Event) -> Value {
    let concerned = match event {
        Event::PortActive { port }
        | Event::PortDown { port }
        | Event::LidChanged { port }
        | Event::PkeysChanged { port }
        | Event::SubnetManagerChanged { port }
        | Event::ClientReregister { port } => json!({ "port": port }),
        Event::QueuePair { number, .. } => json!({ "queue_pair": number }),
        Event::CompletionQueueError { number } => json!({ "completion_queue": number }),
        Event::SharedReceiveQueueLow { number } | Event::SharedReceiveQueueError { number } => {
            json!({ "shared_receive_queue": number })
        }
        Event::EventQueueError { kind } => json!({ "code": kind }),
        Event::DeviceFailed(fault) => json!({ "fault": fault.to_string() }),
        Event::Lost { count } => json!({ "count": count }),
        _ => json!({}),
    };
    merge(json!({ "kind": event.kind() }), concerned)
}

#[cfg(test)]
mod tests {
    use mthca::QueuePairEvent;

    use super::*;

    #[test]
    fn an_event_has_a_key_for_what_it_concerns() {
        let (number, event) = (0x408, QueuePairEvent::AccessViolation);
        for (event, kind, key, value) in [
            (Event::QueuePair { number, event }, "access_violation", "queue_pair", json!(0x408)),
            (
                Event::CompletionQueueError { number: 9 },
                "completion_queue_error",
                "completion_queue",
                json!(9),
            ),
            (
                Event::SharedReceiveQueueLow { number: 8 },
                "shared_receive_queue_low",
                "shared_receive_queue",
                json!(8),
            ),
            (
                Event::DeviceFailed(mthca::Fault::Gone),
                "device_failed",
                "fault",
                json!("it has gone from the bus"),
            ),
            (Event::Lost { count: 5 }, "lost", "count", json!(5)),
        ] {
            assert_eq!(fields(event), json!({ "kind": kind, key: value }));
        }
    }
}

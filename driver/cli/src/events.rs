//! `mthca events`.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use mthca::{Device, Event, EventStream, OpenOptions, QueuePairEvent};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use serde_json::{Value, json};

use crate::Result;
use crate::cards::{Cards, Selection};

/// The longest that a signal or the timeout goes unnoticed.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mthca events --count 3
  mthca events --device 03:00.0 --json")]
pub struct Args {
    #[command(flatten)]
    cards: Selection,
    /// Stop after this many events
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this many seconds, which is a failure if --count has not been reached
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: Option<u32>,
    /// Leave it to another subnet manager to activate the ports
    #[arg(long)]
    no_subnet_manager: bool,
    /// Print one JSON object for each event, with its card, its kind and the port or queue concerned
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let stop = crate::stop_flag()?;
    let options = OpenOptions::new().subnet_manager(!args.no_subnet_manager).early_events(true);
    let cards = args.cards.open(options, None)?;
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
    let (start, mut seen) = (Instant::now(), 0);
    let timeout = args.timeout.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
    while !stop.load(Ordering::Relaxed) && args.count != Some(seen) {
        if start.elapsed() >= timeout {
            let too_few =
                |count| Err(format!("{seen} of {count} events came in {timeout:?}").into());
            return args.count.map_or(Ok(()), too_few);
        }
        let Some((card, event)) = next(&mut streams)? else { continue };
        let seconds = start.elapsed().as_secs_f64();
        if args.json {
            let mut line = json!({
                "simulated": cards.are_simulated(),
                "seconds": seconds,
                "card": card,
                "device": cards.names[card],
            });
            for (key, value) in fields(event) {
                line[key] = value;
            }
            writeln!(out, "{line}")?;
        } else {
            writeln!(out, "{seconds:10.3}  card {card}: {event}")?;
        }
        if let Event::DeviceFailed(_) = event {
            return Err(format!("{}: {event}", cards.names[card]).into());
        }
        seen += 1;
    }
    Ok(())
}

/// An event and the index of its stream, if one comes within a nap.
pub fn next(streams: &mut [EventStream]) -> io::Result<Option<(usize, Event)>> {
    let mut readable: Vec<PollFd<'_>> =
        streams.iter().map(|stream| PollFd::new(stream, PollFlags::IN)).collect();
    match poll(&mut readable, Some(&NAP)) {
        Ok(_) | Err(Errno::INTR) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(streams.iter_mut().enumerate().find_map(|(index, stream)| Some((index, stream.poll()?))))
}

/// An event's kind, what it concerns, and its text.
fn fields(event: Event) -> impl Iterator<Item = (&'static str, Value)> {
    let on_port = |kind, port: u8| (kind, Some(("port", port.into())));
    let about = |kind, key, value: Value| (kind, Some((key, value)));
    let (kind, subject) = match event {
        Event::PortActive { port } => on_port("port_active", port),
        Event::PortDown { port } => on_port("port_down", port),
        Event::LidChanged { port } => on_port("lid_changed", port),
        Event::PkeysChanged { port } => on_port("pkeys_changed", port),
        Event::SubnetManagerChanged { port } => on_port("subnet_manager_changed", port),
        Event::ClientReregister { port } => on_port("client_reregister", port),
        Event::QueuePair { number, event } => {
            about(queue_pair_kind(event), "queue_pair", number.into())
        }
        Event::CompletionQueueError { number } => {
            about("completion_queue_error", "completion_queue", number.into())
        }
        Event::SharedReceiveQueueLow { number } => {
            about("shared_receive_queue_low", "shared_receive_queue", number.into())
        }
        Event::SharedReceiveQueueError { number } => {
            about("shared_receive_queue_error", "shared_receive_queue", number.into())
        }
        Event::DeviceFailed(fault) => about("device_fatal", "fault", fault.to_string().into()),
        Event::Lost { count } => about("lost", "count", count.into()),
        _ => ("other", None),
    };
    let text = ("text", event.to_string().into());
    [Some(("kind", kind.into())), subject, Some(text)].into_iter().flatten()
}

fn queue_pair_kind(event: QueuePairEvent) -> &'static str {
    match event {
        QueuePairEvent::CommunicationEstablished => "communication_established",
        QueuePairEvent::Disconnected => "disconnected",
        QueuePairEvent::Drained => "drained",
        QueuePairEvent::PathMigrated => "path_migrated",
        QueuePairEvent::PathMigrationFailed => "path_migration_failed",
        QueuePairEvent::LastReceive => "last_receive",
        QueuePairEvent::InvalidRequest => "invalid_request",
        QueuePairEvent::AccessViolation => "access_violation",
        QueuePairEvent::Fatal => "queue_pair_fatal",
        _ => "other",
    }
}

#[cfg(test)]
mod tests {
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
                "device_fatal",
                "fault",
                json!("it has gone from the bus"),
            ),
            (Event::Lost { count: 5 }, "lost", "count", json!(5)),
        ] {
            let expected = json!({ "kind": kind, key: value, "text": event.to_string() });
            assert_eq!(Value::from_iter(fields(event)), expected);
        }
    }
}

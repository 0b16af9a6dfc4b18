//! `mthca events`.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use mthca::{Event, EventStream, OpenOptions};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use serde_json::json;

use crate::Result;
use crate::cards::{Cards, Selection};

/// The longest that a signal or the timeout goes unnoticed.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

#[derive(clap::Args)]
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
    /// Print one JSON object for each event
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let stop = crate::stop_flag()?;
    // The first card's stream must be there before the second card brings the link up.
    let mut streams = Vec::new();
    let options = OpenOptions::new().subnet_manager(!args.no_subnet_manager);
    let cards = args
        .cards
        .open_with(options, None, |device| device.events().map(|stream| streams.push(stream)))?;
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
            let line = json!({
                "simulated": cards.are_simulated(),
                "seconds": seconds,
                "card": card,
                "device": cards.names[card],
                "event": event.to_string(),
            });
            writeln!(out, "{line}")?;
        } else {
            writeln!(out, "{seconds:10.3}  card {card}: {event}")?;
        }
        if let Event::DeviceFatal(_) = event {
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

//! What `events` and `sm` share: holding cards open, and printing a line for each event or change.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use mthca::{Device, Event, EventStream, OpenOptions};
use rustix::event::{PollFd, PollFlags};
use serde_json::{Value, json};

use crate::cards::{DeviceArgs, OpenCards};
use crate::{Result, output, signal};

pub struct Monitor<'a> {
    pub cards: &'a OpenCards,
    streams: Vec<EventStream>,
    json: bool,
    start: Instant,
}

impl Monitor<'_> {
    /// Opens the cards, runs `watch` and closes them again.
    pub fn run(
        selection: &DeviceArgs,
        options: OpenOptions,
        json: bool,
        watch: impl FnOnce(Monitor<'_>) -> Result<()>,
    ) -> Result<()> {
        let cards = selection.open(options.early_events(true))?;
        let streams = cards.devices.iter().map(Device::events).collect::<mthca::Result<_>>()?;
        if !json {
            writeln!(io::stdout(), "{}", cards.heading())?;
        }
        let outcome = watch(Monitor { cards: &cards, streams, json, start: Instant::now() });
        cards.close().and(outcome)
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Waits briefly for an event, and returns it with the index of its card.
    pub fn next_event(&mut self) -> io::Result<Option<(usize, Event)>> {
        let readable = self.streams.iter().map(|stream| PollFd::new(stream, PollFlags::IN));
        signal::poll_one_slice(&mut Vec::from_iter(readable))?;
        Ok(self.streams.iter_mut().enumerate().find_map(|(card, it)| Some((card, it.poll()?))))
    }

    /// Fails if `event` says that the card has failed, or that the kernel wants it back.
    pub fn check(&self, card: usize, event: Event) -> Result<()> {
        match event {
            Event::DeviceFailed(_) | Event::RemovalRequested => {
                Err(format!("{}: {event}", self.cards.names[card]).into())
            }
            _ => Ok(()),
        }
    }

    /// Prints one line about `card`. The `fields` appear only in JSON.
    pub fn print(&self, card: usize, text: impl Display, fields: Value) -> io::Result<()> {
        let seconds = self.elapsed().as_secs_f64();
        if !self.json {
            return writeln!(io::stdout(), "{seconds:10.3}  card {card}: {text}");
        }
        let common = json!({
            "simulated": self.cards.are_simulated(),
            "elapsed_seconds": seconds,
            "card": card,
            "device": self.cards.names[card],
            "text": text.to_string(),
        });
        writeln!(io::stdout(), "{}", output::merge(common, fields))
    }
}

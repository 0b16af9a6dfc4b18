//! What `events` and `sm` share: holding cards open, and printing a line for each piece of news.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use mthca::{Device, Event, EventStream, OpenOptions};
use rustix::event::{PollFd, PollFlags};
use serde_json::{Value, json};

use crate::cards::{Cards, Selection};
use crate::{Result, interrupt, output};

pub struct Monitor<'a> {
    pub cards: &'a Cards,
    streams: Vec<EventStream>,
    json: bool,
    start: Instant,
}

impl Monitor<'_> {
    /// Has the cards open for as long as `watch` runs.
    pub fn run(
        selection: &Selection,
        options: OpenOptions,
        json: bool,
        watch: impl FnOnce(Monitor<'_>) -> Result<()>,
    ) -> Result<()> {
        let cards = selection.open(options.early_events(true), None)?;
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

    /// An event and the index of its card, if one comes within a nap.
    pub fn next_event(&mut self) -> io::Result<Option<(usize, Event)>> {
        let readable = self.streams.iter().map(|stream| PollFd::new(stream, PollFlags::IN));
        interrupt::nap_on(&mut Vec::from_iter(readable))?;
        Ok(self.streams.iter_mut().enumerate().find_map(|(card, it)| Some((card, it.poll()?))))
    }

    /// Fails if the event is the card's last.
    pub fn check(&self, card: usize, event: Event) -> Result<()> {
        match event {
            Event::DeviceFailed(_) => Err(format!("{}: {event}", self.cards.names[card]).into()),
            _ => Ok(()),
        }
    }

    /// Only JSON has the `fields`.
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

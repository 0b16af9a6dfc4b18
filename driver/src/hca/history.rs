//! The latest events and failed completions, and how many of each kind there have been.

use std::collections::{BTreeMap, VecDeque};
use std::time::SystemTime;

/// How many entries a [`Journal`] keeps of each of its two sorts.
const KEPT: usize = 32;

/// What has happened since the card was opened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct History {
    /// How often each [`kind`](Incident::kind) has happened.
    pub totals: BTreeMap<String, u64>,
    /// The last 32 that concern a queue pair and the last 32 others, oldest first.
    pub latest: Vec<Incident>,
}

/// An event, or a completion that has failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Incident {
    /// When the driver learnt of it, in milliseconds since 1970.
    pub time_ms: u64,
    /// A name for programs, such as `port_down` or `retry_exceeded`.
    pub kind: String,
    /// The port that it concerns.
    pub port: Option<u8>,
    /// The queue pair that it concerns.
    pub queue_pair: Option<u32>,
    /// What has happened and why, for people.
    pub text: String,
}

/// What a [`Journal`] records. It is turned into text only when somebody asks.
pub trait Entry: Copy + ToString {
    fn kind(&self) -> &'static str;
    fn queue_pair(&self) -> Option<u32>;

    fn port(&self) -> Option<u8> {
        None
    }
}

#[derive(Clone)]
pub struct Journal<T> {
    totals: BTreeMap<&'static str, u64>,
    /// Entries about queue pairs are kept apart, so that a busy server's do not push out a port's.
    of_queue_pairs: VecDeque<Numbered<T>>,
    others: VecDeque<Numbered<T>>,
    count: u64,
}

#[derive(Clone)]
struct Numbered<T> {
    number: u64,
    time_ms: u64,
    entry: T,
}

/// The time of day, so that a report can be compared with logs. Nothing else depends on it.
pub fn time_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

impl<T> Default for Journal<T> {
    fn default() -> Self {
        let (of_queue_pairs, others) = Default::default();
        Self { totals: BTreeMap::new(), of_queue_pairs, others, count: 0 }
    }
}

impl<T: Entry> Journal<T> {
    pub fn record(&mut self, entry: T) {
        *self.totals.entry(entry.kind()).or_default() += 1;
        self.count += 1;
        let kept =
            if entry.queue_pair().is_some() { &mut self.of_queue_pairs } else { &mut self.others };
        if kept.len() == KEPT {
            kept.pop_front();
        }
        kept.push_back(Numbered { number: self.count, time_ms: time_ms(), entry });
    }

    pub fn into_history(self) -> History {
        let mut kept: Vec<_> = self.of_queue_pairs.into_iter().chain(self.others).collect();
        kept.sort_by_key(|kept| kept.number);
        let incident = |Numbered { time_ms, entry, .. }: Numbered<T>| Incident {
            time_ms,
            kind: entry.kind().into(),
            port: entry.port(),
            queue_pair: entry.queue_pair(),
            text: entry.to_string(),
        };
        History {
            totals: self.totals.into_iter().map(|(kind, count)| (kind.into(), count)).collect(),
            latest: kept.into_iter().map(incident).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hca::{Event, QueuePairEvent};

    #[test]
    fn the_events_of_queue_pairs_do_not_push_out_those_of_a_port() {
        let mut journal = Journal::default();
        let closed = |number| Event::QueuePair { number, event: QueuePairEvent::Disconnected };
        (0..90).for_each(|number| journal.record(closed(number)));
        journal.record(Event::PortDown { port: 1 });
        (90..100).for_each(|number| journal.record(closed(number)));

        let History { totals, latest } = journal.into_history();
        assert_eq!(totals, [("disconnected".into(), 100), ("port_down".into(), 1)].into());
        assert_eq!(latest[22].port, Some(1));
        let expected = (68..90).map(Some).chain([None]).chain((90..100).map(Some));
        assert!(latest.iter().map(|incident| incident.queue_pair).eq(expected));
    }
}

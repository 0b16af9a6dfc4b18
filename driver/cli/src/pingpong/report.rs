//! What a pingpong prints.

use std::io::{self, Write};
use std::time::Duration;

use hdrhistogram::Histogram;
use serde_json::{Map, Value, json};

use super::queues::Transport;
use crate::Result;
use crate::cards::Cards;

pub struct Report {
    pub iterations: u64,
    pub verified_bytes: u64,
    transport: Transport,
    size: usize,
    /// Half of each round trip, in nanoseconds.
    latency: Histogram<u64>,
    heading: String,
    devices: Vec<String>,
    simulated: bool,
}

impl Report {
    pub fn new(cards: &Cards, transport: Transport, size: usize, iterations: u64) -> Result<Self> {
        Ok(Self {
            iterations,
            verified_bytes: 0,
            transport,
            size,
            latency: Histogram::new_with_max(u64::MAX, 3)?,
            heading: cards.heading(),
            devices: cards.names.clone(),
            simulated: cards.are_simulated(),
        })
    }

    pub fn record_round_trip(&mut self, time: Duration) {
        self.latency.saturating_record((time.as_nanos() / 2) as u64);
    }

    fn statistics(&self) -> [(&'static str, u64); 6] {
        let at = |quantile: f64| self.latency.value_at_quantile(quantile);
        [
            ("min", self.latency.min()),
            ("p50", at(0.5)),
            ("mean", self.latency.mean() as u64),
            ("p99", at(0.99)),
            ("p99_9", at(0.999)),
            ("max", self.latency.max()),
        ]
    }

    pub fn print(&self, as_json: bool) -> io::Result<()> {
        let out = &mut io::stdout().lock();
        if as_json {
            // A server sees no whole round trip until the second message.
            let figure = |ns: u64| json!((!self.latency.is_empty()).then_some(ns));
            let latency: Map<String, Value> =
                self.statistics().into_iter().map(|(key, ns)| (key.into(), figure(ns))).collect();
            let report = json!({
                "simulated": self.simulated,
                "devices": self.devices,
                "transport": self.transport.to_string(),
                "size": self.size,
                "iterations": self.iterations,
                "verified_bytes": self.verified_bytes,
                "latency_ns": latency,
            });
            return writeln!(out, "{report}");
        }

        writeln!(out, "{}", self.heading)?;
        write!(
            out,
            "{} round trips of {} bytes over {}; ",
            self.iterations, self.size, self.transport
        )?;
        match (self.verified_bytes, self.size) {
            (0, 1..) => writeln!(out, "only lengths were checked, as the peer is not mthca")?,
            (bytes, _) => writeln!(out, "{bytes} bytes verified")?,
        }
        if self.latency.is_empty() {
            return Ok(());
        }
        let label = if self.simulated { "Simulated latency" } else { "Latency" };
        writeln!(out, "\n{label}, half a round trip, in microseconds:")?;
        let statistics = self.statistics();
        let names: String =
            statistics.map(|(key, _)| format!("{:>12}", key.replace('_', "."))).concat();
        let figures: String =
            statistics.map(|(_, ns)| format!("{:>12.2}", ns as f64 / 1000.0)).concat();
        writeln!(out, "{names}\n{figures}")
    }
}

//! The cards' status, in Prometheus's text format.

use std::collections::BTreeMap;

use mthca::PortState;
use mthca::status::{History, PortStatus, Snapshot, Usage};
use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

use super::{Card, fields_of, name_of};
use crate::Result;
use crate::output::printable;

/// The fields of `ManagementInfo` that count what exists at present. The others only grow.
const MANAGEMENT_GAUGES: [&str; 4] = ["connections", "services", "groups", "queries"];

type Labels = Vec<(&'static str, String)>;

/// The samples of each metric, by its name and their labels. Samples with the same labels are added.
#[derive(Default)]
struct Metrics(BTreeMap<String, (String, BTreeMap<Labels, f64>)>);

/// Adds samples that share some labels.
struct Scope<'a> {
    metrics: &'a mut Metrics,
    labels: Labels,
}

pub fn report(cards: &[&Card], each_queue: bool) -> Result<String> {
    let mut metrics = Metrics::default();
    for Card { snapshot, .. } in cards {
        let mut scope = Scope { metrics: &mut metrics, labels: Vec::new() };
        let card = &mut scope.with("device", &snapshot.device);
        let card = &mut card.with("node_guid", &snapshot.node_guid);
        // The process is no label, so that a series goes on after a restart. But cards that are simulated
        // in different processes can have one name and one GUID.
        let is_private = snapshot.device.starts_with("sim:");
        let card = &mut card.with(
            "simulator",
            if is_private { snapshot.process_id.to_string() } else { String::new() },
        );
        identity(card, snapshot);
        snapshot.ports.iter().for_each(|status| port(&mut card.with("port", status.port), status));
        queues(card, snapshot, each_queue);
    }
    let families: Vec<_> = metrics.0.into_iter().map(family).collect();
    Ok(TextEncoder::new().encode_to_string(&families)?)
}

fn identity(card: &mut Scope<'_>, snapshot: &Snapshot) {
    card.with("model", &snapshot.model)
        .with("firmware", &snapshot.firmware)
        .with("simulated", snapshot.simulated)
        .with("node_description", &snapshot.node_description)
        .with("process_id", snapshot.process_id)
        .with("program", &snapshot.program)
        .add("card_info", "The card and its owner.", 1);
    card.add("card_failed", "Whether the card has failed.", snapshot.fault.is_some());
    card.add(
        "uptime_seconds",
        "How long the card has been open.",
        snapshot.uptime_ms as f64 / 1000.0,
    );
    for (name, usage) in fields_of(&snapshot.resources) {
        let Ok(Usage { used, limit, .. }) = serde_json::from_value(usage) else { continue };
        let (resource, names) = match &*name {
            "pinned_bytes" => {
                (&mut card.with("resource", ""), ["pinned_bytes", "pinned_limit_bytes"])
            }
            _ => (&mut card.with("resource", name), ["resource_used", "resource_limit"]),
        };
        resource.add(names[0], "How much is in use.", used as f64);
        limit.inspect(|&limit| resource.add(names[1], "How much may be in use.", limit as f64));
    }
    history(card, "events", "Asynchronous events.", &snapshot.events);
    history(
        card,
        "failed_completions",
        "Failed completions, without flushes.",
        &snapshot.failed_completions,
    );
}

/// A kind's series begins only with its first incident, which `increase` misses. The sum is always there.
fn history(card: &mut Scope<'_>, name: &str, help: &str, history: &History) {
    card.add(
        &format!("{name}_total"),
        help,
        history.totals.values().map(|&count| count as f64).sum::<f64>(),
    );
    for (kind, &count) in &history.totals {
        card.with("kind", kind).add(&format!("{name}_by_kind_total"), help, count as f64);
    }
}

fn port(port: &mut Scope<'_>, status: &PortStatus) {
    port.add(
        "port_active",
        "Whether the port carries data.",
        status.state == Some(PortState::Active),
    );
    if let Some(mbps) = status.rate_mbps {
        port.add(
            "port_rate_bytes_per_second",
            "The link's signalling rate.",
            f64::from(mbps) * 125_000.0,
        );
    }
    for (name, count) in fields_of(&status.counters) {
        let help = format!("The port's {}.", name.replace('_', " "));
        port.add(&format!("port_{name}_total"), &help, count.as_f64().unwrap_or(0.0));
    }
    for (name, count) in fields_of(&status.management) {
        if !MANAGEMENT_GAUGES.contains(&&*name) {
            let count = count.as_f64().unwrap_or(0.0);
            let help = format!("Management packets: {}.", name.replace('_', " "));
            port.add(&format!("port_management_{name}_total"), &help, count);
        }
    }
    for connection in &status.connections {
        port.with("state", name_of(&connection.state)).add(
            "port_connections",
            "Connections that were made by address.",
            1,
        );
    }
    let waiting: f64 = status.listeners.iter().map(|listener| listener.waiting as f64).sum();
    port.add("port_listeners", "Listeners and datagram services.", status.listeners.len() as f64);
    port.add(
        "port_waiting_connections",
        "Connection requests that the application has not taken.",
        waiting,
    );
    port.add(
        "port_multicast_groups",
        "Multicast groups that the port is in.",
        status.groups.len() as f64,
    );
}

/// Without `each_queue` the queues of a kind share one series, as a server may have thousands.
fn queues(card: &mut Scope<'_>, snapshot: &Snapshot, each_queue: bool) {
    let label = |number: u32| if each_queue { format!("{number:#x}") } else { String::new() };
    const QUEUE_PAIRS: &str = "The application's queue pairs.";
    if !each_queue {
        ["ready", "error"]
            .iter()
            .for_each(|state| card.with("state", state).add("queue_pairs", QUEUE_PAIRS, 0));
    }
    for qp in &snapshot.queue_pairs {
        let scope = &mut card.with("queue_pair", label(qp.number));
        scope.with("state", name_of(&qp.state)).add("queue_pairs", QUEUE_PAIRS, 1);
        for (name, queue) in [("send", qp.send), ("receive", qp.receive)] {
            let scope = &mut scope.with("queue", name);
            scope.add(
                "work_queue_outstanding",
                "Requests that are posted and not polled.",
                queue.outstanding,
            );
            scope.add("work_queue_depth", "Requests that the queues hold.", queue.depth);
            // A sum would fall when a queue pair is dropped, and so be no counter.
            if each_queue {
                scope.add(
                    "work_queue_polled_total",
                    "Requests that have been polled.",
                    queue.polled,
                );
            }
        }
    }
    for cq in &snapshot.completion_queues {
        let scope = &mut card.with("completion_queue", label(cq.number));
        scope.add("completion_queue_waiting", "Entries that have not been polled.", cq.waiting);
        scope.add("completion_queue_capacity", "Completions that the queues hold.", cq.capacity);
    }
    for srq in &snapshot.shared_receive_queues {
        let scope = &mut card.with("shared_receive_queue", label(srq.number));
        scope.add(
            "shared_receive_queue_outstanding",
            "Receives that are posted and not polled.",
            srq.outstanding,
        );
        scope.add("shared_receive_queue_depth", "Receives that the queues hold.", srq.depth);
    }
}

impl Scope<'_> {
    /// Adds a label, unless its value is empty, which to Prometheus is the same as no label.
    fn with(&mut self, name: &'static str, value: impl ToString) -> Scope<'_> {
        let label =
            Some((name, printable(&value.to_string()))).filter(|(_, value)| !value.is_empty());
        Scope { metrics: self.metrics, labels: self.labels.iter().cloned().chain(label).collect() }
    }

    fn add(&mut self, name: &str, help: &str, value: impl Into<f64>) {
        let (_, samples) = self
            .metrics
            .0
            .entry(format!("mthca_{name}"))
            .or_insert_with(|| (help.into(), BTreeMap::new()));
        *samples.entry(self.labels.clone()).or_default() += value.into();
    }
}

/// By Prometheus's convention, the counters are the metrics whose names end in `_total`.
fn family((name, (help, samples)): (String, (String, BTreeMap<Labels, f64>))) -> MetricFamily {
    let is_counter = name.ends_with("_total");
    let pair = |(name, value): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    };
    let metric = |(labels, value): (Labels, f64)| {
        let (mut counter, mut gauge) = (Counter::default(), Gauge::default());
        counter.set_value(value);
        gauge.set_value(value);
        let mut metric = Metric::from_label(labels.into_iter().map(pair).collect());
        if is_counter {
            metric.set_counter(counter)
        } else {
            metric.set_gauge(gauge)
        }
        metric
    };
    let mut family = MetricFamily::default();
    family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
    family.set_metric(samples.into_iter().map(metric).collect());
    family.set_name(name);
    family.set_help(help);
    family
}

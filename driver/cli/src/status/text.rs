//! A card's status, for people.

use std::cmp::Reverse;

use mthca::status::{ConnectionState, History, PortStatus, QueuePairStatus, Snapshot, Usage};
use mthca::{QueuePairState, Service};

use super::rates::{PortRates, QueuePairRates};
use super::{Card, fields_of, name_of};
use crate::output::printable;

/// How many rows a list has without `--all`. Each list is sorted so that those are the ones to look at.
const ROWS: usize = 10;
const TRAFFIC: [&str; 4] = ["sent_bytes", "received_bytes", "sent_packets", "received_packets"];

struct Page {
    text: String,
    rows: usize,
}

pub fn report(Card { snapshot, rates }: &Card, all: bool) -> String {
    let page = &mut Page { text: String::new(), rows: if all { usize::MAX } else { ROWS } };
    identity(page, snapshot);
    for port in &snapshot.ports {
        self::port(page, port, rates.as_ref().and_then(|rates| rates.ports.get(&port.port)));
    }
    resources(page, snapshot);
    let rates_of = |qp: &QueuePairStatus| rates.as_ref()?.queue_pairs.get(&qp.number).copied();
    queue_pairs(page, snapshot.queue_pairs.iter().map(|qp| (qp, rates_of(qp))).collect());
    other_queues(page, snapshot);
    history(page, "Events", &snapshot.events, snapshot.time_ms);
    history(page, "Failed completions", &snapshot.failed_completions, snapshot.time_ms);
    std::mem::take(&mut page.text)
}

impl Page {
    /// All text goes through here, so none of it can steer the terminal or forge a line.
    fn line(&mut self, line: &str) {
        self.text += printable(line).trim_end();
        self.text.push('\n');
    }

    fn heading(&mut self, line: &str) {
        self.line("");
        self.line(line);
    }

    /// Prints the first rows in columns, or nothing if there are none.
    fn table<const N: usize>(
        &mut self,
        header: [&str; N],
        rows: impl ExactSizeIterator<Item = [String; N]>,
    ) {
        let total = rows.len();
        if total == 0 {
            return;
        }
        let rows: Vec<_> =
            [header.map(String::from)].into_iter().chain(rows.take(self.rows)).collect();
        let widths: [usize; N] =
            std::array::from_fn(|n| rows.iter().map(|row| row[n].len()).max().unwrap_or(0));
        self.line("");
        for row in &rows {
            let cells =
                row.iter().zip(widths).map(|(cell, width)| format!("{cell:0$}  ", width.min(80)));
            self.line(&cells.collect::<String>());
        }
        if total > self.rows {
            self.line(&format!("and {} more, which --all shows", total - self.rows));
        }
    }
}

fn identity(page: &mut Page, card: &Snapshot) {
    let Snapshot {
        device, model, firmware, node_guid, node_description, process_id, program, ..
    } = card;
    let kind = if card.simulated { "Simulated card, not hardware:" } else { "Card" };
    page.line(&format!("{kind} {device}, {model}, firmware {firmware}"));
    page.line(&format!("  node {node_guid}, \"{node_description}\""));
    page.line(&format!(
        "  open for {} in process {process_id}, {program}",
        duration(card.uptime_ms)
    ));
    card.fault.iter().for_each(|cause| page.line(&format!("  THE CARD HAS FAILED: {cause}")));
}

fn port(page: &mut Page, port: &PortStatus, rates: Option<&PortRates>) {
    let facts = [
        Some(name_of(&port.state)),
        port.lid.filter(|&lid| lid != 0).map(|lid| format!("LID {lid}")),
        port.sm_lid.filter(|&lid| lid != 0).map(|lid| format!("subnet manager at LID {lid}")),
        port.rate_mbps
            .filter(|_| port.state != Some(mthca::PortState::Down))
            .map(|mbps| format!("{} Gb/s", f64::from(mbps) / 1000.0)),
        port.ip_address.map(|ip| ip.to_string()),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    page.heading(&format!("Port {}: {}", port.port, facts.join(", ")));
    if let Some(counters) = port.counters {
        let rate = |of: fn(&PortRates) -> (u64, u64)| {
            rates.map(of).map_or_else(String::new, |(size, packets)| {
                format!("; {}/s in {packets} packets/s", bytes(size))
            })
        };
        let sent = rate(|rates| (rates.sent_bytes_per_second, rates.sent_packets_per_second));
        let received =
            rate(|rates| (rates.received_bytes_per_second, rates.received_packets_per_second));
        page.line(&format!(
            "  sent      {} in {} packets{sent}",
            bytes(counters.sent_bytes),
            counters.sent_packets
        ));
        page.line(&format!(
            "  received  {} in {} packets{received}",
            bytes(counters.received_bytes),
            counters.received_packets
        ));
        let errors = fields_of(&counters)
            .into_iter()
            .filter(|(name, count)| !TRAFFIC.contains(&&**name) && count != 0);
        let errors: Vec<_> =
            errors.map(|(name, count)| format!("{} {count}", words(&name))).collect();
        page.line(&format!(
            "  errors    {}",
            if errors.is_empty() { "none".into() } else { errors.join(", ") }
        ));
    }

    let mut listeners: Vec<_> = port.listeners.iter().collect();
    listeners.sort_by_key(|listener| Reverse(listener.waiting));
    let rows = listeners.iter().map(|it| {
        [service(it.service), it.transport.clone(), format!("{}/{}", it.waiting, it.backlog)]
    });
    page.table(["Listener", "transport", "waiting"], rows);

    let mut connections: Vec<_> = port.connections.iter().collect();
    connections.sort_by_key(|connection| connection.state == ConnectionState::Established);
    let rows = connections.iter().map(|it| {
        [
            service(it.service),
            name_of(&it.state),
            or_dash(it.queue_pair.map(hex)),
            or_dash(it.peer_lid),
            or_dash(it.peer_address),
        ]
    });
    page.table(["Connection", "state", "queue pair", "peer LID", "peer address"], rows);

    let rows = port.groups.iter().map(|it| {
        [it.mgid.to_string(), or_dash(it.mlid.map(|lid| hex(lid.into()))), it.joins.to_string()]
    });
    page.table(["Multicast group", "LID", "joins"], rows);
}

fn resources(page: &mut Page, card: &Snapshot) {
    let row = |(name, usage): (String, _)| {
        let Usage { used, limit, .. } = serde_json::from_value(usage).ok()?;
        let show =
            |count: u64| if name.ends_with("bytes") { bytes(count) } else { count.to_string() };
        Some([words(&name).replace("bytes", "memory"), show(used), or_dash(limit.map(show))])
    };
    let rows: Vec<_> = fields_of(&card.resources).into_iter().filter_map(row).collect();
    page.table(["Resource", "used", "limit"], rows.into_iter());
}

fn queue_pairs(page: &mut Page, mut all: Vec<(&QueuePairStatus, Option<QueuePairRates>)>) {
    all.sort_by_key(|(qp, rates)| {
        let has_failed =
            matches!(qp.state, Some(QueuePairState::Error | QueuePairState::SendError));
        let activity = rates.map(|it| it.sends_per_second.saturating_add(it.receives_per_second));
        Reverse((
            rates.is_some_and(|rates| rates.stalled),
            has_failed,
            qp.send.outstanding,
            activity,
        ))
    });
    let rows = all.iter().map(|(qp, rates)| {
        let peer =
            qp.peer_queue_pair.zip(qp.peer_lid).map(|(qpn, lid)| format!("{qpn:#x} at LID {lid}"));
        let own = || format!("{}/{}", qp.receive.outstanding, qp.receive.depth);
        let progress = rates.map_or_else(String::new, |it| {
            let stalled = if it.stalled { ", STALLED" } else { "" };
            format!(
                "{} sends/s, {} receives/s{stalled}",
                it.sends_per_second, it.receives_per_second
            )
        });
        [
            hex(qp.number),
            qp.transport.clone(),
            words(&name_of(&qp.state)),
            or_dash(peer),
            format!("{}/{}", qp.send.outstanding, qp.send.depth),
            qp.shared_receive_queue.map_or_else(own, |srq| format!("SRQ {srq:#x}")),
            format!("{:#x} {:#x}", qp.send.completion_queue, qp.receive.completion_queue),
            progress,
        ]
    });
    page.table(["Queue pair", "transport", "state", "peer", "sends", "receives", "CQs", ""], rows);
}

fn other_queues(page: &mut Page, card: &Snapshot) {
    let mut cqs = card.completion_queues.clone();
    cqs.sort_by_key(|cq| Reverse(cq.waiting));
    let rows = cqs.iter().map(|cq| {
        [hex(cq.number), format!("{}/{}", cq.waiting, cq.capacity), cq.reserved.to_string()]
    });
    page.table(["Completion queue", "not polled", "reserved"], rows);

    let mut srqs = card.shared_receive_queues.clone();
    srqs.sort_by_key(|srq| srq.outstanding);
    let rows =
        srqs.iter().map(|srq| [hex(srq.number), format!("{}/{}", srq.outstanding, srq.depth)]);
    page.table(["Shared receive queue", "receives"], rows);
}

fn history(page: &mut Page, title: &str, history: &History, now_ms: u64) {
    let totals: Vec<_> =
        history.totals.iter().map(|(kind, count)| format!("{} {count}", words(kind))).collect();
    page.heading(&format!(
        "{title}: {}",
        if totals.is_empty() { "none".into() } else { totals.join(", ") }
    ));
    // Each sort gets its own rows, so that the events of queue pairs do not hide a port's.
    let mut left = [page.rows; 2];
    let mut shown: Vec<_> = history
        .latest
        .iter()
        .rev()
        .filter(|incident| {
            let left = &mut left[usize::from(incident.queue_pair.is_some())];
            left.checked_sub(1).inspect(|&fewer| *left = fewer).is_some()
        })
        .collect();
    shown.reverse();
    for incident in shown {
        let age = duration(now_ms.saturating_sub(incident.time_ms));
        page.line(&format!("  {age:>9} ago  {}", incident.text));
    }
}

fn duration(ms: u64) -> String {
    match ms / 1000 {
        ..100 => format!("{:.1} s", ms as f64 / 1000.0),
        seconds @ ..6000 => format!("{} min", seconds / 60),
        seconds @ ..360_000 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

fn bytes(count: u64) -> String {
    indicatif::HumanBytes(count).to_string()
}

fn service(service: Service) -> String {
    service.to_string().replace("port number", "port")
}

fn hex(number: u32) -> String {
    format!("{number:#x}")
}

fn words(name: &str) -> String {
    name.replace('_', " ")
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

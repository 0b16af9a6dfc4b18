//! What has changed between two snapshots of one card.

use std::collections::BTreeMap;

use mthca::status::{PortStatus, QueuePairStatus, Snapshot, WorkQueueStatus};
use serde::Serialize;
use serde_json::{Value, json};

pub struct Rates {
    pub ports: BTreeMap<u8, PortRates>,
    pub queue_pairs: BTreeMap<u32, QueuePairRates>,
}

#[derive(Clone, Copy, Serialize)]
pub struct PortRates {
    pub sent_bytes_per_second: u64,
    pub received_bytes_per_second: u64,
    pub sent_packets_per_second: u64,
    pub received_packets_per_second: u64,
}

#[derive(Clone, Copy, Serialize)]
pub struct QueuePairRates {
    pub sends_per_second: u64,
    pub receives_per_second: u64,
    /// Whether the send queue was waiting in both snapshots, and no request was polled between them.
    pub stalled: bool,
}

impl Rates {
    /// Is `None` if no time has passed, as when the owner gives the same snapshot twice.
    pub fn between(before: &Snapshot, now: &Snapshot) -> Option<Self> {
        let elapsed_ms = now.uptime_ms.checked_sub(before.uptime_ms).filter(|&ms| ms > 0)?;
        let per_second = |count: u64| count.saturating_mul(1000).div_ceil(elapsed_ms);
        let port = |(before, now): (&PortStatus, &PortStatus)| {
            let (old, new) = (before.counters?, now.counters?);
            let rate = |old, new: u64| per_second(new.saturating_sub(old));
            let rates = PortRates {
                sent_bytes_per_second: rate(old.sent_bytes, new.sent_bytes),
                received_bytes_per_second: rate(old.received_bytes, new.received_bytes),
                sent_packets_per_second: rate(old.sent_packets, new.sent_packets),
                received_packets_per_second: rate(old.received_packets, new.received_packets),
            };
            Some((now.port, rates))
        };
        let earlier: BTreeMap<_, _> = before.queue_pairs.iter().map(|qp| (qp.number, qp)).collect();
        let queue_pair = |new: &QueuePairStatus| {
            let old = earlier.get(&new.number)?;
            let sends = polled_between(&old.send, &new.send);
            let rates = QueuePairRates {
                sends_per_second: per_second(sends),
                receives_per_second: per_second(polled_between(&old.receive, &new.receive)),
                stalled: sends == 0 && is_waiting(before, &old.send) && is_waiting(now, &new.send),
            };
            Some((new.number, rates))
        };
        Some(Self {
            ports: before.ports.iter().zip(&now.ports).filter_map(port).collect(),
            queue_pairs: now.queue_pairs.iter().filter_map(queue_pair).collect(),
        })
    }

    /// Gives each port and queue pair in the JSON of `snapshot` the key `rates`.
    pub fn add_to(&self, snapshot: &Snapshot, card: &mut Value) {
        for (index, port) in snapshot.ports.iter().enumerate() {
            card["ports"][index]["rates"] = json!(self.ports.get(&port.port));
        }
        for (index, qp) in snapshot.queue_pairs.iter().enumerate() {
            card["queue_pairs"][index]["rates"] = json!(self.queue_pairs.get(&qp.number));
        }
    }
}

/// Whether a send queue's requests are sure to be waiting for something. A few prove nothing, as they
/// may be unsignalled and done. But one request in each half of a queue is signalled.
fn is_waiting(snapshot: &Snapshot, queue: &WorkQueueStatus) -> bool {
    let cqs = &snapshot.completion_queues;
    let cq = cqs.binary_search_by_key(&queue.completion_queue, |cq| cq.number);
    queue.outstanding > queue.depth / 2
        || queue.outstanding > 0 && cq.is_ok_and(|at| cqs[at].waiting > 0)
}

fn polled_between(old: &WorkQueueStatus, new: &WorkQueueStatus) -> u64 {
    // The count wraps around, and a reset starts it again, which looks like a step backwards.
    let step = new.polled.wrapping_sub(old.polled);
    if step.cast_signed() < 0 { new.polled } else { step }.into()
}

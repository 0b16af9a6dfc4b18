//! What each of the card's events means, and who hears of it.

use mthca_abi::card::eq::{self, Eqe, EventType, PortEvent, QueueEvent};
use zerocopy::transmute;

use super::Hca;
use super::cq::CqWatch;
use super::event::{Event, QueuePairEvent};
use crate::error::Fault;
use crate::platform::sync::lock;
use crate::ring::alerts::Alert;

const QP_EVENTS: [(EventType, QueuePairEvent); 8] = [
    (EventType::PathMigrated, QueuePairEvent::PathMigrated),
    (EventType::PathMigrationFailed, QueuePairEvent::PathMigrationFailed),
    (EventType::CommunicationEstablished, QueuePairEvent::CommunicationEstablished),
    (EventType::SendQueueDrained, QueuePairEvent::Drained),
    (EventType::QpFatal, QueuePairEvent::Fatal),
    (EventType::QpInvalidRequest, QueuePairEvent::InvalidRequest),
    (EventType::QpAccessError, QueuePairEvent::AccessViolation),
    (EventType::SrqLastWqe, QueuePairEvent::LastReceive),
];
const OTHER_EVENTS: [EventType; 7] = [
    EventType::CqError,
    EventType::CardFatal,
    EventType::PortChange,
    EventType::EccDetected,
    EventType::Command,
    EventType::SrqFatal,
    EventType::SrqLimit,
];
const SRQ_EVENTS: [EventType; 3] =
    [EventType::SrqLastWqe, EventType::SrqFatal, EventType::SrqLimit];

/// The mask for MAP_EQ. Completion events need no routing: each CQ names its event queue.
pub(super) fn routed_kinds(hca: &Hca) -> u64 {
    let kinds = QP_EVENTS.map(|(kind, _)| kind).into_iter().chain(OTHER_EVENTS);
    let exists =
        |kind: &EventType| hca.limits.shared_receive_queues > 0 || !SRQ_EVENTS.contains(kind);
    kinds.filter(exists).map(|kind| 1 << kind.0).sum()
}

pub(super) fn dispatch(hca: &Hca, eqe: &Eqe) {
    let queue: QueueEvent = transmute!(eqe.data);
    let number = queue.number.value();
    let unexpected =
        || tracing::warn!(kind = ?eqe.kind, eqe.subtype, number, "an unexpected event");
    let event = match eqe.kind {
        EventType::Completion => return hca.watches.with(number, CqWatch::completion_event),
        EventType::CqError => {
            hca.watches.with(number, |watch| watch.alert(Alert::Overrun));
            Event::CompletionQueueError { number }
        }
        EventType::PortChange => {
            let data: PortEvent = transmute!(eqe.data);
            match (eqe.subtype, data.port.number()) {
                (eq::PORT_ACTIVE, port) => Event::PortActive { port },
                (_, port) => Event::PortDown { port },
            }
        }
        EventType::SrqLimit => Event::SharedReceiveQueueLow { number },
        EventType::SrqFatal => Event::SharedReceiveQueueError { number },
        // The service loop announces the failure.
        EventType::CardFatal | EventType::EqOverflow => {
            hca.firmware.stop(Fault::Event(eqe.kind.0));
            return;
        }
        kind => match QP_EVENTS.into_iter().find(|&(known, _)| known == kind) {
            Some((_, event)) => {
                if event == QueuePairEvent::LastReceive {
                    lock(&hca.done_with_srq).insert(number % hca.profile.qps.entries);
                }
                Event::QueuePair { number, event }
            }
            None => return unexpected(),
        },
    };
    if is_possible(hca, event) { hca.subscribers.publish(event) } else { unexpected() }
}

/// Whether the card could have what `event` names. Applications index their own tables by it.
fn is_possible(hca: &Hca, event: Event) -> bool {
    match event {
        Event::PortActive { port } | Event::PortDown { port } => {
            (1..=hca.limits.ports).contains(&port)
        }
        Event::CompletionQueueError { number } => hca.profile.cqs.usable().contains(&number),
        Event::SharedReceiveQueueLow { number } | Event::SharedReceiveQueueError { number } => {
            hca.profile.srqs.usable().contains(&number)
        }
        _ => true,
    }
}

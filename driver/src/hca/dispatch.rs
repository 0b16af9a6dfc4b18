//! What each of the card's events means, and who hears of it.

use mthca_abi::card::eq::{self, Eqe, EventType, PortEvent, QueueEvent};
use zerocopy::transmute;

use super::Hca;
use super::event::{Event, QueuePairEvent};
use crate::error::Fault;
use crate::platform::sync::lock;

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
    if follow(hca, eqe).is_none() {
        tracing::warn!(?eqe, "the card wrote an event that cannot be true");
        // It may stand in place of any completion queue's.
        hca.watches.suspect_all();
        hca.subscribers.publish(Event::EventQueueError { kind: eqe.kind.0 });
    }
}

/// Acts on an event, or returns `None` if it cannot be true. Applications index their own tables by
/// what events name.
fn follow(hca: &Hca, eqe: &Eqe) -> Option<()> {
    let queue: QueueEvent = transmute!(eqe.data);
    let number = queue.number.value();
    let srq = || hca.profile.srqs.usable().contains(&number).then_some(number);
    let event = match eqe.kind {
        EventType::Completion => return hca.watches.completion_event(number),
        EventType::CqError => {
            hca.watches.overrun(number)?;
            Event::CompletionQueueError { number }
        }
        EventType::PortChange => {
            let data: PortEvent = transmute!(eqe.data);
            let port = Some(data.port.number()).filter(|n| (1..=hca.limits.ports).contains(n))?;
            match eqe.subtype {
                eq::PORT_ACTIVE => Event::PortActive { port },
                _ => Event::PortDown { port },
            }
        }
        EventType::SrqLimit => Event::SharedReceiveQueueLow { number: srq()? },
        EventType::SrqFatal => Event::SharedReceiveQueueError { number: srq()? },
        EventType::EccDetected => {
            tracing::warn!(?eqe, "the card has found an ECC error in its memory");
            return Some(());
        }
        // The service loop announces the failure.
        EventType::CardFatal | EventType::EqOverflow => {
            hca.firmware.stop(Fault::Event(eqe.kind.0));
            return Some(());
        }
        kind => {
            let (_, event) = QP_EVENTS.into_iter().find(|&(known, _)| known == kind)?;
            let index = number % hca.profile.qps.entries;
            // Firmware keeps the first ones, but might call QP0 and QP1 by their public numbers.
            if (2..hca.profile.qps.reserved).contains(&index) {
                return None;
            }
            if event == QueuePairEvent::LastReceive {
                lock(&hca.done_with_srq).insert(index);
            }
            Event::QueuePair { number, event }
        }
    };
    hca.subscribers.publish(event);
    Some(())
}

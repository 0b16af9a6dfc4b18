//! Queue pairs that come and go, and cards that fail, while another thread polls.

use std::sync::Arc;

use loom::thread;
use mthca_loom_tests::card::{Card, WorkQueue};
use mthca_loom_tests::error::PollError;
use mthca_loom_tests::host::{End, Poller};
use mthca_loom_tests::platform::Register;
use mthca_loom_tests::rig::{EVERY_KIND, Generation, Kind, OWN, Rig, Shape, Slots, shapes};
use mthca_loom_tests::ring::alerts::Alert;
use mthca_loom_tests::{check, repeat, sometimes};

/// The card does `last_act` with two requests posted, while their queue pair is being reset.
fn destroy(shape: Shape, last_act: fn(&mut Card)) -> Poller {
    let Rig { mut poster, poller, mut card, control, .. } = Rig::new(shape);
    poster.post(2);
    let (status, lease) = (Register::default(), Arc::new(()));
    let answer = status.clone();
    let card = thread::spawn(move || {
        last_act(&mut card);
        answer.write_by_card(1);
        card
    });
    let poller = repeat(poller, 2, Poller::poll);
    crate::after_command(&status, card, || {
        control.inbox.retire(shape.id(), Some(Box::new(lease.clone())));
    });
    let mut poller = poller.join().unwrap();
    sometimes("a request ends during the race", !poller.ended.is_empty());
    (0..4).for_each(|_| poller.poll());
    assert_eq!(Arc::strong_count(&lease), 1, "its number is never free again");
    poller
}

#[test]
fn a_destroyed_queue_delivers_its_completions_and_cancels_the_rest() {
    for shape in shapes(EVERY_KIND, 2) {
        // A shared queue keeps the other receive for its other queue pairs.
        let ends = &[End::Done, End::Cancelled][..if shape.kind == Kind::Shared { 1 } else { 2 }];
        check(2, move || destroy(shape, Card::run).assert_ended(ends));
    }
}

/// Tavor's index gets there by a resize, in the driver's field tests.
#[test]
fn a_queue_is_destroyed_alike_where_the_consumer_index_wraps() {
    for shape in shapes(OWN, 2).filter(|shape| shape.generation == Generation::MemFree) {
        for first_index in [u32::MAX, u32::MAX - 1, i32::MAX as u32] {
            let shape = Shape { first_index, ..shape };
            check(1, move || destroy(shape, Card::run).assert_ended(&[End::Done, End::Cancelled]));
            let run_both = |card: &mut Card| (0..2).for_each(|_| card.run());
            check(1, move || destroy(shape, run_both).assert_ended(&[End::Done; 2]));
        }
    }
}

/// Two queues share eight entries, and one goes with up to seven completions waiting. There is no race.
#[test]
fn a_neighbours_completions_outlast_a_destruction_where_the_consumer_index_wraps() {
    let cases = (0..8).flat_map(|offset| (0..8).map(move |waiting| (u32::MAX - offset, waiting)));
    let shape =
        shapes(&[Kind::Send], 7).find(|shape| shape.generation == Generation::MemFree).unwrap();
    for (first_index, waiting) in cases {
        check(0, move || {
            let (mut poller, mut cq, control) = Shape { first_index, ..shape }.completion_queue();
            let both = [shape, Shape { qp: shape.qp + 1, ..shape }];
            let mut queues = both.map(|shape| shape.work_queue(&control));
            let mut complete = |which: usize| {
                queues[which].0.post(1);
                cq.push(queues[which].1.run().unwrap());
            };
            (0..waiting).for_each(|turn| complete(turn % 2));
            control.inbox.retire(both[0].id(), Some(Box::new(())));
            let mut drain = || -> Vec<u32> {
                let qp_of = || poller.ring.poll(|polled| polled.qp).unwrap();
                std::iter::from_fn(qp_of).collect()
            };
            assert_eq!(drain(), Vec::from_iter((0..waiting).map(|turn| both[turn % 2].qp)));
            complete(1);
            assert_eq!(drain(), [both[1].qp]);
        });
    }
}

#[test]
fn a_queue_destroyed_in_a_failed_chain_returns_each_request_once() {
    for shape in shapes(OWN, 2).filter(|shape| shape.generation == Generation::Tavor) {
        let fail = |card: &mut Card| card.step(WorkQueue::fail);
        check(2, move || destroy(shape, fail).assert_ended(&[End::Failed; 2]));
    }
}

#[test]
fn a_queue_destroyed_on_a_lying_card_returns_each_request_once() {
    for shape in shapes(OWN, 2) {
        check(2, move || {
            let poller = destroy(shape, |card| (0..2).for_each(|_| card.lie(|cqe| cqe.wqe.set(0))));
            assert_eq!(poller.ended, [(0, End::Done), (1, End::Cancelled)]);
            assert_eq!(poller.errors.len(), 1);
        });
    }
}

#[test]
fn a_new_queue_is_known_before_its_first_completion() {
    for (shape, is_on_slow_path) in
        shapes(EVERY_KIND, 1).flat_map(|shape| [(shape, false), (shape, true)])
    {
        check(3, move || {
            let (poller, cq, control) = shape.completion_queue();
            if is_on_slow_path {
                control.alerts.raise(Alert::Notes);
            }
            let poller = repeat(poller, 1, Poller::poll);
            let (mut poster, queue, _slots) = shape.work_queue(&control);
            poster.post(1);
            Card { queue, cq }.run();
            let mut poller = poller.join().unwrap();
            sometimes("it ends during the race", !poller.ended.is_empty());
            poller.poll();
            poller.assert_ended(&[End::Done]);
        });
    }
}

/// It leaves no lease, so a new queue takes its number and its room at once.
#[test]
fn an_idle_queue_is_replaced_under_its_poller() {
    for shape in shapes(OWN, 1) {
        check(2, move || {
            let Rig { mut poster, poller, mut card, control, slots: Slots::Own(slots) } =
                Rig::new(shape)
            else {
                unreachable!()
            };
            poster.post(1);
            card.run();
            let poller = repeat(poller, 2, Poller::poll);
            let is_idle = slots.outstanding() == 0;
            if is_idle {
                control.inbox.retire(shape.id(), None);
                (poster, card.queue, _) = shape.work_queue(&control);
                poster.post(1);
                card.run();
            }
            let mut poller = poller.join().unwrap();
            sometimes("the poller meets the new queue", poller.ended.len() == 2);
            poller.poll();
            assert_eq!(poller.ended, vec![(0, End::Done); 1 + usize::from(is_idle)]);
            assert_eq!(poller.errors, []);
        });
    }
}

#[test]
fn what_the_card_wrote_before_it_stopped_comes_before_the_error() {
    let cases = [
        (Alert::CutOff, &[End::Done, End::Cancelled][..], PollError::DeviceFailed),
        (Alert::Failed, &[End::Done], PollError::DeviceFailed),
        (Alert::Overrun, &[End::Done], PollError::Overrun),
    ];
    for (shape, (alert, ends, error)) in
        shapes(OWN, 2).flat_map(|shape| cases.map(|case| (shape, case)))
    {
        check(3, move || {
            let Rig { mut poster, poller, mut card, control, .. } = Rig::new(shape);
            poster.post(2);
            // On its slow path, the poller reads the alerts and the ring side by side.
            control.alerts.raise(Alert::Notes);
            let poller = repeat(poller, 1, Poller::poll);
            card.run();
            control.alerts.raise(alert);
            let mut poller = poller.join().unwrap();
            while poller.errors.is_empty() {
                poller.poll();
            }
            assert_eq!(poller.errors.pop(), Some(error));
            poller.assert_ended(ends);
        });
    }
}

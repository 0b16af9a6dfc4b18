//! The completion ring: wrap-around, errors and resizing.

use loom::thread;
use mthca_abi::card::cq::{OPCODE_RECEIVE_ERROR, OPCODE_SEND_ERROR};
use mthca_loom_tests::card::{Card, WorkQueue};
use mthca_loom_tests::host::{End, Poller};
use mthca_loom_tests::platform::Register;
use mthca_loom_tests::rig::{
    EVERY_KIND, Generation, Kind, OWN, Rig, Shape, finish, owned_ring, shapes,
};
use mthca_loom_tests::{check, repeat, sometimes};

/// Tavor both with and without a consumer index that lags.
fn receive_queues(depth: u32) -> impl Iterator<Item = Shape> {
    shapes(&[Kind::Receive], depth).flat_map(|shape| {
        (0..=u32::from(shape.generation == Generation::Tavor))
            .map(move |lag| Shape { lag, ..shape })
    })
}

#[test]
fn completions_stay_in_order_round_the_ring() {
    for shape in receive_queues(2) {
        check(2, move || {
            let Rig { mut poster, poller, mut card, .. } = Rig::after(shape, 2);
            poster.post(2);
            card.run();
            card.run();
            let poller = repeat(poller, 3, Poller::poll);
            poster.post(2);
            card.run();
            card.run();
            sometimes("the card wraps around", poster.posted == 6);
            finish(&mut poster, &mut card, &mut poller.join().unwrap(), 7);
        });
    }
}

/// As with a queue that overcommits, only the consumer index tells the card that there is room.
#[test]
fn an_entry_is_the_cards_again_before_the_index_says_so() {
    for shape in shapes(&[Kind::Receive], 1) {
        check(3, move || {
            let Rig { mut poster, poller, mut card, .. } = Rig::new(shape);
            poster.post(1);
            card.run();
            let poller = repeat(poller, 1, Poller::poll);
            sometimes("the index has moved", card.cq.is_all_read());
            poller.join().unwrap().assert_ended(&[End::Done]);
            assert!(card.cq.is_all_read());
        });
    }
}

/// The last request is posted while the card fails, so Tavor's chain may or may not take it in.
#[test]
fn each_request_of_a_failed_queue_ends_once() {
    for shape in shapes(EVERY_KIND, 3) {
        check(2, move || {
            let Rig { mut poster, poller, card, .. } = Rig::new(shape);
            poster.post(2);
            let fail = |card: &mut Card| card.step(WorkQueue::fail);
            let (card, poller) = (repeat(card, 1, fail), repeat(poller, 3, Poller::poll));
            poster.post(1);
            let (mut card, mut poller) = (card.join().unwrap(), poller.join().unwrap());
            sometimes("a request ends during the race", !poller.ended.is_empty());
            for _ in 0..4 {
                fail(&mut card);
                poller.poll();
            }
            poller.assert_ended(&[End::Failed; 3]);
        });
    }
}

#[test]
fn a_chain_of_a_lying_length_takes_only_what_is_posted() {
    for shape in shapes(OWN, 2).filter(|shape| shape.generation == Generation::Tavor) {
        check(3, move || {
            let Rig { mut poster, poller, mut card, .. } = Rig::new(shape);
            poster.post(2);
            card.lie(|cqe| {
                cqe.opcode = if cqe.is_send() { OPCODE_SEND_ERROR } else { OPCODE_RECEIVE_ERROR };
                cqe.immediate = u32::MAX.into();
            });
            let poller = repeat(poller, 3, Poller::poll);
            poster.post(1);
            let mut poller = poller.join().unwrap();
            let ended = poller.ended.len();
            sometimes("the chain takes in the new request", ended == 3);
            assert!((2..=poster.posted as usize).contains(&ended));
            // The chain is over, so it leaves a later request alone.
            poster.post(1);
            poller.poll();
            poller.assert_ended(&vec![End::Failed; ended]);
        });
    }
}

/// After `start` requests the card does `act` some `times` in the old ring, and once in the new one
/// while the driver moves what the old one holds.
fn resize(shape: Shape, start: u32, entries: u32, times: u32, act: fn(&mut Card)) -> Rig {
    let Rig { mut poster, mut poller, mut card, control, slots } = Rig::after(shape, start);
    poster.post(2);
    poller.ring.synchronize();
    let ((ring, memory), status) = (owned_ring(entries), Register::default());
    let answer = status.clone();
    let card = thread::spawn(move || {
        (0..times).for_each(|_| act(&mut card));
        card.cq.move_to(memory);
        answer.write_by_card(1);
        act(&mut card);
        card
    });
    let card = crate::after_command(&status, card, || {
        poller.ring.move_to(ring, shape.lag);
        poller.poll();
        poller.poll();
    });
    Rig { poster, poller, card, control, slots }
}

#[test]
fn a_resize_under_traffic_keeps_completions_in_order() {
    for shape in receive_queues(2) {
        let roomy = Shape { depth: 4, ..shape };
        // From 3 and 7, the waiting completion is in the old ring's last entry.
        for (shape, start, entries) in [(shape, 0, 8), (shape, 3, 8), (shape, 5, 8), (roomy, 7, 4)]
        {
            check(2, move || {
                let Rig { mut poster, mut poller, mut card, .. } =
                    resize(shape, start, entries, 1, Card::run);
                finish(&mut poster, &mut card, &mut poller, start + 4);
            });
        }
    }
}

/// The old ring holds more than the new one can, and the card writes over the copies.
#[test]
fn a_resize_on_a_lying_card_ends_no_request_twice() {
    for shape in shapes(&[Kind::Receive], 2) {
        check(1, move || {
            let lie = |card: &mut Card| card.lie(|cqe| cqe.wqe.set(0));
            let Rig { mut poller, .. } = resize(shape, 0, 2, 3, lie);
            poller.poll();
            assert_eq!(poller.numbers(), [0]);
        });
    }
}

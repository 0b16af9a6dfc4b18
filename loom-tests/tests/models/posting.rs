//! The send, receive and completion rings, with the poster, the poller and the card as threads.

use loom::thread;
use mthca_loom_tests::card::{Card, Rig, finish};
use mthca_loom_tests::check;

const SEND: bool = true;
const RECEIVE: bool = false;

/// Runs `step` `times` times on a thread of its own, and hands the value back when joined.
fn repeat<T: 'static>(mut value: T, times: u32, step: fn(&mut T)) -> thread::JoinHandle<T> {
    thread::spawn(move || {
        (0..times).for_each(|_| step(&mut value));
        value
    })
}

/// Three threads, with two requests through a ring of `depth`.
fn three_threads(is_send: bool, depth: u32, run: fn(&mut Card)) {
    check(2, move || {
        let Rig { mut poster, poller, card, .. } = Rig::new(is_send, depth);
        let (card, poller) = (repeat(card, 2, run), repeat(poller, 2, |poller| poller.poll()));
        poster.post(1);
        poster.post(1);
        finish(poster, card.join().unwrap(), poller.join().unwrap(), 2);
    });
}

#[test]
fn a_send_is_whole_when_its_doorbell_rings() {
    three_threads(SEND, 2, Card::follow_doorbell);
}

#[test]
fn a_send_is_whole_and_has_its_slot_when_its_link_shows() {
    three_threads(SEND, 2, Card::follow_link);
}

#[test]
fn a_receive_is_whole_when_its_record_counts_it() {
    three_threads(RECEIVE, 2, Card::follow_record);
}

#[test]
fn on_tavor_a_request_is_whole_when_its_doorbell_rings_or_its_link_shows() {
    let ways = [Card::follow_tavor_doorbell, Card::follow_link];
    for (is_send, run) in
        [SEND, RECEIVE].into_iter().flat_map(|is_send| ways.map(|way| (is_send, way)))
    {
        check(2, move || {
            let Rig { mut poster, poller, card, .. } = Rig::tavor(is_send, 4);
            let (card, poller) = (repeat(card, 2, run), repeat(poller, 1, |poller| poller.poll()));
            poster.post(1);
            poster.post(1);
            let (mut card, mut poller) = (card.join().unwrap(), poller.join().unwrap());
            for _ in 0..2 {
                run(&mut card);
                poller.poll();
            }
            poller.assert_completed(2);
        });
    }
}

/// The ring is full and its request is complete, so the poller and the poster race for the slot.
fn reuse_of_a_slot(is_send: bool) {
    check(3, move || {
        let Rig { mut poster, poller, mut card, .. } = Rig::new(is_send, 1);
        poster.post(1);
        card.follow_record();
        let card = repeat(card, 1, Card::follow_record);
        let poller = repeat(poller, 2, |poller| poller.poll());
        poster.post(1);
        // Three go round the completion ring too.
        finish(poster, card.join().unwrap(), poller.join().unwrap(), 3);
    });
}

#[test]
fn a_reused_send_slot_never_overruns_the_completion_queue() {
    reuse_of_a_slot(SEND);
}

#[test]
fn a_reused_receive_slot_never_overruns_the_completion_queue() {
    reuse_of_a_slot(RECEIVE);
}

#[test]
fn a_completion_entry_is_the_cards_again_before_the_index_says_so() {
    check(3, || {
        let Rig { mut poster, poller, mut card, .. } = Rig::new(RECEIVE, 1);
        poster.post(1);
        card.follow_record();
        let poller = repeat(poller, 2, |poller| poller.poll());
        for _ in 0..2 {
            poster.post(1);
            card.follow_record();
        }
        finish(poster, card, poller.join().unwrap(), 3);
    });
}

#[test]
fn one_completion_ends_a_batch_of_unsignaled_sends() {
    check(2, || {
        let Rig { mut poster, poller, card, .. } = Rig::new(SEND, 2);
        let card = repeat(card, 1, |card| card.run_unsignaled(2));
        let poller = repeat(poller, 2, |poller| poller.poll());
        poster.post(2);
        poster.post(1);
        finish(poster, card.join().unwrap(), poller.join().unwrap(), 4);
    });
}

#[test]
fn a_lying_card_causes_no_race_between_poster_and_poller() {
    for is_send in [SEND, RECEIVE] {
        check(3, move || {
            let Rig { mut poster, poller, mut card, .. } = Rig::new(is_send, 1);
            card.lie();
            card.lie();
            let poller = repeat(poller, 2, |poller| poller.poll());
            poster.post(1);
            poster.post(1);
            let poller = poller.join().unwrap();
            // Each lie is an error, or ends the oldest request that had been posted by then.
            let ended: Vec<u32> = poller.ended.iter().map(|&(number, _)| number).collect();
            assert_eq!(ended, (0..2 - poller.errors).collect::<Vec<_>>());
        });
    }
}

#[test]
fn a_queue_destroyed_under_its_poller_returns_each_request_once() {
    check(3, || {
        let Rig { mut poster, poller, mut card, id, inbox, slots: _slots } = Rig::new(SEND, 2);
        poster.post(2);
        let poller = repeat(poller, 2, |poller| poller.poll());
        // The card finishes one request while its queue pair is being reset.
        card.follow_record();
        inbox.retire(id, Some(Box::new(())));
        let mut poller = poller.join().unwrap();
        (0..3).for_each(|_| poller.poll());
        assert_eq!((poller.ended, poller.errors), (vec![(0, false), (1, true)], 0));
    });
}

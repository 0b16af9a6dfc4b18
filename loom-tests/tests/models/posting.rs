//! The send, receive and shared receive rings, with the poster, the poller and the card as threads.

use mthca_abi::card::wqe::MIN_STRIDE;
use mthca_loom_tests::card::{Card, Way, WorkQueue};
use mthca_loom_tests::host::{End, Poller};
use mthca_loom_tests::rig::{EVERY_KIND, Generation, Kind, Rig, Shape, Slots, finish, shapes};
use mthca_loom_tests::ring::inbox::Requests;
use mthca_loom_tests::{check, repeat, sometimes};

/// Posted one by one, and then as a batch, which has code of its own.
fn two_requests(shape: Shape, way: Way) {
    for batches in [&[1, 1][..], &[2]] {
        check(2, move || {
            let Rig { mut poster, poller, card, .. } = Rig::new(shape);
            let card = repeat(card, 2, move |card| card.step(way));
            let poller = repeat(poller, 2, Poller::poll);
            batches.iter().for_each(|&count| poster.post(count));
            let mut poller = poller.join().unwrap();
            sometimes("both end during the race", poller.ended.len() == 2);
            let mut card = card.join().unwrap();
            for _ in 0..2 {
                card.step(way);
                poller.poll();
            }
            poller.assert_ended(&[End::Done; 2]);
        });
    }
}

#[test]
fn a_request_is_whole_when_the_card_is_told_of_it() {
    shapes(EVERY_KIND, 2).for_each(|shape| two_requests(shape, WorkQueue::run));
}

#[test]
fn a_send_is_whole_when_its_record_counts_it() {
    shapes(&[Kind::Send], 2)
        .filter(|shape| shape.generation == Generation::MemFree)
        .for_each(|shape| two_requests(shape, WorkQueue::follow_record));
}

#[test]
fn a_request_is_whole_and_has_its_slot_when_its_link_shows() {
    shapes(EVERY_KIND, 3)
        .filter(|shape| shape.generation == Generation::Tavor || shape.kind == Kind::Send)
        .for_each(|shape| two_requests(shape, WorkQueue::follow_link));
}

/// Its last WQE is also the one before its first.
#[test]
fn a_batch_that_fills_tavors_receive_ring_links_to_no_third_request() {
    for shape in shapes(&[Kind::Receive], 2).filter(|shape| shape.generation == Generation::Tavor) {
        check(3, move || {
            let Rig { mut poster, mut poller, card, .. } = Rig::after(shape, 1);
            let run_to_the_end = |card: &mut Card| {
                if let Some(first) = card.queue.run() {
                    card.cq.push(first);
                    card.cq.push(card.queue.follow_link().expect("a link to the second"));
                    assert!(card.queue.follow_link().is_none());
                }
            };
            let card = repeat(card, 1, run_to_the_end);
            poster.post(2);
            let mut card = card.join().unwrap();
            poller.poll();
            sometimes("the card runs it during the race", poller.ended.len() == 2);
            run_to_the_end(&mut card);
            (0..2).for_each(|_| poller.poll());
            poller.assert_ended(&[End::Done; 3]);
        });
    }
}

/// The queue is full and its request is complete, so the poller and the poster race for its room.
#[test]
fn a_reused_slot_never_overruns_the_completion_queue() {
    for (shape, lap) in shapes(EVERY_KIND, 1).flat_map(|shape| [(shape, 0), (shape, 2)]) {
        check(3, move || {
            let Rig { mut poster, poller, mut card, .. } = Rig::after(shape, lap);
            poster.post(1);
            card.run();
            let poller = repeat(poller, 2, Poller::poll);
            poster.post(1);
            card.run();
            sometimes("the slot is reused", poster.posted == lap + 2);
            finish(&mut poster, &mut card, &mut poller.join().unwrap(), lap + 3);
        });
    }
}

#[test]
fn one_completion_ends_a_batch_of_unsignaled_sends() {
    for shape in shapes(&[Kind::Send], 2) {
        check(2, move || {
            let Rig { mut poster, poller, card, .. } = Rig::new(shape);
            let card = repeat(card, 1, |card| card.step(WorkQueue::run_two));
            let poller = repeat(poller, 2, Poller::poll);
            poster.post(2);
            let mut poster = repeat(poster, 1, |poster| poster.post(1)).join().unwrap();
            sometimes("the unsignalled send's slot is reused", poster.posted == 3);
            finish(&mut poster, &mut card.join().unwrap(), &mut poller.join().unwrap(), 4);
        });
    }
}

/// Its two receives complete on two queues, whose pollers free them in either order.
#[test]
fn a_shared_queue_is_relinked_before_the_card_follows_the_link() {
    for shape in shapes(&[Kind::Shared], 2) {
        check(2, move || {
            let Rig { mut poster, poller, mut card, slots: Slots::Shared(slots), .. } =
                Rig::new(shape)
            else {
                unreachable!()
            };
            let (mut other, mut other_cq, control) = shape.completion_queue();
            control.attach(shape.id(), Requests::Shared(slots));
            other.poll();
            poster.post(2);
            other_cq.push(card.queue.run().unwrap());
            card.run();

            let pollers = [other, poller].map(|poller| repeat(poller, 1, Poller::poll));
            let card = repeat(card, 1, |card| card.run());
            poster.post(2);
            sometimes("both slots are reused", poster.posted == 4);
            let [other, mut poller] = pollers.map(|poller| poller.join().unwrap());
            let mut card = card.join().unwrap();
            for _ in 0..3 {
                poster.post(5 - poster.posted);
                card.run();
                poller.poll();
            }
            other.assert_ended(&[End::Done]);
            assert_eq!(poller.ended, [1, 2, 3, 4].map(|number| (number, End::Done)));
        });
    }
}

#[test]
fn a_lying_card_causes_no_race_between_poster_and_poller() {
    for shape in shapes(EVERY_KIND, 1) {
        check(3, move || {
            let Rig { mut poster, poller, mut card, .. } = Rig::new(shape);
            card.lie(|_| ());
            card.lie(|_| ());
            let poller = repeat(poller, 2, Poller::poll);
            poster.post(1);
            poster.post(1);
            let poller = poller.join().unwrap();
            sometimes("a lie names a reused slot", poller.ended.len() == 2);
            sometimes("a lie names an empty slot", !poller.errors.is_empty());
            // Each lie is an error, or ends the oldest request that had been posted by then.
            assert_eq!(poller.numbers(), Vec::from_iter(0..2 - poller.errors.len() as u32));
        });
    }
}

#[test]
fn a_lying_card_causes_no_race_with_a_batch() {
    for shape in shapes(EVERY_KIND, 2) {
        check(3, move || {
            let Rig { mut poster, poller, mut card, .. } = Rig::new(shape);
            card.lie(|_| ());
            let poller = repeat(poller, 1, Poller::poll);
            poster.post(2);
            let poller = poller.join().unwrap();
            sometimes("the lie names a filled slot", poller.errors.is_empty());
            assert_eq!(poller.numbers(), Vec::from_iter(0..1 - poller.errors.len() as u32));
        });
    }
}

#[test]
fn a_completion_beyond_the_ring_ends_no_request() {
    for shape in shapes(EVERY_KIND, 1) {
        check(3, move || {
            let Rig { mut poster, poller, mut card, .. } = Rig::new(shape);
            let poller = repeat(poller, 1, Poller::poll);
            poster.post(1);
            card.lie(|cqe| cqe.wqe += shape.wqes() * MIN_STRIDE as u32);
            let mut poller = poller.join().unwrap();
            poller.poll();
            assert_eq!((poller.numbers(), poller.errors.len()), (vec![], 1));
        });
    }
}

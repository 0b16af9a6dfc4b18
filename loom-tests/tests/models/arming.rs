//! A sleeper that arms its completion queue, against the card and the service thread.

use std::sync::Arc;

use loom::thread;
use mthca_abi::card::Number;
use mthca_abi::card::doorbell::ArmCommand;
use mthca_abi::card::eq::{Eqe, EventType, QueueEvent};
use mthca_loom_tests::card::{Card, CardEq};
use mthca_loom_tests::host::{End, Poller};
use mthca_loom_tests::platform::sync::{Mutex, lock};
use mthca_loom_tests::rig::{Control, Generation, Kind, QP, Rig, Shape, shapes};
use mthca_loom_tests::ring::alerts::Alert;
use mthca_loom_tests::ring::arming::{self, Sequence};
use mthca_loom_tests::{check, repeat, sometimes};
use zerocopy::big_endian::U32;
use zerocopy::transmute;

struct World {
    /// The sleeper takes this lock only where it reads a register.
    card: Mutex<Card>,
    /// In most models the service thread does without one.
    eq: Mutex<Option<CardEq>>,
    control: Control,
    sequence: Sequence,
    /// An eventfd or a waker. Both have a lock, and forget what came before the sleeper listened.
    is_woken: Mutex<bool>,
}

struct Sleeper {
    poller: Poller,
    is_asleep: bool,
    world: Arc<World>,
}

/// With two receives posted.
fn set_up(shape: Shape) -> (Sleeper, Arc<World>) {
    let Rig { mut poster, poller, card, control, .. } = Rig::new(shape);
    poster.post(2);
    let (card, sequence, is_woken) = (Mutex::new(card), Sequence::default(), Mutex::new(false));
    let world = Arc::new(World { card, eq: Mutex::new(None), control, sequence, is_woken });
    (Sleeper { poller, is_asleep: false, world: Arc::clone(&world) }, world)
}

impl World {
    fn wake(&self) {
        *lock(&self.is_woken) = true;
    }

    /// The card acts on the doorbells that have arrived.
    fn obey(&self) {
        let mut card = lock(&self.card);
        if let Some(eq) = &mut *lock(&self.eq) {
            eq.obey();
            eq.disarmed.drain(..).for_each(|_| card.cq.disarm());
        }
        card.cq.obey();
    }

    /// The service thread passes on an event, if there is one beyond those `served`.
    fn serve(&self, served: &mut u32) {
        if lock(&self.card).cq.events > *served {
            *served += 1;
            if self.control.arm_bell.record.is_none() {
                lock(&self.card).cq.disarm();
            }
            self.sequence.advance(|| self.wake());
        }
    }
}

impl Sleeper {
    fn poll_or_arm(&mut self) {
        let World { control, sequence, is_woken, .. } = &*self.world;
        let listen = || {
            *lock(is_woken) = false;
            Ok(())
        };
        // A read does not overtake the doorbells before it.
        let read_register = || self.world.obey();
        let arm =
            |index| arming::arm(&control.arm_bell, sequence, index, ArmCommand::Any, read_register);
        let result = self.poller.ring.poll_or_arm(|polled| polled, listen, arm);
        self.is_asleep = !self.poller.note(result);
    }

    /// Call this when there is something for it to find, and nothing more will happen.
    fn resume(&mut self) {
        sometimes("it has to be woken", self.is_asleep);
        assert!(!self.is_asleep || *lock(&self.world.is_woken), "it sleeps for ever");
        self.poll_or_arm();
    }

    /// Lets the card and the service thread finish.
    fn settle(mut self, mut served: u32) -> Poller {
        while self.poller.ended.len() < 2 {
            self.world.obey();
            lock(&self.world.card).run();
            self.world.serve(&mut served);
            self.resume();
        }
        self.poller
    }
}

/// Both completions come before it has looked again, so no later one can hide a lost wake-up.
#[test]
fn a_completion_is_found_or_wakes_the_sleeper() {
    for shape in shapes(&[Kind::Receive], 2) {
        check(3, move || {
            let (sleeper, world) = set_up(shape);
            let sleeper = repeat(sleeper, 2, Sleeper::poll_or_arm);
            let mut served = 0;
            for _ in 0..2 {
                lock(&world.card).run();
                lock(&world.card).cq.obey();
            }
            world.serve(&mut served);
            sleeper.join().unwrap().settle(served).assert_ended(&[End::Done; 2]);
        });
    }
}

/// It has found the first completion by itself, and arms while that one's event is on its way.
#[test]
fn a_request_that_crosses_an_event_loses_no_wake_up() {
    for shape in shapes(&[Kind::Receive], 2) {
        check(3, move || {
            let (mut sleeper, world) = set_up(shape);
            sleeper.poll_or_arm();
            lock(&world.card).cq.obey();
            lock(&world.card).run();
            sleeper.poll_or_arm();

            let card = repeat(Arc::clone(&world), 1, |world| lock(&world.card).run());
            let service = repeat(0, 1, move |served| world.serve(served));
            sleeper.poll_or_arm();
            card.join().unwrap();
            sleeper.settle(service.join().unwrap()).assert_ended(&[End::Done; 2]);
        });
    }
}

#[test]
fn an_event_that_a_lying_card_invents_only_wakes_the_sleeper_early() {
    for shape in shapes(&[Kind::Receive], 2) {
        check(3, move || {
            let (sleeper, world) = set_up(shape);
            let (sleeper, mut served) = (repeat(sleeper, 1, Sleeper::poll_or_arm), 0);
            lock(&world.card).cq.events += 1;
            world.serve(&mut served);
            sleeper.join().unwrap().settle(served).assert_ended(&[End::Done; 2]);
        });
    }
}

#[test]
fn a_destroyed_queue_or_a_failed_card_is_found_or_wakes_the_sleeper() {
    let causes: [fn(&Control, Shape); 2] = [
        |control, shape| control.inbox.retire(shape.id(), Some(Box::new(()))),
        |control, _| control.alerts.raise(Alert::CutOff),
    ];
    for (shape, cause) in
        shapes(&[Kind::Receive], 2).flat_map(|shape| causes.map(|cause| (shape, cause)))
    {
        check(3, move || {
            let (mut sleeper, world) = set_up(shape);
            let other = thread::spawn(move || {
                cause(&world.control, shape);
                world.wake();
            });
            sleeper.poll_or_arm();
            other.join().unwrap();
            (sleeper.poller.ended.len()..2).for_each(|_| sleeper.resume());
            sleeper.poller.assert_ended(&[End::Cancelled; 2]);
        });
    }
}

#[test]
fn the_arm_record_is_never_ahead_of_the_consumer_index() {
    for shape in shapes(&[Kind::Receive], 2).filter(|shape| shape.generation == Generation::MemFree)
    {
        check(3, move || {
            let (sleeper, world) = set_up(shape);
            lock(&world.card).run();
            let sleeper = repeat(sleeper, 2, Sleeper::poll_or_arm);
            let card = lock(&world.card);
            let armed_at: U32 = card.cq.arm_record.read_first(0);
            assert!(armed_at <= card.cq.consumer_record.read::<U32>(0));
            drop(card);
            sleeper.join().unwrap();
        });
    }
}

/// Tavor's queue must be disarmed after each event, which undoes any request. Here the service thread
/// runs the event ring's own code.
#[test]
fn tavor_is_disarmed_before_the_woken_sleeper_arms_again() {
    for shape in shapes(&[Kind::Receive], 2).filter(|shape| shape.generation == Generation::Tavor) {
        check(3, move || {
            let (mut sleeper, world) = set_up(shape);
            sleeper.poll_or_arm();
            lock(&world.card).run();
            sleeper.poll_or_arm();

            let (mut eq, reader) = CardEq::new(shape.generation, 128);
            let data = QueueEvent { number: Number::of(QP), ..QueueEvent::default() };
            eq.push(|_| Eqe {
                kind: EventType::Completion,
                data: transmute!(data),
                ..Eqe::default()
            });
            *lock(&world.eq) = Some(eq);
            let service =
                repeat((reader, world), 1, |(reader, world)| reader.drain(|_| world.wake()));
            sleeper.poll_or_arm();
            sleeper.poll_or_arm();
            let (_, world) = service.join().unwrap();
            world.obey();
            sometimes("it has armed after the wake-up", !*lock(&world.is_woken));
            sleeper.settle(1).assert_ended(&[End::Done; 2]);
        });
    }
}

//! Opening a card that this process still has handles of.

use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Wake, Waker};

use mthca::host::Subject;
use mthca::sim::{CardFault, Fabric, Model};
use mthca::{Device, Error, Event, Fault, PollError};
use mthca_test_support::leftovers::{Leftovers, reopen_under_dead_traffic};
use mthca_test_support::*;

use crate::trial::Trial;

fn open(fabric: &Fabric, index: usize) -> mthca::Result<Device> {
    with_manager().open_simulated(&card(fabric, index))
}

/// What the refused open of card 0 says of the card's owner.
#[track_caller]
fn refusal(fabric: &Fabric) -> String {
    match open(fabric, 0) {
        Err(Error::Busy { owner: Some(owner), .. }) if owner.subject == Subject::InUse => {
            owner.detail
        }
        other => panic!("{other:?}"),
    }
}

#[test]
fn dead_handles_cause_no_access_to_the_reopened_card() {
    for (&model, vanishes) in Model::ALL.iter().flat_map(|model| [(model, false), (model, true)]) {
        Trial::new(model).named(vanishes).run(|fabric| {
            let (card, old) = (card(fabric, 0), Cards::open(fabric));
            let mut dead = Leftovers::new(&old);
            if vanishes {
                card.set_present(false)
            } else {
                card.raise_fatal_error()
            }
            dead.wait_for_the_failure();
            if vanishes {
                card.set_present(true);
            }

            let cards = Cards::activate(open(fabric, 0).unwrap(), old.b);
            drop(old.a);
            let (mut near, mut far) = cards.connect();
            dead.assert_foreign(&cards, &mut near);
            fabric.advance(A_WHILE);
            let before = (card.transactions(), card.usage());
            dead.assert_dead();
            let _peers = dead.into_peers();
            assert_eq!((card.transactions(), card.usage()), before);

            // Each of these needs the new device's interrupt and service loop.
            pass_a_message(&mut near, &mut far);
            let mut events = cards.a.events().unwrap();
            fabric.set_cable(0, 1, false).unwrap();
            expect_event(&mut events, Event::PortDown { port: 1 });
        });
    }
}

#[test]
fn another_thread_may_post_and_poll_on_dead_queues_meanwhile() {
    for &model in Model::ALL {
        Trial::on_threads(model).run(|fabric| {
            let crash = || card(fabric, 0).raise_fatal_error();
            reopen_under_dead_traffic(|index| open(fabric, index), crash);
        });
    }
}

#[test]
fn a_card_opens_after_each_crash_although_its_handles_are_leaked() {
    for &model in Model::ALL {
        // A trial would object to the descriptors that the leaked handles keep.
        let _turn = crate::trial::take_turn();
        let fabric = Fabric::builder().card(model).card(model).stepped().build().unwrap();
        let peer = open(&fabric, 1).unwrap();
        for _ in 0..3 {
            let cards = Cards::activate(open(&fabric, 0).unwrap(), peer.clone());
            let mut dead = Leftovers::new(&cards);
            card(&fabric, 0).raise_fatal_error();
            dead.wait_for_the_failure();
            mem::forget(dead);
        }
        drop(open(&fabric, 0).unwrap());
        assert_eq!(card(&fabric, 0).usage(), Default::default());
        assert!(fabric.violations().is_empty());
    }
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// No virtual time passes between the crash and the open, so the service loop has not seen it.
#[test]
fn an_open_finds_a_crash_by_itself_and_the_old_handles_still_hear_of_it() {
    for &model in Model::ALL {
        Trial::new(model).run(|fabric| {
            let old = open(fabric, 0).unwrap();
            let (mut events, mut cq) = (old.events().unwrap(), old.completion_queue(1).unwrap());
            let woken = Arc::new(Flag(AtomicBool::new(false)));
            let waker = Waker::from(Arc::clone(&woken));
            assert!(pin!(cq.next_completion()).poll(&mut Context::from_waker(&waker)).is_pending());

            card(fabric, 0).raise_fatal_error();
            let _new = open(fabric, 0).unwrap();
            assert!(woken.0.load(Relaxed));
            assert_eq!(cq.poll().unwrap_err(), PollError::DeviceFailed);
            assert_eq!(events.poll(), Some(Event::DeviceFailed(Fault::Catastrophic(1))));
            assert_eq!(events.wait(TIMEOUT), None);
        });
    }
}

#[test]
fn an_open_does_not_fail_because_another_thread_is_dropping_the_last_dead_handle() {
    for &model in Model::ALL {
        Trial::on_threads(model).run(|fabric| {
            let mut device = open(fabric, 0).unwrap();
            for _ in 0..5 {
                card(fabric, 0).raise_fatal_error();
                assert!(port(&device).info().unwrap_err().is_device_failure());
                device = std::thread::scope(|scope| {
                    scope.spawn(move || drop(device));
                    open(fabric, 0).unwrap()
                });
            }
        });
    }
}

#[test]
fn a_working_card_is_refused_with_a_count_of_what_holds_it() {
    for &model in Model::ALL {
        Trial::new(model).run(|fabric| {
            let holds = |what: &str| {
                let expected = "it has not failed, and this process holds it through";
                assert_eq!(refusal(fabric), format!("{expected} {what}"));
            };
            let cards = Cards::open(fabric);
            let (clone, port) = (cards.a.clone(), port(&cards.a));
            holds("2 device handles");
            let (mut near, mut far) = cards.connect();
            let buffer = near.buffer(&[0; 8]);
            drop((cards, clone));
            holds(
                "1 queue pair, 1 completion queue, 1 memory registration and 1 protection domain",
            );
            pass_a_message(&mut near, &mut far);
            drop(near);
            holds("1 memory registration and 1 protection domain");
            drop(buffer);
            holds("a port, a connection, or a thread that is opening or closing it");
            drop(port);
            open(fabric, 0).unwrap();
        });
    }
}

#[test]
fn a_card_that_was_not_cut_off_stays_refused() {
    for &model in Model::ALL {
        Trial::new(model).with_leak().run(|fabric| {
            let buffer = open(fabric, 0).unwrap().protection_domain().unwrap().buffer(8).unwrap();
            card(fabric, 0).plan_fault(CardFault::UnmappingFails, 0);
            card(fabric, 0).raise_fatal_error();
            assert_eq!(
                refusal(fabric),
                "it has failed but could not be cut off from memory, and this process holds it \
                 through 1 memory registration and 1 protection domain"
            );
            drop(buffer);
            assert!(refusal(fabric).ends_with("through the buffers that it may still reach"));
        });
    }
}

#[test]
#[allow(unsafe_code)]
fn a_forked_child_does_not_take_its_parents_failed_card() {
    Trial::new(Model::Sinai).run(|fabric| {
        let _device = open(fabric, 0).unwrap();
        card(fabric, 0).raise_fatal_error();
        // SAFETY: trials take turns and this one has no threads, so no lock of the driver's is held.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let is_refused = matches!(open(fabric, 0), Err(Error::Busy { owner: None, .. }));
            // SAFETY: `_exit` takes no pointer.
            unsafe { libc::_exit((!is_refused).into()) };
        }
        let mut status = -1;
        // SAFETY: `status` is ours to write.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    });
}

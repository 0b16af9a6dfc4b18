//! Queues and cards that several threads use.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, mpsc};
use std::thread;

use mthca::sim::Fabric;
use mthca::{BufferList, ConnectOptions, Error, Event, Inline, PollError, PostError, access};
use mthca_test_support::*;

use crate::{loopback, poll_all};

fn on_threads(test: impl Fn(&Fabric)) {
    simulate(|builder| builder, test);
}

/// The simulator checks that each doorbell starts where the last one ended.
#[test]
fn a_send_queue_that_passes_between_threads_keeps_its_order() {
    const TURNS: u64 = 300;
    on_threads(|fabric| {
        let cards = Cards::open(fabric);
        let (mut a, b) = cards.connect_with(|qp| qp.send_depth(8), &ConnectOptions::new());
        let region = b.pd.region(8, access::Write).unwrap();
        let ((to_even, even), (to_odd, odd)) = (mpsc::channel(), mpsc::channel());
        let (remote, (report, polled)) = (region.remote(), mpsc::channel());
        to_even.send((a.tx, polled)).unwrap();
        thread::scope(|scope| {
            for (first, from, to) in [(0, even, to_odd), (1, odd, to_even)] {
                scope.spawn(move || {
                    for turn in (first..TURNS).step_by(2) {
                        let (mut tx, polled) = from.recv().unwrap();
                        for tag in 3 * turn..3 * turn + 3 {
                            if tag >= 8 {
                                assert_eq!(polled.recv(), Ok(tag - 8));
                            }
                            tx.write(Inline(&u64::to_ne_bytes(tag)), remote, tag).unwrap();
                        }
                        // After the last turn, no thread is left to take the queue.
                        let _ = to.send((tx, polled));
                    }
                });
            }
            let report = report;
            for tag in 0..3 * TURNS {
                let done = a.cq.wait(TIMEOUT).unwrap().unwrap();
                assert_eq!((done.tag, done.result), (tag, Ok(())));
                let _ = report.send(tag);
            }
        });
        assert_eq!(region.load_u64(0).unwrap(), 3 * TURNS - 1);
    });
}

fn drop_crossed_queue_pairs(fabric: &Fabric, rounds: u64) {
    let cards = Cards::open(fabric);
    let (pd, port) = (cards.a.protection_domain().unwrap(), port(&cards.a));
    let mut cqs = [(); 2].map(|()| cards.a.completion_queue(128).unwrap());
    for round in 0..rounds {
        let both = [[0, 1], [1, 0]].map(|[sends, receives]| {
            let builder = pd.rc_queue_pair(&port, &cqs[sends]).receive_cq(&cqs[receives]);
            let mut qp = builder.build().unwrap();
            qp.receive_queue().post(BufferList::new(), round).unwrap();
            qp
        });
        let (together, (report, finished)) =
            (std::sync::Arc::new(Barrier::new(2)), mpsc::channel());
        for qp in both {
            let (together, report) = (together.clone(), report.clone());
            thread::spawn(move || {
                together.wait();
                drop(qp);
                report.send(())
            });
        }
        (0..2).for_each(|_| finished.recv_timeout(TIMEOUT).expect("a deadlock"));
        assert_eq!(cqs.each_mut().map(|cq| poll_all(cq).len()), [1; 2]);
    }
}

#[test]
fn two_threads_drop_queue_pairs_whose_completion_queues_are_crossed() {
    on_threads(|fabric| drop_crossed_queue_pairs(fabric, 200));
}

#[test]
#[ignore = "the full count takes a while"]
fn two_threads_drop_crossed_queue_pairs_10_000_times() {
    on_threads(|fabric| drop_crossed_queue_pairs(fabric, 10_000));
}

#[test]
fn a_full_receive_queue_has_room_when_its_own_completion_queue_is_polled() {
    const COUNT: u64 = 500;
    on_threads(|fabric| {
        let cards = Cards::open(fabric);
        let (pd, port) = (cards.a.protection_domain().unwrap(), port(&cards.a));
        // The sends' CQ is never polled.
        let [sends, mut receives] =
            [COUNT as u32 + 12, 4].map(|n| cards.a.completion_queue(n).unwrap());
        let builder = pd.rc_queue_pair(&port, &sends).receive_cq(&receives);
        let (mut tx, mut rx) = loopback(builder.send_depth(COUNT as u32).receive_depth(4));
        let (begun, ended) = (AtomicU64::new(0), AtomicU64::new(0));
        thread::scope(|scope| {
            let poller = scope.spawn(|| {
                for tag in 0..COUNT {
                    begun.fetch_add(1, SeqCst);
                    assert_eq!(receives.wait(TIMEOUT).unwrap().unwrap().tag, tag);
                    ended.fetch_add(1, SeqCst);
                }
            });
            let mut posted = 0;
            while posted < COUNT && !poller.is_finished() {
                let freed = ended.load(SeqCst);
                if let Err(refused) = rx.post(BufferList::new(), posted) {
                    assert_eq!(refused.error, PostError::QueueFull { depth: 4 });
                    assert!(posted >= freed + 4, "room was not seen");
                    thread::yield_now();
                    continue;
                }
                posted += 1;
                assert!(posted <= begun.load(SeqCst) + 4, "the depth was exceeded");
                tx.send_inline(b"", 0).unwrap();
            }
        });
    });
}

#[test]
fn a_card_that_crashes_while_it_is_being_closed_is_reported_once_and_opens_again() {
    process::leaving_nothing(|| {
        on_threads(|fabric| {
            let Cards { a: device, b: peer } = Cards::open(fabric);
            let ends = [(); 8].map(|()| connect([&device, &peer], |qp| qp, &ConnectOptions::new()));
            let (mut events, mut idle) =
                (device.events().unwrap(), device.completion_queue(1).unwrap());
            let (mut closing, mut far) = (Vec::new(), Vec::new());
            for (mut a, b) in ends {
                let region = b.pd.region(1 << 18, access::Write).unwrap();
                (0..4).for_each(|tag| {
                    a.tx.write(a.pd.buffer(1 << 18).unwrap(), region.remote(), tag).unwrap()
                });
                closing.push(a);
                far.push((b, region));
            }
            let (begins, begun) = mpsc::channel();
            thread::scope(|scope| {
                let waiter = scope.spawn(|| idle.wait(2 * TIMEOUT));
                scope.spawn(move || {
                    for end in closing {
                        drop(end);
                        let _ = begins.send(());
                    }
                    drop(device);
                });
                begun.recv().unwrap();
                card(fabric, 0).raise_fatal_error();
                assert!(matches!(
                    waiter.join().unwrap(),
                    Err(Error::Poll(PollError::DeviceFailed))
                ));
            });
            // The test still holds handles of the failed card, which must not be in the way.
            let reopened = with_manager().open_simulated(&card(fabric, 0)).unwrap();
            let is_fatal = |event: &Event| matches!(event, Event::DeviceFailed(_));
            assert_eq!(std::iter::from_fn(|| events.wait(A_WHILE)).filter(is_fatal).count(), 1);

            drop((events, idle, far, peer, reopened));
            let (mut a, mut b) = Cards::open(fabric).connect();
            pass_a_message(&mut a, &mut b);
        });
    });
}

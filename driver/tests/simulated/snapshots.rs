//! Snapshots of a busy or failing card, and what pools and channels say of how full they are.

use std::io::Write;

use mthca::status::Snapshot;
use mthca::{ConnectOptions, Service};
use mthca_test_support::handshakes::*;
use mthca_test_support::*;

#[test]
fn every_connection_of_many_is_shown() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let (pd, cq) =
            (cards.a.protection_domain().unwrap(), cards.a.completion_queue(1024).unwrap());
        let (_listener, address) = listen::<mthca::Rc>(&cards.b);
        let start = |_| {
            let qp = pd
                .rc_queue_pair(&port(&cards.a), &cq)
                .send_depth(1)
                .receive_depth(1)
                .build()
                .unwrap();
            (qp.number(), qp.start_connecting(address, &ConnectOptions::new()).unwrap())
        };
        let started: Vec<_> = (0..300).map(start).collect();
        let connections = cards.a.snapshot().ports.swap_remove(0).connections;
        let mut shown: Vec<_> = connections.iter().map(|it| it.queue_pair.unwrap()).collect();
        let mut expected: Vec<_> = started.iter().map(|(number, _)| *number).collect();
        shown.sort_unstable();
        expected.sort_unstable();
        assert_eq!(shown, expected);
    });
}

#[test]
fn a_flapping_link_and_a_crash_are_shown_though_nobody_reads_events() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let (_a, (mut b, _connection)) = cards.connect_by_cm();
        b.post_receive(8, 1);
        // The subnet manager may have restarted the link at first.
        let downs = || {
            let Snapshot { events, ports, .. } = cards.b.snapshot();
            [
                events.totals.get("port_down").copied().unwrap_or(0),
                ports[0].counters.unwrap().link_downs,
            ]
        };
        let before = downs();
        for _ in 0..3 {
            fabric.set_cable(1, 1, false).unwrap();
            fabric.advance(A_WHILE);
            fabric.set_cable(1, 1, true).unwrap();
            b.port.wait_active(TIMEOUT).unwrap();
        }
        assert_eq!((downs(), cards.b.snapshot().fault), (before.map(|count| count + 3), None));

        card(fabric, 1).raise_fatal_error();
        eventually(&cards.b, || cards.b.snapshot().events.totals.contains_key("device_failed"));
        let snapshot = cards.b.snapshot();
        assert!(snapshot.fault.unwrap().contains("catastrophic"));
        assert_eq!((snapshot.ports[0].state, snapshot.queue_pairs[0].state), (None, None));
        assert_eq!(snapshot.ports[0].connections, []);
        assert_eq!(snapshot.queue_pairs[0].receive.outstanding, 1);
    });
}

#[test]
fn snapshots_can_be_taken_while_queues_are_made_used_reset_and_dropped() {
    on_running_cards(|cards| {
        std::thread::scope(|scope| {
            let worker = scope.spawn(|| {
                for _ in 0..20 {
                    let (mut a, mut b) = cards.connect();
                    pass_a_message(&mut a, &mut b);
                    a.cq.resize(5000).unwrap();
                    let (mut a, mut b) =
                        connect_ends([a.reset(), b.reset()], &ConnectOptions::new());
                    pass_a_message(&mut b, &mut a);
                }
            });
            while !worker.is_finished() {
                let snapshot = cards.a.snapshot();
                assert!(snapshot.queue_pairs.iter().all(|qp| qp.state.is_some()), "{snapshot:?}");
                std::thread::sleep(A_WHILE / 1000);
            }
        });
        assert!(cards.a.snapshot().queue_pairs.is_empty());
    });
}

#[test]
fn pools_and_arenas_count_what_is_free_wherever_it_was_dropped() {
    on_running_cards(|cards| {
        let pd = cards.a.protection_domain().unwrap();
        let mut pool = pd.buffer_pool(4, 64).unwrap();
        let [one, two, _three] = [(); 3].map(|()| pool.take().unwrap());
        std::thread::spawn(|| drop(one)).join().unwrap();
        let shared = two.freeze();
        assert_eq!(pool.available(), 2);
        drop(shared);
        assert_eq!(pool.available(), 3);

        let mut arena = pd.buffer_arena(3, 4096).unwrap();
        let [small, _large] = [1, 1024].map(|len| arena.take(len).unwrap());
        assert_eq!((arena.available(), arena.available_bytes()), (1, 4096 - 64 - 1024));
        drop(small);
        assert_eq!((arena.available(), arena.available_bytes()), (2, 4096 - 1024));
        let _rest = [128, 128].map(|len| arena.take(len).unwrap());
        assert_eq!((arena.available(), arena.available_bytes()), (0, 4096 - 1024 - 256));
    });
}

#[test]
fn a_channel_and_a_stream_show_that_their_peer_does_not_read() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let (mut a, mut b) = cards.channels(|builder| builder);
        let idle = a.channel.occupancy();
        assert_eq!((idle.transfers, idle.outstanding, idle.credits), (0, 0, idle.max_credits));

        let count = usize::from(idle.max_credits) + 5;
        (0..count).for_each(|_| a.channel.send("unread").detach().unwrap());
        assert!(a.channel.flush().wait(A_WHILE).is_err());
        let full = a.channel.occupancy();
        assert_eq!((full.transfers, full.credits), (5, 0));
        assert_eq!(b.channel.occupancy().unpolled_completions, usize::from(idle.max_credits));
        b.receive_message();
        assert_eq!(b.channel.occupancy().unread_messages, usize::from(idle.max_credits) - 1);
        let (sender, receiver) = a.channel.split();
        assert_eq!(
            [sender.occupancy(), receiver.occupancy()].map(|it| it.max_credits),
            [idle.max_credits; 2]
        );

        let shared = cards.b.shared_completion_queue(1000).unwrap();
        let pd = cards.b.protection_domain().unwrap();
        let mut listener = pd
            .channel(&port(&cards.b))
            .shared_completion_queue(&shared)
            .listen(Service::Id(1))
            .unwrap();
        let client = cards.a.protection_domain().unwrap().channel(&port(&cards.a));
        let opening = client.start_connecting(address_of(&cards.b, Service::Id(1))).unwrap();
        let (served, mut client) =
            (listener.wait(TIMEOUT).unwrap().unwrap(), opening.wait().unwrap());
        (0..2).for_each(|_| _ = client.send("unread").wait(TIMEOUT).unwrap());
        assert_eq!(
            [shared.waiting(), served.occupancy().unpolled_completions, shared.waiting()],
            [2; 3]
        );

        let (mut a, _b) = cards.streams(|builder| builder);
        a.stream.set_write_timeout(Some(A_WHILE)).unwrap();
        while a.stream.write(&[0; 4096]).is_ok() {}
        let full = a.stream.occupancy();
        assert_eq!((full.credits, full.unsent_bytes), (0, 64 << 10));
    });
}

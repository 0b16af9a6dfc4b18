//! Snapshots of a device, and what queues say of how full they are.

use mthca::status::{ConnectionState, QueuePairStatus};
use mthca::{Device, Inline, PortState, QueuePairState, Service, WorkError, access};
use mthca_test_support::handshakes::*;
use mthca_test_support::*;

fn only_qp(device: &Device) -> QueuePairStatus {
    let [qp] = device.snapshot().queue_pairs.try_into().unwrap();
    qp
}

#[test]
fn a_queue_that_nobody_polls_shows_its_requests_and_its_waiting_completions() {
    on_cards(|cards| {
        let (mut a, mut b) = cards.connect();
        (0..5).for_each(|tag| b.post_receive(8, tag));
        (0..3).for_each(|tag| a.tx.send_inline(b"ping", tag).unwrap());
        eventually(&cards.a, || a.cq.waiting() == 3 && b.cq.waiting() == 3);
        b.succeeds(0);
        // A resize moves the waiting entries to other memory.
        b.cq.resize(9000).unwrap();
        assert_eq!((a.tx.outstanding(), b.rx.outstanding(), b.cq.waiting()), (3, 4, 2));

        let (sender, receiver) = (only_qp(&cards.a), only_qp(&cards.b));
        assert_eq!((sender.number, &*sender.transport), (a.tx.queue_pair(), "rc"));
        assert_eq!((sender.state, sender.port), (Some(QueuePairState::Ready), Some(1)));
        assert_eq!(
            (sender.peer_lid, sender.peer_queue_pair),
            (Some(b.lid()), Some(receiver.number))
        );
        assert_eq!((sender.send.outstanding, sender.send.polled), (3, 0));
        assert_eq!((receiver.receive.outstanding, receiver.receive.polled), (4, 1));
        assert_eq!(receiver.receive.depth, b.rx.capacity().receive_depth);

        let snapshot = cards.b.snapshot();
        let [cq] = snapshot.completion_queues.try_into().unwrap();
        assert_eq!((cq.number, cq.capacity, cq.waiting), (b.cq.number(), b.cq.capacity(), 2));
        assert_eq!(receiver.receive.completion_queue, cq.number);
        let port = &snapshot.ports[0];
        assert_eq!((port.state, port.lid), (Some(PortState::Active), Some(b.lid())));
        assert!(port.counters.unwrap().received_packets >= 3);
    });
}

#[test]
fn a_failure_is_shown_once_with_its_cause_and_without_its_flushes() {
    on_cards(|cards| {
        let (mut a, b) = cards.connect();
        let region = b.pd.region(8, access::Read).unwrap();
        (0..3).for_each(|tag| a.tx.write(Inline(b"no"), region.remote(), tag).unwrap());
        // The card knows before the application does.
        eventually(&cards.a, || only_qp(&cards.a).state == Some(QueuePairState::Error));
        a.fails(0, WorkError::RemoteAccess);
        (1..3).for_each(|tag| _ = a.fails(tag, WorkError::Flushed));

        let failures = cards.a.snapshot().failed_completions;
        assert_eq!(failures.totals, [("remote_access".into(), 1)].into());
        let [failure] = failures.latest.try_into().unwrap();
        assert_eq!(failure.queue_pair, Some(a.tx.queue_pair()));
        let peer =
            format!("{:#x} at LID {}: {}", b.tx.queue_pair(), b.lid(), WorkError::RemoteAccess);
        assert!(failure.text.ends_with(&peer), "{}", failure.text);

        eventually(&cards.b, || cards.b.snapshot().events.totals.contains_key("access_violation"));
        let events = cards.b.snapshot().events.latest;
        assert_eq!(events.last().unwrap().queue_pair, Some(b.tx.queue_pair()));

        let _again = a.reset();
        let qp = only_qp(&cards.a);
        assert_eq!((qp.state, qp.peer_lid, qp.send.polled), (Some(QueuePairState::Init), None, 0));
    });
}

#[test]
fn what_is_made_is_counted_until_it_is_dropped() {
    on_cards(|cards| {
        let before = cards.b.snapshot().resources;
        // What the application may make comes on top of what the driver has.
        let limits = cards.b.limits();
        for (usage, most) in
            [(before.memory_keys, limits.memory_keys), (before.queue_pairs, limits.queue_pairs)]
        {
            let spare = usage.limit.unwrap() - usage.used - u64::from(most);
            assert!(spare < 16, "{usage:?} beside {most}");
        }

        let pd = cards.b.protection_domain().unwrap();
        let large = pd.buffer(8 << 20).unwrap();
        let with_buffer = cards.b.snapshot().resources;
        assert_eq!(with_buffer.memory_keys.used, before.memory_keys.used + 1);
        assert_eq!(with_buffer.protection_domains.used, before.protection_domains.used + 1);
        assert!(with_buffer.pinned_bytes.used >= before.pinned_bytes.used + (8 << 20));
        drop(large);
        assert_eq!(
            cards.b.snapshot().resources.pinned_bytes.used,
            with_buffer.pinned_bytes.used - (8 << 20)
        );

        let mut srq = pd.rc_shared_receive_queue(16, 1).unwrap();
        let (mut a, mut b) = connect_with_srq(cards, &pd, &srq);
        (0..4).for_each(|tag| srq.post(pd.buffer(8).unwrap(), tag).unwrap());
        assert_eq!(only_qp(&cards.b).shared_receive_queue, Some(srq.number()));
        a.tx.send_inline(b"one", 9).unwrap();
        b.succeeds(0);
        let [shown] = cards.b.snapshot().shared_receive_queues.try_into().unwrap();
        assert_eq!((shown.outstanding, shown.depth, srq.outstanding()), (3, srq.depth(), 3));

        drop((b, srq, pd));
        let after = cards.b.snapshot();
        assert!(
            after.queue_pairs.is_empty()
                && after.completion_queues.is_empty()
                && after.shared_receive_queues.is_empty()
        );
        // Some memory stays pinned for the next use.
        let mut resources = after.resources;
        resources.pinned_bytes = before.pinned_bytes;
        assert_eq!(resources, before);
    });
}

#[test]
fn listeners_connections_and_groups_are_shown_in_each_state() {
    on_cards(|cards| {
        cards.set_ip_addresses();
        let port_of = |device: &Device| device.snapshot().ports.swap_remove(0);
        let states =
            |device| port_of(device).connections.iter().map(|it| it.state).collect::<Vec<_>>();
        let mut listener = port(&cards.b).listen_with_backlog(7471, 5).unwrap();
        let client = rc(&cards.a).connect_to(address_of(&cards.b, Service::Port(7471)));
        eventually(&cards.b, || states(&cards.b) == [ConnectionState::Requested]);
        assert_eq!(states(&cards.a), [ConnectionState::Connecting]);
        let [shown] = port_of(&cards.b).listeners.try_into().unwrap();
        assert_eq!((shown.service, shown.waiting, shown.backlog), (Service::Port(7471), 1, 5));

        let server = rc(&cards.b).accept(next_request(&mut listener));
        let ((a, _of_a), (b, of_b)) = (client.established(), server.established());
        let [shown] = port_of(&cards.b).connections.try_into().unwrap();
        assert_eq!(
            (shown.state, shown.service),
            (ConnectionState::Established, Service::Port(7471))
        );
        assert_eq!((shown.queue_pair, shown.peer_lid), (Some(b.tx.queue_pair()), Some(a.lid())));
        assert_eq!(shown.peer_address.map(Into::into), of_b.peer_address());
        drop((a, _of_a));
        eventually(&cards.b, || states(&cards.b).is_empty());

        let end = datagram_end(&cards.a);
        let _group = end.rx.join(GROUP, TIMEOUT).unwrap();
        let port = port_of(&cards.a);
        let group = port.groups.iter().find(|group| group.mgid == GROUP).unwrap();
        assert!(group.joins == 1 && group.mlid.unwrap() >= 0xc000);
        assert_eq!(port.ip_address, Some(IP_A));
    });
}

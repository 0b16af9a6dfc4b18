//! Cards that reach a switch through its socket. Here they share one process; the command's tests
//! give each a process of its own.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use mthca::sim::{self, Reading, SwitchOptions, SwitchServer};
use mthca::{ConnectOptions, Device, Error, Event, Inline, Path, WorkError, access};
use mthca_test_support::handshakes::{GROUP, reach_group};
use mthca_test_support::process::leaving_nothing;
use mthca_test_support::switch::Switch;
use mthca_test_support::*;

#[track_caller]
fn wait_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT);
        thread::sleep(Duration::from_millis(2));
    }
}

fn losing(lose: f64, seed: u64) -> Switch {
    Switch::with(&SwitchOptions { lose, seed, ..SwitchOptions::default() })
}

/// Writes some megabytes of private memory from one card to the other, and reads them back.
fn write_and_read_back(cards: &Cards, len: usize) {
    let (mut a, b) = cards.connect();
    let data = noise(len, 1);
    let region = b.pd.register_region(vec![0; len], access::ReadWrite).unwrap();
    a.tx.write(a.pd.register(data.clone()).unwrap(), region.remote(), 1).unwrap();
    a.tx.read(a.pd.register(vec![0; len]).unwrap(), region.remote(), 2).unwrap();
    a.succeeds(1);
    assert!(bytes(&a.succeeds(2)) == data && region.into_vec() == data);
}

#[test]
fn the_switch_chooses_the_model_and_its_cards_reach_private_memory() {
    for &model in sim::Model::ALL {
        let takes_all = matches!(model, sim::Model::Arbel | sim::Model::ArbelCompat);
        let readings = if takes_all { Reading::ALL.to_vec() } else { Vec::new() };
        let options = SwitchOptions { model, readings, ..SwitchOptions::default() };
        let switch = Switch::with(&options);
        let cards = switch.open_two();
        let local = sim::Fabric::builder().card(model).stepped().build().unwrap();
        let local = mthca::OpenOptions::new().open_simulated(&card(&local, 0)).unwrap();
        assert_eq!((cards.a.info().model, cards.a.info().simulated), (local.info().model, true));
        write_and_read_back(&cards, 3 << 20);
    }
}

#[test]
fn paths_and_groups_work_although_all_other_packets_are_lost() {
    let switch = losing(1.0, 0);
    let cards = switch.open_two();
    let info = port(&cards.b).info().unwrap();
    assert_eq!(port(&cards.a).path_record(info.gid, TIMEOUT).unwrap().path.lid(), info.lid);
    assert_eq!(datagram_end(&cards.a).rx.join(GROUP, TIMEOUT).unwrap().gid(), GROUP);
    let (mut a, _b) = cards.connect_with(|qp| qp, &ConnectOptions::new().retries(0));
    a.tx.send_inline(b"lost", 1).unwrap();
    a.fails(1, WorkError::RetryExceeded);
}

#[test]
fn a_group_reaches_every_member() {
    let switch = Switch::start(sim::Model::Tavor);
    let [mut a, mut b, mut c] = [(); 3].map(|()| datagram_end(&switch.open()));
    let mut groups = [&a, &b, &c].map(|end| end.rx.join(GROUP, TIMEOUT).unwrap());
    reach_group(&mut a, &mut groups[0], &mut [&mut b, &mut c]);
}

#[test]
fn a_reliable_connection_survives_losses() {
    write_and_read_back(&losing(0.02, 3).open_two(), 1 << 20);
}

#[test]
fn the_seed_chooses_which_packets_are_lost() {
    const COUNT: u8 = 40;
    let survivors = |seed| {
        let switch = losing(0.5, seed);
        let [mut a, mut b] = [(); 2].map(|()| datagram_end(&switch.open()));
        (0..=COUNT).for_each(|_| b.post_receive(1, 0));
        let handle = a.address_handle(Path::to(b.lid()));
        // The last number is repeated until it arrives, and so marks the end.
        let mut arrived = Vec::new();
        for number in (0..COUNT).chain(std::iter::repeat(COUNT)) {
            a.tx.send_to(Inline(&[number]), handle.recipient(b.tx.queue_pair(), QKEY), 1).unwrap();
            a.succeeds(1);
            while let Some(done) = b.cq.wait(Duration::from_millis(1)).unwrap() {
                match bytes(&done)[0] {
                    COUNT => return arrived,
                    number => arrived.push(number),
                }
            }
        }
        unreachable!()
    };
    let [first, again, other] = [1, 1, 2].map(survivors);
    assert!(first == again && first != other && (10..30).contains(&first.len()), "{first:?}");
}

#[test]
fn a_full_switch_refuses_a_card_and_its_places_are_used_again() {
    let switch = Switch::start(sim::Model::Sinai);
    let mut cards = Vec::from_iter((2..SwitchServer::CAPACITY).map(|_| {
        // A card whose driver has not started holds its place too.
        sim::Card::on_switch(switch.socket()).unwrap()
    }));
    let resident = switch.open();
    let mut identities = BTreeSet::new();
    for _ in 0..30 {
        let pair = Cards { a: resident.clone(), b: switch.open() };
        let error = Device::open(&switch.device).unwrap_err();
        assert!(matches!(error, Error::Exhausted { free: 0, total: 23, .. }), "{error}");
        assert!(identities.insert(pair.b.info().node_guid));
        let (mut a, mut b) = pair.connect();
        pass_a_message(&mut b, &mut a);
    }
    cards.clear();
    let active_ports = || port(&switch.manager).subnet_manager_info().unwrap().active_ports;
    wait_until(|| switch.server.cards() == 1 && active_ports() == 2);
}

#[test]
fn when_the_switch_goes_links_go_down_and_requests_fail() {
    let mut switch = Switch::start(sim::Model::Sinai);
    let cards = switch.open_two();
    let ((mut a, _b), mut events) = (cards.connect(), cards.a.events().unwrap());
    switch.server.stop();
    expect_event(&mut events, Event::PortDown { port: 1 });
    a.tx.send_inline(b"anybody?", 1).unwrap();
    a.fails(1, WorkError::RetryExceeded);
    assert!(matches!(a.port.wait_active(Duration::ZERO), Err(Error::LinkDown { .. })));
}

#[test]
fn a_socket_without_a_switch_is_refused_with_the_cause() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let cause = || match Device::open(&format!("switch:{}", path.display())) {
        Err(Error::NoSwitch { socket, cause, .. }) if socket == path => cause.kind(),
        other => panic!("{other:?}"),
    };
    assert_eq!(cause(), ErrorKind::NotFound);
    let listener = UnixListener::bind(&path).unwrap();
    for (answer, kind) in [("", ErrorKind::ConnectionAborted), ("220 hi", ErrorKind::InvalidData)] {
        thread::scope(|scope| {
            scope.spawn(|| listener.accept().unwrap().0.write_all(answer.as_bytes()).unwrap());
            assert_eq!(cause(), kind);
        });
    }
}

#[test]
fn a_client_that_sends_garbage_is_unplugged_and_harms_nobody() {
    let switch = Switch::start(sim::Model::Sinai);
    let cards = switch.open_two();
    let mut stranger = UnixStream::connect(switch.socket()).unwrap();
    stranger.set_read_timeout(Some(TIMEOUT)).unwrap();
    stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    stranger.read_to_end(&mut Vec::new()).unwrap();
    wait_until(|| switch.server.cards() == 2);
    write_and_read_back(&cards, 100_000);
}

/// The sockets hold far less than this message, and nothing is sent again on UC.
#[test]
fn a_sender_is_held_up_so_that_its_receiver_loses_nothing() {
    const LEN: usize = 16 << 20;
    let switch = Switch::start(sim::Model::Sinai);
    let (mut a, mut b) = switch.open_two().connect_unreliably();
    b.post_receive(LEN, 1);
    a.tx.send(a.buffer(&noise(LEN, 1)), 2).unwrap();
    a.succeeds(2);
    // The packets that the card still has must leave although it closes.
    drop(a);
    assert!(bytes(&b.succeeds(1)) == noise(LEN, 1));
}

#[test]
fn a_switch_and_its_cards_leave_no_thread_descriptor_or_socket() {
    leaving_nothing(|| {
        let mut switch = Switch::start(sim::Model::Sinai);
        write_and_read_back(&switch.open_two(), 100);
        switch.server.stop();
        assert!(!switch.socket().exists());
    });
}

//! Datagrams that are malformed, unasked for or forged.

use mthca::{ConnectOptions, Error, Rc};
use mthca_abi::card::command::{Opcode, Status};
use mthca_abi::wire::cm::{self, Ids, Reject, Reply, Request, attribute, reason};
use mthca_abi::wire::mad::{Class, Mad, Method};
use mthca_abi::wire::{performance, sa};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::wire::{Impostor, Tap, cm_mad, header, message, sample_request};
use super::*;
use crate::support::dialing::*;
use crate::support::*;

fn reason_of(answer: Option<Mad>) -> u16 {
    let answer = answer.expect("a rejection");
    assert_eq!(message(&answer), Some(attribute::REJECT));
    let reject: Reject = transmute!(answer.data);
    reject.cause.reason()
}

#[test]
fn malformed_and_unsolicited_mads_are_dropped_and_counted() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let mut peer = Impostor::new(fabric, &cards);
        let get = Mad { header: header(Class::Baseboard, 1, Method::Get, 1), data: [0; 232] };
        let changed = |mut mad: Mad, change: fn(&mut Mad)| {
            change(&mut mad);
            mad.as_bytes().to_vec()
        };
        let malformed = [
            Vec::new(),
            get.as_bytes()[..255].to_vec(),
            padded(get.as_bytes(), 2048),
            changed(get, |mad| mad.header.base_version = 2),
            changed(get, |mad| mad.header.class = Class::LidRouted),
            changed(get, |mad| mad.header.class = Class::DirectedRoute),
            changed(cm_mad(attribute::DISCONNECT, [1; 232]), |mad| mad.header.class_version = 1),
            cm_mad(0x99, [1; 232]).as_bytes().to_vec(),
            cm_mad(attribute::REQUEST, [0; 232]).as_bytes().to_vec(),
        ];
        let before = counts(&cards.b);
        // More than QP1 has receives, so each must take a long datagram after a short one.
        for payload in malformed.iter().cycle().take(70 * malformed.len()) {
            assert_eq!(peer.ask(&payload[..]), None);
        }
        for lid in [0, 0xc000, 0xffff] {
            let own = std::mem::replace(&mut peer.lid, lid);
            assert_eq!(peer.ask(&get), None);
            peer.lid = own;
        }
        assert_eq!(counts(&cards.b).malformed - before.malformed, 70 * 9 + 3);

        use attribute::*;
        let messages = [RECEIPT, REJECT, REPLY, READY, DISCONNECT_REPLY, LOOKUP_REPLY, LOAD_PATH];
        let methods = [Method::GetResponse, Method::Trap, Method::TrapRepress, Method::Report];
        let from_administrator = |method| Mad {
            header: header(Class::SubnetAdministration, 2, method, sa::PATH_RECORD),
            ..get
        };
        let messages = messages.map(|kind| cm_mad(kind, [1; 232]));
        for mad in messages.into_iter().chain(methods.map(from_administrator)) {
            assert_eq!(peer.ask(&mad), None);
        }
        // Its sender would go on asking.
        let answer = peer.ask(&cm_mad(DISCONNECT, [1; 232])).unwrap();
        assert_eq!(message(&answer), Some(DISCONNECT_REPLY));
        let after = counts(&cards.b);
        assert_eq!((after.unsolicited - before.unsolicited, after.connections), (7 + 4 + 1, 0));
        assert!(peer.ask(&get).is_some());
    });
}

#[test]
fn an_impossible_request_is_rejected_with_its_reason_and_leaves_nothing() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let sample = sample_request(fabric, &cards);
        let (peer, (mut listener, _)) = (Impostor::new(fabric, &cards), listen::<Rc>(&cards.b));
        type Change = fn(&mut Request);
        let cases: [(Change, u16); 9] = [
            (|it| it.service_id += 1, reason::INVALID_SERVICE_ID),
            (|it| it.terms.set_extended_transport(1), reason::INVALID_TRANSPORT),
            (|it| it.terms.set_mtu(0), reason::INVALID_MTU),
            (|it| it.terms.set_mtu(5), reason::INVALID_MTU),
            (|it| it.terms.set_pkey(0x8123), reason::UNSUPPORTED),
            (|it| it.path.remote_gid[15] ^= 1, reason::INVALID_GID),
            (|it| it.path.remote_lid += 1, reason::INVALID_LID),
            (|it| it.path.local_lid.set(0), reason::INVALID_LID),
            (|it| it.path.local_lid.set(0xc000), reason::INVALID_LID),
        ];
        for (change, expected) in cases {
            let mut request = sample;
            change(&mut request);
            let answer = peer.ask(&cm_mad(attribute::REQUEST, transmute!(request)));
            assert_eq!(reason_of(answer), expected);
        }
        assert!(listener.poll().unwrap().is_none() && counts(&cards.b).connections == 0);

        // Newer cards offer their vendor's options in the modifier, and an echo would accept them.
        let mut request = cm_mad(attribute::REQUEST, transmute!(sample));
        request.header.modifier.set(0x3000_0002);
        assert_eq!(peer.ask(&request), None);
        let _server = rc(&cards.b).answer(next_request(&mut listener));
        assert_eq!(peer.hear().unwrap().header, cm_mad(attribute::REPLY, [0; 232]).header);
    });
}

#[test]
fn an_impossible_reply_is_rejected() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let address = listen::<Rc>(&cards.a).1;
        for (number, depth, expected) in [(1, 0, reason::INVALID_ID), (9, 5, reason::READ_DEPTH)] {
            let tap = Tap::losing(fabric, |_| true);
            let client = rc(&cards.b).dial(address);
            fabric.advance(A_MOMENT);
            let request: Request = transmute!(tap.take().pop().unwrap().data);
            let ids = Ids { local: 7.into(), remote: request.local_id };
            let mut reply = Reply { ids, ..Reply::default() };
            reply.queue_pair.set_number(number);
            reply.terms.set_read_depth(depth);
            let peer = Impostor::new(fabric, &cards);
            assert_eq!(reason_of(peer.ask(&cm_mad(attribute::REPLY, transmute!(reply)))), expected);
            assert!(matches!(client.fails(), Error::BadPeer(_)));
        }
    });
}

#[test]
fn only_its_peer_can_end_a_connection_and_an_alternate_path_is_declined() {
    stepped(|fabric| {
        let (cards, tap) = (Cards::open(fabric), Tap::watching(fabric));
        let (_client, (b, connection)) = cards.dial();
        let ready = tap.take().pop().unwrap();
        let (ids, _) = Ids::read_from_prefix(&ready.data).unwrap();
        let disconnect = |ids, number| {
            let remote_queue_pair = cm::NumberAndByte::new().with_number(number);
            let request = cm::Disconnect { ids, remote_queue_pair, ..Default::default() };
            cm_mad(attribute::DISCONNECT, transmute!(request))
        };
        let (mut peer, number) = (Impostor::new(fabric, &cards), b.tx.queue_pair());
        let answer = peer.ask(&cm_mad(attribute::LOAD_PATH, ready.data)).unwrap();
        let answer: cm::LoadPathReply = transmute!(answer.data);
        assert_eq!((answer.ids.remote, answer.status), (ids.local, cm::LOAD_PATH_UNSUPPORTED));

        peer.ask(&disconnect(ids, number + 1));
        peer.ask(&disconnect(Ids { local: ids.local + 1, ..ids }, number));
        peer.lid += 100;
        peer.ask(&disconnect(ids, number));
        peer.ask(&cm_mad(attribute::REJECT, ready.data));
        assert!(connection.is_open());
        peer.lid -= 100;
        peer.ask(&disconnect(ids, number));
        assert!(!connection.is_open());
    });
}

#[test]
fn a_mad_that_firmware_chokes_on_costs_none_of_those_behind_it() {
    process::leaving_nothing(|| {
        stepped(|fabric| {
            let cards = Cards::open(fabric);
            let peer = Impostor::new(fabric, &cards);
            let get = |class| Mad { header: header(class, 1, Method::Get, 1), data: [0; 232] };
            // They gather while the service loop is not running.
            peer.send(get(Class::Performance).as_bytes());
            peer.send(get(Class::Baseboard).as_bytes());
            port(&cards.b).counters().unwrap();
            card(fabric, 1).fail_command(Opcode::MAD_IFC, Status::BadParameter);
            assert_eq!(peer.hear().unwrap().header.class, Class::Baseboard);
        });
    });
}

#[test]
fn seeded_garbage_and_damaged_messages_leave_a_working_port_and_nothing_else() {
    stepped(|fabric| {
        let (cards, tap) = (Cards::open(fabric), Tap::watching(fabric));
        cards.set_ip_addresses();
        let (client, server) = cards.dial();
        let (mut listener, address) = listen::<Rc>(&cards.b);
        port(&cards.a).look_up(address, TIMEOUT).unwrap_err();
        drop((client, server));
        fabric.advance(A_MOMENT);
        let mut samples = tap.take();
        let counters = header(Class::Performance, 1, Method::Get, performance::PORT_COUNTERS);
        samples.push(Mad { header: counters, data: [1; 232] });

        let (peer, before) = (Impostor::new(fabric, &cards), counts(&cards.b).received);
        let (mut random, mut servers) = (fastrand::Rng::with_seed(5), Vec::new());
        for round in 0..5000 {
            let mut mad = *random.choice(&samples).unwrap();
            if message(&mad) == Some(attribute::REQUEST) && random.bool() {
                // A new ID, so that it is no repeat, from one of a few queue pairs.
                (mad.data[0], mad.data[1], mad.data[34]) =
                    (random.u8(..), random.u8(..), random.u8(..32));
            }
            let bytes = mad.as_mut_bytes();
            match random.u8(..8) {
                0 => random.fill(bytes),
                1 => random.fill(&mut bytes[24..]),
                _ => (0..random.u8(..6)).for_each(|_| bytes[random.usize(..128)] = random.u8(..)),
            }
            peer.send(bytes);
            if round % 20 == 19 {
                fabric.advance(A_MOMENT / 10);
                // Our own answers, sent back, get at the sessions that they belong to.
                for mut mad in
                    peer.tap.take().into_iter().filter(|mad| message(mad) == Some(attribute::REPLY))
                {
                    mad.data[..8].rotate_left(4);
                    let kind = random.u16(attribute::RECEIPT..=attribute::LOAD_PATH_REPLY);
                    samples.push(cm_mad(kind, mad.data));
                }
                if let Some(request) = listener.poll().unwrap() {
                    servers.push(request.start_accepting(rc(&cards.b).qp, &ConnectOptions::new()));
                }
            }
        }
        assert_eq!(counts(&cards.b).received - before, 5000);
        assert!(servers.iter().flatten().count() > 10);

        Tap::watching(fabric);
        drop((servers, listener));
        let (mut client, mut server) = cards.dial();
        pass_a_message(&mut client.0, &mut server.0);
        drop((client, server));
        [&cards.a, &cards.b].map(port).iter().for_each(mthca::Port::clear_ip_address);
        assert_nothing_stays(fabric, &cards);
    });
}

#[test]
fn a_flood_of_withdrawn_requests_is_remembered_only_up_to_a_limit() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let sample = sample_request(fabric, &cards);
        let (peer, _listener) = (Impostor::new(fabric, &cards), listen::<Rc>(&cards.b));
        for id in (1..=5000).map(Into::into) {
            let request = Request { local_id: id, ..sample };
            let reject = Reject { ids: Ids { local: id, remote: 0.into() }, ..Reject::default() };
            peer.send(cm_mad(attribute::REQUEST, transmute!(request)).as_bytes());
            peer.send(cm_mad(attribute::REJECT, transmute!(reject)).as_bytes());
            fabric.advance(A_MOMENT / 100);
        }
        assert_eq!(counts(&cards.b).connections, 4096);
    });
}

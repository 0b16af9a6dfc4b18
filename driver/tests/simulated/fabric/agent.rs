//! What other nodes' tools can ask of a port.

use mthca::sim::Fate;
use mthca::{Error, OpenOptions};
use mthca_abi::wire::header::{Bth, Deth, Lrh, MANAGEMENT_LANE};
use mthca_abi::wire::mad::{
    Attribute, Class, Mad, Method, PortCapabilities, PortInfo, Smp, status,
};
use mthca_abi::wire::performance::{self, PerformanceMad, PortCounters};
use mthca_abi::wire::sa;
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::wire::{Impostor, header, lid, packet};
use super::*;
use crate::support::*;

#[test]
fn the_counters_can_be_read_and_cleared_over_qp1() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let (mut a, mut b) = cards.connect();
        a.post_receive(100_000, 1);
        b.tx.send(b.buffer(&[0; 100_000]), 2).unwrap();
        b.succeeds(2);

        let tool = Impostor::new(fabric, &cards);
        let sent_bytes = |method| {
            let version = performance::CLASS_VERSION;
            let header = header(Class::Performance, version, method, performance::PORT_COUNTERS);
            let asked = PortCounters { port: 1, select: 0xffff.into(), ..Default::default() };
            let request = PerformanceMad { header, data: transmute!(asked), ..Default::default() };
            let answer: PerformanceMad = transmute!(tool.ask(&request).unwrap());
            assert_eq!(
                answer.header,
                mthca_abi::wire::mad::MadHeader { method: Method::GetResponse, ..header }
            );
            let counters: PortCounters = transmute!(answer.data);
            4 * u64::from(counters.sent_dwords.get())
        };
        let (earlier, read) = (b.port.counters().unwrap().sent_bytes, sent_bytes(Method::Get));
        assert!(
            100_000 < earlier && (earlier..b.port.counters().unwrap().sent_bytes).contains(&read)
        );
        assert_eq!(sent_bytes(Method::Set), 0);
        assert!(b.port.counters().unwrap().sent_bytes < 100_000);
    });
}

#[test]
fn a_request_that_nothing_serves_is_answered_as_unsupported() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let tool = Impostor::new(fabric, &cards);
        let (attribute, method) = (status::UNSUPPORTED_ATTRIBUTE, status::UNSUPPORTED_METHOD);
        let cases = [
            (Class::Baseboard, Method::Get, Method::GetResponse, attribute),
            (Class(0x31), Method::Set, Method::GetResponse, attribute),
            (Class::Communication, Method::Get, Method::GetResponse, attribute),
            (Class::Performance, Method::GetTable, Method::GetTableResponse, method),
            // Card 1's manager stands by.
            (Class::SubnetAdministration, Method::Get, Method::GetResponse, attribute),
        ];
        for (class, method, response, status) in cases {
            let before = counts(&cards.b);
            let request = Mad { header: header(class, 2, method, sa::PATH_RECORD), data: [7; 232] };
            let mut expected = request;
            (expected.header.method, expected.header.status) = (response, status.into());
            assert_eq!(tool.ask(&request), Some(expected));
            let after = counts(&cards.b);
            let changes = [after.received - before.received, after.sent - before.sent];
            assert_eq!((changes, after.unsupported - before.unsupported), ([1, 1], 1));
        }
    });
}

/// Asks card 1, as a tool at card 0 would.
fn get(fabric: &Fabric, cards: &Cards, attribute: Attribute) -> [u8; 64] {
    const HEADERS: usize = size_of::<(Lrh, Bth, Deth)>();
    let mut request = Smp::request(Class::LidRouted, Method::Get, attribute, 0);
    request.header.transaction = u64::MAX.into();
    let mut packet = packet(lid(&cards.a), lid(&cards.b), request.as_bytes());
    let (lrh, rest) = Lrh::mut_from_prefix(&mut packet).unwrap();
    let (bth, rest) = Bth::mut_from_prefix(rest).unwrap();
    lrh.route.set_lane(MANAGEMENT_LANE);
    bth.destination_qp = Default::default();
    rest[..size_of::<Deth>()].fill(0);

    let (sender, answers) = std::sync::mpsc::channel();
    fabric.intercept_packets(move |packet| {
        let (smp, _) = Smp::read_from_prefix(&packet[HEADERS..]).unwrap();
        let is_ours = smp.header.transaction == request.header.transaction;
        Fate::lose_if(is_ours && sender.send(smp).is_ok())
    });
    fabric.inject_packet(1, 1, &packet).unwrap();
    fabric.advance(A_MOMENT);
    let answer = answers.try_recv().unwrap();
    assert_eq!(answer.header.status, status::OK);
    answer.data
}

#[test]
fn a_port_gives_its_description_and_says_that_it_has_a_connection_manager() {
    let longest = "é".repeat(32);
    for text in [None, Some("storage 7"), Some(&longest[..])] {
        stepped(|fabric| {
            let open = |options: OpenOptions, index| options.open_simulated(&card(fabric, index));
            let too_long = open(OpenOptions::new().node_description("x".repeat(65)), 1);
            assert!(matches!(too_long, Err(Error::OverLimit { limit: 64, .. })));

            let options = text.into_iter().fold(OpenOptions::new(), OpenOptions::node_description);
            let cards = Cards { a: open(with_manager(), 0).unwrap(), b: open(options, 1).unwrap() };
            port(&cards.b).wait_active(TIMEOUT).unwrap();
            let description = get(fabric, &cards, Attribute::NodeDescription);
            let description = str::from_utf8(&description).unwrap().trim_end_matches('\0');
            match text {
                Some(text) => assert_eq!(description, text),
                None => assert!(description.ends_with(" mthca"), "{description}"),
            }
            let info: PortInfo = transmute!(get(fabric, &cards, Attribute::PortInfo));
            let capabilities = PortCapabilities::from_bits_retain(info.capability_mask.get());
            assert!(capabilities.contains(PortCapabilities::COMMUNICATION_MANAGEMENT));
        });
    }
}

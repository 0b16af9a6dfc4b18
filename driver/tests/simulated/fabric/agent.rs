//! The MADs that other nodes' tools can send to a port, and their answers.

use mthca::sim::Fate;
use mthca::{Error, OpenOptions};
use mthca_abi::wire::header::{Bth, Deth, Lrh, VL15};
use mthca_abi::wire::mad::{
    Mad, Method, MgmtClass, PortCapMask, Smp, SmpAttr, SmpPortInfo, status,
};
use mthca_abi::wire::performance::{self, PmaMad, PmaPortCounters};
use mthca_abi::wire::sa;
use mthca_test_support::*;
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::wire::{Impostor, header, lid, packet};
use super::*;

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
            let header = header(MgmtClass::PerfMgmt, version, method, performance::PORT_COUNTERS);
            let asked = PmaPortCounters {
                port_select: 1,
                counter_select: 0xffff.into(),
                ..Default::default()
            };
            let request = PmaMad { header, data: transmute!(asked), ..Default::default() };
            let answer: PmaMad = transmute!(tool.ask(&request).unwrap());
            assert_eq!(
                answer.header,
                mthca_abi::wire::mad::MadHeader { method: Method::GetResp, ..header }
            );
            let counters: PmaPortCounters = transmute!(answer.data);
            4 * u64::from(counters.port_xmit_data.get())
        };
        let (earlier, read) = (b.port.counters().unwrap().sent_bytes, sent_bytes(Method::Get));
        assert!(
            100_000 < earlier && (earlier..b.port.counters().unwrap().sent_bytes).contains(&read)
        );
        assert_eq!(sent_bytes(Method::Set), 0);
        assert!(sent_bytes(Method::Get) < 1000 && b.port.counters().unwrap().sent_bytes > read);
    });
}

#[test]
fn a_request_that_nothing_serves_is_answered_as_unsupported() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let tool = Impostor::new(fabric, &cards);
        let (attribute, method) = (status::UNSUPPORTED_ATTRIBUTE, status::UNSUPPORTED_METHOD);
        let cases = [
            (MgmtClass::Baseboard, Method::Get, Method::GetResp, attribute),
            (MgmtClass(0x31), Method::Set, Method::GetResp, attribute),
            (MgmtClass::Cm, Method::Get, Method::GetResp, attribute),
            (MgmtClass::PerfMgmt, Method::GetTable, Method::GetTableResp, method),
            // Card 1's subnet manager is the standby, so it is not the SA.
            (MgmtClass::SubnAdm, Method::Get, Method::GetResp, attribute),
        ];
        for (class, method, response, status) in cases {
            let before = gsi_counts(&cards.b);
            let request = Mad { header: header(class, 2, method, sa::PATH_RECORD), data: [7; 232] };
            let mut expected = request;
            (expected.header.method, expected.header.status) = (response, status.into());
            assert_eq!(tool.ask(&request), Some(expected));
            let after = gsi_counts(&cards.b);
            let changes = [after.received - before.received, after.sent - before.sent];
            assert_eq!((changes, after.unsupported - before.unsupported), ([1, 1], 1));
        }
    });
}

/// Sends a LID-routed Get to card 1's SMA, as a tool at card 0 would, and returns the attribute.
fn get(fabric: &Fabric, cards: &Cards, attribute: SmpAttr) -> [u8; 64] {
    const HEADERS: usize = size_of::<(Lrh, Bth, Deth)>();
    let mut request = Smp::request(MgmtClass::SubnLidRouted, Method::Get, attribute, 0);
    request.header.tid = u64::MAX.into();
    let mut packet = packet(lid(&cards.a), lid(&cards.b), request.as_bytes());
    let (lrh, rest) = Lrh::mut_from_prefix(&mut packet).unwrap();
    let (bth, rest) = Bth::mut_from_prefix(rest).unwrap();
    lrh.route.set_vl(VL15);
    bth.dest_qpn = Default::default();
    rest[..size_of::<Deth>()].fill(0);

    let (sender, answers) = std::sync::mpsc::channel();
    fabric.intercept_packets(move |packet| {
        let (smp, _) = Smp::read_from_prefix(&packet[HEADERS..]).unwrap();
        let is_ours = smp.header.tid == request.header.tid;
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
            let description = get(fabric, &cards, SmpAttr::NodeDescription);
            let description = str::from_utf8(&description).unwrap().trim_end_matches('\0');
            match text {
                Some(text) => assert_eq!(description, text),
                None => assert!(description.ends_with(" mthca"), "{description}"),
            }
            let info: SmpPortInfo = transmute!(get(fabric, &cards, SmpAttr::PortInfo));
            let capabilities = PortCapMask::from_bits_retain(info.capability_mask.get());
            assert!(capabilities.contains(PortCapMask::CM_SUP));
        });
    }
}

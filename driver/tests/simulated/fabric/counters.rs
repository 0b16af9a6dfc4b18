//! The 64-bit totals of the port counters, and what another node sees of the counters meanwhile.

use std::array;

use mthca::sim::{Opcode, Reading, Status};
use mthca::{OpenOptions, Port};
use mthca_abi::wire::mad::{MadHeader, Method, MgmtClass, status};
use mthca_abi::wire::performance::PmaMad;
use mthca_test_support::*;
use zerocopy::transmute;

use super::wire::{Impostor, header};
use super::*;

/// The counters, in the order of CounterSelect's bits.
type Counts = [u64; 16];

/// Each counter's first bit and width in the attribute, as in Linux's `PORT_PMA_ATTR` lines
/// (`core/sysfs.c`).
#[rustfmt::skip]
const FIELDS: [(usize, usize); 16] = [
    (32, 16), (48, 8), (56, 8), (64, 16), (80, 16), (96, 16), (112, 16), (128, 8),
    (136, 8), (152, 4), (156, 4), (176, 16), (192, 32), (224, 32), (256, 32), (288, 32),
];
/// PortRcvSwitchRelayErrors, which `PortCounters` lacks because a card relays nothing.
const RELAY_ERRORS: usize = 5;
const SENT_DWORDS: usize = 12;

fn maximum(bit: usize) -> u64 {
    (1 << FIELDS[bit].1) - 1
}

/// The most that a counter is sure to hold between two harvests. No two wide counters get the same.
fn burst() -> Counts {
    array::from_fn(|bit| if bit < SENT_DWORDS { maximum(bit) } else { 500_000_000 + bit as u64 })
}

fn totals(port: &Port) -> Counts {
    let it = port.counters().unwrap();
    #[rustfmt::skip]
    let counts = [
        it.symbol_errors, it.link_recoveries, it.link_downs, it.receive_errors,
        it.remote_physical_errors, 0, it.send_discards, it.send_constraint_errors,
        it.receive_constraint_errors, it.link_integrity_errors, it.buffer_overruns,
        it.management_drops, it.sent_bytes / 4, it.received_bytes / 4, it.sent_packets,
        it.received_packets,
    ];
    counts
}

/// Checks the error counters exactly. The traffic counters may also hold the test's own MADs.
#[track_caller]
fn assert_counts(actual: Counts, expected: Counts) {
    for bit in (0..16).filter(|&bit| bit != RELAY_ERRORS) {
        let slack = if bit < SENT_DWORDS { 0 } else { 100_000 };
        let allowed = expected[bit]..=expected[bit] + slack;
        assert!(allowed.contains(&actual[bit]), "bit {bit}: {actual:?} is not {expected:?}");
    }
}

/// Sends what `perfquery` does, with `mask` as in its `-R`, and returns the counters or the status.
fn perfquery(tool: &Impostor, method: Method, port: u8, mask: u32) -> Result<Counts, u16> {
    let header = header(MgmtClass::PerfMgmt, 1, method, 0x12);
    let mut request = PmaMad { header, ..PmaMad::default() };
    let [_, select2, high, low] = mask.to_be_bytes();
    request.data[1..4].copy_from_slice(&[port, high, low]);
    request.data[18] = select2;
    tool.tap.take();
    let answer: PmaMad = transmute!(tool.ask(&request).unwrap());
    if answer.header.status != status::OK {
        return Err(answer.header.status.get());
    }
    assert_eq!(answer.header, MadHeader { method: Method::GetResp, ..header });
    assert_eq!(answer.data[..4], request.data[..4]);
    let bit_at = |at: usize| u64::from(answer.data[at / 8] >> (7 - at % 8) & 1);
    Ok(FIELDS.map(|(first, len)| (first..first + len).fold(0, |sum, at| sum << 1 | bit_at(at))))
}

fn read(tool: &Impostor, port: u8) -> Counts {
    perfquery(tool, Method::Get, port, 0).unwrap()
}

#[test]
fn every_total_passes_the_cards_maximum_exactly_although_nobody_asks() {
    stepped(|fabric| {
        // Without a subnet manager no packet crosses the cable, so the totals must be exact.
        let card = card(fabric, 0);
        let device = OpenOptions::new().open_simulated(&card).unwrap();
        let ports = 1..=device.limits().ports;
        for _ in 0..30 {
            ports.clone().for_each(|port| assert!(card.add_to_counters(port, burst())));
            fabric.advance(seconds(1));
        }
        let mut expected = burst().map(|count| 30 * count);
        expected[RELAY_ERRORS] = 0;
        assert!(expected[SENT_DWORDS] > 3 * u64::from(u32::MAX));
        ports.for_each(|port| assert_eq!(totals(&device.port(port).unwrap()), expected));

        drop(device);
        let reopened = OpenOptions::new().open_simulated(&card).unwrap();
        assert_eq!(totals(&port(&reopened)), [0; 16]);
    });
}

#[test]
fn a_counter_that_fills_between_two_harvests_stops_and_then_counts_again() {
    stepped(|fabric| {
        let card = card(fabric, 0);
        let device = OpenOptions::new().open_simulated(&card).unwrap();
        assert!(card.add_to_counters(1, [u64::MAX; 16]));
        fabric.advance(seconds(1));
        assert!(card.add_to_counters(1, [2; 16]));
        assert_counts(totals(&port(&device)), array::from_fn(|bit| maximum(bit) + 2));
    });
}

#[test]
fn another_node_sees_counters_that_we_never_clear_and_that_stop_at_their_maxima() {
    stepped(|fabric| {
        let (cards, card) = (Cards::open(fabric), card(fabric, 1));
        let tool = Impostor::new(fabric, &cards);
        let step: Counts = array::from_fn(|bit| maximum(bit) / 7 + 1);
        let start = totals(&port(&cards.b));
        for round in 1..=9 {
            assert!(card.add_to_counters(1, step));
            fabric.advance(seconds(1));
            let sums: Counts = array::from_fn(|bit| start[bit] + round * step[bit]);
            assert_counts(read(&tool, 1), array::from_fn(|bit| sums[bit].min(maximum(bit))));
            assert_counts(totals(&port(&cards.b)), sums);
        }
    });
}

#[test]
fn another_nodes_clear_affects_what_it_selects_and_never_the_totals() {
    stepped(|fabric| {
        let (cards, card) = (Cards::open(fabric), card(fabric, 1));
        let tool = Impostor::new(fabric, &cards);
        let step: Counts = array::from_fn(|bit| maximum(bit) / 40 + 1);
        let [mut sums, mut shown] = [totals(&port(&cards.b)); 2];
        for mask in (0..=16).map(|bit| 1 << bit).chain([0, 0x0fff, 0xffff, 0x1_ffff]) {
            assert!(card.add_to_counters(1, step));
            sums = array::from_fn(|bit| sums[bit] + step[bit]);
            shown = array::from_fn(|bit| match mask >> bit & 1 {
                0 => maximum(bit).min(shown[bit] + step[bit]),
                _ => 0,
            });
            assert_counts(perfquery(&tool, Method::Set, 1, mask).unwrap(), shown);
            assert_counts(totals(&port(&cards.b)), sums);
            fabric.advance(seconds(1));
            assert_counts(read(&tool, 1), shown);
        }
    });
}

#[test]
fn another_node_can_reach_one_port_through_the_other_and_all_at_once_if_firmware_lets_it() {
    stepped(|fabric| {
        let (cards, card) = (Cards::open(fabric), card(fabric, 1));
        let (tool, ports) = (Impostor::new(fabric, &cards), cards.b.limits().ports);
        let start = totals(&port(&cards.b));
        let on_port_1 = start.map(|count| count + 3);
        (1..=ports).for_each(|port| assert!(card.add_to_counters(port, [3; 16])));
        for missing in [0, ports + 1] {
            assert_eq!(perfquery(&tool, Method::Set, missing, 0xffff), Err(status::INVALID_VALUE));
        }
        if ports == 2 {
            assert_eq!(perfquery(&tool, Method::Set, 2, 0xffff), Ok([0; 16]));
            assert!(card.add_to_counters(2, [2; 16]));
            assert_eq!(read(&tool, 2), [2; 16]);
        }
        assert_counts(read(&tool, 1), on_port_1);

        fabric.advance(seconds(1));
        if fabric.readings().contains(&Reading::AllPortSelect) {
            assert_counts(
                read(&tool, 0xff),
                on_port_1.map(|count| count + 2 * u64::from(ports - 1)),
            );
            assert_eq!(perfquery(&tool, Method::Set, 0xff, 0xffff), Ok([0; 16]));
            (1..=ports).for_each(|port| assert_counts(read(&tool, port), [0; 16]));
        } else {
            assert_eq!(perfquery(&tool, Method::Set, 0xff, 0xffff), Err(status::INVALID_VALUE));
            assert_counts(read(&tool, 1), on_port_1);
        }
        for (port, total) in (1..=ports).zip([on_port_1, [5; 16]]) {
            assert_counts(totals(&cards.b.port(port).unwrap()), total);
        }
    });
}

#[test]
fn a_failed_harvest_loses_nothing_and_another_nodes_clear_then_reaches_the_card() {
    stepped(|fabric| {
        let (cards, card) = (Cards::open(fabric), card(fabric, 1));
        let tool = Impostor::new(fabric, &cards);
        assert!(card.add_to_counters(1, burst()));
        card.refuse_counter_clears(true);
        fabric.advance(seconds(3));
        assert_eq!(perfquery(&tool, Method::Set, 1, 0xffff), Err(status::UNSUPPORTED_ATTRIBUTE));
        assert_counts(read(&tool, 1), burst());

        card.refuse_counter_clears(false);
        assert_eq!(perfquery(&tool, Method::Set, 1, 0xffff), Ok([0; 16]));
        assert!(card.add_to_counters(1, burst()));
        card.fail_command(Opcode::MAD_IFC, Status::InternalError);
        fabric.advance(seconds(3));
        assert_eq!(card.pending_faults(), 0);
        assert_counts(totals(&port(&cards.b)), burst().map(|count| 2 * count));
    });
}

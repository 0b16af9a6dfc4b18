use mthca_abi::wire::header::FIRST_MULTICAST_LID;
use mthca_abi::wire::switch::{MulticastBlock, MulticastModifier};

use super::*;
use crate::management::padded;

fn datagram(lid: u16) -> Headers {
    let mut headers = smp_headers(1, lid, 0);
    headers.lrh.route.set_lane(0);
    headers
}

impl Switch {
    fn exits(&mut self, entry: u8, headers: Headers) -> Vec<u8> {
        self.feed(entry, headers, b"data").iter().map(|left| left.exit).collect()
    }
}

#[test]
fn unicast_follows_the_table_up_to_its_top() {
    assert!(Switch::cabled().exits(1, smp_headers(1, 2, 0)).is_empty());

    let mut switch = Switch::active();
    let left = one(switch.feed(1, datagram(20), b"hello"));
    assert_eq!((left.exit, left.lids(), &left.payload[..]), (20, (1, 20), &b"hello"[..]));
    assert!(switch.exits(1, datagram(4)).is_empty(), "it has no entry");
    assert!(switch.exits(1, datagram(1)).is_empty(), "it came from there");
    switch.set_top(19).unwrap();
    assert!(switch.exits(1, datagram(20)).is_empty());
    assert_eq!(switch.ports[1].counters.switch_relay_errors, 3);
    assert_eq!(switch.set_top(FIRST_MULTICAST_LID), Err(status::INVALID_VALUE));
}

#[test]
fn data_enters_an_armed_port_and_leaves_an_active_one() {
    let mut switch = Switch::routed();
    let both_ways = |switch: &mut Switch| {
        [(1, 2), (2, 1)].map(|(entry, lid)| switch.exits(entry, datagram(lid)).len())
    };
    assert_eq!(switch.exits(1, smp_headers(1, 2, 0)), [2]);
    assert_eq!(switch.set_state(1, PortState::Active), Err(status::INVALID_VALUE));
    switch.set_state(1, PortState::Armed).unwrap();
    switch.set_state(1, PortState::Active).unwrap();
    assert_eq!(both_ways(&mut switch), [0, 0]);
    switch.set_state(2, PortState::Armed).unwrap();
    assert_eq!(both_ways(&mut switch), [0, 1]);
    switch.set_state(2, PortState::Active).unwrap();
    assert_eq!(both_ways(&mut switch), [1, 1]);

    switch.set_link(2, false);
    assert!(switch.exits(1, smp_headers(1, 2, 0)).is_empty());
    assert_eq!(switch.ports[2].counters.send_discards, 3);
}

#[test]
fn a_packet_must_fit_the_mtu_of_both_ports() {
    let mut switch = Switch::active();
    for port in [1, 2] {
        assert!(switch.feed(1, datagram(2), &[0; 2048]).is_empty());
        switch.change_port(port, |info| info.lanes.set_neighbor_mtu(4)).unwrap();
    }
    assert_eq!(one(switch.feed(1, datagram(2), &[0; 2048])).exit, 2);
}

#[test]
fn multicast_goes_to_every_port_in_its_masks_but_its_own() {
    let mut switch = Switch::active();
    let lid = FIRST_MULTICAST_LID + 33;
    assert!(switch.exits(1, datagram(lid)).is_empty());
    let mut program = |position, mask: u16| {
        let mut block = MulticastBlock::default();
        block.masks[1].set(mask);
        let at = MulticastModifier::new().with_block(1).with_position(position);
        let stored = switch.set(
            Attribute::MulticastForwardingTable,
            at.into_bits().get(),
            transmute!(block),
        )?;
        Ok(u16::from_be_bytes([stored[2], stored[3]]))
    };
    assert_eq!(program(0, 0b0110), Ok(0b0110));
    assert_eq!(program(1, 0xffff), Ok(0x01ff), "port 24 is the last");
    assert_eq!(program(2, 1), Err(status::INVALID_VALUE));

    assert_eq!(switch.exits(1, datagram(lid)), [2, 20]);
    assert_eq!(switch.exits(3, datagram(lid)), [1, 2, 20]);
    assert!(switch.exits(3, datagram(lid + 1)).is_empty());
}

#[test]
fn the_lane_comes_from_the_service_level_and_must_be_in_use() {
    let mut switch = Switch::active();
    switch.set(Attribute::SlToVlTable, 0x0102, padded(&[0x03, 0xf0])).unwrap();
    let lane = |switch: &mut Switch, entry, level| {
        let mut headers = datagram(2);
        headers.lrh.route.set_service_level(level);
        switch.feed(entry, headers, b"").first().map(|left| left.headers.lrh.route.lane())
    };
    assert_eq!(lane(&mut switch, 1, 1), None);
    switch.change_port(2, |info| info.operation.set_operational_vls(3)).unwrap();
    assert_eq!([0, 1, 2].map(|level| lane(&mut switch, 1, level)), [Some(0), Some(3), None]);
    assert_eq!(lane(&mut switch, 3, 1), Some(0));
}

#[test]
fn partitions_are_enforced_where_that_is_asked_for() {
    let mut switch = Switch::active();
    let passes = |switch: &mut Switch, entry, lid| {
        [0xffff, 0x8005, 0x0005].map(|pkey| {
            let mut headers = datagram(lid);
            headers.bth.operation.set_pkey(pkey);
            !switch.exits(entry, headers).is_empty()
        })
    };
    switch.set(Attribute::PkeyTable, 2 << 16, padded(&[0x00, 0x05])).unwrap();
    assert_eq!([passes(&mut switch, 2, 1), passes(&mut switch, 1, 2)], [[true; 3]; 2]);
    let enforce = |info: &mut PortInfo| {
        info.operation.set_enforce_partitions_inbound(true);
        info.operation.set_enforce_partitions_outbound(true);
    };
    switch.change_port(2, enforce).unwrap();
    assert_eq!(passes(&mut switch, 2, 1), [false, false, true]);
    assert_eq!(passes(&mut switch, 1, 2), [false, true, false]);
    let counters = switch.ports[2].counters;
    assert_eq!((counters.receive_constraint_errors, counters.send_constraint_errors), (2, 2));
}

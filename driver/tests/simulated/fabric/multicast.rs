//! Memberships, which must outlast the manager that granted them.

use mthca::sim::{Fabric, Fate, Model};
use mthca::{Error, OpenOptions};
use mthca_abi::wire::header::Lrh;
use mthca_abi::wire::mad::{Mad, Method};
use mthca_abi::wire::sa::{self, MemberRecord, SaMad};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::wire::{Impostor, Tap};
use super::*;
use crate::support::dialing::*;
use crate::support::*;

fn methods(tap: &Tap) -> Vec<Method> {
    tap.take().iter().map(|mad| mad.header.method).collect()
}

fn groups_of_manager(device: &Device) -> usize {
    port(device).subnet_manager_info().unwrap().groups
}

#[test]
fn a_port_joins_for_its_first_member_leaves_after_its_last_and_repeats_what_is_lost() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let mut seen = Vec::new();
        let tap = Tap::new(fabric, move |mad| {
            let is_first = !seen.contains(&mad.header.method);
            seen.push(mad.header.method);
            Fate::lose_if(is_first)
        });
        let ends = [&cards.b; 2].map(datagram_end);
        let [first, second] = ends.each_ref().map(|end| end.rx.join(GROUP, TIMEOUT).unwrap());
        let (set, granted) = (Method::Set, Method::GetResponse);
        assert_eq!(methods(&tap), [set, set, granted, set, granted]);
        assert_eq!((counts(&cards.b).repeated, groups_of_manager(&cards.a)), (2, 2));

        // For a manager that has forgotten it without a word.
        drop(first);
        fabric.advance(seconds(61));
        assert_eq!(methods(&tap), [set, granted]);

        drop(second);
        assert_nothing_stays(fabric, &cards);
        let (delete, deleted) = (Method::Delete, Method::DeleteResponse);
        assert_eq!(methods(&tap), [delete, delete, deleted, delete, deleted]);
        assert_eq!(groups_of_manager(&cards.a), 1);

        // A join that follows a leave at once is not undone by it.
        drop(ends[0].rx.join(GROUP, TIMEOUT).unwrap());
        let _group = ends[0].rx.join(GROUP, TIMEOUT).unwrap();
        fabric.advance(seconds(2));
        assert_eq!(groups_of_manager(&cards.a), 2);
    });
}

/// Has card 1 join, with `answer` as its administrator.
fn join_under(fabric: &Fabric, answer: fn(SaMad, &mut MemberRecord) -> u16) -> Error {
    let cards = Cards::open(fabric);
    let (end, administrator) = (datagram_end(&cards.b), Impostor::new(fabric, &cards));
    let joiner = std::thread::spawn(move || end.rx.join(GROUP, TIMEOUT).unwrap_err());
    while !joiner.is_finished() {
        fabric.advance(A_MOMENT / 100);
        for request in administrator.tap.take() {
            let mut mad: SaMad = transmute!(request);
            let (record, _) = MemberRecord::mut_from_prefix(&mut mad.data).unwrap();
            (record.lid, record.qkey) = (0xc001.into(), QKEY.into());
            mad.header.status = answer(transmute!(request), record).into();
            mad.header.method = mad.header.method.response();
            let mad: Mad = transmute!(mad);
            administrator.send(mad.as_bytes());
        }
    }
    joiner.join().unwrap()
}

#[test]
fn a_group_that_cannot_be_made_or_is_of_another_partition_is_an_error_that_says_so() {
    let test = |fabric: &Fabric| {
        // Asked again without the means to create the group, an administrator misses only those.
        let error = join_under(fabric, |request, _| match request.components.get().count_ones() {
            3 => sa::status::INSUFFICIENT_COMPONENTS,
            _ => sa::status::NO_RESOURCES,
        });
        let full = sa::status::NO_RESOURCES;
        assert!(matches!(error, Error::Administrator { status, .. } if status == full), "{error}");

        let error = join_under(fabric, |_, record| {
            record.pkey.set(0x8001);
            0
        });
        assert!(matches!(error, Error::Invalid(what) if what.contains("partition")), "{error}");
    };
    simulate(|builder| builder, test);
}

/// Two members and an IP address each, and card 0 as the manager, on a switch.
fn on_a_switch(disturb: impl Fn(&Fabric, Device) -> Device) {
    let models = [Model::Sinai, Model::Tavor, Model::Arbel];
    let fabric = models.into_iter().fold(Fabric::builder(), |it, model| it.card(model));
    let fabric = fabric.stepped().build().unwrap();
    let manager = with_manager().open_simulated(&card(&fabric, 0)).unwrap();
    let open = |index| OpenOptions::new().open_simulated(&card(&fabric, index)).unwrap();
    let cards = Cards { a: open(1), b: open(2) };
    cards.set_ip_addresses();
    let [mut a, mut b] = [&cards.a, &cards.b].map(datagram_end);
    let [mut of_a, mut of_b] = [&a, &b].map(|end| end.rx.join(GROUP, TIMEOUT).unwrap());
    fabric.advance(A_MOMENT);
    reach_group(&mut a, &mut of_a, &mut [&mut b]);

    let manager = disturb(&fabric, manager);
    // Well before a membership is renewed anyway.
    fabric.advance(seconds(15));
    assert_eq!(groups_of_manager(&manager), 2);
    reach_group(&mut a, &mut of_a, &mut [&mut b]);
    reach_group(&mut b, &mut of_b, &mut [&mut a]);
    let error = rc(&cards.a).dial("192.0.2.2:1").fails();
    assert!(matches!(error, Error::NobodyListening(_)), "{error}");
    assert!(fabric.violations().is_empty());
}

#[test]
fn groups_are_joined_again_after_the_manager_restarts() {
    on_a_switch(|fabric, manager| {
        drop(manager);
        with_manager().open_simulated(&card(fabric, 0)).unwrap()
    });
}

#[test]
fn groups_are_joined_again_after_a_link_flaps() {
    on_a_switch(|fabric, manager| {
        fabric.set_cable(2, 1, false).unwrap();
        fabric.advance(seconds(15));
        fabric.set_cable(2, 1, true).unwrap();
        manager
    });
}

#[test]
fn on_a_cable_a_group_outlasts_a_cut_and_the_managers_card() {
    stepped(|fabric| {
        let open = |index| {
            OpenOptions::new().subnet_manager(index == 0).open_simulated(&card(fabric, index))
        };
        let (a, b) = (open(0).unwrap(), open(1).unwrap());
        let mut member = datagram_end(&b);
        let mut group = member.rx.join(GROUP, TIMEOUT).unwrap();
        let mut is_a_member = |manager: &Device| {
            port(&b).wait_active(TIMEOUT).unwrap();
            fabric.advance(seconds(2));
            assert_eq!(groups_of_manager(manager), 2);
            let mut other = datagram_end(manager);
            let _joined = other.rx.join(GROUP, TIMEOUT).unwrap();
            reach_group(&mut member, &mut group, &mut [&mut other]);
        };
        fabric.set_cable(0, 1, false).unwrap();
        fabric.advance(seconds(5));
        fabric.set_cable(0, 1, true).unwrap();
        is_a_member(&a);
        drop(a);
        is_a_member(&open(0).unwrap());
    });
}

#[test]
fn datagrams_follow_a_group_to_its_new_lid() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let (mut end, tap) = (datagram_end(&cards.b), Tap::watching(fabric));
        let mut group = end.rx.join(GROUP, TIMEOUT).unwrap();
        let mut granted: SaMad = transmute!(tap.take().pop().unwrap());
        MemberRecord::mut_from_prefix(&mut granted.data).unwrap().0.lid.set(0xcabc);

        let administrator = Impostor::new(fabric, &cards);
        fabric.advance(seconds(60) + A_MOMENT);
        granted.header.transaction = administrator.hear().unwrap().header.transaction;
        assert_eq!(administrator.ask(&granted), None);

        let (sender, lids) = std::sync::mpsc::channel();
        fabric.intercept_packets(move |packet| {
            let _ = sender.send(Lrh::read_from_prefix(packet).unwrap().0.route.destination_lid());
            Fate::Deliver
        });
        reach_group(&mut end, &mut group, &mut []);
        assert!(lids.try_iter().any(|lid| lid == 0xcabc));
    });
}

//! Tests of finding, checking and binding cards. They all run on a mock of /sys, /proc and /dev,
//! and never on the real machine.

mod binding;
mod checks;
mod persistence;

use mthca_test_support::machine::{CARD, MockMachine};

use super::*;

/// The vendor, device and class of an Intel Ethernet card.
const NIC: [&str; 3] = ["0x8086", "0x10d3", "0x020000"];

fn host(machine: &MockMachine) -> Host {
    Host::rooted_at(machine.path(""))
}

fn card(machine: &MockMachine) -> Card {
    host(machine).card(CARD.parse().unwrap()).unwrap()
}

/// Makes it seem that process 812 has the card's VFIO group open.
fn open_in_a_process(machine: &MockMachine) {
    machine.link("proc/812/fd/5", "/dev/vfio/7".into());
    machine.write("proc/812/comm", "kv");
}

#[test]
fn only_infinihosts_are_cards() {
    let machine = MockMachine::with_card_on("ib_mthca");
    machine.plug("0000:00:19.0", NIC, "e1000e");
    machine.plug("0000:01:00.0", ["0x15b3", "0x5a44", "0x0c0600"], "vfio-pci");
    machine.write("CARD/numa_node", "1");
    let host = host(&machine);
    let describe = |card: &Card| {
        (card.model().unwrap(), card.driver().unwrap(), card.iommu_group(), card.numa_node())
    };
    assert_eq!(
        host.cards().unwrap().iter().map(describe).collect::<Vec<_>>(),
        [
            (Model::Tavor, "vfio-pci".into(), Some(7), None),
            (Model::Sinai, "ib_mthca".into(), Some(7), Some(1))
        ]
    );
    let refusal = |address: &str| host.card(address.parse().unwrap()).unwrap_err().to_string();
    assert_eq!(refusal("0:19.0"), "PCI device 8086:10d3 is not an InfiniHost card");
    assert_eq!(refusal("9:0.0"), "there is no PCI device at 0000:09:00.0");
    machine.remove("sys/bus/pci");
    assert!(host.cards().unwrap().is_empty());
}

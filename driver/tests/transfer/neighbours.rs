//! Two cards in one process, of which one closes or fails while the other goes on. The QEMU lab
//! (`sim/lab`) runs these on cards of one IOMMU group, whose memory is all in one VFIO container.

use std::env;

use mthca::sim::Fabric;
use mthca::{ConnectOptions, Device, Error, Event, access};
use mthca_test_support::leftovers::reopen_under_dead_traffic;
use mthca_test_support::*;

type Open<'a> = &'a dyn Fn(usize) -> mthca::Result<Device>;

/// Runs `test` on the two cards whose PCI addresses are in `variable`, or else on simulated ones.
/// The test opens them itself.
fn on_closed_cards(variable: &str, test: impl Fn(Open<'_>, Option<&Fabric>)) {
    let Ok(addresses) = env::var(variable) else {
        return stepped(|fabric| {
            test(&|index| with_manager().open_simulated(&card(fabric, index)), Some(fabric));
        });
    };
    let addresses: Vec<&str> = addresses.split(',').collect();
    test(&|index| with_manager().open(addresses[index]), None);
}

fn connect_when_active(devices: [&Device; 2]) -> (End, End) {
    devices.iter().for_each(|device| _ = port(device).wait_active(TIMEOUT).unwrap());
    connect(devices, |builder| builder, &ConnectOptions::new())
}

/// Checks that `device`'s memory stays mapped while `disturb` closes the other card and opens it
/// again. That card then reads the memory, and is returned.
fn memory_survives(device: &Device, disturb: impl FnOnce() -> Device) -> Device {
    let data = noise(20_000, 3);
    let pd = device.protection_domain().unwrap();
    let region = pd.register_region(data.clone(), access::Read).unwrap();
    let cq = device.completion_queue(2048).unwrap();
    let neighbour = disturb();

    for device in [device, &neighbour] {
        port(device).wait_active(TIMEOUT).unwrap();
    }
    let port = port(device);
    let owner = InitEnd { qp: pd.rc_queue_pair(&port, &cq).build().unwrap(), cq, pd, port };
    let reader = InitEnd::new(&neighbour, |pd, port, cq| pd.rc_queue_pair(port, cq));
    let (mut owner, mut reader) = connect_ends([owner, reader], &ConnectOptions::new());
    reader.tx.read(reader.pd.buffer(data.len()).unwrap(), region.remote(), 1).unwrap();
    assert!(bytes(&reader.succeeds(1)) == data);
    pass_a_message(&mut reader, &mut owner);
    neighbour
}

#[test]
fn either_card_closes_first_and_opens_again_but_neither_opens_twice() {
    on_closed_cards("MTHCA_TEST_DEVICES", |open, _| {
        let (first, second) = (open(0).unwrap(), open(1).unwrap());
        for index in 0..2 {
            let error = open(index).unwrap_err();
            assert!(matches!(error, Error::Busy { .. }), "{error}");
        }
        let first = memory_survives(&second, || {
            drop(first);
            open(0).unwrap()
        });
        memory_survives(&first, || {
            drop(second);
            open(1).unwrap()
        });
    });
}

/// A test cannot crash a card behind vfio-pci, so the cards for this test have a variable of their
/// own. `sim/lab` sets that variable, and crashes the first card when the test prints that it is
/// ready.
#[test]
fn cutting_a_failed_card_off_leaves_its_neighbours_memory_mapped() {
    on_closed_cards("MTHCA_TEST_CRASHING_DEVICES", |open, fabric| {
        let (first, second) = (open(0).unwrap(), open(1).unwrap());
        let (mut a, mut b) = connect_when_active([&first, &second]);
        pass_a_message(&mut a, &mut b);
        let mut events = first.events().unwrap();
        memory_survives(&second, || {
            match fabric {
                Some(fabric) => card(fabric, 0).raise_fatal_error(),
                None => println!("ready for the crash"),
            }
            let mut coming = std::iter::from_fn(|| events.wait(TIMEOUT));
            assert!(coming.any(|event| matches!(event, Event::DeviceFailed(_))));
            drop((first, a, events));
            open(0).unwrap()
        });
    });
}

/// `sim/lab` crashes the first card, as for the test above.
#[test]
fn a_crashed_card_opens_again_while_its_dead_handles_are_in_use() {
    on_closed_cards("MTHCA_TEST_CRASHING_DEVICES", |open, fabric| {
        reopen_under_dead_traffic(open, || match fabric {
            Some(fabric) => card(fabric, 0).raise_fatal_error(),
            None => println!("ready for the crash"),
        });
    });
}

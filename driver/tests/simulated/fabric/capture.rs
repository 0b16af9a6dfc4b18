//! The driver's own capture of its packets, judged by the simulator's capture of the same run.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use mthca::sim::Model;
use mthca::{Error, ErrorKind, Rc};
use mthca_abi::wire::header::{Bth, Grh, Lnh, Lrh, PERMISSIVE_LID};
use mthca_abi::wire::mad::{Method, MgmtClass};
use mthca_test_support::handshakes::*;
use mthca_test_support::*;
use pcap_file::pcap::PcapReader;
use zerocopy::FromBytes;

use super::wire::{Impostor, header};
use super::*;
use crate::tshark::read_fields;

/// Each whole record of a capture: its ERF interface, its ERF loss counter and its packet.
fn records(capture: &[u8]) -> Vec<(u8, u16, Vec<u8>)> {
    let (mut reader, mut records) = (PcapReader::new(capture).unwrap(), Vec::new());
    while let Some(record) = reader.next_packet() {
        let record = record.unwrap();
        let (erf, packet) = record.data().split_at(16);
        records.push((erf[9] & 3, u16::from_be_bytes([erf[12], erf[13]]), packet.to_vec()));
    }
    records
}

/// The packets of one interface that crossed a cable and are for QP0 or QP1 or hold ARP, without
/// their CRCs. The PSN is zeroed unless it is a MAD's and `with_psn` is set.
fn comparable(capture: &Path, interfaces: &[u8], with_psn: bool) -> Vec<Vec<u8>> {
    let records = records(&fs::read(capture).unwrap()).into_iter();
    let wanted = records.filter(|(interface, ..)| interfaces.contains(interface));
    let compared = wanted.filter_map(|(_, _, mut packet)| {
        let (lrh, _) = Lrh::read_from_prefix(&packet).unwrap();
        let at = if lrh.route.lnh() == Lnh::IbaGlobal { 8 + size_of::<Grh>() } else { 8 };
        let (bth, _) = Bth::read_from_prefix(&packet[at..]).unwrap();
        if !with_psn || bth.dest_qpn.value() > 1 {
            packet[at + 9..at + 12].fill(0);
        }
        // The card chooses the MigReq bit of an ordinary queue pair's packets.
        packet[at + 1] &= !0x40;
        packet.truncate(packet.len() - 6);
        let dlid = lrh.route.dlid();
        let is_looped_back = dlid == lrh.source.slid() && dlid != PERMISSIVE_LID;
        (packet[at] == 0x64 && !is_looped_back).then_some(packet)
    });
    let mut packets: Vec<_> = compared.collect();
    // QP0, QP1 and ARP have separate queues, so the card may interleave them differently.
    packets.sort();
    packets
}

/// On each model, makes a connection and has another rejected, both by IP address. `judge` gets the
/// captures of the cable and of the two drivers.
fn captured(judge: impl Fn(&Path, [&Path; 2])) {
    let folder = tempfile::tempdir().unwrap();
    let [cable, a, b] = ["cable", "a", "b"].map(|name| folder.path().join(name));
    simulate(
        |builder| builder.stepped().both_ports().pcap(&cable),
        |fabric| {
            let open = |index, path| with_manager().pcap(path).open_simulated(&card(fabric, index));
            let cards = Cards::activate(open(0, &a).unwrap(), open(1, &b).unwrap());
            cards.set_ip_addresses();
            let mut listener = port(&cards.b).listen::<Rc>(7471).unwrap();
            let client = rc(&cards.a).connect_to("192.0.2.2:7471");
            let server = rc(&cards.b).accept(next_request(&mut listener));
            drop((client.established(), server.established()));
            let client = rc(&cards.b).connect_to("192.0.2.1:7471");
            client.fails();
            let client = rc(&cards.a).connect_to("192.0.2.2:7471");
            next_request(&mut listener).reject(b"go away").unwrap();
            client.fails();
            fabric.advance(A_MOMENT);
            assert_eq!([&cards.a, &cards.b].map(|it| gsi_counts(it).capture_drops), [0, 0]);
            drop((listener, cards));
            fabric.flush_capture().unwrap();
            judge(&cable, [&a, &b]);
        },
    );
}

#[test]
fn the_capture_has_the_bytes_that_were_on_the_cable() {
    captured(|cable, drivers| {
        for (card, driver) in (0..).zip(drivers) {
            let (sent, on_cable) =
                (comparable(driver, &[0, 2], true), comparable(cable, &[card], true));
            assert!(on_cable.len() >= 10);
            // The driver also sends while there is no link, and those packets reach no cable.
            let missing: Vec<_> = on_cable.iter().filter(|it| !sent.contains(it)).collect();
            assert!(missing.is_empty(), "card {card} sent {missing:02x?}");

            let received = comparable(driver, &[1, 3], false);
            // The card also loops our own multicasts and firmware's traps back to us.
            let own = comparable(cable, &[card], false);
            let peers = comparable(cable, &[1 - card], false);
            let is_known =
                |it: &&Vec<u8>| peers.contains(it) || own.contains(it) || it[6..8] == [0, 0];
            let invented: Vec<_> = received.iter().filter(|it| !is_known(it)).collect();
            assert!(invented.is_empty(), "card {card} received {invented:02x?}");
            let is_cm = |packet: &&Vec<u8>| packet[28..30] == [1, 7];
            let [ours, theirs] =
                [&received, &peers].map(|it| Vec::from_iter(it.iter().filter(is_cm)));
            assert!(ours.len() >= 3 && ours == theirs);
        }
    });
}

#[test]
#[ignore = "needs tshark"]
fn tshark_reads_handshakes_rejections_path_queries_and_arp_in_the_capture() {
    captured(|_, drivers| {
        let wanted = [
            "infiniband.cm.req.ip_cm.dip4",
            "infiniband.cm.rep.localqpn",
            "infiniband.cm.rtu.localcommid",
            "infiniband.cm.rej.reason",
            "infiniband.pathrecord.dgid",
            "infiniband.portinfo.lid",
            "arp.dst.proto_ipv4",
            "_ws.malformed",
        ];
        for driver in drivers {
            let lines = read_fields(driver, "frame", &wanted.map(String::from));
            assert_eq!(lines.lines().count(), records(&fs::read(driver).unwrap()).len());
            let column = |index| {
                let cells = lines.lines().map(|line| line.split('\t').nth(index).unwrap());
                Vec::from_iter(cells.filter(|cell| !cell.is_empty()))
            };
            (0..7).for_each(|index| assert!(!column(index).is_empty(), "{}", wanted[index]));
            assert_eq!(column(0), ["192.0.2.2", "192.0.2.1", "192.0.2.2"]);
            assert_eq!(column(3), ["0x0008", "0x001c"]);
            assert_eq!(column(7), [""; 0]);
        }
    });
}

/// Opens the fabric's cards with a capture of the second at `path`.
fn open_capturing(fabric: &Fabric, path: &Path) -> Cards {
    let a = with_manager().open_simulated(&card(fabric, 0)).unwrap();
    let cards =
        Cards::activate(a, with_manager().pcap(path).open_simulated(&card(fabric, 1)).unwrap());
    fabric.advance(A_MOMENT);
    cards
}

fn one_stepped_pair() -> Fabric {
    Fabric::builder().card(Model::Sinai).card(Model::Sinai).stepped().build().unwrap()
}

/// Waits for the capture's own thread, which the simulator does not step.
fn wait_for(what: &str, mut is_done: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !is_done() {
        assert!(start.elapsed() < TIMEOUT, "{what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn exchange_a_mad(tool: &Impostor) {
    let header = header(MgmtClass::PerfMgmt, 1, Method::Get, 1);
    tool.ask(&mthca_abi::wire::mad::Mad { header, data: [0; 232] }).unwrap();
}

#[test]
fn the_file_is_private_and_holds_even_a_malformed_datagram_while_the_card_runs() {
    let (fabric, file) = (one_stepped_pair(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, noise(100_000, 1)).unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o666)).unwrap();
    let cards = open_capturing(&fabric, file.path());
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    assert_eq!(Impostor::new(&fabric, &cards).ask(&b"not a MAD"[..]), None);
    let ending = [&b"not a MAD"[..], &[0; 3 + 6]].concat();
    wait_for("the datagram is written", || fs::read(&file).unwrap().ends_with(&ending));
    let (interface, lost, packet) = records(&fs::read(&file).unwrap()).pop().unwrap();
    assert_eq!((interface, lost, packet.len()), (1, 0, 28 + ending.len()));
}

#[test]
fn a_bad_path_is_refused_before_the_card_is_touched() {
    let (fabric, folder) = (one_stepped_pair(), tempfile::tempdir().unwrap());
    let card = card(&fabric, 0);
    for path in [&folder.path().join("missing/file"), folder.path(), Path::new(""), Path::new("\0")]
    {
        let error = with_manager().pcap(path).open_simulated(&card).unwrap_err();
        assert!(matches!(&error, Error::Capture { path: named, .. } if named == path), "{error}");
    }
    assert_eq!(card.transactions(), Default::default());
}

#[test]
fn a_capture_keeps_its_file_from_other_cards_until_its_card_fails() {
    let (fabric, file) = (one_stepped_pair(), tempfile::NamedTempFile::new().unwrap());
    let options = with_manager().pcap(file.path());
    let _first = options.open_simulated(&card(&fabric, 0)).unwrap();
    wait_for("the header is written", || fs::metadata(&file).unwrap().len() > 0);
    assert_eq!(options.open_simulated(&card(&fabric, 1)).unwrap_err().kind(), ErrorKind::InUse);
    assert!(fs::metadata(&file).unwrap().len() > 0);

    card(&fabric, 0).raise_fatal_error();
    fabric.advance(seconds(10));
    options.open_simulated(&card(&fabric, 1)).unwrap();
}

#[test]
fn a_full_disk_costs_only_the_packets() {
    let fabric = one_stepped_pair();
    let cards = open_capturing(&fabric, Path::new("/dev/full"));
    exchange_a_mad(&Impostor::new(&fabric, &cards));
    let counts = gsi_counts(&cards.b);
    wait_for("the drops", || gsi_counts(&cards.b).capture_drops >= counts.sent + counts.received);
}

#[test]
fn a_fifo_that_nobody_reads_costs_only_packets_and_a_late_reader_learns_how_many() {
    let (fabric, folder) = (one_stepped_pair(), tempfile::tempdir().unwrap());
    let path = folder.path().join("fifo");
    assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success());
    let cards = open_capturing(&fabric, &path);
    let tool = Impostor::new(&fabric, &cards);
    assert!((0..5000).any(|_| {
        exchange_a_mad(&tool);
        gsi_counts(&cards.b).capture_drops > 10
    }));

    // The chunk is larger than the FIFO, so each read ends with a whole record.
    let (mut fifo, mut chunk, mut bytes) =
        (File::open(&path).unwrap(), vec![0; 1 << 20], Vec::new());
    wait_for("the loss counters add up to the drops", || {
        exchange_a_mad(&tool);
        let len = fifo.read(&mut chunk).unwrap();
        bytes.extend(&chunk[..len]);
        let lost = records(&bytes).into_iter().map(|(_, lost, _)| u64::from(lost));
        lost.sum::<u64>() == gsi_counts(&cards.b).capture_drops
    });
}

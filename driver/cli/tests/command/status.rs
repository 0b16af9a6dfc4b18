//! Tests of `mthca status` and of the status socket. Each reads only processes of its own.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, process};

use mthca::sim::{Fabric, Model};
use mthca::status::{Snapshot, StatusSocket};
use mthca::{Error, Inline, OpenOptions, Request};
use mthca_test_support::*;
use rustix::process::Signal;
use serde_json::Value;

use crate::process::Process;

const HOSTILE: &str = "a\x1b[2J\"b\\\n\u{9b}1m\u{202e}\x7f} 1";

/// Two cards in this process, of which only `a` has a status socket.
struct Rig {
    cards: Cards,
    fabric: Fabric,
    _alone: MutexGuard<'static, ()>,
}

/// The tests share one process ID, and so take turns.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Rig {
    fn new() -> Self {
        let _alone = alone();
        // The last test's socket stays in the table until its thread has ended.
        while !own_sockets().is_empty() {
            std::thread::sleep(A_WHILE / 100);
        }
        let fabric = Fabric::builder().card(Model::Tavor).card(Model::Sinai).build().unwrap();
        let options = with_manager().status_socket(true).node_description(HOSTILE);
        let a = options.open_simulated(&card(&fabric, 0)).unwrap();
        let b = OpenOptions::new().open_simulated(&card(&fabric, 1)).unwrap();
        Self { cards: Cards::activate(a, b), fabric, _alone }
    }
}

fn status(arguments: &str) -> Process {
    Process::start(&format!("status --pid {} {arguments}", process::id()))
}

fn own_sockets() -> Vec<StatusSocket> {
    StatusSocket::all().unwrap().into_iter().filter(|it| it.process_id() == process::id()).collect()
}

fn connect_to_own_socket() -> UnixStream {
    let table = fs::read("/proc/net/unix").unwrap();
    let (table, prefix) =
        (String::from_utf8_lossy(&table), format!("@mthca-status/{}/", process::id()));
    let name = table.split_whitespace().find(|word| word.starts_with(&prefix)).unwrap();
    UnixStream::connect_addr(&SocketAddr::from_abstract_name(&name[1..]).unwrap()).unwrap()
}

#[test]
fn every_output_has_the_queues_and_keeps_a_hostile_name_as_text() {
    let rig = Rig::new();
    let (mut a, _b) = rig.cards.connect();
    (0..3).for_each(|tag| a.post_receive(8, tag));
    let outputs = ["", "--json", "--prometheus", "--prometheus --all"]
        .map(|flags| status(flags).finish().unwrap());
    for output in &outputs {
        assert!(
            output.chars().all(|it| it == '\n' || it == ' ' || it.is_ascii_graphic()),
            "{output}"
        );
    }
    let [text, json, prometheus, each_queue] = outputs;
    let (qpn, spelt_out) = (a.tx.queue_pair(), r#"a\u{1b}[2J"b\\n\u{9b}1m\u{202e}\u{7f}} 1"#);

    assert!(
        text.starts_with("Simulated card, not hardware: sim:tavor") && text.contains(spelt_out),
        "{text}"
    );
    let row = text.lines().find(|line| line.starts_with(&format!("{qpn:#x} "))).unwrap();
    assert!(row.contains(" ready ") && row.contains(" 3/"), "{row}");

    let report: Value = serde_json::from_str(&json).unwrap();
    let snapshot: Snapshot = serde_json::from_value(report["cards"][0].clone()).unwrap();
    assert_eq!((&*snapshot.node_description, &report["simulated"]), (HOSTILE, &true.into()));
    assert_eq!(snapshot.queue_pairs, rig.cards.a.snapshot().queue_pairs);
    assert_eq!(report["cards"][0]["ports"][0]["state"], "active");

    let label =
        format!("node_description=\"{}\"", spelt_out.replace('\\', r"\\").replace('"', "\\\""));
    assert!(prometheus.contains(&label), "{prometheus}");
    let is_zero =
        |name| prometheus.lines().any(|line| line.starts_with(name) && line.ends_with("} 0"));
    assert!(is_zero("mthca_failed_completions_total{") && is_zero("mthca_queue_pairs{"));
    assert!(prometheus.contains("# TYPE mthca_port_sent_bytes_total counter\n"));
    assert!(prometheus.contains("queue=\"receive\"} 3\n") && !prometheus.contains("queue_pair="));
    assert!(each_queue.contains(&format!("queue_pair=\"{qpn:#x}\",queue=\"receive\"}} 3\n")));
}

#[test]
fn watching_gives_rates_and_marks_the_queue_that_is_stalled() {
    let rig = Rig::new();
    let ((mut stalled, _unready), (mut a, mut b)) = (rig.cards.connect(), rig.cards.connect());
    while stalled.tx.send_inline(b"nobody receives this", 1).is_ok() {}
    let (mut idle, mut its_peer) = rig.cards.connect();
    its_peer.post_receive(8, 1);
    idle.tx.post(Request::send(Inline(b"done"), 2).unsignaled()).unwrap();
    its_peer.succeeds(1);
    let mut watch = status("--watch --interval 0.05 --json");
    let rates_of = |report: &Value, qpn: u32| {
        let all = report["cards"][0]["queue_pairs"].as_array().unwrap();
        all.iter().find(|qp| qp["number"] == qpn).unwrap()["rates"].clone()
    };
    let report = loop {
        pass_a_message(&mut a, &mut b);
        let report: Value = serde_json::from_str(&watch.line()).unwrap();
        if rates_of(&report, a.tx.queue_pair())["sends_per_second"].as_u64() > Some(0) {
            break report;
        }
    };
    assert_eq!(rates_of(&report, a.tx.queue_pair())["stalled"], false);
    assert_eq!(rates_of(&report, stalled.tx.queue_pair())["stalled"], true);
    assert_eq!(
        (idle.tx.outstanding(), &rates_of(&report, idle.tx.queue_pair())["stalled"]),
        (1, &false.into())
    );
    assert!(report["cards"][0]["ports"][0]["rates"]["sent_packets_per_second"].is_u64());
    watch.signal(Signal::INT);
    assert_eq!(watch.end().status, Some(0));
}

#[test]
fn readers_that_write_stall_or_leave_hold_up_neither_others_nor_the_close() {
    let rig = Rig::new();
    // This many queue pairs make an answer that does not fit in a socket's buffer.
    let (pd, cq) =
        (rig.cards.a.protection_domain().unwrap(), rig.cards.a.completion_queue(4000).unwrap());
    let build = |_| {
        pd.rc_queue_pair(&port(&rig.cards.a), &cq).send_depth(1).receive_depth(1).build().unwrap()
    };
    let queue_pairs: Vec<_> = (0..1200).map(build).collect();

    let mut stalled: Vec<_> = (0..20).map(|_| connect_to_own_socket()).collect();
    (0..20).for_each(|_| _ = connect_to_own_socket().write(b"reset\n"));
    let [socket] = own_sockets().try_into().unwrap();
    assert_eq!(socket.read(TIMEOUT).unwrap().queue_pairs.len(), 1200);
    assert!(stalled[19].write(b"reset\n").is_err());
    // The first has been cut off, to make room for later ones.
    let mut part = Vec::new();
    stalled[0].read_to_end(&mut part).unwrap();
    assert!(!part.is_empty() && serde_json::from_slice::<Value>(&part).unwrap_err().is_eof());

    let text = status("").finish().unwrap();
    assert!(text.contains("and 1190 more, which --all shows"), "{text}");
    drop((queue_pairs, cq, pd, rig.cards));
    let refusal = socket.read(TIMEOUT).unwrap_err();
    assert!(
        matches!(refusal, Error::System { cause, .. } if cause.kind() == std::io::ErrorKind::ConnectionRefused)
    );
    assert_eq!(rig.fabric.violations(), []);
}

#[test]
fn a_failed_card_still_says_why() {
    let rig = Rig::new();
    let mut events = rig.cards.a.events().unwrap();
    card(&rig.fabric, 0).raise_fatal_error();
    while !matches!(events.wait(TIMEOUT).unwrap(), mthca::Event::DeviceFailed(_)) {}
    let text = status("--device sim").finish().unwrap();
    assert!(text.contains("THE CARD HAS FAILED: firmware reported catastrophic error"), "{text}");
    assert!(
        status("--prometheus")
            .finish()
            .unwrap()
            .lines()
            .any(|line| line.starts_with("mthca_card_failed{") && line.ends_with("} 1"))
    );
}

#[test]
fn what_cannot_be_read_is_explained() {
    let rig = Rig::new();
    let error = status("--device 3:0.0").finish().unwrap_err();
    assert!(error.contains("does not have 0000:03:00.0 open"), "{error}");
    assert!(
        status("--device sim:sinai").finish().is_err()
            && status("--device sim:tavor").finish().is_ok()
    );
    for flags in [
        "--watch --prometheus",
        "--json --prometheus",
        "--watch --interval 0",
        "--count 1",
        "--device eth0",
    ] {
        assert_eq!(status(flags).end().status, Some(2), "{flags}");
    }
    drop(rig.cards);

    let name = format!("mthca-status/{}/{:016x}", process::id(), 7);
    let impostor = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
    let socket = own_sockets().remove(0);
    assert!(socket.read(A_WHILE).unwrap_err().to_string().contains("does not answer"));
    drop(impostor.accept());
    let reader = status("");
    impostor.accept().unwrap().0.write_all(br#"{"simulated": "\u001b[2J"}"#).unwrap();
    let error = reader.finish().unwrap_err();
    assert!(error.contains("expected a boolean") && !error.contains('\x1b'), "{error}");
}

#[test]
fn the_commands_own_cards_can_always_be_read() {
    let mut owner = Process::start("events --device sim:arbel");
    owner.line();
    owner.line();
    let report = Process::start(&format!("status --pid {} --json", owner.0.id())).report();
    let cards = report["cards"].as_array().unwrap();
    assert_eq!(cards.len(), 2);
    assert!(
        cards
            .iter()
            .all(|card| card["device"] == "sim:arbel" && card["process_id"] == owner.0.id())
    );
}

#[test]
fn a_watch_ends_with_its_process() {
    let mut owner = Process::start("events");
    owner.line();
    let mut watch =
        Process::start(&format!("status --pid {} --watch --interval 0.05 --json", owner.0.id()));
    watch.line();
    drop(owner);
    assert!(watch.finish().unwrap_err().contains("does not have a card open"));
}

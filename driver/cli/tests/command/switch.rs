//! Tests of `mthca sim --switch SOCKET`, whose cards are in other processes.

use std::io::ErrorKind;
use std::process::Command;
use std::{env, fs};

use mthca::sim::{Card, Model, SwitchOptions};
use mthca::{ConnectOptions, Device, Error, Event, Inline, Path, WorkError, access};
use mthca_test_support::switch::Switch;
use mthca_test_support::*;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{Exit, Process};

/// Says what [`a_program`] is to do, and is unset when that runs as an ordinary test.
pub const ROLE: &str = "MTHCA_TEST_ROLE";
/// The arguments with which this test executable runs [`a_program`].
pub const A_PROGRAM: [&str; 5] =
    ["--exact", "switch::a_program", "--ignored", "--nocapture", "--quiet"];

/// Stands for an application, which opens the card that MTHCA_DEVICE names.
#[test]
#[ignore = "other tests run it in a process of its own"]
#[allow(unsafe_code, reason = "std cannot fork")]
fn a_program() {
    let (Ok(role), Ok(device)) = (env::var(ROLE), env::var("MTHCA_DEVICE")) else { return };
    let wait_for_the_test = || _ = std::io::stdin().read_line(&mut String::new());
    if role == "offender" {
        let card = Card::on_switch(device["switch:".len()..].as_ref()).unwrap();
        let function = card.attach().unwrap();
        function.bar_write(0, 0, &[0; 4]);
        rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
    }
    let open = || {
        let device = Device::open(&device).unwrap();
        println!("lid {}", port(&device).wait_active(TIMEOUT).unwrap().lid);
        device
    };
    let _device = open();
    // SAFETY: the parent's other threads hold no lock that the child takes, as glibc's allocator
    // takes care of its own. The child never returns to the test harness.
    if role == "parent" && unsafe { libc::fork() } == 0 {
        let _own = open();
        wait_for_the_test();
        // SAFETY: `_exit` takes no pointer.
        unsafe { libc::_exit(0) };
    }
    wait_for_the_test();
}

fn start_program(role: &str, device: &str) -> Process {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(A_PROGRAM).env(ROLE, role).env("MTHCA_DEVICE", device);
    Process::spawn(command.stdin(std::process::Stdio::piped()))
}

/// The LID of the next card that [`a_program`] opens.
fn next_lid(program: &mut Process) -> u16 {
    std::iter::repeat_with(|| program.line())
        .find_map(|line| line.strip_prefix("lid ")?.parse().ok())
        .unwrap()
}

fn wait_for_ports(switch: &Switch, count: usize) {
    let start = std::time::Instant::now();
    while port(&switch.manager).subnet_manager_info().unwrap().ports != count {
        assert!(start.elapsed() < TIMEOUT);
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}

/// Starts `mthca sim --switch`, and returns once it takes cards.
fn serve(options: &str) -> (Process, String, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("switch").display().to_string();
    let mut server = Process::start(&format!("sim --switch {socket} {options}"));
    let (device, line) = (format!("switch:{socket}"), server.line());
    assert!(line.contains(&device) && line.contains("simulated"), "{line}");
    (server, device, folder)
}

#[test]
fn two_processes_connect_by_address_on_both_generations() {
    for (model, options) in [("tavor", ""), ("sinai", "--readings all")] {
        let folder = tempfile::tempdir().unwrap();
        let pcap = folder.path().join("pcap");
        let (switch, device, folder) =
            serve(&format!("--model {model} --json --pcap {} {options}", pcap.display()));
        let run = |command: &str| Process::start(&format!("{command} --device {device}"));
        let server = run("rping --ip 192.0.2.2 --listen --json");
        let client = run("rping --ip 192.0.2.1 --connect 192.0.2.2 --size 5000 --json");
        assert_eq!(client.report()["verified_bytes"], 50_000);
        assert_eq!(server.report()["iterations"], 10);
        assert!(run("info").finish().unwrap().to_lowercase().contains(model));
        assert!(run("selftest").finish().unwrap().contains(" 0 failed"));
        switch.signal(Signal::TERM);
        assert_eq!(switch.report()["violations"], json!([]));
        assert!(!folder.path().join("switch").exists());
        assert!(fs::metadata(pcap).unwrap().len() > 100_000);
    }
}

#[test]
fn a_violation_is_reported_although_its_process_is_killed_at_once() {
    let (switch, device, _folder) = serve("--json");
    let offender = start_program("offender", &device);
    let process = offender.0.id();
    assert_eq!(offender.end().status, None);
    switch.signal(Signal::INT);
    let Exit { status, stdout, stderr } = switch.end();
    let violation = &stdout.parse::<Value>().unwrap()["violations"][0];
    assert_eq!((&violation["card"], &violation["process"]), (&json!(1), &json!(process)));
    assert!(status == Some(1) && stderr.contains("UnknownRegister"), "{stderr}");
}

#[test]
fn a_killed_process_frees_its_place_although_its_child_lives_on_with_a_card_of_its_own() {
    let switch = Switch::start(Model::Sinai);
    let mut parent = start_program("parent", &switch.device);
    assert_ne!(next_lid(&mut parent), next_lid(&mut parent));
    wait_for_ports(&switch, 3);
    parent.signal(Signal::KILL);
    wait_for_ports(&switch, 2);
    assert_eq!(switch.server.cards(), 1);
    drop(parent.0.stdin.take());
    wait_for_ports(&switch, 1);
}

#[test]
fn a_stopped_process_holds_up_nobody_and_goes_on_afterwards() {
    let switch = Switch::start(Model::Sinai);
    let mut sleeper = start_program("idler", &switch.device);
    let lid = next_lid(&mut sleeper);
    sleeper.signal(Signal::STOP);

    // These datagrams are several times what the sockets can hold.
    let cards = switch.open_two();
    let mut flood = datagram_end(&cards.a);
    let handle = flood.address_handle(Path::to(lid));
    for _ in 0..4000 {
        flood.tx.send_to(flood.buffer(&[0; 2048]), handle.recipient(99, QKEY), 1).unwrap();
        flood.succeeds(1);
    }
    let (mut a, mut b) = cards.connect();
    pass_a_message(&mut a, &mut b);

    sleeper.signal(Signal::CONT);
    drop(sleeper.0.stdin.take());
    sleeper.finish().unwrap();
}

#[test]
fn a_connection_outlasts_a_short_stop_of_the_switch_and_fails_at_its_death() {
    let (switch, device, _folder) = serve("");
    let cards = Cards::activate(Device::open(&device).unwrap(), Device::open(&device).unwrap());
    let hasty = ConnectOptions::new().ack_timeout(Some(std::time::Duration::ZERO)).retries(1);
    let ((mut a, b), mut events) = (cards.connect_with(|qp| qp, &hasty), cards.a.events().unwrap());
    let region = b.pd.region(8, access::Write).unwrap();
    switch.signal(Signal::STOP);
    a.tx.write(Inline(b"patience"), region.remote(), 1).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(100));
    switch.signal(Signal::CONT);
    a.succeeds(1);

    drop(switch);
    expect_event(&mut events, Event::PortDown { port: 1 });
    a.tx.write(Inline(b"too late"), region.remote(), 2).unwrap();
    a.fails(2, WorkError::RetryExceeded);
    let error = Device::open(&device).unwrap_err();
    assert!(
        matches!(error, Error::NoSwitch { cause, .. } if cause.kind() == ErrorKind::ConnectionRefused)
    );
}

#[test]
fn opening_gives_up_on_a_switch_that_is_stopped() {
    let (switch, device, _folder) = serve("");
    switch.signal(Signal::STOP);
    let error = Device::open(&device).unwrap_err();
    assert!(matches!(error, Error::NoSwitch { cause, .. } if cause.kind() == ErrorKind::TimedOut));
}

#[test]
fn the_peer_of_a_killed_process_runs_out_of_retries() {
    let folder = tempfile::tempdir().unwrap();
    let pcap = folder.path().join("pcap");
    let options =
        SwitchOptions { model: Model::Tavor, pcap: Some(pcap.clone()), ..Default::default() };
    let switch = Switch::with(&options);
    let run =
        |options: &str| Process::start(&format!("perf write {options} --device {}", switch.device));
    let server = run("--ip 192.0.2.2 --listen");
    let mut client = run("--ip 192.0.2.1 --connect 192.0.2.2 --bandwidth --iters 100000000");
    // Setting up adds far less than this to the capture, so the writes are then under way.
    while !fs::metadata(&pcap).is_ok_and(|capture| capture.len() > 4 << 20) {
        assert!(client.0.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    drop(server);
    let complaint = client.finish().unwrap_err();
    assert!(complaint.contains("the peer did not answer"), "{complaint}");
    wait_for_ports(&switch, 1);
}

#[test]
fn the_bare_flag_still_cables_served_cards_and_the_two_forms_do_not_mix() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("card").display().to_string();
    let mut server = Process::start(&format!("sim --switch --card sinai:{socket}"));
    server.line();
    let device = with_manager().open(&format!("unix:{socket}")).unwrap();
    port(&device).wait_active(TIMEOUT).unwrap();
    assert_eq!(port(&device).subnet_manager_info().unwrap().switches, 1);

    for (options, reason) in [
        ("", "--card"),
        ("--switch", "needs a SOCKET"),
        ("--switch SOCKET --card sinai:SOCKET", "takes no --card"),
        ("--card sinai:SOCKET --lose 1%", "--lose needs --switch SOCKET"),
        ("--switch SOCKET --both-ports", "--card"),
    ] {
        let options = options.replace("SOCKET", &socket);
        let Exit { status, stderr, .. } = Process::start(&format!("sim {options}")).end();
        assert!(status == Some(2) && stderr.contains(reason), "{options}: {stderr}");
    }
}

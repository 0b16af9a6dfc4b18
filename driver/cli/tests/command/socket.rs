//! Tests in which other processes drive the cards that `mthca sim` serves.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use mthca::sim::Model;
use mthca::{Device, Error, Event, Fault, OpenOptions, WorkError, access};
use mthca_test_support::leftovers::reopen_under_dead_traffic;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::TIMEOUT;
use crate::process::Process;

/// `mthca sim` with two cabled cards.
struct Simulator {
    process: Process,
    cards: [String; 2],
    _directory: TempDir,
}

impl Simulator {
    fn start(model: Model) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let [a, b] = ["a", "b"].map(|name| directory.path().join(name).display().to_string());
        let mut process = Process::start(&format!("sim --card {model}:{a} --card {model}:{b}"));
        while !process.line().contains(&b) {}
        Self { process, cards: [a, b].map(|path| format!("unix:{path}")), _directory: directory }
    }

    fn run(&self, card: usize, command: &str) -> Process {
        Process::start(&format!("{command} --device {}", self.cards[card]))
    }

    fn ping(&self) {
        let server = self.run(1, "rping --ip 192.0.2.2 --listen --json");
        let client = self.run(0, "rping --ip 192.0.2.1 --connect 192.0.2.2 --size 5000");
        let said = client.finish().unwrap();
        assert!(said.starts_with("Simulated") && said.contains("50000 bytes verified"), "{said}");
        assert_eq!(server.report()["iterations"], 10);
    }

    fn stop(self) {
        self.process.signal(Signal::TERM);
        let said = self.process.finish().unwrap();
        assert!(said.contains("0 violations"), "{said}");
    }
}

#[test]
fn two_processes_play_pingpong_on_every_model() {
    for &model in Model::ALL {
        let simulator = Simulator::start(model);
        for (options, size) in [("--transport rc", 3 << 20), ("--transport ud --intx", 1024)] {
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let command =
                format!("pingpong {options} --size {size} --iters 5 --port {port} --json");
            let server = simulator.run(1, &command);
            let client = simulator.run(0, &format!("{command} 127.0.0.1"));
            for end in [client, server] {
                assert_eq!(end.report()["verified_bytes"], 5 * size);
            }
        }
        simulator.stop();
    }
}

#[test]
fn each_of_two_cards_gets_a_capture_that_outlives_a_killed_process() {
    let (simulator, folder) = (Simulator::start(Model::Sinai), tempfile::tempdir().unwrap());
    let [first, second] = ["sm.x.pcap", "sm.x-2.pcap"].map(|name| folder.path().join(name));
    let command = format!("sm --pcap {} --device {}", first.display(), simulator.cards[0]);
    let manager = simulator.run(1, &command);
    // After the file's header, each record of an SMP has a pcap header, an ERF header and a packet.
    let (header, record) = (24, 16 + 16 + 290);
    let len = |path| std::fs::metadata(path).map_or(0, |file| file.len());
    let start = std::time::Instant::now();
    while len(&first).min(len(&second)) < header + 10 * record {
        assert!(start.elapsed() < TIMEOUT);
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    manager.signal(Signal::KILL);
    assert_eq!(manager.end().status, None);
    assert_eq!([&first, &second].map(|path| (len(path) - header) % record), [0, 0]);
}

#[test]
fn two_processes_connect_by_address_on_both_generations() {
    for model in [Model::Tavor, Model::Sinai] {
        let simulator = Simulator::start(model);
        simulator.ping();
        simulator.stop();
    }
}

#[test]
fn perf_measures_between_two_processes() {
    let simulator = Simulator::start(Model::Tavor);
    for (operation, options, sizes) in [
        ("send", "--iters 20", 1),
        ("write", "--iters 20 --size 5000", 1),
        ("send", "--iters 500 --bandwidth --size 64 --post-list 16", 1),
        ("read", "--iters 2 --bandwidth --all", 23),
    ] {
        let server = simulator.run(1, &format!("perf {operation} --ip 192.0.2.2 --listen --json"));
        let client =
            format!("perf {operation} --ip 192.0.2.1 --connect 192.0.2.2 --json {options}");
        let [measured, served] = [simulator.run(0, &client), server].map(|end| {
            let results = end.report()["results"].as_array().unwrap().clone();
            Vec::from_iter(
                results.iter().map(|it| [it["size_bytes"].clone(), it["iterations"].clone()]),
            )
        });
        assert_eq!((measured.len(), &measured), (sizes, &served));
    }
    simulator.stop();
}

#[test]
fn a_signal_crashes_the_first_card_until_it_is_opened_again() {
    let simulator = Simulator::start(Model::Sinai);
    let mut events = Device::open(&simulator.cards[0]).unwrap().events().unwrap();
    simulator.process.signal(Signal::USR1);
    assert_eq!(events.wait(TIMEOUT), Some(Event::DeviceFailed(Fault::Catastrophic(1))));
    drop(events);
    simulator.ping();
    simulator.stop();
}

#[test]
fn a_crashed_card_opens_again_while_its_dead_handles_are_in_use() {
    for &model in Model::ALL {
        let simulator = Simulator::start(model);
        let open =
            |card: usize| OpenOptions::new().subnet_manager(true).open(&simulator.cards[card]);
        reopen_under_dead_traffic(open, || simulator.process.signal(Signal::USR1));
        simulator.stop();
    }
}

#[test]
fn a_busy_card_is_refused_and_a_killed_owner_leaves_it_ready() {
    let simulator = Simulator::start(Model::Sinai);
    let mut owner = simulator.run(0, "sm");
    assert!(owner.line().starts_with("Simulated"));
    assert!(matches!(Device::open(&simulator.cards[0]), Err(Error::Busy { .. })));
    assert!(owner.0.try_wait().unwrap().is_none());
    drop(owner);
    simulator.ping();
    simulator.stop();
}

#[test]
fn private_memory_is_refused_and_comes_back() {
    let simulator = Simulator::start(Model::Arbel);
    let device = Device::open(&simulator.cards[0]).unwrap();
    assert!(device.info().simulated);
    assert!(matches!(Device::open(&simulator.cards[0]), Err(Error::Busy { .. })));
    let pd = device.protection_domain().unwrap();

    let refused = pd.register(b"mine".to_vec()).unwrap_err();
    assert!(matches!(refused.error, Error::PrivateMemory));
    let refused = pd.register_region(refused.returned, access::Write).unwrap_err();
    assert!(matches!(refused.error, Error::PrivateMemory));
    assert_eq!(refused.returned, b"mine");

    let mut cache = pd.registration_cache(1 << 20);
    #[allow(unsafe_code)]
    // SAFETY: the vector outlives the cache, and is not written.
    let cached = unsafe { cache.source(&raw const refused.returned[..]) };
    assert!(matches!(cached, Err(Error::PrivateMemory)));
    assert_eq!(cache.info().registrations, 0);

    assert_eq!(pd.region(4, access::Write).unwrap().into_vec(), [0; 4]);
    drop((cache, pd, device));
    simulator.stop();
}

/// Signals the simulator while a receive is posted, and returns whether its buffer came back.
fn lose_card(simulator: &Simulator, signal: Signal) -> bool {
    let open = |card: &String| OpenOptions::new().subnet_manager(true).open(card).unwrap();
    let [device, _peer] = simulator.cards.each_ref().map(open);
    let (pd, port) = (device.protection_domain().unwrap(), device.port(1).unwrap());
    port.wait_active(TIMEOUT).unwrap();
    let (mut cq, mut events) = (device.completion_queue(1000).unwrap(), device.events().unwrap());
    let qp = pd.rc_queue_pair(&port, &cq).build().unwrap();
    let itself = qp.endpoint().unwrap();
    let (_tx, mut rx) = qp.connect(itself).unwrap();
    rx.post(pd.buffer(64).unwrap(), 1).unwrap();

    simulator.process.signal(signal);
    let mut seen = std::iter::from_fn(|| events.wait(TIMEOUT));
    assert!(seen.any(|event| event == Event::DeviceFailed(Fault::Gone)));
    assert!(matches!(pd.buffer(64), Err(Error::DeviceFailed(Fault::Gone))));
    let done = cq.wait(TIMEOUT).ok().flatten();
    done.filter(|done| done.result == Err(WorkError::Cancelled))
        .is_some_and(|done| done.into_buffer().is_some())
}

#[test]
fn a_server_that_dies_is_a_vanished_card() {
    let simulator = Simulator::start(Model::Sinai);
    assert!(lose_card(&simulator, Signal::KILL));
    // The killed server has left its socket behind.
    let message = simulator.run(0, "info").finish().unwrap_err();
    assert!(message.contains("Connection refused") && message.contains("mthca sim"), "{message}");
}

#[test]
fn a_server_that_hangs_keeps_the_memory_that_it_may_yet_write() {
    let simulator = Simulator::start(Model::Sinai);
    assert!(!lose_card(&simulator, Signal::STOP));
    let error = Device::open(&simulator.cards[0]).unwrap_err();
    assert!(matches!(error, Error::NoServer { cause, .. } if cause.kind() == ErrorKind::TimedOut));
    simulator.process.signal(Signal::CONT);
    simulator.ping();
    simulator.stop();
}

#[test]
fn a_socket_without_a_card_is_explained() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("card");
    let address = format!("unix:{}", path.display());
    let fails = |arguments: &str, hint: &str| {
        let message = Process::start(arguments).finish().unwrap_err();
        assert!(message.contains(hint), "{arguments}: {message}");
    };
    fails(&format!("info --device {address}"), "No such file");
    fails(&format!("info --device {address}{}", "x".repeat(200)), "too long");
    fails(&format!("info --device {address} --device sim"), "cannot be cabled");
    fails(&format!("sm --device {address} --pcap /dev/null/x"), "cannot capture to /dev/null/x");

    let listener = UnixListener::bind(&path).unwrap();
    for (reply, hint) in [(&[b'?'; 16][..], "does not speak vfio-user"), (&[], "has closed")] {
        let client = Process::start(&format!("info --device {address}"));
        let (mut stream, _) = listener.accept().unwrap();
        stream.read_exact(&mut [0; 16]).and_then(|()| stream.write_all(reply)).unwrap();
        drop(stream);
        let message = client.finish().unwrap_err();
        assert!(message.contains(hint), "{message}");
    }
}

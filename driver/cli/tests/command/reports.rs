//! Tests of `mthca pingpong`, `mthca info` and `mthca events`.

use std::process::Output;

use mthca::sim::Model;
use rustix::process::Signal;
use serde_json::Value;

use crate::process::{self, Process};

fn mthca(arguments: &str) -> Output {
    process::mthca(arguments).output().unwrap()
}

fn stdout(arguments: &str) -> String {
    let output = mthca(arguments);
    assert!(output.status.success() && output.stderr.is_empty(), "{arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn json(arguments: &str) -> Value {
    serde_json::from_str(&stdout(&format!("{arguments} --json"))).unwrap()
}

const TRANSPORTS: [&str; 3] = ["rc", "uc", "ud"];

fn on_every_model_and_transport(test: impl Fn(Model, &str)) {
    for &model in Model::ALL {
        TRANSPORTS.into_iter().for_each(|transport| test(model, transport));
    }
}

#[test]
fn pingpong_checks_every_byte_at_every_size() {
    on_every_model_and_transport(|model, transport| {
        let sizes: &[u64] = match transport {
            "ud" => &[0, 1, 28, 29, 60, 61, 1025, 2048],
            _ => &[0, 1, 28, 29, 1023, 1024, 1025, 4096, 65_537, 1 << 20, 8 << 20],
        };
        for &size in sizes {
            let report = json(&format!(
                "pingpong --device sim:{model} --transport {transport} --size {size} --iters 5"
            ));
            assert_eq!(report["simulated"], true);
            assert_eq!(report["transport"], transport);
            assert_eq!(report["iterations"], 5);
            assert_eq!(report["verified_bytes"], 2 * 5 * size);
            let latency =
                ["min", "p50", "max"].map(|key| report["latency_ns"][key].as_u64().unwrap());
            assert!(latency.is_sorted() && latency[0] > 0, "{report}");
        }
    });
}

#[test]
fn pingpong_runs_on_the_last_port_with_intx() {
    on_every_model_and_transport(|model, transport| {
        let port = if model == Model::Sinai { 1 } else { 2 };
        let report = json(&format!(
            "pingpong --device sim:{model} --transport {transport} --ib-port {port} --intx --iters 300"
        ));
        let default_size = if transport == "ud" { 1024 } else { 4096 };
        assert_eq!(report["verified_bytes"], 2 * 300 * default_size);
    });
}

#[test]
fn info_names_the_interrupt() {
    for model in Model::ALL {
        for (flag, interrupt) in [("", "MSI-X"), ("--intx", "INTx")] {
            let report = json(&format!("info --device sim:{model} {flag}"));
            assert_eq!(report["cards"][0]["interrupt"], interrupt);
        }
    }
}

/// Reads events until the first card's port is active, and then interrupts the command.
fn watch_activation(arguments: &str) {
    let mut process = Process::start(arguments);
    while !process.line().ends_with("card 0: port 1 is active") {}
    process.signal(Signal::INT);
    process.finish().unwrap();
}

#[test]
fn events_are_printed_as_they_come_until_an_interrupt() {
    for model in Model::ALL {
        for flag in ["", "--intx"] {
            watch_activation(&format!("events --device sim:{model} --timeout 3600 {flag}"));
        }
    }
}

#[test]
fn events_end_at_the_count_or_the_timeout() {
    let event = json("events --count 1 --timeout 60");
    assert_eq!((&event["simulated"], &event["device"]), (&true.into(), &"sim:sinai".into()));
    assert!(event["text"].as_str().unwrap().starts_with("port 1"), "{event}");
    assert_eq!(stdout("events --no-subnet-manager --timeout 1 --json"), "");
}

#[test]
fn events_in_json_have_keys_and_begin_at_the_open_of_each_card() {
    let lines = stdout("events --count 6 --timeout 60 --json");
    let events: Vec<Value> =
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for card in 0..2 {
        let own = events.iter().filter(|event| event["card"] == card && event["port"] == 1);
        let kinds: Vec<&Value> = own.map(|event| &event["kind"]).collect();
        assert_eq!(kinds[..2], ["lid_changed", "subnet_manager_changed"], "{lines}");
    }
}

#[test]
fn the_first_line_says_that_the_cards_are_simulated() {
    for command in ["pingpong", "info", "events --count 1 --timeout 60"] {
        assert!(
            stdout(command).starts_with("Simulated cards, not hardware: sim:sinai and sim:sinai\n")
        );
    }
}

#[test]
fn two_device_flags_cable_two_models() {
    on_every_model_and_transport(|model, transport| {
        let report = json(&format!(
            "pingpong --device sim:arbel --device sim:{model} --transport {transport} --size 2000 --iters 3"
        ));
        assert_eq!(report["devices"], serde_json::json!(["sim:arbel", format!("sim:{model}")]));
        assert_eq!(report["verified_bytes"], 2 * 3 * 2000);
    });
}

#[test]
fn info_gives_the_real_cards_figures() {
    for (model, part, ports, depth, segments) in [
        ("sinai", "MT25204", 1, 16384, 27),
        ("arbel", "MT25208", 2, 16384, 27),
        ("tavor", "MT23108", 2, 65535, 59),
        ("arbel-compat", "MT25208", 2, 65535, 59),
    ] {
        let device = &json(&format!("info --device sim:{model}"))["cards"][0];
        assert_eq!(device["part_number"], part);
        assert_eq!(device["ports"].as_array().unwrap().len(), ports);
        assert_eq!(device["limits"]["queue_depth"], depth);
        assert_eq!(device["limits"]["completion_depth"], 131_071);
        assert_eq!(device["limits"]["segments"], segments);
    }
}

#[test]
fn a_capture_is_a_pcap_file_of_erf_records() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ping.pcap");
    stdout(&format!("pingpong --iters 2 --size 3000 --pcap {}", path.display()));
    let capture = std::fs::read(path).unwrap();
    let link_type = &capture[20..24];
    assert!(link_type == [197, 0, 0, 0] || link_type == [0, 0, 0, 197]);
    assert!(capture.len() > 4 * 3000);
}

#[test]
fn mistakes_are_errors_that_name_the_cause() {
    // No machine has this PCI domain.
    for (arguments, message) in [
        ("info --device ffffffff:ff:1f.7", "there is no PCI device at ffffffff:ff:1f.7"),
        ("pingpong --device ffffffff:ff:1f.7 127.0.0.1", "there is no PCI device"),
        ("info --device eth0", "is not a PCI address"),
        ("info --device /tmp/a.sock", "unix:SOCKET"),
        ("info --device unix:", "path must follow"),
        ("info --device sim:connectx", "sinai"),
        ("info --device sim --device ffffffff:ff:1f.7", "cannot be cabled"),
        ("info --device sim --device sim --device sim", "at most twice"),
        (
            "pingpong --device ffffffff:ff:1f.7 --pcap /dev/null/x 127.0.0.1",
            "cannot capture to /dev/null/x",
        ),
        ("pingpong --pcap /dev/null/x", "cannot create /dev/null/x"),
        ("pingpong --size 2147483648", "beyond the limit of 2147483647"),
        ("pingpong --transport ud --size 2049", "2049 bytes is beyond the port's MTU of 2048"),
        ("pingpong --transport xrc", "rc, uc, ud"),
        ("events --device ffffffff:ff:1f.7", "there is no PCI device"),
        ("events --count 0", "--count"),
        ("events --no-subnet-manager --count 1 --timeout 1 --json", "0 of 1 events came in 1s"),
        ("pingpong --iters 0", "--iters"),
        ("pingpong --mtu 4096", "256, 512, 1024 or 2048"),
        ("pingpong --ib-port 2", "there is no port 2"),
        ("pingpong 127.0.0.1", "for one real card"),
    ] {
        let output = mthca(arguments);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && output.stdout.is_empty(), "{arguments}: {output:?}");
        assert!(stderr.contains(message), "{arguments}: {stderr}");
    }
}

//! The commands, run as a user would.

use std::process::{Command, Output};

use serde_json::Value;

fn mthca(arguments: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_mthca")).args(arguments.split_whitespace()).output().unwrap()
}

fn stdout(arguments: &str) -> String {
    let output = mthca(arguments);
    assert!(output.status.success() && output.stderr.is_empty(), "{arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn json(arguments: &str) -> Value {
    serde_json::from_str(&stdout(&format!("{arguments} --json"))).unwrap()
}

#[test]
fn pingpong_checks_every_byte_at_every_size_on_both_models() {
    let sizes = [0, 1, 28, 29, 1023, 1024, 1025, 4096, 65_537, 1 << 20, 8 << 20];
    for (model, size) in ["sinai", "arbel"].into_iter().flat_map(|m| sizes.map(|size| (m, size))) {
        let report = json(&format!("pingpong --device sim:{model} --size {size} --iters 5"));
        assert_eq!(report["simulated"], true);
        assert_eq!(report["iterations"], 5);
        assert_eq!(report["verified_bytes"], 2 * 5 * size);
        let latency = ["min", "p50", "max"].map(|key| report["latency_ns"][key].as_u64().unwrap());
        assert!(latency.is_sorted() && latency[0] > 0, "{report}");
    }
}

#[test]
fn the_first_line_says_that_the_cards_are_simulated() {
    for command in ["pingpong", "info"] {
        assert!(
            stdout(command).starts_with("Simulated cards, not hardware: sim:sinai and sim:sinai\n")
        );
    }
}

#[test]
fn two_device_flags_cable_two_models() {
    let report = json("pingpong --device sim:sinai --device sim:arbel --iters 3");
    assert_eq!(report["devices"], serde_json::json!(["sim:sinai", "sim:arbel"]));
    assert_eq!(report["verified_bytes"], 2 * 3 * 4096);
}

#[test]
fn info_gives_the_real_cards_figures() {
    let report = json("info --device sim:sinai --device sim:arbel");
    let cards = [("MT25204", 1), ("MT25208", 2)];
    for (device, (part, ports)) in report["devices"].as_array().unwrap().iter().zip(cards) {
        assert_eq!(device["part_number"], part);
        assert_eq!(device["ports"].as_array().unwrap().len(), ports);
        assert_eq!(device["limits"]["queue_depth"], 16384);
        assert_eq!(device["limits"]["completion_depth"], 131_071);
        assert_eq!(device["limits"]["segments"], 27);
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
        ("info --device sim:connectx", "sinai"),
        ("info --device sim --device ffffffff:ff:1f.7", "cannot be cabled"),
        ("info --device sim --device sim --device sim", "at most twice"),
        ("pingpong --device ffffffff:ff:1f.7 --pcap x 127.0.0.1", "--pcap needs simulated cards"),
        ("pingpong --pcap /dev/null/x", "cannot write /dev/null/x"),
        ("pingpong --size 2147483648", "beyond the limit of 2147483647"),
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

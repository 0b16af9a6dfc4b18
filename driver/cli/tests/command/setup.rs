//! Tests of `mthca list`, `bind`, `unbind`, `doctor` and `selftest`. They see only a mock of the
//! machine, or simulated cards.

use std::process::Output;

use mthca::sim::Model;
use mthca_test_support::machine::{CARD, MockMachine};
use serde_json::{Value, json};

use crate::process::mthca;

/// The vendor, device and class of an Intel Ethernet card.
const NIC: [&str; 3] = ["0x8086", "0x10d3", "0x020000"];

fn on(machine: &MockMachine, arguments: &str) -> Output {
    mthca(arguments).arg("--sysroot").arg(machine.path("")).output().unwrap()
}

fn stdout(output: Output, status: i32) -> String {
    assert!(output.status.code() == Some(status) && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn report(output: Output, status: i32) -> Value {
    serde_json::from_str(&stdout(output, status)).unwrap()
}

/// The names of the report's checks that have this verdict.
fn names_with<'a>(verdict: &str, report: &'a Value) -> Vec<&'a str> {
    let checks = report["checks"].as_array().unwrap().iter();
    checks.filter(|it| it["verdict"] == verdict).map(|it| it["name"].as_str().unwrap()).collect()
}

#[test]
fn list_shows_each_card_or_points_to_the_simulator() {
    let machine = MockMachine::with_card_on("ib_mthca");
    machine.plug("0000:00:19.0", NIC, "e1000e");
    let table = stdout(on(&machine, "list"), 0);
    let rows: Vec<Vec<&str>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows[1..], [[CARD, "MT25204", "sinai", "ib_mthca", "7", "-", "no"]]);
    machine.write("CARD/numa_node", "1");
    let card = json!({
        "device": CARD, "part_number": "MT25204", "model": "sinai", "driver": "ib_mthca",
        "recovery_mode": false, "interfaces": [], "iommu_group": 7, "numa_node": 1,
        "persistent": false,
    });
    assert_eq!(report(on(&machine, "list --json"), 0)["cards"], json!([card]));

    machine.write("CARD/device", "0x6275");
    assert!(stdout(on(&machine, "list"), 0).contains("flash-recovery"));
    let card = &report(on(&machine, "list --json"), 0)["cards"][0];
    assert_eq!((&card["model"], &card["recovery_mode"]), (&Value::Null, &json!(true)));

    machine.remove("CARD/vendor");
    assert!(stdout(on(&machine, "list"), 0).contains("simulator"));
    assert!(stdout(on(&machine, "doctor"), 1).contains("simulator"));
    assert_eq!(report(on(&machine, "list --json"), 0)["cards"], json!([]));
}

#[test]
fn a_dry_run_says_what_would_be_detached_and_writes_nothing() {
    let machine = MockMachine::with_card_on("ib_mthca");
    machine.write("CARD/net/ib0/mtu", "2044");
    for address in ["3:0.0", "03:00", "pci@0000:03:00.0", "/sys/bus/pci/devices/0000:03:00.0"] {
        let text = stdout(on(&machine, &format!("bind {address} --user ann --dry-run")), 0);
        assert!(text.contains("detach 0000:03:00.0 from ib_mthca, which removes ib0"), "{text}");
        assert!(text.contains("give /dev/vfio/7 to ann"), "{text}");
    }
    let before = &report(on(&machine, "bind 03:00.0 --dry-run --json"), 0)["before"];
    assert_eq!(*before, json!({ "driver": "ib_mthca", "interfaces": ["ib0"] }));
    assert_eq!(machine.read("CARD/driver_override"), "(null)");
    assert_eq!(machine.read("sys/bus/pci/drivers/ib_mthca/unbind"), "");
}

#[test]
fn bind_and_unbind_do_only_what_is_left_to_do() {
    for (command, driver) in [("bind", "vfio-pci"), ("unbind", "ib_mthca")] {
        let output = on(&MockMachine::with_card_on(driver), &format!("{command} 03:00.0 --json"));
        let report = report(output, 0);
        let found = ["device", "dry_run", "steps", "driver"].map(|key| report[key].clone());
        assert_eq!(found, [json!(CARD), json!(false), json!([]), json!(driver)]);
    }
}

#[test]
fn a_persistent_binding_is_shown_and_can_be_ended_without_its_card() {
    let machine = MockMachine::with_card_on("vfio-pci");
    let dry_run = report(on(&machine, "bind 03:00.0 --persistent --dry-run --json"), 0);
    assert_eq!(dry_run["steps"], json!([format!("write /etc/udev/rules.d/70-mthca-{CARD}.rules")]));
    assert_eq!(dry_run["persistent"], false);
    assert_eq!(report(on(&machine, "bind 03:00.0 --persistent --json"), 0)["persistent"], true);
    assert!(stdout(on(&machine, "list"), 0).ends_with(" yes\n"));
    assert!(stdout(on(&machine, "doctor"), 0).contains("vfio-pci, with a persistent binding"));

    machine.remove("CARD/");
    let left_over = || report(on(&machine, "list --json"), 0)["persistent_without_card"].clone();
    assert_eq!(left_over(), json!([CARD]));
    assert!(stdout(on(&machine, "list"), 0).contains("sudo mthca unbind 0000:03:00.0"));
    assert!(stdout(on(&machine, "unbind 03:00.0"), 0).ends_with("has no InfiniHost card.\n"));
    assert_eq!(left_over(), json!([]));
}

#[test]
fn a_closed_pipe_does_not_stop_a_change_halfway() {
    let (machine, (_, pipe)) = (MockMachine::with_card_on("vfio-pci"), std::io::pipe().unwrap());
    let mut command = mthca("unbind 03:00.0 --sysroot");
    stdout(command.arg(machine.path("")).stdout(pipe).output().unwrap(), 0);
    assert_eq!(machine.read("sys/bus/pci/drivers_probe"), CARD);
}

#[test]
fn other_devices_impossible_addresses_and_strangers_are_refused() {
    let machine = MockMachine::with_card_on("ib_mthca");
    machine.plug("0000:00:19.0", NIC, "e1000e");
    for (arguments, message) in [
        ("bind 00:19.0", "8086:10d3 is not an InfiniHost card"),
        ("unbind 00:19.0", "8086:10d3 is not an InfiniHost card"),
        ("doctor --device 00:19.0", "8086:10d3 is not an InfiniHost card"),
        ("bind 09:00.0", "there is no PCI device at 0000:09:00.0"),
        ("bind 03:20.0", "the form is [DOMAIN:]BUS:DEVICE.FUNCTION"),
        ("bind 03:00.0 --user bob", "there is no user \"bob\""),
    ] {
        let output = on(&machine, arguments);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && stderr.contains(message), "{arguments}: {stderr}");
    }
    assert_eq!(machine.read("CARD/driver_override"), "(null)");
    assert_eq!(machine.read("sys/bus/pci/devices/0000:00:19.0/driver_override"), "(null)");
}

#[test]
fn doctor_gives_each_cause_and_its_remedy_and_fails_only_for_obstacles() {
    let machine = MockMachine::with_card_on("vfio-pci");
    machine.write("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "0");
    let card = &report(on(&machine, "doctor --json"), 0)["cards"][0];
    assert_eq!((names_with("warning", card), &card["opened"]), (vec!["huge pages"], &json!(false)));

    machine.write("proc/self/limits", "Max locked memory   65536   65536   bytes");
    machine.link("proc/812/fd/5", "/dev/vfio/7".into());
    let card = &report(on(&machine, "doctor --device 3:0.0 --json"), 1)["cards"][0];
    assert_eq!(names_with("failed", card), ["in use", "locked memory"]);
    let text = stdout(on(&machine, "doctor --device 3:0.0"), 1);
    for part in ["process 812", "is 64 KiB", "shell: sudo prlimit", "the card was not opened"] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn doctor_says_that_it_resets_a_card_and_reports_its_links() {
    let text = stdout(mthca("doctor --device sim:arbel --timeout 0").output().unwrap(), 0);
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in ["not hardware", "which resets it", "passed firmware 5.3.0", "port 2 link down"] {
        assert!(words.contains(part), "{text}");
    }
}

#[test]
fn the_self_test_passes_on_every_model_with_no_cable() {
    for &model in Model::ALL {
        let last_port = if model == Model::Sinai { 1 } else { 2 };
        for flags in [String::new(), format!("--intx --ib-port {last_port}")] {
            let arguments = format!("selftest --device sim:{model} --json {flags}");
            let report = report(mthca(&arguments).output().unwrap(), 0);
            assert_eq!(names_with("passed", &report).len(), 21, "{report}");
            let readings = report["readings"].as_array().unwrap();
            let taken: Vec<_> = readings.iter().filter_map(|it| it["taken"].as_bool()).collect();
            assert_eq!(taken, [false; 12], "{report}");
            assert_eq!(report["simulated"], true);
            assert_eq!(report["info"]["ports"][last_port - 1]["state"], "down");
        }
    }
    let report = report(mthca("selftest --device sim --ib-port 2 --json").output().unwrap(), 1);
    assert_eq!(names_with("failed", &report), ["opening"]);
    let text = stdout(mthca("selftest --device sim").output().unwrap(), 0);
    assert!(text.starts_with("Self-test of sim:sinai, simulated, not hardware; mthca "), "{text}");
    assert!(text.ends_with("\n21 passed, 0 with a warning, 0 failed, 0 skipped\n"), "{text}");
}

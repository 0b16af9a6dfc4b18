//! What holds for every command: help, logs, Ctrl-C and closed pipes.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

fn mthca(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mthca"));
    command.args(arguments.split_whitespace()).env_remove("RUST_LOG");
    command
}

fn help(command: &str) -> String {
    String::from_utf8(mthca(command).arg("--help").output().unwrap().stdout).unwrap()
}

fn closed_pipe() -> Stdio {
    std::io::pipe().unwrap().1.into()
}

#[test]
fn every_command_has_examples_and_json() {
    let overview = help("");
    assert!(overview.contains("Examples:\n  mthca "));
    let listed = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next());
    let names: Vec<&str> = names.filter(|name| *name != "help").collect();
    assert!(names.contains(&"selftest"), "{overview}");
    for name in names {
        let help = help(name);
        let (options, examples) = help.split_once("Examples:").expect(name);
        assert!(
            options.contains("--json") && examples.contains(&format!("mthca {name}")),
            "{help}"
        );
    }
}

#[test]
fn logs_go_to_stderr_and_follow_rust_log() {
    for (filter, has_logs) in [("debug", true), ("elsewhere=debug", false), ("", false)] {
        let output = mthca("info --json").env("RUST_LOG", filter).output().unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["simulated"], true);
        assert_eq!(!output.stderr.is_empty(), has_logs, "{filter}: {output:?}");
    }
}

#[test]
fn a_closed_pipe_is_no_panic_and_hides_no_failure() {
    for arguments in [
        "--help",
        "info",
        "pingpong --iters 1",
        "rping --count 1",
        "events",
        "sm",
        "doctor --device sim --timeout 0",
        "selftest --device sim",
    ] {
        let output = mthca(arguments).stdout(closed_pipe()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{arguments}: {output:?}");
    }
    let mut failing = mthca("pingpong --ib-port 9");
    let status = failing.env("RUST_LOG", "debug").stderr(closed_pipe()).status().unwrap();
    assert_eq!(status.code(), Some(1));
}

/// A simulated card that was closed wrongly would be reported in place of the interruption.
#[test]
fn ctrl_c_ends_traffic_and_waits_and_closes_the_cards() {
    for arguments in [
        "pingpong --iters 1000000000000",
        "pingpong --no-subnet-manager --timeout 100",
        "rping --count 1000000000000",
        "rping --no-subnet-manager --timeout 100",
        "doctor --device sim --timeout 100",
    ] {
        let mut command = mthca(arguments);
        command.env("RUST_LOG", "debug").stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.contains("DEBUG")), "{arguments}");
        kill_process(Pid::from_child(&child), Signal::INT).unwrap();
        assert_eq!(lines.last().as_deref(), Some("mthca: interrupted"), "{arguments}");
        assert_eq!(child.wait().unwrap().code(), Some(130), "{arguments}");
    }
}

#[test]
fn sim_reports_in_json_and_its_card_passes_the_self_test() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("card");
    let mut command = mthca(&format!("sim --json --card tavor:{}", socket.display()));
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut reports = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let first = reports.next();
    let test = mthca(&format!("selftest --device unix:{}", socket.display())).output().unwrap();
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert!(child.wait().unwrap().success());
    assert!(test.stdout.ends_with(b"0 failed, 1 skipped\n"), "{test:?}");
    assert_eq!(first, Some(json!({ "card": 0, "model": "tavor", "socket": socket })));
    assert_eq!(reports.next(), Some(json!({ "violations": 0 })));
}

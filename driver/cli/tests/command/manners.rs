//! What holds for every command: help, logs and closed pipes.

use std::process::Stdio;

use serde_json::Value;

use crate::process::mthca;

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
    let output = mthca("info").env("RUST_LOG", "mthca=loud").output().unwrap();
    assert!(output.status.success() && output.stderr.starts_with(b"mthca: RUST_LOG is ignored"));
}

#[test]
fn a_closed_pipe_is_no_panic_and_hides_no_failure() {
    for arguments in [
        "--help",
        "info",
        "pingpong --iters 1",
        "rping --iters 1",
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

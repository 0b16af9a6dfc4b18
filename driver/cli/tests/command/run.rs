//! Tests of `mthca run`. An empty file stands for the library, which no program here loads.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::process::{Exit, Process, mthca};
use crate::switch::{A_PROGRAM, ROLE};

const NOTICE: &str = "mthca: simulated cards, not hardware";

/// A library, and a TMPDIR that is too long for a socket's address and must be left empty.
struct Sandbox {
    library: PathBuf,
    temporary: PathBuf,
    folder: TempDir,
}

impl Sandbox {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (library, temporary) = (folder.path().join("lib"), folder.path().join("t ".repeat(70)));
        fs::write(&library, "").and_then(|()| fs::create_dir(&temporary)).unwrap();
        Self { library, temporary, folder }
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = mthca(&format!("run {arguments}"));
        command.env("MTHCA_LIBRARY", &self.library).env("TMPDIR", &self.temporary);
        command.env("MTHCA", env!("CARGO_BIN_EXE_mthca")).env_remove("MTHCA_DEVICE");
        command
    }

    fn shell(&self, options: &str, script: &str) -> Command {
        let mut command = self.command(&format!("{options} -- sh -c"));
        command.arg(script);
        command
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || fs::read_dir(&self.temporary).unwrap().count() == 0);
    }
}

fn end(command: &mut Command) -> Exit {
    Process::spawn(command).end()
}

#[test]
fn each_process_gets_a_card_and_a_server_in_the_background_may_finish() {
    let script = r#"
        "$MTHCA" rping --device "$MTHCA_DEVICE" --ip 192.0.2.2 --listen --json &
        "$MTHCA" rping --device "$MTHCA_DEVICE" --ip 192.0.2.1 --connect 192.0.2.2 --json"#;
    let sandbox = Sandbox::new();
    let pcap = sandbox.folder.path().join("pcap");
    let options = format!("--model tavor --pcap {}", pcap.display());
    let Exit { status, stdout, stderr } = end(&mut sandbox.shell(&options, script));
    assert_eq!((status, stderr), (Some(0), format!("{NOTICE}: each process gets its own tavor\n")));
    let iterations =
        stdout.lines().map(|line| line.parse::<Value>().unwrap()["iterations"].clone());
    assert_eq!(Vec::from_iter(iterations), [10, 10]);
    assert!(fs::metadata(pcap).unwrap().len() > 10_000);
}

#[test]
fn with_a_named_card_the_library_is_told_where_to_capture() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.shell("--device 03:00.0 --pcap cm.pcap", "echo $MTHCA_PCAP");
    let folder = sandbox.folder.path().canonicalize().unwrap();
    let Exit { status, stdout, .. } = end(command.current_dir(&folder));
    assert_eq!((status, stdout), (Some(0), format!("{}/cm.pcap\n", folder.display())));
}

#[test]
fn the_program_finds_the_library_first_in_a_private_directory_and_keeps_its_input() {
    let script = r#"
        first=${LD_LIBRARY_PATH%%:*}
        readlink "$first/libibverbs.so.1"; stat -c %a "$first"; echo "${LD_LIBRARY_PATH#"$first"}"; cat"#;
    let sandbox = Sandbox::new();
    for (inherited, rest) in [("/elsewhere", ":/elsewhere"), ("", "")] {
        let mut command = sandbox.shell("", script);
        command.current_dir(&sandbox.folder).env("MTHCA_LIBRARY", "lib");
        let mut run =
            Process::spawn(command.env("LD_LIBRARY_PATH", inherited).stdin(Stdio::piped()));
        run.0.stdin.take().unwrap().write_all(b"typed").unwrap();
        let library = fs::canonicalize(&sandbox.library).unwrap();
        assert_eq!(run.finish().unwrap(), format!("{}\n700\n{rest}\ntyped", library.display()));
    }
}

#[test]
fn a_named_card_gets_no_switch_and_only_a_simulated_one_is_called_that() {
    let sandbox = Sandbox::new();
    for (option, inherited, device, is_simulated) in [
        ("--device 03:00.0", "switch:/nowhere", "03:00.0", false),
        ("", "04:00.0", "04:00.0", false),
        ("--device switch:nowhere", "", "switch:/nowhere", true),
    ] {
        let mut command = sandbox.shell(option, r#"echo "$MTHCA_DEVICE"; ls "$TMPDIR"/*"#);
        let Exit { stdout, stderr, .. } =
            end(command.env("MTHCA_DEVICE", inherited).current_dir("/"));
        assert_eq!(stdout, format!("{device}\nlibibverbs.so.1\nlibrdmacm.so.1\nsys\n"));
        assert_eq!(stderr, if is_simulated { format!("{NOTICE}: {device}\n") } else { "".into() });
    }
}

#[test]
fn the_address_on_the_command_line_replaces_the_inherited_one() {
    let sandbox = Sandbox::new();
    for (option, ip) in [("--ip 192.0.2.1", "192.0.2.1\n"), ("", "192.0.2.9\n")] {
        let mut command = sandbox.shell(option, "echo $MTHCA_IP");
        assert_eq!(end(command.env("MTHCA_IP", "192.0.2.9")).stdout, ip);
    }
}

#[test]
fn open_mpi_gets_the_settings_that_the_user_has_not_made() {
    let script = r#"ls "$SYSFS_PATH/class"; echo $OMPI_MCA_btl $OMPI_MCA_mpi_yield_when_idle"#;
    let sandbox = Sandbox::new();
    for (option, chosen, expected) in [
        ("", None, "self,openib 1"),
        ("", Some(("OMPI_MCA_btl", "self,vader")), "self,vader 1"),
        ("--device 03:00.0", None, "self,openib"),
    ] {
        let mut command = sandbox.shell(option, script);
        for name in ["SYSFS_PATH", "OMPI_MCA_btl", "OMPI_MCA_mpi_yield_when_idle"] {
            command.env_remove(name);
        }
        assert_eq!(end(command.envs(chosen)).stdout, format!("infiniband\n{expected}\n"));
    }
}

#[test]
fn the_exit_status_is_the_programs_as_a_shell_gives_it() {
    let sandbox = Sandbox::new();
    for (script, code) in [("exit 0", 0), ("exit 7", 7), ("kill -KILL $$", 137)] {
        assert_eq!(end(&mut sandbox.shell("", script)).status, Some(code));
    }
    for (program, code) in
        [(sandbox.folder.path().join("none"), 127), (sandbox.library.clone(), 126)]
    {
        let Exit { status, stderr, .. } = end(sandbox.command("--").arg(program));
        assert!(status == Some(code) && stderr.contains("mthca: cannot run "), "{stderr}");
    }
}

#[test]
fn signals_reach_the_program_and_an_ignored_one_stays_ignored() {
    let sandbox = Sandbox::new();
    for signal in [Signal::TERM, Signal::USR1, Signal::USR2] {
        let mut run = Process::spawn(&mut sandbox.shell("", "echo ready; exec sleep 60"));
        run.line();
        run.signal(signal);
        assert_eq!(run.end().status, Some(128 + signal.as_raw()));
    }
    let nested = r#"trap '' HUP; exec "$MTHCA" run -- sh -c 'kill -HUP $$ $PPID; echo alive'"#;
    assert_eq!(Process::spawn(&mut sandbox.shell("", nested)).finish().unwrap(), "alive\n");
}

#[test]
fn a_broken_rule_is_reported_although_the_program_is_killed_at_once() {
    let sandbox = Sandbox::new();
    let run = |options| {
        let mut command = sandbox.command(options);
        let exit =
            end(command.arg(env::current_exe().unwrap()).args(A_PROGRAM).env(ROLE, "offender"));
        assert_eq!(exit.status, Some(137));
        exit.stderr.lines().nth(1).unwrap().to_owned()
    };
    let line = run("--");
    assert!(line.starts_with("mthca: violation: card 1 of ") && line.contains("UnknownRegister"));
    assert_eq!(run("--json --").parse::<Value>().unwrap()["rule"], "UnknownRegister");
}

#[test]
fn what_cannot_work_is_refused_with_the_reason_and_the_program_does_not_run() {
    let sandbox = Sandbox::new();
    let with_colon = sandbox.folder.path().join("a:b");
    fs::create_dir(&with_colon).unwrap();
    let [folder, with_colon] = [sandbox.folder.path(), &with_colon].map(|it| it.to_str().unwrap());
    for (options, variable, code, reason) in [
        ("--lose 5", None, 2, "write 5%"),
        ("--lose -1", None, 2, "between 0 and 1"),
        ("--model connectx", None, 2, "sinai"),
        ("--device eth0", None, 2, "is not a PCI address"),
        ("--device sim:tavor", None, 2, "give --model tavor"),
        ("--device 03:00.0 --lose 1%", None, 2, "--lose applies to the switch"),
        ("--seed 1", Some(("MTHCA_DEVICE", "03:00.0")), 2, "MTHCA_DEVICE names 03:00.0"),
        ("--ip 192.0.2.1/24", None, 2, "no prefix length"),
        ("--ip ::1", None, 2, "expected an IPv4 address"),
        ("--ip 224.0.0.1", None, 2, "multicast"),
        ("--pcap /nowhere/pcap", None, 1, "cannot create /nowhere/pcap"),
        ("", Some(("MTHCA_LIBRARY", "/nowhere")), 1, "MTHCA_LIBRARY names /nowhere"),
        ("", Some(("MTHCA_LIBRARY", folder)), 1, "it is not a file"),
        ("", Some(("TMPDIR", "/nowhere")), 1, "TMPDIR"),
        ("", Some(("TMPDIR", with_colon)), 1, "have no `:`"),
    ] {
        let Exit { status, stdout, stderr } =
            end(sandbox.shell(options, "echo ran").envs(variable));
        assert_eq!((status, &*stdout), (Some(code), ""), "{options} {variable:?}");
        assert!(stderr.contains(reason), "{stderr}");
    }
}

//! Starting the command.

use std::io::{BufRead, BufReader, read_to_string};
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde_json::Value;

pub fn mthca(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mthca"));
    command.args(arguments.split_whitespace()).env_remove("RUST_LOG");
    command
}

/// A running `mthca`, which does not outlive its test.
pub struct Process(pub Child);

impl Process {
    pub fn start(arguments: &str) -> Self {
        Self::spawn(&mut mthca(arguments))
    }

    pub fn spawn(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    pub fn line(&mut self) -> String {
        // It reads no further.
        let pipe = BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap());
        pipe.lines().next().unwrap().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.0);
        kill_process(pid, signal).unwrap();
        if signal == Signal::STOP {
            waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
        }
    }

    /// Its exit status, and what is left of its stdout and stderr.
    pub fn end(mut self) -> (Option<i32>, String, String) {
        let stderr = self.0.stderr.take().unwrap();
        let stderr = thread::spawn(|| read_to_string(stderr).unwrap());
        let stdout = read_to_string(self.0.stdout.take().unwrap()).unwrap();
        (self.0.wait().unwrap().code(), stdout, stderr.join().unwrap())
    }

    /// Its stdout if it succeeds, and its stderr if it fails.
    pub fn finish(self) -> Result<String, String> {
        match self.end() {
            (Some(0), stdout, _) => Ok(stdout),
            (Some(1), _, stderr) => Err(stderr),
            (other, _, stderr) => panic!("it ended with {other:?}: {stderr}"),
        }
    }

    pub fn report(self) -> Value {
        let report: Value = serde_json::from_str(&self.finish().unwrap()).unwrap();
        assert_eq!(report["simulated"], true);
        report
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

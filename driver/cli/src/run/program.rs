//! Starting the program, passing signals on to it, and reporting its end as a shell would.

use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::time::Duration;
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::output::remark;

const PASSED_ON: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// The `si_code` of a signal that the kernel has sent, as it does for a key on a terminal.
const SI_KERNEL: i32 = 0x80;

/// A shell's exit codes for a program that cannot be run, for one that does not exist, and, with
/// the signal's number added, for one that a signal has ended.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
const SIGNALLED: i32 = 128;

pub struct Signals(SignalDelivery<UnixStream, WithRawSiginfo>);

/// A signal that this process has received.
pub struct Received {
    number: i32,
    /// Whether it came from Ctrl-C or Ctrl-\, which the terminal sends to the program too.
    is_from_keyboard: bool,
}

impl Signals {
    /// Catches the signals that are to be passed on. One that is ignored, as under `nohup`, stays
    /// ignored, so that the program inherits that.
    pub fn catch() -> io::Result<Self> {
        let status = fs::read_to_string("/proc/self/status")?;
        let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
        let ignored = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
        let caught = PASSED_ON.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0);
        let (read, write) = UnixStream::pair()?;
        SignalDelivery::with_pipe(read, write, WithRawSiginfo, caught.chain([SIGCHLD])).map(Self)
    }

    /// Sleeps until a signal comes, the program ends or `timeout` passes, and returns the signals
    /// that have come.
    pub fn wait(&mut self, timeout: Option<Duration>) -> impl Iterator<Item = Received> + use<> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // The call fails if a signal interrupts it, which is what it waits for.
        let _ = poll(&mut [PollFd::new(self.0.get_read(), PollFlags::IN)], timeout.as_ref());
        let signals =
            self.0.pending().filter(|info| info.si_signo != SIGCHLD).map(|info| Received {
                number: info.si_signo,
                is_from_keyboard: info.si_code == SI_KERNEL
                    && matches!(info.si_signo, SIGINT | SIGQUIT),
            });
        Vec::from_iter(signals).into_iter()
    }

    /// Waits as [`wait`](Self::wait) does, and sends `child` the signals that it has not had too.
    pub fn pass_on(&mut self, child: &Child, timeout: Option<Duration>) {
        let signals = self.wait(timeout).filter(|signal| !signal.is_from_keyboard);
        for signal in signals.filter_map(|signal| Signal::from_named_raw(signal.number)) {
            if let Err(error) = kill_process(Pid::from_child(child), signal) {
                remark(format!("mthca: cannot pass a signal on to the program: {error}"));
            }
        }
    }
}

/// Starts the program, unless a signal has come first. The error is the code to exit with.
pub fn start(command: &mut Command, signals: &mut Signals) -> Result<Child, ExitCode> {
    if let Some(signal) = signals.wait(Some(Duration::ZERO)).next() {
        return Err(ended_by(signal.number));
    }
    command.spawn().map_err(|error| {
        remark(format!("mthca: cannot run {}: {error}", command.get_program().display()));
        if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into()
    })
}

pub fn exit_code(status: ExitStatus) -> ExitCode {
    match status.signal() {
        Some(signal) => ended_by(signal),
        None => status.code().map_or(ExitCode::FAILURE, |code| (code as u8).into()),
    }
}

fn ended_by(signal: i32) -> ExitCode {
    ((SIGNALLED + signal) as u8).into()
}

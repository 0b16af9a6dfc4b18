//! Checks that a test leaks no file descriptor or thread. Both are counted for the whole process.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use super::TIMEOUT;

/// The variable that is set in a process that runs one test.
const ALONE: &str = "MTHCA_TEST_IS_ALONE";

/// How many file descriptors the process has, and how many threads of the driver and the simulator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessUsage {
    descriptors: usize,
    threads: usize,
}

impl ProcessUsage {
    pub fn now() -> Self {
        let is_ours = |task: &fs::DirEntry| {
            let name = fs::read_to_string(task.path().join("comm"));
            name.is_ok_and(|name| name.starts_with("mthca-"))
        };
        let list = |folder| fs::read_dir(folder).unwrap().flatten();
        let descriptors = list("/proc/self/fd").count();
        Self { descriptors, threads: list("/proc/self/task").filter(is_ours).count() }
    }

    /// Checks that the counts are back at these values.
    #[track_caller]
    pub fn assert_restored(self) {
        // The kernel lists a thread for a moment after it has been joined.
        let start = Instant::now();
        while Self::now().threads != self.threads && start.elapsed() < TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(Self::now(), self, "descriptors and threads");
    }
}

/// Whether the calling test has its process to itself.
pub fn is_alone() -> bool {
    thread::current().name() == Some("main") || env::var_os(ALONE).is_some()
}

/// Checks that `test` leaves no file descriptor or thread behind. Those of other tests would be
/// counted too, so the calling test is run again in a process of its own.
pub fn leaving_nothing(test: impl FnOnce()) {
    if is_alone() {
        let before = ProcessUsage::now();
        test();
        return before.assert_restored();
    }
    let name = thread::current().name().unwrap().to_owned();
    let mut again = Command::new(env::current_exe().unwrap());
    let output =
        again.args([&name, "--exact", "--include-ignored"]).env(ALONE, "").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
}

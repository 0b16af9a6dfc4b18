//! Running a test in a process of its own, and forking from there.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::{env, fs, thread};

use mthca::sim::Model;
use mthca_test_support::TIMEOUT;
use mthca_test_support::switch::Switch;

const CHILD_VARIABLE: &str = "MTHCA_COMPAT_TEST";

/// Defines tests that each run on a card of each generation. Their bodies may call the C functions.
macro_rules! on_cards {
    ($($(#[$attribute:meta])* unsafe fn $name:ident() $body:block)*) => {$(
        $(#[$attribute])*
        #[test]
        fn $name() {
            let name = concat!(module_path!(), "::", stringify!($name));
            // SAFETY: each test passes pointers that the library has given it, or to its own
            // variables. It passes a stale one only to a call that looks it up.
            $crate::process::run_on_cards(name, || unsafe { $body });
        }
    )*};
}
pub(crate) use on_cards;

/// In the test runner, runs the test called `name` again in a child for each generation. In that
/// child, runs `body`.
pub fn run_on_cards(name: &str, body: fn()) {
    if env::var_os(CHILD_VARIABLE).is_some() {
        end_if_hung();
        return body();
    }
    for model in [Model::Sinai, Model::Tavor] {
        let switch = Switch::start(model);
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", "--nocapture", name.split_once("::").unwrap().1])
            .envs([(CHILD_VARIABLE, &model.to_string()), ("MTHCA_DEVICE", &switch.device)])
            .output()
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        let has_passed = output.status.success() && text.contains(" 1 passed");
        assert!(has_passed && !text.contains("panicked"), "{model}: {}\n{text}", output.status);
    }
}

/// The model that this child is testing.
pub fn model() -> Model {
    env::var(CHILD_VARIABLE).unwrap().parse().unwrap()
}

fn end_if_hung() {
    // SAFETY: the call takes no pointer.
    unsafe { libc::alarm(TIMEOUT.as_secs() as u32) };
}

/// Runs `body` in a forked process, which exits with 0 unless that panics.
pub fn fork(body: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the C library's allocator works after a fork, and the child never returns from here.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            end_if_hung();
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        child
    }
}

/// Waits for a forked process, and returns its raw status.
pub fn wait_for(child: libc::pid_t) -> i32 {
    let mut status = 0;
    // SAFETY: the status is a local variable.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    status
}

/// Returns once a thread of this process sleeps or has ended.
pub fn wait_until_asleep(thread_id: libc::pid_t) {
    let path = format!("/proc/self/task/{thread_id}/stat");
    while fs::read_to_string(&path).is_ok_and(|stat| !stat.contains(") S ")) {
        thread::yield_now();
    }
}

//! The functions that need no card. The ignored tests take Debian's libraries as their judge.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::fmt::Debug;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::{env, mem, ptr};

use mthca_compat::abi::*;
use mthca_compat::{names, rate, rsocket, sysfs, unsupported};

/// Finds a function in the librdmacm that the loader would give to any other program, or in the
/// libibverbs that it depends on.
fn stock(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: Both names are C strings, and the library stays loaded for good.
    unsafe {
        let library = libc::dlopen(c"librdmacm.so.1".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
        Some(libc::dlsym(library, name.as_ptr())).filter(|function| !function.is_null())
    }
}

/// Checks that one of our functions gives the same answers as the stock function of that name. Both
/// must have the same signature, and accept any argument.
fn compare<A: Copy + Debug, R, V: PartialEq + Debug>(
    name: &CStr,
    ours: unsafe extern "C" fn(A) -> R,
    arguments: impl IntoIterator<Item = A>,
    value: fn(R) -> V,
) {
    // SAFETY: The stock function has the signature of ours.
    let theirs: unsafe extern "C" fn(A) -> R = unsafe { mem::transmute(stock(name).unwrap()) };
    assert_ne!(ours as usize, theirs as usize, "the loader found our own {name:?}");
    for argument in arguments {
        // SAFETY: Both functions accept any argument.
        let answers = unsafe { (ours(argument), theirs(argument)) };
        assert_eq!(value(answers.0), value(answers.1), "{name:?} of {argument:?}");
    }
}

fn text(string: *const c_char) -> &'static CStr {
    // SAFETY: The functions under test return C strings that are never freed.
    unsafe { CStr::from_ptr(string) }
}

/// Every value that an enum defines, and some that none does.
fn codes() -> impl Iterator<Item = u32> {
    (0..300).chain([1 << 31, u32::MAX])
}

#[test]
#[ignore = "needs librdmacm1"]
fn names_are_those_of_the_stock_library() {
    compare(c"ibv_wc_status_str", names::ibv_wc_status_str, codes(), text);
    compare(c"ibv_event_type_str", names::ibv_event_type_str, codes(), text);
    compare(c"ibv_port_state_str", names::ibv_port_state_str, codes(), text);
    compare(c"ibv_node_type_str", names::ibv_node_type_str, -2..300, text);
    compare(c"rdma_event_str", names::rdma_event_str, codes(), text);
    // rdma-core 44 lacks this function.
    if stock(c"ibv_wr_opcode_str").is_some() {
        // The stock function returns null for the two unused codes among the opcodes.
        let codes = codes().filter(|code| !matches!(code, 12 | 13));
        compare(c"ibv_wr_opcode_str", names::ibv_wr_opcode_str, codes, text);
    }
}

#[test]
#[ignore = "needs librdmacm1"]
fn rates_are_those_of_the_stock_library() {
    compare(c"ibv_rate_to_mult", rate::ibv_rate_to_mult, codes(), |multiple| multiple);
    compare(c"ibv_rate_to_mbps", rate::ibv_rate_to_mbps, codes(), |mbps| mbps);
    compare(c"mult_to_ibv_rate", rate::mult_to_ibv_rate, -2..1000, |rate| rate);
    compare(c"mbps_to_ibv_rate", rate::mbps_to_ibv_rate, -2..2_000_000, |rate| rate);
}

#[test]
fn an_unknown_code_has_an_answer_too() {
    // SAFETY: These functions accept any argument.
    unsafe {
        assert_eq!(text(names::ibv_port_state_str(IBV_PORT_ACTIVE)), c"active");
        assert_eq!(text(names::ibv_port_state_str(u32::MAX)), c"unknown");
        assert_eq!(rate::ibv_rate_to_mult(IBV_RATE_20_GBPS), 8);
        assert_eq!(rate::ibv_rate_to_mult(u32::MAX), -1);
        assert_eq!(rate::mult_to_ibv_rate(-1), IBV_RATE_MAX);
    }
}

#[test]
fn what_the_cards_lack_fails_with_eopnotsupp() {
    // SAFETY: These functions use none of their arguments.
    unsafe {
        assert!(unsupported::ibv_qp_to_qp_ex(ptr::null_mut()).is_null());
        assert_eq!(errno::errno().0, libc::EOPNOTSUPP);
        assert_eq!(unsupported::ibv_query_ece(ptr::null_mut(), ptr::null_mut()), libc::EOPNOTSUPP);
    }
}

#[test]
fn rsockets_fail_with_eopnotsupp() {
    // SAFETY: These functions use none of their arguments.
    unsafe {
        assert_eq!(rsocket::rsocket(libc::AF_INET, libc::SOCK_STREAM, 0), -1);
        assert_eq!(errno::errno().0, libc::EOPNOTSUPP);
        assert_eq!(rsocket::rread(0, ptr::null_mut(), 0), -1_i64);
    }
}

#[test]
fn rpoll_and_rselect_watch_ordinary_descriptors() {
    let (reader, mut writer) = io::pipe().unwrap();
    let (fd, none) = (reader.as_raw_fd(), ptr::null_mut());
    // SAFETY: Zeros are an empty set, and each pointer is null or points to a local.
    let ready = || unsafe {
        let mut set = mem::zeroed();
        libc::FD_SET(fd, &mut set);
        let mut no_wait = libc::timeval { tv_sec: 0, tv_usec: 0 };
        (
            rsocket::rpoll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, 0),
            rsocket::rselect(fd + 1, &mut set, none, none, &mut no_wait),
        )
    };
    assert_eq!(ready(), (0, 0));
    writer.write_all(b"x").unwrap();
    assert_eq!(ready(), (1, 1));
}

#[test]
fn the_environment_can_move_sysfs() {
    // SAFETY: The function takes no arguments.
    let path = text(unsafe { sysfs::ibv_get_sysfs_path() });
    if env::var_os("SYSFS_PATH").is_some() {
        assert_eq!(path, c"/elsewhere");
        return;
    }
    assert_eq!(path, c"/sys");

    // The library reads the variable only once, so the test runs itself again in a new process.
    let mut again = std::process::Command::new(env::current_exe().unwrap());
    again.args(["--exact", "the_environment_can_move_sysfs"]).env("SYSFS_PATH", "/elsewhere//");
    let report = String::from_utf8(again.output().unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
}

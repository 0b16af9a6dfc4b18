//! Compares the shared library's dynamic symbols with those of Debian's libibverbs and librdmacm.
//!
//! `MTHCA_RDMA_CORE` may name a directory to use in place of `/`, in which another release of
//! Debian's packages is unpacked.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The symbols that rdma-core 56.1 has and 44 lacks.
const NEWER: [&str; 2] =
    ["ibv_cmd_create_cq_ex2@@IBVERBS_PRIVATE_34", "ibv_wr_opcode_str@@IBVERBS_PRIVATE_34"];

fn ours() -> PathBuf {
    // Cargo builds the library in the directory of the tests.
    env::current_exe().unwrap().with_file_name("libmthca_compat.so")
}

/// Returns what the two stock libraries export.
fn stock() -> BTreeSet<String> {
    let root = env::var_os("MTHCA_RDMA_CORE").unwrap_or_else(|| "/".into());
    let folder = Path::new(&root).join("usr/lib/x86_64-linux-gnu");
    &exports(&folder.join("libibverbs.so.1")) | &exports(&folder.join("librdmacm.so.1"))
}

fn run(tool: &str, options: &[&str], library: &Path) -> String {
    let output = Command::new(tool).args(options).arg(library).output().expect("needs binutils");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Returns what a library exports to programs that are linked today, each as `name@@node`.
fn exports(library: &Path) -> BTreeSet<String> {
    run("nm", &["--dynamic", "--defined-only", "--format=just-symbols"], library)
        .lines()
        // GNU ld adds a symbol for each node. A single @ marks a version for older programs.
        .filter(|name| !name.starts_with("IBVERBS_") && !name.starts_with("RDMACM_"))
        .filter(|name| name.matches('@').count() != 1)
        .map(str::to_owned)
        .collect()
}

/// Returns the values of the entries with this tag in our dynamic section.
fn dynamic_entries(tag: &str) -> BTreeSet<String> {
    run("objdump", &["--private-headers"], &ours())
        .lines()
        .filter_map(|line| Some(line.trim().strip_prefix(tag)?.trim().to_owned()))
        .collect()
}

#[test]
#[ignore = "needs binutils and librdmacm1"]
fn every_stock_symbol_is_exported_in_the_same_node() {
    let stock = stock();
    assert!(stock.contains("ibv_open_device@@IBVERBS_1.1"), "{stock:#?}");
    assert!(stock.contains("rdma_create_id@@RDMACM_1.0"), "{stock:#?}");
    let missing = &stock - &exports(&ours());
    assert!(missing.is_empty(), "these are missing: {missing:#?}");
}

#[test]
#[ignore = "needs binutils and librdmacm1"]
fn nothing_else_is_exported() {
    let mut extra = &exports(&ours()) - &stock();
    extra.retain(|name| !NEWER.contains(&name.as_str()));
    assert!(extra.is_empty(), "the stock libraries lack these: {extra:#?}");
}

#[test]
#[ignore = "needs binutils"]
fn the_soname_is_that_of_libibverbs() {
    assert_eq!(Vec::from_iter(dynamic_entries("SONAME")), ["libibverbs.so.1"]);
}

#[test]
#[ignore = "needs binutils"]
fn only_libc_and_libgcc_are_needed() {
    let mut needed = dynamic_entries("NEEDED");
    // The loader is a part of libc, and provides thread-local storage.
    needed.remove("ld-linux-x86-64.so.2");
    assert_eq!(Vec::from_iter(needed), ["libc.so.6", "libgcc_s.so.1"]);
}

//! Gives the shared library the soname of libibverbs, and its version nodes and librdmacm's.

use std::path::Path;
use std::{env, fs};

/// libibverbs' nodes in rdma-core 44 to 56.1, without their prefix. The loader refuses to start a
/// program that names a node which the library lacks.
const VERBS_NODES: [&str; 13] = [
    "1.0",
    "1.1",
    "1.5",
    "1.6",
    "1.7",
    "1.8",
    "1.9",
    "1.10",
    "1.11",
    "1.12",
    "1.13",
    "1.14",
    "PRIVATE_34",
];

/// librdmacm's nodes in the same releases.
const CM_NODES: [&str; 4] = ["1.0", "1.1", "1.2", "1.3"];

fn main() {
    // The nodes are empty because rustc passes a version script of its own, which takes precedence
    // for every symbol that it lists. `export!` puts each symbol in its node instead. rust-lld, the
    // default linker, accepts the two scripts together, and GNU ld does not.
    let script = Path::new(&env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR")).join("nodes.map");
    let verbs = VERBS_NODES.map(|node| format!("IBVERBS_{node} {{}};\n")).concat();
    let cm = CM_NODES.map(|node| format!("RDMACM_{node} {{}};\n")).concat();
    fs::write(&script, verbs + &cm).expect("cannot write the version script");

    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libibverbs.so.1");
    // An optimised program that links the rlib needs the nodes too, as calls in it may name them.
    println!("cargo::rustc-link-arg=-Wl,--version-script={}", script.display());
    println!("cargo::rerun-if-changed=build.rs");
}

//! Programs that must not compile.
//!
//! A line of a case that ends in `//~ CODE WORDS` must get that error with those words, and no other
//! line may get any. A doc test cannot say so much: stable Rust ignores its error code.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The library as Cargo has just built it, which spares building it again.
fn newest_library(folder: &Path) -> PathBuf {
    let is_ours = |name: &str| name.starts_with("libmthca-") && name.ends_with(".rlib");
    let entries = fs::read_dir(folder).unwrap().flatten();
    let libraries = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_ours));
    libraries.max_by_key(|entry| entry.metadata().unwrap().modified().unwrap()).unwrap().path()
}

fn assert_fails_as_marked(case: &str) {
    let (source, program) = (format!("tests/misuse/cases/{case}.rs"), env::current_exe().unwrap());
    let (built, scratch) = (program.parent().unwrap(), tempfile::tempdir().unwrap());
    let output = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args([&source, "--edition=2024", "--crate-type=lib", "--emit=metadata"])
        .args(["--error-format=short", "--allow=warnings"])
        .arg(format!("--out-dir={}", scratch.path().display()))
        .arg(format!("-Ldependency={}", built.display()))
        .arg(format!("--extern=mthca={}", newest_library(built).display()))
        .output();
    let report = String::from_utf8(output.unwrap().stderr).unwrap();
    let errors: Vec<_> = report.lines().filter(|line| line.starts_with(&source)).collect();

    let text = fs::read_to_string(&source).unwrap();
    let mark = |(number, line)| Some((number, str::split_once(line, "//~ ")?.1.split_once(' ')?));
    let marks: Vec<_> = (1..).zip(text.lines()).filter_map(mark).collect();
    assert!(!marks.is_empty() && errors.len() == marks.len(), "{report}");
    for (number, (code, words)) in marks {
        let parts = [&format!("{source}:{number}:"), &format!("error[{code}]"), words];
        let is_it = |error: &&str| parts.iter().all(|part| error.contains(part));
        assert!(errors.iter().any(is_it), "no {parts:?} in:\n{report}");
    }
}

#[test]
fn a_posted_buffer_cannot_be_touched() {
    assert_fails_as_marked("touching_a_posted_buffer");
}

#[test]
fn remotely_writable_memory_cannot_be_sliced() {
    assert_fails_as_marked("slicing_remotely_writable_memory");
}

#[test]
fn nothing_can_be_sent_before_the_queue_pair_is_ready() {
    assert_fails_as_marked("posting_before_the_queue_pair_is_ready");
}

#[test]
fn only_a_reliable_connection_can_read() {
    assert_fails_as_marked("reading_on_an_unreliable_transport");
}

#[test]
fn a_queue_cannot_be_shared_between_threads() {
    assert_fails_as_marked("sharing_a_queue_between_threads");
}

#[test]
fn a_sealed_trait_gives_nothing_away() {
    assert_fails_as_marked("reaching_behind_a_sealed_trait");
}

//! Tests of what installing the command relies on: finding the library, and writing the manuals.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::process::mthca;

fn touch(file: &Path) {
    fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, "")).unwrap();
}

#[test]
fn a_missing_library_has_a_remedy_for_each_way_of_installing() {
    for (folder, marker, remedy, library) in [
        ("debug", "debug/.cargo-lock", "`cargo build -p mthca-compat`", "debug"),
        ("release", "release/.cargo-lock", "`cargo build --release -p mthca-compat`", "release"),
        ("bin", ".crates.toml", "no library, so run `packaging/install /", "lib/mthca"),
        ("bin", "bin/other", "; run `packaging/install /", "lib/mthca"),
        ("copied", "copied/other", "put that beside this command", "copied"),
    ] {
        // The command finds its place through a symbolic link, so this needs a hard one.
        let prefix = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let command = prefix.path().join(folder).join("mthca");
        touch(&prefix.path().join(marker));
        fs::create_dir_all(prefix.path().join(folder)).unwrap();
        fs::hard_link(env!("CARGO_BIN_EXE_mthca"), &command).unwrap();
        let run = || {
            let script = r#"readlink "${LD_LIBRARY_PATH%%:*}/libibverbs.so.1""#;
            let mut run = Command::new(&command);
            run.env_remove("MTHCA_LIBRARY").env_remove("MTHCA_DEVICE");
            run.args(["run", "--", "sh", "-c", script]).output().unwrap()
        };
        let refused = run();
        let stderr = String::from_utf8_lossy(&refused.stderr);
        assert!(refused.status.code() == Some(1) && stderr.contains(remedy), "{stderr}");

        let library = prefix.path().join(library).join("libmthca_compat.so");
        touch(&library);
        let found = String::from_utf8(run().stdout).unwrap();
        assert_eq!(Path::new(found.trim_end()), fs::canonicalize(library).unwrap());
    }
}

#[test]
fn manuals_and_completions_have_the_subcommands_and_their_options() {
    let share = tempfile::tempdir().unwrap();
    assert!(mthca("list").env("MTHCA_WRITE_MANUALS", share.path()).status().unwrap().success());
    for (file, text) in [
        ("man/man1/mthca.1", r"mthca\-selftest(1)"),
        ("man/man1/mthca-bind.1", r"\-\-dry\-run"),
        ("bash-completion/completions/mthca", "--dry-run"),
        ("zsh/site-functions/_mthca", "--dry-run"),
        ("fish/vendor_completions.d/mthca.fish", "-l dry-run"),
    ] {
        assert!(fs::read_to_string(share.path().join(file)).unwrap().contains(text), "{file}");
    }
    let refused = mthca("list").env("MTHCA_WRITE_MANUALS", "/dev/null").output().unwrap();
    assert!(refused.stderr.starts_with(b"mthca: cannot write the manuals in /dev/null"));
}

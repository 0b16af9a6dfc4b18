//! Finding `libmthca_compat.so`, and saying how to get it if it is missing.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use crate::Result;

const FILE_NAME: &str = "libmthca_compat.so";
/// Where `packaging/install` puts the library, under the prefix whose `bin` has the command.
const INSTALLED_IN: &str = "lib/mthca";

/// The library's absolute path.
pub fn find() -> Result<PathBuf> {
    if let Some(named) = env::var_os("MTHCA_LIBRARY").filter(|path| !path.is_empty()) {
        let named = Path::new(&named);
        return readable(named).map_err(|error| {
            let named = named.display();
            format!("MTHCA_LIBRARY names {named}, which cannot be used: {error}").into()
        });
    }
    let command = env::current_exe()?;
    let folder = command.parent().unwrap_or(&command);
    let prefix = folder.parent().unwrap_or(folder);
    let places = [folder.to_owned(), prefix.join(INSTALLED_IN)];
    let Some(path) = places.iter().map(|place| place.join(FILE_NAME)).find(|path| path.exists())
    else {
        let [beside, installed] = places.each_ref().map(|place| place.display());
        let remedy = remedy(folder, prefix);
        return Err(format!("{FILE_NAME} is in neither {beside} nor {installed}; {remedy}").into());
    };
    readable(&path)
        .map_err(|error| format!("cannot use the library {}: {error}", path.display()).into())
}

/// The loader would pass over a file that it cannot read, and load the system's library.
fn readable(path: &Path) -> io::Result<PathBuf> {
    match fs::metadata(path)?.is_file() {
        true => File::open(path).and_then(|_| fs::canonicalize(path)),
        false => Err(io::Error::other("it is not a file")),
    }
}

/// Says how to get the library for a command in `folder`, whose parent is `prefix`.
fn remedy(folder: &Path, prefix: &Path) -> String {
    let install = format!("run `packaging/install {}` in a clone of mthca", prefix.display());
    // Cargo keeps `.cargo-lock` beside what it builds, and `.crates.toml` above what it installs.
    if folder.join(".cargo-lock").exists() {
        let profile = if folder.ends_with("debug") { "" } else { " --release" };
        format!("`cargo build{profile} -p mthca-compat` builds it")
    } else if prefix.join(".crates.toml").exists() {
        format!("`cargo install` installs no library, so {install}")
    } else if folder == Path::new("/usr/bin") {
        "it is part of the package mthca, so install that again".into()
    } else if folder.ends_with("bin") {
        install
    } else {
        format!(
            "`cargo build --release` in a clone of mthca builds target/release/{FILE_NAME}; put \
             that beside this command, or name it in MTHCA_LIBRARY"
        )
    }
}

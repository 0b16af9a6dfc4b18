//! Making a program load `libmthca_compat.so` as libibverbs and as librdmacm.

use std::env;
use std::ffi::OsString;
use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use tempfile::TempDir;

use super::lookup;
use crate::Result;

/// The names by which programs ask for the library. The loader sees that both lead to one file, and
/// maps it once.
const SONAMES: [&str; 2] = ["libibverbs.so.1", "librdmacm.so.1"];
const SEARCH_PATH: &str = "LD_LIBRARY_PATH";
/// The characters that split an entry of `LD_LIBRARY_PATH`, or start a substitution in it.
const SPECIAL_TO_LOADER: [char; 3] = [':', ';', '$'];

/// A private temporary directory with links to the library. Dropping it removes the directory.
pub struct LibraryFolder {
    path: String,
    _directory: TempDir,
}

impl LibraryFolder {
    pub fn create() -> Result<Self> {
        let library = lookup::find()?;
        let mut builder = tempfile::Builder::new();
        let directory = (builder.prefix("mthca-").permissions(Permissions::from_mode(0o700)))
            .tempdir()
            .map_err(|error| format!("cannot make a directory in TMPDIR: {error}"))?;
        // With such a path the loader would pass over the link, and load the system's library.
        let path = directory.path().to_str().filter(|path| !path.contains(SPECIAL_TO_LOADER));
        let path = path.ok_or("the path in TMPDIR must be UTF-8, and have no `:`, `;` or `$`")?;
        for name in SONAMES {
            symlink(&library, directory.path().join(name))
                .map_err(|error| format!("cannot make a link in {path}: {error}"))?;
        }
        Ok(Self { path: path.to_owned(), _directory: directory })
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    /// Makes this the first directory in which `command` looks for libraries.
    pub fn put_first_for(&self, command: &mut Command) {
        let mut directories = OsString::from(&self.path);
        // An empty entry would stand for the current directory.
        if let Some(others) = env::var_os(SEARCH_PATH).filter(|others| !others.is_empty()) {
            directories.extend([":".into(), others]);
        }
        command.env(SEARCH_PATH, directories);
    }
}

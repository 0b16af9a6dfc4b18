//! Finding `libmthca_compat.so`, and making a program load it as libibverbs.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;
use std::{env, io};

use tempfile::TempDir;

use crate::Result;

const FILE_NAME: &str = "libmthca_compat.so";
/// The name by which programs ask for the library.
const SONAME: &str = "libibverbs.so.1";
const SEARCH_PATH: &str = "LD_LIBRARY_PATH";
/// The characters that split an entry of `LD_LIBRARY_PATH`, or start a substitution in it.
const SPECIAL_TO_LOADER: [char; 3] = [':', ';', '$'];

/// A private temporary directory with a link to the library. Dropping it removes the directory.
pub struct LibraryFolder {
    path: String,
    _directory: TempDir,
}

impl LibraryFolder {
    pub fn create() -> Result<Self> {
        let library = find()?;
        let mut builder = tempfile::Builder::new();
        let directory = (builder.prefix("mthca-").permissions(Permissions::from_mode(0o700)))
            .tempdir()
            .map_err(|error| format!("cannot make a directory in TMPDIR: {error}"))?;
        // With such a path the loader would pass over the link, and load the system's library.
        let path = directory.path().to_str().filter(|path| !path.contains(SPECIAL_TO_LOADER));
        let path = path.ok_or("the path in TMPDIR must be UTF-8, and have no `:`, `;` or `$`")?;
        symlink(library, directory.path().join(SONAME))
            .map_err(|error| format!("cannot make a link in {path}: {error}"))?;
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

/// The library's absolute path.
fn find() -> Result<PathBuf> {
    let path = match env::var_os("MTHCA_LIBRARY").filter(|path| !path.is_empty()) {
        Some(path) => path.into(),
        None => env::current_exe()?.with_file_name(FILE_NAME),
    };
    // The loader would pass over a file that it cannot read, and load the system's library.
    let readable = || match fs::metadata(&path)?.is_file() {
        true => File::open(&path).and_then(|_| fs::canonicalize(&path)),
        false => Err(io::Error::other("it is not a file")),
    };
    readable().map_err(|error| {
        let remedy = format!(
            "`cargo build --release` in mthca's source builds target/release/{FILE_NAME}; put that \
             beside this command, or name it in MTHCA_LIBRARY"
        );
        format!("cannot use the library {}: {error}; {remedy}", path.display()).into()
    })
}

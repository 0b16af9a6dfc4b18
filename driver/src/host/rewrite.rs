//! Changing several configuration files, so that either all of them change or none does.

use std::fmt;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::{self, Command};

use super::Host;

#[derive(Clone, Debug)]
pub(super) struct Rewrite {
    pub host: Host,
    pub changes: Vec<FileChange>,
}

/// A file's text before and after. `None` means that the file does not exist.
#[derive(Clone, Debug)]
pub(super) struct FileChange {
    pub file: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

impl Rewrite {
    /// Makes the changes. After a failure, the caller must [`undo`](Self::undo) them.
    pub fn apply(&self) -> io::Result<()> {
        self.replace_all(|change| (&change.old, &change.new))
    }

    /// Takes back those changes that have been made.
    pub fn undo(&self) -> io::Result<()> {
        self.replace_all(|change| (&change.new, &change.old))
    }

    fn replace_all(
        &self,
        direction: fn(&FileChange) -> (&Option<String>, &Option<String>),
    ) -> io::Result<()> {
        for change in &self.changes {
            let (from, to) = direction(change);
            self.replace(&change.file, from, to).map_err(|cause| {
                io::Error::new(cause.kind(), format!("{}: {cause}", change.file))
            })?;
        }
        // udevd notices changed rules by itself, but only every few seconds, and an old rule could
        // give the card to its old owner meanwhile. The call fails harmlessly if udevd is not running.
        let _ = Command::new(self.host.path("bin/udevadm")).args(["control", "--reload"]).output();
        Ok(())
    }

    fn replace(&self, file: &str, from: &Option<String>, to: &Option<String>) -> io::Result<()> {
        let path = self.host.path(file);
        let found = match fs::read_to_string(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => None,
            other => Some(other?),
        };
        if found == *to {
            return Ok(());
        }
        if found != *from {
            return Err(io::Error::other("something else has changed it meanwhile"));
        }
        let Some(text) = to else { return fs::remove_file(path) };
        // A crash must not leave half a rule. Neither udev nor PAM reads a file with this ending.
        let draft = path.with_added_extension(format!("{}.new", process::id()));
        let mut output = File::create_new(&draft)?;
        (output.set_permissions(Permissions::from_mode(0o644)))
            .and_then(|()| output.write_all(text.as_bytes()))
            .and_then(|()| output.sync_all())
            .and_then(|()| fs::rename(&draft, path))
            .inspect_err(|_| drop(fs::remove_file(&draft)))
    }
}

impl fmt::Display for Rewrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let changes = self.changes.iter().map(|FileChange { file, new, .. }| {
            format!("{} {file}", if new.is_some() { "write" } else { "remove" })
        });
        f.write_str(&Vec::from_iter(changes).join(" and "))
    }
}

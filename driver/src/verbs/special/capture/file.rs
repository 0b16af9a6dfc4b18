//! Opens a capture's file, so that nobody but its owner reads it and no other card writes it.

use std::fs::{File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::thread;
use std::time::Duration;

/// MADs carry M_Keys and the private data of connections.
const OWNER_ONLY: u32 = 0o600;
/// A card that has just failed lets go of its file a moment later, so a lock is tried for a second.
const LOCK_ATTEMPTS: u32 = 50;
const LOCK_INTERVAL: Duration = Duration::from_millis(20);

/// Opens a regular file, a FIFO or a character device for writes that append, and that do not wait
/// for a reader.
pub fn open(path: &Path) -> io::Result<File> {
    // On Linux, a FIFO that is also opened for reading needs no other reader yet (fifo(7)).
    let file = File::options()
        .read(true)
        .append(true)
        .create(true)
        .mode(OWNER_ONLY)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)?;
    let metadata = file.metadata()?;
    if metadata.file_type().is_char_device() {
        return Ok(file);
    }
    if !metadata.is_file() && !metadata.file_type().is_fifo() {
        return Err(io::Error::new(ErrorKind::InvalidInput, "it is neither a file nor a FIFO"));
    }
    if metadata.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::new(ErrorKind::PermissionDenied, "it belongs to another user"));
    }
    // The lock comes first, so that a capture which is under way is left as it is.
    lock(&file)?;
    file.set_permissions(Permissions::from_mode(OWNER_ONLY))?;
    if metadata.is_file() {
        file.set_len(0)?;
    }
    Ok(file)
}

fn lock(file: &File) -> io::Result<()> {
    for _ in 0..LOCK_ATTEMPTS {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => thread::sleep(LOCK_INTERVAL),
            // A file system that has no locks can still hold a capture.
            Ok(()) | Err(TryLockError::Error(_)) => return Ok(()),
        }
    }
    Err(io::Error::new(ErrorKind::ResourceBusy, "another card's capture is being written to it"))
}

//! Reading a device's folder in sysfs.

use std::path::Path;
use std::{fs, io};

/// Its `vendor` or `device`. These come from here because opening a device resets it.
pub fn read_id(device: &Path, name: &str) -> io::Result<u16> {
    let text = fs::read_to_string(device.join(name))?;
    u16::from_str_radix(text.trim().trim_start_matches("0x"), 16).map_err(io::Error::other)
}

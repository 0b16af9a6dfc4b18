//! Typed access to configuration space.

use std::io;
use std::ops::Range;

use mthca_abi::card::pci::config;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Platform;
use crate::error::{Error, Result};

/// No more capabilities fit, so a longer list has a loop.
const MAX_CAPABILITIES: usize = 48;
const FIRST_CAPABILITY: u16 = 0x40;

pub fn read<T: FromBytes + IntoBytes>(platform: &dyn Platform, offset: u16) -> Result<T> {
    let mut value = T::new_zeroed();
    platform
        .read_config(offset, value.as_mut_bytes())
        .map_err(Error::system("read the card's configuration space"))?;
    Ok(value)
}

pub fn write(
    platform: &dyn Platform,
    offset: u16,
    value: impl IntoBytes + Immutable,
) -> Result<()> {
    platform
        .write_config(offset, value.as_bytes())
        .map_err(Error::system("write the card's configuration space"))
}

/// Where the capability `id` starts, if the card has it.
pub fn find_capability(platform: &dyn Platform, id: u8) -> Result<Option<u16>> {
    walk_capabilities(id, |offset, bytes| platform.read_config(offset, bytes))
        .map_err(Error::system("read the card's capabilities"))
}

pub(super) fn walk_capabilities(
    id: u8,
    read: impl Fn(u16, &mut [u8]) -> io::Result<()>,
) -> io::Result<Option<u16>> {
    let mut next = [0];
    read(config::CAPABILITIES, &mut next)?;
    let mut header = [0, next[0]];
    for _ in 0..MAX_CAPABILITIES {
        let offset = u16::from(header[1] & !3);
        if offset < FIRST_CAPABILITY || config::CHIP_WINDOW.contains(&offset) {
            break;
        }
        read(offset, &mut header)?;
        if header[0] == id {
            return Ok(Some(offset));
        }
    }
    Ok(None)
}

/// The bus addresses of the card's three 64-bit BARs.
pub fn bar_windows(platform: &dyn Platform) -> Result<Vec<Range<u64>>> {
    const FLAG_BITS: u64 = 0xf;
    let window = |bar: u8| {
        let [low, high]: [u32; 2] = read(platform, config::BAR0 + 4 * u16::from(bar))?;
        let start = (u64::from(high) << 32 | u64::from(low)) & !FLAG_BITS;
        Ok(start..start.saturating_add(platform.bar_len(bar)))
    };
    [0, 2, 4].into_iter().map(window).collect()
}

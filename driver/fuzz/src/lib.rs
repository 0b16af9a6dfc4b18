//! Entry points that take arbitrary bytes, and panic if the driver or the simulator mishandles
//! them.
//!
//! `cargo test` feeds them seeded noise, and `cargo fuzz` has a target for each. Each call starts
//! from nothing, so its input replays it.

mod input;
mod registers;
mod switch;
#[cfg(test)]
mod tests;
mod vfio_user;
mod wire;

use mthca::transfer::{Descriptor, DescriptorError};

pub use self::registers::registers;
pub use self::switch::switch;
pub use self::vfio_user::vfio_user;
pub use self::wire::{mad, packet};

/// Checks that `bytes` are either refused for the right cause, or are exactly the byte form of a
/// descriptor. Returns 1 for a descriptor and 0 for a refusal.
pub fn descriptor(bytes: &[u8]) -> usize {
    match Descriptor::from_bytes(bytes) {
        Ok(found) => {
            assert_eq!(found.to_bytes(), bytes);
            assert!(found.is_readable() || found.is_writable());
            assert!(found.remote().address.checked_add(found.len()).is_some());
            return 1;
        }
        Err(DescriptorError::UnknownVersion(version)) => {
            assert!(version == bytes[0] && version != 1)
        }
        Err(DescriptorError::Truncated { len }) => assert!(len == bytes.len() && len < 24),
        Err(DescriptorError::Oversized { len }) => assert!(len == bytes.len() && len > 24),
        Err(_) => assert_eq!((bytes.len(), bytes[0]), (24, 1)),
    }
    0
}

/// Defines the `main` of a fuzz target. Built without `cargo fuzz`, it replays the files that it is
/// given.
#[macro_export]
macro_rules! target {
    ($entry:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
            $crate::$entry(bytes);
        });

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            let mut paths = std::env::args_os().skip(1);
            paths.try_for_each(|path| std::fs::read(path).map(|bytes| _ = $crate::$entry(&bytes)))
        }
    };
}

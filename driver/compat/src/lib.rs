//! A shared library that takes the place of libibverbs, so that programs built on Debian 12 and 13
//! run unmodified on the mthca driver.
//!
//! Its interface is the C ABI. The Rust items are public only so that this crate's tests can call
//! them, and they may change in any release.

// Nearly every function here takes pointers from C.
#![allow(unsafe_code)]

pub mod abi;
pub mod export;
pub mod names;
mod private;
pub mod rate;
pub mod sysfs;
pub mod unsupported;

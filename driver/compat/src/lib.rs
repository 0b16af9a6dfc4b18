//! A shared library that takes the place of libibverbs and librdmacm, so that programs built on Debian 12 and 13
//! run unmodified on the mthca driver.
//!
//! Its interface is the C ABI. The Rust items are public only so that this crate's tests can call
//! them, and they may change in any release.

// Nearly every function here takes pointers from C.
#![allow(unsafe_code)]

pub mod abi;
pub mod address;
pub mod addrinfo;
pub mod async_events;
mod card;
pub mod channel;
pub mod cm;
pub mod context;
pub mod cq;
mod errors;
mod event_queue;
pub mod export;
pub mod memory;
pub mod names;
mod objects;
mod poll;
mod post;
mod private;
pub mod qp;
pub mod query;
pub mod rate;
pub mod rsocket;
pub mod srq;
pub mod sysfs;
pub mod unsupported;
mod window;

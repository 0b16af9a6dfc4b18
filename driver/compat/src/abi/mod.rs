//! The structures and constants of `<infiniband/verbs.h>` and `<rdma/rdma_cma.h>` on x86-64, under
//! their C names.
//!
//! They serve programs built against rdma-core 44 to 56.1. C may pass any value for an enum, so
//! enums are plain integers here. `Default` gives each structure with all its fields zero.

// The manual pages of libibverbs and librdmacm describe each field and constant.
#![allow(non_camel_case_types, non_snake_case, missing_docs)]

mod address;
mod cm;
mod completion;
mod context;
mod declare;
mod device;
mod event;
mod extended;
#[cfg(test)]
mod header_check;
mod memory;
mod port;
mod queue;
mod request;

pub use self::address::*;
pub use self::cm::*;
pub use self::completion::*;
pub use self::context::*;
pub use self::device::*;
pub use self::event::*;
pub use self::extended::*;
pub use self::memory::*;
pub use self::port::*;
pub use self::queue::*;
pub use self::request::*;

/// A 16-bit integer in network byte order.
pub type be16 = u16;
/// A 32-bit integer in network byte order.
pub type be32 = u32;
/// A 64-bit integer in network byte order.
pub type be64 = u64;

/// The space of a `pthread_mutex_t`. Zeros are an unlocked mutex.
pub type pthread_mutex_t = [u64; 5];
/// The space of a `pthread_cond_t`. Zeros are a condition variable with no waiter.
pub type pthread_cond_t = [u64; 6];

//! The verbs and librdmacm through their C functions, on simulated cards. The library has one
//! card for each process, so each test runs in a child process.

#![allow(unsafe_code)]

mod cm;
mod failures;
mod lifetimes;
mod lists;
mod process;
mod rig;
mod threads;
mod windows;

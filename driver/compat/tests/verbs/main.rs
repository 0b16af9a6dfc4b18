//! The verbs through their C functions, on simulated cards: what a comparison with Linux's driver
//! cannot judge. The library has one card for each process, so each test runs in a child process.

#![allow(unsafe_code)]

mod failures;
mod lifetimes;
mod process;
mod rig;
mod threads;
mod windows;

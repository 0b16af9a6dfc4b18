//! The firmware commands of InfiniHost cards, and the protocol that carries them.
//!
//! Each command is a type in [`commands`] that knows its opcode, parameters and reply. A
//! [`Channel`] runs them through the card's command register, which it reaches through a [`Bus`].
//!
//! This crate is a part of `mthca`, which is the one for applications to use. Apart from the two
//! error types that `mthca` passes on, any release may change it.

#![forbid(unsafe_code)]

mod channel;
pub mod commands;
mod error;
mod request;

pub use channel::{Bus, COMMAND_DEADLINE, Channel, REGISTER_DEADLINE, Token};
pub use error::{CommandError, Failure};
pub use request::{Command, Immediate, InMailbox, Reply, Request};

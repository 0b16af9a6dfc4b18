//! Layouts of everything that an InfiniHost card or an InfiniBand link reads and writes.
//!
//! Multi-byte fields are big-endian and have no alignment, so any byte slice of the right length
//! can be viewed as one of these types. Codes are open enums: a value that the card or a peer
//! made up is still a valid value.
//!
//! This crate is a part of `mthca`, which is the one for applications to use. Apart from the codes
//! of `Opcode` and `Status`, which `mthca-sim` passes on, any release may change it.

#![no_std]
#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "most fields and codes are explained by their names")]

#[macro_use]
mod layout;

pub mod card;
pub mod wire;

//! A switch whose cards are in other processes, with a Unix socket as each card's cable.
//!
//! Each process has a fabric of its own. The switch's fabric has the switch and one card for the
//! subnet manager. Every other fabric has one card, whose port 1 leads to the socket. So a card
//! reaches its process's private memory, and a doorbell is a function call.
//!
//! No write to a socket blocks, and one thread in each process does all the reading. Two full
//! sockets therefore cannot deadlock.

mod cable;
mod frame;
mod plug;
mod process;
mod reader;
mod server;
mod switchboard;

pub(super) use self::cable::SocketCables;
pub use self::plug::PlugError;
pub(super) use self::reader::ReaderThread;
pub use self::server::{ProcessViolation, SwitchOptions, SwitchServer};

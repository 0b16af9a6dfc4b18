//! librdmacm. Both ends are on one card, unless a test needs a peer that dies.

mod connections;
mod datagrams;
mod failures;
mod steps;

//! The mthca command.

fn main() {}

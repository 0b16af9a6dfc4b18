//! Printing that goes on when nobody reads it, for commands whose work or verdict still matters.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

/// Prints a line of a report.
pub fn say(line: impl Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

/// Prints a line to stderr. If that fails, there is nowhere to say so.
pub fn remark(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

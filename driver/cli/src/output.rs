//! Helpers for printing lines, for text that cannot be trusted, and for merging JSON objects.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use serde_json::Value;

/// Prints a line to stdout, and ignores a closed pipe. It is for commands whose work or exit code
/// matters even if nobody reads their output.
pub fn say(line: impl Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

/// Prints a line to stderr. A failure is ignored, as there is nowhere to report it.
pub fn remark(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Whether a terminal would act on a character, or reorder the text around it, and not show it.
fn is_hidden(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn replace_hidden(text: &str, by: impl Fn(char) -> String) -> String {
    text.chars().map(|one| if is_hidden(one) { by(one) } else { one.into() }).collect()
}

/// Text from an application or from the fabric, with such characters spelt out, as in `\u{1b}`.
pub fn printable(text: &str) -> String {
    replace_hidden(text, |hidden| hidden.escape_default().to_string())
}

/// One line of JSON in which such characters are escaped. JSON itself demands that only of some.
pub fn printable_json(value: &Value) -> String {
    replace_hidden(&value.to_string(), |hidden| format!("\\u{:04x}", u32::from(hidden)))
}

/// Adds the keys of the object `second` to the object `first`.
pub fn merge(mut first: Value, second: Value) -> Value {
    if let (Some(keys), Value::Object(more)) = (first.as_object_mut(), second) {
        keys.extend(more);
    }
    first
}

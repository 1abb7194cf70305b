//! From bytes to text.

use std::borrow::Cow;

use super::FileError;

/// UTF-8, unless a byte order mark says otherwise. Whatever matters here is ASCII, so a comment in a legacy encoding
/// does no harm.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, FileError> {
    let (mut text, ..) = encoding_rs::UTF_8.decode(bytes);
    // Files that were joined with `cat` keep their marks in the middle, and old Windows tools end a file with Ctrl-Z.
    // A large file that has none of this is not copied.
    if ['\u{feff}', '\r', '\u{1a}'].into_iter().any(|odd| text.contains(odd)) {
        let lines =
            text.trim_end_matches('\u{1a}').split("\r\n").map(|line| line.replace('\u{feff}', "").replace('\r', "\n"));
        let mut joined = String::from_iter(lines.map(|line| line + "\n"));
        joined.pop();
        text = joined.into();
    }
    // The parser would take a NUL for the end, and miss what follows.
    match text.split_once('\0') {
        Some((before, _)) => Err(FileError::at(before.matches('\n').count() + 1, "this is not a text file")),
        None => Ok(text),
    }
}

//! From bytes to text.

use super::FileError;

/// UTF-8, unless a byte order mark says otherwise. Whatever matters here is ASCII, so a comment in a legacy encoding
/// does no harm.
pub fn decode(bytes: &[u8]) -> Result<String, FileError> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // Files that were joined with `cat` keep their marks in the middle, and old Windows tools end a file with Ctrl-Z.
    let text = text.trim_end_matches('\u{1a}').replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n");
    // The parser would take a NUL for the end, and miss what follows.
    match text.split_once('\0') {
        Some((before, _)) => Err(FileError::at(before.matches('\n').count() + 1, "this is not a text file")),
        None => Ok(text),
    }
}

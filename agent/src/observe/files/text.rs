//! From bytes to text: byte order marks, UTF-16, and every kind of line ending.

use super::FileError;

/// By the first bytes of a file.
pub fn is_utf16(start: &[u8]) -> bool {
    matches!(start, [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [1..=255, 0, ..] | [0, 1..=255, ..])
}

pub fn decode(bytes: &[u8]) -> Result<String, FileError> {
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(bytes, u16::from_be_bytes)?,
        // Whatever matters here is ASCII, so a comment in a legacy encoding does no harm.
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    // Files that were joined with `cat` keep their marks in the middle.
    let text = text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n");
    // Old Windows tools end a file with Ctrl-Z.
    let text = text.trim_end_matches('\u{1a}');
    // The parser would take a NUL for the end, and miss what follows.
    match text.find('\0') {
        Some(at) => Err(FileError::at(line_at(&text[..at]), "this is not a text file")),
        None => Ok(text.to_owned()),
    }
}

fn line_at(before: &str) -> usize {
    before.matches('\n').count() + 1
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, FileError> {
    let (pairs, rest) = bytes.as_chunks();
    let text: String = char::decode_utf16(pairs.iter().copied().map(unit))
        .map(|decoded| decoded.unwrap_or(char::REPLACEMENT_CHARACTER))
        .collect();
    if rest.is_empty() { Ok(text) } else { Err(FileError::at(line_at(&text), "the UTF-16 text is cut short")) }
}

//! Reading YAML and JSON as kubectl does, with errors that quote nothing of the file.

use serde_saphyr::{DuplicateKeyPolicy, Error, NonFiniteFloatPolicy, Options, budget::BudgetBreach};

pub use super::node::Node;
use super::{
    FileError,
    json::Json,
    node::{DEEPEST, MOST_VALUES, TOO_DEEP, TOO_MANY_VALUES},
};

/// The documents of a YAML or JSON file, without the empty ones.
pub fn parse(bytes: &[u8]) -> Result<Vec<Node>, FileError> {
    let text = super::text::decode(bytes)?;
    checked(Json::recognise(&text).map_or_else(|| as_yaml(&text), Json::whole)?)
}

/// The same, but that a long list in JSON comes as several shorter ones, so that it is never held whole.
pub fn parse_in_parts(bytes: &[u8], mut take: impl FnMut(Vec<Node>) -> Result<(), FileError>) -> Result<(), FileError> {
    let text = super::text::decode(bytes)?;
    match Json::recognise(&text) {
        Some(json) => json.in_parts(|documents| take(checked(documents)?)),
        None => take(checked(as_yaml(&text)?)?),
    }
}

fn as_yaml(text: &str) -> Result<Vec<Node>, FileError> {
    serde_saphyr::from_str_multiple_with_options(text, options()).map_err(|error| explain(&error, text))
}

fn checked(mut documents: Vec<Node>) -> Result<Vec<Node>, FileError> {
    for document in &documents {
        document.try_each_key(refuse_odd_spaces)?;
        refuse_odd_spaces(document)?;
    }
    documents.retain(|document| !document.is_null());
    Ok(documents)
}

fn options() -> Options {
    serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_nodes: MOST_VALUES,
            max_depth: DEEPEST,
            max_events: usize::MAX,
            max_documents: usize::MAX,
            max_merge_keys: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        strict_booleans: true,
        ignore_binary_tag_for_string: true,
        leading_zero_numbers_as_strings: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        with_snippet: false,
    }
}

/// A key with an odd space parses, and is then silently another key than was meant.
fn refuse_odd_spaces(key: &Node) -> Result<(), FileError> {
    match key.exact_text().unwrap_or_default().chars().filter(|c| c.is_whitespace()).find_map(look_alike) {
        Some(name) => Err(key.fault(format!("not valid YAML or JSON: {name}"))),
        None => Ok(()),
    }
}

/// A character that comes with text from a web page or a chat, and what to do about it.
fn look_alike(c: char) -> Option<String> {
    let (name, instead) = match c {
        '\u{a0}' | '\u{202f}' => ("a no-break space", "a plain space"),
        '\u{2000}'..='\u{200a}' | '\u{3000}' => ("a typographic space", "a plain space"),
        '\u{200b}' | '\u{2060}' => ("a zero-width space", "nothing"),
        '\u{2018}' | '\u{2019}' | '\u{201c}' | '\u{201d}' => ("a curly quote", "a straight one"),
        '\u{2013}' | '\u{2014}' => ("a long dash", "a hyphen"),
        _ => return None,
    };
    Some(format!("there is {name} (U+{:04X}); put {instead} in its place", u32::from(c)))
}

fn explain(error: &Error, text: &str) -> FileError {
    let line = error.location().map_or(1, |location| location.line() as usize);
    let problem = match error {
        Error::AliasError { error, .. } if matches!(**error, Error::Budget { .. }) => return explain(error, text),
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => return FileError::at(line, TOO_DEEP),
        Error::Budget { breach: BudgetBreach::Nodes { .. }, .. } => {
            return FileError::at(line, TOO_MANY_VALUES);
        }
        Error::Budget { .. } | Error::AliasError { .. } | Error::AliasReplayLimitExceeded { .. } => {
            return FileError::at(line, "aliases expand to too much");
        }
        // The parser's messages are fixed, but for a single character.
        Error::ExternalMessage { msg, .. } => msg,
        Error::UnknownAnchor { .. } => "an alias refers to no complete value",
        _ => "it cannot be read here",
    };
    // The parser may stumble a few lines from the character that is to blame.
    let near = text.lines().zip(1usize..).take(line + 1).skip(line.saturating_sub(4));
    let (line, problem) =
        near.filter_map(|(text, line)| Some((line, pasted_character(text)?))).last().unwrap_or((line, problem.into()));
    FileError::at(line, format!("not valid YAML or JSON: {problem}"))
}

/// What a line has that YAML does not allow, and that people do not see.
fn pasted_character(line: &str) -> Option<String> {
    if let Some(control) = line.chars().find(|c| c.is_control() && *c != '\t') {
        return Some(format!("there is a control character (U+{:04X})", u32::from(control)));
    }
    match line.split(" #").next().unwrap_or_default() {
        text if text.trim_start().starts_with('#') => None,
        text if text.starts_with("```") => {
            Some("there is a Markdown fence of backticks (```); remove that line".into())
        }
        text if text.trim_start_matches(' ').starts_with('\t') => {
            Some("there is a tab (U+0009) in the indentation; use spaces".into())
        }
        text => text.chars().find_map(look_alike),
    }
}

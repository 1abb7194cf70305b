//! Reading YAML as kubectl does. Its parser and this one are both ports of libyaml, which accepts
//! more than the YAML 1.2 standard.

pub use super::node::Node;
use super::{
    FileError, json,
    libyaml::{Parser, SyntaxError, YamlEvent},
    tree::TreeBuilder,
};

/// The documents of a YAML or JSON file, without the empty ones.
pub fn parse(bytes: &[u8]) -> Result<Vec<Node>, FileError> {
    let text = super::text::decode(bytes)?;
    // YAML in flow style starts as JSON does.
    json::parse(&text).unwrap_or_else(|| parse_yaml(&text))
}

fn parse_yaml(text: &str) -> Result<Vec<Node>, FileError> {
    let (mut parser, mut tree) = (Parser::new(text), TreeBuilder::default());
    loop {
        let (event, line) = parser.next_event().map_err(|error| explain(&error, text))?;
        match event {
            YamlEvent::Start(kind, anchor) => tree.start(kind, line, anchor)?,
            YamlEvent::End => tree.end()?,
            YamlEvent::Alias(anchor) => tree.alias(&anchor, line)?,
            YamlEvent::Scalar { text, is_plain, anchor } => {
                // A key with an odd space would parse, and then silently be another key than was meant.
                let mut spaces = text.chars().filter(|c| is_plain && tree.expects_a_key() && c.is_whitespace());
                if let Some(name) = spaces.find_map(look_alike) {
                    return Err(FileError::at(line, format!("not valid YAML or JSON: {name}")));
                }
                tree.scalar(&text, !is_plain, line, anchor)?;
            }
            YamlEvent::Boundary => {}
            YamlEvent::StreamEnd => return Ok(tree.documents),
        }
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

fn explain(error: &SyntaxError, text: &str) -> FileError {
    let numbered = || text.lines().zip(1usize..);
    let fault = |line, cause: &str| FileError::at(line, format!("not valid YAML or JSON: {cause}"));
    let Some(line) = error.line else {
        let control =
            numbered().find_map(|(text, line)| Some((line, text.chars().find(|c| c.is_control() && *c != '\t')?)));
        return control.map_or(fault(1, &error.problem), |(line, c)| {
            fault(line, &format!("there is a control character (U+{:04X})", u32::from(c)))
        });
    };
    let first = error.context_line.unwrap_or(line).max(line.saturating_sub(3)).min(line.saturating_sub(1));
    let suspect = |(text, line): (&str, usize)| match text.split(" #").next().unwrap_or_default() {
        text if text.trim_start().starts_with('#') => None,
        text if text.starts_with("```") => {
            Some(fault(line, "there is a Markdown fence of backticks (```); remove that line"))
        }
        text if text.trim_start_matches(' ').starts_with('\t') => {
            Some(fault(line, "there is a tab (U+0009) in the indentation; use spaces"))
        }
        text => Some(fault(line, &text.chars().find_map(look_alike)?)),
    };
    let near = numbered().take(line).skip(first.saturating_sub(1));
    near.filter_map(suspect).last().unwrap_or_else(|| fault(line, &error.problem))
}

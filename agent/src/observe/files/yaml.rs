//! A YAML or JSON tree that remembers its line numbers, and that refuses to grow without bound.

use std::{collections::HashMap, rc::Rc};

use saphyr_parser::{Event, Parser, ScalarStyle};
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

use super::FileError;

const DEEPEST: usize = 100;
const MOST_NODES: usize = 8_000_000;
/// Nodes, and every 16 bytes of text, that aliases may add.
const MOST_ALIASED: usize = 1_000_000;

#[derive(Clone, Debug)]
pub struct Node {
    pub line: usize,
    content: Content,
}

#[derive(Clone, Debug)]
enum Content {
    Null,
    Text {
        text: Rc<str>,
        quoted: bool,
    },
    List(Rc<[Node]>),
    /// Keys and values in turn.
    Map(Rc<[Node]>),
}

/// A node with its size and depth once every alias in it is expanded.
#[derive(Clone)]
struct Measured {
    node: Node,
    size: usize,
    depth: usize,
}

struct Open {
    line: usize,
    anchor: usize,
    children: Vec<Node>,
    size: usize,
    depth: usize,
}

/// The documents of a file, without the empty ones.
pub fn parse(bytes: &[u8]) -> Result<Vec<Node>, FileError> {
    let text = super::text::decode(bytes)?;
    let (mut documents, mut open, mut anchors) = (Vec::new(), Vec::<Open>::new(), HashMap::<usize, Measured>::new());
    let mut aliased = 0;
    for (count, event) in Parser::new_from_str(&text).enumerate() {
        let (event, span) = event.map_err(|error| FileError {
            line: error.marker().line(),
            cause: format!("not valid YAML or JSON: {}", without_quotation(error.info())),
        })?;
        let line = span.start.line();
        let refuse = |cause: &str| FileError { line, cause: cause.into() };
        if count > MOST_NODES {
            return Err(refuse("too many values; pass only the objects that matter"));
        }
        let (done, anchor) = match event {
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push(Open { line, anchor, children: Vec::new(), size: 1, depth: 1 });
                if open.len() > DEEPEST {
                    return Err(refuse("nested too deeply"));
                }
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(Open { line, anchor, children, size, depth }) = open.pop() else { continue };
                let content = if event == Event::MappingEnd {
                    Content::Map(merged(children))
                } else {
                    Content::List(children.into())
                };
                (Measured { node: Node { line, content }, size, depth }, anchor)
            }
            Event::Scalar(text, style, anchor, _) => {
                let quoted = style != ScalarStyle::Plain;
                let null = !quoted && ["", "~", "null", "Null", "NULL"].contains(&&*text);
                let content = if null { Content::Null } else { Content::Text { text: (*text).into(), quoted } };
                (Measured { node: Node { line, content }, size: 1 + text.len() / 16, depth: 1 }, anchor)
            }
            Event::Alias(anchor) => {
                let target =
                    anchors.get(&anchor).ok_or_else(|| refuse("an alias refers to a value that contains it"))?;
                aliased += target.size;
                if aliased > MOST_ALIASED || open.len() + target.depth > DEEPEST {
                    return Err(refuse("aliases expand to too much"));
                }
                (target.clone(), 0)
            }
            _ => continue,
        };
        if anchor != 0 {
            anchors.insert(anchor, done.clone());
        }
        match open.last_mut() {
            Some(parent) => {
                (parent.size, parent.depth) = (parent.size + done.size, parent.depth.max(done.depth + 1));
                parent.children.push(done.node);
            }
            None if done.node.is_null() => {}
            None => documents.push(done.node),
        }
    }
    Ok(documents)
}

/// The parser's messages are fixed, but for a few that end in a piece of the file.
fn without_quotation(message: &str) -> &str {
    message.split(['`', '"']).next().unwrap_or_default().trim_end_matches([':', ' '])
}

/// Resolves `<<`: a map's own keys win, then those of the first map merged.
fn merged(children: Vec<Node>) -> Rc<[Node]> {
    let is_merge =
        |pair: &&[Node]| matches!(&pair[0].content, Content::Text { text, quoted: false } if &**text == "<<");
    if !children.chunks_exact(2).any(|pair| is_merge(&pair)) {
        return children.into();
    }
    let (merges, mut pairs): (Vec<_>, Vec<_>) = children.chunks_exact(2).partition(is_merge);
    let mut keys: std::collections::HashSet<_> = pairs.iter().map(|pair| pair[0].text()).collect();
    for source in merges.iter().flat_map(|pair| pair[1].items()) {
        if let Content::Map(inherited) = &source.content {
            pairs.extend(inherited.chunks_exact(2).filter(|pair| keys.insert(pair[0].text())));
        }
    }
    pairs.concat().into()
}

impl Node {
    pub fn fault(&self, cause: impl Into<String>) -> FileError {
        FileError { line: self.line, cause: cause.into() }
    }

    fn is_null(&self) -> bool {
        matches!(self.content, Content::Null)
    }

    pub fn is_map(&self) -> bool {
        matches!(self.content, Content::Map(_))
    }

    pub fn text(&self) -> Option<&str> {
        if let Content::Text { text, .. } = &self.content { Some(text.trim()) } else { None }
    }

    /// A list's items. Anything else is a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.content {
            Content::List(items) => items,
            Content::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn texts(&self) -> Vec<&str> {
        self.items().iter().filter_map(Self::text).collect()
    }

    /// A map's entries, without those that are null.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &Node)> {
        let children = if let Content::Map(children) = &self.content { &children[..] } else { &[] };
        children.chunks_exact(2).filter(|pair| !pair[1].is_null()).filter_map(|pair| Some((pair[0].text()?, &pair[1])))
    }

    /// The value at a path of keys. A key that is there twice would hide one of its values.
    pub fn get(&self, path: &[&str]) -> Result<Option<&Node>, FileError> {
        let Some((key, rest)) = path.split_first() else { return Ok(Some(self)) };
        let mut found = self.entries().filter(|(own, _)| own == key).map(|(_, value)| value);
        match (found.next(), found.next()) {
            (_, Some(again)) => {
                Err(again.fault(format!("{key} is given twice; between documents, put a line with ---")))
            }
            (first, None) => first.map_or(Ok(None), |value| value.get(rest)),
        }
    }

    /// [`Self::get`] for files that another program has already accepted.
    pub fn find(&self, path: &[&str]) -> Option<&Node> {
        self.get(path).ok().flatten()
    }

    /// Reads this node as a `T`. An error says what was expected, never what was found.
    pub fn to<T: DeserializeOwned>(&self) -> Result<T, FileError> {
        serde_path_to_error::deserialize(self.json()?).map_err(|error| {
            let (mut node, mut name) = (self, "this value");
            for segment in error.path() {
                let next = match segment {
                    Segment::Seq { index } => node.items().get(*index).map(|item| (name, item)),
                    Segment::Map { key } => node.entries().find(|(own, _)| own == key),
                    _ => None,
                };
                (name, node) = next.unwrap_or((name, node));
            }
            let message = error.inner().to_string();
            let name = if name.len() <= 32 && name.chars().all(|c| c.is_ascii_alphabetic() || "- ".contains(c)) {
                name
            } else {
                "this value"
            };
            node.fault(match message.rsplit_once("expected ") {
                _ if message.starts_with("missing field") => message.replace('`', ""),
                Some((_, "u8" | "u16" | "u32" | "i32" | "i64")) => {
                    format!("{name} should be a whole number in range, without quotes")
                }
                Some((_, expected)) => {
                    format!("{name} should be {}", if expected.starts_with("struct ") { "a map" } else { expected })
                }
                None => format!("{name} is not valid"),
            })
        })
    }

    fn json(&self) -> Result<Value, FileError> {
        Ok(match &self.content {
            Content::Null => Value::Null,
            Content::Text { text, quoted: false }
                if text.eq_ignore_ascii_case("true") || text.eq_ignore_ascii_case("false") =>
            {
                text.eq_ignore_ascii_case("true").into()
            }
            Content::Text { text, quoted } => {
                text.parse::<i64>().ok().filter(|_| !quoted).map_or_else(|| text.trim().into(), Value::from)
            }
            Content::List(items) => items.iter().map(Self::json).collect::<Result<_, _>>()?,
            Content::Map(_) => {
                let mut map = serde_json::Map::new();
                for (key, value) in self.entries() {
                    if map.insert(key.to_owned(), value.json()?).is_some() {
                        return Err(value.fault("a key is given twice"));
                    }
                }
                map.into()
            }
        })
    }
}

//! A YAML or JSON tree that remembers its line numbers.

use std::rc::Rc;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

use super::FileError;

#[derive(Clone, Debug)]
pub struct Node {
    pub line: usize,
    pub(super) content: Content,
}

#[derive(Clone, Debug)]
pub(super) enum Content {
    Null,
    Text {
        text: Rc<str>,
        quoted: bool,
    },
    List(Rc<Vec<Node>>),
    /// Keys and values in turn.
    Map(Rc<Vec<Node>>),
}

impl Node {
    pub fn fault(&self, cause: impl Into<String>) -> FileError {
        FileError::at(self.line, cause)
    }

    pub(super) fn is_null(&self) -> bool {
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
                    // As with kubectl, the last of two keys wins.
                    map.insert(key.to_owned(), value.json()?);
                }
                map.into()
            }
        })
    }
}

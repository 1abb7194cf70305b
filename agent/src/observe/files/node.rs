//! A YAML or JSON tree that remembers its line numbers.

use compact_str::{CompactString, ToCompactString};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;
use serde_path_to_error::Segment;
use serde_saphyr::Spanned;

use super::FileError;

/// The values of these keys make up most of a large file, and nothing reads them.
pub const UNREAD: [&str; 2] = ["openAPIV3Schema", "managedFields"];
/// A tree of so many values takes about 512 MiB.
pub const MOST_VALUES: usize = 11_000_000;
pub const TOO_MANY_VALUES: &str = "too many values; pass only the objects that matter";
pub const DEEPEST: usize = 100;
pub const TOO_DEEP: &str = "nested too deeply";

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Spanned<Unplaced>")]
pub struct Node {
    line: u32,
    /// Its text is that of a number or a boolean, and had no quotes.
    is_literal: bool,
    content: Content,
}

#[derive(Clone, Debug)]
pub(super) enum Content {
    Null,
    Text(CompactString),
    List(Box<[Node]>),
    Map(Box<[(Node, Node)]>),
}

/// A node that does not know its line yet.
struct Unplaced(Node);

impl Unplaced {
    fn of(content: Content) -> Self {
        Self(Node::new(0, content))
    }

    fn literal(value: impl ToCompactString) -> Self {
        Self(Node::literal(0, value.to_compact_string()))
    }
}

impl From<Spanned<Unplaced>> for Node {
    fn from(spanned: Spanned<Unplaced>) -> Self {
        Self { line: spanned.defined.line() as u32, ..spanned.value.0 }
    }
}

impl<'de> Deserialize<'de> for Unplaced {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Unplaced;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Unplaced, E> {
        Ok(Unplaced::of(Content::Null))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Unplaced, E> {
        Ok(Unplaced::literal(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Unplaced, E> {
        Ok(Unplaced::literal(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Unplaced, E> {
        Ok(Unplaced::literal(value))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Unplaced, E> {
        Ok(Unplaced::literal(value))
    }

    fn visit_str<E>(self, text: &str) -> Result<Unplaced, E> {
        Ok(Unplaced::of(Content::Text(text.into())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Unplaced, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Content::List)
            .map(Unplaced::of)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Unplaced, A::Error> {
        let mut kept = Vec::new();
        while let Some(key) = entries.next_key::<Node>()? {
            if key.text().is_some_and(|key| UNREAD.contains(&key)) {
                entries.next_value::<IgnoredAny>()?;
            } else {
                kept.push((key, entries.next_value()?));
            }
        }
        Ok(Unplaced::of(Content::Map(kept.into())))
    }
}

impl Node {
    pub(super) fn new(line: usize, content: Content) -> Self {
        Self { line: line as u32, is_literal: false, content }
    }

    pub(super) fn literal(line: usize, text: impl Into<CompactString>) -> Self {
        Self { is_literal: true, ..Self::new(line, Content::Text(text.into())) }
    }

    pub fn line(&self) -> usize {
        self.line as usize
    }

    pub fn fault(&self, cause: impl Into<String>) -> FileError {
        FileError::at(self.line(), cause)
    }

    pub(super) fn is_null(&self) -> bool {
        matches!(self.content, Content::Null)
    }

    pub fn is_map(&self) -> bool {
        matches!(self.content, Content::Map(_))
    }

    pub fn text(&self) -> Option<&str> {
        self.exact_text().map(str::trim)
    }

    pub(super) fn exact_text(&self) -> Option<&str> {
        if let Content::Text(text) = &self.content { Some(text) } else { None }
    }

    /// Visits those of its maps, at any depth.
    pub(super) fn try_each_key(&self, visit: fn(&Node) -> Result<(), FileError>) -> Result<(), FileError> {
        match &self.content {
            Content::List(items) => items.iter().try_for_each(|item| item.try_each_key(visit)),
            Content::Map(entries) => {
                entries.iter().try_for_each(|(key, value)| value.try_each_key(visit).and_then(|()| visit(key)))
            }
            _ => Ok(()),
        }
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
        let entries = if let Content::Map(entries) = &self.content { &entries[..] } else { &[] };
        entries.iter().filter(|(_, value)| !value.is_null()).filter_map(|(key, value)| Some((key.text()?, value)))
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
        serde_path_to_error::deserialize(self.json()).map_err(|error| {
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

    fn json(&self) -> Value {
        match &self.content {
            Content::Null => Value::Null,
            Content::Text(text) if self.is_literal => text.parse().unwrap_or_default(),
            Content::Text(text) => text.trim().into(),
            Content::List(items) => items.iter().map(Self::json).collect(),
            // As with kubectl, the last of two keys wins.
            Content::Map(_) => self.entries().map(|(key, value)| (key, value.json())).collect(),
        }
    }
}

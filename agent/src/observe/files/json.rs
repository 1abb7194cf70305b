//! Reading JSON a part at a time, since the tree of a large list would take ten times the list's size.

use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{
    FileError,
    node::{Content, DEEPEST, MOST_VALUES, Node, TOO_DEEP, TOO_MANY_VALUES, UNREAD},
};

/// A long list is handed over as several lists of this length.
const ITEMS_IN_A_PART: usize = 256;

/// Text that holds one JSON value, or several in a row.
pub struct Json<'a> {
    text: &'a str,
    /// How far the lines have been counted, and the number of the line there.
    counted: (usize, usize),
    values: usize,
}

impl<'a> Json<'a> {
    /// `None` for any other text.
    pub fn recognise(text: &'a str) -> Option<Self> {
        let is_json = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>().all(|value| value.is_ok());
        is_json.then_some(Self { text, counted: (0, 1), values: 0 })
    }

    fn documents(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        serde_json::Deserializer::from_str(self.text).into_iter::<&RawValue>().flatten().map(RawValue::get)
    }

    pub fn whole(mut self) -> Result<Vec<Node>, FileError> {
        self.documents().map(|document| self.node(document, 0)).collect()
    }

    /// Hands over the same documents, but for a list, which may come as several shorter ones.
    pub fn in_parts(mut self, mut take: impl FnMut(Vec<Node>) -> Result<(), FileError>) -> Result<(), FileError> {
        let mut others = Vec::new();
        for document in self.documents() {
            let Some(list) = List::of(document) else {
                others.push(self.node(document, 0)?);
                continue;
            };
            take(std::mem::take(&mut others))?;
            self.list_in_parts(&list, &mut take)?;
        }
        take(others)
    }

    fn list_in_parts(
        &mut self,
        list: &List<'a>,
        take: &mut impl FnMut(Vec<Node>) -> Result<(), FileError>,
    ) -> Result<(), FileError> {
        let line = self.line_of(list.document);
        let kind = list.kind.map(|kind| self.node(kind, 1)).transpose()?;
        let mut hand_over = |items: Vec<Node>| {
            let items = Node::new(line, Content::List(items.into()));
            let key = |name: &str| Node::new(line, Content::Text(name.into()));
            take(vec![match &kind {
                Some(kind) => {
                    Node::new(line, Content::Map([(key("kind"), kind.clone()), (key("items"), items)].into()))
                }
                None => items,
            }])
        };
        let mut items = Vec::new();
        for_each_child(list.items, |item| {
            items.push(self.node(item, 2)?);
            if items.len() == ITEMS_IN_A_PART {
                hand_over(std::mem::take(&mut items))?;
            }
            Ok(())
        })?;
        hand_over(items)
    }

    /// `value` is a slice of the text.
    fn line_of(&mut self, value: &str) -> usize {
        let (offset, (counted, line)) = (value.as_ptr().addr() - self.text.as_ptr().addr(), self.counted);
        let lines = |from, to| self.text.as_bytes()[from..to].iter().filter(|byte| **byte == b'\n').count();
        self.counted =
            (offset, if offset < counted { line - lines(offset, counted) } else { line + lines(counted, offset) });
        self.counted.1
    }

    fn node(&mut self, value: &'a str, depth: usize) -> Result<Node, FileError> {
        let line = self.line_of(value);
        self.values += 1;
        if self.values > MOST_VALUES || depth > DEEPEST {
            return Err(FileError::at(line, if depth > DEEPEST { TOO_DEEP } else { TOO_MANY_VALUES }));
        }
        let content = match value.as_bytes()[0] {
            b'[' => {
                let mut items = Vec::new();
                for_each_child(value, |item| self.node(item, depth + 1).map(|item| items.push(item)))?;
                Content::List(items.into())
            }
            b'{' => {
                let mut entries = Vec::new();
                for_each_entry(value, |key, value| {
                    let key = self.node(key, depth + 1)?;
                    if key.text().is_none_or(|key| !UNREAD.contains(&key)) {
                        entries.push((key, self.node(value, depth + 1)?));
                    }
                    Ok(())
                })?;
                Content::Map(entries.into())
            }
            b'"' if !value.contains('\\') => Content::Text(value[1..value.len() - 1].into()),
            b'"' => {
                let broken = |_| FileError::at(line, "not valid YAML or JSON: a string has half of a surrogate pair");
                Content::Text(serde_json::from_str::<String>(value).map_err(broken)?.into())
            }
            b'n' => Content::Null,
            _ => return Ok(Node::literal(line, value)),
        };
        Ok(Node::new(line, content))
    }
}

/// An array, or a Kubernetes list.
struct List<'a> {
    document: &'a str,
    /// `None` for an array.
    kind: Option<&'a str>,
    items: &'a str,
}

impl<'a> List<'a> {
    fn of(document: &'a str) -> Option<Self> {
        if !document.starts_with('{') {
            return document.starts_with('[').then_some(Self { document, kind: None, items: document });
        }
        let (mut kind, mut items, mut is_repeated) = (None, None, false);
        let read = for_each_entry(document, |key, value| {
            match key {
                "\"kind\"" => is_repeated |= kind.replace(value).is_some(),
                "\"items\"" => is_repeated |= items.replace(value).is_some(),
                _ => {}
            }
            Ok(())
        });
        // A key that is there twice is left for the reader of the whole document to refuse.
        let (kind, items) = kind.zip(items).filter(|_| read.is_ok() && !is_repeated)?;
        (kind.ends_with("List\"") && items.starts_with('[')).then_some(Self { document, kind: Some(kind), items })
    }
}

fn for_each_entry<'a>(
    object: &'a str,
    mut take: impl FnMut(&'a str, &'a str) -> Result<(), FileError>,
) -> Result<(), FileError> {
    let mut key = None;
    for_each_child(object, |child| match key.take() {
        Some(key) => take(key, child),
        None => {
            key = Some(child);
            Ok(())
        }
    })
}

/// Gives the text of each item of a valid array, or of each key and each value of an object.
fn for_each_child<'a>(parent: &'a str, take: impl FnMut(&'a str) -> Result<(), FileError>) -> Result<(), FileError> {
    let mut children = Children { take, result: Ok(()) };
    // The parser complains only if `take` has stopped it before the end.
    let _ = serde_json::Deserializer::from_str(parent).deserialize_any(&mut children);
    children.result
}

struct Children<F> {
    take: F,
    result: Result<(), FileError>,
}

impl<'a, F: FnMut(&'a str) -> Result<(), FileError>> Visitor<'a> for &mut Children<F> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an array or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<(), A::Error> {
        while self.result.is_ok()
            && let Some(item) = items.next_element::<&RawValue>()?
        {
            self.result = (self.take)(item.get());
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'a>>(self, mut entries: A) -> Result<(), A::Error> {
        while self.result.is_ok()
            && let Some((key, value)) = entries.next_entry::<&RawValue, &RawValue>()?
        {
            self.result = (self.take)(key.get()).and_then(|()| (self.take)(value.get()));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(text: &str) -> Result<Vec<Node>, FileError> {
        let mut all = Vec::new();
        Json::recognise(text).unwrap().in_parts(|documents| {
            all.extend(documents);
            Ok(())
        })?;
        Ok(all)
    }

    #[test]
    fn a_long_list_comes_in_parts_that_keep_its_kind_its_order_and_its_lines() {
        let items = Vec::from_iter((0..600).map(|number| format!("{{\"number\":\n{number}}}"))).join(",\n");
        let lists = parts(&format!("{{\"items\": [\n{items}\n], \"kind\": \"PodList\"}}")).unwrap();
        assert!(lists.len() == 3 && lists.iter().all(|list| list.find(&["kind"]).unwrap().text() == Some("PodList")));
        let numbers = lists
            .iter()
            .flat_map(|list| list.find(&["items"]).unwrap().items())
            .map(|it| it.find(&["number"]).unwrap());
        let found = Vec::from_iter(numbers.map(|node| (node.to::<usize>().unwrap(), node.line())));
        assert_eq!(found, Vec::from_iter((0..600).map(|number| (number, 3 + 2 * number))));
    }

    #[test]
    fn it_reads_as_the_same_text_does_as_yaml() {
        let text = "{\"a\": [1, true, null,\n \"2\"],\n\"b\\n\": {\"managedFields\": 1, \"c\": \"\\u00e9\"}}";
        let as_yaml = super::super::yaml::parse(format!("--- {text}").as_bytes()).unwrap();
        assert_eq!(format!("{:?}", parts(text).unwrap()), format!("{as_yaml:?}"));
    }

    #[test]
    fn bad_values_are_refused_with_their_line() {
        let deep = format!("\n{}{}", "[".repeat(200), "]".repeat(200));
        assert_eq!(parts(&deep).unwrap_err(), FileError::at(2, TOO_DEEP));
        assert_eq!(parts("[\n\n\"\\ud800\"]").unwrap_err().line, 3);
    }
}

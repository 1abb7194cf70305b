//! Reading JSON, of which a YAML parser takes only most: not several values in a row, nor every escape.

use std::{cell::Cell, fmt, io::Read};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::{
    FileError,
    node::Node,
    tree::{Collection, TreeBuilder},
};

/// `None` if the text is not JSON.
pub fn parse(text: &str) -> Option<Result<Vec<Node>, FileError>> {
    text.trim_start().starts_with(['{', '[']).then_some(())?;
    let (line, left) = (Cell::new(1), Cell::new(text.trim_end().as_bytes()));
    let mut reader = serde_json::Deserializer::from_reader(CountingReader { left: &left, line: &line, newlines: 0 });
    let mut values = Values { tree: TreeBuilder::default(), line: &line, refusal: None };
    while !left.get().is_empty() {
        if (&mut values).deserialize(&mut reader).is_err() {
            return values.refusal.map(Err);
        }
    }
    Some(Ok(values.tree.documents))
}

/// Keeps `line` at that of the last byte that was not a line feed. The parser takes one byte at a time.
struct CountingReader<'a> {
    left: &'a Cell<&'a [u8]>,
    line: &'a Cell<usize>,
    newlines: usize,
}

impl Read for CountingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let (Some((&byte, rest)), Some(place)) = (self.left.get().split_first(), buffer.first_mut()) else {
            return Ok(0);
        };
        if byte == b'\n' {
            self.newlines += 1
        } else {
            self.line.set(self.newlines + 1)
        }
        self.left.set(rest);
        *place = byte;
        Ok(1)
    }
}

struct Values<'a> {
    tree: TreeBuilder,
    line: &'a Cell<usize>,
    refusal: Option<FileError>,
}

impl Values<'_> {
    fn build<E: de::Error>(
        &mut self,
        step: impl FnOnce(&mut TreeBuilder, usize) -> Result<(), FileError>,
    ) -> Result<(), E> {
        step(&mut self.tree, self.line.get()).map_err(|refusal| {
            self.refusal = Some(refusal);
            E::custom("refused")
        })
    }

    fn plain<E: de::Error>(&mut self, value: impl ToString) -> Result<(), E> {
        self.build(|tree, line| tree.scalar(&value.to_string(), false, line, None))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Values<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Values<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.plain("")
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.plain(value)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.plain(value)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.plain(value)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        self.plain(value)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.build(|tree, line| tree.scalar(text, true, line, None))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.build(|tree, line| tree.start(Collection::List, line, None))?;
        while items.next_element_seed(&mut *self)?.is_some() {}
        self.build(|tree, _| tree.end())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.build(|tree, line| tree.start(Collection::Map, line, None))?;
        while entries.next_key_seed(&mut *self)?.is_some() {
            entries.next_value_seed(&mut *self)?;
        }
        self.build(|tree, _| tree.end())
    }
}

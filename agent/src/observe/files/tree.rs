//! Building trees from a parser's events, within bounds.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
};

use super::{
    FileError,
    node::{Content, Node},
};

const DEEPEST: usize = 100;
const MOST_MEMORY: usize = 512 << 20;
/// Aliases may add this much, as if each were a copy.
const MOST_ALIASED: usize = 32 << 20;
/// What an allocation takes besides its content.
const OVERHEAD: usize = 48;
/// Keys and short values come again and again, and are kept once.
const LONGEST_SHARED: usize = 64;
const MOST_SHARED: usize = 65_536;
/// The values of these keys make up most of a large file, and nothing reads them.
const UNREAD: [&str; 2] = ["openAPIV3Schema", "managedFields"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Collection {
    List,
    Map,
}

/// A node with its memory and depth once every alias in it is expanded.
#[derive(Clone)]
struct Measured {
    node: Node,
    size: usize,
    depth: usize,
}

struct Open {
    kind: Collection,
    line: usize,
    anchor: Option<String>,
    children: Vec<Node>,
    size: usize,
    depth: usize,
}

#[derive(Default)]
pub struct TreeBuilder {
    /// Without the empty ones.
    pub documents: Vec<Node>,
    open: Vec<Open>,
    anchors: HashMap<String, Measured>,
    shared: HashSet<Rc<str>>,
    memory: usize,
    aliased: usize,
}

impl TreeBuilder {
    pub fn start(&mut self, kind: Collection, line: usize, anchor: Option<String>) -> Result<(), FileError> {
        self.open.push(Open { kind, line, anchor, children: Vec::new(), size: size_of::<Node>() + OVERHEAD, depth: 1 });
        self.memory += size_of::<Node>() + OVERHEAD;
        if self.open.len() > DEEPEST { Err(FileError::at(line, "nested too deeply")) } else { Ok(()) }
    }

    pub fn end(&mut self) -> Result<(), FileError> {
        let Some(Open { kind, line, anchor, mut children, size, depth }) = self.open.pop() else { return Ok(()) };
        children.shrink_to_fit();
        let content = if kind == Collection::Map {
            Content::Map(merged(children).into())
        } else {
            Content::List(children.into())
        };
        self.add(Measured { node: Node { line, content }, size, depth }, anchor)
    }

    pub fn scalar(&mut self, text: &str, quoted: bool, line: usize, anchor: Option<String>) -> Result<(), FileError> {
        let mut size = size_of::<Node>();
        let content = if !quoted && ["", "~", "null", "Null", "NULL"].contains(&text) {
            Content::Null
        } else {
            let text = self.shared.get(text).cloned().unwrap_or_else(|| {
                let new = Rc::<str>::from(text);
                size += text.len() + OVERHEAD;
                self.shared
                    .extend((text.len() <= LONGEST_SHARED && self.shared.len() < MOST_SHARED).then(|| new.clone()));
                new
            });
            Content::Text { text, quoted }
        };
        self.memory += size;
        self.add(Measured { node: Node { line, content }, size, depth: 1 }, anchor)
    }

    pub fn alias(&mut self, anchor: &str, line: usize) -> Result<(), FileError> {
        let target = self
            .anchors
            .get(anchor)
            .ok_or(FileError::at(line, "not valid YAML or JSON: an alias refers to no complete value"))?;
        (self.aliased, self.memory) = (self.aliased + target.size, self.memory + target.size);
        if self.aliased > MOST_ALIASED || self.open.len() + target.depth > DEEPEST {
            return Err(FileError::at(line, "aliases expand to too much"));
        }
        self.add(target.clone(), None)
    }

    /// Whether the next value is a map's key, or a whole document.
    pub fn expects_a_key(&self) -> bool {
        self.open.last().is_none_or(|open| open.kind == Collection::Map && open.children.len() % 2 == 0)
    }

    fn add(&mut self, mut done: Measured, anchor: Option<String>) -> Result<(), FileError> {
        if let Some(anchor) = anchor {
            self.memory += anchor.len() + 4 * OVERHEAD;
            self.anchors.insert(anchor, done.clone());
        }
        if self.memory > MOST_MEMORY {
            return Err(done.node.fault("too many values; pass only the objects that matter"));
        }
        let key = self
            .open
            .last()
            .filter(|open| open.kind == Collection::Map && open.children.len() % 2 == 1)
            .and_then(|open| open.children.last());
        // What an anchor holds would not be freed.
        if key.and_then(Node::text).is_some_and(|key| UNREAD.contains(&key)) && self.anchors.is_empty() {
            self.memory -= done.size - size_of::<Node>();
            (done.node.content, done.size) = (Content::Null, size_of::<Node>());
        }
        match self.open.last_mut() {
            Some(parent) => {
                (parent.size, parent.depth) = (parent.size + done.size, parent.depth.max(done.depth + 1));
                parent.children.push(done.node);
            }
            None => {
                self.anchors.clear();
                self.documents.extend((!done.node.is_null()).then_some(done.node));
            }
        }
        Ok(())
    }
}

/// Resolves `<<`: a map's own keys win, then those of the first map merged.
fn merged(children: Vec<Node>) -> Vec<Node> {
    let is_merge =
        |pair: &&[Node]| matches!(&pair[0].content, Content::Text { text, quoted: false } if &**text == "<<");
    if !children.chunks_exact(2).any(|pair| is_merge(&pair)) {
        return children;
    }
    let (merges, mut pairs): (Vec<_>, Vec<_>) = children.chunks_exact(2).partition(is_merge);
    let mut keys: HashSet<_> = pairs.iter().map(|pair| pair[0].text()).collect();
    for source in merges.iter().flat_map(|pair| pair[1].items()) {
        if let Content::Map(inherited) = &source.content {
            pairs.extend(inherited.chunks_exact(2).filter(|pair| keys.insert(pair[0].text())));
        }
    }
    pairs.concat()
}

//! How to get requests through again, before the fault is mended.

use super::Command;

/// What a failing webhook holds up, and what lets that through meanwhile.
#[derive(Clone, Debug, Default)]
pub struct WayOut {
    /// The requests that are rejected, in words: operations, resources and namespaces.
    pub blocked: Option<String>,
    pub workaround: Option<Box<Workaround>>,
    /// What to know before running the workaround, or why there is none.
    pub workaround_note: Option<String>,
}

/// Only a person runs any of these.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workaround {
    /// `hookwatch bypass`. The journals of release 0.3.0 lack it.
    pub bypass: Option<Command>,
    /// The same change with kubectl alone. Each is to be run only if the one before it has worked.
    pub commands: Vec<Command>,
    /// Each is to be run whether or not the one before it has worked.
    pub undo: Vec<Command>,
    /// What goes unchecked meanwhile.
    pub unenforced: String,
}

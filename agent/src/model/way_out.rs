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

/// Each command is to be run only if the one before it has worked. hookwatch never runs any.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workaround {
    pub commands: Vec<Command>,
    pub undo: Vec<Command>,
    /// What goes unchecked meanwhile.
    pub unenforced: String,
}

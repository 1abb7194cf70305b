//! How to get requests through again, before the fault is mended.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a failing webhook holds up, and what lets that through meanwhile.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct WayOut {
    /// The requests that are rejected, in words: operations, resources and namespaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workaround: Option<Box<Workaround>>,
    /// What to know before running the workaround, or why there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workaround_note: Option<String>,
}

/// Each command is one line for a POSIX shell that has `kubectl`. hookwatch never runs either.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Workaround {
    pub command: String,
    pub undo: String,
    /// What goes unchecked meanwhile.
    pub unenforced: String,
}

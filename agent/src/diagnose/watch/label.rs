//! What flows, calls and their counts are filed under.

use std::sync::Arc;

use crate::model::Netns;

/// A target's row. Clusters in other network namespaces may use the same addresses.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label {
    /// The `target` label of the metrics.
    pub name: Arc<str>,
    pub netns: Netns,
}

/// The name under which targets and webhooks are counted that have no room of their own.
pub const OVERFLOW: &str = "other";

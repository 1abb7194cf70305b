//! What a bypass changes in a webhook's configuration, and the record of that in the configuration's annotations.
//! The record is stored in the cluster, so each later release must read it.

use serde::{Deserialize, Serialize};

use super::{Command, FailurePolicy, Operator, Requirement, Selector, WallTime, Webhook, WebhookKind, WebhookName};

/// Each record's annotation begins with this.
pub const BYPASS_ANNOTATION: &str = "hookwatch/bypass-";

/// Our name in `managedFields`, for the moment that we are there. Entries of one second are sorted by name, and
/// kubectl can find ours only as the last.
pub const FIELD_MANAGER: &str = "zz-hookwatch";

/// No object has this label, so a webhook that asks for it is never called.
const PAUSE_LABEL: &str = "hookwatch-paused";

/// One field of one webhook. Each has an annotation of its own, so that no bypass overwrites the record of another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BypassRecord {
    pub webhook: String,
    #[serde(flatten)]
    pub edit: Edit,
    pub time: WallTime,
}

/// One field of one webhook, which is to be changed or has been.
#[derive(Clone, Debug)]
pub struct BypassChange<'a> {
    pub webhook: &'a Webhook,
    pub edit: Edit,
}

impl BypassChange<'_> {
    pub fn shown(&self) -> ShownChange {
        let WebhookName { name, kind, configuration, .. } = self.webhook.id.clone();
        ShownChange { configuration: configuration.unwrap_or_default(), kind, webhook: name, edit: self.edit.clone() }
    }
}

/// A change as `bypass` and `restore` report it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ShownChange {
    pub configuration: String,
    pub kind: WebhookKind,
    pub webhook: String,
    #[serde(flatten)]
    pub edit: Edit,
}

/// What `bypass` or `restore` is about to do.
pub struct Proposal {
    pub cluster: String,
    pub reasons: Vec<String>,
    pub changes: Vec<ShownChange>,
    /// `None` if the changes are to be undone.
    pub unenforced: Option<String>,
}

/// How `bypass` or `restore` has ended.
#[derive(Default)]
pub struct ChangeOutcome {
    pub succeeded: bool,
    pub summary: String,
    /// Those that it has made or undone, and that stand.
    pub changes: Vec<ShownChange>,
    pub unenforced: Option<String>,
    pub notes: Vec<String>,
    /// What ends the bypass.
    pub next: Option<Command>,
}

impl ChangeOutcome {
    pub fn new(succeeded: bool, summary: impl Into<String>) -> Self {
        Self { succeeded, summary: summary.into(), ..Self::default() }
    }

    pub fn noting(mut self, notes: impl IntoIterator<Item = String>) -> Self {
        self.notes.extend(notes);
        self
    }
}

/// A strategic merge patch of one webhook configuration.
#[derive(Clone, Debug)]
pub struct ConfigurationPatch {
    pub kind: WebhookKind,
    pub name: String,
    pub body: serde_json::Value,
}

/// It is displayed as the name of its field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(tag = "field", rename_all = "camelCase")]
pub enum Edit {
    #[strum(to_string = "failurePolicy")]
    FailurePolicy { old: FailurePolicy, new: FailurePolicy },
    #[strum(to_string = "timeoutSeconds")]
    TimeoutSeconds { old: u32, new: u32 },
    /// Others may add to a selector meanwhile, so only our own requirement is taken out again.
    #[strum(to_string = "objectSelector")]
    ObjectSelector { old: Selector, added: Requirement },
}

impl Edit {
    pub fn stop_calling(webhook: &Webhook) -> Self {
        let added = Requirement { key: PAUSE_LABEL.into(), operator: Operator::Exists, values: Vec::new() };
        Self::ObjectSelector { old: webhook.scope.objects.clone(), added }
    }

    /// The name of its record's annotation. A webhook's own name would be too long for that.
    pub fn annotation(&self, webhook: &str) -> String {
        let digest = ring::digest::digest(&ring::digest::SHA256, webhook.as_bytes());
        let short = String::from_iter(digest.as_ref()[..4].iter().map(|byte| format!("{byte:02x}")));
        format!("{BYPASS_ANNOTATION}{short}-{self}")
    }

    /// Whether the webhook's field has the value that this gives it.
    pub fn is_in_force(&self, webhook: &Webhook) -> bool {
        match self {
            Self::FailurePolicy { new, .. } => webhook.id.failure_policy == Some(*new),
            Self::TimeoutSeconds { new, .. } => webhook.id.timeout_seconds == Some(*new),
            Self::ObjectSelector { added, .. } => webhook.scope.objects.match_expressions.contains(added),
        }
    }
}

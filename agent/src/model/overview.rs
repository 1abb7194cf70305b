//! What an agent tells anyone who reaches its HTTP port. `docs/security.md` lists all of it, so add
//! nothing here that is not listed there.

use serde::{Deserialize, Serialize};

use super::{Cause, Netns, Recent, SCHEMA, State, Status, TargetStatus, WebhookName};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overview {
    pub schema: u32,
    pub node: String,
    pub version: String,
    pub watched_processes: usize,
    pub calls_watched: bool,
    /// It is a `monitor`, and on no master.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub monitor: bool,
    /// Worst first.
    pub targets: Vec<TargetOverview>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TargetOverview {
    pub target: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub netns: Option<Netns>,
    pub state: State,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    pub webhooks: Vec<WebhookName>,
    pub recent: Recent,
}

impl From<&Status> for Overview {
    fn from(status: &Status) -> Self {
        let target = |row: &TargetStatus| TargetOverview {
            target: row.target.clone(),
            netns: row.netns,
            state: row.state,
            cause: row.cause.filter(|_| row.ended.is_none()),
            webhooks: row.webhooks.clone(),
            recent: row.recent,
        };
        Self {
            schema: SCHEMA,
            node: status.node.clone(),
            version: status.version.clone(),
            watched_processes: status.processes.len(),
            calls_watched: status.calls_watched,
            monitor: status.monitor.is_some(),
            targets: status.targets.iter().map(target).collect(),
        }
    }
}

impl TargetOverview {
    /// Clusters in other network namespaces may have the same targets.
    pub fn title(&self) -> String {
        self.netns.map_or(self.target.clone(), |netns| format!("{} (netns {})", self.target, netns.0))
    }
}

/// One master's agent, or a monitor, as `status` found it.
#[derive(Clone, Debug)]
pub struct Master {
    /// The node, or else the address.
    pub name: String,
    pub url: String,
    /// Or why it did not answer.
    pub overview: Result<Overview, String>,
    /// With its verdicts, or else why they are not shown.
    pub status: Result<Box<Status>, String>,
}

impl Master {
    pub fn is_a_monitor(&self) -> bool {
        self.overview.as_ref().is_ok_and(|overview| overview.monitor)
    }
}

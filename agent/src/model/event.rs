//! Events as users see them. `docs/event.schema.json` is generated from these types and their comments.

use std::net::SocketAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumDiscriminants};

use super::{
    Cause, FailedCall, FailureKind, Finding, Incident, IncidentNews, Outcome, Pid, ProcessName, Recovery, TargetKey,
    TargetNames, WallTime,
};

pub const SCHEMA: u32 = 1;
/// These are optional in a finding, and every event about a flow has them.
const FLOW_FIELDS: [&str; 5] = ["flow", "elapsed_ms", "pid", "dst", "target"];

/// An event once it has its number and its time.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Record {
    #[schemars(extend("const" = SCHEMA))]
    pub schema: u32,
    /// Rises by one with each event, also across restarts. Absent only from the notice that `tail` gives a reader who has missed events.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seq: Option<u64>,
    /// UTC, in microseconds.
    pub time: WallTime,
    /// The host.
    pub node: String,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, EnumDiscriminants)]
#[serde(tag = "event", rename_all = "snake_case")]
#[strum_discriminants(name(EventKind), derive(PartialOrd, Ord, Serialize, Deserialize, JsonSchema, Display))]
#[strum_discriminants(serde(rename_all = "snake_case"), strum(serialize_all = "snake_case"))]
pub enum Event {
    Started {
        summary: String,
        /// The agent's.
        version: String,
        processes: Vec<ProcessName>,
        #[schemars(with = "Vec<String>")]
        ranges: Vec<IpNet>,
        /// What cannot be seen here.
        limits: Vec<String>,
    },
    ProcessFound {
        #[serde(flatten)]
        process: ProcessName,
        summary: String,
        #[schemars(with = "Vec<String>")]
        ranges: Vec<IpNet>,
    },
    ProcessLost {
        #[serde(flatten)]
        process: ProcessName,
        summary: String,
    },
    #[schemars(extend("alwaysHas" = FLOW_FIELDS))]
    FlowStalled(Finding),
    #[schemars(extend("alwaysHas" = FLOW_FIELDS))]
    FlowFailed(Finding),
    #[schemars(extend("alwaysHas" = FLOW_FIELDS))]
    FlowRecovered(Recovery),
    #[schemars(extend("alwaysHas" = ["elapsed_ms", "pid", "webhooks"]))]
    CallFailed(FailedCall),
    IncidentOpened(IncidentNews),
    #[schemars(extend("alwaysHas" = ["end", "ended_by"]))]
    IncidentClosed(IncidentNews),
    PathBroken(Finding),
    PathRestored(Recovery),
    /// A target was found not to work, with no failed call to show it.
    #[schemars(extend("alwaysHas" = ["target"]))]
    TargetDown(Finding),
    #[schemars(extend("alwaysHas" = ["target"]))]
    TargetUp(Recovery),
    Risk(Finding),
    /// The reason why a target fails was found, or has changed.
    #[schemars(extend("alwaysHas" = ["target", "root_cause"]))]
    RootCause(Finding),
    /// A bypass is no longer in force.
    #[schemars(extend("alwaysHas" = ["webhooks"]))]
    BypassEnded(Recovery),
    Suppressed {
        cause: Cause,
        pid: Pid,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        dst: Option<SocketAddr>,
        #[serde(flatten)]
        names: TargetNames,
        summary: String,
        count: u64,
        /// The kind of the folded events.
        folded: EventKind,
        /// For folded calls.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        outcome: Option<Outcome>,
    },
    Lost {
        summary: String,
        count: u64,
        buffer: Buffer,
    },
    /// An event from a later release.
    #[serde(untagged)]
    #[schemars(skip)]
    Other {
        #[serde(default)]
        cause: Option<Cause>,
        #[serde(flatten)]
        names: TargetNames,
        summary: String,
    },
}

impl Event {
    pub fn kind(&self) -> EventKind {
        self.into()
    }

    pub fn finding(&self) -> Option<&Finding> {
        match self {
            Self::FlowStalled(finding)
            | Self::FlowFailed(finding)
            | Self::PathBroken(finding)
            | Self::TargetDown(finding)
            | Self::RootCause(finding)
            | Self::Risk(finding) => Some(finding),
            Self::CallFailed(call) => Some(&call.finding),
            _ => None,
        }
    }

    /// The cause and the target, for the events that have them.
    pub fn topic(&self) -> Option<(Cause, &TargetNames)> {
        match self {
            Self::FlowRecovered(recovery)
            | Self::PathRestored(recovery)
            | Self::TargetUp(recovery)
            | Self::BypassEnded(recovery) => Some((recovery.cause, &recovery.subject.names)),
            Self::Suppressed { cause, names, .. } | Self::Other { cause: Some(cause), names, .. } => {
                Some((*cause, names))
            }
            _ => self.finding().map(|finding| (finding.cause, &finding.subject.names)),
        }
    }

    pub fn incident(&self) -> Option<&Incident> {
        if let Self::IncidentOpened(news) | Self::IncidentClosed(news) = self { Some(&news.incident) } else { None }
    }

    /// Empty for an event that is about no target.
    pub fn keys(&self) -> Vec<TargetKey<'_>> {
        match (self.incident(), self.topic()) {
            (Some(incident), _) => incident.keys(),
            (_, Some((_, names))) => names.keys(),
            _ => Vec::new(),
        }
    }

    /// What has failed or stalled, and how many of them, whether shown or folded.
    pub fn failure_kind(&self) -> Option<(FailureKind, u64)> {
        let (kind, outcome, count) = match self {
            Self::Suppressed { folded, outcome, count, .. } => (*folded, *outcome, *count),
            Self::CallFailed(call) => (self.kind(), Some(call.outcome), 1),
            _ => (self.kind(), None, 1),
        };
        let kind = match kind {
            EventKind::CallFailed => FailureKind::Call(outcome?),
            EventKind::FlowFailed => FailureKind::Flow,
            EventKind::FlowStalled => FailureKind::Stall,
            EventKind::TargetDown => FailureKind::Down,
            _ => return None,
        };
        Some((kind, count))
    }

    pub fn summary(&self) -> &str {
        match self {
            Self::FlowStalled(finding)
            | Self::FlowFailed(finding)
            | Self::PathBroken(finding)
            | Self::TargetDown(finding)
            | Self::RootCause(finding)
            | Self::Risk(finding)
            | Self::CallFailed(FailedCall { finding, .. }) => &finding.summary,
            Self::FlowRecovered(recovery)
            | Self::PathRestored(recovery)
            | Self::TargetUp(recovery)
            | Self::BypassEnded(recovery) => &recovery.summary,
            Self::IncidentOpened(news) | Self::IncidentClosed(news) => &news.summary,
            Self::Started { summary, .. }
            | Self::ProcessFound { summary, .. }
            | Self::ProcessLost { summary, .. }
            | Self::Suppressed { summary, .. }
            | Self::Lost { summary, .. }
            | Self::Other { summary, .. } => summary,
        }
    }

    pub fn lost(buffer: Buffer, count: u64) -> Self {
        let summary = match buffer {
            Buffer::Ring => format!("{count} reports from the probes did not fit the ring buffer"),
            Buffer::Flows => format!(
                "{count} connections did not fit the flow table; those still open are adopted once there is room"
            ),
            Buffer::Netlink => {
                "Changes to routes and addresses came too fast to read; every path was checked again".to_owned()
            }
            Buffer::Stdout => format!(
                "{count} events were not printed because standard output was blocked; `hookwatch tail` has them"
            ),
            Buffer::Journal => format!("{count} events could not be written to the journal"),
            Buffer::Reader => format!("{count} events were gone before this reader got to them"),
        };
        Self::Lost { summary, count, buffer }
    }
}

/// Where records were lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Buffer {
    Ring,
    Flows,
    Netlink,
    Stdout,
    Journal,
    Reader,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_event_from_a_later_release_keeps_its_summary_and_target() {
        let event: Event =
            serde_json::from_value(json!({"event": "new", "cause": "newer", "target": "a/b", "summary": "S"})).unwrap();
        assert!(matches!(&event, Event::Other { summary, .. } if summary == "S"));
        assert_eq!(
            event.topic().map(|(cause, names)| (cause, names.target.as_deref())),
            Some((Cause::Unknown, Some("a/b")))
        );
    }
}

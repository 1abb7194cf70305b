//! What `check` is given, and what it finds.

use std::{net::SocketAddr, time::Duration};

use ipnet::IpNet;
use serde::Serialize;
use strum::Display;

use super::{
    Cause, Cluster, ClusterFlags, Counters, Diagnosis, Finding, Netns, Place, Plan, Process, ServiceName, WallTime,
    WebhookName,
};

/// All that has been read before any path is looked up or any webhook dialled.
#[derive(Clone, Debug)]
pub struct CheckRequest {
    pub netns: Netns,
    /// This host's name.
    pub node: String,
    pub time: WallTime,
    pub via: Via,
    pub apiserver: Option<Process>,
    pub plan: Plan,
    /// From `--cidr`.
    pub chosen_ranges: Vec<IpNet>,
    pub cluster: Cluster,
    pub cluster_flags: ClusterFlags,
    pub api: ApiContact,
    pub names: Vec<NameTest>,
    /// The first reading, or why there is none. `None` if the API was not asked.
    pub counters: Option<Result<Counters, String>>,
    pub ignored: Vec<Ignored>,
    /// Whether to have the apiserver call each webhook, with a dry-run request.
    pub makes_calls: bool,
    /// Whether to ask if each webhook that works could come back.
    pub looks_ahead: bool,
    /// The nodes of `--drain`.
    pub drained: Vec<String>,
    /// `None` to send nothing.
    pub dial_timeout: Option<Duration>,
}

/// A finding to leave out: `CAUSE` or `CAUSE=NAME`.
#[derive(Clone, Debug)]
pub struct Ignored {
    pub cause: Cause,
    /// That of a webhook, its configuration or its target.
    pub name: Option<String>,
}

impl Ignored {
    /// What is left of a diagnosis without its webhook.
    pub fn leaves(&self, diagnosis: Diagnosis) -> Option<Diagnosis> {
        let (name, names) = (self.name.as_deref(), &diagnosis.subject.names);
        let is_another = |it: &WebhookName| name != Some(&it.name) && name != it.configuration.as_deref();
        let is_all = name.is_none()
            || name == names.target.as_deref()
            || name == names.service.as_ref().map(ServiceName::as_str)
            || !(names.webhooks.is_empty() || names.webhooks.iter().any(is_another));
        if diagnosis.cause == self.cause {
            (!is_all).then(|| diagnosis.narrowed_to(is_another))
        } else {
            Some(diagnosis)
        }
    }
}

/// Which path to the webhooks is tested.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Via {
    Host,
    Apiserver,
}

/// How it went with the API, whose host and port is `address`.
#[derive(Clone, Debug)]
pub enum ApiContact {
    /// Only files are checked.
    NotWanted,
    NoCredentials,
    NotDialled {
        address: String,
        fallback: Fallback,
    },
    Unavailable {
        address: String,
        why: String,
        fallback: Fallback,
    },
    Read {
        address: String,
        forbidden: Vec<String>,
    },
}

/// What stands in for the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    Cache,
    Nothing,
}

#[derive(Clone, Debug)]
pub struct NameTest {
    pub name: String,
    /// The severity of a name that no server knows.
    pub if_absent: Severity,
    /// `None` if no packet was to be sent.
    pub answers: Option<Vec<(SocketAddr, NameAnswer)>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NameAnswer {
    Found(Duration),
    NoSuchName,
    /// What the server did, to follow its name in a sentence.
    Failed(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Debug, Serialize)]
pub struct RatedFinding {
    pub severity: Severity,
    #[serde(flatten)]
    pub finding: Finding,
    /// For one that comes of a file.
    #[serde(flatten)]
    pub place: Option<Place>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum StepResult {
    Passed,
    Failed,
    Warning,
    Skipped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Step {
    Api,
    Configuration,
    Address,
    Route,
    Dns,
    Handshake,
    Certificate,
    Call,
    Counters,
    Restart,
    Drain,
}

impl Step {
    /// Whether it can show that a webhook answers. The others look only at its surroundings.
    pub fn reaches_the_webhook(self) -> bool {
        matches!(self, Self::Handshake | Self::Call | Self::Counters)
    }
}

#[derive(Debug, Serialize)]
pub struct ChecklistRow {
    pub subject: String,
    pub check: Step,
    pub result: StepResult,
    pub detail: String,
    #[serde(skip)]
    pub cause: Option<Cause>,
}

#[derive(Debug, Serialize)]
pub struct Checklist {
    pub schema: u32,
    pub via: Via,
    pub findings: Vec<RatedFinding>,
    pub checks: Vec<ChecklistRow>,
    /// How many webhooks were shown neither to work nor to fail.
    pub untested: usize,
    /// How many findings `--ignore` has left out.
    pub ignored: usize,
}

impl Checklist {
    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }
}

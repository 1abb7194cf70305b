//! What `check` is given, and what it finds.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use ipnet::IpNet;
use serde::Serialize;
use strum::Display;

use super::{ApiserverCounts, Cluster, Finding, Netns, Process, Profile, SCHEMA, Webhook};

/// All that has been read before any path is looked up or any webhook dialled.
#[derive(Clone, Debug)]
pub struct CheckRequest {
    pub netns: Netns,
    /// This host's name.
    pub node: String,
    pub via: Via,
    pub apiserver: Option<Process>,
    pub plan: Plan,
    /// From `--cidr`.
    pub chosen_ranges: Vec<IpNet>,
    pub cluster: Cluster,
    pub api: ApiContact,
    pub names: Vec<NameTest>,
    /// By webhook, or why they could not be read. `None` if the API was not asked.
    pub counts: Option<Result<BTreeMap<String, ApiserverCounts>, String>>,
    /// `None` to send nothing.
    pub dial_timeout: Option<Duration>,
}

/// Which path to the webhooks is tested.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Via {
    Host,
    Apiserver,
}

/// A cluster as its files describe it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub networks: Vec<PlannedNetworks>,
    pub apiservers: Vec<Profile>,
    pub webhooks: Vec<Webhook>,
    /// Names of the API that the hosts will have to resolve.
    pub api_names: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlannedNetworks {
    pub machine: Vec<IpNet>,
    pub service: Vec<IpNet>,
    pub pod: Vec<IpNet>,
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
    Counters,
}

#[derive(Debug, Serialize)]
pub struct ChecklistRow {
    pub subject: String,
    pub check: Step,
    pub result: StepResult,
    pub detail: String,
}

#[derive(Debug, Serialize)]
pub struct Checklist {
    schema: u32,
    pub via: Via,
    pub findings: Vec<RatedFinding>,
    pub checks: Vec<ChecklistRow>,
}

impl Checklist {
    pub fn new(via: Via) -> Self {
        Self { schema: SCHEMA, via, findings: Vec::new(), checks: Vec::new() }
    }

    pub fn note(&mut self, subject: impl ToString, check: Step, result: StepResult, detail: impl Into<String>) {
        self.checks.push(ChecklistRow { subject: subject.to_string(), check, result, detail: detail.into() });
    }

    pub fn find(&mut self, subject: impl ToString, check: Step, severity: Severity, finding: Finding) {
        let place = finding.subject.ends.dst.map_or(String::new(), |dst| format!("{dst}: "));
        let result = if severity == Severity::Error { StepResult::Failed } else { StepResult::Warning };
        self.note(subject, check, result, format!("{place}{}", finding.cause));
        self.findings.push(RatedFinding { severity, finding });
    }

    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }
}

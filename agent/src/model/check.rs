//! What `check` is given, and what it finds.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use ipnet::IpNet;
use serde::Serialize;
use strum::Display;

use super::{
    Cause, CertificateDates, Cluster, Counters, Finding, Netns, Process, Profile, SCHEMA, Service, ServiceName, Trust,
    Webhook, WebhookAddress, WebhookName,
};
use crate::model::WallTime;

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
    pub api: ApiContact,
    pub names: Vec<NameTest>,
    /// The first reading, or why there is none. `None` if the API was not asked.
    pub counters: Option<Result<Counters, String>>,
    pub ignored: Vec<Ignored>,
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
    /// Takes its webhook out of a finding, and says whether nothing is left of that.
    fn empties(&self, finding: &mut Finding) -> bool {
        let names = &mut finding.subject.names;
        match self.name.as_deref() {
            _ if finding.cause != self.cause => false,
            None => true,
            name if name == names.target.as_deref() || name == names.service.as_ref().map(ServiceName::as_str) => true,
            name => {
                let is_named = |it: &mut WebhookName| name == Some(&it.name) || name == it.configuration.as_deref();
                names.webhooks.extract_if(.., is_named).count() > 0 && names.webhooks.is_empty()
            }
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

/// A cluster as its files describe it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub networks: Vec<PlannedNetworks>,
    pub apiservers: Vec<Profile>,
    pub webhooks: Vec<Webhook>,
    /// The namespace is empty where a file gives none.
    pub services: BTreeMap<ServiceName, Service>,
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

impl RatedFinding {
    /// Some findings are only warnings until calls are seen to fail.
    pub fn may_fail_calls(&self) -> bool {
        self.severity == Severity::Error
            || matches!(
                self.finding.cause,
                Cause::SlowResponse | Cause::NoEndpoints | Cause::ServiceUnusable | Cause::ProxyIntercepts
            )
    }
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
    #[serde(skip)]
    cause: Option<Cause>,
}

#[derive(Debug, Serialize)]
pub struct Checklist {
    schema: u32,
    pub via: Via,
    pub findings: Vec<RatedFinding>,
    pub checks: Vec<ChecklistRow>,
    /// How many webhooks were shown neither to work nor to fail.
    pub untested: usize,
    /// How many findings `--ignore` has left out.
    pub ignored: usize,
    /// The addresses with which a handshake has passed.
    #[serde(skip)]
    pub working: BTreeSet<SocketAddr>,
    /// Each `caBundle` with the addresses whose certificate it has accepted.
    #[serde(skip)]
    pub accepted: BTreeSet<(Trust, SocketAddr)>,
    /// The targets whose test should have worked, and gave no result.
    #[serde(skip)]
    pub in_doubt: BTreeSet<String>,
    /// The targets whose failed handshake may lack only a client certificate, which the apiserver may have.
    #[serde(skip)]
    pub may_want_a_certificate: BTreeSet<String>,
    /// The certificate that each server has shown at each of its addresses.
    #[serde(skip)]
    pub served: Vec<(WebhookAddress, SocketAddr, CertificateDates)>,
}

impl Checklist {
    pub fn new(via: Via) -> Self {
        Self {
            schema: SCHEMA,
            via,
            findings: Vec::new(),
            checks: Vec::new(),
            untested: 0,
            ignored: 0,
            working: BTreeSet::new(),
            accepted: BTreeSet::new(),
            in_doubt: BTreeSet::new(),
            may_want_a_certificate: BTreeSet::new(),
            served: Vec::new(),
        }
    }

    pub fn note(&mut self, subject: impl ToString, check: Step, result: StepResult, detail: impl Into<String>) {
        self.checks.push(ChecklistRow {
            subject: subject.to_string(),
            check,
            result,
            detail: detail.into(),
            cause: None,
        });
    }

    /// The row of a finding, at one address or at none.
    pub fn note_fault(
        &mut self,
        subject: impl ToString,
        check: Step,
        severity: Severity,
        at: Option<SocketAddr>,
        cause: Cause,
    ) {
        let detail = at.map_or(cause.to_string(), |address| format!("{address}: {cause}"));
        let result = if severity == Severity::Error { StepResult::Failed } else { StepResult::Warning };
        self.checks.push(ChecklistRow { subject: subject.to_string(), check, result, detail, cause: Some(cause) });
    }

    pub fn find(&mut self, subject: impl ToString, check: Step, severity: Severity, finding: Finding) {
        self.note_fault(subject, check, severity, finding.subject.ends.dst, finding.cause);
        self.findings.push(RatedFinding { severity, finding });
    }

    /// Makes a target's error a warning.
    pub fn soften(&mut self, target: &str, cause: Cause, why: &str) {
        let is_it = |rated: &&mut RatedFinding| {
            rated.severity == Severity::Error
                && rated.finding.cause == cause
                && rated.finding.subject.names.target.as_deref() == Some(target)
        };
        for rated in self.findings.iter_mut().filter(is_it) {
            rated.severity = Severity::Warning;
            rated.finding.say_also(why);
        }
        let rows = self.checks.iter_mut().filter(|row| row.subject == target && row.cause == Some(cause));
        rows.for_each(|row| row.result = StepResult::Warning);
    }

    pub fn has_error_for(&self, webhook: &WebhookName) -> bool {
        let errors = self.findings.iter().filter(|rated| rated.severity == Severity::Error);
        errors.flat_map(|rated| &rated.finding.subject.names.webhooks).any(|named| named.is(webhook))
    }

    /// Their rows go with the findings.
    pub fn ignore(&mut self, ignored: &[Ignored]) {
        let is_ignored = |rated: &mut RatedFinding| ignored.iter().any(|ignored| ignored.empties(&mut rated.finding));
        let gone = Vec::from_iter(self.findings.extract_if(.., is_ignored).map(|rated| rated.finding));
        let is_its_row = |finding: &Finding, row: &ChecklistRow| {
            row.cause == Some(finding.cause)
                && finding.subject.names.target.as_ref().is_none_or(|it| *it == row.subject)
        };
        self.checks.retain(|row| {
            !gone.iter().any(|finding| is_its_row(finding, row))
                || self.findings.iter().any(|kept| is_its_row(&kept.finding, row))
        });
        self.ignored = gone.len();
    }

    pub fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.severity == severity).count()
    }
}

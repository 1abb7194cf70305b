//! A diagnosis, the finding that is made of it, and the sections that it shares with other events. In JSON the
//! sections are flat, and whatever is unknown or empty is left out.

use std::{borrow::Cow, net::SocketAddr, ops::Deref, time::Duration};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Cause, ClusterFlags, Evidence, FailurePolicy, Fix, Pid, RootCause, ServiceName, WayOut, Webhook, WebhookKind,
};

/// Something that is wrong: what, where, how it is known, and what to do.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    pub cause: Cause,
    pub timing: Option<Timing>,
    pub subject: Subject,
    pub summary: String,
    pub evidence: Vec<Evidence>,
    /// It follows the root cause, if that is known.
    pub fix: Fix,
    pub root_cause: Option<Box<RootCause>>,
    /// What could not be read, and might have shown the root cause.
    pub unread: Vec<String>,
}

/// A diagnosis for someone to read, with the way out as the cluster is at that time. It cannot be changed.
#[derive(Clone, Debug)]
pub struct Finding {
    diagnosis: Diagnosis,
    way_out: WayOut,
    cluster_flags: ClusterFlags,
}

impl Finding {
    pub fn new(diagnosis: Diagnosis, way_out: WayOut, cluster_flags: ClusterFlags) -> Self {
        Self { diagnosis, way_out, cluster_flags }
    }

    pub fn way_out(&self) -> &WayOut {
        &self.way_out
    }

    pub fn cluster_flags(&self) -> &ClusterFlags {
        &self.cluster_flags
    }

    /// An agent's own flags name the files and contexts of its host.
    pub fn for_a_reader_with(&self, cluster_flags: &ClusterFlags) -> Self {
        Self { cluster_flags: cluster_flags.clone(), ..self.clone() }
    }

    /// The same as a statement about the target, and not about one call or connection.
    pub fn about_the_target(&self, target: &str) -> Self {
        let mut diagnosis = Diagnosis { timing: None, ..self.diagnosis.clone() };
        diagnosis.subject.names.target = Some(target.into());
        Self { diagnosis, ..self.clone() }
    }

    /// What is over needs no workaround.
    pub fn in_hindsight(self) -> Self {
        Self { way_out: WayOut { blocked: self.way_out.blocked, ..WayOut::default() }, ..self }
    }
}

impl Deref for Finding {
    type Target = Diagnosis;

    fn deref(&self) -> &Diagnosis {
        &self.diagnosis
    }
}

/// Tells one standing diagnosis from another, however each is worded.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DiagnosisKey {
    cause: Cause,
    pid: Option<Pid>,
    dst: Option<SocketAddr>,
    range: Option<IpNet>,
    target: Option<String>,
    /// Only for a finding that is about webhooks, and not about their target.
    webhooks: Vec<WebhookName>,
}

impl Diagnosis {
    /// The cause with its reason, or with its own summary while no reason is known.
    pub fn in_one_line(&self) -> String {
        let summary = self.root_cause.as_ref().map_or(&self.summary, |found| &found.summary);
        format!("{}: {summary}", self.cause)
    }

    /// With one more sentence in its summary.
    pub fn saying_also(self, sentence: impl AsRef<str>) -> Self {
        Self { summary: format!("{}. {}", self.summary, sentence.as_ref()), ..self }
    }

    pub fn with(mut self, evidence: impl IntoIterator<Item = Evidence>) -> Self {
        self.evidence.extend(evidence);
        self
    }

    /// About only those of its webhooks, if it has any such.
    pub fn narrowed_to(mut self, is_hit: impl Fn(&WebhookName) -> bool) -> Self {
        if self.subject.names.webhooks.iter().any(&is_hit) {
            self.subject.names.webhooks.retain(is_hit);
        }
        self
    }

    /// The pod's own address, or else the one that was dialled.
    pub fn far_end(&self) -> Option<SocketAddr> {
        self.subject.ends.backend.or(self.subject.ends.dst)
    }

    /// Whether two flows' diagnoses differ only in their source port and their times.
    pub fn says_the_same_as(&self, other: &Self) -> bool {
        self.key() == other.key()
            && self.subject.ends.backend == other.subject.ends.backend
            && self.subject.names == other.subject.names
            && (&self.summary, &self.evidence, &self.fix) == (&other.summary, &other.evidence, &other.fix)
    }

    pub fn key(&self) -> DiagnosisKey {
        let Subject { process, ends, names } = &self.subject;
        let webhooks = names.webhooks.iter().filter(|_| names.target.is_none());
        DiagnosisKey {
            cause: self.cause,
            pid: process.as_ref().map(|process| process.pid),
            dst: ends.dst,
            range: ends.range,
            target: names.target.clone(),
            webhooks: webhooks.map(|webhook| WebhookName { failure_policy: None, ..webhook.clone() }).collect(),
        }
    }
}

/// Something that was wrong, and is no longer.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Recovery {
    pub cause: Cause,
    #[serde(flatten)]
    pub timing: Option<Timing>,
    #[serde(flatten)]
    pub subject: Subject,
    pub summary: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Timing {
    /// Ties a stall to its end, and a failed call to the flow that explains it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flow: Option<u64>,
    /// Since `connect()`, or since the unanswered data was sent. For a call, its length.
    pub elapsed_ms: u64,
}

/// What an event is about.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Subject {
    #[serde(flatten)]
    pub process: Option<ProcessName>,
    #[serde(flatten)]
    pub ends: Ends,
    #[serde(flatten)]
    pub names: TargetNames,
}

impl Subject {
    /// For a finding about one webhook, and not about all those behind its target.
    pub fn of_webhook(webhook: &Webhook) -> Self {
        let names = TargetNames {
            service: webhook.server.service().cloned(),
            webhooks: vec![webhook.id.clone()],
            ..TargetNames::default()
        };
        Self { names, ..Self::default() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ProcessName {
    pub pid: Pid,
    pub process: String,
}

/// The addresses of a connection or a path.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Ends {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub src: Option<SocketAddr>,
    /// What the process dialled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dst: Option<SocketAddr>,
    /// Where the packets went, if that differs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<SocketAddr>,
    /// The range of a path event.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub range: Option<IpNet>,
}

/// What the cluster calls a destination.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TargetNames {
    /// The `target` label of the metrics, unless they count it under `other`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend_node: Option<String>,
    /// Every webhook behind the target. For a call, the one that was called.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub webhooks: Vec<WebhookName>,
    /// The names come from a view of the cluster that the API has not confirmed lately.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
    /// What a failure of these webhooks does to requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub impact: Option<String>,
}

impl TargetNames {
    pub fn keys(&self) -> Vec<TargetKey<'_>> {
        target_keys(self.target.as_ref(), self.service.as_ref(), &self.webhooks)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct WebhookName {
    pub name: String,
    pub kind: WebhookKind,
    /// The object that defines it, where that is known. Two configurations may hold webhooks of one name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub configuration: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure_policy: Option<FailurePolicy>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<u32>,
}

impl WebhookName {
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout_seconds.map(|seconds| Duration::from_secs(seconds.into()))
    }

    pub fn effect_of_failure(&self) -> &'static str {
        self.kind.effect_of_failure(self.failure_policy)
    }

    pub fn new(name: impl Into<String>, kind: WebhookKind) -> Self {
        Self { name: name.into(), kind, configuration: None, failure_policy: None, timeout_seconds: None }
    }

    pub fn identity(&self) -> (WebhookKind, &str, Option<&str>) {
        (self.kind, &self.name, self.configuration.as_deref())
    }

    /// Its policy and timeout may have changed, and either's configuration may be unknown.
    pub fn is(&self, other: &Self) -> bool {
        let configurations = self.configuration.as_ref().zip(other.configuration.as_ref());
        (&self.name, self.kind) == (&other.name, other.kind) && configurations.is_none_or(|(own, other)| own == other)
    }
}

/// Two events are about the same target if they share one of these. With no kubeconfig, a flow knows
/// only its address, and a call also its Service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TargetKey<'a> {
    Target(Cow<'a, str>),
    Webhook(Cow<'a, str>),
}

impl TargetKey<'_> {
    pub fn into_owned(self) -> TargetKey<'static> {
        match self {
            Self::Target(name) => TargetKey::Target(name.into_owned().into()),
            Self::Webhook(name) => TargetKey::Webhook(name.into_owned().into()),
        }
    }
}

/// Webhooks of different Services may have one name, so names count only for a `url`.
pub fn target_keys<'a>(
    target: Option<&'a String>,
    service: Option<&'a ServiceName>,
    webhooks: &'a [WebhookName],
) -> Vec<TargetKey<'a>> {
    let targets = target.map(String::as_str).into_iter().chain(service.map(ServiceName::as_str));
    let webhooks =
        webhooks.iter().filter(|_| service.is_none()).map(|webhook| TargetKey::Webhook(webhook.name.as_str().into()));
    targets.map(|name| TargetKey::Target(name.into())).chain(webhooks).collect()
}

/// "a, b", or "none".
pub fn listed<T: ToString>(items: &[T]) -> String {
    if items.is_empty() { "none".into() } else { items.iter().map(T::to_string).collect::<Vec<_>>().join(", ") }
}

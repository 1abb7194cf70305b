//! Why a target fails, as far as the cluster's objects, Events and logs show it. A cause says only where its calls stop.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumMessage, VariantArray};

use super::WallTime;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RootCause {
    pub rule: RootRule,
    pub certainty: Certainty,
    pub summary: String,
    /// The most telling comes first.
    pub facts: Vec<Fact>,
}

impl RootCause {
    /// Its facts may differ, since Events repeat and pods are replaced.
    pub fn is_the_same_as(&self, other: &Self) -> bool {
        (self.rule, &self.summary) == (other.rule, &other.summary)
    }

    /// The time of the latest change that it blames.
    pub fn changed_at(&self) -> Option<WallTime> {
        self.facts.iter().filter(|fact| fact.kind == FactKind::Change).filter_map(|fact| fact.time).max()
    }
}

/// The most certain comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Certainty {
    /// The cluster says so itself.
    Stated,
    /// It fits, and began with the outage.
    Correlated,
    /// It fits.
    #[serde(other)]
    Possible,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Fact {
    pub kind: FactKind,
    /// Where it was read, such as "Event on pod guard-0".
    pub source: String,
    /// What looks like a secret is masked.
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<WallTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FactKind {
    /// The cluster's own words: an Event, a condition or a log line.
    Quotation,
    /// Something that someone has changed.
    Change,
    /// How an object stands.
    #[serde(other)]
    State,
}

/// The kinds of reason. Each message is what a page says of it, since a page holds no outside text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display, VariantArray, EnumMessage)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RootRule {
    #[strum(message = "its image cannot be pulled")]
    ImagePull,
    #[strum(message = "a Secret or ConfigMap that its pods need is missing")]
    MountMissing,
    #[strum(message = "its pods exit")]
    Crash,
    #[strum(message = "its pods run out of memory")]
    OutOfMemory,
    #[strum(message = "its pods fail their probes")]
    ProbeFails,
    #[strum(message = "its pods cannot be started on their node")]
    PodCannotStart,
    #[strum(message = "no node takes its pods")]
    Unschedulable,
    #[strum(message = "the nodes that fit its pods are cordoned")]
    NodeCordoned,
    #[strum(message = "the node of its pods is not ready")]
    NodeNotReady,
    #[strum(message = "its pods were evicted")]
    PodRemoved,
    #[strum(message = "its pods cannot be created")]
    PodsRefused,
    #[strum(message = "it blocks what it needs in order to come back")]
    Deadlock,
    #[strum(message = "it is scaled to zero")]
    ScaledToZero,
    #[strum(message = "no workload makes its pods")]
    WorkloadMissing,
    #[strum(message = "a rollout broke it")]
    BadRollout,
    #[strum(message = "a pod stopped before its calls had drained")]
    NoDraining,
    #[strum(message = "its pods count as ready before they listen")]
    ReadyTooSoon,
    #[strum(message = "its Service selects the wrong pods")]
    WrongSelector,
    #[strum(message = "its calls go to the wrong port")]
    WrongPort,
    #[strum(message = "it names a Service that does not exist, and one of a like name does")]
    WrongService,
    #[strum(message = "its Service was deleted")]
    ServiceDeleted,
    #[strum(message = "a sidecar takes its calls")]
    Sidecar,
    #[strum(message = "its replicas behave differently")]
    ReplicasDiffer,
    #[strum(message = "its pods serve an old certificate")]
    StaleCertificate,
    #[strum(message = "its caBundle is missing or out of date")]
    WrongBundle,
    #[strum(message = "its certificate is not issued as it should be")]
    CertificateNotIssued,
    #[strum(message = "its handler panics")]
    Panic,
    #[strum(message = "its ServiceAccount lacks a permission")]
    PermissionMissing,
    #[strum(message = "the apiserver sends its calls to a proxy")]
    Proxy,
    #[strum(message = "the CNI or kube-proxy is down on a node")]
    NetworkPodDown,
    #[strum(message = "several nodes have the same address in the overlay")]
    OverlayAddress,
    #[strum(message = "a NetworkPolicy does not admit its calls")]
    NetworkPolicy,
    #[strum(message = "its log has errors")]
    LogLine,
    #[strum(message = "an Event says what is wrong")]
    Event,
    #[strum(message = "something was changed just before")]
    RecentChange,
    /// A rule of a later release.
    #[serde(other)]
    #[strum(message = "see hookwatch status")]
    Other,
}

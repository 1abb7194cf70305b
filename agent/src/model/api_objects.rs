//! The fields of Kubernetes objects that can explain an outage, under the API's own names. All else is skipped as it is
//! parsed. None of this is ever stored.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, value::RawValue};

use super::{Labels, OutsideText, Selector, WallTime, is_selected};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub labels: Labels,
    pub annotations: BTreeMap<String, OutsideText>,
    pub creation_timestamp: Option<WallTime>,
    pub deletion_timestamp: Option<WallTime>,
    pub owner_references: Vec<ObjectReference>,
    pub managed_fields: Vec<FieldOwner>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ObjectReference {
    pub kind: String,
    pub name: String,
    pub uid: String,
}

/// One entry of `managedFields`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FieldOwner {
    /// The client's name for itself, such as `helm`.
    pub manager: OutsideText,
    /// That of its latest write to any of its fields, in whole seconds.
    pub time: Option<WallTime>,
    pub subresource: String,
    fields_v1: Option<Arc<RawValue>>,
}

impl Metadata {
    /// The clients that have set a field of this name, at any depth.
    pub fn owners_of<'a>(&'a self, field: &str) -> impl Iterator<Item = &'a FieldOwner> + use<'a> {
        let key = format!("\"f:{field}\"");
        let has_it = move |owner: &&FieldOwner| owner.fields_v1.as_ref().is_some_and(|all| all.get().contains(&key));
        self.managed_fields.iter().filter(|owner| owner.subresource != "status").filter(has_it)
    }

    pub fn last_to_set(&self, field: &str) -> Option<&FieldOwner> {
        self.owners_of(field).max_by_key(|owner| owner.time)
    }

    /// A label or an annotation.
    pub fn mark(&self, key: &str) -> Option<&str> {
        let annotation = || self.annotations.get(key).map(OutsideText::unmasked);
        self.labels.get(key).map(String::as_str).or_else(annotation)
    }

    pub fn is_owned_by(&self, owner: &Self) -> bool {
        self.owner_references
            .iter()
            .any(|it| if owner.uid.is_empty() { it.name == owner.name } else { it.uid == owner.uid })
    }
}

/// An object with the members that most kinds have.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ApiObject<Spec> {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: ObjectStatus,
}

impl<Spec> ApiObject<Spec> {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }
}

pub type PodObject = ApiObject<PodSpec>;
pub type NodeObject = ApiObject<NodeSpec>;
pub type ServiceObject = ApiObject<ServiceSpec>;
/// cert-manager's.
pub type CertificateObject = ApiObject<CertificateSpec>;
/// An object of which only the metadata is read.
pub type PlainObject = ApiObject<NoSpec>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NoSpec {}

/// The status of an object of any kind.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectStatus {
    conditions: Option<Vec<Condition>>,
    #[serde(rename = "hostIP")]
    pub host_ip: Option<String>,
    pub phase: String,
    pub reason: String,
    pub message: OutsideText,
    pub start_time: Option<WallTime>,
    pub container_statuses: Vec<ContainerStatus>,
    pub init_container_statuses: Vec<ContainerStatus>,
    pub available_replicas: u32,
    /// Of a Certificate.
    pub not_before: Option<WallTime>,
    pub not_after: Option<WallTime>,
}

impl ObjectStatus {
    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.conditions.iter().flatten()
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions().find(|condition| condition.r#type == kind)
    }

    /// A condition, if it is true.
    pub fn holds(&self, kind: &str) -> Option<&Condition> {
        self.condition(kind).filter(|condition| condition.status == "True")
    }

    /// A condition, if it is false or unknown.
    pub fn lacks(&self, kind: &str) -> Option<&Condition> {
        self.condition(kind).filter(|condition| condition.status != "True")
    }

    /// In the order in which they start.
    pub fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.init_container_statuses.iter().chain(&self.container_statuses)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    pub message: OutsideText,
    pub last_transition_time: Option<WallTime>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: String,
    pub ready: bool,
    pub restart_count: u32,
    pub state: ContainerState,
    pub last_state: ContainerState,
}

impl ContainerStatus {
    /// How it has ended, whether or not it has been started again.
    pub fn last_exit(&self) -> Option<&StateDetails> {
        self.state.terminated.as_ref().or(self.last_state.terminated.as_ref())
    }

    pub fn running_since(&self) -> Option<WallTime> {
        self.state.running.as_ref()?.started_at
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ContainerState {
    pub waiting: Option<StateDetails>,
    pub running: Option<StateDetails>,
    pub terminated: Option<StateDetails>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StateDetails {
    pub reason: String,
    pub message: OutsideText,
    pub exit_code: i32,
    pub started_at: Option<WallTime>,
    pub finished_at: Option<WallTime>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub containers: Vec<ContainerSpec>,
    pub init_containers: Vec<ContainerSpec>,
    pub volumes: Vec<Value>,
    pub node_selector: Labels,
    pub affinity: Value,
    pub tolerations: Vec<Toleration>,
    /// These are only compared, to name those that a rollout has changed.
    #[serde(flatten, skip_serializing)]
    pub others: BTreeMap<String, Value>,
}

/// Every pod mounts this ConfigMap, which Kubernetes keeps in each namespace.
pub const ROOT_CA: &str = "kube-root-ca.crt";

/// The two kinds of object that a pod can mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum MountKind {
    Secret,
    ConfigMap,
}

impl PodSpec {
    pub fn all_containers(&self) -> impl Iterator<Item = &ContainerSpec> {
        self.init_containers.iter().chain(&self.containers)
    }

    /// Those without which it cannot start.
    pub fn needed_mounts(&self) -> impl Iterator<Item = (MountKind, &str)> {
        [MountKind::Secret, MountKind::ConfigMap].into_iter().flat_map(|kind| {
            self.mounted(kind).into_iter().filter(|(_, is_optional)| !is_optional).map(move |(name, _)| (kind, name))
        })
    }

    /// The Secrets or ConfigMaps that it takes files or variables from, each with whether the pod can start without it.
    pub fn mounted(&self, kind: MountKind) -> BTreeMap<&str, bool> {
        let [volume, whole, one_key] = match kind {
            MountKind::Secret => ["secret", "secretRef", "secretKeyRef"],
            MountKind::ConfigMap => ["configMap", "configMapRef", "configMapKeyRef"],
        };
        let projected = self.volumes.iter().filter_map(|it| it["projected"]["sources"].as_array()).flatten();
        let files = self.volumes.iter().chain(projected).map(|source| &source[volume]);
        let variables = self.all_containers().flat_map(|container| {
            let single = container.env.iter().map(|variable| &variable.value_from[one_key]);
            single.chain(container.env_from.iter().map(|source| &source[whole]))
        });
        let named = files.chain(variables).filter_map(|source| {
            Some((source["secretName"].as_str().or(source["name"].as_str())?, source["optional"] == true))
        });
        named.collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerSpec {
    pub name: String,
    pub image: String,
    pub command: Vec<OutsideText>,
    pub args: Vec<OutsideText>,
    pub env: Vec<Variable>,
    pub env_from: Vec<Value>,
    pub resources: Value,
    pub ports: Vec<Value>,
    #[serde(flatten, skip_serializing)]
    pub others: BTreeMap<String, Value>,
}

impl ContainerSpec {
    pub fn memory_limit(&self) -> Option<&str> {
        self.resources["limits"]["memory"].as_str()
    }

    pub fn command_line(&self) -> impl Iterator<Item = &OutsideText> {
        self.command.iter().chain(&self.args)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Variable {
    pub name: String,
    /// It is compared, and never shown.
    #[serde(skip_serializing)]
    pub value: OutsideText,
    pub value_from: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Toleration {
    pub key: String,
    pub operator: String,
    pub value: String,
    pub effect: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    pub unschedulable: bool,
    pub taints: Vec<Taint>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
    pub time_added: Option<WallTime>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceSpec {
    pub selector: Labels,
    pub ports: Vec<ServicePort>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    pub port: u16,
    /// A number or a name.
    pub target_port: Value,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CertificateSpec {
    pub secret_name: String,
    pub dns_names: Vec<String>,
    pub issuer_ref: ObjectReference,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
pub enum WorkloadKind {
    #[default]
    Deployment,
    StatefulSet,
    DaemonSet,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Workload {
    /// The items of a list do not say their kind, so whoever reads one sets it.
    pub kind: WorkloadKind,
    pub metadata: Metadata,
    pub spec: WorkloadSpec,
    pub status: ObjectStatus,
}

/// The DaemonSets of CNIs and service proxies have one of these in their name.
const NETWORK_PROGRAMS: [&str; 13] = [
    "flannel",
    "calico",
    "canal",
    "cilium",
    "weave",
    "antrea",
    "kindnet",
    "kube-router",
    "kube-ovn",
    "ovnkube",
    "aws-node",
    "kube-proxy",
    "cni",
];

pub fn is_part_of_the_network(daemon_set: &str) -> bool {
    NETWORK_PROGRAMS.iter().any(|program| daemon_set.contains(program))
}

impl Workload {
    /// "Deployment guard".
    pub fn title(&self) -> String {
        format!("{} {}", self.kind, self.metadata.name)
    }

    /// As kubectl takes it: `deployment/guard`.
    pub fn reference(&self) -> String {
        format!("{}/{}", self.kind.to_string().to_lowercase(), self.metadata.name)
    }

    /// Whether a Service with this selector selects the pods that the workload makes.
    pub fn makes_pods_for(&self, selector: &Labels) -> bool {
        is_selected(selector, &self.spec.template.metadata.labels)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkloadSpec {
    /// A DaemonSet has none.
    pub replicas: Option<u32>,
    pub selector: Selector,
    pub template: PodObject,
}

/// A ReplicaSet, or the ControllerRevision of a StatefulSet or a DaemonSet. Each holds one version of the pods' template.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Revision {
    pub metadata: Metadata,
    spec: WorkloadSpec,
    data: Option<ApiObject<WorkloadSpec>>,
    revision: Option<u64>,
}

impl Revision {
    pub fn number(&self) -> Option<u64> {
        self.revision.or_else(|| self.metadata.mark("deployment.kubernetes.io/revision")?.parse().ok())
    }

    pub fn template(&self) -> &PodObject {
        &self.data.as_ref().map_or(&self.spec, |data| &data.spec).template
    }

    pub fn has_made(&self, pod: &PodObject) -> bool {
        let hash = pod.metadata.labels.get("controller-revision-hash");
        pod.metadata.is_owned_by(&self.metadata) || hash.is_some_and(|hash| self.metadata.name.ends_with(hash))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterEvent {
    pub involved_object: ObjectReference,
    pub r#type: String,
    pub reason: String,
    #[serde(deserialize_with = "latest_message")]
    pub message: OutsideText,
    first_timestamp: Option<WallTime>,
    last_timestamp: Option<WallTime>,
    /// The scheduler's Events have these two in place of the timestamps.
    event_time: Option<WallTime>,
    series: Option<EventSeries>,
}

/// Once an object has had ten Events of one reason, Kubernetes keeps only the latest message, behind a prefix.
fn latest_message<'de, D: Deserializer<'de>>(deserializer: D) -> Result<OutsideText, D::Error> {
    let message = String::deserialize(deserializer)?;
    Ok(message.trim_start_matches("(combined from similar events): ").into())
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EventSeries {
    last_observed_time: Option<WallTime>,
}

impl ClusterEvent {
    pub fn first_time(&self) -> Option<WallTime> {
        self.first_timestamp.or(self.event_time).or(self.last_timestamp)
    }

    pub fn last_time(&self) -> Option<WallTime> {
        let of_the_series = self.series.as_ref().and_then(|series| series.last_observed_time);
        of_the_series.max(self.last_timestamp).or(self.first_time())
    }

    /// A StatefulSet's pod has the name of the one before it.
    pub fn is_about(&self, kind: &str, object: &Metadata) -> bool {
        let ObjectReference { kind: own_kind, name, uid } = &self.involved_object;
        own_kind == kind && *name == object.name && (uid.is_empty() || object.uid.is_empty() || *uid == object.uid)
    }
}

pub type Budget = ApiObject<BudgetSpec>;

/// That of a PodDisruptionBudget. Each limit is a number or a percentage.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetSpec {
    /// With none, it covers no pod.
    pub selector: Option<Selector>,
    min_available: Value,
    max_unavailable: Value,
}

impl BudgetSpec {
    /// Kubernetes rounds a percentage up, for either limit.
    pub fn pods_kept_of(&self, replicas: u32) -> u32 {
        let count = |limit: &Value| match limit.as_str() {
            Some(percentage) => {
                Some(percentage.strip_suffix('%')?.parse::<u32>().ok()?.saturating_mul(replicas).div_ceil(100))
            }
            None => limit.as_u64()?.try_into().ok(),
        };
        count(&self.min_available)
            .or(count(&self.max_unavailable).map(|most| replicas.saturating_sub(most)))
            .unwrap_or(0)
    }
}

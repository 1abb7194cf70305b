//! What hookwatch keeps of webhooks' pods. They are part of the cache's format.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Labels, WallTime};

/// One that a webhook's Service selects.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub name: String,
    pub labels: Labels,
    pub named_ports: BTreeMap<String, u16>,
    /// All that its containers declare, but for a mesh's sidecar.
    pub ports: BTreeSet<u16>,
    /// Its node's address.
    pub host: Option<IpAddr>,
    pub host_network: bool,
    pub state: PodState,
    pub started: Option<WallTime>,
    pub is_terminating: bool,
    pub restarts: u32,
    /// Kubernetes's word for how a container last ended, such as `OOMKilled`.
    pub last_exit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub running_again_since: Option<WallTime>,
    /// The image that it cannot pull.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub missing_image: Option<String>,
    /// As kubectl takes it: `deployment/guard`.
    pub owner: Option<String>,
    pub sidecar: Option<Sidecar>,
}

impl Pod {
    /// It differs between the pods of a workload while that is rolled out.
    pub fn revision(&self) -> Option<&String> {
        self.labels.get("pod-template-hash").or(self.labels.get("controller-revision-hash"))
    }
}

/// Ordered by how much it explains.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "state", content = "reason", rename_all = "snake_case")]
pub enum PodState {
    OutOfMemory,
    CrashLooping,
    /// With the word that Kubernetes has for what it waits for, such as `ImagePullBackOff`.
    Pending(String),
    /// It runs, and fails its readiness probe.
    NotReady,
    Ended,
    #[default]
    Ready,
}

/// The proxy of a service mesh, which takes a pod's incoming connections.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sidecar {
    pub container: String,
    /// The pod's annotation for the ports that the proxy leaves alone.
    pub annotation: String,
    pub exempt_ports: Vec<u16>,
}

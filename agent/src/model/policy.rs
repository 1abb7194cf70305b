//! What hookwatch keeps of NetworkPolicies and of webhooks' pods. Both are part of the cache's format.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Labels, Selector};

/// One that restricts ingress.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NetworkPolicy {
    pub name: String,
    pub pods: Selector,
    pub ingress: Vec<IngressRule>,
}

/// An empty list admits all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct IngressRule {
    pub from: Vec<PolicyPeer>,
    pub ports: Vec<PolicyPort>,
}

/// One with no block selects pods, and the apiserver's address is no pod's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyPeer {
    pub ip_block: Option<IpBlock>,
}

/// The ranges stay text, since the API accepts forms that Rust does not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct IpBlock {
    pub cidr: String,
    pub except: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyPort {
    pub protocol: Option<String>,
    pub port: Option<PortReference>,
    pub end_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum PortReference {
    Number(u16),
    Name(String),
}

/// One that a webhook's Service selects.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub name: String,
    pub labels: Labels,
    pub named_ports: BTreeMap<String, u16>,
    /// Its node's address.
    pub host: Option<IpAddr>,
    pub host_network: bool,
    pub state: PodState,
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

impl IngressRule {
    /// What cannot be told counts as admitted.
    pub fn may_admit(&self, source: IpAddr, port: u16, pod: Option<&Pod>) -> bool {
        let holds = |range: &String| range.parse::<IpNet>().ok().map(|range| range.contains(&source));
        let mut blocks = self.from.iter().filter_map(|peer| peer.ip_block.as_ref());
        let is_from = |block: &IpBlock| {
            holds(&block.cidr) != Some(false) && !block.except.iter().any(|range| holds(range) == Some(true))
        };
        let is_to = |own: &PolicyPort| {
            own.protocol.as_deref().is_none_or(|protocol| protocol == "TCP")
                && match &own.port {
                    None => true,
                    Some(PortReference::Number(first)) => (*first..=own.end_port.unwrap_or(*first)).contains(&port),
                    Some(PortReference::Name(name)) => pod.is_none_or(|pod| pod.named_ports.get(name) == Some(&port)),
                }
        };
        (self.from.is_empty() || blocks.any(is_from)) && (self.ports.is_empty() || self.ports.iter().any(is_to))
    }
}

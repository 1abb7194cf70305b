//! What hookwatch keeps of NetworkPolicies. It is part of the cache's format.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Selector;
use crate::model::Pod;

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

/// Where a call comes from, as a NetworkPolicy sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallSource {
    Host(IpAddr),
    /// A control plane whose address is not known.
    SomeHost,
    /// The far end of a tunnel.
    SomePod,
}

impl IngressRule {
    /// What cannot be told counts as admitted.
    pub fn may_admit(&self, source: CallSource, port: u16, pod: Option<&Pod>) -> bool {
        let holds = |range: &String| match source {
            CallSource::Host(address) => range.parse::<IpNet>().ok().map(|range| range.contains(&address)),
            CallSource::SomeHost | CallSource::SomePod => None,
        };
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
        (self.from.is_empty() || source == CallSource::SomePod || blocks.any(is_from))
            && (self.ports.is_empty() || self.ports.iter().any(is_to))
    }
}

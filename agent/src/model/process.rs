//! A watched process, and what its configuration says about where it dials.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Netns, ProcessName, Webhook};

pub const KUBELET_PORT: u16 = 10250;
/// Ports on which to see whether a pod is reached at all: the two that cloud firewalls allow from the
/// control plane by default, and one that nothing uses.
pub const OTHER_PORTS: [u16; 3] = [443, KUBELET_PORT, 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Pid(pub u32);

impl fmt::Display for Pid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    pub pid: Pid,
    pub name: String,
    pub uid: u32,
    pub netns: Netns,
    pub profile: Profile,
}

impl Process {
    pub fn name(&self) -> ProcessName {
        ProcessName { pid: self.pid, process: self.name.clone() }
    }
}

/// What the BPF programs are to follow. The engine narrows it further.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub processes: BTreeMap<Pid, Coverage>,
    /// Those in which a kubelet runs too.
    pub kubelets: BTreeSet<Pid>,
    pub ranges: BTreeSet<IpNet>,
    pub addresses: BTreeSet<SocketAddr>,
}

/// Which of a process's connections are followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// Those to the filter's ranges and addresses.
    Listed,
    Everything,
}

/// An apiserver's settings, from a running process or from a file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub service_ranges: Vec<IpNet>,
    /// No range was configured, and `service_ranges` holds the program's default.
    pub ranges_assumed: bool,
    /// `--enable-aggregator-routing`: it dials pods, not ClusterIPs.
    pub dials_pods: bool,
    /// Where pods are, if the distribution says so.
    pub pod_ranges: Vec<IpNet>,
    /// It is no apiserver, but Konnectivity's agent, which dials the pods for one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_tunnel_agent: bool,
    /// A kubelet runs in the same process.
    pub has_kubelet: bool,
    /// Ports of etcd, the kubelets and the like, whose connections are not ours to judge.
    pub other_ports: Vec<u16>,
    pub proxy: Option<Proxy>,
    /// Authentication, authorization and audit webhooks, and those of static admission manifests.
    pub own_webhooks: Vec<OwnWebhook>,
    pub egress: Egress,
    /// The `WebhookRoundTripLoadBalancing` feature gate, where it is set.
    pub resolves_per_request: Option<bool>,
    /// Its admission configuration names a kubeconfig, which may hold a client certificate for webhooks.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_admission_credentials: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proxy {
    /// Host and port alone. Credentials never get this far.
    pub address: String,
    pub no_proxy: String,
    pub has_credentials: bool,
    /// Its URL is not plain `http`, so only the apiserver knows how to talk to it.
    pub has_other_scheme: bool,
}

/// One that the apiserver's own files configure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnWebhook {
    pub webhook: Webhook,
    pub has_client_certificate: bool,
    /// What its host's name resolves to. `None` until a name server has answered.
    pub addresses: Option<Vec<std::net::IpAddr>>,
}

/// How traffic for the cluster leaves the apiserver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Egress {
    #[default]
    Direct,
    /// Through an HTTP CONNECT proxy, which dials the pods itself if it runs on this host.
    Proxy(SocketAddr),
    /// Through a proxy in the same process, as in k3s.
    OwnProxy,
    Tunnel(TunnelKind),
    /// There is an egress selector file, and it could not be read.
    Unreadable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TunnelKind {
    /// Only Konnectivity speaks this.
    Grpc,
    /// Konnectivity, Envoy, or any other proxy that takes an HTTP CONNECT.
    HttpConnect,
    /// k3s's own, through the agent on the pod's node.
    K3sAgents,
    Unknown,
}

impl Egress {
    pub fn is_tunnel(self) -> bool {
        matches!(self, Self::Tunnel(_))
    }

    /// Whether something other than the apiserver dials the pods.
    pub fn is_indirect(self) -> bool {
        !matches!(self, Self::Direct | Self::Unreadable)
    }
}

impl Proxy {
    pub fn host_and_port(&self) -> Option<(String, u16)> {
        let authority: http::uri::Authority = self.address.parse().ok()?;
        let port = authority.port_u16().unwrap_or(if self.has_other_scheme { 443 } else { 80 });
        Some((authority.host().trim_matches(['[', ']']).to_lowercase(), port))
    }
}

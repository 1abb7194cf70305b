//! A watched process, and what its configuration says about where it dials.

use std::fmt;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Netns;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Pid(pub u32);

impl fmt::Display for Pid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: Pid,
    pub name: String,
    pub netns: Netns,
    pub profile: Profile,
}

/// An apiserver's settings, from a running process or from a file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub service_ranges: Vec<IpNet>,
    /// No range was configured, and `service_ranges` holds the program's default.
    pub ranges_assumed: bool,
    /// `--enable-aggregator-routing`: it dials pods, not ClusterIPs.
    pub dials_pods: bool,
    /// Ports of etcd and the kubelets, whose connections are not ours to judge.
    pub other_ports: Vec<u16>,
    pub proxy: Option<Proxy>,
    pub egress: Egress,
    /// The `WebhookRoundTripLoadBalancing` feature gate, where it is set.
    pub resolves_per_request: Option<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Proxy {
    /// Host and port alone. Credentials never get this far.
    pub address: String,
    pub no_proxy: String,
}

/// How traffic for the cluster leaves the apiserver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Egress {
    #[default]
    Direct,
    Tunnel,
    /// There is an egress selector file, and it could not be read.
    Unreadable,
}

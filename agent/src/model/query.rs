//! What the engine asks of the outside world, and the answers. Each query gets exactly one.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{CertificateFault, Interfaces, Netns, Route, Symptom, Tcp, Tracking, Trust, Usage};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Query {
    /// The kernel answers these at once, over netlink.
    Kernel(Netns, KernelQuery),
    Dial(Dial),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum KernelQuery {
    Route { to: SocketAddr },
    Interfaces,
    Neighbour { device: u32, address: IpAddr },
    Tracking { from: SocketAddr, to: SocketAddr },
    ConntrackUsage,
}

/// One TCP and TLS handshake, as the apiserver would make it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Dial {
    pub address: SocketAddr,
    pub server_name: String,
    pub trust: Trust,
    /// For each of the two handshakes.
    pub timeout: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Route(Route),
    Interfaces(Arc<Interfaces>),
    /// Whether ARP or NDP is asking, or has asked, in vain.
    NeighbourSilent(bool),
    Tracking(Tracking),
    ConntrackUsage(Usage),
    Dialled(DialOutcome),
    /// The kernel could not be asked.
    Unavailable,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DialOutcome {
    Passed(Duration),
    BadCertificate(CertificateFault),
    NotTls,
    /// The handshake failed before a certificate was shown.
    TlsFailed,
    Failed {
        symptom: Symptom,
        source: Option<SocketAddr>,
        tcp: Option<Tcp>,
    },
    /// This process could not try, for want of descriptors or the like.
    NotTried(String),
}

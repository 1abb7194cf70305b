//! What the engine asks of the outside world, and the answers. Each query gets exactly one.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    Blackhole, CertificateFault, Dropped, Interfaces, Netns, NextHop, PodPort, ProbeReport, ProbeRequest, Relay,
    Relayed, Route, Sender, Symptom, Tcp, Tracking, Trust, Tunnel, Usage,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Query {
    /// The kernel answers these at once, over netlink.
    Kernel(Netns, KernelQuery),
    /// The latest of a tunnel's packets to or from this node that the BPF programs saw dropped.
    OuterDrop(Netns, IpAddr),
    Dial(Dial),
    Probe(Netns, ProbeRequest),
    Relay(Relay),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum KernelQuery {
    Route {
        to: SocketAddr,
        sender: Sender,
    },
    /// The routes for each firewall mark that a routing rule names.
    MarkedRoutes {
        to: SocketAddr,
        sender: Sender,
    },
    Blackhole {
        address: IpAddr,
    },
    /// Where a tunnel device sends what is routed to `next_hop` for `to`.
    FarNode {
        device: u32,
        next_hop: IpAddr,
        to: IpAddr,
    },
    Interfaces,
    Neighbour {
        device: u32,
        address: IpAddr,
    },
    Tracking {
        from: SocketAddr,
        to: SocketAddr,
    },
    ConntrackUsage,
}

/// One TCP and TLS handshake, as the apiserver would make it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Dial {
    pub address: SocketAddr,
    pub server_name: String,
    pub trust: Trust,
    /// A port-forward to try first.
    pub through: Option<PodPort>,
    /// For each of the two handshakes.
    pub timeout: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Route(Route),
    MarkedRoutes(Vec<(u32, NextHop)>),
    Blackhole(Blackhole),
    FarNode(Tunnel),
    OuterDrop(Dropped),
    Probed(Box<ProbeReport>),
    Relayed(Relayed),
    Interfaces(Arc<Interfaces>),
    /// Whether ARP or NDP is asking, or has asked, in vain.
    NeighbourSilent(bool),
    Tracking(Tracking),
    ConntrackUsage(Usage),
    Dialled(Dialled),
    /// It could not be asked, or there is no such thing.
    Unavailable,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dialled {
    pub outcome: DialOutcome,
    pub source: Option<SocketAddr>,
    /// The connection as the BPF programs saw it, if they watched.
    pub flow: Option<Box<super::Flow>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DialOutcome {
    Passed {
        took: Duration,
        validity: Option<Validity>,
    },
    BadCertificate(CertificateFault),
    NotTls,
    /// The handshake failed before a certificate was shown.
    TlsFailed,
    Failed {
        symptom: Symptom,
        tcp: Option<Tcp>,
    },
    /// This process could not try, for want of descriptors or the like.
    NotTried(String),
    /// A port-forward could not be had, and what a direct dial met says nothing about the pod.
    NotForwarded(String),
}

/// Of a certificate that is valid now.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Validity {
    pub left: Duration,
    pub whole: Duration,
}

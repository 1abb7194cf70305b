//! What a look-up asks of this host, and the answers. Each query gets exactly one.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    Blackhole, Dropped, Interfaces, Netns, NextHop, ProbeReport, ProbeRequest, Route, Sender, Tracking, Tunnel, Usage,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Query {
    /// The kernel answers these at once, over netlink.
    Kernel(Netns, KernelQuery),
    /// The latest of a tunnel's packets to or from this node that the BPF programs saw dropped.
    OuterDrop(Netns, IpAddr),
    Probe(Netns, ProbeRequest),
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Route(Route),
    MarkedRoutes(Vec<(u32, NextHop)>),
    Blackhole(Blackhole),
    FarNode(Tunnel),
    OuterDrop(Dropped),
    Probed(Box<ProbeReport>),
    Interfaces(Arc<Interfaces>),
    /// Whether ARP or NDP is asking, or has asked, in vain.
    NeighbourSilent(bool),
    Tracking(Tracking),
    ConntrackUsage(Usage),
    /// It could not be asked, or there is no such thing.
    Unavailable,
}

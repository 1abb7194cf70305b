//! The way that packets take from this host to one address.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;

use crate::{
    diagnose::targets::Target,
    model::{
        Blackhole, Direction, Dropped, Endpoint, Ends, Entry, Evidence, Family, Interfaces, Layer, Netns, NextHop, Pod,
        ProbeReport, Process, Profile, Query, Route, ServiceRouting, Subject, Tracking, Tunnel, Usage, can_be_answered,
    },
};

/// Whose packets they are.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub netns: Netns,
    /// `None` for this process's own user.
    pub uid: Option<u32>,
    /// This host's name.
    pub node: Arc<str>,
}

/// What is known beforehand. The look-ups then fill in `facts`.
#[derive(Clone, Debug)]
pub struct Path {
    pub origin: Origin,
    /// What the process passes to `connect()`.
    pub asked: SocketAddr,
    /// The range that `asked` stands for, if the path is that to a range.
    pub range: Option<IpNet>,
    /// The ClusterIP by which `asked` is reached, where `asked` is an endpoint that nobody has dialled.
    pub cluster_ip: Option<SocketAddr>,
    /// Set where `asked` is a ClusterIP.
    pub routing: Option<ServiceRouting>,
    pub target: Option<Arc<Target>>,
    pub source: Option<SocketAddr>,
    /// The socket's peer. It differs from `asked` behind a socket load balancer.
    pub peer: SocketAddr,
    /// Where the BPF programs saw the SYN go.
    pub sent_to: Option<SocketAddr>,
    /// The socket's firewall mark.
    pub mark: u32,
    pub dropped: Option<Dropped>,
    /// The connection's conntrack entry while it worked.
    pub earlier: Option<Entry>,
    /// The device of this path while it worked.
    pub earlier_device: Option<u32>,
    /// A tunnel device of the pod network that has gone down or been deleted, and has not come back.
    pub lost_tunnel: Option<String>,
    pub facts: Facts,
}

/// The answers to the look-ups.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub tracking: Tracking,
    pub route: Route,
    /// Routing runs again after NAT.
    pub backend_route: Option<Route>,
    /// The source that the host picks for [`Path::cluster_ip`].
    pub service_source: Option<IpAddr>,
    /// The mark that `backend_route` is for, where that is not the socket's.
    pub mark: Option<u32>,
    /// Other routes that the packet takes if the firewall marks it so.
    pub marked_routes: Vec<(u32, NextHop)>,
    pub blackhole: Option<Blackhole>,
    /// With the far node for this destination.
    pub tunnel: Option<Tunnel>,
    pub outer_route: Option<Route>,
    pub probe: Option<Box<ProbeReport>>,
    pub source_gone: bool,
    /// The packets for the pod leave by the same way as those for any address on the internet.
    pub takes_default_route: bool,
    /// Read only where a rule may need them.
    pub interfaces: Option<Arc<Interfaces>>,
    pub silent_neighbour: Option<IpAddr>,
    pub usage: Option<Usage>,
    /// The queries that got no answer.
    pub unanswered: Vec<Query>,
}

impl Origin {
    pub fn of(process: &Process, node: &Arc<str>) -> Self {
        Self { netns: process.netns, uid: Some(process.uid), node: node.clone() }
    }

    pub fn path_to(&self, asked: SocketAddr) -> Path {
        Path {
            origin: self.clone(),
            asked,
            range: None,
            cluster_ip: None,
            routing: None,
            target: None,
            source: None,
            peer: asked,
            sent_to: None,
            mark: 0,
            dropped: None,
            earlier: None,
            earlier_device: None,
            lost_tunnel: None,
            facts: Facts::default(),
        }
    }

    /// One address stands for the range. The first is often the API's own, with its own route.
    pub fn path_to_range(&self, range: IpNet) -> Path {
        let address = SocketAddr::new(range.hosts().nth(2).unwrap_or(range.addr()), 443);
        Path { range: Some(range), ..self.path_to(address) }
    }

    /// One for each address that an apiserver needs a route to.
    pub fn paths_to_target(&self, target: &Arc<Target>, apiserver: &Profile) -> Vec<Path> {
        let path = |address| Path {
            target: Some(target.clone()),
            cluster_ip: target.cluster_ip_for(address, apiserver),
            ..self.path_to(address)
        };
        target.dialled(apiserver).into_iter().map(path).collect()
    }
}

impl Path {
    /// The way onto the wire, which for a tunnel is that of its outer packets, and the neighbour there.
    pub fn next_hop(&self) -> Option<(&NextHop, IpAddr)> {
        let outer = self.facts.outer_route.as_ref().and_then(Route::hop).zip(self.tunnel().and_then(|it| it.remote));
        let (hop, to) = outer.or(self.routed_hop().zip(Some(self.far_end().ip())))?;
        (!hop.local).then_some((hop, hop.via.unwrap_or(to)))
    }

    pub fn tunnel(&self) -> Option<Tunnel> {
        self.facts.tunnel.or_else(|| self.routed_hop()?.link.tunnel)
    }

    /// What the cluster says of the far end.
    pub fn endpoint(&self) -> Option<&Endpoint> {
        self.target.as_ref()?.endpoint(self.far_end())
    }

    pub fn leads_to_a_removed_endpoint(&self) -> bool {
        let Some(Target { endpoints: Some(listed), retired, stale, .. }) = self.target.as_deref() else { return false };
        let is_among = |endpoints: &[Endpoint]| endpoints.iter().any(|endpoint| endpoint.address == self.far_end());
        // An address that an old view does not list may be newer than the view.
        !is_among(listed) && (is_among(retired) || (!stale && self.backend().is_some()))
    }

    pub fn pod(&self) -> Option<&Pod> {
        self.target.as_ref()?.pod(self.far_end())
    }

    /// Whether the far end is a pod that has its node's own address.
    pub fn leads_to_a_node(&self) -> bool {
        self.pod().is_some_and(|pod| pod.host_network || pod.host == Some(self.far_end().ip()))
    }

    /// The far end's node, if that is known not to be this host.
    pub fn other_node(&self) -> Option<&str> {
        let short = |name: &str| name.split('.').next().map(str::to_lowercase);
        self.endpoint()?.node.as_deref().filter(|node| short(node) != short(&self.origin.node))
    }

    pub fn far_node_address(&self) -> Option<IpAddr> {
        self.tunnel().and_then(|tunnel| tunnel.remote).or_else(|| self.pod()?.host)
    }

    /// What a finding on this path is about, but for the process.
    pub fn subject(&self) -> Subject {
        let names = self.target.as_ref().map(|target| target.names(Some(self.far_end()))).unwrap_or_default();
        Subject { process: None, ends: self.ends(), names }
    }

    fn ends(&self) -> Ends {
        let dst = self.range.is_none().then_some(self.asked);
        Ends { src: self.source, dst, backend: self.backend(), range: self.range }
    }

    /// An address as a verdict names it: by its range, if it only stands for that.
    pub fn named(&self, address: IpAddr) -> String {
        self.range.filter(|_| address == self.asked.ip()).map_or(address.to_string(), |range| range.to_string())
    }

    pub fn family(&self) -> Family {
        Family::of(self.peer.ip())
    }

    pub fn entry(&self) -> Option<Entry> {
        if let Tracking::Entry(entry) = self.facts.tracking { Some(entry) } else { None }
    }

    /// Where the packets really go, if that is not where the process sent them.
    pub fn backend(&self) -> Option<SocketAddr> {
        // A packet dropped on the way out leaves no conntrack entry, but it was translated.
        let dropped = self.dropped.as_ref().and_then(|dropped| dropped.remote);
        [
            self.entry().map(|entry| entry.backend),
            dropped,
            self.sent_to,
            self.earlier.map(|entry| entry.backend),
            Some(self.peer),
        ]
        .into_iter()
        .flatten()
        .next()
        .filter(|backend| *backend != self.asked)
    }

    pub fn far_end(&self) -> SocketAddr {
        self.backend().unwrap_or(self.asked)
    }

    /// Whether it is that to a ClusterIP for which no backend is known to have been picked.
    pub fn is_untranslated(&self) -> bool {
        self.routing.is_some() && self.backend().is_none()
    }

    /// The route that the packet takes in the end.
    pub fn last_route(&self) -> &Route {
        self.facts.backend_route.as_ref().unwrap_or(&self.facts.route)
    }

    pub fn routed_hop(&self) -> Option<&NextHop> {
        self.last_route().hop()
    }

    /// Whether it was a tunnel's packet around the connection's own that this host dropped.
    pub fn dropped_outer_packet(&self) -> bool {
        self.dropped.as_ref().is_some_and(|dropped| dropped.layer == Layer::Outer)
    }

    /// The source that the socket has, or that it would get, cannot be answered.
    pub fn source_unusable(&self) -> bool {
        let Some(hop) = self.facts.route.hop().filter(|hop| !hop.local && can_be_answered(self.peer.ip())) else {
            return false;
        };
        self.facts.source_gone || !self.source.map(|source| source.ip()).or(hop.source).is_some_and(can_be_answered)
    }

    pub fn drop_reason(&self) -> Option<&str> {
        self.dropped.as_ref()?.reason.as_deref()
    }

    pub fn dropped_leaving(&self) -> bool {
        self.dropped.as_ref().is_some_and(|dropped| dropped.direction == Direction::Outbound)
    }

    /// The source as the backend sees it.
    pub fn source_address(&self) -> Option<IpAddr> {
        let source = self.entry().map(|entry| entry.source).or(self.source).map(|source| source.ip());
        source.filter(|ip| !ip.is_unspecified()).or_else(|| self.routed_hop()?.source)
    }

    /// "this host", or its address where that is known.
    pub fn source_name(&self) -> String {
        self.source_address().map_or("this host".into(), |ip| ip.to_string())
    }

    /// "eth0 via 192.0.2.254", to follow "left".
    pub fn exit(&self) -> String {
        let way = match (self.routed_hop(), self.tunnel()) {
            (Some(hop), Some(tunnel)) => format!("{} ({tunnel})", hop.link.name),
            (hop, _) => hop.map_or("this host".into(), ToString::to_string),
        };
        let marked = self
            .facts
            .marked_routes
            .iter()
            .map(|(mark, hop)| format!(" (or {hop}, if the firewall marks it {mark:#x})"));
        [way].into_iter().chain(marked.take(2)).collect()
    }

    /// The facts that every verdict cites.
    pub fn evidence(&self, with_route: bool) -> Vec<Evidence> {
        let mut evidence = Vec::new();
        if self.peer != self.asked {
            evidence.push(Evidence::SocketLb { from: self.asked, to: self.peer });
        }
        if let Some(backend) = self.backend().filter(|backend| *backend != self.peer) {
            evidence.push(Evidence::Nat { from: self.peer, to: backend });
        }
        if let Some(hop) = self.routed_hop().filter(|_| with_route) {
            evidence.push(Evidence::Route { dev: hop.link.name.clone(), via: hop.via });
            evidence.extend(self.tunnel().map(|tunnel| Evidence::Tunnel { dev: hop.link.name.clone(), tunnel }));
        }
        evidence
            .extend(self.facts.mark.or(Some(self.mark)).filter(|mark| *mark != 0).map(|mark| Evidence::Mark { mark }));
        if let Some(dropped) = &self.dropped {
            evidence.push(Evidence::Drop {
                direction: dropped.direction,
                reason: dropped.reason.as_deref().map(str::to_owned),
            });
        }
        evidence
    }
}

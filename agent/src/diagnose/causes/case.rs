//! Everything that is known about one failure, gathered for the rules in `causes`.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    diagnose::memory::{Contact, Loss, Target},
    model::{
        Blackhole, Dial, DialOutcome, Direction, Dropped, Endpoint, Ends, Entry, Evidence, Family, Interfaces, Moment,
        Netns, NextHop, Pod, ProbeReport, Relay, Relayed, Route, ServiceRouting, Subject, Symptom, Tcp, Tracking,
        Tunnel, Usage, can_be_answered,
    },
};

/// Who saw the failure, which decides whether a drop on this host would be known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Observer {
    /// The BPF programs were watching when the packets in question were sent.
    Bpf,
    /// The BPF programs came later, or no packet was sent.
    Nobody,
    /// `check` dialled, and sees no drops. Where it dialled a ClusterIP, it knows whether all the
    /// Service's endpoints answered their own dials.
    OwnDial { endpoints_answer: bool },
    /// `check` runs far from the control plane, so this host's own network does not matter.
    Elsewhere,
}

/// When the agent may send SYNs of its own for a case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Probing {
    #[default]
    Never,
    /// Where they can add to the verdict.
    OnFailure,
    /// All is looked up, whatever the symptom.
    Always,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub netns: Netns,
    pub symptom: Symptom,
    /// The range that `asked` stands for, if the case is about a range.
    pub range: Option<IpNet>,
    /// A handshake to make first. Its outcome then gives the symptom.
    pub dial: Option<Dial>,
    /// A request for the apiserver to pass on. Nothing else is then looked up.
    pub relay: Option<Relay>,
    pub source: Option<SocketAddr>,
    pub asked: SocketAddr,
    /// The socket's peer. It differs from `asked` behind a socket load balancer.
    pub peer: SocketAddr,
    /// Where the BPF programs saw its SYN go.
    pub sent_to: Option<SocketAddr>,
    /// The ClusterIP by which `asked` is reached, where `asked` is an endpoint whose path is untried.
    pub cluster_ip: Option<SocketAddr>,
    /// The socket's firewall mark, and its user.
    pub mark: u32,
    pub uid: Option<u32>,
    /// This host's name.
    pub node: Arc<str>,
    /// When the trouble began.
    pub since: Moment,
    pub probing: Probing,
    pub dropped: Option<Dropped>,
    pub observer: Observer,
    pub tcp: Option<Tcp>,
    /// Set where `asked` is a ClusterIP.
    pub routing: Option<ServiceRouting>,
    pub target: Option<Arc<Target>>,
    /// The connection's conntrack entry while it worked.
    pub earlier: Option<Entry>,
    /// The device of this path while it worked.
    pub earlier_device: Option<u32>,
    /// Routes or addresses have changed between the failure and the look-ups.
    pub overtaken: bool,
    /// The Service has only just got a ready endpoint, which the service proxy may not know yet.
    pub just_became_ready: bool,
    /// What the backend's other connections show.
    pub contact: Contact,
    pub loss: Option<Loss>,
    pub facts: Facts,
}

/// The answers to the look-ups.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub dialled: Option<DialOutcome>,
    pub relayed: Option<Relayed>,
    pub tracking: Tracking,
    pub route: Route,
    /// Routing runs again after NAT.
    pub backend_route: Option<Route>,
    /// The source that the host picks for [`Case::cluster_ip`].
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
    /// Read only where a rule may need them.
    pub interfaces: Option<Arc<Interfaces>>,
    pub silent_neighbour: Option<IpAddr>,
    pub usage: Option<Usage>,
}

impl Case {
    pub fn new(netns: Netns, symptom: Symptom, asked: SocketAddr) -> Self {
        Self {
            netns,
            symptom,
            range: None,
            dial: None,
            relay: None,
            source: None,
            asked,
            peer: asked,
            sent_to: None,
            cluster_ip: None,
            mark: 0,
            uid: None,
            node: Arc::default(),
            since: Moment::default(),
            probing: Probing::Never,
            dropped: None,
            observer: Observer::Nobody,
            tcp: None,
            routing: None,
            target: None,
            earlier: None,
            earlier_device: None,
            overtaken: false,
            just_became_ready: false,
            contact: Contact::Unknown,
            loss: None,
            facts: Facts::default(),
        }
    }

    /// One address stands for the range. The first is often the API's own, with its own route.
    pub fn of_range(netns: Netns, symptom: Symptom, range: IpNet) -> Self {
        let address = SocketAddr::new(range.hosts().nth(2).unwrap_or(range.addr()), 443);
        Self { range: Some(range), ..Self::new(netns, symptom, address) }
    }

    /// The way onto the wire, which for a tunnel is that of its outer packets, and the neighbour there.
    pub fn next_hop(&self) -> Option<(&NextHop, IpAddr)> {
        let outer = self.facts.outer_route.as_ref().and_then(Route::hop).zip(self.tunnel().and_then(|it| it.remote));
        let (hop, to) = outer.or(self.way_out().zip(Some(self.far_end().ip())))?;
        (!hop.local).then_some((hop, hop.via.unwrap_or(to)))
    }

    pub fn tunnel(&self) -> Option<Tunnel> {
        self.facts.tunnel.or_else(|| self.way_out()?.link.tunnel)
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
        let name = self.endpoint()?.pod.as_ref()?;
        self.target.as_ref()?.pods.iter().flatten().find(|pod| pod.name == *name)
    }

    /// The far end's node, if that is known not to be this host.
    pub fn other_node(&self) -> Option<&str> {
        let short = |name: &str| name.split('.').next().map(str::to_lowercase);
        self.endpoint()?.node.as_deref().filter(|node| short(node) != short(&self.node))
    }

    pub fn far_node_address(&self) -> Option<IpAddr> {
        self.tunnel().and_then(|tunnel| tunnel.remote).or_else(|| self.pod()?.host)
    }

    /// What a finding on this case is about, but for the process.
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

    /// Whether a drop on this host that nobody saw can be ruled out. A firewall that lets
    /// `check` through to each endpoint has not dropped its packet to their Service either.
    pub fn not_dropped_unseen(&self) -> bool {
        matches!(self.observer, Observer::Bpf | Observer::OwnDial { endpoints_answer: true })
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

    /// The route that the packet takes in the end.
    pub fn way_out(&self) -> Option<&NextHop> {
        self.facts.backend_route.as_ref().unwrap_or(&self.facts.route).hop()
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
        source.filter(|ip| !ip.is_unspecified()).or_else(|| self.way_out()?.source)
    }

    /// "this host", or its address where that is known.
    pub fn origin(&self) -> String {
        self.source_address().map_or("this host".into(), |ip| ip.to_string())
    }

    /// "eth0 via 192.0.2.254", to follow "left".
    pub fn exit(&self) -> String {
        let way = match (self.way_out(), self.tunnel()) {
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
    pub fn common_evidence(&self) -> Vec<Evidence> {
        let mut evidence = Vec::new();
        if self.peer != self.asked {
            evidence.push(Evidence::SocketLb { from: self.asked, to: self.peer });
        }
        if let Some(backend) = self.backend().filter(|backend| *backend != self.peer) {
            evidence.push(Evidence::Nat { from: self.peer, to: backend });
        }
        if let Some(hop) = self.way_out().filter(|_| self.symptom.may_be_path()) {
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
        if let Symptom::SynError(errno) = self.symptom {
            evidence.push(Evidence::Error { errno, text: nix::errno::Errno::from_raw(errno).desc().to_owned() });
        }
        if let Some(tcp) = &self.tcp {
            evidence.push(Evidence::Tcp {
                unacknowledged: tcp.in_flight,
                unsent: tcp.unsent,
                retransmits: tcp.retransmits,
                window: tcp.window,
            });
        }
        evidence
    }
}

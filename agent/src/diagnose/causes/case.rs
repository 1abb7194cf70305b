//! Everything that is known about one failure, gathered for the rules in `causes`.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;
use strum::VariantArray;

use crate::{
    diagnose::memory::{Contact, Loss, Target},
    model::{
        Answer, Dial, DialOutcome, Direction, Dropped, Ends, Entry, Evidence, Family, Interfaces, KernelQuery, Netns,
        NextHop, Query, Route, ServiceRouting, Subject, Symptom, Tcp, Tracking, Usage, can_be_answered,
    },
};

/// Who saw the failure, which decides whether a drop on this host would be known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Observer {
    /// The probes were watching when the packets in question were sent.
    Probes,
    /// The probes came later, or no packet was sent.
    Nobody,
    /// `check` dialled, and sees no drops. Where it dialled a ClusterIP, it knows whether all the
    /// Service's endpoints answered their own dials.
    OwnDial { endpoints_answer: bool },
}

/// The look-ups for a case, in order. Each may depend on the answers before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum LookUpStep {
    Dial,
    Tracking,
    Route,
    BackendRoute,
    Source,
    Interfaces,
    Neighbour,
    ConntrackUsage,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub netns: Netns,
    pub symptom: Symptom,
    /// The range that `asked` stands for, if the case is about a range.
    pub range: Option<IpNet>,
    /// A handshake to make first. Its outcome then gives the symptom.
    pub dial: Option<Dial>,
    pub source: Option<SocketAddr>,
    pub asked: SocketAddr,
    /// The socket's peer. It differs from `asked` behind a socket load balancer.
    pub peer: SocketAddr,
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
#[derive(Clone, Debug)]
pub struct Facts {
    pub dialled: Option<DialOutcome>,
    pub tracking: Tracking,
    pub route: Route,
    /// Routing runs again after NAT.
    pub backend_route: Option<Route>,
    pub source_gone: bool,
    /// Read only when the route or its source is bad.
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
            source: None,
            asked,
            peer: asked,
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
            facts: Facts {
                dialled: None,
                tracking: Tracking::Unknown,
                route: Route::Unknown,
                backend_route: None,
                source_gone: false,
                interfaces: None,
                silent_neighbour: None,
                usage: None,
            },
        }
    }

    /// One address stands for the range. The first is often the API's own, with its own route.
    pub fn of_range(netns: Netns, symptom: Symptom, range: IpNet) -> Self {
        let address = SocketAddr::new(range.hosts().nth(2).unwrap_or(range.addr()), 443);
        Self { range: Some(range), ..Self::new(netns, symptom, address) }
    }

    /// What to ask at a step, if this symptom calls for it.
    pub fn query(&self, step: LookUpStep) -> Option<Query> {
        let refused = |route: &Route| matches!(route, Route::Refused(_));
        let query = match step {
            LookUpStep::Dial => return self.dial.clone().map(Query::Dial),
            LookUpStep::Tracking => KernelQuery::Tracking { from: self.source?, to: self.peer },
            LookUpStep::Interfaces if self.symptom == Symptom::Planned => KernelQuery::Interfaces,
            _ if matches!(self.symptom, Symptom::Connected | Symptom::Planned) => return None,
            LookUpStep::Route => KernelQuery::Route { to: self.peer },
            _ if !self.symptom.may_be_path() => return None,
            LookUpStep::BackendRoute => {
                KernelQuery::Route { to: self.backend().filter(|backend| *backend != self.peer)? }
            }
            LookUpStep::Source => KernelQuery::Route { to: SocketAddr::new(self.source?.ip(), 1) },
            LookUpStep::Interfaces
                if refused(&self.facts.route)
                    || self.facts.backend_route.as_ref().is_some_and(refused)
                    || self.source_unusable() =>
            {
                KernelQuery::Interfaces
            }
            LookUpStep::Neighbour if self.symptom.unheard() => {
                KernelQuery::Neighbour { device: self.way_out()?.link.index, address: self.next_hop()? }
            }
            LookUpStep::ConntrackUsage if self.symptom.unheard() && self.facts.tracking == Tracking::Absent => {
                KernelQuery::ConntrackUsage
            }
            _ => return None,
        };
        Some(Query::Kernel(self.netns, query))
    }

    /// Takes the answer to a step's query.
    pub fn learn(&mut self, step: LookUpStep, answer: Answer) {
        match answer {
            Answer::Dialled(outcome) => {
                (self.symptom, self.source, self.tcp) = match outcome {
                    DialOutcome::Failed { symptom, source, tcp } => (symptom, source, tcp),
                    _ => (Symptom::Connected, None, None),
                };
                self.facts.dialled = Some(outcome);
            }
            Answer::Route(route) if step == LookUpStep::BackendRoute => self.facts.backend_route = Some(route),
            Answer::Route(route) if step == LookUpStep::Source => {
                self.facts.source_gone = route != Route::Unknown && route.hop().is_none_or(|hop| !hop.local);
            }
            Answer::Route(route) => self.facts.route = route,
            Answer::Tracking(tracking) => self.facts.tracking = tracking,
            Answer::Interfaces(interfaces) => self.facts.interfaces = Some(interfaces),
            Answer::NeighbourSilent(silent) => self.facts.silent_neighbour = self.next_hop().filter(|_| silent),
            Answer::ConntrackUsage(usage) => self.facts.usage = Some(usage),
            Answer::Unavailable => {}
        }
    }

    fn next_hop(&self) -> Option<IpAddr> {
        self.way_out().filter(|hop| !hop.local).map(|hop| hop.via.unwrap_or(self.far_end().ip()))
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
        matches!(self.observer, Observer::Probes | Observer::OwnDial { endpoints_answer: true })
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
        [self.entry().map(|entry| entry.backend), dropped, self.earlier.map(|entry| entry.backend), Some(self.peer)]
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

    pub fn dropped_leaving(&self) -> bool {
        self.dropped.as_ref().is_some_and(|dropped| dropped.direction == Direction::Outbound)
    }

    /// "this host", or its address where that is known.
    pub fn origin(&self) -> String {
        let source = self.entry().map(|entry| entry.source).or(self.source).map(|source| source.ip());
        source.or_else(|| self.way_out()?.source).map_or("this host".into(), |ip| ip.to_string())
    }

    /// "eth0 via 192.0.2.254", to follow "left".
    pub fn exit(&self) -> String {
        self.way_out().map_or("this host".into(), ToString::to_string)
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
        }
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

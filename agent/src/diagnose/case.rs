//! Everything that is known about one failure, gathered for the rules in `causes`.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::directory::Target;
use crate::model::{
    Direction, Dropped, Entry, Evidence, Family, Interfaces, Netns, Network, NextHop, Route, Tcp, Tracking, Usage,
    can_be_answered,
};

/// What went wrong, before any thought of why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Symptom {
    /// Nothing was dialled: only the path is in question.
    Untried,
    NeverSent,
    NoPort,
    /// The SYN has had no answer, and the socket holds no error.
    SynSilent,
    /// The SYN was answered with a TCP reset.
    SynReset,
    /// The attempt got this `errno` from something other than a TCP segment.
    SynError(i32),
    Unacknowledged,
    /// Some of the peer's data does not arrive.
    Gap,
    NotReading,
    HelloUnanswered,
    Unanswered,
    /// The apiserver closed a connection whose call could not be seen while it hung.
    GivenUp,
    PeerClosed {
        reset: bool,
    },
}

impl Symptom {
    pub fn while_connecting(self) -> bool {
        matches!(self, Self::NeverSent | Self::NoPort | Self::SynSilent | Self::SynReset | Self::SynError(_))
    }

    /// A packet should have gone out, and nothing shows that it reached the peer.
    pub fn unheard(self) -> bool {
        matches!(self, Self::SynSilent | Self::SynError(_) | Self::Unacknowledged)
    }

    pub fn may_be_path(self) -> bool {
        self.unheard() || matches!(self, Self::Untried | Self::NeverSent)
    }
}

/// How a service range has been reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Habit {
    #[default]
    Unknown,
    Translated,
    /// It answers with no translation on this host: it is announced to the network.
    Routed,
    /// A socket load balancer rewrites it inside `connect()`.
    Balanced,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub symptom: Symptom,
    pub source: Option<SocketAddr>,
    pub asked: SocketAddr,
    /// The socket's peer. It differs from `asked` behind a socket load balancer.
    pub peer: SocketAddr,
    pub dropped: Option<Dropped>,
    /// Had this host dropped the packets in question, that would be known.
    pub drops_visible: bool,
    pub tcp: Option<Tcp>,
    /// Set where `asked` is a ClusterIP.
    pub habit: Option<Habit>,
    pub target: Option<Arc<Target>>,
    pub names_stale: bool,
    /// The connection's conntrack entry while it worked.
    pub earlier: Option<Entry>,
    /// The device of this path while it worked.
    pub earlier_device: Option<u32>,
    /// Routes or addresses have changed between the failure and the look-ups.
    pub overtaken: bool,
    pub facts: Facts,
}

/// The answers to the look-ups.
#[derive(Clone, Debug)]
pub struct Facts {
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
    pub fn new(symptom: Symptom, asked: SocketAddr) -> Self {
        Self {
            symptom,
            source: None,
            asked,
            peer: asked,
            dropped: None,
            drops_visible: false,
            tcp: None,
            habit: None,
            target: None,
            names_stale: false,
            earlier: None,
            earlier_device: None,
            overtaken: false,
            facts: Facts {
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

    /// Asks the kernel for what this symptom calls for, and no more.
    pub fn look_up(&mut self, netns: Netns, network: &mut dyn Network) {
        if let Some(source) = self.source {
            self.facts.tracking = network.tracking(netns, source, self.peer);
        }
        self.facts.route = network.route(netns, self.peer);
        if !self.symptom.may_be_path() {
            return;
        }
        self.facts.backend_route =
            self.backend().filter(|backend| *backend != self.peer).map(|backend| network.route(netns, backend));
        if let Some(source) = self.source {
            self.facts.source_gone = match network.route(netns, SocketAddr::new(source.ip(), 1)) {
                Route::Found(hop) => !hop.local,
                Route::Refused(_) => true,
                Route::Unknown => false,
            };
        }
        let refused = |route: &Route| matches!(route, Route::Refused(_));
        if refused(&self.facts.route)
            || self.facts.backend_route.as_ref().is_some_and(refused)
            || self.source_unusable()
        {
            self.facts.interfaces = network.interfaces(netns);
        }
        if self.symptom.unheard() {
            let far = self.far_end().ip();
            let next = self.way_out().filter(|hop| !hop.local).map(|hop| (hop.link.index, hop.via.unwrap_or(far)));
            self.facts.silent_neighbour =
                next.filter(|&(device, ip)| network.neighbour_silent(netns, device, ip)).map(|(_, ip)| ip);
            if self.facts.tracking == Tracking::Absent {
                self.facts.usage = network.conntrack_usage(netns);
            }
        }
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

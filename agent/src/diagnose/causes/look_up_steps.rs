//! What is asked about a case, in which order, and what each answer adds to it.

use std::{collections::BTreeSet, net::SocketAddr};

use strum::VariantArray;

use super::{Case, Observer, Probing};
use crate::model::{
    Answer, Cause, DialOutcome, Dialled, Direction, Dropped, KernelQuery, Layer, NextHop, OuterPackets, ProbeDepth,
    ProbeReport, ProbeRequest, Query, Refusal, Route, Sender, Symptom, Tracking, Tunnel, TunnelProtocol,
};

/// Each may depend on the answers before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum LookUpStep {
    Dial,
    Relay,
    Tracking,
    Source,
    ServiceSource,
    Route,
    /// A range is not broken because one of its addresses is.
    OtherAddress,
    BackendRoute,
    MarkedRoutes,
    Blackhole,
    FarNode,
    OuterRoute,
    OuterDrop,
    Interfaces,
    Neighbour,
    ConntrackUsage,
    Probe,
    /// For the mark that the probe's SYN was given.
    ProbedRoute,
}

impl Case {
    /// What to ask at a step, if this case calls for it.
    pub fn query(&self, step: LookUpStep) -> Option<Query> {
        let is_traced = self.probing == Probing::Always;
        let (sender, far_end, facts) = (self.sender(), self.far_end(), &self.facts);
        let is_refused = matches!(self.last_route(), Route::Refused(_)) || matches!(facts.route, Route::Refused(_));
        let has_sent = self.symptom.unheard() || is_traced;
        let query = match step {
            LookUpStep::Dial => return self.dial.clone().map(Query::Dial),
            LookUpStep::Relay => return self.relay.clone().map(Query::Relay),
            _ if self.observer == Observer::Elsewhere => return None,
            LookUpStep::Tracking => KernelQuery::Tracking { from: self.source?, to: self.peer },
            LookUpStep::Interfaces if self.symptom == Symptom::Planned => KernelQuery::Interfaces,
            _ if matches!(self.symptom, Symptom::Connected | Symptom::Planned) && !is_traced => return None,
            LookUpStep::Route if self.cluster_ip.is_some() => {
                KernelQuery::Route { to: self.peer, sender: self.sender_after_firewall() }
            }
            LookUpStep::Route => KernelQuery::Route { to: self.peer, sender },
            _ if !self.symptom.may_be_path() && !is_traced => return None,
            LookUpStep::Source => {
                KernelQuery::Route { to: SocketAddr::new(self.source?.ip(), 1), sender: Sender::default() }
            }
            LookUpStep::ServiceSource => KernelQuery::Route { to: self.cluster_ip?, sender },
            LookUpStep::OtherAddress if is_refused => {
                KernelQuery::Route { to: SocketAddr::new(self.range?.hosts().nth_back(1)?, 443), sender }
            }
            // The kernel routes a packet again once the firewall has translated it, or marked it.
            LookUpStep::BackendRoute => {
                let mark = self.dropped_mark().unwrap_or(sender.mark);
                (far_end != self.peer || mark != sender.mark).then_some(())?;
                KernelQuery::Route { to: far_end, sender: Sender { mark, ..self.sender_after_firewall() } }
            }
            LookUpStep::MarkedRoutes
                if self.dropped.is_none() && if is_refused { self.is_translated() } else { has_sent } =>
            {
                KernelQuery::MarkedRoutes { to: far_end, sender: self.sender_after_firewall() }
            }
            LookUpStep::Blackhole if *self.last_route() == Route::Refused(Refusal::Blackhole) => {
                KernelQuery::Blackhole { address: far_end.ip() }
            }
            LookUpStep::FarNode if has_sent => {
                let hop = self.way_out().filter(|hop| hop.link.tunnel.is_some())?;
                KernelQuery::FarNode {
                    device: hop.link.index,
                    next_hop: hop.via.unwrap_or(far_end.ip()),
                    to: far_end.ip(),
                }
            }
            LookUpStep::OuterRoute if has_sent => {
                KernelQuery::Route { to: SocketAddr::new(self.tunnel()?.remote?, 1), sender: Sender::default() }
            }
            LookUpStep::OuterDrop if has_sent && self.dropped.is_none() && self.observer == Observer::Bpf => {
                return Some(Query::OuterDrop(self.netns, self.tunnel()?.remote?));
            }
            LookUpStep::Interfaces
                if is_refused
                    || self.source_unusable()
                    || (has_sent && self.routing.is_some() && far_end == self.asked) =>
            {
                KernelQuery::Interfaces
            }
            LookUpStep::Neighbour if self.symptom.unheard() => {
                self.next_hop().map(|(hop, address)| KernelQuery::Neighbour { device: hop.link.index, address })?
            }
            LookUpStep::ConntrackUsage if self.symptom.unheard() && facts.tracking == Tracking::Absent => {
                KernelQuery::ConntrackUsage
            }
            LookUpStep::Probe => return Some(Query::Probe(self.netns, self.probe_request()?)),
            LookUpStep::ProbedRoute if !facts.marked_routes.is_empty() => KernelQuery::Route {
                to: far_end,
                sender: Sender { mark: facts.probe.as_ref()?.mark?, ..self.sender_after_firewall() },
            },
            _ => return None,
        };
        Some(Query::Kernel(self.netns, query))
    }

    /// Takes the answer to a step's query.
    pub fn learn(&mut self, step: LookUpStep, answer: Answer) {
        match answer {
            Answer::Dialled(dialled) => self.learn_dial(dialled),
            Answer::Relayed(relayed) => self.facts.relayed = Some(relayed),
            Answer::Route(route) => self.learn_route(step, route),
            Answer::MarkedRoutes(routes) => self.learn_marked_routes(routes),
            Answer::Blackhole(blackhole) => self.facts.blackhole = Some(blackhole),
            Answer::FarNode(tunnel) => {
                // The route itself may name the node.
                let remote =
                    self.tunnel().and_then(|own| own.remote).filter(|_| tunnel.protocol == TunnelProtocol::Ipip);
                self.facts.tunnel = Some(Tunnel { remote: remote.or(tunnel.remote), ..tunnel });
            }
            Answer::OuterDrop(dropped) => self.dropped = Some(dropped).filter(|dropped| dropped.at >= self.since),
            Answer::Probed(report) => self.learn_probe(report),
            Answer::Tracking(tracking) => self.facts.tracking = tracking,
            Answer::Interfaces(interfaces) => self.facts.interfaces = Some(interfaces),
            Answer::NeighbourSilent(silent) => {
                self.facts.silent_neighbour = self.next_hop().filter(|_| silent).map(|(_, address)| address)
            }
            Answer::ConntrackUsage(usage) => self.facts.usage = Some(usage),
            Answer::Unavailable => {}
        }
    }

    pub(super) fn sender(&self) -> Sender {
        let own = self.source.map(|source| source.ip()).filter(|ip| !ip.is_unspecified() && !self.facts.source_gone);
        Sender { source: own.or(self.facts.service_source), mark: self.mark, uid: self.uid }
    }

    /// When the kernel routes an IPv4 packet again, it does so as root.
    fn sender_after_firewall(&self) -> Sender {
        Sender { uid: if self.peer.is_ipv4() { Some(0) } else { self.uid }, ..self.sender() }
    }

    pub(super) fn last_route(&self) -> &Route {
        self.facts.backend_route.as_ref().unwrap_or(&self.facts.route)
    }

    /// Whether the far end is routed only after the firewall has seen the packet.
    fn is_translated(&self) -> bool {
        self.cluster_ip.is_some() || self.facts.backend_route.is_some()
    }

    fn dropped_mark(&self) -> Option<u32> {
        let own = |dropped: &&Dropped| (dropped.direction, dropped.layer) == (Direction::Outbound, Layer::Inner);
        self.dropped.as_ref().filter(own).map(|dropped| dropped.mark)
    }

    fn learn_dial(&mut self, Dialled { outcome, source, flow }: Dialled) {
        (self.symptom, self.tcp) = match outcome {
            DialOutcome::Failed { symptom, tcp } => (symptom, tcp),
            _ => (Symptom::Connected, None),
        };
        (self.source, self.facts.dialled) = (source, Some(outcome));
        if let Some(flow) = flow {
            (self.source, self.peer, self.sent_to) = (flow.local.or(source), flow.peer, flow.sent_to);
            self.dropped = flow.dropped.filter(|_| self.symptom != Symptom::Connected);
            (self.observer, self.since) = (Observer::Bpf, flow.started.unwrap_or(flow.at));
        }
    }

    fn learn_route(&mut self, step: LookUpStep, route: Route) {
        let dropped_mark = self.dropped_mark();
        let facts = &mut self.facts;
        match step {
            LookUpStep::Source => {
                facts.source_gone = route != Route::Unknown && route.hop().is_none_or(|hop| !hop.local)
            }
            LookUpStep::ServiceSource => {
                facts.service_source = route.hop().filter(|hop| !hop.local).and_then(|hop| hop.source)
            }
            LookUpStep::OtherAddress if route.hop().is_none() => {}
            LookUpStep::BackendRoute => (facts.backend_route, facts.mark) = (Some(route), dropped_mark),
            LookUpStep::OuterRoute => facts.outer_route = Some(route),
            LookUpStep::ProbedRoute => {
                if route.hop() != facts.backend_route.as_ref().unwrap_or(&facts.route).hop() {
                    (facts.tunnel, facts.outer_route) = (None, None);
                }
                (facts.backend_route, facts.marked_routes) = (Some(route), Vec::new());
                facts.mark = facts.probe.as_ref().and_then(|probe| probe.mark);
            }
            _ => facts.route = route,
        }
    }

    /// A translated packet with no route is dropped. So one that was not has a mark that gives it one.
    fn learn_marked_routes(&mut self, mut routes: Vec<(u32, NextHop)>) {
        let way = |hop: &NextHop| (hop.link.index, hop.via);
        let mut seen = BTreeSet::from_iter(self.way_out().map(way));
        routes.retain(|(_, hop)| seen.insert(way(hop)));
        if self.way_out().is_none() && !routes.is_empty() {
            let (mark, hop) = routes.remove(0);
            let route = if self.cluster_ip.is_some() {
                &mut self.facts.route
            } else {
                self.facts.backend_route.insert(Route::Unknown)
            };
            (*route, self.facts.mark) = (Route::Found(hop), Some(mark));
        }
        self.facts.marked_routes = routes;
    }

    fn learn_probe(&mut self, report: Box<ProbeReport>) {
        // Where the BPF programs were not watching, the rule that dropped our SYN is all that shows a drop.
        if let Some((direction, _)) = report.dropped_by
            && self.observer != Observer::Bpf
            && self.symptom.while_connecting()
        {
            let dropped =
                Dropped { at: self.since, direction, reason: None, remote: None, mark: 0, layer: Layer::Inner };
            self.dropped.get_or_insert(dropped);
        }
        self.facts.probe = Some(report);
    }

    fn probe_request(&self) -> Option<ProbeRequest> {
        let depth = match self.probing {
            Probing::Never => return None,
            Probing::Always => self.way_out().map(|_| ProbeDepth::WholeWay)?,
            Probing::OnFailure => match super::fault_in(self).map(|verdict| verdict.cause) {
                Some(Cause::DroppedLocally) => ProbeDepth::ThisHost,
                Some(Cause::SynUnanswered | Cause::PeerSilent) | None if self.symptom.unheard() => ProbeDepth::WholeWay,
                _ => return None,
            },
        };
        let devices = self.way_out().into_iter().chain(self.facts.outer_route.as_ref().and_then(Route::hop));
        let is_outer = self.dropped.as_ref().is_some_and(|dropped| dropped.layer == Layer::Outer);
        Some(ProbeRequest {
            // A Service might send it to another backend than the one that fails.
            to: if self.symptom == Symptom::Connected { self.asked } else { self.far_end() },
            backend: self.far_end(),
            source: self.sender().source.filter(|source| source.is_ipv4() == self.far_end().is_ipv4()),
            mark: self.mark,
            node: self.far_node_address(),
            routers_to: self.tunnel().and_then(|tunnel| tunnel.remote).unwrap_or(self.far_end().ip()),
            outer: self.tunnel().filter(|_| is_outer).map(|it| it.port.map_or(OuterPackets::Ipip, OuterPackets::Udp)),
            devices: devices.map(|hop| hop.link.name.clone()).collect(),
            depth,
        })
    }
}

//! What is asked about a path, and in which order. Each question may depend on the answers before it.
//!
//! - A packet that is dropped on the way out leaves no conntrack entry, and a host with no NAT rule may track nothing. So
//!   a missing entry proves nothing, and the dropped packet's own header names the backend.
//! - Routing runs again after NAT, so the backend's route is looked up too.
//! - With only a link-local address and a default route, `connect()` goes ahead. A route is good only if its source is.
//! - Setting a link down deletes its routes and IPv6 addresses. Each path remembers its device, to report `link_down`.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use super::{Failure, Kernel, Observer, Path};
use crate::model::{Answer, KernelQuery, NextHop, Query, Refusal, Route, Sender, Tracking, Tunnel, TunnelProtocol};

/// The connection's conntrack entry, which says how it was translated.
pub async fn translation(path: &mut Path, kernel: &impl Kernel) {
    if let Some(from) = path.source
        && let Answer::Tracking(tracking) = ask(path, KernelQuery::Tracking { from, to: path.peer }, kernel).await
    {
        path.facts.tracking = tracking;
    }
}

/// For a path on which no packet has left.
pub async fn unused_path(path: &mut Path, kernel: &impl Kernel) {
    routes(path, false, kernel).await;
    if is_refused(path) || path.source_unusable() {
        interfaces(path, kernel).await;
    }
}

/// For a path on which packets have left, or should have.
pub async fn used_path(path: &mut Path, kernel: &impl Kernel) {
    routes(path, true, kernel).await;
    tunnel(path, kernel).await;
    if is_refused(path) || path.source_unusable() || path.is_untranslated() {
        interfaces(path, kernel).await;
    }
}

/// As much as the failure's symptom calls for.
pub async fn failed_path(failure: &Failure, path: &mut Path, kernel: &impl Kernel) {
    if failure.symptom.unheard() {
        used_path(path, kernel).await;
        local_losses(failure, path, kernel).await;
        default_route(path, kernel).await;
    } else if failure.symptom.may_be_path() {
        unused_path(path, kernel).await;
    } else {
        translation(path, kernel).await;
        path.facts.route = route(path, path.peer, sender(path), kernel).await;
    }
}

async fn ask(path: &mut Path, query: KernelQuery, kernel: &impl Kernel) -> Answer {
    let query = Query::Kernel(path.origin.netns, query);
    let answer = kernel.ask(query.clone()).await;
    if matches!(answer, Answer::Unavailable | Answer::Route(Route::Unknown) | Answer::Tracking(Tracking::Unknown)) {
        path.facts.unanswered.push(query);
    }
    answer
}

pub(super) async fn route(path: &mut Path, to: SocketAddr, sender: Sender, kernel: &impl Kernel) -> Route {
    match ask(path, KernelQuery::Route { to, sender }, kernel).await {
        Answer::Route(route) => route,
        _ => Route::Unknown,
    }
}

pub(super) fn sender(path: &Path) -> Sender {
    let own = path.source.map(|source| source.ip()).filter(|ip| !ip.is_unspecified() && !path.facts.source_gone);
    Sender { source: own.or(path.facts.service_source), mark: path.mark, uid: path.origin.uid }
}

/// When the kernel routes an IPv4 packet again, it does so as root.
pub(super) fn sender_after_firewall(path: &Path) -> Sender {
    Sender { uid: if path.peer.is_ipv4() { Some(0) } else { path.origin.uid }, ..sender(path) }
}

fn is_refused(path: &Path) -> bool {
    matches!(path.last_route(), Route::Refused(_)) || matches!(path.facts.route, Route::Refused(_))
}

async fn routes(path: &mut Path, has_sent: bool, kernel: &impl Kernel) {
    translation(path, kernel).await;
    if let Some(source) = path.source {
        let to_itself = route(path, SocketAddr::new(source.ip(), 1), Sender::default(), kernel).await;
        path.facts.source_gone = to_itself != Route::Unknown && to_itself.hop().is_none_or(|hop| !hop.local);
    }
    let mut first_sender = sender(path);
    if let Some(cluster_ip) = path.cluster_ip {
        let to_service = route(path, cluster_ip, first_sender, kernel).await;
        path.facts.service_source = to_service.hop().filter(|hop| !hop.local).and_then(|hop| hop.source);
        first_sender = sender_after_firewall(path);
    }
    path.facts.route = route(path, path.peer, first_sender, kernel).await;

    // A range is not broken because one of its addresses is.
    if let Some(other) = path.range.filter(|_| is_refused(path)).and_then(|range| range.hosts().nth_back(1))
        && let found @ Route::Found(_) = route(path, SocketAddr::new(other, 443), sender(path), kernel).await
    {
        path.facts.route = found;
    }

    // The kernel routes a packet again once the firewall has translated it, or marked it.
    let own_drop = path.dropped.as_ref().filter(|_| path.dropped_leaving() && !path.dropped_outer_packet());
    let dropped_mark = own_drop.map(|dropped| dropped.mark);
    let mark = dropped_mark.unwrap_or(path.mark);
    if path.far_end() != path.peer || mark != path.mark {
        let sender = Sender { mark, ..sender_after_firewall(path) };
        path.facts.backend_route = Some(route(path, path.far_end(), sender, kernel).await);
        path.facts.mark = dropped_mark;
    }

    let is_translated = path.cluster_ip.is_some() || path.facts.backend_route.is_some();
    let may_be_marked = if is_refused(path) { is_translated } else { has_sent };
    if may_be_marked && path.dropped.is_none() {
        marked_routes(path, kernel).await;
    }
    if *path.last_route() == Route::Refused(Refusal::Blackhole) {
        let query = KernelQuery::Blackhole { address: path.far_end().ip() };
        if let Answer::Blackhole(blackhole) = ask(path, query, kernel).await {
            path.facts.blackhole = Some(blackhole);
        }
    }
}

/// A translated packet with no route is dropped. So one that was not has a mark that gives it one.
async fn marked_routes(path: &mut Path, kernel: &impl Kernel) {
    let query = KernelQuery::MarkedRoutes { to: path.far_end(), sender: sender_after_firewall(path) };
    let Answer::MarkedRoutes(mut routes) = ask(path, query, kernel).await else { return };
    let way = |hop: &NextHop| (hop.link.index, hop.via);
    let mut seen = BTreeSet::from_iter(path.routed_hop().map(way));
    routes.retain(|(_, hop)| seen.insert(way(hop)));
    if path.routed_hop().is_none() && !routes.is_empty() {
        let (mark, hop) = routes.remove(0);
        path.facts.mark = Some(mark);
        match path.cluster_ip {
            Some(_) => path.facts.route = Route::Found(hop),
            None => path.facts.backend_route = Some(Route::Found(hop)),
        }
    }
    path.facts.marked_routes = routes;
}

/// The node at the far end of a tunnel, and the route of the outer packets to it.
async fn tunnel(path: &mut Path, kernel: &impl Kernel) {
    let Some(hop) = path.routed_hop().filter(|hop| hop.link.tunnel.is_some()) else { return };
    let to = path.far_end().ip();
    let query = KernelQuery::FarNode { device: hop.link.index, next_hop: hop.via.unwrap_or(to), to };
    if let Answer::FarNode(tunnel) = ask(path, query, kernel).await {
        // The route itself may name the node.
        let named = path.tunnel().and_then(|own| own.remote).filter(|_| tunnel.protocol == TunnelProtocol::Ipip);
        path.facts.tunnel = Some(Tunnel { remote: named.or(tunnel.remote), ..tunnel });
    }
    if let Some(node) = path.tunnel().and_then(|tunnel| tunnel.remote) {
        path.facts.outer_route = Some(route(path, SocketAddr::new(node, 1), Sender::default(), kernel).await);
    }
    if path.facts.outer_route.as_ref().and_then(Route::hop).is_some_and(|hop| hop.local) {
        interfaces(path, kernel).await;
    }
}

pub async fn interfaces(path: &mut Path, kernel: &impl Kernel) {
    if let Answer::Interfaces(interfaces) = ask(path, KernelQuery::Interfaces, kernel).await {
        path.facts.interfaces = Some(interfaces);
    }
}

/// Whether a pod's packets take the default route, and if so which devices they could have taken.
async fn default_route(path: &mut Path, kernel: &impl Kernel) {
    let is_a_pod = (path.backend().is_some() || path.endpoint().is_some()) && !path.leads_to_a_node();
    let Some(hop) = path.routed_hop().filter(|hop| is_a_pod && hop.via.is_some() && hop.link.tunnel.is_none()).cloned()
    else {
        return;
    };
    // These two are kept for documentation, so no network has a route of its own for them.
    let outside: IpAddr =
        if path.far_end().is_ipv4() { [203, 0, 113, 1].into() } else { [0x3fff, 0, 0, 0, 0, 0, 0, 1].into() };
    let other = route(path, SocketAddr::new(outside, 1), Sender::default(), kernel).await;
    path.facts.takes_default_route =
        other.hop().is_some_and(|other| (other.link.index, other.via) == (hop.link.index, hop.via));
    if path.facts.takes_default_route && path.facts.interfaces.is_none() {
        interfaces(path, kernel).await;
    }
}

/// Where on this host a packet with a route may still have been lost.
async fn local_losses(failure: &Failure, path: &mut Path, kernel: &impl Kernel) {
    if path.dropped.is_none()
        && failure.observer == Observer::Bpf
        && let Some(node) = path.tunnel().and_then(|tunnel| tunnel.remote)
        && let Answer::OuterDrop(dropped) = kernel.ask(Query::OuterDrop(path.origin.netns, node)).await
    {
        path.dropped = Some(dropped).filter(|dropped| dropped.at >= failure.since);
    }
    if let Some((device, address)) = path.next_hop().map(|(hop, address)| (hop.link.index, address))
        && let Answer::NeighbourSilent(true) = ask(path, KernelQuery::Neighbour { device, address }, kernel).await
    {
        path.facts.silent_neighbour = Some(address);
    }
    if path.facts.tracking == Tracking::Absent
        && let Answer::ConntrackUsage(usage) = ask(path, KernelQuery::ConntrackUsage, kernel).await
    {
        path.facts.usage = Some(usage);
    }
}

//! The look-ups that send packets: a handshake, and a probe's SYNs.

use super::{Dialler, Failure, Kernel, Observer, Path, steps};
use crate::model::{
    Answer, Dial, DialOutcome, Dialled, Dropped, Layer, OuterPackets, ProbeDepth, ProbeRequest, Query, Route, Sender,
};

/// A handshake of this process's own.
pub struct Attempt {
    pub dial: Dial,
    pub path: Path,
    pub outcome: DialOutcome,
    /// Set if it failed in the network, and not in TLS.
    pub failure: Option<Failure>,
}

/// Makes a handshake, and looks up as much of its path as the outcome calls for.
pub async fn dial(mut path: Path, dial: Dial, host: &(impl Kernel + Dialler)) -> Attempt {
    let Dialled { outcome, source, flow } = host.dial(&dial).await;
    let mut failure = match outcome {
        DialOutcome::Failed { symptom, tcp } => {
            Some(Failure { tcp, ..Failure::new(symptom, Observer::OwnDial { endpoints_answer: false }) })
        }
        _ => None,
    };
    path.source = source;
    if let Some(flow) = flow {
        path.source = flow.local.or(source);
        path.peer = flow.peer;
        path.sent_to = flow.sent_to;
        if let Some(failure) = &mut failure {
            failure.observer = Observer::Bpf;
            failure.since = flow.started.unwrap_or(flow.at);
            path.dropped = flow.dropped;
        }
    }
    match &failure {
        Some(failure) => steps::failed_path(failure, &mut path, host).await,
        None => steps::translation(&mut path, host).await,
    }
    Attempt { dial, path, outcome, failure }
}

/// Sends a few SYNs, to name the rule that drops them or to see how far they get.
pub async fn probe(failure: Option<&Failure>, path: &mut Path, depth: ProbeDepth, kernel: &impl Kernel) {
    let (backend, tunnel) = (path.far_end(), path.tunnel());
    let hops = path.routed_hop().into_iter().chain(path.facts.outer_route.as_ref().and_then(Route::hop));
    let dropped_tunnel = tunnel.filter(|_| path.dropped_outer_packet());
    let request = ProbeRequest {
        // A Service might send it to another backend than the one that fails.
        to: if failure.is_some() { backend } else { path.asked },
        backend,
        source: steps::sender(path).source.filter(|source| source.is_ipv4() == backend.is_ipv4()),
        mark: path.mark,
        node: path.far_node_address(),
        routers_to: tunnel.and_then(|tunnel| tunnel.remote).unwrap_or(backend.ip()),
        outer: dropped_tunnel.map(|tunnel| tunnel.port.map_or(OuterPackets::Ipip, OuterPackets::Udp)),
        devices: hops.map(|hop| hop.link.name.clone()).collect(),
        depth,
    };
    let Answer::Probed(report) = kernel.ask(Query::Probe(path.origin.netns, request)).await else { return };

    // Where the BPF programs were not watching, the rule that dropped our SYN is all that shows a drop.
    if let (Some((direction, _)), Some(failure)) = (&report.dropped_by, failure)
        && failure.observer != Observer::Bpf
        && failure.symptom.while_connecting()
    {
        let (at, direction) = (failure.since, *direction);
        path.dropped.get_or_insert(Dropped { at, direction, reason: None, remote: None, mark: 0, layer: Layer::Inner });
    }
    // The SYN's own mark says which of the marked routes is taken.
    if let Some(mark) = report.mark.filter(|_| !path.facts.marked_routes.is_empty()) {
        let route = steps::route(path, backend, Sender { mark, ..steps::sender_after_firewall(path) }, kernel).await;
        if route.hop() != path.routed_hop() {
            path.facts.tunnel = None;
            path.facts.outer_route = None;
        }
        path.facts.backend_route = Some(route);
        path.facts.mark = Some(mark);
        path.facts.marked_routes.clear();
    }
    path.facts.probe = Some(report);
}

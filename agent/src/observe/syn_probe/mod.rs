//! The agent's own SYNs: one that is followed through this host's rules, and a few that show how
//! far packets get. They go only to the backend and its node, and carry no data.

mod devices;
mod legacy;
mod nft_trace;
mod schedule;
mod syn;

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

pub use self::schedule::Prober;
use self::{nft_trace::Tracer, syn::Syn};
use crate::model::{KUBELET_PORT, OTHER_PORTS, ProbeDepth, ProbeReport, ProbeRequest, Reach};

const MOST_ROUTERS: u32 = 8;

/// `give` gets the report before the tracing rules are removed, which takes the kernel a while.
pub fn probe(request: &ProbeRequest, wait: Duration, give: impl FnOnce(ProbeReport)) {
    let deadline = Instant::now() + wait;
    let mut report = ProbeReport { programs: devices::programs(&request.devices), ..ProbeReport::default() };
    let Ok(mut own) = Syn::prepare(request.to, request.source, request.mark, None) else { return give(report) };
    let mut tracer = Tracer::start(request, own.port).inspect_err(|why| report.untraced = Some(why.clone())).ok();
    let counters = legacy::RuleCounters::read(request);
    own.send();

    let is_whole_way = request.depth == ProbeDepth::WholeWay;
    let send = |to: SocketAddr, ttl| {
        let source = request.source.filter(|_| to.ip() == request.backend.ip());
        let mut syn = Syn::prepare(to, source, request.mark, ttl).ok().filter(|_| is_whole_way)?;
        syn.send();
        Some(syn)
    };
    let other_ports = OTHER_PORTS.into_iter().filter(|port| *port != request.backend.port());
    let mut pod = Vec::from_iter(other_ports.filter_map(|port| send((request.backend.ip(), port).into(), None)));
    let mut node = Vec::from_iter(
        request.node.iter().flat_map(|node| [1, KUBELET_PORT].map(|port| send((*node, port).into(), None))).flatten(),
    );
    let far_end = if request.routers_to == request.backend.ip() {
        request.backend
    } else {
        (request.routers_to, KUBELET_PORT).into()
    };
    let mut limited = Vec::from_iter((1..=MOST_ROUTERS).filter_map(|ttl| send(far_end, Some(ttl))));

    loop {
        let is_dropped = tracer.as_mut().is_some_and(Tracer::read);
        let all = [&mut own].into_iter().chain(&mut pod).chain(&mut node).chain(&mut limited);
        let is_pending = all.fold(false, |any, syn| syn.is_pending() | any);
        if is_dropped || !is_pending || Instant::now() >= deadline {
            break;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    tracer.iter_mut().for_each(|tracer| tracer.finish(&mut report));
    if report.dropped_by.is_none() && !own.is_answered() {
        report.dropped_by = counters.dropping_rule(request);
    }
    if is_whole_way && report.dropped_by.is_none() {
        report.reach = Some(match () {
            () if own.is_answered() => Reach::Port,
            () if pod.iter().any(Syn::is_answered) => Reach::Pod,
            () if node.iter().any(Syn::is_answered) => Reach::Node,
            () if request.node.is_some() => Reach::NotTheNode,
            () => Reach::NotThePod,
        });
        report.routers = limited.iter().filter_map(Syn::router).collect();
        report.routers.dedup();
    }
    give(report);
}

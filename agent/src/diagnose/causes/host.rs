//! Causes on this host, between the socket and the wire.

use super::{Definition, Rule, Trigger, Verdict, cni};
use crate::{
    diagnose::lookup::{Failure, Path},
    model::{Cause, Evidence, Hop, ServiceRouting, Symptom, Tracking},
};

pub const NO_ENDPOINTS: Definition = Definition {
    hop: Some(Hop::Translation),
    rule: Rule::Failure(no_endpoints, Trigger::Nothing),
    meaning: "The webhook's Service has no ready endpoint, so kube-proxy rejects the call, or the apiserver does not dial at all.",
    confirm: "`kubectl -n NAMESPACE get endpointslices -l kubernetes.io/service-name=NAME` shows no ready address.",
    fix: "Get the webhook's pods running and ready, and check the Service's selector. If the webhook blocks its own pods, exempt \
          its namespace until they run.",
};

fn no_endpoints(failure: &Failure, path: &Path) -> Option<Verdict> {
    let target = path
        .target
        .as_ref()
        .filter(|target| target.has_no_endpoints() || (failure.just_became_ready && path.dropped_leaving()))?;
    // The refusal must have come from this host, or from whoever announces the range.
    let refused = match failure.symptom {
        Symptom::NeverSent => true,
        Symptom::SynError(_) | Symptom::SynReset => path.dropped_leaving() || !target.stale,
        Symptom::SynSilent => path.dropped_leaving(),
        _ => false,
    };
    if !refused || path.backend().is_some() || !target.cluster_ips.contains(&path.asked) {
        return None;
    }
    let summary = format!(
        "The Service {} had no ready endpoint until a moment ago, and the service proxy on this host still rejects it",
        target.name
    );
    let fix = "If this lasts more than a few seconds, read kube-proxy's log on this host. Keep a replica running, so that \
               the Service is never empty";
    super::endpoints::no_endpoints(target).or(Some(Verdict::new(Cause::NoEndpoints, summary, fix)))
}

pub const STALE_BACKEND: Definition = Definition {
    hop: Some(Hop::Translation),
    rule: Rule::Failure(stale_backend, Trigger::Nothing),
    meaning: "The call went to an address that is no longer one of the Service's endpoints. The service proxy on this host is \
              behind, or a pooled connection has outlived its pod.",
    confirm: "Compare the event's backend with the Service's EndpointSlices, and read kube-proxy's log on this host.",
    fix: "If it lasts for more than 10 s, restart kube-proxy on this host and check that it can reach the API. Otherwise let \
          the webhook serve for a few seconds after it is told to stop, and close its connections before it goes.",
};

fn stale_backend(failure: &Failure, path: &Path) -> Option<Verdict> {
    let was_not_served = failure.symptom.unheard() || matches!(failure.symptom, Symptom::SynReset | Symptom::NeverSent);
    let Some(target) = path.target.as_ref().filter(|_| was_not_served && path.leads_to_a_removed_endpoint()) else {
        return cni::deleted_local_pod(path);
    };
    let ready = Evidence::Endpoints { ready: target.ready().collect() };
    if failure.symptom.while_connecting() && failure.just_left.contains(&path.far_end()) {
        let summary = format!(
            "The call went to {}, which had left the Service {} only a moment before",
            path.far_end(),
            target.name
        );
        let fix = "Service proxies take a few seconds to follow, so have the webhook serve for that long after it is told to stop: a preStop sleep of 10 s does it";
        return Some(Verdict::new(Cause::StaleBackend, summary, fix).with(ready).with(Evidence::JustLeft));
    }
    let summary = format!("The call went to {}, which is no longer an endpoint of {}", path.far_end(), target.name);
    let fix = if failure.symptom.while_connecting() {
        "The service proxy on this host is behind: restart kube-proxy here, and check that it reaches the API"
    } else {
        "A pooled connection outlived its pod: let the webhook close its connections before it stops. New connections are not affected"
    };
    Some(Verdict::new(Cause::StaleBackend, summary, fix).with(ready))
}

pub const CONNTRACK_FULL: Definition = Definition {
    hop: Some(Hop::Translation),
    rule: Rule::Failure(conntrack_full, Trigger::Nothing),
    meaning: "The connection tracking table is full, so the kernel drops the first packet of each new connection.",
    confirm: "`conntrack -C` equals `sysctl net.netfilter.nf_conntrack_max`, and `dmesg` says `table full, dropping packet`.",
    fix: "Raise `nf_conntrack_max` (kube-proxy sets it from `conntrack.maxPerCore`), and find what fills the table with `conntrack -L`.",
};

fn conntrack_full(_: &Failure, path: &Path) -> Option<Verdict> {
    // Entries come and go while we look.
    let usage = path.facts.usage.filter(|usage| usage.max > 0 && usage.entries >= usage.max - usage.max / 100)?;
    let by_netfilter = path.dropped_leaving() && path.drop_reason().is_none_or(|reason| reason == "NETFILTER_DROP");
    (by_netfilter && path.backend().is_none()).then(|| {
        let summary = format!(
            "The conntrack table is full ({} of {}), so the packet to {} was dropped",
            usage.entries, usage.max, path.asked
        );
        Verdict::new(
            Cause::ConntrackFull,
            summary,
            format!(
                "Raise net.netfilter.nf_conntrack_max above {}, and see what fills the table with `conntrack -L`",
                usage.max
            ),
        )
        .with(Evidence::Conntrack { entries: usage.entries, max: usage.max })
    })
}

pub const NEIGHBOUR_UNREACHABLE: Definition = Definition {
    hop: Some(Hop::Network),
    rule: Rule::Failure(neighbour_unreachable, Trigger::MovedRoute),
    meaning: "The next hop, a gateway or the backend itself, does not answer ARP or NDP, so the packet never leaves.",
    confirm: "`ip neigh show ADDRESS` says `INCOMPLETE` or `FAILED`.",
    fix: "Check that the next hop is up and on this link, and that the route names the right gateway.",
};

fn neighbour_unreachable(failure: &Failure, path: &Path) -> Option<Verdict> {
    let (hop, next_hop) = path.next_hop().filter(|_| failure.symptom.unheard())?;
    if let Some(verdict) = cni::overlap(path, Cause::NeighbourUnreachable) {
        return Some(verdict);
    }
    let address = match path.drop_reason() {
        Some(reason) if reason.starts_with("NEIGH_") => next_hop,
        // Something else dropped the packet before it needed a neighbour.
        Some(reason) if reason != "NOT_SPECIFIED" => return None,
        _ => path.facts.silent_neighbour?,
    };
    let (dev, protocol) = (&hop.link.name, if address.is_ipv4() { "ARP" } else { "NDP" });
    let summary = format!("{address}, the next hop to {}, does not answer {protocol} on {dev}", path.far_end());
    let verdict = Verdict::new(
        Cause::NeighbourUnreachable,
        summary,
        format!("Check that {address} is up and on the same link as {dev}: `ip neigh show {address}`"),
    );
    Some(verdict.with(Evidence::Neighbour { address, dev: dev.clone() }))
}

pub const NO_SERVICE_RULE: Definition = Definition {
    hop: Some(Hop::Translation),
    rule: Rule::Failure(no_service_rule, Trigger::MovedRoute),
    meaning: "A packet for a ClusterIP left this host untranslated and was not answered. Nothing here implements Services: \
              typically the masters are not nodes, or kube-proxy is down.",
    confirm: "`nft list ruleset` or `iptables-save -t nat` has no rule for the ClusterIP, and no kube-proxy runs here.",
    fix: "Run kube-proxy on the masters; or make them tainted nodes; or announce the service range to them by BGP; or start \
          kube-apiserver with `--enable-aggregator-routing` and give the masters routes to the pods.",
};

fn no_service_rule(failure: &Failure, path: &Path) -> Option<Verdict> {
    let untranslated = match path.facts.tracking {
        Tracking::Entry(entry) => entry.backend == path.asked,
        // A host with no NAT rule may track nothing. But a packet dropped on the way out leaves
        // no entry either, so we must have been watching, or the table must be out of use.
        Tracking::Absent => {
            failure.symptom.while_connecting()
                && (failure.not_dropped_unseen() || path.facts.usage.is_some_and(|usage| usage.entries == 0))
        }
        Tracking::Unknown => false,
    };
    let expected_translation = match failure.symptom {
        // An ICMP error removes the conntrack entry on some paths, so only an entry is proof.
        Symptom::SynError(_) => path.routing != Some(ServiceRouting::Routed) && path.entry().is_some(),
        Symptom::SynSilent => path.routing != Some(ServiceRouting::Routed),
        Symptom::Unacknowledged => path.earlier.is_some_and(|entry| entry.backend != path.asked),
        _ => false,
    };
    // IPVS makes each ClusterIP a local address, and need not use conntrack.
    let leaves = path.facts.route.hop().is_some_and(|hop| !hop.local) && !cni::is_translated_unseen(path);
    (path.routing.is_some() && path.peer == path.asked && untranslated && expected_translation && leaves).then(|| {
        let summary = format!("The packet for ClusterIP {} left {} untranslated: this host has no Service rule for it", path.asked, path.exit());
        let fix = if cni::has_ovn(path) {
            "OVN has not routed the service range to its bridge: check ovnkube-node on this host"
        } else {
            "Run kube-proxy on this host, make the masters tainted nodes, announce the service range by BGP, or route to endpoints with --enable-aggregator-routing"
        };
        Verdict::new(Cause::NoServiceRule, summary, fix).with(Evidence::Untranslated { dst: path.asked })
    })
}

pub const CONNTRACK_LOST: Definition = Definition {
    hop: Some(Hop::Translation),
    rule: Rule::Failure(conntrack_lost, Trigger::Nothing),
    meaning: "An open connection's conntrack entry was removed, and its packets are now translated differently, so the backend \
              no longer recognises them.",
    confirm: "`conntrack -E -e DESTROY` shows entries going while their connections are open.",
    fix: "Find what flushes conntrack on this host: a firewall reload, a CNI restart, a `conntrack -F` in a script. The apiserver \
          recovers by itself with new connections.",
};

fn conntrack_lost(failure: &Failure, path: &Path) -> Option<Verdict> {
    let earlier = path.earlier.filter(|entry| entry.backend != path.peer)?;
    let lost = match path.facts.tracking {
        Tracking::Entry(entry) => (entry.backend, entry.source) != (earlier.backend, earlier.source),
        // A reset leaves an established entry in place for ten seconds, but removes a new one.
        Tracking::Absent => failure.symptom == Symptom::PeerReset && !failure.overtaken,
        Tracking::Unknown => false,
    };
    (lost && matches!(failure.symptom, Symptom::Unacknowledged | Symptom::PeerReset)).then(|| {
        let summary = format!(
            "The conntrack entry that took {} to {} was removed while the connection was open",
            path.asked, earlier.backend
        );
        Verdict::new(
            Cause::ConntrackLost,
            summary,
            "Find what flushes conntrack on this host: a firewall reload, a CNI restart or a script",
        )
    })
}

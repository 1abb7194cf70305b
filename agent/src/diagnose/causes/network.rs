//! Causes on the way from this host to the backend.

use std::time::Duration;

use super::{Definition, Rule, Trigger, Verdict, cni, overlay, remote_hints};
use crate::{
    diagnose::lookup::{Contact, Failure, Loss, Path},
    model::{Cause, Direction, Evidence, Hop, ServiceRouting, Symptom, Tcp},
};

fn allow(path: &Path) -> String {
    let (far, asked) = (path.far_end(), path.asked.port());
    let which = if far.port() == asked { String::new() } else { format!(" (the pod's port, not {asked})") };
    let places = if path.leads_to_a_node() {
        "the firewalls between the nodes: the pod has its node's network, so that port must be open on the node"
    } else if path.tunnel().is_some() {
        "network policies and the node's own firewall"
    } else {
        "firewalls and network policies"
    };
    format!("Allow TCP from {} to {} port {}{which} in {places}", path.source_name(), far.ip(), far.port())
}

pub const ICMP_UNREACHABLE: Definition = Definition {
    hop: Some(Hop::Network),
    rule: Rule::Failure(icmp_unreachable, Trigger::MovedRoute),
    meaning: "A router or firewall answered the SYN with an ICMP error: it has no route, cannot find the pod, or rejects the port.",
    confirm: "`tcpdump -ni any icmp or icmp6` on this host shows who sends it.",
    fix: "On that machine, allow the pod's address and port, or restore its route to the pod range.",
};

fn icmp_unreachable(failure: &Failure, path: &Path) -> Option<Verdict> {
    let Symptom::SynError(errno) = failure.symptom else { return None };
    // A reject rule on this host sends the same errors, and only its drop tells them apart.
    (failure.not_dropped_unseen() || path.entry().is_some() || errno != libc::ECONNREFUSED).then(|| {
        let kind = match errno {
            libc::ECONNREFUSED => "port unreachable",
            libc::ENETUNREACH => "network unreachable",
            libc::EACCES => "administratively prohibited",
            _ => "host unreachable or prohibited",
        };
        let summary = format!("The SYN to {} left {} and was answered with ICMP {kind}", path.far_end(), path.exit());
        remote_hints::verdict(
            path,
            Cause::IcmpUnreachable,
            summary,
            format!("{}, and check the routers' routes to it", allow(path)),
        )
    })
}

pub const SYN_UNANSWERED: Definition = Definition {
    hop: Some(Hop::Network),
    rule: Rule::Failure(syn_unanswered, Trigger::MovedRoute),
    meaning: "The SYN left this host for the backend and nothing came back. Most often a firewall allows the Service's port, \
              443, and not the pod's. Behind a tunnel, firewalls on the way see only its outer packets, which the evidence \
        describes. A NetworkPolicy that may stop the call is named as a suspect.",
    confirm: "`tcpdump -ni any host BACKEND` on the pod's node shows whether the SYN arrives and whether it is answered.",
    fix: "Allow TCP from the control-plane hosts to the pod's port in cloud firewalls, security groups and network policies. \
          Check that the pod's node has a route back.",
};

fn syn_unanswered(failure: &Failure, path: &Path) -> Option<Verdict> {
    let went_to_backend = path.backend().is_some()
        || matches!(path.routing, None | Some(ServiceRouting::Routed))
        || cni::is_translated_unseen(path);
    // With no record of drops, only conntrack can say that the packet got past the firewall.
    let left = failure.not_dropped_unseen()
        || path.entry().is_some()
        || path.facts.usage.is_none_or(|usage| usage.entries == 0);
    (failure.symptom == Symptom::SynSilent && went_to_backend && left).then(|| {
        let summary = format!("SYN to {} left {} and nothing came back", path.far_end(), path.exit());
        overlay::only_the_cluster_ip_fails(failure, path)
            .unwrap_or_else(|| remote_hints::verdict(path, Cause::SynUnanswered, summary, allow(path)))
    })
}

pub const MTU_BLACKHOLE: Definition = Definition {
    hop: Some(Hop::Network),
    rule: Rule::Failure(mtu_blackhole, Trigger::Nothing),
    meaning: "Small packets pass and full ones vanish, with no ICMP error to say so. A link or tunnel on the way has a smaller \
              MTU than the ends believe. The handshake works, and the TLS hello, the certificate or a large review hangs.",
    confirm: "`ping -M do -s 1400 BACKEND` gets no answer, and a smaller size does.",
    fix: "On hosts and pods, set the CNI's MTU to the network's MTU minus the overlay's header. Allow ICMP \"fragmentation needed\" \
          and \"packet too big\". Clamping the MSS helps meanwhile.",
};

/// No link that carries IP today is too small for less than this.
const LARGE: u32 = 500;

fn mtu_blackhole(failure: &Failure, path: &Path) -> Option<Verdict> {
    let tcp = failure.tcp.filter(|_| random_loss(failure, path).is_none())?;
    let (direction, passes, lost) = match failure.symptom {
        Symptom::Gap => (Direction::Inbound, tcp.beyond, tcp.missing),
        Symptom::Unacknowledged if tcp.sacked > 0 => {
            (Direction::Outbound, tcp.sacked, tcp.in_flight.saturating_sub(tcp.sacked))
        }
        Symptom::Unacknowledged if first_large_packet_vanished(&tcp) => (Direction::Outbound, 0, tcp.in_flight),
        _ => return None,
    };
    let headers = tcp.path_mtu.saturating_sub(tcp.mss).clamp(40, 100);
    let vanishes = lost.min(tcp.mss);
    // A longer run is several packets, and then only the bare headers are known to pass.
    let passes = if passes < vanishes { passes } else { 0 };
    (vanishes >= LARGE).then(|| {
        let (passes, vanishes, far) = (passes + headers, vanishes + headers, path.far_end());
        let way = if direction == Direction::Outbound { "to" } else { "from" };
        let summary = format!("Packets of {vanishes} bytes {way} {far} vanish while those of {passes} pass; the route's MTU is {}", tcp.path_mtu);
        let fix = format!("Lower the MTU of the hosts and pods below {vanishes}, or allow ICMP \"too big\" on the way; find the limit with `ping -M do -s SIZE {}`", far.ip());
        Verdict::new(Cause::MtuBlackhole, summary, fix).with(Evidence::Mtu { direction, passes: Some(passes), vanishes, route_mtu: tcp.path_mtu })
    })
}

/// A lone packet has no short tail to get through. But if only small packets have passed, the
/// last of them a moment before this one left, its size is what stopped it.
fn first_large_packet_vanished(tcp: &Tcp) -> bool {
    const FULL: u32 = 1200;
    tcp.acked < FULL.into()
        && (FULL..=tcp.mss).contains(&tcp.in_flight)
        && tcp.ack_age.abs_diff(tcp.busy_age) < Duration::from_millis(50)
}

pub const PEER_SILENT: Definition = Definition {
    hop: Some(Hop::Network),
    rule: Rule::Failure(peer_silent, Trigger::MovedRoute),
    meaning: "An open connection's data is no longer acknowledged. The webhook is not slow: its kernel would still acknowledge. \
              The CNI is restarting, the node is gone, or a firewall has lost its state. Or so many packets are lost at random \
              that calls stall, and then the evidence gives the share.",
    confirm: "`ss -tin dst ADDRESS` shows `unacked` and a growing `backoff`. Look at the pod's node and at the CNI on both ends.",
    fix: "Restore the network or the node. Run the webhook on several nodes, and keep its timeout short.",
};

/// With random loss, a stall can look like any other fault of an open connection.
fn random_loss(failure: &Failure, path: &Path) -> Option<Verdict> {
    let is_stall =
        failure.symptom.awaits_the_webhook() || matches!(failure.symptom, Symptom::Unacknowledged | Symptom::Gap);
    let (Loss { lost, segments }, far) =
        (failure.loss.filter(|_| is_stall && failure.contact != Contact::Silent)?, path.far_end());
    let summary = format!(
        "Packets to or from {far} are lost at random: {lost} of the last {segments} segments were retransmitted. This is the network"
    );
    let fix = format!(
        "Look for a congested or faulty link on the way: `mtr {}`, and the error and drop counters of its devices",
        far.ip()
    );
    Some(Verdict::new(Cause::PeerSilent, summary, fix).with(Evidence::Loss { lost, segments }))
}

fn peer_silent(failure: &Failure, path: &Path) -> Option<Verdict> {
    if let Some(verdict) = random_loss(failure, path) {
        return Some(verdict);
    }
    let far = path.far_end();
    let mut fix = format!("Check the node of {} and the CNI on both ends for a restart or an outage", far.ip());
    if failure.symptom.awaits_the_webhook() && failure.contact == Contact::Silent {
        let summary = format!(
            "{far} received the request and has since stopped acknowledging. This is the network or the node, not a slow webhook"
        );
        return Some(Verdict::new(Cause::PeerSilent, summary, fix));
    }
    let tcp = failure.tcp.filter(|_| failure.symptom == Symptom::Unacknowledged)?;
    let summary = format!(
        "{far} has stopped acknowledging: {} bytes are waiting. This is the network or the node, not a slow webhook",
        tcp.queued()
    );
    if tcp.in_flight > 1200 && tcp.in_flight <= tcp.mss {
        fix.push_str("; only one large packet is in flight, so if that is fine, check the MTU");
    }
    Some(remote_hints::verdict(path, Cause::PeerSilent, summary, fix))
}

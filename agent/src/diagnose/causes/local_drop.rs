//! Packets that this host dropped, and what dropped them.

use super::{Definition, Rule, Trigger, Verdict};
use crate::{
    diagnose::lookup::{Failure, Observer, Path},
    model::{Cause, Command, DeviceHook, Direction, Evidence, Hop, Symptom, fix, listed},
};

pub const DROPPED_LOCALLY: Definition = Definition {
    hop: Some(Hop::Firewall),
    rule: Rule::Failure(dropped_locally, Trigger::Nothing),
    meaning: "This host's kernel dropped the packet, or the reply to it. The evidence gives the direction and, from Linux 5.17, \
              the kernel's reason. With `--probe`, and in `hookwatch trace`, it also names the rule or the program.",
    confirm: "For `NETFILTER_DROP`, watch the counters in `nft list ruleset` or `iptables-save -c`. For `IP_RPFILTER`, compare \
              `ip route get BACKEND` with the device that replies arrive on.",
    fix: "Allow the traffic in the host's firewall, by the pod's address and port: rules see the packet after translation. For \
          `IP_RPFILTER`, make the route symmetric or set `rp_filter` to 2. kube-proxy's own reject rule for a Service with no \
          endpoints also looks like this when hookwatch has no kubeconfig.",
};

fn dropped_locally(failure: &Failure, path: &Path) -> Option<Verdict> {
    let direction = direction(failure, path)?;
    let (far, reason) = (path.far_end(), path.drop_reason());
    let tunnel = path.tunnel().filter(|_| path.dropped_outer_packet());
    let mut summary = match (tunnel, direction) {
        (None, Direction::Outbound) => format!("This host dropped its own packet to {far}"),
        (None, Direction::Inbound) => format!("The reply from {far} reached this host and was dropped"),
        (Some(tunnel), Direction::Outbound) => {
            format!("This host dropped the tunnel's packet ({tunnel}) that carries the call to {far}")
        }
        (Some(tunnel), Direction::Inbound) => {
            format!(
                "This host dropped the tunnel's packets from {} ({}), which carry the replies from {far}",
                tunnel.far_node(),
                tunnel.outer()
            )
        }
    };
    summary.extend(reason.map(|reason| format!(" ({reason})")));
    let traffic = match (tunnel, direction) {
        (None, Direction::Outbound) => format!("outgoing TCP to {} port {}", far.ip(), far.port()),
        (None, Direction::Inbound) => {
            format!("replies from {} port {} to {}", far.ip(), far.port(), path.source_name())
        }
        (Some(tunnel), _) => format!("{} to and from {}", tunnel.outer(), tunnel.far_node()),
    };
    let verdict = by_rule(failure, path, direction, &summary, &traffic)
        .or_else(|| by_program(path, &summary, &traffic))
        .unwrap_or_else(|| Verdict::new(Cause::DroppedLocally, &summary, fix(failure, path, direction, &traffic)));
    Some(verdict.with(path.dropped.is_none().then_some(Evidence::Drop { direction, reason: None })))
}

fn direction(failure: &Failure, path: &Path) -> Option<Direction> {
    match (&path.dropped, failure.symptom) {
        (_, Symptom::PeerClosed | Symptom::PeerReset | Symptom::NotReading) => None,
        (Some(dropped), _) => Some(dropped.direction),
        // Conntrack saw an answer, and the socket did not. The BPF programs would have seen the drop, so
        // where they saw none, the answer was for an earlier flow from the same port.
        (None, Symptom::SynSilent) if failure.observer != Observer::Bpf && path.entry()?.syn_answered => {
            Some(Direction::Inbound)
        }
        // The window is open but nothing is in flight, so this host drops the output.
        (None, Symptom::Unacknowledged)
            if failure.tcp.is_some_and(|tcp| tcp.in_flight == 0 && tcp.window >= tcp.mss) =>
        {
            Some(Direction::Outbound)
        }
        _ => None,
    }
}

fn by_rule(failure: &Failure, path: &Path, direction: Direction, summary: &str, traffic: &str) -> Option<Verdict> {
    let (own, rule) = path.facts.probe.as_ref()?.dropped_by.as_ref()?;
    (*own == direction && path.drop_reason().is_none_or(|reason| reason == "NETFILTER_DROP")).then(|| {
        let place = if rule.handle.is_some() { "ahead of that rule" } else { "in that chain" };
        let fix = if is_like_no_endpoints(failure, path, direction) {
            format!("Check that the Service at {} has ready endpoints, or allow it {place}: see ", path.asked)
        } else {
            format!("Allow {traffic} {place}: see ")
        };
        Verdict::new(Cause::DroppedLocally, format!("{summary}, by {rule}"), fix![fix, rule.listing()])
            .with(Evidence::Rule(rule.clone()))
    })
}

fn by_program(path: &Path, summary: &str, traffic: &str) -> Option<Verdict> {
    let is_inbound = path.dropped.as_ref()?.direction == Direction::Inbound;
    let hook = match path.drop_reason()? {
        // Some kernels give XDP's drops no reason of their own.
        "NOT_SPECIFIED" if is_inbound => DeviceHook::Xdp,
        "TC_INGRESS" => DeviceHook::TcIngress,
        "TC_EGRESS" => DeviceHook::TcEgress,
        "XDP" => DeviceHook::Xdp,
        _ => return None,
    };
    let programs = Vec::from_iter(path.facts.probe.as_ref()?.programs.iter().filter(|program| program.hook == hook));
    let (dev, which) = (&programs.first()?.dev, if programs.len() == 1 { "" } else { "one of " });
    let allow = format!("Allow {traffic} in the policy of whatever loaded that program, usually the CNI: see ");
    let fix = fix![allow, Command::on_the_host("bpftool net show dev").arg(dev)];
    let verdict = Verdict::new(Cause::DroppedLocally, format!("{summary}, by {which}{}", listed(&programs)), fix);
    Some(programs.into_iter().map(|program| Evidence::Program(program.clone())).fold(verdict, Verdict::with))
}

fn is_like_no_endpoints(failure: &Failure, path: &Path, direction: Direction) -> bool {
    let is_rejected = matches!(failure.symptom, Symptom::SynError(_) | Symptom::SynReset);
    direction == Direction::Outbound && is_rejected && path.is_untranslated()
}

fn fix(failure: &Failure, path: &Path, direction: Direction, traffic: &str) -> String {
    let far = path.far_end();
    match path.drop_reason().unwrap_or_default() {
        "IP_RPFILTER" => format!(
            "Replies from {} arrive on a device that the route back does not use: fix the route, or set rp_filter to 2",
            far.ip()
        ),
        reason if reason.starts_with("TC_") || reason.starts_with("BPF_") || reason == "XDP" => {
            format!("A BPF program or tc filter drops it: allow {traffic} in the CNI's host policy (`bpftool net`)")
        }
        reason if reason.starts_with("QDISC_") => {
            "The device's queue is full or drops by policy: see `tc -s qdisc`".into()
        }
        reason if reason.starts_with("VXLAN_") || reason == "NO_TX_TARGET" => {
            format!(
                "The tunnel has no forwarding entry for the node of {}: check the CNI's agent on this host (`bridge fdb`)",
                far.ip()
            )
        }
        _ if is_like_no_endpoints(failure, path, direction) => format!(
            "Check that the Service at {far} exists and has ready endpoints: kube-proxy rejects like this when it has none. Otherwise find the reject rule in `nft list ruleset`"
        ),
        _ => format!(
            "Allow {traffic} in this host's firewall: see `nft list ruleset` or `iptables-save -c`. `hookwatch trace {}` names the rule",
            path.asked
        ),
    }
}

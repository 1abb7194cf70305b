//! Causes that stop a call before a packet leaves.

use std::net::IpAddr;

use super::{Definition, Rule, Trigger, Verdict, cni, overlay};
use crate::{
    diagnose::lookup::{Failure, Path},
    model::{Cause, Command, Evidence, Family, Hop, Interfaces, Link, Refusal, Route, Symptom, can_be_answered, fix},
};

/// The address that routing refuses, and how.
fn refusal(path: &Path) -> Option<(IpAddr, Refusal)> {
    match (&path.facts.route, &path.facts.backend_route) {
        _ if cni::is_in_calico_block(path) => None,
        (Route::Refused(how), _) => Some((path.peer.ip(), *how)),
        (_, Some(Route::Refused(how))) => Some((path.far_end().ip(), *how)),
        _ => match path.facts.outer_route {
            Some(Route::Refused(how)) => Some((path.tunnel()?.remote?, how)),
            _ => None,
        },
    }
}

pub const LINK_DOWN: Definition = Definition {
    hop: Some(Hop::Route),
    rule: Rule::Path(link_down, Trigger::LinkChange),
    meaning: "The device that the route uses is down or has no carrier.",
    confirm: "`ip link show DEVICE` shows `state DOWN` or `NO-CARRIER`.",
    fix: "Bring the device up and check that its routes came back. With no carrier, look at the cable, the switch port or the \
          other end of the veth or tunnel.",
};

fn link_down(path: &Path) -> Option<Verdict> {
    let link = match refusal(path) {
        Some((_, Refusal::Missing)) => link_that_took_the_route(path, path.facts.interfaces.as_ref()?)?,
        Some(_) => return None,
        None => &path.routed_hop().filter(|hop| !hop.link.works())?.link,
    };
    if let Some(verdict) = cni::overlap(path, Cause::LinkDown) {
        return Some(verdict);
    }
    let (name, to) = (&link.name, path.named(path.far_end().ip()));
    let (state, fix) = if link.up {
        ("has no carrier", format!("Check the cable, switch port or peer device of {name}").into())
    } else {
        let set_up = Command::on_the_host("ip link set").arg(name).arg("up");
        ("is down", fix!["Run ", set_up, ", then check that its addresses and routes came back"])
    };
    let evidence = Evidence::Link { dev: name.clone(), up: link.up, carrier: link.carrier };
    Some(Verdict::new(Cause::LinkDown, format!("{name}, the way to {to}, {state}"), fix).with(evidence))
}

/// Setting a device down deletes its routes and its IPv6 addresses, which hides the cause.
fn link_that_took_the_route<'a>(path: &Path, interfaces: &'a Interfaces) -> Option<&'a Link> {
    let real = || interfaces.links.iter().filter(|link| !link.loopback);
    let earlier = real().find(|link| Some(link.index) == path.earlier_device);
    if earlier.is_some() || real().any(|link| link.up) {
        return earlier.filter(|link| !link.up);
    }
    let addressed = real().find(|link| interfaces.addresses.iter().any(|address| address.device == link.index));
    addressed.or_else(|| real().next().filter(|_| real().count() == 1))
}

pub const NO_SOURCE_ADDRESS: Definition = Definition {
    hop: Some(Hop::Address),
    rule: Rule::Path(no_source_address, Trigger::LostAddress),
    meaning: "The host has no usable address of the destination's family: none at all, only link-local or tentative ones, or IPv6 \
              is disabled. Pods may reach the webhook while the apiserver cannot. On an open connection: its address was removed.",
    confirm: "`ip -6 addr show scope global` (or `ip -4`) lists nothing, or only `tentative` addresses.",
    fix: "Give every control-plane host an address and a route in that family. Or recreate the webhook's Service with the other \
          family first in `ipFamilies`: the apiserver dials only the first ClusterIP.",
};

fn no_source_address(path: &Path) -> Option<Verdict> {
    let (family, to) = (path.family(), path.named(path.peer.ip()));
    let held: Vec<_> = path
        .facts
        .interfaces
        .iter()
        .flat_map(|all| &all.addresses)
        .filter(|address| Family::of(address.ip) == family && !address.ip.is_loopback())
        .collect();
    let none_usable = path.facts.interfaces.is_some() && !held.iter().any(|address| address.usable());
    let unusable = path.source_unusable();
    let summary = match (path.source, refusal(path)) {
        (_, Some((_, Refusal::Unsupported))) => format!("{family} is disabled on this host, so it cannot reach {to}"),
        (Some(source), refused)
            if path.facts.source_gone && (unusable || refused.is_some()) && can_be_answered(source.ip()) =>
        {
            let summary = format!("The connection's source address {} is no longer on this host", source.ip());
            return Some(Verdict::new(
                Cause::NoSourceAddress,
                summary,
                format!("Restore {}, or find out what removed it: a DHCP lease, a moved virtual IP", source.ip()),
            ));
        }
        (_, None) if !unusable => return None,
        (_, Some(_)) if !none_usable => return None,
        _ if held.is_empty() => format!("This host has no {family} address, so it cannot reach {to}"),
        _ if held.iter().any(|address| address.tentative && can_be_answered(address.ip)) => {
            format!("This host's {family} address is still tentative, so it cannot reach {to}")
        }
        _ if none_usable => format!("This host has only a link-local {family} address, so {to} cannot answer it"),
        _ => format!("The route to {to} picks a source address that cannot be answered"),
    };
    let other = if family == Family::IPv6 { Family::IPv4 } else { Family::IPv6 };
    let fix = format!(
        "Give this host a global {family} address and a route to {}, or put {other} first in the Service's ipFamilies",
        path.peer.ip()
    );
    let held = held
        .iter()
        .take(8)
        .map(|address| format!("{}{}", address.ip, if address.tentative { " (tentative)" } else { "" }));
    Some(Verdict::new(Cause::NoSourceAddress, summary, fix).with(Evidence::Addresses { held: held.collect() }))
}

/// For a machine network of a configuration file.
pub fn no_address_in(range: ipnet::IpNet, held: &[IpAddr]) -> Verdict {
    let summary =
        format!("This host has no usable {} address in the machine network {range}", Family::of(range.addr()));
    let fix =
        format!("Give each control-plane host an address in {range}, or take that network out of the configuration");
    Verdict::new(Cause::NoSourceAddress, summary, fix)
        .with(Evidence::Addresses { held: held.iter().map(ToString::to_string).collect() })
}

pub const NO_ROUTE: Definition = Definition {
    hop: Some(Hop::Route),
    rule: Rule::Path(no_route, Trigger::LostRoute),
    meaning: "There is no route to the Service or to its backend, or a route or rule refuses it. `connect()` needs a route to the \
              ClusterIP although kube-proxy translates it afterwards, and the translated packet is routed again. \
              Or the route into the pod network's tunnel is gone, and the pod's packets take the default route.",
    confirm: "`ip route get ADDRESS` fails for the ClusterIP or for the pod. `ip rule` lists the rules.",
    fix: "Restore the default route, or add routes for the service and pod ranges. Remove the blackhole, unreachable or prohibit \
        route or rule, unless the CNI made it. Routes to pods come from the CNI: check its agent on this host.",
};

fn no_route(path: &Path) -> Option<Verdict> {
    let Some((to, how)) = refusal(path) else {
        return overlay::lost_route(path).filter(|_| path.dropped.is_none() && !path.leads_to_a_removed_endpoint());
    };
    // Some CNIs leave a blackhole route behind a pod that has gone.
    if how == Refusal::Blackhole && path.leads_to_a_removed_endpoint() {
        return None;
    }
    let (family, ip) = (Family::of(to), Family::of(to).ip());
    let what = match to {
        _ if to == path.asked.ip() => path.named(to),
        _ if to == path.far_end().ip() => format!("{to}, the backend of {}", path.asked),
        _ => format!("{to}, the far node of the tunnel to {}", path.far_end()),
    };
    let mark = path.facts.mark.or(Some(path.mark)).filter(|mark| *mark != 0).map(|mark| format!(" mark {mark:#x}"));
    let uid = path.origin.uid.filter(|uid| *uid != 0).map(|uid| format!(" uid {uid}"));
    let get = format!("{ip} route get {to}{}", String::from_iter(mark.into_iter().chain(uid)));
    let (summary, fix) = match how {
        Refusal::Missing => (
            format!("This host has no {family} route to {what}"),
            format!("Add an {family} default route, or one that covers {to}; `{get}` must succeed"),
        ),
        Refusal::ForSource(source) => (
            format!("A routing rule refuses packets from {source} to {what}"),
            format!("Find the rule for that source in `{ip} rule`; `{get} from {source}` must succeed"),
        ),
        _ => (
            format!("A route or rule of type {how} refuses {what}"),
            format!(
                "Remove the {how} entry that covers {to}: see `{ip} route show table all type {how}` and `{ip} rule`"
            ),
        ),
    };
    Some(Verdict::new(Cause::NoRoute, summary, fix).with(Evidence::NoRoute { to, reason: how.to_string() }))
}

pub const PORTS_EXHAUSTED: Definition = Definition {
    hop: Some(Hop::Address),
    rule: Rule::Failure(ports_exhausted, Trigger::Nothing),
    meaning: "Every local port is in use for this destination, so `connect()` failed with `EADDRNOTAVAIL`.",
    confirm: "Compare `ss -tan dst ADDRESS | wc -l` with `sysctl net.ipv4.ip_local_port_range`.",
    fix: "Widen the range, and find what holds the ports. Many in TIME-WAIT mean that connections are not being reused.",
};

fn ports_exhausted(failure: &Failure, path: &Path) -> Option<Verdict> {
    let to = path.peer;
    (failure.symptom == Symptom::NoPort).then(|| {
        let fix = format!("Widen net.ipv4.ip_local_port_range, and see what holds the ports with `ss -tan dst {to}`");
        Verdict::new(Cause::PortsExhausted, format!("No local port is free for a connection to {to}"), fix)
            .with(Evidence::Error { errno: libc::EADDRNOTAVAIL, text: "Cannot assign requested address".into() })
    })
}

pub const DENIED_LOCALLY: Definition = Definition {
    hop: Some(Hop::Route),
    rule: Rule::Failure(denied_locally, Trigger::Nothing),
    meaning: "`connect()` failed although the host has an address and a route, so a socket hook or a security module refused it. \
              Cilium's socket load balancer does that for a Service with no backend.",
    confirm: "`bpftool cgroup tree` lists the `connect4` and `connect6` programs; `ip xfrm policy` lists blocking policies; the \
              audit log has the denials of SELinux, AppArmor and Landlock.",
    fix: "Allow the destination in that program's policy. With Cilium, check that `cilium-dbg service list` has a backend for it.",
};

fn denied_locally(failure: &Failure, path: &Path) -> Option<Verdict> {
    // The route may have been missing at the time, and have come back since.
    (failure.symptom == Symptom::NeverSent && path.facts.route.hop().is_some() && !failure.overtaken).then(|| {
        let summary = format!("connect() to {} was refused on this host, although it has a route", path.asked);
        Verdict::new(Cause::DeniedLocally, summary, "Find the hook with `bpftool cgroup tree`, or a security module's denial in the audit log. A socket load balancer refuses like this when the Service has no backend")
    })
}

//! Faults of the pod network on this host, which no firewall rule mends.

use super::Verdict;
use crate::{
    diagnose::lookup::{Failure, Observer, Path},
    model::{Cause, Command, Evidence, Family, Fix, Link, Reach, ServiceRouting, TunnelProtocol, fix},
};

/// The device of a tunnel whose outer packets carry a UDP checksum that the network card may be left to fill in.
fn offloading_device(path: &Path) -> Option<&str> {
    let is_udp = matches!(path.tunnel()?.protocol, TunnelProtocol::Vxlan | TunnelProtocol::Geneve);
    path.routed_hop()
        .filter(|_| is_udp && path.backend().is_some() && path.peer == path.asked)
        .map(|hop| hop.link.name.as_str())
}

fn turn_offload_off(device: &str) -> Command {
    Command::on_the_host("ethtool -K").arg(device).args("tx-checksum-ip-generic off")
}

/// For a SYN to a ClusterIP that has no answer, while the pod's own address answers.
pub fn only_the_cluster_ip_fails(failure: &Failure, path: &Path) -> Option<Verdict> {
    let by_probe = path.facts.probe.as_ref().is_some_and(|probe| probe.reach == Some(Reach::Port));
    let pod =
        path.backend().filter(|_| by_probe || failure.observer == Observer::OwnDial { endpoints_answer: true })?;
    let seen = format!(
        "SYN to {} left {} and nothing came back, though its pod {pod} answers at its own address",
        path.asked,
        path.exit()
    );
    let verdict = match offloading_device(path) {
        Some(device) => Verdict::new(
            Cause::SynUnanswered,
            format!(
                "{seen}. The tunnel works, and translated packets are lost in it: checksum offload gives them a bad checksum"
            ),
            fix![
                "Run ",
                turn_offload_off(device),
                " on this host. Repeat that whenever the device is made anew, until the kernel or the CNI is upgraded"
            ],
        ),
        None => Verdict::new(
            Cause::SynUnanswered,
            seen,
            format!(
                "Only translated packets are lost, unless the fault has just passed. Check that the pod's node routes and admits their source, {}",
                path.source_name()
            ),
        ),
    };
    Some(verdict.with(Evidence::Probe { reach: Reach::Port, last_hop: None }))
}

/// The pod network has a tunnel on this host, or had one, and the pod's packets do not take it.
pub fn lost_route(path: &Path) -> Option<Verdict> {
    let hop = path.routed_hop().filter(|_| path.facts.takes_default_route)?;
    let interfaces = path.facts.interfaces.as_ref()?;
    let is_set_up = |link: &&Link| {
        link.is_overlay()
            && link.up
            && interfaces.addresses.iter().any(|it| {
                it.device == link.index && it.usable() && Family::of(it.ip) == Family::of(path.far_end().ip())
            })
    };
    let why = match (&path.lost_tunnel, interfaces.links.iter().find(is_set_up)) {
        (Some(device), _) => format!("{device} has gone down or been deleted, and its routes with it"),
        (None, Some(link)) => format!("{} has no route for it", link.name),
        (None, None) => return None,
    };
    let to = path.far_end().ip();
    let summary =
        format!("This host has lost its route to the pod {to}: {why}. The packets take the default route, {hop}");
    let fix = fix![
        "Restart the CNI's agent on this host, such as flanneld or calico-node, so that it makes the device and its routes again. ",
        route_get(to),
        " must then name the tunnel"
    ];
    Some(
        Verdict::new(Cause::NoRoute, summary, fix)
            .with(Evidence::NoRoute { to, reason: "only the default route".into() }),
    )
}

/// A second cause that the evidence leaves open, with the command that tells it from a firewall.
pub fn other_suspect(path: &Path, cause: Cause) -> Option<Fix> {
    let pod = path.far_end();
    if let Some(device) = offloading_device(path).filter(|_| cause == Cause::SynUnanswered) {
        let trace = Command::on_the_host("hookwatch trace").arg(pod);
        return Some(fix![
            "If ",
            trace,
            " passes, it is no firewall but checksum offload: run ",
            turn_offload_off(device)
        ]);
    }
    let has_worked = cause == Cause::PeerSilent || path.routing == Some(ServiceRouting::Translated);
    (path.facts.takes_default_route && !has_worked).then(|| {
        fix![
            "The pod's packets take this host's default route. If ",
            route_get(pod.ip()),
            " names a tunnel on a worker, no CNI runs on this host: run its agent here too, such as flanneld"
        ]
    })
}

pub fn route_get(to: std::net::IpAddr) -> Command {
    Command::on_the_host(Family::of(to).ip()).args("route get").arg(to)
}

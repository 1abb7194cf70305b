//! What can be added about packets that left this host and were not answered: the tunnel that
//! carries them, a NetworkPolicy that may stop them, and how far the agent's own SYNs get.

use super::{Verdict, cni, overlay, policies};
use crate::{
    diagnose::lookup::Path,
    model::{CallSource, Cause, DeviceHook, Evidence, Fix, Reach, fix},
};

/// `fix` is for when nothing more is known.
pub fn verdict(path: &Path, cause: Cause, mut statement: String, fix: String) -> Verdict {
    let probe = path.facts.probe.as_deref();
    let (reach, node) = (probe.and_then(|probe| probe.reach), path.far_node_address());
    let node = node.map_or("the pod's node".into(), |node| format!("its node {node}"));
    let (mut evidence, mut fixes) = (Vec::new(), Vec::<Fix>::new());

    let last_hop = probe.and_then(|probe| probe.routers.last().copied());
    let last_hop = if reach == Some(Reach::Node) { path.far_node_address() } else { last_hop };
    evidence.extend(reach.map(|reach| Evidence::Probe { reach, last_hop }));
    statement += &match reach {
        None => String::new(),
        Some(Reach::Port) => ". A SYN of hookwatch's own was answered a moment later".into(),
        Some(Reach::Pod) => ". Another port of it answers, so this port is filtered".into(),
        Some(Reach::Node) => format!(". No port of it answers, but {node} does"),
        Some(Reach::NotTheNode) => format!(". No port of it answers, nor does {node}"),
        Some(Reach::NotThePod) => ". No other port of it answers either".into(),
    };
    if let Some(hop) = last_hop.filter(|_| !matches!(reach, Some(Reach::Node | Reach::Port))) {
        statement += &format!("; the last hop that answered is {hop}");
    }
    if reach == Some(Reach::NotTheNode) {
        fixes.push(format!("Check that {node} is up, and the network beyond the last hop").into());
    }
    if let Some(tunnel) = path.tunnel().filter(|_| !matches!(reach, Some(Reach::Pod | Reach::Port))) {
        let (outer, far_node) = (tunnel.outer(), tunnel.far_node());
        fixes.push(
            format!(
                "Allow {outer} between this host and {far_node} in firewalls on the way: they see only the {} packets",
                tunnel.protocol
            )
            .into(),
        );
    }

    evidence.extend(tunnel_to_itself(path));
    let suspects = if reach == Some(Reach::NotTheNode) { Vec::new() } else { suspects(path) };
    if let Some(first) = suspects.first() {
        let (origin, port) = (path.source_name(), path.far_end().port());
        statement +=
            &format!(". A suspect: the NetworkPolicy {first} selects the pod, and none admits {origin} to port {port}");
        fixes.insert(0, format!("Add an ingress rule to the NetworkPolicy {first} for port {port}, with no `from` or with an ipBlock that holds {origin}").into());
    }
    let has_suspects = !suspects.is_empty();
    evidence.extend(suspects.into_iter().map(|name| Evidence::NetworkPolicy { name }));

    // What a driver's XDP program drops never becomes a packet that the BPF programs could see.
    for program in probe.iter().flat_map(|probe| &probe.programs).filter(|it| it.hook == DeviceHook::Xdp) {
        statement += &format!(". A reply that {program} drops would not be seen");
        evidence.push(Evidence::Program(program.clone()));
    }
    fixes.push(fix![if cni::is_handed_to_ovn(path) { ovn_fix(path) } else if cni::is_handed_to_calico(path) {
"Calico's eBPF programs pick the pod, so check calico-node on this host, and allow TCP to the pods' own port in firewalls and network policies".into() } else { fix }]);
    if !has_suspects
        && !matches!(reach, Some(Reach::Pod | Reach::Port | Reach::NotTheNode))
        && let Some(step) = overlay::other_suspect(path, cause)
    {
        // A node that answers for none of its pods speaks against a firewall on one port.
        let is_likelier = reach == Some(Reach::Node) && path.tunnel().is_none();
        fixes.insert(if is_likelier { 0 } else { fixes.len() }, step);
    }
    evidence.into_iter().fold(Verdict::new(cause, statement, Fix::joined(fixes, ". ")), Verdict::with)
}

fn tunnel_to_itself(path: &Path) -> Option<Evidence> {
    let (address, interfaces) = (path.tunnel()?.remote?, path.facts.interfaces.as_ref()?);
    let device = interfaces.addresses.iter().find(|own| own.ip == address)?.device;
    let dev = interfaces.links.iter().find(|link| link.index == device)?.name.clone();
    Some(Evidence::TunnelToItself { dev, address })
}

fn ovn_fix(path: &Path) -> String {
    let ready = Vec::from_iter(path.target.iter().flat_map(|target| target.ready()).take(4));
    let pods = if ready.is_empty() { "the Service's pods".into() } else { crate::model::listed(&ready) };
    format!(
        "OVN translates this address beyond the host's conntrack: check ovnkube-node on this host, UDP 6081 between the nodes, and the network policies of {pods}"
    )
}

/// A pod's own node is always admitted.
fn suspects(path: &Path) -> Vec<String> {
    match (&path.target, path.source_address(), path.other_node()) {
        (Some(target), Some(source), Some(_)) => policies::suspects(target, path.far_end(), CallSource::Host(source)),
        _ => Vec::new(),
    }
}

//! States that look like faults of routing, and are not what they look like.

use super::Verdict;
use crate::{
    diagnose::lookup::Path,
    model::{Cause, Evidence},
};

/// The bridges of container runtimes and hypervisors. Docker also makes `br-` and twelve hex digits.
const OWN_BRIDGES: [&str; 7] = ["docker", "podman", "cni-podman", "nerdctl", "virbr", "lxcbr", "lxdbr"];

/// Calico gives each of a host's blocks of pods a blackhole route, and each live pod a narrower one.
pub fn is_in_calico_block(path: &Path) -> bool {
    let has_calico = path.facts.interfaces.as_ref().is_some_and(|interfaces| interfaces.has_calico());
    let is_pod = path.range.is_none() && (path.routing.is_none() || path.backend().is_some());
    let is_block = |prefix: ipnet::IpNet| prefix.prefix_len() < prefix.max_prefix_len();
    is_pod && path.facts.blackhole.is_some_and(|route| (route.by_calico || has_calico) && is_block(route.prefix))
}

pub fn deleted_local_pod(path: &Path) -> Option<Verdict> {
    is_in_calico_block(path).then(|| {
        let summary = format!(
            "The call went to {}, a pod of this host that is gone: only Calico's route for the whole block is left",
            path.far_end()
        );
        let fix = "If this lasts more than a few seconds, check that kube-proxy and the kubelet on this host reach the API. \
            Calico's route is as it should be";
        Verdict::new(Cause::StaleBackend, summary, fix)
    })
}

pub fn has_ovn(path: &Path) -> bool {
    path.facts.interfaces.as_ref().is_some_and(|interfaces| interfaces.has_ovn())
}

/// OVN-Kubernetes translates ClusterIPs in Open vSwitch, where this host's conntrack does not show it.
pub fn is_handed_to_ovn(path: &Path) -> bool {
    let is_ovns = |name: &str| name.starts_with("br") || name.starts_with("ovn-k8s-");
    path.is_untranslated() && has_ovn(path) && path.routed_hop().is_some_and(|hop| is_ovns(&hop.link.name))
}

/// Calico's eBPF mode does likewise, in a program on this device.
pub fn is_handed_to_calico(path: &Path) -> bool {
    path.is_untranslated() && path.routed_hop().is_some_and(|hop| hop.link.name == "bpfin.cali")
}

/// Whether the CNI picks the ClusterIP's backend out of conntrack's sight.
pub fn is_translated_unseen(path: &Path) -> bool {
    is_handed_to_ovn(path) || is_handed_to_calico(path)
}

/// A container runtime's bridge has taken over the pod's address. It shows as either `cause`.
pub fn overlap(path: &Path, cause: Cause) -> Option<Verdict> {
    let hop = path.routed_hop().filter(|hop| hop.via.is_none() && !hop.local)?;
    let (dev, node, pod) = (&hop.link.name, path.other_node()?, path.far_end().ip());
    let is_dockers =
        dev.strip_prefix("br-").is_some_and(|id| id.len() == 12 && id.bytes().all(|c| c.is_ascii_hexdigit()));
    if !is_dockers && !OWN_BRIDGES.iter().any(|name| dev.starts_with(name)) {
        return None;
    }
    let summary = format!(
        "The subnet of {dev} overlaps the pod network: {pod} is on the node {node}, and this host looks for it on {dev}"
    );
    let fix = format!(
        "Move {dev} to a subnet outside the pod network (for Docker, `bip` and `default-address-pools` in daemon.json), or remove it"
    );
    Some(Verdict::new(cause, summary, fix).with(Evidence::Overlap { dev: dev.clone() }))
}

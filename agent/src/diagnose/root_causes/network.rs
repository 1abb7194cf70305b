//! Reasons that lie between the apiserver and the pods.

use std::collections::BTreeMap;

use super::{
    case::Case,
    explanation::{Explanation, by, change, of_condition, quotation, state},
};
use crate::{diagnose::causes::proxy, model::*};

/// The annotations in which CNIs note the address that other nodes send a node's packets to.
const OVERLAY_ADDRESSES: [&str; 2] = ["flannel.alpha.coreos.com/public-ip", "projectcalico.org/IPv4Address"];

fn node<'a>(case: &Case<'a>, name: &str) -> Option<&'a NodeObject> {
    case.dossier.nodes.items().iter().find(|node| node.name() == name)
}

/// `which` says what the node is to the target.
pub fn not_ready(case: &Case, node: &NodeObject, which: &str) -> Option<Explanation> {
    let (name, condition) = (node.name(), node.status.lacks("Ready")?);
    let summary = format!("The node {name}, {which}, stopped being ready{}", case.at(condition.last_transition_time));
    let fix = fix![format!("Bring {name} back, or have its pods replaced on another node: "), case.restart()];
    Some(
        Explanation::stated(RootRule::NodeNotReady, summary)
            .citing(of_condition(&format!("node {name}"), condition))
            .fixed_by(fix),
    )
}

pub fn on_a_node_that_is_not_ready(case: &Case, pod: &PodObject) -> Option<Explanation> {
    let node = node(case, &pod.spec.node_name)?;
    // A pod that waits for that node's CNI says more.
    not_ready(case, node, "which runs its pods").filter(|_| {
        pod.status.phase == "Running" || node.status.lacks("Ready").is_some_and(|it| it.status == "Unknown")
    })
}

pub fn node_not_ready(case: &Case) -> Option<Explanation> {
    case.suspect_pods().into_iter().find_map(|pod| on_a_node_that_is_not_ready(case, pod))
}

/// A CNI takes the address of the default route's interface, which on some virtual machines is the same everywhere.
pub fn overlay_address(case: &Case) -> Option<Explanation> {
    let on_this_host = case.diagnosis.evidence.iter().find_map(|evidence| match evidence {
        Evidence::TunnelToItself { dev, address } => {
            Some((format!("{address}, which this host has too, on {dev}"), dev.as_str()))
        }
        _ => None,
    });
    let mut holders = BTreeMap::<_, Vec<_>>::new();
    for node in case.dossier.nodes.items() {
        let address = OVERLAY_ADDRESSES
            .iter()
            .find_map(|key| node.metadata.mark(key)?.split('/').next()?.parse::<std::net::IpAddr>().ok());
        address.into_iter().for_each(|address| holders.entry(address).or_default().push(node.name()));
    }
    let shared = holders.into_iter().find(|(_, names)| names.len() > 1).map(|(address, mut names)| {
        names.sort();
        (format!("{address}, which is that of the nodes {}", listed(&names)), "the default route's")
    });
    let (address, interface) = on_this_host.or(shared)?;
    let summary = format!(
        "The overlay has chosen an interface whose address is the same on several nodes. It sends the pods' packets to {address}"
    );
    let fix = format!(
        "Have the CNI use the interface that joins the nodes in place of {interface}: --iface for flannel, --flannel-iface for k3s, or IP_AUTODETECTION_METHOD for Calico. Then restart its pods"
    );
    Some(Explanation::stated(RootRule::OverlayAddress, summary).fixed_by(fix))
}

pub fn network_pod_down(case: &Case) -> Option<Explanation> {
    let workers = Vec::from_iter(case.suspect_pods().into_iter().map(|pod| pod.spec.node_name.as_str()));
    let is_a_master = |name: &str| match case.background.master {
        Some(master) => name == master,
        None => node(case, name)
            .is_some_and(|node| node.metadata.labels.contains_key("node-role.kubernetes.io/control-plane")),
    };
    let is_about_services = matches!(case.cause(), Cause::NoServiceRule | Cause::StaleBackend);
    let can_be_it = |pod: &&PodObject| {
        let (on, is_the_proxy) = (pod.spec.node_name.as_str(), pod.name().contains("kube-proxy"));
        let is_on_the_way = is_a_master(on) || (workers.contains(&on) && !is_about_services);
        pod.status.holds("Ready").is_none()
            && is_on_the_way
            && (!is_the_proxy || is_about_services || case.cause() == Cause::Unknown)
    };
    let down = case
        .dossier
        .network_pods
        .items()
        .iter()
        .filter(can_be_it)
        .min_by_key(|pod| (!is_a_master(&pod.spec.node_name), pod.name()));
    let masters = case.dossier.nodes.items().iter().filter(|node| is_a_master(node.name()));
    let without_network = masters
        .filter_map(|node| {
            let waits_for_its_cni =
                node.status.lacks("Ready").filter(|it| it.message.unmasked().to_lowercase().contains("network"));
            Some((
                node.name(),
                of_condition(
                    &format!("node {}", node.name()),
                    node.status.holds("NetworkUnavailable").or(waits_for_its_cni)?,
                )?,
            ))
        })
        .min_by_key(|(name, _)| *name);
    let said = down.map(what_it_says).or(without_network.as_ref().map(|(_, fact)| fact.clone()))?;
    let on = down.map(|pod| pod.spec.node_name.as_str()).or(without_network.map(|(name, _)| name))?;
    let start_again = down.map(|pod| Command::kubectl_in(&pod.metadata.namespace, "delete pod").arg(pod.name()));

    let blocks_nodes = |webhook: &&Webhook| {
        webhook.id.failure_policy == Some(FailurePolicy::Fail)
            && webhook.scope.rules.iter().any(Rule::covers_node_updates)
    };
    if let Some(webhook) = case.webhooks().find(blocks_nodes).filter(|_| is_a_master(on)) {
        let name = &webhook.id.name;
        let summary = format!(
            "A deadlock: {name} rejects the updates of the node {on} that its CNI needs in order to start, and can be reached only through that CNI"
        );
        let certainty = if said.text.contains(name) { Certainty::Stated } else { Certainty::Correlated };
        let then = start_again.map_or(Fix::default(), |command| fix![", and start the CNI at once: ", command]);
        let fix = fix![
            "Take the way out",
            then,
            ". For good, leave nodes out of the webhook's rules, or have it fail open on them"
        ];
        return Some(Explanation::new(RootRule::Deadlock, certainty, summary).citing([said]).fixed_by(fix));
    }
    let Some(pod) = down else {
        let summary = format!("The master {on} has no pod network");
        return Some(Explanation::new(RootRule::NetworkPodDown, Certainty::Correlated, summary).citing([said]));
    };
    let since = pod.status.lacks("Ready").and_then(|condition| condition.last_transition_time);
    let certainty = case.timing(since).unwrap_or(Certainty::Possible);
    let summary = format!("The pod {}/{} on the node {on} is not ready", pod.metadata.namespace, pod.name());
    let logs = Command::kubectl_in(&pod.metadata.namespace, "logs").arg(pod.name());
    let fix = fix!["Get that pod running: ", logs, ". If that is not it: ", case.diagnosis.fix.clone()];
    Some(Explanation::new(RootRule::NetworkPodDown, certainty, summary).citing([said]).fixed_by(fix))
}

/// Its status alone, since its Events and its log are in another namespace than the target's.
fn what_it_says(pod: &PodObject) -> Fact {
    let source = format!("Status of pod {}", pod.name());
    let unready = pod.status.containers().filter(|container| !container.ready);
    let details =
        Vec::from_iter(unready.flat_map(|container| container.last_exit().into_iter().chain(&container.state.waiting)));
    let said = details.iter().find_map(|it| quotation(source.clone(), &it.message, it.finished_at));
    said.unwrap_or_else(|| state(source, details.last().map_or("not ready", |it| &it.reason)))
}

pub fn policy(case: &Case) -> Option<Explanation> {
    let suspects = case.diagnosis.evidence.iter().filter_map(|evidence| match evidence {
        Evidence::NetworkPolicy { name } => name.rsplit('/').next(),
        _ => None,
    });
    let policies =
        suspects.filter_map(|name| case.dossier.policies.items().iter().find(|policy| policy.name() == name));
    let changes = policies.filter_map(|policy| Some((policy, policy.metadata.last_to_set("spec")?)));
    let (policy, author) = changes.max_by_key(|(policy, author)| (author.time, policy.name()))?;
    let how = if author.time > policy.metadata.creation_timestamp { "changed" } else { "created" };
    let what = format!("{how}{}", by(Some(author)));
    let summary = format!(
        "The NetworkPolicy {} was {what}{}. It selects the pods, and no policy admits the calls",
        policy.name(),
        case.at(author.time)
    );
    let explanation = Explanation::new(RootRule::NetworkPolicy, case.timing(author.time)?, summary);
    Some(explanation.citing([change(format!("NetworkPolicy {}", policy.name()), what, author.time)]))
}

pub fn proxy(case: &Case) -> Option<Explanation> {
    use Cause::*;
    let own = case.background.apiserver.into_iter().chain(case.dossier.apiservers.items());
    let mut caught = own
        .filter_map(|profile| Some((profile, proxy::asked_for(profile, case.cluster.minor_version, case.target)?.0)));
    let (profile, host) = caught.next().filter(|_| {
        matches!(case.cause(), ApiUnavailable | Unknown | ProxyIntercepts | BadResponse | NotTls | TlsFailed)
    })?;
    let has_met_the_proxy = case
        .target
        .unavailable
        .as_ref()
        .is_some_and(|api| matches!(api.error.kind, ErrorKind::Proxy | ErrorKind::ProxyRefused(_)));
    let certainty =
        if has_met_the_proxy || case.cause() == ProxyIntercepts { Certainty::Stated } else { Certainty::Possible };
    let summary = format!(
        "The apiserver sends these calls to its HTTPS_PROXY, {}, since its NO_PROXY does not cover {host}",
        profile.proxy.as_ref()?.address
    );
    let fact = state(
        "The apiserver's environment",
        format!(
            "NO_PROXY is {}",
            Some(OutsideText::from(profile.proxy.as_ref()?.no_proxy.as_str()).quoted())
                .filter(|list| !list.is_empty())
                .unwrap_or("not set".into())
        ),
    );
    let exemptions = if case.target.server.service().is_some() { proxy::exemptions(profile) } else { host };
    let fix = format!("Add {exemptions} to the apiserver's NO_PROXY on each master, and restart it");
    Some(Explanation::new(RootRule::Proxy, certainty, summary).citing([fact]).fixed_by(fix))
}

//! Why no node takes a pod. The scheduler only counts the nodes, so they are read to name the one that matters.

use serde::Deserialize;
use serde_json::Value;

use super::{
    case::Case,
    explanation::{Explanation, by, change, of_condition, of_event, state},
    network, pods,
    rollout::{Rollout, TemplatePart},
};
use crate::model::*;

/// Kubernetes sets these itself, from a node's state.
const OWN_TAINTS: &str = "node.kubernetes.io/";
const ROLE_TAINTS: &str = "node-role.kubernetes.io/";

pub fn explain(case: &Case, pod: &PodObject) -> Option<Explanation> {
    let by_condition = || of_condition(&format!("pod {}", pod.name()), pod.status.lacks("PodScheduled")?);
    let said =
        case.event_on_pod(pod, |event| event.reason == "FailedScheduling").and_then(of_event).or_else(by_condition);
    if let Some(rollout) =
        Rollout::of_pod(case, pod, |part| matches!(part, TemplatePart::Placement | TemplatePart::Resources))
    {
        return Some(rollout.blamed_for(case, RootRule::Unschedulable, "no node takes its new pods", [said]));
    }
    let in_general = || {
        let explanation = Explanation::stated(
            RootRule::Unschedulable,
            format!("No node takes the pods of {}", pods::owner(case, pod)),
        );
        explanation.fixed_by("Make room on a node that fits, or add one. The scheduler's message counts the nodes that it has turned down, by reason")
    };
    Some(by_the_nodes(case, pod).unwrap_or_else(in_general).citing_first(said))
}

/// `None` if some node is open to the pod, as far as labels, taints and cordons go.
pub fn by_the_nodes(case: &Case, pod: &PodObject) -> Option<Explanation> {
    let nodes = Some(&case.dossier.nodes).filter(|nodes| nodes.is_whole() && !nodes.items().is_empty())?;
    let mut selected = Vec::from_iter(nodes.items().iter().filter(|node| selects(&pod.spec, node)));
    selected.sort_by_key(|node| node.name());
    let owner = pods::owner(case, pod);
    if selected.is_empty() {
        let wanted = label_selector(&pod.spec.node_selector);
        let what = if wanted.is_empty() { "node affinity".into() } else { format!("nodeSelector {wanted}") };
        let explanation =
            Explanation::stated(RootRule::Unschedulable, format!("No node matches the {what} of {owner}"));
        return Some(explanation.fixed_by(fix![
            "Give a node those labels, or change what the pods ask for. Compare: ",
            Command::kubectl("get nodes --show-labels")
        ]));
    }
    let fitting = Vec::from_iter(selected.iter().copied().filter(|node| barring_taint(&pod.spec, node).is_none()));
    if fitting.iter().any(|node| !node.spec.unschedulable && node.status.lacks("Ready").is_none()) {
        return None;
    }
    if let Some(node) = fitting.iter().find(|node| node.spec.unschedulable) {
        return Some(cordoned(case, node, fitting.len(), &owner));
    }
    if let Some(node) = fitting.first() {
        return network::not_ready(case, node, &format!("the only one that fits {owner}"));
    }
    let tainted = selected.iter().filter_map(|node| Some((node, barring_taint(&pod.spec, node)?)));
    let (node, taint) = tainted.min_by_key(|(_, taint)| taint.key.starts_with(ROLE_TAINTS))?;
    let (name, text) = (node.name(), format!("{}:{}", taint.key, taint.effect));
    let explanation = Explanation::stated(
        RootRule::Unschedulable,
        format!("Each node that fits {owner} has a taint that it does not tolerate: {name} has {text}"),
    );
    let fix = if taint.key.starts_with(ROLE_TAINTS) {
        "Add a worker node, or give the pods a toleration for that taint".into()
    } else {
        fix![
            "Give the pods a toleration for it or, if it has done its work, take it off: ",
            Command::kubectl("taint node").arg(name).arg(format!("{text}-"))
        ]
    };
    Some(explanation.citing([state(format!("Node {name}"), format!("has the taint {text}"))]).fixed_by(fix))
}

fn cordoned(case: &Case, node: &NodeObject, fitting: usize, owner: &str) -> Explanation {
    let (name, author) = (node.name(), node.metadata.last_to_set("unschedulable"));
    let time = author.and_then(|author| author.time);
    let which = if fitting == 1 {
        format!("The only node that fits {owner}, {name},")
    } else {
        format!("No node that fits {owner} is open to it: {name}")
    };
    Explanation::stated(RootRule::NodeCordoned, format!("{which} was cordoned{}{}", by(author), case.at(time)))
        .citing([change(format!("Node {name}"), format!("cordoned{}", by(author)), time)])
        .fixed_by(fix![
            "Add a node that fits or, if its maintenance allows, open it again: ",
            Command::kubectl("uncordon").arg(name)
        ])
}

pub fn selects(pod: &PodSpec, node: &NodeObject) -> bool {
    let labels = &node.metadata.labels;
    let terms = &pod.affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"];
    // A term that cannot be read as a label selector is taken to hold.
    let holds = |term: &Value| Selector::deserialize(term).map_or(true, |selector| selector.selects(labels));
    (pod.node_selector.is_empty() || is_selected(&pod.node_selector, labels))
        && terms.as_array().is_none_or(|terms| terms.iter().any(holds))
}

/// One that someone has put on the node, and that the pod does not tolerate.
pub fn barring_taint<'a>(pod: &PodSpec, node: &'a NodeObject) -> Option<&'a Taint> {
    let tolerates = |taint: &Taint, own: &Toleration| {
        let has_its_value = own.operator == "Exists" || own.value == taint.value;
        (own.effect.is_empty() || own.effect == taint.effect)
            && (own.key.is_empty() || own.key == taint.key)
            && has_its_value
    };
    let barring = node
        .spec
        .taints
        .iter()
        .filter(|taint| taint.effect != "PreferNoSchedule" && !taint.key.starts_with(OWN_TAINTS));
    barring.into_iter().find(|taint| !pod.tolerations.iter().any(|own| tolerates(taint, own)))
}

//! Workloads that make no pods.

use serde_json::json;

use super::{
    case::Case,
    explanation::{Explanation, by, change, of_condition, of_event},
    rollout::Rollout,
};
use crate::model::*;

const FOR_GOOD: &str = ". To mend it for good, leave its own namespace out of the webhook's namespaceSelector";

pub fn scaled_to_zero(case: &Case) -> Option<Explanation> {
    let workloads = case.workloads();
    let workload = workloads.first().filter(|_| workloads.iter().all(|it| it.spec.replicas == Some(0)))?;
    let event = case
        .latest_event(|event| event.reason == "ScalingReplicaSet" && event.is_about("Deployment", &workload.metadata));
    // The controller may not have written this change's Event yet, and it drops some when there are many.
    let event = event.filter(|event| event.message.contains(" to 0"));
    let number_after = |text: &str, words: &str| {
        let digits = text.split_once(words)?.1.split(|letter: char| !letter.is_ascii_digit()).next()?;
        digits.parse::<u32>().ok().filter(|count| *count > 0)
    };
    let as_last_applied =
        || number_after(workload.metadata.mark("kubectl.kubernetes.io/last-applied-configuration")?, "\"replicas\":");
    let before = event.and_then(|event| number_after(event.message.unmasked(), " from ")).or_else(as_last_applied);
    // A write to the subresource `scale` has no time, and takes the field from all others.
    let author = workload.metadata.last_to_set("replicas");
    let time = event.and_then(ClusterEvent::last_time).or(author.and_then(|author| author.time));
    let what =
        format!("scaled{} to zero{}", before.map_or(String::new(), |count| format!(" from {count}")), by(author));
    let scale = case.kubectl("scale").arg(workload.reference()).arg(format!("--replicas={}", before.unwrap_or(1)));
    let explanation =
        Explanation::stated(RootRule::ScaledToZero, format!("{} was {what}{}", workload.title(), case.at(time)))
            .citing(event.and_then(of_event))
            .citing([change(workload.title(), what, time)]);
    Some(explanation.fixed_by(match case.target.blocking_own_pods.first() {
        Some(webhook) => fix![
            format!("{} would reject its own pods, so take the way out first. Then scale it up: ", webhook.name),
            scale
        ],
        None => fix!["Scale it up again: ", scale],
    }))
}

pub fn pods_refused(case: &Case) -> Option<Explanation> {
    // A pod that is there has a trouble of its own, or is on its way.
    let workloads = Some(case.workloads()).filter(|_| case.target.has_no_endpoints() && case.pods().is_empty())?;
    workloads.into_iter().find_map(|workload| refusal(case, workload))
}

fn refusal(case: &Case, workload: &Workload) -> Option<Explanation> {
    let is_its_refusal = |event: &ClusterEvent| {
        let mut revisions =
            case.dossier.revisions.items().iter().filter(|it| it.metadata.is_owned_by(&workload.metadata));
        event.reason == "FailedCreate"
            && case.is_current(event)
            && (event.is_about(&workload.kind.to_string(), &workload.metadata)
                || revisions.any(|it| event.is_about("ReplicaSet", &it.metadata)))
    };
    // The condition keeps its first message, and the latest Event has the present one.
    let (event, condition) = (case.latest_event(is_its_refusal), workload.status.holds("ReplicaFailure"));
    let message = event.map(|event| &event.message).or(condition.map(|condition| &condition.message))?.unmasked();
    let said = event.and_then(of_event).or_else(|| of_condition(&workload.title(), condition?));
    Some(refused_with(case, workload, message).citing_first(said))
}

/// `message` is the API's.
pub fn refused_with(case: &Case, workload: &Workload, message: &str) -> Explanation {
    let name_after = |words: &str| {
        let name =
            message.split_once(words)?.1.split(|it: char| !it.is_ascii_alphanumeric() && !"-.".contains(it)).next()?;
        Some(name).filter(|name| !name.is_empty())
    };
    let cannot = format!("{} cannot create pods", workload.title());
    // A ReplicaSet that has been refused waits longer each time, up to a quarter of an hour.
    let then = fix![". Then have them created at once: ", case.kubectl("rollout restart").arg(workload.reference())];
    let refused = |why: String, step: Fix| {
        Explanation::stated(RootRule::PodsRefused, format!("{cannot}: {why}")).fixed_by(fix![step, then.clone()])
    };
    if let Some(webhook) = name_after("failed calling webhook \"") {
        if case.target.webhooks.iter().any(|own| own.name == webhook) {
            let summary = format!("{webhook} fails closed on its own pods, so {cannot} while it is down");
            Explanation::stated(RootRule::Deadlock, summary).fixed_by(fix!["Take the way out", then, FOR_GOOD])
        } else {
            refused(
                format!("the webhook {webhook} fails too, and rejects them"),
                fix!["Mend that webhook, or get past it: ", Command::hookwatch("bypass", webhook)],
            )
        }
    } else if let Some(rollout) =
        Rollout::to_blame(case, workload, |_| true).filter(|_| !message.contains("exceeded quota"))
    {
        rollout.blamed_for(case, RootRule::PodsRefused, "its new pods are refused", [])
    } else if let Some(quota) = name_after("exceeded quota: ").or(name_after("failed quota: ")) {
        let step = match raised_quota(message, workload.spec.replicas.unwrap_or(1)) {
            Some(patch) => fix![
                "Free some of the quota, or raise it: ",
                case.kubectl("patch resourcequota").arg(quota).arg("-p").arg(patch)
            ],
            None => fix![
                "Make the pods fit the quota, or raise it. It has: ",
                case.kubectl("describe resourcequota").arg(quota)
            ],
        };
        refused(format!("the ResourceQuota {quota} refuses them"), step)
    } else if message.contains("violates PodSecurity") {
        let step = "Give their template the securityContext that the message asks for, or lower the namespace's pod-security.kubernetes.io/enforce label";
        refused("PodSecurity refuses them".into(), step.into())
    } else if let Some(account) = name_after("serviceaccount \"").filter(|_| message.contains("not found")) {
        let step =
            fix!["Create it, and see that it has its roles: ", case.kubectl("create serviceaccount").arg(account)];
        refused(format!("their ServiceAccount {account} does not exist"), step)
    } else if let Some(webhook) = name_after("admission webhook \"") {
        refused(
            format!("the webhook {webhook} denies them"),
            "Change their template, or exempt them from that policy".into(),
        )
    } else {
        refused("the API refuses them".into(), "Mend what that message says".into())
    }
}

/// A webhook that is called at a pod's address has no Service that would lead to its workload.
pub fn url_of_a_pod_that_it_blocks(case: &Case) -> Option<Explanation> {
    let address = case.target.server.socket_address().filter(|address| !address.ip().is_loopback())?;
    let blocks_pods = |webhook: &&Webhook| webhook.fails_closed_on_new_pods();
    let webhook =
        &case.failing_webhooks().into_iter().find(blocks_pods).filter(|_| case.cause() == Cause::Refused)?.id.name;
    let summary = format!(
        "If a pod serves {address}, then {webhook} fails closed on its own pods, and no new one can be created"
    );
    let fix = fix![case.diagnosis.fix.clone(), ". If its pod is gone, take the way out", FOR_GOOD];
    Some(Explanation::new(RootRule::Deadlock, Certainty::Possible, summary).fixed_by(fix))
}

/// From "requested: pods=1, used: pods=4, limited: pods=4". `None` unless the numbers are plain.
fn raised_quota(message: &str, replicas: u32) -> Option<serde_json::Value> {
    let figure = |words: &str| {
        let (resource, number) = message.split_once(words)?.1.split(", ").next()?.split_once('=')?;
        Some((resource, number.parse::<u64>().ok()?))
    };
    let ((resource, each), (_, used)) = (figure("requested: ")?, figure("used: ")?);
    // A restart makes one pod more for a while.
    let needed = each.checked_mul(u64::from(replicas) + 1)?.checked_add(used)?;
    Some(json!({"spec": {"hard": {resource: needed.to_string()}}}))
}

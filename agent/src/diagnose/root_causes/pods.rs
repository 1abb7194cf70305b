//! Pods that cannot start, that exit, or that never become ready.

use super::{
    called_pod::STARTING,
    case::Case,
    explanation::{Explanation, by, change, of_condition, of_event, quotation, state},
    issuers, logs, network,
    pod_trouble::{TIME_TO_START, Trouble, TroubleKind},
    rollout::{Rollout, TemplatePart, is_outdated},
    scheduling,
};
use crate::model::*;

pub fn in_trouble(case: &Case) -> Option<Explanation> {
    let pods = case.suspect_pods();
    // What is wrong with the pods of an earlier revision is being mended, if a later one has pods.
    let has_new_pods = pods.iter().any(|pod| !is_outdated(case, pod));
    let pods = Vec::from_iter(pods.into_iter().filter(|pod| !has_new_pods || !is_outdated(case, pod)));
    let by_its_node = pods.iter().find_map(|pod| network::on_a_node_that_is_not_ready(case, pod));
    let mut troubles = Vec::from_iter(pods.iter().filter_map(|pod| Trouble::of(pod, case)));
    troubles.sort_by_key(|trouble| trouble.kind);
    by_its_node.or_else(|| troubles.into_iter().find_map(|trouble| explain(case, trouble)))
}

pub fn explain(case: &Case, trouble: Trouble) -> Option<Explanation> {
    match trouble.kind {
        TroubleKind::Image => image(case, trouble),
        TroubleKind::OutOfMemory => out_of_memory(case, trouble),
        TroubleKind::Exits => exits(case, trouble),
        TroubleKind::CannotBeCreated | TroubleKind::NotStarted => {
            missing_mount(case, trouble).or_else(|| cannot_start(case, trouble))
        }
        TroubleKind::Unscheduled => scheduling::explain(case, trouble.pod),
        TroubleKind::NotReady => Some(fails_a_probe(case, trouble, "run, and fail their readiness probe")),
    }
}

/// "Deployment guard", or "the pod guard-0" for one with no workload that is known.
pub fn owner(case: &Case, pod: &PodObject) -> String {
    case.workload_of(pod).map_or_else(|| format!("the pod {}", pod.name()), Workload::title)
}

fn of_waiting(trouble: Trouble) -> Option<Fact> {
    quotation(format!("Status of pod {}", trouble.pod.name()), &trouble.waiting()?.message, None)
}

fn image(case: &Case, trouble: Trouble) -> Option<Explanation> {
    let (pod, image) = (trouble.pod, &trouble.container_spec()?.image);
    let event = case.event_on_pod(pod, |event| event.r#type == "Warning" && event.message.contains(image));
    let said = event.and_then(of_event).or_else(|| of_waiting(trouble));
    let wants_a_login = said.as_ref().is_some_and(|fact| {
        ["nauthorized", "denied", "Forbidden", "authorization"].iter().any(|word| fact.text.contains(word))
    });
    let mend = if wants_a_login { "Check the image's name and its pull secret" } else { "Push that image" };
    Some(match Rollout::of_pod(case, pod, |part| part == TemplatePart::Image) {
        Some(rollout) => {
            let told = rollout.told(case);
            let which = if told.ends_with(image) { "which".into() } else { format!("and {image}") };
            Explanation::stated(RootRule::ImagePull, format!("{told}, {which} cannot be pulled"))
                .citing(said)
                .citing([rollout.fact()])
                .fixed_by(fix![format!("{mend}, or go back to the last one: "), rollout.undo(case)])
        }
        None => Explanation::stated(
            RootRule::ImagePull,
            format!("The image {image} of {} cannot be pulled", owner(case, pod)),
        )
        .citing(said)
        .fixed_by(fix![
            format!("{mend}, or mend the node's way to the registry. Then have it pulled at once: "),
            case.restart()
        ]),
    })
}

fn of_exit(trouble: Trouble) -> Option<Fact> {
    let container = trouble.container?;
    let exit = container.last_exit()?;
    let text = format!(
        "{} ended as {} with the code {}; restarts: {}",
        container.name, exit.reason, exit.exit_code, container.restart_count
    );
    Some(Fact { time: exit.finished_at, ..state(format!("Status of pod {}", trouble.pod.name()), text) })
}

fn out_of_memory(case: &Case, trouble: Trouble) -> Option<Explanation> {
    let (pod, container) = (trouble.pod, trouble.container_spec()?);
    let limit = container.memory_limit();
    if let Some(rollout) = Rollout::of_pod(case, pod, |part| part == TemplatePart::Resources) {
        let explanation =
            rollout.blamed_for(case, RootRule::OutOfMemory, "its pods are killed for memory", [of_exit(trouble)]);
        return Some(explanation.fixed_by(fix!["Raise its memory limit again: ", rollout.undo(case)]));
    }
    let at_its_limit =
        limit.map_or(", and has no limit of its own".into(), |limit| format!(" at its limit of {limit}"));
    let summary =
        format!("The container {} of {} is killed for memory{at_its_limit}", container.name, owner(case, pod));
    let explanation = Explanation::stated(RootRule::OutOfMemory, summary).citing(of_exit(trouble));
    Some(match (limit.map(doubled), case.workload_of(pod)) {
        (Some(Some(more)), Some(workload)) => {
            let raise = case.kubectl("set resources").arg(workload.reference()).arg("-c").arg(&container.name);
            explanation.fixed_by(fix!["Raise its memory limit: ", raise.arg(format!("--limits=memory={more}"))])
        }
        _ => explanation,
    })
}

/// "256Mi" for "128Mi".
fn doubled(quantity: &str) -> Option<String> {
    let (number, unit) = quantity.split_at(quantity.find(char::is_alphabetic).unwrap_or(quantity.len()));
    Some(format!("{}{unit}", number.parse::<u64>().ok()?.checked_mul(2)?))
}

fn exits(case: &Case, trouble: Trouble) -> Option<Explanation> {
    let (pod, container) = (trouble.pod, trouble.container?);
    let exit = container.last_exit()?;
    let is_a_kill = |event: &ClusterEvent| {
        event.reason == "Killing"
            && event.message.contains("probe")
            && event.last_time() >= exit.started_at
            && case.is_current(event)
    };
    if case.event_on_pod(pod, is_a_kill).is_some() {
        return Some(fails_a_probe(case, trouble, "are killed for failing a probe"));
    }
    let last_words = quotation(format!("Status of pod {}", pod.name()), &exit.message, exit.finished_at);
    let said = logs::last_words(case, pod, &container.name).or(last_words);
    let read_the_log = case.kubectl("logs --previous").arg(pod.name()).arg("-c").arg(&container.name);
    if let Some(rollout) = Rollout::of_pod(case, pod, |_| true) {
        return Some(rollout.blamed_for(case, RootRule::Crash, "its new pods exit", [said, of_exit(trouble)]));
    }
    if let Some(explanation) = said.as_ref().and_then(|line| logs::permission_missing(case, line)) {
        return Some(explanation);
    }
    let fix = match &said {
        Some(line) if line.text.contains("exec format error") => for_another_processor(case, pod),
        Some(_) => fix!["Mend what that line says. The whole log: ", read_the_log],
        None => fix!["See why it exits: ", read_the_log],
    };
    let summary =
        format!("The container {} of {} exits with the code {}", container.name, owner(case, pod), exit.exit_code);
    let changed = changed_mount(case);
    let summary = changed.iter().fold(summary, |summary, fact| {
        format!("{summary}. Its {} was {}{}", fact.source, fact.text, case.at(fact.time))
    });
    Some(
        Explanation::stated(RootRule::Crash, summary)
            .citing(said)
            .citing(of_exit(trouble))
            .citing(changed)
            .fixed_by(fix),
    )
}

fn for_another_processor(case: &Case, pod: &PodObject) -> Fix {
    let node = case.dossier.nodes.items().iter().find(|node| node.name() == pod.spec.node_name);
    let processor = node.and_then(|node| node.metadata.mark("kubernetes.io/arch")).unwrap_or("its node's processor");
    format!("Use an image that is built for {processor}, or keep the pods on other nodes with a nodeSelector on kubernetes.io/arch").into()
}

/// A ConfigMap or a Secret of the pods that was changed just before the outage. That makes no new revision.
pub fn changed_mount(case: &Case) -> Option<Fact> {
    let secrets = case.dossier.secrets.items().iter().map(|secret| (MountKind::Secret, &secret.metadata));
    let config_maps = case.dossier.config_maps.items().iter().map(|object| (MountKind::ConfigMap, &object.metadata));
    let changes = secrets.chain(config_maps).filter_map(|(kind, metadata)| {
        let owner = metadata.last_to_set("data").filter(|owner| owner.time > metadata.creation_timestamp)?;
        case.timing(owner.time)?;
        Some(change(format!("{kind} {}", metadata.name), format!("changed{}", by(Some(owner))), owner.time))
    });
    changes.max_by_key(|fact| (fact.time, fact.source.clone()))
}

/// `what` is what the pods do.
fn fails_a_probe(case: &Case, trouble: Trouble, what: &str) -> Explanation {
    let pod = trouble.pod;
    let line = logs::telling_line(case, pod);
    let probe = case.event_on_pod(pod, |event| event.reason == "Unhealthy").and_then(of_event);
    if let Some(rollout) = Rollout::of_pod(case, pod, |_| true) {
        return rollout.blamed_for(case, RootRule::ProbeFails, &format!("its new pods {what}"), [line, probe]);
    }
    if let Some(explanation) = line.as_ref().and_then(|line| logs::permission_missing(case, line)) {
        return explanation;
    }
    let start = if line.is_some() { "Mend what that line says. The whole log: " } else { "See what it waits for: " };
    Explanation::stated(
        RootRule::ProbeFails,
        format!(
            "The pods of {} {what}",
            case.workload_of(pod).map_or_else(|| format!("the Service {}", case.target.name), Workload::title)
        ),
    )
    .citing(line)
    .citing(probe)
    .fixed_by(fix![start, case.kubectl("logs").arg(pod.name())])
}

fn missing_mount(case: &Case, trouble: Trouble) -> Option<Explanation> {
    let pod = trouble.pod;
    let event = case.event_on_pod(pod, |event| event.reason == "FailedMount" && event.message.contains("not found"));
    let said = of_waiting(trouble).filter(|fact| fact.text.contains("not found")).or_else(|| of_event(event?));
    let is_missing = |(kind, name): &(MountKind, &str)| {
        let is_said =
            said.as_ref().is_some_and(|fact| fact.text.contains(&format!("{kind} \"{name}\"").to_lowercase()));
        let secrets = Some(&case.dossier.secrets).filter(|secrets| *kind == MountKind::Secret && secrets.is_whole());
        // The Event stays for a while after the Secret has come.
        secrets.map_or(is_said, |secrets| secrets.items().iter().all(|secret| secret.metadata.name != *name))
    };
    let (kind, name) = pod.spec.needed_mounts().find(is_missing)?;
    Some(needs_what_is_missing(case, pod, kind, name).citing_first(said))
}

pub fn needs_what_is_missing(case: &Case, pod: &PodObject, kind: MountKind, name: &str) -> Explanation {
    let rollout = Rollout::of_pod(case, pod, |part| matches!(part, TemplatePart::Volumes | TemplatePart::Variables));
    if let Some(rollout) = rollout.filter(|rollout| !rollout.before.mounted(kind).contains_key(name)) {
        let summary = format!("{}, and now needs the {kind} {name}, which does not exist", rollout.told(case));
        let fix = fix![format!("Create that {kind}, or go back to the last revision: "), rollout.undo(case)];
        return Explanation::stated(RootRule::MountMissing, summary).citing([rollout.fact()]).fixed_by(fix);
    }
    let issuer = issuers::of_missing(case, kind, name);
    let summary = format!("The {kind} {name}, which {} needs, does not exist. {}", owner(case, pod), issuer.told);
    Explanation::stated(RootRule::MountMissing, summary).citing(issuer.facts).fixed_by(issuer.fix)
}

/// Whatever else the kubelet says of a pod that it does not start.
fn cannot_start(case: &Case, trouble: Trouble) -> Option<Explanation> {
    let pod = trouble.pod;
    let event = case.event_on_pod(pod, |event| {
        event.r#type == "Warning" && event.reason != "FailedScheduling" && case.is_current(event)
    });
    // The first try at a mount or a sandbox often fails, and the next one works.
    let is_new = pod.metadata.creation_timestamp.is_some_and(|time| case.background.now.since(time) < TIME_TO_START);
    let said = of_waiting(trouble).or_else(|| of_event(event.filter(|_| !is_new)?))?;
    let is_the_networks =
        event.is_some_and(|event| ["FailedCreatePodSandBox", "NetworkNotReady"].contains(&event.reason.as_str()));
    if is_the_networks {
        let node = &pod.spec.node_name;
        let summary = format!("The pods of {} get no sandbox or no network on the node {node}", owner(case, pod));
        let on_the_node = Command::kubectl("get pods -A --field-selector").arg(format!("spec.nodeName={node}"));
        let fix = fix!["Mend what that Event says, in the CNI or the runtime of that node. Its pods: ", on_the_node];
        return Some(Explanation::stated(RootRule::PodCannotStart, summary).citing([said]).fixed_by(fix));
    }
    Some(match Rollout::of_pod(case, pod, |_| true) {
        Some(rollout) => {
            rollout.blamed_for(case, RootRule::PodCannotStart, "its new pods cannot be started", [Some(said)])
        }
        None => Explanation::stated(RootRule::PodCannotStart, format!("The kubelet cannot start {}", owner(case, pod)))
            .citing([said])
            .fixed_by(fix![
                "Mend what the kubelet says. All its Events: ",
                case.kubectl("describe pod").arg(pod.name())
            ]),
    })
}

/// For a pod that was taken away, while nothing is wrong with the one that replaces it.
pub fn removed(case: &Case) -> Option<Explanation> {
    let of_pod = |pod: &PodObject| {
        let by_condition =
            pod.status.holds("DisruptionTarget").and_then(|it| of_condition(&format!("pod {}", pod.name()), it));
        by_condition.filter(|fact| case.timing(fact.time).is_some())
    };
    let pods = case.dossier.pods.items().iter().filter(|_| case.target.has_no_endpoints());
    let said = pods.filter_map(of_pod).max_by_key(|fact| (fact.time, fact.source.clone()))?;
    let summary = format!("The pods of {} were evicted, with none left to serve", case.target.name);
    let fix =
        "Wait for their replacements. Two replicas on different nodes, with a PodDisruptionBudget, keep one serving";
    Some(Explanation::stated(RootRule::PodRemoved, summary).citing([said]).fixed_by(fix))
}

/// With no readiness probe, a pod gets calls as soon as its container has started.
pub fn ready_too_soon(case: &Case) -> Option<Explanation> {
    let began = case.background.began.unwrap_or(case.background.now);
    let is_new = |pod: &PodObject| {
        pod.status.containers().filter_map(ContainerStatus::running_since).any(|since| since + STARTING > began)
    };
    let has_no_probe = |pod: &PodObject| pod.spec.containers.iter().all(|it| !it.others.contains_key("readinessProbe"));
    let is_refused = matches!(case.cause(), Cause::Refused | Cause::BackendUnreachable);
    let pod = case.suspect_pods().into_iter().find(|pod| is_refused && is_new(pod) && has_no_probe(pod))?;
    let summary = format!(
        "The pod {} has just started, and {} has no readiness probe to keep calls from it",
        pod.name(),
        owner(case, pod)
    );
    Some(Explanation::new(RootRule::ReadyTooSoon, Certainty::Possible, summary).fixed_by(fix![
        "Try again in a few seconds, and add a readiness probe on the webhook's port. If this lasts for a minute: ",
        case.diagnosis.fix.clone()
    ]))
}

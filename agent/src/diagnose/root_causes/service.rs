//! Services that are missing, or that select the wrong pods.

use std::collections::BTreeSet;

use serde_json::json;

use super::{
    case::{Case, ChangeKind},
    client_config,
    explanation::{Explanation, by, change, state},
};
use crate::{diagnose::targets::Absence, model::*};

pub fn like_name(case: &Case) -> Option<Explanation> {
    let (wanted, port) = (case.service_name(), case.target.server.port());
    let full_name = |service: &ServiceObject| ServiceName::new(&service.metadata.namespace, service.name());
    let may_be_meant = |service: &&ServiceObject| {
        let is_anothers = case.cluster.webhooks.iter().any(|other| other.server.service() == Some(&full_name(service)));
        let is_near = service.metadata.namespace == case.namespace() || service.name().contains(wanted);
        is_near && !is_anothers && service.spec.ports.iter().any(|own| own.port == port)
    };
    let likeness = |service: &&ServiceObject| {
        let likeness = (strsim::sorensen_dice(service.name(), wanted) * 1000.0) as u32;
        (likeness, service.metadata.namespace == case.namespace(), full_name(service))
    };
    let services = case.dossier.services.items().iter().filter(|_| case.target.absence == Some(Absence::Service));
    let meant = services.filter(may_be_meant).max_by_key(likeness)?;
    let name = full_name(meant);
    let reference = json!({"service": {"namespace": meant.metadata.namespace, "name": meant.name()}});
    let patch = client_config::patches(&Vec::from_iter(case.webhooks()), &reference)?;
    let summary = format!("It names the Service {}, and {name} exists with that port", case.target.name);
    let has_a_bundle = case.webhooks().any(|webhook| webhook.trust != Trust::Anyone);
    let caution = if has_a_bundle { format!(", and its certificate is for {}", name.host()) } else { String::new() };
    let certainty = case.timing(meant.metadata.creation_timestamp).filter(|_| was_deleted(case).is_some());
    let explanation = Explanation::new(RootRule::WrongService, certainty.unwrap_or(Certainty::Possible), summary)
        .citing([state(format!("Service {name}"), format!("has the port {port}"))])
        .citing(was_deleted(case));
    Some(explanation.fixed_by(fix![format!("If that Service is the one{caution}, name it: "), patch]))
}

fn was_deleted(case: &Case) -> Option<Fact> {
    let seen = case.seen(|kind| *kind == ChangeKind::ServiceDeleted)?;
    Some(change(format!("Service {}", case.target.name), "deleted", Some(seen.time)))
}

/// A Service of a like name says more, so this stands back for it.
pub fn deleted(case: &Case) -> Option<Explanation> {
    let fact =
        was_deleted(case).filter(|_| case.target.absence == Some(Absence::Service) && like_name(case).is_none())?;
    let mut workloads = case.dossier.workloads.items().iter().filter(|workload| workload.status.available_replicas > 0);
    let running = workloads.find(|workload| workload.metadata.name == case.service_name());
    let still_runs = running.map_or(String::new(), |workload| format!(", and {} still runs", workload.title()));
    let summary = format!("The Service {} was deleted{}{still_runs}", case.target.name, case.at(fact.time));
    Some(Explanation::stated(RootRule::ServiceDeleted, summary).citing([fact]))
}

pub fn other_port(case: &Case) -> Option<Explanation> {
    let service = case.service().filter(|_| case.target.absence == Some(Absence::Port))?;
    let ports = Vec::from_iter(service.spec.ports.iter().map(|own| own.port));
    let author = changed_since_it_was_made(service, "ports");
    let changed = author.map_or(String::new(), |author| {
        format!(". Its ports were changed{}{}", by(Some(author)), case.at(author.time))
    });
    let summary = format!(
        "Calls go to port {} of the Service {}, which has only {}{changed}",
        case.target.server.port(),
        case.target.name,
        listed(&ports)
    );
    let explanation = Explanation::stated(RootRule::WrongPort, summary).citing(author.map(|author| {
        change(format!("Service {}", case.target.name), format!("ports changed{}", by(Some(author))), author.time)
    }));
    let [only] = ports[..] else { return Some(explanation) };
    let patch = client_config::patches(&Vec::from_iter(case.webhooks()), &json!({"service": {"port": only}}))?;
    Some(explanation.fixed_by(fix!["Call the port that it has: ", patch]))
}

fn changed_since_it_was_made<'a>(service: &'a ServiceObject, field: &str) -> Option<&'a FieldOwner> {
    service.metadata.last_to_set(field).filter(|author| author.time > service.metadata.creation_timestamp)
}

fn set_selector(case: &Case, labels: &Labels) -> Command {
    let patch = json!([{"op": "replace", "path": "/spec/selector", "value": labels}]);
    case.kubectl("patch service").arg(case.service_name()).args("--type=json -p").arg(patch)
}

pub fn selects_no_workload(case: &Case) -> Option<Explanation> {
    let Dossier { pods, workloads, .. } = case.dossier;
    if !(case.target.has_no_endpoints()
        && pods.is_whole()
        && pods.items().is_empty()
        && workloads.is_whole()
        && case.workloads().is_empty())
    {
        return None;
    }
    let (selector, service) = (&case.target.selector, case.service());
    let has_its_port = |workload: &&Workload| {
        let declared =
            Vec::from_iter(workload.spec.template.spec.containers.iter().flat_map(|container| &container.ports));
        let mut wanted = service.iter().flat_map(|service| &service.spec.ports).map(|port| &port.target_port);
        declared.is_empty()
            || wanted.any(|port| declared.iter().any(|own| own["containerPort"] == *port || own["name"] == *port))
    };
    // The pods of another webhook are not this one's, however alike their names are.
    let is_anothers = |workload: &&Workload| {
        let mut others = case.cluster.services.values().flatten();
        others.any(|other| workload.makes_pods_for(&other.selector))
    };
    let closeness = |workload: &&Workload| {
        let labels = &workload.spec.template.metadata.labels;
        let shared = selector.iter().filter(|(key, value)| labels.get(key) == Some(value)).count();
        (workload.metadata.name == case.service_name(), shared, workload.reference())
    };
    let candidates = workloads.items().iter().filter(|it| it.status.available_replicas > 0).filter(has_its_port);
    let Some(meant) = candidates.filter(|it| !is_anothers(it)).max_by_key(closeness) else {
        return Some(uninstalled(case));
    };
    let author = service.and_then(|service| changed_since_it_was_made(service, "selector"));
    let changed = author.map_or(String::new(), |author| format!(", set{}{},", by(Some(author)), case.at(author.time)));
    let labels = &meant.spec.selector.match_labels;
    let summary = format!(
        "The Service's selector {}{changed} matches no pod, and those of {} have {}",
        label_selector(selector),
        meant.title(),
        label_selector(labels)
    );
    let certainty = case.timing(author.and_then(|author| author.time)).unwrap_or(Certainty::Possible);
    let explanation = Explanation::new(RootRule::WrongSelector, certainty, summary)
        .citing([state(
            meant.title(),
            format!("its pods have the labels {}", label_selector(&meant.spec.template.metadata.labels)),
        )])
        .citing(author.map(|author| {
            change(
                format!("Service {}", case.target.name),
                format!("selector changed{}", by(Some(author))),
                author.time,
            )
        }));
    Some(explanation.fixed_by(fix!["If those are the webhook's pods, select them: ", set_selector(case, labels)]))
}

/// An uninstall often leaves the Service and the configuration behind.
fn uninstalled(case: &Case) -> Explanation {
    let summary =
        format!("No Deployment, StatefulSet or DaemonSet makes pods with {}", label_selector(&case.target.selector));
    let explanation = Explanation::stated(RootRule::WorkloadMissing, summary);
    if case.target.removals.is_empty() {
        return explanation.fixed_by(fix!["Install the webhook again"]);
    }
    explanation.fixed_by(fix![
        "Install the webhook again or, if it was uninstalled on purpose, run ",
        case.target.removal_commands()
    ])
}

/// The Service selects the pods of two workloads, and only one of them is the webhook.
pub fn selects_a_stranger(case: &Case) -> Option<Explanation> {
    let pods = Vec::from_iter(case.target.pods.iter().flatten().filter(|pod| pod.state == PodState::Ready));
    let is_anothers_answer =
        |evidence: &Evidence| matches!(evidence, Evidence::ForeignCertificate | Evidence::HttpStatus { status: 404 });
    let fits = matches!(case.cause(), Cause::Refused | Cause::NotTls | Cause::BackendUnreachable)
        || case.diagnosis.evidence.iter().any(is_anothers_answer);
    let working = Vec::from_iter(
        case.diagnosis
            .evidence
            .iter()
            .flat_map(|evidence| match evidence {
                Evidence::OthersAnswer { backends } => &backends[..],
                _ => &[],
            })
            .filter_map(|address| case.target.pod(*address)),
    );
    if BTreeSet::from_iter(pods.iter().map(|pod| &pod.owner)).len() < 2 || (!fits && working.is_empty()) {
        return None;
    }
    let port = case.target.endpoints.as_ref()?.first()?.address.port();
    let likeness = |pod: &Pod| {
        let name = pod.owner.as_deref().and_then(|owner| owner.rsplit('/').next()).unwrap_or(&pod.name);
        let works = working.iter().any(|other| other.owner == pod.owner);
        (works, pod.ports.contains(&port), (strsim::sorensen_dice(name, case.service_name()) * 10.0) as u32)
    };
    let own = pods.iter().max_by_key(|pod| (likeness(pod), &pod.name))?;
    let failed = pods.iter().find(|pod| Some(&pod.name) == case.diagnosis.subject.names.pod.as_ref());
    let stranger = failed.or(pods.iter().min_by_key(|pod| (likeness(pod), &pod.name)))?;
    if stranger.owner == own.owner || likeness(stranger) >= likeness(own) {
        return None;
    }
    let owner = |pod: &Pod| pod.owner.clone().unwrap_or_else(|| format!("pod/{}", pod.name));
    let summary = format!(
        "The Service's selector {} matches the pods of {} as well as the webhook's, of {}",
        label_selector(&case.target.selector),
        owner(stranger),
        owner(own)
    );
    let tells_them_apart = |(key, value): &(&String, &String)| {
        stranger.labels.get(key) != Some(value) && !key.ends_with("-hash") && !key.contains("pod-")
    };
    let fix = match own.labels.iter().find(tells_them_apart) {
        Some((key, value)) => {
            let patch = case
                .kubectl("patch service")
                .arg(case.service_name())
                .arg("-p")
                .arg(json!({"spec": {"selector": {key: value}}}));
            fix!["Narrow the Service's selector to the webhook's pods: ", patch]
        }
        None => "Give the webhook's pods a label of their own, and add it to the Service's selector".into(),
    };
    let certainty = if failed.is_some() { Certainty::Correlated } else { Certainty::Possible };
    let fact = state(format!("Pod {}", stranger.name), format!("is an endpoint, and is part of {}", owner(stranger)));
    Some(Explanation::new(RootRule::WrongSelector, certainty, summary).citing([fact]).fixed_by(fix))
}

//! For a fault that no rule knows: the cluster's most telling words, and the change that came just before.

use super::{
    case::{Case, ChangeKind},
    explanation::{Explanation, by, change, of_event},
    pods,
};
use crate::model::*;

pub fn warning(case: &Case) -> Option<Explanation> {
    let suspects = case.suspect_pods();
    let is_telling = |event: &ClusterEvent| {
        // A pod's trouble with its start is over once it runs, and probes fail while any pod starts.
        let is_of_a_start =
            ["FailedScheduling", "FailedMount", "FailedCreatePodSandBox", "FailedCreate", "Failed", "BackOff"]
                .contains(&event.reason.as_str());
        let is_about_a_suspect = match event.involved_object.kind.as_str() {
            "Pod" => suspects.iter().any(|pod| {
                event.is_about("Pod", &pod.metadata)
                    && (event.reason != "Unhealthy"
                        || pod.status.holds("Ready").is_some_and(|it| event.last_time() > it.last_transition_time))
            }),
            _ => true,
        };
        event.r#type == "Warning" && !is_of_a_start && is_about_a_suspect && case.is_current(event)
    };
    let event = case.latest_event(is_telling)?;
    let ObjectReference { kind, name, .. } = &event.involved_object;
    // A warning beside a fault that its pods' answers show may be a coincidence.
    let certainty =
        case.timing(event.first_time()).filter(|_| case.target.has_no_endpoints()).unwrap_or(Certainty::Possible);
    let summary =
        format!("The cluster warns of {} on the {kind} {name}", OutsideText::from(event.reason.as_str()).quoted());
    Some(Explanation::new(RootRule::Event, certainty, summary).citing(of_event(event)).citing(latest_change(case)))
}

pub fn recent_change(case: &Case) -> Option<Explanation> {
    let fact = latest_change(case)?;
    let summary = format!("{}: {}{}", fact.source, fact.text, case.at(fact.time));
    Some(Explanation::new(RootRule::RecentChange, Certainty::Possible, summary).citing([fact]))
}

/// To its Service, its configuration, or what its pods mount. The making of an object is no change.
pub fn latest_change(case: &Case) -> Option<Fact> {
    let of_object = |source: String, metadata: &Metadata, field: &str| {
        let author = metadata.last_to_set(field).filter(|author| author.time > metadata.creation_timestamp)?;
        Some(change(source, format!("its {field} was written{}", by(Some(author))), author.time))
    };
    let of_service =
        case.service().and_then(|it| of_object(format!("Service {}", case.target.name), &it.metadata, "targetPort"));
    let of_configurations = case
        .dossier
        .configurations
        .items()
        .iter()
        .filter_map(|it| of_object(format!("Configuration {}", it.name()), &it.metadata, "path"));
    let seen = case.seen(|kind| matches!(kind, ChangeKind::Settings | ChangeKind::Bundle { .. }));
    let seen = seen.map(|seen| change("Just before", &seen.what, Some(seen.time)));
    let all = of_service.into_iter().chain(of_configurations).chain(seen).chain(pods::changed_mount(case));
    let has_come_before = |fact: &Fact| {
        case.timing(fact.time).is_some() && case.background.began.is_none_or(|began| fact.time <= Some(began))
    };
    all.filter(has_come_before).max_by_key(|fact| (fact.time, fact.source.clone()))
}

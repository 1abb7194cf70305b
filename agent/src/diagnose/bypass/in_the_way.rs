//! All the webhooks that fail with the one that a diagnosis names, and that stand in the way of its requests.

use super::Remedy;
use crate::{diagnose::advice::Adviser, model::*};

/// The admission webhooks, each once, with those that the diagnosis names first.
pub fn in_the_way<'a>(diagnosis: &Diagnosis, adviser: &'a Adviser) -> Vec<(&'a Webhook, Remedy)> {
    let remedy = Remedy::for_diagnosis(diagnosis);
    let waited_for = diagnosis.evidence.iter().flat_map(|evidence| match evidence {
        Evidence::RequestTimedOut { after } => &after[..],
        _ => &[],
    });
    let names = diagnosis.subject.names.webhooks.iter().chain(waited_for);
    let named = Vec::from_iter(names.flat_map(|name| adviser.listed(name, diagnosis)));

    let fails_too = |other: &&Webhook| match diagnosis.cause {
        Cause::CertificateInvalid => named.iter().any(|own| own.trust == other.trust),
        // Each webhook has a handler of its own.
        Cause::BadResponse | Cause::SlowResponse | Cause::Reset | Cause::Unknown => false,
        _ => true,
    };
    let on_its_server = adviser.target(diagnosis).into_iter().flat_map(|target| &target.webhooks);
    let siblings = on_its_server.flat_map(|name| adviser.listed(name, diagnosis)).filter(fails_too);
    let mut all = Vec::from_iter(named.iter().copied().chain(siblings).map(|webhook| (webhook, remedy)));

    // Two policy engines that have no pods block each other's.
    let is_down =
        |webhook: &Webhook| adviser.directory.of_server(&webhook.server).is_some_and(|target| target.is_unusable());
    let blocks_too = |other: &&Webhook| {
        other.id.failure_policy == Some(FailurePolicy::Fail)
            && is_down(other)
            && named.iter().any(|own| may_meet(own, other))
    };
    all.extend(adviser.cluster.webhooks.iter().filter(blocks_too).map(|webhook| (webhook, Remedy::FailOpen)));

    let mut seen = std::collections::BTreeSet::new();
    all.retain(|(webhook, _)| {
        webhook.id.kind.is_admission() && !webhook.scope.rules.is_empty() && seen.insert(webhook.id.identity())
    });
    all
}

/// Whether one request may be sent to both.
pub fn may_meet(one: &Webhook, other: &Webhook) -> bool {
    let exclude = |own: &Selector, others: &Selector| {
        own.match_labels.iter().any(|(key, value)| others.match_labels.get(key).is_some_and(|other| other != value))
    };
    let share_a_rule = one.scope.rules.iter().any(|rule| other.scope.rules.iter().any(|others| rule.overlaps(others)));
    share_a_rule
        && !exclude(&one.scope.objects, &other.scope.objects)
        && !exclude(&one.scope.namespaces, &other.scope.namespaces)
}

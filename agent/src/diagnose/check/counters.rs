//! The apiserver's own counts of failed calls, which also show what no handshake does.

use std::collections::BTreeMap;

use crate::{
    diagnose::causes::{Verdict, configuration},
    model::{ApiserverCounts, Cause, Checklist, Cluster, Evidence, Severity, Step, StepResult, Subject, Webhook},
};

pub type Counts = BTreeMap<String, ApiserverCounts>;

/// A smaller share of failures is what restarts and rollouts leave behind.
const NOTABLE_PERCENT: u64 = 1;

/// Comes last, since a webhook that already has an error gets no second finding.
pub fn check(counts: &Result<Counts, String>, cluster: &Cluster, list: &mut Checklist) {
    let counts = match counts {
        Ok(counts) => counts,
        Err(why) => return list.note("apiserver", Step::Counters, StepResult::Skipped, why),
    };
    let mut errors = BTreeMap::new();
    for (index, rated) in list.findings.iter().enumerate().filter(|(_, rated)| rated.severity == Severity::Error) {
        errors.extend(rated.finding.subject.names.webhooks.iter().map(|webhook| (webhook.name.clone(), index)));
    }
    let is_admission = |webhook: &&Webhook| webhook.id.kind.is_admission();
    let by_name =
        BTreeMap::from_iter(cluster.webhooks.iter().filter(is_admission).map(|webhook| (&webhook.id.name, webhook)));
    for (name, webhook, &own) in
        by_name.into_iter().filter_map(|(name, webhook)| Some((name, webhook, counts.get(name)?)))
    {
        let calls = own.calls.max(own.failed());
        if own.failed() == 0 || own.failed().saturating_mul(100) < calls.saturating_mul(NOTABLE_PERCENT) {
            list.note(name, Step::Counters, StepResult::Passed, format!("{} of {calls} calls failed", own.failed()));
        } else if let Some(&index) = errors.get(name) {
            let finding = &mut list.findings[index].finding;
            finding.evidence.extend((finding.subject.names.webhooks.len() == 1).then_some(Evidence::Counters(own)));
        } else {
            let effect = match (own.admitted_unchecked, own.rejected) {
                (0, _) => "their requests were rejected".into(),
                (unchecked, _) => format!("{unchecked} requests were admitted unchecked"),
            };
            let summary = format!(
                "{} of this apiserver's {calls} calls to {name} have failed since it started, and {effect}",
                own.failed()
            );
            let fix = "Run this again to see whether the count still rises. The apiserver's log has each reason: look for `Failed calling webhook`";
            let verdict = Verdict::new(Cause::Unknown, summary, fix).with(Evidence::Counters(own));
            list.find(name, Step::Counters, Severity::Warning, verdict.about(Subject::of_webhook(webhook)));
        }
    }
}

/// With the apiserver's flags unknown, only its counts say whether it dials a headless Service.
pub fn check_headless(counts: Option<&Counts>, cluster: &Cluster, list: &mut Checklist) {
    for webhook in &cluster.webhooks {
        let Some(service) = webhook
            .server
            .service()
            .filter(|name| cluster.services.get(name).is_some_and(|it| it.iter().any(|it| it.headless)))
        else {
            continue;
        };
        let name = service.to_string();
        let (severity, verdict) = match counts.and_then(|counts| counts.get(&webhook.id.name)) {
            Some(own) if own.failed() < own.calls => continue,
            Some(own) if own.failed() > 0 => (Severity::Error, configuration::service_unusable(&name)),
            _ => (Severity::Warning, configuration::service_may_be_unusable(&name)),
        };
        list.find(name, Step::Configuration, severity, verdict.about(Subject::of_webhook(webhook)));
    }
}

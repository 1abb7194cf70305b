//! The apiserver's own counts of calls, read twice. A rise in its failures shows what no handshake does.

use std::{collections::BTreeMap, time::Duration};

use super::Apiserver;
use crate::{
    diagnose::{
        causes::{configuration, endpoints, unknown},
        targets::Directory,
    },
    model::{
        Cause, Checklist, Cluster, Counters, Evidence, Figure, RatedFinding, Severity, Step, StepResult, Subject,
        Tally, Webhook, WebhookKind, WebhookName,
    },
};

/// The least time between the two readings.
const PAUSE: Duration = Duration::from_secs(3);
/// The default timeout of a webhook, and a little.
const LONGEST_PAUSE: Duration = Duration::from_secs(11);

/// The webhooks that share each of the apiserver's counts.
type Counted<'a> = BTreeMap<(WebhookKind, String), Vec<&'a Webhook>>;

/// Comes last, since a webhook that already has an error gets no second finding.
pub async fn check(
    first: &Result<Counters, String>,
    cluster: &Cluster,
    apiserver: &impl Apiserver,
    list: &mut Checklist,
) {
    let mut counted = Counted::new();
    for webhook in cluster.webhooks.iter().filter(|webhook| webhook.id.kind.traits().has_counters) {
        counted.entry(key(webhook)).or_default().push(webhook);
    }
    let readings = match first {
        Ok(_) if counted.is_empty() => return,
        Ok(first) => read_again(first, &counted, apiserver).await.map(|second| (first, second)),
        Err(why) => Err(why.clone()),
    };
    let (first, second) = match readings {
        Ok(readings) => readings,
        Err(why) => return list.note("apiserver", Step::Counters, StepResult::Skipped, why),
    };
    for (key, webhooks) in &counted {
        let (name, before) = (&key.1, counts(first, key));
        let rise = counts(&second, key).since(&before);
        let target = webhooks[0].server.name();
        let only_answers = |tally: &Tally| tally.answered() > 0 && tally.failed() == 0;
        if list.may_want_a_certificate.contains(&target) && (only_answers(&rise) || only_answers(&counts(&second, key)))
        {
            list.soften(
                &target,
                Cause::TlsFailed,
                "The apiserver's own calls are answered, so it may have a client certificate that this test lacks",
            );
        }
        if may_be_only_cancelled(&rise, cluster) {
            let remark =
                format!("{} calls were answered, and {} failed or were cancelled", rise.answered(), rise.failed());
            list.note(name, Step::Counters, StepResult::Skipped, remark);
        } else if rise.failed() > 0 {
            report_rise(webhooks, &rise, list);
        } else if rise.answered() > 0 {
            list.note(
                name,
                Step::Counters,
                StepResult::Passed,
                format!("{} calls during this check, and none failed", rise.answered()),
            );
        } else if before.failed() > 0 {
            let remark = format!("no call was made during this check; {} failed earlier", before.failed());
            list.note(name, Step::Counters, StepResult::Skipped, remark);
        }
    }
}

/// Until Kubernetes 1.28, and some patches of the three releases before it, a call whose client hung up counted as a rejection.
fn may_be_only_cancelled(rise: &Tally, cluster: &Cluster) -> bool {
    let has_a_status = rise.figures().any(|(figure, _)| matches!(figure, Figure::ErrorStatus(_)));
    cluster.minor_version.is_some_and(|minor| minor < 28)
        && (1..rise.answered()).contains(&rise.failed())
        && !has_a_status
}

fn key(webhook: &Webhook) -> (WebhookKind, String) {
    (webhook.id.kind, webhook.id.name.clone())
}

fn counts(reading: &Counters, key: &(WebhookKind, String)) -> Tally {
    reading.webhooks.get(key).cloned().unwrap_or_default()
}

/// A call is counted when it ends. So a webhook that has failed before, and that shows no call in
/// the pause, is given as long as a call takes to time out.
async fn read_again(first: &Counters, counted: &Counted<'_>, apiserver: &impl Apiserver) -> Result<Counters, String> {
    let second = apiserver.counters_again(first, PAUSE).await?;
    let may_hang =
        |key: &_| counts(first, key).failed() > 0 && counts(&second, key).counts() == counts(first, key).counts();
    let hanging = counted.iter().filter(|(key, _)| may_hang(key)).flat_map(|(_, webhooks)| webhooks);
    let wait =
        |webhook: &&Webhook| webhook.id.timeout().map_or(LONGEST_PAUSE, |timeout| timeout + Duration::from_secs(1));
    match hanging.map(wait).max().map(|pause| pause.min(LONGEST_PAUSE)) {
        Some(pause) if first.read_at + pause > second.read_at => apiserver.counters_again(first, pause).await,
        _ => Ok(second),
    }
}

fn report_rise(webhooks: &[&Webhook], rise: &Tally, list: &mut Checklist) {
    let is_about_one = |rated: &&mut RatedFinding| {
        let named = &rated.finding.subject.names.webhooks;
        rated.may_fail_calls() && webhooks.iter().any(|webhook| named.iter().any(|own| own.is(&webhook.id)))
    };
    if let Some(RatedFinding { severity, finding }) =
        list.findings.iter_mut().filter(is_about_one).min_by_key(|it| it.severity)
    {
        *severity = Severity::Error;
        finding
            .evidence
            .extend((finding.subject.names.webhooks.len() == 1).then_some(Evidence::Counters(rise.counts())));
        return;
    }
    let (mut subject, name) = (Subject::of_webhook(webhooks[0]), &webhooks[0].id.name);
    subject.names.webhooks = webhooks.iter().map(|webhook| webhook.id.clone()).collect();
    subject.names.service.take_if(|_| webhooks.iter().any(|other| other.server != webhooks[0].server));
    list.find(
        name,
        Step::Counters,
        Severity::Error,
        unknown::calls_fail_now(&webhooks[0].id, webhooks[0].has_an_unreadable_bundle(), rise, "during this check")
            .about(subject),
    );
}

/// With the apiserver's flags unknown, only its counts say whether it dials a headless Service.
pub fn check_headless(reading: Option<&Counters>, cluster: &Cluster, list: &mut Checklist) {
    for webhook in &cluster.webhooks {
        let Some(service) = webhook
            .server
            .service()
            .filter(|name| cluster.services.get(name).is_some_and(|it| it.iter().any(|it| it.headless)))
        else {
            continue;
        };
        let name = service.to_string();
        let (severity, verdict) = match reading.and_then(|reading| reading.webhooks.get(&key(webhook))) {
            Some(own) if own.answered() > 0 => continue,
            Some(own) if own.failed() > 0 => (Severity::Error, configuration::service_unusable(&name)),
            _ => (Severity::Warning, configuration::service_may_be_unusable(&name)),
        };
        list.find(name, Step::Configuration, severity, verdict.about(Subject::of_webhook(webhook)));
    }
}

/// The same for a Service whose endpoints all terminate. Managed control planes dial pods themselves.
pub fn check_terminating(reading: Option<&Counters>, cluster: &Cluster, directory: &Directory, list: &mut Checklist) {
    for target in &directory.targets {
        let Some(verdict) = endpoints::only_terminating(target) else { continue };
        if target.webhooks.iter().any(|webhook| list.has_error_for(webhook)) {
            continue;
        }
        let has_failed = |webhook: &WebhookName| {
            reading.is_some_and(|it| counts(it, &(webhook.kind, webhook.name.clone())).failed() > 0)
        };
        let is_certain = cluster.run_by().is_some() || target.webhooks.iter().any(has_failed);
        let severity = if is_certain { Severity::Error } else { Severity::Warning };
        list.find(&target.name, Step::Configuration, severity, verdict.about(target.subject()));
    }
}

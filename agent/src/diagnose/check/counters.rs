//! The apiserver's own counts of calls, read twice. A rise in its failures shows what no handshake does.

use std::{collections::BTreeMap, time::Duration};

use super::{Apiserver, Fault, Observation, Results};
use crate::{
    diagnose::{
        causes::{configuration, endpoints, unknown},
        targets::{Directory, Target},
    },
    model::{
        Cause, Cluster, Counters, Evidence, Figure, Severity, Step, StepResult, Subject, Tallies, Tally, Webhook,
        WebhookKind, WebhookName,
    },
};

/// The least time between the two readings.
const PAUSE: Duration = Duration::from_secs(3);
/// The default timeout of a webhook, and a little.
const LONGEST_PAUSE: Duration = Duration::from_secs(11);

/// The webhooks that share each of the apiserver's counts.
type Counted<'a> = BTreeMap<(WebhookKind, String), Vec<&'a Webhook>>;

/// Comes last, since a webhook that already has an error gets no second diagnosis. Also returns how much each count has risen.
pub async fn weigh(
    mut results: Results,
    first: &Result<Counters, String>,
    cluster: &Cluster,
    apiserver: &impl Apiserver,
) -> (Results, Option<Tallies>) {
    let mut counted = Counted::new();
    for webhook in cluster.webhooks.iter().filter(|webhook| webhook.id.kind.traits().has_counters) {
        counted.entry(key(webhook)).or_default().push(webhook);
    }
    let readings = match first {
        Ok(_) if counted.is_empty() => return (results, None),
        Ok(first) => read_again(first, &counted, apiserver).await.map(|second| (first, second)),
        Err(why) => Err(why.clone()),
    };
    let (first, second) = match readings {
        Ok(readings) => readings,
        Err(why) => return ([results, Results::skipped("apiserver", Step::Counters, why)].into_iter().sum(), None),
    };
    let mut rises = Tallies::new();
    for (key, webhooks) in &counted {
        let (name, before, target) = (&key.1, counts(first, key), webhooks[0].server.name());
        let rise = counts(&second, key).since(&before);
        let only_answers = |tally: &Tally| tally.answered() > 0 && tally.failed() == 0;
        if (only_answers(&rise) || only_answers(&counts(&second, key)))
            && results.show(&target, Observation::MayWantACertificate)
        {
            results = doubt_the_handshake(results, &target);
        }
        if may_be_only_cancelled(&rise, cluster) {
            let remark =
                format!("{} calls were answered, and {} failed or were cancelled", rise.answered(), rise.failed());
            results += Results::skipped(name, Step::Counters, remark);
        } else if rise.failed() > 0 {
            results = with_rise(results, webhooks, &rise);
        } else if rise.answered() > 0 {
            results += Results::passed(
                name,
                Step::Counters,
                format!("{} calls during this check, and none failed", rise.answered()),
            );
        } else if before.failed() > 0 {
            let remark = format!("no call was made during this check; {} failed earlier", before.failed());
            results += Results::skipped(name, Step::Counters, remark);
        }
        rises.insert(key.clone(), rise);
    }
    (results, Some(rises))
}

fn doubt_the_handshake(mut results: Results, target: &str) -> Results {
    let is_it = |Fault { severity, diagnosis }: &&mut Fault| {
        (*severity, diagnosis.cause, diagnosis.subject.names.target.as_deref())
            == (Severity::Error, Cause::TlsFailed, Some(target))
    };
    let why = "The apiserver's own calls are answered, so it may have a client certificate that this test lacks";
    for fault in results.faults.iter_mut().filter(is_it) {
        *fault = Fault { severity: Severity::Warning, diagnosis: fault.diagnosis.clone().saying_also(why) };
    }
    let rows = results.rows.iter_mut().filter(|row| row.subject == target && row.cause == Some(Cause::TlsFailed));
    rows.for_each(|row| row.result = StepResult::Warning);
    results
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

fn with_rise(mut results: Results, webhooks: &[&Webhook], rise: &Tally) -> Results {
    let explains_it =
        |fault: &&mut Fault| fault.may_fail_calls() && webhooks.iter().any(|webhook| fault.is_about(&webhook.id));
    if let Some(fault) = results.faults.iter_mut().filter(explains_it).min_by_key(|it| it.severity) {
        let counts = (fault.diagnosis.subject.names.webhooks.len() == 1).then_some(Evidence::Counters(rise.counts()));
        *fault = Fault { severity: Severity::Error, diagnosis: fault.diagnosis.clone().with(counts) };
        return results;
    }
    let (mut subject, name) = (Subject::of_webhook(webhooks[0]), &webhooks[0].id.name);
    subject.names.webhooks = webhooks.iter().map(|webhook| webhook.id.clone()).collect();
    subject.names.service.take_if(|_| webhooks.iter().any(|other| other.server != webhooks[0].server));
    let verdict =
        unknown::calls_fail_now(&webhooks[0].id, webhooks[0].has_an_unreadable_bundle(), rise, "during this check");
    results += Results::fault(name, Step::Counters, Severity::Error, verdict.about(subject));
    results
}

/// With the apiserver's flags unknown, only its counts say whether it dials a headless Service.
pub fn check_headless(reading: Option<&Counters>, cluster: &Cluster) -> Results {
    let check = |webhook: &Webhook| {
        let service = webhook.server.service()?;
        let name = cluster.services.get(service)?.as_ref()?.headless.then(|| service.to_string())?;
        let (severity, verdict) = match reading.and_then(|reading| reading.webhooks.get(&key(webhook))) {
            Some(own) if own.answered() > 0 => return None,
            Some(own) if own.failed() > 0 => (Severity::Error, configuration::service_unusable(&name)),
            _ => (Severity::Warning, configuration::service_may_be_unusable(&name)),
        };
        Some(Results::fault(name, Step::Configuration, severity, verdict.about(Subject::of_webhook(webhook))))
    };
    cluster.webhooks.iter().filter_map(check).sum()
}

/// The same for a Service whose endpoints all terminate. Managed control planes dial pods themselves.
pub fn check_terminating(
    reading: Option<&Counters>,
    cluster: &Cluster,
    directory: &Directory,
    earlier: &Results,
) -> Results {
    let has_failed = |webhook: &WebhookName| {
        reading.is_some_and(|it| counts(it, &(webhook.kind, webhook.name.clone())).failed() > 0)
    };
    let check = |target: &Target| {
        let verdict = endpoints::only_terminating(target)
            .filter(|_| !target.webhooks.iter().any(|it| earlier.have_an_error_for(it)))?;
        let is_certain = cluster.run_by().is_some() || target.webhooks.iter().any(has_failed);
        let severity = if is_certain { Severity::Error } else { Severity::Warning };
        Some(Results::fault(&target.name, Step::Configuration, severity, verdict.about(target.subject())))
    };
    directory.targets.iter().filter_map(|target| check(target)).sum()
}

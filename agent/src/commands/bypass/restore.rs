//! `restore`: ends bypasses by the records on their configurations, so that it works from any machine.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use tokio::time::{Instant, sleep};

use super::{
    RestoreArgs,
    session::{self, Session, in_force, is_named},
};
use crate::{
    model::*,
    observe::cluster::configurations::{self, Configuration},
    report::terminal,
};

const PAUSE: Duration = Duration::from_secs(1);

pub async fn run(args: &RestoreArgs, session: &Session) -> Result<ChangeOutcome> {
    let configurations = configurations::list(&session.client).await?;
    let chosen = chosen_records(args.name.as_deref(), &configurations)?;
    if chosen.is_empty() {
        return Ok(ChangeOutcome::new(true, "No bypass is in force"));
    }
    let changes = Vec::from_iter(chosen.iter().filter_map(|(configuration, record)| in_force(configuration, record)));
    let failures = if args.force || changes.is_empty() {
        Vec::new()
    } else {
        lasting_failures(&changes, args.wait, session).await?
    };
    let fails = |webhook: &Webhook| {
        failures.iter().any(|finding| finding.subject.names.webhooks.iter().any(|name| name.is(&webhook.id)))
    };
    // A bypass ends as a whole, since its webhooks are called for the same requests.
    let is_needed = |(configuration, record): &&(&Configuration, &BypassRecord)| {
        in_force(configuration, record).is_some_and(|change| fails(change.webhook))
    };
    let needed = BTreeSet::from_iter(chosen.iter().filter(is_needed).map(|(_, record)| record.time));
    let (ending, staying): (Vec<_>, Vec<_>) = chosen.iter().partition(|(_, record)| !needed.contains(&record.time));

    let mut notes = session::reasons(&failures);
    notes.extend(
        (!staying.is_empty()).then(|| "--wait DURATION waits for it to work, and --force ends the bypass now".into()),
    );
    if ending.is_empty() {
        return Ok(ChangeOutcome::new(false, "The webhook still fails, so nothing was changed").noting(notes));
    }
    let undone = Vec::from_iter(ending.iter().filter_map(|(configuration, record)| in_force(configuration, record)));
    let outdated = ending.iter().filter(|(configuration, record)| in_force(configuration, record).is_none());
    let outdated = Vec::from_iter(outdated.map(|(_, it)| {
        format!("Someone has changed the {} of {} since, so only its record goes", it.edit, it.webhook)
    }));
    if !session.ask(outdated.clone(), &undone, None)? {
        return Ok(ChangeOutcome::new(false, "Nothing was changed"));
    }
    session
        .undo(|own, record| {
            ending.iter().any(|(configuration, it)| {
                (configuration.kind, &configuration.name, *it) == (own.kind, &own.name, record)
            })
        })
        .await?;
    let summary =
        if staying.is_empty() { "Restored" } else { "Restored in part: a webhook still fails, and its bypass stays" };
    let changes = undone.iter().map(BypassChange::shown).collect();
    Ok(ChangeOutcome { changes, ..ChangeOutcome::new(staying.is_empty(), summary).noting(notes).noting(outdated) })
}

/// All the records of one bypass have one time, so a name stands for all that were made with its own.
fn chosen_records<'a>(
    name: Option<&str>,
    configurations: &'a [Configuration],
) -> Result<Vec<(&'a Configuration, &'a BypassRecord)>> {
    let is_meant = |configuration: &Configuration, webhook: Option<&str>| {
        let own = configuration.webhooks.iter().filter(|own| webhook.is_none_or(|webhook| own.id.name == webhook));
        name.is_none_or(|name| webhook == Some(name) || own.into_iter().any(|own| is_named(own, name)))
    };
    let mut all = Vec::new();
    for configuration in configurations {
        for (annotation, record) in &configuration.records {
            ensure!(
                record.is_some() || !is_meant(configuration, None),
                "the annotation {annotation} of the {} configuration {} cannot be read. Put back by hand what it records, and remove it",
                configuration.kind,
                configuration.name
            );
            all.extend(record.as_ref().map(|record| (configuration, record)));
        }
    }
    let times = BTreeSet::from_iter(
        all.iter().filter(|(it, record)| is_meant(it, Some(&record.webhook))).map(|(_, record)| record.time),
    );
    if let Some(name) = name.filter(|_| times.is_empty()) {
        session::refuse_unknown_name(name, &Vec::from_iter(configurations.iter().flat_map(|it| it.webhooks.clone())))?;
    }
    all.retain(|(_, record)| times.contains(&record.time));
    Ok(all)
}

/// The errors of the changed webhooks, once there are none or the time is up.
async fn lasting_failures(
    changes: &[BypassChange<'_>],
    wait: Option<Duration>,
    session: &Session,
) -> Result<Vec<Finding>> {
    let (began, mut told) = (Instant::now(), Vec::new());
    loop {
        let is_changed =
            |webhook: &Webhook| changes.iter().any(|change| change.webhook.id.identity() == webhook.id.identity());
        let is_its_error =
            |it: &RatedFinding| it.severity == Severity::Error && !it.finding.subject.names.webhooks.is_empty();
        let checked = session.check(|webhooks| webhooks.retain(is_changed)).await?;
        let failures = Vec::from_iter(checked.list.findings.into_iter().filter(is_its_error).map(|it| it.finding));
        if failures.is_empty() || wait.is_none_or(|wait| began.elapsed() >= wait) {
            return Ok(failures);
        }
        let reasons = session::reasons(&failures);
        reasons
            .iter()
            .filter(|reason| !told.contains(*reason))
            .for_each(|reason| terminal::warn(&format!("waiting for the end of {reason}")));
        told = reasons;
        sleep(PAUSE).await;
    }
}

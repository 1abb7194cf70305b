//! `bypass`: diagnoses, changes, and proves that the change holds and helps. If it does not, it tries the next one.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::{
    BypassArgs,
    session::{self, Session, is_named},
};
use crate::{
    commands::{check::Checked, print_result},
    diagnose::bypass::{self, Remedy},
    model::*,
    observe::cluster::{
        configurations::{self, Configuration},
        test_calls::TestCaller,
    },
    report::{self, terminal::Format},
};

/// A controller that watches the configuration has put it back by then.
const WATCH_FOR: Duration = Duration::from_secs(4);
const LOOK_EVERY: Duration = Duration::from_millis(400);
const MOST_ATTEMPTS: usize = 4;

/// Each webhook as it was before any change, with what is done to it.
type Remedies = Vec<(Webhook, Remedy)>;

pub async fn run(args: &BypassArgs, session: &Session) -> Result<Option<ChangeOutcome>> {
    let mut all = Vec::new();
    let Checked { list, cluster } = session
        .check(|webhooks| {
            all.clone_from(webhooks);
            let named = Vec::from_iter(all.iter().filter(|webhook| is_named(webhook, &args.name)));
            let with_siblings =
                Vec::from_iter(all.iter().filter(|other| named.iter().any(|own| own.server == other.server)));
            webhooks.retain(|other| {
                with_siblings.iter().any(|own| own.server == other.server || bypass::may_meet(own, other))
            });
        })
        .await?;
    session::refuse_unknown_name(&args.name, &all)?;
    let errors = list.findings.iter().filter(|it| it.severity == Severity::Error).map(|it| &it.finding);
    let named = Vec::from_iter(cluster.webhooks.iter().filter(|webhook| is_named(webhook, &args.name)));
    let plan = bypass::plan(&named, &Vec::from_iter(errors), &cluster);
    let remedies = Vec::from_iter(plan.remedies.iter().map(|(webhook, remedy)| ((*webhook).clone(), *remedy)));
    let (changes, time) = (changes_of(&remedies), WallTime::from(SystemTime::now()));
    let reasons = session::reasons(plan.findings.iter().copied());

    if changes.is_empty() {
        let is_tested = list
            .checks
            .iter()
            .any(|row| row.result == StepResult::Passed && matches!(row.check, Step::Call | Step::Handshake));
        return Ok(Some(match (&plan.findings[..], &plan.beyond_help) {
            (_, Some(why)) => ChangeOutcome::new(false, "No safe bypass exists, so nothing was changed")
                .noting(reasons)
                .noting([why.clone()]),
            ([], _) if is_tested => ChangeOutcome::new(true, format!("{} works, so nothing was changed", args.name)),
            ([], _) => {
                ChangeOutcome::new(false, format!("Nothing shows that {} fails, so nothing was changed", args.name))
                    .noting(
                        list.checks
                            .iter()
                            .filter(|row| row.result == StepResult::Skipped)
                            .map(|row| format!("Not tested, since {}", row.detail)),
                    )
            }
            _ => {
                ChangeOutcome::new(true, format!("{} fails, and blocks no request, so nothing was changed", args.name))
                    .noting(reasons)
            }
        }));
    }
    if args.print {
        let workaround = bypass::workaround(&changes, &args.name, time);
        print_result(&match session.format {
            Format::Json => report::bypass::script_json(&workaround, &session.cluster_flags),
            _ => report::bypass::script(&workaround, &session.cluster_flags),
        })?;
        return Ok(None);
    }

    let mut attempt = Attempt { session, all: &all, remedies, time, written: Vec::new() };
    let outcome = match attempt.run(reasons).await {
        Ok(Ok(proof)) => {
            let changes = changes_of(&attempt.remedies);
            let is_all = plan.beyond_help.is_none() || !named.iter().any(|webhook| !webhook.id.kind.is_admission());
            let keepers = changes.iter().filter_map(|change| change.webhook.managed_by.clone());
            let warnings = std::collections::BTreeSet::from_iter(keepers).into_iter().map(|keeper| {
                format!(
                    "The change has held so far, and {keeper} may put it back later. {}",
                    bypass::how_to_pause(&keeper)
                )
            });
            ChangeOutcome {
                changes: changes.iter().map(BypassChange::shown).collect(),
                unenforced: Some(bypass::unenforced(&changes)),
                next: Some(Command::hookwatch("restore", &args.name)),
                ..ChangeOutcome::new(is_all, format!("Bypassed. {proof}")).noting(plan.beyond_help).noting(warnings)
            }
        }
        Ok(Err(given_up)) => attempt.leave_as_it_was(given_up).await,
        Err(error) => attempt.leave_as_it_was(vec![format!("{error:#}")]).await,
    };
    Ok(Some(outcome))
}

fn changes_of(remedies: &Remedies) -> Vec<BypassChange<'_>> {
    bypass::changes(remedies.iter().map(|(webhook, remedy)| (webhook, *remedy)))
}

struct Attempt<'a> {
    session: &'a Session,
    /// All of the cluster's webhooks, as they were.
    all: &'a [Webhook],
    remedies: Remedies,
    /// That of all its records.
    time: WallTime,
    /// The configurations that it has written to.
    written: Vec<(WebhookKind, String)>,
}

/// What stands in the way after a change.
enum Obstacle {
    PutBack { webhook: WebhookName, by: String },
    StillFails(WebhookName, TestReply),
}

impl Attempt<'_> {
    /// Gives the proof in words, or else the reasons for giving up.
    async fn run(&mut self, mut reasons: Vec<String>) -> Result<Result<String, Vec<String>>> {
        for _ in 0..MOST_ATTEMPTS {
            let changes = changes_of(&self.remedies);
            if !self.session.ask(reasons, &changes, Some(bypass::unenforced(&changes)))? {
                return Ok(Err(Vec::new()));
            }
            self.write().await?;
            let obstacles = match self.watch().await? {
                put_back if !put_back.is_empty() => put_back,
                _ => match self.prove().await {
                    Ok(proof) => return Ok(Ok(proof)),
                    Err(obstacles) => obstacles,
                },
            };
            let before = self.remedies.clone();
            reasons = obstacles.iter().map(|obstacle| self.get_past(obstacle)).collect();
            reasons.dedup();
            if self.remedies == before {
                let put_back = obstacles
                    .iter()
                    .filter_map(|it| if let Obstacle::PutBack { by, .. } = it { Some(by) } else { None });
                reasons.extend(put_back.take(1).map(|by| format!("Pause it first. {}", bypass::how_to_pause(by))));
                return Ok(Err(reasons));
            }
            // A timeout that stays short under a policy that was put back would fail healthy calls.
            let wanted = Vec::from_iter(changes_of(&self.remedies).iter().map(BypassChange::shown));
            self.session
                .undo(|configuration, record| {
                    self.is_its_own(configuration, record)
                        && !wanted.iter().any(|it| {
                            (&it.configuration, &it.webhook, &it.edit)
                                == (&configuration.name, &record.webhook, &record.edit)
                        })
                })
                .await?;
        }
        Ok(Err(vec!["Each change has shown another webhook in the way".into()]))
    }

    fn is_its_own(&self, configuration: &Configuration, record: &BypassRecord) -> bool {
        record.time == self.time && self.written.contains(&(configuration.kind, configuration.name.clone()))
    }

    /// The old values are those that the object has at the moment of the write.
    async fn write(&mut self) -> Result<()> {
        let client = &self.session.client;
        configurations::retrying(async || {
            for configuration in configurations::list(client).await? {
                let remedy_of = |webhook: &Webhook| {
                    self.remedies
                        .iter()
                        .find(|(own, _)| own.id.identity() == webhook.id.identity())
                        .map(|(_, remedy)| *remedy)
                };
                let changes = bypass::changes(
                    configuration.webhooks.iter().filter_map(|webhook| Some((webhook, remedy_of(webhook)?))),
                );
                for patch in bypass::applying(&changes, self.time) {
                    self.written.push((configuration.kind, configuration.name.clone()));
                    configurations::patch(client, patch, &configuration.resource_version).await?;
                }
            }
            Ok(())
        })
        .await
    }

    /// Returns as soon as a change has been put back. The apiserver has taken the others up by the end.
    async fn watch(&self) -> Result<Vec<Obstacle>> {
        let (changes, end) = (changes_of(&self.remedies), Instant::now() + WATCH_FOR);
        loop {
            sleep(LOOK_EVERY).await;
            let configurations = configurations::list(&self.session.client).await?;
            let put_back = |BypassChange { webhook, edit }: &BypassChange| {
                let (configuration, present) = configurations.iter().find_map(|configuration| {
                    Some((
                        configuration,
                        configuration.webhooks.iter().find(|it| it.id.identity() == webhook.id.identity())?,
                    ))
                })?;
                let by = match (&present.managed_by, &configuration.last_writer) {
                    (Some(keeper), Some(writer)) if keeper != writer => format!("{keeper} ({writer})"),
                    (keeper, writer) => keeper.clone().or(writer.clone()).unwrap_or("a controller".into()),
                };
                (!edit.is_in_force(present)).then(|| Obstacle::PutBack { webhook: webhook.id.clone(), by })
            };
            let obstacles = Vec::from_iter(changes.iter().filter_map(put_back));
            if !obstacles.is_empty() || Instant::now() >= end {
                return Ok(obstacles);
            }
        }
    }

    /// Each request is one that its webhook was called for before the change.
    async fn prove(&self) -> Result<String, Vec<Obstacle>> {
        let caller = TestCaller::new(&self.session.client, self.all);
        let calls =
            join_all(self.remedies.iter().map(async |(webhook, _)| (webhook, caller.call(webhook).await))).await;
        let (mut obstacles, mut proof, mut why_not) = (Vec::new(), None, None);
        for (webhook, call) in calls {
            match call {
                TestCall::Made { reply, .. } if reply.is_a_failure() => {
                    obstacles.push(Obstacle::StillFails(webhook.id.clone(), reply))
                }
                TestCall::NotMade(why) | TestCall::Made { reply: TestReply::Refused(why), .. } => {
                    why_not = why_not.or(Some(why))
                }
                TestCall::Made { reply: TestReply::Invalid, .. } if webhook.id.kind == WebhookKind::Validating => {
                    why_not = why_not.or(Some("no valid object of its kinds could be made".into()))
                }
                TestCall::Made { request, .. } => {
                    proof = proof.or(Some(format!("Requests go through again, as {request} has shown")))
                }
            }
        }
        let unproven = || format!("No request could be tried, since {}", why_not.unwrap_or_default());
        if obstacles.is_empty() { Ok(proof.unwrap_or_else(unproven)) } else { Err(obstacles) }
    }

    /// Changes the remedies if there is a further one to try, and says why.
    fn get_past(&mut self, obstacle: &Obstacle) -> String {
        match obstacle {
            Obstacle::PutBack { webhook, by } => {
                self.raise(|own| own.id == *webhook, Remedy::StopCalling);
                format!("The change to {} is put back by {by}", webhook.name)
            }
            Obstacle::StillFails(_, TestReply::CallFailed(name, error)) => {
                let is_known = self.remedies.iter().any(|(own, _)| own.id.name == *name);
                let remedy = if is_known {
                    Remedy::StopCalling
                } else if error.kind.is_timeout() {
                    Remedy::FailOpenSooner
                } else {
                    Remedy::FailOpen
                };
                // Of several that have this name, it is not known which one has failed.
                if is_known || self.all.iter().filter(|own| own.id.name == *name).count() == 1 {
                    self.raise(|own| own.id.name == *name, remedy);
                }
                format!("Requests are still rejected, since the call to {name} fails: {}", error.text)
            }
            Obstacle::StillFails(webhook, reply) => {
                self.raise(|own| own.id == *webhook, Remedy::StopCalling);
                let how = if *reply == TestReply::TimedOut { "they run out of time" } else { "a patch does not apply" };
                format!("The requests of {} are still rejected: {how}", webhook.name)
            }
        }
    }

    fn raise(&mut self, is_meant: impl Fn(&Webhook) -> bool, to: Remedy) {
        let mut known = self.remedies.iter_mut().filter(|(own, _)| is_meant(own)).peekable();
        if known.peek().is_some() {
            return known.for_each(|(_, remedy)| *remedy = to.max(*remedy));
        }
        self.remedies.extend(self.all.iter().filter(|own| is_meant(own)).map(|own| (own.clone(), to)));
    }

    async fn leave_as_it_was(&self, reasons: Vec<String>) -> ChangeOutcome {
        if self.written.is_empty() {
            return ChangeOutcome::new(false, "Nothing was changed").noting(reasons);
        }
        match self.session.undo(|configuration, record| self.is_its_own(configuration, record)).await {
            Ok(()) => ChangeOutcome::new(false, "The requests are still blocked, and all is as it was").noting(reasons),
            Err(error) => {
                ChangeOutcome::new(false, "The requests may still be blocked, and a part of the change may be in force")
                    .noting(reasons)
                    .noting([
                        format!("It could not be undone: {error:#}"),
                        "`hookwatch restore --force` ends it".into(),
                    ])
            }
        }
    }
}

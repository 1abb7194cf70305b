//! One row for each target, from which `status` and the metrics are made.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    Accounting, Label, failing,
    health::{Health, SHOWN_FOR},
    target_counts::FlowCounts,
    tested::TestResult,
    webhook_counts::{LATEST_CALLS, WebhookCalls},
};
use crate::{
    diagnose::watch::known::Known,
    model::{Cause, Diagnosis, EndedFault, FailurePolicy, Moment, State, TargetStatus, WebhookKind},
};

/// A target with stalled flows is only degraded if it has answered a call that started this lately.
const STILL_ANSWERS: Duration = Duration::from_secs(1);
/// Failures that are this near to a target's latest one are all of the present.
const AT_THE_SAME_TIME: Duration = Duration::from_secs(10);
/// No timeout is shorter.
const AT_ONCE_MS: u64 = 900;

pub type Rows = BTreeMap<Label, TargetStatus>;

impl Accounting {
    /// `open_flows` has a label for each open connection.
    pub fn rows<'a>(&self, known: &Known, open_flows: impl Iterator<Item = &'a Label>, now: Moment) -> Rows {
        let (scope, watched) = (&known.scope, known.calls.watched_kinds());
        let mut rows = Rows::from_iter(self.targets.all().map(|(label, counts)| (label.clone(), counts.row(now))));
        let listed = scope.directory.targets.iter().map(|target| (scope.first_netns(), target));
        let own = scope.processes().flat_map(|process| scope.own_targets(process).map(|it| (process.netns, it)));
        for (netns, target) in listed.chain(own) {
            let row = rows.entry(Label { name: target.name.clone(), netns }).or_default();
            row.webhooks.extend_from_slice(&target.webhooks);
        }
        for (label, _) in self.tested.iter().filter(|(_, result)| matches!(result, TestResult::Down(_))) {
            rows.entry(label.clone()).or_default();
        }
        for label in open_flows {
            rows.entry(self.targets.row_of(label).clone()).or_default().open_flows += 1;
        }
        let mut called = BTreeMap::<Label, Vec<&WebhookCalls>>::new();
        for (key, calls) in self.webhooks.all() {
            let name = calls.server.as_ref().map_or(key.name.as_str().into(), |it| self.row_name(scope, key.netns, it));
            let label = Label { name, netns: key.netns };
            add_calls(rows.entry(label.clone()).or_default(), calls, now);
            called.entry(label).or_default().push(calls);
        }
        for (netns, server, backend) in self.backends.rows(now) {
            rows.entry(Label { name: self.row_name(scope, netns, server), netns }).or_default().backends.push(backend);
        }
        for (label, row) in &mut rows {
            let (flows, webhooks) = (self.targets.get(label), called.get(label).map_or(&[][..], Vec::as_slice));
            if !set_state_by_stalls(row, flows, webhooks, known, now) {
                let healths = deciding_healths(row, flows, webhooks, &watched, now);
                set_state(row, &healths, self.incidents.is_open(label, scope), known, now);
            }
            row.up = self.tested.get(label).map(|result| matches!(result, TestResult::Up));
            if let Some(TestResult::Down(diagnosis)) = self.tested.get(label) {
                row.mark_broken(known.finding(Diagnosis::clone(diagnosis)));
                if row.webhooks.is_empty() {
                    row.webhooks.clone_from(&diagnosis.subject.names.webhooks);
                }
                row.failing.extend(failing::of_a_target_that_is_down(diagnosis));
            }
            row.failing.extend(webhooks.iter().flat_map(|calls| failing::of_calls(calls, now)));
            if webhooks.is_empty() && !row.webhooks.iter().any(|webhook| watched.contains(&webhook.kind)) {
                row.failing.extend(flows.and_then(|flows| failing::of_dials(flows, now)));
            }
        }
        rows
    }
}

fn add_calls(row: &mut TargetStatus, calls: &WebhookCalls, now: Moment) {
    row.calls.push(calls.counts());
    row.recent.add(&calls.health.last_minute.total(now));
    row.latest_calls.extend(calls.latest(now));
    row.latest_calls.sort_by_key(|call| call.ago_ms);
    row.latest_calls.truncate(LATEST_CALLS);
    if !row.webhooks.iter().any(|known| known.is(&calls.webhook)) {
        row.webhooks.push(calls.webhook.clone());
    }
}

/// Says whether stalled flows decide. They do not if a later call has failed at once, for another reason.
fn set_state_by_stalls(
    row: &mut TargetStatus,
    flows: Option<&FlowCounts>,
    webhooks: &[&WebhookCalls],
    known: &Known,
    now: Moment,
) -> bool {
    let Some((flows, cause)) = flows.and_then(|flows| Some((&flows.health, flows.stalled_by()?))) else { return false };
    let healths = || webhooks.iter().map(|calls| &calls.health);
    let is_newer = |health: &Health| {
        health.state(now) == State::Failing
            && health.verdict_began > flows.verdict_began
            && health.verdict.as_ref().is_some_and(|verdict| {
                verdict.timing.is_some_and(|timing| timing.elapsed_ms < AT_ONCE_MS)
                    && ![cause, Cause::Unknown].contains(&verdict.cause)
            })
    };
    if healths().any(is_newer) {
        return false;
    }
    let still_answers = healths().any(|health| health.last_success > Some(now - STILL_ANSWERS))
        && healths().all(|health| health.state(now) != State::Failing);
    row.state = if still_answers { State::Degraded } else { State::Stalled };
    row.cause = Some(cause);
    row.verdict = flows.verdict.as_deref().map(|verdict| known.finding(verdict.clone()));
    true
}

/// Flows count only where calls are not seen, since a flow can fail with no call on it, and a call with no fault in
/// its flow.
fn deciding_healths<'a>(
    row: &TargetStatus,
    flows: Option<&'a FlowCounts>,
    webhooks: &[&'a WebhookCalls],
    watched: &BTreeSet<WebhookKind>,
    now: Moment,
) -> Vec<&'a Health> {
    let mut healths = Vec::from_iter(webhooks.iter().map(|calls| &calls.health));
    let has_unseen_calls = row.webhooks.iter().any(|webhook| !watched.contains(&webhook.kind));
    if has_unseen_calls || healths.iter().all(|health| health.state(now) == State::Idle && health.ended.is_none()) {
        healths.extend(flows.map(|flows| &flows.health));
    }
    healths
}

/// The worst state decides. Within it the fault of the present leads, and then one that blocks requests.
fn set_state(row: &mut TargetStatus, healths: &[&Health], has_an_open_incident: bool, known: &Known, now: Moment) {
    let latest = healths.iter().filter_map(|health| health.last_failure).max().unwrap_or(now);
    let rank = |health: &&&Health| {
        let webhooks = health.verdict.iter().flat_map(|verdict| &verdict.subject.names.webhooks);
        let blocks = webhooks.into_iter().any(|webhook| webhook.failure_policy != Some(FailurePolicy::Ignore));
        let is_present = health.last_failure.is_some_and(|at| latest.since(at) < AT_THE_SAME_TIME);
        (health.state(now), Reverse((is_present, blocks, health.verdict_began)))
    };
    let worst = healths.iter().min_by_key(rank);
    row.state = worst.map_or(State::Idle, |health| health.state(now));
    let mut ended = healths.iter().filter_map(|health| health.ended).max_by_key(|(_, at)| *at);
    if let Some(worst) = worst.filter(|_| row.state < State::Ok) {
        row.cause = worst.verdict.as_ref().map(|verdict| verdict.cause);
        let is_over = worst.has_recovered(now) && !has_an_open_incident;
        ended = row.cause.zip(worst.last_failure).filter(|_| is_over);
        row.verdict = worst.verdict.as_deref().filter(|_| !is_over).map(|verdict| known.finding(verdict.clone()));
    } else if row.open_flows > 0 && ended.is_none() {
        row.state = State::Ok;
    }
    let is_shown = |(_, at): &(Cause, Moment)| now.since(*at) < SHOWN_FOR || row.state == State::Idle;
    row.ended =
        ended.filter(is_shown).map(|(cause, at)| EndedFault { cause, ago_ms: now.since(at).as_millis() as u64 });
}

//! One row for each target, from which `status` and the metrics are made.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    Accounting, Label,
    target_counts::{FlowCounts, MOST_TARGETS},
    tested::TestResult,
    webhook_counts::{LATEST_CALLS, WebhookCalls},
};
use crate::{
    diagnose::watch::known::Known,
    model::{Finding, Moment, State, TargetStatus, WebhookKind},
};

/// A target with stalled flows is only degraded if it has answered a call that started this lately.
const STILL_ANSWERS: Duration = Duration::from_secs(1);

pub type Rows = BTreeMap<Label, TargetStatus>;

impl Accounting {
    /// `open_flows` has a label for each open connection.
    pub fn rows<'a>(&self, known: &Known, open_flows: impl Iterator<Item = &'a Label>, now: Moment) -> Rows {
        let (scope, watched) = (&known.scope, known.calls.watched_kinds());
        let mut rows = Rows::from_iter(self.targets.all().map(|(label, counts)| (label.clone(), counts.row(now))));
        let listed = scope.directory.targets.iter().map(|target| (scope.first_netns(), target));
        let own = scope.processes().flat_map(|process| scope.own_targets(process).map(|it| (process.netns, it)));
        for (netns, target) in listed.take(MOST_TARGETS).chain(own.take(MOST_TARGETS)) {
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
            set_state(row, self.targets.get(label), called.get(label).map_or(&[], Vec::as_slice), &watched, now);
            row.up = self.tested.get(label).map(|result| matches!(result, TestResult::Up));
            if let Some(TestResult::Down(finding)) = self.tested.get(label) {
                (row.state, row.cause, row.verdict) =
                    (State::Broken, Some(finding.cause), Some(Finding::clone(finding)));
                if row.webhooks.is_empty() {
                    row.webhooks.clone_from(&finding.subject.names.webhooks);
                }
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

/// The worst health decides. Flows count only where calls are not seen, since a flow can fail with no
/// call on it, and a call with no fault in its flow.
fn set_state(
    row: &mut TargetStatus,
    flows: Option<&FlowCounts>,
    webhooks: &[&WebhookCalls],
    watched: &BTreeSet<WebhookKind>,
    now: Moment,
) {
    let mut healths = Vec::from_iter(webhooks.iter().map(|calls| &calls.health));
    if let Some((flows, cause)) = flows.and_then(|flows| Some((flows, flows.stalled_by()?))) {
        let still_answers = healths.iter().any(|health| health.last_success > Some(now - STILL_ANSWERS))
            && healths.iter().all(|health| health.state(now) != State::Failing);
        row.state = if still_answers { State::Degraded } else { State::Stalled };
        row.cause = Some(cause);
        row.verdict = flows.health.verdict.as_deref().cloned();
        return;
    }
    let has_unseen_calls = row.webhooks.iter().any(|webhook| !watched.contains(&webhook.kind));
    if has_unseen_calls || healths.iter().all(|health| health.state(now) == State::Idle) {
        healths.extend(flows.map(|flows| &flows.health));
    }
    let worst = healths.into_iter().min_by_key(|health| health.state(now));
    row.state = worst.map_or(State::Idle, |health| health.state(now));
    if row.state < State::Ok {
        row.verdict = worst.and_then(|health| health.verdict.as_deref().cloned());
        row.cause = row.verdict.as_ref().map(|verdict| verdict.cause);
    } else if row.open_flows > 0 {
        row.state = State::Ok;
    }
}

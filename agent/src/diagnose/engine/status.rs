//! The engine's state, as `status` and the metrics show it.

use std::{collections::BTreeMap, time::Duration};

use super::Engine;
use crate::{
    diagnose::{
        calls::{LATEST_CALLS, WebhookCalls},
        causes::breaks_calls,
        memory::{Destination, Label, MOST_TARGETS, Memory},
    },
    model::{Finding, Moment, Process, RangeStatus, Recent, SCHEMA, State, Status, TargetStatus},
};

/// A target with stalled flows is only degraded if it has answered a call that started this lately.
const STILL_ANSWERS: Duration = Duration::from_secs(1);

type Rows = BTreeMap<Label, TargetStatus>;

impl Engine {
    pub fn status(&self, now: Moment) -> Status {
        let Memory { scope, stats, .. } = &self.context.memory;
        let mut rows = stats.statuses(now);
        self.add_names(&mut rows);
        for label in self.flows.open() {
            let row = rows.entry(label.clone()).or_default();
            (row.open_flows, row.state) = (row.open_flows + 1, row.state.min(State::Ok));
        }
        self.add_calls(&mut rows, now);
        let ranges = self.add_paths(&mut rows);
        for risk in self.risks.announced().filter(|risk| breaks_calls(risk.cause)) {
            let label = risk
                .subject
                .names
                .target
                .as_deref()
                .map(|name| Label { name: name.into(), netns: scope.first_netns() });
            label.and_then(|label| rows.get_mut(&label)).into_iter().for_each(|row| mark_broken(row, risk));
        }
        let has_several = rows.keys().any(|label| Some(label.netns) != rows.keys().next().map(|first| first.netns));
        let labelled = |(label, row): (Label, TargetStatus)| TargetStatus {
            target: label.name.to_string(),
            netns: (has_several && label.netns != scope.first_netns()).then_some(label.netns),
            recent: Recent {
                timeout_seconds: row.webhooks.iter().filter_map(|webhook| webhook.timeout_seconds).min(),
                ..row.recent
            },
            ..row
        };
        let mut targets: Vec<_> = rows.into_iter().map(labelled).collect();
        targets.sort_by_key(|row| row.state);
        Status {
            schema: SCHEMA,
            processes: scope.processes().map(Process::name).collect(),
            names: scope.names,
            ranges,
            targets,
            risks: self.risks.announced().cloned().collect(),
            incidents: self.context.incidents.open_or_recent(),
            registrations: scope.cluster.registrations(),
            ..Status::default()
        }
    }

    fn add_names(&self, rows: &mut Rows) {
        let scope = &self.context.memory.scope;
        let listed = scope.directory.targets.iter().map(|target| (scope.first_netns(), target));
        let own =
            scope.processes().flat_map(|process| scope.own_targets(process).map(|target| (process.netns, target)));
        for (netns, target) in listed.take(MOST_TARGETS).chain(own.take(MOST_TARGETS)) {
            rows.entry(Label { name: target.name.clone(), netns })
                .or_default()
                .webhooks
                .extend_from_slice(&target.webhooks);
        }
    }

    /// Where calls are seen they decide the state, since a flow can fail with no call on it, and a
    /// call with no fault in its flow.
    fn add_calls(&self, rows: &mut Rows, now: Moment) {
        let mut by_row: BTreeMap<Label, Vec<&WebhookCalls>> = BTreeMap::new();
        self.calls
            .stats
            .rows(&self.context.memory.scope)
            .for_each(|(label, calls)| by_row.entry(label).or_default().push(calls));
        for (label, webhooks) in by_row {
            let row = rows.entry(label).or_default();
            for calls in &webhooks {
                row.calls.push(calls.counts.clone());
                row.recent.add(&calls.last_minute.total(now));
                row.latest_calls.extend(calls.latest(now));
                if !row.webhooks.iter().any(|known| known.is(&calls.webhook)) {
                    row.webhooks.push(calls.webhook.clone());
                }
            }
            row.latest_calls.sort_by_key(|call| call.ago_ms);
            row.latest_calls.truncate(LATEST_CALLS);
            let Some((state, finding)) = webhooks.iter().map(|calls| calls.state(now)).min_by_key(|(state, _)| *state)
            else {
                continue;
            };
            let has_unseen_calls = row.webhooks.iter().any(|webhook| !webhook.kind.traits().has_uprobes);
            if row.state == State::Stalled {
                if state > State::Failing && webhooks.iter().any(|calls| calls.answered > Some(now - STILL_ANSWERS)) {
                    row.state = State::Degraded;
                }
            } else if state != State::Idle && (state <= row.state || !has_unseen_calls) {
                (row.state, row.cause, row.verdict) = (state, finding.map(|finding| finding.cause), finding.cloned());
            }
        }
    }

    fn add_paths(&self, rows: &mut Rows) -> Vec<RangeStatus> {
        let mut ranges = BTreeMap::new();
        for (netns, to, broken) in self.paths.all() {
            match to {
                Destination::Range(range) => {
                    let status = ranges.entry(*range).or_insert(RangeStatus { range: *range, up: true, verdict: None });
                    if broken.is_some() {
                        (status.up, status.verdict) = (false, broken.cloned());
                    }
                }
                Destination::Target { name, .. } => {
                    let Some(row) = rows.get_mut(&Label { name: name.clone(), netns }) else { continue };
                    row.path_up = Some(row.path_up != Some(false) && broken.is_none());
                    broken.iter().for_each(|finding| mark_broken(row, finding));
                }
            }
        }
        ranges.into_values().collect()
    }
}

fn mark_broken(row: &mut TargetStatus, finding: &Finding) {
    (row.state, row.cause, row.verdict) = (State::Broken, Some(finding.cause), Some(finding.clone()));
}

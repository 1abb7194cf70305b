//! The engine's state, as `status` and the metrics show it.

use std::collections::BTreeMap;

use super::Engine;
use crate::{
    diagnose::{
        memory::{Destination, MOST_TARGETS, Memory},
        risks::breaks_calls,
    },
    model::{Finding, Moment, Process, RangeStatus, SCHEMA, State, Status, TargetStatus},
};

impl Engine {
    pub fn status(&self, now: Moment) -> Status {
        let Memory { scope, stats, .. } = &self.context.memory;
        let mut targets = stats.statuses(now);
        for target in scope.directory.targets.iter().take(MOST_TARGETS) {
            let status = targets
                .entry(target.name.clone())
                .or_insert_with(|| TargetStatus { target: target.name.to_string(), ..TargetStatus::default() });
            status.webhooks.extend_from_slice(&target.webhooks);
        }
        for label in self.flows.open() {
            let status = targets
                .entry(label.clone())
                .or_insert_with(|| TargetStatus { target: label.to_string(), ..TargetStatus::default() });
            status.open_flows += 1;
            status.state = status.state.min(State::Ok);
        }
        let mut ranges = BTreeMap::new();
        for (to, broken) in self.paths.all() {
            match to {
                Destination::Range(range) => {
                    let status = ranges.entry(*range).or_insert(RangeStatus { range: *range, up: true, verdict: None });
                    if broken.is_some() {
                        (status.up, status.verdict) = (false, broken.cloned());
                    }
                }
                Destination::Target { name, .. } => {
                    let Some(status) = targets.get_mut(name) else { continue };
                    status.path_up = Some(status.path_up != Some(false) && broken.is_none());
                    broken.iter().for_each(|verdict| mark_broken(status, verdict));
                }
            }
        }
        for risk in self.risks.announced().filter(|risk| breaks_calls(risk.cause)) {
            risk.subject
                .names
                .target
                .as_deref()
                .and_then(|name| targets.get_mut(name))
                .into_iter()
                .for_each(|status| mark_broken(status, risk));
        }
        let mut targets: Vec<_> = targets.into_values().collect();
        targets.sort_by_key(|status| status.state);
        Status {
            schema: SCHEMA,
            processes: scope.processes().map(Process::name).collect(),
            names: scope.names,
            ranges: ranges.into_values().collect(),
            targets,
            risks: self.risks.announced().cloned().collect(),
            ..Status::default()
        }
    }
}

fn mark_broken(status: &mut TargetStatus, verdict: &Finding) {
    (status.state, status.cause, status.verdict) = (State::Broken, Some(verdict.cause), Some(verdict.clone()));
}

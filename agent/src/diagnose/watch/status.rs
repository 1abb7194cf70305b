//! The engine's state, as `status` and the metrics show it.

use std::collections::BTreeMap;

use super::{
    Engine,
    accounting::Rows,
    label::{Label, OVERFLOW},
    paths::Destination,
};
use crate::{
    diagnose::causes::breaks_calls,
    model::{Diagnosis, Moment, RangeStatus, Recent, SCHEMA, Status, TargetStatus},
};

impl Engine {
    pub fn status(&self, now: Moment) -> Status {
        let scope = &self.known.scope;
        let mut rows = self.accounting.rows(&self.known, self.flows.open(), now);
        let ranges = self.add_paths(&mut rows);
        let risks = [
            self.risks.announced(&self.known),
            self.forecasts.announced(&self.known),
            self.bypasses.findings(&self.known),
        ]
        .concat();
        for risk in risks.iter().filter(|risk| breaks_calls(risk.cause)) {
            let Some(name) = risk.subject.names.target.as_deref() else { continue };
            if let Some(row) = rows.get_mut(&Label { name: name.into(), netns: scope.first_netns() }) {
                row.mark_broken(risk.clone());
            }
        }
        for (server, role, time) in self.certificates.expiries(scope) {
            let netns = scope.first_netns();
            if let Some(row) = rows.get_mut(&Label { name: self.accounting.row_name(scope, netns, server), netns }) {
                row.certificates_expire.entry(role).and_modify(|first| *first = time.min(*first)).or_insert(time);
            }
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
        let overflow = "Some targets or webhooks have no room for counts of their own. They are listed as idle, and counted under `other`";
        Status {
            limits: Vec::from_iter(targets.iter().any(|row| row.target == OVERFLOW).then(|| overflow.into())),
            schema: SCHEMA,
            processes: scope.processes().map(|process| process.name()).collect(),
            names: scope.names,
            watched_kinds: self.known.calls.watched_kinds().into_iter().collect(),
            ranges,
            targets,
            risks,
            incidents: self.accounting.incidents(),
            registrations: scope.cluster.registrations(),
            ..Status::default()
        }
    }

    fn add_paths(&self, rows: &mut Rows) -> Vec<RangeStatus> {
        let mut ranges = BTreeMap::new();
        for (netns, to, broken) in self.paths.all() {
            match to {
                Destination::Range(range) => {
                    let status = ranges.entry(*range).or_insert(RangeStatus { range: *range, up: true, verdict: None });
                    if broken.is_some() {
                        (status.up, status.verdict) = (false, broken.cloned().map(|broken| self.known.finding(broken)));
                    }
                }
                Destination::Target { name, .. } => {
                    let Some(row) = rows.get_mut(&Label { name: name.clone(), netns }) else { continue };
                    row.path_up = Some(row.path_up != Some(false) && broken.is_none());
                    broken
                        .iter()
                        .for_each(|diagnosis| row.mark_broken(self.known.finding(Diagnosis::clone(diagnosis))));
                }
            }
        }
        ranges.into_values().collect()
    }
}

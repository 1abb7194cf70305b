//! The risks that stand at present. Each is announced once, when it appears.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    diagnose::{
        causes::{breaks_calls, risks},
        targets::{Directory, Scope},
    },
    model::{Cause, Cluster, Event, Finding, Moment, RISK_GRACE},
};

/// A pod that is being replaced leaves the other alone for this long.
const POD_START: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct Risk {
    finding: Finding,
    /// When to announce it, until it has been.
    due: Option<Moment>,
}

#[derive(Debug, Default)]
pub struct ActiveRisks(Vec<Risk>);

impl ActiveRisks {
    pub fn reassess(&mut self, scope: &Scope, now: Moment) {
        let named = Vec::from_iter(scope.processes().filter(|it| scope.is_named(it)).map(|process| &process.profile));
        let mut found = risks::in_cluster(&scope.cluster, &scope.directory, scope.names, &named);
        for process in scope.processes() {
            let mut own = if scope.is_named(process) {
                risks::in_apiserver(&process.profile, &scope.cluster, &scope.directory)
            } else {
                risks::in_apiserver(&process.profile, &Cluster::default(), &Directory::default())
            };
            own.iter_mut().for_each(|risk| risk.subject.process = Some(process.name()));
            found.extend(own);
        }
        self.replace(found, scope, now);
    }

    pub fn replace(&mut self, found: Vec<Finding>, scope: &Scope, now: Moment) {
        let known: BTreeMap<_, _> = self.0.iter().map(|risk| (risk.finding.key(), risk.due)).collect();
        let changing = scope.directory.targets.iter().filter(|target| target.is_changing());
        let changing = BTreeSet::from_iter(changing.map(|target| target.server.service()));
        let risks = found.into_iter().map(|finding| {
            let first_due = now
                + match finding.cause {
                    Cause::SingleReplica if changing.contains(&finding.subject.names.service.as_ref()) => POD_START,
                    cause if cause == Cause::SingleReplica || breaks_calls(cause) => RISK_GRACE,
                    _ => Duration::ZERO,
                };
            Risk { due: known.get(&finding.key()).copied().unwrap_or(Some(first_due)), finding }
        });
        self.0 = risks.collect();
    }

    /// Whether or not that has been announced yet.
    pub fn break_calls_to(&self, target: &str) -> bool {
        let mut findings = self.0.iter().map(|risk| &risk.finding);
        findings.any(|risk| breaks_calls(risk.cause) && risk.subject.names.target.as_deref() == Some(target))
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.0.iter().filter_map(|risk| risk.due).min()
    }

    pub fn announce(&mut self, now: Moment) -> Vec<Event> {
        let due = self.0.iter_mut().filter_map(|risk| risk.due.take_if(|due| *due <= now).and(Some(&risk.finding)));
        due.cloned().map(Event::Risk).collect()
    }

    pub fn announced(&self) -> impl Iterator<Item = &Finding> {
        self.0.iter().filter(|risk| risk.due.is_none()).map(|risk| &risk.finding)
    }
}

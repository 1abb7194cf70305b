//! The risks that stand at present. Each is announced once, when it appears.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::known::Known;
use crate::{
    diagnose::{
        causes::{breaks_calls, risks},
        targets::{Directory, Scope},
    },
    model::{Cause, Cluster, Diagnosis, Event, Finding, Moment, RISK_GRACE},
};

/// A pod that is being replaced leaves the other alone for this long.
const POD_START: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct Risk {
    diagnosis: Diagnosis,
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

    pub fn replace(&mut self, found: Vec<Diagnosis>, scope: &Scope, now: Moment) {
        let known: BTreeMap<_, _> = self.0.iter().map(|risk| (risk.diagnosis.key(), risk.due)).collect();
        let changing = scope.directory.targets.iter().filter(|target| target.is_changing());
        let changing = BTreeSet::from_iter(changing.map(|target| target.server.service()));
        let risks = found.into_iter().map(|diagnosis| {
            let first_due = now
                + match diagnosis.cause {
                    Cause::SingleReplica if changing.contains(&diagnosis.subject.names.service.as_ref()) => POD_START,
                    // A new pod may fail once, and work at its next try.
                    Cause::CannotRestart => POD_START,
                    cause if cause == Cause::SingleReplica || breaks_calls(cause) => RISK_GRACE,
                    _ => Duration::ZERO,
                };
            Risk { due: known.get(&diagnosis.key()).copied().unwrap_or(Some(first_due)), diagnosis }
        });
        self.0 = risks.collect();
    }

    /// Whether or not that has been announced yet.
    pub fn break_calls_to(&self, target: &str) -> bool {
        let mut diagnoses = self.0.iter().map(|risk| &risk.diagnosis);
        diagnoses.any(|risk| breaks_calls(risk.cause) && risk.subject.names.target.as_deref() == Some(target))
    }

    /// Of those that have been announced.
    pub fn break_any_calls(&self) -> bool {
        self.0.iter().any(|risk| risk.due.is_none() && breaks_calls(risk.diagnosis.cause))
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.0.iter().filter_map(|risk| risk.due).min()
    }

    pub fn announce(&mut self, known: &Known) -> Vec<Event> {
        let due = self.0.iter_mut().filter_map(|risk| risk.due.take_if(|due| *due <= known.now).and(Some(&*risk)));
        due.map(|risk| Event::Risk(risk.finding(known))).collect()
    }

    pub fn announced(&self, known: &Known) -> Vec<Finding> {
        self.0.iter().filter(|risk| risk.due.is_none()).map(|risk| risk.finding(known)).collect()
    }
}

impl Risk {
    /// A risk is about the pods as they are now.
    fn finding(&self, known: &Known) -> Finding {
        known.finding(known.fit_to_pod(self.diagnosis.clone()))
    }
}

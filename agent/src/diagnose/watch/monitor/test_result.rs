//! What one round of `check` has shown of each target.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    diagnose::targets::Target,
    model::{Cause, Checklist, ChecklistRow, Finding, RatedFinding, Severity, Step, StepResult},
};

pub enum TestResult {
    Passed,
    Failed(Box<Finding>),
    /// No fault was found, and the way to it cannot be tested.
    Untested,
    /// The test should have worked, and says nothing. What was known before still stands.
    InDoubt,
}

pub struct Tested {
    pub result: TestResult,
    /// A warning that would explain failed calls.
    pub suspicion: Option<Finding>,
    /// What could not be tested, and why.
    pub skipped: BTreeSet<String>,
}

/// A checklist, with its rows by their subjects.
pub struct Results<'a> {
    list: &'a Checklist,
    rows: BTreeMap<&'a str, Vec<&'a ChecklistRow>>,
}

impl<'a> Results<'a> {
    pub fn new(list: &'a Checklist) -> Self {
        let mut rows = BTreeMap::<_, Vec<_>>::new();
        list.checks.iter().for_each(|row| rows.entry(row.subject.as_str()).or_default().push(row));
        Self { list, rows }
    }

    /// `ports` are the targets of one name as they are now: a Service has one for each port that is called.
    pub fn of(&self, ports: &[&Target]) -> Tested {
        let name = &*ports[0].name;
        let rows = self.rows.get(name).map_or(&[][..], Vec::as_slice);
        let own = |severity| {
            let rated = self.list.findings.iter().filter(|rated| rated.severity == severity && rated.may_fail_calls());
            Vec::from_iter(rated.filter_map(|rated| ports.iter().find_map(|target| about(rated, target))))
        };
        let (mut errors, mut warnings) = (own(Severity::Error), own(Severity::Warning));
        // A server that answers no request is down until calls show otherwise. One that may only want the
        // apiserver's client certificate is not.
        errors.extend(warnings.extract_if(.., |finding| finding.cause == Cause::SlowResponse));
        let may_want_a_certificate = self.list.may_want_a_certificate.contains(name);
        warnings.extend(errors.extract_if(.., |finding| may_want_a_certificate && finding.cause == Cause::TlsFailed));
        let has_errors = !errors.is_empty();
        let result = match errors.into_iter().find(|finding| !has_left(finding, ports)) {
            Some(finding) => TestResult::Failed(finding.into()),
            None if has_errors || self.list.in_doubt.contains(name) => TestResult::InDoubt,
            None if warnings.iter().any(|it| matches!(it.cause, Cause::TlsFailed | Cause::NoEndpoints)) => {
                TestResult::Untested
            }
            None if rows.iter().any(|row| row.check == Step::Handshake && row.result == StepResult::Passed) => {
                TestResult::Passed
            }
            None if ports.iter().all(|target| target.is_available) => TestResult::Passed,
            None => TestResult::Untested,
        };
        let skipped = rows.iter().filter(|row| row.result == StepResult::Skipped);
        let what = |row: &ChecklistRow| if row.check == Step::Certificate { "certificate" } else { "way to the pods" };
        Tested {
            result,
            suspicion: warnings.pop(),
            skipped: skipped.map(|row| format!("The {} is not tested, since {}", what(row), row.detail)).collect(),
        }
    }
}

/// A fault that several targets share is one finding, and each of them gets it under its own names.
fn about(RatedFinding { finding, .. }: &RatedFinding, target: &Target) -> Option<Finding> {
    let names = &finding.subject.names;
    match &names.target {
        Some(name) => (**name == *target.name).then(|| finding.clone()),
        None => target.webhooks.iter().any(|own| names.webhooks.contains(own)).then(|| {
            let mut subject = target.subject();
            subject.ends.dst = finding.subject.ends.dst.filter(|address| target.endpoint(*address).is_some());
            subject.names = target.names(subject.ends.dst);
            Finding { subject, ..finding.clone() }
        }),
    }
}

/// Whether it is about a pod that has left the Service during its test, as in a rollout.
fn has_left(finding: &Finding, ports: &[&Target]) -> bool {
    let pod = finding.far_end().filter(|_| finding.subject.names.pod.is_some());
    pod.is_some_and(|pod| ports.iter().flat_map(|target| target.preferred()).all(|address| address != pod))
}

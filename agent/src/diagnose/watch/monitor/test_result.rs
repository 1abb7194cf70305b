//! What one round of `check` has shown of each target.

use std::collections::BTreeSet;

use crate::{
    diagnose::{
        check::{Fault, Observation, Results},
        targets::Target,
    },
    model::{Cause, Diagnosis, Severity},
};

pub enum TestOutcome {
    Passed,
    Failed(Box<Diagnosis>),
    /// No fault was found, and the way to it cannot be tested.
    Untested,
    /// The test should have worked, and says nothing. What was known before still stands.
    InDoubt,
}

pub struct Tested {
    pub result: TestOutcome,
    /// A warning that would explain failed calls.
    pub suspicion: Option<Diagnosis>,
    /// What could not be tested, and why.
    pub skipped: BTreeSet<String>,
}

/// `ports` are the targets of one name as they are now: a Service has one for each port that is called.
pub fn of(ports: &[&Target], results: &Results) -> Tested {
    let name = &*ports[0].name;
    let own = |severity| {
        let faults = results.faults.iter().filter(|fault| fault.severity == severity && fault.may_fail_calls());
        Vec::from_iter(faults.filter_map(|fault| ports.iter().find_map(|target| about(fault, target))))
    };
    let (mut errors, mut warnings) = (own(Severity::Error), own(Severity::Warning));
    // A server that answers no request is down until calls show otherwise. One that may only want the
    // apiserver's client certificate is not.
    errors.extend(warnings.extract_if(.., |diagnosis| diagnosis.cause == Cause::SlowResponse));
    let may_want_a_certificate = results.show(name, Observation::MayWantACertificate);
    warnings.extend(errors.extract_if(.., |diagnosis| may_want_a_certificate && diagnosis.cause == Cause::TlsFailed));
    let has_errors = !errors.is_empty();
    let has_left = |diagnosis: &Diagnosis| ports.iter().all(|target| target.has_lost_the_pod_of(diagnosis));
    let result = match errors.into_iter().find(|diagnosis| !has_left(diagnosis)) {
        Some(diagnosis) => TestOutcome::Failed(diagnosis.into()),
        None if has_errors || results.show(name, Observation::InDoubt) => TestOutcome::InDoubt,
        None if warnings.iter().any(|it| matches!(it.cause, Cause::TlsFailed | Cause::NoEndpoints)) => {
            TestOutcome::Untested
        }
        None if results.show(name, Observation::Reached) || ports.iter().all(|it| it.is_available) => {
            TestOutcome::Passed
        }
        None => TestOutcome::Untested,
    };
    let observations =
        results.observations.range((name.into(), Observation::Reached)..).take_while(|(own, _)| own == name);
    let skipped = observations.filter_map(|(_, observation)| match observation {
        Observation::WayNotTested(why) => Some(format!("The way to the pods is not tested, since {why}")),
        Observation::CertificateNotTested(why) => Some(format!("The certificate is not tested, since {why}")),
        _ => None,
    });
    Tested { result, suspicion: warnings.pop(), skipped: skipped.collect() }
}

/// A fault that several targets share is one diagnosis, and each of them gets it under its own names.
fn about(Fault { diagnosis, .. }: &Fault, target: &Target) -> Option<Diagnosis> {
    let names = &diagnosis.subject.names;
    match &names.target {
        Some(name) => (**name == *target.name).then(|| diagnosis.clone()),
        None => target.webhooks.iter().any(|own| names.webhooks.contains(own)).then(|| {
            let mut subject = target.subject();
            subject.ends.dst = diagnosis.subject.ends.dst.filter(|address| target.endpoint(*address).is_some());
            subject.names = target.names(subject.ends.dst);
            Diagnosis { subject, ..diagnosis.clone() }
        }),
    }
}
